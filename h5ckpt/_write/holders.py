"""The files that a save may leave bytes to, and what this process has verified of them."""

from collections.abc import Hashable, Iterable

from h5ckpt._io.locations import Place
from h5ckpt._stores.bases import open_base
from h5ckpt._stores.verifying import read_and_discard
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


class Holder:
    """An open checkpoint file."""

    def __init__(self, place: Place, verified: Verified) -> None:
        self.place, self.name, self.version = place, place.basename, place.version()
        checkpoint = open_base(place)
        self.spec, self.store, self._verified = checkpoint.spec, checkpoint.store, verified
        marks = ((index, self.store.fingerprint(index)) for index, r in enumerate(self.spec.records) if r.table_rows)
        self.contents = {index: Content.of(self.spec.records[index], mark) for index, mark in marks if mark}
        self.own = [index for index in self.contents if self.spec.records[index].base is None]
        self.damaged = dict(self.store.faults)

    def verify(self, indices: Iterable[int]) -> None:
        """Add to `damaged`. A file is a single point of failure for all that refer to it, so it is read once."""
        records, sound = self.spec.records, self._verified.of(self.place, self.version)
        unknown = [index for index in set(indices) if records[index].path not in sound and index not in self.damaged]
        try:
            read_and_discard(self.store, sorted(unknown), damaged=self.damaged)
        except OSError as error:
            self.damaged.update(dict.fromkeys(unknown, f"cannot be read ({error})"))
        sound.update(records[index].path for index in unknown if index not in self.damaged)

    def close(self) -> None:
        self.store.close()
