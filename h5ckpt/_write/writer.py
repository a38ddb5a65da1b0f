"""Hashes, compresses and writes the bytes of one file, in any container."""

import dataclasses
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import accumulate, chain
from typing import NamedTuple

from h5ckpt._errors import CheckpointError
from h5ckpt._format.blocks import DEFAULT_BLOCK_BYTES, PAGE_BYTES, checksum
from h5ckpt._format.containers import Changed, Hdf5Frame, Margins, TableBuilder
from h5ckpt._format.dtypes import NOT_FINITE, UNKNOWN, is_finite
from h5ckpt._format.layout import Layout, LayoutBuilder, Reserved, allocated, file_order, metadata_checksum
from h5ckpt._format.shards import virtuals_with_save_id, with_save_id
from h5ckpt._format.spec import Record, owner_of
from h5ckpt._format.zips import DESCRIPTOR_BYTES
from h5ckpt._read.bases import Holdings, holdings_of
from h5ckpt._runtime import forks, system
from h5ckpt._runtime.memory import BufferPool, collector_paused, require_free, view_at
from h5ckpt._runtime.threads import InOrder, batches, run_parallel
from h5ckpt._storage.records import Fingerprint, Piece, Span
from h5ckpt._storage.sinks import MockSink, Sink
from h5ckpt._tree.datasets import confirm_sources
from h5ckpt._write.plan import DEFAULT_BUFFER_BYTES, Control, FilePlan, Tuning, Write

# The layout of a plan's file, planned anew or remembered.


_LAYOUTS_KEPT = 4
_PLANNING_BYTES, _PLANNING_BYTES_PER_RECORD = 48 << 20, 2048


@contextmanager
def planning(plan: FilePlan, reserved: Reserved, allocates: bool = True) -> Iterator[LayoutBuilder]:
    # libhdf5 crashes where an allocation fails.
    require_free(_PLANNING_BYTES + _PLANNING_BYTES_PER_RECORD * len(plan.spec.records))
    planner = LayoutBuilder(plan.spec.records, reserved, plan.codecs, plan.virtuals, allocates)
    forks.close_in_child(planner)  # at a child's exit, libhdf5 would close it by calling into a Python that is gone
    with closing(planner):
        planner.place_datasets()
        yield planner


class Layouts:
    """Remembers recent layouts: planning is slow, and a run saves one structure over and over."""

    def __init__(self) -> None:
        self._recent: list[tuple[tuple[object, ...], Layout]] = []

    @collector_paused
    def of(self, plan: FilePlan, reserved: Reserved) -> Layout:
        key = reserved, plan.spec.records, plan.virtuals
        if (layout := next((layout for known, layout in self._recent if known == key), None)) is None:
            layout = _planned(plan, reserved)
            self._recent = [(key, layout), *self._recent[: _LAYOUTS_KEPT - 1]]
        if plan.spec.shards is None:
            return layout
        save_id = plan.spec.shards["save"]  # an index names new files each time
        return with_save_id(layout, save_id) or _planned(
            dataclasses.replace(plan, virtuals=virtuals_with_save_id(plan.virtuals, save_id)), reserved
        )


def _planned(plan: FilePlan, reserved: Reserved) -> Layout:
    # In an archive, datasets alternate with the chunks that hold its headers, which only libhdf5 can place.
    if not reserved.tail_bytes and metadata_checksum() is not None:
        with planning(plan, reserved, allocates=False) as planner:
            if (layout := allocated(planner.finish(), plan.spec.records, planner.headers)) is not None:
                return layout
    with planning(plan, reserved) as planner:
        return planner.finish()


# Brings the bytes of a plan's payloads within reach, to be written or only hashed.


HASH_BATCH_BYTES = 8 << 20
Look = Callable[[int, memoryview], None]  # is shown each block of a record as it is hashed


