"""DCP's storage writer: one h5ckpt file for each rank, and an index committed last."""

import dataclasses
import pickle
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

from h5ckpt._distributed import index
from h5ckpt._distributed.outline import Value, from_paths, merged
from h5ckpt._errors import CheckpointError, listed
from h5ckpt._format.names import names_for
from h5ckpt._format.shards import INDEX_NAME, Chunk, rank_file_name
from h5ckpt._io.locations import Place
from h5ckpt._save.contents import Contents, flatten
from h5ckpt._save.engine import Engine
from h5ckpt._save.job import SaveResult
from h5ckpt._save.options import SaveOptions


@dataclass(frozen=True)
class _Assignment:
    save_id: str
    rank: int


def finished_future(value: Any) -> "torch.futures.Future[Any]":
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(value)
    return future


@dataclass(frozen=True)
class Call:
    """What `h5ckpt.distributed` knows of a save, and DCP's own calls do not."""

    stamp: tuple[int, str]  # the call's number and its folder's name
    outline: Any
    paths: dict[str, str]
    failure: Exception | None
    check: Callable[[], None] | None


class ShardWriter(StorageWriter):
    """Serves one save at a time."""

    def __init__(
        self, folder: Place | None, options: SaveOptions, engine: Engine | None = None, call: Call | None = None
    ) -> None:
        self._folder, self._options, self._engine, self._call = folder, options, engine, call
        self.rank_file: SaveResult | None = None
        self.rank_file_name: str | None = None

    @property
    def folder(self) -> Place:
        if self._folder is None:
            raise ValueError("H5StorageWriter needs a directory: pass one to it, or checkpoint_id to DCP")
        return self._folder

    def reset(self, checkpoint_id: Any = None) -> None:
        """The folder is fixed."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return isinstance(checkpoint_id, str) or hasattr(checkpoint_id, "__fspath__")

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        many = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        if many and not kwargs.get("use_collectives", True):
            raise CheckpointError(
                f"{self.folder.name}: without collectives no rank can commit for all. Leave use_collectives=True."
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        call = self._call
        if call is None:
            return plan
        if call.failure is not None:
            raise call.failure
        # As bytes, so that the coordinator can skip the many outlines that are equal.
        return dataclasses.replace(plan, storage_data=(call.stamp, pickle.dumps(call.outline)))

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if self._call is not None:
            stamps, outlines = map(dict.fromkeys, zip(*(plan.storage_data for plan in plans), strict=True))
            if len(stamps) > 1:
                raise CheckpointError(
                    f"{self.folder.name} was not saved: the ranks are in different saves, {list(stamps)[:4]} by number "
                    "and folder. Make the same calls on every rank."
                )
            self._outline, *others = map(pickle.loads, outlines)
            for other in others:
                self._outline = merged(self._outline, other, self.folder.name)
        # New names leave the previous checkpoint whole until the index is replaced.
        self._save_id, self._older_files = secrets.token_hex(6), index.rank_files_in(self.folder)
        return [
            dataclasses.replace(plan, storage_data=_Assignment(self._save_id, rank)) for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> "torch.futures.Future[list[WriteResult]]":
        assignment: _Assignment = plan.storage_data
        self.rank_file_name = rank_file_name(assignment.save_id, assignment.rank)
        place = self.folder.child(self.rank_file_name)
        chunks = [item for item in plan.items if item.type is not WriteItemType.BYTE_IO]
        values = [item for item in plan.items if item.type is WriteItemType.BYTE_IO]
        tree = {
            "tensors": {_chunk_key(item): planner.resolve_data(item).detach() for item in chunks},  # type: ignore[union-attr]
            "values": {item.index.fqn: _value_of(item, planner) for item in values},
        }
        options = dataclasses.replace(self._options, metadata={"save": assignment.save_id, "rank": assignment.rank})
        contents = flatten(tree, place.name, options, tensor_path=self._tensor_paths(tree, chunks, planner))
        results = _chunk_results(chunks, contents, assignment.rank) + [
            WriteResult(item.index, 0, None) for item in values
        ]
        self.rank_file = self._save(contents, place)
        if self._call is not None and self._call.check is not None:
            self._call.check()
        return finished_future(results)

    def _tensor_paths(
        self, tree: dict[str, Any], chunks: list[WriteItem], planner: SavePlanner
    ) -> Callable[[str], str]:
        if self._call is not None:
            paths = self._call.paths
        else:
            paths = {name: "/".join(map(str, steps)) for name, steps in getattr(planner, "mappings", {}).items()}
        names = zip(names_for(list(tree["tensors"])), chunks, strict=True)
        known = {f"tensors/{name}": paths.get(item.index.fqn, item.index.fqn) for name, item in names}
        return lambda path: known.get(path, path)

    def _save(self, contents: Contents, place: Place) -> SaveResult:
        return (self._engine or _shared_engine).save(lambda: contents, place, self._options)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        folder, nested = self.folder, self._call is not None or bool(metadata.planner_data)
        if self._call is not None:
            outline = self._outline
        else:
            steps = metadata.planner_data or {}
            outline = from_paths({name: steps.get(name, (name,)) for name in {**steps, **metadata.state_dict_metadata}})
        contents = index.IndexBuilder(folder.name, metadata, results).build(
            outline, self._save_id, self._options, nested=nested
        )
        wanted = [rank_file_name(self._save_id, rank) for rank in range(len(results))]
        if not (self._engine or _shared_engine).is_mock:
            present = folder.entries()
            if absent := [name for name in wanted if name not in present]:
                raise CheckpointError(
                    f"{folder.name} was not committed: rank 0 cannot see {listed(absent, 3)}. "
                    "Save to a folder that all ranks share, and that no other job writes to."
                )
            written = self._save(contents, folder.child(INDEX_NAME))
            metadata.storage_data = {"nbytes": written.nbytes + sum(present[name] or 0 for name in wanted)}
            index.remove_uncommitted(folder, self._older_files)


_shared_engine = Engine()


def _chunk_key(item: WriteItem) -> str:
    return f"{item.index.fqn}@{','.join(map(str, item.index.offset or ()))}"


def _value_of(item: WriteItem, planner: Any) -> Any:
    """DCP hands values over as pickles, which we keep off the disk."""
    if hasattr(planner, "lookup_object"):
        value = planner.lookup_object(item.index)
        return value.value if isinstance(value, Value) else value
    pickled = planner.resolve_data(item)  # made just now, in this process
    pickled.seek(0)
    return torch.load(pickled, weights_only=False)


def _chunk_results(chunks: list[WriteItem], contents: Contents, rank: int) -> list[WriteResult]:
    results = []
    for item, node in zip(chunks, contents.manifest.tree["values"][0]["values"], strict=True):
        if node["type"] != "tensor" or "class" in node:
            raise CheckpointError(
                f"{item.index.fqn!r} is a {node.get('class', node['type'])} tensor, which DCP cannot store in chunks. "
                "Use h5ckpt.distributed.save, which saves it whole."
            )
        record = contents.manifest.records[node["dataset"]]
        assert item.tensor_data is not None and record.device is not None
        chunk = Chunk(rank, node["dataset"], tuple(item.tensor_data.chunk.offsets), record.shape, record.path)
        results.append(WriteResult(item.index, record.nbytes, index.Written(record.dtype, record.device, chunk)))
    return results
