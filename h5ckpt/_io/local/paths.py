"""A local path as a place. `os.path.exists` and its kin are avoided: they call any failure a missing file."""

import errno
import os
import re
import stat
import sys
from collections.abc import Hashable
from contextlib import suppress

from h5ckpt._io import temporaries
from h5ckpt._io.local import markers
from h5ckpt._io.local.sinks import AtomicFileSink, make_folders, status_of
from h5ckpt._io.locations import Place
from h5ckpt._io.rights import Rights
from h5ckpt._io.sinks import Sink, SpecialFileSink, WriteMode
from h5ckpt._io.sources import Source, open_path
from h5ckpt._runtime import system, threads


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
        return os.path.basename(self.path.rstrip(os.sep))

    def make_folder(self, sync: bool, rights: Rights | None = None) -> None:
        with suppress(OSError):
            is_new = rights is not None and not self.exists()
            make_folders(self.path, sync=sync)
            if rights is not None and is_new:
                rights.give_to(self.path)

    def sync_folder(self) -> None:
        system.sync_folder(self.path)

    def resolved(self) -> "LocalPath":
        return LocalPath(_real_path(self.path))

    def open(self) -> Source:
        if self.is_folder():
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
            return AtomicFileSink(_real_path(self.path), mode)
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

    def rights(self) -> Rights | None:
        return Rights.of(self.path)

    def is_folder(self) -> bool:
        return (status := status_of(self.path)) is not None and stat.S_ISDIR(status.st_mode)

    def version(self) -> Hashable:
        status = status_of(self.path)
        return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def modified(self) -> float:
        return os.stat(self.path).st_mtime

    def version_if_cheap(self) -> Hashable:
        try:
            return self.version()
        except OSError:
            return None

    def child(self, name: str) -> "LocalPath":
        return LocalPath(os.path.join(self.name, name), os.path.join(self.path, name))

    def parent(self) -> "LocalPath":
        name, path = (text.rstrip(os.sep) or os.sep for text in (self.name, self.path))
        if os.path.basename(path) in (os.curdir, os.pardir):
            return LocalPath(os.path.join(name, os.pardir), os.path.join(path, os.pardir))
        return LocalPath(os.path.dirname(name) or os.curdir, os.path.dirname(path))

    def exists(self) -> bool:
        return status_of(self.path) is not None

    def entries(self) -> dict[str, int | None]:
        sizes: dict[str, int | None] = {}
        try:
            listing = os.scandir(self.path)
        except FileNotFoundError:
            if _is_behind_dead_link(self.path):
                raise
            return sizes
        with listing as found:
            for entry in found:
                with suppress(FileNotFoundError):  # removed meanwhile
                    sizes[entry.name] = _size_of(entry)
        return sizes

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR(os.lstat(self.path).st_mode):
                os.remove(self.path)
            elif not self.entries():
                os.rmdir(self.path)

    def remove_abandoned(self, targets: re.Pattern[str], only_of: int | None = None) -> None:
        temporaries.remove_abandoned(self.path, targets, only_of)
        with suppress(OSError):
            for name in os.listdir(self.path):
                markers.remove_if_stale(self.path, name, targets)

    def wait_for_saves(self) -> None:
        super().wait_for_saves()
        for path in () if threads.is_ours() else (self.identity, os.path.dirname(self.identity)):
            markers.wait_for_other_process(path)


def _real_path(path: str) -> str:
    """`realpath` alone takes a link that it cannot read for an ordinary file."""
    try:
        return os.path.realpath(path, strict=os.name != "nt")  # on Windows, some drives fail the strict kind
    except (FileNotFoundError, NotADirectoryError):
        return os.path.realpath(path)


def _size_of(entry: os.DirEntry[str]) -> int | None:
    """A link that leads nowhere just now is listed as a file, so opening it tells what is wrong."""
    try:
        status = entry.stat()
    except OSError:
        if not entry.is_symlink():
            raise
        status = entry.stat(follow_symlinks=False)
    return None if stat.S_ISDIR(status.st_mode) else status.st_size


def _is_behind_dead_link(path: str) -> bool:
    """A link to storage that is not mounted must not pass for a folder that is yet to be made."""
    path = path.rstrip(os.sep) or os.sep
    while status_of(path, follow_links=False) is None and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return status_of(path) is None
