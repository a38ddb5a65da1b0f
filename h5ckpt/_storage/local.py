"""Files and folders on a disk or a mount."""

import errno
import os
import re
import secrets
import shutil
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Hashable
from contextlib import closing, suppress

from h5ckpt._errors import logger, warn
from h5ckpt._format.blocks import PAGE_BYTES
from h5ckpt._format.shards import INDEX_NAME
from h5ckpt._runtime import system, threads
from h5ckpt._runtime.memory import address_of, page_aligned, view_at
from h5ckpt._storage import temporaries
from h5ckpt._storage.locations import Place
from h5ckpt._storage.sinks import (
    Check,
    DescriptorSink,
    Rights,
    SequentialSink,
    Sink,
    SpecialFileSink,
    WriteMode,
    write_all,
)
from h5ckpt._storage.sources import BINARY, Source, open_path
from h5ckpt._storage.temporaries import remove_abandoned, temporary_name

# Writes a local file: by renaming a sibling over it, or in order on a mount that can do no more.


# Below this the page cache takes the whole file faster than the disk answers our requests.
_AUTO_DIRECT_FROM_BYTES = 32 << 20
# What a mount answers to a write out of order, or to a rename, if it has none.
_REFUSALS = system.UNSUPPORTED | {errno.ESPIPE, errno.EPERM}
_WINDOWS_RENAME_DELAYS_SECONDS = (0.05, 0.2, 1.0)
_ANY_NAME = re.compile(".*", re.DOTALL)
_swept: deque[str] = deque(maxlen=64)


class AtomicFileSink(DescriptorSink):
    """Writes a sibling of `path`, syncs it, renames it over `path`, and syncs the folder."""

    def __init__(self, path: str, mode: WriteMode) -> None:
        super().__init__()
        self._path, self._mode = path, mode
        self._folder = os.path.dirname(path)
        self._temporary: str | None = None
        self._stand_in: Sink | None = None
        self._direct = self._began_direct = False
        self._shared_pages: dict[int, tuple[memoryview, int]] = {}
        self._sharing = threading.Lock()

    def open(self, nbytes: int, is_exact: bool) -> Sink:
        make_folders(self._folder, sync=self._mode.fsync)
        old_rights = Rights.of(self._path)
        _remove_leftovers(self._path, old_rights is not None)
        # Named before it exists, so that an interrupt at any point leaves `close` able to remove it.
        self._temporary = os.path.join(self._folder, temporary_name(os.path.basename(self._path)))
        self._rights = old_rights.within(self._mode.rights) if old_rights else self._mode.rights
        self._fd = _create(self._temporary, self._rights)
        if not self._takes_any_order():
            self.close()
            self._stand_in = _MountSink(self._path, self._mode)
            return self._stand_in.open(nbytes, is_exact)
        expected_bytes = nbytes if is_exact else 0
        if expected_bytes:
            system.reserve_space(self._fd, expected_bytes)
        writer = self._mode.writer
        # Without an fsync to wait for, the page cache is always faster than the disk.
        if writer == "direct" or (writer == "auto" and self._mode.fsync and expected_bytes >= _AUTO_DIRECT_FROM_BYTES):
            self._direct = self._began_direct = system.set_direct(self._fd, True)
            if writer == "direct" and not self._direct:
                warn(f"{self._path}: this file system has no direct I/O, so writing is buffered. Use writer='auto'.")
        logger.debug("%s: %s writes", self._path, "direct" if self._direct else "buffered")
        return self

    def _takes_any_order(self) -> bool:
        try:
            self._write_some(1, memoryview(b"\0"))
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
            return False
        return True

    def write(self, offset: int, data: bytes | memoryview) -> None:
        super().write(offset, data)
        if self._mode.fsync and not self._direct and len(data) >= 1 << 18:
            system.start_writeback(self._fd, offset, len(data))

    def _write_some(self, offset: int, data: memoryview) -> int:
        was_direct = self._direct
        try:
            return super()._write_some(offset, data)
        except OSError as error:
            # Some file systems take the flag and refuse the write, and a short write breaks the alignment.
            if not was_direct or error.errno != errno.EINVAL:
                raise
        self._stop_direct()
        return super()._write_some(offset, data)

    def _stop_direct(self) -> None:
        if self._direct:
            system.set_direct(self._fd, False)
            self._direct = False

    def write_aligned(self, offset: int, data: memoryview) -> None:
        if not self._began_direct:
            self.write(offset, data)
            return
        head = min(-offset % PAGE_BYTES, len(data))
        tail = head + (len(data) - head) // PAGE_BYTES * PAGE_BYTES
        first, last = self._share_page(offset, data[:head]), self._share_page(offset + tail, data[tail:])
        if tail == head:
            for at, page in ((offset, first), (offset + tail, last)):
                self.write(at - at % PAGE_BYTES, page)
            return
        # A write of one page would cost the disk about as much as a large one, so finished pages go with the rest.
        whole = view_at(address_of(data) + head - len(first), len(first) + tail - head + len(last))
        whole[: len(first)], whole[len(whole) - len(last) :] = first, last
        self.write(offset + head - len(first), whole)

    def _share_page(self, offset: int, data: memoryview) -> bytes | memoryview:
        """Collect a page that neighbouring writes share, as direct I/O takes only whole ones. Return it when full."""
        if not len(data):
            return b""
        number, within = divmod(offset, PAGE_BYTES)
        with self._sharing:
            page, filled = (
                self._shared_pages.pop(number) if number in self._shared_pages else (page_aligned(PAGE_BYTES), 0)
            )
            page[within : within + len(data)] = data
            if filled + len(data) < PAGE_BYTES:
                self._shared_pages[number] = page, filled + len(data)
                return b""
        return page

    def end_aligned_writes(self) -> None:
        self._stop_direct()
        while self._shared_pages:
            number, (page, _) = self._shared_pages.popitem()
            self.write(number * PAGE_BYTES, page)

    def read_back(self, size: int | None = None) -> Source:
        assert self._temporary is not None
        if size is not None:
            os.ftruncate(self._fd, size)
        return open_path(self._temporary, self._path)

    def commit(self, size: int, check: Check) -> None:
        assert self._temporary is not None
        os.ftruncate(self._fd, size)
        if self._rights is not None:
            self._rights.give_to(self._temporary)
        if self._mode.fsync:
            system.sync_file(self._fd)
        self._close_descriptor()  # NFS reports failed writes here
        check()
        try:
            _rename(self._temporary, self._path)
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
            problem = "the file system refused to rename a finished file to this name, so the old one is unchanged"
            raise OSError(error.errno, f"{error.strerror}: {problem}. Save to another folder, or use a URI") from error
        self._temporary = None
        if self._mode.fsync:
            system.sync_folder(self._folder)

    def close(self) -> None:
        with suppress(OSError):
            self._close_descriptor()
        if self._temporary is not None:
            with suppress(OSError):
                os.remove(self._temporary)
        if self._stand_in is not None:
            self._stand_in.close()


