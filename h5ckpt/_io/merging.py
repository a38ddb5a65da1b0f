"""Reads neighbouring parts of a file with one request."""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import TypeVar

from h5ckpt._io.sources import Source, Stretch

# A `Stretch`, followed by whatever else the caller wants to keep with it.
Wanted = TypeVar("Wanted", bound=Stretch)


def read_merged(source: Source, wanted: Iterable[Wanted]) -> Iterator[tuple[Wanted, memoryview]]:
    """Yield each part with its bytes, in the order of the file. They are fewer than wanted where it ends too soon."""
    run: list[Wanted] = []
    stop = 0
    for part in sorted(wanted, key=itemgetter(0)):
        offset, end = part[0], part[0] + part[1]
        if run and (offset - stop > source.max_gap_bytes or end - run[0][0] > source.max_run_bytes):
            yield from zip(run, source.read_run(run, stop), strict=True)
            run, stop = [], 0
        run += (part,)
        stop = end if end > stop else stop
    if run:
        yield from zip(run, source.read_run(run, stop), strict=True)
