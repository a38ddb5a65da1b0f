"""The queue that runs a saver's tasks in order, and the futures and results of its saves."""

import atexit
import concurrent.futures.thread  # noqa: F401  # so that its exit hook is older than ours, and runs after it
import multiprocessing
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, TimeoutError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from h5ckpt._runtime import pending, signals, system, threads
from h5ckpt._runtime.pending import PendingSave
from h5ckpt._runtime.signals import Latch
from h5ckpt._runtime.threads import start_thread
from h5ckpt._storage.locations import Location


@dataclass(frozen=True)
class SaveResult:
    """A committed save.

    Attributes:
        file: The path or URI written, or the name of the file object.
        nbytes: The size of the file.
        blocked_seconds: How long the call kept its caller.
        staging_seconds: From the call until the state was flattened and, in the background, copied.
        writing_seconds: Planning the layout, hashing, compressing and writing.
        syncing_seconds: Syncing and renaming, or finishing the upload.
        reused_bytes: The bytes of tensors that were not written, as a base or a run's shared files held them already.
    """

    file: str
    nbytes: int
    blocked_seconds: float
    staging_seconds: float
    writing_seconds: float
    syncing_seconds: float
    reused_bytes: int = 0


# The future of a save, and the promise that no failure of a background save goes unseen.


Result = TypeVar("Result")

exiting = Latch()  # from then on nothing would wait for a thread, so callers wait for their own saves
after_last_save: list[Callable[[], None]] = []  # called at exit
_reported: set[PendingSave] = set()


class _OutcomeAsks(threading.local):
    asked: list[PendingSave] | None = None  # while a done-callback runs, the saves whose outcome it has asked for


_outcome_asks = _OutcomeAsks()


class SaveFuture(Future[Result]):
    """Notes when its failure is collected. Signals wait while its lock is held, as the queue needs that."""

    def __init__(self, save: PendingSave, *, cancellable: bool = True) -> None:
        super().__init__()
        self.save, self._cancellable = save, cancellable
        self.resolved = Latch()  # its outcome is known, or it is cancelled
        self.resolved_at = 0.0  # by `perf_counter`
        super().add_done_callback(SaveFuture._note_resolved)  # type: ignore[arg-type]

    def _note_resolved(self) -> None:
        self.resolved_at = time.perf_counter()
        self.resolved.set()
        if not super().cancelled():
            self.save.resolved.set()

    def cancel(self) -> bool:
        with signals.held():
            return self._cancellable and super().cancel()

    def cancelled(self) -> bool:
        with signals.held():
            return super().cancelled()

    def running(self) -> bool:
        with signals.held():
            return super().running()

    def done(self) -> bool:
        with signals.held():
            return super().done()

    def add_done_callback(self, fn: Callable[[Future[Result]], object]) -> None:
        def call(future: Future[Result]) -> None:
            """A failure that the callback lets escape is only logged, so nobody has seen it."""
            outer, _outcome_asks.asked = _outcome_asks.asked, []
            try:
                signals.interruptibly(lambda: fn(future))
                for save in _outcome_asks.asked:
                    save.note_seen()
            finally:
                _outcome_asks.asked = outer

        with signals.held():
            super().add_done_callback(call)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done() and not self.resolved.wait(timeout):
            raise TimeoutError
        with signals.held():
            error = super().exception()
            if _outcome_asks.asked is None:
                self.save.note_seen()
            else:
                _outcome_asks.asked.append(self.save)
        return error

    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        with signals.held():
            return super().result()


def finish_before_exit() -> bool:
    """Wait for all saves, and print the failures that nobody has seen. Returns whether there are any."""
    exiting.set()
    for save in pending.saves():
        save.finished.wait()
    failed = [save for save in pending.saves() if save.tells_owner and save.unseen_failure is not None]
    for save in failed:
        if save not in _reported:
            _reported.add(save)  # another thread may still collect it
            print(f"h5ckpt: the background save of {save.name} FAILED:", file=sys.stderr)
            traceback.print_exception(save.failure)
    if failed and _is_past_threads.is_set:
        system.exit_with_status(1)
    return bool(failed)


_is_past_threads = Latch()  # no thread of the program is left to collect a failure


def _at_exit() -> None:
    _is_past_threads.set()
    _finish()
    for save in pending.saves():
        while save.at_end:
            save.at_end.pop()()


