"""What has been read of a run's steps, so that pruning need not open each of them at every save."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from h5ckpt._errors import CheckpointError, logger
from h5ckpt._runs.steps import PASSING_ERRORS, Contents, Step


@dataclass
class _Entry:
    version: Hashable
    contents: Contents | None  # None for a step that is gone or damaged
    is_whole: bool = True  # as far as is known
    checked_with: Hashable = None  # the state of its other files when `is_whole` was found out
    finite: dict[str, bool | None] = field(default_factory=dict)  # of the tensors asked about; None if it lacks one
    is_all_read: bool = False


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

    def failed_loads(self) -> dict[int, Hashable]:
        return self._failed_loads.copy()

    def diverged_among(self, steps: Iterable[Step], reads: bool = False) -> dict[int, list[str]]:
        """Return the tensors of each step that hold NaN or inf, and were finite in an earlier one of these.

        Steps without notes count as finite, unless it `reads` them.
        """
        entries = [(step, self._entries[step.number]) for step in steps if self.contents(step) is not None]
        nonfinite = {step.number: self.nonfinite(step, reads) for step, _ in entries}
        suspects, were_finite, diverged = set[str]().union(*nonfinite.values()), set[str](), {}
        for step, entry in entries:
            if found := nonfinite[step.number] & were_finite:
                diverged[step.number] = sorted(found)
            wanted = suspects - nonfinite[step.number] - were_finite
            if step is not entries[-1][0] and (unknown := wanted - entry.finite.keys()):
                entry.finite.update(dict.fromkeys(unknown) | _finiteness(step, unknown))
            were_finite.update(path for path in wanted if entry.finite.get(path))
        return diverged

    def nonfinite(self, step: Step, reads: bool) -> frozenset[str]:
        if self.contents(step) is None:
            return frozenset()
        entry = self._entries[step.number]
        assert entry.contents is not None
        if reads and not entry.contents.is_noted and not entry.is_all_read and step.is_readable:
            entry.finite.update(_finiteness(step, None))
            entry.is_all_read = True
        return entry.contents.nonfinite.union(path for path, is_finite in entry.finite.items() if is_finite is False)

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
        except FileNotFoundError:  # pruned meanwhile
            contents = version = None
        except PASSING_ERRORS:
            raise
        except CheckpointError:
            contents = None
        if self._failed_loads.get(step.number) != version:
            self._failed_loads.pop(step.number, None)
        entry = self._entries[step.number] = _Entry(version, contents)
        return entry


class Review:
    """The catalog as one pruning sees it. A step that cannot be read just now is like a damaged one, until the next."""

    def __init__(self, catalog: Catalog, steps: Mapping[int, Step]) -> None:
        self._catalog, self._steps = catalog, steps
        self._refreshed: dict[int, bool] = {}  # and whether that included the step's other files
        self.in_doubt: set[int] = set()

    def contents(self, number: int) -> Contents | None:
        if not (step := self._steps[number]).is_readable:
            return Contents({})
        if number in self.in_doubt:
            return None
        try:
            if (found := self._catalog.contents(step)) is None and self.look_again([number], []):  # mended, perhaps
                return self.contents(number)
            return found
        except PASSING_ERRORS as error:
            self._doubt(number, error)
            return None

    def look_again(self, kept: Iterable[int], going: Iterable[int]) -> bool:
        """Refresh those that have not been yet, and tell whether there were any. Kept steps must be whole, too."""
        wanted = {number: False for number in going if number not in self._refreshed}
        wanted.update({number: True for number in kept if not self._refreshed.get(number)})
        self._refreshed.update(wanted)
        for number, with_other_files in wanted.items():
            try:
                if self._steps[number].is_readable:
                    self._catalog.refresh(self._steps[number], with_other_files)
            except PASSING_ERRORS as error:
                self._doubt(number, error)
        return bool(wanted)

    def _doubt(self, number: int, error: Exception) -> None:
        name = self._steps[number].place.name
        logger.warning("%s cannot be read just now, so it is neither counted nor pruned: %s", name, error)
        self.in_doubt.add(number)


def _finiteness(step: Step, paths: Collection[str] | None) -> dict[str, bool]:
    try:
        return step.finiteness(paths)
    except PASSING_ERRORS:
        raise
    except CheckpointError:  # a damaged step shows nothing
        return {}


def _state_of_other_files(step: Step, entry: _Entry) -> tuple[Hashable, ...]:
    """Give the size of each rank file and the version of each shared file, or None for one that is missing."""
    assert entry.contents is not None
    sizes = step.commit_file.parent().entries() if entry.contents.rank_files else {}
    return *map(sizes.get, entry.contents.rank_files), *(file.version() for file in step.shared_files(entry.contents))
