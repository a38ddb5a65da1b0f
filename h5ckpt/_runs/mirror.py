"""Copies the steps of a local folder to the durable place, from a thread on every rank.

Hosts need not share their local disks, so all must copy the same step. The threads therefore work in short *rounds*:
each reports how far it has got, and rank 0 says what comes next. No round waits for a copy, which may take longer than
the process group's timeout.
"""

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from h5ckpt._errors import CheckpointError, logger
from h5ckpt._ranks import RankLost, Ranks
from h5ckpt._runs.folder import RunFolder
from h5ckpt._runs.uploading import Backlog, LocalStep, UnusableStep, Uploader
from h5ckpt._runtime import signals
from h5ckpt._runtime.processes import portable_error
from h5ckpt._runtime.signals import Latch
from h5ckpt._runtime.threads import start_thread

_ROUND_SECONDS = 2.0
FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 60.0
_SLOW_COPY_SECONDS, _QUIET_WAIT_SECONDS = 600.0, 10.0
# While a caller waits, it hears of a failure once so many tries in a row have failed.
_TRIES_WHILE_AWAITED = 3


class _Progress(NamedTuple):
    is_busy: bool
    outcome: Any = None  # of its last task
    is_awaited: bool = False


class _Round(NamedTuple):
    """What rank 0 tells all."""

    outcomes: list[Any] | None  # once no rank is busy
    next: LocalStep | None
    is_idle: bool
    problem: str | None  # why the newest step is not durable
    commits: int  # how many commits rank 0 has heard of
    needed: frozenset[int]
    latest: tuple[int, ...]  # kept too while there is room, so that a resume need not go to the store


class _Waiter(Latch):
    __slots__ = ("problem",)
    problem: str | None


