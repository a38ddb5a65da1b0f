"""Host memory: how much there is, and raw access to it."""

import ctypes
import functools
import gc
import itertools
import mmap
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import ParamSpec, TypeVar

import psutil

from h5ckpt._runtime import system

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")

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
_WRITABLE = 0x200
_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def view_at(address: int, nbytes: int) -> memoryview:
    """View raw memory. The caller keeps its owner alive."""
    return _from_memory(address, nbytes, _WRITABLE)


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def copy_from(address: int, out: memoryview) -> None:
    if len(out) < 1 << 16:  # giving up the GIL would cost more than the copy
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
    view = mapped(nbytes)
    system.hide_from_forks(address_of(view), len(view))
    return view


def collector_paused(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For making thousands of objects without cycles, which would bring on full collections of 100 ms each."""

    @functools.wraps(function)
    def paused(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            if was_enabled:
                gc.enable()

    return paused


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def available_bytes() -> int:
    """Give the memory that this process could still take, within the limits of its containers."""
    return min([psutil.virtual_memory().available, *_cgroup_headroom()])


def share_of_available_bytes(guessed_ranks: int = 1) -> int:
    """Give what one of this machine's training processes may take, leaving half for the training itself."""
    return available_bytes() // (2 * max(1, _local_ranks() or guessed_ranks))


def _local_ranks() -> int | None:
    for name in _LOCAL_RANK_COUNTS:
        # SLURM lists every node, as in "8(x2),4". The fullest is a safe answer for all.
        if counts := re.findall(r"(?:^|,)(\d+)", os.environ.get(name, "")):
            count = max(map(int, counts))
            if count > 1 or name == "LOCAL_WORLD_SIZE":  # one task for each node may itself start several ranks
                return count
    return None


def _cgroup_headroom() -> Iterator[int]:
    try:
        memberships = [line.split(":", 2) for line in CGROUP_MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in memberships:
        if not controllers:
            # Past memory.high, the kernel stalls every process of the group.
            root, limits, usage, prefix = CGROUP_ROOT, ["memory.max", "memory.high"], "memory.current", ""
        elif "memory" in controllers.split(","):
            root, limits, usage, prefix = (
                CGROUP_ROOT / "memory",
                ["memory.limit_in_bytes"],
                "memory.usage_in_bytes",
                "total_",
            )
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder, limit in itertools.product((root / level for level in (relative, *relative.parents)), limits):
            with suppress(OSError, ValueError):  # a level without a limit has no file, or says "max"
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                page_cache = sum(int(stat.get(prefix + kind, 0)) for kind in ("active_file", "inactive_file"))
                yield max(0, free + page_cache)
