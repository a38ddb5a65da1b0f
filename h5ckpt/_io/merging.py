"""Reads neighbouring parts of a file with one request."""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import TypeVar

from h5ckpt._io.sources import Source

Tag = TypeVar("Tag")
# The offset and size of a part, the memory that it is to fill if there is any, and the caller's tag for it.
Wanted = tuple[int, int, memoryview | None, Tag]


def read_merged(source: Source, wanted: Iterable[Wanted[Tag]]) -> Iterator[tuple[Tag, memoryview]]:
    """Give each part's bytes, in the order of the file. They are fewer than wanted where it ends too soon."""
    for run, stop in _runs(source, sorted(wanted, key=itemgetter(0))):
        first, _, out, tag = run[0]
        if len(run) == 1 and out is not None:
            count = source.read_into(first, out)
            yield tag, out if count == len(out) else out[:count]
            continue
        buffer = source.view(first, stop - first)
        for offset, nbytes, out, tag in run:
            raw = buffer[offset - first : offset - first + nbytes]
            if out is not None and len(raw) == nbytes > 0:
                out[:], raw = raw, out
            yield tag, raw


def _runs(source: Source, wanted: list[Wanted[Tag]]) -> Iterator[tuple[list[Wanted[Tag]], int]]:
    run: list[Wanted[Tag]] = []
    stop, may_grow = 0, False
    for part in wanted:
        offset, nbytes = part[:2]
        is_small = nbytes < source.gather_below_bytes
        is_near = may_grow and offset - stop <= source.max_gap_bytes and stop - run[0][0] < source.max_run_bytes
        if run and not (is_small and is_near):
            yield run, stop
            run, stop = [], 0
        run.append(part)
        stop, may_grow = max(stop, offset + nbytes), is_small
    if run:
        yield run, stop
