"""Names for files being written, which tell who is writing them."""

import os
import re
import secrets
import socket
import time
from contextlib import suppress

import psutil
import xxhash

_NAME = re.compile(r"\.(?P<target>.*)\.(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{8}\.h5ckpt-tmp", re.DOTALL)
# A process on another host cannot be asked, but no live save leaves its file untouched for this long.
_FOREIGN_IDLE_SECONDS = 24 * 3600


def _host() -> str:
    """Identify the set of processes whose ids we can look up."""
    identity = socket.gethostname()
    with suppress(OSError):
        identity += os.readlink("/proc/self/ns/pid")
    return xxhash.xxh32_hexdigest(os.fsencode(identity))


def temporary_name(target: str) -> str:
    stem = os.fsencode(target)[:80].decode(errors="ignore")  # the whole name must fit where the target's does
    return f".{stem}.{_host()}-{os.getpid()}-{secrets.token_hex(4)}.h5ckpt-tmp"


def remove_abandoned(folder: str, targets: re.Pattern[str], only_of: int | None = None) -> None:
    """Remove the temporary files of dead writers whose target's name matches, or only those of one process."""
    with suppress(OSError):
        for name in os.listdir(folder):
            match = _NAME.fullmatch(name)
            if match and targets.fullmatch(match["target"]) and only_of in (None, int(match["pid"])):
                path = os.path.join(folder, name)
                with suppress(OSError):
                    if _writer_is_dead(match["host"], int(match["pid"]), path):
                        os.remove(path)


def _writer_is_dead(host: str, pid: int, path: str) -> bool:
    if host != _host():
        return time.time() - os.stat(path).st_mtime > _FOREIGN_IDLE_SECONDS
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)
