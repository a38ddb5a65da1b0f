"""Turns the tree of a sharded checkpoint's index into the one that a reader sees, with the ranks' own values."""

from typing import Any, NamedTuple, Protocol

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._format.names import extra_path, join, names_for
from h5ckpt._format.nodes import Node, Path, Tagged, datasets_in, relocated
from h5ckpt._format.records import Record
from h5ckpt._io.sources import FileReplaced
from h5ckpt._stores.base import Checkpoint


class Viewer(NamedTuple):
    """Who reads. On as many ranks as saved, each sees its own variant of what differed."""

    rank: int | None = None  # None for one process by itself
    world_size: int = 1
    has_target: bool = True  # otherwise a rank sees every rank's `PerRank`, but no key that only others have saved
    sees_all_variants: bool = False


ONE_PROCESS, EVERY_RANK = Viewer(), Viewer(sees_all_variants=True)


class _Store(Protocol):
    records: list[Record]

    def part(self, number: int) -> Checkpoint: ...

    def adopt(self, rank: int, index: int, path: str) -> int: ...


class RankValues:
    def __init__(self, store: _Store, world_size: int, viewer: Viewer, tolerant: bool) -> None:
        self._store, self._viewer, self._tolerant = store, viewer, tolerant
        self._own_rank = viewer.rank if viewer.world_size == world_size else None
        self._values: dict[int, dict[str, Node]] = {}

    def resolved(self, node: Any, path: Path = "") -> Node:
        if type(node) is list:
            return self._members(node, None, path)
        if type(node) is not dict or (len(node) == 2 and "dataset" in node):
            return node
        if node.get("type") == "rank_value":
            if type(node["path"]) is not str:
                raise ValueError("a rank's value has no path")
            is_skipped = (
                node.get("per_rank") and self._viewer.has_target and self._viewer.rank not in (None, node["rank"])
            )
            return None if is_skipped else self._value(node["rank"], node["name"], node["path"])
        if node.get("type") == "variants":
            return self._variants(node, path)
        node = self._with_own_keys(node) if "held_by" in node and not self._viewer.sees_all_variants else node.copy()
        for name, value in node.items():
            if name in ("values", "items"):
                node[name] = self._members(value, node.get("keys"), path)
            elif name in ("attributes", "value", "context"):
                node[name] = self.resolved(value, path if name == "value" else None)
        return node

    def _members(self, nodes: list[Node], keys: list[Node] | None, path: Path) -> list[Node]:
        if {dict, list}.isdisjoint(map(type, nodes)):
            return nodes
        names = map(str, range(len(nodes))) if keys is None else names_for(keys)
        pairs = zip(names, nodes, strict=True)
        return [self.resolved(node, None if path is None else join(path, name)) for name, node in pairs]

    def _with_own_keys(self, node: Any) -> Tagged:
        node = node.copy()
        held_by = node.pop("held_by")
        if self._own_rank is None:
            return node
        foreign = [key for ranks, keys in held_by if self._own_rank not in ranks for key in keys]
        if self._viewer.has_target:
            return {**node, "foreign": foreign}
        dropped = set(map(repr, foreign))
        own = [pair for pair in zip(node["keys"], node["values"], strict=True) if repr(pair[0]) not in dropped]
        return {**node, "keys": [key for key, _ in own], "values": [value for _, value in own]}

    def _variants(self, node: Any, path: Path) -> Node:
        of_rank = node["of_rank"]
        count = len(set(of_rank) - {None})
        own = None if self._own_rank is None else of_rank[self._own_rank]
        if self._viewer.sees_all_variants:
            return self._all_variants(node, count, path)
        if node.get("joined") and (own is None or self._viewer.has_target):
            order = sorted(range(count), key=lambda number: number != own)
            lists: list[Any] = [self._variant(node, number, None) for number in order]
            items = [item for found in lists for item in found]
            foreign: list[Node] = [] if own is None else list(range(len(lists[0]), len(items)))
            return {"type": "list", "items": items, "joined": True, "foreign": foreign}
        if own is not None or not node["essential"]:
            return self._variant(node, own or 0, path)
        if self._viewer.rank is not None and self._viewer.has_target:  # it refuses them, or takes the first
            return {"type": "variants", "items": [self._variant(node, 0, path)], "of_rank": [0] * len(of_rank)}
        return self._all_variants(node, count, path)

    def _all_variants(self, node: Tagged, count: int, path: Path) -> Tagged:
        items = [self._variant(node, number, None if number else path) for number in range(count)]
        return {**{name: value for name, value in node.items() if name != "name"}, "items": items}  # type: ignore[typeddict-item]

    def _variant(self, node: Tagged, number: int, path: Path) -> Node:
        """The index has the first few. Each other one is in the file of the first rank that held it."""
        if number >= len(node["items"]):
            return self._value(node["of_rank"].index(number), node["name"], path)
        if number and path is not None and datasets_in(node["items"][number]):
            relocated(node["items"][number], self._move_record, path)
        return self.resolved(node["items"][number], path)

    def _move_record(self, index: int, path: Path) -> int:
        """An optimizer finds its parameters by the paths of their records."""
        if path:
            self._store.records[index].path = path
        return index

    def _value(self, rank: int, name: str, path: Path) -> Node:
        store = self._store
        if rank not in self._values:
            try:
                root: Any = store.part(rank).spec.tree
            except CorruptCheckpointError as error:
                if self._tolerant and not isinstance(error, FileReplaced):  # it shows when that file is verified
                    return None
                raise
            values = root["values"][root["keys"].index("values")]
            self._values[rank] = dict(zip(values["keys"], values["values"], strict=True))
        return relocated(
            self._values[rank].pop(name),  # so that an index cannot multiply it
            lambda index, at: store.adopt(rank, index, extra_path(len(store.records)) if at is None else at),
            path,
        )
