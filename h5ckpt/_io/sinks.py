"""Places to write a file to, which show it only once it is whole."""

import errno
import os
import stat
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from h5ckpt._errors import logger, warn
from h5ckpt._io import system
from h5ckpt._io.memory import page_aligned
from h5ckpt._io.sources import BINARY
from h5ckpt._io.temporaries import temporary_name

PAGE_BYTES = 4096
WRITERS = ("auto", "direct", "buffered", "mock")
# Below this the page cache takes the whole file faster than the disk answers our requests.
_AUTO_DIRECT_FROM_BYTES = 32 << 20

# Raises if the save should stop.
Check = Callable[[], None]


@dataclass(frozen=True)
class WriteMode:
    writer: str = "auto"
    fsync: bool = True


class Sink(ABC):
    """Use: `open`, any number of `write`s from any threads, `commit`; and always `close`."""

    @abstractmethod
    def open(self, expected_bytes: int) -> None: ...

    @abstractmethod
    def write(self, offset: int, data: bytes | memoryview) -> None: ...

    def write_aligned(self, offset: int, data: memoryview) -> None:
        """Write data whose address equals `offset` modulo the page size. These never overlap each other."""
        self.write(offset, data)

    def end_aligned_writes(self) -> None:
        """Call between the last `write_aligned` and the first `write`."""

    @abstractmethod
    def commit(self, size: int, check: Check) -> None:
        """Make the file durable and visible, unless `check` raises first."""

    def close(self) -> None:
        """Release everything, and remove what was not committed."""


class MockSink(Sink):
    """Discards everything, to measure a save without its I/O."""

    def open(self, expected_bytes: int) -> None:
        pass

    def write(self, offset: int, data: bytes | memoryview) -> None:
        pass

    def commit(self, size: int, check: Check) -> None:
        check()


class _DescriptorSink(Sink):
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


class AtomicFileSink(_DescriptorSink):
    """Writes a sibling of `path`, syncs it, renames it over `path`, and syncs the folder."""

    def __init__(self, path: str, mode: WriteMode) -> None:
        super().__init__()
        self._path, self._mode = path, mode
        self._folder = os.path.dirname(path)
        self._temporary: str | None = None
        self._direct = self._began_direct = False
        self._shared_pages: dict[int, tuple[memoryview, int]] = {}
        self._sharing = threading.Lock()

    def open(self, expected_bytes: int) -> None:
        make_folders(self._folder, sync=self._mode.fsync)
        # Named before it exists, so that an interrupt at any point leaves `close` able to remove it.
        self._temporary = os.path.join(self._folder, temporary_name(os.path.basename(self._path)))
        self._fd = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY, 0o666)
        with suppress(OSError):  # a file that its owner has made private stays private
            os.chmod(self._temporary, stat.S_IMODE(os.stat(self._path).st_mode))
        if expected_bytes:
            system.reserve_space(self._fd, expected_bytes)
        writer = self._mode.writer
        # Without an fsync to wait for, the page cache is always faster than the disk.
        if writer == "direct" or (writer == "auto" and self._mode.fsync and expected_bytes >= _AUTO_DIRECT_FROM_BYTES):
            self._direct = self._began_direct = system.set_direct(self._fd, True)
            if writer == "direct" and not self._direct:
                warn(f"{self._path}: this file system has no direct I/O, so writing is buffered. Use writer='auto'.")
        logger.debug("%s: %s writes", self._path, "direct" if self._direct else "buffered")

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
        self._write_part_of_page(offset, data[:head])
        self._write_part_of_page(offset + tail, data[tail:])
        self.write(offset + head, data[head:tail])

    def _write_part_of_page(self, offset: int, data: memoryview) -> None:
        """Collect a page that neighbouring writes share, since direct I/O takes only whole ones."""
        if not len(data):
            return
        number, within = divmod(offset, PAGE_BYTES)
        with self._sharing:
            page, filled = (
                self._shared_pages.pop(number) if number in self._shared_pages else (page_aligned(PAGE_BYTES), 0)
            )
            page[within : within + len(data)] = data
            if filled + len(data) < PAGE_BYTES:
                self._shared_pages[number] = page, filled + len(data)
                return
        self.write(number * PAGE_BYTES, page)

    def end_aligned_writes(self) -> None:
        self._stop_direct()
        while self._shared_pages:
            number, (page, _) = self._shared_pages.popitem()
            self.write(number * PAGE_BYTES, page)

    def commit(self, size: int, check: Check) -> None:
        assert self._temporary is not None
        os.ftruncate(self._fd, size)
        if self._mode.fsync:
            system.sync_file(self._fd)
        self._close_descriptor()  # NFS reports failed writes here
        check()
        os.replace(self._temporary, self._path)
        self._temporary = None
        if self._mode.fsync:
            system.sync_folder(self._folder)

    def close(self) -> None:
        with suppress(OSError):
            self._close_descriptor()
        if self._temporary is not None:
            with suppress(OSError):
                os.remove(self._temporary)


def make_folders(folder: str, *, sync: bool) -> None:
    if os.path.isdir(folder):
        return
    parent = os.path.dirname(folder)
    if parent != folder:
        make_folders(parent, sync=sync)
    os.makedirs(folder, exist_ok=True)
    if sync:
        system.sync_folder(parent)


class SpoolSink(_DescriptorSink):
    """Builds the file in the temporary folder, then hands its path to `deliver`. For what cannot seek."""

    def __init__(self, deliver: Callable[[str, Check], None]) -> None:
        super().__init__()
        self._deliver = deliver
        self._path: str | None = None
        self._named = True

    def open(self, expected_bytes: int) -> None:
        self._path = os.path.join(tempfile.gettempdir(), temporary_name("spool"))
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL | BINARY, 0o600)
        by_descriptor = f"/proc/self/fd/{self._fd}"
        if os.path.exists(by_descriptor):  # without a name, not even SIGKILL leaves it behind
            os.remove(self._path)
            self._path, self._named = by_descriptor, False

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

    def open(self, expected_bytes: int) -> None:
        self._start = self._stream.tell()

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
