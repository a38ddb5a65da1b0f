"""The tensors and arrays of a Cerebras file."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
from h5py import h5d

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._foreign.storages import ViewPayload
from h5ckpt._format.blocks import View
from h5ckpt._format.dtypes import ITEMSIZE, NUMPY_TYPES
from h5ckpt._format.nodes import Node, Path
from h5ckpt._format.records import Record, checked_shape
from h5ckpt._io.sources import replaced
from h5ckpt._stores.base import Piece, Store, UnreadableRecord
from h5ckpt._stores.hdf5 import Hdf5View, Unusable, read_bytes
from h5ckpt._tree.datasets import Datasets
from h5ckpt._tree.encoding import Reference
from h5ckpt._tree.payloads import BytesPayload, Payload, PayloadStore, StoredPayload


class Arrays(Store):
    threads = 1  # h5py lets one thread in at a time

    def __init__(self, view: Hdf5View) -> None:
        self.name, self.records, self.view = view.source.name, [], view
        self.datasets = Datasets(self.name)  # of the tree
        self._numbers: dict[int, int] = {}

    def dataset(self, *names: str) -> tuple[str, h5d.DatasetID]:
        """Open the first of these names that exists."""
        try:
            name = next((name for name in names if self.view.find(name.strip("/")) is not None), names[0]).strip("/")
            return name, self.view.dataset(name)
        except Unusable as fault:
            raise CorruptCheckpointError(
                f"{self.name}: {names[-1]!r} {fault}. Its save may not have finished; use another checkpoint."
            ) from fault

    def tensor(self, name: str, dataset: h5d.DatasetID, is_bfloat16: bool) -> Reference:
        """Hard links to one dataset are tied."""
        if hash(dataset) not in self._numbers:
            stored = dataset.dtype
            if stored.name not in (("int16", "uint16") if is_bfloat16 else NUMPY_TYPES) or not stored.isnative:
                raise ValueError(f"{name!r} has the unexpected type {stored}")
            record = Record(name, "bfloat16" if is_bfloat16 else stored.name, tuple(dataset.shape), "cpu")
            record.cut_into_blocks(self.job_bytes)
            self._numbers[hash(dataset)] = len(self.records)
            self.records.append(record)
        number = self._numbers[hash(dataset)]
        return self._reference(self.records[number], StoredPayload(self, number), number)

    def _reference(self, record: Record, payload: Payload, identity: object) -> Reference:
        def node_at(path: Path) -> Node:
            path = self.datasets.path_for(path)
            index = self.datasets.link(path, identity) or self.datasets.add(record.linked_as(path, None), payload)
            return {"type": "tensor", "dataset": index}

        return Reference(node_at)

    def array(self, name: str, dataset: h5d.DatasetID, is_bfloat16: bool) -> Any:
        """NumPy has no bfloat16, so such an array comes back as a tensor."""
        if is_bfloat16:
            return self.tensor(name, dataset, is_bfloat16)
        if dataset.dtype.hasobject:
            raise ValueError(f"{name!r} holds references or variable-length data")
        array = np.empty(dataset.shape, dataset.dtype)
        if array.nbytes:
            read_bytes(dataset, 0, array.reshape(-1).view(np.uint8).data)
        return array

    def constant(self, name: str, shape: Any, dtype: str, value: Any) -> Reference:
        sizes = checked_shape([int(size) for size in shape])
        # Such a tensor costs the file nothing, whatever its size.
        if math.prod(sizes) * ITEMSIZE[dtype] > psutil.virtual_memory().total:
            raise CorruptCheckpointError(
                f"{self.name}: {name!r} is a constant tensor of shape {sizes}, larger than this machine's memory. "
                "If that is right, load it on a larger one."
            )
        one = PayloadStore(
            self.name, [Record(name, dtype, (1,))], {0: BytesPayload(_element(0 if value is None else value, dtype))}
        )
        record = Record(name, dtype, sizes, "cpu")
        record.cut_into_blocks()
        return self._reference(record, ViewPayload(one, 0, View(0, sizes, (0,) * len(sizes))), one)

    def read(self, pieces: Sequence[Piece]) -> None:
        for index, start, out in pieces:
            path = self.records[index].path
            try:
                if len(out):
                    read_bytes(self.view.dataset(path), start, out)
            except Unusable as fault:
                if not self.view.source.changed():
                    raise UnreadableRecord.of(self.name, path, str(fault)) from fault
            if self.view.source.changed():  # the format has no checksums
                raise replaced(self.name, path)

    def close(self) -> None:
        self.view.close()
        self.view.source.close()


def _element(value: Any, dtype: str) -> bytes:
    if dtype != "bfloat16":
        return np.array(value, dtype).tobytes()
    bits = int(np.array(value, np.float32).view(np.uint32))
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to_bytes(2, "little")  # rounded to the nearest, ties to even
