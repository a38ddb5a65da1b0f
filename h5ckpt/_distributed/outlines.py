"""One rank's tree, encoded and taken apart for the ranks to compare."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from h5ckpt._errors import UnsupportedTypeError
from h5ckpt._format.blocks import checksum
from h5ckpt._format.nodes import DICT_TYPES, Node, Path, Tagged, join, names_for, rewritten, tagged_in
from h5ckpt._format.spec import Record
from h5ckpt._restore.app_state import AppState, PerRank, RNGState, namer
from h5ckpt._tensors import private
from h5ckpt._tensors.datasets import TensorDatasets
from h5ckpt._tensors.raw import DTYPE_NAMES, storage_key
from h5ckpt._tensors.to_nodes import TorchEncoder
from h5ckpt._tensors.wrappers import Corner, is_sharded, local_optimizer, local_parts, parts_of, plain_optimizer
from h5ckpt._tree.classes import is_stateful

# Takes a rank's tree apart into its structure and its leaves, which are what ranks compare.


_CONTAINERS = frozenset(
    [*DICT_TYPES, "list", "tuple", "deque", "named_tuple", "dataclass", "namespace", "simple_namespace"]
)
_PLAIN_TENSOR = frozenset(["type", "dataset", "same_as", "parameter", "requires_grad"])
_NESTING = frozenset([dict, list])
_STATISTIC_NAME = re.compile(r"(^|[./])(running_mean|running_var|num_batches_tracked)$")
# The members of a node that hold other nodes.
LISTS_OF_NODES, SINGLE_NODES = ("values", "items"), ("attributes", "value", "context")


@dataclass
class Roles:
    """What the objects at some paths were, which their state dicts do not show."""

    stateful: set[str] = field(default_factory=set)
    buffers: set[str] = field(default_factory=set)
    partitioned: set[str] = field(default_factory=set)  # ZeRO's state, whose parts make up one whole

    def is_essential(self, path: Path, has_tensors: bool) -> bool:
        """Return whether rank 0's value here cannot stand for another rank's. DDP lets it, for buffers."""
        if path is None:
            return has_tensors
        if path in self.buffers or is_running_statistic(path):
            return False
        return has_tensors or any(f"{path}/".startswith(f"{owner}/" if owner else "") for owner in self.stateful)


def is_running_statistic(path: str) -> bool:
    return _STATISTIC_NAME.search(path) is not None


class Outline(NamedTuple):
    """What a rank has in common with others. Most ranks have equal ones."""

    tree: Node
    records: dict[int, Record]  # those that the tree refers to
    sharded: frozenset[int]
    roles: Roles


def taken_apart(tree: Node, sharded: Collection[int]) -> tuple[Any, list[Node]]:
    """Return the tree with each leaf replaced by its number, and the leaves.

    A leaf is a tensor, a plain value, a list of plain values, or an object that can only be rebuilt whole.
    """
    leaves: list[Node] = []

    def visit(node: Any) -> Any:
        if type(node) is list and not _NESTING.isdisjoint(map(type, node)):
            return list(map(visit, node))
        if type(node) is dict and not node.keys() <= _PLAIN_TENSOR and _is_container(node, sharded):
            inner = {name: list(map(visit, node[name])) for name in LISTS_OF_NODES if name in node}
            inner.update({name: visit(node[name]) for name in SINGLE_NODES if name in node})
            if node.get("type") == "dict" and "params" in node["keys"]:  # ranks with other parameters are unalike
                inner["params"] = node["values"][node["keys"].index("params")]
            return {**node, **inner}
        leaves.append(node)
        return len(leaves) - 1

    return visit(tree), leaves


def _is_container(node: Any, sharded: Collection[int]) -> bool:
    if "dataset" in node or node.get("type") == "per_rank":
        return False
    if node.get("type", "dict") in _CONTAINERS:  # attributes have no type
        return "keys" in node or not _NESTING.isdisjoint(map(type, node["items"]))
    return any(inner.get("type") == "per_rank" or inner.get("dataset") in sharded for inner in tagged_in(node))


def leaf_hashes(leaves: list[Node], contents: Mapping[int, object]) -> bytes:
    """Return 8 bytes for each leaf. `contents` has a value for each record, which is equal where their contents are."""

    def with_content(node: Tagged) -> Any:
        if "dataset" not in node:
            return node
        others = [pair for pair in node.items() if pair[0] not in _PLAIN_TENSOR]
        return node.get("type"), contents[node["dataset"]], others

    texts = (ascii(rewritten(leaf, with_content) if type(leaf) in _NESTING else leaf) for leaf in leaves)
    return np.array([checksum(text.encode()) for text in texts], np.uint64).tobytes()


# The ordinary encoder, with a hook for the leaves that are sharded or kept per rank.


class Part(NamedTuple):
    """A box of a sharded tensor that this rank holds, as one of its own records."""

    corner: Corner
    sizes: tuple[int, ...]
    record: int


@dataclass
class LocalState:
    """What only this rank has of the tree."""

    parts: dict[int, list[Part]] = field(default_factory=dict)  # of the record of each whole sharded tensor
    values: dict[str, Node] = field(default_factory=dict)  # of each `PerRank`, by its path
    stateful: dict[str, Any] = field(default_factory=dict)  # the objects whose state dicts are in the tree

    def roles(self) -> Roles:
        roles, objects = Roles(), list(self.stateful.items())
        for path, value in objects:
            if isinstance(value, AppState):
                objects += [(join(path, names_for([name])[0]), part) for name, part in parts_of(value).items()]
            elif is_stateful(value):
                roles.stateful.add(path)
                if isinstance(value, torch.nn.Module):
                    names = [name for name, _ in value.named_buffers(remove_duplicate=False)]
                    keys = {*names, *map(namer(value), names)} if names else ()
                    roles.buffers.update(join(path, names_for([key])[0]) for key in keys)
                elif local_optimizer(plain_optimizer(value)) is not None:
                    roles.partitioned.add(join(path, "state"))
        return roles


def parts_to_save(tensor: Any, file: str, where: str) -> dict[Corner, torch.Tensor]:
    if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
        raise UnsupportedTypeError(
            f"{file}: {where} is a DTensor with a pending reduction, so no rank holds its values. "
            "Redistribute it to Replicate or Shard first."
        )
    return local_parts(tensor)


class ShardEncoder(TorchEncoder):
    _needs_whole_states = False  # the trees of the ranks are merged

    def __init__(self, local: LocalState, datasets: TensorDatasets, *, allow_pickle: bool) -> None:
        super().__init__(datasets, allow_pickle=allow_pickle)
        self._local, self._is_in_per_rank = local, False

    def _unregistered(self, value: Any, path: Path) -> Node:
        if not isinstance(value, PerRank | RNGState) or self._is_in_per_rank:
            return super()._unregistered(value, path)
        if path is None:
            raise UnsupportedTypeError(
                f"{self._file}: {self._describe(path)} is kept per rank, and so needs a name. Make it a member."
            )
        self._is_in_per_rank = True
        try:
            self._local.values[path] = self.encode(value.state_dict(), path or "value")
        finally:
            self._is_in_per_rank = False
        return {"type": "per_rank", "name": path}

    def _stateful(self, value: Any, state: Any, path: Path) -> Node:
        if path is not None and not self._is_in_per_rank:
            self._local.stateful[path] = value
        return super()._stateful(value, state, path)

    def _in_parts(self, tensor: torch.Tensor, path: Path) -> Tagged | None:
        if self._is_in_per_rank or not is_sharded(tensor):
            return super()._in_parts(tensor, path)
        datasets, local, shape = self._datasets, private.local_tensor(tensor), tuple(tensor.shape)
        parts, path = parts_to_save(tensor, self._file, self._describe(path)), datasets.path_for(path)
        storage = datasets.storage_for(path)
        dtype = DTYPE_NAMES[datasets.saved_dtype(tensor.dtype, shape, path, storage)]
        storage = storage._replace(dtype=None if dtype == DTYPE_NAMES[tensor.dtype] else dtype)
        datasets.keep_alive(tensor)
        # By storage, as an empty part has no address and every rank must find the same ties.
        held = id(tensor) if local is tensor else (storage_key(local), local.storage_offset(), local.stride())
        index = datasets.link(path, (held, shape, tensor.dtype, getattr(tensor, "placements", None), storage))
        if index is None:
            index = datasets.add(
                Record(path, dtype, shape, str(tensor.device), cast_from=storage.dtype and DTYPE_NAMES[tensor.dtype]),
                None,
            )
            self._local.parts[index] = [
                Part(corner, tuple(part.shape), datasets.add_tensor(part, f"{path}@{corner}", storage))
                for corner, part in parts.items()
            ]
        return self._tensor_node(index, tensor)
