"""Finds all that `load` would call corrupt: in the data, and then in the tree."""

from contextlib import closing
from typing import Any

import numpy as np

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, NewerFormatError, malformed
from h5ckpt._format.nodes import tagged_in
from h5ckpt._io.files import FileLike, StorageOptions, locate
from h5ckpt._io.locations import Location, Place
from h5ckpt._load.archive_check import ArchiveCheck
from h5ckpt._load.arrays import ArrayReader, torch_decoder_for
from h5ckpt._load.opening import identified, open_identified
from h5ckpt._stores.base import Checkpoint
from h5ckpt._stores.folders import checkpoints_in, is_written_by_frameworks, layout_of, require_whole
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


def verify_one(
    location: Location,
    *,
    is_member: bool,
    allow_pickle: bool = False,
    progress: bool = False,
    findings: Findings | None = None,
) -> bool:
    """Return whether it has checksums. A member of a folder may be one object, which is checked but not built."""
    with identified(location) as found:
        checkpoint = open_identified(
            *found, verify=True, allow_pickle=allow_pickle, tolerant=True, may_be_lost=is_member
        )
    with closing(checkpoint.store):
        verify_checkpoint(checkpoint, progress, findings=findings)
    return checkpoint.spec.checksums


def verify_folder(folder: Place, rank: int = 0, world_size: int = 1) -> None:
    """Verify this rank's share of the files in a framework's folder, before stock code reads them unchecked."""
    require_whole(folder)
    for number, member in enumerate(checkpoints_in(folder)):
        is_sharded = member.is_folder()
        if is_sharded or number % world_size == rank:
            verify_data(member, slice(rank, None, world_size) if is_sharded else slice(None))


def verify_data(member: Place, share: slice = slice(None)) -> None:
    """Raise for damage alone. A file that we cannot open for another reason is left to the code that wrote it."""
    try:
        with identified(member) as found:
            store = open_identified(*found, verify=True, allow_pickle=False, tolerant=True, may_be_lost=True).store
    except (CorruptCheckpointError, NewerFormatError):
        raise
    except CheckpointError as error:
        if is_written_by_frameworks(member.basename):
            raise CorruptCheckpointError(str(error)) from error
        return
    with closing(store):
        verify_store(store, share=share)


def verify(
    file: FileLike, *, allow_pickle: bool = False, progress: bool = False, storage_options: StorageOptions = None
) -> None:
    """Read a whole checkpoint, and raise `CorruptCheckpointError` naming each damaged tensor. Works without torch.

    In a framework's folder, that is each file with weights or other state. `allow_pickle` matters only for a
    `torch.save` file that holds objects of unknown classes.
    """
    location, members = locate(file, storage_options), list[Location]()
    location.wait_for_saves()
    if isinstance(location, Place) and location.is_folder() and layout_of(location.entries()):
        require_whole(location)
        members += checkpoints_in(location)
    for member in members or [location]:
        verify_one(member, is_member=member is not location, allow_pickle=allow_pickle, progress=progress)
