"""Virtual datasets, which show other programs the data that lies in other files. Our own reader never follows them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from h5py import h5p, h5s

from h5ckpt._format.dtypes import OPAQUE_TYPES
from h5ckpt._format.records import Record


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


def _literal(name: str) -> bytes:
    """HDF5 reads "%" in the names of a source as a format."""
    return name.replace("%", "%%").encode(errors="surrogateescape")
