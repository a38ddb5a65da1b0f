"""Host buffers: a pool for reads and writes, and memory that the helper process shares."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from h5ckpt._runtime import forks, system
from h5ckpt._runtime.memory import page_aligned

# The pool of buffers through which bytes pass between files and memory.


class Buffer:
    """What one thread needs for one batch: a host buffer."""

    def __init__(self, nbytes: int) -> None:
        self.view = page_aligned(nbytes)

    def wait_for_copies(self) -> None:
        """Return once the copies that this thread has enqueued so far, within `sending`, are over."""


class BufferPool:
    """Lends buffers to the threads of one call, so that there are never more buffers than threads."""

    most_threads: int | None = None
    is_pinned = False

    def __init__(self) -> None:
        self._idle: list[Buffer] = []

    def _make(self, nbytes: int) -> Buffer:
        return Buffer(nbytes)

    def _put_back(self, buffer: Buffer) -> None:
        self._idle.append(buffer)

    def copying(self, buffer: Buffer) -> AbstractContextManager[None]:
        """Surrounds copies to or from a buffer. They are over when it ends."""
        return nullcontext()

    def sending(self, buffer: Buffer) -> AbstractContextManager[None]:
        """Like `copying`, for a body that calls `wait_for_copies` itself."""
        return nullcontext()

    @contextmanager
    def borrow(self, nbytes: int, usual_bytes: int) -> Iterator[Buffer]:
        try:
            buffer: Buffer | None = self._idle.pop()
        except IndexError:
            buffer = None
        if buffer is None or len(buffer.view) < nbytes:
            buffer = self._make(max(nbytes, usual_bytes))
        yield buffer
        self._put_back(buffer)


# Memory that the helper process can map too. It is a memfd, so a container's small /dev/shm does not limit it.


_live: set[weakref.ref["SharedMemory"]] = set()
forks.in_child(_live.clear)


class SharedMemory:
    """A mapping that forked children do not get. It lasts as long as any view of it."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.fd = nbytes, os.memfd_create("h5ckpt-staging")
        self._close = weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, nbytes)
        self.address = system.map_shared(self.fd, nbytes)
        unmap = weakref.finalize(self, _unmap, self.address, nbytes, os.getpid())
        self._close.atexit = unmap.atexit = False  # exit handlers may still save
        forks.close_in_child(self)
        _live.add(weakref.ref(self, _live.discard))

    def close(self) -> None:
        self._close()


def _unmap(address: int, nbytes: int, pid: int) -> None:
    if pid == os.getpid():  # a child may have something else at that address
        system.linux.munmap(address, nbytes)


def allocate(nbytes: int) -> memoryview | None:
    """Return fresh shared memory, or None where the system has none."""
    if not system.linux or not hasattr(os, "memfd_create"):
        return None
    try:
        owner = SharedMemory(max(nbytes, 1))
    except OSError:
        return None
    cells = (ctypes.c_char * owner.nbytes).from_address(owner.address)
    vars(cells)["owner"] = owner
    return memoryview(cells).cast("B")


def live() -> list[SharedMemory]:
    return [owner for reference in list(_live) if (owner := reference()) is not None]
