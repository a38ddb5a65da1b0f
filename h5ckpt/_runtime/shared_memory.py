"""Memory that the helper process can map too. It is a memfd, so a container's small /dev/shm does not limit it."""

import ctypes
import os
import weakref

from h5ckpt._runtime import forks, system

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
    """Give fresh shared memory, or None where the system has none."""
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
