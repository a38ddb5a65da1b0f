"""The datasets of a tree's tensors, with what the last save worked out about them."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from h5ckpt._errors import CheckpointError
from h5ckpt._format.blocks import c_strides
from h5ckpt._format.codecs import Codec
from h5ckpt._format.nodes import Path, Tagged, storage_path
from h5ckpt._format.spec import MAX_GROWTH_BY_VIEWS, Record, owner_of
from h5ckpt._storage.records import RecordStore
from h5ckpt._tensors import private
from h5ckpt._tensors.lazy import LazyTensor, saved_strides
from h5ckpt._tensors.payloads import Form, TensorPayload, lazy_payload, stored_payload
from h5ckpt._tensors.raw import (
    DTYPE_NAMES,
    ORDINARY_CLASSES,
    TORCH_DTYPES,
    can_cast,
    dtype_of,
    flat_tensor,
    is_channels_last,
    is_strided,
    reach,
)
from h5ckpt._tree.datasets import Datasets, Payload, Storage

# Branches of a tree that hold only ordinary tensors, such as a state dict, and are encoded once for a whole run.
#
# A later save checks that each tensor is still as it was, with loops that run in C, and then reuses nodes and records.


# All that a tensor's node and record depend on, but for ties.
_TRAITS: tuple[Any, ...] = (
    type,
    *map(operator.attrgetter, ("shape", "dtype", "device", "requires_grad")),
    *(torch.Tensor.stride, torch.Tensor.storage_offset, torch.Tensor.is_neg, torch.Tensor.is_conj),
)
_KEY_TYPES = frozenset([str, int])  # 1, 1.0 and True are equal, but are saved differently


class Leaves(NamedTuple):
    """The tensors of a branch as they are now."""

    outline: tuple[Any, ...]  # its keys, the options of the save, and the sizes of the storages, which can shrink
    tensors: list[torch.Tensor]
    storages: list[torch.UntypedStorage]
    addresses: list[int]

    def traits(self) -> list[list[Any]]:
        return [list(map(trait, self.tensors)) for trait in _TRAITS]


@dataclass
class Branch:
    """What one save knew of a branch. It refers to no tensor."""

    outline: tuple[Any, ...]
    traits: list[list[Any]]
    first: int  # its first record
    fields: Tagged
    known: dict[str, Any]  # of each tensor, by its path
    records: list[Record]
    ties: list[Hashable]
    forms: dict[int, Form]  # of the records that are tied to no other, as are `codecs`
    codecs: dict[int, Codec]
    owners: list[int]  # of each record: itself, or the one that it is tied to
    first_names: list[int]  # of each record: itself, or the earlier one that was the very same object
    # If no record is tied, where the tensors were in the last save, and the record that each identity stood for.
    addresses: list[int] = field(default_factory=list)
    identities: dict[Hashable, int] = field(default_factory=dict)

    def describes(self, leaves: Leaves) -> bool:
        pairs = zip(_TRAITS, self.traits, strict=True)
        are_alike = (all(map(operator.eq, map(trait, leaves.tensors), before)) for trait, before in pairs)
        return self.outline == leaves.outline and all(are_alike)


def leaves_of(mapping: Mapping[Any, Any], options: Hashable) -> Leaves | None:
    """Return None unless this is a mapping of plain tensors with memory, or a mapping of plain dicts of those."""
    tensors, lengths, inner_keys = list(mapping.values()), None, list[Any]()
    if tensors and type(tensors[0]) is dict:
        if set(map(type, tensors)) != {dict}:
            return None
        lengths, inner_keys = list(map(len, tensors)), list(chain.from_iterable(tensors))
        tensors = list(chain.from_iterable(map(dict.values, tensors)))
    if not tensors or type(tensors[0]) not in ORDINARY_CLASSES or set(map(type, tensors)).difference(ORDINARY_CLASSES):
        return None
    keys = [*mapping, *inner_keys]
    if not _KEY_TYPES.issuperset(map(type, keys)) or any(map(vars, tensors)):
        return None
    try:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        storages = list(map(torch.Tensor.untyped_storage, tensors))
    except (RuntimeError, NotImplementedError):  # sparse, or inside a torch.func transform
        return None
    sizes = list(map(torch.UntypedStorage.nbytes, storages))
    if not all(addresses) or any(map(operator.attrgetter("is_nested"), tensors)):
        return None
    return Leaves((options, keys, lengths, sizes), tensors, storages, addresses)


# Optimizers count their steps in floats, and bfloat16 cannot count past 256.
_STEP_COUNT = re.compile(r"(^|[/._])steps?$")


def is_step_count(path: str, shape: tuple[int, ...]) -> bool:
    return shape in ((), (1,)) and _STEP_COUNT.search(path) is not None


class Known(NamedTuple):
    # The others depend only on these two. The keys tell a tensor's kind of device, layout and sign bits at once.
    keys: int
    outline: Hashable
    record: Record
    form: Form
    tie: Hashable  # two tensors at one address are tied if this is equal; a frozenset keeps its hash
    reach_bytes: int


@dataclass
class Memo:
    """What one save has worked out, by path, for the next to reuse. It refers to no tensor."""

    tensors: dict[str, Known] = field(default_factory=dict)
    branches: dict[str, Branch] = field(default_factory=dict)
    attributes: dict[str, tuple[bytes, Tagged]] = field(default_factory=dict)  # of state dicts, with their nodes


class TensorDatasets(Datasets):
    def __init__(
        self,
        file: str,
        storage_for: Callable[[str], Storage] = lambda path: Storage(),
        earlier: Memo | None = None,
        rules: Hashable = None,
    ) -> None:
        """`rules` is equal for two saves only if their `storage_for` gives the same for every path."""
        super().__init__(file, storage_for)
        self.memo, self.earlier, self._rules = Memo(), earlier or Memo(), rules
        self._first_seen: dict[tuple[int, int], tuple[int, torch.Tensor]] = {}  # by the object's id and its owner
        self._untied: list[tuple[int, list[torch.Tensor]]] = []  # branches that are not in there yet, as few need it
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
        if path is None or path not in self.earlier.tensors:
            return None
        known = self.memo.tensors[path] = self.earlier.tensors[path]
        storage = self.storage_for(path)
        if known.keys != private.dispatch_keys(tensor) or known.outline != self._outline(tensor, storage):
            return None
        memory, address = tensor.untyped_storage(), tensor.data_ptr()
        if not (address and 0 < known.reach_bytes <= memory.data_ptr() + memory.nbytes() - address):
            return None
        return self._add_in_memory(TensorPayload(tensor, known.form, memory, address), address, known, storage)

    def _add_in_memory(self, payload: TensorPayload, address: int, known: Known, storage: Storage) -> int:
        return self.link(known.record.path, (address, known.tie)) or self.add(known.record, payload, storage.codec)

    def _add_lazy(self, tensor: LazyTensor, identity: Hashable, known: Known, storage: Storage) -> int:
        tied = self.link(known.record.path, identity) if known.reach_bytes else None
        return tied or self.add(known.record, lazy_payload(tensor, known.form.dtype), storage.codec)

    def leaves_of(self, mapping: Mapping[Any, Any]) -> Leaves | None:
        return leaves_of(mapping, (self._rules, self._casting))

    def note_branch(self, leaves: Leaves, path: str, first: int, fields: Tagged) -> None:
        """Call once these tensors have been added, from record `first` on."""
        records = self.records[first:]
        if not all(map(is_strided, leaves.tensors)) or not all(record.nbytes for record in records):
            return
        known = {record.path: self.memo.tensors[record.path] for record in records}
        numbers, entries = range(first, len(self.records)), list(known.values())
        owners = [number if own.link is None else own.link for number, own in zip(numbers, records, strict=True)]
        self.memo.branches[path] = Branch(
            leaves.outline,
            leaves.traits(),
            first,
            fields,
            known,
            records,
            [entry.tie for entry in entries],
            {number: entry.form for number, entry in zip(numbers, entries, strict=True) if number in self.payloads},
            {number: self.codecs[number] for number in numbers if number in self.codecs},
            owners,
            list(map(self.first_name_of, leaves.tensors, numbers)),
        )

    def add_branch_as_before(self, leaves: Leaves, path: str) -> Tagged | None:
        """Return the branch's nodes if it is just as it was in the last save, ties and all. Otherwise add nothing."""
        branch, first = self.earlier.branches.get(path), len(self.records)
        if branch is None or branch.first != first or not branch.describes(leaves):
            return None
        self.records += branch.records
        if not self._ties_as_before(branch, leaves):
            self.forget_from(first)
            return None
        columns: Any = leaves.tensors, leaves.storages, leaves.addresses
        if len(branch.forms) < len(branch.records):
            columns = ([column[number - first] for number in branch.forms] for column in columns)
        tensors, storages, addresses = columns
        payloads = map(TensorPayload, tensors, branch.forms.values(), storages, addresses)
        self.payloads.update(zip(branch.forms, payloads, strict=True))
        self.codecs.update(branch.codecs)
        self.memo.tensors.update(branch.known)
        self.memo.branches[path] = branch
        return branch.fields

    def _ties_as_before(self, branch: Branch, leaves: Leaves) -> bool:
        numbers = range(branch.first, len(self.records))
        if len(branch.forms) < len(numbers):
            owners = map(self._owners.setdefault, zip(leaves.addresses, branch.ties, strict=True), numbers)
            first_names = map(self.first_name_of, leaves.tensors, numbers)
            return list(owners) == branch.owners and list(first_names) == branch.first_names
        if leaves.addresses != branch.addresses:
            identities = zip(leaves.addresses, branch.ties, strict=True)
            branch.identities, branch.addresses = dict(zip(identities, numbers, strict=True)), leaves.addresses
        if len(branch.identities) < len(numbers) or not branch.identities.keys().isdisjoint(self._owners.keys()):
            return False
        self._owners.update(branch.identities)
        self._untied.append((branch.first, leaves.tensors))
        return True

    def first_name_of(self, tensor: torch.Tensor, index: int) -> int:
        """Return the first record that was made of the very object that this one was. It may be this one."""
        if (owner := self.records[index].link) is None:
            owner = index
        else:
            while self._untied:
                first, tensors = self._untied.pop()
                self._first_seen.update(((id(seen), at), (at, seen)) for at, seen in enumerate(tensors, first))
        return self._first_seen.setdefault((id(tensor), owner), (index, tensor))[0]

    def forget_from(self, first: int) -> None:
        super().forget_from(first)
        self._first_seen = {key: seen for key, seen in self._first_seen.items() if seen[0] < first}
        self._untied = [branch for branch in self._untied if branch[0] < first]

    def _outline(self, tensor: torch.Tensor, storage: Storage) -> Hashable:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), storage, self._casting

    def add_tensor(self, tensor: torch.Tensor, path: Path, storage: Storage | None = None) -> int:
        path = path or self.path_for(path)
        storage = storage or self.storage_for(path)
        if type(tensor) is LazyTensor and tensor._backing.resident is not None:
            tensor = tensor._promoted()
        elif private.is_zero_tensor(tensor):
            tensor = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
        known = self.earlier.tensors.get(path)
        if known is None or known[:2] != (private.dispatch_keys(tensor), self._outline(tensor, storage)):
            known = self._work_out(tensor, path, storage)
        self.memo.tensors[path] = known
        if type(tensor) is LazyTensor:
            self.keep_alive(tensor)
            return self._add_lazy(tensor, (id(tensor._backing), tensor.storage_offset(), known.tie), known, storage)
        if not known.reach_bytes:
            return self.add(known.record, TensorPayload(tensor, known.form), storage.codec)
        try:
            memory, address = tensor.untyped_storage(), tensor.data_ptr()
            first = memory.data_ptr()
        except (NotImplementedError, RuntimeError):  # inside a torch.func transform
            raise self._without_memory(path) from None
        if not first or address - first + known.reach_bytes > memory.nbytes():
            raise self._without_memory(path)
        return self._add_in_memory(TensorPayload(tensor, known.form, memory, address), address, known, storage)

    def _work_out(self, tensor: torch.Tensor, path: str, storage: Storage) -> Known:
        geometry = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()
        shape = tuple(tensor.shape)
        dtype = self.saved_dtype(tensor.dtype, shape, path, storage)
        record = Record(path, DTYPE_NAMES[dtype], shape, str(tensor.device), is_channels_last(tensor))
        record.cast_from = None if dtype is tensor.dtype else DTYPE_NAMES[tensor.dtype]
        return Known(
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

    def add_stored(self, store: RecordStore, index: int, path: Path, *, cast: bool) -> int:
        """Add a record of another file."""
        path, old = self.path_for(path), store.records[index]
        storage, dtype = self.storage_for(path), dtype_of(old, store.name)
        if cast and old.device is not None:
            dtype = self.saved_dtype(dtype, old.shape, path, storage)
        if tied := self.link(path, (store, store.owner(index), dtype)):
            return tied
        record = Record(path, DTYPE_NAMES[dtype], old.shape, old.device, old.channels_last)
        record.cast_from = old.cast_from or (None if record.dtype == old.dtype else old.dtype)
        return self.add(storage.applied_to(record), stored_payload(store, index, 0, dtype), storage.codec)


# The datasets of a torch-compatible file, in which each storage is stored once, whole and as it lies in memory.
#
# A tensor that is all of its storage, in C order, is the dataset that holds it. Any other is a view of that one, or of
# a flat record that has no place in the tree.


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
