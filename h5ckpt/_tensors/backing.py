"""What all the lazy views of one saved tensor share."""

import math
import threading
from contextlib import AbstractContextManager, nullcontext

import torch

from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._runtime import forks
from h5ckpt._stores.ahead import ReadAhead
from h5ckpt._stores.base import Store
from h5ckpt._tensors.raw import TORCH_DTYPES, allocate_transient, is_dense, on_storage, reach
from h5ckpt._tensors.reading import fills_of_run, read_into, read_tensor

# Shared by many backings, so that a forked child can have new ones.
_LOCK_COUNT = 31
_locks = forks.PerProcess(lambda: [threading.RLock() for _ in range(_LOCK_COUNT)])


class Backing:
    """A record in a file until it is promoted; from then on, a storage in memory."""

    __slots__ = ("ahead", "index", "keep", "resident", "store")

    def __init__(self, store: Store, index: int, keep: bool, resident: torch.UntypedStorage | None = None) -> None:
        self.store, self.index, self.keep, self.resident = store, index, keep, resident
        self.ahead: ReadAhead | None = None

    def reading(self, nbytes: int) -> AbstractContextManager[None]:
        """Surrounds a read of so many bytes of the record."""
        is_whole = nbytes == self.store.records[self.index].nbytes
        return self.ahead.taking(self.index) if self.ahead and is_whole else nullcontext()

    @property
    def nbytes(self) -> int:
        return self.store.records[self.index].nbytes if self.resident is None else self.resident.nbytes()

    def promote(self) -> torch.UntypedStorage:
        """Read the whole record once and keep it, so that every view sees later writes."""
        if self.resident is None:
            with _locks.get()[self.index % _LOCK_COUNT]:
                if self.resident is None:
                    with self.reading(self.nbytes):
                        self.resident = read_tensor(self.store, self.index).untyped_storage()
        return self.resident

    def read(self, view: torch.Tensor) -> torch.Tensor:
        """Give a plain tensor with the values of `view`, reading no more than the span it covers."""
        offset = int(view.storage_offset())
        if self.keep or self.resident is not None:
            return on_storage(self.promote(), view, offset)
        record = self.store.records[self.index]
        if not view.numel():
            return torch.empty(view.shape, dtype=view.dtype, device="cpu")
        start, stop = offset * view.element_size(), (offset + reach(view)) * view.element_size()
        # The file is in C order, which agrees with channels-last memory only on whole rows.
        row_shape = record.shape[1:] if record.channels_last else ()
        row_bytes = math.prod(row_shape) * ITEMSIZE[record.dtype]
        unit = math.lcm(row_bytes, view.element_size())
        start, stop = start // unit * unit, min(record.nbytes, -(-stop // unit) * unit)
        shape = ((stop - start) // row_bytes, *row_shape)
        span = allocate_transient(shape, TORCH_DTYPES[record.dtype], record.channels_last)
        with self.reading(stop - start):
            read_into(fills_of_run(self.store, self.index, span, start // ITEMSIZE[record.dtype]))
        return on_storage(span.untyped_storage(), view, offset - start // view.element_size())

    def run_start(self, view: torch.Tensor) -> int | None:
        """If the view's elements, in C order, are a run of the record in the file, give the first one's number."""
        record = self.store.records[self.index]
        if self.resident is not None or view.dtype is not TORCH_DTYPES[record.dtype]:
            return None
        offset = int(view.storage_offset())
        if not record.channels_last:
            return offset if is_dense(view) else None
        whole_rows = view.shape[1:] == record.shape[1:] and offset % math.prod(record.shape[1:]) == 0
        same_order = view.stride() == saved_strides(record.shape, True) and not (view.is_conj() or view.is_neg())
        return offset if whole_rows and same_order else None


def saved_strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...] | None:
    """Give the strides that a record has in memory, or None for C order."""
    if not channels_last:
        return None
    strides, step = [0] * len(shape), 1
    for axis in (1, *reversed(range(2, len(shape))), 0):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
