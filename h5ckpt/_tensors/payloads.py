"""The payloads of tensors, on any device, in memory or still in a file, and their digests."""

import functools
import random
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import torch
import xxhash

from h5ckpt._errors import CheckpointError
from h5ckpt._format.blocks import checksum
from h5ckpt._runtime import system
from h5ckpt._runtime.memory import copy_from, view_at
from h5ckpt._runtime.threads import batches, run_parallel
from h5ckpt._storage.records import Piece, RecordStore
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.lazy import Backing, LazyTensor, file_run
from h5ckpt._tensors.raw import (
    CPU,
    FUSED_DTYPES,
    MAX_TEMPORARY_BYTES,
    TORCH_DTYPES,
    copy_exactly,
    dense_bytes,
    flat_bytes,
    host_bytes,
    is_dense,
    on_storage,
    slabs,
    span_of,
)
from h5ckpt._tree.datasets import Payload, StoredPayload


class Form:
    """What is the same for a tensor at each save of a run, and so is worked out once."""

    __slots__ = ("device", "dtype", "frozen", "is_on_host", "is_verbatim", "pinned_transfer")

    def __init__(
        self, tensor: torch.Tensor, dtype: torch.dtype, pinned_transfer: bool = True, frozen: bool = False
    ) -> None:
        self.device, self.dtype, self.pinned_transfer, self.frozen = tensor.device, dtype, pinned_transfer, frozen
        self.is_on_host = not devices.is_accelerator(self.device)
        # Whether the tensor's memory is, byte for byte, what the file will hold.
        self.is_verbatim = tensor.dtype is dtype and is_dense(tensor)


