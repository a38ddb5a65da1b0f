"""Checks that `torch.load` finds in a torch-compatible file just what h5ckpt does."""

from collections.abc import Sequence
from typing import Any

from h5ckpt._errors import CorruptCheckpointError, NewerFormatError, malformed
from h5ckpt._format import zips
from h5ckpt._format.containers import Changed
from h5ckpt._io.sources import replaced
from h5ckpt._runtime.threads import run_parallel
from h5ckpt._stores.base import Checkpoint, Piece, Store
from h5ckpt._stores.native import NativeStore
from h5ckpt._write.torch_archive import Archive, RecordCrcs
from h5ckpt._write.torch_pickle import VERSION


class ArchiveCheck(Store):
    """Verify this in place of the checkpoint's store, so that the data is read once, and then call `finish`."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ArchiveCheck | None":
        store = checkpoint.store
        if not isinstance(store, NativeStore):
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
        """Build every byte of the archive again from the HDF5 view, and compare."""
        if not self._store.is_intact:
            raise self._fault("its HDF5 structure was changed")
        if self._spec.torch is None or any(record.compression or record.base for record in self.records):
            raise self._fault("its spec describes no zip archive")
        with malformed(self.name, "the description of the zip archive"):
            try:
                self._compare(self._archive(self._spec.torch))
            except Changed:
                raise replaced(self.name) from None

    def _archive(self, described: dict[str, Any]) -> Archive:
        if described["version"] > VERSION:
            raise NewerFormatError(f"{self.name} has a newer pickle than this release can check. Upgrade h5ckpt.")
        if described["numpy"] not in ("numpy.core", "numpy._core"):
            raise ValueError("it names an unknown module for NumPy")
        recipes = described["recipes"]
        return Archive(self._spec, self._bytes_of, self._crcs, described["numpy"], lambda _, n: recipes.get(str(n)))

    def _compare(self, archive: Archive) -> None:
        size = self._store.source.size
        offsets = {index: next(self._store.extents(index)).offset for index in archive.placed_records()}
        archive.place(offsets, size)

        def compare_margins(index: int) -> None:
            lead, part = archive.lead(index), f"the zip header of {self.records[index].path!r}"
            self._expect(offsets[index] - len(lead), lead, part)
            self._expect(offsets[index] + self.records[index].nbytes, archive.trail(index), part)

        self._expect(0, zips.USER_BLOCK, "the start of its zip archive")
        run_parallel(compare_margins, offsets, self.threads)
        for offset, raw in archive.tail_parts():
            self._expect(offset, raw, "its pickle or its zip directory")

    def _bytes_of(self, index: int, start: int, stop: int) -> bytes:
        self._store.read([Piece(index, start, memoryview(raw := bytearray(stop - start)))])
        return bytes(raw)

    def _expect(self, offset: int, raw: bytes, part: str) -> None:
        if offset < 0 or self._store.source.read(offset, len(raw)) != raw:
            raise replaced(self.name) if self._store.source.changed() else self._fault(f"{part} differs")

    def _fault(self, problem: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"{self.name} is damaged or was edited: {problem}, so torch.load may fail on it, or give other values "
            "than h5ckpt does. The tensors are sound, and `h5ckpt convert` writes a whole file from them."
        )
