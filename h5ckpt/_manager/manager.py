"""Saves, prunes and resumes the checkpoints of one run."""

import dataclasses
import numbers
import operator
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing
from types import TracebackType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, NewerFormatError, logger, warn
from h5ckpt._io import pending
from h5ckpt._io.files import PathLike, StorageOptions, locate_place
from h5ckpt._io.locations import Place
from h5ckpt._load.placement import MapLocation
from h5ckpt._loading import load, load_into
from h5ckpt._manager.retention import KeepBest, Metrics, Retention
from h5ckpt._manager.signals import PreemptionWatch
from h5ckpt._manager.steps import StepFolder
from h5ckpt._readers.opening import open_checkpoint
from h5ckpt._save import groups
from h5ckpt._save.engine import Engine
from h5ckpt._save.job import SaveResult
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.saver import Saver, engine_of, request
from h5ckpt._stores.verifying import verify_store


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
        handle_preemption: bool = False,
        saver: Saver | None = None,
        storage_options: StorageOptions = None,
        **options: Any,
    ) -> None:
        self._retention, self._options = Retention(keep_last, keep_every, keep_best), SaveOptions(**options)
        if not isinstance(self._options.metadata, Mapping | None):
            raise TypeError("A manager's metadata must be a dict, as the step and the metrics are added to it")
        self._folder, self._sharded = StepFolder(locate_place(directory, storage_options)), sharded
        self._engine, self._owns_engine = (Engine(), True) if saver is None else (engine_of(saver), False)
        self._metrics: dict[int, Metrics] = {}
        self._damaged: set[int] = set()
        self._folder.remove_abandoned()
        self._watch = PreemptionWatch() if handle_preemption else None

    def save(self, step: int, obj: Any, metrics: Metrics | None = None) -> Future[SaveResult]:
        """Capture `obj`, and write it in the background. The future resolves after the commit and the pruning."""
        step = _checked_step(step)
        scores = tree_map(_as_number, dict(metrics or {}))
        best = self._retention.best
        if best is not None and scores and not isinstance(scores.get(best[0]), int | float):
            warn(f"Step {step} has no number for {best[0]!r}, the metric of keep_best, among {list(scores)}.")
        metadata = {**(self._options.metadata or {}), "step": step, "metrics": scores}
        options, place = (
            dataclasses.replace(self._options, metadata=metadata),
            self._folder.new_step(step, self._sharded),
        )
        prunes = not self._sharded or groups.rank_and_size(None)[0] == 0

        def then_prune(write: Callable[[], SaveResult]) -> SaveResult:
            result = write()
            self._metrics[step] = scores
            self._damaged.discard(step)
            if prunes and not self._engine.is_mock:
                self._prune(step)
            return result

        if not self._sharded:
            return self._engine.async_save(*request(obj, place, options), then_prune)
        from h5ckpt._distributed.calls import ShardedSave  # importing DCP takes a second

        return ShardedSave(obj, place, options, self._engine, None).start(then_prune)

    def _prune(self, newest: int) -> None:
        """Later steps, left by a run that was rolled back, and unreadable ones neither count nor go."""
        try:
            self._folder.remove_abandoned(before=newest)
            if self._retention.keeps_all:
                return
            steps = {step: at for step, at in self._folder.committed(self._sharded).items() if step <= newest}
            for step in steps.keys() - self._metrics.keys() - self._damaged:
                if (metrics := self._folder.metrics(*steps[step])) is not None:
                    self._metrics[step] = metrics
            self._metrics = {step: metrics for step, metrics in self._metrics.items() if step in steps}
            for step in self._retention.expendable(self._metrics):
                self._folder.remove(*steps[step])
        except OSError as error:
            logger.warning("%s: step %d is saved, but pruning failed: %s", self._folder.place.name, newest, error)

    def _committed(self) -> dict[int, Place]:
        self._engine.wait()
        pending.wait_for(self._folder.place.identity, and_below=True)  # those of other managers
        return {step: place for step, (place, _) in self._folder.committed(self._sharded).items()}

    def steps(self) -> list[int]:
        """Give the saved steps in order, after waiting for pending saves."""
        return list(self._committed())

    def load(self, step: int, map_location: MapLocation = None, *, into: Any = None, **options: Any) -> Any:
        """Load a step as `h5ckpt.load` does, or fill and return `into` as `load_into` or `distributed.load` does."""
        steps = self._committed()
        if _checked_step(step) not in steps:
            raise FileNotFoundError(2, f"No step {step}; the latest are {list(steps)[-10:]}", self._folder.place.name)
        place: Any = steps[step]
        if into is None:
            return load(place, map_location, **options)
        if self._sharded:
            from h5ckpt._distributed import calls

            calls.load(into, place, **options)
        else:
            load_into(into, place, **options)
        return into

    def load_latest(
        self, map_location: MapLocation = None, *, into: Any = None, **options: Any
    ) -> tuple[int, Any] | None:
        """Verify and load the newest sound step, as `(step, obj)`. Takes the options of `load`.

        Warns of each damaged step that it passes over. Gives None only if there is no step; if all are damaged,
        raises, so that a run never starts from zero unnoticed.
        """
        steps, reasons = self._on_all_ranks(self._committed)[0], []
        for step, place in reversed(steps.items()):
            found = [reason for reason in self._on_all_ranks(lambda at=place: self._damage(at)) if reason]  # type: ignore[misc]
            if not found:
                return step, self.load(step, map_location, into=into, **options)
            self._damaged.add(step)
            self._metrics.pop(step, None)
            reasons.append(f"Step {step}: {found[0]}")
            warn(f"Skipping step {step}, which is damaged: {found[0]}")
        if reasons:
            raise CorruptCheckpointError(
                f"Every step in {self._folder.place.name} is damaged. Restore one from a copy, or move them away to "
                "start from zero.\n" + "\n".join(reasons)
            )
        return None

    def _on_all_ranks(self, task: Callable[[], Any]) -> list[Any]:
        return groups.on_every_rank(task, None) if self._sharded else [task()]

    def _damage(self, place: Place) -> str | None:
        rank, world_size = groups.rank_and_size(None) if self._sharded else (0, 1)
        try:
            checkpoint = open_checkpoint(place, tolerant=True)
            with closing(checkpoint.store):
                verify_store(checkpoint.store, share=slice(rank, None, world_size))
        except NewerFormatError:
            raise  # going back a step would overwrite it
        except CheckpointError as error:
            return str(error)
        return None

    def should_stop(self) -> bool:
        """Tell whether SIGTERM or SIGUSR1 has come, to any rank if `sharded`. Needs `handle_preemption=True`."""
        watch = self._watch
        if watch is None:
            raise RuntimeError("should_stop() needs CheckpointManager(..., handle_preemption=True)")
        return any(self._on_all_ranks(lambda: watch.seen))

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
