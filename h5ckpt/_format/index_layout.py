"""Fits the layout of one index to a later save, whose rank files have other names of the same length.

Planning the virtual datasets of a thousand ranks takes seconds. HDF5 keeps the mappings of each in one object of a
global heap, which ends in its own checksum, so only those objects have to be changed.
"""

import dataclasses
import functools
import struct
from collections.abc import Iterator, Sequence

from h5ckpt._format.layout import Layout, metadata_checksum
from h5ckpt._format.shards import PLACEHOLDER_SAVE
from h5ckpt._format.virtual import Virtual

_HEAP_HEADER = struct.Struct("<5s3xQ")  # the signature with its version, and the size of the heap
_OBJECT_HEADER = struct.Struct("<H6xQ")  # the object's number, which is 0 for free space, and its size
_HEAP_SIGNATURE = b"GCOL\x01"
_CHECKSUM_BYTES = 4


def with_save_id(layout: Layout, save_id: str) -> Layout | None:
    """Put `save_id` in the placeholder's place. Gives None if the heaps are not as expected."""
    if (checksum := metadata_checksum()) is None:
        return None
    old, new = (f"-{name}.h5\0".encode() for name in (PLACEHOLDER_SAVE, save_id))
    extents = []
    for offset, raw in layout.extents:
        changed, unseen = bytearray(raw), raw.count(old)
        for start, stop in _heap_objects(raw):
            mappings = raw[start : stop - _CHECKSUM_BYTES]
            if checksum(mappings) == raw[stop - _CHECKSUM_BYTES : stop]:
                unseen -= mappings.count(old)
                mappings = mappings.replace(old, new)
                changed[start:stop] = mappings + checksum(mappings)
        if unseen:
            return None
        extents.append((offset, bytes(changed)))
    return dataclasses.replace(layout, extents=extents)


def virtuals_with_save_id(virtuals: Sequence[Virtual], save_id: str) -> list[Virtual]:
    """For planning the layout anew, where `with_save_id` cannot change it."""
    renamed = functools.cache(lambda file: file.replace(PLACEHOLDER_SAVE, save_id))
    return [
        virtual._replace(mappings=[mapping._replace(file=renamed(mapping.file)) for mapping in virtual.mappings])
        for virtual in virtuals
    ]


def _heap_objects(raw: bytes) -> Iterator[tuple[int, int]]:
    """Give where each object starts and stops."""
    heap = raw.find(_HEAP_SIGNATURE)
    while 0 <= heap <= len(raw) - _HEAP_HEADER.size:
        at, end = heap + _HEAP_HEADER.size, min(len(raw), heap + _HEAP_HEADER.unpack_from(raw, heap)[1])
        while at + _OBJECT_HEADER.size <= end:
            number, nbytes = _OBJECT_HEADER.unpack_from(raw, at)
            if not number:
                break
            at += _OBJECT_HEADER.size
            yield at, at + nbytes
            at += nbytes + -nbytes % 8
        heap = raw.find(_HEAP_SIGNATURE, min(at, end) + (end == heap))
