"""Splits a nested state into the flat items that DCP plans, and an outline that puts them together again."""

import copy
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from h5ckpt._distributed.parts import is_chunkable
from h5ckpt._errors import CheckpointError, UnsupportedTypeError
from h5ckpt._format.manifest import MAX_DEPTH, too_deep
from h5ckpt._format.names import join
from h5ckpt._state.app import AppState
from h5ckpt._state.per_rank import PerRank, RNGState
from h5ckpt._tensors.lazy import LazyTensor
from h5ckpt._tensors.raw import storage_key
from h5ckpt._tensors.shards import is_sharded, local_tensor
from h5ckpt._tree import registry
from h5ckpt._tree.classes import is_stateful, members_of

_PLAIN_KEY = re.compile(r"[\w.-]+", re.ASCII)


@dataclass(frozen=True)
class Slot:
    """Where an item goes in the outline."""

    name: str
    tied_to: str | None = None
    per_rank: bool = False
    form: tuple[tuple[int, ...], str] | None = None  # a tensor's shape and dtype, which all ranks must agree on


@dataclass(frozen=True)
class Value:
    """Keeps DCP from looking inside something that is saved whole."""

    value: Any


def per_rank_name(name: str, rank: int) -> str:
    return f"{name}@rank{rank}"


@dataclass
class Items:
    file: str
    rank: int
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)  # the tensor path of each name
    _owners: dict[Hashable, str] = field(default_factory=dict)

    def take(self, value: Any, keys: tuple[Any, ...] = (), depth: int = 0) -> Any:
        """Move the leaves of `value` here, and give its outline."""
        if depth >= MAX_DEPTH - 2:
            raise too_deep(self.file, _path(keys))
        if isinstance(value, PerRank | RNGState):
            name = self._name(keys)
            self.values[per_rank_name(name, self.rank)] = value.state_dict()
            return Slot(name, per_rank=True)
        if is_chunkable(value):
            return self._take_tensor(value, self._name(keys))
        if is_stateful(value) and type(value) not in registry.by_class:
            return self.take(value._parts() if isinstance(value, AppState) else value.state_dict(), keys, depth + 1)
        # Dicts always, so that keys which only some ranks have are all kept.
        if type(value) in (dict, OrderedDict) or (isinstance(value, Mapping) and _holds(value, _is_planned)):
            return _like(value, {key: self.take(member, (*keys, key), depth + 1) for key, member in value.items()})
        if type(value) in (list, tuple) and _holds(value, _is_planned):
            return type(value)(self.take(member, (*keys, place), depth + 1) for place, member in enumerate(value))
        if _holds(value, _differs_by_rank):
            raise UnsupportedTypeError(
                f"{self.file}: {_path(keys)!r} is a {type(value).__name__}, which one rank saves whole, but holds "
                "state that differs from rank to rank. Keep DTensors, PerRank and RNGState in dicts, lists and tuples."
            )
        name = self._name(keys)
        self.values[name] = value
        return Slot(name)

    def _name(self, keys: tuple[Any, ...]) -> str:
        """Spell the keys so that no other keys, on any rank, are spelled the same."""
        name = "|".join(key if type(key) is str and _PLAIN_KEY.fullmatch(key) else f"<{key!a}>" for key in keys)
        self.paths[name] = _path(keys)
        return name

    def _take_tensor(self, tensor: Any, name: str) -> Slot:
        slot = Slot(name, form=(tuple(tensor.shape), str(tensor.dtype)))
        local = local_tensor(tensor)
        if tensor.numel() and not is_sharded(local):
            storage = id(local._backing) if isinstance(local, LazyTensor) else storage_key(local)
            geometry = (
                local.storage_offset(),
                local.stride(),
                tensor.shape,
                tensor.dtype,
                local.is_conj(),
                local.is_neg(),
            )
            owner = self._owners.setdefault((storage, *geometry, getattr(tensor, "placements", None)), name)
            if owner != name:
                return replace(slot, tied_to=owner)
        self.tensors[name] = tensor
        return slot


def _path(keys: tuple[Any, ...]) -> str:
    return "/".join(map(str, keys))


def _is_planned(value: Any) -> bool:
    return is_chunkable(value) or is_stateful(value)


def _differs_by_rank(value: Any) -> bool:
    return is_sharded(value) or isinstance(value, PerRank | RNGState)


def _holds(container: Any, wanted: Callable[[Any], bool], depth: int = 0) -> bool:
    if depth >= MAX_DEPTH:
        return False  # then saving it whole says what is wrong
    members = (member for member in (members_of(container) or {}).values() if not isinstance(member, int | float | str))
    return any(wanted(member) or _holds(member, wanted, depth + 1) for member in members)


def _like(original: Mapping[Any, Any], members: dict[Any, Any]) -> dict[Any, Any]:
    if type(original) is not OrderedDict:
        return members
    ordered = OrderedDict(members)
    if hasattr(original, "_metadata"):
        ordered._metadata = copy.deepcopy(original._metadata)  # type: ignore[attr-defined]
    return ordered


def snapshot_of(value: Any) -> Any:
    """Copy a value that the caller may change while it is being saved."""
    with suppress(Exception):  # what cannot be copied cannot be pickled either, and saving will say so
        return copy.deepcopy(value)
    if isinstance(value, Mapping):
        return _like(value, {key: snapshot_of(member) for key, member in value.items()})
    if type(value) in (list, tuple):
        return type(value)(map(snapshot_of, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value  # one that is not a leaf


def merged(first: Any, second: Any, file: str, path: str = "") -> Any:
    """Combine the outlines of two ranks. They differ when each holds a stage of a pipeline."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key, member in second.items():
            first[key] = merged(first[key], member, file, join(path, str(key))) if key in first else member
        return first
    if isinstance(first, list | tuple) and type(first) is type(second) and len(first) == len(second):
        pairs = enumerate(zip(first, second, strict=True))
        return type(first)(merged(*pair, file, join(path, str(place))) for place, pair in pairs)
    if isinstance(first, Slot) and isinstance(second, Slot) and replace(first, tied_to=second.tied_to) == second:
        return first if second.tied_to is not None else second
    raise CheckpointError(f"{file}: {path!r} differs in structure, shape or dtype between ranks. Wrap it in PerRank.")


def from_paths(paths: Mapping[str, tuple[str | int, ...]]) -> Any:
    """Build the outline that DCP's own flattening implies: strings are keys, and ints are positions in lists."""
    root: dict[Any, Any] = {}
    for name, steps in paths.items():
        node = root
        for step in steps[:-1]:
            node = node.setdefault(step, {})
        node[steps[-1]] = Slot(name)

    def with_lists(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node and all(type(key) is int for key in node):
            return [with_lists(node.get(place, {})) for place in range(max(node) + 1)]  # DCP drops empty dicts
        return {key: with_lists(member) for key, member in node.items()}

    return with_lists(root)


def map_leaves(tree: Any, change: Callable[[Any], Any], sequences: tuple[type, ...] = (list, tuple)) -> Any:
    if type(tree) in (dict, OrderedDict):
        return _like(tree, {key: map_leaves(member, change, sequences) for key, member in tree.items()})
    if type(tree) in sequences:
        return type(tree)(map_leaves(member, change, sequences) for member in tree)
    return change(tree)
