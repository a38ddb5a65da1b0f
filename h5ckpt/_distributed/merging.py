"""Combines the trees of the ranks into one. They differ when each rank holds a stage of a pipeline."""

import functools
import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from h5ckpt._distributed.index import own_values_node, whole_path
from h5ckpt._errors import CheckpointError
from h5ckpt._format.names import join, names_for
from h5ckpt._format.nodes import (
    DICT_TYPES,
    Node,
    Path,
    Tagged,
    datasets_in,
    relocated,
    rewritten,
    tagged_in,
    type_of,
)
from h5ckpt._format.records import Record

_INNER_NODES = ("value", "context")
_NOT_OF_THE_SHELL = {"dataset", "same_as", "keys", "values", "items", "attributes", "parameter", "requires_grad"}
_ALWAYS_UNITED = ("dict", "ordered_dict")
_HOLDING_NODES = frozenset(["values", "items", "attributes", *_INNER_NODES])
_STATISTIC_NAME = re.compile(r"(^|[./])(running_mean|running_var|num_batches_tracked)$")


class Outline(NamedTuple):
    """What a rank has in common with others. Most ranks have equal ones."""

    tree: Node
    records: dict[int, Record]  # those that the tree refers to, and the records that they are tied to
    sharded: frozenset[int]
    metadata: Node = None


class WholeTensor(NamedTuple):
    """A dataset of the merged tree."""

    path: Path
    name: str  # in the index, even if it has no path
    record: Record
    is_sharded: bool
    sources: frozenset[tuple[int, int]]  # each outline that has it, and the number of its record there


class Merged(NamedTuple):
    tree: Node  # its datasets are numbers in `tensors`
    tensors: list[WholeTensor]
    differing: list[str]  # the paths of plain values


def merge(file: str, outlines: Sequence[Outline], ranks_by_outline: Sequence[Sequence[int]]) -> Merged:
    merger, tensors, world_size = _Merger(file, outlines), list[WholeTensor](), sum(map(len, ranks_by_outline))

    def add(number: int, path: Path) -> int:
        twins, sources = (number, *merger.twins.get(number, ())), []
        for twin in twins:
            outline, link = bisect_right(merger.offsets, twin) - 1, merger.records[twin].link
            sources.append((outline, twin - merger.offsets[outline] if link is None else link))
        name, is_sharded = whole_path(len(tensors), path), not merger.sharded.isdisjoint(twins)
        tensors.append(WholeTensor(path, name, merger.records[number], is_sharded, frozenset(sources)))
        return len(tensors) - 1

    @functools.cache
    def per_rank_names(number: int) -> set[str]:
        return {node["name"] for node in tagged_in(outlines[number].tree) if node.get("type") == "per_rank"}

    def with_ranks(node: Tagged, path: Path) -> Node:
        if node.get("type") != "per_rank":
            return node
        for number, ranks in enumerate(ranks_by_outline if len(outlines) > 1 else ()):
            if node["name"] not in per_rank_names(number):
                raise CheckpointError(f"{file}: rank {ranks[0]} has no {path!r}. Give every rank its PerRank.")
        return own_values_node(node["name"], path or "", world_size)

    return Merged(relocated(merger.tree, add, "", with_ranks), tensors, merger.differing)


def differing_values(file: str, first: Outline, second: Outline) -> list[str]:
    return _Merger(file, [first, second]).differing


def skeleton(node: Any) -> Any:
    """Give a tree without its plain values. Ranks with equal skeletons and records are merged alike."""
    if type(node) is list:
        return None if {dict, list}.isdisjoint(map(type, node)) else list(map(skeleton, node))
    if type(node) is not dict:
        return None
    if _HOLDING_NODES.isdisjoint(node):
        return node
    return {name: skeleton(value) if name in _HOLDING_NODES else value for name, value in node.items()}


def is_running_statistic(path: str) -> bool:
    """A state dict does not tell buffers from parameters, so only those of torch's norm layers are known."""
    return _STATISTIC_NAME.search(path) is not None


