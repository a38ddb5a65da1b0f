"""The rule for forks: a child starts with no saves, threads or staging memory, and never touches its parent's."""

import ctypes
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

State = TypeVar("State")


class _Closable(Protocol):
    def close(self) -> None: ...


_resets: list[Callable[[], None]] = []
_to_leak: set[weakref.ref[object]] = set()
_to_close: set[weakref.ref[_Closable]] = set()
_alive_across_fork: list[object] = []


def in_child(reset: Callable[[], None]) -> Callable[[], None]:
    """Have every forked child call `reset`."""
    _resets.append(reset)
    return reset


def leak_in_child(value: object) -> None:
    """For what a child must not even free. Freeing a CUDA event there aborts the process."""
    _to_leak.add(weakref.ref(value, _to_leak.discard))


def close_in_child(value: _Closable) -> None:
    """For what a child would keep alive, such as shared memory, or would trip over at its exit."""
    _to_close.add(weakref.ref(value, _to_close.discard))


class PerProcess(Generic[State]):
    """A value that each process makes for itself."""

    def __init__(self, make: Callable[[], State]) -> None:
        self._make, self._values = make, {os.getpid(): make()}

    def get(self) -> State:
        pid = os.getpid()
        return self._values[pid] if pid in self._values else self._values.setdefault(pid, self._make())


def _before_fork() -> None:
    _alive_across_fork.extend(reference() for reference in list(_to_leak))  # a child drops thread-locals at once


def _start_child() -> None:
    for value in _alive_across_fork:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _alive_across_fork.clear()
    for reference in list(_to_close):
        if (closable := reference()) is not None:
            with suppress(Exception):
                closable.close()
    for reset in _resets:
        reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_alive_across_fork.clear, after_in_child=_start_child)
