"""`h5ckpt verify`."""

from argparse import Namespace
from collections.abc import Iterator

from h5ckpt._cli import FAILURES, TROUBLE, complain, outcome_of, say, shows_progress
from h5ckpt._cli.runs import run_at, was_pruned
from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._load.verifying import verify_one
from h5ckpt._read.folders import checkpoints_among, require_whole
from h5ckpt._read.validation import Findings
from h5ckpt._runs.framework_steps import FrameworkStep
from h5ckpt._storage import locate_place
from h5ckpt._storage.locations import Place

_MOST_DEPTH = 3  # as in a Trainer's output folder: checkpoint-500/optimizer_0/.metadata


def run(options: Namespace) -> int:
    findings: Findings = {}
    statuses: list[int] = []
    for file in options.files:
        try:
            place = locate_place(file, options.storage_options)
            # A folder that holds none is opened too, for the error that says so.
            places = list(_checkpoints_in(place, _MOST_DEPTH, statuses) if place.is_folder() else ()) or [place]
        except FAILURES as error:
            statuses.append(outcome_of(error))
            continue
        outcomes = {_verify(found, options, findings, found is not place) for found in places}
        if outcomes == {None}:
            complain(f"Each checkpoint in {place.name} was removed before it could be verified. Try again.")
        statuses.append(max((status for status in outcomes if status is not None), default=TROUBLE))
    return max(statuses)


def _checkpoints_in(folder: Place, depth: int, statuses: list[int]) -> Iterator[Place]:
    entries = folder.entries()
    try:
        require_whole(folder)
    except CorruptCheckpointError as error:
        statuses.append(0 if was_pruned(folder, error) else outcome_of(error))
    if (listing := run_at(folder)) is not None:
        for step in listing.steps.values():
            is_ours = not isinstance(step, FrameworkStep)
            yield from [step.place] if is_ours else _checkpoints_in(step.place, _MOST_DEPTH, statuses)
        for step in listing.unfinished.values():
            say(f"{step.place.name}: unfinished, so it is no step")
            if isinstance(step, FrameworkStep):  # its weights may be of use all the same
                yield from _checkpoints_in(step.place, _MOST_DEPTH, statuses)
        taken = {step.place.basename for step in (*listing.steps.values(), *listing.unfinished.values())}
        entries = {name: size for name, size in entries.items() if name not in taken}
    yield from checkpoints_among(folder, entries)
    for name, size in sorted(entries.items()):
        if size is None and depth > 1 and not name.startswith("."):
            yield from _checkpoints_in(folder.child(name), depth - 1, statuses)


def _verify(place: Place, options: Namespace, findings: Findings, is_in_folder: bool) -> int | None:
    """Return the exit status, or None for a checkpoint that was pruned meanwhile."""
    try:
        has_checksums = verify_one(
            place,
            is_member=is_in_folder,
            allow_pickle=options.allow_pickle,
            progress=shows_progress(),
            findings=findings,
        )
    except FAILURES as error:
        return None if is_in_folder and was_pruned(place, error) else outcome_of(error)
    say(f"{place.name}: " + ("OK" if has_checksums else "readable, but it has no checksums to verify"))
    return 0
