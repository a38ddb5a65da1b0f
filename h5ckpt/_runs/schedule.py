"""When a run should save."""

import math
import numbers
import time

from h5ckpt._errors import check_count


class Schedule:
    def __init__(self, every_steps: int | None, every_seconds: float | None) -> None:
        check_count("save_every_steps", every_steps)
        is_number = isinstance(every_seconds, numbers.Real) and not isinstance(every_seconds, bool)
        if every_seconds is not None and not (is_number and 0 <= every_seconds < math.inf):
            raise ValueError(f"save_every_seconds must be None or a number of at least 0, not {every_seconds!r}")
        self.every_steps, self.every_seconds = every_steps, every_seconds
        self.restart_clock()

    def restart_clock(self) -> None:
        self._due_at = math.inf if self.every_seconds is None else time.monotonic() + self.every_seconds

    def is_step_due(self, step: int) -> bool:
        return self.every_steps is not None and not step % self.every_steps

    def is_time_up(self) -> bool:
        return time.monotonic() >= self._due_at
