"""The rule for signals: Python's handlers are held back while this package changes shared state.

A handler can raise, as Ctrl-C does, or save, between any two bytecodes of the main thread. Inside `held` it runs
only within `interruptibly`. A signal mask would not do: another thread takes the signal, and the handler runs anyway.
"""

import _signal  # `signal` wraps each answer in an enum, at many times the cost
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TypeVar

from h5ckpt._format.codecs import H5PY_LOCK
from h5ckpt._runtime import forks, system

Result = TypeVar("Result")
Handler = Callable[[int, FrameType | None], object]

_NUMBERS = sorted(_signal.valid_signals())

_holding = False
_waiting: list[tuple[Handler, int]] = []


class _Deferring:
    """Takes a handler's place. One that is left behind does no harm, as it only passes signals on."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _holding:
            _waiting.append((self.handler, number))
        else:
            self.handler(number, frame)


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def is_held() -> bool:
    return _holding and _on_main_thread()


def _install(number: int, handler: Handler) -> None:
    with system.native_handler_kept(number):
        _signal.signal(number, handler)


def _run_waiting() -> None:
    while _waiting:
        handler, number = _waiting.pop(0)
        try:
            handler(number, sys._getframe())
        except BaseException:
            _run_waiting()
            raise


class held:
    """A context in which handlers wait. They run on the way out."""

    def __enter__(self) -> None:
        global _holding
        self._outermost = _on_main_thread() and not _holding
        self._stand_ins: dict[int, _Deferring] = {}
        if self._outermost:
            for number, handler in zip(_NUMBERS, map(_signal.getsignal, _NUMBERS), strict=True):
                if callable(handler) and not isinstance(handler, _Deferring):
                    self._stand_ins[number] = _Deferring(handler)
                    _install(number, self._stand_ins[number])
            _holding = True

    def __exit__(self, *_: object) -> None:
        global _holding
        if self._outermost:
            try:
                for number, stand_in in self._stand_ins.items():
                    if _signal.getsignal(number) is stand_in:  # a handler may have installed another
                        _install(number, stand_in.handler)
            finally:
                _holding = False
                _run_waiting()


def interruptibly(task: Callable[[], Result]) -> Result:
    """Let handlers run during `task`. The caller must hold nothing that a handler's own save would wait for."""
    global _holding
    if not is_held():
        return task()
    try:
        _holding = False
        _run_waiting()
        return task()
    finally:
        _holding = True  # the interpreter runs no handler between the start of a `finally` and a plain assignment


@forks.in_child
def _stop_holding() -> None:
    global _holding
    _holding = False
    _waiting.clear()


# The rule for re-entry: a thread that waits for a save first lets go of what that save might need.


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
        with held():
            hand_over_queue()
            depth = 0
            while H5PY_LOCK._is_owned():  # a signal handler that interrupted the program's own use of h5py
                H5PY_LOCK.release()
                depth += 1
            try:
                if interruptible:
                    interruptibly(lambda: self._wait(rounds))
                else:
                    self._wait(rounds)
            finally:
                for _ in range(depth):
                    H5PY_LOCK.acquire()
        return self.is_set
