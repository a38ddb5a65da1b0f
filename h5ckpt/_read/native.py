"""Reads the blocks of an h5ckpt file."""

import math
import re
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from h5py import h5d

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._format.blocks import View, box_slices, boxes, checksum
from h5ckpt._format.codecs import decompress_zstd
from h5ckpt._format.dtypes import ITEMSIZE, hdf5_type
from h5ckpt._format.spec import TABLE_COLUMNS, TABLE_ROW_BYTES, Spec
from h5ckpt._read.hdf5 import Elsewhere, Hdf5View, Unparsable, Unusable, parsing, read_bytes
from h5ckpt._storage.records import Fingerprint, Origin, Piece, RecordStore, UnreadableRecord
from h5ckpt._storage.sources import Extent, Source, read_merged, replaced

# Zstandard cannot shrink anything further than about 2**15 times.
_MAX_ZSTD_RATIO = 1 << 16


class BlockTable:
    def __init__(self, raw: bytes, spec: Spec, file_size: int) -> None:
        """Check the table against the spec and the size of the file as it was saved. Raises `ValueError`."""
        self._records, self._checksums = spec.records, spec.checksums
        self._first_rows = spec.first_rows()
        if len(raw) != self._first_rows[-1] * TABLE_ROW_BYTES:
            raise ValueError(f"it has {len(raw)} bytes for {self._first_rows[-1]} blocks")
        self._cells = memoryview(raw).cast("Q")
        self._rows = np.frombuffer(raw, "<u8").reshape(-1, TABLE_COLUMNS)
        offsets, sizes = self._rows[:, 0], self._rows[:, 1]
        if file_size >= 1 << 62 or (self._rows[:, :2] > file_size).any() or (offsets + sizes > file_size).any():
            raise ValueError("a block lies outside the file")
        plain_bytes = 0
        for index, record in enumerate(self._records):
            if record.link is not None or record.base or record.view or record.compression == "hdf5":
                continue
            if record.compression is None:
                plain_bytes += record.nbytes
            elif record.grid.chunk_bytes * record.table_rows > self.stored_bytes(index) * _MAX_ZSTD_RATIO:
                raise ValueError(f"{record.path!r} claims more bytes than its blocks can hold")
        if max(plain_bytes, sizes.sum(dtype=np.float64)) > file_size:
            raise ValueError("the blocks claim more bytes than the file has")

    def _first_row(self, index: int) -> int:
        link = self._records[index].link
        return self._first_rows[index if link is None else link]

    def rows_from(self, index: int, number: int) -> Iterator[tuple[int, int, int]]:
        """Yield the offset, stored size and checksum of each block from this one on, past the record's end too."""
        cells = self._cells[(self._first_row(index) + number) * TABLE_COLUMNS :]
        return zip(cells[0::TABLE_COLUMNS], cells[1::TABLE_COLUMNS], cells[2::TABLE_COLUMNS], strict=True)

    def rows(self, index: int) -> np.ndarray:
        first = self._first_row(index)
        return self._rows[first : first + self._records[index].grid.count]

    def stored_bytes(self, index: int) -> int:
        return int(self.rows(index)[:, 1].sum())

    def fingerprint(self, index: int) -> Fingerprint | None:
        return Fingerprint(self._records[index].block, self.rows(index)[:, 2].tobytes()) if self._checksums else None


class _Block(NamedTuple):
    """The first three make it a `Stretch` of the file."""

    offset: int
    stored_bytes: int
    straight: memoryview | None  # `out`, if the stored bytes can go there as they are
    checksum: int
    record: int
    start: int  # of the block among the record's bytes
    nbytes: int
    skip: int  # bytes of the block before the wanted part
    out: memoryview