class TensorPayload(Payload):
    __slots__ = ("address", "form", "storage", "tensor")
    form: Form

    def __init__(
        self, tensor: torch.Tensor, form: Form, storage: torch.UntypedStorage | None = None, address: int = 0
    ) -> None:
        # The storage is held too, since the caller may point the tensor at another while a copy is under way.
        self.tensor, self.form, self.storage = tensor, form, storage
        self.address = (address or tensor.data_ptr()) if form.is_verbatim and form.is_on_host else 0

    def is_on_device(self, start: int) -> bool:
        return not self.form.is_on_host

    def fill(self, start: int, out: memoryview) -> None:
        if self.address:
            copy_from(self.address + start, out)
        else:
            self.fill_tensor(start, torch.frombuffer(out, dtype=torch.uint8))

    def fill_tensor(self, start: int, out: torch.Tensor) -> None:
        """Like `fill`, into flat bytes on any device."""
        tensor, dtype, enqueue = self.tensor.detach(), self.form.dtype, devices.has_streams(self.form.device)
        if self.form.is_verbatim:
            raw = flat_bytes(tensor)
            out.copy_(raw if len(raw) == len(out) else raw[start : start + len(out)], non_blocking=enqueue)
            return
        first, stop = start // dtype.itemsize, (start + out.numel()) // dtype.itemsize
        if self.form.is_on_host and not out.data_ptr() % dtype.itemsize:
            # With no temporary, which glibc's threaded allocator would be slow to reuse.
            flat = torch.frombuffer(host_bytes(out), dtype=dtype)
            for slab in slabs(tensor, first, stop):
                copy_exactly(slab, flat[: slab.numel()].view(slab.shape))
                flat = flat[slab.numel() :]
        else:
            self._gather(tensor, first, stop, MAX_TEMPORARY_BYTES // dtype.itemsize, out)

    def _gather(self, tensor: torch.Tensor, first: int, stop: int, step: int, out: torch.Tensor) -> None:
        dtype, enqueue = self.form.dtype, devices.has_streams(self.form.device)
        for low in range(first, stop, step):
            for slab in slabs(tensor, low, min(low + step, stop)):
                part, out = out[: slab.numel() * dtype.itemsize], out[slab.numel() * dtype.itemsize :]
                try:
                    part.copy_(dense_bytes(slab, dtype), non_blocking=enqueue)
                except torch.OutOfMemoryError:
                    part.copy_(dense_bytes(_span_on_host(slab), dtype))


def _span_on_host(slab: torch.Tensor) -> torch.Tensor:
    """For a device too full for a temporary, which `slab.cpu()` needs if the slab has gaps. So copy those too."""
    return on_storage(span_of(slab).cpu().untyped_storage(), slab, 0)


def tensor_payload(tensor: torch.Tensor, dtype: torch.dtype) -> TensorPayload:
    return TensorPayload(tensor, Form(tensor, dtype))


class _CastPayload(Payload):
    """A run of a record in another file, which is cast as it is streamed across."""

    __slots__ = ("_dtype", "_first", "_index", "_store")
    mutable = False

    def __init__(self, store: RecordStore, index: int, first: int, dtype: torch.dtype) -> None:
        self._store, self._index, self._first, self._dtype = store, index, first, dtype

    def fill(self, start: int, out: memoryview) -> None:
        record, itemsize = self._store.records[self._index], self._dtype.itemsize
        stored = TORCH_DTYPES[record.dtype]
        first = (self._first + start // itemsize) * stored.itemsize
        for low, high in record.grid.cut(first, first + len(out) // itemsize * stored.itemsize, MAX_TEMPORARY_BYTES):
            raw, nbytes = memoryview(bytearray(high - low)), (high - low) // stored.itemsize * itemsize
            self._store.read([Piece(self._index, low, raw)])
            self._refuse_overflow(values := torch.frombuffer(raw, dtype=stored))
            tensor_payload(values, self._dtype).fill(0, out[:nbytes])
            out = out[nbytes:]

    def _refuse_overflow(self, values: torch.Tensor) -> None:
        most = torch.finfo(self._dtype).max
        if torch.finfo(values.dtype).max > 2 * most:
            sizes = values.float() if values.element_size() == 1 else values
            largest = float(sizes.nan_to_num(0, 0, 0).abs().max())
            if largest > most * (1 + torch.finfo(self._dtype).eps / 4):
                raise CheckpointError(
                    f"{self._store.name}: {self._store.records[self._index].path!r} holds {largest:.6g}, which is too "
                    f"large for {self._dtype}. Nothing was written. Cast to a type with more range, such as bfloat16."
                )

    @property
    def source(self) -> RecordStore:
        return self._store


def stored_payload(store: RecordStore, index: int, first: int, dtype: torch.dtype) -> Payload:
    """Return a record of another file from its element `first` on, as `dtype`."""
    if TORCH_DTYPES[store.records[index].dtype] is dtype:
        return StoredPayload(store, index, first * dtype.itemsize)
    return _CastPayload(store, index, first, dtype)


class _ScatteredPayload(Payload):
    """A strided view of a record in another file. It is in memory only while it is being copied."""

    mutable = False

    def __init__(self, view: LazyTensor, dtype: torch.dtype) -> None:
        self._view, self._dtype = view.detach(), dtype
        # A backing of our own never sees what the caller writes to theirs.
        self._backing = Backing(view._backing.store, view._backing.index, False)
        self._loaded: TensorPayload | None = None
        self._lock = threading.Lock()
        self._unread_bytes = 0

    def fill(self, start: int, out: memoryview) -> None:
        with self._lock:
            if self._loaded is None:
                self._loaded = tensor_payload(self._backing.read(self._view), self._dtype)
                self._unread_bytes = self._view.numel() * self._dtype.itemsize
            loaded = self._loaded
            self._unread_bytes -= len(out)
            if self._unread_bytes <= 0:
                self._loaded = None
        loaded.fill(start, out)


def lazy_payload(tensor: LazyTensor, dtype: torch.dtype) -> Payload:
    """For a tensor that is still in its file."""
    run = file_run(tensor)
    return _ScatteredPayload(tensor, dtype) if run is None else stored_payload(*run, dtype)


# Digests, which show whether values differ from rank to rank or from save to save. They are never stored.
#
# A digest covers every byte and its position. On the host it is XXH3. On a GPU the bytes are cut into rows, and each
# row's 32-bit words are summed with random 64-bit weights, so that only 8 bytes a row come to the host. Two rows that
# differ have the same sum at most once in 2^33 times.


_HOST_PIECE_BYTES = 4 << 20
_ROW_BYTES = 16 << 10
# What a GPU takes at a time, and what if it has no room for that. The weighted words need twice as much again.
ROUND_BYTES = 128 << 20, 4 << 20

# A record, the first of its bytes, and how many there are.
_Piece = tuple[int, int, int]


def digests(payloads: Mapping[int, Payload], sizes: Mapping[int, int]) -> dict[int, int]:
    """Return a digest of each record in `sizes`, which has their bytes. Waits for each GPU's current stream once."""
    by_device: dict[torch.device, dict[int, int]] = defaultdict(dict)
    for index, nbytes in sizes.items():
        form = payloads[index].form
        by_device[form.device if form and devices.has_streams(form.device) else CPU][index] = nbytes
    on_host = by_device.pop(CPU, {})
    devices.refuse_capture(by_device)
    sums = {device: _enqueue_row_sums(payloads, own, device) for device, own in by_device.items()}  # type: ignore[arg-type]
    marks = devices.mark(by_device)
    found = _host_digests(payloads, on_host)
    devices.wait_on_host(marks)
    for order, rounds in sums.values():
        rest = memoryview(b"".join(map(host_bytes, rounds)))
        for index in order:
            nbytes = 8 * _rows(sizes[index])
            found[index], rest = xxhash.xxh3_128_intdigest(rest[:nbytes]), rest[nbytes:]
    return found


def _pieces(sizes: Mapping[int, int], most_bytes: int) -> Iterator[_Piece]:
    for index, nbytes in sizes.items():
        for start in range(0, nbytes, most_bytes):
            yield index, start, min(most_bytes, nbytes - start)


def _host_digests(payloads: Mapping[int, Payload], sizes: Mapping[int, int]) -> dict[int, int]:
    sums = {index: np.zeros(-(-nbytes // _HOST_PIECE_BYTES), np.uint64) for index, nbytes in sizes.items()}

    def work(batch: list[_Piece]) -> None:
        for index, start, nbytes in batch:
            if address := payloads[index].address:
                view = view_at(address + start, nbytes)
            else:
                payloads[index].fill(start, view := memoryview(bytearray(nbytes)))
            sums[index][start // _HOST_PIECE_BYTES] = checksum(view)

    # Accelerators without streams take calls from one thread at a time.
    threads = 1 if any(payloads[index].is_on_device(0) for index in sizes) else min(16, system.usable_cores())
    pieces = ((piece[2], piece) for piece in _pieces(sizes, _HOST_PIECE_BYTES))
    run_parallel(work, batches(pieces, _HOST_PIECE_BYTES), threads)
    return {index: xxhash.xxh3_128_intdigest(own.data) for index, own in sums.items()}


def _rows(nbytes: int) -> int:
    return -(-nbytes // _ROW_BYTES)


@functools.cache
def _weights() -> torch.Tensor:
    """They are the same in every process, and leave torch's own generator alone."""
    return torch.frombuffer(bytearray(random.Random(0).randbytes(2 * _ROW_BYTES)), dtype=torch.int64)


def _enqueue_row_sums(
    payloads: Mapping[int, TensorPayload], sizes: Mapping[int, int], device: torch.device
) -> tuple[list[int], list[torch.Tensor]]:
    """Return the records, and host tensors that the sums of their rows are on their way to, in that order."""
    # Those that end within a row go together, so that few rounds need zeros behind them.
    sizes = dict(sorted(sizes.items(), key=lambda item: bool(item[1] % _ROW_BYTES)))
    with torch.inference_mode():
        for round_bytes in ROUND_BYTES:
            with suppress(torch.OutOfMemoryError):
                return list(sizes), list(_row_sums(payloads, sizes, device, round_bytes))
        return list(sizes), list(_row_sums(payloads, sizes, CPU, ROUND_BYTES[-1]))  # the same sums, more slowly


def _row_sums(
    payloads: Mapping[int, TensorPayload], sizes: Mapping[int, int], device: torch.device, round_bytes: int
) -> Iterator[torch.Tensor]:
    most_rows = min(sum(map(_rows, sizes.values())), round_bytes // _ROW_BYTES)
    scratch = torch.empty(most_rows * _ROW_BYTES, dtype=torch.uint8, device=device)
    words = scratch.view(torch.int32).view(most_rows, _ROW_BYTES // 4)
    weights = _weights().to(device, non_blocking=True)
    typed = {dtype: scratch.view(passes_for) for dtype, passes_for in FUSED_DTYPES.items()}
    for batch in batches(((_rows(piece[2]), piece) for piece in _pieces(sizes, round_bytes)), most_rows):
        if any(nbytes % _ROW_BYTES for _, _, nbytes in batch):
            scratch.zero_()
        fused: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
        row = 0
        for index, start, nbytes in batch:
            payload, at = payloads[index], row * _ROW_BYTES
            tensor, dtype = payload.tensor, payload.form.dtype
            if payload.form.is_verbatim and nbytes == sizes[index] and dtype in typed:
                targets, sources = fused[passes_for := FUSED_DTYPES[dtype]]
                targets.append(typed[dtype].as_strided(tensor.shape, tensor.stride(), at // dtype.itemsize))
                sources.append(tensor if passes_for is dtype else tensor.view(passes_for))
            else:
                payload.fill_tensor(start, scratch[at : at + nbytes])
            row += _rows(nbytes)
        for targets, sources in fused.values():
            private.copy_each(targets, sources)
        if device == CPU:
            devices.wait_on_host(devices.mark([payloads[batch[0][0]].form.device]))
        yield (words[:row] * weights).sum(1).to(CPU, non_blocking=True)
