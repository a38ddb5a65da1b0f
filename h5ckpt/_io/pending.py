"""Which places this process is still saving to, so that later saves and loads can wait their turn."""

import os
import threading
from collections.abc import Hashable

from h5ckpt._io import system

_lock = threading.RLock()  # a signal handler may save while its thread is in here
_claims: list["Claim"] = []


class Claim:
    """Stands for one unfinished save, from its call until `release`."""

    def __init__(self, identity: Hashable) -> None:
        self.identity = identity
        self.runner = threading.current_thread()
        self.overtaken = False  # by a later save that has committed, and that this one must not replace
        self._released = threading.Event()
        with _lock:
            self._earlier = [claim for claim in _claims if claim.identity == identity]
            _claims.append(self)

    def wait_for_turn(self) -> None:
        """Wait for the earlier saves, up to one that this thread holds up: the rest are queued behind that."""
        while self._earlier and self._earlier[0].wait():
            self._earlier = self._earlier[1:]

    def overtake_earlier(self) -> None:
        """Call after committing, for the saves that `wait_for_turn` could not wait for."""
        for claim in self._earlier:
            claim.overtaken = True

    def wait(self) -> bool:
        """Gives False at once in a signal handler or a done-callback on the thread that has yet to do the save."""
        if self.runner is threading.current_thread():
            return self._released.is_set()
        return self._released.wait()

    def release(self) -> None:
        with _lock:
            if self in _claims:
                _claims.remove(self)
        self._earlier = []
        self._released.set()


def wait_for(identity: Hashable, *, and_below: bool = False) -> None:
    below = (f"{identity}/", f"{identity}{os.sep}") if and_below else ()
    with _lock:
        earlier = [claim for claim in _claims if claim.identity == identity or str(claim.identity).startswith(below)]
    for claim in earlier:
        claim.wait()


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _claims.clear()


system.after_fork(_forget_in_child)
