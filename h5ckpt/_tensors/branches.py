"""Branches of a tree that hold only ordinary tensors, such as a state dict, and are encoded once for a whole run.

A later save checks that each tensor is still as it was, with loops that run in C, and then reuses nodes and records.
"""

import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch

from h5ckpt._format.codecs import Codec
from h5ckpt._format.nodes import Tagged
from h5ckpt._format.records import Record
from h5ckpt._tensors.payloads import Form
from h5ckpt._tensors.raw import ORDINARY_CLASSES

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
