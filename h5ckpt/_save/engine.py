"""Starts saves, and shares a queue, staging memory and workers between them."""

import dataclasses
import functools
import multiprocessing
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from h5ckpt._errors import CheckpointError, logger
from h5ckpt._format.shards import INDEX_NAME
from h5ckpt._ranks import ByGroup, Group, Ranks
from h5ckpt._runtime import forks, pending, signals
from h5ckpt._runtime.memory import padded
from h5ckpt._runtime.pending import PendingSave
from h5ckpt._save.gds import Gds
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.planning import PlanEncoder, SaveHooks, SaveRequest, SaverResources, plan_of_file
from h5ckpt._save.queue import Queue, SaveFuture, SaveResult, Task
from h5ckpt._save.running import RunningSave
from h5ckpt._save.staging import Stager
from h5ckpt._storage import temporaries, waiting
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Nowhere, Place
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.raw import is_ordinary
from h5ckpt._tensors.wrappers import local_optimizer, parts_of, plain_optimizer
from h5ckpt._write.plan import FilePlan, Tuning
from h5ckpt._write.workers import Workers

# Does in the background what a run's first save would otherwise do while training waits.


_SEARCH_DEPTH = 8
# An optimizer with one of these options, unless it is zero, keeps so many tensors like each parameter.
_MOMENTS = {"betas": 2, "amsgrad": 1, "momentum": 1, "alpha": 1, "centered": 1, "rho": 2}


class StateSize(NamedTuple):
    tensors: int
    nbytes: int
    staged_bytes: int  # by this rank
    devices: set[torch.device]


