"""A small file in a run's folder that shows a job to be saving there, so that a second is refused."""

import os
import threading
import time
import weakref
from collections.abc import Hashable
from contextlib import closing, suppress

from h5ckpt._errors import CheckpointError
from h5ckpt._runtime import forks
from h5ckpt._runtime.threads import start_thread
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place, write_small_file
from h5ckpt._storage.temporaries import is_dead, is_on_this_host, process_tag

LEASE_FILE = ".h5ckpt-job"
RENEWAL_SECONDS, SILENCE_SECONDS = 15.0, 60.0  # after that much silence, a job counts as dead
_FOLDER_POLL_SECONDS = 0.1

_held: dict[Hashable, "_LeaseFile"] = {}
forks.in_child(_held.clear)


class Lease:
    """The managers of one process share the file. It goes when each has released it or is gone, or with the process."""

    def __init__(self, folder: Place) -> None:
        if (file := _held.get(folder.identity)) is None:
            (file := _LeaseFile(folder)).claim()
            if file is _held.setdefault(folder.identity, file):
                start_thread(file.renew_until_released, "h5ckpt-lease")
        self._file = _held.get(folder.identity, file)
        self._file.holders.add(id(self))
        self.release = weakref.finalize(self, _drop, folder.identity, self._file, id(self))

    def check(self) -> None:
        """Raise if another job has taken the run, as it may once this one has been silent for long."""
        if self._file.is_in_doubt:
            self._file.claim()


def _drop(identity: Hashable, file: "_LeaseFile", holder: int) -> None:
    file.holders.discard(holder)
    if not file.holders and _held.get(identity) is file:
        del _held[identity]
        file.release()


class _LeaseFile:
    def __init__(self, folder: Place) -> None:
        self._folder, self._place, self._tag = folder, folder.child(LEASE_FILE), process_tag()
        self.holders: set[int] = set()
        self._wake, self._writing = threading.Event(), threading.Lock()
        self.is_in_doubt = self._is_due = self._is_released = False

    def _holder(self) -> str | None:
        with suppress(FileNotFoundError), closing(self._place.open()) as source:
            return source.read(0, 100).decode(errors="replace").partition("\n")[0]
        return None

    def claim(self) -> None:
        """Storage that is down, or takes no such file, does not keep a job from training."""
        with suppress(OSError):
            if (holder := self._holder()) not in (None, self._tag) and self._is_live(holder or ""):
                raise CheckpointError(
                    f"Nothing was saved in {self._folder.name}: another job is saving there. Stop that one, or use "
                    "another folder. For the ranks of one job, pass sharded=True, or save on the first only."
                )
        self.is_in_doubt, self._is_due = False, True
        self._wake.set()  # a slow disk must not hold up the call

    def _is_live(self, holder: str) -> bool:
        """A job on another host can only be watched, until it renews the file or has been silent for long."""
        with suppress(FileNotFoundError):
            version, age = self._place.version(), max(0.0, time.time() - self._place.modified())
            if is_dead(holder) or age > SILENCE_SECONDS:
                return False
            deadline = time.monotonic() + SILENCE_SECONDS - age
            while not is_on_this_host(holder) and (now := self._place.version()) == version:
                if time.monotonic() > deadline:
                    return False
                time.sleep(RENEWAL_SECONDS / 15)
            return is_on_this_host(holder) or now is not None
        return False

    def _write(self) -> None:
        write_small_file(self._place, f"{self._tag}\n{time.time()}\n".encode(), fsync=False)

    def renew_until_released(self) -> None:
        while not self._is_released:
            self._wake.wait(_FOLDER_POLL_SECONDS if self._is_due else RENEWAL_SECONDS)
            self._wake.clear()
            with suppress(OSError, CheckpointError), self._writing:
                if not self._is_released:
                    self._renew()

    def _renew(self) -> None:
        if self._is_due:
            if isinstance(self._folder, LocalPath) and not self._folder.is_folder():
                return  # the save makes it, and syncs that
            self._is_due = False
            return self._write()
        # A file that is gone is left to the next save, as the program may have removed the whole folder.
        self.is_in_doubt = self._holder() != self._tag
        if not self.is_in_doubt:
            if isinstance(self._place, LocalPath):
                os.utime(self._place.path)
            else:
                self._write()

    def release(self) -> None:
        self._is_released = True
        self._wake.set()
        if self._tag == process_tag() and self._writing.acquire(timeout=RENEWAL_SECONDS):
            with suppress(OSError, CheckpointError, RuntimeError):  # at exit, a client may get no more threads
                if self._holder() == self._tag:
                    self._place.remove()
