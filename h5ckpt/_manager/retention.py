"""Which steps of a run to keep."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from h5ckpt._save.options import check_count

Metrics = Mapping[str, Any]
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

    def expendable(self, metrics: Mapping[int, Metrics]) -> list[int]:
        """Give the steps that no rule keeps. The newest is always kept."""
        steps = sorted(metrics)
        kept = set(steps[-(self.last or 1) :])
        if self.every is not None:
            kept.update(step for step in steps if step % self.every == 0)
        if self.best is not None:
            name, sign = self.best[0], 1 if self.best[1] == "min" else -1
            scores = {step: metrics[step].get(name) for step in steps}
            ranked = sorted(
                (sign * score, step)
                for step, score in scores.items()
                if isinstance(score, int | float) and not math.isnan(score)
            )
            kept.update(step for _, step in ranked[: self._best_count])
        return [step for step in steps if step not in kept]
