"""Hashes, compresses and writes the bytes of one file."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from h5ckpt._errors import CheckpointError
from h5ckpt._format.blocks import PAGE_BYTES, checksum
from h5ckpt._format.layout import Layout, Planner, file_order, spec_capacity
from h5ckpt._format.seal import TABLE_COLUMNS, Seal
from h5ckpt._io.sinks import MockSink, Sink
from h5ckpt._runtime import system
from h5ckpt._runtime.threads import InOrder, batches, run_parallel
from h5ckpt._stores.base import Fingerprint, Piece, Span
from h5ckpt._tree.payloads import confirm_sources
from h5ckpt._write.gathering import Gatherer, blocks_of, spans_of
from h5ckpt._write.layouts import Layouts, planning
from h5ckpt._write.plan import Control, Plan, Tuning

_DEFAULT_BUFFER_BYTES = 8 << 20
_COMPRESSION_BATCH_BYTES = 2 << 20


class _Segment(NamedTuple):
    """A stretch of the file that is gathered in one buffer and written at once."""

    offset: int
    nbytes: int
    spans: list[Span]


_Chunk = tuple[int, int, int, bytes]  # record, block number, skipped filters, stored bytes


class Writer:
    sink: Sink = MockSink()

    def __init__(self, plan: Plan, file: str, tuning: Tuning, control: Control) -> None:
        self._plan, self._file, self._tuning, self._control = plan, file, tuning, control
        self._spec = plan.spec.to_bytes(file)
        self._records, self._first_rows = plan.spec.records, plan.spec.first_rows()
        self._table = array("Q", bytes(8 * TABLE_COLUMNS * self._first_rows[-1]))
        self._gatherer = Gatherer(plan, tuning, control)
        self._is_hashed_first = False
        for index, fingerprint in plan.referenced.items():
            self._table[self._checksum_cells(index)] = array("Q", fingerprint.checksums)

    def write(self, sink: Sink, layouts: Layouts) -> int:
        """Open the sink and write everything, but do not commit. Gives the size of the file."""
        capacity = spec_capacity(len(self._spec))
        if self._plan.codecs:
            with planning(self._plan, capacity) as planner:
                self.sink = sink.open(self._plan.nbytes + capacity + 1000 * len(self._records), is_exact=False)
                self._write_plain(planner.offsets, None, self.sink.write_aligned)
                self._write_compressed(planner)
                layout = planner.finish()
        else:
            layout = layouts.of(self._plan, capacity)
            self.sink = sink.open(layout.size, is_exact=True)
            if self.sink.is_sequential:
                self._write_in_order(layout, capacity)
                return layout.size
            self._write_plain(layout.offsets, layout.head_offsets, self.sink.write_aligned)
        for offset, raw in self._head(layout, capacity):
            self.sink.write(offset, raw)
        return layout.size

    def close(self) -> None:
        self.sink.close()

    def _write_in_order(self, layout: Layout, capacity: int) -> None:
        """The head holds the checksums, so everything is hashed first."""
        sums = self._gatherer.checksums(list(layout.offsets)) if self._plan.spec.checksums else {}
        for index, offset in layout.offsets.items():
            grid = self._records[index].grid
            for number, (low, high) in enumerate(map(grid.span, range(grid.count))):
                self._locate(index, number, offset + low, high - low)
            if sums:
                self._table[self._checksum_cells(index)] = array("Q", sums[index])
        self._is_hashed_first, head, end = True, sorted(self._head(layout, capacity), reverse=True), 0

        def write(offset: int, data: bytes | memoryview) -> None:
            nonlocal end
            if offset > end:
                self.sink.write(end, bytes(offset - end))
            if len(data):
                self.sink.write(offset, data)
            end = max(end, offset + len(data))

        def write_after_head(offset: int, data: bytes | memoryview) -> None:
            while head and head[-1][0] <= offset:
                write(*head.pop())
            write(offset, data)

        self._write_plain(layout.offsets, layout.head_offsets, write_after_head)
        confirm_sources(self._plan.payloads.values())
        write_after_head(layout.size, b"")

    def _checksum_cells(self, index: int) -> slice:
        first, stop = self._first_rows[index : index + 2]
        return slice(first * TABLE_COLUMNS + 2, stop * TABLE_COLUMNS, TABLE_COLUMNS)

    def fingerprint(self, index: int) -> Fingerprint:
        return Fingerprint(self._records[index].block, self._table[self._checksum_cells(index)].tobytes())

    def _hashed_blocks(self, piece: Piece) -> Iterator[tuple[int, int, memoryview]]:
        """Give each block's number, start and bytes."""
        for block in blocks_of(self._records[piece.record], piece):
            if self._plan.spec.checksums:
                cell, found = (self._first_rows[piece.record] + block[0]) * TABLE_COLUMNS + 2, checksum(block[2])
                if self._is_hashed_first and found != self._table[cell]:
                    raise CheckpointError(
                        f"{self._file} was not saved: {self._records[piece.record].path!r} changed while it was being "
                        "written. Keep other threads from changing it, or use async_save, which copies it first."
                    )
                self._table[cell] = found
            yield block

    def _locate(self, index: int, number: int, offset: int, nbytes: int) -> None:
        cell = (self._first_rows[index] + number) * TABLE_COLUMNS
        self._table[cell], self._table[cell + 1] = offset, nbytes

    def _write_plain(
        self, offsets: dict[int, int], head_offsets: list[int] | None, write: Callable[[int, memoryview], None]
    ) -> None:
        buffer_bytes = self._tuning.buffer_bytes or _DEFAULT_BUFFER_BYTES
        total = sum(self._records[index].nbytes + PAGE_BYTES for index in offsets)
        usual_bytes = min(buffer_bytes, total) + 2 * PAGE_BYTES

        def work(segment: _Segment) -> None:
            shift = segment.offset % PAGE_BYTES  # direct I/O needs memory and file aligned alike
            places = [shift + offsets[index] + start - segment.offset for index, start, _ in segment.spans]
            with self._gatherer.copied(segment.spans, places, shift + segment.nbytes, usual_bytes) as buffer:
                self._control.note_read(segment.spans)
                end = shift
                for (index, start, stop), place in zip(segment.spans, places, strict=True):
                    if place > end:
                        buffer[end:place] = bytes(place - end)
                    end = place + stop - start
                    for number, low, block in self._hashed_blocks(Piece(index, start, buffer[place:end])):
                        self._locate(index, number, offsets[index] + low, len(block))
                buffer[end : shift + segment.nbytes] = bytes(shift + segment.nbytes - end)
                write(segment.offset, buffer[shift : shift + segment.nbytes])
            self._control.advance(sum(stop - start for _, start, stop in segment.spans))

        spans = spans_of(self._records, sorted(offsets, key=offsets.__getitem__), buffer_bytes)
        threads = 1 if self.sink.is_sequential else self._gatherer.threads(min(8, max(4, system.usable_cores())))
        run_parallel(work, _segments(spans, offsets, head_offsets, buffer_bytes), threads)
        self.sink.end_aligned_writes()

    def _write_compressed(self, planner: Planner) -> None:
        codecs = self._plan.codecs
        batch_bytes = min(self._tuning.buffer_bytes or _COMPRESSION_BATCH_BYTES, _COMPRESSION_BATCH_BYTES)

        def place(chunks: list[_Chunk]) -> None:
            for index, number, skipped_filters, chunk in chunks:
                offset = planner.place_chunk(index, number, skipped_filters, chunk)
                self._locate(index, number, offset, len(chunk))
                self.sink.write(offset, chunk)

        placing = InOrder(place)  # a fixed order makes the file the same from run to run

        def work(batch: tuple[int, list[Span]]) -> None:
            turn, spans = batch
            *places, nbytes = accumulate((stop - start for _, start, stop in spans), initial=0)
            with self._gatherer.copied(spans, places, nbytes, batch_bytes) as buffer:
                self._control.note_read(spans)
                chunks = [
                    (index, number, *codecs[index].compress(self._records[index], block))
                    for (index, start, stop), at in zip(spans, places, strict=True)
                    for number, _, block in self._hashed_blocks(Piece(index, start, buffer[at : at + stop - start]))
                ]
            placing.put(turn, chunks)
            self._control.advance(nbytes)

        spans = spans_of(self._records, [index for index in file_order(self._records) if index in codecs], batch_bytes)
        sized = ((span.stop - span.start, span) for span in spans)
        run_parallel(
            work, enumerate(batches(sized, batch_bytes)), self._gatherer.threads(min(32, system.usable_cores() + 1))
        )

    def _head(self, layout: Layout, capacity: int) -> list[tuple[int, bytes]]:
        """Give all that is not data, by offset."""
        table = self._table.tobytes()
        seal = Seal(
            file_size=layout.size,
            spec_offset=layout.spec_offset,
            spec_size=len(self._spec),
            spec_checksum=checksum(self._spec),
            table_offset=layout.table_offset,
            table_size=len(table),
            table_checksum=checksum(table),
            structure_checksum=checksum(b"".join(raw for _, raw in layout.extents)),
            extents=tuple((offset, len(raw)) for offset, raw in layout.extents),
        )
        index = [(layout.spec_offset, self._spec.ljust(capacity)), (layout.table_offset, table)]
        return [part for part in (*layout.extents, *index, (layout.seal_offset, seal.to_bytes())) if part[1]]


def _segments(
    spans: Iterator[Span], offsets: dict[int, int], head_offsets: list[int] | None, most_bytes: int
) -> Iterator[_Segment]:
    """Group spans that are neighbours in the file. A segment takes in the gap after it, if no head will lie there."""
    group: list[Span] = []
    first = end = 0
    for span in spans:
        offset = offsets[span.record] + span.start
        adjacent = offset == end or (
            head_offsets is not None
            and offset - end < PAGE_BYTES
            and bisect_left(head_offsets, end) == bisect_left(head_offsets, offset)
        )
        if group and (not adjacent or offset + span.stop - span.start - first > most_bytes):
            yield _Segment(first, (offset if adjacent else end) - first, group)
            group = []
        if not group:
            first = offset
        group.append(span)
        end = offset + span.stop - span.start
    if group:
        yield _Segment(first, end - first, group)
