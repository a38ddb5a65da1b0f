"""Combines the trees of the ranks into the index of a sharded checkpoint."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from h5ckpt._distributed.outlines import LISTS_OF_NODES, SINGLE_NODES, Outline, Part, taken_apart
from h5ckpt._errors import CheckpointError
from h5ckpt._format.nodes import (
    BARE_VALUE,
    DICT_TYPES,
    Node,
    Path,
    Tagged,
    datasets_in,
    dict_node,
    extra_path,
    join,
    names_for,
    relocated,
    rewritten,
    type_of,
)
from h5ckpt._format.shards import ShardedTensor, covers_exactly
from h5ckpt._format.spec import Record, owner_of
from h5ckpt._restore.app_state import WITH_STATE

# What goes into the index of a sharded checkpoint: its whole tensors, and nodes for the values in ranks' files.


def chunk_key(name: str, corner: Sequence[int]) -> str:
    """Name a chunk in its rank's file. "|" stands for "/", which would be escaped."""
    return f"{name.replace('|', '||').replace('/', '|')}@{','.join(map(str, corner))}"


def chunk_node(record: Record, index: int) -> Tagged:
    if record.device is not None:
        return {"type": "tensor", "dataset": index}
    return {"type": "array", "dataset": index, "descr": record.dtype, "shape": list(record.shape)}


def rank_file_mark(save_id: str, rank: int) -> Tagged:
    return dict_node({"save": save_id, "rank": rank})


def value_node(rank: int, name: str, path: str) -> Tagged:
    return {"type": "rank_value", "rank": rank, "name": name, "path": path}


def own_values_node(name: str, path: str, world_size: int) -> Tagged:
    items: list[Node] = [
        {**value_node(rank, name, join(path, str(rank))), "per_rank": True} for rank in range(world_size)
    ]
    return {"type": "per_rank", "items": items}


def variants_node(items: list[Node], of_rank: list[int | None], is_essential: bool) -> Tagged:
    return {"type": "variants", "items": items, "of_rank": of_rank, "essential": is_essential}


def whole_path(number: int, path: Path) -> str:
    return extra_path(number) if path is None else path or BARE_VALUE


class IndexTensors(list[ShardedTensor]):
    def __init__(self, file: str) -> None:
        self.file = file
        self._first_by_tie: dict[Hashable, int] = {}

    def add(self, like: Record, path: Path, tie: Hashable) -> int:
        """Add a whole tensor, as yet without chunks. Those with an equal `tie` share the first one's."""
        number = len(self)
        link = None if (first := self._first_by_tie.setdefault(tie, number)) == number else first
        record = Record(whole_path(number, path), like.dtype, like.shape, like.device, like.channels_last, link=link)
        record.cast_from = like.cast_from
        record.cut_into_blocks()
        self.append(ShardedTensor(record, []))
        return number

    def check_chunks(self) -> None:
        for tensor in self:
            if tensor.record.link is None and not covers_exactly(tensor.record.shape, tensor.table()):
                raise self.does_not_add_up(tensor.record.path)

    def does_not_add_up(self, path: str) -> CheckpointError:
        return CheckpointError(
            f"{self.file}: the parts of {path!r} on the ranks do not make up one tensor. Save on every rank that "
            "holds a part; if it is a different tensor on each rank, wrap it in PerRank."
        )


# Combines the trees of the ranks into one. What is equal on several appears once, and what differs as variants.


_ALWAYS_UNITED = ("dict", "ordered_dict")
_NOT_OF_THE_SHELL = {"keys", "params", "parameters", *LISTS_OF_NODES, *SINGLE_NODES}

PartsByRank = Sequence[Mapping[int, list[Part]]]


class WholeTensor(NamedTuple):
    """A dataset of the merged tree."""

    path: Path
    record: Record
    is_sharded: bool
    sources: frozenset[tuple[int, int]]  # each outline that has it, and the number of its record there
    ranks: tuple[int, ...] | None = None  # if only some of those outlines' ranks are to write it


