"""Hashes, compresses and writes the bytes of one file, on threads."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from h5ckpt._format.blocks import checksum
from h5ckpt._format.layout import Layout, Planner, file_order, spec_capacity
from h5ckpt._format.records import Record
from h5ckpt._format.seal import TABLE_COLUMNS, Seal
from h5ckpt._io import system
from h5ckpt._io.progress import Advance
from h5ckpt._io.sinks import PAGE_BYTES, Check, Sink
from h5ckpt._io.threads import InOrder, run_parallel
from h5ckpt._save.contents import Contents
from h5ckpt._stores.base import Span, batches
from h5ckpt._tensors.cuda import Marks
from h5ckpt._tensors.lanes import Lane, Lanes

_DEFAULT_BUFFER_BYTES = 8 << 20
_COMPRESSION_JOB_BYTES = 2 << 20
_LAYOUTS_KEPT = 4


@dataclass(frozen=True)
class Tuning:
    threads: int | None = None
    buffer_bytes: int | None = None


class _Segment(NamedTuple):
    """A stretch of the file that is gathered in one buffer and written at once."""

    offset: int
    nbytes: int
    spans: list[Span]


_Chunk = tuple[int, int, int, bytes]  # record, block number, skipped filters, stored bytes


class Layouts:
    """Remembers recent layouts: planning holds the GIL, and a run saves one structure over and over."""

    def __init__(self) -> None:
        self._recent: list[tuple[int, list[Record], Layout]] = []

    def plan(self, records: list[Record], spec_bytes: int) -> Layout:
        for entry in self._recent[:]:
            if entry[0] == spec_bytes and entry[1] == records:
                return entry[2]
        layout = Planner(records, spec_bytes, {}).finish()
        self._recent = [(spec_bytes, records, layout), *self._recent[: _LAYOUTS_KEPT - 1]]
        return layout


@dataclass
class FileWriter:
    contents: Contents
    spec: bytes
    sink: Sink
    tuning: Tuning
    marks: Marks  # after which the payloads on GPUs hold their values
    check: Check
    on_copied: Callable[[Sequence[Span]], None]
    advance: Advance

    def write(self, layouts: Layouts) -> int:
        """Write everything but do not commit. Gives the size of the file."""
        manifest, codecs, decoration = self.contents.manifest, self.contents.codecs, self.contents.decoration
        self._records, self._first_rows = manifest.records, manifest.first_rows()
        self._table = array("Q", bytes(8 * TABLE_COLUMNS * self._first_rows[-1]))
        capacity = spec_capacity(len(self.spec))
        if not codecs and decoration is None:
            layout = layouts.plan(self._records, capacity)
            self.sink.open(layout.size)
            self._write_plain(layout.offsets)
        else:
            planner = Planner(self._records, capacity, codecs, decoration)
            try:
                self.sink.open(0)
                self._write_plain(planner.offsets)
                self._write_compressed(planner)
                layout = planner.finish()
            finally:
                planner.close()
        self._write_index(layout, capacity)
        return layout.size

    def _spans(self, indices: Sequence[int], most_bytes: int) -> Iterator[Span]:
        for index in indices:
            record = self._records[index]
            if record.nbytes <= most_bytes:
                yield Span(index, 0, record.nbytes)
            else:
                yield from (Span(index, *cut) for cut in record.grid.cut(0, record.nbytes, most_bytes))

    def _copy(self, spans: list[Span], views: list[memoryview], lane: Lane) -> None:
        """Hashing and writing our own copy keeps the two in agreement, whatever happens to the original."""
        self.check()
        payloads = self.contents.payloads
        with lane.copying(self.marks):
            for span, view in zip(spans, views, strict=True):
                payloads[span.record].fill(span.start, view)
        self.on_copied(spans)

    def _blocks(self, span: Span, view: memoryview) -> Iterator[tuple[int, int, memoryview]]:
        """Hash the blocks of a span. Gives each one's number, start and bytes."""
        record = self._records[span.record]
        if record.block is None:
            blocks = [(0, 0, view)]
        else:
            grid = record.grid
            bounds = ((number, *grid.span(number)) for number in grid.covering(span.start, span.stop))
            blocks = [(number, low, view[low - span.start : high - span.start]) for number, low, high in bounds]
        for block in blocks:
            if self.contents.manifest.checksums:
                self._table[(self._first_rows[span.record] + block[0]) * TABLE_COLUMNS + 2] = checksum(block[2])
            yield block

    def _locate(self, index: int, number: int, offset: int, nbytes: int) -> None:
        cell = (self._first_rows[index] + number) * TABLE_COLUMNS
        self._table[cell], self._table[cell + 1] = offset, nbytes

    def _write_plain(self, offsets: dict[int, int]) -> None:
        buffer_bytes = self.tuning.buffer_bytes or _DEFAULT_BUFFER_BYTES
        total = sum(self._records[index].nbytes + PAGE_BYTES for index in offsets)
        lanes = Lanes(self.marks, min(buffer_bytes, total) + 2 * PAGE_BYTES)

        def work(segment: _Segment) -> None:
            shift = segment.offset % PAGE_BYTES  # direct I/O needs memory and file aligned alike
            with lanes.borrow(shift + segment.nbytes) as lane:
                buffer, views, end = lane.buffer.view[shift : shift + segment.nbytes], [], 0
                for index, start, stop in segment.spans:
                    position = offsets[index] + start - segment.offset
                    if position > end:
                        buffer[end:position] = bytes(position - end)
                    end = position + stop - start
                    views.append(buffer[position:end])
                buffer[end:] = bytes(segment.nbytes - end)
                self._copy(segment.spans, views, lane)
                for span, view in zip(segment.spans, views, strict=True):
                    for number, start, block in self._blocks(span, view):
                        self._locate(span.record, number, offsets[span.record] + start, len(block))
                self.sink.write_aligned(segment.offset, buffer)
            self.advance(sum(map(len, views)))

        spans = self._spans(sorted(offsets, key=offsets.__getitem__), buffer_bytes)
        threads = self.tuning.threads or min(8, max(4, system.usable_cores()))
        run_parallel(work, _segments(spans, offsets, buffer_bytes), threads)
        self.sink.end_aligned_writes()

    def _write_compressed(self, planner: Planner) -> None:
        codecs = self.contents.codecs
        job_bytes = min(self.tuning.buffer_bytes or _COMPRESSION_JOB_BYTES, _COMPRESSION_JOB_BYTES)
        lanes = Lanes(self.marks, job_bytes)

        def place(chunks: list[_Chunk]) -> None:
            for index, number, skipped_filters, chunk in chunks:
                offset = planner.place_chunk(index, number, skipped_filters, chunk)
                self._locate(index, number, offset, len(chunk))
                self.sink.write(offset, chunk)

        placing = InOrder(place)  # a fixed order makes the file the same from run to run

        def work(job: tuple[int, list[Span]]) -> None:
            turn, spans = job
            nbytes = sum(span.stop - span.start for span in spans)
            with lanes.borrow(nbytes) as lane:
                free, views = lane.buffer.view, []
                for span in spans:
                    views.append(free[: span.stop - span.start])
                    free = free[span.stop - span.start :]
                self._copy(spans, views, lane)
                chunks = [
                    (span.record, number, *codecs[span.record].compress(self._records[span.record], block))
                    for span, view in zip(spans, views, strict=True)
                    for number, _, block in self._blocks(span, view)
                ]
            placing.put(turn, chunks)
            self.advance(nbytes)

        spans = self._spans([index for index in file_order(self._records) if index in codecs], job_bytes)
        jobs = batches(((span.stop - span.start, span) for span in spans), job_bytes)
        run_parallel(work, enumerate(jobs), self.tuning.threads or min(32, system.usable_cores() + 1))

    def _write_index(self, layout: Layout, capacity: int) -> None:
        table = self._table.tobytes()
        seal = Seal(
            file_size=layout.size,
            spec_offset=layout.spec_offset,
            spec_size=len(self.spec),
            spec_checksum=checksum(self.spec),
            table_offset=layout.table_offset,
            table_size=len(table),
            table_checksum=checksum(table),
            structure_checksum=checksum(b"".join(raw for _, raw in layout.extents)),
            extents=tuple((offset, len(raw)) for offset, raw in layout.extents),
        )
        index = [(layout.spec_offset, self.spec.ljust(capacity)), (layout.table_offset, table)]
        for offset, raw in [*layout.extents, *index, (layout.seal_offset, seal.to_bytes())]:
            self.sink.write(offset, raw)


def _segments(spans: Iterator[Span], offsets: dict[int, int], most_bytes: int) -> Iterator[_Segment]:
    """Group spans that are neighbours in the file. A segment takes in the padding that follows it."""
    group: list[Span] = []
    first = end = 0
    for span in spans:
        offset = offsets[span.record] + span.start
        adjacent = offset - end < PAGE_BYTES
        if group and (not adjacent or offset + span.stop - span.start - first > most_bytes):
            yield _Segment(first, (offset if adjacent else end) - first, group)
            group = []
        if not group:
            first = offset
        group.append(span)
        end = offset + span.stop - span.start
    if group:
        yield _Segment(first, end - first, group)
