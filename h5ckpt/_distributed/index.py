"""The index of a sharded checkpoint, whose commit is that of the whole save."""

import secrets
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, suppress

import numpy as np

from h5ckpt._errors import CheckpointError, listed, logger
from h5ckpt._format.names import BARE_VALUE, extra_path, join
from h5ckpt._format.nodes import Node, Path, Tagged, dict_node
from h5ckpt._format.records import Record
from h5ckpt._format.shards import (
    CHUNKS_PATH,
    INDEX_NAME,
    OWN_FILES,
    RANK_FILE,
    ShardedTensor,
    covers_exactly,
    rank_file_name,
    virtual_datasets,
)
from h5ckpt._format.spec import Spec
from h5ckpt._io.locations import Place
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._stores.opening import open_native
from h5ckpt._tree.payloads import BytesPayload
from h5ckpt._write.plan import Plan


def chunk_key(name: str, corner: Sequence[int]) -> str:
    """Name a chunk in its rank's file. "|" stands for "/", which would be escaped."""
    return f"{name.replace('|', '||').replace('/', '|')}@{','.join(map(str, corner))}"


def rank_file_mark(save_id: str, rank: int) -> Tagged:
    return dict_node({"save": save_id, "rank": rank})


def value_node(rank: int, name: str, path: str) -> Tagged:
    return {"type": "rank_value", "rank": rank, "name": name, "path": path}


def own_values_node(name: str, path: str, world_size: int) -> Tagged:
    items: list[Node] = [
        {**value_node(rank, name, join(path, str(rank))), "per_rank": True} for rank in range(world_size)
    ]
    return {"type": "per_rank", "items": items}


class Index:
    """Collects the tree and the whole tensors of one save."""

    def __init__(self, folder: Place, world_size: int) -> None:
        self.folder, self.file, self.world_size = folder, folder.name, world_size
        # New names leave the previous checkpoint whole until the index is replaced.
        self.save_id, self._older_files = secrets.token_hex(6), rank_files_in(folder)
        self.tree: Node = None
        self.tensors: list[ShardedTensor] = []
        self.bases: set[str] = set()  # the files beside the folder that the ranks' files refer to
        self._first_by_tie: dict[Hashable, int] = {}

    def add(self, like: Record, path: Path, tie: Hashable) -> int:
        """Add a whole tensor, as yet without chunks. Those with an equal `tie` share the first one's."""
        number = len(self.tensors)
        path, first = (
            extra_path(number) if path is None else path or BARE_VALUE,
            self._first_by_tie.setdefault(tie, number),
        )
        record = Record(
            path, like.dtype, like.shape, like.device, like.channels_last, link=None if first == number else first
        )
        record.cut_into_blocks()
        self.tensors.append(ShardedTensor(record, []))
        return number

    def check_chunks(self) -> None:
        for tensor in self.tensors:
            if tensor.record.link is None and not covers_exactly(tensor.record.shape, tensor.table()):
                raise self.does_not_add_up(tensor.record.path)

    def does_not_add_up(self, path: str) -> CheckpointError:
        return CheckpointError(
            f"{self.file}: the parts of {path!r} on the ranks do not make up one tensor. Save on every rank that "
            "holds a part; if it is a different tensor on each rank, wrap it in PerRank."
        )

    @collector_paused
    def plan(self, metadata: Node, checksums: bool, nested: bool = True) -> Plan:
        cells = np.concatenate([np.empty(0, np.int64), *(tensor.table().reshape(-1) for tensor in self.tensors)])
        record = Record(CHUNKS_PATH, "int64", cells.shape)
        record.cut_into_blocks()
        shards = {
            "save": self.save_id,
            "world_size": self.world_size,
            "nested": nested,
            "tensors": [tensor.record.to_json() for tensor in self.tensors],
            "chunk_counts": [len(tensor.chunks) for tensor in self.tensors],
            **({"bases": sorted(self.bases)} if self.bases else {}),
        }
        spec = Spec(self.tree, [record], metadata, checksums, shards)
        return Plan(spec, {0: BytesPayload(cells.tobytes())}, virtuals=virtual_datasets(self.tensors, self.save_id))

    def commit(self, write: Callable[[Place], int]) -> int:
        """Have `write` put the index in place, if every rank's file is there. Gives the size of them all."""
        present = self.folder.entries()
        wanted = [rank_file_name(self.save_id, rank) for rank in range(self.world_size)]
        if absent := [name for name in wanted if name not in present]:
            raise CheckpointError(
                f"{self.file} was not committed: rank 0 cannot see {listed(absent, 3)}. "
                "Save to a folder that all ranks share, and that no other job writes to."
            )
        nbytes = write(self.folder.child(INDEX_NAME))
        remove_uncommitted(self.folder, self._older_files)
        return nbytes + sum(present[name] or 0 for name in wanted)


def committed_save(folder: Place) -> str | None:
    """Give the id of the save that the folder's index stands for."""
    try:
        source = folder.child(INDEX_NAME).open()
    except FileNotFoundError:
        return None
    with closing(source), suppress(CheckpointError):
        index = open_native(source, verify=True)
        return None if index is None or index.spec.shards is None else index.spec.shards["save"]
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
