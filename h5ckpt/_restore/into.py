"""`load_into` from start to finish, for one process or for each of many ranks."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, malformed
from h5ckpt._format.nodes import Node, Path, Tagged, relocated, select, tagged_in, with_ancestors
from h5ckpt._format.renaming import Rename, check_rename, renamed
from h5ckpt._load.opening import open_checkpoint
from h5ckpt._load.placement import usable_device
from h5ckpt._load.read_once import read_together, reads_once
from h5ckpt._ranks import SOLO, Ranks
from h5ckpt._read.folders import member_for
from h5ckpt._read.sharded import ONE_PROCESS, Viewer
from h5ckpt._restore.memory import TargetMemory
from h5ckpt._restore.plan import RestorePlan
from h5ckpt._restore.report import PARTLY_WRITTEN, IncompatibleKeys, Report
from h5ckpt._restore.saved import SavedTree, live_node
from h5ckpt._restore.walking import Walker
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._runtime.threads import Advance, progress_bar
from h5ckpt._storage import FileLike, StorageOptions, locate
from h5ckpt._storage.locations import Location, Place
from h5ckpt._storage.records import Checkpoint
from h5ckpt._storage.sources import FileReplaced
from h5ckpt._tensors.reading import Fill, read_into
from h5ckpt._tree.datasets import PayloadStore


def execute(plan: RestorePlan, ranks: Ranks = SOLO, read_once: bool = False, progress: bool = False) -> None:
    """Every rank calls this, with its own plan. No target changes until all have their new values in hand."""
    values: list[Fill] = []
    in_place: list[Fill] = []

    def read(fills: list[Fill], advance: Advance) -> None:
        if read_once:
            read_together(ranks, fills, advance)
        else:
            ranks.all(lambda: read_into(fills, advance))

    def allocate() -> None:
        values.extend(plan.saved.fills())
        in_place.extend(plan.memory.fills())

    def run_steps() -> None:
        for step in plan.steps:
            step()

    ranks.all(allocate)
    total = sum(fill.target.nbytes for fill in (*values, *in_place)) if progress else 0
    with progress_bar(progress, "Loading", total) as advance:
        read(values, advance)
        ranks.all(lambda: plan.saved.decode_values(plan.report.strict))
        with _writing(plan):
            ranks.all(plan.memory.note_writes)
            read(in_place, advance)
            ranks.all(plan.memory.finish)  # it may read too, and a step may be a collective
            ranks.all(run_steps)


@contextmanager
def _writing(plan: RestorePlan) -> Iterator[None]:
    plan.has_written, file = True, plan.report.file
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror or error}. {PARTLY_WRITTEN}", file) from error
    except CorruptCheckpointError as error:
        kind = FileReplaced if isinstance(error, FileReplaced) else CorruptCheckpointError
        raise kind(f"{error} {PARTLY_WRITTEN}") from error
    except MemoryError as error:
        raise MemoryError(f"{file}: out of memory. {PARTLY_WRITTEN}") from error
    except Exception as error:
        raise CheckpointError(f"{file} could not be loaded into the target: {error}\n{PARTLY_WRITTEN}") from error


@dataclass
class LoadOptions:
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
    read_once: bool | None = None

    def __post_init__(self) -> None:
        check_rename(self.rename)
        self._ranks = self.ranks or SOLO
        self._globs = [self.ignore] if isinstance(self.ignore, str) else list(self.ignore or ())
        if not all(isinstance(glob, str) for glob in self._globs):
            raise TypeError(f"ignore must be globs of paths, such as ['head.*'], not {self.ignore!r}")
        self.written: set[str] = set()  # the paths that a failed call may have changed

    def fill(self, target: Any, location: Location, verify: bool = True) -> IncompatibleKeys:
        ranks, plans = self._ranks, list[RestorePlan]()
        if self.key and isinstance(location, Place):
            location, self.key = member_for(location, self.key)
        read_once = reads_once(ranks, self.read_once, location)
        opened: list[Checkpoint] = []

        def open_file() -> None:
            viewer = ONE_PROCESS if self.ranks is None else Viewer(ranks.rank, ranks.size)
            opened.append(open_checkpoint(location, verify=verify, allow_pickle=self.allow_pickle, viewer=viewer))
            plans.append(self._empty_plan(opened[0], read_once))

        def make_plan() -> list[str]:
            self._walk(plans[0], target, opened[0].spec.tree)
            return [entry.path for entry in plans[0].report.unexpected]

        try:
            # A `state_dict` may be a collective, as FSDP's is, so no rank may call one unless all will.
            ranks.all(open_file)
            # What one pipeline stage does not expect, another may.
            unexpected, report = _unexpected_everywhere(ranks.all(make_plan)), plans[0].report
            report.unexpected = [entry for entry in report.unexpected if entry.path in unexpected]
            ranks.all(lambda: report.refuse_mismatches())
            execute(plans[0], ranks, read_once, self.progress)
            ranks.all(lambda: report.refuse_unread())
        except BaseException:
            self.written.update(plans[0].report.matched if plans and plans[0].has_written else ())
            raise
        finally:
            for plan in plans:
                plan.close()
        location.move_past_checkpoint()
        self.written.difference_update(report.matched)
        report.warn()
        return report.result()

    def _empty_plan(self, checkpoint: Checkpoint, read_once: bool) -> RestorePlan:
        offered = {"rename": not self.rename, "ignore": True, "strict": True, "skip_per_rank": self.ranks is not None}
        options = frozenset(filter(offered.get, offered))
        report = Report(checkpoint.name, (self.key or "").strip("/"), options, self.strict)
        saved = SavedTree(checkpoint.store, self.allow_pickle or checkpoint.is_trusted, read_once)
        device = None if self.device is None else usable_device(self.device, checkpoint.name, "The target", "device")
        return RestorePlan(saved, TargetMemory(saved, report, device), report, is_renamed=bool(self.rename))

    @collector_paused
    def _walk(self, plan: RestorePlan, target: Any, tree: Node) -> None:
        file, skip_per_rank = plan.report.file, self.skip_per_rank if self.ranks else not self.strict
        with malformed(file, "the tree"):
            plan.saved.check(tree)
            node = select(tree, plan.report.key, file)
        walker = Walker(plan, self._globs, self._ranks.rank, self._ranks.size, skip_per_rank)
        node, differing = _with_first_variants(renamed(node, self.rename, file), plan.report.key)
        walker.visit_root(target, node)
        walker.refuse_variants(differing)


def _with_first_variants(tree: Node, root: str) -> tuple[Node, dict[str, int]]:
    """Put rank 0's value in the place of each that differed between ranks. Return their paths, and how many saved."""
    differing: dict[str, int] = {}

    def first(node: Tagged, path: Path) -> Node:
        if node.get("type") != "variants":
            return node
        differing[path or root] = len(node["of_rank"])
        return node["items"][0]

    if any(node.get("type") == "variants" for node in tagged_in(tree)):
        tree = relocated(tree, lambda index, _: index, root, first)
    return tree, differing


