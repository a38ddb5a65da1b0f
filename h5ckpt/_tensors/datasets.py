"""Adds tensors to the datasets of a tree being encoded, reusing what the last save worked out about them."""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from h5ckpt._errors import CheckpointError
from h5ckpt._format.nodes import Path
from h5ckpt._format.records import Record
from h5ckpt._stores.base import Store
from h5ckpt._tensors import private
from h5ckpt._tensors.lazy import LazyTensor
from h5ckpt._tensors.payloads import Form, TensorPayload, lazy_payload, stored_payload
from h5ckpt._tensors.raw import DTYPE_NAMES, TORCH_DTYPES, can_cast, dtype_of, is_channels_last, reach
from h5ckpt._tree.datasets import Datasets, Storage

# Optimizers count their steps in floats, and bfloat16 cannot count past 256.
_STEP_COUNT = re.compile(r"(^|[/._])steps?$")


def is_step_count(path: str, shape: tuple[int, ...]) -> bool:
    return shape in ((), (1,)) and _STEP_COUNT.search(path) is not None


class _Known(NamedTuple):
    # The others depend only on these two. The keys tell a tensor's kind of device, layout and sign bits at once.
    keys: int
    outline: Hashable
    record: Record
    form: Form
    tie: Hashable  # two tensors at one address are tied if this is equal; a frozenset keeps its hash
    reach_bytes: int


# What one save knows of the tensor at each path. It refers to no tensor.
Memo = dict[str, _Known]


class TensorDatasets(Datasets):
    def __init__(
        self, file: str, storage_for: Callable[[str], Storage] = lambda path: Storage(), earlier: Memo | None = None
    ) -> None:
        super().__init__(file, storage_for)
        self.memo: Memo = {}
        self._earlier = earlier or {}
        self._casting = True

    @contextmanager
    def without_casts(self) -> Iterator[None]:
        """For the inner tensors of types that depend on their exact dtypes, such as quantization scales."""
        casting, self._casting = self._casting, False
        try:
            yield
        finally:
            self._casting = casting

    def saved_dtype(self, dtype: torch.dtype, shape: tuple[int, ...], path: str, storage: Storage) -> torch.dtype:
        if storage.dtype is None or not self._casting or not can_cast(dtype) or is_step_count(path, shape):
            return dtype
        return TORCH_DTYPES[storage.dtype]

    def add_as_before(self, tensor: torch.Tensor, path: Path) -> int | None:
        """The quick way, for an ordinary tensor that is just like the one at this path in the last save."""
        if path is None or path not in self._earlier:
            return None
        keys, outline, record, form, tie, reach_bytes = self.memo[path] = self._earlier[path]
        storage = self.storage_for(path)
        if keys != private.dispatch_keys(tensor) or outline != self._outline(tensor, storage):
            return None
        memory, address = tensor.untyped_storage(), tensor.data_ptr()
        if not (address and 0 < reach_bytes <= memory.data_ptr() + memory.nbytes() - address):
            return None
        tied = self.link(path, (address, tie))
        return tied or self.add(record, TensorPayload(tensor, form, memory, address), storage.codec)

    def _outline(self, tensor: torch.Tensor, storage: Storage) -> Hashable:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), storage, self._casting

    def add_tensor(self, tensor: torch.Tensor, path: Path, storage: Storage | None = None) -> int:
        path = path or self.path_for(path)
        storage = storage or self.storage_for(path)
        if type(tensor) is LazyTensor and tensor._backing.resident is not None:
            tensor = tensor._promoted()
        elif private.is_zero_tensor(tensor):
            tensor = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
        known = self._earlier.get(path)
        if known is None or known[:2] != (private.dispatch_keys(tensor), self._outline(tensor, storage)):
            known = self._work_out(tensor, path, storage)
        self.memo[path] = known
        if type(tensor) is LazyTensor:
            self.keep_alive(tensor)
            identity = id(tensor._backing), tensor.storage_offset(), known.tie
            tied = self.link(path, identity) if known.reach_bytes else None
            return tied or self.add(known.record, lazy_payload(tensor, known.form.dtype), storage.codec)
        if not known.reach_bytes:
            return self.add(known.record, TensorPayload(tensor, known.form), storage.codec)
        try:
            memory, address = tensor.untyped_storage(), tensor.data_ptr()
            first = memory.data_ptr()
        except (NotImplementedError, RuntimeError):  # inside a torch.func transform
            raise self._without_memory(path) from None
        if not first or address - first + known.reach_bytes > memory.nbytes():
            raise self._without_memory(path)
        tied = self.link(path, (address, known.tie))
        return tied or self.add(known.record, TensorPayload(tensor, known.form, memory, address), storage.codec)

    def _work_out(self, tensor: torch.Tensor, path: str, storage: Storage) -> _Known:
        geometry = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()
        shape = tuple(tensor.shape)
        dtype = self.saved_dtype(tensor.dtype, shape, path, storage)
        record = Record(path, DTYPE_NAMES[dtype], shape, str(tensor.device), is_channels_last(tensor))
        return _Known(
            keys=private.dispatch_keys(tensor),
            outline=self._outline(tensor, storage),
            record=storage.applied_to(record),
            form=Form(tensor, dtype, storage.pinned_transfer, storage.frozen),
            tie=frozenset([(geometry, dtype, storage.block_bytes, storage.codec)]),
            reach_bytes=reach(tensor) * tensor.element_size() if record.nbytes else 0,
        )

    def _without_memory(self, path: str) -> CheckpointError:
        return CheckpointError(
            f"{self.file}: the storage of {path!r} has been freed, or never existed. Save a sharding "
            "wrapper's state_dict() rather than its parameters, and save outside torch.func transforms."
        )

    def add_stored(self, store: Store, index: int, path: Path, *, cast: bool) -> int:
        """Add a record of another file."""
        path, old = self.path_for(path), store.records[index]
        storage, dtype = self.storage_for(path), dtype_of(old, store.name)
        if cast and old.device is not None:
            dtype = self.saved_dtype(dtype, old.shape, path, storage)
        if tied := self.link(path, (store, store.owner(index), dtype)):
            return tied
        record = Record(path, DTYPE_NAMES[dtype], old.shape, old.device, old.channels_last)
        return self.add(storage.applied_to(record), stored_payload(store, index, 0, dtype), storage.codec)
