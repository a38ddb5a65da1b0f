"""What each checkpoint cost, for a framework's own logging.

Loggers are not safe to call from another thread, so the figures wait until training asks for them.
"""

import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from h5ckpt._save.queue import SaveFuture, SaveResult

Metrics = dict[str, float]


def metrics_of(blocked_seconds: float, total_seconds: float, nbytes: int) -> Metrics:
    return {
        "checkpoint_blocked_seconds": blocked_seconds,
        "checkpoint_total_seconds": max(blocked_seconds, total_seconds),
        "checkpoint_bytes": nbytes,
    }


class _Watched(NamedTuple):
    future: SaveFuture[SaveResult]
    report: Callable[[Metrics], None]
    began_at: float
    blocked_seconds: float


class SaveLog:
    def __init__(self) -> None:
        self.step: int | None = None  # of the program's own last entry, where a save has no step of its own
        self._watched: deque[_Watched] = deque()

    def watch(self, future: SaveFuture[SaveResult], began_at: float, report: Callable[[Metrics], None]) -> None:
        """Call when training goes on. `began_at` is the `perf_counter` of when it stopped."""
        self._watched.append(_Watched(future, report, began_at, time.perf_counter() - began_at))

    def flush(self) -> None:
        """Report the saves that have been committed. A failure is left for its owner to raise."""
        while self._watched and self._watched[0].future.resolved.is_set:
            future, report, began_at, blocked_seconds = self._watched.popleft()
            if future.save.failure is None and not future.cancelled():
                report(metrics_of(blocked_seconds, future.resolved_at - began_at, future.result().nbytes))

    def wait(self) -> None:
        for watched in list(self._watched):
            watched.future.resolved.wait()
        self.flush()


def log_to_trackers(accelerator: Any, future: SaveFuture[SaveResult], began_at: float) -> None:
    """The figures follow the program's next `accelerator.log`, under its step, as W&B drops steps out of order."""
    if not accelerator.is_main_process or not accelerator.trackers:
        return
    if (log := vars(accelerator).get("_h5ckpt_log")) is None:
        log = accelerator._h5ckpt_log = SaveLog()
        accelerator.log = functools.partial(_log_then_flush, accelerator.log, log)
        accelerator.end_training = functools.partial(_wait_then_end, accelerator.end_training, log)
    log.flush()
    log.watch(future, began_at, lambda metrics: type(accelerator).log(accelerator, metrics, log.step))


def _log_then_flush(
    stock: Callable[..., None], log: SaveLog, values: Any, step: int | None = None, *args: Any, **kwargs: Any
) -> None:
    stock(values, step, *args, **kwargs)
    log.step = step
    log.flush()


def _wait_then_end(stock: Callable[[], None], log: SaveLog) -> None:
    log.wait()
    stock()
