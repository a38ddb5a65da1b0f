"""Reads the blocks of an h5ckpt file, by their recorded offsets where those can be trusted."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from h5py import h5d

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._format.blocks import checksum
from h5ckpt._format.codecs import decompress_zstd
from h5ckpt._format.dtypes import ITEMSIZE, hdf5_type
from h5ckpt._format.spec import Spec
from h5ckpt._io.sources import Source, replaced
from h5ckpt._stores.base import Piece, Store, UnreadableRecord
from h5ckpt._stores.hdf5 import Hdf5View, Unparsable, Unusable, parsing, read_bytes
from h5ckpt._stores.table import BlockTable

_MAX_RUN_BYTES = 32 << 20


class _Block(NamedTuple):
    offset: int
    stored_bytes: int
    checksum: int
    record: int
    start: int  # of the block among the record's bytes
    nbytes: int
    skip: int  # bytes of the block before the wanted part
    out: memoryview


class NativeStore(Store):
    def __init__(
        self, source: Source, spec: Spec, table: BlockTable, *, verify: bool, view: Hdf5View | None = None
    ) -> None:
        self.name, self.records = source.name, spec.records
        self.job_bytes, self.threads = source.job_bytes, source.threads
        self._source, self._table, self._view = source, table, view
        self._verifying = verify and spec.checksums
        self._through_hdf5: set[int] = set()
        self._untied: set[int] = set()
        self._open_datasets = threading.local()
        self.faults: dict[int, str] = {}
        self.structure_fault: str | None = None  # of a file that is read in spite of it

    def read_through_hdf5(self, indices: Sequence[int], *, offsets_hold: bool) -> None:
        """Have libhdf5 find these records. If `offsets_hold`, those it cannot parse are read by offset."""
        identities: dict[int, Any] = {}
        for index in indices:
            try:
                identities[index] = hash(self._dataset(index))  # equal for hard links to one dataset
            except Unusable as fault:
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

    def mark_past_end(self) -> None:
        """Note the records that a file cut short has lost."""
        for index in range(len(self.records)):
            rows = self._table.rows(index)
            if (rows[:, 0] + rows[:, 1] > self._source.size).any():
                self.faults[index] = "lies past the end of the file"

    def _dataset(self, index: int) -> h5d.DatasetID:
        # Keeping the last one open keeps its chunk cache, without holding every dataset's.
        last = getattr(self._open_datasets, "last", None)
        if last is not None and last[0] == index:
            return last[1]
        if self._view is None:
            self._view = Hdf5View(self._source)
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

    def stored_bytes(self, index: int) -> int:
        if index in self._through_hdf5:
            return self._dataset(index).get_storage_size()
        return self._table.stored_bytes(index)

    def read(self, pieces: Sequence[Piece]) -> None:
        gathered: list[_Block] = []
        for block in self._blocks(pieces):
            if block.record in self._through_hdf5:
                self._read_hdf5(block)
            elif (
                len(block.out) == block.nbytes == block.stored_bytes >= self._source.gather_below_bytes
                and not self.records[block.record].compression
            ):
                if self._source.read_into(block.offset, block.out) < block.nbytes:
                    raise self._unreadable(block, "lies past the end of the file")
                self._verify(block, block.out)
            else:
                gathered.append(block)
        for run in self._runs(gathered):
            self._read_run(run)
        if pieces and not self._verifying and self._source.changed():
            raise replaced(self.name, self.records[pieces[0].record].path)

    def _blocks(self, pieces: Sequence[Piece]) -> Iterator[_Block]:
        for index, start, out in pieces:
            record = self.records[index]
            if index in self.faults:
                raise UnreadableRecord.of(self.name, record.path, self.faults[index])
            if record.block is None:
                if len(out):
                    yield _Block(*self._table.row(index, 0), index, 0, record.nbytes, start, out)
                continue
            grid, stop = record.grid, start + len(out)
            for number in grid.covering(start, stop):
                low, high = grid.span(number)
                part = out[max(low, start) - start : min(high, stop) - start]
                yield _Block(*self._table.row(index, number), index, low, high - low, max(0, start - low), part)

    def _runs(self, blocks: list[_Block]) -> Iterator[list[_Block]]:
        """Group blocks that lie close enough together to be read with one request."""
        run: list[_Block] = []
        end = 0
        for block in sorted(blocks, key=lambda block: block.offset):
            if run and (block.offset - end > self._source.max_gap_bytes or end - run[0].offset > _MAX_RUN_BYTES):
                yield run
                run = []
            run.append(block)
            end = max(end, block.offset + block.stored_bytes)
        if run:
            yield run

    def _read_run(self, run: list[_Block]) -> None:
        first = run[0].offset
        stop = min(self._source.size, max(block.offset + block.stored_bytes for block in run))
        buffer = memoryview(bytearray(max(0, stop - first)))
        buffer = buffer[: self._source.read_into(first, buffer)]
        for block in run:
            raw = buffer[block.offset - first :][: block.stored_bytes]
            if len(raw) < block.stored_bytes:
                raise self._unreadable(block, "lies past the end of the file")
            record = self.records[block.record]
            if record.compression:
                stored, raw = raw, _room_for(block)
                try:
                    decompress_zstd(record, stored, raw)
                except ValueError as error:
                    raise self._unreadable(block, f"is damaged: a block cannot be decompressed ({error})") from error
            elif len(raw) != block.nbytes:
                raise self._unreadable(block, "has a wrong size in the block table")
            self._deliver(block, raw)

    def _read_hdf5(self, block: _Block) -> None:
        raw = _room_for(block)
        try:
            read_bytes(self._dataset(block.record), block.start, raw)
        except Unusable as fault:
            raise self._unreadable(block, str(fault)) from fault
        self._deliver(block, raw)

    def _deliver(self, block: _Block, raw: memoryview) -> None:
        self._verify(block, raw)
        if raw is not block.out:
            block.out[:] = raw[block.skip : block.skip + len(block.out)]

    def _verify(self, block: _Block, raw: memoryview) -> None:
        if self._verifying and checksum(raw) != block.checksum:
            itemsize = ITEMSIZE[self.records[block.record].dtype]
            span = f"{block.start // itemsize} to {(block.start + block.nbytes) // itemsize - 1}"
            raise self._unreadable(block, f"is damaged or was edited: elements {span} fail their checksum")

    def _unreadable(self, block: _Block, fault: str) -> CorruptCheckpointError:
        path = self.records[block.record].path
        return replaced(self.name, path) if self._source.changed() else UnreadableRecord.of(self.name, path, fault)

    def structure_faults(self) -> dict[str, str]:
        """Check that other HDF5 programs find the same bytes as the block table does."""
        faults = {"/": self.structure_fault} if self.structure_fault else {}
        for index, record in enumerate(self.records):
            if index not in self._through_hdf5 and index not in self.faults:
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
        self._source.close()


def _room_for(block: _Block) -> memoryview:
    return block.out if len(block.out) == block.nbytes else memoryview(bytearray(block.nbytes))
