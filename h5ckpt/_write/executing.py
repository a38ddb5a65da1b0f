"""Carries out the plan of a save. A thread and the helper process both run just this."""

import time
from collections.abc import Sequence

from h5ckpt._stores.base import Span
from h5ckpt._write.files import FileWriter
from h5ckpt._write.plan import Control, Destination, Written
from h5ckpt._write.saves import Output, SaveControl, SavePlan


def execute(save: SavePlan, control: SaveControl, writer: FileWriter) -> Written:
    """Return once the save is committed. After a failure, whatever was there before still is."""

    def write(output: Output, file_control: Control) -> Written:
        return writer.write(output.plan, Destination(output.location, save.mode, save.tuning), file_control)

    began_at, commits = time.perf_counter(), [commit.prepared() for commit in save.commits]
    each = [
        write(output, _OutputControl(control, first, is_last=output is save.outputs[-1]))
        for output, first in zip(save.outputs, save.plans.first_records(), strict=True)
    ]
    written = (each or [Written(0, 0.0, 0.0)])[-1]._replace(
        nbytes=sum(part.nbytes for part in each), writing_seconds=sum(part.writing_seconds for part in each)
    )
    for commit in commits:
        written = commit.carry_out(written, save, control, lambda output: write(output, _CommitControl(control)))
    return written._replace(syncing_seconds=time.perf_counter() - began_at - written.writing_seconds)


class _OutputControl(Control):
    """Only the last output ends the use of staging memory."""

    def __init__(self, control: Control, first_record: int, is_last: bool) -> None:
        self._control, self._first, self._is_last = control, first_record, is_last

    def check(self) -> None:
        self._control.check()

    def advance(self, nbytes: int) -> None:
        self._control.advance(nbytes)

    def note_read(self, spans: Sequence[Span]) -> None:
        first = self._first
        self._control.note_read([Span(first + index, start, stop) for index, start, stop in spans] if first else spans)

    def note_written(self) -> None:
        if self._is_last:
            self._control.note_written()

    def check_before_commit(self) -> None:
        self._control.check_before_commit()


class _CommitControl(Control):
    """For a file that a commit writes, whose bytes are none of the payloads."""

    def __init__(self, control: Control) -> None:
        self._control = control

    def check_before_commit(self) -> None:
        self._control.check_before_commit()
