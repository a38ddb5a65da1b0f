"""The folder of one run: which steps it holds, and which of them go. Does not import torch."""

import re
import time
from bisect import bisect_left
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from h5ckpt._errors import CheckpointError, listed, logger, size_text, warn
from h5ckpt._format.shards import SHARED_FILE
from h5ckpt._runs.pool import EARLIER_STEPS_TRIED, SharedPool
from h5ckpt._runs.retention import KEEP_ALL, Retention, Verdict
from h5ckpt._runs.steps import (
    LEASE_FILE,
    STEP_NAME,
    TRANSIENT_ERRORS,
    Contents,
    Naming,
    Stamp,
    Step,
    manager_naming,
    named_step,
)
from h5ckpt._save.queue import SaveResult
from h5ckpt._storage.locations import Place
from h5ckpt._storage.sources import damage_ignored
from h5ckpt._write.plan import DedupSource

# What has been read of a run's steps, so that pruning need not open each of them at every save.


@dataclass
class _KnownStep:
    version: Hashable
    contents: Contents | None  # None for a step that is gone or damaged
    is_whole: bool = True  # as far as is known
    checked_with: Hashable = None  # the state of its other files when `is_whole` was found out
    finite: dict[str, bool | None] = field(default_factory=dict)  # of the tensors asked about; None if it lacks one
    is_all_read: bool = False


class Catalog:
    """Remembers only what is certain. If a step cannot be read just now, each method raises and notes nothing."""

    def __init__(self) -> None:
        self._entries: dict[int, _KnownStep] = {}
        self._failed_loads: dict[int, Hashable] = {}  # the versions in which a load has met damage

    def note_commit(self, step: Step, contents: Contents | None) -> None:
        """Pass the contents if they are known without reading them."""
        self.forget(step.number)
        entry = _KnownStep(step.version(), contents or step.contents())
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
        if reads and not entry.contents.is_noted and not entry.is_all_read:
            entry.finite.update(_finiteness(step, None))
            entry.is_all_read = True
        return entry.contents.nonfinite.union(path for path, is_finite in entry.finite.items() if is_finite is False)

    def forget(self, number: int) -> None:
        self._entries.pop(number, None)
        self._failed_loads.pop(number, None)

    def contents(self, step: Step) -> Contents | None:
        """Return what was last read of a step, or None if it is not sound."""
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
            except TRANSIENT_ERRORS:
                raise
            except CheckpointError as error:
                logger.warning("Step %d is not whole, so it is neither counted nor pruned: %s", step.number, error)
                entry.is_whole = False
            else:
                entry.is_whole = True
            entry.checked_with = state

    def _read(self, step: Step, version: Hashable) -> _KnownStep:
        contents = None
        try:
            with damage_ignored():
                contents = None if version is None else step.contents()
        except FileNotFoundError:  # pruned meanwhile
            version = None
        if self._failed_loads.get(step.number) != version:
            self._failed_loads.pop(step.number, None)
        entry = self._entries[step.number] = _KnownStep(version, contents)
        return entry


class Review:
    """The catalog as one pruning sees it. A step that cannot be read just now is like a damaged one, until the next."""

    def __init__(self, catalog: Catalog, steps: Mapping[int, Step]) -> None:
        self._catalog, self._steps = catalog, steps
        self._refreshed: dict[int, bool] = {}  # and whether that included the step's other files
        self.in_doubt: set[int] = set()

    def contents(self, number: int) -> Contents | None:
        if number in self.in_doubt:
            return None
        try:
            found = self._catalog.contents(self._steps[number])
            if found is None and self.look_again([number], []):  # mended, perhaps
                return self.contents(number)
            return found
        except TRANSIENT_ERRORS as error:
            self._doubt(number, error)
            return None

    def look_again(self, kept: Iterable[int], going: Iterable[int]) -> bool:
        """Refresh those that have not been yet, and return whether there were any. Kept steps must be whole, too."""
        wanted = {number: False for number in going if number not in self._refreshed}
        wanted.update({number: True for number in kept if not self._refreshed.get(number)})
        self._refreshed.update(wanted)
        for number, with_other_files in wanted.items():
            try:
                self._catalog.refresh(self._steps[number], with_other_files)
            except TRANSIENT_ERRORS as error:
                self._doubt(number, error)
        return bool(wanted)

    def _doubt(self, number: int, error: Exception) -> None:
        name = self._steps[number].place.name
        logger.warning("%s cannot be read just now, so it is neither counted nor pruned: %s", name, error)
        self.in_doubt.add(number)


def _finiteness(step: Step, paths: Collection[str] | None) -> dict[str, bool]:
    with damage_ignored():  # a damaged step shows nothing
        return step.finiteness(paths)
    return {}


