"""Saves, prunes and resumes the checkpoints of one run."""

import dataclasses
import errno
import numbers
import operator
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from types import TracebackType
from typing import Any

import numpy as np
import torch
from typing_extensions import Unpack

from h5ckpt._errors import CheckpointError, warn, warn_once
from h5ckpt._io.files import PathLike, StorageOptions, locate_place
from h5ckpt._load.placement import MapLocation
from h5ckpt._ranks import SOLO, Group, Ranks
from h5ckpt._runs.folder import Listing, RunFolder
from h5ckpt._runs.pending import PendingStep
from h5ckpt._runs.pool import check_comparable
from h5ckpt._runs.preemption import PreemptionWatch
from h5ckpt._runs.resuming import Resuming
from h5ckpt._runs.retention import KeepBest, Retention
from h5ckpt._runs.steps import PASSING_ERRORS, Metrics, Step, named_step
from h5ckpt._runtime import claims
from h5ckpt._save.engine import Engine
from h5ckpt._save.futures import SaveFuture
from h5ckpt._save.options import SaveKeywords, SaveOptions
from h5ckpt._save.requests import SaveRequest
from h5ckpt._save.result import SaveResult
from h5ckpt._save.saver import Saver, engine_of
from h5ckpt._tensors.private import tree_map


