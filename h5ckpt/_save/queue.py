"""Runs a saver's tasks one at a time, in order, on a thread that lasts as long as there are any."""

import threading
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from h5ckpt._runtime import latch, pending, signals, threads
from h5ckpt._runtime.pending import PendingSave
from h5ckpt._runtime.threads import start_thread
from h5ckpt._save import futures
from h5ckpt._save.futures import SaveFuture
from h5ckpt._storage.locations import Location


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
        latch.hand_over_queue()
        with pending.order_lock():
            task.pending.join_queue(self)
            self._waiting.append(task)
            needs_thread, self._has_thread = not self._has_thread, True
        if needs_thread:
            self._start()
        if futures.exiting.is_set and not _callback.is_running:
            futures.finish_before_exit()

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

        in_callback, _callback.is_running, latch.duties.hand_over = _callback.is_running, True, self._start
        # A done-callback that calls sys.exit must not end the thread.
        with suppress(BaseException), threads.working_as(is_ours=False):
            if is_wanted:
                if failure is None:
                    future.set_result(result)
                else:
                    future.set_exception(failure)
        is_still_ours = latch.duties.hand_over is not None
        _callback.is_running, latch.duties.hand_over = in_callback, None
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
