"""Payloads: where the bytes of each dataset come from while it is being saved."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from h5ckpt._format.blocks import box_slices, boxes
from h5ckpt._format.records import Record
from h5ckpt._runtime.memory import address_of, copy_from
from h5ckpt._stores.base import Fingerprint, Piece, Store


class Payload(ABC):
    __slots__ = ("__weakref__",)

    mutable = True  # whether the caller could change it after `async_save` returns
    form: Any = None  # of a tensor, what is the same at each save
    address = 0  # of its bytes, if they lie in host memory just as the file will hold them

    @abstractmethod
    def fill(self, start: int, out: memoryview) -> None:
        """Copy whole elements from byte `start`. From a GPU, this only enqueues the copy on the current stream."""

    def is_on_device(self, start: int) -> bool:
        """Tell whether the bytes at `start` come from an accelerator."""
        return False

    @property
    def source(self) -> Store | None:
        """The other file that it streams from."""
        return None

    def fingerprint(self, record: Record) -> Fingerprint | None:
        """Give the checksums that it would have as `record`, if they are known without reading it."""
        return None


class BytesPayload(Payload):
    __slots__ = ("_data",)
    mutable = False

    def __init__(self, data: bytes) -> None:
        self._data = data

    def fill(self, start: int, out: memoryview) -> None:
        out[:] = memoryview(self._data)[start : start + len(out)]


class MemoryPayload(Payload):
    """Bytes at an address, which `owner` keeps valid."""

    __slots__ = ("_owner", "address")

    def __init__(self, address: int, owner: object) -> None:
        self.address, self._owner = address, owner

    def view(self, nbytes: int) -> memoryview:
        """Give a view that keeps the memory valid too. The owner must be a view itself."""
        assert isinstance(self._owner, memoryview)
        return self._owner[self.address - address_of(self._owner) :][:nbytes]

    def fill(self, start: int, out: memoryview) -> None:
        copy_from(self.address + start, out)


class PartlyStaged(Payload):
    """Bytes from `split` on are in staging memory. Those before it are still the caller's."""

    __slots__ = ("_live", "_split", "staged")

    def __init__(self, live: Payload, split: int, staged: Payload) -> None:
        self._live, self._split, self.staged = live, split, staged

    def is_on_device(self, start: int) -> bool:
        return start < self._split and self._live.is_on_device(start)

    def fill(self, start: int, out: memoryview) -> None:
        if start < self._split:
            self._live.fill(start, out[: self._split - start])
            start, out = self._split, out[self._split - start :]
        if len(out):
            self.staged.fill(start - self._split, out)


class _StridedArrayPayload(Payload):
    __slots__ = ("_array",)

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def fill(self, start: int, out: memoryview) -> None:
        array = self._array
        flat, first = np.frombuffer(out, array.dtype.newbyteorder("=")), start // array.itemsize
        for corner, sizes in boxes(array.shape, first, first + len(flat)):
            flat[: math.prod(sizes)].reshape(sizes)[...] = array[box_slices(corner, sizes)]
            flat = flat[math.prod(sizes) :]


def array_payload(array: np.ndarray) -> Payload:
    if array.flags.c_contiguous and array.dtype.isnative:
        return MemoryPayload(array.ctypes.data, array)
    return _StridedArrayPayload(array)


class StoredPayload(Payload):
    """A record in another file, from byte `first` on, which is streamed across."""

    __slots__ = ("first", "record", "store")
    mutable = False

    def __init__(self, store: Store, record: int, first: int = 0) -> None:
        self.store, self.record, self.first = store, record, first

    def fill(self, start: int, out: memoryview) -> None:
        self.store.read([Piece(self.record, self.first + start, out)])

    @property
    def source(self) -> Store:
        return self.store

    def fingerprint(self, record: Record) -> Fingerprint | None:
        is_whole = not self.first and self.store.records[self.record].shape == record.shape
        found = self.store.fingerprint(self.record) if is_whole else None
        return found if isinstance(found, Fingerprint) else None


def confirm_sources(payloads: Iterable[Payload]) -> None:
    """Call once they have been copied, or a new file's checksums would bless the damage in an old one."""
    for store in {payload.source for payload in payloads} - {None}:
        store.confirm()  # type: ignore[union-attr]


class PayloadStore(Store):
    """Offers the host payloads of an encoded tree as if they had been saved."""

    def __init__(self, name: str, records: list[Record], payloads: dict[int, Payload]) -> None:
        self.name, self.records, self._payloads = name, records, payloads

    def confirm(self) -> None:
        confirm_sources(self._payloads.values())

    def read(self, pieces: Sequence[Piece]) -> None:
        for index, start, out in pieces:
            if len(out):
                self._payloads[self.owner(index)].fill(start, out)
