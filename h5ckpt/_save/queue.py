"""Runs a saver's jobs one at a time, in order, on a thread that lasts as long as there are any."""

import threading
import traceback
from collections import deque
from contextlib import suppress
from typing import Any

from h5ckpt._runtime import claims, latch, signals
from h5ckpt._runtime.threads import start_thread
from h5ckpt._save import futures
from h5ckpt._save.futures import SaveFuture
from h5ckpt._save.job import Job


class _InCallback(threading.local):
    is_running = False


_callback = _InCallback()


class Queue:
    def __init__(self) -> None:
        self.unfinished: list[Job] = []  # in order
        self._waiting: deque[Job] = deque()
        self._has_thread = False

    def submit(self, job: Job) -> None:
        """Call with signals held."""
        latch.hand_over_queue()
        with claims.order_lock():
            job.claim.join_queue()
            job.future.track()
            self.unfinished.append(job)
            self._waiting.append(job)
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
                job = self._waiting.popleft()
            if not self._run(job):
                return
            del job

    def _run(self, job: Job) -> bool:
        """Write and commit, release, and then resolve. Tells whether the queue is still this thread's."""
        future: SaveFuture[Any] = job.future
        result, failure = None, None
        is_wanted = future.set_running_or_notify_cancel()
        try:
            result = job.run() if is_wanted else None
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the buffers
            failure = error
        job.release()

        in_callback, _callback.is_running, latch.duties.hand_over = _callback.is_running, True, self._start
        with suppress(BaseException):  # a done-callback that calls sys.exit must not end the thread
            if is_wanted:
                future.set_result(result) if failure is None else future.set_exception(failure)
        is_still_ours = latch.duties.hand_over is not None
        _callback.is_running, latch.duties.hand_over = in_callback, None
        if failure is None:
            future.settle()
        with claims.order_lock():
            self.unfinished.remove(job)
        future.finished.set()
        return is_still_ours

    def wait(self) -> None:
        """Wait for the jobs so far, their callbacks, and the saves that those make. No callback waits for one."""
        with signals.held():
            waited = self.unfinished[:]
            while waited:
                for job in waited:
                    (job.future.resolved if _callback.is_running else job.future.finished).wait()
                waited = [] if _callback.is_running else [job for job in self.unfinished[:] if job.is_from_callback]


def is_in_callback() -> bool:
    return _callback.is_running
