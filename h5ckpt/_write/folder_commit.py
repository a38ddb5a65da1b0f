"""The commit of a folder that is made under another name, and counts as a checkpoint only when whole."""

import fnmatch
import os
import shutil
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from h5ckpt._errors import CheckpointError, logger
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._io.locations import Place
from h5ckpt._io.rights import Rights
from h5ckpt._runtime import system
from h5ckpt._write.plan import Written
from h5ckpt._write.saves import Commit, Output, SaveControl, SavePlan


@dataclass(frozen=True)
class RenameFolder(Commit):
    """Syncs all that `draft` holds, moves it to `final`, and removes the folder that the draft was in.

    If `final` exists, or the mount refuses, the files move one by one, and whatever else `final` holds stays.

    Attributes:
        gates: The files without which no reader takes the folder for a checkpoint. The old ones are removed before
            anything moves, in this order, and the new ones move last, in reverse. Every draft has the first. One that
            the draft lacks stays, as a hook may have written it for this checkpoint.
        obsolete: The files of a checkpoint in another layout, which are removed after the gates.
    """

    draft: Path
    final: Path
    gates: tuple[str, ...]
    obsolete: tuple[str, ...] = ()

    @property
    def _whole_mark(self) -> Path:
        return self.draft.with_name(f"{self.draft.name}.whole")

    def carry_out(
        self, written: Written, save: SavePlan, control: SaveControl, write: Callable[[Output], Written]
    ) -> Written:
        if save.mode.writer != "mock":
            sync_folder = system.sync_folder if save.mode.fsync else lambda _: None
            contents = self._contents()
            for path in (*contents, self.draft) if save.mode.fsync else ():
                self._sync(path)
            control.check_before_commit()
            if not self._rename_whole():
                self._adopt_rights(contents)
                self._whole_mark.touch()
                sync_folder(str(self.draft.parent))
                self.final.mkdir(exist_ok=True)
                for name in (*(gate for gate in self.gates if self.draft / gate in contents), *self.obsolete):
                    (self.final / name).unlink(missing_ok=True)
                self._move_files(contents, sync_folder)
            sync_folder(str(self.final.parent))
        shutil.rmtree(self.draft.parent, ignore_errors=True)
        return written

    def _contents(self) -> list[Path]:
        """Unlike `rglob`, this raises if a folder cannot be listed. Its files would be missing, or the older ones."""

        def fail(error: OSError) -> None:
            raise error

        walk = os.walk(self.draft, onerror=fail)
        return [Path(folder, name) for folder, folders, files in walk for name in (*folders, *files)]

    @staticmethod
    def _sync(path: Path) -> None:
        if path.is_symlink():
            return
        if path.is_dir():
            return system.sync_folder(str(path))
        with open(path, "rb+" if os.name == "nt" else "rb") as file:  # a side file may be read-only
            system.sync_file(file.fileno())

    def _adopt_rights(self, contents: list[Path]) -> None:
        """A file that replaces none gets the rights of the old checkpoint's first gate."""
        of_gate = Rights.of(str(self.final / self.gates[0]))
        for file in contents:
            rights = Rights.of(str(self.final / file.relative_to(self.draft))) or of_gate
            if rights and file.is_file() and not file.is_symlink():
                rights.give_to(str(file))

    def _rename_whole(self) -> bool:
        if not _exists(self.final):
            with suppress(OSError):
                self.draft.rename(self.final)
                return True
        return False

    def _move_files(self, contents: list[Path], sync_folder: Callable[[str], None]) -> None:
        gates = [self.draft / name for name in reversed(self.gates)]
        for files in ([file for file in contents if file not in gates], gates):
            sync_folder(str(self.final))  # so that a power cut keeps the order
            for file in files:
                target = self.final / file.relative_to(self.draft)
                if file.is_dir() and not file.is_symlink():
                    target.mkdir(exist_ok=True)
                    continue
                with suppress(FileNotFoundError):  # a dead trainer's helper and the next job may both be at it
                    file.replace(target)
                if target.parent != self.final:
                    sync_folder(str(target.parent))
        sync_folder(str(self.final))

    def finish_if_cut_short(self) -> None:
        """Move the rest of the files, if a process died while it was moving them."""
        if _exists(self._whole_mark) and _exists(self.final) and not _exists(self.final / self.gates[0]):
            with suppress(FileNotFoundError):  # a dead trainer's helper has finished them, and removed the draft
                self._move_files(self._contents(), system.sync_folder)


@dataclass(frozen=True)
class RemoveReplaced(Commit):
    """Removes what is left of a checkpoint in another layout, which its own reader would take for the new one.

    What has been written again since `of` stays.
    """

    versions: tuple[tuple[Place, Hashable], ...]

    @classmethod
    def of(cls, folder: Place, globs: Iterable[str]) -> "RemoveReplaced":
        names = folder.entries() if folder.is_folder() else {}
        files = [folder.child(name) for glob in globs for name in fnmatch.filter(names, glob)]
        return cls(tuple((file, file.version()) for file in files))

    def carry_out(
        self, written: Written, save: SavePlan, control: SaveControl, write: Callable[[Output], Written]
    ) -> Written:
        if save.mode.writer != "mock":
            self.remove()
        return written

    def remove(self) -> None:
        for file, version in self.versions:
            try:
                if file.version() == version:
                    shutil.rmtree(file.path) if isinstance(file, LocalPath) and file.is_folder() else file.remove()
            except OSError as error:  # the new checkpoint is committed all the same
                logger.warning("%s belongs to a replaced checkpoint, but could not be removed: %s", file.name, error)


def _exists(path: Path) -> bool:
    return LocalPath(str(path)).exists()


def require_unchanged(versions: Mapping[Path, Hashable], written: Iterable[Path]) -> None:
    """An orphan's check of its draft, which a restarted job may have removed or be filling again."""
    for file, version in versions.items():
        if LocalPath(str(file)).version() != version:
            raise CheckpointError(f"{file.parent} was not saved: its process died, and another has taken its place.")
    for file in written:
        if not _exists(file):
            raise CheckpointError(f"{file.parent} was not saved: its process died before {file.name} was written.")