def size_of(state: Any, world_size: int | None) -> StateSize:
    """Estimate what saving will stage. No `state_dict` is called, as one may be a collective or have side effects."""
    own, replicated, used = list[int](), list[int](), set[torch.device]()
    for tensor, copies in {(id(found), copies): (found, copies) for found, copies in _tensors_in(state, 0)}.values():
        if isinstance(tensor, np.ndarray):
            replicated.append(padded(tensor.nbytes))
        elif is_ordinary(local := private.local_tensor(tensor)) and not local.is_meta:
            (replicated if local is tensor else own).extend([padded(local.nbytes)] * copies)
            used.add(local.device)
    # Whole tensors are shared out, so a rank may get one more than its even share.
    share = min(sum(replicated), sum(replicated) // (world_size or 1) + max(replicated, default=0))
    nbytes = sum(replicated) + sum(own) * (world_size or 1)
    return StateSize(len(own) + len(replicated), nbytes, sum(own) + share, set(filter(devices.is_accelerator, used)))


def _tensors_in(value: Any, depth: int) -> Iterator[tuple[Any, int]]:
    """Yield each tensor with how many of its size are meant. One that is yielded twice in the same way counts once."""
    if isinstance(value, torch.Tensor | np.ndarray):
        yield value, 1
    elif isinstance(value, torch.nn.Module):
        yield from ((tensor, 1) for tensor in (*value.parameters(), *value.buffers()))
    elif isinstance(value, torch.optim.Optimizer):
        optimizer = local_optimizer(plain_optimizer(value)) or plain_optimizer(value)
        yield from _tensors_in(optimizer.state, depth + 1)
        if not optimizer.state:  # a fresh one has no state yet
            for group in optimizer.param_groups:
                moments = sum(count for name, count in _MOMENTS.items() if group.get(name))
                # A view is another object, so that it counts beside the parameter itself.
                yield from ((tensor.detach(), moments) for tensor in group["params"] if tensor.requires_grad)
    elif depth < _SEARCH_DEPTH:
        value = parts_of(value)
        members = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        for member in members:
            if not isinstance(member, int | float | str):
                yield from _tensors_in(member, depth + 1)


def rehearse(encoder: PlanEncoder, state: Any, options: SaveOptions) -> list[FilePlan]:
    """Encode the state as each kind of file that it may become. The first save then finds its tensors known."""
    names = ["The state.pt", "The state.h5"] if options.torch_compatible is None else ["The state"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the save will give them, with the name of its file
        try:
            return [plan_of_file(encoder, state, name, options) for name in names]
        except CheckpointError:
            return []


class Preparing(Task):
    """A failure here is only logged: the save that needs this meets it again, and reports it."""

    def __init__(self, resources: SaverResources, size: StateSize, plans: Sequence[FilePlan]) -> None:
        super().__init__(Nowhere("The state"))
        self._resources, self._size, self._plans = resources, size, plans

    def run(self) -> None:
        size, workers = self._size, self._resources.workers
        try:
            is_shared = workers.prepare((size.tensors, size.nbytes), self._plans)
            self._resources.stager.reserve(size.staged_bytes, is_shared, size.devices)
        except Exception:
            logger.info("Could not prepare for saving", exc_info=True)

    def release(self) -> None:
        self._plans = ()
        super().release()


class Outcome(NamedTuple):
    """All that is kept of a finished background save."""

    result: SaveResult | None
    problem: str | None


class EngineRanks:
    """Three series of messages, which different threads may send at once, in any order."""

    def __init__(self, group: Group) -> None:
        # This object is kept for as long as the group lives.
        self._group = (lambda: None) if group is None else weakref.ref(group)
        self.in_call = Ranks(group, "engine")  # on all that is no save, such as whether to stop
        self.in_planning = self.in_call.lane(1)  # on the next save, which a done-callback may be making
        # On the outcomes of saves. A call that times out must not fail those, so they have connections of their own.
        self.in_background = Ranks(group, "outcomes")

    @property
    def is_closed(self) -> bool:
        return self.in_call.is_closed

    def reconnect_background(self) -> None:
        self.in_background = Ranks(self._group(), "outcomes")

    def close(self) -> None:
        self.in_call.close()
        self.in_background.close()


@dataclass
class _State:
    resources: SaverResources
    ranks: ByGroup[EngineRanks] = field(default_factory=lambda: ByGroup(EngineRanks))
    queue: Queue = field(default_factory=Queue)
    outcomes: list[Outcome] = field(default_factory=list)  # until `finalize` takes them


class _Chore(Task):
    def __init__(self, place: Place, task: Callable[[], None], then: Callable[[], None] | None) -> None:
        super().__init__(place)
        self._task, self._then = task, then

    def run(self) -> None:
        self.pending.wait_for_turn()
        self._task()
        self.pending.release()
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
        return not self._states.get().queue.tasks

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
            hooks = hooks or (SaveHooks() if then is None else SaveHooks(lambda result, _: then(result)))
            state = self._states.get()
            is_reported = not blocking and not request.is_part
            # The program may read, close or rename a file object in its next line, and no event would tell us.
            blocking = blocking or not isinstance(request.location, Place)
            # A pool ends its workers without notice.
            blocking = blocking or ("PoolWorker" in multiprocessing.current_process().name and request.ranks.size == 1)
            save, interrupt = RunningSave(request, self.resources, blocking, hooks), None
            try:
                self._capture(save, request, blocking)
            except BaseException as error:
                if not save.capture.is_started:
                    save.capture.note_copied()
                # A failing disk may show in the call already. It counts like one that shows in the background.
                is_tolerable = hooks.tolerates is not None and isinstance(error, OSError)
                if self._closed or not (save.is_collective or is_tolerable):
                    save.release()
                    raise
                save.failure, interrupt = error, None if isinstance(error, Exception) else error
                save.capture.free_caller()
            if not blocking:
                save.pending.tells_owner = not request.is_part
            if not blocking and not self.is_mock:
                try:
                    _announce(save.pending, request)
                except Exception as error:  # it must reach the queue all the same, as the program may wait for it
                    save.failure = save.failure or error
            if is_reported and self._keeps_outcomes and interrupt is None:
                save.on_outcome = functools.partial(_note_outcome, state.outcomes, save.future)
            state.queue.submit(save)
            if interrupt is not None:
                save.pending.note_seen()
                raise interrupt
            self._hold_caller(save, blocking)
            if blocking:
                save.future.result()
            if is_reported:  # only now, so that an earlier failure never costs this save
                self.raise_unseen_failure(but=save.pending)
            return save.future

    def prepare(self, state: Any, plans: Sequence[FilePlan] = (), *, world_size: int | None = None) -> None:
        """Return at once, and get ready in the background for saving a state like this one. It runs none of its code.

        Args:
            plans: Those of the files that the state may become, whose layouts are then planned too.
            world_size: Of a sharded save, in which each rank stages only its share.
        """
        with signals.held():
            self._refuse_if_closed("The state")
            if self.resources.gds is None:
                self._states.get().queue.submit(Preparing(self.resources, size_of(state, world_size), plans))

    def enqueue(
        self,
        place: Place,
        task: Callable[[], None],
        then: Callable[[], None] | None = None,
        *,
        changes_place: bool = True,
        tells_owner: bool = True,
    ) -> None:
        """Do something else to a place in its turn, such as removing it.

        Args:
            changes_place: Whether the program must wait for this before it uses the place.
            tells_owner: Whether a failure is raised as a save's is, or only by what waits for the place.
        """
        with signals.held():
            self._refuse_if_closed(place.name)
            chore = _Chore(place, task, then)
            chore.pending.tells_owner = tells_owner
            if changes_place:
                waiting.watch(chore.pending, [str(chore.pending.identity)])
            self._states.get().queue.submit(chore)

    def _refuse_if_closed(self, name: str) -> None:
        if self._closed:
            raise CheckpointError(f"{name} was not saved: this Saver is closed. Make a new one.")

    def _capture(self, save: RunningSave, request: SaveRequest, blocking: bool) -> None:
        self._refuse_if_closed(request.location.name)
        save.plan(dataclasses.replace(request, location=request.location.pinned()))
        if blocking:
            return save.leave_in_place(request.is_staged)
        save.stage()

    @staticmethod
    def _hold_caller(save: RunningSave, blocking: bool) -> None:
        try:
            (save.pending.finished if blocking else save.capture.caller_free).wait()
        except BaseException:
            # The caller's tensors are theirs again, so whatever was still to be read from them is void.
            save.abort()
            save.pending.note_seen()
            if not save.future.cancelled() and not save.is_collective:
                save.pending.finished.wait()  # for its temporary file to go; a second Ctrl-C ends this too
            raise

    def overlap_with(self, optimizer: torch.optim.Optimizer) -> None:
        self.resources.stager.overlapped.add(optimizer)

    def wait(self) -> None:
        self._states.get().queue.wait()

    def failed_saves(self) -> list[PendingSave]:
        """Return the saves that are over, and whose failure nobody has seen."""
        own = pending.saves(self._states.get().queue)
        return [save for save in own if save.resolved.is_set and save.tells_owner and save.unseen_failure is not None]

    def raise_unseen_failure(self, but: PendingSave | None = None) -> None:
        """Raise the oldest failure that nobody has collected. Later ones wait for later calls."""
        for save in self.failed_saves():
            if save is not but and (error := save.unseen_failure) is not None:
                save.note_seen()
                if hasattr(error, "add_note"):
                    error.add_note(f"This is the failure of an earlier background save, of {save.name}.")
                raise error

    def outcomes(self) -> list[Outcome]:
        """Return the list of finished saves, from which the caller removes those that it has reported."""
        return self._states.get().outcomes

    def close(self, abort: bool = False) -> None:
        state = self._states.get()
        with signals.held():
            if abort:
                for task in state.queue.tasks:
                    task.abort()
            state.queue.wait()
            self._closed = True
            state.queue.wait()  # for a save that another thread started meanwhile
            state.resources.workers.close()
            state.resources.stager.drop_memory()
            for save in pending.saves(state.queue):
                if not save.tells_owner:
                    save.note_seen()
            for ranks in state.ranks.clear():
                ranks.close()
            self.raise_unseen_failure()


def _announce(save: PendingSave, request: SaveRequest) -> None:
    """Have this process, and `load` in others, wait for a background save before they use its file."""
    path = str(save.identity)
    is_folder = isinstance(request.location, LocalPath) and os.path.isdir(path)
    waiting.watch(save, [os.path.join(path, name) for name in request.members if is_folder] or [path])
    # A pipe or a device has no folder of ours.
    if is_folder or (isinstance(request.location, LocalPath) and request.location.is_reachable_from_other_processes()):
        LocalPath(os.path.dirname(path)).make_folder(request.options.fsync)  # the program may use that at once
        if not request.is_part and not request.ranks.rank:
            # Stock Accelerate takes every name beside a checkpoint's folder for another checkpoint.
            path = os.path.join(path, INDEX_NAME) if is_folder else path
            temporaries.show(path)
            save.on_failure.append(functools.partial(temporaries.note_failure, path))
            save.at_end.append(functools.partial(temporaries.withdraw, path))


def _note_outcome(outcomes: list[Outcome], future: SaveFuture[Any], result: SaveResult | None) -> None:
    name, failure = future.save.name, future.save.failure
    problem = f"{name} was cancelled" if future.cancelled() else failure and f"{name}: {failure!r}"
    outcomes.append(Outcome(result, problem or None))
