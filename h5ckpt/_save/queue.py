"""Runs a saver's tasks one at a time, in order, on a thread that lasts as long as there are any."""

import threading
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from h5ckpt._io.locations import Location
from h5ckpt._runtime import claims, latch, signals
from h5ckpt._runtime.threads import start_thread
from h5ckpt._save import futures
from h5ckpt._save.futures import SaveFuture


class _InCallback(threading.local):
    is_running = False


_callback = _InCallback()


class Task(ABC):
    """A save, or anything else that must be done to a place in its turn. Make it with signals held."""

    def __init__(self, location: Location, reads: Hashable = None, *, cancellable: bool = True) -> None:
        self.future: SaveFuture[Any] = SaveFuture(location.name, cancellable=cancellable)
        self.claim, self.is_from_callback = claims.Claim(location.identity, reads), _callback.is_running

    @abstractmethod
    def run(self) -> Any:
        """On the queue's thread. Gives the future's result."""

    def release(self) -> None:
        """Called before the future resolves, whether the task ran, failed or was cancelled."""
        self.claim.release()

    def abort(self) -> None:
        self.future.cancel()


class Queue:
    def __init__(self) -> None:
        self.unfinished: list[Task] = []  # in order
        self._waiting: deque[Task] = deque()
        self._has_thread = False

    def submit(self, task: Task) -> None:
        """Call with signals held."""
        latch.hand_over_queue()
        with claims.order_lock():
            task.claim.join_queue()
            task.future.track()
            self.unfinished.append(task)
            self._waiting.append(task)
            needs_thread, self._has_thread = not self._has_thread, True
        if needs_thread:
            self._start()
        if futures.exiting.is_set and not _callback.is_running:
            futures.finish_before_exit()

    def _start(self) -> None:
        if not start_thread(self._serve, "h5ckpt-save"):
            self._serve()

    def _serve(self) -> None:
        while True:
            with claims.order_lock():
                if not self._waiting:
                    self._has_thread = False
                    return
                task = self._waiting.popleft()
            if not self._run(task):
                return
            del task

    def _run(self, task: Task) -> bool:
        """Write and commit, release, and then resolve. Tells whether the queue is still this thread's."""
        future: SaveFuture[Any] = task.future
        result, failure = None, None
        is_wanted = future.set_running_or_notify_cancel()
        try:
            result = task.run() if is_wanted else None
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the buffers
            failure = error
        task.release()

        in_callback, _callback.is_running, latch.duties.hand_over = _callback.is_running, True, self._start
        with suppress(BaseException):  # a done-callback that calls sys.exit must not end the thread
            if is_wanted:
                future.set_result(result) if failure is None else future.set_exception(failure)
        is_still_ours = latch.duties.hand_over is not None
        _callback.is_running, latch.duties.hand_over = in_callback, None
        if failure is None:
            future.settle()
        with claims.order_lock():
            self.unfinished.remove(task)
        future.finished.set()
        return is_still_ours

    def wait(self) -> None:
        """Wait for the tasks so far, their callbacks, and the saves that those make. No callback waits for one."""
        with signals.held():
            waited = self.unfinished[:]
            while waited:
                for task in waited:
                    (task.future.resolved if _callback.is_running else task.future.finished).wait()
                waited = [] if _callback.is_running else [task for task in self.unfinished[:] if task.is_from_callback]
