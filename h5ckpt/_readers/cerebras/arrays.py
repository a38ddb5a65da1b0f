"""The tensors and arrays of a Cerebras file."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
import torch
from h5py import h5d

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._format.dtypes import ITEMSIZE, NUMPY_TYPES
from h5ckpt._format.records import Record, checked_shape
from h5ckpt._io.sources import replaced
from h5ckpt._stores.base import Piece, Store, UnreadableRecord
from h5ckpt._stores.hdf5 import Hdf5View, Unusable, read_bytes
from h5ckpt._tensors.backing import Backing
from h5ckpt._tensors.lazy import lazy_tensor
from h5ckpt._tensors.raw import TORCH_DTYPES


class Arrays(Store):
    threads = 1  # h5py lets one thread in at a time

    def __init__(self, view: Hdf5View) -> None:
        self.name, self.records, self.view = view.source.name, [], view
        self._backings: dict[int, Backing] = {}

    def dataset(self, *names: str) -> tuple[str, h5d.DatasetID]:
        """Open the first of these names that exists."""
        try:
            name = next((name for name in names if self.view.find(name.strip("/")) is not None), names[0]).strip("/")
            return name, self.view.dataset(name)
        except Unusable as fault:
            raise CorruptCheckpointError(
                f"{self.name}: {names[-1]!r} {fault}. Its save may not have finished; use another checkpoint."
            ) from fault

    def tensor(self, name: str, dataset: h5d.DatasetID, is_bfloat16: bool) -> torch.Tensor:
        """Give a lazy tensor. Hard links to one dataset are tied."""
        if hash(dataset) not in self._backings:
            stored = dataset.dtype
            if stored.name not in (("int16", "uint16") if is_bfloat16 else NUMPY_TYPES) or not stored.isnative:
                raise ValueError(f"{name!r} has the unexpected type {stored}")
            record = Record(name, "bfloat16" if is_bfloat16 else stored.name, tuple(dataset.shape), "cpu")
            record.cut_into_blocks(self.job_bytes)
            self._backings[hash(dataset)] = Backing(self, len(self.records), keep=False)
            self.records.append(record)
        return lazy_tensor(self._backings[hash(dataset)])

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

    def constant(self, name: str, shape: Any, dtype: str, value: Any) -> torch.Tensor:
        sizes = checked_shape([int(size) for size in shape])
        # Such a tensor costs the file nothing, whatever its size.
        if math.prod(sizes) * ITEMSIZE[dtype] > psutil.virtual_memory().total:
            raise CorruptCheckpointError(
                f"{self.name}: {name!r} is a constant tensor of shape {sizes}, larger than this machine's memory. "
                "If that is right, load it on a larger one."
            )
        return torch.full((), 0 if value is None else value, dtype=TORCH_DTYPES[dtype], device="cpu").expand(sizes)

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
