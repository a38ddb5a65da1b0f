"""When a run should save: by its steps, by the clock, or because it is being pre-empted."""

import functools
import math
import multiprocessing.util
import numbers
import os
import signal
import time
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from h5ckpt._errors import check_count
from h5ckpt._tensors import private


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


# Turns the signals that announce pre-emption into a flag, and keeps them from ending DataLoader workers.


_NUMBERS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class PreemptionWatch:
    def __init__(self) -> None:
        self.seen = False
        self._pid, self._closing = os.getpid(), ExitStack()
        self._previous = {number: signal.signal(number, self._handle) for number in _NUMBERS}
        # Shared memory takes a descriptor. Only the callbacks below refer to it, so `close` gives that back.
        is_open = torch.ones((), dtype=torch.bool, device="cpu").share_memory_()
        private.loader_worker_loop()
        self._closing.callback(private.start_loader_workers_through(functools.partial(_run_worker, is_open)))
        # At exit, multiprocessing ends the workers with SIGTERM and waits for them. This runs just before.
        self._closing.callback(multiprocessing.util.Finalize(None, is_open.zero_, exitpriority=0))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            if not self.seen:  # the workers that were started before this watch die of the same signal
                self._closing.callback(private.overlook_dead_loader_workers())
            self.seen = True
        else:  # a forked worker must still die when its pool says so
            _die_of(number)

    def close(self) -> None:
        self._closing.close()
        while self._previous:
            number, handler = self._previous.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def _run_worker(is_open: torch.Tensor, *arguments: Any) -> None:
    """Schedulers signal every process of a job, and the trainer needs its batches until it has saved."""

    def outlast_signals() -> None:
        """Takes the place of torch's handler, which a loader uses to end a worker that is stuck."""
        for number in _NUMBERS:
            signal.signal(number, lambda number, _: None if is_open and not is_dismissed() else os._exit(0))

    def is_dismissed() -> bool:
        return any(isinstance(argument, Event) and argument.is_set() for argument in arguments)

    from multiprocessing.synchronize import Event

    private.run_loader_worker(outlast_signals, *arguments)
