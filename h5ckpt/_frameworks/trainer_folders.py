"""The `checkpoint-N` folders of a Transformers run: how one is committed, and which are whole."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from h5ckpt._errors import warn
from h5ckpt._frameworks.folders import DRAFTS
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._write.folder_commit import RenameFolder

_NUMBERED = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)")


class TrainerFolders:
    def __init__(self, run: str) -> None:
        self.run = Path(run)

    def folder_of(self, step: int) -> Path:
        return self.run / f"{PREFIX_CHECKPOINT_DIR}-{step}"

    def commit_of(self, step: int) -> RenameFolder:
        final = self.folder_of(step).absolute()
        return RenameFolder(final.parent / DRAFTS / final.name, final, (TRAINER_STATE_NAME,))

    def mark_of(self, step: int) -> Path:
        """It stands while a step is saved in place. It is beside the folder, so that no copy of that gets it."""
        return self.run / f".h5ckpt-unfinished-{step}"

    def can_rename(self) -> bool:
        """gcsfuse and Mountpoint refuse to rename a folder, though the first lets an empty one pass."""
        probe = self.run / DRAFTS / "probe"
        try:
            probe.mkdir(parents=True, exist_ok=True)
            (probe / "file").touch()
            probe.rename(probe.with_name("renamed"))
        except OSError:
            return False
        finally:
            shutil.rmtree(probe.parent, ignore_errors=True)
        return True

    @contextmanager
    def marking(self, step: int) -> Iterator[None]:
        """The mark stays if the save fails. On a mount that lets nothing be removed, none is made."""
        probe, is_marked = self.run / ".h5ckpt-probe", True
        try:
            self.run.mkdir(parents=True, exist_ok=True)
            probe.touch()
            probe.unlink()
            self.mark_of(step).touch()
        except OSError:
            is_marked = False
        yield
        if is_marked:
            self.mark_of(step).unlink(missing_ok=True)

    def steps(self) -> list[int]:
        entries = LocalPath(str(self.run)).entries().items()
        return sorted(int(match[1]) for name, size in entries if size is None and (match := _NUMBERED.fullmatch(name)))

    def finish_commits(self) -> None:
        LocalPath(str(self.run)).remove_abandoned(_NUMBERED)
        for step in self.steps():
            self.commit_of(step).finish_if_cut_short()

    def is_whole(self, step: int) -> bool:
        """The stock code writes the trainer's state last."""
        try:
            json.loads((self.folder_of(step) / TRAINER_STATE_NAME).read_bytes())
        except (FileNotFoundError, ValueError):
            return False
        return not LocalPath(str(self.mark_of(step))).exists()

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

    def latest_whole(self) -> str:
        for step in reversed(self.steps()):
            if self.is_whole(step):
                return str(self.folder_of(step))
            warn(f"{self.folder_of(step)} is passed over, as its save did not finish. To try it, resume from its path.")
        raise ValueError(f"No valid checkpoint found in output directory ({self.run})")


def make_ready(checkpoint: str) -> None:
    """For a folder that is resumed by its path, which may be in another run."""
    folder = Path(checkpoint).resolve()
    if match := _NUMBERED.fullmatch(folder.name):
        folders, step = TrainerFolders(str(folder.parent)), int(match[1])
        folders.commit_of(step).finish_if_cut_short()
        if folders.mark_of(step).exists():
            warn(
                f"{checkpoint} may mix two saves or lack files, as its last save did not finish. "
                "With resume_from_checkpoint=True, the latest whole checkpoint is taken."
            )
