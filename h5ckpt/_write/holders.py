"""The files that a save may leave bytes to, and what this process has verified of them."""

from collections.abc import Hashable, Iterable, Mapping

from h5ckpt._errors import logger
from h5ckpt._format.records import Record
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._io.locations import Place
from h5ckpt._io.sources import FileReplaced
from h5ckpt._stores.bases import open_base
from h5ckpt._stores.native import NativeStore
from h5ckpt._stores.verifying import read_and_discard
from h5ckpt._tree.payloads import Payload, StoredPayload
from h5ckpt._write.matching import Content

_FILES_REMEMBERED = 256


class Verified:
    """Remembers which records were sound, for as long as their file stays as it was."""

    def __init__(self) -> None:
        self._paths: dict[Hashable, tuple[Hashable, set[str]]] = {}

    def of(self, place: Place, version: Hashable) -> set[str]:
        known = self._paths.pop(place.identity, None)
        self._paths[place.identity] = known if known and known[0] == version else (version, set())
        if len(self._paths) > _FILES_REMEMBERED:
            del self._paths[next(iter(self._paths))]
        return self._paths[place.identity][1]


class BaseFile:
    """An open checkpoint file, whose records a save may refer to."""

    def __init__(self, place: Place, verified: Verified) -> None:
        self.place, self.name, self.version = place, place.basename, place.version()
        checkpoint = open_base(place)
        assert isinstance(checkpoint.store, NativeStore)
        self.spec, self.store, self._verified = checkpoint.spec, checkpoint.store, verified
        marks = ((index, self.store.fingerprint(index)) for index, r in enumerate(self.spec.records) if r.table_rows)
        self.contents = {index: Content.of(self.spec.records[index], mark) for index, mark in marks if mark}
        self.own = [index for index in self.contents if self.spec.records[index].base is None]
        self.damaged = dict(self.store.faults)
        self._spellings: dict[str, bool] = {}

    def verify(self, indices: Iterable[int]) -> bool:
        """Add those that fail their checksums to `damaged`, and tell whether all could be read.

        A file is a single point of failure for all that refer to it, so each process reads it once.
        """
        records, sound = self.spec.records, self._verified.of(self.place, self.version)
        unknown = [index for index in set(indices) if records[index].path not in sound and index not in self.damaged]
        try:
            read_and_discard(self.store, sorted(unknown), damaged=self.damaged)
        except (OSError, FileReplaced) as error:
            logger.warning("%s cannot be read just now, so this save does without it: %s", self.place.name, error)
            return False
        sound.update(records[index].path for index in unknown if index not in self.damaged)
        return True

    def holds_all(self, wanted: Mapping[str, Content]) -> bool:
        """Tell whether it was saved with these contents under these paths."""
        marks = ((record, self.store.saved_fingerprint(index)) for index, record in self.own_records())
        return wanted.items() <= {record.path: Content.of(record, mark) for record, mark in marks if mark}.items()

    def own_records(self) -> list[tuple[int, Record]]:
        """Unlike `own`, this includes those of a file that another HDF5 program has rewritten."""
        return [
            (index, record) for index, record in enumerate(self.spec.records) if record.table_rows and not record.base
        ]

    def is_source_of(self, payload: Payload) -> bool:
        """Tell whether a payload is a lazy tensor that reads from this very file."""
        if not isinstance(payload, StoredPayload):
            return False
        extent = next(payload.store.extents(payload.record), None)
        return extent is not None and self._is_at(extent.source.path or extent.source.name)

    def _is_at(self, name: str) -> bool:
        if name not in self._spellings:
            is_local = isinstance(self.place, LocalPath)
            self._spellings[name] = name == self.place.name or (
                is_local and LocalPath(name).identity == self.place.identity
            )
        return self._spellings[name]

    def close(self) -> None:
        self.store.close()
