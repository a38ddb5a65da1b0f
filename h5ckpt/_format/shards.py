"""The index of a sharded checkpoint: which chunks make up each tensor, and how other programs see them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from h5ckpt._format.blocks import box_slices
from h5ckpt._format.dtypes import OPAQUE_TYPES, hdf5_type
from h5ckpt._format.layout import Decoration, label_dtype
from h5ckpt._format.names import RESERVED_GROUP
from h5ckpt._format.records import MAX_HDF5_RANK, Record

INDEX_NAME = "index.h5"
CHUNKS_PATH = f"{RESERVED_GROUP}/chunks"
RANK_FILE = re.compile(r"rank-\d{5,}-(?P<save>[0-9a-f]{12})\.h5")
OWN_FILES = re.compile(f"{RANK_FILE.pattern}|{re.escape(INDEX_NAME)}")

_MAX_GRID_CELLS = 1 << 24


def rank_file_name(save_id: str, rank: int) -> str:
    return f"rank-{rank:05d}-{save_id}.h5"


class Chunk(NamedTuple):
    rank: int
    record: int  # in that rank's file
    corner: tuple[int, ...]
    sizes: tuple[int, ...]
    path: str = ""  # of that record; known only while saving


@dataclass
class ShardedTensor:
    record: Record
    chunks: Sequence[Chunk]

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
    edges = [np.unique([0, shape[axis], *corners[:, axis], *(corners + sizes)[:, axis]]) for axis in range(rank)]
    cut_axes = [axis for axis in range(rank) if len(edges[axis]) > 2]
    if not cut_axes or math.prod(len(edges[axis]) - 1 for axis in cut_axes) > _MAX_GRID_CELLS:
        return False
    covered = np.zeros([len(edges[axis]) - 1 for axis in cut_axes], bool)
    lows = np.stack([edges[axis].searchsorted(corners[:, axis]) for axis in cut_axes], 1)
    highs = np.stack([edges[axis].searchsorted((corners + sizes)[:, axis]) for axis in cut_axes], 1)
    for low, counts in zip(lows.tolist(), (highs - lows).tolist(), strict=True):
        cells = covered[box_slices(low, counts)]
        if cells.any():
            return False
        cells[...] = True
    return bool(covered.all())


def virtual_datasets(tensors: Sequence[ShardedTensor], save_id: str) -> Decoration:
    """Show each whole tensor to h5ls and h5py. Our own reader never follows these."""

    def add_to(file: h5py.File) -> None:
        links = h5p.create(h5p.LINK_CREATE)
        links.set_char_encoding(h5t.CSET_UTF8)
        links.set_create_intermediate_group(True)
        for tensor in tensors:
            record = tensor.record
            if len(record.shape) > MAX_HDF5_RANK:
                continue
            if record.link is not None:
                target = tensors[record.link].record.path.encode()
                file.id.links.create_hard(record.path.encode(), file.id, target, lcpl=links)
                continue
            space, options = h5s.create_simple(record.shape), _mappings(tensor, save_id)
            dataset = h5d.create(file.id, record.path.encode(), hdf5_type(record.dtype), space, options, links)
            label_dtype(dataset, record.dtype)

    return add_to


def _mappings(tensor: ShardedTensor, save_id: str) -> h5p.PropDCID:
    options, space, dtype = h5p.create(h5p.DATASET_CREATE), h5s.create_simple(tensor.record.shape), tensor.record.dtype
    if "float" in dtype and dtype not in OPAQUE_TYPES:
        options.set_fill_value(np.array(np.nan, np.float32))  # a missing rank file must not read as zeros
    for chunk in tensor.chunks:
        if chunk.sizes:
            space.select_hyperslab(chunk.corner, (1,) * len(chunk.sizes), block=chunk.sizes)
        # HDF5 reads "%" in a source's name as a format.
        name = ("/" + chunk.path).replace("%", "%%").encode()
        options.set_virtual(space, rank_file_name(save_id, chunk.rank).encode(), name, h5s.create_simple(chunk.sizes))
    return options
