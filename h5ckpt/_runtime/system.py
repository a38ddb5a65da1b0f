"""What the system offers and allows: optional calls, and the limits of a container."""

import ctypes
import errno
import functools
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# Optional system calls. Each one is a hint, and does nothing where the system lacks it.


_MADV_DONTFORK = 10
_MADV_HUGEPAGE = 14
_MADV_WIPEONFORK = 18
_MADV_POPULATE_WRITE = 23
_SYNC_FILE_RANGE_WRITE = 2
HUGE_PAGE_BYTES = 2 << 20
_READ_AHEAD_STEP = 1 << 20
_SPARE_DESCRIPTORS = 512
# What file systems answer for an operation that they do not offer.
UNSUPPORTED = frozenset([errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP])


def _load_linux_libc() -> Any:
    if sys.platform != "linux" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    libc = ctypes.CDLL(None, use_errno=True)
    try:
        libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
        libc.mmap.restype = ctypes.c_ssize_t
        libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
        libc.sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
    except AttributeError:
        return None
    return libc


linux = _load_linux_libc()


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Make the first touch of fresh memory cheaper: page faults are most of an eager load."""
    start = -(-address // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
    stop = (address + nbytes) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
    if linux and start < stop:
        linux.madvise(start, stop - start, _MADV_HUGEPAGE)


def populate(address: int, nbytes: int) -> bool:
    """Fault in pages with one call, and return whether that worked. It takes Linux 5.14."""
    return bool(linux) and not linux.madvise(address, nbytes, _MADV_POPULATE_WRITE)


def hide_from_forks(address: int, nbytes: int) -> None:
    """Spare a buffer from copy-on-write, which slows forks and is unsafe under DMA."""
    if linux:
        linux.madvise(address, nbytes, _MADV_WIPEONFORK)


def map_shared(fd: int, nbytes: int) -> int:
    """Map a file, out of reach of forks. Python's `mmap` would keep a second descriptor, which they do inherit."""
    address: int = linux.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    linux.madvise(address, nbytes, _MADV_DONTFORK)
    prefer_huge_pages(address, nbytes)
    return address


@contextmanager
def native_handler_kept(number: int) -> Iterator[None]:
    """Setting a Python handler resets the system's own, which a C library may have wrapped since."""
    action = ctypes.create_string_buffer(512)
    known = linux and not linux.sigaction(number, None, action)
    yield
    if known:
        linux.sigaction(number, action, None)


def reserve_space(fd: int, nbytes: int) -> None:
    """Find a full disk before writing. `os.posix_fallocate` would fall back to writing every block."""
    if linux and linux.fallocate(fd, 0, 0, nbytes):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))


def start_writeback(fd: int, offset: int, nbytes: int) -> None:
    """Let the disk work while we do, instead of leaving everything to the final fsync."""
    if linux:
        linux.sync_file_range(fd, offset, nbytes, _SYNC_FILE_RANGE_WRITE)


def set_direct(fd: int, enabled: bool) -> bool:
    """Switch `O_DIRECT`, and return whether that worked."""
    if not linux or not hasattr(os, "O_DIRECT"):
        return False
    import fcntl

    try:
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT if enabled else flags & ~os.O_DIRECT)
    except OSError:
        return False
    return True


def sync_file(fd: int) -> None:
    if sys.platform == "darwin":  # there, fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def sync_folder(folder: str) -> None:
    try:
        fd = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows, or a folder that may be written but not listed
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(fd)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *cpu_quotas()])


def open_for_reading(path: str) -> int:
    if sys.platform == "win32":  # `os.open` would keep the file from being removed
        import _winapi
        import msvcrt

        share_all = 7
        handle = _winapi.CreateFile(path, _winapi.GENERIC_READ, share_all, 0, _winapi.OPEN_EXISTING, 0, 0)
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
    return os.open(path, os.O_RDONLY)


def is_in_page_cache(fd: int, offset: int) -> bool:
    """Where the system cannot tell, the answer is no."""
    try:
        os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT)
    except (AttributeError, OSError):
        return False
    return True


def start_reading(fd: int, offset: int, nbytes: int) -> None:
    """Have the system read into its cache. Linux takes on only so much for each call."""
    if hasattr(os, "posix_fadvise"):
        for start in range(offset, offset + nbytes, _READ_AHEAD_STEP):
            os.posix_fadvise(fd, start, min(_READ_AHEAD_STEP, offset + nbytes - start), os.POSIX_FADV_WILLNEED)


def descriptor_limit() -> int:
    """Return how many files this process may have open. On macOS that is usually only 256."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else 1024


def allow_more_descriptors(count: int) -> None:
    """Raise the soft limit on open files, as far as the hard one lets us, if so many more would come near it."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := len(os.listdir("/dev/fd")) + count + _SPARE_DESCRIPTORS):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def file_rights() -> tuple[object, ...]:
    """Return what decides which files this Linux process may write, and how. Its children inherit that."""
    import resource

    umask = None
    with suppress(OSError), open("/proc/self/status", "rb") as status:  # asking `os.umask` would change it
        umask = next((line for line in status if line.startswith(b"Umask")), None)
    return os.geteuid(), os.getegid(), umask, resource.getrlimit(resource.RLIMIT_FSIZE)


@functools.cache
def exit_with_status(status: int) -> None:
    """Set the status of a process that is exiting, which Python lets no exit handler do. The others still run."""
    if not linux:
        sys.stdout.flush()
        os._exit(status)
    register = linux["__cxa_atexit"]
    register(linux["_exit"], ctypes.c_void_p(status), None)
    register(linux["fflush"], None, None)  # the last that is registered runs first


# The limits that containers and schedulers put on this process, at every level of its control groups.


CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def _folders(controller: str) -> Iterator[tuple[Path, bool]]:
    """Return the folder of this process's group and of each above it, and whether it is of cgroup version 2."""
    with suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in CGROUP_MEMBERSHIP.read_text().splitlines()):
            if not controllers or controller in controllers.split(","):
                root, relative = CGROUP_ROOT / controller if controllers else CGROUP_ROOT, Path(group.lstrip("/"))
                yield from ((root / level, not controllers) for level in (relative, *relative.parents))


def memory_headroom() -> Iterator[int]:
    for folder, is_v2 in _folders("memory"):
        usage, prefix = ("memory.current", "") if is_v2 else ("memory.usage_in_bytes", "total_")
        # Past memory.high, the kernel stalls every process of the group.
        for limit in ["memory.max", "memory.high"] if is_v2 else ["memory.limit_in_bytes"]:
            with suppress(OSError, ValueError):  # a level without a limit has no file, or says "max"
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                page_cache = sum(int(stat.get(prefix + kind, 0)) for kind in ("active_file", "inactive_file"))
                yield max(0, free + page_cache)


@functools.cache
def cpu_quotas() -> list[int]:
    """Return each limit as so many cores' worth of time."""
    quotas = []
    for folder, is_v2 in _folders("cpu"):
        names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0:
                quotas.append(-(-quota // period))
    return quotas