class Gatherer:
    def __init__(self, plan: FilePlan, tuning: Tuning, control: Control) -> None:
        self._plan, self._tuning, self._control = plan, tuning, control
        self._host_buffers = BufferPool()

    def threads(self, usual: int) -> int:
        pool = self._plan.device_buffers
        return (pool and pool.most_threads) or self._tuning.threads or usual

    @contextmanager
    def copied(self, spans: list[Span], places: list[int], nbytes: int, usual_bytes: int) -> Iterator[memoryview]:
        """Copy spans to these places of a buffer. Hashing and writing our own copy keeps the two in agreement."""
        self._control.check()
        payloads, pool = self._plan.payloads, self._plan.device_buffers
        if pool is None or not any(payloads[index].is_on_device(start) for index, start, _ in spans):
            pool = self._host_buffers
        with pool.borrow(nbytes, usual_bytes) as buffer:
            with pool.copying(buffer):
                for (index, start, stop), place in zip(spans, places, strict=True):
                    payloads[index].fill(start, buffer.view[place : place + stop - start])
            yield buffer.view

    @contextmanager
    def packed(self, spans: list[Span], usual_bytes: int) -> Iterator[list[Piece]]:
        """Copy spans end to end into a buffer, and yield their pieces of it."""
        *places, nbytes = accumulate((stop - start for _, start, stop in spans), initial=0)
        with self.copied(spans, places, nbytes, usual_bytes) as buffer:
            yield pieces_in(buffer, spans, places)

    def read(self, index: int, start: int, stop: int) -> bytes:
        with self.packed([Span(index, start, stop)], stop - start) as (piece,):
            return bytes(piece.out)

    def checksums(self, indices: Sequence[int], look: Look) -> dict[int, list[int]]:
        """Return the checksum of each block of these records."""
        records = self._plan.spec.records
        found = self.checksums_of(spans_of(records, indices, HASH_BATCH_BYTES), look)
        return {index: [found[index, number] for number in range(records[index].grid.count)] for index in indices}

    def checksums_of(self, spans: Iterable[Span], look: Look = lambda index, block: None) -> dict[tuple[int, int], int]:
        """Return checksums by record and block number. Host memory is hashed where it lies."""
        records, payloads = self._plan.spec.records, self._plan.payloads
        found: dict[tuple[int, int], int] = {}

        def note(index: int, start: int, raw: memoryview) -> None:
            for number, _, block in blocks_of(records[index], Piece(index, start, raw)):
                found[index, number] = checksum(block)
                look(index, block)

        def work(batch: list[Span]) -> None:
            self._control.check()
            for index, start, stop in batch:
                if payloads[index].address:
                    note(index, start, view_at(payloads[index].address + start, stop - start))
            if others := [span for span in batch if not payloads[span.record].address]:
                with self.packed(others, HASH_BATCH_BYTES) as pieces:
                    for piece in pieces:
                        note(*piece)

        run_parallel(work, span_batches(spans, HASH_BATCH_BYTES), self.threads(min(16, system.usable_cores())))
        return found


def spans_of(records: list[Record], indices: Sequence[int], most_bytes: int) -> Iterator[Span]:
    for index in indices:
        record = records[index]
        if record.nbytes <= most_bytes:
            yield Span(index, 0, record.nbytes)
        else:
            yield from (Span(index, *cut) for cut in record.grid.cut(0, record.nbytes, most_bytes))


def span_batches(spans: Iterable[Span], most_bytes: int) -> Iterator[list[Span]]:
    return batches(((span.stop - span.start, span) for span in spans if span.start < span.stop), most_bytes)


def pieces_in(buffer: memoryview, spans: list[Span], places: list[int]) -> list[Piece]:
    placed = zip(spans, places, strict=True)
    return [Piece(index, start, buffer[place : place + stop - start]) for (index, start, stop), place in placed]


def blocks_of(record: Record, piece: Piece) -> list[tuple[int, int, memoryview]]:
    """Return the number, start and bytes of each block in a piece of whole blocks."""
    if record.block is None:
        return [(0, 0, piece.out)]
    grid, start = record.grid, piece.start
    bounds = ((number, *grid.span(number)) for number in grid.covering(start, start + len(piece.out)))
    return [(number, low, piece.out[low - start : high - start]) for number, low, high in bounds]


_COMPRESSION_BATCH_BYTES = 2 << 20


class _Segment(NamedTuple):
    """A stretch of the file that is gathered in one buffer and written at once."""

    offset: int
    nbytes: int
    spans: list[Span]


_Chunk = tuple[int, int, int, bytes]  # record, block number, skipped filters, stored bytes


