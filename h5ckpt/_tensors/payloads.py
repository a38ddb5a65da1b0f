"""The payloads of tensors, on any device, in memory or still in a file."""

import threading

import torch

from h5ckpt._errors import CheckpointError
from h5ckpt._runtime.memory import copy_from
from h5ckpt._storage.records import Piece, RecordStore
from h5ckpt._tensors import devices
from h5ckpt._tensors.lazy import Backing, LazyTensor, file_run
from h5ckpt._tensors.raw import (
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
