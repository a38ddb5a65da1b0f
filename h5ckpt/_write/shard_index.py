"""The index of a sharded checkpoint, as the plan of a file."""

import functools
import pickle
import re
from collections.abc import Iterable, Sequence, Set
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from h5ckpt._format.nodes import Node
from h5ckpt._format.records import Record
from h5ckpt._format.shards import CHUNKS_PATH, PLACEHOLDER_SAVE, ShardedTensor, virtual_datasets
from h5ckpt._format.spec import Spec
from h5ckpt._format.virtual import Virtual
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._tree.payloads import BytesPayload
from h5ckpt._write.plan import Plan


class ShardIndex(NamedTuple):
    tree: Node
    packed_tensors: bytes  # the same for all saves of one structure, so it is packed and unpacked only once
    metadata: Node
    checksums: bool
    nested: bool = True
    run: dict[str, Any] | None = None

    def plan(self, save_id: str, world_size: int, bases: Iterable[str], nonfinite: Set[str] | None = None) -> Plan:
        """`nonfinite` has the paths in the ranks' files that hold NaN or inf, if those were noted."""
        cells, described, virtuals = _unpacked(self.packed_tensors)
        record = Record(CHUNKS_PATH, "int64", (len(cells) // 8,))
        record.cut_into_blocks()
        shards = {"save": save_id, "world_size": world_size, "nested": self.nested, **described}
        if bases := sorted(bases):
            shards["bases"] = bases
        spec = Spec(self.tree, [record], self.metadata, self.checksums, shards, run=self.run)
        spec.nonfinite = None if nonfinite is None else self._whole_paths(nonfinite)
        return Plan(spec, {0: BytesPayload(cells)}, virtuals=virtuals)

    def _whole_paths(self, in_ranks: Set[str]) -> list[str]:
        wholes = (
            {chunk: record.path for record, _, chunks in pickle.loads(self.packed_tensors) for chunk in chunks}
            if in_ranks
            else {}
        )
        # The others are in values that a rank keeps for itself, which are named for their paths.
        return sorted({wholes.get(path) or re.sub(r"^values/(\d+@)?", "", unquote(path)) for path in in_ranks})


def packed(tensors: Sequence[ShardedTensor]) -> bytes:
    plain = [(tensor.record, tensor.table(), [chunk.path for chunk in tensor.chunks]) for tensor in tensors]
    return pickle.dumps(plain, pickle.HIGHEST_PROTOCOL)


@functools.lru_cache(maxsize=2)
@collector_paused
def _unpacked(packed_tensors: bytes) -> tuple[bytes, dict[str, Any], list[Virtual]]:
    """Give the table of chunks, the spec's members that describe the tensors, and their virtual datasets."""
    tensors = pickle.loads(packed_tensors)
    cells = np.concatenate([np.empty(0, np.int64), *(table.reshape(-1) for _, table, _ in tensors)])
    described = {
        "tensors": [record.to_json() for record, _, _ in tensors],
        "chunk_counts": [len(table) for _, table, _ in tensors],
    }
    return cells.tobytes(), described, virtual_datasets(tensors, PLACEHOLDER_SAVE)
