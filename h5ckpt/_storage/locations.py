"""Where a checkpoint lives: a file object here, a path in `local`, a URI in `remote`."""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import closing
from typing import IO, Any

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, logger
from h5ckpt._runtime import pending, system
from h5ckpt._storage.sinks import MockSink, Rights, SeekingSink, Sink, StreamSink, WriteMode
from h5ckpt._storage.sources import Source, is_plain_file, is_seekable, open_stream


class Location(ABC):
    name: str  # as the caller gave it, for messages and results

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """Equal for two spellings of one place."""

    @abstractmethod
    def open(self) -> Source:
        """Raises `IsADirectoryError` for a folder."""

    @abstractmethod
    def sink(self, mode: WriteMode) -> Sink:
        """Choose how to write here, without touching anything yet."""

    def wait_for_saves(self) -> None:
        """Return once no save is pending here, in here or around here. Raises the unseen failure of one."""
        if pending.saves():
            pending.wait(pending.concerning(self.identity))

    def move_past_checkpoint(self) -> None:
        """Call after a load. A file object is left at whatever follows."""

    def forget_listings(self) -> None:
        """Call when another process has written here for this one."""

    def pinned(self) -> "Location":
        """Return the same location, unmoved by later changes to links."""
        return self

    def is_reachable_from_other_processes(self) -> bool:
        return False

    def rights(self) -> Rights | None:
        """Return who may read the file here, where the storage says so."""
        return None

    def rights_of_copy(self) -> Rights | None:
        return (rights := self.rights()) and rights.for_a_copy()

    def prefers_one_reader(self) -> bool:
        """Return whether ranks should read each byte once and send it on. On a file system, the page cache does it."""
        return False


class Place(Location):
    """A location with a name, which may also be a folder."""

    @property
    @abstractmethod
    def basename(self) -> str: ...

    @property
    def identity_on_server(self) -> Hashable:
        """Like `identity`, but without the host that a URI names."""
        return self.identity

    def make_folder(self, sync: bool, rights: Rights | None = None) -> None:
        """Where there are real folders. One that exists keeps its rights. A failure is left for the save to report."""

    def sync_folder(self) -> None:
        """Make the renames and removals in this folder durable, where they are not at once."""

    def resolved(self) -> "Place":
        """Return the place that links lead to."""
        return self

    @abstractmethod
    def child(self, name: str) -> "Place": ...

    @abstractmethod
    def parent(self) -> "Place": ...

    @abstractmethod
    def exists(self) -> bool:
        """Only "no such file" counts as absent, here and in the other methods. Any other failure raises `OSError`."""

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def version(self) -> Hashable:
        """Return a value that changes when the file is replaced, or None if there is no file."""

    @abstractmethod
    def modified(self) -> float:
        """Return the time of this file's last change, in seconds since the epoch."""

    def version_if_cheap(self) -> Hashable:
        """Like `version`, but with no request to a server and no error. None means absent or unknown."""
        return None

    def process_settings(self) -> dict[str, Any]:
        """Return what another process must `adopt_settings` of to reach this place, and log, as we do."""
        return {"log_level": logger.getEffectiveLevel()}

    def adopt_settings(self, settings: dict[str, Any]) -> None:
        logger.setLevel(settings["log_level"])

    @abstractmethod
    def entries(self) -> dict[str, int | None]:
        """Map the names in this folder to their sizes, or to None for folders. A missing folder is empty."""

    @abstractmethod
    def remove(self) -> None:
        """Remove this file, or this folder if it is empty. A missing one is no error."""

    def remove_files(self, names: Sequence[str]) -> None:
        """Remove these files of this folder."""
        for name in names:
            self.child(name).remove()

    def remove_abandoned(self, targets: re.Pattern[str], only_of: int | None = None) -> None:
        """Remove what dead writers left in this folder on their way to a matching name."""


class FileObject(Location):
    def __init__(self, stream: IO[bytes]) -> None:
        name = getattr(stream, "name", None)
        self.name = name if isinstance(name, str) else f"<{type(stream).__name__}>"
        if isinstance(stream, io.TextIOBase):
            raise TypeError(f"{self.name} is open in text mode. Open it with 'rb' or 'wb'.")
        self._stream: Any = stream
        self._start: int | None = None

    @property
    def identity(self) -> int:
        return id(self._stream)

    def open(self) -> Source:
        self._require("read", "readable", "rb")
        self._start = self._stream.tell() if is_seekable(self._stream) else None
        self._source = open_stream(self._stream, self.name)
        if not self._source.size and self._start:
            raise CheckpointError(f"{self.name} is at its end, so there is no checkpoint to read. Call seek(0) first.")
        return self._source

    def move_past_checkpoint(self) -> None:
        if self._start is not None:
            self._stream.seek(self._start + self._source.size)

    def sink(self, mode: WriteMode) -> Sink:
        self._require("write", "writable", "wb")
        stream = self._stream
        plain = is_plain_file(stream)

        def finish() -> None:
            if hasattr(stream, "flush"):
                stream.flush()
            if plain and mode.fsync:
                system.sync_file(stream.fileno())

        if isinstance(stream, io.BytesIO):
            return SeekingSink(stream, finish)
        # Others may claim to seek and then refuse (gzip) or ignore it (append mode).
        return StreamSink(stream, finish, seeks=plain and "a" not in stream.mode)

    def _require(self, method: str, query: str, mode: str) -> None:
        usable = hasattr(self._stream, method) and not getattr(self._stream, "closed", False)
        if not usable or not getattr(self._stream, query, lambda: True)():
            raise io.UnsupportedOperation(f"{self.name} is not {query}. Open it with {mode!r}.")


class Nowhere(FileObject):
    """Stands for a file in a save that writes nothing."""

    def __init__(self, name: str) -> None:
        super().__init__(io.BytesIO())
        self.name = name

    def sink(self, mode: WriteMode) -> Sink:
        return MockSink()


def write_small_file(place: Place, data: bytes, fsync: bool, rights: Rights | None = None) -> None:
    mode = WriteMode(fsync=fsync, rights=rights)
    with closing(place.sink(mode)) as first, closing(first.open(len(data), is_exact=True)) as sink:
        sink.write(0, data)
        sink.commit(len(data), lambda: None)


def read_small_file(place: Place) -> bytes:
    with closing(place.open()) as source:
        return source.read(0, source.size)


def is_plain_name(name: object) -> bool:
    """Return whether a name that a file gives can only lead to that file's own folder."""
    return isinstance(name, str) and name not in ("", ".", "..") and not re.search(r"[/\\\0]|::|^[A-Za-z]:", name)


def open_beside(place: Place, name: str) -> Source:
    if not is_plain_name(name):
        raise CorruptCheckpointError(f"{place.name} names {name!r}, outside its folder, which is never read.")
    try:
        return place.parent().child(name).open()
    except FileNotFoundError as error:
        raise CorruptCheckpointError(f"{place.name} names {name!r}, which is missing. Fetch it too.") from error
