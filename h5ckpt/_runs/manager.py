"""Saves, prunes and resumes the checkpoints of one run."""

import dataclasses
import errno
import functools
import numbers
import operator
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from types import TracebackType
from typing import Any

import numpy as np
import torch
from typing_extensions import Unpack

from h5ckpt._distributed.calls import sharded_request
from h5ckpt._errors import CheckpointError, check_count, warn, warn_once
from h5ckpt._format.dtypes import UNKNOWN
from h5ckpt._load.placement import MapLocation
from h5ckpt._ranks import SOLO, Group, Ranks, rank_and_size
from h5ckpt._restore.app_state import refusing_per_rank
from h5ckpt._runs.folder import PendingStep, RunFolder, log_save
from h5ckpt._runs.local_tier import LocalTier
from h5ckpt._runs.pool import check_comparable
from h5ckpt._runs.resuming import Resuming
from h5ckpt._runs.retention import KeepBest, Retention
from h5ckpt._runs.run import Run
from h5ckpt._runs.schedule import PreemptionWatch, Schedule
from h5ckpt._runs.steps import TRANSIENT_ERRORS, Contents, Metrics, Stamp, Step, named_step
from h5ckpt._runtime import pending, signals
from h5ckpt._save.api import Saver, engine_of
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import ResumableOptions, SaveKeywords, SaveOptions
from h5ckpt._save.planning import REFERENCES, SaveHooks, SaveRequest, refusal, refuse_torch_compatible
from h5ckpt._save.queue import SaveResult
from h5ckpt._storage import PathLike, StorageOptions, locate_place
from h5ckpt._tensors.private import tree_map
from h5ckpt._tree.encoding import require_within_limits
from h5ckpt._write.plan import Written


