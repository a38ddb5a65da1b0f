"""The background thread, and the promise that no failure of its work goes unseen."""

import atexit
import concurrent.futures.thread  # noqa: F401  # so that its exit hook is older than ours, and runs after it
import queue
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from h5ckpt._io import system

Result = TypeVar("Result")

# Futures that are unfinished, or hold a failure that nobody has seen.
_unsettled: dict["TrackedFuture[Any]", None] = {}
_reported: "weakref.WeakSet[TrackedFuture[Any]]" = weakref.WeakSet()
_exiting = threading.Event()  # from then on, nothing would wait for the thread, so tasks run in their callers
system.after_fork(_unsettled.clear)


class TrackedFuture(Future[Result]):
    """Knows whether its failure has been collected."""

    def __init__(self, name: str, *, cancellable: bool = True) -> None:
        super().__init__()
        self.name, self._cancellable = name, cancellable
        self.finished = threading.Event()  # the worker has let go of the task's memory and files

    def cancel(self) -> bool:
        return self._cancellable and super().cancel()

    @property
    def failure(self) -> BaseException | None:
        return Future.exception(self) if self.done() and not self.cancelled() else None

    @property
    def unseen_failure(self) -> BaseException | None:
        return self.failure if self in _unsettled else None

    def settle(self) -> None:
        _unsettled.pop(self, None)

    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.settle()
        return error


_Task = tuple[TrackedFuture[Any], Callable[[], Any], Callable[[], None]]


class Worker:
    """Runs tasks one at a time, in order, on a thread that ends when the worker is dropped."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._last: TrackedFuture[Any] | None = None
        self.thread = threading.Thread(target=_serve, args=(self._tasks,), name="h5ckpt-save", daemon=True)
        self.stop = weakref.finalize(self, self._tasks.put, None)
        self.stop.atexit = False

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self.thread

    def submit(self, future: TrackedFuture[Result], task: Callable[[], Result], clean_up: Callable[[], None]) -> None:
        """Queue `task`. `clean_up` runs in any case, even if the future is cancelled."""
        if self.thread.ident is None and not _exiting.is_set():
            with suppress(RuntimeError):  # out of threads
                self.thread.start()
        _unsettled[future] = None
        if self.thread.is_alive() and not _exiting.is_set():
            self._tasks.put((future, task, clean_up))
            self._last = future
        else:
            self.wait_until_idle()
            _run_task(future, task, clean_up)
            if _exiting.is_set():
                _finish_before_exit()

    def wait_until_idle(self) -> None:
        if self._last is not None and not self.is_current:
            self._last.finished.wait()


def _serve(tasks: "queue.SimpleQueue[_Task | None]") -> None:
    while (task := tasks.get()) is not None:
        with suppress(BaseException):  # a done-callback that calls sys.exit must not end the thread
            _run_task(*task)
        del task


def _run_task(future: TrackedFuture[Result], task: Callable[[], Result], clean_up: Callable[[], None]) -> None:
    try:
        if future.set_running_or_notify_cancel():
            try:
                result = task()
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # they hold the buffers
                future.set_exception(error)
                return
            future.set_result(result)
        future.settle()
    finally:
        clean_up()
        future.finished.set()


def _finish_before_exit() -> None:
    _exiting.set()
    for future in list(_unsettled):
        future.finished.wait()
        if (error := future.unseen_failure) is not None and future not in _reported:
            _reported.add(future)  # another thread may still collect it
            print(f"h5ckpt: the background save of {future.name} FAILED:", file=sys.stderr)
            traceback.print_exception(error)


atexit.register(_finish_before_exit)
# This hook runs earlier, while uploads can still use thread pools, and also in forked workers, which skip atexit.
with suppress(AttributeError, RuntimeError):
    threading._register_atexit(_finish_before_exit)  # type: ignore[attr-defined]
