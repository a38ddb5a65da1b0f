"""Which of a local folder's steps go to the durable place, and the process that copies them. No torch."""

import os
import pickle
import socket
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, logger
from h5ckpt._format.shards import INDEX_NAME
from h5ckpt._load.verifying import verify_data
from h5ckpt._read.copier import Copier, DestinationTaken
from h5ckpt._runs.folder import RunFolder
from h5ckpt._runs.framework_steps import trainer_naming, trainer_step
from h5ckpt._runs.retention import Retention
from h5ckpt._runs.steps import Stamp, Step, is_later, manager_naming, named_step
from h5ckpt._runtime.processes import HelperProcess, can_start_helpers, channel_to_parent, portable_error
from h5ckpt._storage.locations import Place, read_small_file, write_small_file
from h5ckpt._storage.sources import Source
from h5ckpt._write.commits import files_of_saves, remove_uncommitted


@dataclass(eq=False)
class LocalStep:
    """One save in the local folder. A step that is saved again is another."""

    number: int
    is_sharded: bool
    score: float | None
    holder: int = 0  # the rank whose disk has the file that commits it
    is_inherited: bool = False  # from an earlier job, so it replaces only an earlier save of its step
    stamp: Stamp | None = None
    is_milestone: bool = False
    has_diverged: bool = False


class Backlog:
    """Of the latest steps only the newest is copied, unless it `catches_up` on the others when the store is idle."""

    def __init__(self, retention: Retention, catches_up: bool = False) -> None:
        self._retention, self._catches_up = retention, catches_up
        self._waiting: list[LocalStep] = []  # in the order of their commits
        self.latest: list[int] = []  # the numbers of the last few commits, durable or not
        self._best: list[tuple[float, int]] = []
        self._last_finite: int | None = None
        self.last_saved: LocalStep | None = None  # by this job
        self.copying: LocalStep | None = None

    def add(self, step: LocalStep, is_durable: bool = False) -> None:
        self.forget(step.number)
        self.last_saved = self.last_saved if step.is_inherited else step
        self._last_finite = self._last_finite if step.has_diverged else step.number
        self.latest = [*self.latest, step.number][-(self._retention.last or 1) :]
        if step.score is not None:
            later = [entry for entry in self._best if entry[1] > step.number]  # pruning does not count these either
            rivals = {*self._best, (step.score, step.number)}.difference(later)
            self._best = sorted(rivals)[: self._retention.best_count] + later
        # Of the steps that need no copy, the latest stay candidates in case a newer one turns out to be damaged.
        self._waiting = [
            old for old in self._waiting if self._must_be_copied(old) or (old.number in self.latest and not is_durable)
        ]
        self._waiting += [] if is_durable else [step]

    def forget(self, number: int) -> None:
        self._waiting = [step for step in self._waiting if step.number != number]
        self.latest = [other for other in self.latest if other != number]
        self._best = [entry for entry in self._best if entry[1] != number]

    def _must_be_copied(self, step: LocalStep) -> bool:
        retention = self._retention
        if retention.keeps_all or step.is_milestone or (step.score, step.number) in self._best:
            return True
        if retention.best is not None and not self._best:  # the metric may be misspelt, and this step the best
            return True
        if step.number == self._last_finite != self.newest:
            return True
        # The furthest step that a rollback has left behind is kept, for whoever wants to look into it.
        return step.number > (self.newest or 0) and all(step.number >= other.number for other in self._waiting)

    @property
    def newest(self) -> int | None:
        return self.latest[-1] if self.latest else None

    def next(self, newest_first: bool) -> LocalStep | None:
        """As a rule the oldest goes first, so that the local disk does not fill up."""
        wanted = [step for step in self._waiting if self._must_be_copied(step) or step is self._waiting[-1]]
        return wanted[-1 if newest_first else 0] if wanted else None

    def note_durable(self, step: LocalStep) -> None:
        if step in self._waiting:
            position = self._waiting.index(step)
            self._waiting[: position + 1] = [
                old
                for old in self._waiting[:position]
                if self._must_be_copied(old) or (self._catches_up and old.number in self.latest)
            ]

    def note_unusable(self, step: LocalStep) -> None:
        if step in self._waiting:
            self.forget(step.number)

    def needed(self) -> frozenset[int]:
        """Return the steps that may yet be copied, and so must stay in the local folder."""
        return frozenset(step.number for step in (*self._waiting, self.copying) if step is not None)


