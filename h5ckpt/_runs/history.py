"""The order in which a run's steps were saved, which a rollback makes differ from that of their numbers."""

import itertools
import secrets
import time
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple


class Stamp(NamedTuple):
    """What a step records of its run. Steps of earlier releases, and those made by hand, have none."""

    id: str  # empty if its job could not read the run's history; it then belongs to the run that it lies in
    serial: int  # the time of the save in microseconds, or more than the last serial if the clock went back
    # The step that each rollback went back to, and the next serial. Higher steps with lower serials are abandoned.
    rollbacks: tuple[tuple[int, int], ...] = ()
    left_behind: tuple[int, ...] = ()  # the abandoned steps that have no stamp

    @classmethod
    def from_json(cls, member: Any) -> "Stamp | None":
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            rollbacks = tuple((int(number), int(serial)) for number, serial in member["rollbacks"])
            return cls(str(member["id"]), int(member["serial"]), rollbacks, tuple(map(int, member["left_behind"])))
        return None

    def shares_run_with(self, other: "Stamp") -> bool:
        return not self.id or other.id in ("", self.id)

    def abandons(self, number: int, other: "Stamp | None") -> bool:
        if other is None:
            return number in self.left_behind
        return self.shares_run_with(other) and any(
            to < number and other.serial < serial for to, serial in self.rollbacks
        )


def is_later(stamp: Stamp | None, other: Stamp | None) -> bool:
    """Compare two saves of one step. One without a stamp may have been edited by hand, and so is never the earlier."""
    return stamp is not None and other is not None and stamp.shares_run_with(other) and stamp.serial > other.serial


def last_of(stamps: Mapping[int, Stamp | None]) -> Stamp | None:
    """Return the latest stamp, with what its job may not have known of the run."""
    found = sorted(filter(None, stamps.values()), key=lambda stamp: stamp.serial)
    if not found:
        return None
    last = found[-1]._replace(id=next((stamp.id for stamp in reversed(found) if stamp.id), ""))
    own = [stamp for stamp in found if stamp.shares_run_with(last)]
    rollbacks: list[tuple[int, int]] = []
    for back_to, serial in sorted({one for stamp in own for one in stamp.rollbacks}, key=lambda one: one[1]):
        rollbacks = [*(earlier for earlier in rollbacks if earlier[0] < back_to), (back_to, serial)]
    left_behind = {number for stamp in own for number in stamp.left_behind}
    return last._replace(rollbacks=tuple(rollbacks), left_behind=tuple(sorted(left_behind)))


def abandoned_among(stamps: Mapping[int, Stamp | None]) -> set[int]:
    """Return the steps that a rollback has left behind. The highest of the others is the one that was saved last."""
    if (last := last_of(stamps)) is None:
        return set()
    abandoned = {number for number, stamp in stamps.items() if stamp is None and last.abandons(number, None)}
    for run_id in {stamp.id or last.id for stamp in stamps.values() if stamp}:
        own = {number: stamp for number, stamp in stamps.items() if stamp and (stamp.id or last.id) == run_id}
        saves = sorted({save for number, stamp in own.items() for save in ((number, stamp.serial), *stamp.rollbacks)})
        numbers, latest = [number for number, _ in saves], [0, *itertools.accumulate((at for _, at in saves), max)]
        abandoned.update(number for number, stamp in own.items() if latest[bisect_left(numbers, number)] > stamp.serial)
    return abandoned


class Stamper:
    """Stamps the saves of one job."""

    def __init__(
        self, stamps: Mapping[int, Stamp | None], pending: Mapping[int, Stamp], is_complete: bool = True
    ) -> None:
        """A `pending` save may yet fail, so the stamp that it would replace counts too."""
        self._unstamped = {number for number, stamp in stamps.items() if stamp is None}
        last = last_of(dict(enumerate([*stamps.values(), *pending.values()]))) or Stamp("", 0)
        stamps, self.is_complete = {**stamps, **pending}, is_complete
        self._last = last._replace(id=last.id or secrets.token_hex(6) if is_complete else "")
        self._has_stamps = any(stamps.values())
        self._highest = max(stamps.keys() - abandoned_among(stamps), default=-1)

    def is_needed_for(self, number: int) -> bool:
        """Return whether the numbers alone would no longer tell the order of the saves."""
        self._has_stamps = self._has_stamps or number < self._highest
        return self._has_stamps

    def next(self, number: int, resumed: int | None = None) -> Stamp:
        """`resumed` is the step that the job has gone back to, if that is known."""
        # The clock orders the saves of jobs that could not see each other's, as when the store was down.
        serial = max(self._last.serial + 1, time.time_ns() // 1000)
        rollbacks, left_behind = self._last.rollbacks, set(self._last.left_behind) & self._unstamped
        back_to = number if resumed is None else min(number, resumed)
        if back_to < self._highest or not self.is_complete:  # there may be higher steps that it has not seen
            rollbacks = *(earlier for earlier in rollbacks if earlier[0] < back_to), (back_to, serial)
            left_behind.update(old for old in self._unstamped if old > back_to)
        self._highest = number
        self._last = Stamp(self._last.id, serial, rollbacks, tuple(sorted(left_behind)))
        return self._last
