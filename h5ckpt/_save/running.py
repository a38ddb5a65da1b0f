"""The life of one save: planned, staged, written, committed, released."""

import dataclasses
import time
from collections.abc import Sequence

from h5ckpt._errors import SaveAborted, logger
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._runtime.threads import Advance, no_progress, progress_bar
from h5ckpt._save.capturing import Capture
from h5ckpt._save.frozen import FrozenSkips
from h5ckpt._save.planning import SaveHooks, SaveRequest, SaverResources
from h5ckpt._save.queue import SaveResult, Task
from h5ckpt._save.staging import devices_of
from h5ckpt._storage.locations import Place
from h5ckpt._storage.records import Span
from h5ckpt._storage.sinks import WriteMode
from h5ckpt._tensors import devices
from h5ckpt._write.plan import Control, LiveBytes, SavePlan, Written
from h5ckpt._write.workers import Handover


class RunningSave(Task, Control):
    """Owns all that changes while one plan is carried out."""

    def __init__(
        self,
        request: SaveRequest,
        resources: SaverResources,
        blocking: bool,
        hooks: SaveHooks,
    ) -> None:
        self._called_at, dedup_source = time.perf_counter(), request.dedup_source
        self.is_collective = request.ranks.size > 1  # other ranks count on it, so it runs whatever goes wrong here
        base = dedup_source.earlier[0].identity if dedup_source and dedup_source.new_file is None else None
        super().__init__(request.location, base, cancellable=not self.is_collective)
        self._name, self._progress = request.location.name, request.options.progress
        self._resources, self._blocking, self._hooks, self._parts = resources, blocking, hooks, request.parts
        self.capture, self._frozen = Capture(), FrozenSkips()
        self.failure: BaseException | None = None  # of a collective save, in the call
        self._save: SavePlan | None = None
        self._agreement = request.agreement
        self._handover: Handover | None = None
        self._live_bytes = LiveBytes({}, self.capture.free_caller)
        self._advance: Advance = no_progress
        self._is_aborted, self._staging_seconds = False, 0.0

    # On the caller's thread

    def plan(self, request: SaveRequest) -> None:
        save = request.planner(request, self._resources)
        if (orphan_check := self._hooks.orphan_check) is not None:
            save = dataclasses.replace(save, orphan_checks=(*save.orphan_checks, orphan_check))
        self._save = save
        if save.dedup_source is not None:
            self._frozen = self._resources.frozen.skip_unchanged(save.plan, save.dedup_source)
        self._staging_seconds = time.perf_counter() - self._called_at

    def leave_in_place(self, is_staged: bool) -> None:
        """Read straight from the caller's memory, as the caller waits."""
        save, workers, gds = self._planned(), self._resources.workers, self._resources.gds
        save.plan.device_buffers = devices.buffer_pool_for(devices_of(save.plan.payloads))
        if gds and (on_gpus := gds.chosen_for(save, is_overlapped=False)):
            gds.attach(save, on_gpus)
        elif is_staged and workers.may_use_helper(save.plan.size):
            self._handover = workers.hand_over(save, {})
        self.capture.note_copied()

    @collector_paused
    def stage(self) -> None:
        """Copy the state to staging memory, once there is room, and tell the helper of the save."""
        began_at, save, capture = time.perf_counter(), self._planned(), self.capture
        stager, workers, gds = self._resources.stager, self._resources.workers, self._resources.gds
        on_gpus, live_bytes = gds.chosen_for(save, bool(stager.overlapped)) if gds else {}, {}
        if gds and on_gpus:
            live_bytes = stager.keep_on_devices(save.plan, on_gpus, gds.device_bytes)
            gds.attach(save, on_gpus)
        shared = not on_gpus and workers.may_use_helper(save.state_size or save.plan.size)  # the helper has no CUDA
        staging, sources = stager.arrange(save.plan, capture, shared=shared, left_out=on_gpus)
        live_bytes.update(staging.live_bytes)
        self._live_bytes = LiveBytes(live_bytes, capture.free_caller)
        # The helper is told before the copies. If this process dies in them, it can still tell the other ranks.
        if staging.is_shared:
            self._handover = workers.hand_over(save, staging.live_bytes, staging.structure_id)
        stager.copy(staging, sources, capture)
        if self._handover is not None:
            ticket = self._handover.ticket
            self.future.add_done_callback(lambda _: ticket.abort())  # the caller may cancel it
            if not self._is_overtaken:
                capture.on_staging_complete(ticket.mark_staging_complete)
        if not live_bytes:
            capture.free_caller()
        self._staging_seconds += time.perf_counter() - began_at

    def abort(self) -> None:
        self._is_aborted = True
        if (handover := self._handover) is not None:
            handover.ticket.abort()
        super().abort()

    def _planned(self) -> SavePlan:
        assert self._save is not None
        return self._save

    @property
    def _is_overtaken(self) -> bool:
        """A file object keeps every save, and one rank cannot drop a save that the others go on with."""
        return self.pending.overtaken and isinstance(self._planned().location, Place) and not self.is_collective

    # On the queue's thread

    def run(self) -> SaveResult:
        self.pending.wait_for_turn()
        waiting_at = time.perf_counter()
        self.capture.copied.wait()
        self._staging_seconds += time.perf_counter() - waiting_at
        try:
            agreement = self._agreement
            written = agreement.conclude(self._execute) if agreement and agreement.has_begun else self._execute()
        except Exception as error:
            self.pending.release()
            if self._hooks.tolerates is not None and not self._is_aborted and self._hooks.tolerates(error):
                self.pending.is_tolerated = True
                self.pending.note_seen()
            raise
        if self._resources.writer != "mock":
            self.pending.note_commit()
            if (dedup_source := self._planned().dedup_source) is not None:
                self._frozen.record_locations(written, dedup_source.folder)
        has_returned = not self._blocking and self.capture.caller_free.is_set
        result = SaveResult(
            self._name,
            written.nbytes,
            (self.capture.caller_freed_at if has_returned else time.perf_counter()) - self._called_at,
            self._staging_seconds,
            written.writing_seconds,
            written.syncing_seconds,
            written.reused_bytes,
        )
        logger.debug("saved %s", result)
        self.pending.release()
        self._hooks.after_commit(result, written)
        return result

    def _execute(self) -> Written:
        try:
            if self.failure is not None:
                raise self.failure
            self.capture.wait_until_copied()
            parts = [part.result() for part in self._parts]
            self.check()
            save = self._planned()
            if self._is_overtaken:
                self._withdraw()
                save = dataclasses.replace(save, mode=WriteMode("mock"))
            with progress_bar(self._progress, "Saving", save.plan.nbytes if self._progress else 0) as self._advance:
                written = self._resources.workers.execute(save, self, self._handover)
            return written._replace(
                nbytes=written.nbytes + sum(part.nbytes for part in parts),
                writing_seconds=written.writing_seconds + sum(part.writing_seconds for part in parts),
                syncing_seconds=written.syncing_seconds + sum(part.syncing_seconds for part in parts),
            )
        except BaseException:
            self._withdraw()
            self.note_written()  # the caller need not wait for the other ranks
            raise

    def check(self) -> None:
        if self._is_aborted:
            raise SaveAborted.of(self._name)

    def advance(self, nbytes: int) -> None:
        self._advance(nbytes)

    def note_read(self, spans: Sequence[Span]) -> None:
        self._live_bytes.note_read(spans)

    def note_live_bytes_read(self) -> None:
        self.capture.free_caller()

    def note_written(self) -> None:
        """Give up the staging memory, so that the next save can stage while this one syncs."""
        if self._save is not None:
            (plan := self._save.plan).payloads.clear()
            plan.device_buffers = plan.transport = None
        self.capture.release()

    def check_before_commit(self) -> None:
        self.check()
        self._frozen.check(self._name)
        if self.capture.fence is not None:
            self.capture.fence.check(self._name)

    def gather(self, written: Written) -> list[Written] | None:
        return [written] if self._agreement is None else self._agreement.gather(written)

    def _withdraw(self) -> None:
        handover, self._handover = self._handover, None
        if handover is not None:
            handover.withdraw()

    def release(self) -> None:
        self._withdraw()
        self.note_written()
        if self.capture.fence is not None:
            self.capture.fence.stop_watching()
        self._save = self._agreement = self.failure = None
        self._frozen = FrozenSkips()
        for part in self._parts:
            part.save.note_seen()
        super().release()
        hooks, self._hooks = self._hooks, SaveHooks()
        try:
            hooks.at_end()
        except Exception:  # the queue must go on
            logger.exception("%s: tidying up after its save failed", self._name)
