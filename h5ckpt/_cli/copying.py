"""`h5ckpt copy`."""

import os
from argparse import Namespace

from h5ckpt._cli.output import FAILURES, TROUBLE, complain, outcome_of, say, shows_progress
from h5ckpt._cli.runs import run_at, was_pruned
from h5ckpt._errors import CheckpointError, listed, size_text
from h5ckpt._format.shards import INDEX_NAME, OWN_FILES, RANK_FILE, SHARED_FILE
from h5ckpt._io.files import locate_place
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._io.locations import Place
from h5ckpt._io.sources import Source
from h5ckpt._load.identify import Format, identify
from h5ckpt._load.opening import open_identified
from h5ckpt._runs.folder import Listing, RunFolder
from h5ckpt._runs.steps import STEP_NAME, Step, named_step
from h5ckpt._stores.copying import Copier, DestinationTaken
from h5ckpt._stores.verifying import verify_store

_ONLY_OURS = "Make one file of it with `h5ckpt convert`, or copy it with another tool and run `h5ckpt verify`."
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
            raise CheckpointError(f"{source.name} is only the index of a checkpoint. {_ONLY_OURS}")
        opened = open_identified(source, file, kind, verify=True, allow_pickle=False, tolerant=True, may_be_lost=True)
        verify_store(opened.store)
        return False  # their checksums leave much out

    copier = Copier(progress=shows_progress(), keeps_rights=True, verify_foreign=verify_foreign)
    if (listing := run_at(source)) is None:
        return _copy(copier, source, _name_for(source, destination, options.destination), options) or 0
    if not listing.steps:
        raise CheckpointError(f"{source.name} has no finished step to copy. `h5ckpt ls` shows what it holds.")
    if source.identity == destination.identity:
        raise ValueError(f"{destination.name} is {source.name} itself. Name another place.")
    if destination.exists() and not destination.is_folder():
        raise CheckpointError(f"{destination.name} is a file, and {source.name} is a run. Name a folder.")
    if INDEX_NAME in destination.entries():
        raise CheckpointError(f"{destination.name} is one checkpoint, and {source.name} is a run. Name another folder.")
    destination.make_folder(True, source.rights_of_copy())
    status = _RunCopy(copier, source, destination, options).carry_out(listing)
    others = listing.entries.keys() - {step.place.basename for step in listing.steps.values()}
    if left := sorted(name for name in others if not SHARED_FILE.fullmatch(name) and not name.startswith(".")):
        complain(f"warning: only finished steps are copied, so not {listed(left)}")
    return status


class _RunCopy:
    def __init__(self, copier: Copier, source: Place, destination: Place, options: Namespace) -> None:
        self._copier, self._source, self._destination, self._options = copier, source, destination, options
        self._theirs = RunFolder(destination).steps()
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
                if (later := max(self._theirs, default=newest)) > newest:
                    complain(f"warning: {self._destination.name} also has step {later}, which a resume would take")
                return max(status or 0 for status in self._statuses.values())
            steps = RunFolder(self._source).steps()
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
        copy = named_step(self._destination, step.number, step.is_folder)
        theirs = self._theirs.get(step.number, copy)
        try:
            if theirs.is_folder != copy.is_folder and not copy.is_committed():
                raise DestinationTaken(f"{theirs.place.name} exists, and a resume could take it. Remove it first.")
            self._statuses[step.number] = _copy(self._copier, step.place, copy.place, self._options, is_in_run=True)
        except DestinationTaken as error:
            complain(str(error))
            self._statuses[step.number] = TROUBLE
            self._taken.add(step.number)


def _name_for(source: Place, destination: Place, as_typed: str) -> Place:
    """As with `cp`, a folder is copied into. One that is a sharded checkpoint, or its beginning, is copied over."""
    is_sharded = source.is_folder()
    if is_sharded and not source.child(INDEX_NAME).exists():
        raise CheckpointError(f"{source.name} is neither a run nor a finished sharded checkpoint. {_ONLY_OURS}")
    if RANK_FILE.fullmatch(source.basename):
        raise CheckpointError(f"{source.name} is only one rank's part of a sharded checkpoint. Name its folder.")
    names = destination.entries() if destination.is_folder() else None
    is_a_step = STEP_NAME.fullmatch(destination.basename) or any(map(OWN_FILES.fullmatch, names or ()))
    if (names is not None or as_typed.endswith(("/", os.sep))) and not (is_sharded and is_a_step):
        name = source.basename
        return destination.child(source.resolved().basename if name in (os.curdir, os.pardir) else name)
    if is_sharded and names is None and destination.exists():
        raise CheckpointError(f"{destination.name} is a file, and {source.name} is sharded. Name a folder.")
    return destination


def _copy(copier: Copier, source: Place, destination: Place, options: Namespace, is_in_run: bool = False) -> int | None:
    """Give the exit status, or None for a step of a run that was pruned meanwhile."""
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
