"""Payloads: where the bytes of each dataset come from while it is being saved."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch

from h5ckpt._format.records import Record
from h5ckpt._io.memory import copy_from
from h5ckpt._stores.base import Piece, Store
from h5ckpt._tensors.backing import Backing
from h5ckpt._tensors.lazy import LazyTensor, file_run
from h5ckpt._tensors.raw import CPU, TORCH_DTYPES, copy_exactly, dense_bytes, flat_bytes, host_bytes, is_dense, slabs

# Casting or gathering needs a temporary, which this keeps small.
_MAX_TEMPORARY_BYTES = 4 << 20


class Payload(ABC):
    __slots__ = ()

    device = CPU
    mutable = True  # whether the caller could change it after `async_save` returns

    @abstractmethod
    def fill(self, start: int, out: memoryview) -> None:
        """Copy whole elements from byte `start`. On CUDA this only enqueues the copy on the current stream."""


class BytesPayload(Payload):
    __slots__ = ("_data",)
    mutable = False

    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)

    def fill(self, start: int, out: memoryview) -> None:
        out[:] = self._data[start : start + len(out)]


class ArrayPayload(Payload):
    __slots__ = ("_array",)

    def __init__(self, array: np.ndarray) -> None:
        self._array = array if array.flags.c_contiguous else array.copy(order="C")

    def fill(self, start: int, out: memoryview) -> None:
        copy_from(self._array.ctypes.data + start, out)


class TensorPayload(Payload):
    __slots__ = ("device", "dtype", "is_verbatim", "pinned_transfer", "tensor")

    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype, pinned_transfer: bool = True) -> None:
        self.tensor, self.dtype, self.device = tensor, dtype, tensor.device
        self.pinned_transfer = pinned_transfer
        # Whether the tensor's memory is, byte for byte, what the file will hold.
        self.is_verbatim = tensor.dtype is dtype and is_dense(tensor)

    def fill(self, start: int, out: memoryview) -> None:
        if self.is_verbatim and self.tensor.is_cpu:
            copy_from(self.tensor.data_ptr() + start, out)
        else:
            self.fill_tensor(start, torch.frombuffer(out, dtype=torch.uint8))

    def fill_tensor(self, start: int, out: torch.Tensor) -> None:
        """Like `fill`, into flat bytes on any device."""
        if self.is_verbatim:
            raw = flat_bytes(self.tensor)
            out.copy_(raw if len(raw) == len(out) else raw[start : start + len(out)], non_blocking=raw.is_cuda)
            return
        itemsize = self.dtype.itemsize
        first, stop = start // itemsize, (start + out.numel()) // itemsize
        if self.tensor.is_cpu and not out.data_ptr() % itemsize:
            # With no temporary, which glibc's threaded allocator would be slow to reuse.
            flat = torch.frombuffer(host_bytes(out), dtype=self.dtype)
            for slab in slabs(self.tensor, first, stop):
                copy_exactly(slab, flat[: slab.numel()].view(slab.shape))
                flat = flat[slab.numel() :]
            return
        step = _MAX_TEMPORARY_BYTES // itemsize
        done = 0
        for low in range(first, stop, step):
            for slab in slabs(self.tensor, low, min(low + step, stop)):
                try:
                    raw = dense_bytes(slab, self.dtype)
                except torch.OutOfMemoryError:
                    raw = dense_bytes(slab.cpu(), self.dtype)
                out[done : done + raw.numel()].copy_(raw, non_blocking=raw.is_cuda)
                done += raw.numel()


class StoredPayload(Payload):
    """A run of a record in another file, which is streamed across."""

    __slots__ = ("_dtype", "_first", "_index", "_store")
    mutable = False

    def __init__(self, store: Store, index: int, first: int, dtype: torch.dtype) -> None:
        self._store, self._index, self._first, self._dtype = store, index, first, dtype

    def fill(self, start: int, out: memoryview) -> None:
        record, itemsize = self._store.records[self._index], self._dtype.itemsize
        stored = TORCH_DTYPES[record.dtype]
        first = (self._first + start // itemsize) * stored.itemsize
        if stored is self._dtype:
            self._store.read([Piece(self._index, first, out)])
            return
        for low, high in record.grid.cut(first, first + len(out) // itemsize * stored.itemsize, _MAX_TEMPORARY_BYTES):
            raw, nbytes = memoryview(bytearray(high - low)), (high - low) // stored.itemsize * itemsize
            self._store.read([Piece(self._index, low, raw)])
            TensorPayload(torch.frombuffer(raw, dtype=stored), self._dtype).fill(0, out[:nbytes])
            out = out[nbytes:]


class ScatteredPayload(Payload):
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
                self._loaded = TensorPayload(self._backing.read(self._view), self._dtype)
                self._unread_bytes = self._view.numel() * self._dtype.itemsize
            loaded = self._loaded
            self._unread_bytes -= len(out)
            if self._unread_bytes <= 0:
                self._loaded = None
        loaded.fill(start, out)


def payload_for(tensor: torch.Tensor, dtype: torch.dtype, pinned_transfer: bool) -> Payload:
    if not isinstance(tensor, LazyTensor):
        return TensorPayload(tensor.detach(), dtype, pinned_transfer)
    if tensor._backing.resident is not None:
        return TensorPayload(tensor._promoted(), dtype)
    run = file_run(tensor)
    return ScatteredPayload(tensor, dtype) if run is None else StoredPayload(*run, dtype)


class PayloadStore(Store):
    """Offers the CPU payloads of an encoded tree as if they had been saved."""

    def __init__(
        self, name: str, records: list[Record], payloads: dict[int, Payload], close: Callable[[], None] = lambda: None
    ) -> None:
        self.name, self.records, self._payloads, self._close = name, records, payloads, close

    def close(self) -> None:
        self._close()

    def read(self, pieces: Sequence[Piece]) -> None:
        for index, start, out in pieces:
            if len(out):
                self._payloads[self.owner(index)].fill(start, out)
