"""The writer and reader that users pass to `dcp.save`, `dcp.async_save` and `dcp.load`."""

import functools
import operator
import threading
import weakref
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult

from h5ckpt._distributed.outline import map_leaves, snapshot_of
from h5ckpt._distributed.parts import is_chunkable, make_parts, parts_to_save
from h5ckpt._distributed.reader import ItemReader
from h5ckpt._distributed.writer import ShardWriter
from h5ckpt._errors import CheckpointError
from h5ckpt._io import system
from h5ckpt._io.files import PathLike, StorageOptions, locate_place
from h5ckpt._load.tree import build_tree
from h5ckpt._readers.opening import open_checkpoint
from h5ckpt._save.groups import rank_and_size
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.snapshot import Snapshot
from h5ckpt._save.staging import Stager
from h5ckpt._state.app import WITH_STATE
from h5ckpt._tensors.shards import is_sharded
from h5ckpt._tree.decoding import RankValues

# DCP has no hook to say that a save has died, and a kept exception can hold its state for ever.
_PATIENCE_SECONDS = 10.0


class _SharedStaging:
    """Users make a writer for each save, so the pinned memory is kept here."""

    def __init__(self) -> None:
        self.lock, self.stager = threading.Lock(), Stager(False, 1 << 62)
        self.writing = threading.Lock()
        self._last: Snapshot | None = None

    def next_snapshot(self) -> Snapshot:
        """Wait until DCP has dropped the state that was staged last."""
        while self._last is not None and not self._last.released.wait(_PATIENCE_SECONDS):
            if not self.writing.locked():
                self.stager.drop_memory()  # it stays with whoever still holds it
                break
        self._last = Snapshot()
        return self._last


_staging = _SharedStaging()
system.after_fork(_staging.__init__)  # type: ignore[misc]


class _StagedState(dict[str, Any]):
    """Unlike a dict, this can be watched for being dropped. It pickles as a plain one."""

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class H5StorageWriter(ShardWriter, AsyncStager):
    """Stores a DCP checkpoint as an h5ckpt folder. Takes the keywords of `h5ckpt.save`.

    With `dcp.async_save` it also stages the state, in pinned memory that is reused from save to save.
    """

    _synchronize_after_execute = False

    def __init__(
        self, directory: PathLike | None = None, *, storage_options: StorageOptions = None, **options: Any
    ) -> None:
        super().__init__(None, SaveOptions(**options))
        self._storage_options = storage_options
        self.reset(directory)

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            self._folder = locate_place(checkpoint_id, self._storage_options)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        tensors: dict[Any, torch.Tensor] = {}
        name = self._folder.name if self._folder else "The checkpoint"

        def collect(leaf: Any) -> Any:
            if not is_chunkable(leaf) or not leaf.numel():
                copied = snapshot_of(leaf)
                return lambda staged: copied
            parts = parts_to_save(leaf, name, "a tensor")
            keys = {corner: (len(tensors), corner) for corner in parts}
            tensors.update({keys[corner]: part for corner, part in parts.items()})
            if not is_sharded(leaf):
                return operator.itemgetter(*keys.values())
            return lambda staged: make_parts(tuple(leaf.shape), leaf.dtype, {c: staged[key] for c, key in keys.items()})

        recipes = map_leaves(dict(state_dict), collect, sequences=(list,))
        with _staging.lock:
            snapshot = _staging.next_snapshot()
            try:
                staged = _staging.stager.stage_tensors(tensors, snapshot)
                snapshot.wait_until_staged()  # process mode reads the copies without asking us
            except BaseException:
                snapshot.release()
                raise
        state = _StagedState(map_leaves(recipes, lambda recipe: recipe(staged), sequences=(list,)))
        weakref.finalize(state, snapshot.release)
        return state

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> "torch.futures.Future[list[WriteResult]]":
        with _staging.writing:
            return super().write_data(plan, planner)

    def synchronize_staging(self) -> None:
        """`stage` has already waited."""

    def close(self) -> None:
        """Free the staging memory."""
        with _staging.lock:
            _staging.stager.drop_memory()


class H5StorageReader(ItemReader):
    """Gives `dcp.load` a checkpoint: a sharded folder, or any single file that `h5ckpt.load` opens."""

    def __init__(
        self,
        directory: PathLike | None = None,
        *,
        verify: bool = True,
        allow_pickle: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__({})
        self._verify, self._allow_pickle, self._storage_options = verify, allow_pickle, storage_options
        self._directory = directory
        self._tree: Any = None
        self.reset(directory)

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            self._directory = checkpoint_id
            self._open()

    def _open(self) -> None:
        place = locate_place(self._directory, self._storage_options)
        rank, world_size = rank_and_size(None)
        checkpoint = open_checkpoint(place, verify=self._verify, allow_pickle=self._allow_pickle, rank=rank)
        tree = build_tree(checkpoint, allow_pickle=self._allow_pickle, mark_ranks=True)
        self._tree = _for_rank(tree, rank, world_size)
        if not isinstance(self._tree, dict):
            raise CheckpointError(
                f"{place.name} holds a {type(self._tree).__name__}, and DCP loads only dicts. Use h5ckpt.load."
            )
        nested = (checkpoint.manifest.shards or {}).get("nested", True)
        try:
            items, self._steps = flatten_state_dict(self._tree) if nested else (self._tree, {})
        except ValueError as error:
            raise CheckpointError(
                f"{place.name} has keys that DCP cannot tell apart ({error}). Use h5ckpt.distributed.load."
            ) from error
        self._offer(items)
        self._metadata.planner_data = self._steps

    def read_metadata(self, *args: Any) -> Metadata:
        if self._tree is None:
            self._open()
        return self._metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> "torch.futures.Future[None]":
        try:
            done = super().read_data(plan, planner)
            for item in plan.items:
                steps = self._steps.get(item.storage_index.fqn, ())
                if steps[-1:] == (WITH_STATE,) and hasattr(planner, "original_state_dict"):
                    self._add_optimizer_state(planner.original_state_dict, steps[:-1])
            return done
        finally:
            self._tree, self._items = None, {}  # so that the next load sees the next checkpoint

    def _add_optimizer_state(self, target: Any, steps: tuple[Any, ...]) -> None:
        """Hand an `AppState` the state that its fresh optimizer had no keys for. It takes its shards from these."""
        saved, wanted = (functools.reduce(operator.getitem, steps, tree) for tree in (self._tree, target))
        wanted["state"] = {**saved.get("state", {}), **wanted.get("state", {})}  # type: ignore[union-attr, index]


def _for_rank(tree: Any, rank: int, world_size: int) -> Any:
    """Take this rank's own of each per-rank value. For another number of ranks, DCP finds its keys missing."""

    def own(leaf: Any) -> Any:
        if not isinstance(leaf, RankValues):
            return leaf
        return leaf[rank] if len(leaf) == world_size else {}

    return map_leaves(tree, own)