class CheckpointManager:
    """Keeps a folder of `step-<number>.h5` files, saved in the background. Leaving a `with` block closes it.

    A step is kept if any rule keeps it, and all are kept if there is no rule. Steps are pruned only after a
    later one is committed.

    Args:
        directory: A path or an fsspec URI.
        keep_last: Keep this many of the latest steps.
        keep_every: Keep steps that are multiples of this.
        keep_best: Keep the step with the best metric, as in `("loss", "min")`, or the best few: `("loss", "min", 3)`.
        sharded: Save each step as a folder with `h5ckpt.distributed`. Every rank must then make every call.
        group: With `sharded`, the ranks that take part. By default, all.
        incremental: Keep the tensors that do not change in `shared-*.h5` files, written once for all steps.
        handle_preemption: Until `close`, let SIGTERM and SIGUSR1 set `should_stop()` rather than end the process.
        saver: Whose settings and staging memory to use. The caller closes it.
        options: The keywords of `h5ckpt.save`. A `metadata` dict is stored beside "step" and "metrics".
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: KeepBest | None = None,
        sharded: bool = False,
        group: Group = None,
        incremental: bool = False,
        handle_preemption: bool = False,
        saver: Saver | None = None,
        storage_options: StorageOptions = None,
        **options: Unpack[SaveKeywords],
    ) -> None:
        retention, self._options = Retention(keep_last, keep_every, keep_best), SaveOptions(**options)
        if not isinstance(self._options.metadata, Mapping | None):
            raise TypeError("A manager's metadata must be a dict, as the step and the metrics are added to it")
        if incremental:
            check_comparable(self._options.checksum)
        if group is not None and not sharded:
            raise ValueError("group= names the ranks that save each step together. Pass sharded=True too.")
        self._incremental, self._sharded, self._group = incremental, sharded, group
        place = locate_place(directory, storage_options)
        self._folder = RunFolder(place, retention, prefers_folders=sharded, fsync=self._options.fsync)
        self._folder.take_over()
        self._engine, self._owns_engine = (Engine(), True) if saver is None else (engine_of(saver), False)
        self._pending: list[Step] = []
        self._has_saved = False
        self._announced_later: set[int] = set()
        self._watch = PreemptionWatch() if handle_preemption else None

    def save(self, step: int, obj: Any, metrics: Metrics | None = None) -> Future[SaveResult]:
        """Capture `obj`, and write it in the background. The future resolves after the commit and the pruning."""
        planning = self._engine.ranks(self._group).in_planning if self._sharded else SOLO
        with planning.failing_together():
            number, scores = _checked_step(step), tree_map(_as_number, dict(metrics or {}))
            best, folder = self._folder.retention.best, self._folder.place.name
            if best is not None and scores and not isinstance(scores.get(best[0]), int | float):
                problem = f"a step has no number for {best[0]!r}, the metric of keep_best, among {list(scores)}."
                warn_once(folder, problem)
            self._warn_of_later_step(number)
        metadata = {**(self._options.metadata or {}), "step": number, "metrics": scores}
        options = dataclasses.replace(self._options, metadata=metadata)
        new = named_step(self._folder.place, number, self._sharded)
        tidies = not self._engine.is_mock and self._ranks.rank == 0
        if self._incremental and not self._has_saved:  # what a killed save has left may take the room for this one
            self._engine.enqueue(self._folder.place, self._folder.collect if tidies else lambda: None)
        self._has_saved, pending = True, PendingStep(self._folder, new, self._pending[:], self._incremental, tidies)
        self._pending.append(new)
        try:
            if self._sharded:
                from h5ckpt._distributed.planning import sharded_request

                request = sharded_request(obj, new.place, options, self._engine, self._group, pending.basis)
            else:
                request = SaveRequest(obj, new.place, options, pending.basis)
            then = None if self._engine.is_mock else lambda result: pending.note_commit(metadata, result)
            future = self._engine.submit(request, then=then, orphan_check=pending.orphan_check)
        except BaseException:
            self._pending.remove(new)
            pending.end()
            raise
        future.add_done_callback(lambda _: self._end(pending, future))
        return future

    def _end(self, pending: PendingStep, future: SaveFuture[SaveResult]) -> None:
        self._pending.remove(pending.step)
        pending.end(has_failed=future.failure is not None)

    def _warn_of_later_step(self, number: int) -> None:
        pending, has_failed_to_load = self._pending[:], self._folder.catalog.has_failed_to_load
        sound = (step for step in reversed(self._folder.known.values()) if not has_failed_to_load(step.number))
        later = max([*pending, *islice(sound, 1)], key=lambda step: step.number, default=None)
        if later is None or later.number <= number or later.number in self._announced_later:
            return
        self._announced_later.add(later.number)
        with suppress(OSError):
            if later not in pending and not later.is_committed():
                return
        warn(
            f"Saving step {number} in {self._folder.place.name}, which also has step {later.number}: a resume would "
            f"take step {later.number}. If that belongs to an abandoned run, remove the later steps with "
            "manager.delete(step), or use a new folder."
        )

    @property
    def _ranks(self) -> Ranks:
        return self._engine.ranks(self._group).in_call if self._sharded else SOLO

    def _wait(self) -> None:
        self._engine.wait()
        claims.wait_for(self._folder.place.identity, and_below=True)  # the saves of other managers

    def _listing(self) -> Listing:
        self._wait()
        return self._folder.settled_listing()

    def _step(self, step: int) -> Step:
        self._wait()
        if (found := self._folder.find(_checked_step(step))) is None:
            problem = f"No step {step}; the latest are {self.steps()[-10:]}"
            raise FileNotFoundError(errno.ENOENT, problem, self._folder.place.name)
        return found

    def steps(self) -> list[int]:
        """Give the saved steps in order. Like every method that reads, this waits for pending saves."""
        return list(self._listing().steps)

    def path(self, step: int) -> str:
        """Give the path or URI of a saved step."""
        return self._step(step).place.name

    def metrics(self, step: int) -> dict[str, Any]:
        """Give the metrics that a step was saved with."""
        found = self._step(step)
        try:
            return found.contents().metrics or {}
        except PASSING_ERRORS:
            raise
        except CheckpointError as error:
            raise type(error)(f"The metrics of step {step} cannot be read: {error}") from error

    def best_step(self) -> int | None:
        """Give the step with the best metric of `keep_best`, or None if no step has that metric."""
        if self._folder.retention.best is None:
            raise RuntimeError("best_step() needs a metric, as in CheckpointManager(..., keep_best=('loss', 'min'))")
        self._wait()
        return self._folder.best_step()

    def delete(self, step: int) -> None:
        """Remove a step whatever the rules say, and the shared files that only it needed."""
        ranks = self._ranks

        def on_first_rank() -> None:
            if ranks.rank == 0:
                number = self._step(step).number
                both = (named_step(self._folder.place, number, sharded) for sharded in (False, True))
                self._folder.delete(found for found in both if found.is_committed())

        ranks.all(on_first_rank)

    def load(self, step: int, map_location: MapLocation = None, *, into: Any = None, **options: Any) -> Any:
        """Load a step as `h5ckpt.load` does, or fill and return `into` as `load_into` or `distributed.load` does."""
        ranks = self._ranks if self._sharded and into is not None else None  # without a target, a rank may load alone
        return Resuming(self._folder, ranks, map_location, into, options).named(lambda: self._step(step))

    def load_latest(
        self, map_location: MapLocation = None, *, into: Any = None, **options: Any
    ) -> tuple[int, Any] | None:
        """Load and verify the newest sound step, as `(step, obj)`. Takes the options of `load`.

        Warns of each damaged step that it passes over. Gives None only if there is no step; if all are damaged,
        raises, so that a run never starts from zero unnoticed.
        """
        ranks = self._ranks if self._sharded else None
        return Resuming(self._folder, ranks, map_location, into, options).latest(self._listing)

    def should_stop(self) -> bool:
        """Tell whether SIGTERM or SIGUSR1 has come, to any rank if `sharded`. Needs `handle_preemption=True`."""
        watch = self._watch
        if watch is None:
            raise RuntimeError("should_stop() needs CheckpointManager(..., handle_preemption=True)")
        return self._ranks.any_of(watch.seen)[0]

    def close(self) -> None:
        """Finish the pending saves, and raise a failure that nobody has collected."""
        try:
            if self._owns_engine:
                self._engine.close()
            else:
                self._engine.wait()
                self._engine.raise_unseen_failure()
        finally:
            if self._watch is not None:
                self._watch.close()

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()


def _checked_step(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"The step comes first, and must be an int, not a {type(step).__name__}")
    if operator.index(step) < 0:
        raise ValueError(f"A step cannot be negative, and this is {step}")
    return operator.index(step)


def _as_number(metric: Any) -> Any:
    if isinstance(metric, torch.Tensor | np.ndarray | np.generic):
        return metric.item() if np.prod(metric.shape) == 1 else metric.tolist()
    return float(metric) if isinstance(metric, numbers.Real) and not isinstance(metric, int) else metric
