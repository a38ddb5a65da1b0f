"""The future of a save, and the promise that no failure of a background save goes unseen."""

import atexit
import concurrent.futures.thread  # noqa: F401  # so that its exit hook is older than ours, and runs after it
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from contextlib import suppress
from typing import Any, TypeVar

from h5ckpt._runtime import forks, signals
from h5ckpt._runtime.latch import Latch

Result = TypeVar("Result")

# Futures that are unfinished, or hold a failure that nobody has seen.
_unsettled: dict["SaveFuture[Any]", None] = {}
forks.in_child(_unsettled.clear)
exiting = Latch()  # from then on nothing would wait for a thread, so callers wait for their own saves
after_last_save: list[Callable[[], None]] = []  # called at exit


class SaveFuture(Future[Result]):
    """Knows whether its failure has been collected. Signals wait while its lock is held, as the queue needs that."""

    def __init__(self, name: str, *, cancellable: bool = True) -> None:
        super().__init__()
        self.name, self._cancellable = name, cancellable
        self.failure: BaseException | None = None
        self.resolved = Latch()  # its outcome is known
        self.finished = Latch()  # and its callbacks have run
        self.is_reported = False
        self.resolved_at = 0.0  # by `perf_counter`
        super().add_done_callback(SaveFuture._note_resolved)  # type: ignore[arg-type]

    def _note_resolved(self) -> None:
        self.resolved_at = time.perf_counter()
        self.resolved.set()

    def track(self) -> None:
        _unsettled[self] = None

    def settle(self) -> None:
        _unsettled.pop(self, None)

    @property
    def unseen_failure(self) -> BaseException | None:
        return self.failure if self in _unsettled else None

    def set_exception(self, exception: BaseException | None) -> None:
        self.failure = exception
        super().set_exception(exception)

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
        with signals.held():
            super().add_done_callback(lambda future: signals.interruptibly(lambda: fn(future)))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done() and not self.resolved.wait(timeout):
            raise TimeoutError
        with signals.held():
            error = super().exception()
            self.settle()
        return error

    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        with signals.held():
            return super().result()


def finish_before_exit() -> None:
    exiting.set()
    for future in list(_unsettled):
        future.finished.wait()
        if (error := future.unseen_failure) is not None and not future.is_reported:
            future.is_reported = True  # another thread may still collect it
            print(f"h5ckpt: the background save of {future.name} FAILED:", file=sys.stderr)
            traceback.print_exception(error)


def _at_exit() -> None:
    finish_before_exit()
    for finish in after_last_save:
        finish()


atexit.register(_at_exit)
# This hook runs earlier, while uploads can still use thread pools, and also in forked workers, which skip atexit.
with suppress(AttributeError, RuntimeError):
    threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
