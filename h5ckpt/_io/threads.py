"""Runs jobs on short-lived threads. With no standing pool, forks and interpreter exit need no care."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Generic, TypeVar

Job = TypeVar("Job")


def run_parallel(work: Callable[[Job], object], jobs: Iterable[Job], threads: int) -> None:
    """Start `jobs` in order on up to `threads` threads, the caller's included.

    The first failure, or Ctrl-C, stops further jobs, and is raised once no job is running.
    """
    remaining = iter(jobs)
    first = list(islice(remaining, threads))
    remaining = chain(first, remaining)
    if len(first) <= 1:
        for job in remaining:
            work(job)
        return

    taking = threading.Lock()
    failures: list[BaseException] = []
    end: Any = object()

    def drain() -> None:
        try:
            while not failures:
                with taking:
                    job = next(remaining, end)
                if job is end:
                    return
                work(job)
        except BaseException as error:
            failures.append(error)

    helpers = Helpers()
    try:
        for _ in first[1:]:
            helpers.start(drain)
        drain()
    except BaseException as error:
        failures.append(error)
    helpers.join(on_interrupt=failures.append)
    if failures:
        try:
            raise next((error for error in failures if not isinstance(error, Exception)), failures[0])
        finally:
            failures.clear()  # the traceback holds this list, and with it every buffer in use


class Helpers:
    """Threads that are always waited for, since they use their starter's buffers and files."""

    def __init__(self) -> None:
        self._running = 0
        self._closed = False
        self._changed = threading.Condition()

    def start(self, task: Callable[[], None]) -> None:
        """Offer `task` a thread. It may never run, so the starter must be able to do without."""

        def run() -> None:
            with self._changed:
                if self._closed:
                    return
                self._running += 1
            try:
                task()
            finally:
                with self._changed:
                    self._running -= 1
                    self._changed.notify_all()

        with suppress(RuntimeError):  # out of threads, or the interpreter is exiting
            threading.Thread(target=run, name="h5ckpt-io", daemon=True).start()

    def join(self, on_interrupt: Callable[[BaseException], None]) -> None:
        while True:
            try:
                with self._changed:
                    self._closed = True
                    self._changed.wait_for(lambda: not self._running)
                return
            except BaseException as interrupt:
                on_interrupt(interrupt)


class InOrder(Generic[Job]):
    """Hands the results of parallel jobs to `step` in the order of their numbers, one at a time.

    Whichever thread holds the next result does the step, so no job waits for one that has failed.
    """

    def __init__(self, step: Callable[[Job], None]) -> None:
        self._step = step
        self._ready: dict[int, Job] = {}
        self._next = 0
        self._lock = threading.Lock()

    def put(self, number: int, result: Job) -> None:
        with self._lock:
            self._ready[number] = result
            while self._next in self._ready:
                self._step(self._ready.pop(self._next))
                self._next += 1
