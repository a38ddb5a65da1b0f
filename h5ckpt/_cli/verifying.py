"""`h5ckpt verify`."""

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing

from h5ckpt._cli.output import FAILURES, TROUBLE, complain, outcome_of, say, shows_progress
from h5ckpt._cli.runs import run_at, was_pruned
from h5ckpt._foreign.dcp import METADATA_NAME
from h5ckpt._format.seal import SEAL_BYTES, SEAL_WITHIN_BYTES, find_seal
from h5ckpt._format.shards import INDEX_NAME, RANK_FILE, SHARED_FILE
from h5ckpt._format.suffixes import HDF5_SUFFIXES, SAFETENSORS_SUFFIXES, Named, named_as
from h5ckpt._format.zips import USER_BLOCK
from h5ckpt._io.files import locate_place
from h5ckpt._io.locations import Place
from h5ckpt._load.opening import identified, open_identified
from h5ckpt._load.verifying import verify_checkpoint
from h5ckpt._stores.verifying import Findings

# Other `.bin`, `.pkl` and `.tar` files may hold anything, so those count if they start as a zip archive does.
_SURE_SUFFIXES = *HDF5_SUFFIXES, *SAFETENSORS_SUFFIXES, ".pt", ".pth", ".ckpt"
# What Transformers and Accelerate write with torch.save.
_FRAMEWORK_FILE = re.compile(
    r"(random_states|custom_checkpoint)_\d+\.pkl"
    r"|(.*pytorch_model|adapter_model|optimizer|scheduler|sampler|dl_state_dict|training_args).*\.bin"
)
_SHARD_INDEX = re.compile(r"(?P<stem>[^.]+)\.(safetensors|bin)\.index\.json")
_MOST_DEPTH = 3  # as in a Trainer's output folder: checkpoint-500/optimizer_0/.metadata


def run(options: Namespace) -> int:
    findings: Findings = {}
    statuses = []
    for file in options.files:
        try:
            place = locate_place(file, options.storage_options)
            # A folder that holds none is opened too, for the error that says so.
            places = list(_checkpoints_in(place, _MOST_DEPTH) if place.is_folder() else ()) or [place]
        except FAILURES as error:
            statuses.append(outcome_of(error))
            continue
        outcomes = {_verify(found, options, findings, found is not place) for found in places}
        if outcomes == {None}:
            complain(f"Each checkpoint in {place.name} was removed before it could be verified. Try again.")
        statuses.append(max((status for status in outcomes if status is not None), default=TROUBLE))
    return max(statuses)


def _checkpoints_in(folder: Place, depth: int) -> Iterator[Place]:
    entries = folder.entries()
    if INDEX_NAME in entries or METADATA_NAME in entries:
        yield folder
    if (listing := run_at(folder)) is not None:
        yield from (step.place for step in listing.steps.values())
        for step in listing.unfinished.values():
            say(f"{step.place.name}: unfinished, so it is no step")
        taken = {step.place.basename for step in (*listing.steps.values(), *listing.unfinished.values())}
        entries = {name: size for name, size in entries.items() if name not in taken}
    # These are verified with the checkpoints that need them.
    shards = [
        rf"{re.escape(found['stem'])}-\d+-of-\d+\.{found[2]}" for found in map(_SHARD_INDEX.fullmatch, entries) if found
    ]
    is_part = re.compile("|".join([r"\..*", re.escape(INDEX_NAME), RANK_FILE.pattern, SHARED_FILE.pattern, *shards]))
    for name, size in sorted(entries.items()):
        if size is None and depth > 1 and not name.startswith("."):
            yield from _checkpoints_in(folder.child(name), depth - 1)
        elif size is not None and not is_part.fullmatch(name) and _is_checkpoint(folder.child(name)):
            yield folder.child(name)


def _is_checkpoint(file: Place) -> bool:
    name = file.basename
    if name.lower().endswith(_SURE_SUFFIXES) or _FRAMEWORK_FILE.fullmatch(name) or _SHARD_INDEX.fullmatch(name):
        return not name.startswith("tf_model")
    try:
        with closing(file.open()) as source:
            head = source.read(0, SEAL_WITHIN_BYTES + SEAL_BYTES)
    except OSError as error:  # verifying it tells why it cannot be read
        return not isinstance(error, FileNotFoundError) and named_as(name) is not Named.OTHER
    return (
        find_seal(head) is not None
        or head.startswith(USER_BLOCK)
        or (named_as(name) is Named.TORCH and head[:2] == b"PK")
    )


def _verify(place: Place, options: Namespace, findings: Findings, is_in_folder: bool) -> int | None:
    """Give the exit status, or None for a checkpoint that was pruned meanwhile."""
    try:
        with identified(place) as found:
            # `training_args.bin` is one object, which can be checked without being built.
            checkpoint = open_identified(
                *found, verify=True, allow_pickle=options.allow_pickle, tolerant=True, may_be_lost=is_in_folder
            )
        with closing(checkpoint.store):
            verify_checkpoint(checkpoint, shows_progress(), findings=findings)
    except FAILURES as error:
        return None if is_in_folder and was_pruned(place, error) else outcome_of(error)
    say(f"{place.name}: " + ("OK" if checkpoint.spec.checksums else "readable, but it has no checksums to verify"))
    return 0
