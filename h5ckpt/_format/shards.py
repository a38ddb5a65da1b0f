"""The index of a sharded checkpoint: its chunks, and its layout."""

import dataclasses
import functools
import math
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from h5ckpt._format.blocks import box_slices
from h5ckpt._format.layout import Layout, metadata_checksum
from h5ckpt._format.nodes import RESERVED_GROUP
from h5ckpt._format.spec import MAX_HDF5_RANK, Record
from h5ckpt._format.virtual import Mapping, Virtual

INDEX_NAME = "index.h5"
CHUNKS_PATH = f"{RESERVED_GROUP}/chunks"
RANK_FILE = re.compile(r"rank-\d{5,}-(?P<save>[0-9a-f]{12})\.h5")
# Tells rank 0 not to wait for a rank whose trainer has died.
FAILURE_MARKER = re.compile(r"rank-\d{5,}-[0-9a-f]{12}\.failed")
# Stands for the save's id while an index is laid out.
PLACEHOLDER_SAVE = "x" * 12
OWN_FILES = re.compile(f"{RANK_FILE.pattern}|{FAILURE_MARKER.pattern}|{re.escape(INDEX_NAME)}")

SHARED_FILE = re.compile(r"shared-[0-9a-f]{12}\.h5")  # holds what the steps of an incremental run have in common
_MAX_GRID_CELLS = 1 << 24
_MOST_RANKS = 1 << 20


def rank_file_name(save_id: str, rank: int) -> str:
    return f"rank-{rank:05d}-{save_id}.h5"


def save_and_world_size(shards: dict[str, Any]) -> tuple[str, int]:
    """Take these from an index, which names its rank files by them. Raises the usual built-in errors."""
    save_id, world_size = shards["save"], shards["world_size"]
    if not RANK_FILE.fullmatch(rank_file_name(save_id, 0)) or not 1 <= world_size <= _MOST_RANKS:
        raise ValueError("it names no rank files")
    return save_id, world_size


def failure_marker_name(save_id: str, rank: int) -> str:
    return f"rank-{rank:05d}-{save_id}.failed"


class Chunk(NamedTuple):
    rank: int
    record: int  # in that rank's file
    corner: tuple[int, ...]
    sizes: tuple[int, ...]
    path: str = ""  # of that record; known only while saving


@dataclass
class ShardedTensor:
    record: Record
    chunks: list[Chunk]

    def table(self) -> np.ndarray:
        rows = [(chunk.rank, chunk.record, *chunk.corner, *chunk.sizes) for chunk in self.chunks]
        return np.array(rows, np.int64).reshape(len(rows), row_length(self.record))


def row_length(record: Record) -> int:
    return 2 + 2 * len(record.shape)


def covers_exactly(shape: tuple[int, ...], table: np.ndarray) -> bool:
    """Return whether the chunks in `table` hold each element of `shape` once."""
    rank = len(shape)
    corners, sizes = table[:, 2 : 2 + rank], table[:, 2 + rank :]
    if not math.prod(shape) or not len(table):
        return not math.prod(shape) and not len(table)
    if (corners < 0).any() or (sizes <= 0).any() or (sizes > np.array(shape, np.int64) - corners).any():
        return False
    if len(table) == 1:
        return tuple(sizes[0].tolist()) == shape
    # Cut space at every chunk's edges, and count how often each cell is covered.
    edges = [np.unique(np.r_[0, shape[axis], corners[:, axis], (corners + sizes)[:, axis]]) for axis in range(rank)]
    cut_axes = [axis for axis in range(rank) if len(edges[axis]) > 2]
    if not cut_axes or math.prod(len(edges[axis]) - 1 for axis in cut_axes) > _MAX_GRID_CELLS:
        return False
    if len(cut_axes) == 1:  # the usual case, in which each chunk must be just one cell
        (axis,) = cut_axes
        order = corners[:, axis].argsort()
        return np.array_equal(corners[order, axis], edges[axis][:-1]) and np.array_equal(
            sizes[order, axis], np.diff(edges[axis])
        )
    covered = np.zeros([len(edges[axis]) - 1 for axis in cut_axes], bool)
    lows = np.stack([edges[axis].searchsorted(corners[:, axis]) for axis in cut_axes], 1)
    highs = np.stack([edges[axis].searchsorted((corners + sizes)[:, axis]) for axis in cut_axes], 1)
    for low, counts in zip(lows.tolist(), (highs - lows).tolist(), strict=True):
        cells = covered[box_slices(low, counts)]
        if cells.any():
            return False
        cells[...] = True
    return bool(covered.all())


def virtual_datasets(tensors: Sequence[tuple[Record, np.ndarray, list[str]]], save_id: str) -> list[Virtual]:
    """Show each whole tensor to h5ls and h5py. Each comes with its table, and the path of each of its chunks."""
    file_of = functools.cache(functools.partial(rank_file_name, save_id))
    return [
        Virtual(
            record,
            [
                Mapping(file_of(row[0]), path, row[2 : 2 + len(record.shape)], row[2 + len(record.shape) :])
                for row, path in zip(map(tuple, table.tolist()), paths, strict=True)
            ],
            None if record.link is None else tensors[record.link][0].path,
        )
        for record, table, paths in tensors
        if len(record.shape) <= MAX_HDF5_RANK
    ]


# Fits the layout of one index to a later save, whose rank files have other names of the same length.
#
# Planning the virtual datasets of a thousand ranks takes seconds. HDF5 keeps the mappings of each in one object of a
# global heap, which ends in its own checksum, so only those objects have to be changed.


_HEAP_HEADER = struct.Struct("<5s3xQ")  # the signature with its version, and the size of the heap
_OBJECT_HEADER = struct.Struct("<H6xQ")  # the object's number, which is 0 for free space, and its size
_HEAP_SIGNATURE = b"GCOL\x01"
_CHECKSUM_BYTES = 4


def with_save_id(layout: Layout, save_id: str) -> Layout | None:
    """Put `save_id` in the placeholder's place. Returns None if the heaps are not as expected."""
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
    """Return where each object starts and stops."""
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
