"""Collects the datasets of a tree being encoded: their records, payloads and ties."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from h5ckpt._errors import CheckpointError
from h5ckpt._format.blocks import DEFAULT_BLOCK_BYTES
from h5ckpt._format.codecs import Codec
from h5ckpt._format.names import BARE_VALUE, extra_path
from h5ckpt._format.records import Record
from h5ckpt._stores.base import Store
from h5ckpt._tensors.lazy import LazyTensor
from h5ckpt._tensors.payloads import ArrayPayload, BytesPayload, Payload, StoredPayload, payload_for
from h5ckpt._tensors.raw import DTYPE_NAMES, can_cast, dtype_of, is_channels_last, is_in_memory

# Below this, a chunk index and a filter list take more room than compression could save.
_COMPRESS_FROM_BYTES = 4096


@dataclass(frozen=True, eq=False)
class Storage:
    """How one dataset is to be stored."""

    dtype: torch.dtype | None = None
    block_bytes: int = DEFAULT_BLOCK_BYTES
    codec: Codec | None = None
    pinned_transfer: bool = True


class Datasets:
    """A path of None stands for a place that has no name in the tree: inside a key, an attribute or a context."""

    def __init__(self, file: str, storage_for: Callable[[str], Storage]) -> None:
        self.records: list[Record] = []
        self.payloads: dict[int, Payload] = {}
        self.codecs: dict[int, Codec] = {}
        self._file, self._storage_for = file, storage_for
        self._owners: dict[Hashable, int] = {}
        self._alive: list[object] = []
        self._device_names: dict[torch.device, str] = {}
        self._casting = True

    @contextmanager
    def without_casts(self) -> Iterator[None]:
        """For the inner tensors of types that depend on their exact dtypes, such as quantization scales."""
        casting, self._casting = self._casting, False
        try:
            yield
        finally:
            self._casting = casting

    def keep_alive(self, value: object) -> None:
        """Keep the id or address of `value` from being used again while ties are being found."""
        self._alive.append(value)

    def _path(self, path: str | None) -> str:
        return extra_path(len(self.records)) if path is None else path or BARE_VALUE

    def _link(self, path: str, identity: Hashable) -> bool:
        owner = self._owners.setdefault(identity, len(self.records))
        if owner != len(self.records):
            self.records.append(self.records[owner].linked_as(path, owner))
            return True
        return False

    def _add(self, record: Record, payload: Payload, storage: Storage) -> None:
        index = len(self.records)
        record.cut_into_blocks(storage.block_bytes)
        if storage.codec is not None and record.nbytes >= _COMPRESS_FROM_BYTES:
            record.compression, self.codecs[index] = storage.codec.name, storage.codec
        self.records.append(record)
        self.payloads[index] = payload

    def add_tensor(self, tensor: torch.Tensor, path: str | None) -> int:
        path = self._path(path)
        storage, dtype, shape = self._storage_for(path), tensor.dtype, tuple(tensor.shape)
        if storage.dtype is not None and self._casting and can_cast(dtype):
            dtype = storage.dtype
        device = tensor.device
        if tensor._is_zerotensor():  # autograd makes these, without memory
            tensor = torch.zeros((), dtype=tensor.dtype, device=device).expand(shape)
        if 0 not in shape:
            identity = (self._address(tensor, path), device, shape, tensor.stride(), tensor.dtype)
            options = (tensor.is_conj(), tensor.is_neg(), dtype, storage.block_bytes, storage.codec)
            self.keep_alive(tensor)
            if self._link(path, identity + options):
                return len(self.records) - 1
        if device not in self._device_names:
            self._device_names[device] = str(device)
        record = Record(path, DTYPE_NAMES[dtype], shape, self._device_names[device], is_channels_last(tensor))
        self._add(record, payload_for(tensor, dtype, storage.pinned_transfer), storage)
        return len(self.records) - 1

    def _address(self, tensor: torch.Tensor, path: str) -> Hashable:
        if isinstance(tensor, LazyTensor):
            if tensor._backing.resident is None:
                return id(tensor._backing), tensor.storage_offset()
        elif not is_in_memory(tensor):
            raise CheckpointError(
                f"{self._file}: the storage of {path!r} has been freed, or never existed. Save a sharding "
                "wrapper's state_dict() rather than its parameters, and save outside torch.func transforms."
            )
        return tensor.data_ptr()

    def add_stored(self, store: Store, index: int, path: str | None, *, cast: bool) -> int:
        """Add a record of another file."""
        path, old = self._path(path), store.records[index]
        storage, dtype = self._storage_for(path), dtype_of(old, store.name)
        if storage.dtype is not None and cast and old.device is not None and can_cast(dtype):
            dtype = storage.dtype
        if not self._link(path, (store, store.owner(index), dtype)):
            record = Record(path, DTYPE_NAMES[dtype], old.shape, old.device, old.channels_last)
            self._add(record, StoredPayload(store, index, 0, dtype), storage)
        return len(self.records) - 1

    def add_array(self, array: np.ndarray, path: str | None, original: object = None) -> int:
        """Add an array of a plain numeric type. Arrays made from one `original` are tied."""
        path = self._path(path)
        storage = self._storage_for(path)
        self.keep_alive(original)
        if original is None or not self._link(path, (id(original), storage.block_bytes, storage.codec)):
            self._add(Record(path, array.dtype.name, array.shape), ArrayPayload(array), storage)
        return len(self.records) - 1

    def add_bytes(self, data: bytes, path: str | None) -> int:
        path = self._path(path)
        self._add(Record(path, "uint8", (len(data),)), BytesPayload(data), self._storage_for(path))
        return len(self.records) - 1
