"""The hidden files beside a checkpoint: those being written, and markers of pending saves."""

import functools
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import xxhash

from h5ckpt._errors import CheckpointError
from h5ckpt._runtime import forks
from h5ckpt._runtime.threads import start_thread

SCRATCH_FILE = re.compile(r"\..*\.h5ckpt-(tmp|pending)")  # of either kind

# Names for files being written, which tell who is writing them.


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
    """Return whether this is a dead writer's temporary file for a matching name. `only_of` names one process."""
    match = _NAME.fullmatch(name)
    if not match or not targets.fullmatch(match["target"]) or only_of not in (None, pid := int(match["pid"])):
        return False
    if match["host"] != _host():
        return time.time() - changed_at(name) > _FOREIGN_IDLE_SECONDS
    return is_dead(f"{match['host']}-{pid}")


# A small file beside a checkpoint that tells other processes of a pending save, for as long as its writer lives.
#
# The writer touches it every few seconds. On the same host, a reader also sees at once that the process is gone.


HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0  # after this, a writer counts as dead. NFS clients cache a file's times for some seconds.
_POLL_SECONDS = 0.02
_MARKER_NAME = re.compile(r"\.(?P<target>.*)\.h5ckpt-pending", re.DOTALL)
_MOST_BYTES = 4096


class _Shown:
    def __init__(self) -> None:
        self.counts: dict[str, int] = {}  # of the saves that each of this process's markers stands for
        self.lock, self.has_thread = threading.RLock(), False


_shown = forks.PerProcess(_Shown)


def marker_of(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{os.fsencode(name)[-200:].decode(errors='ignore')}.h5ckpt-pending")


def show(path: str) -> None:
    """Where no marker can be made, other processes just do not wait."""
    shown, marker = _shown.get(), marker_of(path)
    with shown.lock:
        shown.counts[marker] = shown.counts.get(marker, 0) + 1
        _write(marker, "")
        shown.has_thread = shown.has_thread or start_thread(lambda: _beat(shown), "h5ckpt-heartbeat")


def note_failure(path: str, failure: BaseException) -> None:
    with (shown := _shown.get()).lock:
        if shown.counts.get(marker := marker_of(path)) == 1:  # otherwise a later save follows
            _write(marker, f"{failure}"[:1000] or type(failure).__name__)


def withdraw(path: str) -> None:
    shown, marker = _shown.get(), marker_of(path)
    with shown.lock:
        shown.counts[marker] -= 1
        if not shown.counts[marker]:
            del shown.counts[marker]
            with suppress(OSError):
                os.remove(marker)


def _write(marker: str, failure: str) -> None:
    with suppress(OSError):
        fd = os.open(marker, os.O_WRONLY | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o644)
        try:
            os.ftruncate(fd, os.write(fd, f"{process_tag()}\n{failure}".encode(errors="replace")))
        finally:
            os.close(fd)


def _beat(shown: _Shown) -> None:
    while True:
        time.sleep(HEARTBEAT_SECONDS)
        with shown.lock:
            if not (markers := list(shown.counts)):
                shown.has_thread = False
                return
        for marker in markers:
            with suppress(OSError):
                os.utime(marker)


def _read(fd: int) -> tuple[str, str]:
    os.lseek(fd, 0, os.SEEK_SET)
    tag, _, failure = os.read(fd, _MOST_BYTES).decode(errors="replace").partition("\n")
    return tag, failure


def _is_live(fd: int) -> bool:
    return not is_dead(_read(fd)[0]) and abs(time.time() - os.fstat(fd).st_mtime) < SILENCE_SECONDS


def wait_for_other_process(path: str) -> None:
    """Return once no other process shows that it is saving here. Raises if its save fails."""
    marker = marker_of(path)
    with suppress(OSError), open(marker, "rb", buffering=0) as file:  # it is held, to be read after its removal too
        fd = file.fileno()
        while _read(fd)[0] != process_tag() and _is_live(fd):
            is_withdrawn = not os.path.exists(marker) or not os.path.samestat(os.stat(marker), os.fstat(fd))
            if failure := _read(fd)[1]:
                raise CheckpointError(
                    f"Another process was saving {path}, and failed: {failure!r}. Load it again once that process "
                    "has saved or ended."
                )
            if is_withdrawn:
                return
            time.sleep(_POLL_SECONDS)


def remove_if_stale(folder: str, name: str, targets: re.Pattern[str] | None = None) -> None:
    """Remove this file if it is the marker of a dead writer, for a name that matches."""
    if (match := _MARKER_NAME.fullmatch(name)) and (targets is None or targets.fullmatch(match["target"])):
        marker, shown = os.path.join(folder, name), _shown.get()
        with suppress(OSError), open(marker, "rb", buffering=0) as file, shown.lock:
            is_ours = _read(file.fileno())[0] == process_tag()  # its removal may have failed
            is_live = os.path.realpath(marker) in shown.counts if is_ours else _is_live(file.fileno())
            if not is_live:
                os.remove(marker)
