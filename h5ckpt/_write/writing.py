"""Hashes, compresses, writes and commits one file. Both workers run just this."""

import time
from array import array
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import accumulate
from typing import NamedTuple

from h5ckpt._format.blocks import PAGE_BYTES, checksum
from h5ckpt._format.layout import Layout, Planner, file_order, spec_capacity
from h5ckpt._format.seal import TABLE_COLUMNS, Seal
from h5ckpt._io import forks, system
from h5ckpt._io.sinks import MockSink, Sink
from h5ckpt._io.threads import InOrder, batches, run_parallel
from h5ckpt._stores.base import Piece, Span
from h5ckpt._tree.payloads import confirm_sources
from h5ckpt._write.gathering import Gatherer, blocks_of, spans_of
from h5ckpt._write.plan import Control, Destination, Plan, Tuning, Written

_DEFAULT_BUFFER_BYTES = 8 << 20
_COMPRESSION_BATCH_BYTES = 2 << 20
_LAYOUTS_KEPT = 4


class _Segment(NamedTuple):
    """A stretch of the file that is gathered in one buffer and written at once."""

    offset: int
    nbytes: int
    spans: list[Span]


_Chunk = tuple[int, int, int, bytes]  # record, block number, skipped filters, stored bytes


@contextmanager
def _planning(plan: Plan, spec_bytes: int) -> Iterator[Planner]:
    planner = Planner(plan.spec.records, spec_bytes, plan.codecs, plan.virtuals)
    forks.close_in_child(planner)  # at a child's exit, libhdf5 would close it by calling into a Python that is gone
    with closing(planner):
        planner.place_datasets()
        yield planner


class Layouts:
    """Remembers recent layouts: planning is slow, and a run saves one structure over and over."""

    def __init__(self) -> None:
        self._recent: list[tuple[tuple[object, ...], Layout]] = []

    def of(self, plan: Plan, spec_bytes: int) -> Layout:
        key = spec_bytes, plan.spec.records, plan.virtuals
        if (layout := next((layout for known, layout in self._recent if known == key), None)) is None:
            with _planning(plan, spec_bytes) as planner:
                layout = planner.finish()
            if not plan.spec.shards:  # an index names new files each time
                self._recent = [(key, layout), *self._recent[: _LAYOUTS_KEPT - 1]]
        return layout


def write_file(plan: Plan, destination: Destination, control: Control, layouts: Layouts) -> Written:
    """Return once the file is committed. After a failure, whatever was there before still is."""
    location, mode = destination.location, destination.mode
    writing_at = time.perf_counter()
    try:
        with closing(MockSink() if mode.writer == "mock" else location.sink(mode)) as sink:
            control.check()
            nbytes = _Writer(plan, location.name, sink, destination.tuning, control).write(layouts)
            confirm_sources(plan.payloads.values())
            control.note_written()
            syncing_at = time.perf_counter()
            sink.commit(nbytes, control.check_before_commit)
    except OSError as error:
        # Name the user's file rather than our temporary one, or none.
        if error.errno is None or (error.filename is not None and "h5ckpt-tmp" not in str(error.filename)):
            raise
        raise OSError(error.errno, error.strerror, location.name) from error
    return Written(nbytes, syncing_at - writing_at, time.perf_counter() - syncing_at)


class _Writer:
    def __init__(self, plan: Plan, file: str, sink: Sink, tuning: Tuning, control: Control) -> None:
        self._plan, self._sink, self._tuning, self._control = plan, sink, tuning, control
        self._spec = plan.spec.to_bytes(file)
        self._records, self._first_rows = plan.spec.records, plan.spec.first_rows()
        self._table = array("Q", bytes(8 * TABLE_COLUMNS * self._first_rows[-1]))
        self._gatherer = Gatherer(plan, tuning, control)

    def write(self, layouts: Layouts) -> int:
        """Write everything but do not commit. Gives the size of the file."""
        capacity = spec_capacity(len(self._spec))
        if not self._plan.codecs:
            layout = layouts.of(self._plan, capacity)
            self._sink.open(layout.size)
            self._write_plain(layout.offsets)
        else:
            with _planning(self._plan, capacity) as planner:
                self._sink.open(0)
                self._write_plain(planner.offsets)
                self._write_compressed(planner)
                layout = planner.finish()
        for offset, raw in self._head(layout, capacity):
            self._sink.write(offset, raw)
        return layout.size

    def _hashed_blocks(self, piece: Piece) -> Iterator[tuple[int, int, memoryview]]:
        """Give each block's number, start and bytes."""
        for block in blocks_of(self._records[piece.record], piece):
            if self._plan.spec.checksums:
                self._table[(self._first_rows[piece.record] + block[0]) * TABLE_COLUMNS + 2] = checksum(block[2])
            yield block

    def _locate(self, index: int, number: int, offset: int, nbytes: int) -> None:
        cell = (self._first_rows[index] + number) * TABLE_COLUMNS
        self._table[cell], self._table[cell + 1] = offset, nbytes

    def _write_plain(self, offsets: dict[int, int]) -> None:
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
                self._sink.write_aligned(segment.offset, buffer[shift : shift + segment.nbytes])
            self._control.advance(sum(stop - start for _, start, stop in segment.spans))

        spans = spans_of(self._records, sorted(offsets, key=offsets.__getitem__), buffer_bytes)
        run_parallel(
            work, _segments(spans, offsets, buffer_bytes), self._gatherer.threads(min(8, max(4, system.usable_cores())))
        )
        self._sink.end_aligned_writes()

    def _write_compressed(self, planner: Planner) -> None:
        codecs = self._plan.codecs
        batch_bytes = min(self._tuning.buffer_bytes or _COMPRESSION_BATCH_BYTES, _COMPRESSION_BATCH_BYTES)

        def place(chunks: list[_Chunk]) -> None:
            for index, number, skipped_filters, chunk in chunks:
                offset = planner.place_chunk(index, number, skipped_filters, chunk)
                self._locate(index, number, offset, len(chunk))
                self._sink.write(offset, chunk)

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
        """Give all that is not data, by offset. Later entries go over earlier ones."""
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
        return [*layout.extents, *index, (layout.seal_offset, seal.to_bytes())]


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
