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
    kept: list[int]  # the latest and the best steps, on whose account the others may go
    unranked: list[int]  # kept only because their metrics are gone
    old_milestones: list[int]  # kept by `keep_every`, and of no weight in later verdicts


@dataclass(frozen=True)
class Retention:
    last: int | None = None
    every: int | None = None
    best: KeepBest | None = None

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
        """Give a number that is lower for better steps."""
        value = None if self.best is None else metrics.get(self.best[0])
        if self.best is None or not isinstance(value, int | float) or math.isnan(value):
            return None
        return value if self.best[1] == "min" else -value

    def is_milestone(self, step: int) -> bool:
        return self.every is not None and not step % self.every

    def judge(self, steps: list[int], contents_of: Callable[[int], Contents | None]) -> Verdict:
        """Judge steps that are in order. One without contents neither counts nor goes. The newest always stays."""
        latest = list(islice(filter(contents_of, reversed(steps)), self.last or 1))
        older = steps[: steps.index(latest[-1])] if latest else []
        metrics = {step: found.metrics for step in steps if self.best and (found := contents_of(step))}
        scores = ((self.score(values or {}), step) for step, values in metrics.items())
        ranking = heapq.nsmallest(self.best_count, ((score, step) for score, step in scores if score is not None))
        best = [step for _, step in ranking]  # the earlier of two equal steps wins
        beaten = [step for step in older if step not in best]
        old = [step for step in beaten if not self.is_milestone(step) and contents_of(step)]
        unranked = [step for step in old if self.best and metrics.get(step) is None]
        expendable = [step for step in old if step not in unranked]
        return Verdict(expendable, [*latest, *best], unranked, list(filter(self.is_milestone, beaten)))


KEEP_ALL = Retention()
