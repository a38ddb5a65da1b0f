"""Finds all that `load` would call corrupt: in the data, and then in the tree."""

from contextlib import closing
from typing import Any

import numpy as np

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, malformed
from h5ckpt._format.nodes import tagged_in
from h5ckpt._io.files import FileLike, StorageOptions, locate
from h5ckpt._load.archive_check import ArchiveCheck
from h5ckpt._load.arrays import ArrayReader, torch_decoder_for
from h5ckpt._load.opening import open_checkpoint
from h5ckpt._stores.base import Checkpoint
from h5ckpt._stores.verifying import Findings, verify_store
from h5ckpt._tree.decoding import Decoder


class _Unread(ArrayReader):
    """The values of tensors and arrays have no bearing on the tree, so they are not read a second time."""

    def __init__(self, checkpoint: Checkpoint, with_torch: bool) -> None:
        super().__init__(checkpoint.store)
        self._arrays_only = {node["dataset"] for node in tagged_in(checkpoint.spec.tree) if node.get("type") == "array"}
        self._lazy = None
        if with_torch:
            from h5ckpt._load.placement import Placement

            self._lazy = Placement(checkpoint.store, None)

    def tensor(self, index: int) -> Any:
        self._claims.owner_of(index, is_tensor=True)
        return object() if self._lazy is None else self._lazy.tensor(index)

    def array(self, index: int) -> np.ndarray:
        if index not in self._arrays_only:
            return super().array(index)
        record = self.store.records[self._claims.owner_of(index, is_tensor=False)]
        return np.empty(record.shape, record.dtype)


def verify_checkpoint(
    checkpoint: Checkpoint, progress: bool = False, share: slice = slice(None), findings: Findings | None = None
) -> None:
    archive = ArchiveCheck.of(checkpoint)
    verify_store(archive or checkpoint.store, progress, share, findings)
    nodes = [checkpoint.spec.metadata, checkpoint.spec.tree]
    with malformed(checkpoint.name, "the tree"):
        decoder = torch_decoder_for(nodes)
        reader = _Unread(checkpoint, with_torch=decoder is not None)
    for node in nodes:
        try:
            (decoder or Decoder)(reader, only_checking=True).decode_tree(node)
        except CheckpointError as error:  # for any other, it is this program that cannot load it
            if isinstance(error, CorruptCheckpointError):
                raise
    if archive is not None:
        archive.finish()


def verify(
    file: FileLike, *, allow_pickle: bool = False, progress: bool = False, storage_options: StorageOptions = None
) -> None:
    """Read a whole checkpoint, and raise `CorruptCheckpointError` naming each damaged tensor. Works without torch.

    `allow_pickle` matters only for a `torch.save` file that holds objects of unknown classes.
    """
    checkpoint = open_checkpoint(locate(file, storage_options), allow_pickle=allow_pickle, tolerant=True)
    with closing(checkpoint.store):
        verify_checkpoint(checkpoint, progress)
