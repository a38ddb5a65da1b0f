"""The `checkpoint-N` folders of a Transformers run: how one is committed, and which are whole."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from h5ckpt._errors import CheckpointError, warn
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._runs.framework_steps import STAMP_FILE, TRAINER_FOLDER, TrainerStep, trainer_step
from h5ckpt._stores.folders import DRAFTS, TRAINER
from h5ckpt._write.folder_commit import RenameFolder, sync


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
        return self.step(step).is_committed()

    def sync(self, step: int) -> None:
        """For a checkpoint that was saved in place, before an older one is removed on its account."""
        for path in (*self.folder_of(step).rglob("*"), self.folder_of(step), self.run):
            sync(path)

    def limit_for(self, limit: int | None, has_best: bool) -> int | None:
        """The stock rotation counts unfinished folders too, and would keep one in place of the last whole one."""
        if limit is None or limit <= 0:
            return limit
        unfinished = len(steps := self.steps())
        for step in steps:
            with suppress(OSError):  # one that cannot be read just now is not relied on either
                unfinished -= self.is_whole(step)
        return max(limit, 1 + has_best) + unfinished if unfinished else limit

    def whole_step_at(self, checkpoint: str) -> int | None:
        """Give the step of a path, if that is one of this run's whole folders."""
        folder = Path(checkpoint).resolve()
        steps = (step for step in self.steps() if self.folder_of(step).resolve() == folder)
        return next(filter(self.is_whole, steps), None)

    def whole_steps(self) -> list[int]:
        """Return them from the latest on."""
        whole = list(filter(self.is_whole, steps := self.steps()))
        for step in steps:
            if step > max(whole, default=-1):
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
