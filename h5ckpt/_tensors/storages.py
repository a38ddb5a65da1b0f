"""The datasets of a torch-compatible file, in which each storage is stored once, whole and as it lies in memory.

A tensor that is all of its storage, in C order, is the dataset that holds it. Any other is a view of that one, or of
a flat record that has no place in the tree.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from h5ckpt._format.blocks import c_strides
from h5ckpt._format.nodes import Path, Tagged, storage_path
from h5ckpt._format.spec import MAX_GROWTH_BY_VIEWS, Record, owner_of
from h5ckpt._tensors.datasets import Branch, Known, Leaves, TensorDatasets
from h5ckpt._tensors.lazy import LazyTensor, saved_strides
from h5ckpt._tensors.payloads import Form, TensorPayload, lazy_payload
from h5ckpt._tensors.raw import DTYPE_NAMES
from h5ckpt._tensors.to_nodes import flat_tensor
from h5ckpt._tree.datasets import Payload, Storage

_DEVICES_WITHOUT_STORAGE = "xla", "maia", "mtia"


def geometry_of(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class StorageDatasets(TensorDatasets):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._holders: dict[Hashable, int] = {}  # the record of each storage, by its address
        self._viewed_bytes = Counter[int]()
        self.inexact: set[int] = set()  # records that have a tensor's values, but not its storage and strides
        self.converted: set[int] = set()  # records that are cast, or come from a file, and so stand for the tensor
        self.casts: dict[Hashable, set[int]] = {}  # the records of each tensor in memory that is cast
        self.arrays: dict[int, int] = {}  # by the id of the array
        self.has_mixed_dtypes = False  # some storage is viewed as more than one

    def forget_from(self, first: int) -> None:
        super().forget_from(first)
        self._holders = {key: index for key, index in self._holders.items() if index < first}
        self.arrays = {key: index for key, index in self.arrays.items() if index < first}
        self.casts = {key: found for key, found in self.casts.items() if max(found) < first}
        self.inexact, self.converted = ({i for i in own if i < first} for own in (self.inexact, self.converted))

    def add_array(self, array: np.ndarray, shape: tuple[int, ...], path: Path, original: object = None) -> int:
        index = super().add_array(array, shape, path, original)
        self.arrays.setdefault(id(original), index)
        return index

    def holder_of(self, memory: torch.UntypedStorage, dtype: torch.dtype | None, first_user: str = "") -> int:
        """Return the record that holds a storage, which is added if there is none."""
        if (index := self._holders.get(key := self._key_of(memory))) is None:
            if not memory.data_ptr():
                raise self._without_memory(first_user or "a tensor")
            flat, storage = flat_tensor(memory, dtype), self.storage_for(first_user)
            payload = TensorPayload(flat, Form(flat, flat.dtype, storage.pinned_transfer), memory)
            index = self._holders[key] = self._add_flat(flat, flat.dtype, payload, first_user, str(flat.device))
        return index

    def has_holder(self, tensor: torch.Tensor) -> bool:
        return self._key_of(tensor.untyped_storage()) in self._holders

    def saved_dtype(self, dtype: torch.dtype, shape: tuple[int, ...], path: str, storage: Storage) -> torch.dtype:
        return dtype if 0 in shape else super().saved_dtype(dtype, shape, path, storage)

    def _key_of(self, memory: torch.UntypedStorage) -> Hashable:
        """Storages of different sizes may start at one address, as after `torch.from_numpy` of a slice."""
        index = self._holders.get(address := memory.data_ptr())
        return address if index is None or self.records[index].nbytes == memory.nbytes() else (address, memory.nbytes())

    def _add_flat(self, like: torch.Tensor, dtype: torch.dtype, payload: Payload, user: str, device: str | None) -> int:
        record = Record(storage_path(len(self.records), user), DTYPE_NAMES[dtype], (like.numel(),), device)
        return self.add(self.storage_for(user).applied_to(record), payload)

    def _add_in_memory(self, payload: TensorPayload, address: int, known: Known, storage: Storage) -> int:
        tensor, memory, record = payload.tensor, payload.storage, known.record
        assert memory is not None
        if tensor.dtype is not known.form.dtype:
            index = self._add_converted(tensor, (address, known.tie), known)
            self.casts.setdefault(geometry_of(tensor), set()).add(index)
            return index
        if (address, known.tie) in self._owners:
            return super()._add_in_memory(payload, address, known, storage)
        holder = self._holders.get(key := self._key_of(memory))
        room = MAX_GROWTH_BY_VIEWS * memory.nbytes() - (0 if holder is None else self._viewed_bytes[holder])
        has_sign_bits = tensor.is_conj() or tensor.is_neg()
        if has_sign_bits or tensor.device.type in _DEVICES_WITHOUT_STORAGE or record.nbytes > room:
            self.inexact.add(len(self.records))
        elif holder is None and record.nbytes == memory.nbytes() and tensor.stride() == c_strides(record.shape):
            self._holders[key] = len(self.records)
        else:
            holder = self.holder_of(memory, tensor.dtype, record.path)
            self._viewed_bytes[holder] += record.nbytes
            self.has_mixed_dtypes |= self.records[holder].dtype != record.dtype
            self._owners[address, known.tie] = len(self.records)
            return self.add(replace(record, view=(holder, int(tensor.storage_offset()), tensor.stride())), None)
        return super()._add_in_memory(payload, address, known, storage)

    def _add_lazy(self, tensor: LazyTensor, identity: Hashable, known: Known, storage: Storage) -> int:
        if not known.reach_bytes:
            return super()._add_lazy(tensor, identity, known, storage)
        return self._add_converted(tensor, identity, known)

    def _add_converted(self, tensor: torch.Tensor, identity: Hashable, known: Known) -> int:
        """It gets a storage of its own, in its memory format, as a copy of it would."""
        record, dtype = known.record, known.form.dtype
        if identity in self._owners:
            return self.link(record.path, identity) or 0
        source = tensor.detach().movedim(1, -1) if record.channels_last else tensor
        payload: Payload | None
        if type(source) is LazyTensor:
            payload = lazy_payload(source, dtype)
        else:
            form = Form(source, dtype, known.form.pinned_transfer) if record.channels_last else known.form
            payload = TensorPayload(source, form, source.untyped_storage())
        if strides := saved_strides(record.shape, record.channels_last):
            holder = self._add_flat(source, dtype, payload, record.path, record.device)
            record, payload = replace(record, view=(holder, 0, strides)), None
        self._owners[identity] = index = self.add(record, payload)
        self.converted.add(index)
        return index

    def note_branch(self, leaves: Leaves, path: str, first: int, fields: Tagged) -> None:
        """Only a branch of whole storages is taken as before."""
        records = range(first, len(self.records))
        owners = [owner_of(self.records, index) for index in records]
        if list(map(self._holders.get, leaves.addresses)) == owners:
            super().note_branch(leaves, path, first, fields)

    def _ties_as_before(self, branch: Branch, leaves: Leaves) -> bool:
        holders = map(self._holders.setdefault, leaves.addresses, branch.owners)
        return super()._ties_as_before(branch, leaves) and list(holders) == branch.owners

    def plain_branches(self) -> list[tuple[int, list[torch.Tensor]]]:
        """Return the first record and the tensors of each run of ordinary tensors that are whole storages."""
        return self._untied

    def other_tensors(self) -> Iterator[tuple[int, int, torch.Tensor]]:
        """Yield the record, its owner and the object, for each tensor of the tree that is in no such run."""
        return ((index, owner, tensor) for (_, owner), (index, tensor) in self._first_seen.items())
