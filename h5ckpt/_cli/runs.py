"""Runs as the commands see them, and `h5ckpt ls RUN`."""

import datetime
import json
from argparse import Namespace
from contextlib import closing, suppress
from typing import Any

from h5ckpt._cli import TROUBLE, complain, counted, say
from h5ckpt._cli.entries import json_value
from h5ckpt._errors import CheckpointError, NewerFormatError, listed, malformed, size_text
from h5ckpt._format.nodes import children
from h5ckpt._format.shards import INDEX_NAME, SHARED_FILE
from h5ckpt._load.opening import open_checkpoint
from h5ckpt._read.folders import files_in, layout_of
from h5ckpt._read.sharded import Viewer
from h5ckpt._read.validation import read_spec
from h5ckpt._runs.folder import Listing, RunFolder
from h5ckpt._runs.framework_steps import (
    ACCELERATE_FOLDER,
    BEST,
    TRAINER_FOLDER,
    FrameworkStep,
    accelerate_naming,
    trainer_naming,
)
from h5ckpt._runs.retention import KEEP_ALL, Retention
from h5ckpt._runs.run import History, Run, for_each_step
from h5ckpt._runs.steps import STEP_NAME, TRANSIENT_ERRORS, Step
from h5ckpt._storage.locations import Place
from h5ckpt._storage.records import Checkpoint

Row = dict[str, Any]


def folder_of_run(place: Place, retention: Retention = KEEP_ALL) -> RunFolder | None:
    """Return the run of a manager, a Trainer or an accelerator, or None for anything else."""
    entries = place.entries() if place.is_folder() else {}
    if INDEX_NAME in entries:
        return None
    if any(map(STEP_NAME.fullmatch, entries)):
        return RunFolder(place, retention)
    for naming in (trainer_naming, accelerate_naming):
        if any(naming(place, name, size is None) for name, size in entries.items()):
            return RunFolder(place, retention, naming=naming)
    return None


def run_at(place: Place) -> Listing | None:
    if (folder := folder_of_run(place)) is None:
        return None
    listing = folder.settled_listing()
    known = {step.place.basename for step in (*listing.steps.values(), *listing.unfinished.values())}
    for name in sorted(set(filter(STEP_NAME.fullmatch, listing.entries)) - known):
        complain(f"warning: {place.child(name).name} is named like a step, but is not taken for one. Name it alone.")
    return listing


def history_of(place: Place, listing: Listing, is_strict: bool = True) -> History:
    return Run(RunFolder(place)).history(listing.steps, is_strict=is_strict)


def latest_step(place: Place) -> Step | None:
    """Return the step of a run that was saved last, or None if this is no run."""
    if (listing := run_at(place)) is None:
        return None
    if not (steps := history_of(place, listing).steps):
        raise CheckpointError(f"{place.name} has no finished step. `h5ckpt ls` shows what it holds.")
    return steps[max(steps)]


def was_pruned(place: Place, error: Exception) -> bool:
    """Return whether an error is only that a live run removed a checkpoint after it was listed."""
    with suppress(OSError):
        if isinstance(error, FileNotFoundError | CheckpointError):
            if TRAINER_FOLDER.fullmatch(place.basename) or ACCELERATE_FOLDER.fullmatch(place.basename):
                return layout_of(place.entries()) is None
            if STEP_NAME.fullmatch(place.basename) and place.is_folder():  # half removed
                return not place.child(INDEX_NAME).exists()
            return place.basename not in place.parent().entries()
    return False


def list_run(run: Place, listing: Listing, options: Namespace) -> int:
    if options.glob or options.depth or options.stats:
        raise ValueError(f"{run.name} is a run. GLOB, --depth and --stats are for one step, so name that.")
    found: dict[int, Row | None] = {}
    steps = {**listing.unfinished, **listing.steps}.values()
    for_each_step(lambda step: found.update({step.number: _row(step, listing)}), steps, run)
    rows = [row for _, row in sorted(found.items()) if row is not None]
    _note_history(rows, run, listing)
    shared_bytes = sum(size or 0 for name, size in listing.entries.items() if SHARED_FILE.fullmatch(name))
    nbytes = shared_bytes + sum(row["own_bytes"] or 0 for row in rows)
    if options.json:
        print(json.dumps({"run": run.name, "bytes": nbytes, "shared_bytes": shared_bytes, "steps": rows}, indent=1))
    else:
        shared = f", of which {size_text(shared_bytes)} is shared" if shared_bytes else ""
        say(f"{run.name}: {counted(len(rows), 'step')}, {size_text(nbytes)} on disk{shared}")
        _print_table(rows)
    return TROUBLE if any(row["state"] == "unreadable" for row in rows) else 0


