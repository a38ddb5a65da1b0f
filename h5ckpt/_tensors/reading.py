"""The one read path: from stores into tensors on any device, in windows, on threads.

Every call into torch gives up the GIL and waits to get it back, so many threads that make such calls are slower than
few. The calling thread therefore plans the windows and makes all the views. A reading thread enters its device and
stream once. For each window it then reads and verifies the bytes, and sends them in three calls.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from h5ckpt._format.blocks import DEFAULT_BLOCK_BYTES, View, box_slices
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._runtime.memory import ALIGNMENT, Buffer, BufferPool, view_at
from h5ckpt._runtime.threads import Advance, batches, no_progress, run_parallel
from h5ckpt._storage.records import Piece, RecordStore
from h5ckpt._tensors import devices
from h5ckpt._tensors.raw import (
    MAX_TEMPORARY_BYTES,
    TORCH_DTYPES,
    allocate,
    copy_exactly,
    dtype_of,
    flat_bytes,
    is_dense,
    on_storage,
    slabs,
    span_of,
)

_PINNED_WINDOW_BYTES = 16 << 20
_UNBUFFERED_WINDOW_BYTES = 8 << 20


class Fill(NamedTuple):
    """A tensor, and the elements of a record that it is to get, cast if need be."""

    store: RecordStore
    record: int
    target: torch.Tensor
    first: int = 0
    strides: tuple[int, ...] | None = None  # among the record's elements; None for a run of them


def fills_of(store: RecordStore, index: int, target: torch.Tensor, corner: tuple[int, ...] | None = None) -> list[Fill]:
    """Ask for a whole record, or for the box of it that starts at `corner`."""
    if corner is None and type(store).origins is RecordStore.origins:
        return [Fill(store, index, target)]
    fills = []
    origins = store.origins(index, corner or (0,) * target.dim(), tuple(target.shape)) if target.numel() else ()
    for within, origin, record, view in origins:
        part = target if view.sizes == target.shape else target.detach()[box_slices(within, view.sizes)]
        if not view.is_run and not part.is_contiguous():  # both may be channels-last, and then are one run
            order = sorted(range(part.dim()), key=view.strides.__getitem__, reverse=True)
            part = part.detach().permute(order)
            view = View(view.first, tuple(part.shape), tuple(view.strides[axis] for axis in order))
        fills.append(Fill(origin, record, part, view.first, None if view.is_run else view.strides))
    return fills


def fills_of_run(store: RecordStore, index: int, target: torch.Tensor, first: int) -> list[Fill]:
    """Ask for a run of a record's elements. Those of a whole view are read in the order in which they lie."""
    record = store.records[index]
    if record.view and not first and target.numel() == math.prod(record.shape):
        if target.shape == record.shape:
            return fills_of(store, index, target)
        if target.is_contiguous():
            return fills_of(store, index, target.detach().view(record.shape))
    return [Fill(store, index, target, first)]


