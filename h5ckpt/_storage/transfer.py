"""Copies one file between any two places: byte for byte, read back, and all or nothing."""

import errno
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import xxhash

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._runtime.progress import Advance
from h5ckpt._runtime.threads import run_parallel
from h5ckpt._storage.locations import Place
from h5ckpt._storage.sinks import Check, WriteMode
from h5ckpt._storage.sources import FileReplaced, Source, replaced

_PIECE_BYTES = 8 << 20

# Raises `CorruptCheckpointError` for a damaged file, and returns whether its checksums cover all its data.
Verify = Callable[[Source], bool]


def digests_of(
    source: Source, take: Callable[[int, memoryview], None] = lambda offset, data: None, in_order: bool = False
) -> dict[int, int]:
    """Read a whole file, hand each piece to `take`, and return the pieces' digests by their offsets."""
    digests = {}

    def read(offset: int) -> None:
        data = source.view(offset, _PIECE_BYTES)
        if len(data) != min(_PIECE_BYTES, source.size - offset):
            raise replaced(source.name)
        digests[offset] = xxhash.xxh3_128_intdigest(data)
        take(offset, data)

    run_parallel(read, range(0, source.size, _PIECE_BYTES), 1 if in_order else source.threads)
    return digests


def copy_file(
    source: Source, destination: Place, verify: Verify, advance: Advance, check: Check, mode: WriteMode
) -> None:
    """`advance` may raise to stop the copy, and so may `check`, just before the commit.

    A damaged source is never committed. A local copy is read back before its commit. One in a store can be read
    only after, and is removed if it is wrong.
    """

    def write(offset: int, data: memoryview) -> None:
        sink.write(offset, data)
        advance(len(data))

    def is_faithful(copy: Source) -> bool:
        with closing(copy):
            try:
                return copy.size == source.size and (verify(copy) or digests_of(copy) == digests)
            except FileReplaced:
                raise
            except CorruptCheckpointError:
                return False

    differs = OSError(errno.EIO, "The copy read back wrongly, and was discarded. Check that storage", destination.name)
    mode = replace(mode, writer="buffered")
    with closing(destination.sink(mode)) as first, closing(first.open(source.size, is_exact=True)) as sink:
        digests = digests_of(source, write, sink.is_sequential)
        if source.changed():
            raise replaced(source.name)
        if (uncommitted := sink.read_back(source.size)) is None:
            verify(source)
        elif not is_faithful(uncommitted):
            verify(source)  # to blame the right file
            raise differs
        sink.commit(source.size, check)
    if uncommitted is None and not is_faithful(destination.open()):
        destination.remove()
        raise differs
