"""`h5ckpt copy`."""

import os
from argparse import Namespace

from h5ckpt._cli import FAILURES, TROUBLE, complain, outcome_of, say, shows_progress
from h5ckpt._cli.runs import folder_of_run, history_of, latest_step, run_at, was_pruned
from h5ckpt._errors import CheckpointError, listed, size_text
from h5ckpt._format.shards import OWN_FILES, RANK_FILE, SHARED_FILE
from h5ckpt._load.opening import Format, identify, open_identified
from h5ckpt._load.verifying import verify_data
from h5ckpt._read.copier import Copier, DestinationTaken
from h5ckpt._read.folders import layout_of, matching
from h5ckpt._read.validation import verify_store
from h5ckpt._runs.folder import Listing
from h5ckpt._runs.framework_steps import ACCELERATE_FOLDER, TRAINER_FOLDER
from h5ckpt._runs.steps import STEP_NAME, Step, last_of
from h5ckpt._storage import locate_place
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place
from h5ckpt._storage.sources import Source

_OTHER_TOOL = "Copy it with another tool, and run `h5ckpt verify`."
# How often a run is listed, if its trainer keeps pruning the newest step before that is copied.
_MOST_LISTINGS = 3


def run(options: Namespace) -> int:
    source = locate_place(options.source, options.storage_options)
    destination = locate_place(options.destination, options.storage_options)
    for place in (source, destination):
        if isinstance(place, LocalPath) and place.exists() and not (place.is_folder() or os.path.isfile(place.path)):
            raise ValueError(f"{place.name} is a pipe or a device, which cannot be read back. Name a file or a URI.")

    def verify_foreign(file: Source) -> bool:
        if (kind := identify(file)) in (Format.DCP, Format.INDEX):
            raise CheckpointError(f"{source.name} is only the index of a checkpoint. Name its folder.")
        opened = open_identified(source, file, kind, verify=True, allow_pickle=False, tolerant=True, may_be_lost=True)
        verify_store(opened.store)
        return False  # their checksums leave much out

    copier = Copier(
        progress=shows_progress(), keeps_rights=True, verify_foreign=verify_foreign, verify_member=verify_data
    )
    if (listing := run_at(source)) is None:
        return _copy(copier, source, _name_for(source, destination, options.destination), options) or 0
    if not listing.steps:
        raise CheckpointError(f"{source.name} has no finished step to copy. `h5ckpt ls` shows what it holds.")
    if source.identity == destination.identity:
        raise ValueError(f"{destination.name} is {source.name} itself. Name another place.")
    if destination.exists() and not destination.is_folder():
        raise CheckpointError(f"{destination.name} is a file, and {source.name} is a run. Name a folder.")
    if layout_of(destination.entries()):
        raise CheckpointError(f"{destination.name} is one checkpoint, and {source.name} is a run. Name another folder.")
    if not options.force:
        _refuse_another_run(source, listing, destination)
    destination.make_folder(True, source.rights_of_copy())
    status = _RunCopy(copier, source, destination, options).carry_out(listing)
    others = listing.entries.keys() - {step.place.basename for step in listing.steps.values()}
    if left := sorted(name for name in others if not SHARED_FILE.fullmatch(name) and not name.startswith(".")):
        complain(f"warning: only finished steps are copied, so not {listed(left)}")
    return status


def _refuse_another_run(source: Place, listing: Listing, destination: Place) -> None:
    if (theirs := run_at(destination)) is not None:
        last, other = (
            last_of(history_of(*run, is_strict=False).stamps) for run in ((source, listing), (destination, theirs))
        )
        if last and other and not last.shares_run_with(other):
            raise CheckpointError(
                f"{destination.name} is another run than {source.name}, so nothing was copied. Name a new folder."
            )