def _state_of_other_files(step: Step, entry: _KnownStep) -> tuple[Hashable, ...]:
    """Return the size of each rank file and the version of each shared file, or None for one that is missing."""
    assert entry.contents is not None
    sizes = step.commit_file.parent().entries() if entry.contents.rank_files else {}
    return *map(sizes.get, entry.contents.rank_files), *(file.version() for file in step.shared_files(entry.contents))


# The folder is listed again after one save for each so many steps in it.
_STEPS_PER_LISTING = 64
_OWN_FILES = re.compile(f"{STEP_NAME.pattern}|{SHARED_FILE.pattern}|{re.escape(LEASE_FILE)}")


class Listing(NamedTuple):
    steps: dict[int, Step]  # those that are committed, in order
    unfinished: dict[int, Step]  # folders without their commit file
    entries: dict[str, int | None]  # as `Place.entries` gives them


class RunFolder:
    """Making one touches nothing. Only one thread at a time may note commits, prune and delete.

    Args:
        prefers_folders: Which to take of a file and a folder with the same number.
        fsync: Whether removals must reach the disk in their order.
    """

    def __init__(
        self,
        place: Place,
        retention: Retention = KEEP_ALL,
        *,
        naming: Naming = manager_naming,
        prefers_folders: bool = False,
        fsync: bool = True,
    ) -> None:
        self.place, self.retention, self.catalog, self._readers_catalog = place, retention, Catalog(), Catalog()
        self.pool = SharedPool(place, fsync)
        self._naming, self._prefers_folders, self._fsync = naming, prefers_folders, fsync
        # In order, as of the last listing and commit. Other threads read it, so it is replaced rather than changed.
        self.known: dict[int, Step] = {}
        self._undecided: set[int] = set()  # all but the old milestones, which stay whatever comes later
        self._pins: list[Step] = []
        self._announced: set[int] = set()
        self._emptied: set[int] = set()  # pruned folders, which some stores go on listing
        self._saves_since_listing = 0

    def listing(self, trusted: Mapping[int, Step] | None = None) -> Listing:
        """The folders among `trusted` are taken to be committed still, which saves a request for each."""
        entries, trusted = self.place.entries(), trusted or {}
        found = filter(None, (self._naming(self.place, name, size is None) for name, size in entries.items()))
        steps, unfinished = {}, {}
        for step in sorted(found, key=lambda step: (step.number, step.is_folder == self._prefers_folders)):
            if trusted and step.is_folder and step.number in self._emptied:
                continue
            if not step.is_folder or type(trusted.get(step.number)) is type(step) or step.is_committed():
                steps[step.number] = step
            else:
                unfinished[step.number] = step
        return Listing(steps, unfinished, entries)

    def steps(self) -> dict[int, Step]:
        """Return the committed steps, in order."""
        return self.settled_listing().steps

    def settled_listing(self) -> Listing:
        """A listing made while a trainer commits one step and prunes another can miss both, so doubt an empty one."""
        listing, earlier = self.listing(), None
        while not listing.steps and (earlier is None or earlier.entries.keys() != listing.entries.keys()):
            listing, earlier = self.listing(), listing
        return listing

    def find(self, number: int) -> Step | None:
        """Return one of a manager's steps. If it is there, this takes no listing."""
        steps = (named_step(self.place, number, kind) for kind in (self._prefers_folders, not self._prefers_folders))
        return next((step for step in steps if step.is_committed()), None) or self.steps().get(number)

    def take_over(self) -> None:
        """Learn what is here, and remove the temporary files of dead writers."""
        listing = self._list_again()
        for step in listing.steps.values():
            step.remove_leftovers()

    def _list_again(self) -> Listing:
        listing = self.listing(self.known)
        for number in self.known.keys() - listing.steps.keys():
            self.catalog.forget(number)
        self.known, self._undecided, self._saves_since_listing = listing.steps, set(listing.steps), 0
        self.pool.note_listing(listing.entries)
        self.place.remove_abandoned(_OWN_FILES)
        for step in listing.unfinished.values():
            step.remove_leftovers()
        return listing

    def judge_only(self, steps: Mapping[int, Step]) -> None:
        """Have `expendable` choose among these, in place of a listing."""
        self.known, self._undecided = dict(steps), set(steps)

    def pin(self, step: Step) -> None:
        """Keep a step from being pruned, finished or not, until `unpin`. Any thread may call these."""
        self._pins.append(step)
        self._emptied.discard(step.number)

    def unpin(self, step: Step) -> None:
        self._pins.remove(step)

    def latest_up_to(self, number: int, count: int) -> list[Step]:
        """Return known steps, newest first. In a run that has only later steps, those will do."""
        steps = self.known.values()
        return list(islice((step for step in reversed(steps) if step.number <= number), count)) or [*steps][:count]

    def note_commit(self, step: Step, contents: Contents | None = None, will_judge: bool = True) -> None:
        """Pass the contents if they are known without reading them. A rank that does not prune reads nothing."""
        is_in_order = step.number > next(reversed(self.known), -1)
        known = {**self.known, step.number: step}
        self._emptied.discard(step.number)
        self.known = known if is_in_order else dict(sorted(known.items()))
        self._undecided.update([step.number] if is_in_order else known)
        if self.retention.keeps_all or not will_judge:
            self.catalog.forget(step.number)
            return
        with suppress(OSError, CheckpointError):  # then it is read when it matters
            self.catalog.note_commit(step, contents)

    def catalog_for(self, steps: Mapping[int, Step]) -> Catalog:
        """Return what these steps hold now. They may be copies in another folder, so pruning has its own catalog."""
        for number, version in self.catalog.failed_loads().items():
            if number in steps and steps[number].version() == version:
                self._readers_catalog.note_damage(steps[number], version)
        for step in steps.values():
            self._readers_catalog.refresh(step, with_other_files=False)
        return self._readers_catalog

    def has_diverged(self, number: int, steps: Mapping[int, Step]) -> bool:
        earlier = {own: step for own, step in steps.items() if own <= number}
        return number in self.catalog_for(earlier).diverged_among(earlier.values())

    def prune(self, newest: int, stamp: Stamp | None = None, spared: Collection[int] = ()) -> None:
        """Remove the steps that no rule keeps, and the shared files that no step needs. A failure is only logged.

        Steps after `newest`, those that its stamp abandons, and unreadable or damaged ones neither count nor go.
        """
        try:
            self._saves_since_listing += 1
            lists = self._saves_since_listing * _STEPS_PER_LISTING >= len(self.known)
            if lists:
                for number, step in self._list_again().unfinished.items():
                    if number < newest and not self._is_pinned(number):
                        step.discard_unfinished()
            expendable = (number for number in self.expendable(newest, stamp) if number not in spared)
            self.remove([self.known[number] for number in expendable], "pruned")
        except TRANSIENT_ERRORS as error:
            logger.warning("%s: step %d is saved, but pruning failed: %s", self.place.name, newest, error)
        if not self._saves_since_listing and self.pool.has_files:
            self.collect()

    def keep_only(self, kept: Collection[int], up_to: int) -> None:
        """Remove the steps up to `up_to` that are not in `kept`, which rank 0 chose.

        Folders without their commit file count too, as it may be on another host.
        """
        try:
            listing = self._list_again()
            found = (step for step in (*listing.steps.values(), *listing.unfinished.values()) if step.number <= up_to)
            going = [step for step in found if step.number not in kept and not self._is_pinned(step.number)]
            self.remove(going, "pruned")
        except TRANSIENT_ERRORS as error:
            logger.warning("%s: pruning failed: %s", self.place.name, error)
        if self.pool.has_files:
            self.collect()

    def collect(self) -> None:
        self.pool.collect(being_saved={step.place.basename for step in self._pins[:]})

    def delete(self, steps: Iterable[Step]) -> None:
        """Remove these steps whatever the rules say, and then the shared files that only they needed."""
        self.remove(list(steps), "deleted")
        self.collect()

    def _is_pinned(self, number: int) -> bool:
        return any(step.number == number for step in self._pins[:])

    def remove(self, steps: list[Step], verb: str) -> None:
        began_at, nbytes, gone = time.perf_counter(), 0, set()
        try:
            for step in steps:
                self.catalog.forget(step.number)
                nbytes += step.remove(self._fsync)
                gone.add(step.number)
        finally:
            if gone:
                self.known = {number: step for number, step in self.known.items() if number not in gone}
                self._undecided -= gone
                self._emptied |= gone
                which = "step" + "s" * (len(gone) > 1) + " " + ", ".join(map(str, sorted(gone)))
                seconds = time.perf_counter() - began_at
                logger.info("%s: %s %s, %s, in %.2f s", self.place.name, verb, which, size_text(nbytes), seconds)

    def expendable(self, newest: int, stamp: Stamp | None) -> list[int]:
        """Judge by the catalog, look again at each step that the verdict rests on, and repeat until it stands."""
        if self.retention.keeps_all:
            self._undecided.clear()
            return []
        if stamp is not None and not stamp.id:  # its job does not know which steps are abandoned
            return []
        numbers = sorted(number for number in self._undecided if number <= newest)
        review = Review(self.catalog, self.known)
        known = list(self.known)

        def contents_of(number: int) -> Contents | None:
            found = review.contents(number)
            if found and stamp and stamp.abandons(number, found.stamp):
                return contents_of(number) if review.look_again([], [number]) else None  # it may have been saved over
            return found

        def is_any_in(span: range) -> bool:
            return any(map(contents_of, known[bisect_left(known, span.start) : bisect_left(known, span.stop)]))

        def judge() -> Verdict:
            latest = next(filter(None, map(contents_of, reversed(numbers))), None)
            live = list(filter(contents_of, numbers)) if latest and latest.nonfinite else []
            finite = set(live).difference(self.catalog.diverged_among(map(self.known.__getitem__, live)))
            return self.retention.judge(numbers, contents_of, is_any_in, max(finite, default=None))

        verdict = judge()
        while review.look_again(verdict.kept, verdict.expendable):
            verdict = judge()
        self._undecided.difference_update(set(verdict.old_milestones) - review.in_doubt)
        self._announce_unranked(verdict)
        return [number for number in verdict.expendable if not self._is_pinned(number)]

    def _announce_unranked(self, verdict: Verdict) -> None:
        if news := [number for number in verdict.unranked if number not in self._announced]:
            self._announced.update(news)
            warn(
                f"{listed([self.known[number].place.name for number in news], 5)} has no metrics in its metadata, so "
                "it may be the best step, and is not pruned. If it is not needed, remove it with manager.delete(step)."
            )


