"""`SaveArgs(frozen=True)`: tensors whose checksums are remembered, so that a later save need not read them."""

import functools
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch

from h5ckpt._errors import CheckpointError
from h5ckpt._io.locations import Place
from h5ckpt._save.sampling import PendingSamples
from h5ckpt._save.watching import StorageWatch, existing_watch, may_miss_writes, start_watching
from h5ckpt._tensors import private
from h5ckpt._tensors.payloads import TensorPayload
from h5ckpt._write.plan import Basis, Plan, Reference, Written

# Smaller ones are cheap to compare, and statistics that kernels update without a trace are mostly among them.
_MOST_BYTES_ALWAYS_READ = 16 << 10


@dataclass
class _FrozenEntry:
    watch: StorageWatch
    stamp: Hashable
    reference: Reference | None = None  # where another file holds it
    file_version: Hashable = None


def _versions(payload: TensorPayload) -> tuple[int, int]:
    return private.version(payload.tensor), 0 if payload.whole is None else private.version(payload.whole)


class _SkippedPayload(TensorPayload):
    """Is not staged. It is read from the live tensor only if its file turns out to be lost."""

    __slots__ = ("_path", "_seen", "_watch", "was_read")
    mutable = False

    def __init__(self, live: TensorPayload, path: str, watch: StorageWatch) -> None:
        super().__init__(live.tensor.detach(), live.form, live.storage)
        self.whole, self.address, self.was_read, self._path = live.whole, 0, False, path
        self._watch = watch
        self._seen = self._state()

    def _state(self) -> Hashable:
        return _versions(self), self._watch.stamp(), self.tensor.untyped_storage().data_ptr()

    def fill(self, start: int, out: memoryview) -> None:
        self.was_read = True
        self.check("The checkpoint")
        super().fill(start, out)

    def check(self, file: str) -> None:
        if self.was_read and self._state() != self._seen:
            raise CheckpointError(
                f"{file} was not saved: {self._path!r} is marked frozen, but changed while it was being written. "
                "Save again, and keep frozen=True for tensors that do not change."
            )


class FrozenTensors:
    """What a saver remembers. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _FrozenEntry] = {}
        self._storages: dict[str, weakref.ref[torch.UntypedStorage]] = {}  # at each path, in the last save
        self._replaced: set[str] = set()  # the paths whose storage was new in the last save
        self._watches: list[StorageWatch] = []

    def skip_unchanged(self, plan: Plan, basis: Basis) -> "FrozenSkips":
        """Swap the payload of each frozen tensor that is as it was when last saved, as are the files that hold it."""
        kept: dict[Hashable, _FrozenEntry] = {}
        skips, version_of = FrozenSkips(), functools.cache(lambda name: basis.folder.child(name).version_if_cheap())
        base = (basis.earlier[0].identity, basis.earlier[0].version_if_cheap()) if basis.new_file is None else None
        scope = basis.folder.identity, base, basis.way_there
        frozen = {
            index: payload
            for index, payload in plan.payloads.items()
            if isinstance(payload, TensorPayload) and payload.form.frozen and payload.storage is not None
            if plan.spec.records[index].nbytes > _MOST_BYTES_ALWAYS_READ
            if not payload.tensor.is_inference()  # those have no version counter
        }
        for index, (watch, stamp) in self._stamps(plan, frozen).items():
            payload, record = frozen[index], plan.spec.records[index]
            tensor = payload.tensor
            geometry = tensor.data_ptr(), record.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
            entry = self._entries.get(key := (scope, geometry, record.dtype))
            if entry is None or entry.watch is not watch or entry.stamp != stamp:
                entry = _FrozenEntry(watch, stamp)
            skips.entries[index], kept[key], reference = entry, entry, entry.reference
            plan.frozen[index] = reference if reference and version_of(reference.file) == entry.file_version else None
            if plan.frozen[index]:
                plan.payloads[index] = skips.payloads[index] = _SkippedPayload(payload, record.path, watch)
        self._entries = kept or self._entries
        return skips

    def _stamps(self, plan: Plan, frozen: Mapping[int, TensorPayload]) -> dict[int, tuple[StorageWatch, Hashable]]:
        """Give a value that changes with each write, for those of the tensors that have one."""
        if not frozen:
            return {}
        storages = {index: payload.storage for index, payload in frozen.items() if payload.storage is not None}
        by_path = {plan.spec.records[index].path: storage for index, storage in storages.items()}
        replaced = {path for path, last in self._storages.items() if last() is not by_path.get(path)}
        temporary = replaced & self._replaced  # made anew for each save, and so not worth a search
        self._storages, self._replaced = {path: weakref.ref(storage) for path, storage in by_path.items()}, replaced
        new = [storage for path, storage in by_path.items() if path not in temporary and not existing_watch(storage)]
        self._watches += start_watching(new) if new else []
        watches = {index: watch for index, storage in storages.items() if (watch := existing_watch(storage))}
        self._watches = list(watches.values())
        counts = {index: count for index, watch in watches.items() if (count := watch.stamp()) is not None}
        # On a GPU, taking samples waits for the work queued so far.
        sampled = {index: frozen[index] for index in counts} if may_miss_writes() else {}
        samples = PendingSamples(plan.spec.records, sampled).as_of_now(None) if sampled else {}
        return {
            index: (watches[index], (count, _versions(frozen[index]), samples.get(index)))
            for index, count in counts.items()
        }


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
