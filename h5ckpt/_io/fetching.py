"""Parts of files that are read before they are asked for, on threads."""

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from h5ckpt._io.sources import Source
from h5ckpt._runtime import forks, signals
from h5ckpt._runtime.latch import Latch
from h5ckpt._runtime.threads import start_thread

_LEAST_THREADS = 8
_NOTHING = memoryview(b"")


class _Pool:
    def __init__(self) -> None:
        self.queue: deque[Fetch] = deque()
        self.threads = 0
        self.lock = threading.RLock()

    def serve(self) -> None:
        while True:
            with self.lock:
                if not self.queue:
                    self.threads -= 1
                    return
                fetch = self.queue.popleft()
            fetch.run()
            del fetch


_pool = forks.PerProcess(_Pool)


class Fetch:
    """One request. If its bytes are kept, the source serves reads from them until `drop`."""

    def __init__(self, source: Source, offset: int, stop: int, keep: bool) -> None:
        self.source, self.offset, self.stop, self.keep = source, offset, stop, keep
        self._pool, self._data = _pool.get(), _NOTHING
        self._unclaimed, self._done = [True], Latch()

    def _claim(self) -> bool:
        with suppress(IndexError):
            return self._unclaimed.pop()
        return False

    def run(self) -> None:
        if self._claim():
            try:
                with suppress(Exception):  # the read itself will meet it again, and report it
                    self._data = self.source.fetch_ahead(self.offset, self.stop - self.offset, self.keep)
            finally:
                self._done.set()

    def wait(self) -> memoryview:
        if not self._done.is_set and self._pool is _pool.get():  # a forked child lacks the threads
            with signals.held():
                self.run()
            self._done.wait()
        return self._data

    def drop(self) -> None:
        if self._claim():
            self._done.set()
        with _pool.get().lock:
            self.source.fetched = tuple(part for part in self.source.fetched if part is not self)


def start(fetches: Iterable[Fetch]) -> None:
    """Call with signals held. What is at hand is left for the first reader that needs it."""
    pool = _pool.get()
    for fetch in fetches:
        is_at_hand = fetch.source.is_at_hand(fetch.stop - 1)
        with pool.lock:
            fetch.source.fetched += (fetch,) * fetch.keep
            pool.queue.extend([] if is_at_hand else [fetch])
            needs_thread = not is_at_hand and pool.threads < max(_LEAST_THREADS, fetch.source.threads)
            pool.threads += needs_thread
        if needs_thread and not start_thread(pool.serve, "h5ckpt-read-ahead"):
            with pool.lock:
                pool.queue.clear()
                pool.threads -= 1
