"""Virtual datasets, which show other programs the data that lies elsewhere. Our own reader never follows them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from h5py import h5p, h5s

from h5ckpt._format.blocks import View, boxes
from h5ckpt._format.dtypes import ITEMSIZE, OPAQUE_TYPES
from h5ckpt._format.spec import Record

_MOST_MAPPINGS = 64


class Mapping(NamedTuple):
    """A whole dataset of another file, and the box that it fills."""

    file: str
    path: str
    corner: tuple[int, ...]
    sizes: tuple[int, ...]


class Virtual(NamedTuple):
    record: Record
    mappings: Sequence[Mapping]
    same_as: str | None = None  # the path that this is only a hard link to

    def mapped(self, options: h5p.PropDCID) -> h5p.PropDCID:
        """Add the mappings to a dataset's creation options."""
        space = h5s.create_simple(self.record.hdf5_shape)
        if "float" in self.record.dtype and self.record.dtype not in OPAQUE_TYPES:
            options.set_fill_value(np.array(np.nan, np.float32))  # a missing file must not read as zeros
        whole = functools.cache(h5s.create_simple)
        for file, path, corner, sizes in self.mappings:
            if sizes:
                space.select_hyperslab(corner, (1,) * len(sizes), block=sizes)
            options.set_virtual(space, _literal(file), _literal("/" + path), whole(sizes))
        return options


def mapped_view(record: Record, holder: Record, options: h5p.PropDCID) -> Record:
    """Add the mappings of a view to a dataset's creation options, and return what that dataset is.

    HDF5 cannot permute axes, so a view takes a mapping for each of its strided rows. If it would take too many, the
    dataset shows all of the holder, flat, which no program can take for the view.
    """
    assert record.view is not None
    view, shape = View(record.view[1], record.shape, record.view[2]), holder.hdf5_shape or (1,)
    axes = _axes_of_one_mapping(view, is_flat=len(shape) == 1)
    sizes = tuple(size if axis in axes else 1 for axis, size in enumerate(view.sizes))
    if (
        holder.dtype != record.dtype
        or record.shape != record.hdf5_shape
        or record.nbytes > _MOST_MAPPINGS * (math.prod(sizes) * ITEMSIZE[record.dtype])
    ):
        record = Record(record.path, holder.dtype, sizes := (math.prod(shape),))
        view = View.whole(sizes)
    space, source = h5s.create_simple(record.shape), h5s.create_simple(holder.hdf5_shape)
    for corner in np.ndindex(*(whole // size for whole, size in zip(view.sizes, sizes, strict=True))):
        if corner:
            space.select_hyperslab(corner, (1,) * len(sizes), block=sizes)
        if holder.shape:
            _select(source, shape, view.box(corner, sizes))
        options.set_virtual(space, b".", _literal("/" + holder.path), source)
    return record


def _axes_of_one_mapping(view: View, is_flat: bool) -> list[int]:
    """Return the most that one selection covers: axes that make a run, and in a flat holder one more before them."""
    choices: list[list[int]] = [[]]
    for last in range(len(view.sizes)):
        axes, run = list[int](), 1
        for axis in range(last, -1, -1):
            if view.strides[axis] == run or view.sizes[axis] == 1:
                axes, run = [*axes, axis], run * view.sizes[axis]
                choices.append(axes)
            elif is_flat and view.strides[axis] > run:
                choices.append([*axes, axis])
    return max(choices, key=lambda axes: math.prod(view.sizes[axis] for axis in axes))


def _select(space: h5s.SpaceID, shape: tuple[int, ...], view: View) -> None:
    count = math.prod(view.sizes)
    if view.is_run:
        space.select_none()
        for corner, sizes in boxes(shape, view.first, view.first + count):
            space.select_hyperslab(corner, (1,) * len(sizes), block=sizes, op=h5s.SELECT_OR)
    else:
        rows, stride = next((size, stride) for size, stride in zip(view.sizes, view.strides, strict=True) if size > 1)
        space.select_hyperslab((view.first,), (rows,), (stride,), (count // rows,))


def _literal(name: str) -> bytes:
    """HDF5 reads "%" in the names of a source as a format."""
    return name.replace("%", "%%").encode(errors="surrogateescape")
