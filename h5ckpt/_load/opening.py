"""Opens a checkpoint of any format. Imports torch only for the formats that need it."""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from h5ckpt._errors import CheckpointError, listed, logger
from h5ckpt._foreign import dcp
from h5ckpt._foreign.cerebras.opening import open_cerebras
from h5ckpt._foreign.hugging_face import open_index, weights_among
from h5ckpt._foreign.safetensors import open_safetensors
from h5ckpt._foreign.torch_files import Refused, TorchFile, end_at_first_torch_file, is_zip, open_torch_file
from h5ckpt._foreign.torch_values import NEEDS_TORCH
from h5ckpt._format.nodes import type_of
from h5ckpt._format.seal import SEAL_BYTES, SEAL_WITHIN_BYTES, find_seal
from h5ckpt._format.shards import INDEX_NAME
from h5ckpt._io.locations import Location, Place
from h5ckpt._io.sources import Source
from h5ckpt._load.identify import Format, identify
from h5ckpt._stores.base import Checkpoint
from h5ckpt._stores.bases import attach_bases
from h5ckpt._stores.folders import ACCELERATE, ONE_STATE_FILE, latest_of
from h5ckpt._stores.hdf5 import Hdf5View, Unusable, parsing
from h5ckpt._stores.opening import is_intact, open_native
from h5ckpt._stores.rank_values import ONE_PROCESS, Viewer
from h5ckpt._stores.sharded import open_sharded


@contextmanager
def identified(location: Location) -> Iterator[tuple[Location, Source, Format]]:
    """Give the file that stands for `location`, its bytes and its kind. It is closed only if the body fails."""
    location.wait_for_saves()
    try:
        source = location.open()
    except IsADirectoryError:
        assert isinstance(location, Place)
        location = _main_file(location)
        source = location.open()
    try:
        if not isinstance(location, Place):
            _end_at_first_checkpoint(source)
        kind = identify(source)
        logger.debug("%s: recognised as %s", source.name, kind.value)
        yield location, source, kind
    except BaseException:
        source.close()
        raise


def _end_at_first_checkpoint(source: Source) -> None:
    """A stream may hold several, one after another."""
    whole, seal = source.size, find_seal(source.read(0, SEAL_WITHIN_BYTES + SEAL_BYTES))
    if seal is not None and seal.file_size <= whole:
        source.size = seal.file_size
        if seal.file_size == whole or is_intact(source, seal):
            return
        source.size = whole
    with suppress(CheckpointError):  # opening it says what is wrong
        end_at_first_torch_file(source)


def _main_file(folder: Place) -> Place:
    names = sorted(folder.entries())
    if INDEX_NAME in names or folder.child(INDEX_NAME).exists():  # a listing can lag on NFS
        return folder.child(INDEX_NAME)
    if ONE_STATE_FILE.commit_file in names and latest_of(folder, [ONE_STATE_FILE, ACCELERATE]) is ONE_STATE_FILE:
        return folder.child(ONE_STATE_FILE.commit_file)
    if (name := dcp.METADATA_NAME if dcp.METADATA_NAME in names else weights_among(names, folder.name)) is not None:
        return folder.child(name)
    if any(name.startswith("step-") for name in names):
        remedy = "Use CheckpointManager(folder).load_latest(), or name one step."
    elif any(name.endswith(".distcp") for name in names):
        remedy = f"It has no {dcp.METADATA_NAME}, so DCP's save never finished, or a copy left out hidden files."
    elif any(name.startswith("rank-") for name in names):
        remedy = f"It has no {INDEX_NAME}, so its sharded save never finished. Use an earlier checkpoint."
    else:
        remedy = f"Name a file in it: it holds {listed(names, 5) or 'nothing'}."
    raise CheckpointError(f"{folder.name} is a folder that is not one checkpoint. {remedy}")


def open_checkpoint(
    location: Location,
    *,
    verify: bool = True,
    allow_pickle: bool = False,
    tolerant: bool = False,
    viewer: Viewer = ONE_PROCESS,
) -> Checkpoint:
    """With `tolerant`, damage shows when it is read."""
    with identified(location) as found:
        return open_identified(*found, verify=verify, allow_pickle=allow_pickle, tolerant=tolerant, viewer=viewer)


