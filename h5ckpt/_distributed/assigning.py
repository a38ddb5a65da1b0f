"""Decides, on the first rank, which rank writes what. What several hold is written once, shared out evenly."""

import itertools
import math
import pickle
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from h5ckpt._distributed.encoding import Part
from h5ckpt._distributed.index import Index, chunk_key, own_values_node
from h5ckpt._distributed.merging import Merger
from h5ckpt._errors import CheckpointError
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._format.names import names_for
from h5ckpt._format.nodes import Node, Path, Tagged, relocated
from h5ckpt._format.shards import Chunk
from h5ckpt._runtime.memory import collector_paused

# A large tensor that every rank holds is cut into rows, so that the ranks share its writing.
_SPLIT_FROM_BYTES = 1 << 20
_MAX_SPLITS = 16


class Report(NamedTuple):
    """What one rank holds. Numbers are those of its own records."""

    outline: bytes  # pickled, so that the many equal ones are told at a glance
    parts: dict[int, list[Part]]
    own_values: list[str]
    checksums: dict[int, int]  # of some of the datasets that are not sharded
    broadcast: set[int]  # the buffers that DDP takes from its first rank


class Task(NamedTuple):
    """A chunk for a rank to write: some rows of one of its records."""

    key: str
    record: int
    first_row: int
    sizes: tuple[int, ...]


class _Holder(NamedTuple):
    rank: int
    record: int
    first_row: int = 0


class _Box(NamedTuple):
    tensor: int
    corner: tuple[int, ...]
    sizes: tuple[int, ...]
    nbytes: int
    holders: list[_Holder]


class Assignment:
    @collector_paused
    def __init__(self, index: Index, reports: Sequence[Report], known_to_differ: set[str]) -> None:
        self._index, self._reports, self._known_to_differ = index, reports, known_to_differ
        ranks_by_outline: dict[bytes, list[int]] = {}
        for rank, report in enumerate(reports):
            ranks_by_outline.setdefault(report.outline, []).append(rank)
        self._ranks = list(ranks_by_outline.values())
        self._merger = Merger(index.file, [pickle.loads(outline) for outline in ranks_by_outline])
        self._boxes: list[_Box] = []
        self.differing = self._merger.differing
        index.tree = relocated(self._merger.tree, self._add, "", self._with_ranks)
        self.tasks = self._share_out()

    def _with_ranks(self, node: Tagged, path: Path) -> Node:
        if node.get("type") != "per_rank":
            return node
        if absent := [rank for rank, report in enumerate(self._reports) if node["name"] not in report.own_values]:
            raise CheckpointError(f"{self._index.file}: rank {absent[0]} has no {path!r}. Give every rank its PerRank.")
        return own_values_node(node["name"], path or "", len(self._reports))

    def _add(self, number: int, path: Path) -> int:
        merger, sources = self._merger, []
        for twin in (number, *merger.twins.get(number, ())):
            outline, link = bisect_right(merger.offsets, twin) - 1, merger.records[twin].link
            sources.append((outline, twin - merger.offsets[outline] if link is None else link))
        tensor = self._index.add(merger.records[number], path, tie=frozenset(sources))
        if self._index.tensors[tensor].record.link is None and merger.records[number].nbytes:
            self._find_boxes(
                tensor, sorted(_Holder(rank, record) for outline, record in sources for rank in self._ranks[outline])
            )
        return tensor

    def _find_boxes(self, tensor: int, holders: list[_Holder]) -> None:
        record, reports = self._index.tensors[tensor].record, self._reports
        by_box: dict[tuple[tuple[int, ...], tuple[int, ...]], list[_Holder]] = {}
        if any(holder.record in reports[holder.rank].parts for holder in holders):
            for rank, whole, _ in holders:
                for corner, sizes, part in reports[rank].parts.get(whole, ()):
                    by_box.setdefault((corner, sizes), []).append(_Holder(rank, part))
        else:
            holders = holders[:1] if self._is_taken_from_first(record.path, holders) else holders
            count = min(len(holders), _MAX_SPLITS, record.nbytes // _SPLIT_FROM_BYTES, *record.shape[:1])
            if count <= 1:
                by_box[(0,) * len(record.shape), record.shape] = holders
            for low, high in (
                itertools.pairwise(record.shape[0] * n // count for n in range(count + 1)) if count > 1 else ()
            ):
                box = (low, *(0,) * (len(record.shape) - 1)), (high - low, *record.shape[1:])
                by_box[box] = [holder._replace(first_row=low) for holder in holders]
        itemsize = ITEMSIZE[record.dtype]
        self._boxes += [_Box(tensor, *box, math.prod(box[1]) * itemsize, found) for box, found in by_box.items()]

    def _is_taken_from_first(self, path: str, holders: list[_Holder]) -> bool:
        """What differs between ranks must not be put together from the rows of several."""
        if holders[0].record in self._reports[holders[0].rank].broadcast:
            return True
        if len({self._reports[rank].checksums.get(record) for rank, record, _ in holders} - {None}) > 1:
            self.differing.append(path)
            return True
        return path in self._known_to_differ

    def _share_out(self) -> list[list[Task]]:
        loads = [0] * len(self._reports)
        given: list[list[tuple[_Box, _Holder]]] = [[] for _ in self._reports]
        for box in sorted(self._boxes, key=lambda box: (len(box.holders) > 1, -box.nbytes)):
            holder = min(box.holders, key=lambda holder: loads[holder.rank])
            loads[holder.rank] += box.nbytes
            given[holder.rank].append((box, holder))
        return [self._tasks_of(rank, sorted(pairs, key=lambda pair: pair[0][:2])) for rank, pairs in enumerate(given)]

    def _tasks_of(self, rank: int, given: list[tuple[_Box, _Holder]]) -> list[Task]:
        tensors = self._index.tensors
        keys = [chunk_key(tensors[box.tensor].record.path, box.corner) for box, _ in given]
        for number, ((box, _), name) in enumerate(zip(given, names_for(keys), strict=True)):
            tensors[box.tensor].chunks.append(Chunk(rank, number, box.corner, box.sizes, f"tensors/{name}"))
        return [
            Task(key, holder.record, holder.first_row, box.sizes)
            for key, (box, holder) in zip(keys, given, strict=True)
        ]
