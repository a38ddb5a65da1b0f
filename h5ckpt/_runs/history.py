"""What a manager remembers of its folder, so that a save need not list or open every step. Pruning goes by it."""

from itertools import islice

from h5ckpt._errors import listed, warn
from h5ckpt._format.shards import SHARED_FILE
from h5ckpt._runs.retention import Retention
from h5ckpt._runs.shared_files import SharedFiles
from h5ckpt._runs.steps import Metrics, Step, StepFolder

# The folder is listed again after one save for each so many steps in it.
_STEPS_PER_LISTING = 64


class History:
    def __init__(self, folder: StepFolder, retention: Retention) -> None:
        self._folder, self._retention = folder, retention
        listing = folder.listing()
        folder.remove_abandoned({**listing.steps, **listing.unfinished})
        self.steps = listing.steps  # in order; the caller's thread reads it too, so it lists the keys at once
        self._undecided = set(self.steps)  # all but the old milestones, which stay whatever comes later
        self.damaged: set[int] = set()
        self._readable: set[int] = set()
        self._scores: dict[int, float] = {}
        self._without_metrics: set[int] = set()
        self._spared: set[int] = set()
        self._saves_since_listing = 0
        self._shared_files = SharedFiles(folder.place)
        self._has_shared_files = False

    def latest_sound(self) -> tuple[int, Step] | None:
        for number in reversed(list(self.steps)):
            if number not in self.damaged and (step := self.steps.get(number)) is not None:
                return number, step
        return None

    def latest_up_to(self, number: int, count: int) -> list[int]:
        """In a run that has only later steps, those will do."""
        steps = list(self.steps)
        return list(islice(filter(number.__ge__, reversed(steps)), count)) or steps[:count]

    def note_commit(self, number: int, step: Step, metrics: Metrics) -> None:
        is_in_order = number > next(reversed(self.steps), 0)
        if is_in_order:
            self.steps[number] = step
        else:
            self.steps = dict(sorted({**self.steps, number: step}.items()))
        self._forget(number)
        self._note(number, metrics)
        self._undecided.update([number] if is_in_order else self.steps)

    def _note(self, number: int, metrics: Metrics) -> None:
        self._readable.add(number)
        if (score := self._retention.score(metrics)) is not None:
            self._scores[number] = score

    def _forget(self, number: int) -> None:
        self._scores.pop(number, None)
        for known in (self._undecided, self._readable, self._without_metrics, self.damaged):
            known.discard(number)

    def _counts(self, number: int) -> bool:
        if number not in self._readable and (metadata := self.steps[number].metadata()) is not None:
            metrics = metadata.get("metrics")
            self._note(number, metrics if isinstance(metrics, dict) else {})
            if not isinstance(metrics, dict):
                self._without_metrics.add(number)
        return number in self._readable and number not in self.damaged

    def prune(self, newest: int) -> None:
        """Later steps, left by a run that was rolled back, and unreadable ones neither count nor go."""
        self._saves_since_listing += 1
        if self._saves_since_listing * _STEPS_PER_LISTING >= len(self.steps):
            self._list_again(newest)
        expendable, best = self._judge(newest)
        if self._saves_since_listing and not all(self.steps[number].main_file.exists() for number in best):
            self._list_again(newest)
            expendable, best = self._judge(newest)
        for number in expendable:
            self.steps[number].remove()
            del self.steps[number]
            self._forget(number)
        if self._has_shared_files and not self._saves_since_listing:
            self._shared_files.collect()

    def _list_again(self, newest: int) -> None:
        listing = self._folder.listing(self.steps)
        for number in self.steps.keys() - listing.steps.keys():
            self._forget(number)
        self.steps, self._undecided, self._saves_since_listing = listing.steps, set(listing.steps), 0
        self._has_shared_files = any(map(SHARED_FILE.fullmatch, listing.entries))
        self._folder.remove_abandoned(listing.unfinished)
        for number, step in listing.unfinished.items():
            if number < newest:
                step.remove()

    def _judge(self, newest: int) -> tuple[list[int], list[int]]:
        """Give the steps to remove, and the best steps that they were compared with."""
        if self._retention.keeps_all:
            self._undecided.clear()
            return [], []
        numbers = sorted(number for number in self._undecided if number <= newest)
        latest = self._retention.latest(numbers, self._counts)
        older = numbers[: numbers.index(latest[-1])] if latest else []
        old = [number for number in older if not self._retention.is_milestone(number) and self._counts(number)]
        ranked = [number for number in numbers if self._counts(number)] if self._retention.best else []
        best = self._retention.best_of({number: self._scores[number] for number in ranked if number in self._scores})
        self._undecided -= set(filter(self._retention.is_milestone, older)).difference(best)
        if self._retention.best is None:
            return old, []
        if news := [number for number in old if number in self._without_metrics and number not in self._spared]:
            self._spared.update(news)
            warn(
                f"{listed([self.steps[number].place.name for number in news], 5)} has no metrics in its metadata, so "
                "it may be the best step, and is not pruned. Delete it by hand if it is not needed."
            )
        return [number for number in old if number not in best and number not in self._without_metrics], best
