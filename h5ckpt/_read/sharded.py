"""Presents the files of a sharded checkpoint as one checkpoint of whole tensors."""

import functools
import itertools
import math
import threading
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, listed, malformed
from h5ckpt._format.blocks import View, box_slices, boxes
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._format.nodes import Node, Path, Tagged, datasets_in, extra_path, join, names_for, relocated
from h5ckpt._format.shards import Chunk, covers_exactly, rank_file_name, row_length, save_and_world_size
from h5ckpt._format.spec import Record, Spec, parse_records
from h5ckpt._read.bases import attach_bases
from h5ckpt._read.validation import open_native
from h5ckpt._runtime import forks, system
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Location, Place
from h5ckpt._storage.records import Checkpoint, Origin, Piece, RecordStore, UnreadableRecord
from h5ckpt._storage.sources import Extent, FileReplaced, Source

# Turns the tree of a sharded checkpoint's index into the one that a reader sees, with the ranks' own values.


class Viewer(NamedTuple):
    """Who reads. On as many ranks as saved, each sees its own variant of what differed."""

    rank: int | None = None  # None for one process by itself
    world_size: int = 1
    has_target: bool = True  # otherwise a rank sees every rank's `PerRank`, but no key that only others have saved
    sees_all_variants: bool = False


ONE_PROCESS, EVERY_RANK = Viewer(), Viewer(sees_all_variants=True)


class RankValues:
    def __init__(self, store: "ChunkedStore", world_size: int, viewer: Viewer, tolerant: bool) -> None:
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


