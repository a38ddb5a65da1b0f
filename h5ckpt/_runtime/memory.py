"""Host memory: how much there is, raw access to it, and the buffers that threads and processes share."""

import ctypes
import functools
import gc
import mmap
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ParamSpec, TypeVar

import psutil

from h5ckpt._runtime import forks, system
from h5ckpt._runtime.threads import run_parallel

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

ALIGNMENT = 64  # a multiple of every element size
# What torchrun, Open MPI, MPICH and Intel MPI, MVAPICH, Cray's PALS and srun call the number of ranks on this machine.
_LOCAL_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_NTASKS_PER_NODE",
)
SMALL_COPY_BYTES = 1 << 16  # below this, giving up the GIL would cost more than the copy
_TOUCH_BYTES = 32 << 20
_WRITABLE = 0x200
_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
memmove_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


def padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def view_at(address: int, nbytes: int) -> memoryview:
    """View raw memory. The caller keeps its owner alive."""
    return _from_memory(address, nbytes, _WRITABLE)


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def copy_from(address: int, out: memoryview) -> None:
    if len(out) < SMALL_COPY_BYTES:
        out[:] = view_at(address, len(out))
    else:
        ctypes.memmove(address_of(out), address, len(out))


def mapped(nbytes: int) -> memoryview:
    """Map fresh memory, which goes back to the system when the last view of it dies."""
    nbytes = max(nbytes, 1)
    private = hasattr(mmap, "MAP_PRIVATE")
    view = memoryview(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) if private else mmap.mmap(-1, nbytes))
    system.prefer_huge_pages(address_of(view), nbytes)
    return view


def page_aligned(nbytes: int) -> memoryview:
    """Map a buffer for direct I/O or a GPU. A forked child finds it zeroed."""
    # Whole huge pages let a write reach the disk in few requests, as each takes only so many pieces of memory.
    huge = system.HUGE_PAGE_BYTES
    view = mapped(nbytes if nbytes < huge else nbytes + -nbytes % huge + huge)
    system.hide_from_forks(address_of(view), len(view))
    return view if nbytes < huge else view[-address_of(view) % huge :][:nbytes]


def touch(view: memoryview) -> None:
    """Have the system supply all pages of fresh memory now, on several threads, as page faults are slow."""
    address, step = address_of(view), _TOUCH_BYTES

    def populate(start: int) -> None:
        if not system.populate(address + start, nbytes := min(step, len(view) - start)):
            ctypes.memset(address + start, 0, nbytes)

    run_parallel(populate, range(0, len(view), step), min(8, system.usable_cores()))


def require_free(nbytes: int) -> None:
    """Raise `MemoryError` unless this much more could be allocated just now."""
    try:
        mmap.mmap(-1, nbytes).close()
    except OSError as error:
        raise MemoryError(
            f"Could not allocate {nbytes} bytes. Raise the limit on memory, as with `ulimit -v`."
        ) from error


_pausing: list[None] = []  # has an item while the collector is off for us


def collector_paused(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For making thousands of objects without cycles, which would bring on full collections of 100 ms each.

    Only the main thread pauses it. The switch is global, so another thread could undo the program's own choice.
    """

    @functools.wraps(function)
    def paused(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not gc.isenabled() or threading.get_ident() != threading.main_thread().ident:
            return function(*args, **kwargs)
        try:
            _pausing.append(None)
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()
            _pausing.clear()

    return paused


@forks.in_child
def _resume_collector() -> None:
    if _pausing:
        _pausing.clear()
        gc.enable()


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def available_bytes() -> int:
    """Return the memory that this process could still take, within the limits of its containers."""
    return min([psutil.virtual_memory().available, *system.memory_headroom()])


def share_of_available_bytes(guessed_ranks: int = 1) -> int:
    """Return what one of this machine's training processes may take, leaving half for the training itself."""
    return available_bytes() // (2 * max(1, _local_ranks() or guessed_ranks))


def _local_ranks() -> int | None:
    for name in _LOCAL_RANK_COUNTS:
        # SLURM lists every node, as in "8(x2),4". The fullest is a safe answer for all.
        if counts := re.findall(r"(?:^|,)(\d+)", os.environ.get(name, "")):
            count = max(map(int, counts))
            if count > 1 or name == "LOCAL_WORLD_SIZE":  # one task for each node may itself start several ranks
                return count
    return None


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


def allocate_shared(nbytes: int) -> memoryview | None:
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


def live_shared() -> list[SharedMemory]:
    return [owner for reference in list(_live) if (owner := reference()) is not None]
