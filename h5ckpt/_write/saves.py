"""The plan of a whole save: the file to write, and how it becomes a checkpoint. It is data, so it can be pickled."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from h5ckpt._format.spec import Spec
from h5ckpt._io.locations import Location, Place
from h5ckpt._io.rights import Rights
from h5ckpt._io.sinks import WriteMode
from h5ckpt._stores.base import Span
from h5ckpt._write.plan import Basis, Control, Plan, Tuning, Written


class Output(NamedTuple):
    """A file to write."""

    location: Location
    plan: Plan


class SaveControl(Control):
    """What a whole save tells and asks, beyond what one file does."""

    is_orphan = False  # the trainer has died, and its helper carries on
    outlives_trainer = False

    def note_live_bytes_read(self) -> None:
        """The helper has read all that did not fit in staging memory."""

    def gather(self, written: Written) -> list[Written] | None:
        """Wait for what every rank wrote, and raise if one has failed. Gives None if the ranks cannot be asked."""
        return [written]


class Commit:
    """A step that follows the output. A save without one is committed by the rename of its output."""

    def prepared(self) -> "Commit":
        """Give this commit with what it must know of the destination before anything is written."""
        return self

    def rights(self) -> Rights | None:
        """Return those of the checkpoint that is being replaced, if the new files have other names than its own."""
        return None

    def carry_out(
        self, written: Written, save: "SavePlan", control: SaveControl, write: Callable[[Output], Written]
    ) -> Written:
        return written

    def abandon(self, is_agreed: bool) -> None:
        """Clear up after a failure. `is_agreed` tells whether every rank knows of it."""


@dataclass(frozen=True)
class SavePlan:
    """All that a save will do, known before a byte is copied."""

    location: Location  # the file or the folder that the user named
    output: Output | None  # None if it only commits what earlier saves have written
    mode: WriteMode
    tuning: Tuning
    commits: tuple[Commit, ...] = ()
    replaces: Place | None = None  # an orphan commits only if nothing newer has been saved here
    orphan_checks: tuple[Callable[[], None], ...] = ()  # each raises if an orphan must not commit
    # The whole state's count of tensors and bytes, if this is one rank's share. All ranks choose their worker by it.
    state_size: tuple[int, int] | None = None

    @property
    def basis(self) -> Basis | None:
        return self.plan.basis

    @property
    def plan(self) -> Plan:
        return Plan(Spec(None, [])) if self.output is None else self.output.plan


class LiveBytes:
    """Counts down the bytes that did not fit in staging memory, and so are read from the caller's tensors."""

    def __init__(self, sizes: Mapping[int, int], on_all_read: Callable[[], None]) -> None:
        self._sizes, self._on_all_read = sizes, on_all_read  # each is the start of a record
        self._unread, self._counting = dict(sizes), threading.Lock()

    def note_read(self, spans: Sequence[Span]) -> None:
        if self._unread:
            with self._counting:
                for number, start, stop in spans:
                    if number in self._unread:
                        self._unread[number] -= max(0, min(stop, self._sizes[number]) - start)
                        if not self._unread[number]:
                            del self._unread[number]
                            if not self._unread:
                                self._on_all_read()
