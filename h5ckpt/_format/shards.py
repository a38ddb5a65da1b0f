"""The index of a sharded checkpoint: which chunks make up each tensor, and how other programs see them."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from h5ckpt._format.blocks import box_slices
from h5ckpt._format.names import RESERVED_GROUP
from h5ckpt._format.records import MAX_HDF5_RANK, Record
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


def rank_file_name(save_id: str, rank: int) -> str:
    return f"rank-{rank:05d}-{save_id}.h5"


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
    """Tell whether the chunks in `table` hold each element of `shape` once."""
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
