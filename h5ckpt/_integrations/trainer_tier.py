"""A Trainer's `output_dir` as the local tier of a run whose durable folder is elsewhere. Only rank 0 has one."""

from contextlib import ExitStack, suppress

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, listed
from h5ckpt._load.verifying import verify_data, verify_folder
from h5ckpt._ranks import Ranks
from h5ckpt._read.copier import Copier
from h5ckpt._read.folders import layout_of
from h5ckpt._runs.folder import RunFolder
from h5ckpt._runs.framework_steps import BEST, trainer_naming, trainer_step
from h5ckpt._runs.history import Stamp, is_later, last_of
from h5ckpt._runs.mirror import Mirror
from h5ckpt._runs.retention import KEEP_ALL, Retention
from h5ckpt._runs.run import History, Run
from h5ckpt._runs.steps import STEP_NAME, Step
from h5ckpt._runs.uploading import Backlog, LocalStep, Uploader, Uploads
from h5ckpt._runtime.pending import are_nested
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place, write_small_file


def retention_of(save_total_limit: int | None, tracks_best: bool) -> Retention:
    """Return the Trainer's own rule: so many checkpoints, with the best and the latest always among them."""
    if not save_total_limit or save_total_limit < 0:
        return KEEP_ALL
    return Retention(save_total_limit, best=(BEST, "max") if tracks_best else None, best_counts=True)


class TrainerTier:
    is_store_in_doubt = False  # its history is read before training starts

    def __init__(self, output_dir: LocalPath, durable: Place, retention: Retention, fsync: bool) -> None:
        if are_nested(output_dir.identity, durable.identity):
            raise ValueError(f"durable_directory, {durable.name}, and output_dir must not lie in one another.")
        self._local = RunFolder(output_dir, retention, naming=trainer_naming, fsync=fsync)
        self._durable = RunFolder(durable, retention, naming=trainer_naming, fsync=fsync)
        self._run, self._fsync = Run(self._durable, self), fsync
        self._mirror: Mirror | None = None
        self._last_saved: tuple[int, Stamp] | None = None

    def steps(self) -> dict[int, Step]:
        return self._local.steps()

    def can_stand_for(self, local: Step, durable: Step | None) -> bool:
        """One without a stamp was saved by a job that died before it could copy it, or that had no durable folder."""
        return durable is None or not is_later(durable.stamp(), local.stamp())

    def history(self) -> History:
        """Raises rather than let a run start from zero, or from another run's checkpoint."""
        listing = self._durable.settled_listing()
        if strays := sorted(filter(STEP_NAME.fullmatch, listing.entries)):
            raise CheckpointError(
                f"{self._durable.place.name} holds {listed(strays, 3)} of a manager. Name another folder."
            )
        if layout_of(listing.entries) is not None:
            raise CheckpointError(f"{self._durable.place.name} is one checkpoint. Name the folder that holds it.")
        ours, theirs = (
            last_of(Run(folder).history(steps).stamps)
            for folder, steps in ((self._local, self.steps()), (self._durable, listing.steps))
        )
        if ours and theirs and not ours.shares_run_with(theirs):
            raise CheckpointError(
                f"{self._local.place.name} holds checkpoints of another run than {self._durable.place.name}. "
                "Move them away, or name another output_dir or durable_directory."
            )
        return self._run.history(listing.steps)

    def copies_to_try(self) -> list[tuple[int, bool]]:
        """Return each step that may be resumed, the latest first, and whether it has to be fetched."""
        history, durable, copies = self.history(), self._durable.steps(), []
        history.require_exact()
        for number, step in reversed(history.steps.items()):
            if is_local := step.place.identity == trainer_step(self._local.place, number).place.identity:
                copies.append((number, False))
            if not is_local or (number in durable and durable[number].stamp() == history.stamps[number]):
                copies.append((number, True))
        return copies

    def fetch(self, number: int) -> None:
        durable, local = (trainer_step(folder.place, number) for folder in (self._durable, self._local))
        Copier(fsync=self._fsync, verify_member=verify_data).copy(durable.place, local.place, replace=True)
        for mark in local.marks:
            mark.remove()

    def fetch_unless_sound(self, number: int) -> None:
        durable, local = (trainer_step(folder.place, number) for folder in (self._durable, self._local))
        with suppress(CorruptCheckpointError):
            if local.is_committed():
                return verify_folder(local.place)
        if durable.is_committed():
            self.fetch(number)

    def start(self) -> None:
        """Take the run for this job, and copy what an earlier one had not."""
        history, durable = self.history(), self._durable.steps()
        backlog = Backlog(self._durable.retention, catches_up=True)
        self._run.take()
        # A bucket that does not exist lists as empty, and must not let training start as if it were a new run.
        write_small_file(probe := self._durable.place.child(".h5ckpt-probe"), b"\n", self._fsync)
        probe.remove()
        for number, step in history.steps.items():
            is_durable = number in durable and not is_later(history.stamps[number], durable[number].stamp())
            with suppress(CheckpointError):  # a damaged one is not worth copying
                backlog.add(self._for_backlog(step, history.stamps[number], is_inherited=True), is_durable)
        uploads = Uploads(self._local.place, self._durable.place, self._durable.retention, self._fsync, is_trainer=True)
        self._mirror = Mirror(self._local, self._durable, backlog, Ranks(), Uploader(uploads), prunes=False)
        self._mirror.start()

    def _for_backlog(self, step: Step, stamp: Stamp | None, is_inherited: bool = False) -> LocalStep:
        contents = step.contents()
        has_diverged = bool(contents.nonfinite) and self._local.has_diverged(step.number, self.steps())
        score = self._durable.retention.score(contents.metrics or {})
        return LocalStep(step.number, False, score, is_inherited=is_inherited, stamp=stamp, has_diverged=has_diverged)

    def note_commit(self, number: int) -> None:
        """Call once the folder is complete, with what callbacks have added."""
        assert self._mirror is not None
        if (step := trainer_step(self._local.place, number)).is_committed():
            stamp = self._run.stamp(number)
            step.write_stamp(stamp, self._fsync)
            self._local.note_commit(step)
            self._mirror.note_commit(self._for_backlog(step, stamp))
            self._last_saved = number, stamp
            self._rotate()

    def _rotate(self) -> None:
        if self._mirror is not None and self._last_saved is not None:
            self._local.prune(*self._last_saved, spared=self._mirror.needed())

    def flush(self) -> None:
        """Return once the latest checkpoint is durable."""
        if self._mirror is not None:
            self._mirror.flush(needs_newest=True)
            self._rotate()

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._run.release)
            if self._mirror is not None:
                self._mirror.close()