def fill_from_state(target: Any, state: Any) -> None:
    """Fill from a state dict that is in memory, or lazy."""
    report = Report("The state dict", "", frozenset())
    saved = SavedTree(PayloadStore(report.file, [], {}), allow_pickle=False)
    with closing(RestorePlan(saved, TargetMemory(saved, report), report)) as plan:
        Walker(plan).visit_root(target, live_node(state))
        report.refuse_mismatches()
        execute(plan)
    report.refuse_unread()
    report.warn()


def _unexpected_everywhere(by_rank: list[list[str]]) -> set[str]:
    distinct = set(map(frozenset, by_rank))
    paths = set(itertools.chain.from_iterable(by_rank))
    return {path for path in paths if not any(with_ancestors(path).isdisjoint(others) for others in distinct)}


def load_into(
    target: Any,
    file: FileLike,
    *,
    key: str | None = None,
    strict: bool = True,
    rename: Rename = None,
    ignore: str | Iterable[str] = (),
    device: str | int | torch.device | None = None,
    verify: bool = True,
    allow_pickle: bool = False,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> IncompatibleKeys:
    """Fill modules, optimizers, tensors, other stateful objects, or a dict or list of them, in place.

    Bytes go from the file to the target's own memory. Keys and shapes are checked before anything changes.
    After a strict load that returns, the target equals what was saved.

    Args:
        target: What to fill.
        file: As for `load`, like the options that are not listed here.
        key: The tensor path of the branch to load, such as "model". By default, the whole tree.
        strict: Refuse whatever would leave the target unlike what was saved. If False, missing and unexpected keys
            are passed over and returned, and the rest is warned of.
        rename: A dict of prefixes, old to new, or a function from a path in the file, below `key`, to the target's.
        ignore: Globs of paths, after renaming, that are left alone on both sides and not reported.
        device: Where a meta tensor gets its memory. By default, the CPU.
    """
    location = locate(file, storage_options)
    return LoadOptions(key, strict, rename, ignore, device, allow_pickle, progress).fill(target, location, verify)
