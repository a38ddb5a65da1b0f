"""A file object that remembers what libhdf5 writes, so that libhdf5 never meets a real disk."""

import io
from bisect import bisect_right
from collections.abc import Iterator

_PAGE = 1 << 14


class Recorder:
    def __init__(self) -> None:
        self.size = 0
        self._position = 0
        self._pages: dict[int, bytearray] = {}
        self._writes: list[tuple[int, int]] = []
        self._awaited: bytes | None = None
        self._awaited_offset: int | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int) -> int:
        self.size = size
        return size

    def flush(self) -> None:
        """Nothing is buffered."""

    def write(self, data: memoryview) -> int:
        raw, start = bytes(data), self._position
        if raw == self._awaited:
            self._awaited, self._awaited_offset = None, start
        else:
            follows = self._writes and self._writes[-1][1] == start
            self._writes.append((self._writes.pop()[0] if follows else start, start + len(raw)))
            for number, within, done, count in _page_parts(start, len(raw)):
                if number not in self._pages:
                    self._pages[number] = bytearray(_PAGE)
                self._pages[number][within : within + count] = raw[done : done + count]
        self._position += len(raw)
        self.size = max(self.size, self._position)
        return len(raw)

    def read(self, size: int) -> bytes:
        self._position += size
        return self._bytes_at(self._position - size, size)

    def await_data(self, data: bytes) -> None:
        """Drop the coming write of `data`, keeping only where it goes."""
        self._awaited, self._awaited_offset = data, None

    def data_offset(self) -> int:
        if self._awaited_offset is None:
            raise RuntimeError("libhdf5 did not write the data in one piece")
        return self._awaited_offset

    def extents(self, data_spans: list[tuple[int, int]]) -> list[tuple[int, bytes]]:
        """Give the recorded metadata as one run for each gap between the given spans of data."""
        spans = sorted(data_spans)
        gap_starts = [0] + [stop for _, stop in spans]
        gap_stops = [start for start, _ in spans] + [self.size]
        runs: dict[int, tuple[int, int]] = {}
        for start, stop in self._writes:
            gap = bisect_right(gap_stops, start)
            # A write may reach into data if libhdf5 freed that space later and gave it out again.
            while gap < len(gap_starts) and gap_starts[gap] < stop:
                low, high = max(start, gap_starts[gap]), min(stop, gap_stops[gap])
                if low < high:
                    known = runs.get(gap, (low, high))
                    runs[gap] = min(low, known[0]), max(high, known[1])
                gap += 1
        return [(low, self._bytes_at(low, high - low)) for low, high in sorted(runs.values())]

    def _bytes_at(self, start: int, size: int) -> bytes:
        out = bytearray(size)
        for number, within, done, count in _page_parts(start, size):
            if number in self._pages:
                out[done : done + count] = self._pages[number][within : within + count]
        return bytes(out)


def _page_parts(start: int, size: int) -> Iterator[tuple[int, int, int, int]]:
    done = 0
    while done < size:
        number, within = divmod(start + done, _PAGE)
        count = min(_PAGE - within, size - done)
        yield number, within, done, count
        done += count
