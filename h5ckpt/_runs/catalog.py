"""What has been read of a run's steps, so that pruning need not open each of them at every save."""

from collections.abc import Hashable
from dataclasses import dataclass

from h5ckpt._errors import CheckpointError, logger
from h5ckpt._runs.steps import PASSING_ERRORS, Contents, Step


@dataclass
class _Entry:
    version: Hashable
    contents: Contents | None  # None for a step that is gone or damaged
    is_whole: bool = True  # as far as is known
    checked_with: Hashable = None  # the state of its other files when `is_whole` was found out


class Catalog:
    """Remembers only what is certain. If a step cannot be read just now, each method raises and notes nothing."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._failed_loads: dict[int, Hashable] = {}  # the versions in which a load has met damage

    def note_commit(self, step: Step, contents: Contents | None) -> None:
        """Pass the contents if they are known without reading them."""
        self.forget(step.number)
        entry = _Entry(step.version(), contents or step.contents())
        entry.checked_with = _state_of_other_files(step, entry)
        entry.is_whole = None not in entry.checked_with
        self._entries[step.number] = entry

    def note_damage(self, step: Step, version: Hashable) -> None:
        self._failed_loads[step.number] = version

    def has_failed_to_load(self, number: int) -> bool:
        return number in self._failed_loads

    def forget(self, number: int) -> None:
        self._entries.pop(number, None)
        self._failed_loads.pop(number, None)

    def contents(self, step: Step) -> Contents | None:
        """Give what was last read of a step, or None if it is not sound."""
        entry = self._entries.get(step.number) or self._read(step, step.version())
        return entry.contents if entry.is_whole and step.number not in self._failed_loads else None

    def refresh(self, step: Step, with_other_files: bool) -> None:
        """Look at the storage again, as anybody may have replaced or removed a file."""
        version, entry = step.version(), self._entries.get(step.number)
        if entry is None or entry.version != version:
            entry = self._read(step, version)
        if entry.contents is None or not with_other_files:
            return
        if (state := _state_of_other_files(step, entry)) != entry.checked_with:
            try:
                step.check_whole(entry.contents)
            except PASSING_ERRORS:
                raise
            except CheckpointError as error:
                logger.warning("Step %d is not whole, so it is neither counted nor pruned: %s", step.number, error)
                entry.is_whole = False
            else:
                entry.is_whole = True
            entry.checked_with = state

    def _read(self, step: Step, version: Hashable) -> _Entry:
        try:
            contents = None if version is None else step.contents()
        except PASSING_ERRORS:
            raise
        except CheckpointError:
            contents = None
        if self._failed_loads.get(step.number) != version:
            self._failed_loads.pop(step.number, None)
        entry = self._entries[step.number] = _Entry(version, contents)
        return entry


def _state_of_other_files(step: Step, entry: _Entry) -> tuple[Hashable, ...]:
    """Give the size of each rank file and the version of each shared file, or None for one that is missing."""
    assert entry.contents is not None
    sizes = step.commit_file.parent().entries() if entry.contents.rank_files else {}
    return *map(sizes.get, entry.contents.rank_files), *(file.version() for file in step.shared_files(entry.contents))
