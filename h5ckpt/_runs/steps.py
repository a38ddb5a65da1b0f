"""One step of a run, a file or a sharded folder, and how steps are named. Does not import torch.

Everything here raises `OSError` for what cannot be read just now, and `CheckpointError` for what is damaged.
"""

import os
import re
import stat
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from h5ckpt._errors import CorruptCheckpointError, listed, malformed
from h5ckpt._format.blocks import checksum
from h5ckpt._format.dtypes import MAY_NOT_BE_FINITE, is_finite
from h5ckpt._format.shards import INDEX_NAME, OWN_FILES, rank_file_name, save_and_world_size
from h5ckpt._format.spec import MAX_SPEC_BYTES, Seal, Spec, parse_run
from h5ckpt._load.arrays import decode_plain
from h5ckpt._load.opening import open_checkpoint
from h5ckpt._read.bases import attach_bases, open_base
from h5ckpt._read.sharded import EVERY_RANK
from h5ckpt._read.validation import read_spec, seal_of
from h5ckpt._runs.history import Stamp
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place, is_plain_name
from h5ckpt._storage.records import RecordStore
from h5ckpt._storage.sources import FileReplaced, damage_ignored

STEP_NAME = re.compile(r"step-(?P<number>0|[1-9][0-9]*)(?P<suffix>\.h5)?")
# Catch these before `CheckpointError`: they say nothing about the state of a file.
TRANSIENT_ERRORS = (OSError, FileReplaced)

Metrics = Mapping[str, Any]


class Contents(NamedTuple):
    """What the commit file of a step says."""

    metadata: Mapping[str, Any]
    rank_files: tuple[str, ...] = ()  # names in the step's own folder
    shared_files: tuple[str, ...] = ()  # names in the run's folder
    stamp: Stamp | None = None
    nonfinite: frozenset[str] = frozenset()  # the paths of the tensors that are noted to hold NaN or inf
    is_noted: bool = False  # whether all the others are known to be finite

    @property
    def metrics(self) -> dict[str, Any] | None:
        """None if the file was saved again without its metadata."""
        metrics = self.metadata.get("metrics")
        return metrics if isinstance(metrics, dict) else None


@dataclass(frozen=True, eq=False)
class Step:
    """A step that is one file."""

    number: int
    place: Place
    is_folder: ClassVar[bool] = False

    @property
    def commit_file(self) -> Place:
        """The file that is written last, and whose presence makes this a step."""
        return self.place

    def is_committed(self) -> bool:
        return self.commit_file.exists()

    def contents(self) -> Contents:
        spec = read_spec(self.commit_file)
        metadata = decode_plain(spec.metadata, self.place.name)
        with malformed(self.commit_file.name, "the index"):
            shared_files = tuple(sorted(filter(is_plain_name, spec.bases())))
            fields = _rank_files(spec), shared_files, Stamp.from_json(spec.run), spec.nonfinite_paths(), spec.is_noted
            return Contents(metadata if isinstance(metadata, dict) else {}, *fields)

    def seal(self) -> Seal | None:
        with closing(self.commit_file.open()) as source:
            return seal_of(source)

    def stamp(self) -> Stamp | None:
        """Quicker than `contents`. A step that is damaged has none."""
        with closing(self.commit_file.open()) as source, damage_ignored():
            if (seal := seal_of(source)) is not None and seal.spec_size <= MAX_SPEC_BYTES:
                raw = source.read(seal.spec_offset, seal.spec_size)
                if checksum(raw) == seal.spec_checksum:
                    return Stamp.from_json(parse_run(raw, source.name))
            return Stamp.from_json(read_spec(self.commit_file, tolerant=True).run)
        return None

    def finiteness(self, paths: Collection[str] | None) -> dict[str, bool]:
        """Return whether each of these tensors, or of all, is finite. They are read only if the step has no notes."""
        spec = read_spec(self.commit_file, tolerant=True)
        if spec.is_noted:
            nonfinite, records = spec.nonfinite_paths(), spec.whole_records()
            return {own.path: own.path not in nonfinite for own in records if paths is None or own.path in paths}
        with closing(open_checkpoint(self.place, viewer=EVERY_RANK).store) as store:
            wanted = {index: own for index, own in enumerate(store.records) if paths is None or own.path in paths}
            return {own.path: _is_all_finite(store, index) for index, own in wanted.items()}

    def own_files(self, contents: Contents) -> list[Place]:
        """Return the files that belong to this step alone, with the commit file last."""
        return [*map(self.commit_file.parent().child, contents.rank_files), self.commit_file]

    def shared_files(self, contents: Contents) -> list[Place]:
        return list(map(self.place.parent().child, contents.shared_files))

    def version(self) -> Hashable:
        """Return a value that changes when the step is saved again, or None if it is gone."""
        return self.commit_file.version()

    def check_whole(self, contents: Contents) -> None:
        """Raise unless each file that the step needs is there, and is the right one. This reads no tensor."""
        if not contents.rank_files and not contents.shared_files:
            return
        for file in self.own_files(contents)[:-1] or [self.place]:
            try:
                checkpoint = open_base(file)
            except FileNotFoundError as error:
                raise CorruptCheckpointError(f"{self.place.name} lacks {file.basename}.") from error
            with closing(checkpoint.store) as store:
                attach_bases(checkpoint, file, verify=True, tolerant=False)
                if lost := [store.records[index].path for index in store.faults]:
                    raise CorruptCheckpointError(f"{file.name} was cut short or edited, which loses {listed(lost, 5)}.")

    def remove(self, fsync: bool) -> int:
        """Return the number of bytes that this frees."""
        nbytes = _size_of(self.place)
        self.place.remove()
        return nbytes

    def remove_leftovers(self) -> None:
        """Remove the temporary files of dead writers inside this step."""

    def discard_unfinished(self) -> None:
        """Remove what a save that was never committed has left."""


