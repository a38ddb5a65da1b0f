"""Which places this process is still saving to, so that later saves and loads can wait their turn."""

import os
import threading
from collections.abc import Hashable

from h5ckpt._runtime import forks, signals
from h5ckpt._runtime.latch import Latch

_lock = forks.PerProcess(threading.RLock)
_claims: list["Claim"] = []  # in the order of their calls
forks.in_child(_claims.clear)


def order_lock() -> threading.RLock:
    """Held, with signals, while a save joins a queue. One order for all queues keeps them from waiting in a ring."""
    return _lock.get()


class Claim:
    """Stands for one unfinished save, from its call until `release`."""

    def __init__(self, identity: Hashable, reads: Hashable = None) -> None:
        self.identity, self._reads = identity, reads
        self.is_running = False
        self.overtaken = False  # by a later call that has committed, and that this one must not replace
        self._is_queued = False
        self._ahead: list[Claim] = []
        self._passed: list[Claim] = []
        self._released = Latch()
        with order_lock():
            _claims.append(self)

    def join_queue(self) -> None:
        """A later call can get here first, from another thread or from a signal handler."""
        rivals = [claim for claim in _claims if claim.identity == self.identity]
        self._ahead = [claim for claim in _claims if claim._is_queued and self._must_follow(claim)]
        self._passed = [claim for claim in rivals[: rivals.index(self)] if not claim._is_queued]
        self._is_queued = True

    def _must_follow(self, other: "Claim") -> bool:
        return other.identity in (self.identity, self._reads) or other._reads == self.identity

    def wait_for_turn(self) -> None:
        for claim in self._ahead:
            claim._released.wait()
        self.is_running = True

    def note_commit(self) -> None:
        for claim in self._passed:
            claim.overtaken = True

    def release(self) -> None:
        with order_lock():
            if self in _claims:
                _claims.remove(self)
        self._ahead = self._passed = []
        self._released.set()


def wait_for(identity: Hashable, *, and_below: bool = False) -> None:
    if not _claims:
        return
    below = _below(identity) if and_below else ()
    with signals.held(), order_lock():
        queued = [claim for claim in _claims if claim._is_queued]
    for claim in queued:
        if claim.identity == identity or str(claim.identity).startswith(below):
            claim._released.wait()


def is_running_below(identity: Hashable) -> bool:
    return any(claim.is_running and str(claim.identity).startswith(_below(identity)) for claim in _claims[:])


def _below(identity: Hashable) -> tuple[str, ...]:
    return f"{identity}/", f"{identity}{os.sep}"
