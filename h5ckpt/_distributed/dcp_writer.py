"""The storage writer for `dcp.save` and `dcp.async_save`. DCP plans who writes what, and each file is a save."""

import copy
import dataclasses
import functools
import secrets
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from typing_extensions import Unpack

from h5ckpt._distributed.merging import IndexTensors, chunk_key, rank_file_mark, value_node, variants_node
from h5ckpt._distributed.outlines import is_running_statistic, leaf_hashes, parts_to_save
from h5ckpt._errors import CheckpointError
from h5ckpt._format.nodes import Node, Path, Tagged, datasets_in, join, names_for
from h5ckpt._format.shards import INDEX_NAME, Chunk, rank_file_name
from h5ckpt._format.spec import Record, owner_of
from h5ckpt._ranks import rank_and_size
from h5ckpt._read.foreign.dcp import nested_as_dcp
from h5ckpt._runtime import forks, signals
from h5ckpt._save.capturing import Capture
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import SaveKeywords, SaveOptions, StorageRules
from h5ckpt._save.planning import SaveRequest, encode_metadata, refuse_torch_compatible
from h5ckpt._storage import PathLike, StorageOptions, locate_place
from h5ckpt._storage.locations import Place
from h5ckpt._tensors import private
from h5ckpt._tensors.datasets import TensorDatasets, is_step_count
from h5ckpt._tensors.payloads import digests, tensor_payload
from h5ckpt._tensors.raw import is_ordinary, is_strided
from h5ckpt._tensors.wrappers import Corner, is_fully_sharded, is_sharded, local_parts
from h5ckpt._tree.datasets import Datasets, MemoryPayload, Storage
from h5ckpt._tree.encoding import DeferredNode, Encoder
from h5ckpt._write.commits import LAG_SECONDS, ShardIndex, WriteIndex, packed, remove_uncommitted
from h5ckpt._write.plan import FilePlan

# Users make a writer for each save, so the queue, the staging memory and the helper process are kept here.
# DCP's calls cannot wait for part of a state to be written, so all of it is staged.
engine = Engine(max_staging_bytes=1 << 62)

_SMALL_TENSOR_BYTES = 8 << 10  # torch's random state fits
_this_save = threading.local()


class _SaveIdMessage(NamedTuple):
    """Tells a rank the id of this save, as a side effect of being unpickled there.

    It travels inside DCP's plan. With plan caching, DCP drops that plan on arrival and passes us an earlier one, with
    an earlier id, so unpickling is the only moment at which the new id can be seen.
    """

    save_id: str
    rank: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_save_id, tuple(self)


def _receive_save_id(save_id: str, rank: int) -> _SaveIdMessage:
    _this_save.message = _SaveIdMessage(save_id, rank)
    return _this_save.message


class _Stored(NamedTuple):
    """Where a rank put a chunk of a tensor."""

    dtype: str
    device: str | None
    chunk: Chunk


def finished_future(value: Any) -> "torch.futures.Future[Any]":
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(value)
    return future


def is_path(checkpoint_id: Any) -> bool:
    return isinstance(checkpoint_id, str) or hasattr(checkpoint_id, "__fspath__")


def _write(plan: FilePlan, place: Place, options: SaveOptions) -> None:
    """DCP's thread waits for it, but training does not. So what was staged can go through the helper process."""
    engine.submit(SaveRequest(plan, place, options, is_staged=True), blocking=True)


class _Held(NamedTuple):
    """What a rank has of the state, whoever DCP has chosen to write it."""

    values: dict[str, bytes]  # a hash of each that is in its file
    boxes: dict[tuple[str, Corner], int]  # a digest of each part of the other tensors


def _is_kept_by_each_rank(value: Any) -> bool:
    """DCP takes one rank's value for all, and a `PerRank` has lost its mark by now. So what is small is kept anyway."""
    return not isinstance(value, torch.Tensor) or (not is_sharded(value) and value.nbytes <= _SMALL_TENSOR_BYTES)


def _held_in(state: Mapping[str, Any], plan: FilePlan) -> _Held:
    tree: Any = plan.spec.tree
    nodes, records = dict(zip(tree["values"][1]["keys"], tree["values"][1]["values"], strict=True)), plan.spec.records
    nodes = {name: node for name, node in nodes.items() if name in state}
    owners = {at: owner_of(records, at) for at in datasets_in(list(nodes.values()))}
    found = digests(plan.payloads, {owner: records[owner].nbytes for owner in owners.values()})
    contents = {at: (records[at].dtype, records[at].shape, found[owner]) for at, owner in owners.items()}
    parts = {
        (name, corner): part
        for name, value in state.items()
        if name not in nodes and not is_fully_sharded(value)
        for corner, part in local_parts(value).items()
        if is_ordinary(part)
    }
    payloads = dict(enumerate(tensor_payload(part, part.dtype) for part in parts.values()))
    boxes = digests(payloads, dict(enumerate(part.nbytes for part in parts.values())))
    hashes = {name: leaf_hashes([node], contents) for name, node in nodes.items()}
    return _Held(hashes, {box: boxes[number] for number, box in enumerate(parts)})


