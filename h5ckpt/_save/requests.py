"""What a caller asks an engine to save, and the planner for one file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from h5ckpt._io.locations import Location, Place
from h5ckpt._io.sinks import WriteMode
from h5ckpt._ranks import SOLO, Ranks
from h5ckpt._runtime import signals
from h5ckpt._save.agreement import Agreement
from h5ckpt._save.encoding import PlanEncoder
from h5ckpt._save.formats import plan_of_file
from h5ckpt._save.frozen import FrozenTensors
from h5ckpt._save.futures import SaveFuture
from h5ckpt._save.gds import Gds
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.result import SaveResult
from h5ckpt._save.staging import Stager
from h5ckpt._write.plan import Basis, Plan, Tuning, Written
from h5ckpt._write.saves import Output, SavePlan
from h5ckpt._write.workers import Workers


@dataclass(frozen=True)
class SaverResources:
    """Caches, staging memory, workers and settings, shared by all saves of one saver."""

    writer: str
    tuning: Tuning
    stager: Stager
    workers: Workers
    gds: Gds | None = None
    encoder: PlanEncoder = field(default_factory=PlanEncoder)
    frozen: FrozenTensors = field(default_factory=FrozenTensors)

    def mode(self, options: SaveOptions, is_new: bool = False) -> WriteMode:
        return WriteMode("auto" if self.gds else self.writer, options.fsync, is_new=is_new)


@dataclass(frozen=True)
class SaveHooks:
    """What the owner of a save does around it. Each runs before the future resolves."""

    after_commit: Callable[[SaveResult, Written], None] = lambda result, written: None
    tolerates: Callable[[Exception], bool] | None = None  # a failure, so that only the future holds it
    at_end: Callable[[], None] = lambda: None  # whatever became of the save, even if its call raised
    orphan_check: Callable[[], None] | None = None  # is pickled to the helper, and raises if an orphan must not commit


def plan_file(request: "SaveRequest", resources: SaverResources) -> SavePlan:
    location, plan, mode = request.location, request.state, resources.mode(request.options, request.is_new)
    if not isinstance(plan, Plan):
        plan = signals.interruptibly(
            lambda: plan_of_file(
                resources.encoder, request.state, location.name, request.options, request.basis is not None
            )
        )
    location.sink(mode)  # so that a wrong destination shows in the call
    plan.basis = request.basis
    if request.run is not None:
        plan.spec.run = request.run
        plan.note_nonfinite()
    replaces = location if isinstance(location, Place) else None
    return SavePlan(location, Output(location, plan), mode, resources.tuning, replaces=replaces)


@dataclass(frozen=True)
class SaveRequest:
    state: Any  # a tree, or the `Plan` of one
    location: Location
    options: SaveOptions = field(default_factory=SaveOptions)
    basis: Basis | None = None
    # Runs in the call, with signals held. On several ranks, it must fail on all of them or on none.
    planner: Callable[["SaveRequest", SaverResources], SavePlan] = plan_file
    ranks: Ranks = SOLO  # those that take part
    agreement: Agreement | None = None  # on the outcome, if there are several
    is_part: bool = False  # one file of a folder, which a later save commits and reports on
    parts: Sequence[SaveFuture[SaveResult]] = ()  # those that this one commits
    # The names that it writes in a folder. If that exists already, the program may use its other files meanwhile.
    members: Sequence[str] = ()
    run: dict[str, Any] | None = None  # for a step, its place in the history of its run
    is_new: bool = False  # no checkpoint is known to be there
    is_staged: bool = False  # by its caller, so the helper may write even a blocking save
