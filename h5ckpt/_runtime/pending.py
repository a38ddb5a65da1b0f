"""The one registry of this process's pending saves: their order, who waits for them, and whose failure is unseen."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from h5ckpt._errors import CheckpointError, SaveAborted
from h5ckpt._runtime import forks, signals, threads
from h5ckpt._runtime.signals import Latch

_lock = forks.PerProcess(threading.RLock)
# In the order of their calls. One stays until its callbacks have run and its failure, if any, has been seen.
_saves: list["PendingSave"] = []
forks.in_child(_saves.clear)


def order_lock() -> threading.RLock:
    """Held, with signals, while a save joins a queue. One order for all queues keeps them from waiting in a ring."""
    return _lock.get()


class PendingSave:
    """A save, or other work that is queued for a place, such as removing it.

    Args:
        identity: Of the place that it writes.
        reads: The identity of its base.
    """

    def __init__(self, name: str, identity: Hashable, reads: Hashable = None) -> None:
        self.name, self.identity, self._reads = name, identity, reads
        self.owner: object = None  # its queue, once it has joined one
        self.is_running = False
        self.overtaken = False  # by a later call that has committed, and that this one must not replace
        self.is_from_callback = False
        self.is_tolerated = False  # its owner has dealt with its failure
        self.tells_owner = True  # of a failure; otherwise only whoever uses its place learns of that
        self.released = Latch()  # other saves may use its place
        self.resolved = Latch()  # its outcome is known, and what follows its commit is done
        self.finished = Latch()  # the callbacks of its future have run
        self.failure: BaseException | None = None
        self.at_end: list[Callable[[], None]] = []  # these run once it has succeeded, or its failure has been seen
        self.on_failure: list[Callable[[Any], None]] = []
        self._is_seen = False
        self._caller, self._told = threading.current_thread(), set[threading.Thread]()
        self._ahead: list[PendingSave] = []
        self._passed: list[PendingSave] = []
        with order_lock():
            _saves.append(self)

    def join_queue(self, owner: object) -> None:
        """A later call can get here first, from another thread or from a signal handler."""
        others = [save for save in _saves if not save.released.is_set]
        self._ahead = [save for save in others if save.owner is not None and self._must_follow(save)]
        self._passed = [
            save for save in others[: others.index(self)] if save.identity == self.identity and save.owner is None
        ]
        self.owner = owner
        _saves.append(_saves.pop(_saves.index(self)))

    def _must_follow(self, other: "PendingSave") -> bool:
        return other.identity in (self.identity, self._reads) or other._reads == self.identity

    def wait_for_turn(self) -> None:
        for save in self._ahead:
            save.released.wait()
        self.is_running = True

    def note_commit(self) -> None:
        for save in self._passed:
            save.overtaken = True

    def release(self) -> None:
        self._ahead, self._passed, self.is_running = [], [], False
        self.released.set()
        if self.owner is None:  # its call has raised
            self.note_finished()

    def note_outcome(self, failure: BaseException | None) -> None:
        """Call before anyone can learn of it, so that a program that has waited finds the folder as it will stay."""
        with order_lock():
            self.failure = failure
            self._clear_up_if_settled()
        if self.unseen_failure is not None:
            for tell in self.on_failure:
                tell(self.unseen_failure)

    def note_finished(self) -> None:
        with signals.held(), order_lock():
            self._leave_if_settled()
            self.resolved.set()
            self.finished.set()

    def note_seen(self) -> None:
        """The program knows of its failure, or needs no word of one."""
        with signals.held(), order_lock():
            self._is_seen = True
            if self.finished.is_set:
                self._leave_if_settled()
            elif self.resolved.is_set:
                self._clear_up_if_settled()

    def failure_for_waiter(self, was_pending: bool) -> BaseException | None:
        """Each thread learns of it once. The thread that saved goes on relying on the file, so it must learn too."""
        thread = threading.current_thread()
        is_news = self.unseen_failure is not None or (
            was_pending and not (self.is_tolerated or isinstance(self.failure, SaveAborted))
        )
        if not is_news or self.failure is None or thread in self._told:
            return None
        self._told.add(thread)
        if thread is self._caller or thread is threading.main_thread():
            self.note_seen()
        return self.failure

    @property
    def unseen_failure(self) -> BaseException | None:
        return None if self._is_seen or isinstance(self.failure, SaveAborted) else self.failure

    def _leave_if_settled(self) -> None:
        if self.unseen_failure is None and self in _saves:
            _saves.remove(self)
        self._clear_up_if_settled()

    def _clear_up_if_settled(self) -> None:
        while self.at_end and self.unseen_failure is None:
            self.at_end.pop()()


def saves(owner: object = None) -> list[PendingSave]:
    """Return those that have joined a queue, or this one, in order."""
    return [save for save in _saves[:] if save.owner is not None and owner in (None, save.owner)]


def is_at_or_below(identity: Hashable, folder: Hashable) -> bool:
    return identity == folder or str(identity).startswith((f"{folder}/", f"{folder}{os.sep}"))


def are_nested(first: Hashable, second: Hashable) -> bool:
    return is_at_or_below(first, second) or is_at_or_below(second, first)


def concerning(identity: Hashable) -> list[PendingSave]:
    """Return the saves of this place, of the files in it, and of a folder that it is in."""
    return [save for save in saves() if are_nested(save.identity, identity)]


def wait(waited: Iterable[PendingSave], *, raises: bool = True) -> None:
    """Return once these saves are over. Unless the program has seen it, the failure of one is raised.

    Our own threads work for a save, so they wait for no other here: their queues keep them in order.
    """
    for save, was_pending in [(save, not save.resolved.is_set) for save in waited if not threads.is_ours()]:
        save.resolved.wait()
        if raises and (failure := save.failure_for_waiter(was_pending)) is not None:
            # Not the error itself, as `os.path.exists` and many others would swallow an `OSError`.
            raise CheckpointError(
                f"This waited for the background save of {save.name}, which failed: {failure}\n"
                "What was there before is unchanged. Mend the cause, and save again."
            ) from failure


def is_running_below(identity: Hashable) -> bool:
    return any(
        save.is_running and save.identity != identity and is_at_or_below(save.identity, identity) for save in saves()
    )
