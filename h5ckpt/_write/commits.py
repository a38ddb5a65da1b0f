"""The steps that make written files a checkpoint: the index of a sharded save, or the renaming of a folder."""

import dataclasses
import functools
import os
import pickle
import re
import shutil
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, listed, logger
from h5ckpt._format.dtypes import UNKNOWN
from h5ckpt._format.nodes import Node
from h5ckpt._format.shards import (
    CHUNKS_PATH,
    FAILURE_MARKER,
    INDEX_NAME,
    OWN_FILES,
    PLACEHOLDER_SAVE,
    RANK_FILE,
    ShardedTensor,
    failure_marker_name,
    rank_file_name,
    virtual_datasets,
)
from h5ckpt._format.spec import Record, Spec
from h5ckpt._format.virtual import Virtual
from h5ckpt._read.folders import WHOLE, FolderLayout, files_in, is_half_moved, matching
from h5ckpt._read.validation import read_spec
from h5ckpt._runtime import system
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._runtime.threads import polling
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place, is_plain_name, write_small_file
from h5ckpt._storage.sinks import Rights
from h5ckpt._tree.datasets import BytesPayload
from h5ckpt._write.plan import Commit, Control, FilePlan, Output, SavePlan, WriteOutput, Written


class ShardIndex(NamedTuple):
    tree: Node
    packed_tensors: bytes  # the same for all saves of one structure, so it is packed and unpacked only once
    metadata: Node
    checksums: bool
    nested: bool = True
    run: dict[str, Any] | None = None

    def plan(self, save_id: str, world_size: int, bases: Iterable[str], nonfinite: Set[str] | None = None) -> FilePlan:
        """`nonfinite` has the paths in the ranks' files that hold NaN or inf, if those were noted."""
        cells, described, virtuals = _unpacked(self.packed_tensors)
        record = Record(CHUNKS_PATH, "int64", (len(cells) // 8,))
        record.cut_into_blocks()
        shards = {"save": save_id, "world_size": world_size, "nested": self.nested, **described}
        if bases := sorted(bases):
            shards["bases"] = bases
        spec = Spec(self.tree, [record], self.metadata, self.checksums, shards, run=self.run)
        spec.nonfinite = None if nonfinite is None else self._whole_paths(nonfinite)
        return FilePlan(spec, {0: BytesPayload(cells)}, virtuals=virtuals)

    def _whole_paths(self, in_ranks: Set[str]) -> list[str]:
        tensors = pickle.loads(self.packed_tensors) if in_ranks else []
        wholes = {chunk: record.path for record, _, chunks in tensors for chunk in chunks}
        # The others are in values that a rank keeps for itself, which are named for their paths.
        return sorted({wholes.get(path) or re.sub(r"^values/(\d+@)?", "", unquote(path)) for path in in_ranks})


def packed(tensors: Sequence[ShardedTensor]) -> bytes:
    plain = [(tensor.record, tensor.table(), [chunk.path for chunk in tensor.chunks]) for tensor in tensors]
    return pickle.dumps(plain, pickle.HIGHEST_PROTOCOL)


@functools.lru_cache(maxsize=2)
@collector_paused
def _unpacked(packed_tensors: bytes) -> tuple[bytes, dict[str, Any], list[Virtual]]:
    """Return the table of chunks, the spec's members that describe the tensors, and their virtual datasets."""
    tensors = pickle.loads(packed_tensors)
    cells = np.concatenate([np.empty(0, np.int64), *(table.reshape(-1) for _, table, _ in tensors)])
    described = {
        "tensors": [record.to_json() for record, _, _ in tensors],
        "chunk_counts": [len(table) for _, table, _ in tensors],
    }
    return cells.tobytes(), described, virtual_datasets(tensors, PLACEHOLDER_SAVE)


# The commit of a sharded save: rank 0 writes the index once every rank's file is in place.
#
# A rank's file is its vote, as it gets its name only when it is whole and right. So the folder alone tells rank 0's
# helper when to commit, even if every trainer has died.


# A network mount may take this long to show a file that another host has reported as written.
LAG_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class WriteIndex(Commit):
    folder: Place
    save_id: str
    rank: int
    world_size: int
    index: ShardIndex | None  # only on rank 0
    timeout_seconds: float = 0.0  # for ranks that cannot be asked
    sees_all_files: bool = True  # otherwise each host has a disk of its own, and only the reports count
    older_files: Sequence[str] = ()

    def prepared(self) -> "WriteIndex":
        if self.rank:
            return self
        older = [name for name in files_of_saves(self.folder) if self.save_id not in name]
        return dataclasses.replace(self, older_files=older)

    def rights(self) -> Rights | None:
        return self.folder.child(INDEX_NAME).rights()

    def carry_out(self, written: Written, save: SavePlan, control: Control, write: WriteOutput) -> Written:
        if self.index is None:
            return written
        deadline = time.monotonic() + self.timeout_seconds * control.outlives_trainer
        reports, dedup_source = control.gather(written), save.dedup_source
        written = _with_totals(written, reports)
        bases = set[str]().union(*(report.bases for report in reports or ()))
        nonfinite = set[str]().union(*(report.nonfinite for report in reports or ()))
        if self.sees_all_files:
            deadline = deadline if reports is None else time.monotonic() + LAG_SECONDS
            self.wait_for_ranks(deadline, control.check_before_commit)
        elif reports is None:
            raise CheckpointError(f"{self.folder.name} was not saved: a rank died, and its files are on another host.")
        if reports is None and (dedup_source is not None or self.index.run is not None):
            for spec in (read_spec(self.folder.child(name), tolerant=True) for name in self._rank_files()):
                bases |= spec.bases()
                nonfinite |= spec.nonfinite_paths() | {UNKNOWN}.intersection(spec.nonfinite or "")
            lost = [name for name in sorted(bases) if dedup_source and not dedup_source.folder.child(name).exists()]
            if lost:
                raise CheckpointError(f"{self.folder.name} was not saved: {listed(lost, 3)} was removed. Save again.")
        older = self.older_files
        if control.is_orphan:  # a restarted job may be writing here, so only the files of the replaced index can go
            replaced = committed_save(self.folder)
            older = [name for name in older if replaced is not None and replaced in name]
        plan = self.index.plan(self.save_id, self.world_size, bases, None if self.index.run is None else nonfinite)
        nbytes = write(Output(self.folder.child(INDEX_NAME), plan)).nbytes
        remove_uncommitted(self.folder, older)
        return written._replace(nbytes=written.nbytes + nbytes)

    def skip(self, written: Written, control: Control) -> Written:
        return written if self.index is None else _with_totals(written, control.gather(written))

    def _rank_files(self) -> list[str]:
        return [rank_file_name(self.save_id, rank) for rank in range(self.world_size)]

    def wait_for_ranks(self, deadline: float, check: Callable[[], None]) -> None:
        for tries in polling(deadline, 0.01, _LONGEST_PAUSE_SECONDS):
            if tries:
                check()
            names = self.folder.entries()
            if failed := [name for name in names if self.save_id in name and FAILURE_MARKER.fullmatch(name)]:
                raise CheckpointError(
                    f"{self.folder.name} was not saved: a rank died or failed, and left {listed(failed, 3)}."
                )
            # A listing can lag, as an NFS client keeps it for a while. A look-up by name goes to the server.
            unlisted = (name for name in self._rank_files() if name not in names)
            if not (absent := list(dropwhile(lambda name: self.folder.child(name).exists(), unlisted))):
                return
        raise CheckpointError(
            f"{self.folder.name} was not committed: rank 0 cannot see {listed(absent, 3)}. "
            "Save to a folder that all ranks share, and that no other job writes to."
        )

    def abandon(self, is_agreed: bool) -> None:
        if self.rank == 0:  # nobody else could commit
            with suppress(OSError):
                remove_uncommitted(self.folder, [name for name in files_of_saves(self.folder) if self.save_id in name])
        elif is_agreed:
            remove_uncommitted(self.folder, [rank_file_name(self.save_id, self.rank)])
        else:  # rank 0 may be waiting, or may even be committing, so this rank's file stays
            with suppress(OSError):
                write_small_file(self.folder.child(failure_marker_name(self.save_id, self.rank)), b"\n", fsync=False)


def _with_totals(own: Written, reports: list[Written] | None) -> Written:
    of_all = reports or [own]
    return own._replace(nbytes=sum(one.nbytes for one in of_all), reused_bytes=sum(one.reused_bytes for one in of_all))


def _save_of_index(folder: Place) -> str | None:
    return (read_spec(folder.child(INDEX_NAME), tolerant=True).shards or {}).get("save")


def committed_save(folder: Place) -> str | None:
    """Return the id of the save that the folder's index stands for, or None if there is no index or it is damaged."""
    try:
        return _save_of_index(folder)
    except (FileNotFoundError, CorruptCheckpointError):
        return None


def files_of_saves(folder: Place) -> list[str]:
    return [name for name in folder.entries() if RANK_FILE.fullmatch(name) or FAILURE_MARKER.fullmatch(name)]


def remove_uncommitted(folder: Place, names: Sequence[str]) -> None:
    """Remove those of these files that the index does not name. If it cannot be read, they all stay."""
    try:
        has_index = bool(names) and folder.child(INDEX_NAME).exists()
        current = _save_of_index(folder) if has_index else None
        folder.remove_files([name for name in names if current is None or current not in name])
        folder.remove_abandoned(OWN_FILES)
    except (OSError, CheckpointError) as error:  # a failure here must not fail a save
        logger.warning("%s: could not remove %s: %s", folder.name, listed(names, 3), error)


# The commit of a folder that is made under another name, and counts as a checkpoint only when whole.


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
