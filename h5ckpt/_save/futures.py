"""The result of a save, and its future."""

import atexit
import concurrent.futures.thread  # noqa: F401  # so that its exit hook is older than ours, and runs after it
import multiprocessing
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from h5ckpt._runtime import pending, signals, system
from h5ckpt._runtime.latch import Latch
from h5ckpt._runtime.pending import PendingSave

# What a committed save reports.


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


class _Callback(threading.local):
    asked: list[PendingSave] | None = None  # while a done-callback runs, the saves whose outcome it has asked for


_callback = _Callback()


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
            outer, _callback.asked = _callback.asked, []
            try:
                signals.interruptibly(lambda: fn(future))
                for save in _callback.asked:
                    save.note_seen()
            finally:
                _callback.asked = outer

        with signals.held():
            super().add_done_callback(call)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done() and not self.resolved.wait(timeout):
            raise TimeoutError
        with signals.held():
            error = super().exception()
            if _callback.asked is None:
                self.save.note_seen()
            else:
                _callback.asked.append(self.save)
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
