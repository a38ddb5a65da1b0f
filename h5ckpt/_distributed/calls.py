"""Sharded saves and loads in one call, with or without a process group."""

import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner

# `dcp.save` and `dcp.load` add only a warning for each call without a process group, which no thread can filter.
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.checkpoint.state_dict_saver import _save_state_dict

from h5ckpt._distributed import index
from h5ckpt._distributed.outline import Items, Value, snapshot_of
from h5ckpt._distributed.parts import make_parts, parts_to_save, split_replicated
from h5ckpt._distributed.reader import ItemReader
from h5ckpt._distributed.writer import Call, ShardWriter
from h5ckpt._errors import CheckpointError
from h5ckpt._format.names import join
from h5ckpt._io import pending
from h5ckpt._io.files import PathLike, StorageOptions, locate_place
from h5ckpt._io.locations import Place
from h5ckpt._io.progress import Advance
from h5ckpt._load.filling import Filling, IncompatibleKeys
from h5ckpt._load.tree import build_tree
from h5ckpt._readers.opening import open_checkpoint
from h5ckpt._save import groups
from h5ckpt._save.contents import encode_metadata
from h5ckpt._save.engine import Around, Engine
from h5ckpt._save.job import SaveResult
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.saver import Saver, engine_of
from h5ckpt._save.snapshot import Snapshot
from h5ckpt._tensors.shards import Corner, Transfer, is_sharded


