"""Carries out the plan of a save. A thread and the helper process both run just this."""

import time
from dataclasses import replace

from h5ckpt._write.files import FileWriter
from h5ckpt._write.plan import Control, Destination, Written
from h5ckpt._write.saves import Output, SaveControl, SavePlan


def execute(save: SavePlan, control: SaveControl, writer: FileWriter) -> Written:
    """Return once the save is committed. After a failure, whatever was there before still is."""

    def write(output: Output, file_control: Control) -> Written:
        return writer.write(output.plan, Destination(output.location, mode, save.tuning), file_control)

    began_at, commits = time.perf_counter(), [commit.prepared() for commit in save.commits]
    mode = replace(save.mode, rights=next(filter(None, (commit.rights() for commit in commits)), save.mode.rights))
    written = Written(0, 0.0, 0.0) if save.output is None else write(save.output, control)
    for commit in commits:
        written = commit.carry_out(written, save, control, lambda output: write(output, _CommitControl(control)))
    return written._replace(syncing_seconds=time.perf_counter() - began_at - written.writing_seconds)


class _CommitControl(Control):
    """For a file that a commit writes, whose bytes are none of the payloads."""

    def __init__(self, control: Control) -> None:
        self._control = control

    def check_before_commit(self) -> None:
        self._control.check_before_commit()
