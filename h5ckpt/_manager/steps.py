"""The steps in a run's folder: files, or sharded folders."""

import re
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from h5ckpt._errors import CheckpointError
from h5ckpt._format.shards import INDEX_NAME, OWN_FILES
from h5ckpt._io.locations import Place
from h5ckpt._load.info import decode_plain
from h5ckpt._stores.opening import open_native

_STEP_FILE = re.compile(r"step-(0|[1-9][0-9]*)\.h5")
_STEP_FOLDER = re.compile(r"step-(0|[1-9][0-9]*)")


class StepFolder:
    def __init__(self, place: Place) -> None:
        self.place = place

    def new_step(self, step: int, sharded: bool) -> Place:
        return self.place.child(f"step-{step}" if sharded else f"step-{step}.h5")

    def _folders(self, entries: Mapping[str, int | None]) -> dict[int, Place]:
        matches = (_STEP_FOLDER.fullmatch(name) for name, size in entries.items() if size is None)
        return {int(match[1]): self.place.child(match[0]) for match in matches if match}

    def committed(self, prefer_sharded: bool) -> dict[int, tuple[Place, bool]]:
        """Give each step's place, and whether it is sharded, in order."""
        entries = self.place.entries()
        matches = (_STEP_FILE.fullmatch(name) for name, size in entries.items() if size is not None)
        files = {int(match[1]): (self.place.child(match[0]), False) for match in matches if match}
        folders = {step: (at, True) for step, at in self._folders(entries).items() if at.child(INDEX_NAME).exists()}
        return dict(sorted(({**files, **folders} if prefer_sharded else {**folders, **files}).items()))

    def metrics(self, place: Place, sharded: bool) -> Mapping[str, Any] | None:
        """Give a step's metrics, or None if it is not a readable checkpoint of ours."""
        try:
            with closing((place.child(INDEX_NAME) if sharded else place).open()) as source:
                checkpoint = open_native(source, verify=True)
                if checkpoint is None:
                    return None
                with closing(checkpoint.store):
                    metadata = decode_plain(checkpoint.manifest.metadata, place.name)
        except (CheckpointError, OSError):
            return None
        metrics = metadata.get("metrics") if isinstance(metadata, dict) else None
        return metrics if isinstance(metrics, dict) else {}

    def remove(self, place: Place, sharded: bool) -> None:
        if sharded:
            place.child(INDEX_NAME).remove()  # first, so that a half-removed step is no step
            place.remove_abandoned(OWN_FILES)
            for name in place.entries():
                if OWN_FILES.fullmatch(name):
                    place.child(name).remove()
        place.remove()

    def remove_abandoned(self, before: int | None = None) -> None:
        """Remove the temporary files of dead writers, and sharded saves before a step that never committed."""
        self.place.remove_abandoned(_STEP_FILE)
        for step, folder in self._folders(self.place.entries()).items():
            if before is not None and step < before and not folder.child(INDEX_NAME).exists():
                self.remove(folder, sharded=True)
            else:
                folder.remove_abandoned(OWN_FILES)
