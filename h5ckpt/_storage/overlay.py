"""A sharded checkpoint of which this host has some files on a disk of its own."""

from collections.abc import Hashable
from contextlib import suppress

from h5ckpt._format.shards import RANK_FILE
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place
from h5ckpt._storage.sinks import Sink, WriteMode
from h5ckpt._storage.sources import Source


class _LocalCopy(LocalPath):
    def open(self) -> Source:
        source = super().open()
        source.is_local_copy = True
        return source


class FolderWithLocalCopies(Place):
    """For reading. A rank's file has its save's id in its name, so a local file of that name is a copy of it.

    It also stands for the index within the folder, whose parent must lead back here.
    """

    def __init__(self, place: Place, copies: Place, folder: "FolderWithLocalCopies | None" = None) -> None:
        self.name, self._place, self._copies, self._folder = place.name, place, copies, folder

    def child(self, name: str) -> Place:
        if not RANK_FILE.fullmatch(name):
            return FolderWithLocalCopies(self._place.child(name), self._copies, self)
        with suppress(OSError):  # a failing local disk is as good as an empty one
            if isinstance(copy := self._copies.child(name), LocalPath) and copy.exists():
                return _LocalCopy(copy.name, copy.path)
        return self._place.child(name)

    def prefers_one_reader(self) -> bool:
        with suppress(OSError):
            if any(map(RANK_FILE.fullmatch, self._copies.entries())):
                return True
        return self._place.prefers_one_reader()

    def parent(self) -> Place:
        return self._folder or self._place.parent()

    @property
    def identity(self) -> Hashable:
        return self._place.identity

    @property
    def basename(self) -> str:
        return self._place.basename

    def open(self) -> Source:
        return self._place.open()

    def sink(self, mode: WriteMode) -> Sink:
        return self._place.sink(mode)

    def exists(self) -> bool:
        return self._place.exists()

    def is_folder(self) -> bool:
        return self._place.is_folder()

    def version(self) -> Hashable:
        return self._place.version()

    def modified(self) -> float:
        return self._place.modified()

    def entries(self) -> dict[str, int | None]:
        return self._place.entries()

    def remove(self) -> None:
        self._place.remove()
