"""Which steps of a run to keep."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from h5ckpt._errors import check_count
from h5ckpt._runs.steps import Contents, Metrics

KeepBest = tuple[str, str] | tuple[str, str, int]


class Verdict(NamedTuple):
    expendable: list[int]
    kept: list[int]  # the latest, the best and the last finite steps, on whose account the others may go
    unranked: list[int]  # kept only because their metrics are gone
    old_milestones: list[int]  # kept by `keep_every`, and of no weight in later verdicts


@dataclass(frozen=True)
class Retention:
    last: int | None = None
    every: int | None = None
    best: KeepBest | None = None
    best_counts: bool = False  # among `last`, as in a Trainer's `save_total_limit`

    def __post_init__(self) -> None:
        check_count("keep_last", self.last)
        check_count("keep_every", self.every)
        best = self.best
        if best is not None:
            shaped = isinstance(best, tuple | list) and len(best) in (2, 3)
            if not shaped or not isinstance(best[0], str) or best[1] not in ("min", "max") or None in best:
                raise ValueError(f"keep_best must be (metric, 'min' or 'max'), optionally with a count, not {best!r}")
            check_count("The count in keep_best", self.best_count)

    @property
    def keeps_all(self) -> bool:
        return self.last is None and self.every is None and self.best is None

    @property
    def best_count(self) -> int:
        return self.best[2] if self.best is not None and len(self.best) == 3 else 1

    def score(self, metrics: Metrics) -> float | None:
        """Return a number that is lower for better steps."""
        value = None if self.best is None else metrics.get(self.best[0])
        if self.best is None or not isinstance(value, int | float) or math.isnan(value):
            return None
        return value if self.best[1] == "min" else -value

    def has_metric(self, metrics: Metrics | None) -> bool:
        return self.best is not None and isinstance((metrics or {}).get(self.best[0]), int | float)

    def is_milestone(self, step: int, earlier: Callable[[range], bool]) -> bool:
        """Return whether a step is the first at or after a multiple. `earlier` tells if any step lies in a range."""
        if self.every is None or 0 < step < self.every:
            return False
        return not earlier(range(step - step % self.every, step))

    def judge(
        self,
        steps: list[int],
        contents_of: Callable[[int], Contents | None],
        earlier: Callable[[range], bool],
        last_finite: int | None = None,
    ) -> Verdict:
        """Judge steps that are in order. One without contents neither counts nor goes. The newest always stays."""
        latest = list(islice(filter(contents_of, reversed(steps)), self.last or 1))
        older = steps[: steps.index(latest[-1])] if latest else []
        metrics = {step: found.metrics for step in steps if self.best and (found := contents_of(step))}
        if self.best and not any(map(self.has_metric, metrics.values())):  # it may be misspelt
            return Verdict([], latest, [], [])
        scores = ((self.score(values or {}), step) for step, values in metrics.items())
        ranking = heapq.nsmallest(self.best_count, ((score, step) for score, step in scores if score is not None))
        spared = [step for _, step in ranking]  # the earlier of two equal steps wins
        if self.best_counts and len(latest) == self.last and len(latest) > 1 and set(spared) - set(latest):
            older.append(latest.pop())
        spared += [] if last_finite is None else [last_finite]
        beaten = [step for step in older if step not in spared]
        milestones = {step for step in beaten if self.is_milestone(step, earlier)}
        old = [step for step in beaten if step not in milestones and contents_of(step)]
        unranked = [step for step in old if self.best and metrics.get(step) is None]
        expendable = [step for step in old if step not in unranked]
        return Verdict(expendable, [*latest, *spared], unranked, list(milestones))


KEEP_ALL = Retention()
