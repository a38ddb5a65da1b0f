"""Takes a rank's tree apart into its structure and its leaves, which are what ranks compare."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from h5ckpt._format.blocks import checksum
from h5ckpt._format.nodes import DICT_TYPES, Node, Path, Tagged, rewritten, tagged_in
from h5ckpt._format.records import Record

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
        return (
            node.get("type"),
            contents[node["dataset"]],
            [pair for pair in node.items() if pair[0] not in _PLAIN_TENSOR],
        )

    texts = (ascii(rewritten(leaf, with_content) if type(leaf) in _NESTING else leaf) for leaf in leaves)
    return np.array([checksum(text.encode()) for text in texts], np.uint64).tobytes()