class NativeStore(RecordStore):
    def __init__(
        self, source: Source, spec: Spec, table: BlockTable, *, verify: bool, view: Hdf5View | None = None
    ) -> None:
        self.name, self.records = source.name, spec.records
        self.job_bytes, self.threads, self.is_local_copy = source.job_bytes, source.threads, source.is_local_copy
        self.source, self._table, self._view = source, table, view
        self._verifying = verify and spec.checksums
        source.has_checksums = self._verifying
        self.in_bases: dict[int, tuple[RecordStore, int]] = {}  # the store and record that hold each reference's bytes
        self._through_hdf5: set[int] = set()
        self._untied: set[int] = set()
        self._open_datasets = threading.local()
        self.is_intact = False  # its size and its HDF5 structure are as they were saved
        self.faults: dict[int, str] = {}
        self.structure_fault: str | None = None  # of a file that is read in spite of it

    def read_through_hdf5(self, indices: Sequence[int], *, offsets_hold: bool) -> None:
        """Have libhdf5 find these records. If `offsets_hold`, those it cannot parse are read by offset."""
        identities: dict[int, Any] = {}
        for index in indices:
            try:
                identities[index] = hash(self._dataset(index))  # equal for hard links to one dataset
            except Unusable as fault:
                if isinstance(fault, Elsewhere) and self.records[super().owner(index)].base:
                    continue
                if isinstance(fault, Unparsable) and offsets_hold and self.records[index].compression != "hdf5":
                    self.structure_fault = f"{self.records[index].path!r} {fault}"
                else:
                    self.faults[index] = str(fault)
                continue
            self._through_hdf5.add(index)
        for index in indices:
            link = self.records[index].link
            if link is not None and (link in self.faults or identities.get(index) != identities.get(link)):
                self._untied.add(index)

    def references(self) -> list[int]:
        """Return the records whose bytes are to be found in other files."""
        elsewhere = (index for index, record in enumerate(self.records) if record.base)
        return [index for index in elsewhere if index not in self._through_hdf5 and index not in self.faults]

    def mark_past_end(self) -> None:
        """Note the records that a file cut short has lost."""
        for index in range(len(self.records)):
            rows = self._table.rows(index)
            if (rows[:, 0] + rows[:, 1] > self.source.size).any():
                self.faults[index] = "lies past the end of the file"

    def _dataset(self, index: int) -> h5d.DatasetID:
        # Keeping the last one open keeps its chunk cache, without holding every dataset's.
        last = getattr(self._open_datasets, "last", None)
        if last is not None and last[0] == index:
            return last[1]
        if self._view is None:
            self._view = Hdf5View(self.source)
        record = self.records[index]
        dataset = self._view.dataset(record.path)
        with parsing():
            if dataset.shape != record.hdf5_shape:
                raise Unusable(f"has shape {dataset.shape}, but was saved with {record.hdf5_shape}")
            if dataset.get_type() != hdf5_type(record.dtype):
                raise Unusable(f"no longer has the type it was saved with, {record.dtype}")
        self._open_datasets.last = index, dataset
        return dataset

    def owner(self, index: int) -> int:
        return index if index in self._untied else super().owner(index)

    def fingerprint(self, index: int) -> Any:
        # In an edited file the checksums describe what was saved, not what is there.
        edited = index in self._through_hdf5 and self.records[index].compression != "hdf5"
        return None if edited or index in self.faults else self._table.fingerprint(index)

    def saved_fingerprint(self, index: int) -> Fingerprint | None:
        """Return the fingerprint that reads are verified against."""
        return self._table.fingerprint(index)

    def stored_bytes(self, index: int) -> int:
        if index in self._through_hdf5:
            return self._dataset(index).get_storage_size()
        return self._table.stored_bytes(index)

    def extents(self, index: int) -> Iterator[Extent]:
        owner = self.owner(index)
        if owner in self.in_bases:
            yield from self.in_bases[owner][0].extents(self.in_bases[owner][1])
        elif index not in self._through_hdf5 and index not in self.faults and self.records[index].nbytes:
            rows, start = self._table.rows(index)[:, :2].tolist(), None
            for (offset, nbytes), (following, _) in zip(rows, [*rows[1:], (-1, 0)], strict=True):
                start = offset if start is None else start
                if offset + nbytes != following:
                    yield Extent(self.source, start, offset + nbytes - start, not self.records[index].compression)
                    start = None

    def bases(self, index: int) -> dict[str, int]:
        record = self.records[self.owner(index)]
        return {record.base[0]: record.nbytes} if record.base else {}

    def key_in_base(self, index: int) -> Hashable:
        base, number = self.in_bases.get(index, (None, 0))
        return base and (base.name, number, self.saved_fingerprint(index))

    def read(self, pieces: Sequence[Piece]) -> None:
        if self.in_bases:
            pieces = self._read_from_bases(pieces)
        blocks = self._blocks(pieces)
        if self._through_hdf5:
            for block in blocks:
                if block.record in self._through_hdf5:
                    self._read_hdf5(block)
            blocks = [block for block in blocks if block.record not in self._through_hdf5]
        for block, raw in read_merged(self.source, blocks):
            self._deliver(block, raw if raw is block.straight else self._unpacked(block, raw))
        if pieces and not self._verifying and self.source.changed_under_reads():
            raise replaced(self.name, self.records[pieces[0].record].path)

    def _read_from_bases(self, pieces: Sequence[Piece]) -> list[Piece]:
        """Returns the pieces that are left."""
        by_store: dict[RecordStore, list[Piece]] = {self: []}
        for piece in pieces:
            store, index = self.in_bases.get(self.owner(piece.record), (self, piece.record))
            by_store.setdefault(store, []).append(Piece(index, piece.start, piece.out))
        own = by_store.pop(self)
        for store, theirs in by_store.items():
            try:
                store.read(theirs)
            except UnreadableRecord as error:
                sources = {index: self.in_bases.get(self.owner(index), (self, index)) for index, _, _ in pieces}
                index = next(
                    i for i, (base, at) in sources.items() if base is store and base.records[at].path == error.path
                )
                fault = f"is kept in the base {store.name}, where it {error.fault}"
                raise UnreadableRecord.of(self.name, self.records[index].path, fault) from error
        return own

    def _blocks(self, pieces: Sequence[Piece]) -> list[_Block]:
        """This runs for every block with the GIL held, which sets the pace on many cores. So it makes few calls."""
        blocks: list[_Block] = []
        for index, start, out in pieces:
            record, stop = self.records[index], start + len(out)
            if self.faults and (fault := self.faults.get(index) or self.faults.get(self.owner(index))):
                raise UnreadableRecord.of(self.name, record.path, fault)
            if start == stop:
                continue
            first, spans = (0, [(0, record.nbytes)]) if record.block is None else record.grid.spans(start, stop)
            for (low, high), (offset, stored, expected) in zip(
                spans, self._table.rows_from(index, first), strict=False
            ):
                skip = start - low if start > low else 0
                part = out[low + skip - start : high - start]
                is_straight = not skip and high <= stop and stored == high - low and not record.compression
                fields = offset, stored, part if is_straight else None, expected, index, low, high - low, skip, part
                blocks += (tuple.__new__(_Block, fields),)
        return blocks

    def _unpacked(self, block: _Block, raw: memoryview) -> memoryview:
        if len(raw) < block.stored_bytes:
            raise self._unreadable(block, "lies past the end of the file")
        record = self.records[block.record]
        if not record.compression:
            if len(raw) != block.nbytes:
                raise self._unreadable(block, "has a wrong size in the block table")
            return raw
        try:
            decompress_zstd(record, raw, out := _room_for(block))
        except ValueError as error:
            if re.search("[Aa]llocation error|not enough memory|unable to create", str(error)):  # Zstandard's words
                raise MemoryError(f"{self.name}: no memory to decompress {record.path!r}") from error
            raise self._unreadable(block, f"is damaged: a block cannot be decompressed ({error})") from error
        return out

    def _read_hdf5(self, block: _Block) -> None:
        raw = _room_for(block)
        try:
            read_bytes(self._dataset(block.record), block.start, raw)
        except Unusable as fault:
            raise self._unreadable(block, str(fault)) from fault
        self._deliver(block, raw)

    def _deliver(self, block: _Block, raw: memoryview) -> None:
        if self._verifying and checksum(raw) != block.checksum:
            itemsize = ITEMSIZE[self.records[block.record].dtype]
            span = f"{block.start // itemsize} to {(block.start + block.nbytes) // itemsize - 1}"
            raise self._unreadable(block, f"is damaged or was edited: elements {span} fail their checksum")
        if raw is not block.out:
            block.out[:] = raw[block.skip : block.skip + len(block.out)]

    def _unreadable(self, block: _Block, fault: str) -> CorruptCheckpointError:
        path = self.records[block.record].path
        return replaced(self.name, path) if self.source.changed() else UnreadableRecord.of(self.name, path, fault)

    def structure_faults(self) -> dict[str, str]:
        """Check that other HDF5 programs find the same bytes as the block table does."""
        faults = {"/": self.structure_fault} if self.structure_fault else {}
        for index, record in enumerate(self.records):
            if index not in self._through_hdf5 and index not in self.faults and not self.bases(index):
                try:
                    if not self._hdf5_agrees(index):
                        faults[record.path] = "is not where the block table says, for other HDF5 programs"
                except Unusable as fault:
                    faults[record.path] = str(fault)
        return faults

    def _hdf5_agrees(self, index: int) -> bool:
        record, dataset = self.records[index], self._dataset(index)
        grid, places = record.grid, self._table.rows(index)[:, :2].tolist()
        with parsing():
            if not record.compression:
                start = dataset.get_offset()
                spans = map(grid.span, range(grid.count))
                return not places or (start is not None and places == [[start + lo, hi - lo] for lo, hi in spans])
            options = dataset.get_create_plist()
            if options.get_layout() != h5d.CHUNKED or options.get_chunk() != grid.chunk_shape:
                return False
            chunks: dict[tuple[int, ...], list[int]] = {}
            dataset.chunk_iter(lambda chunk: chunks.update({chunk.chunk_offset: [chunk.byte_offset, chunk.size]}))
            return places == [chunks.get(grid.chunk_corner(number)) for number in range(grid.count)]

    def close(self) -> None:
        if self._view is not None:
            self._view.close()
        for base in {store for store, _ in self.in_bases.values()}:
            base.close()
        self.source.close()


