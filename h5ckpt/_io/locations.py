"""Where a checkpoint lives: a local path or a file object here, a URI in `remote`."""

import errno
import io
import os
import re
import stat
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import suppress
from typing import IO, Any

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._io import temporaries
from h5ckpt._io.disks import AtomicFileSink, make_folders
from h5ckpt._io.sinks import SeekingSink, Sink, SpecialFileSink, StreamSink, WriteMode
from h5ckpt._io.sources import Source, is_plain_file, open_path, open_stream
from h5ckpt._runtime import system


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

    def pinned(self) -> "Location":
        """Give the same location, unmoved by later changes to links."""
        return self

    def is_reachable_from_other_processes(self) -> bool:
        return False


class Place(Location):
    """A location with a name, which may also be a folder."""

    @property
    @abstractmethod
    def basename(self) -> str: ...

    def make_folder(self, sync: bool) -> None:
        """Where there are real folders. A failure is left for the save itself to report."""

    def resolved(self) -> "Place":
        """Give the place that links lead to."""
        return self

    @abstractmethod
    def child(self, name: str) -> "Place": ...

    @abstractmethod
    def parent(self) -> "Place": ...

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def version(self) -> Hashable:
        """Give a value that changes when the file is replaced, or None if there is no file."""

    def version_if_cheap(self) -> Hashable:
        """Like `version`, but with no request to a server. If that cannot be done, as if there were no file."""
        return self.version()

    def process_settings(self) -> dict[str, Any]:
        """Give what another process must `adopt_settings` of to reach this place as we do."""
        return {}

    def adopt_settings(self, settings: dict[str, Any]) -> None:
        pass

    @abstractmethod
    def entries(self) -> dict[str, int | None]:
        """Map the names in this folder to their sizes, or to None for folders. A missing folder is empty."""

    @abstractmethod
    def remove(self) -> None:
        """Remove this file, or this folder if it is empty. A missing one is no error."""

    def remove_abandoned(self, targets: re.Pattern[str], only_of: int | None = None) -> None:
        """Remove what dead writers left in this folder on their way to a matching name."""


class LocalPath(Place):
    def __init__(self, name: str, path: str | None = None) -> None:
        if not name:
            raise FileNotFoundError(errno.ENOENT, "The path is empty", name)
        self.name = name
        # Fixed now, as a background save may outlast a chdir. `abspath` would misread "link/..".
        self.path = path or (name if os.path.isabs(name) else os.path.join(os.getcwd(), name))

    @property
    def identity(self) -> str:
        real = os.path.realpath(self.path)
        ignores_case = sys.platform == "darwin" and os.path.exists(os.path.dirname(real).swapcase())
        return real.casefold() if ignores_case else os.path.normcase(real)

    @property
    def basename(self) -> str:
        return os.path.basename(self.path)

    def make_folder(self, sync: bool) -> None:
        with suppress(OSError):
            make_folders(self.path, sync=sync)

    def resolved(self) -> "LocalPath":
        return LocalPath(os.path.realpath(self.path))

    def open(self) -> Source:
        if os.path.isdir(self.path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)
        return open_path(self.path, self.name)

    def sink(self, mode: WriteMode) -> Sink:
        try:
            kind = stat.S_IFMT(os.stat(self.path).st_mode)
        except FileNotFoundError:
            kind = stat.S_IFREG if os.path.basename(self.path) else stat.S_IFDIR
        if kind == stat.S_IFDIR:
            raise IsADirectoryError(errno.EISDIR, "Is a directory; name a file in it", self.name)
        if self.is_reachable_from_other_processes():
            return AtomicFileSink(os.path.realpath(self.path), mode)
        return SpecialFileSink(self.path)

    def pinned(self) -> "LocalPath":
        return LocalPath(self.name, os.path.realpath(self.path)) if self.is_reachable_from_other_processes() else self

    def is_reachable_from_other_processes(self) -> bool:
        """Pipes, devices and files without a name are reached through this process's descriptors."""
        try:
            status = os.stat(self.path)
        except OSError:
            return bool(os.path.basename(self.path))
        return stat.S_ISREG(status.st_mode) and status.st_nlink > 0

    def version(self) -> Hashable:
        try:
            status = os.stat(self.path)
        except OSError:  # then writing says what is wrong
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def child(self, name: str) -> "LocalPath":
        return LocalPath(os.path.join(self.name, name), os.path.join(self.path, name))

    def parent(self) -> "LocalPath":
        return LocalPath(os.path.dirname(self.name) or ".", os.path.dirname(self.path))

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def entries(self) -> dict[str, int | None]:
        sizes: dict[str, int | None] = {}
        # A link to storage that is not mounted must not pass for an empty folder, or for no file.
        if os.path.lexists(self.path.rstrip(os.sep) or os.sep):
            with os.scandir(self.path) as found:
                for entry in found:
                    with suppress(FileNotFoundError):  # removed meanwhile
                        status = entry.stat(follow_symlinks=entry.is_symlink() and os.path.exists(entry.path))
                        sizes[entry.name] = None if entry.is_dir() else status.st_size
        return sizes

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if os.path.islink(self.path) or not os.path.isdir(self.path):
                os.remove(self.path)
            elif not self.entries():
                os.rmdir(self.path)

    def remove_abandoned(self, targets: re.Pattern[str], only_of: int | None = None) -> None:
        temporaries.remove_abandoned(self.path, targets, only_of)


class FileObject(Location):
    def __init__(self, stream: IO[bytes]) -> None:
        name = getattr(stream, "name", None)
        self.name = name if isinstance(name, str) else f"<{type(stream).__name__}>"
        if isinstance(stream, io.TextIOBase):
            raise TypeError(f"{self.name} is open in text mode. Open it with 'rb' or 'wb'.")
        self._stream: Any = stream

    @property
    def identity(self) -> int:
        return id(self._stream)

    def open(self) -> Source:
        self._require("read", "readable", "rb")
        return open_stream(self._stream, self.name)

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


def is_plain_name(name: object) -> bool:
    """Tell whether a name that a file gives can only lead to that file's own folder."""
    return isinstance(name, str) and name not in ("", ".", "..") and not re.search(r"[/\\\0]|::|^[A-Za-z]:", name)


def open_beside(place: Place, name: str) -> Source:
    if not is_plain_name(name):
        raise CorruptCheckpointError(f"{place.name} names {name!r}, outside its folder, which is never read.")
    try:
        return place.parent().child(name).open()
    except FileNotFoundError as error:
        raise CorruptCheckpointError(f"{place.name} names {name!r}, which is missing. Fetch it too.") from error
