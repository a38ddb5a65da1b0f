"""Has HDF5 plan a file in memory: where each dataset goes, and the metadata around them."""

import ctypes
import dataclasses
import functools
import io
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5f, h5fd, h5g, h5o, h5p, h5s, h5t

from h5ckpt._format.blocks import PAGE_BYTES
from h5ckpt._format.codecs import H5PY_LOCK, Codec
from h5ckpt._format.dtypes import ITEMSIZE, OPAQUE_TYPES, hdf5_type
from h5ckpt._format.spec import (
    HDF5_SIGNATURE,
    ROOMS_PATH,
    SEAL_BYTES,
    SEAL_PATH,
    SPEC_PATH,
    TABLE_COLUMNS,
    TABLE_PATH,
    TAIL_PATH,
    Record,
)
from h5ckpt._format.virtual import Virtual, mapped_view
from h5ckpt._format.zips import ROOM_BYTES, USER_BLOCK_BYTES

# A file object that remembers what libhdf5 writes, so that libhdf5 never meets a real disk.


_PAGE = 1 << 14


class Recorder:
    def __init__(self) -> None:
        self.size = 0
        self._position = 0
        self._pages: dict[int, bytearray] = {}
        self._writes: list[tuple[int, int]] = []
        self._awaited: bytes | None = None
        self._awaited_offset: int | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int) -> int:
        self.size = size
        return size

    def flush(self) -> None:
        """Nothing is buffered."""

    def write(self, data: memoryview) -> int:
        raw, start = bytes(data), self._position
        if raw == self._awaited:
            self._awaited, self._awaited_offset = None, start
        else:
            follows = self._writes and self._writes[-1][1] == start
            self._writes.append((self._writes.pop()[0] if follows else start, start + len(raw)))
            for number, within, done, count in _page_parts(start, len(raw)):
                if number not in self._pages:
                    self._pages[number] = bytearray(_PAGE)
                self._pages[number][within : within + count] = raw[done : done + count]
        self._position += len(raw)
        self.size = max(self.size, self._position)
        return len(raw)

    def read(self, size: int) -> bytes:
        self._position += size
        return self._bytes_at(self._position - size, size)

    def await_data(self, data: bytes) -> None:
        """Drop the coming write of `data`, keeping only where it goes."""
        self._awaited, self._awaited_offset = data, None

    def data_offset(self) -> int:
        if self._awaited_offset is None:
            raise RuntimeError("libhdf5 did not write the data in one piece")
        return self._awaited_offset

    def extents(self, data_spans: list[tuple[int, int]]) -> list[tuple[int, bytes]]:
        """Return the recorded metadata as one run for each gap between the given spans of data."""
        spans = sorted(data_spans)
        gap_starts = [0] + [stop for _, stop in spans]
        gap_stops = [start for start, _ in spans] + [self.size]
        runs: dict[int, tuple[int, int]] = {}
        for start, stop in self._writes:
            gap = bisect_right(gap_stops, start)
            # A write may reach into data if libhdf5 freed that space later and gave it out again.
            while gap < len(gap_starts) and gap_starts[gap] < stop:
                low, high = max(start, gap_starts[gap]), min(stop, gap_stops[gap])
                if low < high:
                    known = runs.get(gap, (low, high))
                    runs[gap] = min(low, known[0]), max(high, known[1])
                gap += 1
        return [(low, self._bytes_at(low, high - low)) for low, high in sorted(runs.values())]

    def _bytes_at(self, start: int, size: int) -> bytes:
        out = bytearray(size)
        for number, within, done, count in _page_parts(start, size):
            if number in self._pages:
                out[done : done + count] = self._pages[number][within : within + count]
        return bytes(out)


def _page_parts(start: int, size: int) -> Iterator[tuple[int, int, int, int]]:
    done = 0
    while done < size:
        number, within = divmod(start + done, _PAGE)
        count = min(_PAGE - within, size - done)
        yield number, within, done, count
        done += count


ALIGN_FROM_BYTES = 1 << 16
# In an archive, a header stands in the way of every dataset, so aligning one to a page wastes most of a page.
_ALIGN_IN_ARCHIVE_FROM_BYTES = 8 << 20
_CACHE_BYTES = 8 << 20
_ZEROS = np.zeros(max(ITEMSIZE.values()), np.uint8)


