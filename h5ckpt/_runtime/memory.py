"""Host memory: how much there is, and raw access to it."""

import ctypes
import functools
import gc
import mmap
import os
import re
import threading
from collections.abc import Callable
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
