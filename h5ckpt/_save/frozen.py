"""`SaveArgs(frozen=True)`: tensors whose digests are remembered, so that a later save need not copy them."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass

from h5ckpt._errors import CheckpointError
from h5ckpt._storage.locations import Place
from h5ckpt._tensors.payloads import TensorPayload, digests
from h5ckpt._tensors.raw import is_in_memory
from h5ckpt._write.plan import DedupSource, FilePlan, Reference, Written


@dataclass
class _FrozenEntry:
    digest: int
    has_just_changed: bool
    reference: Reference | None = None  # where another file holds it
    file_version: Hashable = None


class _SkippedPayload(TensorPayload):
    """Is not staged. It is read from the live tensor only if its file turns out to be lost."""

    __slots__ = ("_digest", "_nbytes", "_path", "_was_read")
    mutable = False

    def __init__(self, live: TensorPayload, path: str, nbytes: int, digest: int) -> None:
        super().__init__(live.tensor.detach(), live.form, live.storage)
        self.address, self._was_read, self._path, self._nbytes, self._digest = 0, False, path, nbytes, digest

    def fill(self, start: int, out: memoryview) -> None:
        self._was_read = True
        self._require_memory("The checkpoint")
        super().fill(start, out)

    def _require_memory(self, file: str) -> None:
        """A sharding wrapper may have freed it since the call."""
        if not is_in_memory(self.tensor):
            raise self._changed(file)

    def check(self, file: str) -> None:
        if self._was_read:
            self._require_memory(file)
            if digests({0: TensorPayload(self.tensor, self.form)}, {0: self._nbytes})[0] != self._digest:
                raise self._changed(file)

    def _changed(self, file: str) -> CheckpointError:
        return CheckpointError(
            f"{file} was not saved: {self._path!r} is marked frozen, but changed while it was being written. "
            "Save again, and keep frozen=True for tensors that do not change."
        )


class FrozenTensors:
    """What a saver remembers. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _FrozenEntry] = {}

    def skip_unchanged(self, plan: FilePlan, dedup_source: DedupSource) -> "FrozenSkips":
        """Swap the payload of each frozen tensor that is as it was when last saved, as are the files that hold it."""
        kept: dict[Hashable, _FrozenEntry] = {}
        skips = FrozenSkips()
        version_of = functools.cache(lambda name: dedup_source.folder.child(name).version_if_cheap())
        base = None
        if dedup_source.new_file is None:
            base = dedup_source.earlier[0].identity, dedup_source.earlier[0].version_if_cheap()
        scope, records = (dedup_source.folder.identity, base, dedup_source.relative_dir), plan.spec.records
        frozen = {
            index: payload
            for index, payload in plan.payloads.items()
            if isinstance(payload, TensorPayload) and payload.form.frozen and payload.storage is not None
        }
        for index, digest in digests(frozen, {index: records[index].nbytes for index in frozen}).items():
            record = records[index]
            earlier = self._entries.get(key := (scope, record.path, record.dtype, record.shape))
            has_changed = earlier is not None and earlier.digest != digest
            entry = _FrozenEntry(digest, has_changed)
            if earlier is not None and not has_changed:
                entry, earlier.has_just_changed = earlier, False
            skips.entries[index], kept[key], reference = entry, entry, entry.reference
            if has_changed and earlier and earlier.has_just_changed:  # it is being trained, so it stays in the step
                continue
            plan.frozen[index] = reference if reference and version_of(reference.file) == entry.file_version else None
            if plan.frozen[index]:
                skipped = _SkippedPayload(frozen[index], record.path, record.nbytes, digest)
                plan.payloads[index] = skips.payloads[index] = skipped
        self._entries = kept or self._entries
        return skips


class FrozenSkips:
    """The frozen tensors of one save, by their records."""

    def __init__(self) -> None:
        self.entries: dict[int, _FrozenEntry] = {}
        self.payloads: dict[int, _SkippedPayload] = {}

    def check(self, file: str) -> None:
        for payload in self.payloads.values():
            payload.check(file)

    def record_locations(self, written: Written, folder: Place) -> None:
        versions = {name: folder.child(name).version_if_cheap() for name in written.bases}
        for index, entry in self.entries.items():
            entry.reference = written.frozen.get(index)
            entry.file_version = entry.reference and versions[entry.reference.file]