def _note_history(rows: list[Row], run: Place, listing: Listing) -> None:
    history, whole = history_of(run, listing, is_strict=False), {row["step"] for row in rows if row["state"] == "whole"}
    diverged: dict[int, list[str]] = {}
    # An abandoned step is compared with all before it, which is where a user looks for the cause of a rollback.
    for steps in (listing.steps, history.steps) if history.abandoned else (history.steps,):
        with suppress(FileNotFoundError):  # pruned meanwhile
            readable = {number: step for number, step in steps.items() if number in whole}
            found = Run(RunFolder(run)).diverged(history._replace(steps=readable))
            diverged.update((number, found.get(number, [])) for number in readable)
    for row in rows:
        row.update(abandoned=row["step"] in history.abandoned, diverged=diverged.get(row["step"], []))


def _row(step: Step, listing: Listing) -> Row | None:
    """Return None for a step that was pruned meanwhile."""
    row: Row = {"step": step.number, "path": step.place.name, "sharded": step.is_folder, "state": "whole"}
    row.update(dict.fromkeys(["problem", "time", "metrics", "own_bytes", "shared_bytes"]))
    try:
        sizes = files_in(step.place) if step.is_folder else {"": listing.entries[step.place.basename]}
        row["own_bytes"] = sum(size or 0 for size in sizes.values())
        if step.number not in listing.steps:
            return {**row, "state": "unfinished"}
        time = datetime.datetime.fromtimestamp(step.commit_file.modified()).astimezone()
        row["time"] = time.isoformat(timespec="seconds")
        if isinstance(step, FrameworkStep):
            step.check_whole(contents := step.contents())
            metrics = {name: value for name, value in (contents.metrics or {}).items() if name != BEST}
            return {**row, "sharded": INDEX_NAME in sizes, "metrics": metrics}
        spec = read_spec(step.commit_file, tolerant=True)
        with malformed(step.place.name, "the metadata"):
            row["metrics"] = json_value(dict(children(spec.metadata) or ()).get("metrics"))
        with closing((checkpoint := open_checkpoint(step.place, viewer=Viewer(0))).store):
            row["shared_bytes"] = _shared_bytes(checkpoint)
    except (OSError, CheckpointError) as error:
        if was_pruned(step.place, error):
            return None
        is_damaged = isinstance(error, CheckpointError) and not isinstance(error, (*TRANSIENT_ERRORS, NewerFormatError))
        row.update(state="damaged" if is_damaged else "unreadable", problem=str(error))
    return row


def _shared_bytes(checkpoint: Checkpoint) -> int:
    """This opens each of its files, and so raises if one is missing, cut short or another's."""
    stores = (open_file() for open_file in checkpoint.store.files())
    return sum(record.nbytes for store in stores for record in store.records if record.base and record.link is None)


def _print_table(rows: list[Row]) -> None:
    table = [["step", "time", "own", "shared", "state", "metrics"]]
    for row in rows:
        sizes = ["-" if not row[key] else size_text(row[key]) for key in ("own_bytes", "shared_bytes")]
        metrics = row["metrics"] if isinstance(row["metrics"], dict) else {}
        notes = " ".join(
            f"{key}={value:.6g}" if type(value) is float else f"{key}={value}" for key, value in metrics.items()
        )
        marks = [name for name in ("diverged", "abandoned") if row[name]]
        state = ", ".join(marks) if marks and row["state"] == "whole" else row["state"]
        table.append([str(row["step"]), (row["time"] or "-")[:19].replace("T", " "), *sizes, state, notes])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        cells = zip(line, "><>><<", widths, strict=True)
        say("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())
    for row in rows:
        if row["diverged"]:
            say(f"step {row['step']} has NaN or inf in {listed(row['diverged'], 3)}")
        if row["problem"]:
            complain(row["problem"])
