"""A run: its durable folder, perhaps a local one in front of that, and the history that their steps make up."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import closing, suppress
from typing import NamedTuple, Protocol

from h5ckpt._errors import CheckpointError
from h5ckpt._runs.folder import RunFolder
from h5ckpt._runs.steps import LEASE_FILE, TRANSIENT_ERRORS, Stamp, Stamper, Step, abandoned_among, last_of
from h5ckpt._runtime import forks
from h5ckpt._runtime.threads import run_parallel, start_thread
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place, write_small_file
from h5ckpt._storage.temporaries import is_dead, is_on_this_host, process_tag

# A small file in a run's folder that shows a job to be saving there, so that a second is refused.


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


_STEPS_AT_ONCE = 16  # in a store, where each takes several requests


def for_each_step(work: Callable[[Step], object], steps: Iterable[Step], run: Place) -> None:
    run_parallel(work, steps, 1 if isinstance(run, LocalPath) else _STEPS_AT_ONCE)


class History(NamedTuple):
    """The steps of a run at one moment. Of two copies it has the one that counts."""

    steps: dict[int, Step]  # in order, without the abandoned ones
    abandoned: dict[int, Step]
    stamps: dict[int, Stamp | None]
    unread: dict[int, Exception]

    def require_exact(self) -> None:
        """Raise if a step that cannot be read just now may be an abandoned one."""
        last = last_of(self.stamps)
        for number, error in self.unread.items():
            if last and any(back_to < number for back_to, _ in last.rollbacks):
                raise error


class Tier(Protocol):
    """A local folder in front of the durable one."""

    @property
    def is_store_in_doubt(self) -> bool:
        """Whether asking the durable folder could hold up training."""

    def steps(self) -> dict[int, Step]: ...

    def can_stand_for(self, local: Step, durable: Step | None) -> bool: ...


class Run:
    def __init__(self, folder: RunFolder, tier: Tier | None = None) -> None:
        self.folder, self.tier = folder, tier
        self._stamper: Stamper | None = None
        self._lease: Lease | None = None
        self._provisional: dict[int, Stamp] = {}  # the last that was made without the history; it may still be pending

    def history(self, durable: Mapping[int, Step], with_local: bool = True, is_strict: bool = True) -> History:
        """`durable` has the steps of a listing. If `is_strict`, raises if an unread one may record a rollback."""
        steps = dict(durable)
        if self.tier is not None and with_local:
            local = self.tier.steps().items()
            steps.update((number, step) for number, step in local if self.tier.can_stand_for(step, durable.get(number)))
        stamps: dict[int, Stamp | None] = {}
        failures: dict[int, Exception] = {}

        def read(step: Step) -> None:
            stamps[step.number] = None
            for copy in dict.fromkeys([step, durable.get(step.number, step)]):
                try:
                    stamps[step.number] = copy.stamp()
                except TRANSIENT_ERRORS as error:
                    failures[step.number] = error
                else:
                    failures.pop(step.number, None)
                    return

        for_each_step(read, steps.values(), self.folder.place)
        abandoned = abandoned_among(stamps)
        live = {number: steps[number] for number in sorted(steps) if number not in abandoned}
        if is_strict and failures:
            # A save that was made without the history has no id, and repeats none.
            informed = [step for number, step in live.items() if (stamp := stamps[number]) is None or stamp.id]
            for number, error in failures.items():
                with suppress(FileNotFoundError):  # pruned meanwhile
                    # An old step may lie in an archive for good, and later saves repeat the rollbacks that it records.
                    if not informed or steps[number].commit_file.modified() >= informed[-1].commit_file.modified():
                        raise error
        return History(live, {number: steps[number] for number in sorted(abandoned)}, stamps, failures)

    def take(self, takes_lease: bool = True) -> Stamper:
        """Take the run for this job, and read its history unless that is known."""
        if takes_lease:
            self._lease = self._lease or Lease(self.folder.place)
            self._lease.check()
        # Training goes on while the store is down, and must not ask it at every save.
        may_ask = self.tier is None or not self.tier.is_store_in_doubt
        if self._stamper is None or (not self._stamper.is_complete and may_ask):
            with suppress(*TRANSIENT_ERRORS):
                history = self.history(self.folder.steps())
                self._stamper = Stamper(history.stamps, self._provisional)
        self._stamper = self._stamper or Stamper({}, {}, is_complete=False)
        return self._stamper

    def stamp(self, number: int, resumed: int | None = None, takes_lease: bool = True) -> Stamp:
        """Return the stamp of a new save. `resumed` is the step that the job has gone back to, if that is known."""
        stamp = self.take(takes_lease).next(number, resumed)
        self._provisional = {} if stamp.id else {number: stamp}
        return stamp

    def release(self) -> None:
        if self._lease is not None:
            self._lease.release()
        self._lease = None

    def diverged(self, history: History, reads: bool = False) -> dict[int, list[str]]:
        """Return the tensors that have diverged in each step. With `reads`, steps without notes are read."""
        return self.folder.catalog_for(history.steps).diverged_among(history.steps.values(), reads)

    def divergence_of(self, number: int, history: History, reads: bool) -> list[str]:
        """Like `diverged` for one step. If that is finite, as it nearly always is, no other is looked at."""
        step = history.steps[number]
        if not self.folder.catalog_for({number: step}).nonfinite(step, reads):
            return []
        readable = {}
        for earlier in (own for own in history.steps.values() if own.number <= number):
            with suppress(*() if reads else TRANSIENT_ERRORS):  # a mere warning must not depend on every old step
                self.folder.catalog_for({earlier.number: earlier})
                readable[earlier.number] = earlier
        return self.folder.catalog_for({}).diverged_among(readable.values()).get(number, [])

    def best_step(self, history: History) -> int | None:
        """Raises if a step cannot be read just now, as that may be the best."""
        history.require_exact()
        catalog, scores = self.folder.catalog_for(history.steps), {}
        for number, step in history.steps.items():
            metrics = (found := catalog.contents(step)) and found.metrics
            if (score := self.folder.retention.score(metrics or {})) is not None:
                scores[number] = score
        for number in sorted(scores, key=scores.__getitem__):
            catalog.refresh(history.steps[number], with_other_files=True)
            if catalog.contents(history.steps[number]) is not None:
                return number
        return None