class CheckpointManager:
    """Keeps a folder of `step-<number>.h5` files, saved in the background. Leaving a `with` block closes it.

    A step is kept if any rule keeps it, and all are kept if there is no rule. Steps are pruned only after a
    later one is committed. If the run diverges, its last finite step is kept too.

    Args:
        directory: A path or an fsspec URI.
        local_directory: A fast folder on each host. Saves commit there, and are copied to `directory` from there.
        save_every_steps: Make `should_save` true at multiples of this.
        save_every_seconds: Make `should_save` true once so long has passed since the last save began.
        max_failures: How many saves in a row may fail with a warning before one raises.
        keep_last: Keep this many of the latest steps.
        keep_every: Keep the first step at or after each multiple of this.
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
        local_directory: PathLike | None = None,
        save_every_steps: int | None = None,
        save_every_seconds: float | None = None,
        max_failures: int = 0,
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
        retention, self._options = Retention(keep_last, keep_every, keep_best), ResumableOptions.of(options)
        if not isinstance(self._options.metadata, Mapping | None):
            raise TypeError("A manager's metadata must be a dict, as the step and the metrics are added to it")
        if incremental:
            check_comparable(self._options.checksum)
        if group is not None and not sharded:
            raise ValueError("group= names the ranks that save each step together. Pass sharded=True too.")
        check_count("max_failures", max_failures, least=0)
        self._schedule = Schedule(save_every_steps, save_every_seconds)
        self._max_failures = max_failures or 0
        self._failures = 0
        self._incremental, self._sharded, self._group = incremental, sharded, group
        place = locate_place(directory, storage_options)
        if sharded:
            refuse_torch_compatible(place.name, self._options)
        elif incremental and self._options.torch_compatible:
            raise refusal(place.name, REFERENCES)
        self._folder = RunFolder(place, retention, prefers_folders=sharded, fsync=self._options.fsync)
        if not sharded or rank_and_size(group)[0] == 0:
            self._folder.take_over()
        self._tier: LocalTier | None = None
        self._engine, self._owns_engine = (Engine(), True) if saver is None else (engine_of(saver), False)
        if local_directory is not None and not self._engine.is_mock:
            self._tier = LocalTier(locate_place(local_directory), self._folder, sharded, self._options.fsync)
        self._run = Run(self._folder, self._tier)
        self._went_back_to: int | None = None  # by `load_latest(finite=True)`, until the next save
        self._pending: list[Step] = []
        self._has_saved = False
        self._resumed: Any = None  # the target of `load_latest`, until saving is prepared for
        self._agreed_stop: bool | None = None  # by the last `should_save`, until `should_stop` gives it
        self._watch = PreemptionWatch() if handle_preemption else None

    def save(self, step: int, obj: Any, metrics: Metrics | None = None) -> Future[SaveResult]:
        """Capture `obj`, and write it in the background. The future resolves after the commit and the pruning.

        With a `local_directory`, that is the commit there.
        """
        if self._tier is not None and self._tier.mirror is not None:
            self._tier.mirror.check_open()
        planning = self._planning_ranks
        with planning.failing_together():
            require_within_limits(metrics, self._folder.place.name)
            number, scores = _checked_step(step), tree_map(_as_number, dict(metrics or {}))
            best, folder = self._folder.retention.best, self._folder.place.name
            if best is not None and scores and not isinstance(scores.get(best[0]), int | float):
                problem = f"a step has no number for {best[0]!r}, the metric of keep_best, among {list(scores)}. "
                problem += "Nothing is pruned until some step has one."
                warn_once(folder, problem)
            takes_lease = not self._engine.is_mock
            stamp = None if planning.rank else self._run.stamp(number, self._went_back_to, takes_lease)
            self._went_back_to = None
        metadata = {**(self._options.metadata or {}), "step": number, "metrics": scores}
        options = dataclasses.replace(self._options, metadata=metadata)
        self._schedule.restart_clock()
        self._resumed = None
        run = self._folder if self._tier is None else self._tier.start(planning, self._group)
        problem = (
            f"Step {number} was not saved in {self._folder.place.name}: it holds a PerRank, and one file keeps only "
            "one rank's. Pass sharded=True on every rank. If each rank has a folder of its own, drop the PerRank."
        )
        is_one_of_many = not self._sharded and rank_and_size()[1] > 1
        # Once the step is pinned, its save must reach the engine.
        with signals.held(), refusing_per_rank(problem if is_one_of_many else None):
            future = self._submit(named_step(run.place, number, self._sharded), run, obj, options, stamp)
        if self._tier is not None:
            self._tier.finish_if_exiting()
        return future

    def _submit(
        self, new: Step, run: RunFolder, obj: Any, options: SaveOptions, stamp: Stamp | None
    ) -> Future[SaveResult]:
        """Only the first rank has a stamp."""
        is_first = stamp is not None
        tier, is_mock, number, metadata = self._tier, self._engine.is_mock, new.number, options.metadata
        tidies = is_first and not is_mock and tier is None
        if self._incremental and not self._has_saved:  # what a killed save has left may take the room for this one
            self._engine.enqueue(run.place, run.collect if tidies else lambda: None, changes_place=False)
        self._has_saved, saving = True, PendingStep(run, new, self._pending[:], self._incremental, tidies)
        self._pending.append(new)

        def after_commit(result: SaveResult, written: Written) -> None:
            contents = Contents(metadata, stamp=stamp, nonfinite=written.nonfinite - {UNKNOWN}, is_noted=True)
            self._failures, saving.is_committed = 0, True
            if tier is None and not is_mock:
                saving.note_commit(contents, result)
            elif tier is not None:
                if is_first:
                    log_save(run.place, f"step {number}", result)
                tier.note_commit(new, contents)

        def at_end() -> None:
            self._pending.remove(new)
            saving.end()

        if self._sharded:
            is_shared = tier is None or tier.is_shared
            request = sharded_request(
                obj, new.place, options, self._engine, self._group, saving.dedup_source, is_shared
            )
        else:
            request = SaveRequest(obj, new.place, options, saving.dedup_source)
        request = dataclasses.replace(request, run=stamp._asdict() if stamp else {}, is_new=number not in run.known)
        tolerates = functools.partial(self._note_failure, number) if self._max_failures or tier else None
        return self._engine.submit(request, hooks=SaveHooks(after_commit, tolerates, at_end, saving.orphan_check))

    def _note_failure(self, number: int, error: Exception) -> bool:
        """Return whether training may go on."""
        self._failures += 1
        if self._tier is not None:
            self._tier.note_failure(error)
        if is_tolerated := self._failures <= self._max_failures:
            count = f"failure {self._failures} in a row, and max_failures is {self._max_failures}"
            warn(f"Step {number} of {self._folder.place.name} was not saved. That is {count}. {error}")
        return is_tolerated

    def should_save(self, step: int) -> bool:
        """Return whether a save is due, or `should_stop()` is true. If `sharded`, every rank gets the same answer."""
        schedule, watch = self._schedule, self._watch
        if self._resumed is not None:
            self._prepare()
        if schedule.every_seconds is None and watch is None:
            if schedule.every_steps is None:
                raise RuntimeError("should_save() needs save_every_steps, save_every_seconds or handle_preemption")
            return schedule.is_step_due(_checked_step(step))
        ranks = self._ranks
        is_time = not ranks.rank and not self._pending and schedule.is_time_up()
        is_time, self._agreed_stop = ranks.any_of(is_time, watch is not None and watch.seen)
        return schedule.is_step_due(_checked_step(step)) or is_time or self._agreed_stop

    def _prepare(self) -> None:
        """A program that resumes a state and then asks when to save will save that state."""
        state, self._resumed = self._resumed, None
        rank, world_size = rank_and_size(self._group)
        if state is not None and not self._has_saved and (self._sharded or rank == 0):
            self._engine.prepare(state, world_size=world_size if self._sharded else None)

    @property
    def _ranks(self) -> Ranks:
        return self._engine.ranks(self._group).in_call if self._sharded else SOLO

    @property
    def _planning_ranks(self) -> Ranks:
        return self._engine.ranks(self._group).in_planning if self._sharded else SOLO

    def _wait(self, for_copies: bool = True) -> None:
        self._engine.wait()
        pending.wait(pending.concerning(self._folder.place.identity), raises=False)  # the saves of other managers
        if self._tier is not None and for_copies:
            self._tier.settle()

    def _wait_until_durable(self) -> None:
        self._wait()
        if self._tier is not None:
            self._tier.flush()

    def _start_tier(self) -> None:
        if self._tier is not None:
            self._tier.start(self._planning_ranks, self._group)

    def _wait_to_resume(self) -> None:
        self._wait()
        for save in pending.concerning(self._folder.place.identity):
            if save.unseen_failure is not None:
                warn(f"{save.name} was not saved, so an earlier step is resumed: {save.failure}")

    def _step(self, step: int) -> Step:
        self._wait()
        found, tier = self._folder.find(number := _checked_step(step)), self._tier
        if tier is not None:
            found = tier.nearest_copy(tier.steps().get(number), found) or found
        if found is None:
            problem = f"No step {step}; the latest are {self.steps()[-10:]}"
            raise FileNotFoundError(errno.ENOENT, problem, self._folder.place.name)
        return found

    def steps(self, durable: bool = False, finite: bool = False) -> list[int]:
        """Return the steps in order, but for abandoned ones. Like every method that reads, it waits for pending saves.

        Args:
            durable: Leave out those that are only in `local_directory` as yet.
            finite: Leave out those that have diverged: a tensor holds NaN or inf that was finite earlier in the run.
        """
        self._wait(for_copies=not durable)
        history = self._run.history(self._folder.steps(), with_local=not durable)
        history.require_exact()
        diverged = self._run.diverged(history, reads=True) if finite else {}
        return [number for number in history.steps if number not in diverged]

    def path(self, step: int) -> str:
        """Return the path or URI of a saved step. It lies in `local_directory` only until the step is durable."""
        found = self._step(step)
        return (found if self._tier is None else self._tier.lasting_copy(found)).place.name

    def metrics(self, step: int) -> dict[str, Any]:
        """Return the metrics that a step was saved with."""
        found = self._step(step)
        try:
            return found.contents().metrics or {}
        except TRANSIENT_ERRORS:
            raise
        except CheckpointError as error:
            raise type(error)(f"The metrics of step {step} cannot be read: {error}") from error

    def best_step(self) -> int | None:
        """Return the step with the best metric of `keep_best`, or None if no step has that metric."""
        if self._folder.retention.best is None:
            raise RuntimeError("best_step() needs a metric, as in CheckpointManager(..., keep_best=('loss', 'min'))")
        self._wait_until_durable()
        return self._run.best_step(self._run.history(self._folder.steps()))

    def delete(self, step: int) -> None:
        """Remove a step whatever the rules say, and the shared files that only it needed."""
        ranks, number = self._ranks, _checked_step(step)

        def check() -> None:
            if self._tier is not None:
                self._wait_until_durable()
            if ranks.rank == 0:
                self._step(number)

        def remove_durable() -> None:
            both = (named_step(self._folder.place, number, sharded) for sharded in (False, True))
            self._folder.delete(found for found in both if found.is_committed())

        self._start_tier()
        ranks.all(check)
        if (tier := self._tier) is not None:  # first, or a restarted job would copy it again
            ranks.all(lambda: tier.delete(number))
        ranks.all(lambda: None if ranks.rank else remove_durable())

    def load(self, step: int, map_location: MapLocation = None, *, into: Any = None, **options: Any) -> Any:
        """Load a step as `h5ckpt.load` does, or fill and return `into` as `load_into` or `distributed.load` does."""
        ranks = self._ranks if self._sharded and into is not None else None  # without a target, a rank may load alone
        return Resuming(self._run, self._tier, ranks, map_location, into, options).named(lambda: self._step(step))

    def load_latest(
        self, map_location: MapLocation = None, *, into: Any = None, finite: bool = False, **options: Any
    ) -> tuple[int, Any] | None:
        """Load and verify the sound step that was saved last, as `(step, obj)`. Takes the options of `load`.

        Warns of each damaged step that it passes over. Returns None only if there is no sign of a run, so that one
        never starts from zero unnoticed.

        Args:
            finite: Go back to the last step that has not diverged. The next save abandons the steps after it.
        """
        ranks, self._resumed = self._ranks if self._sharded else None, into
        if self._tier is not None and (self._sharded or self._tier.inherits_steps):
            self._start_tier()
        found = Resuming(self._run, self._tier, ranks, map_location, into, options).latest(self._wait_to_resume, finite)
        self._went_back_to = found[0] if found and finite else None
        return found

    def should_stop(self) -> bool:
        """Return whether SIGTERM or SIGUSR1 has come, to any rank if `sharded`. Needs `handle_preemption=True`."""
        watch = self._watch
        if watch is None:
            raise RuntimeError("should_stop() needs CheckpointManager(..., handle_preemption=True)")
        # After `should_save`, its answer stands. A signal that came since must not end the loop without a save.
        agreed, self._agreed_stop = self._agreed_stop, None
        return self._ranks.any_of(False, watch.seen)[1] if agreed is None else agreed

    def close(self) -> None:
        """Finish the pending saves and their copies, and raise a failure that nobody has collected."""
        self._resumed = None
        with ExitStack() as stack:
            stack.callback(self._run.release)
            if self._watch is not None:
                stack.callback(self._watch.close)
            if self._tier is not None:
                stack.callback(self._tier.close)
            if self._owns_engine:
                self._engine.close()
            else:
                self._engine.wait()
                self._engine.raise_unseen_failure()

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
