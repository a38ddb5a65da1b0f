"""Loads a checkpoint as NumPy arrays. Does not import torch."""

import sys
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import numpy as np

from h5ckpt._errors import CorruptCheckpointError, UnsupportedTypeError, malformed
from h5ckpt._format.dtypes import ITEMSIZE, NUMPY_TYPES
from h5ckpt._format.nodes import Node, datasets_in, select, tagged_in
from h5ckpt._format.spec import Record
from h5ckpt._load.opening import open_checkpoint
from h5ckpt._runtime.threads import batches, run_parallel
from h5ckpt._storage import FileLike, StorageOptions, locate
from h5ckpt._storage.records import Piece, RecordStore
from h5ckpt._tree.datasets import PayloadStore
from h5ckpt._tree.decoding import Decoder

_NEED_TORCH = ("torch", "device", "size", "meta", "sparse", "quantized", "wrapper")


class Claims:
    """Checks each number that a node gives for a dataset. No two nodes may give the same."""

    def __init__(self, store: RecordStore) -> None:
        self._store, self._given = store, set[int]()

    def owner_of(self, index: int, is_tensor: bool) -> int:
        records = self._store.records
        valid = type(index) is int and 0 <= index < len(records) and (records[index].device is not None) == is_tensor
        if not valid or index in self._given or not (is_tensor or records[index].dtype in NUMPY_TYPES):
            raise CorruptCheckpointError(
                f"{self._store.name}: the tree refers wrongly to dataset {index!r:.40}. Use another copy of the file."
            )
        self._given.add(index)
        return self._store.owner(index)


class ArrayReader:
    def __init__(self, store: RecordStore) -> None:
        self.store, self._claims = store, Claims(store)
        self._arrays: dict[int, np.ndarray] = {}  # by the owners of ties

    def read_ahead(self, indices: Iterable[int]) -> None:
        """Read these records in one parallel pass."""
        store, pieces = self.store, []
        for index in dict.fromkeys(map(store.owner, indices)):
            record = store.records[index]
            self._arrays[index] = np.empty(record.shape, numpy_dtype(record, store.name))
            raw = self._arrays[index].reshape(-1).view(np.uint8).data
            cuts = record.grid.cut(0, record.nbytes, store.job_bytes)
            pieces += [(stop - start, Piece(index, start, raw[start:stop])) for start, stop in cuts]
        run_parallel(store.read, batches(pieces, store.job_bytes), store.threads)
        store.confirm()

    def _array(self, owner: int) -> np.ndarray:
        if owner not in self._arrays:
            self.read_ahead([owner])
        return self._arrays[owner]

    def tensor(self, index: int) -> Any:
        return self._array(self._claims.owner_of(index, is_tensor=True))

    def array(self, index: int) -> np.ndarray:
        return self._array(self._claims.owner_of(index, is_tensor=False))


def numpy_dtype(record: Record, file: str) -> np.dtype:
    """Types that pack several values in one element, or that only torch has, come as their bits."""
    if record.dtype in NUMPY_TYPES:
        return np.dtype(record.dtype)
    if record.dtype != "bfloat16" and not record.dtype.startswith("float8"):
        return np.dtype(f"u{ITEMSIZE[record.dtype]}")
    try:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, record.dtype))
    except (ImportError, AttributeError) as error:
        raise UnsupportedTypeError(
            f"{file}: {record.path!r} is {record.dtype}, which NumPy gets from ml_dtypes. "
            "Run `pip install --upgrade ml_dtypes`, or install h5ckpt[numpy]."
        ) from error


def torch_decoder_for(node: Node) -> type[Decoder] | None:
    """Return the decoder that knows torch, if torch is imported already, or is installed and these nodes need it."""
    needs_torch = (
        found.get("type") in _NEED_TORCH or found.get("name") == "torch.version" for found in tagged_in(node)
    )
    if sys.modules.get("torch") is None and not any(needs_torch):
        return None
    try:
        from h5ckpt._tensors.from_nodes import TorchDecoder
    except ImportError:
        return None
    return TorchDecoder


def decode_plain(node: Node, file: str, path: str = "") -> Any:
    """Decode a node that needs no dataset."""
    decoder = torch_decoder_for(node) or Decoder
    return decoder(ArrayReader(PayloadStore(file, [], {}))).decode_tree(node, path)


# `h5ckpt.numpy.load`.


def load(file: FileLike, *, key: str | None = None, verify: bool = True, storage_options: StorageOptions = None) -> Any:
    """Load a checkpoint with a NumPy array for each tensor, without importing torch.

    bfloat16 and float8 take the dtypes of ml_dtypes. torch's dtypes and devices come as their names, and a sparse or
    quantized tensor as a dict of its parts.

    Args:
        file: Anything that `h5ckpt.load` opens.
        key: The tensor path of the only branch to read, such as "model".
        verify: Check each block against its checksum.
        storage_options: Passed to fsspec for a URI.
    """
    checkpoint, branch = open_checkpoint(locate(file, storage_options), verify=verify), (key or "").strip("/")
    with closing(checkpoint.store) as store:
        reader = ArrayReader(store)
        with malformed(store.name, "the tree"):
            node = select(checkpoint.spec.tree, branch, store.name)
            reader.read_ahead(datasets_in(node))
        return Decoder(reader).decode_tree(node, branch)
