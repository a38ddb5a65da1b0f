"""The `checkpoint-N` folders of a Transformers run: how one is committed and copied, and which is resumed."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, listed, warn
from h5ckpt._integrations.drafts import is_shared, local_folder, verify_on_ranks
from h5ckpt._load.verifying import verify_data, verify_folder
from h5ckpt._ranks import Ranks, ranks_of
from h5ckpt._read.copier import Copier
from h5ckpt._read.folders import DRAFTS, TRAINER, layout_of
from h5ckpt._runs.folder import RunFolder
from h5ckpt._runs.framework_steps import (
    BEST,
    STAMP_FILE,
    TRAINER_FOLDER,
    TrainerStep,
    best_step_in,
    trainer_naming,
    trainer_step,
)
from h5ckpt._runs.mirror import Mirror
from h5ckpt._runs.retention import KEEP_ALL, Retention
from h5ckpt._runs.run import History, Run
from h5ckpt._runs.steps import STEP_NAME, Contents, Stamp, Stamper, Step, is_later, last_of
from h5ckpt._runs.uploading import Backlog, LocalStep, Uploader, Uploads
from h5ckpt._runtime.pending import are_nested
from h5ckpt._storage import locate_place
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place, write_small_file
from h5ckpt._write.commits import RenameFolder, sync

# A Trainer's `output_dir` as the local tier of a run whose durable folder is elsewhere. Only rank 0 has one.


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


class _OwnStep(TrainerStep):
    def check_whole(self, contents: Contents) -> None:
        """Programs remove files from their checkpoints to save space, and such folders must still be rotated."""


def _own_naming(run: Place, name: str, is_folder: bool) -> Step | None:
    step = trainer_naming(run, name, is_folder)
    return step and _OwnStep(step.number, step.place)


class TrainerFolders:
    def __init__(self, run: str) -> None:
        self.run, self._place = Path(run), LocalPath(str(run))

    def step(self, number: int) -> TrainerStep:
        return trainer_step(self._place, number)

    def folder_of(self, step: int) -> Path:
        return self.run / self.step(step).place.basename

    def commit_of(self, step: int, replaced: tuple[str, ...] = ()) -> RenameFolder:
        final = self.folder_of(step).absolute()
        obsolete = *replaced, STAMP_FILE, "global_step*/*_states.pt"
        return RenameFolder(final.parent / DRAFTS / final.name, final, TRAINER, obsolete)

    def is_marked(self, step: int) -> bool:
        return any(mark.exists() for mark in self.step(step).marks)

    def unmark(self, step: int) -> None:
        for mark in self.step(step).marks:
            mark.remove()

    @contextmanager
    def marking(self, step: int) -> Iterator[None]:
        """The mark stays if the save fails. On a mount that lets nothing be removed, none is made."""
        probe, is_marked = self.run / "_h5ckpt-probe", True
        try:
            self.run.mkdir(parents=True, exist_ok=True)
            probe.touch()
            probe.unlink()
            (self.run / self.step(step).marks[0].basename).touch()
        except OSError:
            is_marked = False
        yield
        if is_marked:
            self.unmark(step)

    def steps(self) -> list[int]:
        entries = LocalPath(str(self.run)).entries().items()
        return sorted(
            int(match[1]) for name, size in entries if size is None and (match := TRAINER_FOLDER.fullmatch(name))
        )

    def finish_commits(self) -> None:
        LocalPath(str(self.run)).remove_abandoned(TRAINER_FOLDER)
        for step in self.steps():
            self.commit_of(step).finish_if_cut_short()

    def is_whole(self, step: int) -> bool:
        with suppress(CorruptCheckpointError):  # stock code writes the state in place
            return self.step(step).is_committed() and self.step(step).state() is not None
        return False

    def is_finite(self, step: int) -> bool:
        """Return False too for a checkpoint that is damaged, or cannot be read just now."""
        with suppress(OSError, CheckpointError):
            return not self.step(step).contents().nonfinite
        return False

    def as_run(self, retention: Retention = KEEP_ALL, fsync: bool = True) -> RunFolder:
        return RunFolder(self._place, retention, naming=_own_naming, fsync=fsync)

    def _history(self) -> History:
        folder = self.as_run()
        return Run(folder).history(folder.steps())

    def stamper(self) -> Stamper:
        return Stamper(self._history().stamps, {})

    def sync(self, step: int) -> None:
        """For a checkpoint that was saved in place, before an older one is removed on its account."""
        for path in (*self.folder_of(step).rglob("*"), self.folder_of(step), self.run):
            sync(path)

    def whole_step_at(self, checkpoint: str) -> int | None:
        """Return the step of a path, if that is one of this run's whole folders."""
        folder = Path(checkpoint).resolve()
        steps = (step for step in self.steps() if self.folder_of(step).resolve() == folder)
        return next(filter(self.is_whole, steps), None)

    def whole_steps(self) -> list[int]:
        """Return them from the latest on, without those that a rollback has abandoned."""
        whole = list((history := self._history()).steps)
        for step in self.steps():
            if step > max(whole, default=-1) and step not in history.abandoned:
                warn(f"{self.folder_of(step)} is passed over, as its save did not finish.")
        return whole[::-1]