def _variants_among(held: list[_Held], file: str) -> dict[str, Tagged]:
    """Return a node for each value that differs between ranks. Raise for a tensor that does, as only one is saved."""
    boxes: dict[tuple[str, Corner], int] = {}
    names = {name: None for own in held for name in own.values}
    for name, corner, digest in ((*box, digest) for own in held for box, digest in own.boxes.items()):
        if (boxes.setdefault((name, corner), digest) != digest or name in names) and not is_running_statistic(name):
            raise CheckpointError(
                f"{file} was not saved: {name!r} differs between ranks, and DCP keeps only one rank's. "
                "Use h5ckpt.distributed.save, which keeps each."
            )
    variants: dict[str, Tagged] = {}
    for name in names:
        hashes = [own.values.get(name) for own in held]
        numbers = {found: number for number, found in enumerate(filter(None, dict.fromkeys(hashes)))}
        if len(numbers) > 1:
            of_rank, is_essential = [numbers.get(found or b"") for found in hashes], not is_running_statistic(name)
            variants[name] = {**variants_node([], of_rank, is_essential), "name": name}
    return variants


class _RulesByName(StorageRules):
    """Takes the paths in a rank's file for those that `args` speaks of."""

    def __init__(self, options: SaveOptions, known: Mapping[str, tuple[str, tuple[int, ...]]]) -> None:
        super().__init__(options)
        self._known = known

    def storage_for(self, path: str) -> Storage:
        path, shape = self._known.get(path, (path, (0,)))
        storage = super().storage_for(path)
        return storage._replace(dtype=None) if is_step_count(path, shape) else storage


