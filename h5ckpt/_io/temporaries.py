"""Names for files being written, which tell who is writing them."""

import functools
import os
import re
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import xxhash

_NAME = re.compile(r"\.(?P<target>.*)\.(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{8}\.h5ckpt-tmp", re.DOTALL)
# A process on another host cannot be asked, but no live save leaves its file untouched for this long.
_FOREIGN_IDLE_SECONDS = 24 * 3600


@functools.cache
def _host() -> str:
    """Identify the set of processes whose ids we can look up."""
    identity = socket.gethostname()
    with suppress(OSError):
        identity += os.readlink("/proc/self/ns/pid")
        identity += Path("/proc/sys/kernel/random/boot_id").read_text()  # the first namespace has one id everywhere
    return xxhash.xxh32_hexdigest(os.fsencode(identity))


def process_tag() -> str:
    return f"{_host()}-{os.getpid()}"


def is_on_this_host(tag: str) -> bool:
    return tag.partition("-")[0] == _host()


def is_dead(tag: str) -> bool:
    """Return False if that cannot be known, as of a process on another host."""
    host, _, pid = tag.partition("-")
    if host != _host() or not pid.isdecimal():
        return False
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def stem_of(target: str) -> str:
    return os.fsencode(target)[:80].decode(errors="ignore")  # a temporary's name must fit where the target's does


def temporary_name(target: str) -> str:
    return f".{stem_of(target)}.{process_tag()}-{secrets.token_hex(4)}.h5ckpt-tmp"


def remove_abandoned(folder: str, targets: re.Pattern[str], only_of: int | None = None) -> None:
    with suppress(OSError):
        for name in os.listdir(folder):
            if not name.endswith("-tmp"):
                continue
            with suppress(OSError):
                if is_abandoned(name, targets, only_of, lambda name: os.stat(os.path.join(folder, name)).st_mtime):
                    os.remove(os.path.join(folder, name))


def is_abandoned(name: str, targets: re.Pattern[str], only_of: int | None, changed_at: Callable[[str], float]) -> bool:
    """Tell the temporary files of dead writers whose target's name matches, or only those of one process."""
    match = _NAME.fullmatch(name)
    if not match or not targets.fullmatch(match["target"]) or only_of not in (None, pid := int(match["pid"])):
        return False
    if match["host"] != _host():
        return time.time() - changed_at(name) > _FOREIGN_IDLE_SECONDS
    return is_dead(f"{match['host']}-{pid}")
