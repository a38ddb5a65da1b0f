"""Builds and commits the index of a sharded checkpoint, from what each rank reports."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult

from h5ckpt._distributed.outline import Slot, map_leaves, per_rank_name
from h5ckpt._errors import CheckpointError, listed, logger
from h5ckpt._format.names import BARE_VALUE
from h5ckpt._format.records import Record
from h5ckpt._format.shards import (
    CHUNKS_PATH,
    INDEX_NAME,
    OWN_FILES,
    RANK_FILE,
    Chunk,
    ShardedTensor,
    covers_exactly,
    virtual_datasets,
)
from h5ckpt._io.locations import Place
from h5ckpt._save.contents import Contents, flatten
from h5ckpt._save.options import SaveOptions, StorageRules
from h5ckpt._stores.opening import open_native
from h5ckpt._tensors.payloads import ArrayPayload
from h5ckpt._tree.encoding import Reference


class Written(NamedTuple):
    """Where a rank put a chunk of a tensor."""

    dtype: str
    device: str
    chunk: Chunk


class IndexBuilder:
    def __init__(self, file: str, metadata: Metadata, results: Sequence[Sequence[WriteResult]]) -> None:
        self._file, self._world_size = file, len(results)
        self._shapes = {
            name: tuple(entry.size)
            for name, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata)
        }
        self._written: dict[str, list[Written]] = defaultdict(list)
        self._value_ranks: dict[str, int] = {}
        for rank, of_rank in enumerate(results):
            for result in of_rank:
                if result.storage_data is None:
                    self._value_ranks[result.index.fqn] = rank
                else:
                    self._written[result.index.fqn].append(result.storage_data)
        self._tensors: list[ShardedTensor] = []
        self._tables: list[np.ndarray] = []
        self._numbers: dict[str, int] = {}

    def build(self, outline: Any, save_id: str, options: SaveOptions, *, nested: bool) -> Contents:
        tree = map_leaves(outline, lambda slot: Reference(lambda path: self._node(slot, path or BARE_VALUE)))
        contents = flatten(tree, self._file, SaveOptions(metadata=options.metadata, checksum=options.checksum))
        if contents.manifest.records:
            raise CheckpointError(f"{self._file}: a key, or a dict's _metadata, holds a tensor. Use plain keys.")
        StorageRules(options).warn_unmatched(self._file, (tensor.record.path for tensor in self._tensors))
        cells = np.concatenate([np.empty(0, np.int64), *(table.reshape(-1) for table in self._tables)])
        record = Record(CHUNKS_PATH, "int64", cells.shape)
        record.cut_into_blocks()
        contents.manifest.records.append(record)
        contents.payloads[0] = ArrayPayload(cells)
        contents.manifest.shards = {
            "save": save_id,
            "world_size": self._world_size,
            "nested": nested,
            "tensors": [tensor.record.to_json() for tensor in self._tensors],
            "chunk_counts": [len(tensor.chunks) for tensor in self._tensors],
        }
        contents.decoration = virtual_datasets(self._tensors, save_id)
        return contents

    def _node(self, slot: Slot, path: str) -> Any:
        if slot.per_rank:
            names = [per_rank_name(slot.name, rank) for rank in range(self._world_size)]
            if absent := [rank for rank, name in enumerate(names) if name not in self._value_ranks]:
                raise CheckpointError(f"{self._file}: rank {absent[0]} has no {path!r}. Give every rank its PerRank.")
            items = [{**self._value_node(name, f"{path}/{rank}"), "per_rank": True} for rank, name in enumerate(names)]
            return {"type": "per_rank", "items": items}
        if slot.name in self._value_ranks:
            return self._value_node(slot.name, path)
        self._add_tensor(slot.tied_to or slot.name, path)
        return {"type": "tensor", "dataset": len(self._tensors) - 1}

    def _value_node(self, name: str, path: str) -> dict[str, Any]:
        return {"type": "rank_value", "rank": self._value_ranks[name], "name": name, "path": path}

    def _add_tensor(self, name: str, path: str) -> None:
        first = self._numbers.setdefault(name, len(self._tensors))
        if first != len(self._tensors):
            self._tensors.append(ShardedTensor(self._tensors[first].record.linked_as(path, first), []))
            return
        written = self._written[name]
        if written:
            record = Record(path, written[0].dtype, self._shapes[name], written[0].device)
            record.cut_into_blocks()
            tensor = ShardedTensor(record, [entry.chunk for entry in written if all(entry.chunk.sizes)])
            self._tables.append(tensor.table())
        if (
            not written
            or len({entry.dtype for entry in written}) > 1
            or not covers_exactly(record.shape, self._tables[-1])
        ):
            raise CheckpointError(
                f"{self._file}: the parts of {path!r} on the ranks do not make up one tensor. Save on every rank that "
                "holds a part; if it is a different tensor on each rank, wrap it in PerRank."
            )
        self._tensors.append(tensor)


def committed_save(folder: Place) -> str | None:
    """Give the id of the save that the folder's index stands for."""
    try:
        source = folder.child(INDEX_NAME).open()
    except FileNotFoundError:
        return None
    with closing(source), suppress(CheckpointError):
        index = open_native(source, verify=True)
        return None if index is None or index.manifest.shards is None else index.manifest.shards["save"]
    return None


def rank_files_in(folder: Place) -> list[str]:
    return [name for name in folder.entries() if RANK_FILE.fullmatch(name)]


def remove_uncommitted(folder: Place, names: Sequence[str]) -> None:
    """Remove those of these rank files that the index does not name. A failure here must not fail a save."""
    try:
        current = committed_save(folder) if names else None
        for name in names:
            if current is None or current not in name:
                folder.child(name).remove()
        folder.remove_abandoned(OWN_FILES)
    except OSError as error:
        logger.warning("%s: could not remove %s: %s", folder.name, listed(names, 3), error)
