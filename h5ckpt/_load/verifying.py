"""Finds all that `load` would call corrupt: in the data, and then in the tree."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, NewerFormatError, UnsupportedTypeError, malformed
from h5ckpt._format import zips
from h5ckpt._format.nodes import Node, join, names_for, tagged_in, type_of
from h5ckpt._load.arrays import ArrayReader, torch_decoder_for
from h5ckpt._load.opening import identified, open_identified
from h5ckpt._read.folders import checkpoints_in, is_always_openable, is_written_by_a_framework, layout_of, require_whole
from h5ckpt._read.foreign.torch_files import Refused, open_torch_file, zip_entries
from h5ckpt._read.native import NativeStore
from h5ckpt._read.validation import Findings, verify_store
from h5ckpt._runtime.threads import run_parallel
from h5ckpt._storage import FileLike, StorageOptions, locate
from h5ckpt._storage.locations import Location, Place
from h5ckpt._storage.records import Checkpoint, Piece, RecordStore
from h5ckpt._storage.sources import FileReplaced, replaced
from h5ckpt._tree.decoding import Decoder
from h5ckpt._write.torch_archive import VERSION, Archive, RecordCrcs, TailMember

# Checks that `torch.load` finds in a torch-compatible file just what h5ckpt does.


_STEP_BYTES = 4 << 20
# These say how a value is kept, and not what it is.
_INCIDENTAL = frozenset(["same_as", "descr", "coalesced"])


class ArchiveCheck(RecordStore):
    """Verify this in place of the checkpoint's store, so that the data is read once, and then call `finish`."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ArchiveCheck | None":
        store = checkpoint.store
        if checkpoint.format != "h5ckpt" or not isinstance(store, NativeStore):
            return None
        # A copy made by an HDF5 tool may have lost the archive, and is then a plain file.
        is_archive = store.source.read(0, 2) == b"PK" or (store.is_intact and checkpoint.spec.torch is not None)
        return cls(checkpoint, store) if is_archive else None

    def __init__(self, checkpoint: Checkpoint, store: NativeStore) -> None:
        self._spec, self._store, self._crcs = checkpoint.spec, store, RecordCrcs(store.records)
        self.name, self.records, self.faults = store.name, store.records, store.faults
        self.job_bytes, self.threads = store.job_bytes, store.threads

    def read(self, pieces: Sequence[Piece]) -> None:
        self._store.read(pieces)
        for piece in pieces:
            self._crcs.note(*piece)

    def owner(self, index: int) -> int:
        return self._store.owner(index)

    def structure_faults(self) -> dict[str, str]:
        return self._store.structure_faults()

    def finish(self) -> None:
        if not self._store.is_intact:
            raise self._fault("its HDF5 structure was changed")
        if self._spec.torch is None or any(record.compression or record.base for record in self.records):
            raise self._fault("its spec describes no zip archive")
        with malformed(self.name, "the description of the zip archive"):
            if self._spec.torch["version"] > VERSION:
                raise NewerFormatError(f"{self.name} has a newer archive than this release can check. Upgrade h5ckpt.")
        try:
            with malformed(self.name, "its zip archive"):
                self._check_zip()
                self._compare_trees()
        except (FileReplaced, _Fault):
            raise
        except (Refused, UnsupportedTypeError):  # we cannot follow this pickle, whose bytes are as they were saved
            pass
        except CheckpointError as error:
            raise self._fault("its pickle or its zip directory is malformed") from error

    def _check_zip(self) -> None:
        """Build every byte around the members again, from the HDF5 view and the sizes of the others, and compare."""
        source, records = self._store.source, self.records
        offsets = {
            index: next(self._store.extents(index)).offset for index, own in enumerate(records) if own.table_rows
        }
        placed = {f"data/{index}" for index in offsets} | {member.name for member in zips.FIRST_MEMBERS}
        others = sorted((offset, name, nbytes) for name, offset, nbytes in zip_entries(source) if name not in placed)
        tail = [TailMember(name, nbytes, self._chunks(offset, nbytes)) for offset, name, nbytes in others]
        archive = Archive(records, self._crcs, tail)
        archive.place(offsets, source.size)

        def compare_margins(index: int) -> None:
            lead, part = archive.lead(index), f"the zip header of {records[index].path!r}"
            self._expect(offsets[index] - len(lead), lead, part)
            self._expect(offsets[index] + records[index].nbytes, archive.trail(index), part)

        self._expect(0, zips.USER_BLOCK, "the start of its zip archive")
        run_parallel(compare_margins, offsets, self.threads)
        for offset, raw in archive.tail_parts():
            self._expect(offset, raw, "its pickle or its zip directory")

    def _chunks(self, offset: int, nbytes: int) -> Iterator[bytes]:
        for start in range(offset, offset + nbytes, _STEP_BYTES):
            yield self._store.source.read(start, min(_STEP_BYTES, offset + nbytes - start))

    def _expect(self, offset: int, raw: bytes, part: str) -> None:
        if offset < 0 or self._store.source.read(offset, len(raw)) != raw:
            raise replaced(self.name) if self._store.source.changed() else self._fault(f"{part} differs")

    def _compare_trees(self) -> None:
        theirs = open_torch_file(self._store.source, verify=False).checkpoint
        same_data = functools.partial(_has_same_data, self._store, theirs.store)
        comparison = _TreeComparison(same_data, self._spec.has_whole_objects)
        if (path := comparison.first_difference(self._spec.tree, theirs.spec.tree, "")) is not None:
            raise self._fault(f"its pickle has another value for {path or 'the saved object'!r}")

    def _fault(self, problem: str) -> CorruptCheckpointError:
        return _Fault(
            f"{self.name} is damaged or was edited: {problem}, so torch.load may fail on it, or give other values "
            "than h5ckpt does. The tensors are sound, and `h5ckpt convert` writes a whole file from them."
        )


