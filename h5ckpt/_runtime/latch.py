"""The rule for re-entry: a thread that waits for a save first lets go of what that save might need."""

import threading
from collections.abc import Callable
from contextlib import suppress

from h5ckpt._format.codecs import H5PY_LOCK
from h5ckpt._runtime import signals

# A signal that another thread took, and any on Windows, does not end the main thread's wait for a lock.
POLL_SECONDS = 0.05


class _Duties(threading.local):
    hand_over: Callable[[], None] | None = None  # set while a queue's thread runs done-callbacks


duties = _Duties()


def hand_over_queue() -> None:
    """In a done-callback, have another thread carry on with the saves that are queued behind it."""
    hand_over, duties.hand_over = duties.hand_over, None
    if hand_over is not None:
        hand_over()


class Latch:
    """An event that is set once. Unlike `threading.Event`, no interrupt can leave it locked."""

    __slots__ = ("_gate", "is_set")

    def __init__(self) -> None:
        self.is_set, self._gate = False, threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        self._open_gate()

    def _open_gate(self) -> None:
        with suppress(RuntimeError):  # open already
            self._gate.release()

    def _wait(self, rounds: float) -> None:
        while not self.is_set and rounds > 0:
            if self._gate.acquire(timeout=POLL_SECONDS):
                self._open_gate()
            rounds -= 1

    def wait(self, timeout: float | None = None, *, interruptible: bool = True) -> bool:
        if self.is_set or (timeout is not None and timeout <= 0):
            return self.is_set
        rounds = float("inf") if timeout is None else timeout / POLL_SECONDS
        with signals.held():
            hand_over_queue()
            depth = 0
            while H5PY_LOCK._is_owned():  # a signal handler that interrupted the program's own use of h5py
                H5PY_LOCK.release()
                depth += 1
            try:
                if interruptible:
                    signals.interruptibly(lambda: self._wait(rounds))
                else:
                    self._wait(rounds)
            finally:
                for _ in range(depth):
                    H5PY_LOCK.acquire()
        return self.is_set
