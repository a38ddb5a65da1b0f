"""Turns the signals that announce pre-emption into a flag."""

import os
import signal
from types import FrameType


class PreemptionWatch:
    def __init__(self) -> None:
        self.seen = False
        self._pid = os.getpid()
        numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            self.seen = True
        else:  # a forked worker must still die when its pool says so
            self.close()
            os.kill(os.getpid(), number)

    def close(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