class ShardedStep(Step):
    is_folder = True

    @property
    def commit_file(self) -> Place:
        return self.place.child(INDEX_NAME)

    def remove(self, fsync: bool) -> int:
        if is_link(self.place):  # its files may be another run's
            self.place.remove()
            return 0
        sizes = self.place.entries()
        self.commit_file.remove()  # first, so that a half-removed step is no step
        if fsync:
            self.place.sync_folder()
        self.remove_leftovers()
        self._remove_rank_files(sizes)
        return sum(size or 0 for name, size in sizes.items() if OWN_FILES.fullmatch(name))

    def remove_leftovers(self) -> None:
        self.place.remove_abandoned(OWN_FILES)

    def discard_unfinished(self) -> None:
        entries = self.place.entries()
        if INDEX_NAME not in entries and not any(map(is_temporary, entries)) and not is_link(self.place):
            self._remove_rank_files(entries)

    def _remove_rank_files(self, entries: Mapping[str, int | None]) -> None:
        self.place.remove_files(list(filter(OWN_FILES.fullmatch, entries.keys() - {INDEX_NAME})))
        self.place.remove()


# Gives the step that an entry of a run's folder is, from the run's folder, the entry's name and whether it is a folder.
Naming = Callable[[Place, str, bool], Step | None]


def manager_naming(run: Place, name: str, is_folder: bool) -> Step | None:
    """`step-7.h5` is a file, and `step-7` is a folder."""
    if (match := STEP_NAME.fullmatch(name)) is None or bool(match["suffix"]) == is_folder:
        return None
    return named_step(run, int(match["number"]), is_folder)


def named_step(run: Place, number: int, sharded: bool) -> Step:
    if sharded:
        return ShardedStep(number, run.child(f"step-{number}"))
    return Step(number, run.child(f"step-{number}.h5"))


def is_temporary(name: str) -> bool:
    return name.endswith(".h5ckpt-tmp")


def is_link(place: Place) -> bool:
    with suppress(FileNotFoundError):
        return isinstance(place, LocalPath) and stat.S_ISLNK(os.lstat(place.path).st_mode)
    return False


def _rank_files(spec: Spec) -> tuple[str, ...]:
    if spec.shards is None:
        return ()
    save_id, world_size = save_and_world_size(spec.shards)
    return tuple(rank_file_name(save_id, rank) for rank in range(world_size))


def _is_all_finite(store: RecordStore, index: int) -> bool:
    dtype = store.records[index].dtype
    return dtype not in MAY_NOT_BE_FINITE or all(is_finite(dtype, raw) for raw in store.stream(index))


def _size_of(file: Place) -> int:
    try:
        with closing(file.open()) as source:
            return source.size
    except FileNotFoundError:
        return 0
