"""The numbered checkpoint folders of Transformers and Accelerate, as the steps of a run. Imports neither."""

import json
import math
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from h5ckpt._format.shards import INDEX_NAME
from h5ckpt._read.folders import (
    LAYOUTS,
    OPTIMIZER_FILES,
    TRAINER,
    ZERO_FILES,
    below,
    files_in,
    layout_of,
    matching,
    require_whole,
    trainer_state_in,
)
from h5ckpt._runs.steps import Contents, ShardedStep, Stamp, Step, is_link
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place, read_small_file, write_small_file

TRAINER_FOLDER, ACCELERATE_FOLDER = re.compile(r"checkpoint-(\d+)"), re.compile(r"checkpoint_(\d+)")
# In a Trainer's folder, once its run has a durable directory or a rollback: its place in the history of the run.
STAMP_FILE = ".h5ckpt-step"
# The metric that is highest for the checkpoint that a Trainer holds to be its best, and NaN for those that never were.
BEST = "best_step"


class FrameworkStep(Step):
    """A folder in any layout, with whatever else was put in it."""

    is_folder = True

    @property
    def commit_file(self) -> Place:
        return self.place.child((layout_of(self.place.entries()) or TRAINER).commit_file)

    def _optimizer_files(self, names: Collection[str]) -> Iterator[Step]:
        """Return those that note NaN and inf. Of ZeRO's, the first rank's stands for all, as they share gradients."""
        paths = matching(names, OPTIMIZER_FILES) or sorted(matching(files_in(self.place), [ZERO_FILES]))[:1]
        return filter(Step.seal, (Step(self.number, below(self.place, path)) for path in paths))

    def finiteness(self, paths: Collection[str] | None) -> dict[str, bool]:
        """Optimizer state without a note counts as finite: stock code saved it, or it came later, or was renamed."""
        nonfinite = self.contents().nonfinite
        assumed = {path: path not in nonfinite for path in paths or () if "optim" in path.partition("/")[0]}
        if self.place.child(INDEX_NAME).exists():
            return assumed | ShardedStep(self.number, self.place).finiteness(paths)
        return assumed

    def contents(self) -> Contents:
        """Stock weights have no notes, so there the optimizer's state shows whether the run has diverged."""
        if INDEX_NAME in (entries := self.place.entries()):
            own = ShardedStep(self.number, self.place).contents()
        else:
            files = self._optimizer_files(entries)
            paths = (f"{file.place.basename}/{path}" for file in files for path in file.contents().nonfinite)
            own = Contents({}, nonfinite=frozenset(paths))
        names = sorted(name for name, size in entries.items() if size is not None and not name.startswith("."))
        return Contents({}, tuple(names), own.shared_files, self.stamp(), own.nonfinite, is_noted=True)

    def stamp(self) -> Stamp | None:
        return None

    def check_whole(self, contents: Contents) -> None:
        require_whole(self.place)
        if self.place.child(INDEX_NAME).exists():
            (sharded := ShardedStep(self.number, self.place)).check_whole(sharded.contents())

    def remove(self, fsync: bool) -> int:
        if is_link(self.place):  # its files may be another run's
            self.place.remove()
            return 0
        sizes = files_in(self.place)
        for layout in LAYOUTS:  # first, so that a half-removed checkpoint is none
            if layout.commit_file in sizes:
                self.place.child(layout.commit_file).remove()
        if isinstance(self.place, LocalPath):
            if fsync:
                self.place.sync_folder()
            shutil.rmtree(self.place.path)
        else:
            for name in sorted(sizes, reverse=True):  # the stamp last, as it shows the rest to be ours
                below(self.place, name).remove()
            self.place.remove()
        return sum(sizes.values())


class TrainerStep(FrameworkStep):
    @property
    def commit_file(self) -> Place:
        return self.place.child(TRAINER.commit_file)

    @property
    def marks(self) -> list[Place]:
        """One stands while the step is saved in place. It is beside the folder, so that no copy of that gets it.

        `push_to_hub` leaves out names that start with "_". Earlier releases used the other.
        """
        return [self.place.parent().child(f"{start}h5ckpt-unfinished-{self.number}") for start in "_."]

    def is_committed(self) -> bool:
        is_marked = isinstance(self.place, LocalPath) and any(mark.exists() for mark in self.marks)
        return self.commit_file.exists() and not is_marked

    def state(self) -> dict[str, Any]:
        return trainer_state_in(self.place)

    def contents(self) -> Contents:
        state, metrics = self.state(), dict[str, Any]()
        for entry in state.get("log_history") or ():
            if entry.get("step") == self.number:
                metrics.update((name, value) for name, value in entry.items() if name != "step")
        metrics[BEST] = self.number if best_step_in(state) == self.number else math.nan
        return super().contents()._replace(metadata={"metrics": metrics})

    def stamp(self) -> Stamp | None:
        with suppress(FileNotFoundError, ValueError):
            return Stamp.from_json(json.loads(read_small_file(self.place.child(STAMP_FILE))))
        return None

    def write_stamp(self, stamp: Stamp, fsync: bool) -> None:
        write_small_file(self.place.child(STAMP_FILE), json.dumps(stamp._asdict()).encode(), fsync)

    def discard_unfinished(self) -> None:
        """Only a copy that was cut short has a stamp and no commit file."""
        if STAMP_FILE in (names := self.place.entries()) and TRAINER.commit_file not in names:
            self.remove(fsync=False)


def best_step_in(state: Mapping[str, Any]) -> int | None:
    found = re.search(r"checkpoint-(\d+)/?$", str(state.get("best_model_checkpoint")))
    return int(found[1]) if found else None


def trainer_step(run: Place, number: int) -> TrainerStep:
    return TrainerStep(number, run.child(f"checkpoint-{number}"))


def trainer_naming(run: Place, name: str, is_folder: bool) -> Step | None:
    match = TRAINER_FOLDER.fullmatch(name)
    return TrainerStep(int(match[1]), run.child(name)) if match and is_folder else None


def accelerate_naming(run: Place, name: str, is_folder: bool) -> Step | None:
    match = ACCELERATE_FOLDER.fullmatch(name)
    return FrameworkStep(int(match[1]), run.child(name)) if match and is_folder else None