def _create(path: str, rights: Rights | None) -> int:
    """Whoever opens a file before its rights are narrowed can read all that is written later."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY, 0o666 if rights is None else 0o600)


def replace_with_empty_file(path: str) -> None:
    """Put a new file with the same rights at a path, and leave the old one to whoever has it open."""
    if os.access(path, os.W_OK):  # otherwise the write that follows must fail
        with closing(AtomicFileSink(path, WriteMode(fsync=False))) as sink:
            sink.open(0, is_exact=True).commit(0, lambda: None)


def _remove_leftovers(path: str, is_replaced: bool) -> None:
    """Remove what killed writers have left. A run that saves under ever new names lists its folder only once."""
    if (folder := os.path.dirname(path)) not in _swept or is_replaced:
        _swept.append(folder)
        remove_abandoned(folder, _ANY_NAME)
        temporaries.remove_if_stale(*os.path.split(temporaries.marker_of(path)))


def status_of(path: str, follow_links: bool = True) -> os.stat_result | None:
    """Return None if there is no such file. Any other failure raises, as the file may well be there."""
    try:
        return os.stat(path) if follow_links else os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def make_folders(folder: str, *, sync: bool) -> None:
    if os.path.isdir(folder):
        return
    parent = os.path.dirname(folder)
    if parent != folder:
        make_folders(parent, sync=sync)
    os.makedirs(folder, exist_ok=True)
    if sync:
        system.sync_folder(parent)


def _rename(temporary: str, path: str) -> None:
    if os.name == "nt":
        for delay in _WINDOWS_RENAME_DELAYS_SECONDS:
            with suppress(PermissionError):  # a virus scanner holds the file for a moment
                return os.replace(temporary, path)
            time.sleep(delay)
    os.replace(temporary, path)


class _MountSink(SequentialSink):
    """For mounts such as Mountpoint for S3, where a file is written once, from start to end.

    A new file is written under its own name. An old one is replaced only once a whole copy of the new lies beside it.
    """

    def __init__(self, path: str, mode: WriteMode) -> None:
        self._path, self._mode = path, mode
        self._unfinished: str | None = None

    def start(self, nbytes: int) -> None:
        is_new = status_of(self._path, follow_links=False) is None
        name = self._path if is_new else f"{self._path}.{secrets.token_hex(4)}.new"
        self._rights = old.within(self._mode.rights) if (old := Rights.of(self._path)) else self._mode.rights
        self._file = open(_create(name, self._rights), "wb", buffering=0)  # noqa: SIM115
        self._unfinished = name

    def write(self, offset: int, data: bytes | memoryview) -> None:
        write_all(self._file, data)

    def commit(self, size: int, check: Check) -> None:
        check()
        with self._file:
            self._sync(self._file.fileno())
        written, self._unfinished = self._unfinished, None
        assert written is not None
        if self._rights is not None:
            self._rights.give_to(written)
        if written == self._path:
            return
        try:
            self._move(written)
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}. This mount cannot rename, and overwriting failed, but the new checkpoint is whole "
                f"in {written}. Use that file; then allow overwriting, save to a new name, or use the store's URI",
                self._path,
            ) from error
        with suppress(OSError):
            os.remove(written)

    def _move(self, written: str) -> None:
        try:
            return os.replace(written, self._path)
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
        with open(written, "rb") as new, open(self._path, "wb") as target:
            shutil.copyfileobj(new, target, 8 << 20)
            target.flush()
            self._sync(target.fileno())

    def _sync(self, fd: int) -> None:
        if self._mode.fsync:
            system.sync_file(fd)

    def close(self) -> None:
        if self._unfinished is not None:
            with suppress(OSError):
                self._file.close()
            with suppress(OSError):
                os.remove(self._unfinished)
            self._unfinished = None


# A local path as a place. `os.path.exists` and its kin are avoided: they call any failure a missing file.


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
                temporaries.remove_if_stale(self.path, name, targets)

    def wait_for_saves(self) -> None:
        super().wait_for_saves()
        if not threads.is_ours():
            places = self.identity, os.path.dirname(self.identity)
            for path in (*places, *(os.path.join(folder, INDEX_NAME) for folder in places if os.path.isdir(folder))):
                temporaries.wait_for_other_process(path)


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