MAX_OPEN_FILES = min(256, system.descriptor_limit() // 4)


class RankFiles:
    """Opens the files of the ranks as they are needed."""

    def __init__(self, folder: Place, save_id: str, world_size: int, *, verify: bool, tolerant: bool) -> None:
        self.folder, self.world_size, self._save_id = folder, world_size, save_id
        self._options = {"verify": verify, "tolerant": tolerant}
        self._held: dict[int, Source] = {}
        self._open: dict[int, Checkpoint] = {}
        self._lock = forks.PerProcess(threading.Lock)
        self._opening = forks.PerProcess(dict[int, Any])

    def name(self, rank: int) -> str:
        return rank_file_name(self._save_id, rank)

    def hold(self, ranks: Sequence[int]) -> None:
        """Take descriptors now, so that lazy tensors outlive a later save over the folder."""
        if isinstance(self.folder, LocalPath) and len(ranks) <= MAX_OPEN_FILES:
            self._held = {rank: self._source(rank) for rank in ranks}

    def _source(self, rank: int) -> Source:
        try:
            return self.folder.child(self.name(rank)).open()
        except FileNotFoundError as error:
            raise CorruptCheckpointError(
                f"{self.folder.name} lacks {self.name(rank)}. If a later save has replaced it, load it again; "
                "otherwise copy the whole folder again."
            ) from error

    def get(self, rank: int) -> Checkpoint:
        if (found := self._open.get(rank)) is not None:
            return found
        with self._opening.get().setdefault(rank, threading.RLock()):  # or each reading thread would fetch its spec
            return self._open.get(rank) or self._open_file(rank)

    def _open_file(self, rank: int) -> Checkpoint:
        if not 0 <= rank < self.world_size:
            raise CorruptCheckpointError(f"{self.folder.name}: its index names no rank's file. Use another copy.")
        source = self._held.get(rank) or self._source(rank)
        found = open_native(source, **self._options)
        mark = {"type": "dict", "keys": ["save", "rank"], "values": [self._save_id, rank]}
        if found is None or found.spec.metadata != mark:
            raise CorruptCheckpointError(
                f"{source.name} is not the file that rank {rank} wrote. Copy the folder again."
            )
        verify, tolerant = self._options["verify"], self._options["tolerant"]
        attach_bases(found, self.folder.child(self.name(rank)), verify=verify, tolerant=tolerant or not verify)
        with self._lock.get():
            if len(self._open) >= MAX_OPEN_FILES:
                del self._open[next(iter(self._open))]
            return self._open.setdefault(rank, found)

    def close(self) -> None:
        for checkpoint in self._open.values():
            checkpoint.store.close()
        for source in self._held.values():
            source.close()


class ChunkedStore(RecordStore):
    """Whole tensors whose chunks are records of other checkpoints, its parts."""

    def __init__(self, name: str, records: list[Record], tables: list[np.ndarray]) -> None:
        self.name, self.records, self._tables = name, records, dict(enumerate(tables))
        self._checked: set[int] = set()
        self._in_a_row: dict[int, tuple[list[int], list[Chunk]] | None] = {}
        self._unconfirmed: set[RecordStore] = set()
        self._whole: dict[int, tuple[int, int]] = {}  # the rank and record of each dataset inside a value
        self._adopted: dict[tuple[int, int], int] = {}  # the first of each set of ties among those

    @abstractmethod
    def part(self, number: int) -> Checkpoint: ...

    def add(self, record: Record, table: np.ndarray) -> int:
        self._tables[len(self.records)] = table
        self.records.append(record)
        return len(self.records) - 1

    def adopt(self, rank: int, index: int, path: str) -> int:
        """Add a record that lies whole in a rank's file, and return its number."""
        number, part = len(self.records), self.part(rank).store
        self._whole[number] = rank, index
        first = self._adopted.setdefault((rank, part.owner(index)), number)
        self.records.append(part.records[index].linked_as(path, None if first == number else first))
        return number

    def _table(self, index: int) -> np.ndarray:
        index = self.owner(index)
        if index not in self._checked:
            if not covers_exactly(self.records[index].shape, self._tables[index]):
                raise UnreadableRecord.of(self.name, self.records[index].path, "is not covered by its chunks")
            self._checked.add(index)
        return self._tables[index]

    def chunks(self, index: int) -> list[Chunk]:
        if index in self._whole:
            shape = self.records[index].shape
            return [Chunk(*self._whole[index], (0,) * len(shape), shape)]
        return _as_chunks(self._table(index))

    def store_of(self, index: int, chunk: Chunk) -> RecordStore:
        store, whole = self.part(chunk.rank).store, self.records[index]
        part = store.records[chunk.record] if 0 <= chunk.record < len(store.records) else None
        if part is None or (part.shape, part.dtype) != (chunk.sizes, whole.dtype):
            raise UnreadableRecord.of(self.name, whole.path, f"does not match its chunk in {store.name}")
        return store

    def origins(self, index: int, corner: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[Origin]:
        if View.whole(self.records[index].shape).box(corner, sizes).is_run:
            return super().origins(index, corner, sizes)  # then the reading threads open the files, side by side
        return self.in_chunks(index, corner, sizes)

    def in_chunks(self, index: int, corner: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[Origin]:
        rank = len(sizes)
        if index in self._whole:
            touched = self.chunks(index)
        else:
            table, low = self._table(index), np.array(corner, np.int64)
            starts, extents = table[:, 2 : 2 + rank], table[:, 2 + rank :]
            touched = _as_chunks(table[((starts < low + sizes) & (starts + extents > low)).all(axis=1)])
        for chunk in touched:
            first = [max(pair) for pair in zip(corner, chunk.corner, strict=True)]
            counts = [min(corner[a] + sizes[a], chunk.corner[a] + chunk.sizes[a]) - first[a] for a in range(rank)]
            in_box, in_chunk = (tuple(first[a] - origin[a] for a in range(rank)) for origin in (corner, chunk.corner))
            store = self.store_of(index, chunk)
            self._unconfirmed.add(store)
            yield Origin(in_box, store, chunk.record, View.whole(chunk.sizes).box(in_chunk, counts))

    def _runs(self, index: int) -> tuple[list[int], list[Chunk]] | None:
        """If the chunks lie end to end, as FSDP's do, return the byte at which each starts, then the end; and them."""
        if index not in self._in_a_row:
            record = self.records[index]
            chunks = sorted((chunk for chunk in self.chunks(index) if all(chunk.sizes)), key=lambda chunk: chunk.corner)
            sizes = (math.prod(chunk.sizes) * ITEMSIZE[record.dtype] for chunk in chunks)
            is_by_rows = all(chunk.sizes[1:] == record.shape[1:] for chunk in chunks)
            self._in_a_row[index] = (list(itertools.accumulate(sizes, initial=0)), chunks) if is_by_rows else None
        return self._in_a_row[index]

    def block_around(self, index: int, position: int) -> tuple[int, int]:
        """A rank's file is not opened for this, so its blocks are taken to have the usual size."""
        if (runs := self._runs(index)) is None:
            return super().block_around(index, position)
        starts, chunks = runs
        number = bisect_right(starts, position) - 1
        (part := Record("", self.records[index].dtype, chunks[number].sizes)).cut_into_blocks()
        low, high = part.grid.span(part.grid.number_at(position - starts[number]))
        return starts[number] + low, starts[number] + high

    def read(self, pieces: Sequence[Piece]) -> None:
        direct: dict[RecordStore, list[Piece]] = defaultdict(list)
        for index, start, out in pieces:
            if (runs := self._runs(index)) is not None:
                (starts, chunks), stop = runs, start + len(out)
                if len(out):
                    for number in range(bisect_right(starts, start) - 1, bisect_left(starts, stop)):
                        low, store = max(start, starts[number]), self.store_of(index, chunks[number])
                        part = out[low - start : starts[number + 1] - start]
                        direct[store].append(Piece(chunks[number].record, low - starts[number], part))
                continue
            record = self.records[index]
            itemsize = ITEMSIZE[record.dtype]
            first, stop = start // itemsize, (start + len(out)) // itemsize
            if len(out):
                for corner, sizes in boxes(record.shape, first, stop):
                    nbytes = math.prod(sizes) * itemsize
                    box, out = out[:nbytes], out[nbytes:]
                    # A box is whole rows, so what it shares with a chunk is one run of that chunk.
                    for in_box, store, number, view in self.in_chunks(index, corner, sizes):
                        place, count = View.whole(sizes).box(in_box, view.sizes), math.prod(view.sizes)
                        if place.is_run:
                            part = box[place.first * itemsize :][: count * itemsize]
                            direct[store].append(Piece(number, view.first * itemsize, part))
                        else:
                            values = np.empty(view.sizes, f"V{itemsize}")
                            store.read([Piece(number, view.first * itemsize, values.reshape(-1).view(np.uint8).data)])
                            np.frombuffer(box, values.dtype).reshape(sizes)[box_slices(in_box, view.sizes)] = values
        self._unconfirmed.update(direct)
        for store, batch in direct.items():
            store.read(batch)

    def confirm(self) -> None:
        for store in list(self._unconfirmed):
            self._unconfirmed.discard(store)
            store.confirm()

    def extents(self, index: int) -> Iterator[Extent]:
        for chunk in self.chunks(index):
            yield from self.store_of(index, chunk).extents(chunk.record)

    def stored_bytes(self, index: int) -> int:
        return sum(self.store_of(index, chunk).stored_bytes(chunk.record) for chunk in self.chunks(index))

    def fingerprint(self, index: int) -> Any:
        chunks = sorted(self.chunks(index), key=lambda chunk: chunk.corner)
        marks = [(chunk.corner, chunk.sizes, self.store_of(index, chunk).fingerprint(chunk.record)) for chunk in chunks]
        return None if any(mark is None for *_, mark in marks) else marks


class ShardedStore(ChunkedStore):
    def __init__(self, index: RecordStore, files: RankFiles, records: list[Record], tables: list[np.ndarray]) -> None:
        super().__init__(files.folder.name, records, tables)
        self._index, self.rank_files, self.is_incremental = index, files, False
        if not isinstance(files.folder, LocalPath):
            self.threads = index.threads

    def part(self, number: int) -> Checkpoint:
        return self.rank_files.get(number)

    def bases(self, index: int) -> dict[str, int]:
        found: Counter[str] = Counter()
        if self.is_incremental:
            for chunk in self.chunks(index):
                found.update(self.store_of(index, chunk).bases(chunk.record))
        return found

    def files(self) -> list[Callable[[], RecordStore]]:
        ranks = [functools.partial(self._checked_file, rank) for rank in range(self.rank_files.world_size)]
        return [lambda: self._index, *ranks]

    def _checked_file(self, rank: int) -> RecordStore:
        for index, record in enumerate(self.records[: len(self._tables)]):
            if record.link is None:
                table = self._table(index)
                for chunk in _as_chunks(table[table[:, 0] == rank]):
                    self.store_of(index, chunk)
        return self.rank_files.get(rank).store

    def close(self) -> None:
        self._index.close()
        self.rank_files.close()


def _as_chunks(table: np.ndarray) -> list[Chunk]:
    rank = (table.shape[1] - 2) // 2
    return [Chunk(row[0], row[1], tuple(row[2 : 2 + rank]), tuple(row[2 + rank :])) for row in table.tolist()]


def open_sharded(index: Checkpoint, location: Location, *, verify: bool, tolerant: bool, viewer: Viewer) -> Checkpoint:
    if not isinstance(location, Place):
        raise CheckpointError(f"{index.name} is the index of a sharded checkpoint. Pass its folder's path or URI.")
    folder, shards = location.parent(), index.spec.shards
    assert shards is not None
    with malformed(index.name, "the index"):
        save_id, world_size = save_and_world_size(shards)
        files = RankFiles(folder, save_id, world_size, verify=verify, tolerant=tolerant)
        sizes = folder.entries()
        unlisted = (number for number in range(world_size) if files.name(number) not in sizes)
        absent = _confirmed_absent(files, list(unlisted))
        if absent and verify and not tolerant:
            raise CorruptCheckpointError(
                f"{folder.name} lacks {listed([files.name(number) for number in absent])}. Copy the whole folder "
                "again, or load it lazily with verify=False to get the tensors in the other files."
            )
        files.hold(sorted(set(range(world_size)).difference(absent)))
        records = parse_records(shards["tensors"])
        store = ShardedStore(index.store, files, records, _read_tables(index.store, records, shards["chunk_counts"]))
        store.is_incremental = bool(index.spec.bases())
        if store.is_incremental and viewer.rank is None and world_size <= MAX_OPEN_FILES // 2:
            for number in set(range(world_size)).difference(absent):
                with suppress(CorruptCheckpointError) if tolerant or not verify else nullcontext():
                    files.get(number)  # which opens its bases, so that lazy tensors outlive those too
        tree = RankValues(store, files.world_size, viewer, tolerant).resolved(index.spec.tree)
    size = index.size + sum(sizes.get(files.name(number)) or 0 for number in range(world_size))
    spec = Spec(tree, store.records, index.spec.metadata, index.spec.checksums, shards, run=index.spec.run)
    return Checkpoint(spec, store, size, "h5ckpt-sharded")


def _confirmed_absent(files: RankFiles, unlisted: list[int]) -> list[int]:
    """An NFS client's listing can lag behind a look-up by name. One file that is really missing settles it."""
    return list(itertools.dropwhile(lambda rank: files.folder.child(files.name(rank)).exists(), unlisted))


def _read_tables(index: RecordStore, records: list[Record], counts: list[int]) -> list[np.ndarray]:
    (stored,) = index.records
    lengths = [count * row_length(record) for count, record in zip(counts, records, strict=True)]
    if stored.dtype != "int64" or stored.shape != (sum(lengths),) or min(counts, default=0) < 0:
        raise ValueError("its table of chunks has a wrong size")
    cells = np.empty(stored.shape, np.int64)
    index.read([Piece(0, 0, cells.view(np.uint8).data)])
    parts = np.split(cells, np.cumsum(lengths)[:-1]) if records else []
    return [part.reshape(count, row_length(record)) for part, count, record in zip(parts, counts, records, strict=True)]
