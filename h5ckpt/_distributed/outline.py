"""Splits a nested state into the flat items that DCP plans, and an outline that puts them together again."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from h5ckpt._distributed.parts import is_chunkable
from h5ckpt._errors import CheckpointError
from h5ckpt._format.manifest import MAX_DEPTH, too_deep
from h5ckpt._format.names import join
from h5ckpt._state.app import AppState
from h5ckpt._state.per_rank import PerRank, RNGState
from h5ckpt._tensors.lazy import LazyTensor
from h5ckpt._tensors.shards import is_sharded
from h5ckpt._tree import registry
from h5ckpt._tree.classes import is_stateful


@dataclass(frozen=True)
class Slot:
    """Where an item goes in the outline."""

    name: str
    tied_to: str | None = None
    per_rank: bool = False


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

    def take(self, value: Any, path: str = "", depth: int = 0) -> Any:
        """Move the leaves of `value` here, and give its outline."""
        if depth >= MAX_DEPTH - 2:
            raise too_deep(self.file, path)
        if isinstance(value, PerRank | RNGState):
            name = self._name(path)
            self.values[per_rank_name(name, self.rank)] = value.state_dict()
            return Slot(name, per_rank=True)
        if is_chunkable(value):
            return self._take_tensor(value, path)
        if is_stateful(value) and type(value) not in registry.by_class:
            return self.take(value._parts() if isinstance(value, AppState) else value.state_dict(), path, depth + 1)
        # Dicts always, so that keys which only some ranks have are all kept.
        if type(value) in (dict, OrderedDict) or (isinstance(value, Mapping) and _needs_planning(value, depth)):
            members = {key: self.take(member, join(path, str(key)), depth + 1) for key, member in value.items()}
            return _like(value, members)
        if type(value) in (list, tuple) and _needs_planning(value, depth):
            return type(value)(
                self.take(member, join(path, str(place)), depth + 1) for place, member in enumerate(value)
            )
        name = self._name(path)
        self.values[name] = value
        return Slot(name)

    def _name(self, path: str) -> str:
        name = (path.replace("/", ".") or "value").encode(errors="backslashreplace").decode()
        while name in self.paths:
            name += "~"
        self.paths[name] = path
        return name

    def _take_tensor(self, tensor: Any, path: str) -> Slot:
        name = self._name(path)
        local = getattr(tensor, "_local_tensor", tensor)
        if tensor.numel() and not is_sharded(local):
            # By storage rather than address, which all empty shards have in common.
            storage = id(local._backing) if isinstance(local, LazyTensor) else local.untyped_storage()._cdata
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
                return Slot(name, tied_to=owner)
        self.tensors[name] = tensor
        return Slot(name)


def _needs_planning(container: Any, depth: int) -> bool:
    if depth >= MAX_DEPTH:
        return False  # then saving it whole says what is wrong
    for member in container.values() if isinstance(container, Mapping) else container:
        if isinstance(member, int | float | str):
            continue
        if is_chunkable(member) or is_stateful(member):
            return True
        if (isinstance(member, Mapping) or type(member) in (list, tuple)) and _needs_planning(member, depth + 1):
            return True
    return False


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
    if (
        isinstance(first, Slot)
        and isinstance(second, Slot)
        and (first.name, first.per_rank) == (second.name, second.per_rank)
    ):
        return first if first.tied_to == second.tied_to else Slot(first.name)
    raise CheckpointError(f"{file}: {path!r} has different structures on different ranks. Wrap it in PerRank.")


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