def _finish() -> bool:
    has_failed = finish_before_exit()
    for finish in after_last_save:
        finish()
    return has_failed


def _before_threads_end() -> None:
    if _finish() and multiprocessing.parent_process() is not None:
        _at_exit()
        raise SystemExit(1)  # such a process skips all other exit handlers


atexit.register(_at_exit)
if not threading.main_thread().is_alive():  # the first save comes too late for these hooks
    exiting.set()
    if threading.current_thread() is threading.main_thread():
        _is_past_threads.set()
# This hook runs earlier, while uploads can still use thread pools, and also in forked workers, which skip atexit.
with suppress(AttributeError, RuntimeError):
    threading._register_atexit(_before_threads_end)  # type: ignore[attr-defined]


# Runs a saver's tasks one at a time, in order, on a thread that lasts as long as there are any.


class _InCallback(threading.local):
    is_running = False


_callback = _InCallback()


class Task(ABC):
    """A save, or anything else that must be done to a place in its turn. Make it with signals held."""

    def __init__(self, location: Location, reads: Hashable = None, *, cancellable: bool = True) -> None:
        self.pending = PendingSave(location.name, location.identity, reads)
        self.future: SaveFuture[Any] = SaveFuture(self.pending, cancellable=cancellable)
        self.pending.is_from_callback = _callback.is_running
        self.on_outcome: Callable[[Any], None] = lambda result: None  # runs just before the future resolves

    @abstractmethod
    def run(self) -> Any:
        """On the queue's thread. Returns the future's result."""

    def release(self) -> None:
        """Called before the future resolves, whether the task ran, failed or was cancelled."""
        self.pending.release()

    def abort(self) -> None:
        self.future.cancel()


class Queue:
    def __init__(self) -> None:
        self._running: list[Task] = []  # several, while one's done-callbacks wait for later ones
        self._waiting: deque[Task] = deque()
        self._has_thread = False

    @property
    def tasks(self) -> list[Task]:
        with signals.held(), pending.order_lock():
            return [*self._running, *self._waiting]

    def submit(self, task: Task) -> None:
        """Call with signals held."""
        signals.hand_over_queue()
        with pending.order_lock():
            task.pending.join_queue(self)
            self._waiting.append(task)
            needs_thread, self._has_thread = not self._has_thread, True
        if needs_thread:
            self._start()
        if exiting.is_set and not _callback.is_running:
            finish_before_exit()

    def _start(self) -> None:
        if not start_thread(self._serve, "h5ckpt-save"):
            with threads.working_as(is_ours=True):
                self._serve()

    def _serve(self) -> None:
        while True:
            with pending.order_lock():
                if not self._waiting:
                    self._has_thread = False
                    return
                self._running.append(task := self._waiting.popleft())
            if not self._run(task):
                return
            del task

    def _run(self, task: Task) -> bool:
        """Write and commit, release, and then resolve. Return whether the queue is still this thread's."""
        future: SaveFuture[Any] = task.future
        result, save, is_wanted = None, task.pending, future.set_running_or_notify_cancel()
        try:
            result = task.run() if is_wanted else None
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the buffers
            failure: BaseException | None = error
        else:
            failure = None
        task.release()
        save.note_outcome(failure)
        task.on_outcome(result)

        in_callback, _callback.is_running, signals.duties.hand_over = _callback.is_running, True, self._start
        # A done-callback that calls sys.exit must not end the thread.
        with suppress(BaseException), threads.working_as(is_ours=False):
            if is_wanted:
                if failure is None:
                    future.set_result(result)
                else:
                    future.set_exception(failure)
        is_still_ours = signals.duties.hand_over is not None
        _callback.is_running, signals.duties.hand_over = in_callback, None
        self._running.remove(task)
        save.note_finished()
        return is_still_ours

    def wait(self) -> None:
        """Wait for the tasks so far, their callbacks, and the saves that those make. No callback waits for one."""
        with signals.held():
            waited = pending.saves(self)
            while waited:
                for save in waited:
                    (save.resolved if _callback.is_running else save.finished).wait()
                later = (save for save in pending.saves(self) if save.is_from_callback and not save.finished.is_set)
                waited = [] if _callback.is_running else list(later)