class Writer:
    sink: Sink = MockSink()

    def __init__(self, plan: FilePlan, file: str, tuning: Tuning, control: Control) -> None:
        self._plan, self._file, self._tuning, self._control = plan, file, tuning, control
        self._records, self._gatherer = plan.spec.records, Gatherer(plan, tuning, control)
        self._frame = plan.container.frame(plan.spec, file, self._gatherer.read)
        self._is_hashed_first = False
        for index, fingerprint in plan.referenced.items():
            self._table.set_checksums(index, fingerprint.checksums)

    @property
    def _table(self) -> TableBuilder:
        assert isinstance(self._frame, Hdf5Frame), "only HDF5 holds compressed blocks and references"
        return self._frame.table

    def write(self, sink: Sink, layouts: Layouts) -> int:
        """Open the sink and write everything, but do not commit. Returns the size of the file."""
        try:
            return self._write(sink, layouts)
        except Changed as changed:
            raise CheckpointError(
                f"{self._file} was not saved: {self._records[changed.args[0]].path!r} changed while it was being "
                "written. Keep other threads from changing it, or use async_save, which copies it first."
            ) from None

    def _write(self, sink: Sink, layouts: Layouts) -> int:
        frame, plan = self._frame, self._plan
        if plan.codecs:
            assert isinstance(frame, Hdf5Frame)
            with planning(plan, frame.reserved) as planner:
                most_bytes = plan.nbytes + frame.reserved.spec_bytes + 1000 * len(self._records)
                self.sink = sink.open(most_bytes, is_exact=False)
                self._write_plain(planner.offsets, None, self.sink.write_aligned)
                self._write_compressed(planner)
                frame.lay_out(lambda _: planner.finish())
            self._write_frame()
            return frame.size
        frame.lay_out(lambda reserved: layouts.of(plan, reserved))
        self.sink = sink.open(frame.size, is_exact=True)
        if self.sink.is_sequential:
            self._write_in_order()
            return frame.size
        transport = plan.transport and plan.transport(plan, frame.offsets, self.sink, self._control)
        with transport or nullcontext(self.sink.write_aligned) as write:
            self._write_plain(frame.offsets, frame.head_offsets, write)
            self._write_frame()
        return frame.size

    def _write_frame(self) -> None:
        for offset, raw in chain(self._frame.tail(), self._frame.head()):
            self.sink.write(offset, raw)

    def close(self) -> None:
        self.sink.close()

    def _write_in_order(self) -> None:
        """The head holds the checksums, so everything is hashed first."""
        frame = self._frame
        if frame.checksums is not None or frame.nonfinite is not None:
            for index, sums in self._gatherer.checksums(list(frame.offsets), self._note_values).items():
                if frame.checksums is not None:
                    frame.checksums.set_checksums(index, sums)
        self._is_hashed_first, head, end = True, sorted(frame.head(), reverse=True), 0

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

        self._write_plain(frame.offsets, frame.head_offsets, write_after_head)
        confirm_sources(self._plan.payloads.values())
        for offset, raw in frame.tail():
            write_after_head(offset, raw)
        write_after_head(frame.size, b"")

    def fingerprint(self, index: int) -> Fingerprint:
        return Fingerprint(self._records[index].block, self._table.checksums_of(index))

    def holdings(self) -> Holdings:
        """Return what other files could refer to, once it is written."""
        can_be_base = isinstance(self._frame, Hdf5Frame) and self._frame.checksums is not None
        return holdings_of(self._records, self.fingerprint) if can_be_base else {}

    def note_of(self, index: int) -> str:
        """Return the note of whether a record is finite, once it is written."""
        notes = self._frame.nonfinite
        return UNKNOWN if notes is None else chr(notes[owner_of(self._records, index)])

    def nonfinite_paths(self) -> frozenset[str]:
        if ord(NOT_FINITE) not in (self._frame.nonfinite or b""):
            return frozenset()
        return frozenset(own.path for index, own in enumerate(self._records) if self.note_of(index) == NOT_FINITE)

    def _note_values(self, index: int, block: memoryview) -> None:
        if (notes := self._frame.nonfinite) is not None and not is_finite(self._records[index].dtype, block):
            notes[index] = ord(NOT_FINITE)

    def _hash(self, piece: Piece) -> None:
        """Each block is looked at for NaN just after it is hashed, while it is in the processor's cache."""
        table = self._frame.checksums
        for number, _, block in blocks_of(self._records[piece.record], piece):
            if table is not None:
                found = checksum(block)
                if table.exchange_checksum(piece.record, number, found) != found and self._is_hashed_first:
                    raise Changed(piece.record)
            if not self._is_hashed_first:
                self._note_values(piece.record, block)

    def _write_plain(self, offsets: dict[int, int], head_offsets: list[int] | None, write: Write) -> None:
        # With the pages at its ends, a buffer must not spill into a further huge page, or request to the disk.
        buffer_bytes = self._tuning.buffer_bytes or DEFAULT_BUFFER_BYTES - 3 * PAGE_BYTES
        total = sum(self._records[index].nbytes + PAGE_BYTES for index in offsets)
        usual_bytes = min(buffer_bytes, total) + 3 * PAGE_BYTES
        read_again, margins = self._frame.read_again, self._frame.margins

        def work(segment: _Segment) -> None:
            shift = segment.offset % PAGE_BYTES  # direct I/O needs memory and file aligned alike
            places = [shift + offsets[index] + start - segment.offset for index, start, _ in segment.spans]
            read_once = (
                [span for span in segment.spans if span.record not in read_again] if read_again else segment.spans
            )
            with self._gatherer.copied(segment.spans, places, shift + segment.nbytes, usual_bytes) as buffer:
                self._control.note_read(read_once)
                end = shift
                for piece, place in zip(pieces_in(buffer, segment.spans, places), places, strict=True):
                    if place > end:
                        buffer[end:place] = bytes(place - end)
                    end = place + len(piece.out)
                    self._hash(piece)
                buffer[end : shift + segment.nbytes] = bytes(shift + segment.nbytes - end)
                finished = [] if margins is None else self._fill_margins(margins, buffer, segment.spans, places)
                write(segment.offset, buffer[shift : shift + segment.nbytes])
            for index, trail in finished:
                write(offsets[index] + self._records[index].nbytes, memoryview(trail))
            self._control.advance(sum(stop - start for _, start, stop in segment.spans))

        # Cut at every block, spans fill each buffer, which takes fewer requests. With margins, a cut costs a write.
        span_bytes = min(buffer_bytes, DEFAULT_BLOCK_BYTES) if margins is None else buffer_bytes
        spans = spans_of(self._records, sorted(offsets, key=offsets.__getitem__), span_bytes)
        threads = 1 if self.sink.is_sequential else self._gatherer.threads(min(8, max(4, system.usable_cores())))
        placed = ((span, offsets[span.record] + span.start, offsets[span.record] + span.stop) for span in spans)
        if margins is not None:  # they leave no gaps, but for the trails that are written apart
            placed, head_offsets = (self._with_margins(margins, *found) for found in placed), None
        run_parallel(work, _segments(placed, head_offsets, buffer_bytes), threads)
        self.sink.end_aligned_writes()

    def _with_margins(self, margins: Margins, span: Span, offset: int, end: int) -> tuple[Span, int, int]:
        """A record of several spans has its trail written apart, by whichever thread is the last to hash it."""
        if span.start:
            return span, offset, end
        is_whole = span.stop == self._records[span.record].nbytes
        return span, offset - margins.lead_bytes[span.record], end + is_whole * DESCRIPTOR_BYTES

    def _fill_margins(
        self, margins: Margins, buffer: memoryview, spans: list[Span], places: list[int]
    ) -> list[tuple[int, bytes]]:
        """Returns the trails that are now known, but have no place in this buffer."""
        apart = []
        for (index, start, stop), place in zip(spans, places, strict=True):
            end = place + stop - start
            if not start:
                buffer[place - margins.lead_bytes[index] : place] = margins.lead(index)
            if not margins.note(index, start, buffer[place:end]):
                continue
            if stop - start == self._records[index].nbytes:
                buffer[end : end + DESCRIPTOR_BYTES] = margins.trail(index)
            else:
                apart.append((index, margins.trail(index)))
        return apart

    def _write_compressed(self, planner: LayoutBuilder) -> None:
        codecs = self._plan.codecs
        batch_bytes = min(self._tuning.buffer_bytes or _COMPRESSION_BATCH_BYTES, _COMPRESSION_BATCH_BYTES)

        def place(chunks: list[_Chunk]) -> None:
            for index, number, skipped_filters, chunk in chunks:
                offset = planner.place_chunk(index, number, skipped_filters, chunk)
                self._table.locate(index, number, offset, len(chunk))
                self.sink.write(offset, chunk)

        placing = InOrder(place)  # a fixed order makes the file the same from run to run

        def work(batch: tuple[int, list[Span]]) -> None:
            turn, spans = batch
            with self._gatherer.packed(spans, batch_bytes) as pieces:
                self._control.note_read(spans)
                for piece in pieces:
                    self._hash(piece)
                chunks = [
                    (piece.record, number, *codecs[piece.record].compress(self._records[piece.record], block))
                    for piece in pieces
                    for number, _, block in blocks_of(self._records[piece.record], piece)
                ]
            placing.put(turn, chunks)
            self._control.advance(sum(stop - start for _, start, stop in spans))

        spans = spans_of(self._records, [index for index in file_order(self._records) if index in codecs], batch_bytes)
        threads = self._gatherer.threads(min(32, system.usable_cores() + 1))
        run_parallel(work, enumerate(span_batches(spans, batch_bytes)), threads)


def _segments(
    placed: Iterator[tuple[Span, int, int]], head_offsets: list[int] | None, most_bytes: int
) -> Iterator[_Segment]:
    """Group spans that are neighbours in the file. A segment takes in the gap after it, if no head will lie there."""
    group: list[Span] = []
    first = end = 0
    for span, offset, stop in placed:
        adjacent = offset == end or (
            head_offsets is not None
            and offset - end < PAGE_BYTES
            and bisect_left(head_offsets, end) == bisect_left(head_offsets, offset)
        )
        if group and (not adjacent or stop - first > most_bytes):
            yield _Segment(first, (offset if adjacent else end) - first, group)
            group = []
        if not group:
            first = offset
        elif group[-1].record == span.record:
            span = span._replace(start=group.pop().start)
        group.append(span)
        end = stop
    if group:
        yield _Segment(first, end - first, group)
