"""Places to write a file to, which show it only once it is whole."""

import errno
import os
import re
import stat
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, NamedTuple

from h5ckpt._storage.sources import BINARY, Source
from h5ckpt._storage.temporaries import remove_abandoned, temporary_name

# Who may read a file: its mode, owner and access control list, which a file that takes its place must keep.


_ACL = "system.posix_acl_access"
_NO_ACL = errno.ENODATA if hasattr(errno, "ENODATA") else errno.ENOENT, errno.ENOTSUP


class Rights(NamedTuple):
    mode: int
    owner: int | None = None  # None for a copy, which belongs to whoever makes it
    group: int | None = None
    acl: bytes | None = None

    @classmethod
    def of(cls, path: str) -> "Rights | None":
        """Return None if there is no such file."""
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        acl = None
        try:
            acl = os.getxattr(path, _ACL) if hasattr(os, "getxattr") else None
        except OSError as error:
            if error.errno not in _NO_ACL:
                raise
        return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, acl)

    def for_a_copy(self) -> "Rights":
        """Its maker may write to it, as the original may well be on storage that is read-only."""
        os.umask(umask := os.umask(0o077))  # as with `cp`, a copy is no more open than a new file
        return self._replace(mode=self.mode & 0o777 & ~umask | stat.S_IWUSR, owner=None)

    def within(self, source: "Rights | None") -> "Rights":
        """Return these for a file whose new content comes from one that fewer may read."""
        if source is None:
            return self
        closed = (0 if source.mode & stat.S_IRGRP else stat.S_IRWXG) | (
            0 if source.mode & stat.S_IROTH else stat.S_IRWXO
        )
        return self._replace(mode=self.mode & ~closed)

    def give_to(self, path: str) -> None:
        """Apply these to a new file that only its owner can read. What cannot be given leaves it more private."""
        mode, acl, status = self.mode, self.acl, os.stat(path)
        try:
            if hasattr(os, "chown") and self.group is not None and self.group != status.st_gid:
                os.chown(path, -1, self.group)
        except OSError:  # the group's rights must not pass to another group
            mode, acl = mode & (~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3), None
        try:
            if acl is not None:
                os.setxattr(path, _ACL, acl)
            elif hasattr(os, "removexattr"):
                os.removexattr(path, _ACL)  # which the folder has handed down
        except OSError as error:
            if acl is not None or error.errno not in _NO_ACL:  # with a list, the group's bits are only its mask
                mode &= ~stat.S_IRWXG
        with suppress(OSError):
            os.chmod(path, mode)
        with suppress(OSError):
            if hasattr(os, "chown") and self.owner is not None and self.owner != status.st_uid:
                os.chown(path, self.owner, -1)


PRIVATE_FOLDER = Rights(0o700)


WRITERS = ("auto", "direct", "buffered", "gds", "mock")
_COPY_BYTES = 4 << 20
_SPOOL = "spool"

# Raises if the save should stop.
Check = Callable[[], None]


@dataclass(frozen=True)
class WriteMode:
    writer: str = "auto"
    fsync: bool = True
    rights: Rights | None = None  # for a new file, from what it comes from. One that replaces another keeps that one's.
    is_new: bool = False  # then a request that lands late, from a job that has died, must not replace a later file


class Sink(ABC):
    """Use: `open`; on the sink that it gives, `write`s that never overlap and `commit`; and always `close` both."""

    is_sequential = False  # otherwise writes may come in any order, from any threads

    @abstractmethod
    def open(self, nbytes: int, is_exact: bool) -> "Sink":
        """Return the sink to write to, which may be another. A size that is not exact is about the most to expect."""

    @abstractmethod
    def write(self, offset: int, data: bytes | memoryview) -> None: ...

    def write_aligned(self, offset: int, data: memoryview) -> None:
        """Write data whose address equals `offset` modulo the page size.

        If it holds a whole page, the rest of its first and last page of memory may be overwritten.
        """
        self.write(offset, data)

    def end_aligned_writes(self) -> None:
        """Call between the last `write_aligned` and the first `write`."""

    def read_back(self, size: int | None = None) -> Source | None:
        """Open what has been written, where that can be done before the commit. Pass the `size` of a whole file."""
        return None

    @abstractmethod
    def commit(self, size: int, check: Check) -> None:
        """Make the file durable and visible, unless `check` raises first."""

    def close(self) -> None:
        """Release everything, and remove what was not committed."""


class MockSink(Sink):
    """Discards everything, to measure a save without its I/O."""

    def open(self, nbytes: int, is_exact: bool) -> Sink:
        return self

    def write(self, offset: int, data: bytes | memoryview) -> None:
        pass

    def commit(self, size: int, check: Check) -> None:
        check()


