"""The storage reader for `dcp.load`. It offers whole tensors, and the one read path takes each rank's boxes of them."""

import functools
import io
import operator
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader

from h5ckpt._distributed.dcp_writer import finished_future, is_path
from h5ckpt._errors import CheckpointError, malformed
from h5ckpt._format.blocks import box_slices
from h5ckpt._format.nodes import Node, Tagged, dict_node, rewritten
from h5ckpt._load.api import build_tree
from h5ckpt._load.opening import open_checkpoint
from h5ckpt._ranks import rank_and_size
from h5ckpt._read.sharded import Viewer
from h5ckpt._restore.app_state import WITH_STATE
from h5ckpt._restore.containers import matched_keys
from h5ckpt._storage import PathLike, StorageOptions, locate_place
from h5ckpt._tensors import private
from h5ckpt._tensors.lazy import LazyTensor, file_run
from h5ckpt._tensors.raw import can_read_into, is_ordinary, is_strided
from h5ckpt._tensors.reading import Fill, fills_of, read_into

_DIFFERS = "h5ckpt: this differs between ranks"


class H5StorageReader(StorageReader):
    """Gives `dcp.load` a checkpoint: a sharded folder, or anything else that `h5ckpt.load` opens."""

    def __init__(
        self,
        directory: PathLike | None = None,
        *,
        path: PathLike | None = None,
        verify: bool = True,
        allow_pickle: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        self._verify, self._allow_pickle, self._storage_options = verify, allow_pickle, storage_options
        self._directory = path if directory is None else directory
        self._tree: Any = None
        self._items: dict[str, Any] = {}
        self.reset(self._directory)

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            self._directory = checkpoint_id
            self._open()  # now, since DCP hides why `read_metadata` failed

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return is_path(checkpoint_id)

    def _open(self) -> None:
        place, (rank, world_size) = locate_place(self._directory, self._storage_options), rank_and_size()
        checkpoint = open_checkpoint(
            place, verify=self._verify, allow_pickle=self._allow_pickle, viewer=Viewer(rank, world_size)
        )

        def own(node: Tagged) -> Node:
            """For another number of ranks, DCP finds the keys of a per-rank value missing."""
            if node.get("type") == "variants":
                return _DIFFERS
            if node.get("type") != "per_rank":
                return node
            return node["items"][rank] if len(node["items"]) == world_size else dict_node({})

        with malformed(place.name, "the tree"):
            checkpoint.spec.tree = rewritten(checkpoint.spec.tree, own)
        self._tree = build_tree(checkpoint, allow_pickle=self._allow_pickle)
        if not isinstance(self._tree, dict):
            raise CheckpointError(
                f"{place.name} holds a {type(self._tree).__name__}, and DCP loads only dicts. Use h5ckpt.load."
            )
        nested = (checkpoint.spec.shards or {}).get("nested", True)
        try:
            self._items, self._steps = private.flatten_as_dcp(self._tree) if nested else (self._tree, {})
        except ValueError as error:
            raise CheckpointError(
                f"{place.name} has keys that DCP cannot tell apart ({error}). Use h5ckpt.distributed.load."
            ) from error

    def read_metadata(self, *args: Any) -> Metadata:
        if self._tree is None:
            self._open()
        return Metadata({name: _describe(item) for name, item in self._items.items()}, planner_data=self._steps)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Every rank reads for itself."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> "torch.futures.Future[None]":
        try:
            self._read(plan.items, planner)
            for item in plan.items:
                steps = self._steps.get(item.storage_index.fqn, ())
                if steps[-1:] == (WITH_STATE,) and hasattr(planner, "original_state_dict"):
                    self._add_optimizer_state(planner.original_state_dict, steps[:-1])
        finally:
            self._tree, self._items = None, {}  # so that the next load sees the next checkpoint
        return finished_future(None)

    def _read(self, items: list[ReadItem], planner: LoadPlanner) -> None:
        fills: list[Fill] = []
        filled = []
        for item in items:
            saved = self._items[item.storage_index.fqn]
            if type(saved) is str and saved == _DIFFERS:
                raise CheckpointError(
                    f"{self._directory}: {item.storage_index.fqn!r} differs between the ranks that saved it. "
                    "Load it on as many ranks, or leave it out of the target."
                )
            if item.type is LoadItemType.BYTE_IO:
                # The planner unpickles without restriction, so it gets a fresh pickle, never bytes from a file.
                torch.save(saved, pickled := io.BytesIO())
                pickled.seek(0)
                planner.load_bytes(item, pickled)
                continue
            target, run = planner.resolve_tensor(item).detach(), file_run(saved)
            filled.append((item, target))
            if run is not None and can_read_into(target):
                fills += fills_of(run[0], run[1], target, tuple(item.storage_offsets))
            elif target.numel():
                target.copy_(saved.detach()[box_slices(item.storage_offsets, item.lengths)])
        read_into(fills)
        torch.autograd.graph.increment_version([target for _, target in filled])
        for item, target in filled:
            planner.commit_tensor(item, target)

    def _add_optimizer_state(self, target: Any, steps: tuple[Any, ...]) -> None:
        """Hand an `AppState` the state that its fresh optimizer had no keys for. It takes its shards from these."""
        saved: Any
        wanted: Any
        saved, wanted = (functools.reduce(operator.getitem, steps, tree) for tree in (self._tree, target))
        if rank_and_size()[1] > 1 and isinstance(saved.get("state"), dict):  # without that of other pipeline stages
            own = {name for group in wanted.get("param_groups", ()) for name in group["params"]}
            others = {
                key for key, entry in saved["state"].items() if own and key not in own and isinstance(entry, dict)
            }
            saved = {**saved, "state": {key: entry for key, entry in saved["state"].items() if key not in others}}
        if any(leaf == _DIFFERS for leaf in private.tree_leaves(saved) if type(leaf) is str):
            raise CheckpointError(
                f"{self._directory}: the optimizer's state differs between ranks. Load it on as many."
            )
        wanted.update(_with_absent_keys(wanted, saved))  # type: ignore[union-attr]


def _with_absent_keys(wanted: Any, saved: Any) -> Any:
    if not isinstance(wanted, dict) or not isinstance(saved, dict):
        return wanted
    saved = matched_keys(wanted, saved)
    return {**saved, **{key: _with_absent_keys(value, saved.get(key)) for key, value in wanted.items()}}


def _describe(item: Any) -> TensorStorageMetadata | BytesStorageMetadata:
    if not (isinstance(item, LazyTensor) or (is_ordinary(item) and is_strided(item))):
        return BytesStorageMetadata()
    whole = ChunkStorageMetadata(torch.Size([0] * item.dim()), item.shape)
    return TensorStorageMetadata(TensorProperties(dtype=item.dtype), item.shape, [whole])