class Mirror:
    """Only the first rank of each host has an `uploader`. Unless told otherwise, it prunes that host's local folder."""

    def __init__(
        self,
        local: RunFolder,
        durable: RunFolder,
        backlog: Backlog,
        ranks: Ranks,
        uploader: Uploader | None,
        prunes: bool = True,
    ) -> None:
        self._prunes = prunes
        self._local, self._durable, self._durable_name, self._backlog = local, durable, durable.place.name, backlog
        self._ranks, self._uploader = ranks, uploader
        self.lock = threading.RLock()  # for the backlog, the local folder's steps, and all below
        self._wake, self._waiters = threading.Event(), list[_Waiter]()
        self._is_running = self._is_closed = self.has_copied = False
        self._pid = os.getpid()
        self._left_undone: str | None = None  # by `close`
        self._commits, self._committed_at = 0, dict[int, int]()  # by step, those that rank 0 has yet to hear of
        self._told: _Round | None = None
        self._pruned_by: object = None
        self._failures = self._awaited_failures = 0
        self._retry_at = 0.0
        self._failure: str | None = None  # of the last try
        self._loss: str | None = None  # of this job's newest step, or of the other ranks

    # On the threads of the manager's caller and its queue

    def start(self) -> None:
        """Every rank calls this once, and then `note_commit` for the same steps."""
        with signals.held(), self.lock:
            self._wake.set()
            if not self._is_running and not self._is_closed:
                self._is_running = start_thread(self._serve, "h5ckpt-mirror")
                self._loss = self._loss if self._is_running else "No thread could be started to copy it."

    def note_commit(self, step: LocalStep) -> None:
        with self.lock:
            if self._ranks.rank == 0:
                self._backlog.add(step)
            self._commits, self._loss = self._commits + 1, None
            self._committed_at[step.number] = self._commits
            # If the rounds for this commit are over already, no other rank would come to another.
            if self._told is None or self._commits > self._told.commits:
                self.start()

    def forget(self, number: int) -> None:
        with self.lock:
            self._backlog.forget(number)

    def needed(self) -> frozenset[int]:
        """Return the steps that may yet be copied. Only rank 0 knows."""
        with self.lock:
            return self._backlog.needed()

    def check_open(self) -> None:
        """Raise if a step that is saved now would never be copied."""
        if self._is_closed or self._pid != os.getpid():
            state = "is closed" if self._is_closed else "belongs to the process that this one was forked from"
            raise CheckpointError(f"Nothing was saved in {self._durable_name}: this manager {state}. Make a new one.")

    def make_room(self) -> None:
        """Remove this host's copies of the steps that are durable."""
        with self.lock:
            if self._uploader is not None and (told := self._told) is not None and told.latest:
                self._local.keep_only(told.needed | self._committed_at.keys(), up_to=told.latest[-1])

    def flush(self, needs_newest: bool = False) -> None:
        """Wait until nothing is left to copy, and raise if the store keeps failing."""
        if self._pid != os.getpid():  # a forked child has no thread to wait for
            return
        waiter = _Waiter()
        with signals.held(), self.lock:
            if self._is_running:
                self._waiters.append(waiter)
                self._wake.set()
            else:
                self._resolve([waiter], None)
        if not waiter.wait(_QUIET_WAIT_SECONDS):  # a job that is being pre-empted has little more than this
            if self._ranks.rank == 0:
                logger.warning("%s", self._not_durable("They are still being copied, and this call waits for that."))
            waiter.wait()
        if problem := waiter.problem or (self._loss if needs_newest else None):
            raise CheckpointError(problem)

    def close(self) -> None:
        """Each call raises unless the newest step is durable."""
        if self._pid != os.getpid():
            return
        if self._is_closed:
            if self._left_undone is not None:
                raise CheckpointError(self._left_undone)
            return
        try:
            self.flush(needs_newest=True)
        except BaseException as error:
            is_failure = isinstance(error, CheckpointError)
            self._left_undone = str(error) if is_failure else self._not_durable("The wait for them was interrupted.")
            raise
        finally:
            self._stop()

    def finish_before_exit(self) -> None:
        """It stays open, as another thread or an exit hook may still save."""
        try:
            self.flush(needs_newest=True)
        except CheckpointError as error:
            print(f"h5ckpt: {error}", file=sys.stderr)
            if self._ranks.size > 1:  # a thread that is inside gloo as the interpreter ends may abort the process
                self._left_undone = str(error)
                self._stop()

    def _stop(self) -> None:
        with signals.held():
            self._is_closed = True
            self._wake.set()
            if self._uploader is not None:
                self._uploader.close()
            self._ranks.close()

    # On the mirror's thread

    def _serve(self) -> None:
        try:
            while not self._is_closed:
                self._wake.clear()
                told = self._round(_Progress(is_busy=False), may_start=True)
                if told.next is not None:
                    self._try(told.next)
                elif told.is_idle:
                    with suppress(RankLost):  # rank 0 must not close its connections before all have heard it
                        self._ranks.gather(None)
                    with self.lock:
                        if self._commits <= told.commits:
                            self._is_running, self._loss = False, told.problem
                            return self._resolve(self._waiters[:], None)
                elif self._ranks.rank == 0:
                    self._wake.wait(min(_ROUND_SECONDS, self._retry_at - time.monotonic()))
            problem = self._not_durable("The manager was closed.")
        except Exception as error:
            problem = self._not_durable(str(error))
            self._ranks.close()
            if not self._is_closed:
                logger.warning("%s", problem)
        with self.lock:
            self._is_running, self._loss = False, problem
            self._resolve(self._waiters[:], problem)

    def _try(self, step: LocalStep) -> None:
        began_at, is_first, holds = time.perf_counter(), self._ranks.rank == 0, self._ranks.rank == step.holder
        try:
            lacking: set[str] = set()
            if step.is_sharded:
                names = self._together(holds, "list_rank_files", step)[step.holder]
                copied = self._together(self._uploader is not None, "copy_rank_files", step, names)
                lacking = set(names).difference(*filter(None, copied))
            self._together(holds, "commit", step, sorted(lacking))
            if is_first:
                seconds = time.perf_counter() - began_at
                logger.info("%s: copied step %d, in %.2f s", self._durable_name, step.number, seconds)
            self._together(is_first, "prune", step, self._backlog.last_saved, self._durable.catalog.failed_loads())
        except RankLost:
            raise
        except Exception as error:
            self._note_failure(step, error)
        else:
            with self.lock:
                self._backlog.note_durable(step)
                self.has_copied = True
                self._failure, self._failures, self._awaited_failures = None, 0, 0
        finally:
            self._backlog.copying = None

    def _note_failure(self, step: LocalStep, error: Exception) -> None:
        with self.lock:
            if isinstance(error, UnusableStep):
                name = self._local.place.name
                problem = f"Step {step.number} cannot be copied from {name} to {self._durable_name}: {error}"
                if step.number == self._backlog.newest and not step.is_inherited:
                    self._loss = f"{problem} Save it again."
                self._backlog.note_unusable(step)
            else:
                pause = min(FIRST_RETRY_SECONDS * 2 ** min(self._failures, 16), _LONGEST_RETRY_SECONDS)
                self._failure, self._retry_at = f"{type(error).__name__}: {error}", time.monotonic() + pause
                self._failures, self._awaited_failures = self._failures + 1, self._awaited_failures + 1
                problem = f"Step {step.number} could not be copied to {self._durable_name} yet. {self._failure}"
        if self._ranks.rank == 0 and not self._is_closed:
            logger.warning("%s", problem)

    def _not_durable(self, reason: str) -> str:
        local = self._local.place.name
        gather = " after merging that folder from all hosts" if self._ranks.size > 1 else ""
        return (
            f"The newest steps are not yet in {self._durable_name}. {reason}\nTheir local copies are in {local}. "
            f"A job that is started on the same disks takes them up, or run "
            f"`h5ckpt copy {local} {self._durable_name}`{gather}."
        )

    def _together(self, has_task: bool, task: str, step: LocalStep, *arguments: Any) -> list[Any]:
        """Run a task on some ranks, and hold rounds until all are done. Returns the results, or raises a failure."""
        outcome: list[Any] = [] if has_task else [None]

        def run() -> None:
            assert self._uploader is not None
            try:
                outcome.append(self._uploader.run(task, step, *arguments))
            except Exception as error:
                outcome.append(portable_error(error))
            self._wake.set()

        if has_task and not start_thread(run, "h5ckpt-upload"):
            run()
        began_at, patience = time.monotonic(), _SLOW_COPY_SECONDS
        while True:
            if self._ranks.rank == 0 and (seconds := time.monotonic() - began_at) > patience:
                line = "Step %d is still being copied to %s after %d minutes, so no later step is durable."
                logger.warning(line, step.number, self._durable_name, seconds // 60)
                patience = 2 * seconds
            if not outcome:
                self._wake.wait(_ROUND_SECONDS)
            self._wake.clear()
            finished = outcome[:]
            if (outcomes := self._round(_Progress(not finished, next(iter(finished), None))).outcomes) is not None:
                break
        errors = [found for found in outcomes if isinstance(found, Exception)]
        if errors:
            raise next((error for error in errors if isinstance(error, UnusableStep)), errors[0])
        return outcomes

    def _round(self, report: _Progress, may_start: bool = False) -> _Round:
        waiters = self._waiters[:]
        told = self._ranks.reduce_scatter(
            lambda: report._replace(is_awaited=bool(waiters)), lambda said: [self._decide(said, may_start)] * len(said)
        )
        with self.lock:
            self._told = told
            self._committed_at = {number: at for number, at in self._committed_at.items() if at > told.commits}
            if self._uploader is not None and self._prunes:
                self._prune(told)
            if told.problem and not told.is_idle:
                self._resolve(waiters, told.problem)
        return told

    def _decide(self, reports: Sequence[_Progress], may_start: bool) -> _Round:
        with self.lock:
            backlog, is_awaited = self._backlog, any(report.is_awaited for report in reports)
            problem, step, is_idle = None, None, False
            if may_start:
                if not is_awaited:
                    self._awaited_failures = 0
                elif self._awaited_failures >= _TRIES_WHILE_AWAITED:
                    problem, self._awaited_failures = self._not_durable(str(self._failure)), 0
                else:  # a caller does not wait out a long pause
                    soon = time.monotonic() + FIRST_RETRY_SECONDS * self._awaited_failures
                    self._retry_at = min(self._retry_at, soon)
                # A job that is ending needs the newest step, and one step that always fails must not hold up the rest.
                if is_idle := (step := backlog.next(newest_first=is_awaited or self._failures % 2 == 1)) is None:
                    problem = self._loss
                step = backlog.copying = None if problem or time.monotonic() < self._retry_at else step
            outcomes = None if any(report.is_busy for report in reports) else [report.outcome for report in reports]
            return _Round(outcomes, step, is_idle, problem, self._commits, backlog.needed(), tuple(backlog.latest))

    def _prune(self, told: _Round) -> None:
        """Nothing goes before this job's first commit, as its resume may need an older step."""
        kept = told.needed.union(told.latest, self._committed_at)
        if told.commits and told.latest and (kept, told.commits) != self._pruned_by:
            self._pruned_by = kept, told.commits
            self._local.keep_only(kept, up_to=told.latest[-1])

    def _resolve(self, waiters: list[_Waiter], problem: str | None) -> None:
        for waiter in waiters:
            with suppress(ValueError):
                self._waiters.remove(waiter)
            waiter.problem = problem
            waiter.set()
