"""Random access, from any thread, to the bytes of one file."""

import errno
import io
import mmap
import os
import shutil
import stat
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from h5ckpt._errors import CheckpointError, CorruptCheckpointError
from h5ckpt._runtime import forks, signals, system
from h5ckpt._runtime.signals import Latch
from h5ckpt._runtime.threads import start_thread

_ALL_JOBS_BYTES = 40 << 20  # each may need a buffer
_COLD_THREADS = 8
_MOST_VECTORS = 1024  # that one `preadv` takes
BINARY = getattr(os, "O_BINARY", 0)

# An offset, a size, and the memory that those bytes are to fill, or None for new memory. More may follow.
Stretch = tuple[Any, ...]


def local_pace(cores: int) -> tuple[int, int, int]:
    """Return how many threads read a local file, the size of each one's buffer, and the most that one call reads.

    Few threads gain by hashing a block while it is in their core's cache. Many gain more from fewer calls, as each
    call ends in a wait for the GIL.
    """
    threads = min(16, max(2, cores))
    return threads, min(8 << 20, _ALL_JOBS_BYTES // threads), (2 if threads < 8 else 4 if threads < 16 else 16) << 20


class Source(ABC):
    name: str
    size: int
    path: str | None = None  # where a local file was opened
    is_local_copy = False  # of a file that other hosts would have to fetch

    # How to read this kind of source well.
    gather_below_bytes = 1 << 18  # reading ahead keeps the bytes of smaller parts, and only caches larger ones
    max_gap_bytes = 1 << 13  # reading across a gap this small beats another request
    threads, job_bytes, max_run_bytes = local_pace(system.usable_cores())

    has_checksums = False  # whoever reads it would notice other bytes
    fetched: tuple["Fetch", ...] = ()  # what has been read ahead

    @abstractmethod
    def _read_some(self, offset: int, out: memoryview) -> int:
        """Fill the start of `out`, and return the count: 0 at the end of the file."""

    def changed(self) -> bool:
        """Return whether the bytes may differ from those at opening."""
        return False

    def changed_under_reads(self) -> bool:
        """Like `changed`, but it may say no if all that has been read so far is known to be right."""
        return self.changed()

    @abstractmethod
    def close(self) -> None: ...

    def read_into(self, offset: int, out: memoryview) -> int:
        """Fill `out` as far as the file goes, and return the count."""
        read = self._read_fetched if self.fetched else self._read_some
        done = read(offset, out) if len(out) else 0
        while 0 < done < len(out) and (count := read(offset + done, out[done:])):
            done += count
        return done

    def _read_fetched(self, offset: int, out: memoryview) -> int:
        found = next((part for part in self.fetched if part.offset <= offset < part.stop), None)
        if found is None or not (data := found.wait()[offset - found.offset :][: len(out)]):
            return self._read_some(offset, out)
        out[: len(data)] = data
        return len(data)

    def read_run(self, run: Sequence[Stretch], stop: int) -> list[memoryview]:
        """Return the bytes of neighbouring stretches, which are sorted and end at `stop`, as far as the file goes."""
        first, _, out = run[0][:3]
        if len(run) == 1 and out is not None:
            count = self.read_into(first, out)
            return [out if count == len(out) else out[:count]]
        whole, found = self.view(first, stop - first), []
        for offset, nbytes, out, *_ in run:
            raw = whole[offset - first : offset - first + nbytes]
            if out is not None and len(raw) == nbytes > 0:
                out[:], raw = raw, out
            found.append(raw)
        return found

    def view(self, offset: int, nbytes: int) -> memoryview:
        """Return bytes as far as the file goes."""
        out = np.empty(max(0, min(nbytes, self.size - offset)), np.uint8).data
        return out[: self.read_into(offset, out)]

    def read(self, offset: int, nbytes: int) -> bytes:
        return bytes(self.view(offset, nbytes))

    def prefetch(self, stop: int) -> None:
        """Hint that most of the first `stop` bytes are about to be read."""

    def is_at_hand(self, offset: int) -> bool:
        """Return whether reading there takes no wait."""
        return True

    def fetch_ahead(self, offset: int, nbytes: int, keep: bool) -> memoryview:
        """Read bytes that will be wanted soon. Unless they are to be kept, it only has the system cache them."""
        out = np.empty(nbytes * keep, np.uint8).data
        return out[: self._read_some(offset, out) if keep else 0]

    def mapping(self) -> memoryview | None:
        """Return the whole file as copy-on-write memory, if it can be."""
        return None


class Extent(NamedTuple):
    """Some bytes of a file that hold a record, or part of one."""

    source: Source
    offset: int
    nbytes: int
    is_verbatim: bool = True  # rather than compressed or wrapped


class FileReplaced(CorruptCheckpointError):
    """An open file can no longer be read. That says nothing against the file that has its name now."""


def replaced(file: str, path: str | None = None) -> FileReplaced:
    reading = "it" if path is None else repr(path)
    return FileReplaced(
        f"{file} was overwritten, removed or replaced after it was opened, so {reading} cannot be read. "
        "Load it again; map_location='cpu' reads everything at once."
    )


@contextmanager
def damage_ignored(but: type[Exception] = FileReplaced) -> Iterator[None]:
    """Leave the body at an error that is the file's own fault. One that says nothing of the file is raised."""
    try:
        yield
    except CheckpointError as error:
        if isinstance(error, FileReplaced | but):
            raise


# The sources and mappings that read from local files, each with its file's device and inode.
_readers: "weakref.WeakKeyDictionary[Any, tuple[int, int]]" = weakref.WeakKeyDictionary()


def files_being_read() -> set[tuple[int, int]]:
    return set(_readers.copy().values())


class DescriptorSource(Source):
    """A local file. Holding the descriptor makes deleting or replacing it harmless, but for NFS's other hosts."""

    def __init__(self, fd: int, name: str, start: int = 0) -> None:
        self._close = weakref.finalize(self, os.close, fd)
        self._close.atexit = False  # exit handlers may still read lazy tensors
        self.name, self._fd, self._start = name, fd, start
        status = os.fstat(fd)
        self._stamp, _readers[self] = (status.st_size, status.st_mtime_ns), (status.st_dev, status.st_ino)
        self.size = max(0, self._stamp[0] - start)
        self._seeking = threading.Lock()
        if self.threads < _COLD_THREADS and self.size > _ALL_JOBS_BYTES and not self.is_at_hand(self.size // 2):
            self.threads, self.job_bytes, self.max_run_bytes = local_pace(_COLD_THREADS)  # to keep the disk busy

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._fd)
        return status.st_size, status.st_mtime_ns

    def _read_some(self, offset: int, out: memoryview) -> int:
        offset, out = self._start + offset, out[: 1 << 30]
        try:
            if hasattr(os, "preadv"):
                return os.preadv(self._fd, [out], offset)
            with self._seeking:
                os.lseek(self._fd, offset, os.SEEK_SET)
                data = os.read(self._fd, len(out))
        except OSError as error:
            raise self._named(error) from None
        out[: len(data)] = data
        return len(data)

    def read_run(self, run: Sequence[Stretch], stop: int) -> list[memoryview]:
        """One system call scatters the bytes to where they belong, with no copy of ours."""
        first = position = run[0][0]
        found, vectors = list[memoryview](), list[Any]()
        for offset, nbytes, out, *_ in run:
            if offset < position:  # they overlap
                return super().read_run(run, stop)
            out = np.empty(nbytes, np.uint8).data if out is None else out
            vectors += (bytearray(offset - position), out) if offset > position else (out,)
            found += (out,)
            position = offset + nbytes
        try:
            is_plain = hasattr(os, "preadv") and not self.fetched and len(vectors) <= _MOST_VECTORS
            if is_plain and os.preadv(self._fd, vectors, self._start + first) == stop - first:
                return found
        except OSError as error:
            raise self._named(error) from None
        return super().read_run(run, stop)

    def _named(self, error: OSError) -> Exception:
        return replaced(self.name) if error.errno == errno.ESTALE else OSError(error.errno, error.strerror, self.name)

    def changed(self) -> bool:
        try:
            return self._current_stamp() != self._stamp
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            return True

    def is_at_hand(self, offset: int) -> bool:
        return system.is_in_page_cache(self._fd, self._start + offset)

    def fetch_ahead(self, offset: int, nbytes: int, keep: bool) -> memoryview:
        if not keep:
            system.start_reading(self._fd, self._start + offset, nbytes)
        return super().fetch_ahead(offset, nbytes, keep)

    def mapping(self) -> memoryview | None:
        try:
            mapped = mmap.mmap(self._fd, 0, access=mmap.ACCESS_COPY)
        except (OSError, ValueError):  # some mounts have no mappings
            return None
        _readers[mapped] = _readers[self]
        return memoryview(mapped)[self._start :]

    def close(self) -> None:
        self._fd = -1  # the number may be given to another file
        _readers.pop(self, None)
        self._close()


class StreamSource(Source):
    """A seekable file object, from its position at opening. The caller keeps it open."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.name, self._stream, self._start = name, stream, stream.tell()
        stream.seek(0, os.SEEK_END)
        self.size = stream.tell() - self._start
        stream.seek(self._start)
        self._seeking = forks.PerProcess(threading.Lock)

    def _read_some(self, offset: int, out: memoryview) -> int:
        if getattr(self._stream, "closed", False):
            raise CheckpointError(
                f"{self.name} was closed while lazy tensors still read from it. "
                "Keep it open, or load with map_location='cpu'."
            )
        with self._seeking.get():
            self._stream.seek(self._start + offset)
            data = self._stream.read(len(out))
        out[: len(data)] = data
        return len(data)

    def close(self) -> None:
        """The file object is the caller's."""


class PartOfSource(Source):
    """A file that lies inside another, which its owner closes."""

    def __init__(self, whole: Source, start: int, size: int) -> None:
        self.name, self.size, self._whole, self._start = whole.name, max(0, min(size, whole.size - start)), whole, start

    def _read_some(self, offset: int, out: memoryview) -> int:
        return self._whole.read_into(self._start + offset, out[: max(0, self.size - offset)])

    def changed(self) -> bool:
        return self._whole.changed()

    def changed_under_reads(self) -> bool:
        return self._whole.changed_under_reads()

    def close(self) -> None:
        pass


def open_path(path: str, name: str) -> Source:
    fd = system.open_for_reading(path)
    mode = os.fstat(fd).st_mode
    if stat.S_ISDIR(mode):
        os.close(fd)
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
    if stat.S_ISFIFO(mode):
        with open(fd, "rb") as pipe:
            return spooled(pipe, name)
    source = DescriptorSource(fd, name)
    source.path = path
    return source


def open_stream(stream: Any, name: str) -> Source:
    """Read a file object, where possible through a handle of our own, so that the caller may close theirs."""
    if not is_seekable(stream):
        return spooled(stream, name)
    if type(stream) is io.BytesIO:
        twin = io.BytesIO(stream.getvalue())  # shares the bytes until either is written
        twin.seek(stream.tell())
        return StreamSource(twin, name)
    if is_plain_file(stream) and stream.readable() and hasattr(os, "preadv"):
        stream.flush()
        return DescriptorSource(os.dup(stream.fileno()), name, stream.tell())
    return StreamSource(stream, name)


def is_seekable(stream: Any) -> bool:
    return hasattr(stream, "seek") and getattr(stream, "seekable", lambda: True)()


def is_plain_file(stream: Any) -> bool:
    """Return whether a file object's bytes are those of its descriptor, which is not so for `gzip.open`."""
    raw = stream.raw if type(stream) in (io.BufferedReader, io.BufferedWriter, io.BufferedRandom) else stream
    return type(raw) is io.FileIO and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)


