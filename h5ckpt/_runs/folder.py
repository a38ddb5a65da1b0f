"""The folder of one run: which steps it holds, and which of them go. Does not import torch."""

import re
import time
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from h5ckpt._errors import CheckpointError, listed, logger, size_text, warn
from h5ckpt._format.shards import SHARED_FILE
from h5ckpt._io.locations import Place
from h5ckpt._runs.catalog import Catalog, Review
from h5ckpt._runs.history import Stamp
from h5ckpt._runs.lease import LEASE_FILE
from h5ckpt._runs.pool import SharedPool
from h5ckpt._runs.retention import KEEP_ALL, Retention, Verdict
from h5ckpt._runs.steps import PASSING_ERRORS, STEP_NAME, Contents, Naming, Step, manager_naming, named_step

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
        """Give the committed steps, in order."""
        return self.settled_listing().steps

    def settled_listing(self) -> Listing:
        """A listing made while a trainer commits one step and prunes another can miss both, so doubt an empty one."""
        listing, earlier = self.listing(), None
        while not listing.steps and (earlier is None or earlier.entries.keys() != listing.entries.keys()):
            listing, earlier = self.listing(), listing
        return listing

    def find(self, number: int) -> Step | None:
        """Give one of a manager's steps. If it is there, this takes no listing."""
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
        """Give known steps, newest first. In a run that has only later steps, those will do."""
        steps = self.known.values()
        return list(islice((step for step in reversed(steps) if step.number <= number), count)) or [*steps][:count]

    def note_commit(self, step: Step, contents: Contents | None = None, will_judge: bool = True) -> None:
        """Pass the contents if they are known without reading them. A rank that does not prune reads nothing."""
        is_in_order = step.number > next(reversed(self.known), -1)
        known = {**self.known, step.number: step}
        self._emptied.discard(step.number)
        self.known = known if is_in_order else dict(sorted(known.items()))
        self._undecided.update([step.number] if is_in_order else known)
        if self.retention.keeps_all or not will_judge or not step.is_readable:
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

    def prune(self, newest: int, stamp: Stamp | None = None, spared: Collection[int] = ()) -> None:
        """Remove the steps that no rule keeps, and the shared files that no step needs. A failure is only logged.

        Steps after `newest`, those that its stamp abandons, and unreadable or damaged ones neither count nor go.
        """
        try:
            self._saves_since_listing += 1
            lists = self._saves_since_listing * _STEPS_PER_LISTING >= len(self.known)
            for number, step in self._list_again().unfinished.items() if lists else ():
                if number < newest and not self._is_pinned(number):
                    step.discard_unfinished()
            expendable = (number for number in self.expendable(newest, stamp) if number not in spared)
            self.remove([self.known[number] for number in expendable], "pruned")
        except PASSING_ERRORS as error:
            logger.warning("%s: step %d is saved, but pruning failed: %s", self.place.name, newest, error)
        if not self._saves_since_listing and self.pool.has_files:
            self.collect()

    def keep_only(self, kept: Collection[int], up_to: int) -> None:
        """Prune by another's verdict. Folders without their commit file count too, as it may be on another host."""
        try:
            listing = self._list_again()
            found = (step for step in (*listing.steps.values(), *listing.unfinished.values()) if step.number <= up_to)
            self.remove(
                [step for step in found if step.number not in kept and not self._is_pinned(step.number)], "pruned"
            )
        except PASSING_ERRORS as error:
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
