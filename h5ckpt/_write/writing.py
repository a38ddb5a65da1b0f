"""Hashes, compresses and writes the bytes of one file, in any container."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from typing import NamedTuple

from h5ckpt._errors import CheckpointError
from h5ckpt._format.blocks import DEFAULT_BLOCK_BYTES, PAGE_BYTES, checksum
from h5ckpt._format.containers import BlockTable, Changed, Hdf5Frame, Margins
from h5ckpt._format.finite import NOT_FINITE, UNKNOWN, is_finite
from h5ckpt._format.layout import Planner, file_order
from h5ckpt._format.zips import DESCRIPTOR_BYTES
from h5ckpt._io.sinks import MockSink, Sink
from h5ckpt._runtime import system
from h5ckpt._runtime.threads import InOrder, run_parallel
from h5ckpt._stores.base import Fingerprint, Piece, Span
from h5ckpt._stores.bases import Holdings
from h5ckpt._tree.payloads import confirm_sources
from h5ckpt._write.gathering import Gatherer, blocks_of, pieces_in, span_batches, spans_of
from h5ckpt._write.layouts import Layouts, planning
from h5ckpt._write.plan import DEFAULT_BUFFER_BYTES, Control, Plan, Tuning, Write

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
        self._records, self._gatherer = plan.spec.records, Gatherer(plan, tuning, control)
        self._frame = plan.container.frame(plan.spec, file, self._gatherer.read)
        self._is_hashed_first = False
        for index, fingerprint in plan.referenced.items():
            self._table.set_checksums(index, fingerprint.checksums)

    @property
    def _table(self) -> BlockTable:
        assert isinstance(self._frame, Hdf5Frame), "only HDF5 holds compressed blocks and references"
        return self._frame.table

    def write(self, sink: Sink, layouts: Layouts) -> int:
        """Open the sink and write everything, but do not commit. Gives the size of the file."""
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
        own = ((index, record) for index, record in enumerate(self._records) if record.table_rows and not record.base)
        return {record.path: (record.dtype, record.shape, self.fingerprint(at)) for at, record in own if can_be_base}

    def note_of(self, index: int) -> str:
        """Return whether a record is finite, once it is written."""
        link, notes = self._records[index].link, self._frame.nonfinite
        return UNKNOWN if notes is None else chr(notes[index if link is None else link])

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
        """Gives the trails that are now known, but have no place in this buffer."""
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

    def _write_compressed(self, planner: Planner) -> None:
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
