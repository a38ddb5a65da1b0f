"""Reads ahead of a program that takes lazy tensors in turn, as `load_state_dict` does."""

import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate

from h5ckpt._errors import CheckpointError
from h5ckpt._runtime import forks, signals
from h5ckpt._storage import sources
from h5ckpt._storage.records import RecordStore
from h5ckpt._storage.sources import Extent, Fetch

MOST_BYTES = 128 << 20  # for all checkpoints together; requests under way take as much again at most
_FETCH_BYTES = 4 << 20  # so that about 32 fit
_MOST_FETCHES = 128
# How far to look grows with what has been taken, so that a few tensors never bring a whole model along.
_GROWTH = 16
_BYTES_PER_TAKEN = 1 << 20
# The share of a stretch of the file that a program must take for it to count as reading in turn.
_LEAST_DENSITY = 0.6
_IDLE_SECONDS = 5.0

_readers: "weakref.WeakSet[ReadAhead]" = weakref.WeakSet()
_lock = forks.PerProcess(threading.RLock)


class ReadAhead:
    def __init__(self, store: RecordStore) -> None:
        self._store = store
        self._starts: list[int] = []  # the bytes of the lazy records before each
        self._fetches: dict[Fetch, set[int]] = {}  # with the records that still need each
        self._held_bytes, self._used_at = 0, 0.0
        # The records that were taken in turn, the stretch and the branch that they lie in, and how far we have looked.
        self._taken: set[int] = set()
        self._low = self._high = self._taken_bytes = 0
        self._branch, self._next = "", (0, 0)
        weakref.finalize(self, _drop_all, self._fetches).atexit = False

    @contextmanager
    def taking(self, index: int) -> Iterator[None]:
        """Surrounds the reading of a whole record."""
        with _lock.get():
            self._note(index)
            if len(self._taken) > 1:
                with suppress(CheckpointError, OSError):  # it shows if that record is read
                    self._look_ahead(index)
        try:
            yield
        finally:
            if self._fetches:
                with _lock.get():
                    self._release(index)

    def _bytes_of(self, first: int, last: int) -> int:
        return self._starts[last + 1] - self._starts[first]

    def _note(self, index: int) -> None:
        records, self._used_at = self._store.records, time.monotonic()
        if len(self._starts) <= len(records):
            lazy_bytes = (0 if record.read_at_open or record.link is not None else record.nbytes for record in records)
            self._starts = list(accumulate(lazy_bytes, initial=0))
        branch = records[index].path[: records[index].path.rfind("/") + 1]
        if index in self._taken:
            return
        if self._taken:
            self._low, self._high = min(self._low, index), max(self._high, index)
            self._taken_bytes += records[index].nbytes
        if not self._taken or self._taken_bytes < _LEAST_DENSITY * self._bytes_of(self._low, self._high):
            self._low, self._high, self._taken_bytes = index, index, records[index].nbytes
            self._taken, self._branch, self._next = set(), branch, (index + 1, 0)
            self._forget_fetches(but_for=index)
        self._taken.add(index)
        while not branch.startswith(self._branch):  # a program that takes the model may not want the optimizer
            self._branch = self._branch[: self._branch.rfind("/", 0, -1) + 1]

    def _look_ahead(self, index: int) -> None:
        (number, done), records = max(self._next, (index + 1, 0)), self._store.records
        reach = min(MOST_BYTES, _GROWTH * self._taken_bytes + _BYTES_PER_TAKEN * len(self._taken))
        if self._bytes_of(index + 1, number - 1) + done > reach - min(reach // 2, MOST_BYTES // 8):
            return
        room = min(reach - self._bytes_of(index + 1, number - 1) - done, self._room())
        parts: list[tuple[Extent, int]] = []
        while room > 0 and number < len(records) and records[number].path.startswith(self._branch):
            is_wanted = self._bytes_of(number, number) and number not in self._taken
            extents = list(_pieces(self._store.extents(number))) if is_wanted else []
            skipped = 0
            for extent in extents:
                if skipped >= done and (room := room - extent.nbytes) + extent.nbytes > 0:
                    parts += [] if _needs_no_help(extent) else [(extent, number)]
                    done = skipped + extent.nbytes
                skipped += extent.nbytes
            if done >= skipped:
                number, done = number + 1, 0
        self._next = number, done
        if parts:
            with signals.held():
                self._fetch(parts)

    def _room(self) -> int:
        _readers.add(self)
        for other in _readers:
            if other._held_bytes and self._used_at - other._used_at > _IDLE_SECONDS:
                other._forget_fetches()
                other._taken = set()
        free = MOST_BYTES - _FETCH_BYTES - sum(reader._held_bytes for reader in _readers)
        return free if len(self._fetches) < _MOST_FETCHES else 0

    def _fetch(self, parts: list[tuple[Extent, int]]) -> None:
        fetches: dict[Fetch, set[int]] = {}
        last = None
        for (source, offset, nbytes, _), number in sorted(parts, key=lambda part: (id(part[0].source), part[0].offset)):
            keep = nbytes < source.gather_below_bytes
            if (
                last is None
                or (last.source, last.keep) != (source, keep)
                or offset - last.stop > min(source.max_gap_bytes, max(4096, nbytes // 8))
                or offset + nbytes - last.offset > _FETCH_BYTES
            ):
                last = Fetch(source, offset, offset, keep)
            last.stop = max(last.stop, offset + nbytes)
            fetches.setdefault(last, set()).add(number)
        self._fetches.update({fetch: needers for fetch, needers in fetches.items() if fetch.keep})
        self._held_bytes += sum(fetch.stop - fetch.offset for fetch in fetches if fetch.keep)
        sources.start(sorted(fetches, key=lambda fetch: min(fetches[fetch])))

    def _release(self, index: int) -> None:
        for fetch, needers in list(self._fetches.items()):
            needers.discard(index)
            if not needers or self._bytes_of(max(needers), index) > MOST_BYTES // 4 + self._bytes_of(index, index):
                self._drop(fetch)  # the second kind was passed over

    def _forget_fetches(self, but_for: int = -1) -> None:
        for fetch, needers in list(self._fetches.items()):
            if but_for not in needers:
                self._drop(fetch)

    def _drop(self, fetch: Fetch) -> None:
        fetch.drop()
        if self._fetches.pop(fetch, None) is not None:
            self._held_bytes -= fetch.stop - fetch.offset


def _needs_no_help(extent: Extent) -> bool:
    return extent.nbytes >= extent.source.gather_below_bytes and extent.source.is_at_hand(extent.offset)


def _pieces(extents: Iterator[Extent]) -> Iterator[Extent]:
    for extent in extents:
        for start in range(0, extent.nbytes, _FETCH_BYTES):
            yield Extent(extent.source, extent.offset + start, min(_FETCH_BYTES, extent.nbytes - start))


def _drop_all(fetches: dict[Fetch, set[int]]) -> None:
    for fetch in fetches:
        fetch.drop()