class DescriptorSink(Sink):
    _fd = -1

    def __init__(self) -> None:
        self._seeking = threading.Lock()

    def write(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while len(rest):
            count = self._write_some(offset, rest[: 1 << 30])
            if not count:
                raise OSError(errno.EIO, "The file system accepted no bytes")
            offset, rest = offset + count, rest[count:]

    def _write_some(self, offset: int, data: memoryview) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self._fd, data, offset)
        with self._seeking:
            os.lseek(self._fd, offset, os.SEEK_SET)
            return os.write(self._fd, data)

    def _close_descriptor(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


class SequentialSink(Sink):
    """Takes each write just where the last one ended, and must know the size first. If that is unknown, it spools."""

    is_sequential = True

    def open(self, nbytes: int, is_exact: bool) -> Sink:
        if is_exact:
            self.start(nbytes)
            return self
        return SpoolSink(self._take_spool).open(nbytes, is_exact)

    def start(self, nbytes: int) -> None:
        """Prepare for the first write."""

    def _take_spool(self, spool: str, check: Check) -> None:
        size = os.path.getsize(spool)
        self.start(size)
        with open(spool, "rb") as built:
            for offset in range(0, size, _COPY_BYTES):
                check()
                self.write(offset, built.read(_COPY_BYTES))
        self.commit(size, check)


class SpoolSink(DescriptorSink):
    """Builds the file in the temporary folder, then hands its path to `deliver`."""

    def __init__(self, deliver: Callable[[str, Check], None]) -> None:
        super().__init__()
        self._deliver = deliver
        self._path: str | None = None
        self._named = True

    def open(self, nbytes: int, is_exact: bool) -> Sink:
        self._path = os.path.join(tempfile.gettempdir(), temporary_name(_SPOOL))
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL | BINARY, 0o600)
        by_descriptor = f"/proc/self/fd/{self._fd}"
        if os.path.exists(by_descriptor):  # without a name, not even SIGKILL leaves it behind
            os.remove(self._path)
            self._path, self._named = by_descriptor, False
        else:
            remove_abandoned(tempfile.gettempdir(), re.compile(_SPOOL))
        return self

    def commit(self, size: int, check: Check) -> None:
        assert self._path is not None
        os.ftruncate(self._fd, size)
        check()
        self._deliver(self._path, check)

    def close(self) -> None:
        self._close_descriptor()
        if self._path is not None and self._named:
            with suppress(OSError):
                os.remove(self._path)


def write_all(stream: IO[bytes], data: bytes | memoryview) -> None:
    """Write to a file object, which may take less than it is given, or not say how much it took."""
    while len(data):
        count = stream.write(data)
        if count == 0:
            raise OSError(errno.EIO, "The file object accepted no bytes")
        data = data[len(data) if count is None else count :]


class SeekingSink(Sink):
    """Writes in place to a file object that really seeks, from its current position."""

    def __init__(self, stream: IO[bytes], finish: Callable[[], None]) -> None:
        self._stream, self._finish = stream, finish
        self._seeking = threading.Lock()

    def open(self, nbytes: int, is_exact: bool) -> Sink:
        self._start = self._stream.tell()
        return self

    def write(self, offset: int, data: bytes | memoryview) -> None:
        with self._seeking:
            self._stream.seek(self._start + offset)
            write_all(self._stream, data)

    def commit(self, size: int, check: Check) -> None:
        check()
        missing = self._start + size - self._stream.seek(0, os.SEEK_END)
        write_all(self._stream, bytes(max(0, missing)))
        self._stream.seek(self._start + size)
        self._finish()


class StreamSink(SequentialSink):
    """Writes to a file object without seeking, unless it `seeks` and the size is unknown."""

    def __init__(self, stream: IO[bytes], finish: Callable[[], None], seeks: bool = False) -> None:
        self._stream, self._finish, self._seeks = stream, finish, seeks

    def open(self, nbytes: int, is_exact: bool) -> Sink:
        if self._seeks and not is_exact:
            return SeekingSink(self._stream, self._finish).open(nbytes, is_exact)
        return super().open(nbytes, is_exact)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        write_all(self._stream, bytes(data))  # it may keep what it is given, and our buffers are used again

    def commit(self, size: int, check: Check) -> None:
        check()
        self._finish()


class SpecialFileSink(SequentialSink):
    """For a pipe, a device or a file without a name, which a rename would replace rather than fill."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file: IO[bytes] | None = None

    def start(self, nbytes: int) -> None:
        self._file = open(self._path, "wb", buffering=0)  # noqa: SIM115

    def write(self, offset: int, data: bytes | memoryview) -> None:
        assert self._file is not None
        write_all(self._file, data)

    def commit(self, size: int, check: Check) -> None:
        check()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
