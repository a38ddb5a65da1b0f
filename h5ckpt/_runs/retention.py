"""Which steps of a run to keep."""

import heapq
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice

from h5ckpt._runs.steps import Metrics
from h5ckpt._save.options import check_count

KeepBest = tuple[str, str] | tuple[str, str, int]


@dataclass(frozen=True)
class Retention:
    last: int | None
    every: int | None
    best: KeepBest | None

    def __post_init__(self) -> None:
        check_count("keep_last", self.last)
        check_count("keep_every", self.every)
        best = self.best
        if best is not None:
            shaped = isinstance(best, tuple | list) and len(best) in (2, 3)
            if not shaped or not isinstance(best[0], str) or best[1] not in ("min", "max") or None in best:
                raise ValueError(f"keep_best must be (metric, 'min' or 'max'), optionally with a count, not {best!r}")
            check_count("The count in keep_best", self._best_count)

    @property
    def keeps_all(self) -> bool:
        return self.last is None and self.every is None and self.best is None

    @property
    def _best_count(self) -> int:
        return self.best[2] if self.best is not None and len(self.best) == 3 else 1

    def score(self, metrics: Metrics) -> float | None:
        """Give a number that is lower for better steps."""
        value = None if self.best is None else metrics.get(self.best[0])
        if self.best is None or not isinstance(value, int | float) or math.isnan(value):
            return None
        return value if self.best[1] == "min" else -value

    def best_of(self, scores: Mapping[int, float]) -> list[int]:
        """The earlier of two equal steps wins."""
        return [step for _, step in heapq.nsmallest(self._best_count, zip(scores.values(), scores, strict=True))]

    def latest(self, steps: list[int], counts: Callable[[int], bool]) -> list[int]:
        """Give those that `keep_last` keeps, newest first. The newest always stays."""
        return list(islice(filter(counts, reversed(steps)), self.last or 1))

    def is_milestone(self, step: int) -> bool:
        return self.every is not None and not step % self.every