class _Fault(CorruptCheckpointError):
    pass


class _TreeComparison:
    """Compares the tree with what the restricted unpickler makes of the pickle, which leaves objects unbuilt."""

    def __init__(self, same_data: Any, has_whole_objects: bool) -> None:
        self._same_data, self._has_whole_objects = same_data, has_whole_objects

    def first_difference(self, ours: Any, theirs: Any, path: str) -> str | None:
        if self._is_object(ours, theirs):
            return None
        if type(ours) is not type(theirs) or (isinstance(ours, list) and len(ours) != len(theirs)):
            return path
        if isinstance(ours, list):
            return self._among(ours, theirs, [join(path, str(place)) for place in range(len(ours))])
        if not isinstance(ours, dict):
            return None if ours == theirs else path
        if ours.keys() - _INCIDENTAL != theirs.keys() - _INCIDENTAL:
            return path
        if "dataset" in ours and not self._same_data(ours["dataset"], theirs["dataset"]):
            return path
        names = [name for name in ours if name not in _INCIDENTAL and name not in ("dataset", "values")]
        if ours.get("type") in ("set", "frozenset") and dict in map(type, ours["items"]):  # objects sort otherwise
            names.remove("items")
        if any(self.first_difference(ours[name], theirs[name], path) is not None for name in names):
            return path
        paths = [join(path, name) for name in names_for(ours["keys"])] if "values" in ours else []
        return self._among(ours["values"], theirs["values"], paths) if paths else None

    def _among(self, ours: list[Node], theirs: list[Node], paths: list[str]) -> str | None:
        differences = map(self.first_difference, ours, theirs, paths)
        return next((path for path in differences if path is not None), None)

    def _is_object(self, ours: Node, theirs: Node) -> bool:
        """Only an object's own code knows how its pickle relates to its node."""
        if isinstance(ours, dict) and ("class" in ours or "factory" in ours or ours.get("type") == "registered"):
            return True
        return type_of(theirs) == "unsaved" and (self._has_whole_objects or type_of(ours) not in _ALWAYS_REBUILT)


_ALWAYS_REBUILT = frozenset([None, "dict", "list", "tuple", "ordered_dict"])


def _has_same_data(ours: RecordStore, theirs: RecordStore, own: int, their: int) -> bool:
    """A tensor that is the same view of the same bytes in the file is not read again."""
    record, other = ours.records[own], theirs.records[their]
    if (record.nbytes, record.device is None) != (other.nbytes, other.device is None):
        return False
    if record.device is not None and (record.dtype, record.shape) != (other.dtype, other.shape):
        return False
    if not record.nbytes or (record.device is not None and _place_of(ours, own) == _place_of(theirs, their)):
        return True
    for start in range(0, record.nbytes, _STEP_BYTES):
        first, second = (bytearray(min(_STEP_BYTES, record.nbytes - start)) for _ in range(2))
        ours.read([Piece(own, start, memoryview(first))])
        theirs.read([Piece(their, start, memoryview(second))])
        if first != second:
            return False
    return True


def _place_of(store: RecordStore, index: int) -> object:
    shape = store.records[index].shape
    (origin,) = store.origins(index, (0,) * len(shape), shape)
    extent = next(origin.store.extents(origin.record), None)
    return object() if extent is None else (extent.offset, origin.view)


class _EmptyReader(ArrayReader):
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
        reader = _EmptyReader(checkpoint, with_torch=decoder is not None)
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


def verify_folder(folder: Place, rank: int = 0, world_size: int = 1, may_lack_files: bool = False) -> None:
    """Verify this rank's share of the files in a framework's folder, before stock code reads them unchecked."""
    if not may_lack_files:
        require_whole(folder)
    for number, member in enumerate(checkpoints_in(folder)):
        is_sharded = member.is_folder()
        if is_sharded or number % world_size == rank:
            verify_data(member, slice(rank, None, world_size) if is_sharded else slice(None))


def verify_data(member: Place, share: slice = slice(None)) -> None:
    """Raise for damage alone. A file that we cannot open for another reason is left to the code that wrote it."""
    is_damage = is_written_by_a_framework(member.basename)
    try:
        with identified(member) as found:
            is_damage = is_always_openable(member.basename)
            store = open_identified(*found, verify=True, allow_pickle=False, tolerant=True, may_be_lost=True).store
    except (CorruptCheckpointError, NewerFormatError):
        raise
    except CheckpointError as error:
        if is_damage:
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