class Merged(NamedTuple):
    tree: Node  # its datasets are numbers in `tensors`
    tensors: list[WholeTensor]
    variants: dict[int, dict[str, int]]  # by rank, the name and number of each leaf that goes into its own file


class Alike:
    """Ranks that have one outline."""

    def __init__(self, outline: Outline, ranks: list[int], hashes: Mapping[int, bytes]) -> None:
        """`hashes` has those of each rank's leaves, or nothing if they are known to be equal."""
        self.outline, self.ranks = outline, ranks
        self.structure, self.leaves = taken_apart(outline.tree, outline.sharded)
        rows = [hashes[rank] for rank in ranks] if hashes else [bytes(8 * len(self.leaves))]
        self.hashes = np.frombuffer(b"".join(rows), np.uint64).reshape(len(rows), len(self.leaves))
        self.varies: list[bool] = (self.hashes != self.hashes[0]).any(0).tolist()

    def owner_of(self, leaf: int) -> int:
        """Return the record that has the bytes of a tensor."""
        return owner_of(self.outline.records, datasets_in(self.leaves[leaf])[0])

    def hashes_of(self, leaf: int) -> Iterable[tuple[int, int]]:
        return zip(self.ranks, self.hashes[:, leaf].tolist(), strict=True)


# What some outlines have at one place: the number of each, and its part of the structure.
_Sides = list[tuple[int, Any]]


def merge(file: str, groups: Sequence[Alike], parts: PartsByRank) -> Merged:
    """`groups` are in the order of their first ranks."""
    merger, tensors = _Merger(file, groups, parts), list[WholeTensor]()

    def add(number: int, path: Path) -> int:
        tensors.append(merger.wholes[number]._replace(path=path))
        return len(tensors) - 1

    def with_ranks(node: Tagged, path: Path) -> Node:
        return own_values_node(node["name"], path or "", len(parts)) if node.get("type") == "per_rank" else node

    tree = merger.merged([(number, group.structure) for number, group in enumerate(groups)], "")
    return Merged(relocated(tree, add, "", with_ranks), tensors, merger.variants)


def shared_records(outlines: Sequence[Outline], ranks: Sequence[list[int]], parts: PartsByRank) -> list[frozenset[int]]:
    """Return each rank's records that another may hold too, and that therefore need a digest."""
    places = list(map(_places_of_records, outlines))
    whole_holders, part_holders = Counter[Path](), Counter[Hashable]()
    boxes: list[list[tuple[Hashable, int]]] = [[] for _ in parts]
    for outline, alike, own in zip(outlines, ranks, places, strict=True):
        whole_holders.update(dict.fromkeys((place for place, index in own if index not in outline.sharded), len(alike)))
        sharded = [(place, index) for place, index in own if index in outline.sharded]
        for rank in alike:
            boxes[rank] = [
                ((at, *part[:2]), part.record) for at, index in sharded for part in parts[rank].get(index, ())
            ]
            part_holders.update({box for box, _ in boxes[rank]})
    shared = [frozenset[int]()] * len(parts)
    for outline, alike, own in zip(outlines, ranks, places, strict=True):
        wholes = frozenset(index for place, index in own if index not in outline.sharded and whole_holders[place] > 1)
        for rank in alike:
            shared[rank] = wholes.union(record for box, record in boxes[rank] if part_holders[box] > 1)
    return shared


def _places_of_records(outline: Outline) -> list[tuple[Path, int]]:
    """Return where each record is in the tree, with the record that has its bytes."""
    found: list[tuple[Path, int]] = []
    # An optimizer that numbers its parameters may have another number for the same one on another rank.
    renamed: dict[str, str] = {}

    def add(index: int, path: Path) -> int:
        found.append((path, owner_of(outline.records, index)))
        return index

    def note_names(node: Tagged, path: Path) -> Node:
        for number, name in enumerate(node.get("parameters") or () if path is not None else ()):
            renamed[join(path or "", f"state/{number}")] = f"{path}/state/{name}"
        return node

    relocated(outline.tree, add, "", note_names)
    cut = ((path or "").rpartition("/") for path, _ in found)
    return [
        (path and f"{renamed.get(entry, entry)}/{last}", at)
        for (path, at), (entry, _, last) in zip(found, cut, strict=True)
    ]


