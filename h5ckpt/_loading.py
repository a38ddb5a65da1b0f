"""The public ways to read."""

import inspect as python_inspect
import logging
from contextlib import closing
from typing import Any

import torch

from h5ckpt._errors import logger, size_text
from h5ckpt._io import memory
from h5ckpt._io.files import FileLike, StorageOptions, locate
from h5ckpt._load.filling import Filling, IncompatibleKeys
from h5ckpt._load.info import CheckpointInfo, describe
from h5ckpt._load.placement import MapLocation, check_map_location, is_lazy
from h5ckpt._load.tree import build_tree
from h5ckpt._readers.opening import identified, open_checkpoint, open_identified
from h5ckpt._readers.torch_files import load_torch_file
from h5ckpt._stores.verifying import verify_store

# The last three are those that `torch.load` passes on to pickle.
_TORCH_LOAD_KEYWORDS = {*python_inspect.signature(torch.load).parameters, "encoding", "errors", "fix_imports"} - {"f"}


def load(
    file: FileLike,
    map_location: MapLocation = None,
    *,
    verify: bool = True,
    allow_pickle: bool = False,
    progress: bool = False,
    storage_options: StorageOptions = None,
    **torch_load_kwargs: Any,
) -> Any:
    """Load a checkpoint, after any save that this process still has pending for it.

    Also opens `torch.save`, safetensors and Cerebras files, and sharded folders, whatever their names.

    Args:
        file: A path, an fsspec URI or a binary file object.
        map_location: None gives lazy CPU tensors, read at each use; "cache", lazy ones that are kept after the
            first. A device, a dict or a callable gives plain tensors, as in `torch.load`.
        verify: Check each block against its checksum when it is read.
        allow_pickle: Unpickle values that were pickled, which can run any code. Otherwise they load as placeholders.
        progress: Show a progress bar.
        storage_options: Passed to fsspec for a URI.
        torch_load_kwargs: Passed to `torch.load` for a `torch.save` file, and ignored for other files.
    """
    check_map_location(map_location)
    location, lazy = locate(file, storage_options), is_lazy(map_location)
    _log_memory(location.name, "before")
    with identified(location) as (location, source, kind):
        if kind == "torch":
            with closing(source):
                target = "cpu" if lazy else map_location
                tree = load_torch_file(source, target, allow_pickle=allow_pickle, **torch_load_kwargs)
        else:
            if unknown := sorted(torch_load_kwargs.keys() - _TORCH_LOAD_KEYWORDS):
                raise TypeError(f"load() got an unexpected keyword argument {unknown[0]!r} for {location.name}")
            checkpoint = open_identified(location, source, kind, verify=verify, allow_pickle=allow_pickle)
            try:
                tree = build_tree(checkpoint, map_location, allow_pickle=allow_pickle, progress=progress)
            finally:
                if not lazy:
                    checkpoint.store.close()
    _log_memory(location.name, "after")
    return tree


def _log_memory(file: str, moment: str) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        used, available = size_text(memory.resident_bytes()), size_text(memory.available_bytes())
        logger.debug("%s: memory %s loading: %s used, %s available", file, moment, used, available)


def load_into(
    target: Any,
    file: FileLike,
    *,
    key: str | None = None,
    strict: bool = True,
    verify: bool = True,
    allow_pickle: bool = False,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> IncompatibleKeys:
    """Fill modules, optimizers, tensors, other stateful objects, or a dict or list of them, in place.

    Bytes go from the file to the target's own memory. Plain values in a dict or list are replaced. Keys and
    shapes are checked before anything changes.

    Args:
        target: What to fill.
        file: As for `load`, like the options that are not listed here.
        key: The tensor path of the branch to load, such as "model". By default, the whole tree.
        strict: Refuse missing and unexpected keys. If False, they are passed over and returned.
    """
    checkpoint = open_checkpoint(locate(file, storage_options), verify=verify, allow_pickle=allow_pickle)
    filling = Filling(checkpoint.name, skip_per_rank=not strict)
    saved = build_tree(checkpoint, key=key, allow_pickle=allow_pickle, mark_ranks=True)
    filling.plan(target, saved, (key or "").strip("/"))
    filling.refuse_misfits(strict)
    filling.run(progress)
    return IncompatibleKeys(filling.missing, filling.unexpected + filling.skipped)


def inspect(file: FileLike, *, allow_pickle: bool = False, storage_options: StorageOptions = None) -> CheckpointInfo:
    """Give a checkpoint's tree, tensors, sizes and metadata, without reading tensor data.

    `allow_pickle` matters only for a `torch.save` file that holds more than weights.
    """
    checkpoint = open_checkpoint(locate(file, storage_options), allow_pickle=allow_pickle)
    with closing(checkpoint.store):
        return describe(checkpoint)


def verify(
    file: FileLike, *, allow_pickle: bool = False, progress: bool = False, storage_options: StorageOptions = None
) -> None:
    """Read a whole checkpoint, and raise `CorruptCheckpointError` naming each damaged tensor.

    `allow_pickle` matters only for a `torch.save` file that holds more than weights.
    """
    checkpoint = open_checkpoint(locate(file, storage_options), allow_pickle=allow_pickle, tolerant=True)
    with closing(checkpoint.store):
        verify_store(checkpoint.store, progress)