def make_ready(checkpoint: str) -> None:
    """For a folder that is resumed by its path, which may be in another run."""
    folder = Path(checkpoint).resolve()
    if match := TRAINER_FOLDER.fullmatch(folder.name):
        folders, step = TrainerFolders(str(folder.parent)), int(match[1])
        folders.commit_of(step).finish_if_cut_short()
        if marks := [mark.name for mark in folders.step(step).marks if mark.exists()]:
            raise CheckpointError(
                f"{checkpoint} may mix two saves or lack files, as its last save did not finish. Pass "
                f"resume_from_checkpoint=True for the latest whole checkpoint, or remove {marks[0]} to try this one."
            )


# Finds the checkpoint that a Trainer resumes, fetches it if need be, and verifies it. Every rank makes these calls.


def local_output_dir(args: Any) -> LocalPath:
    remedy = "Name a local output_dir, and set checkpoint_options = {'durable_directory': <the URI>}."
    return local_folder(args.output_dir, "a Trainer", remedy)


def latest_checkpoint(trainer: Any) -> str | None:
    folders, ranks, tier = TrainerFolders(trainer.args.output_dir), ranks_of(None), new_tier(trainer)

    def copies_to_try() -> list[tuple[int, bool]]:
        if trainer.args.should_save:
            folders.finish_commits()
        if ranks.rank:
            return []
        return tier.copies_to_try() if tier else [(step, False) for step in folders.whole_steps()]

    def fetch_best(step: int) -> None:
        if tier and (best := best_step_in(folders.step(step).state())) not in (None, step):
            tier.fetch_unless_sound(best)  # type: ignore[arg-type]

    problems = []
    for step, is_elsewhere in ranks.all_patiently(copies_to_try)[0]:
        try:
            if is_elsewhere:
                ranks.all_patiently(functools.partial(tier.fetch, step) if tier else lambda: None)
            verify_on_ranks(folders.step(step).place, trainer.args.save_on_each_node)
        except CorruptCheckpointError as error:
            problems.append(str(error))
            if not ranks.rank:
                warn(f"A copy of {folders.folder_of(step).name} is passed over, as it is damaged: {error}")
            continue
        ranks.all_patiently(functools.partial(fetch_best, step))
        return str(folders.folder_of(step))
    if problems:
        raise CorruptCheckpointError(
            f"Every checkpoint of {folders.run} is damaged. Restore one from a copy, or move them away to start "
            "from zero.\n" + "\n".join(problems)
        )
    return None


def checkpoint_to_resume(trainer: Any, wanted: Any) -> str | None:
    if wanted is True:
        if (latest := latest_checkpoint(trainer)) is None:
            raise ValueError(f"No valid checkpoint found in output directory ({trainer.args.output_dir})")
        return latest
    if not wanted:
        return None
    folder = local_folder(wanted, "a Trainer", "Set checkpoint_options['durable_directory'], and pass True.")

    def finish_commits() -> None:
        if trainer.args.should_save:
            TrainerFolders(trainer.args.output_dir).finish_commits()
            make_ready(folder.name)

    ranks_of(None).all(finish_commits)
    if folder.is_folder():  # otherwise the stock code says what is wrong
        verify_on_ranks(folder, trainer.args.save_on_each_node)
    return wanted


def new_tier(trainer: Any) -> TrainerTier | None:
    """Every rank calls this, and only rank 0 gets one."""
    output_dir, ranks, options = local_output_dir(trainer.args), ranks_of(None), trainer.checkpoint_options
    if options.get("durable_directory") is None:
        return None
    if trainer.args.save_on_each_node or trainer.hp_search_backend is not None or not is_shared(output_dir):
        raise ValueError(
            f"With durable_directory, all ranks must share the folder {output_dir.name}, and it must hold one "
            "run. Leave out save_on_each_node and the hyperparameter search, or name a shared output_dir."
        )
    durable = locate_place(options["durable_directory"], options.get("storage_options"))
    retention = retention_of(trainer.args.save_total_limit, trainer.args.metric_for_best_model is not None)
    tier = TrainerTier(output_dir, durable, retention, options.get("fsync", True))
    return None if ranks.rank else tier