# A step that is being saved, and what its run must and must not do meanwhile. Does not import torch.


class PendingStep:
    """Keeps pruning and collection away from a save, from its call until `end`.

    Args:
        ahead: The steps whose saves are pending already, in order.
        tidies: Whether this is the rank that prunes, collects and logs.
    """

    def __init__(self, folder: RunFolder, step: Step, ahead: Sequence[Step], incremental: bool, tidies: bool) -> None:
        self.step, self._folder, self._tidies = step, folder, tidies
        known = frozenset([*folder.known, *(other.number for other in ahead), step.number])
        self.orphan_check = OrphanCheck(step, known, incremental)
        self.dedup_source: DedupSource | None = None
        self.is_committed = False
        if incremental:
            earlier = [*reversed(ahead), *folder.latest_up_to(step.number, EARLIER_STEPS_TRIED)]
            places = {other.number: named_step(folder.place, other.number, step.is_folder).place for other in earlier}
            self.dedup_source = folder.pool.next_dedup_source(places.values(), is_pruned=not folder.retention.keeps_all)
            if step.is_folder:
                folder.pool.begin_save(self.dedup_source)
        folder.pin(step)

    def note_commit(self, contents: Contents, result: SaveResult) -> None:
        """`contents` lack the names of other files."""
        if self.dedup_source is not None:
            self._folder.pool.end_save(self.dedup_source)
        is_one_file = not self.step.is_folder and self.dedup_source is None
        self._folder.note_commit(self.step, contents if is_one_file else None, will_judge=self._tidies)
        if self._tidies:
            log_save(self._folder.place, f"step {self.step.number}", result)
            self._folder.prune(self.step.number, contents.stamp)

    def end(self) -> None:
        self._folder.unpin(self.step)
        if self.dedup_source is not None:
            self._folder.pool.end_save(self.dedup_source)
            if not self.is_committed and self._tidies:  # its shared file may have been committed
                self._folder.collect()


def log_save(run: Place, what: str, result: SaveResult) -> None:
    reused = f" and {size_text(result.reused_bytes)} reused" if result.reused_bytes else ""
    times = result.blocked_seconds, result.staging_seconds, result.writing_seconds, result.syncing_seconds
    line = "%s: saved %s, %s%s; blocked %.2f s, staging %.2f s, writing %.2f s, syncing %.2f s"
    logger.info(line, run.name, what, size_text(result.nbytes), reused, *times)


@dataclass(frozen=True)
class OrphanCheck:
    """Keeps the helper of a dead trainer from committing a step to a run that a restarted job has taken over.

    It goes to the helper with each save, and is called just before the commit if the trainer is dead.
    """

    step: Step
    known: frozenset[int]  # the steps that the trainer had seen or begun
    is_incremental: bool

    def __call__(self) -> None:
        # Under a later step, this one may have been saved again and pruned. Any new step may have come with a
        # collection, which would not have spared the shared files of this one.
        for number in RunFolder(self.step.place.parent()).steps().keys() - self.known:
            if number > self.step.number or self.is_incremental:
                raise CheckpointError(
                    f"{self.step.place.name} is dropped: its process died, and another job has saved step {number}."
                )
