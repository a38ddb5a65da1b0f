"""`h5ckpt convert` of a step onto itself, which leaves things out and keeps the step's form."""

import secrets
from contextlib import closing
from typing import Any

from h5ckpt._cli.exporting import write_plan
from h5ckpt._distributed.merging import IndexTensors, chunk_key, chunk_node, own_values_node, rank_file_mark
from h5ckpt._format.codecs import Zstd
from h5ckpt._format.nodes import Node, Path, Tagged, dict_node, join, names_for, relocated, rewritten
from h5ckpt._format.shards import INDEX_NAME, SHARED_FILE, Chunk, rank_file_name
from h5ckpt._format.spec import Record
from h5ckpt._read.sharded import ShardedStore
from h5ckpt._storage.locations import Place
from h5ckpt._storage.records import Checkpoint, RecordStore
from h5ckpt._storage.sinks import WriteMode
from h5ckpt._tree.datasets import Datasets, Storage, StoredPayload
from h5ckpt._write.plan import FilePlan, Reference, Written
from h5ckpt._write.shard_commit import ShardIndex, packed, remove_uncommitted


class _File:
    """One file to write. What was compressed stays so, and what is in a run's shared files stays there."""

    def __init__(self, place: Place, mode: WriteMode, compress: bool) -> None:
        self.place, self.datasets, self._mode, self._compress = place, Datasets(place.name), mode, compress
        self.references: dict[int, Reference] = {}

    def add(self, store: RecordStore, index: int, path: Path) -> int:
        path, index = self.datasets.path_for(path), store.owner(index)
        if tied := self.datasets.link(path, (store, index)):
            return tied
        old, fingerprint = store.records[index], store.fingerprint(index)
        if old.base and SHARED_FILE.fullmatch(old.base[0]) and fingerprint is not None:
            self.references[len(self.datasets.records)] = Reference(*old.base, fingerprint)
        storage = Storage(codec=Zstd() if self._compress or old.compression else None)
        record = storage.applied_to(
            Record(path, old.dtype, old.shape, old.device, old.channels_last, cast_from=old.cast_from)
        )
        return self.datasets.add(record, StoredPayload(store, index), storage.codec)

    def write(self, tree: Node, metadata: Node, run: dict[str, Any] | None, relative_dir: str = "") -> Written:
        plan = FilePlan.of(tree, self.datasets, metadata)
        if run is not None:
            plan.spec.run = run
            plan.note_nonfinite()
        return write_plan(plan.with_references(self.references, relative_dir), self.place, self._mode)


def thin(source: Checkpoint, tree: Node, place: Place, mode: WriteMode, compress: bool) -> int:
    """Replace a step with `tree`, made of its own nodes, and return the new size of its own files."""
    with closing(store := source.store):
        if isinstance(store, ShardedStore):
            return _thin_sharded(source, store, tree, mode, compress)
        file = _File(place, mode, compress)
        tree = relocated(tree, lambda index, path: file.add(store, index, path))
        return file.write(tree, source.spec.metadata, source.spec.run).nbytes


def _thin_sharded(source: Checkpoint, store: ShardedStore, tree: Node, mode: WriteMode, compress: bool) -> int:
    """Each chunk and each per-rank value goes to the new file of the rank that had it."""
    folder, world_size = store.rank_files.folder, store.rank_files.world_size
    save_id, wholes = secrets.token_hex(6), IndexTensors(folder.name)
    files = [_File(folder.child(rank_file_name(save_id, rank)), mode, compress) for rank in range(world_size)]
    tensors: list[dict[str, Node]] = [{} for _ in files]
    values: list[dict[str, Node]] = [{} for _ in files]
    set_aside: list[list[Node]] = []

    def set_per_rank_aside(node: Tagged) -> Node:
        if node.get("type") != "per_rank":
            return node
        set_aside.append(node["items"])
        return {"type": "per_rank", "name": len(set_aside) - 1}

    def add_tensor(old: int, path: Path) -> int:
        number = wholes.add(store.records[old], path, store.owner(old))
        whole = wholes[number]
        if whole.record.link is None and whole.record.nbytes:
            for chunk in store.chunks(old):
                key, file = chunk_key(f"{number}-{whole.record.path[-100:]}", chunk.corner), files[chunk.rank]
                at = join("tensors", names_for([key])[0])
                added = file.add(store.store_of(old, chunk), chunk.record, at)
                tensors[chunk.rank][key] = chunk_node(file.datasets.records[added], added)
                whole.chunks.append(Chunk(chunk.rank, added, chunk.corner, chunk.sizes, at))
        return number

    def add_per_rank(node: Tagged, path: Path) -> Node:
        if node.get("type") != "per_rank":
            return node
        name = str(node["name"])
        for rank, item in enumerate(set_aside[node["name"]]):

            def add(old: int, at: Path, file: _File = files[rank]) -> int:
                (chunk,) = store.chunks(old)
                return file.add(store.store_of(old, chunk), chunk.record, at)

            values[rank][name] = relocated(item, add, join("values", name))
        return own_values_node(name, path or "", world_size)

    tree = relocated(rewritten(tree, set_per_rank_aside), add_tensor, "", add_per_rank)
    is_nested, run = (source.spec.shards or {}).get("nested", True), source.spec.run
    index, nonfinite = ShardIndex(tree, packed(wholes), source.spec.metadata, True, is_nested, run), set[str]()
    bases, nbytes = {reference.file for file in files for reference in file.references.values()}, 0
    try:
        for rank, file in enumerate(files):
            parts = dict_node({"tensors": dict_node(tensors[rank]), "values": dict_node(values[rank])})
            written = file.write(parts, rank_file_mark(save_id, rank), run, "../")
            nbytes, nonfinite = nbytes + written.nbytes, nonfinite | written.nonfinite
        plan = index.plan(save_id, world_size, bases, None if run is None else nonfinite)
        return nbytes + write_plan(plan, folder.child(INDEX_NAME), mode).nbytes
    finally:  # the old files go, or after a failure the new ones
        old_names = map(store.rank_files.name, range(world_size))
        remove_uncommitted(folder, [*old_names, *(file.place.basename for file in files)])
