"""Opens a checkpoint of any format. Imports torch only for the formats that need it."""

from collections.abc import Iterator
from contextlib import contextmanager

from h5ckpt._errors import CheckpointError, listed, logger
from h5ckpt._format.shards import INDEX_NAME
from h5ckpt._io import pending
from h5ckpt._io.locations import Location, Place
from h5ckpt._io.sources import Source
from h5ckpt._readers.identify import identify
from h5ckpt._readers.safetensors import open_safetensors
from h5ckpt._stores.base import Checkpoint
from h5ckpt._stores.hdf5 import Hdf5View, Unusable, parsing
from h5ckpt._stores.opening import open_native
from h5ckpt._stores.sharded import open_sharded

_SAFETENSORS_INDEX = ".safetensors.index.json"


@contextmanager
def identified(location: Location) -> Iterator[tuple[Location, Source, str]]:
    """Give the file that stands for `location`, its bytes and its kind. It is closed only if the body fails."""
    pending.wait_for(location.identity)
    try:
        source = location.open()
    except IsADirectoryError:
        assert isinstance(location, Place)
        location = _main_file(location)
        source = location.open()
    try:
        kind = identify(source)
        logger.debug("%s: recognised as %s", source.name, kind)
        yield location, source, kind
    except BaseException:
        source.close()
        raise


def _main_file(folder: Place) -> Place:
    names = sorted(folder.entries())
    if INDEX_NAME in names:
        return folder.child(INDEX_NAME)
    for suffix in (_SAFETENSORS_INDEX, ".safetensors"):
        found = [name for name in names if name.endswith(suffix)]
        if len(found) == 1 and "-of-" not in found[0]:
            return folder.child(found[0])
    if any(name.startswith("step-") for name in names):
        remedy = "Use CheckpointManager(folder).load_latest(), or name one step."
    elif ".metadata" in names:
        remedy = "It is in torch.distributed.checkpoint's own format: read it with dcp.load, then save it again."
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
    rank: int | None = None,
) -> Checkpoint:
    """With `tolerant`, damage shows when it is read. With `rank`, the per-rank values of other ranks are None."""
    with identified(location) as found:
        return open_identified(*found, verify=verify, allow_pickle=allow_pickle, tolerant=tolerant, rank=rank)


def open_identified(
    location: Location,
    source: Source,
    kind: str,
    *,
    verify: bool,
    allow_pickle: bool,
    tolerant: bool = False,
    rank: int | None = None,
) -> Checkpoint:
    if kind == "hdf5" and (checkpoint := open_native(source, verify=verify, tolerant=tolerant)) is not None:
        if checkpoint.manifest.shards is None:
            return checkpoint
        return open_sharded(checkpoint, location, verify=verify, tolerant=tolerant, rank=rank)
    if kind == "hdf5":
        view = _cerebras_view(source)
        from h5ckpt._readers.cerebras.opening import open_cerebras

        return open_cerebras(view)
    if kind == "torch":
        from h5ckpt._readers.torch_files import open_torch_file

        return open_torch_file(source, allow_pickle=allow_pickle)
    return open_safetensors(location, source, is_index=kind == "safetensors-index")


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