def spooled(stream: IO[bytes], name: str) -> Source:
    with tempfile.TemporaryFile() as spool:
        shutil.copyfileobj(stream, spool)
        spool.flush()
        return DescriptorSource(os.dup(spool.fileno()), name)


class SourceFile(io.RawIOBase):
    """A source as a file object, for libraries that want one."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def readinto(self, out: Any) -> int:
        view = memoryview(out).cast("B")[: max(0, self._source.size - self._position)]
        count = self._source.read_into(self._position, view) if self._position >= 0 else 0
        self._position += count
        return count


# Reads neighbouring parts of a file with one request.


# A `Stretch`, followed by whatever else the caller wants to keep with it.
Wanted = TypeVar("Wanted", bound=Stretch)


def read_merged(source: Source, wanted: Iterable[Wanted]) -> Iterator[tuple[Wanted, memoryview]]:
    """Yield each part with its bytes, in the order of the file. They are fewer than wanted where it ends too soon."""
    run: list[Wanted] = []
    stop = 0
    for part in sorted(wanted, key=itemgetter(0)):
        offset, end = part[0], part[0] + part[1]
        if run and (offset - stop > source.max_gap_bytes or end - run[0][0] > source.max_run_bytes):
            yield from zip(run, source.read_run(run, stop), strict=True)
            run, stop = [], 0
        run += (part,)
        stop = end if end > stop else stop
    if run:
        yield from zip(run, source.read_run(run, stop), strict=True)


# Parts of files that are read before they are asked for, on threads.


_LEAST_THREADS = 8
_NOTHING = memoryview(b"")


class _Pool:
    def __init__(self) -> None:
        self.queue: deque[Fetch] = deque()
        self.threads = 0
        self.lock = threading.RLock()

    def serve(self) -> None:
        while True:
            with self.lock:
                if not self.queue:
                    self.threads -= 1
                    return
                fetch = self.queue.popleft()
            fetch.run()
            del fetch


_pool = forks.PerProcess(_Pool)


class Fetch:
    """One request. If its bytes are kept, the source serves reads from them until `drop`."""

    def __init__(self, source: Source, offset: int, stop: int, keep: bool) -> None:
        self.source, self.offset, self.stop, self.keep = source, offset, stop, keep
        self._pool, self._data = _pool.get(), _NOTHING
        self._unclaimed, self._done = [True], Latch()

    def _claim(self) -> bool:
        with suppress(IndexError):
            return self._unclaimed.pop()
        return False

    def run(self) -> None:
        if self._claim():
            try:
                with suppress(Exception):  # the read itself will meet it again, and report it
                    self._data = self.source.fetch_ahead(self.offset, self.stop - self.offset, self.keep)
            finally:
                self._done.set()

    def wait(self) -> memoryview:
        if not self._done.is_set and self._pool is _pool.get():  # a forked child lacks the threads
            with signals.held():
                self.run()
            self._done.wait()
        return self._data

    def drop(self) -> None:
        if self._claim():
            self._done.set()
        with _pool.get().lock:
            self.source.fetched = tuple(part for part in self.source.fetched if part is not self)


def start(fetches: Iterable[Fetch]) -> None:
    """Call with signals held. What is at hand is left for the first reader that needs it."""
    pool = _pool.get()
    for fetch in fetches:
        is_at_hand = fetch.source.is_at_hand(fetch.stop - 1)
        with pool.lock:
            if fetch.keep:
                fetch.source.fetched += (fetch,)
            if not is_at_hand:
                pool.queue.append(fetch)
            needs_thread = not is_at_hand and pool.threads < max(_LEAST_THREADS, fetch.source.threads)
            pool.threads += needs_thread
        if needs_thread and not start_thread(pool.serve, "h5ckpt-read-ahead"):
            with pool.lock:
                pool.queue.clear()
                pool.threads -= 1
