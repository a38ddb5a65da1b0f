"""The limits that containers and schedulers put on this process, at every level of its control groups."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def _folders(controller: str) -> Iterator[tuple[Path, bool]]:
    """Give the folder of this process's group and of each above it, and whether it is of cgroup version 2."""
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
    """Give each limit as so many cores' worth of time."""
    quotas = []
    for folder, is_v2 in _folders("cpu"):
        names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            quotas += [-(-quota // period)] * (quota > 0)
    return quotas
