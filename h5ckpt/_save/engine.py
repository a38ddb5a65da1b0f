"""Starts jobs, and shares a queue, staging memory and workers between them."""

import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from h5ckpt._errors import CheckpointError, SaveAborted
from h5ckpt._ranks import ByGroup, Ranks
from h5ckpt._runtime import forks, signals
from h5ckpt._runtime.claims import Claim, order_lock
from h5ckpt._runtime.latch import Latch
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._save.encoding import Encoding
from h5ckpt._save.futures import SaveFuture
from h5ckpt._save.job import Chore, Job, Means, SaveResult
from h5ckpt._save.queue import Queue, is_in_callback
from h5ckpt._save.staging import Stager, devices_of
from h5ckpt._tensors import devices
from h5ckpt._write.plan import Tuning
from h5ckpt._write.workers import Workers


class Outcome(NamedTuple):
    """All that is kept of a finished background save."""

    result: SaveResult | None
    problem: str | None


@dataclass
class _State:
    means: Means
    stager: Stager
    queue: Queue = field(default_factory=Queue)
    unresolved: deque[SaveFuture[Any]] = field(default_factory=deque)  # of background jobs, in order
    failed: list[SaveFuture[Any]] = field(default_factory=list)  # until their failure has been seen
    outcomes: list[Outcome] = field(default_factory=list)  # until `finalize` takes them


class Engine:
    def __init__(
        self,
        *,
        on_device: bool = False,
        max_staging_bytes: int | None = None,
        writer: str = "auto",
        worker: str = "auto",
        tuning: Tuning | None = None,
        keep_outcomes: bool = False,
    ) -> None:
        self.is_mock, self._keeps_outcomes, self._closed = writer == "mock", keep_outcomes, False
        self.queue_ranks = ByGroup(Ranks)
        self._states = forks.PerProcess(
            lambda: _State(
                Means(writer, tuning or Tuning(), Encoding(), Workers(worker)), Stager(on_device, max_staging_bytes)
            )
        )

    @property
    def means(self) -> Means:
        return self._states.get().means

    @property
    def stager(self) -> Stager:
        return self._states.get().stager

    @property
    def is_idle(self) -> bool:
        return not self._states.get().queue.unfinished

    def save(self, job: Job) -> SaveResult:
        """Run a job straight from the caller's memory, after those already queued, and wait for it."""
        with signals.held():
            self._start(job)
            self._hold_caller(job, job.future.finished)
            return job.future.result()

    def save_in_background(self, job: Job) -> Future[SaveResult]:
        """Return once the job has captured the caller's state."""
        with signals.held():
            job.in_background = True
            self._start(job)
            self._states.get().unresolved.append(job.future)
            self._hold_caller(job, job.capture.caller_free)
            if job.is_collective:  # another rank may have collected the failure, and would be alone in this save
                self.raise_unseen_failure(but=job.future)
            return job.future

    def do_in_turn(self, chore: Chore) -> None:
        with signals.held():
            self._enlist(chore)
            chore.capture.note_copied()
            self._states.get().queue.submit(chore)
            self._states.get().unresolved.append(chore.future)

    def _enlist(self, job: Job) -> None:
        if self._closed:
            raise CheckpointError(f"{job.location.name} was not saved: this Saver is closed. Make a new one.")
        base = job.basis.earlier[0].identity if job.basis and job.basis.new_file is None else None
        job.means, job.claim, job.is_from_callback = self.means, Claim(job.location.identity, base), is_in_callback()

    def _start(self, job: Job) -> None:
        self._enlist(job)
        interrupt = None
        try:
            self._capture(job)
        except BaseException as error:
            if not job.capture.is_started:
                job.capture.note_copied()
            if not job.is_collective:
                job.release()
                raise
            job.failure, interrupt = error, None if isinstance(error, Exception) else error
            job.capture.free_caller()
        job.obj = None
        self._states.get().queue.submit(job)
        if interrupt is not None:
            job.future.settle()
            raise interrupt

    def _capture(self, job: Job) -> None:
        plan = job.plan = signals.interruptibly(job.encode)
        job.staging_seconds = time.perf_counter() - job.called_at
        if not job.in_background:
            plan.device_buffers = devices.buffer_pool_for(devices_of(plan.payloads))
            job.capture.note_copied()
            return
        self.stager.take(job.capture)
        if not job.is_collective:
            self.raise_unseen_failure()
        staging_at = time.perf_counter()
        job.may_use_helper = self.means.workers.may_use_helper(plan)
        collector_paused(self.stager.stage)(plan, job.capture, shared=job.may_use_helper)
        if not job.capture.is_partly_live:
            job.hand_over()
            job.capture.free_caller()
        job.staging_seconds += time.perf_counter() - staging_at

    @staticmethod
    def _hold_caller(job: Job, until: Latch) -> None:
        try:
            until.wait()
        except BaseException:
            # The caller's tensors are theirs again, so whatever was still to be read from them is void.
            job.abort()
            job.future.settle()
            if not job.future.cancelled() and not job.is_collective:
                job.future.finished.wait()  # for its temporary file to go; a second Ctrl-C ends this too
            raise

    def overlap_with(self, optimizer: torch.optim.Optimizer) -> None:
        self.stager.overlapped.add(optimizer)

    def wait(self) -> None:
        self._states.get().queue.wait()

    def _collect(self) -> _State:
        """Let go of the futures that are done."""
        state = self._states.get()
        with signals.held(), order_lock():
            while state.unresolved and state.unresolved[0].done():
                future = state.unresolved.popleft()
                if future.unseen_failure is not None:
                    state.failed.append(future)
                if self._keeps_outcomes:
                    state.outcomes.append(_outcome_of(future))
            state.failed = [future for future in state.failed if future.unseen_failure is not None]
        return state

    def raise_unseen_failure(self, but: SaveFuture[Any] | None = None) -> None:
        """Raise the oldest failure that nobody has collected. Later ones wait for later calls."""
        for future in self._collect().failed:
            if future is not but and (error := future.unseen_failure) is not None:
                future.settle()
                if isinstance(error, SaveAborted):
                    continue
                if hasattr(error, "add_note"):
                    error.add_note(f"This is the failure of an earlier background save, of {future.name}.")
                raise error

    def settle_failures(self) -> BaseException | None:
        """Count as seen the failures that the last `outcomes` told of, and give the first."""
        errors = [future.exception() for future in self._states.get().failed]
        return next(iter(errors), None)

    def outcomes(self) -> list[Outcome]:
        """Give the list of finished saves, from which the caller removes those that it has reported."""
        return self._collect().outcomes

    def close(self, abort: bool = False) -> None:
        state = self._states.get()
        with signals.held():
            for job in state.queue.unfinished[:] if abort else ():
                job.abort()
            state.queue.wait()
            self._closed = True
            state.queue.wait()  # for a save that another thread started meanwhile
            state.means.workers.close()
            state.stager.drop_memory()
            self.queue_ranks.clear()
            self.raise_unseen_failure()


def _outcome_of(future: SaveFuture[Any]) -> Outcome:
    if future.cancelled():
        return Outcome(None, f"{future.name} was cancelled")
    if future.failure is not None:
        return Outcome(None, f"{future.name}: {future.failure!r}")
    return Outcome(future.result(), None)