class _RunCopy:
    def __init__(self, copier: Copier, source: Place, destination: Place, options: Namespace) -> None:
        self._copier, self._source, self._destination, self._options = copier, source, destination, options
        self._theirs = _steps_in(destination)
        self._statuses: dict[int, int | None] = {}  # None for a step that was pruned meanwhile
        self._taken: set[int] = set()

    def carry_out(self, listing: Listing) -> int:
        steps = listing.steps
        common = [step for step in reversed(steps.values()) if step.number in self._theirs]
        if common and all(self._is_refused(step) for step in common):
            raise CheckpointError(
                f"{self._destination.name} seems to be another run, as each step that both have differs, so nothing "
                "was copied. Name a new folder."
            )
        for _ in range(_MOST_LISTINGS):
            for step in reversed(steps.values()):  # a copy that is cut off has the newest
                self._copy(step)
            if steps and self._statuses[newest := max(steps)] is not None:
                if (latest := latest_step(self._destination)) and (later := latest.number) > newest:
                    complain(f"warning: {self._destination.name} also has step {later}, which a resume would take")
                return max(status or 0 for status in self._statuses.values())
            steps = _steps_in(self._source)
        raise CheckpointError(
            f"The newest step of {self._source.name} was removed before it could be copied. "
            "Copy again when the run saves less often, or have it keep more steps."
        )

    def _is_refused(self, step: Step) -> bool:
        self._copy(step)
        return step.number in self._taken

    def _copy(self, step: Step) -> None:
        if step.number in self._statuses:
            return
        copy = type(step)(step.number, self._destination.child(step.place.basename))
        theirs = self._theirs.get(step.number, copy)
        try:
            if theirs.is_folder != copy.is_folder and not copy.is_committed():
                raise DestinationTaken(f"{theirs.place.name} exists, and a resume could take it. Remove it first.")
            self._statuses[step.number] = _copy(self._copier, step.place, copy.place, self._options, is_in_run=True)
        except DestinationTaken as error:
            complain(str(error))
            self._statuses[step.number] = TROUBLE
            self._taken.add(step.number)


def _steps_in(run: Place) -> dict[int, Step]:
    return {} if (folder := folder_of_run(run)) is None else folder.steps()


def _name_for(source: Place, destination: Place, as_typed: str) -> Place:
    """As with `cp`, a folder is copied into. One that is a checkpoint, or its beginning, is copied over."""
    is_folder = source.is_folder()
    layout = layout_of(source.entries()) if is_folder else None
    if is_folder and layout is None:
        raise CheckpointError(f"{source.name} is neither a run nor a finished checkpoint of one. {_OTHER_TOOL}")
    if RANK_FILE.fullmatch(source.basename):
        raise CheckpointError(f"{source.name} is only one rank's part of a sharded checkpoint. Name its folder.")
    names = destination.entries() if destination.is_folder() else None
    is_a_step = any(name.fullmatch(destination.basename) for name in (STEP_NAME, TRAINER_FOLDER, ACCELERATE_FOLDER))
    is_a_step = is_a_step or any(map(OWN_FILES.fullmatch, names or ())) or layout_of(names or ()) is not None
    is_a_step = is_a_step or bool(layout and matching(names or (), layout.owned))
    if (names is not None or as_typed.endswith(("/", os.sep))) and not (is_folder and is_a_step):
        name = source.basename
        return destination.child(source.resolved().basename if name in (os.curdir, os.pardir) else name)
    if is_folder and names is None and destination.exists():
        raise CheckpointError(f"{destination.name} is a file, and {source.name} is a folder. Name a folder.")
    return destination


def _copy(copier: Copier, source: Place, destination: Place, options: Namespace, is_in_run: bool = False) -> int | None:
    """Return the exit status, or None for a step of a run that was pruned meanwhile."""
    if source.identity == destination.identity:
        raise ValueError(f"{destination.name} is {source.name} itself. Name another place.")
    before = copier.copied_bytes
    try:
        copier.copy(source, destination, replace=options.force)
    except DestinationTaken as error:
        raise DestinationTaken(f"{error} Pass --force to overwrite it.") from error
    except FAILURES as error:
        return None if is_in_run and was_pruned(source, error) else outcome_of(error)
    copied = copier.copied_bytes - before
    say(f"{destination.name}: " + (f"copied, {size_text(copied)}" if copied else "there already"))
    return 0
