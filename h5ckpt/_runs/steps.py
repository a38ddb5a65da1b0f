"""One step of a run, a file or a sharded folder, and how steps are named. Does not import torch.

Everything here raises `OSError` for what cannot be read just now, and `CheckpointError` for what is damaged.
"""

import itertools
import os
import re
import secrets
import stat
import time
from bisect import bisect_left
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
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place, is_plain_name
from h5ckpt._storage.records import RecordStore
from h5ckpt._storage.sources import FileReplaced, damage_ignored

# The order in which a run's steps were saved, which a rollback makes differ from that of their numbers.


class Stamp(NamedTuple):
    """What a step records of its run. Steps of earlier releases, and those made by hand, have none."""

    id: str  # empty if its job could not read the run's history; it then belongs to the run that it lies in
    serial: int  # the time of the save in microseconds, or more than the last serial if the clock went back
    # The step that each rollback went back to, and the next serial. Higher steps with lower serials are abandoned.
    rollbacks: tuple[tuple[int, int], ...] = ()
    left_behind: tuple[int, ...] = ()  # the abandoned steps that have no stamp

    @classmethod
    def from_json(cls, member: Any) -> "Stamp | None":
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            rollbacks = tuple((int(number), int(serial)) for number, serial in member["rollbacks"])
            return cls(str(member["id"]), int(member["serial"]), rollbacks, tuple(map(int, member["left_behind"])))
        return None

    def shares_run_with(self, other: "Stamp") -> bool:
        return not self.id or other.id in ("", self.id)

    def abandons(self, number: int, other: "Stamp | None") -> bool:
        if other is None:
            return number in self.left_behind
        return self.shares_run_with(other) and any(
            to < number and other.serial < serial for to, serial in self.rollbacks
        )


def is_later(stamp: Stamp | None, other: Stamp | None) -> bool:
    """Compare two saves of one step. One without a stamp may have been edited by hand, and so is never the earlier."""
    return stamp is not None and other is not None and stamp.shares_run_with(other) and stamp.serial > other.serial


def last_of(stamps: Mapping[int, Stamp | None]) -> Stamp | None:
    """Return the latest stamp, with what its job may not have known of the run."""
    found = sorted(filter(None, stamps.values()), key=lambda stamp: stamp.serial)
    if not found:
        return None
    last = found[-1]._replace(id=next((stamp.id for stamp in reversed(found) if stamp.id), ""))
    own = [stamp for stamp in found if stamp.shares_run_with(last)]
    rollbacks: list[tuple[int, int]] = []
    for back_to, serial in sorted({one for stamp in own for one in stamp.rollbacks}, key=lambda one: one[1]):
        rollbacks = [*(earlier for earlier in rollbacks if earlier[0] < back_to), (back_to, serial)]
    left_behind = {number for stamp in own for number in stamp.left_behind}
    return last._replace(rollbacks=tuple(rollbacks), left_behind=tuple(sorted(left_behind)))


def abandoned_among(stamps: Mapping[int, Stamp | None]) -> set[int]:
    """Return the steps that a rollback has left behind. The highest of the others is the one that was saved last."""
    if (last := last_of(stamps)) is None:
        return set()
    abandoned = {number for number, stamp in stamps.items() if stamp is None and last.abandons(number, None)}
    for run_id in {stamp.id or last.id for stamp in stamps.values() if stamp}:
        own = {number: stamp for number, stamp in stamps.items() if stamp and (stamp.id or last.id) == run_id}
        saves = sorted({save for number, stamp in own.items() for save in ((number, stamp.serial), *stamp.rollbacks)})
        numbers, latest = [number for number, _ in saves], [0, *itertools.accumulate((at for _, at in saves), max)]
        abandoned.update(number for number, stamp in own.items() if latest[bisect_left(numbers, number)] > stamp.serial)
    return abandoned


class Stamper:
    """Stamps the saves of one job."""

    def __init__(
        self, stamps: Mapping[int, Stamp | None], pending: Mapping[int, Stamp], is_complete: bool = True
    ) -> None:
        """A `pending` save may yet fail, so the stamp that it would replace counts too."""
        self._unstamped = {number for number, stamp in stamps.items() if stamp is None}
        last = last_of(dict(enumerate([*stamps.values(), *pending.values()]))) or Stamp("", 0)
        stamps, self.is_complete = {**stamps, **pending}, is_complete
        self._last = last._replace(id=last.id or secrets.token_hex(6) if is_complete else "")
        self._has_stamps = any(stamps.values())
        self._highest = max(stamps.keys() - abandoned_among(stamps), default=-1)

    def is_needed_for(self, number: int) -> bool:
        """Return whether the numbers alone would no longer tell the order of the saves."""
        self._has_stamps = self._has_stamps or number < self._highest
        return self._has_stamps

    def next(self, number: int, resumed: int | None = None) -> Stamp:
        """`resumed` is the step that the job has gone back to, if that is known."""
        # The clock orders the saves of jobs that could not see each other's, as when the store was down.
        serial = max(self._last.serial + 1, time.time_ns() // 1000)
        rollbacks, left_behind = self._last.rollbacks, set(self._last.left_behind) & self._unstamped
        back_to = number if resumed is None else min(number, resumed)
        if back_to < self._highest or not self.is_complete:  # there may be higher steps that it has not seen
            rollbacks = *(earlier for earlier in rollbacks if earlier[0] < back_to), (back_to, serial)
            left_behind.update(old for old in self._unstamped if old > back_to)
        self._highest = number
        self._last = Stamp(self._last.id, serial, rollbacks, tuple(sorted(left_behind)))
        return self._last


STEP_NAME = re.compile(r"step-(?P<number>0|[1-9][0-9]*)(?P<suffix>\.h5)?")
LEASE_FILE = ".h5ckpt-job"  # shows that a job is saving in the run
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
