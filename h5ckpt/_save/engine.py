"""Starts saves, and shares a queue, staging memory and workers between them."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from h5ckpt._errors import CheckpointError, SaveAborted
from h5ckpt._io.locations import Place
from h5ckpt._ranks import ByGroup, Group, Ranks
from h5ckpt._runtime import forks, signals
from h5ckpt._runtime.claims import order_lock
from h5ckpt._save.futures import SaveFuture
from h5ckpt._save.gds import Gds
from h5ckpt._save.preparing import Preparing, size_of
from h5ckpt._save.queue import Queue, Task
from h5ckpt._save.requests import SaveHooks, SaveRequest, SaverResources
from h5ckpt._save.result import SaveResult
from h5ckpt._save.running import RunningSave
from h5ckpt._save.staging import Stager
from h5ckpt._write.plan import Plan, Tuning
from h5ckpt._write.workers import Workers


class Outcome(NamedTuple):
    """All that is kept of a finished background save."""

    result: SaveResult | None
    problem: str | None


class EngineRanks(NamedTuple):
    """One for each series of agreements. Any two may run at once, on different threads, in any order."""

    in_call: Ranks  # on all that is no save, such as whether to stop
    in_planning: Ranks  # on the next save, which a done-callback or another thread may be making
    in_background: Ranks  # on the outcome of the last save, from the queue's thread

    @classmethod
    def connect(cls, group: Group) -> "EngineRanks":
        in_call = Ranks(group)
        return cls(in_call, in_call.lane(1), Ranks(group))


@dataclass
class _State:
    resources: SaverResources
    ranks: ByGroup[EngineRanks] = field(default_factory=lambda: ByGroup(EngineRanks.connect))
    queue: Queue = field(default_factory=Queue)
    unresolved: deque[SaveFuture[Any]] = field(default_factory=deque)  # of background saves, in order
    failed: list[SaveFuture[Any]] = field(default_factory=list)  # until their failure has been seen
    outcomes: list[Outcome] = field(default_factory=list)  # until `finalize` takes them


class _Chore(Task):
    def __init__(self, place: Place, task: Callable[[], None], then: Callable[[], None] | None) -> None:
        super().__init__(place)
        self._task, self._then = task, then

    def run(self) -> None:
        self.claim.wait_for_turn()
        self._task()
        self.claim.release()
        if self._then is not None:
            self._then()


class Engine:
    def __init__(
        self,
        *,
        staging: str = "auto",
        max_staging_bytes: int | None = None,
        writer: str = "auto",
        worker: str = "auto",
        tuning: Tuning | None = None,
        keep_outcomes: bool = False,
    ) -> None:
        self.is_mock, self._keeps_outcomes, self._closed = writer == "mock", keep_outcomes, False
        sizes = tuning or Tuning()

        def fresh_state() -> _State:
            stager, gds = Stager(staging, max_staging_bytes), Gds(sizes) if writer == "gds" else None
            return _State(SaverResources(writer, sizes, stager, Workers(worker), gds))

        self._states = forks.PerProcess(fresh_state)

    @property
    def resources(self) -> SaverResources:
        return self._states.get().resources

    @property
    def is_idle(self) -> bool:
        return not self._states.get().queue.unfinished

    def ranks(self, group: Group) -> EngineRanks:
        """The first call for a group connects its ranks, so all must make it. `close` disconnects them."""
        with signals.held():
            return self._states.get().ranks.of(group)

    def submit(
        self,
        request: SaveRequest,
        *,
        blocking: bool = False,
        then: Callable[[SaveResult], None] | None = None,
        hooks: SaveHooks | None = None,
    ) -> SaveFuture[SaveResult]:
        """Return once the caller's state is captured. If `blocking`, nothing is staged, and the future is done.

        Args:
            then: Runs on the queue's thread after the commit, before the future resolves.
            hooks: For an owner that needs more than `then`.
        """
        with signals.held():
            hooks = hooks or (SaveHooks() if then is None else SaveHooks(then))
            save, state, interrupt = (
                RunningSave(request, self.resources, blocking, hooks),
                self._states.get(),
                None,
            )
            try:
                self._capture(save, request, blocking)
            except BaseException as error:
                if not save.capture.is_started:
                    save.capture.note_copied()
                # A failing disk may show in the call already. It counts like one that shows in the background.
                is_tolerable = (
                    hooks.tolerates is not None and isinstance(error, OSError) and not self._was_earlier(error)
                )
                if self._closed or not (save.is_collective or is_tolerable):
                    save.release()
                    raise
                save.failure, interrupt = error, None if isinstance(error, Exception) else error
                save.capture.free_caller()
            state.queue.submit(save)
            if interrupt is not None:
                save.future.settle()
                raise interrupt
            if not blocking:
                state.unresolved.append(save.future)
            self._hold_caller(save, blocking)
            if blocking:
                save.future.result()
            elif save.is_collective:  # another rank may have collected the failure, and would be alone in this save
                self.raise_unseen_failure(but=save.future)
            return save.future

    def prepare(self, state: Any, plans: Sequence[Plan] = (), *, world_size: int | None = None) -> None:
        """Return at once, and get ready in the background for saving a state like this one. It runs none of its code.

        Args:
            plans: Those of the files that the state may become, whose layouts are then planned too.
            world_size: Of a sharded save, in which each rank stages only its share.
        """
        with signals.held():
            self._refuse_if_closed("The state")
            if self.resources.gds is None:
                self._states.get().queue.submit(Preparing(self.resources, size_of(state, world_size), plans))

    def enqueue(self, place: Place, task: Callable[[], None], then: Callable[[], None] | None = None) -> None:
        """Do something else to a place in its turn, such as removing it."""
        with signals.held():
            self._refuse_if_closed(place.name)
            self._states.get().queue.submit(chore := _Chore(place, task, then))
            self._states.get().unresolved.append(chore.future)

    def _was_earlier(self, error: BaseException) -> bool:
        return any(future.failure is error for future in self._states.get().failed)

    def _refuse_if_closed(self, name: str) -> None:
        if self._closed:
            raise CheckpointError(f"{name} was not saved: this Saver is closed. Make a new one.")

    def _capture(self, save: RunningSave, request: SaveRequest, blocking: bool) -> None:
        self._refuse_if_closed(request.location.name)
        save.plan(dataclasses.replace(request, location=request.location.pinned()))
        if blocking:
            return save.leave_in_place(request.is_staged)
        self.resources.stager.take(save.capture)
        if not save.is_collective:
            self.raise_unseen_failure()
        save.stage()

    @staticmethod
    def _hold_caller(save: RunningSave, blocking: bool) -> None:
        try:
            (save.future.finished if blocking else save.capture.caller_free).wait()
        except BaseException:
            # The caller's tensors are theirs again, so whatever was still to be read from them is void.
            save.abort()
            save.future.settle()
            if not save.future.cancelled() and not save.is_collective:
                save.future.finished.wait()  # for its temporary file to go; a second Ctrl-C ends this too
            raise

    def overlap_with(self, optimizer: torch.optim.Optimizer) -> None:
        self.resources.stager.overlapped.add(optimizer)

    def wait(self) -> None:
        self._states.get().queue.wait()

    def _collect(self) -> _State:
        """Let go of the futures that are done."""
        state = self._states.get()
        with signals.held(), order_lock():
            while state.unresolved and state.unresolved[0].done():
                future = state.unresolved.popleft()
                if future.unseen_failure is not None:
                    state.failed.append(future)
                if self._keeps_outcomes:
                    state.outcomes.append(_outcome_of(future))
            state.failed = [future for future in state.failed if future.unseen_failure is not None]
        return state

    def raise_unseen_failure(self, but: SaveFuture[Any] | None = None) -> None:
        """Raise the oldest failure that nobody has collected. Later ones wait for later calls."""
        for future in self._collect().failed:
            if future is not but and (error := future.unseen_failure) is not None:
                future.settle()
                if isinstance(error, SaveAborted):
                    continue
                if hasattr(error, "add_note"):
                    error.add_note(f"This is the failure of an earlier background save, of {future.name}.")
                raise error

    def settle_failures(self) -> BaseException | None:
        """Count as seen the failures that the last `outcomes` told of, and give the first."""
        errors = [future.exception() for future in self._states.get().failed]
        return next(iter(errors), None)

    def outcomes(self) -> list[Outcome]:
        """Give the list of finished saves, from which the caller removes those that it has reported."""
        return self._collect().outcomes

    def close(self, abort: bool = False) -> None:
        state = self._states.get()
        with signals.held():
            for task in state.queue.unfinished[:] if abort else ():
                task.abort()
            state.queue.wait()
            self._closed = True
            state.queue.wait()  # for a save that another thread started meanwhile
            state.resources.workers.close()
            state.resources.stager.give_up_on_user()
            for ranks in itertools.chain.from_iterable(state.ranks.clear()):
                ranks.close()
            self.raise_unseen_failure()


def _outcome_of(future: SaveFuture[Any]) -> Outcome:
    if future.cancelled():
        return Outcome(None, f"{future.name} was cancelled")
    if future.failure is not None:
        return Outcome(None, f"{future.name}: {future.failure!r}")
    return Outcome(future.result(), None)