class _Merger:
    def __init__(self, file: str, groups: Sequence[Alike], parts: PartsByRank) -> None:
        self._file, self._groups, self._parts = file, groups, parts
        self.wholes: list[WholeTensor] = []
        self._numbers: dict[tuple[int, int], int] = {}  # among those, of an outline's record
        self.variants: dict[int, dict[str, int]] = defaultdict(dict)
        self._variant_count = 0

    def merged(self, sides: _Sides, path: Path) -> Node:
        if len(sides) > 1 and self._differ_in_order(sides):
            return self._unalike([[side] for side in sides], path)
        if len(sides) > 1:
            by_kind: dict[Hashable, _Sides] = defaultdict(list)
            for side in sides:
                by_kind[self._kind(*side)].append(side)
            if len(by_kind) > 1:
                return self._unalike(list(by_kind.values()), path)
        first = sides[0][1]
        if type(first) is int:
            return self._leaf(sides, path)
        return self._paired(sides, path) if type(first) is list else self._tagged(sides, path)

    def _differ_in_order(self, sides: _Sides) -> bool:
        """An OrderedDict of plain values, such as a cache, has its order as part of its value."""
        if not all(type(node) is dict and node.get("type") == "ordered_dict" for _, node in sides):
            return False
        orders = {tuple(map(repr, node["keys"])) for _, node in sides}
        is_plain = not any(self._holds_tensors(*side) for side in sides)
        return is_plain and len(orders) > 1 and len(set(map(frozenset, orders))) == 1

    def _kind(self, group: int, node: Any) -> Hashable:
        """Nodes of one kind can be merged member by member."""
        if type(node) is list:
            return len(node)
        if type(node) is int:
            leaf, outline = self._groups[group].leaves[node], self._groups[group].outline
            if type(leaf) is dict and leaf.get("dataset") in outline.sharded:
                return outline.records[leaf["dataset"]].dtype, outline.records[leaf["dataset"]].shape
            return type_of(leaf) == "per_rank" and "per_rank"
        shell = {name: value for name, value in node.items() if name not in _NOT_OF_THE_SHELL}
        # Two counters with different keys are two different values, and not two parts of one.
        is_united = node.get("type", "dict") in _ALWAYS_UNITED or (
            node["type"] in DICT_TYPES and self._holds_tensors(group, node)
        )
        shell.update({"type": "dict"} if node.get("type") in _ALWAYS_UNITED else {})
        return json.dumps([shell, None if is_united else node.get("keys"), len(node.get("items", ()))])

    def _holds_tensors(self, group: int, node: Any) -> bool:
        """A tensor of one element counts as a plain value."""
        if type(node) is int:
            records, leaf = self._groups[group].outline.records, self._groups[group].leaves[node]
            is_parameter = type(leaf) is dict and "parameter" in leaf
            return is_parameter or any(math.prod(records[index].shape) > 1 for index in datasets_in(leaf))
        members = node if type(node) is list else chain(*(node.get(name, ()) for name in LISTS_OF_NODES))
        return any(self._holds_tensors(group, member) for member in members)

    def _ranks_of(self, sides: _Sides) -> list[int]:
        return sorted(chain.from_iterable(self._groups[group].ranks for group, _ in sides))

    def _variants(self, items: list[Node], of_rank: Mapping[int, int], sides: _Sides, path: Path) -> Tagged:
        roles = ((self._groups[group].outline.roles, self._holds_tensors(group, node)) for group, node in sides)
        is_essential = any(own.is_essential(path, has_tensors) for own, has_tensors in roles)
        return variants_node(items, list(map(of_rank.get, range(len(self._parts)))), is_essential)

    def _unalike(self, kinds: list[_Sides], path: Path) -> Tagged:
        of_rank = {rank: number for number, sides in enumerate(kinds) for rank in self._ranks_of(sides)}
        return self._variants([self.merged(sides, path) for sides in kinds], of_rank, list(chain(*kinds)), path)

    def _paired(self, sides: _Sides, path: Path) -> list[Node]:
        return [
            self.merged([(group, nodes[at]) for group, nodes in sides], None if path is None else join(path, str(at)))
            for at in range(len(sides[0][1]))
        ]

    def _tagged(self, sides: _Sides, path: Path) -> Tagged:
        has_stages = len(sides) > 1 and self._are_optimizers_of_stages(sides)
        if has_stages:
            sides = [(group, self._by_name(group, node)) for group, node in sides]
        node: Any = {name: value for name, value in sides[0][1].items() if name != "params"}
        if "keys" in node:
            node.update(self._united(sides, path, has_stages))
        if "items" in node:
            node["items"] = self._paired([(group, own["items"]) for group, own in sides], path)
        for name in SINGLE_NODES:
            if inner := [(group, own[name]) for group, own in sides if name in own]:
                node[name] = self.merged(inner, path if name == "value" else None)
        return node

    def _united(self, sides: _Sides, path: Path, has_stages: bool) -> Tagged:
        by_key: dict[Hashable, tuple[Node, _Sides]] = {}
        for group, node in sides:
            for key, value in zip(node["keys"], node["values"], strict=True):
                by_key.setdefault(key if type(key) is str else (json.dumps(key),), (key, []))[1].append((group, value))
        keys, values = [key for key, _ in by_key.values()], list[Node]()
        holders: dict[tuple[int, ...], list[Node]] = defaultdict(list)
        for name, (key, own) in zip(names_for(keys), by_key.values(), strict=True):
            at = None if path is None else join(path, name)
            if has_stages and key == "param_groups":
                values.append({**self._unalike([[side] for side in own], at), "joined": True})
            elif (
                key == WITH_STATE
                and "param_groups" in keys
                and len({repr(self._groups[n].leaves[leaf]) for n, leaf in own}) > 1
            ):
                values.append([])  # only `dcp.load` needs it, and no rank's list holds for the whole
            else:
                values.append(self.merged(own, at))
            if len(own) < len(sides):
                holders[tuple(group for group, _ in own)].append(key)
        united: Tagged = {"keys": keys, "values": values}
        if holders and path is not None and path not in self._groups[sides[0][0]].outline.roles.partitioned:
            united["held_by"] = [[self._ranks_of([(n, None) for n in own]), held] for own, held in holders.items()]  # type: ignore[list-item]
        return united

    def _are_optimizers_of_stages(self, sides: _Sides) -> bool:
        """Return whether these are the state dicts of optimizers, and not all have the same parameters."""
        groups = [_member(node, "param_groups") for _, node in sides if _member(node, "state") is not None]
        if len(groups) < len(sides) or not all(
            type(own) is list and all(type(group) is dict and type(group.get("params")) is list for group in own)
            for own in groups
        ):
            return False
        ids = [[group["params"] for group in own] for own in groups]
        return any(
            (own, node.get("parameters")) != (ids[0], sides[0][1].get("parameters"))
            for own, (_, node) in zip(ids, sides, strict=True)
        )

    def _by_name(self, group: int, optimizer: Any) -> Any:
        """Each stage numbers its parameters from 0. Their keys in the model beside it tell them apart."""
        groups, state = _member(optimizer, "param_groups"), _member(optimizer, "state")
        ids, paths = list(chain(*(own["params"] for own in groups))), optimizer.get("parameters") or []
        if len(paths) != len(ids) or None in paths or type(state) is not dict or not all(type(n) is int for n in ids):
            return optimizer
        is_one_model = len({path.rpartition("/")[0] for path in paths}) == 1
        names = {
            n: unquote(path.rpartition("/")[2]) if is_one_model else path for n, path in zip(ids, paths, strict=True)
        }
        leaves = self._groups[group].leaves
        for own in groups:
            leaves[_member(own, "params")] = [names[number] for number in own["params"]]
        state["keys"] = [names.get(key, key) if type(key) is int else key for key in state["keys"]]
        return {name: value for name, value in optimizer.items() if name != "parameters"}

    def _leaf(self, sides: _Sides, path: Path) -> Node:
        group, number = self._groups[sides[0][0]], sides[0][1]
        leaf: Any = group.leaves[number]
        if type_of(leaf) == "per_rank":
            if absent := sorted(set(range(len(self._parts))).difference(self._ranks_of(sides))):
                raise CheckpointError(f"{self._file}: rank {absent[0]} has no {path!r}. Give every rank its PerRank.")
            return leaf
        if len(sides) == 1 and not group.varies[number]:
            return self._stored(sides)
        hashes = dict(sorted(chain(*(self._groups[own].hashes_of(at) for own, at in sides))))
        if type(leaf) is dict and leaf.get("dataset") in group.outline.sharded:
            return self._sharded(sides, hashes, path)
        numbers = {found: number for number, found in enumerate(dict.fromkeys(hashes.values()))}
        if len(numbers) == 1:
            return self._stored(sides)
        of_rank = {rank: numbers[found] for rank, found in hashes.items()}
        name, self._variant_count = f"{self._variant_count}@{(path or '')[-100:]}", self._variant_count + 1
        leaf_of = {rank: at for own, at in sides for rank in self._groups[own].ranks}
        for variant, rank in {variant: rank for rank, variant in reversed(of_rank.items())}.items():
            if variant:
                self.variants[rank][name] = leaf_of[rank]
        default = self._stored(sides[:1], (group.ranks[0],))
        return {**self._variants([default], of_rank, sides, path), "name": name}

    def _sharded(self, sides: _Sides, hashes: Mapping[int, int], path: Path) -> Node:
        """Ranks with the same boxes are replicas. Variant `n` is made of the `n`th distinct replica of each box."""
        replicas: dict[Hashable, dict[int, int]] = defaultdict(dict)  # the first rank with each hash
        of_rank = {}
        owners = {rank: self._groups[own].owner_of(at) for own, at in sides for rank in self._groups[own].ranks}
        for rank, owner in sorted(owners.items()):
            firsts = replicas[tuple(part[:2] for part in self._parts[rank].get(owner, ()))]
            firsts.setdefault(hashes[rank], rank)
            of_rank[rank] = list(firsts).index(hashes[rank])
        if not any(of_rank.values()):
            return self._stored(sides)
        ranks = [list(firsts.values()) for firsts in replicas.values()]
        items = [
            self._stored(sides, tuple(sorted(own[number if number < len(own) else 0] for own in ranks)))
            for number in range(max(of_rank.values()) + 1)
        ]
        return self._variants(items, of_rank, sides, path)

    def _stored(self, sides: _Sides, ranks: tuple[int, ...] | None = None) -> Node:
        """Return a leaf that is equal on these sides, with its datasets as numbers in `wholes`."""
        leaves = [(group, self._groups[group].leaves[at]) for group, at in sides]
        (first, leaf), outline = leaves[0], self._groups[leaves[0][0]].outline
        if type(leaf) is not dict:
            return leaf
        numbers = {}
        for twins in zip(*(datasets_in(own) for _, own in leaves), strict=True):
            sources = set()
            for (group, _), index in zip(leaves, twins, strict=True):
                sources.add((group, owner_of(self._groups[group].outline.records, index)))
            numbers[twins[0]] = len(self.wholes)
            record, is_sharded = outline.records[twins[0]], twins[0] in outline.sharded
            self.wholes.append(WholeTensor(None, record, is_sharded, frozenset(sources), ranks))

        def renumbered(node: Tagged) -> Node:
            if "dataset" in node:
                number = numbers[node["dataset"]]
                # One object under two names, if both were stored from the same ranks.
                same = self._numbers.setdefault((first, node.pop("same_as", node["dataset"])), number)
                node["dataset"] = number
                if same != number and self.wholes[same][2:] == self.wholes[number][2:]:
                    node["same_as"] = same
            return node

        return rewritten(leaf, renumbered)


def _member(node: Any, key: str) -> Any:
    return node["values"][node["keys"].index(key)] if type(node) is dict and key in node.get("keys", ()) else None
