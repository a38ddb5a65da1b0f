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
from h5ckpt._load.identify import identify
from h5ckpt._load.opening import open_identified
from h5ckpt._runs.steps import STEP_NAME
from h5ckpt._stores.copying import Copier, DestinationTaken
from h5ckpt._stores.verifying import verify_store

_ONLY_OURS = "Make one file of it with `h5ckpt convert`, or copy it with another tool and run `h5ckpt verify`."


def run(options: Namespace) -> int:
    source = locate_place(options.source, options.storage_options)
    destination = locate_place(options.destination, options.storage_options)
    for place in (source, destination):
        if isinstance(place, LocalPath) and place.exists() and not (place.is_folder() or os.path.isfile(place.path)):
            raise ValueError(f"{place.name} is a pipe or a device, which cannot be read back. Name a file or a URI.")

    def verify_foreign(file: Source) -> bool:
        if (kind := identify(file)) in ("dcp", "index"):
            raise CheckpointError(f"{source.name} is only the index of a checkpoint. {_ONLY_OURS}")
        opened = open_identified(source, file, kind, verify=True, allow_pickle=False, tolerant=True, may_be_lost=True)
        verify_store(opened.store)
        return False  # their checksums leave much out

    copier = Copier(progress=shows_progress(), verify_foreign=verify_foreign)
    if (listing := run_at(source)) is None:
        return _copy(copier, source, _name_for(source, destination, options.destination), options)
    if not listing.steps:
        raise CheckpointError(f"{source.name} has no finished step to copy. `h5ckpt ls` shows what it holds.")
    if destination.exists() and not destination.is_folder():
        raise CheckpointError(f"{destination.name} is a file, and {source.name} is a run. Name a folder.")
    steps = [step.place for step in reversed(listing.steps.values())]  # a copy that is cut off has the newest
    status = max(_copy(copier, step, destination.child(step.basename), options, is_in_run=True) for step in steps)
    others = listing.entries.keys() - {step.basename for step in steps}
    if left := sorted(name for name in others if not SHARED_FILE.fullmatch(name) and not name.startswith(".")):
        complain(f"warning: only finished steps are copied, so not {listed(left)}")
    return status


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


def _copy(copier: Copier, source: Place, destination: Place, options: Namespace, is_in_run: bool = False) -> int:
    if source.identity == destination.identity:
        raise ValueError(f"{destination.name} is {source.name} itself. Name another place.")
    before = copier.copied_bytes
    try:
        copier.copy(source, destination, replace=options.force)
    except DestinationTaken as error:
        complain(f"{error} Pass --force to overwrite it.")
        return TROUBLE
    except FAILURES as error:
        return 0 if is_in_run and was_pruned(source, error) else outcome_of(error)
    copied = copier.copied_bytes - before
    say(f"{destination.name}: " + (f"copied, {size_text(copied)}" if copied else "there already"))
    return 0