# Copying gives way to training and its data loaders, but is not starved by them.
_NICENESS = 5
_TASK, _OUTCOME = "task", "outcome"
# In the local folder: the serials of the saves that have been durable. One that is no longer was removed on purpose.
_COPIED_FILE, _COPIES_REMEMBERED = ".h5ckpt-copied", 1000


def copied_serials(local: Place) -> list[int]:
    with suppress(FileNotFoundError):
        return [int(word) for word in read_small_file(local.child(_COPIED_FILE)).split() if word.isdigit()]
    return []


class UnusableStep(CheckpointError):
    """The local copy can never be made durable, so trying again is of no use."""


def _refuse_unsealed(source: Source) -> bool:
    """A manager writes only h5ckpt files, so any other was damaged where its seal lay."""
    raise CorruptCheckpointError(f"{source.name} was emptied or overwritten.")


class Uploads:
    """One host's part in each copy. The step is the same on all hosts, but each has only its own ranks' files."""

    def __init__(
        self, local: Place, durable: Place, retention: Retention, fsync: bool, is_trainer: bool = False
    ) -> None:
        self._is_trainer = is_trainer
        self.local, self.durable, self._retention, self._fsync = local, durable, retention, fsync

    def start(self, check: Callable[[], None]) -> None:
        self._copier = Copier(
            fsync=self._fsync, check=check, verify_foreign=_refuse_unsealed, verify_member=verify_data
        )
        self._folder: RunFolder | None = None

    def step_in(self, run: Place, step: LocalStep) -> Step:
        return trainer_step(run, step.number) if self._is_trainer else named_step(run, step.number, step.is_sharded)

    def _places(self, step: LocalStep) -> tuple[Place, Place]:
        local, durable = (self.step_in(run, step) for run in (self.local, self.durable))
        return local.place, durable.place

    def run(self, task: str, step: LocalStep, *arguments: Any) -> Any:
        try:
            return getattr(self, task)(step, *arguments)
        except (CorruptCheckpointError, DestinationTaken) as error:
            raise UnusableStep(str(error)) from None
        except FileNotFoundError as error:
            if not self.step_in(self.local, step).is_committed() and task != "copy_rank_files":
                raise UnusableStep(f"it was removed ({error}).") from None
            raise

    def list_rank_files(self, step: LocalStep) -> Sequence[str]:
        return named_step(self.local, step.number, True).contents().rank_files

    def copy_rank_files(self, step: LocalStep, names: Sequence[str]) -> list[str]:
        """Return the names of those that this host has."""
        local, durable = self._places(step)
        present = local.entries()
        own = [name for name in names if name in present]
        for name in own:
            self._copier.copy_rank_file(local.child(name), durable.child(name))
        return own

    def commit(self, step: LocalStep, lacking: Sequence[str]) -> None:
        """`lacking` are the rank files that no host has. They may have been copied before their host was lost."""
        local, durable = self._places(step)
        replace = not step.is_inherited
        with suppress(FileNotFoundError):
            replace = replace or is_later(step.stamp, self.step_in(self.durable, step).stamp())
        if not step.is_sharded:
            self._copier.copy(local, durable, replace=replace)
        elif lost := [name for name in lacking if not durable.child(name).exists()]:
            raise UnusableStep(f"no host has {lost[0]}.")
        else:
            self._copier.copy_index(local.child(INDEX_NAME), durable.child(INDEX_NAME), replace=replace)
            remove_uncommitted(durable, files_of_saves(durable))
        if step.stamp is not None and not self._is_trainer:  # whose local folder is the user's own
            with suppress(OSError):  # the local disk may be full
                serials = [*copied_serials(self.local), step.stamp.serial][-_COPIES_REMEMBERED:]
                write_small_file(self.local.child(_COPIED_FILE), " ".join(map(str, serials)).encode(), self._fsync)

    def prune(self, step: LocalStep, last_saved: LocalStep | None, failed_loads: Mapping[int, Hashable]) -> None:
        """Only a job that has saved prunes. A step that is copied late must not push out those saved after it."""
        if last_saved is None:
            return
        if self._folder is None:
            naming = trainer_naming if self._is_trainer else manager_naming
            folder = RunFolder(
                self.durable, self._retention, naming=naming, prefers_folders=step.is_sharded, fsync=self._fsync
            )
            try:
                folder.take_over()
            except OSError as error:
                return logger.warning(
                    "%s: step %d is copied, but pruning failed: %s", self.durable.name, step.number, error
                )
            self._folder = folder
        for number, version in failed_loads.items():
            if (damaged := self._folder.known.get(number)) is not None and damaged.version() == version:
                self._folder.catalog.note_damage(damaged, version)
        self._folder.note_commit(self.step_in(self.durable, step))
        newest = last_saved.number if self._is_trainer else min(step.number, last_saved.number)  # it catches up
        self._folder.prune(newest, last_saved.stamp)


