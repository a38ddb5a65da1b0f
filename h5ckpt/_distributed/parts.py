"""A stand-in through which DCP plans a tensor from parts that we choose, wherever they have been staged."""

import itertools
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from h5ckpt._errors import UnsupportedTypeError
from h5ckpt._tensors.lazy import LazyTensor
from h5ckpt._tensors.raw import DTYPE_NAMES
from h5ckpt._tensors.shards import Corner, is_sharded, local_parts

# DCP balances whole items, so a large replicated tensor must be several. The cap keeps plans small on many ranks.
_SPLIT_FROM_BYTES = 1 << 20
_MAX_SPLITS = 16


class Parts(torch.Tensor):
    parts: dict[Corner, torch.Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        # An empty tensor has no parts, but must still be in the plan.
        shapes = (
            {corner: part.shape for corner, part in self.parts.items()}
            if self.numel()
            else {(0,) * self.dim(): self.shape}
        )
        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                index=MetadataIndex(name, corner),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(ChunkStorageMetadata(torch.Size(corner), shape), properties, self.shape),
            )
            for corner, shape in shapes.items()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        return self.parts[tuple(index.offset or ())] if self.numel() else torch.empty(self.shape, dtype=self.dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return make_parts, (tuple(self.shape), self.dtype, self.parts)


def make_parts(shape: tuple[int, ...], dtype: torch.dtype, parts: dict[Corner, torch.Tensor]) -> Parts:
    whole = torch.Tensor._make_subclass(Parts, torch.empty(shape, dtype=dtype, device="meta"))
    whole.parts = parts
    return whole


def is_chunkable(value: Any) -> bool:
    """Tell tensors that DCP stores in chunks from those, such as sparse ones, that are saved as values."""
    if is_sharded(value):
        return True
    ordinary = type(value) in (torch.Tensor, torch.nn.Parameter, LazyTensor) and value.layout is torch.strided
    return ordinary and value.dtype in DTYPE_NAMES and not (value.is_meta or value.is_nested)


def parts_to_save(tensor: Any, file: str, path: str) -> dict[Corner, torch.Tensor]:
    if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
        raise UnsupportedTypeError(
            f"{file}: {path!r} is a DTensor with a pending reduction, so no rank holds its values. "
            "Redistribute it to Replicate or Shard first."
        )
    return local_parts(tensor)


def split_replicated(tensor: torch.Tensor, world_size: int) -> dict[Corner, torch.Tensor]:
    """Cut a tensor that every rank holds into rows, in the same way on every rank."""
    count = min(world_size, _MAX_SPLITS, tensor.nbytes // _SPLIT_FROM_BYTES, len(tensor) if tensor.dim() else 1)
    if count <= 1:
        return local_parts(tensor)
    edges = [len(tensor) * number // count for number in range(count + 1)]
    return {(low, *(0,) * (tensor.dim() - 1)): tensor[low:high] for low, high in itertools.pairwise(edges)}
