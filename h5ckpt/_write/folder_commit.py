"""The commit of a folder that is made under another name, and counts as a checkpoint only when whole."""

import os
import shutil
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from h5ckpt._errors import CheckpointError, logger
from h5ckpt._read.folders import WHOLE, FolderLayout, files_in, is_half_moved, matching
from h5ckpt._runtime import system
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place, is_plain_name, write_small_file
from h5ckpt._storage.sinks import Rights
from h5ckpt._write.plan import Commit, Control, SavePlan, WriteOutput, Written


@dataclass(frozen=True)
class RenameFolder(Commit):
    """Syncs all that `draft` holds, moves it to `final`, and removes the folder that the draft was in.

    If `final` exists, or the mount refuses, the files move one by one, and whatever else `final` holds stays.
    The layout's guards and its commit file are then removed before anything moves, and the new ones move last.

    Attributes:
        obsolete: Globs for the files of the checkpoint that is being replaced, which go even if the draft lacks them.
    """

    draft: Path
    final: Path
    layout: FolderLayout
    obsolete: tuple[str, ...] = ()

    @property
    def _whole_mark(self) -> Path:
        return self.draft.with_name(self.draft.name + WHOLE)

    @property
    def _gates(self) -> tuple[str, ...]:
        return *self.layout.guards, self.layout.commit_file

    def carry_out(self, written: Written, save: SavePlan, control: Control, write: WriteOutput) -> Written:
        sync_folder = system.sync_folder if save.mode.fsync else lambda _: None
        contents = self._contents()
        if save.mode.fsync:
            for path in (*contents, self.draft):
                sync(path)
        control.check_before_commit()
        if not self._rename_whole():
            self._adopt_rights(contents)
            self.final.mkdir(exist_ok=True)
            old, new = LocalPath(str(self.final)), self._names(contents)
            obsolete = [name for name in matching({**old.entries(), **files_in(old)}, self.obsolete) if name not in new]
            self._whole_mark.write_text("".join(f"{name}\n" for name in obsolete))
            sync_folder(str(self.draft.parent))
            self._remove([*matching([*new, *obsolete], self._gates), *obsolete])
            self._move_files(contents, sync_folder)
        sync_folder(str(self.final.parent))
        return self.skip(written, control)

    def skip(self, written: Written, control: Control) -> Written:
        shutil.rmtree(self.draft.parent, ignore_errors=True)
        return written

    def _names(self, contents: list[Path]) -> dict[str, Path]:
        return {path.relative_to(self.draft).as_posix(): path for path in contents}

    def _remove(self, names: Iterable[str]) -> None:
        for path in map(self.final.joinpath, names):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _contents(self) -> list[Path]:
        """Unlike `rglob`, this raises if a folder cannot be listed. Its files would be missing, or the older ones."""

        def fail(error: OSError) -> None:
            raise error

        walk = os.walk(self.draft, onerror=fail)
        return [Path(folder, name) for folder, folders, files in walk for name in (*folders, *files)]

    def _adopt_rights(self, contents: list[Path]) -> None:
        """A file that replaces none gets the rights of the old checkpoint's commit file."""
        of_gate = Rights.of(str(self.final / self.layout.commit_file))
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
        gates = [self.draft / name for name in reversed(matching(self._names(contents), self._gates))]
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
        draft, final = LocalPath(str(self.draft)), LocalPath(str(self.final))
        if _exists(self._whole_mark) and final.exists() and is_half_moved(draft, final, self.layout):
            with suppress(FileNotFoundError):  # a dead trainer's helper has finished them, and removed the draft
                self._remove(name for name in self._whole_mark.read_text().splitlines() if _is_relative(name))
                self._move_files(self._contents(), system.sync_folder)


def _is_relative(path: str) -> bool:
    return all(map(is_plain_name, path.split("/")))


def sync(path: Path) -> None:
    if path.is_symlink():
        return
    if path.is_dir():
        return system.sync_folder(str(path))
    with open(path, "rb+" if os.name == "nt" else "rb") as file:  # a side file may be read-only
        system.sync_file(file.fileno())


class WaitForRanks(Commit):
    """For a folder of which every rank writes some files. Only rank 0 carries it out, before its own commits."""

    def carry_out(self, written: Written, save: SavePlan, control: Control, write: WriteOutput) -> Written:
        if control.gather(written) is None:
            raise CheckpointError(f"{save.location.name} was not saved: a rank died before all files were written.")
        return written


@dataclass(frozen=True)
class WriteSmallFile(Commit):
    file: Place
    data: bytes

    def carry_out(self, written: Written, save: SavePlan, control: Control, write: WriteOutput) -> Written:
        write_small_file(self.file, self.data, save.mode.fsync)
        return written


@dataclass(frozen=True)
class RemoveReplaced(Commit):
    """Removes what is left of a checkpoint in another layout, which its own reader would take for the new one.

    What has been written again since `of` stays.
    """

    versions: tuple[tuple[Place, Hashable], ...]

    @classmethod
    def of(cls, folder: Place, globs: Iterable[str]) -> "RemoveReplaced":
        names = folder.entries() if folder.is_folder() else {}
        files = list(map(folder.child, matching(names, globs)))
        return cls(tuple((file, file.version()) for file in files))

    def carry_out(self, written: Written, save: SavePlan, control: Control, write: WriteOutput) -> Written:
        self.remove()
        return written

    def remove(self) -> None:
        for file, version in self.versions:
            try:
                if file.version() == version:
                    if isinstance(file, LocalPath) and file.is_folder():
                        shutil.rmtree(file.path)
                    else:
                        file.remove()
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
