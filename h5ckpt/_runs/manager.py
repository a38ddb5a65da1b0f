"""Saves, prunes and resumes the checkpoints of one run."""

import dataclasses
import errno
import numbers
import operator
from collections.abc import Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any

import numpy as np
import torch
from typing_extensions import Unpack

from h5ckpt._errors import CheckpointError, logger, warn, warn_once
from h5ckpt._io.files import PathLike, StorageOptions, locate_place
from h5ckpt._load.placement import MapLocation
from h5ckpt._ranks import rank_and_size, ranks_of
from h5ckpt._runs.history import History
from h5ckpt._runs.preemption import PreemptionWatch
from h5ckpt._runs.resuming import Resuming
from h5ckpt._runs.retention import KeepBest, Retention
from h5ckpt._runs.shared_files import new_shared_name
from h5ckpt._runs.steps import Metrics, Step, StepFolder
from h5ckpt._runtime import claims
from h5ckpt._save.engine import Engine
from h5ckpt._save.job import Job, SaveResult
from h5ckpt._save.options import SaveKeywords, SaveOptions
from h5ckpt._save.saver import Saver, engine_of
from h5ckpt._tensors.private import tree_map
from h5ckpt._write.plan import Basis

_EARLIER_STEPS_TRIED = 8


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
        incremental: bool = False,
        handle_preemption: bool = False,
        saver: Saver | None = None,
        storage_options: StorageOptions = None,
        **options: Unpack[SaveKeywords],
    ) -> None:
        self._retention, self._options = Retention(keep_last, keep_every, keep_best), SaveOptions(**options)
        if not isinstance(self._options.metadata, Mapping | None):
            raise TypeError("A manager's metadata must be a dict, as the step and the metrics are added to it")
        if incremental and not self._options.checksum:
            raise ValueError("incremental=True compares tensors by their checksums. Leave out checksum=False.")
        self._incremental = incremental
        self._folder, self._sharded = StepFolder(locate_place(directory, storage_options), sharded), sharded
        self._engine, self._owns_engine = (Engine(), True) if saver is None else (engine_of(saver), False)
        self._history = History(self._folder, self._retention)
        self._pending: dict[Future[SaveResult], int] = {}
        self._announced_later: set[int] = set()
        self._watch = PreemptionWatch() if handle_preemption else None

    def save(self, step: int, obj: Any, metrics: Metrics | None = None) -> Future[SaveResult]:
        """Capture `obj`, and write it in the background. The future resolves after the commit and the pruning."""
        number = _checked_step(step)
        scores = tree_map(_as_number, dict(metrics or {}))
        best, folder = self._retention.best, self._folder.place.name
        if best is not None and scores and not isinstance(scores.get(best[0]), int | float):
            warn_once(folder, f"a step has no number for {best[0]!r}, the metric of keep_best, among {list(scores)}.")
        self._warn_of_later_step(number)
        metadata = {**(self._options.metadata or {}), "step": number, "metrics": scores}
        options, new = dataclasses.replace(self._options, metadata=metadata), self._folder.new_step(number)
        if self._sharded:
            from h5ckpt._distributed.job import ShardedJob

            job: Job = ShardedJob(obj, new.place, options, self._engine, basis=self._basis(number))
        else:
            job = Job(obj, new.place, options, self._basis(number))
        if not self._engine.is_mock:
            prunes = not self._sharded or rank_and_size()[0] == 0
            job.after_commit = lambda: self._after_commit(number, new, scores, prunes)
        future = self._engine.save_in_background(job)
        self._pending[future] = number
        future.add_done_callback(self._pending.pop)
        return future

    def _basis(self, number: int) -> Basis | None:
        if not self._incremental:
            return None
        numbers = [*reversed(self._pending.copy().values()), *self._history.latest_up_to(number, _EARLIER_STEPS_TRIED)]
        earlier = tuple(self._folder.new_step(earlier).place for earlier in dict.fromkeys(numbers))
        return Basis(self._folder.place, earlier, new_shared_name(), is_pruned=not self._retention.keeps_all)

    def _warn_of_later_step(self, number: int) -> None:
        pending_step, latest = max(self._pending.copy().values(), default=-1), self._history.latest_sound()
        later = max(pending_step, -1 if latest is None else latest[0])
        if later <= number or later in self._announced_later:
            return
        self._announced_later.add(later)
        if later == pending_step or (latest is not None and latest[1].main_file.exists()):
            warn(
                f"Saving step {number} in {self._folder.place.name}, which also has step {later}: a resume would take "
                f"step {later}. If that belongs to an abandoned run, move the later steps away, or use a new folder."
            )

    def _after_commit(self, number: int, step: Step, metrics: Metrics, prunes: bool) -> None:
        self._history.note_commit(number, step, metrics)
        try:
            if prunes:
                self._history.prune(number)
        except OSError as error:
            logger.warning("%s: step %d is saved, but pruning failed: %s", self._folder.place.name, number, error)

    def _committed(self) -> dict[int, Step]:
        self._engine.wait()
        claims.wait_for(self._folder.place.identity, and_below=True)  # those of other managers
        return self._folder.committed()

    def _step(self, step: int) -> Step:
        steps = self._committed()
        if (found := steps.get(_checked_step(step))) is None:
            problem = f"No step {step}; the latest are {list(steps)[-10:]}"
            raise FileNotFoundError(errno.ENOENT, problem, self._folder.place.name)
        return found

    def steps(self) -> list[int]:
        """Give the saved steps in order. Like every method that reads, this waits for pending saves."""
        return list(self._committed())

    def path(self, step: int) -> str:
        """Give the path or URI of a saved step."""
        return self._step(step).place.name

    def metrics(self, step: int) -> dict[str, Any]:
        """Give the metrics that a step was saved with."""
        found = self._step(step)
        if (metadata := found.metadata()) is None:
            raise CheckpointError(f"{found.place.name} cannot be read. `h5ckpt verify` tells what is wrong with it.")
        return _metrics_in(metadata)

    def best_step(self) -> int | None:
        """Give the step with the best metric of `keep_best`, or None if no step has that metric."""
        if self._retention.best is None:
            raise RuntimeError("best_step() needs a metric, as in CheckpointManager(..., keep_best=('loss', 'min'))")
        steps = {number: step for number, step in self._committed().items() if number not in self._history.damaged}
        scores = {number: self._retention.score(_metrics_in(step.metadata() or {})) for number, step in steps.items()}
        best = self._retention.best_of({number: score for number, score in scores.items() if score is not None})
        return best[0] if best else None

    def load(self, step: int, map_location: MapLocation = None, *, into: Any = None, **options: Any) -> Any:
        """Load a step as `h5ckpt.load` does, or fill and return `into` as `load_into` or `distributed.load` does."""
        return Resuming(self._sharded, map_location, into, options).load(self._step(step).place)

    def load_latest(
        self, map_location: MapLocation = None, *, into: Any = None, **options: Any
    ) -> tuple[int, Any] | None:
        """Load and verify the newest sound step, as `(step, obj)`. Takes the options of `load`.

        Warns of each damaged step that it passes over. Gives None only if there is no step; if all are damaged,
        raises, so that a run never starts from zero unnoticed.
        """
        resuming = Resuming(self._sharded, map_location, into, options)
        return resuming.latest(self._folder.place.name, self._committed, self._history.damaged)

    def should_stop(self) -> bool:
        """Tell whether SIGTERM or SIGUSR1 has come, to any rank if `sharded`. Needs `handle_preemption=True`."""
        watch = self._watch
        if watch is None:
            raise RuntimeError("should_stop() needs CheckpointManager(..., handle_preemption=True)")
        return ranks_of(None).any_of(watch.seen)[0] if self._sharded else watch.seen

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


def _metrics_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    metrics = metadata.get("metrics")
    return metrics if isinstance(metrics, dict) else {}
