"""The steps in a run's folder: files, or sharded folders."""

import re
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

from h5ckpt._errors import CheckpointError
from h5ckpt._format.shards import INDEX_NAME, OWN_FILES, SHARED_FILE
from h5ckpt._format.spec import Spec
from h5ckpt._io.locations import Place
from h5ckpt._load.arrays import decode_plain
from h5ckpt._stores.opening import open_native

_STEP_FILE = re.compile(r"step-(0|[1-9][0-9]*)\.h5")
_STEP_FOLDER = re.compile(r"step-(0|[1-9][0-9]*)")
_OWN_FILES = re.compile(f"{_STEP_FILE.pattern}|{SHARED_FILE.pattern}")

Metrics = Mapping[str, Any]


class Step(NamedTuple):
    place: Place
    is_sharded: bool

    @property
    def main_file(self) -> Place:
        return self.place.child(INDEX_NAME) if self.is_sharded else self.place

    def spec(self, tolerant: bool = False) -> Spec | None:
        """Give None if it is no checkpoint of ours."""
        with closing(self.main_file.open()) as source:
            checkpoint = open_native(source, verify=True, tolerant=tolerant)
            if checkpoint is not None:
                checkpoint.store.close()
        return None if checkpoint is None else checkpoint.spec

    def metadata(self) -> Mapping[str, Any] | None:
        """Give None if it is not a readable checkpoint of ours."""
        try:
            if (spec := self.spec()) is None:
                return None
            metadata = decode_plain(spec.metadata, self.place.name)
        except (CheckpointError, OSError):
            return None
        return metadata if isinstance(metadata, dict) else {}

    def remove(self) -> None:
        if self.is_sharded:
            self.main_file.remove()  # first, so that a half-removed step is no step
            self.place.remove_abandoned(OWN_FILES)
            for name in self.place.entries():
                if OWN_FILES.fullmatch(name):
                    self.place.child(name).remove()
        self.place.remove()


class Listing(NamedTuple):
    steps: dict[int, Step]  # those that are committed, in order
    unfinished: dict[int, Step]  # folders without an index
    entries: dict[str, int | None]


class StepFolder:
    def __init__(self, place: Place, sharded: bool) -> None:
        self.place, self._sharded = place, sharded

    def new_step(self, number: int) -> Step:
        return Step(self.place.child(f"step-{number}" if self._sharded else f"step-{number}.h5"), self._sharded)

    def listing(self, known: Mapping[int, Step] | None = None) -> Listing:
        """The folders among `known` are taken to be committed still."""
        entries, known = self.place.entries(), known or {}
        files: dict[int, Step] = {}
        folders: dict[int, Step] = {}
        unfinished: dict[int, Step] = {}
        for name, size in entries.items():
            if match := (_STEP_FOLDER if size is None else _STEP_FILE).fullmatch(name):
                number, step = int(match[1]), known.get(int(match[1]))
                if step is not None and step.is_sharded == (size is None):
                    (folders if step.is_sharded else files)[number] = step
                elif size is not None:
                    files[number] = Step(self.place.child(name), False)
                else:
                    step = Step(self.place.child(name), True)
                    (folders if step.main_file.exists() else unfinished)[number] = step
        steps = {**files, **folders} if self._sharded else {**folders, **files}
        return Listing(dict(sorted(steps.items())), unfinished, entries)

    def committed(self) -> dict[int, Step]:
        """A listing made while a trainer commits one step and prunes another can miss both, so doubt an empty one."""
        listing, earlier = self.listing(), None
        while not listing.steps and (earlier is None or earlier.entries.keys() != listing.entries.keys()):
            listing, earlier = self.listing(), listing
        return listing.steps

    def remove_abandoned(self, folders: Mapping[int, Step]) -> None:
        """Remove the temporary files of dead writers, here and in these steps."""
        self.place.remove_abandoned(_OWN_FILES)
        for step in folders.values():
            if step.is_sharded:
                step.place.remove_abandoned(OWN_FILES)
