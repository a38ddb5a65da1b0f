"""Runs jobs on short-lived threads. With no standing pool, forks and interpreter exit need no care."""

import _thread
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count, islice
from typing import Any, Generic, TypeVar

from h5ckpt._errors import escaped
from h5ckpt._runtime import signals

Item = TypeVar("Item")

_START_SECONDS = 5.0


class _Role(threading.local):
    is_ours = False


_role = _Role()


def is_ours() -> bool:
    """Return whether this thread is doing the package's own work, rather than running the program's code."""
    return _role.is_ours


@contextmanager
def working_as(is_ours: bool) -> Iterator[None]:
    before, _role.is_ours = _role.is_ours, is_ours
    try:
        yield
    finally:
        _role.is_ours = before


class _PatientEvent(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        return super().wait(_START_SECONDS)


def start_thread(task: Callable[[], None], name: str) -> bool:
    """Return whether a thread could be had: there may be none left, or the interpreter may be exiting."""
    unclaimed = [task]

    def claim() -> Callable[[], None] | None:
        with suppress(IndexError):
            return unclaimed.pop()
        return None

    def run() -> None:
        _role.is_ours = True
        if (claimed := claim()) is not None:
            claimed()

    try:
        thread: Any = threading.Thread(target=run, name=name, daemon=True)
        # `start` waits for the new thread to say that it runs. One that dies of MemoryError first never does.
        thread._started = _PatientEvent()
        thread.start()
    except RuntimeError:
        return False
    return thread._started.is_set() or claim() is None


def batches(sized_items: Iterable[tuple[int, Item]], most_bytes: int) -> Iterator[list[Item]]:
    """Group consecutive items into batches of at most `most_bytes`, or of one item."""
    batch: list[Item] = []
    total = 0
    for nbytes, item in sized_items:
        if batch and total + nbytes > most_bytes:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += nbytes
    if batch:
        yield batch


def polling(deadline: float, pause: float, longest_pause: float) -> Iterator[int]:
    """Count tries from 0, with ever longer pauses between them, until `time.monotonic` has passed the deadline."""
    for tries in count():
        yield tries
        if time.monotonic() >= deadline:
            return
        time.sleep(pause := min(1.3 * pause, longest_pause))


def run_parallel(work: Callable[[Item], object], items: Iterable[Item], threads: int) -> None:
    """Start `work` on each item in order, on up to `threads` threads, the caller's included.

    The first failure, or Ctrl-C, stops further items, and is raised once no thread is at work.
    """
    remaining = iter(items)
    first = list(islice(remaining, threads))
    remaining = chain(first, remaining)
    if len(first) <= 1:
        for item in remaining:
            work(item)
        return

    taking = threading.Lock()
    failures: list[BaseException] = []
    do = work if signals.is_held() else lambda item: signals.interruptibly(lambda: work(item))

    def drain(busy: threading.Lock) -> None:
        with busy:
            try:
                while not failures:
                    with taking:
                        taken = list(islice(remaining, 1))
                    if not taken:
                        return
                    do(taken[0])
            except BaseException as error:
                failures.append(error)

    def help_out(busy: threading.Lock) -> None:
        _role.is_ours = True
        drain(busy)

    with signals.held():
        busy_locks = [threading.Lock() for _ in first]
        try:
            for busy in busy_locks[1:]:
                _thread.start_new_thread(help_out, (busy,))  # `Thread.start` would wait for it to run
        except RuntimeError:  # the caller does their share
            pass
        drain(busy_locks[0])
        for busy in busy_locks:  # a thread that starts later than this finds nothing to do
            with busy:
                pass
        if failures:
            remaining = iter(())
            try:
                raise next((error for error in failures if not isinstance(error, Exception)), failures[0])
            finally:
                failures.clear()  # the traceback holds this list, and with it every buffer in use


class InOrder(Generic[Item]):
    """Hands the results of parallel work to `step` in the order of their numbers, one at a time.

    Whichever thread holds the next result does the step, so no thread waits for one that has failed.
    """

    def __init__(self, step: Callable[[Item], None]) -> None:
        self._step = step
        self._ready: dict[int, Item] = {}
        self._next = 0
        self._lock = threading.Lock()

    def put(self, number: int, result: Item) -> None:
        with self._lock:
            self._ready[number] = result
            while self._next in self._ready:
                self._step(self._ready.pop(self._next))
                self._next += 1


Advance = Callable[[int], None]


def no_progress(nbytes: int) -> None:
    """Stand in for a bar that is not shown."""


@contextmanager
def progress_bar(shown: bool, label: str, total: int, unit: str = "B") -> Iterator[Advance]:
    """Return a function, safe to call from any thread, that counts finished bytes."""
    if not shown:
        yield no_progress
        return
    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(desc=escaped(label), total=total, unit=unit, unit_scale=unit == "B") as bar:

        def advance(nbytes: int) -> None:
            with lock:
                bar.update(nbytes)

        yield advance
