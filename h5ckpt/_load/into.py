"""`load_into` from start to finish, for one process or for each of many ranks."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from h5ckpt._errors import malformed
from h5ckpt._format.names import join
from h5ckpt._format.nodes import Node, select
from h5ckpt._format.renaming import Rename, check_rename, renamed
from h5ckpt._load.filling import Filling
from h5ckpt._load.placement import usable_device
from h5ckpt._load.report import IncompatibleKeys, Report
from h5ckpt._load.saved import Saved, given
from h5ckpt._ranks import SOLO, Ranks
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._stores.base import Checkpoint
from h5ckpt._tree.payloads import PayloadStore


@dataclass
class Into:
    """The options of one call."""

    key: str | None = None
    strict: bool = True
    rename: Rename = None
    ignore: str | Iterable[str] = ()
    device: str | int | torch.device | None = None
    allow_pickle: bool = False
    progress: bool = False
    # Only where every rank makes the call.
    ranks: Ranks | None = None
    skip_per_rank: bool = False

    def __post_init__(self) -> None:
        check_rename(self.rename)
        self._ranks = self.ranks or SOLO
        self._globs = [self.ignore] if isinstance(self.ignore, str) else list(self.ignore or ())
        if not all(isinstance(glob, str) for glob in self._globs):
            raise TypeError(f"ignore must be globs of paths, such as ['head.*'], not {self.ignore!r}")
        self.written: set[str] = set()  # the paths that a failed call may have changed

    def fill(self, target: Any, open_checkpoint: Callable[[], Checkpoint]) -> IncompatibleKeys:
        made: list[Filling] = []

        def plan() -> list[str]:
            checkpoint = open_checkpoint()
            made.append(self._filling(checkpoint))
            self._plan(made[0], target, checkpoint.spec.tree)
            return [entry.path for entry in made[0].report.unexpected]

        try:
            # What one pipeline stage does not expect, another may.
            unexpected, report = _unexpected_everywhere(self._ranks.all(plan)), made[0].report
            report.unexpected = [entry for entry in report.unexpected if entry.path in unexpected]
            self._ranks.all(lambda: report.refuse_misfits(self.strict))
            self._ranks.all(lambda: made[0].run(self.progress))
        except BaseException:
            self.written.update(made[0].report.matched if made and made[0].has_written else ())
            raise
        finally:
            for filling in made:
                filling.close()
        self.written.difference_update(report.matched)
        report.warn(self.strict)
        return report.result()

    def _filling(self, checkpoint: Checkpoint) -> Filling:
        unused = {
            "rename": not self.rename,
            "ignore": not self._globs,
            "strict": True,
            "skip_per_rank": self.ranks is not None,
        }
        report = Report(checkpoint.name, (self.key or "").strip("/"), frozenset(filter(unused.get, unused)))
        return Filling(
            Saved(checkpoint.store, self.allow_pickle or checkpoint.is_trusted),
            report,
            ignore=self._globs,
            device=None if self.device is None else usable_device(self.device, checkpoint.name, "The target", "device"),
            rank=self._ranks.rank,
            world_size=self._ranks.size,
            skip_per_rank=self.skip_per_rank if self.ranks else not self.strict,
        )

    @collector_paused
    def _plan(self, filling: Filling, target: Any, tree: Node) -> None:
        file = filling.report.file
        with malformed(file, "the tree"):
            filling.saved.check(tree)
            node = select(tree, filling.report.key, file)
        filling.plan_root(target, renamed(node, self.rename, file))


def fill_from_state(target: Any, state: Any) -> None:
    """Fill from a state dict that is in memory, or lazy."""
    report = Report("The state dict", "", frozenset())
    with closing(Filling(Saved(PayloadStore(report.file, [], {}), allow_pickle=False), report)) as filling:
        filling.plan_root(target, given(state))
        report.refuse_misfits(strict=True)
        filling.run()
    report.warn(strict=True)


def _unexpected_everywhere(by_rank: list[list[str]]) -> set[str]:
    def with_ancestors(path: str) -> set[str]:
        return set(itertools.accumulate(path.split("/"), join))

    distinct = set(map(frozenset, by_rank))
    paths = set(itertools.chain.from_iterable(by_rank))
    return {path for path in paths if not any(with_ancestors(path).isdisjoint(others) for others in distinct)}
