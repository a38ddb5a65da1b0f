"""Collects the datasets of a tree being encoded: their records, payloads and ties."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from h5ckpt._format.blocks import DEFAULT_BLOCK_BYTES, box_slices, boxes
from h5ckpt._format.codecs import Codec
from h5ckpt._format.nodes import BARE_VALUE, Path, extra_path
from h5ckpt._format.spec import Record
from h5ckpt._runtime.memory import address_of, copy_from
from h5ckpt._storage.records import Fingerprint, Piece, RecordStore

# Payloads: where the bytes of each dataset come from while it is being saved.


class Payload(ABC):
    __slots__ = ("__weakref__",)

    mutable = True  # whether the caller could change it after `async_save` returns
    form: Any = None  # of a tensor, what is the same at each save
    address = 0  # of its bytes, if they lie in host memory just as the file will hold them

    @abstractmethod
    def fill(self, start: int, out: memoryview) -> None:
        """Copy whole elements from byte `start`. From a GPU, this only enqueues the copy on the current stream."""

    def is_on_device(self, start: int) -> bool:
        """Return whether the bytes at `start` come from an accelerator."""
        return False

    @property
    def source(self) -> RecordStore | None:
        """The other file that it streams from."""
        return None

    def fingerprint(self, record: Record) -> Fingerprint | None:
        """Return the checksums that it would have as `record`, if they are known without reading it."""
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
        """Return a view that keeps the memory valid too. The owner must be a view itself."""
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

    def __init__(self, store: RecordStore, record: int, first: int = 0) -> None:
        self.store, self.record, self.first = store, record, first

    def fill(self, start: int, out: memoryview) -> None:
        self.store.read([Piece(self.record, self.first + start, out)])

    @property
    def source(self) -> RecordStore:
        return self.store

    def fingerprint(self, record: Record) -> Fingerprint | None:
        is_whole = not self.first and self.store.records[self.record].shape == record.shape
        found = self.store.fingerprint(self.record) if is_whole else None
        return found if isinstance(found, Fingerprint) else None


def confirm_sources(payloads: Iterable[Payload]) -> None:
    """Call once they have been copied, or a new file's checksums would bless the damage in an old one."""
    for store in {payload.source for payload in payloads} - {None}:
        store.confirm()  # type: ignore[union-attr]


class PayloadStore(RecordStore):
    """Offers the host payloads of an encoded tree as if they had been saved."""

    def __init__(self, name: str, records: list[Record], payloads: dict[int, Payload]) -> None:
        self.name, self.records, self._payloads = name, records, payloads

    def confirm(self) -> None:
        confirm_sources(self._payloads.values())

    def read(self, pieces: Sequence[Piece]) -> None:
        for index, start, out in pieces:
            if len(out):
                self._payloads[self.owner(index)].fill(start, out)


# Below this, a chunk index and a filter list take more room than compression could save.
_COMPRESS_FROM_BYTES = 4096


class Storage(NamedTuple):
    """How one dataset is to be stored."""

    dtype: str | None = None
    block_bytes: int = DEFAULT_BLOCK_BYTES
    codec: Codec | None = None
    pinned_transfer: bool = True
    frozen: bool = False

    def applied_to(self, record: Record) -> Record:
        record.cut_into_blocks(self.block_bytes)
        if self.codec is not None and record.nbytes >= _COMPRESS_FROM_BYTES:
            record.compression = self.codec.name
        return record


class Datasets:
    def __init__(self, file: str, storage_for: Callable[[str], Storage] = lambda path: Storage()) -> None:
        self.file, self.storage_for = file, storage_for
        self.records: list[Record] = []
        self.payloads: dict[int, Payload] = {}  # of each record that is not a link
        self.codecs: dict[int, Codec] = {}
        self._owners: dict[Hashable, int] = {}
        self._alive: list[object] = []

    def keep_alive(self, value: object) -> None:
        """Keep the id or address of `value` from being used again while ties are being found."""
        self._alive.append(value)

    def path_for(self, path: Path) -> str:
        return extra_path(len(self.records)) if path is None else path or BARE_VALUE

    def link(self, path: str, identity: Hashable) -> int | None:
        """Tie a new record to the earlier one of this identity. If there is none, the next record gets it."""
        index = len(self.records)
        owner = self._owners.setdefault(identity, index)
        if owner == index:
            return None
        self.records.append(self.records[owner].linked_as(path, owner))
        return index

    def add(self, record: Record, payload: Payload | None, codec: Codec | None = None) -> int:
        index = len(self.records)
        self.records.append(record)
        if payload is not None:
            self.payloads[index] = payload
        if codec is not None and record.compression:
            self.codecs[index] = codec
        return index

    def add_like(
        self, like: Record, path: Path, identity: Hashable, payload: Payload, codec: Codec | None = None
    ) -> int:
        """Add another tree's record under a new path. Those with an equal `identity` are tied."""
        path = self.path_for(path)
        return self.link(path, identity) or self.add(like.linked_as(path, None), payload, codec)

    def add_array(self, array: np.ndarray, shape: tuple[int, ...], path: Path, original: object = None) -> int:
        """Add the elements of an array of a plain numeric type. Arrays made from one `original` are tied."""
        path = self.path_for(path)
        storage = self.storage_for(path)
        self.keep_alive(original)
        if original is not None and (index := self.link(path, (id(original), storage.block_bytes, storage.codec))):
            return index
        return self.add(storage.applied_to(Record(path, array.dtype.name, shape)), array_payload(array), storage.codec)

    def add_bytes(self, data: bytes, path: Path) -> int:
        path = self.path_for(path)
        storage = self.storage_for(path)
        return self.add(storage.applied_to(Record(path, "uint8", (len(data),))), BytesPayload(data), storage.codec)

    def forget_from(self, first: int) -> None:
        del self.records[first:]
        self.payloads = {index: payload for index, payload in self.payloads.items() if index < first}
        self.codecs = {index: codec for index, codec in self.codecs.items() if index < first}
        self._owners = {identity: index for identity, index in self._owners.items() if index < first}