class _Merger:
    """Numbers the datasets of all outlines in one series, in which those of outline `n` start at `offsets[n]`."""

    def __init__(self, file: str, outlines: Sequence[Outline]) -> None:
        self._file = file
        self.offsets = list(accumulate((max(outline.records, default=-1) + 1 for outline in outlines), initial=0))
        self.records: dict[int, Record] = {}
        self.twins: dict[int, list[int]] = {}  # of a dataset in the merged tree, those at its place in other outlines
        self.differing: list[str] = []
        self.sharded: set[int] = set()
        for offset, outline in zip(self.offsets, outlines, strict=False):
            self.records.update((offset + index, record) for index, record in outline.records.items())
            self.sharded.update(offset + index for index in outline.sharded)
        self.tree = outlines[0].tree
        for offset, outline in zip(self.offsets[1:], outlines[1:], strict=False):
            self.tree = self._merged(self.tree, _shifted(outline.tree, offset), "", is_exposed=True)
            self._merged(outlines[0].metadata, outline.metadata, "metadata", is_exposed=False)

    def _merged(self, first: Node, second: Node, path: str, is_exposed: bool) -> Node:
        """A tensor `is_exposed` if only plain containers hold it, rather than a value that one rank can save whole."""
        if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
            return self._paired(first, second, None, path, is_exposed)
        if isinstance(first, dict) and isinstance(second, dict) and self._are_alike(first, second):
            return self._merged_tagged(first, second, path, is_exposed)
        if type(first) is type(second) and first == second:
            return first
        inside = [*tagged_in(first), *tagged_in(second)]
        by_rank = any(node.get("type") == "per_rank" or node.get("dataset") in self.sharded for node in inside)
        if by_rank or (is_exposed and any(map(_exposes_tensor, (first, second)))):
            raise CheckpointError(
                f"{self._file}: {path!r} differs in structure, shape or dtype between ranks. Wrap it in PerRank."
            )
        self.differing.append(path)
        return first

    def _are_alike(self, first: Tagged, second: Tagged) -> bool:
        if _shell(first) != _shell(second) or ("dataset" in first) != ("dataset" in second):
            return False
        if "dataset" in first:
            ours, theirs = self.records[first["dataset"]], self.records[second["dataset"]]
            return (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if "items" in first:
            in_order = first["type"] not in ("set", "frozenset")
            return len(first["items"]) == len(second["items"]) if in_order else first["items"] == second["items"]
        return first.get("keys") == second.get("keys") or _can_unite(first, second)

    def _merged_tagged(self, first: Tagged, second: Tagged, path: str, is_exposed: bool) -> Tagged:
        node: Any = first.copy()
        is_exposed = is_exposed and first.get("type") in (*DICT_TYPES, "tuple")
        if "dataset" in first:
            self.twins.setdefault(first["dataset"], []).append(second["dataset"])
        if "items" in first:
            node["items"] = self._paired(first["items"], second["items"], None, path, is_exposed)
        if "keys" in first:
            node["keys"], node["values"] = self._united(first, second, path, is_exposed)
        for name in _INNER_NODES:
            if name in first:
                node[name] = self._merged(node[name], second.get(name), path, is_exposed=False)  # type: ignore[arg-type]
        if "attributes" in first and "attributes" in second:  # such as the versions of each stage's modules
            keys, values = self._united(first["attributes"], second["attributes"], path, is_exposed=False)
            node["attributes"] = {"keys": keys, "values": values}
        return node

    def _paired(
        self, first: list[Node], second: list[Node], keys: list[Node] | None, path: str, is_exposed: bool
    ) -> list[Node]:
        if keys is None and {dict, list}.isdisjoint(map(type, [*first, *second])):
            self.differing += [path] * (first != second)
            return first
        names = map(str, range(len(first))) if keys is None else names_for(keys)
        return [
            self._merged(ours, theirs, join(path, name), is_exposed)
            for name, ours, theirs in zip(names, first, second, strict=True)
        ]

    def _united(self, first: Tagged, second: Tagged, path: str, is_exposed: bool) -> tuple[list[Node], list[Node]]:
        keys, values = first["keys"].copy(), first["values"].copy()
        places, names = {json.dumps(key): place for place, key in enumerate(keys)}, names_for(keys)
        for key, value in zip(second["keys"], second["values"], strict=True):
            if (place := places.get(json.dumps(key))) is None:
                keys.append(key)
                values.append(value)
            else:
                values[place] = self._merged(values[place], value, join(path, names[place]), is_exposed)
        return keys, values


def _shifted(tree: Node, offset: int) -> Node:
    def shift(node: Tagged) -> Node:
        if "dataset" in node:
            node["dataset"] += offset
        if "same_as" in node:
            node["same_as"] += offset
        return node

    return rewritten(tree, shift)


def _shell(node: Tagged) -> dict[str, object]:
    shell = {name: value for name, value in node.items() if name not in _NOT_OF_THE_SHELL and name not in _INNER_NODES}
    return {**shell, "type": "dict"} if node.get("type") in _ALWAYS_UNITED else shell


def _can_unite(first: Tagged, second: Tagged) -> bool:
    """Two counters with different keys are two different values, and not two parts of one."""
    return first["type"] in _ALWAYS_UNITED or (first["type"] in DICT_TYPES and bool(datasets_in([first, second])))


def _exposes_tensor(node: Node) -> bool:
    if type_of(node) in ("list", "tuple", *DICT_TYPES):
        members = node if isinstance(node, list) else node.get("values") or node.get("items") or []  # type: ignore[union-attr]
        return any(map(_exposes_tensor, members))
    return type_of(node) == "tensor"
