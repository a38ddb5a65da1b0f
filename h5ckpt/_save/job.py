"""The life of one save: encoded, captured, written, committed, released, resolved."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from h5ckpt._errors import SaveAborted, logger
from h5ckpt._io.locations import Location, Place
from h5ckpt._io.sinks import WriteMode
from h5ckpt._runtime.claims import Claim
from h5ckpt._runtime.progress import Advance, no_progress, progress_bar
from h5ckpt._save.capture import Capture
from h5ckpt._save.encoding import Encoding
from h5ckpt._save.frozen import FrozenTensors, Sparing
from h5ckpt._save.futures import SaveFuture
from h5ckpt._save.options import SaveOptions
from h5ckpt._stores.base import Span
from h5ckpt._write.plan import Basis, Control, Destination, Plan, Tuning, Written
from h5ckpt._write.workers import Handover, Workers


@dataclass(frozen=True)
class SaveResult:
    """A committed save.

    Attributes:
        file: The path or URI written, or the name of the file object.
        nbytes: The size of the file.
        blocked_seconds: How long the call kept its caller.
        staging_seconds: From the call until the state was flattened and, in the background, copied.
        writing_seconds: Planning the layout, hashing, compressing and writing.
        syncing_seconds: Syncing and renaming, or finishing the upload.
        reused_bytes: The bytes of tensors that were not written, as a base or a run's shared files held them already.
    """

    file: str
    nbytes: int
    blocked_seconds: float
    staging_seconds: float
    writing_seconds: float
    syncing_seconds: float
    reused_bytes: int = 0


@dataclass(frozen=True)
class Means:
    """What a saver lends to each of its jobs."""

    writer: str
    tuning: Tuning
    encoding: Encoding
    workers: Workers
    frozen: FrozenTensors = field(default_factory=FrozenTensors)


class Job(Control):
    """Saves a tree as one file. `Engine.start` takes it as far as captured, and the queue from there."""

    is_collective = False  # other ranks count on it, so it runs whatever has gone wrong here
    claim: Claim
    means: Means

    def __init__(self, obj: Any, location: Location, options: SaveOptions, basis: Basis | None = None) -> None:
        self.called_at = time.perf_counter()
        self.obj, self.location, self.options = obj, location.pinned(), options
        self.future: SaveFuture[Any] = SaveFuture(location.name, cancellable=not self.is_collective)
        self.capture, self.basis, self.sparing = Capture(), basis, Sparing()
        self.plan: Plan | None = None
        self.failure: BaseException | None = None  # of a collective job, before it was queued
        self.after_commit: Callable[[], None] = lambda: None
        self.in_background = self.may_use_helper = self.is_from_callback = self.is_aborted = False
        self.staging_seconds = 0.0
        self._handover: Handover | None = None
        self._advance: Advance = no_progress

    # On the caller's thread

    def encode(self) -> Plan:
        plan = (
            self.obj
            if isinstance(self.obj, Plan)
            else self.means.encoding.plan(self.obj, self.location.name, self.options)
        )
        self.location.sink(self._destination(self.location).mode)  # so that a wrong destination shows in the call
        if self.basis is not None:
            plan.basis, self.sparing = self.basis, self.means.frozen.spare(plan, self.basis)
            for index in self.sparing.memories:
                plan.frozen.update(self.sparing.describe(index, index, (0, plan.spec.records[index].shape)))
        return plan

    def hand_over(self) -> None:
        """Tell the helper process now, so that the save no longer needs this one once its bytes are staged."""
        assert self.plan is not None
        if self.may_use_helper:
            self._handover = self.means.workers.hand_over(self.plan, self._destination(self.location))
        if self._handover is not None:
            ticket = self._handover.ticket
            self.future.add_done_callback(lambda _: ticket.abort())  # the caller may cancel it
            if not self.claim.overtaken:
                self.capture.when_sound(ticket.vouch)

    def abort(self) -> None:
        self.is_aborted = True
        if (handover := self._handover) is not None:
            handover.ticket.abort()
        self.future.cancel()

    # On the queue's thread

    def run(self) -> SaveResult | None:
        self.claim.wait_for_turn()
        waiting_at = time.perf_counter()
        self.capture.copied.wait()
        self.staging_seconds += time.perf_counter() - waiting_at
        written = self.deliver()
        if self.basis is not None and self.means.writer != "mock":
            self.sparing.learn(written, self.basis.folder)
        freed_at = (
            self.capture.caller_freed_at
            if self.in_background and self.capture.caller_free.is_set
            else time.perf_counter()
        )
        result = SaveResult(
            self.location.name,
            written.nbytes,
            freed_at - self.called_at,
            self.staging_seconds,
            written.writing_seconds,
            written.syncing_seconds,
            written.reused_bytes,
        )
        logger.debug("saved %s", result)
        self.claim.release()
        self.after_commit()
        return result

    def deliver(self) -> Written:
        """Write and commit."""
        assert self.plan is not None
        self.capture.wait_until_copied()
        destination = self._destination(self.location)
        if self.claim.overtaken and isinstance(self.location, Place):  # a file object keeps every save
            destination, handover = destination._replace(mode=WriteMode("mock")), None
        else:
            handover = self._handover
        written = self._write(self.plan, destination, handover, self.options.progress)
        if self.means.writer != "mock":
            self.claim.note_commit()
        return written

    def write_part(self, plan: Plan, place: Place, progress: bool = False) -> Written:
        """Write and commit one of the several files of a save."""
        destination = self._destination(place)
        self._handover = self.means.workers.hand_over(plan, destination) if self.may_use_helper else None
        try:
            return self._write(plan, destination, self._handover, progress)
        finally:
            self._withdraw()

    def _destination(self, location: Location) -> Destination:
        return Destination(location, WriteMode(self.means.writer, self.options.fsync), self.means.tuning)

    def _write(self, plan: Plan, destination: Destination, handover: Handover | None, progress: bool) -> Written:
        self.check()
        with progress_bar(progress, "Saving", plan.nbytes if progress else 0) as self._advance:
            return self.means.workers.write(plan, destination, self, handover)

    def check(self) -> None:
        if self.is_aborted:
            raise SaveAborted.of(self.location.name)

    def advance(self, nbytes: int) -> None:
        self._advance(nbytes)

    def note_read(self, spans: Sequence[Span]) -> None:
        self.capture.note_read(spans)

    def note_written(self) -> None:
        self.release_payloads()

    def release_payloads(self) -> None:
        """The next save can stage while this one syncs."""
        if self.plan is not None:
            self.plan.payloads.clear()
            self.plan.device_buffers = None
        self.capture.release()

    def check_before_commit(self) -> None:
        self.check()
        self.sparing.check(self.location.name)
        if self.capture.fence is not None:
            self.capture.fence.check(self.location.name)

    def _withdraw(self) -> None:
        handover, self._handover = self._handover, None
        if handover is not None:
            handover.withdraw()

    def release(self) -> None:
        self._withdraw()
        self.release_payloads()
        if self.capture.fence is not None:
            self.capture.fence.stop_watching()
        self.obj = self.plan = self.failure = None
        self.sparing = Sparing()
        self.claim.release()


class Chore(Job):
    """Something else to do in its turn, such as removing a file."""

    def __init__(self, place: Place, task: Callable[[], None]) -> None:
        super().__init__(None, place, SaveOptions())
        self._task = task

    def run(self) -> None:
        self.claim.wait_for_turn()
        self._task()
        self.claim.release()
        self.after_commit()
