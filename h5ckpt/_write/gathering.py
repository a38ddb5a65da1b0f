"""Brings the bytes of a plan's payloads within reach, to be written or only hashed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from h5ckpt._format.blocks import checksum
from h5ckpt._format.records import Record
from h5ckpt._runtime import system
from h5ckpt._runtime.buffers import BufferPool
from h5ckpt._runtime.memory import view_at
from h5ckpt._runtime.threads import batches, run_parallel
from h5ckpt._stores.base import Piece, Span
from h5ckpt._write.plan import Control, Plan, Tuning

HASH_BATCH_BYTES = 8 << 20
Look = Callable[[int, memoryview], None]  # is shown each block of a record as it is hashed


class Gatherer:
    def __init__(self, plan: Plan, tuning: Tuning, control: Control) -> None:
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
        """Copy spans end to end into a buffer, and give their pieces of it."""
        *places, nbytes = accumulate((stop - start for _, start, stop in spans), initial=0)
        with self.copied(spans, places, nbytes, usual_bytes) as buffer:
            yield pieces_in(buffer, spans, places)

    def read(self, index: int, start: int, stop: int) -> bytes:
        with self.packed([Span(index, start, stop)], stop - start) as (piece,):
            return bytes(piece.out)

    def checksums(self, indices: Sequence[int], look: Look) -> dict[int, list[int]]:
        """Give the checksum of each block of these records."""
        records = self._plan.spec.records
        found = self.checksums_of(spans_of(records, indices, HASH_BATCH_BYTES), look)
        return {index: [found[index, number] for number in range(records[index].grid.count)] for index in indices}

    def checksums_of(self, spans: Iterable[Span], look: Look = lambda index, block: None) -> dict[tuple[int, int], int]:
        """Give checksums by record and block number. Host memory is hashed where it lies."""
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
    """Give the number, start and bytes of each block in a piece of whole blocks."""
    if record.block is None:
        return [(0, 0, piece.out)]
    grid, start = record.grid, piece.start
    bounds = ((number, *grid.span(number)) for number in grid.covering(start, start + len(piece.out)))
    return [(number, low, piece.out[low - start : high - start]) for number, low, high in bounds]