def _room_for(block: _Block) -> memoryview:
    return block.out if len(block.out) == block.nbytes else memoryview(bytearray(block.nbytes))


# Records that are strided views of another record, as the tensors of a `torch.save` archive are of its storages.


_STEP_BYTES = 4 << 20


def read_view(store: RecordStore, holder: int, view: View, itemsize: int, start: int, out: memoryview) -> None:
    """Fill `out` with the bytes of a view in C order, from `start` on."""
    if view.is_run:
        store.read([Piece(holder, view.first * itemsize + start, out)])
        return
    flat = np.frombuffer(out, f"V{itemsize}")
    for box in boxes(view.sizes, start // itemsize, start // itemsize + len(flat)):
        wanted = view.box(*box)
        target, flat = flat[: math.prod(wanted.sizes)].reshape(wanted.sizes), flat[math.prod(wanted.sizes) :]
        for corner, sizes in wanted.cut(_STEP_BYTES // itemsize):
            part = wanted.box(corner, sizes)
            store.read([Piece(holder, part.first * itemsize, memoryview(raw := bytearray(part.reach * itemsize)))])
            strides = [stride * itemsize if size > 1 else 0 for size, stride in zip(sizes, part.strides, strict=True)]
            target[box_slices(corner, sizes)] = np.ndarray(sizes, flat.dtype, raw, 0, strides)


class StoreWithViews(NativeStore):
    """For other HDF5 programs a view is a virtual dataset, which we never follow."""

    def _view_of(self, index: int) -> tuple[int, View] | None:
        record = self.records[self.owner(index)]
        return record.view and (record.view[0], View(record.view[1], record.shape, record.view[2]))

    def read_through_hdf5(self, indices: Sequence[int], *, offsets_hold: bool) -> None:
        super().read_through_hdf5([index for index in indices if not self._view_of(index)], offsets_hold=offsets_hold)

    def read(self, pieces: Sequence[Piece]) -> None:
        own = []
        for index, start, out in pieces:
            itemsize = ITEMSIZE[self.records[index].dtype]
            if (found := self._view_of(index)) is None:
                own.append(Piece(index, start, out))
            elif found[1].is_run:
                own.append(Piece(found[0], found[1].first * itemsize + start, out))
            else:
                read_view(self, *found, itemsize, start, out)
        super().read(own)

    def origins(self, index: int, corner: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[Origin]:
        found = self._view_of(index)
        if found is None or self.records[found[0]].dtype != self.records[index].dtype:
            return super().origins(index, corner, sizes)
        return iter([Origin((0,) * len(sizes), self, found[0], found[1].box(corner, sizes))])

    def extents(self, index: int) -> Iterator[Extent]:
        if (found := self._view_of(index)) is None:
            yield from super().extents(index)
        elif found[1].is_run:
            record = self.records[index]
            for source, offset, *_ in super().extents(found[0]):
                yield Extent(source, offset + found[1].first * ITEMSIZE[record.dtype], record.nbytes)

    def fingerprint(self, index: int) -> object:
        return None if self._view_of(index) else super().fingerprint(index)

    def stored_bytes(self, index: int) -> int:
        return 0 if self._view_of(index) else super().stored_bytes(index)

    def _hdf5_agrees(self, index: int) -> bool:
        return self._view_of(index) is not None or super()._hdf5_agrees(index)