class Uploader:
    """Runs the tasks of `Uploads` one at a time: in a process of its own if that can reach the store, or else here."""

    def __init__(self, uploads: Uploads) -> None:
        self._uploads, self._is_closed = uploads, False
        self._process: HelperProcess | None = None
        self._is_apart = can_start_helpers() and uploads.durable.child(INDEX_NAME).is_reachable_from_other_processes()
        self._pickled = pickle.dumps(uploads) if self._is_apart else b""
        uploads.start(self._check)

    def _check(self) -> None:
        if self._is_closed:
            raise CheckpointError("The manager was closed.")

    def run(self, *call: Any) -> Any:
        self._check()
        if not self._is_apart:
            return self._uploads.run(*call)
        process = self._process = self._process or HelperProcess(__name__)
        settings = self._uploads.durable.process_settings()
        try:
            process.channel.send(_TASK, (self._pickled, settings, call))
            outcome = next(reply.detail for reply in iter(process.receive, None) if reply.word == _OUTCOME)
        except (EOFError, OSError):
            self._process = None
            process.stop()
            self._is_apart = process.has_started or (process.process.returncode or -1) < 0  # or it cannot run here
            raise CheckpointError(f"The copying process ended with status {process.process.returncode}.") from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._is_closed = True
        if (process := self._process) is not None:
            with suppress(OSError):
                process.channel.socket.shutdown(socket.SHUT_RDWR)  # also ends a wait for its reply
            process.stop()


def main(fd: int, trainer_pid: int) -> None:
    """Unlike a helper, it stops with its trainer. A restarted job takes up the rest, and must be alone in that."""

    def check() -> None:
        if os.getppid() != trainer_pid or channel.is_readable(0):  # during a task, it sends nothing
            raise CheckpointError("The trainer has ended.")

    channel, uploads = channel_to_parent(fd), None
    os.nice(_NICENESS)
    warnings.showwarning = lambda message, *_: logger.warning("%s", message)
    with suppress(EOFError, OSError):
        while True:
            pickled, settings, call = channel.receive().detail
            try:
                if uploads is None:
                    (uploads := pickle.loads(pickled)).start(check)
                uploads.durable.adopt_settings(settings)
                outcome = uploads.run(*call)
            except Exception as error:
                outcome = portable_error(error)
            channel.send(_OUTCOME, outcome)
    os._exit(0)
