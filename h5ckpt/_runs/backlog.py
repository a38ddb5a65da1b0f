"""Which of the steps in a local folder are copied on, in which order, and which stay there. It does no I/O."""

from dataclasses import dataclass

from h5ckpt._runs.history import Stamp
from h5ckpt._runs.retention import Retention


@dataclass(eq=False)
class LocalStep:
    """One save in the local folder. A step that is saved again is another."""

    number: int
    is_sharded: bool
    score: float | None
    holder: int = 0  # the rank whose disk has the file that commits it
    is_inherited: bool = False  # from an earlier job, so it replaces only an earlier save of its step
    stamp: Stamp | None = None
    is_milestone: bool = False
    has_diverged: bool = False


class Backlog:
    """Of the latest steps only the newest is copied, unless it `catches_up` on the others when the store is idle."""

    def __init__(self, retention: Retention, catches_up: bool = False) -> None:
        self._retention, self._catches_up = retention, catches_up
        self._waiting: list[LocalStep] = []  # in the order of their commits
        self.latest: list[int] = []  # the numbers of the last few commits, durable or not
        self._best: list[tuple[float, int]] = []
        self._last_finite: int | None = None
        self.last_saved: LocalStep | None = None  # by this job
        self.copying: LocalStep | None = None

    def add(self, step: LocalStep, is_durable: bool = False) -> None:
        self.forget(step.number)
        self.last_saved = self.last_saved if step.is_inherited else step
        self._last_finite = self._last_finite if step.has_diverged else step.number
        self.latest = [*self.latest, step.number][-(self._retention.last or 1) :]
        if step.score is not None:
            later = [entry for entry in self._best if entry[1] > step.number]  # pruning does not count these either
            rivals = {*self._best, (step.score, step.number)}.difference(later)
            self._best = sorted(rivals)[: self._retention.best_count] + later
        # Of the steps that need no copy, the latest stay candidates in case a newer one turns out to be damaged.
        self._waiting = [
            old for old in self._waiting if self._must_be_copied(old) or (old.number in self.latest and not is_durable)
        ]
        self._waiting += [] if is_durable else [step]

    def forget(self, number: int) -> None:
        self._waiting = [step for step in self._waiting if step.number != number]
        self.latest = [other for other in self.latest if other != number]
        self._best = [entry for entry in self._best if entry[1] != number]

    def _must_be_copied(self, step: LocalStep) -> bool:
        retention = self._retention
        if retention.keeps_all or step.is_milestone or (step.score, step.number) in self._best:
            return True
        if retention.best is not None and not self._best:  # the metric may be misspelt, and this step the best
            return True
        if step.number == self._last_finite != self.newest:
            return True
        # The furthest step that a rollback has left behind is kept, for whoever wants to look into it.
        return step.number > (self.newest or 0) and all(step.number >= other.number for other in self._waiting)

    @property
    def newest(self) -> int | None:
        return self.latest[-1] if self.latest else None

    def next(self, newest_first: bool) -> LocalStep | None:
        """As a rule the oldest goes first, so that the local disk does not fill up."""
        wanted = [step for step in self._waiting if self._must_be_copied(step) or step is self._waiting[-1]]
        return wanted[-1 if newest_first else 0] if wanted else None

    def note_durable(self, step: LocalStep) -> None:
        if step in self._waiting:
            position = self._waiting.index(step)
            self._waiting[: position + 1] = [
                old
                for old in self._waiting[:position]
                if self._must_be_copied(old) or (self._catches_up and old.number in self.latest)
            ]

    def note_unusable(self, step: LocalStep) -> None:
        if step in self._waiting:
            self.forget(step.number)

    def needed(self) -> frozenset[int]:
        """Give the steps that may yet be copied, and so must stay in the local folder."""
        return frozenset(step.number for step in (*self._waiting, self.copying) if step is not None)
