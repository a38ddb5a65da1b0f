"""Has HDF5 plan a file in memory: where each dataset goes, and the metadata around them."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import h5py
import numpy as np
from h5py import h5a, h5d, h5f, h5fd, h5g, h5p, h5s, h5t

from h5ckpt._format.codecs import Codec
from h5ckpt._format.dtypes import OPAQUE_TYPES, hdf5_type
from h5ckpt._format.recorder import Recorder
from h5ckpt._format.records import Record
from h5ckpt._format.seal import SEAL_BYTES, SEAL_PATH, SPEC_PATH, TABLE_COLUMNS, TABLE_PATH, TABLE_ROW_BYTES

_PAGE_BYTES = 4096
_ALIGN_FROM_BYTES = 1 << 16
_HDF5_DEFAULT_META_BLOCK = 2048


@dataclass(frozen=True)
class Layout:
    size: int
    seal_offset: int
    spec_offset: int
    table_offset: int
    offsets: dict[int, int]  # of each uncompressed record that has bytes of its own
    extents: list[tuple[int, bytes]]  # all HDF5 metadata


@dataclass(frozen=True)
class Decoration:
    """HDF5 objects that only other programs read, and the room their metadata needs."""

    add_to: Callable[[h5py.File], None]
    metadata_bytes: int


def spec_capacity(nbytes: int) -> int:
    """Round up, so that a layout outlasts changing values yet never depends on earlier saves."""
    step = max(1024, 1 << max(0, nbytes.bit_length() - 4))
    return -(-nbytes // step) * step


def file_order(records: Sequence[Record]) -> list[int]:
    """Order the records that have a dataset of their own, keeping together what is read together."""

    def rank(index: int) -> int:
        record = records[index]
        if record.compression:
            return 3
        return 2 if record.nbytes >= _ALIGN_FROM_BYTES else 0 if record.read_at_open else 1

    return sorted((index for index, record in enumerate(records) if record.link is None), key=rank)


class Planner:
    """Lays out one file. Uncompressed datasets are placed at once, compressed chunks as they come."""

    def __init__(
        self, records: Sequence[Record], spec_bytes: int, codecs: Mapping[int, Codec], extra: Decoration | None = None
    ) -> None:
        self._records, self._codecs, self._extra = records, codecs, extra
        self._recorder = Recorder()
        self._spans: list[tuple[int, int]] = []
        self._groups: dict[str, h5g.GroupID] = {}
        self._chunked: tuple[int, h5d.DatasetID] | None = None
        self._link_options = h5p.create(h5p.LINK_CREATE)
        self._link_options.set_char_encoding(h5t.CSET_UTF8)
        self._group_options = _timeless(h5p.GROUP_CREATE)
        self._contiguous = _dataset_options()
        self._contiguous.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        self._space = functools.cache(h5s.create_simple)
        self.offsets: dict[int, int] = {}

        # The index goes in first, with HDF5's small default metadata block, so that the seal is near the start.
        access = self._access(_HDF5_DEFAULT_META_BLOCK, aligned=False)
        self._file = h5f.create(self._name(), h5f.ACC_TRUNC, _timeless(h5p.FILE_CREATE), access)
        try:
            rows = sum(record.table_rows for record in records)
            self._index_offsets = [
                self._allocate(Record(SEAL_PATH, "uint64", (SEAL_BYTES // 8,))),
                self._allocate(Record(SPEC_PATH, "uint8", (spec_bytes,))),
                self._allocate(Record(TABLE_PATH, "uint64", (rows, TABLE_COLUMNS))),
            ]
            self.close()
            # Padding between compressed chunks would undo some of the saving.
            access = self._access(self._metadata_estimate(), aligned=not codecs)
            self._file = h5f.open(self._name(), h5f.ACC_RDWR, access)
            for index in file_order(records):
                if index not in codecs:
                    offset = self._allocate(records[index])
                    if records[index].nbytes:
                        self.offsets[index] = offset
        except BaseException:
            self.close()
            raise

    def place_chunk(self, index: int, number: int, skipped_filters: int, chunk: bytes) -> int:
        """Give the offset of a compressed block. Each record's blocks must come together."""
        record = self._records[index]
        if self._chunked is None or self._chunked[0] != index:
            options = _dataset_options()
            options.set_chunk(record.grid.chunk_shape)
            self._codecs[index].declare(options)
            self._chunked = index, self._create(record, options)
        self._recorder.await_chunk(chunk)
        self._chunked[1].write_direct_chunk(record.grid.chunk_corner(number), chunk, skipped_filters)
        offset = self._recorder.chunk_offset()
        self._spans.append((offset, offset + len(chunk)))
        return offset

    def finish(self) -> Layout:
        for record in self._records:
            if record.link is not None:
                parent, name = self._parent_of(record.path)
                target = self._records[record.link].path.encode()
                parent.links.create_hard(name, self._group(""), target, lcpl=self._link_options)
        if self._extra is not None:
            self._extra.add_to(h5py.File(self._file))
        self.close()
        seal, spec, table = self._index_offsets
        return Layout(self._recorder.size, seal, spec, table, self.offsets, self._recorder.extents(self._spans))

    def close(self) -> None:
        self._chunked = None
        self._groups.clear()
        if self._file.valid:
            h5py.File(self._file).close()  # also closes objects that a traceback keeps alive

    def _name(self) -> bytes:
        return f"h5ckpt layout {id(self)}".encode()

    def _access(self, meta_block_bytes: int, *, aligned: bool) -> h5p.PropFAID:
        access = h5p.create(h5p.FILE_ACCESS)
        access.set_libver_bounds(h5f.LIBVER_V18, h5f.LIBVER_V110)  # the newest that HDF5 1.10's tools read
        access.set_fileobj_driver(h5fd.fileobj_driver, self._recorder)
        access.set_meta_block_size(meta_block_bytes)
        if aligned:
            access.set_alignment(_ALIGN_FROM_BYTES, _PAGE_BYTES)
        return access

    def _metadata_estimate(self) -> int:
        """Guess the size of all metadata, so that it lies in one run. A low guess only adds a run."""
        members: Counter[str] = Counter()
        total = 1024 + (self._extra.metadata_bytes if self._extra else 0)
        for record in self._records:
            total += 300 + (3000 + 3 * TABLE_ROW_BYTES * record.table_rows if record.compression else 0)
            path = record.path
            while path:
                path, _, name = path.rpartition("/")
                total += 40 + 2 * len(name)
                members[path] += 1
                if members[path] > 1:
                    break
        # Past eight members, a group gets a heap and a B-tree.
        return total + sum(2500 if count > 8 else 150 for count in members.values())

    def _group(self, path: str) -> h5g.GroupID:
        if path not in self._groups:
            if not path:
                self._groups[path] = h5g.open(self._file, b"/")
            else:
                parent, name = self._parent_of(path)
                if "/" not in path and parent.links.exists(name):
                    self._groups[path] = h5g.open(parent, name)
                else:
                    self._groups[path] = h5g.create(parent, name, self._link_options, self._group_options)
        return self._groups[path]

    def _parent_of(self, path: str) -> tuple[h5g.GroupID, bytes]:
        parent, _, name = path.rpartition("/")
        return self._group(parent), name.encode()

    def _create(self, record: Record, options: h5p.PropDCID) -> h5d.DatasetID:
        parent, name = self._parent_of(record.path)
        space = self._space(record.hdf5_shape)
        dataset = h5d.create(parent, name, hdf5_type(record.dtype), space, dcpl=options, lcpl=self._link_options)
        label_dtype(dataset, record.dtype)
        return dataset

    def _allocate(self, record: Record) -> int:
        dataset = self._create(record, self._contiguous)
        if not record.nbytes:
            return 0
        offset: int = dataset.get_offset()
        self._spans.append((offset, offset + record.nbytes))
        return offset


def label_dtype(dataset: h5d.DatasetID, dtype: str) -> None:
    """Tell other programs the type of a dataset that holds only its bits."""
    if dtype in OPAQUE_TYPES:
        text = np.array(dtype.encode())
        h5a.create(dataset, b"dtype", h5t.py_create(text.dtype), h5s.create_simple(())).write(text)


def _timeless(kind: h5p.PropClassID) -> h5p.PropID:
    options = h5p.create(kind)
    options.set_obj_track_times(False)
    return options


def _dataset_options() -> h5p.PropDCID:
    options = _timeless(h5p.DATASET_CREATE)
    options.set_fill_time(h5d.FILL_TIME_NEVER)
    return options
