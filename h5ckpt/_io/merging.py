"""Reads neighbouring parts of a file with one request."""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import TypeVar

from h5ckpt._io.sources import Source
from h5ckpt._runtime.memory import address_of, view_at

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
        if out is not None and len(out) >= source.gather_below_bytes:  # the parts follow one another in memory too
            end = first + source.read_into(first, view_at(address_of(out), stop - first))
            for offset, nbytes, out, tag in run:
                assert out is not None
                yield tag, out if offset + nbytes <= end else out[: max(0, end - offset)]
            continue
        buffer = source.view(first, stop - first)
        for offset, nbytes, out, tag in run:
            raw = buffer[offset - first : offset - first + nbytes]
            if out is not None and len(raw) == nbytes > 0:
                out[:], raw = raw, out
            yield tag, raw


def _continues(earlier: Wanted[Tag], later: Wanted[Tag]) -> bool:
    """Tell whether two parts are neighbours both in the file and in memory. One read then fills both, with no copy."""
    (offset, nbytes, out, _), (next_offset, _, next_out, _) = earlier, later
    if out is None or next_out is None or offset + nbytes != next_offset:
        return False
    return address_of(out) + nbytes == address_of(next_out)


def _runs(source: Source, wanted: list[Wanted[Tag]]) -> Iterator[tuple[list[Wanted[Tag]], int]]:
    run: list[Wanted[Tag]] = []
    stop, may_grow = 0, False
    for part in wanted:
        offset, nbytes = part[:2]
        is_small = nbytes < source.gather_below_bytes
        is_near = may_grow and offset - stop <= source.max_gap_bytes and stop - run[0][0] < source.max_run_bytes
        if run and not (is_near if is_small else not may_grow and _continues(run[-1], part)):
            yield run, stop
            run, stop = [], 0
        run.append(part)
        stop, may_grow = max(stop, offset + nbytes), is_small
    if run:
        yield run, stop
