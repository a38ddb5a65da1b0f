"""DCP's storage reader, over lazy tensors."""

import io
from collections import defaultdict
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

from h5ckpt._distributed.parts import is_chunkable
from h5ckpt._distributed.writer import finished_future
from h5ckpt._format.blocks import box_slices, run_start
from h5ckpt._format.shards import Chunk
from h5ckpt._io.progress import Advance, no_progress
from h5ckpt._stores.base import Store
from h5ckpt._stores.sharded import ShardedStore
from h5ckpt._tensors.backing import Backing
from h5ckpt._tensors.lazy import file_run, lazy_tensor
from h5ckpt._tensors.raw import can_read_into
from h5ckpt._tensors.reading import Request, read_into


class ItemReader(StorageReader):
    """Offers named tensors and values. Sharded tensors show their saved chunks, which DCP then reshards."""

    def __init__(self, items: dict[str, Any], advance: Advance = no_progress) -> None:
        self._advance = advance
        self._offer(items)

    def _offer(self, items: dict[str, Any]) -> None:
        """Describe the items now, since DCP hides why `read_metadata` failed."""
        self._items = items
        self._chunks: dict[str, dict[tuple[int, ...], Chunk]] = {}
        self._metadata = Metadata({name: self._describe(name, item) for name, item in items.items()})

    def reset(self, checkpoint_id: Any = None) -> None:
        """The items are fixed."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return isinstance(checkpoint_id, str) or hasattr(checkpoint_id, "__fspath__")

    def read_metadata(self, *args: Any) -> Metadata:
        return self._metadata

    def _describe(self, name: str, item: Any) -> Any:
        if not is_chunkable(item):
            return BytesStorageMetadata()
        boxes = [((0,) * item.dim(), item.shape)]
        run = file_run(item)
        if run is not None and isinstance(run[0], ShardedStore) and item.shape == run[0].records[run[1]].shape:
            self._chunks[name] = {chunk.corner: chunk for chunk in run[0].chunks(run[1])}
            boxes = [(chunk.corner, chunk.sizes) for chunk in self._chunks[name].values()]
        chunks = [ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes)) for corner, sizes in boxes]
        return TensorStorageMetadata(TensorProperties(dtype=item.dtype), item.shape, chunks)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Every rank reads for itself."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> "torch.futures.Future[None]":
        requests: dict[Store, list[Request]] = defaultdict(list)
        filled = []
        for item in plan.items:
            if item.type is LoadItemType.BYTE_IO:
                # The planner unpickles without restriction, so it gets a fresh pickle, never bytes from a file.
                pickled = io.BytesIO()
                torch.save(self._items[item.storage_index.fqn], pickled)
                pickled.seek(0)
                planner.load_bytes(item, pickled)
                continue
            target = planner.resolve_tensor(item).detach()
            filled.append((item, target))
            if target.numel():
                self._read_box(item, target, requests)
        for store, batch in requests.items():
            read_into(store, batch, self._advance)
        torch.autograd.graph.increment_version([target for _, target in filled])
        for item, target in filled:
            planner.commit_tensor(item, target)
        return finished_future(None)

    def _read_box(self, item: ReadItem, target: torch.Tensor, requests: dict[Store, list[Request]]) -> None:
        name = item.storage_index.fqn
        saved = self._items[name]
        run = file_run(saved)
        if name in self._chunks:
            assert run is not None and isinstance(run[0], ShardedStore)
            chunk = self._chunks[name][tuple(item.storage_index.offset or ())]
            run = run[0].store_of(run[1], chunk), chunk.record, 0
            saved = lazy_tensor(Backing(run[0], chunk.record, keep=False))
        first = run_start(saved.shape, item.storage_offsets, item.lengths)
        if run is not None and first is not None and can_read_into(target):
            requests[run[0]].append(Request(run[1], target, run[2] + first))
        else:
            target.copy_(saved.detach()[box_slices(item.storage_offsets, item.lengths)])
            self._advance(target.nbytes)
