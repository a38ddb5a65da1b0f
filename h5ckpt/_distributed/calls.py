"""Sharded saves and loads in one call, with or without a process group."""

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import torch
from typing_extensions import Unpack

from h5ckpt._distributed.planning import sharded_request
from h5ckpt._format.renaming import Rename
from h5ckpt._ranks import Group, ranks_of
from h5ckpt._restore.into import LoadOptions
from h5ckpt._restore.report import IncompatibleKeys
from h5ckpt._save.api import Saver, engine_of
from h5ckpt._save.futures import SaveResult
from h5ckpt._save.options import SaveKeywords, SaveOptions
from h5ckpt._storage.locating import PathLike, StorageOptions, locate_place


def save(
    state: Any,
    directory: PathLike,
    *,
    group: Group = None,
    saver: Saver | None = None,
    storage_options: StorageOptions = None,
    **options: Unpack[SaveKeywords],
) -> SaveResult:
    """Save a state that is sharded or replicated over the ranks as one folder. Every rank must call this.

    Each rank gets back what it saved, and what is equal on several ranks is written once.
    A checkpoint already in the folder stays whole until the new one is committed.

    Args:
        state: An `AppState`, or any tree that `h5ckpt.save` takes, with DTensors and `PerRank` anywhere in it.
        directory: A folder that all ranks share, or an fsspec URI.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
        saver: Whose settings and staging memory to use. By default, the shared one.
        options: The keywords of `h5ckpt.save`.
    """
    engine, folder = engine_of(saver), locate_place(directory, storage_options)
    return engine.submit(sharded_request(state, folder, SaveOptions.of(options), engine, group), blocking=True).result()


def async_save(
    state: Any,
    directory: PathLike,
    *,
    group: Group = None,
    saver: Saver | None = None,
    storage_options: StorageOptions = None,
    **options: Unpack[SaveKeywords],
) -> Future[SaveResult]:
    """Like `save`, but return once this rank's share is captured. The future resolves when the index is committed."""
    engine, folder = engine_of(saver), locate_place(directory, storage_options)
    return engine.submit(sharded_request(state, folder, SaveOptions.of(options), engine, group))


def load(
    state: Any,
    directory: PathLike,
    *,
    key: str | None = None,
    strict: bool = True,
    skip_per_rank: bool = False,
    read_once: bool | None = None,
    rename: Rename = None,
    ignore: str | Iterable[str] = (),
    device: str | int | torch.device | None = None,
    group: Group = None,
    verify: bool = True,
    allow_pickle: bool = False,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> IncompatibleKeys:
    """Fill `state` in place, each rank reading only its own shards, on any number of ranks. Every rank must call this.

    Works as `h5ckpt.load_into` does, and a failure on one rank raises on all.

    Args:
        skip_per_rank: If the number of ranks has changed, leave `PerRank` values and `RNGState` as they are
            rather than raise.
        read_once: Have bytes that several ranks need read by one of them, and sent to the others. By default, yes for
            object stores and no for file systems.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
    """
    place, ranks = locate_place(directory, storage_options), ranks_of(group)
    options = LoadOptions(key, strict, rename, ignore, device, allow_pickle, progress, ranks, skip_per_rank, read_once)
    return options.fill(state, place, verify)