class _Window:
    """What one thread reads at a time. Each part goes straight to a host tensor, or through the thread's buffer."""

    def __init__(self) -> None:
        self.nbytes = self.buffer_bytes = self.filled_bytes = 0
        self.in_place: dict[RecordStore, list[Piece]] = defaultdict(list)
        self.buffered: list[tuple[Fill, int, slice]] = []  # with a byte of the record, and a place in the buffer
        # Of those, the ones that a device takes byte for byte: the sizes of gap, part, gap, part..., and the targets.
        self.cuts: list[int] = []
        self.targets: list[torch.Tensor] = []
        self.sent_bytes = 0
        self.converted: list[tuple[Fill, int, slice]] = []  # the others, which need a cast or have strides

    def add_buffered(self, fill: Fill, start: int, nbytes: int, device_bytes: torch.Tensor | None) -> None:
        at = -(-self.buffer_bytes // ALIGNMENT) * ALIGNMENT
        self.nbytes += at + nbytes - self.buffer_bytes
        self.buffer_bytes = at + nbytes
        self.buffered += (part := (fill, start, slice(at, at + nbytes)),)
        if device_bytes is None:
            self.converted += (part,)
        else:
            self.cuts += at - self.sent_bytes, nbytes
            self.targets += (device_bytes,)
            self.sent_bytes = at + nbytes


def read_into(fills: Sequence[Fill], advance: Advance = no_progress) -> None:
    """Fill the targets, and return once they hold their values. A failure leaves them partly written."""
    if not fills:
        return
    pool = devices.buffer_pool_for({fill.target.device for fill in fills if not fill.target.is_cpu})
    reading = _Reading(fills, pool, advance)
    reading.run()
    for fill in reading.without_room():
        _fill_through_host(fill)
    for store in {fill.store: None for fill in fills}:
        store.confirm()


class _Reading:
    def __init__(self, fills: Sequence[Fill], pool: BufferPool, advance: Advance) -> None:
        self._pool, self._advance = pool, advance
        self._threads = pool.most_threads or fills[0].store.threads
        self._out_of_memory: dict[int, Fill] = {}
        # Whether the file's bytes are, one for one, those of the target's memory.
        verbatim = [
            strides is None and target.dtype is dtype_of(store.records[index], store.name) and is_dense(target)
            for store, index, target, _, strides in fills
        ]
        self._buffer_bytes = job_bytes = fills[0].store.job_bytes
        if pool.is_pinned:
            share = min(_PINNED_WINDOW_BYTES, devices.MOST_PINNED_BUFFER_BYTES // self._threads)
            self._buffer_bytes = self._window_bytes = max(job_bytes, share)
        else:
            most = max(job_bytes, _UNBUFFERED_WINDOW_BYTES) if all(verbatim) and not pool.most_threads else job_bytes
            share = sum([fill.target.nbytes for fill in fills]) // self._threads  # even one tensor busies all threads
            self._window_bytes = min(most, max(share, job_bytes // 8 if len(fills) == 1 else job_bytes))
        self._windows = deque([_Window()])
        with torch.inference_mode():
            for fill, is_verbatim in zip(fills, verbatim, strict=True):
                if fill.strides is None:
                    self._plan_run(fill, is_verbatim)
                else:
                    self._plan_boxes(fill, fill.strides)
        self._threads_for_each = max(1, self._threads // len(self._windows)) if pool.is_pinned else 1

    def _plan_run(self, fill: Fill, is_verbatim: bool) -> None:
        """Fill each window up to the edge of a block, so that there are few."""
        store, index, target = fill[:3]
        itemsize = ITEMSIZE[store.records[index].dtype]
        start = first = fill.first * itemsize
        end = first + target.numel() * itemsize
        if start == end:  # the store still says if the record is unreadable
            self._windows[-1].in_place[store] += (Piece(index, start, memoryview(bytearray())),)
            return
        memory = view_at(target.data_ptr(), end - first) if is_verbatim and target.is_cpu else None
        is_sent = is_verbatim and memory is None and devices.has_streams(target.device)
        on_device = flat_bytes(target) if is_sent else None
        while start < end:
            window, stop = self._windows[-1], end
            if (limit := start + self._window_bytes - window.nbytes - -window.nbytes % ALIGNMENT) < end:
                low, high = store.block_around(index, max(start, limit))
                if low <= start and window.nbytes:
                    self._windows.append(_Window())
                    continue
                stop = low if low > start else min(high, end)
            window.filled_bytes += stop - start
            if memory is not None:
                window.in_place[store] += (Piece(index, start, memory[start - first : stop - first]),)
                window.nbytes += stop - start
            else:
                is_whole = on_device is None or stop - start == end - first
                part = on_device if is_whole else on_device[start - first : stop - first]  # type: ignore[index]
                window.add_buffered(fill, start, stop - start, part)
            start = stop

    def _plan_boxes(self, fill: Fill, strides: tuple[int, ...]) -> None:
        itemsize = ITEMSIZE[fill.store.records[fill.record].dtype]
        view = View(fill.first, tuple(fill.target.shape), strides)
        for corner, sizes in view.cut(min(self._window_bytes, fill.store.job_bytes) // itemsize):
            box, part = view.box(corner, sizes), fill.target.detach()[box_slices(corner, sizes)]
            if self._windows[-1].nbytes and self._windows[-1].nbytes + box.reach * itemsize >= self._window_bytes:
                self._windows.append(_Window())
            part_fill = fill._replace(target=part, first=box.first)
            self._windows[-1].add_buffered(part_fill, box.first * itemsize, box.reach * itemsize, None)
            self._windows[-1].filled_bytes += part.nbytes

    def run(self) -> None:
        # A block may be larger than a window. Then fewer threads read, so that their buffers take no more in all.
        needed = max([window.buffer_bytes for window in self._windows])
        threads = min(self._threads, len(self._windows), max(1, devices.MOST_PINNED_BUFFER_BYTES // (needed or 1)))
        run_parallel(self._serve, [needed] * threads, threads)

    def _serve(self, buffer_bytes: int) -> None:
        """One thread's whole part."""
        try:
            if not buffer_bytes:
                for window in self._taken():
                    self._read(window, None)
            elif self._windows:
                with (
                    self._pool.borrow(buffer_bytes, self._buffer_bytes) as buffer,
                    self._pool.sending(buffer),
                    torch.inference_mode(),
                ):
                    for window in self._taken():
                        self._read(window, buffer)
                        self._deliver(window, buffer)
        except BaseException:
            self._windows.clear()  # which stops the other threads
            raise

    def _taken(self) -> Iterator[_Window]:
        with suppress(IndexError):
            while True:
                yield (window := self._windows.popleft())
                self._advance(window.filled_bytes)

    def _read(self, window: _Window, buffer: Buffer | None) -> None:
        pieces = window.in_place
        if buffer is not None:
            for fill, start, place in window.buffered:
                pieces[fill.store] += (Piece(fill.record, start, buffer.view[place]),)
        for store, own in pieces.items():
            if self._threads_for_each == 1:
                store.read(own)
            else:  # the threads that have no window help with reading, which takes no call into torch
                step = max(DEFAULT_BLOCK_BYTES, window.nbytes // self._threads_for_each)
                run_parallel(store.read, batches(_cut(store, own, step), step), self._threads_for_each)

    def _deliver(self, window: _Window, buffer: Buffer) -> None:
        if window.targets:
            devices.send(buffer, window.cuts, window.targets)
        for fill, start, place in window.converted:
            try:
                if not self._out_of_memory or fill.target.is_cpu:
                    _convert(fill, start, buffer.view[place])
                    continue
            except torch.OutOfMemoryError:  # a GPU casts and scatters through a temporary
                pass
            self._out_of_memory[id(fill)] = fill
        buffer.wait_for_copies()

    def without_room(self) -> list[Fill]:
        """Return the fills that are not done, as their device had no memory for a temporary."""
        return list(self._out_of_memory.values())


def _cut(store: RecordStore, pieces: list[Piece], most_bytes: int) -> Iterator[tuple[int, Piece]]:
    for index, first, out in pieces:
        for start, stop in store.records[index].grid.cut(first, first + len(out), most_bytes):
            yield stop - start, Piece(index, start, out[start - first : stop - first])


def _convert(fill: Fill, start: int, raw: memoryview) -> None:
    target = fill.target.detach()
    values = torch.frombuffer(raw, dtype=TORCH_DTYPES[fill.store.records[fill.record].dtype])
    if fill.strides is not None:
        copy_exactly(values.as_strided(target.shape, fill.strides), target)
        return
    first, step = start // values.element_size() - fill.first, MAX_TEMPORARY_BYTES // values.element_size()
    for low in range(first, stop := first + len(values), step):
        for slab in slabs(target, low, min(low + step, stop)):
            copy_exactly(values[: slab.numel()].view(slab.shape), slab)
            values = values[slab.numel() :]


def _fill_through_host(fill: Fill) -> None:
    """For a full device: lay the values out on the host just as they lie there, and send that memory as it is."""
    with torch.inference_mode():
        span = span_of(fill.target)
        has_gaps = span.numel() != fill.target.numel()  # which must keep what they hold
        mirror = span.cpu() if has_gaps else allocate(tuple(span.shape), span.dtype)
        read_into([fill._replace(target=on_storage(mirror.untyped_storage(), fill.target, 0))])
        span.copy_(mirror)


def read_tensor(store: RecordStore, index: int) -> torch.Tensor:
    """Read one whole record to the CPU."""
    record = store.records[index]
    tensor = allocate(record.shape, dtype_of(record, store.name), channels_last=record.channels_last)
    read_into(fills_of(store, index, tensor))
    return tensor
