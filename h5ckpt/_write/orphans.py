"""An orphan is a helper whose trainer has died. It must not replace what a restarted job has saved."""

import os
from collections.abc import Hashable
from contextlib import suppress

from h5ckpt._errors import CheckpointError
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._write.tickets import Order

_VERSIONS_KEPT = 64


class OwnVersions(dict[Hashable, Hashable]):
    """The version of what this helper last committed at each place. Later tickets were issued before that."""


class OrphanGuard:
    def __init__(self, order: Order, own: OwnVersions, *, is_trainer_alive: bool) -> None:
        self._order, self._place, self._own = order, order.save.replaces, own
        self._older = {order.version}
        if self._place is not None:
            self._older.add(own.get(self._place.identity, order.version))
            if is_trainer_alive:  # then its own earlier saves are in place, and no restarted job has run
                with suppress(OSError):  # a role that may only write cannot ask, and the answer is seldom needed
                    self._older = {self._place.version()}

    def check(self) -> None:
        save = self._order.save
        if self._place is not None:
            if self._place.version() not in self._older and not self._is_from_earlier_orphan():
                raise CheckpointError(
                    f"{save.location.name} was not saved: its process died, and a newer file is there."
                )
            for check in save.orphan_checks:
                check()

    def _is_from_earlier_orphan(self) -> bool:
        """Such a file is dated before this save's call, though it appeared after it."""
        with suppress(FileNotFoundError):
            if isinstance(self._place, LocalPath):
                status = os.stat(self._place.path)
                return status.st_mtime_ns < self._order.called_at_ns <= status.st_ctime_ns
        return False

    def note_commit(self, *, is_orphan: bool) -> None:
        if self._place is None:
            return
        if len(self._own) > _VERSIONS_KEPT:
            del self._own[next(iter(self._own))]
        with suppress(OSError):
            if is_orphan and isinstance(self._place, LocalPath):  # so that a later job's orphan may replace it
                os.utime(self._place.path, ns=(self._order.called_at_ns,) * 2)
            self._own[self._place.identity] = self._place.version()