class DcpWriter(StorageWriter):
    """Serves one save at a time."""

    keeps_each_rank = True  # so `PerRank` does not refuse it

    def __init__(self, options: SaveOptions, overwrite: bool) -> None:
        self._folder: Place | None = None
        self._overwrite = overwrite
        refuse_torch_compatible("A folder that DCP saves", options)
        self._options = options

    @property
    def folder(self) -> Place:
        if self._folder is None:
            raise ValueError("H5StorageWriter needs a directory: pass one to it, or checkpoint_id to DCP")
        return self._folder

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return is_path(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        _this_save.message = None
        if rank_and_size()[1] > 1 and not kwargs.get("use_collectives", True):
            raise CheckpointError(
                f"{self.folder.name}: without collectives no rank can commit for all. Leave use_collectives=True."
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if not self._overwrite and self.folder.child(INDEX_NAME).exists():
            raise CheckpointError(
                f"{self.folder.name} holds a checkpoint. Name another folder, or pass overwrite=True."
            )
        self._commit = WriteIndex(self.folder, secrets.token_hex(6), 0, len(plans), None).prepared()
        _receive_save_id(self._commit.save_id, 0)  # without a process group, nothing is pickled
        return [
            dataclasses.replace(plan, storage_data=_SaveIdMessage(self._commit.save_id, rank))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> "torch.futures.Future[list[WriteResult]]":
        save_id, rank = getattr(_this_save, "message", None) or plan.storage_data
        place = self.folder.child(rank_file_name(save_id, rank))
        if place.exists():
            raise CheckpointError(f"{place.name} exists, and a rank's file is never written twice. Save again.")
        chunks = {
            chunk_key(item.index.fqn, item.index.offset or ()): item
            for item in plan.items
            if item.type is not WriteItemType.BYTE_IO
        }
        values = [item for item in plan.items if item.type is WriteItemType.BYTE_IO]
        tree = {
            "tensors": {key: planner.resolve_data(item).detach() for key, item in chunks.items()},  # type: ignore[union-attr]
            "values": {item.index.fqn: _value_of(item, planner) for item in values},
        }
        state = getattr(planner, "state_dict", {}) if rank_and_size()[1] > 1 else {}
        tree["values"].update({name: value for name, value in state.items() if _is_kept_by_each_rank(value)})
        options = dataclasses.replace(self._options, metadata=None)
        own = engine.resources.encoder.plan(tree, place.name, options, rules=self._rules(chunks, planner))
        own.spec.metadata = rank_file_mark(save_id, rank)
        results = _chunk_results(list(chunks.values()), own, rank) + [
            WriteResult(item.index, 0, None) for item in values
        ]
        results.append(WriteResult(MetadataIndex(""), 0, _held_in(state, own)))
        _write(own, place, options)
        return finished_future(results)

    def _rules(self, chunks: dict[str, WriteItem], planner: SavePlanner) -> StorageRules:
        steps_by_name, known = getattr(planner, "mappings", {}), {}
        for name, item in zip(names_for(list(chunks)), chunks.values(), strict=True):
            assert item.tensor_data is not None
            steps = steps_by_name.get(item.index.fqn, (item.index.fqn,))
            known[join("tensors", name)] = (
                "/".join(names_for([step])[0] for step in steps),
                tuple(item.tensor_data.size),
            )
        return _RulesByName(self._options, known)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        tensors, options = IndexTensors(self.folder.name), dataclasses.replace(self._options, progress=False)
        tree = _describe(tensors, metadata, results)
        StorageRules(options).warn_unmatched(tensors.file, (tensor.record.path for tensor in tensors))
        own_metadata, is_nested = encode_metadata(options.metadata, tensors.file), bool(metadata.planner_data)
        index = ShardIndex(tree, packed(tensors), own_metadata, bool(options.checksum), is_nested)
        commit = self._commit
        commit.wait_for_ranks(time.monotonic() + LAG_SECONDS, lambda: None)
        _write(index.plan(commit.save_id, commit.world_size, ()), self.folder.child(INDEX_NAME), options)
        remove_uncommitted(self.folder, commit.older_files)
        del self._commit


def _value_of(item: WriteItem, planner: Any) -> Any:
    """DCP hands values over as pickles, which we keep off the disk."""
    if hasattr(planner, "lookup_object"):
        return planner.lookup_object(item.index)
    pickled = planner.resolve_data(item)  # made just now, in this process
    pickled.seek(0)
    return torch.load(pickled, weights_only=False)


def _chunk_results(chunks: list[WriteItem], plan: FilePlan, rank: int) -> list[WriteResult]:
    results = []
    tree: Any = plan.spec.tree
    for item, node in zip(chunks, tree["values"][0]["values"], strict=True):
        if node["type"] != "tensor" or "class" in node:
            raise CheckpointError(
                f"{item.index.fqn!r} is a {node.get('class', node['type'])} tensor, which DCP cannot store in chunks. "
                "Use h5ckpt.distributed.save, which saves it whole."
            )
        record = plan.spec.records[node["dataset"]]
        assert item.tensor_data is not None
        chunk = Chunk(rank, node["dataset"], tuple(item.tensor_data.chunk.offsets), record.shape, record.path)
        results.append(WriteResult(item.index, record.nbytes, _Stored(record.dtype, record.device, chunk)))
    return results


def _describe(index: IndexTensors, metadata: Metadata, results: list[list[WriteResult]]) -> Node:
    """Add the whole tensors, and return the tree that DCP's own flattening implies."""
    stored: dict[str, list[_Stored]] = defaultdict(list)
    value_ranks: dict[str, int] = {}
    for rank, of_rank in enumerate(results):
        for result in of_rank:
            if result.storage_data is None:
                value_ranks[result.index.fqn] = rank
            elif isinstance(result.storage_data, _Stored):
                stored[result.index.fqn].append(result.storage_data)
    variants = _variants_among([of_rank[-1].storage_data for of_rank in results], index.file)

    def node_of(name: str, path: Path) -> Node:
        entry = metadata.state_dict_metadata.get(name)
        if name in variants:
            return variants[name]
        if name in value_ranks:
            return value_node(value_ranks[name], name, path or "")
        if not isinstance(entry, TensorStorageMetadata) or len({found.dtype for found in stored[name]}) != 1:
            raise index.does_not_add_up(path or "")
        number = index.add(Record("", stored[name][0].dtype, tuple(entry.size), stored[name][0].device), path, tie=name)
        index[number].chunks.extend(found.chunk for found in stored[name] if all(found.chunk.sizes))
        return {"type": "tensor", "dataset": number}

    steps = metadata.planner_data or {}
    leaves = {
        name: DeferredNode(functools.partial(node_of, name)) for name in {**steps, **metadata.state_dict_metadata}
    }
    tree = Encoder(Datasets(index.file), allow_pickle=False).encode_tree(nested_as_dcp(leaves, steps))
    index.check_chunks()
    return tree


# The writer that users pass to DCP, which also stages the state for `dcp.async_save`.


# DCP has no hook to say that a save has died, and a kept exception can hold its state for ever.
_PATIENCE_SECONDS = 10.0
# Each lives as long as the staged tensor that was made of it.
_lent_views: list["weakref.ref[memoryview]"] = []
_last_capture: list[Capture] = []
forks.in_child(_last_capture.clear)


class _StagedState(dict[str, Any]):
    """Unlike a dict, this can be watched for being dropped. It pickles as a plain one."""

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _StagedParts(torch.Tensor):
    """Stands in for a sharded tensor, with the staged copies of its parts."""

    parts: dict[Corner, torch.Tensor]

    __torch_function__ = private.NO_TORCH_FUNCTION  # type: ignore[assignment]

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                index=MetadataIndex(name, corner),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    ChunkStorageMetadata(torch.Size(corner), part.shape), properties, self.shape
                ),
            )
            for corner, part in self.parts.items()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        return self.parts[tuple(index.offset or ())]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _staged_parts, (tuple(self.shape), self.dtype, self.parts)


def _staged_parts(shape: tuple[int, ...], dtype: torch.dtype, parts: dict[Corner, torch.Tensor]) -> _StagedParts:
    whole = private.as_subclass(_StagedParts, torch.empty(shape, dtype=dtype, device="meta"))
    whole.parts = parts
    return whole


class H5StorageWriter(DcpWriter, AsyncStager):
    """Stores a DCP checkpoint as an h5ckpt folder. Takes the keywords of `h5ckpt.save`.

    `path`, which stands for `directory`, and `overwrite` are as for DCP's own writer.

    With `dcp.async_save` it also stages the state, in pinned memory that is reused from save to save.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        directory: PathLike | None = None,
        *,
        path: PathLike | None = None,
        overwrite: bool = True,
        storage_options: StorageOptions = None,
        **options: Unpack[SaveKeywords],
    ) -> None:
        super().__init__(SaveOptions.of(options), overwrite)
        self._storage_options = storage_options
        self.reset(path if directory is None else directory)

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            self._folder = locate_place(checkpoint_id, self._storage_options)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        datasets = TensorDatasets(self._folder.name if self._folder else "The checkpoint")
        recipes = map_leaves(dict(state_dict), lambda leaf: _recipe(leaf, datasets))
        plan, capture = FilePlan.of(None, datasets), Capture()
        with signals.held():
            try:
                _stage(plan, capture)
                state = _StagedState(map_leaves(recipes, lambda recipe: recipe(plan)))
            except BaseException:
                capture.release()
                raise
            weakref.finalize(state, capture.release)
        return state

    def synchronize_staging(self) -> None:
        """`stage` has already waited."""

    def close(self) -> None:
        """Free the staging memory."""
        engine.resources.stager.drop_memory()
        _last_capture.clear()


def _stage(plan: FilePlan, capture: Capture) -> None:
    stager, last = engine.resources.stager, _last_capture[:]
    _last_capture[:] = [capture]
    # One staged state at a time, as DCP keeps each until its save is over.
    while last and not last[0].released.wait(_PATIENCE_SECONDS) and not engine.is_idle:
        pass
    # The program may have kept the last staged state, or a tensor of it.
    if (last and not last[0].released.is_set) or any(view() is not None for view in _lent_views):
        stager.drop_memory()
    _lent_views.clear()
    stager.copy(*stager.arrange(plan, capture, shared=engine.resources.workers.may_use_helper(plan.size)), capture)
    capture.wait_until_copied()  # process mode reads the copies without asking us


def _recipe(leaf: Any, datasets: TensorDatasets) -> Callable[[FilePlan], Any]:
    """Return what makes the copy of a leaf, once `datasets` are staged."""
    if not (is_sharded(leaf) or (is_ordinary(leaf) and is_strided(leaf))) or not all(leaf.shape):
        copied = _copy_of(leaf)
        return lambda plan: copied
    parts = parts_to_save(leaf, datasets.file, "a tensor")
    numbers = {corner: datasets.add_tensor(part, None) for corner, part in parts.items()}

    def staged(plan: FilePlan, index: int) -> torch.Tensor:
        record = plan.spec.records[index]
        payload = plan.payloads[index if record.link is None else record.link]
        assert isinstance(payload, MemoryPayload)
        view = payload.view(record.nbytes)
        _lent_views.append(weakref.ref(view))
        return torch.frombuffer(view, dtype=leaf.dtype).view(record.shape)

    if not is_sharded(leaf):
        return lambda plan: staged(plan, *numbers.values())
    return lambda plan: _staged_parts(tuple(leaf.shape), leaf.dtype, {c: staged(plan, n) for c, n in numbers.items()})


def _copy_of(value: Any) -> Any:
    with suppress(Exception):  # what cannot be copied cannot be pickled either, and saving will say so
        return copy.deepcopy(value)
    if type(value) is tuple:
        return tuple(map(_copy_of, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value  # one that is not a leaf


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Look into what DCP's flattening does: mappings and lists."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(member, change) for key, member in tree.items()}
    return [map_leaves(member, change) for member in tree] if type(tree) is list else change(tree)