class Reserved(NamedTuple):
    """The room that a file needs besides its records."""

    spec_bytes: int
    tail_bytes: int = 0  # only a file that is also a zip archive has a tail


@dataclass(frozen=True)
class Layout:
    size: int
    seal_offset: int
    spec_offset: int
    table_offset: int
    offsets: dict[int, int]  # of each uncompressed record that has bytes of its own
    extents: list[tuple[int, bytes]]  # all HDF5 metadata

    @property
    def head_offsets(self) -> list[int]:
        """Return, in order, where each part starts that is not data."""
        return sorted([self.seal_offset, self.spec_offset, self.table_offset, *(offset for offset, _ in self.extents)])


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
        return 2 if record.nbytes >= ALIGN_FROM_BYTES else 0 if record.read_at_open else 1

    return sorted((index for index, record in enumerate(records) if record.link is None and not record.view), key=rank)


class LayoutBuilder:
    """Lays out one file. Uncompressed datasets are placed at once, compressed chunks as they come.

    On a file object HDF5 allocates strictly in order of request. So every object is created before any gets its
    storage, which puts all metadata in one run at the front. Unless it `allocates`, it notes where the headers of the
    uncompressed datasets lie, and leaves their storage to `allocated`.
    """

    def __init__(
        self,
        records: Sequence[Record],
        reserved: Reserved,
        codecs: Mapping[int, Codec],
        virtuals: Sequence[Virtual] = (),
        allocates: bool = True,
    ) -> None:
        self._allocates = allocates
        self._records, self._codecs, self._virtuals = records, codecs, virtuals
        self._spec_bytes, self._tail_bytes = reserved
        self._recorder = Recorder()
        self._spans: list[tuple[int, int]] = []
        self._groups: dict[str, h5g.GroupID] = {}
        self._chunked: tuple[int, h5d.DatasetID] | None = None
        self._link_options = h5p.create(h5p.LINK_CREATE)
        self._link_options.set_char_encoding(h5t.CSET_UTF8)
        self._group_options, self._contiguous = _timeless(h5p.GROUP_CREATE), _dataset_options()
        self._first_alike: dict[tuple[str, tuple[int, ...]], tuple[h5g.GroupID, bytes]] = {}
        self._copy_options = h5p.create(h5p.OBJECT_COPY)
        self._copy_options.set_copy_object(h5o.COPY_PRESERVE_NULL_FLAG)  # a tie needs the header's spare room
        self._space = functools.cache(_space_with_first_element_selected)
        self.offsets: dict[int, int] = {}
        self.headers: dict[int, int] = {}
        name = f"h5ckpt layout {id(self)}".encode()
        self._file = h5f.create(name, h5f.ACC_TRUNC, self._creation(), self._access(bool(codecs)))

    def _creation(self) -> h5p.PropFCID:
        options = _timeless(h5p.FILE_CREATE)
        if self._tail_bytes:
            options.set_userblock(USER_BLOCK_BYTES)
            # Freed space is never used again, so each room stays just before its dataset.
            options.set_file_space_strategy(h5f.FSPACE_STRATEGY_NONE, False, 1)
        return options

    def _access(self, compressed: bool) -> h5p.PropFAID:
        access = h5p.create(h5p.FILE_ACCESS)
        access.set_fileobj_driver(h5fd.fileobj_driver, self._recorder)
        # Nothing newer than HDF5 1.10, whose tools fail on later formats. Its chunk index is small and never grows.
        access.set_libver_bounds(h5f.LIBVER_V110 if compressed or self._tail_bytes else h5f.LIBVER_V18, h5f.LIBVER_V110)
        cache = access.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = _CACHE_BYTES  # each eviction is a write, and then a read, in Python
        access.set_mdc_config(cache)
        if self._tail_bytes:
            access.set_alignment(1, ROOM_BYTES)
        elif not compressed:  # padding between chunks would undo some of the saving
            access.set_alignment(ALIGN_FROM_BYTES, PAGE_BYTES)
        return access

    def place_datasets(self) -> None:
        records, codecs = self._records, self._codecs
        order = [index for index in file_order(records) if records[index].base is None]
        seal = Record(SEAL_PATH, "uint64", (SEAL_BYTES // 8,))
        self._index_offsets = [self._allocate(self._create(seal, self._contiguous), seal)]
        spec = Record(SPEC_PATH, "uint8", (self._spec_bytes,))
        table = Record(TABLE_PATH, "uint64", (sum(record.table_rows for record in records), TABLE_COLUMNS))
        index_datasets = [(self._create(record, self._contiguous), record) for record in (spec, table)]
        for index in order:
            if index in codecs:
                self._create_chunked(records[index], codecs[index])
            else:
                self._create_plain(index)
        for virtual in self._virtuals:
            if virtual.same_as is None:
                self._create(virtual.record, virtual.mapped(_dataset_options(fills=True)))
            else:
                self._link(virtual.record.path, virtual.same_as)
        for record in records:
            if record.view is not None:
                self._create(mapped_view(record, records[record.view[0]], options := _dataset_options()), options)
            elif record.link is not None:
                self._link(record.path, records[record.link].path)
        plain = [index for index in order if self._allocates and index not in codecs and records[index].nbytes]
        tail = Record(TAIL_PATH, "uint8", (self._tail_bytes,))
        if tail.nbytes:
            self._create(tail, self._contiguous)
            self._create_rooms([*(records[index] for index in plain), tail])
        h5f.flush(self._file)  # the heaps of large groups get their places only when written
        self._index_offsets += [self._allocate(*pair) for pair in index_datasets]
        for index in plain:
            self.offsets[index] = self._place(records[index])
        self._place(tail)

    def _create_rooms(self, datasets: list[Record]) -> None:
        """The chunks of this dataset take up the bytes between the others, where the archive has its headers."""
        aligned = sum(record.nbytes >= _ALIGN_IN_ARCHIVE_FROM_BYTES for record in datasets)
        most = 2 + len(datasets) + aligned * (PAGE_BYTES // ROOM_BYTES)
        options = _dataset_options()
        options.set_chunk((ROOM_BYTES,))
        self._rooms = self._create(Record(ROOMS_PATH, "uint8", (most * ROOM_BYTES,)), options)
        self._rooms_used = 1
        with H5PY_LOCK:  # the first chunk makes HDF5 allocate the chunk index now
            self._rooms.write_direct_chunk((0,), bytes(ROOM_BYTES))

    def _add_room(self) -> int:
        """Return the offset at which it ends."""
        self._recorder.await_data(chunk := b"\xff" * ROOM_BYTES)
        with H5PY_LOCK:
            self._rooms.write_direct_chunk((self._rooms_used * ROOM_BYTES,), chunk)
        self._rooms_used += 1
        return self._placed(ROOM_BYTES) + ROOM_BYTES

    def _place(self, record: Record) -> int:
        if not self._tail_bytes:
            return record.nbytes and self._allocate(self._open(record), record)
        end = self._add_room()
        while record.nbytes >= _ALIGN_IN_ARCHIVE_FROM_BYTES and end % PAGE_BYTES:
            end = self._add_room()
        if self._allocate(self._open(record), record) != end:
            raise RuntimeError("libhdf5 did not put a dataset just after its room")
        return end

    def place_chunk(self, index: int, number: int, skipped_filters: int, chunk: bytes) -> int:
        """Return the offset of a compressed block."""
        record = self._records[index]
        if self._chunked is None or self._chunked[0] != index:
            self._chunked = index, self._open(record)
        self._recorder.await_data(chunk)
        with H5PY_LOCK:
            self._chunked[1].write_direct_chunk(record.grid.chunk_corner(number), chunk, skipped_filters)
        return self._placed(len(chunk))

    def finish(self) -> Layout:
        self.close()
        seal, spec, table = self._index_offsets
        extents = self._recorder.extents(self._spans)
        if self._tail_bytes:
            extents[0] = extents[0][0], _without_time_of_writing(extents[0][1])
        return Layout(self._recorder.size, seal, spec, table, self.offsets, extents)

    def close(self) -> None:
        self._chunked = None
        self._groups.clear()
        self._first_alike.clear()
        if self._file.valid:
            h5py.File(self._file).close()  # also closes objects that a traceback keeps alive

    def _group(self, path: str) -> h5g.GroupID:
        if path not in self._groups:
            if path:
                self._groups[path] = h5g.create(*self._parent_of(path), self._link_options, self._group_options)
            else:
                self._groups[path] = h5g.open(self._file, b"/")
        return self._groups[path]

    def _parent_of(self, path: str) -> tuple[h5g.GroupID, bytes]:
        parent, _, name = path.rpartition("/")
        return self._group(parent), name.encode()

    def _link(self, path: str, target: str) -> None:
        parent, name = self._parent_of(path)
        parent.links.create_hard(name, self._group(""), target.encode(), lcpl=self._link_options)

    def _create(self, record: Record, options: h5p.PropDCID) -> h5d.DatasetID:
        parent, name = self._parent_of(record.path)
        space = self._space(record.hdf5_shape)
        dataset = h5d.create(parent, name, hdf5_type(record.dtype), space, dcpl=options, lcpl=self._link_options)
        _label_dtype(dataset, record.dtype)
        return dataset

    def _create_plain(self, index: int) -> None:
        """Copying an earlier dataset of the same type and shape takes a third of the time that creating one does."""
        record = self._records[index]
        parent, name = place = self._parent_of(record.path)
        if (first := self._first_alike.setdefault((record.dtype, record.hdf5_shape), place)) is place:
            self._create(record, self._contiguous)
        else:
            h5o.copy(*first, parent, name, self._copy_options, self._link_options)
        if record.nbytes and not self._allocates:
            self.headers[index] = parent.links.get_info(name).u

    def _create_chunked(self, record: Record, codec: Codec) -> None:
        options, grid = _dataset_options(), record.grid
        options.set_chunk(grid.chunk_shape)
        codec.declare(options)
        dataset = self._create(record, options)
        if grid.count > 1:  # a stand-in for the first chunk makes HDF5 allocate the chunk index now
            with H5PY_LOCK:
                dataset.write_direct_chunk(grid.chunk_corner(0), b"\0")

    def _open(self, record: Record) -> h5d.DatasetID:
        """Datasets are not kept open, at 13 kB each."""
        return h5d.open(*self._parent_of(record.path))

    def _allocate(self, dataset: h5d.DatasetID, record: Record) -> int:
        """Writing one element makes HDF5 allocate the whole dataset."""
        if not record.nbytes:
            return 0
        self._recorder.await_data(bytes(ITEMSIZE[record.dtype]))
        dataset.write(self._space(()), self._space(record.hdf5_shape), _ZEROS, mtype=hdf5_type(record.dtype))
        return self._placed(record.nbytes)

    def _placed(self, nbytes: int) -> int:
        offset = self._recorder.data_offset()
        self._spans.append((offset, offset + nbytes))
        return offset


@functools.cache
def metadata_checksum() -> Callable[[bytes], bytes] | None:
    """Return libhdf5's own lookup3 hash, where h5py's module leads to it."""
    try:
        lookup3 = ctypes.CDLL(h5py.h5.__file__).H5_checksum_lookup3
    except (AttributeError, OSError):
        return None
    lookup3.argtypes, lookup3.restype = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint32], ctypes.c_uint32
    return lambda raw: lookup3(raw, len(raw), 0).to_bytes(4, "little") if raw else b""


def _without_time_of_writing(raw: bytes) -> bytes:
    """No option keeps it out of the superblock's extension, and one state should always give the same file."""
    start = int.from_bytes(raw[20:28], "little")
    if raw[start : start + 6] != b"OHDR\x02\x20" or (checksum := metadata_checksum()) is None:
        return raw
    stop = start + 23 + raw[start + 22]
    header = raw[start : start + 6] + bytes(16) + raw[start + 22 : stop]  # four times follow the signature and flags
    return raw[:start] + header + checksum(header) + raw[stop + 4 :]


def _space_with_first_element_selected(shape: tuple[int, ...]) -> h5s.SpaceID:
    space = h5s.create_simple(shape)
    if shape and all(shape):
        space.select_hyperslab((0,) * len(shape), (1,) * len(shape))
    return space


def _label_dtype(dataset: h5d.DatasetID, dtype: str) -> None:
    """Tell other programs the type of a dataset that holds only its bits."""
    if dtype in OPAQUE_TYPES:
        text = np.array(dtype.encode())
        h5a.create(dataset, b"dtype", h5t.py_create(text.dtype), h5s.create_simple(())).write(text)


def _timeless(kind: h5p.PropClassID) -> h5p.PropID:
    options = h5p.create(kind)
    options.set_obj_track_times(False)
    return options


def _dataset_options(fills: bool = False) -> h5p.PropDCID:
    options = _timeless(h5p.DATASET_CREATE)
    if not fills:
        options.set_fill_time(h5d.FILL_TIME_NEVER)
    return options


# Gives datasets their places in a file that libhdf5 has laid out without them.
#
# libhdf5 allocates a dataset only when it is opened again and written to, which takes longer than creating it did. Yet
# all that changes is one address in the dataset's header, and the size of the file in the superblock.


_ADDRESS_BYTES, _CHECKSUM_BYTES = 8, 4
# Version 2, with addresses and lengths of 8 bytes.
_SUPERBLOCK_START = HDF5_SIGNATURE + b"\x02\x08\x08"
_FILE_SIZE_AT, _SUPERBLOCK_CHECKSUM_AT = 28, 44
# Version 2, whose size follows in one byte or two, as there are no optional fields.
_HEADER_STARTS = {b"OHDR\x02\x00": 1, b"OHDR\x02\x01": 2}
_HEADER_START_BYTES = 6
# A layout message of version 3 for a contiguous dataset. Its address and size follow.
_CONTIGUOUS = b"\x03\x01"
_NO_ADDRESS = b"\xff" * _ADDRESS_BYTES


def allocated(layout: Layout, records: Sequence[Record], headers: dict[int, int]) -> Layout | None:
    """Append, in order, the records whose headers lie at these offsets. Returns None if those are not as expected."""
    checksum, starts = metadata_checksum(), [offset for offset, _ in layout.extents]
    extents = [bytearray(raw) for _, raw in layout.extents]
    if checksum is None or not extents[0].startswith(_SUPERBLOCK_START):
        return None

    def replace(raw: bytearray, start: int, stop: int, at: int, address: int) -> bool:
        """Change an address in `raw[start:stop]`, and the checksum that follows."""
        was_right = checksum(bytes(raw[start:stop])) == raw[stop : stop + _CHECKSUM_BYTES]
        raw[at : at + _ADDRESS_BYTES] = address.to_bytes(_ADDRESS_BYTES, "little")
        raw[stop : stop + _CHECKSUM_BYTES] = checksum(bytes(raw[start:stop]))
        return was_right

    offsets, end = {}, layout.size
    for index, header in headers.items():
        nbytes, number = records[index].nbytes, bisect_right(starts, header) - 1
        offsets[index] = end + -end % PAGE_BYTES if nbytes >= ALIGN_FROM_BYTES else end
        end = offsets[index] + nbytes
        raw, start = extents[number], header - starts[number]
        stop = _end_of_messages(raw, start)
        at = raw.find(_CONTIGUOUS + _NO_ADDRESS + nbytes.to_bytes(8, "little"), start, stop)
        if at < 0 or not replace(raw, start, stop, at + len(_CONTIGUOUS), offsets[index]):
            return None
    if not replace(extents[0], 0, _SUPERBLOCK_CHECKSUM_AT, _FILE_SIZE_AT, end):
        return None
    return dataclasses.replace(
        layout, size=end, offsets=offsets, extents=list(zip(starts, map(bytes, extents), strict=True))
    )


def _end_of_messages(raw: bytearray, start: int) -> int:
    """Return where the checksum of the header at `start` lies. A header of an unknown kind counts as empty."""
    size_at = start + _HEADER_START_BYTES
    if (width := _HEADER_STARTS.get(bytes(raw[start:size_at]))) is None:
        return start
    return size_at + width + int.from_bytes(raw[size_at : size_at + width], "little")