class _Options(NamedTuple):
    verify: bool
    allow_pickle: bool
    tolerant: bool = False
    viewer: Viewer = ONE_PROCESS
    may_be_lost: bool = False  # a torch.save file may then hold nothing that we can rebuild


def open_identified(location: Location, source: Source, kind: Format, **options: Any) -> Checkpoint:
    return _OPENERS[kind](location, source, _Options(**options))


def _open_hdf5(location: Location, source: Source, options: _Options) -> Checkpoint:
    verify, tolerant = options.verify, options.tolerant
    if (checkpoint := open_native(source, verify=verify, tolerant=tolerant)) is None:
        return open_cerebras(_cerebras_view(source))
    if checkpoint.spec.shards is not None:
        return open_sharded(checkpoint, location, verify=verify, tolerant=tolerant, viewer=options.viewer)
    attach_bases(checkpoint, location, verify=verify, tolerant=tolerant or not verify)
    return checkpoint


def _open_torch(location: Location, source: Source, options: _Options) -> Checkpoint:
    verify, allow_pickle = options.verify, options.allow_pickle
    found = scan_torch_file(source, verify=verify, allow_pickle=allow_pickle, may_be_lost=options.may_be_lost)
    if found is not None:
        return found.checkpoint
    from h5ckpt._load.torch_files import open_through_torch

    return open_through_torch(source, verify=verify, allow_pickle=allow_pickle)


def _part_opener(location: Location, options: _Options) -> Callable[[Source], Checkpoint]:
    def open_part(part: Source) -> Checkpoint:
        if (kind := identify(part)) not in (Format.TORCH, Format.SAFETENSORS) and not is_zip(part):  # torch-compatible
            raise CheckpointError(f"{part.name} is neither a torch.save nor a safetensors file. Fetch it again.")
        return _OPENERS[kind](location, part, _Options(options.verify, options.allow_pickle, may_be_lost=True))

    return open_part


_OPENERS: dict[Format, Callable[[Location, Source, _Options], Checkpoint]] = {
    Format.HDF5: _open_hdf5,
    Format.TORCH: _open_torch,
    Format.SAFETENSORS: lambda location, source, options: open_safetensors(source, verify=options.verify),
    Format.DCP: lambda location, source, options: dcp.open_dcp(location, source, _part_opener(location, options)),
    Format.INDEX: lambda location, source, options: open_index(location, source, _part_opener(location, options)),
}


def scan_torch_file(
    source: Source, *, verify: bool, allow_pickle: bool, may_be_lost: bool = False, encoding: str = "utf-8"
) -> TorchFile | None:
    """Give None for a file that holds more than we rebuild, if the caller has let `torch.load` build all of that."""
    try:
        found = open_torch_file(source, verify=verify, encoding=encoding)
    except Refused:
        if allow_pickle:
            return None
        raise
    if found.unknown and (allow_pickle or _torch_would_load(found)):
        return None
    if type_of(found.checkpoint.spec.tree) == "unsaved" and not may_be_lost:
        raise CheckpointError(
            f"{source.name} is a torch.save file that holds one object, and building that runs its code. "
            f"If you trust the file, pass allow_pickle=True. The object is a {min(found.unknown)}."
        ) from pickle.UnpicklingError(min(found.unknown))
    return found


def _torch_would_load(found: TorchFile) -> bool:
    if sys.modules.get("torch") is None and found.unknown != {NEEDS_TORCH}:  # so nothing can have been allowed
        return False
    from h5ckpt._load.torch_files import passes_for_weights

    return passes_for_weights(found)


def _cerebras_view(source: Source) -> Hdf5View:
    try:
        view = Hdf5View(source)
        with parsing():
            attributes, members = view.file.attrs, list(view.file.id)
            if "__spec__" in attributes:
                return view
            keras = "keras_version" in attributes or bool({b"model_weights", b"layers", b"vars"} & {*members})
    except Unusable as fault:
        raise CheckpointError(f"{source.name} {fault}. Use another copy of it.") from fault
    view.close()
    if keras:
        raise CheckpointError(f"{source.name} is a Keras HDF5 file, not an h5ckpt checkpoint. Open it with Keras.")
    raise CheckpointError(
        f"{source.name} is an HDF5 file, but not an h5ckpt or Cerebras checkpoint: it has no '.h5ckpt' group, "
        f"only {listed([name.decode(errors='replace') for name in members], 5) or 'an empty root'}. Open it with h5py."
    )
