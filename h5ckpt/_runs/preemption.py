"""Turns the signals that announce pre-emption into a flag, and keeps them from ending DataLoader workers."""

import functools
import multiprocessing.util
import os
import signal
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from h5ckpt._tensors import private

_NUMBERS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class PreemptionWatch:
    def __init__(self) -> None:
        self.seen = False
        self._pid = os.getpid()
        self._previous = {number: signal.signal(number, self._handle) for number in _NUMBERS}
        # Shared memory takes a descriptor. Only the callbacks below refer to it, so `close` gives that back.
        is_open = torch.ones((), dtype=torch.bool, device="cpu").share_memory_()
        private.loader_worker_loop()
        self._closing = ExitStack()
        self._closing.callback(private.start_loader_workers_through(functools.partial(_run_worker, is_open)))
        # At exit, multiprocessing ends the workers with SIGTERM and waits for them. This runs just before.
        self._closing.callback(multiprocessing.util.Finalize(None, is_open.zero_, exitpriority=0))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            self.seen = True
            private.overlook_dead_loader_workers()  # those that were started before this watch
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
