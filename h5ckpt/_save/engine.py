"""Orders saves, and shares memory, layouts and a worker between them."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from h5ckpt._errors import CheckpointError
from h5ckpt._io.locations import Location
from h5ckpt._io.memory import collector_paused
from h5ckpt._io.pending import Claim
from h5ckpt._save.contents import Contents
from h5ckpt._save.job import SaveJob, SaveResult
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.snapshot import SaveAborted, Snapshot
from h5ckpt._save.staging import Stager
from h5ckpt._save.worker import TrackedFuture, Worker
from h5ckpt._save.writing import Layouts, Tuning
from h5ckpt._tensors import cuda

Result = TypeVar("Result")
# Runs on the worker around the write that it is given, to do more before the save counts as done.
Around = Callable[[Callable[[], SaveResult]], SaveResult]


class Engine:
    def __init__(
        self,
        *,
        on_device: bool = False,
        max_staging_bytes: int | None = None,
        writer: str = "auto",
        tuning: Tuning | None = None,
        keep_results: bool = False,
    ) -> None:
        self._staging = on_device, max_staging_bytes
        self._writer, self._tuning, self._keep_results = writer, tuning or Tuning(), keep_results
        self._layouts = Layouts()
        self._closed = False
        self._pid = 0
        self._adopt_process()

    @property
    def is_mock(self) -> bool:
        return self._writer == "mock"

    def _adopt_process(self) -> None:
        """Start afresh after a fork: the threads, the pending saves and the memory are the parent's."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._worker, self._stager = Worker(), Stager(*self._staging)
            self._submitting, self._is_staging = threading.RLock(), False
            self._snapshots: set[Snapshot] = set()
            self.futures: list[TrackedFuture[Any]] = []  # in order, until `take_finished`

    def _check_open(self, name: str) -> None:
        self._adopt_process()
        if self._closed:
            raise CheckpointError(f"{name} was not saved: this Saver is closed. Make a new one.")

    def save(self, flatten: Callable[[], Contents], location: Location, options: SaveOptions) -> SaveResult:
        """Save on the calling thread, straight from the caller's memory, after the saves already pending."""
        called_at = time.perf_counter()
        self._check_open(location.name)
        self._worker.wait_until_idle()
        job = SaveJob(flatten(), location, options, self._writer, called_at)
        try:
            job.snapshot.live_marks = cuda.mark({payload.device for payload in job.contents.payloads.values()})
            return job.run(self._tuning, self._layouts, in_background=False)
        finally:
            job.release()

    def async_save(
        self,
        flatten: Callable[[], Contents],
        location: Location,
        options: SaveOptions,
        around: Around = lambda write: write(),
    ) -> TrackedFuture[SaveResult]:
        called_at = time.perf_counter()
        self._check_open(location.name)
        future: TrackedFuture[SaveResult] = TrackedFuture(location.name)
        if not self._worker.is_current:
            with self._submitting:
                if not self._is_staging:
                    self._is_staging = True
                    try:
                        self._stage_and_submit(flatten, location, options, around, future, called_at)
                    finally:
                        self._is_staging = False
                    return future
        # A done-callback or a signal handler would wait for staging memory that its own thread holds.
        future.set_result(around(lambda: self.save(flatten, location, options)))
        future.finished.set()
        return future

    def _stage_and_submit(
        self,
        flatten: Callable[[], Contents],
        location: Location,
        options: SaveOptions,
        around: Around,
        future: TrackedFuture[SaveResult],
        called_at: float,
    ) -> None:
        self._stager.wait_until_free()
        self.raise_unseen_failure()
        staging_at = time.perf_counter()
        job = SaveJob(flatten(), location, options, self._writer, called_at)

        def write() -> SaveResult:
            job.claim.runner = threading.current_thread()
            try:
                return job.run(self._tuning, self._layouts, in_background=True)
            finally:
                job.claim.release()

        def clean_up() -> None:
            job.release()
            self._snapshots.discard(job.snapshot)

        try:
            with collector_paused():
                self._stager.stage(job.contents, job.snapshot)
            job.staging_seconds = time.perf_counter() - staging_at
            if not job.snapshot.live_bytes:
                job.snapshot.free_caller()
            job.claim.runner = self._worker.thread
            self._snapshots.add(job.snapshot)
            self.futures.append(future)
            self._worker.submit(future, lambda: around(write), clean_up)
            job.snapshot.caller_free.wait()
        except BaseException:
            # The caller's tensors are theirs again, so whatever was still to be read from them is void.
            job.snapshot.aborted.set()
            if future.cancel():
                future.settle()
                clean_up()
            raise

    def async_collective(
        self,
        location: Location,
        tensors: dict[Any, torch.Tensor],
        task: Callable[[dict[Any, torch.Tensor], Snapshot], Result],
    ) -> TrackedFuture[Result]:
        """Stage `tensors`, and run `task` on their copies. It always runs, as other ranks count on it."""
        self._check_open(location.name)
        future: TrackedFuture[Result] = TrackedFuture(location.name, cancellable=False)
        with self._submitting:
            self._stager.wait_until_free()
            self.raise_unseen_failure()
            snapshot = Snapshot()
            try:
                staged = self._stager.stage_tensors(tensors, snapshot)
            except BaseException:
                snapshot.release()
                raise
            claim = Claim(location.identity)

            def run() -> Result:
                claim.runner = threading.current_thread()
                try:
                    claim.wait_for_turn()
                    cuda.wait_on_host(marks)
                    snapshot.wait_until_staged()
                    return task(tensors if staged is None else staged, snapshot)
                finally:
                    claim.release()

            def clean_up() -> None:
                snapshot.release()
                self._snapshots.discard(snapshot)

            marks = cuda.mark({tensor.device for tensor in tensors.values()} if staged is None else ())
            if staged is not None:
                tensors = {}
                snapshot.free_caller()
            claim.runner = self._worker.thread
            self._snapshots.add(snapshot)
            self.futures.append(future)
            self._worker.submit(future, run, clean_up)
            try:
                snapshot.caller_free.wait()  # without staging, until the save is done
            except BaseException:
                snapshot.aborted.set()
                raise
        return future

    def run_behind(self, name: str, task: Callable[[], Result]) -> TrackedFuture[Result]:
        """Run `task` on the worker, after the saves already pending."""
        self._check_open(name)
        future: TrackedFuture[Result] = TrackedFuture(name)
        with self._submitting:
            self.futures.append(future)
            self._worker.submit(future, task, lambda: None)
        return future

    def overlap_with(self, optimizer: torch.optim.Optimizer) -> None:
        self._adopt_process()
        self._stager.overlapped.add(optimizer)

    def wait(self) -> None:
        self._adopt_process()
        self._worker.wait_until_idle()

    def raise_unseen_failure(self) -> None:
        """Raise the oldest failure that nobody has collected. Later ones wait for later calls."""
        for future in self.futures[:]:
            error = future.unseen_failure
            if future.done() and not self._keep_results and future in self.futures:
                self.futures.remove(future)
            if error is not None:
                future.settle()
                if isinstance(error, SaveAborted):
                    continue
                if hasattr(error, "add_note"):
                    error.add_note(f"This is the failure of an earlier background save, of {future.name}.")
                raise error

    def count_finished(self) -> int:
        self._adopt_process()
        return next((place for place, future in enumerate(self.futures) if not future.done()), len(self.futures))

    def take_finished(self, count: int) -> list[TrackedFuture[Any]]:
        taken = self.futures[:count]
        del self.futures[:count]
        return taken

    def close(self, abort: bool = False) -> None:
        self._adopt_process()
        if abort:
            for snapshot in list(self._snapshots):
                snapshot.aborted.set()
            for future in self.futures[:]:
                future.cancel()
        self._worker.wait_until_idle()
        self._closed = True
        self._worker.stop()
        self._stager.drop_memory()
        self.raise_unseen_failure()