def save(
    state: Any,
    directory: PathLike,
    *,
    group: Any = None,
    saver: Saver | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> SaveResult:
    """Save a state that is sharded or replicated over the ranks as one folder. Every rank must call this.

    What several ranks hold is taken to be equal, and written once; wrap what is not in `PerRank`.
    A checkpoint already in the folder stays whole until the new one is committed.

    Args:
        state: An `AppState`, or any tree that `h5ckpt.save` takes, with DTensors in its dicts, lists and tuples.
        directory: A folder that all ranks share, or an fsspec URI.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
        saver: Whose settings and staging memory to use. By default, the shared one.
        options: The keywords of `h5ckpt.save`.
    """
    engine, folder = engine_of(saver), locate_place(directory, storage_options)
    engine.wait()
    pending.wait_for(folder.identity)
    job = ShardedSave(state, folder, SaveOptions(**options), engine, group)
    return job.run(job.parts, None)


def async_save(
    state: Any,
    directory: PathLike,
    *,
    group: Any = None,
    saver: Saver | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Future[SaveResult]:
    """Like `save`, but return once this rank's state is captured. The future resolves when the index is committed.

    Wait for it before destroying the process group.
    """
    folder = locate_place(directory, storage_options)
    return ShardedSave(state, folder, SaveOptions(**options), engine_of(saver), group).start()


class ShardedSave:
    def __init__(self, state: Any, folder: Place, options: SaveOptions, engine: Engine, group: Any) -> None:
        self._called_at = time.perf_counter()
        self._folder, self._options, self._engine = folder, options, engine
        self._group = groups.private_group(engine, group)
        self._stamp = groups.count_call(self._group), os.path.basename(folder.name.rstrip("/"))
        rank, self._world_size = groups.rank_and_size(group)
        self._failure: Exception | None = None
        try:
            encode_metadata(options.metadata, folder.name)
            self._take(state, rank)
        except Exception as error:
            if self._world_size == 1:
                raise
            # The other ranks are on their way to this save, and would otherwise meet our next one.
            self._failure = error
            self._take({}, rank)

    def _take(self, state: Any, rank: int) -> None:
        items = Items(self._folder.name, rank)
        self._outline = items.take(state)
        self._values, self._paths = items.values, items.paths
        self._wholes = {name: (tuple(t.shape), t.dtype, is_sharded(t)) for name, t in items.tensors.items()}
        self.parts = {
            (name, corner): part
            for name, tensor in items.tensors.items()
            for corner, part in parts_to_save(tensor, self._folder.name, self._paths[name]).items()
        }

    def start(self, around: Around = lambda write: write()) -> Future[SaveResult]:
        self._values = {name: snapshot_of(value) for name, value in self._values.items()}
        self._options = dataclasses.replace(self._options, metadata=snapshot_of(self._options.metadata))
        parts, self.parts = self.parts, {}
        return self._engine.async_collective(
            self._folder, parts, lambda staged, snapshot: around(lambda: self.run(staged, snapshot))
        )

    def _flat_state(self, parts: dict[tuple[str, Corner], torch.Tensor]) -> dict[str, Any]:
        by_name: dict[str, dict[Corner, torch.Tensor]] = {name: {} for name in self._wholes}
        for (name, corner), part in parts.items():
            by_name[name].update({corner: part} if self._wholes[name][2] else split_replicated(part, self._world_size))
        wholes = {name: make_parts(shape, dtype, by_name[name]) for name, (shape, dtype, _) in self._wholes.items()}
        # DCP gives each item in turn to the least loaded rank that has it, which balances best in this order.
        order = sorted(wholes, key=lambda name: (not self._wholes[name][2], -wholes[name].nbytes))
        return {
            **{name: wholes[name] for name in order},
            **{name: Value(value) for name, value in self._values.items()},
        }

    def run(self, parts: dict[tuple[str, Corner], torch.Tensor], snapshot: Snapshot | None) -> SaveResult:
        name, staged_at = self._folder.name, time.perf_counter()
        check: Callable[[], None] | None = None if snapshot is None else lambda: snapshot.check_before_commit(name)
        call = Call(self._stamp, self._outline, self._paths, self._failure, check)
        writer = ShardWriter(self._folder, self._options, self._engine, call)
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            metadata = _save_state_dict(
                self._flat_state(parts), writer, self._group, no_dist=self._group is None, planner=planner
            )
        except CheckpointException as error:
            # The ranks agree that it failed. After a lost connection they might not, so then the file stays.
            index.remove_uncommitted(self._folder, [writer.rank_file_name] if writer.rank_file_name else [])
            raise _plain_error(error, name, groups.rank_and_size(self._group)[0]) from None
        except RuntimeError as error:
            raise CheckpointError(
                f"{name} may not have been saved: a rank died or timed out ({error}). "
                "The folder holds the whole of the previous checkpoint or of this one."
            ) from error
        assert writer.rank_file is not None
        done_at, writing = time.perf_counter(), writer.rank_file.writing_seconds
        freed_at = snapshot.caller_freed_at if snapshot is not None and snapshot.caller_free.is_set() else done_at
        nbytes = (metadata.storage_data or {}).get("nbytes", writer.rank_file.nbytes)
        return SaveResult(
            name,
            nbytes,
            freed_at - self._called_at,
            staged_at - self._called_at,
            writing,
            done_at - staged_at - writing,
        )


def _plain_error(error: CheckpointException, file: str, own_rank: int) -> BaseException:
    """DCP's exception escapes `except Exception`."""
    causes = {rank: cause for rank, (cause, _) in error.failures.items()}
    if own_rank in causes:
        return causes[own_rank]
    details = "; ".join(f"on rank {rank}, {cause!r}" for rank, cause in list(causes.items())[:8])
    return CheckpointError(f"{file} was not saved: {details}")


def load(
    state: Any,
    directory: PathLike,
    *,
    key: str | None = None,
    strict: bool = True,
    skip_per_rank: bool = False,
    group: Any = None,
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
        group: The ranks that take part. By default all, or this process alone if there is no process group.
    """
    place = locate_place(directory, storage_options)
    rank, world_size = groups.rank_and_size(group)
    filling = Filling(place.name, rank, world_size, skip_per_rank)

    def plan() -> list[str]:
        checkpoint = open_checkpoint(place, verify=verify, allow_pickle=allow_pickle, rank=rank)
        saved = build_tree(checkpoint, key=key, allow_pickle=allow_pickle, mark_ranks=True)
        filling.plan(state, saved, (key or "").strip("/"))
        return filling.unexpected

    # What one pipeline stage does not expect, another may.
    filling.unexpected = _unexpected_everywhere(groups.on_every_rank(plan, group))
    groups.on_every_rank(lambda: filling.refuse_misfits(strict), group)
    groups.on_every_rank(lambda: filling.run(progress, _read_through_dcp), group)
    return IncompatibleKeys(filling.missing, filling.unexpected + filling.skipped)


def _unexpected_everywhere(by_rank: list[list[str]]) -> list[str]:
    def with_ancestors(path: str) -> set[str]:
        return set(itertools.accumulate(path.split("/"), join))

    distinct = set(map(frozenset, by_rank))
    paths = dict.fromkeys(itertools.chain.from_iterable(by_rank))
    return [path for path in paths if not any(with_ancestors(path).isdisjoint(others) for others in distinct)]


def _read_through_dcp(transfers: Sequence[Transfer], advance: Advance) -> None:
    targets = {str(number): target for number, (target, _) in enumerate(transfers)}
    reader = ItemReader({str(number): saved for number, (_, saved) in enumerate(transfers)}, advance)
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    try:
        _load_state_dict(targets, reader, no_dist=True, planner=planner)
    except CheckpointException as error:
        raise _plain_error(error, "", 0) from None
