"""Tensors of which this process holds only parts, such as DTensors."""

import itertools
from typing import Any

import torch

from h5ckpt._errors import UnsupportedTypeError
from h5ckpt._tensors import private

Corner = tuple[int, ...]


def is_sharded(value: Any) -> bool:
    """Return whether a value is a `ShardedTensor`, or follows torch.distributed.checkpoint's protocol for parts."""
    return isinstance(value, torch.Tensor) and (has_local_shards(value) or hasattr(value, "__get_tensor_shard__"))


def has_local_shards(value: Any) -> bool:
    """A `ShardedTensor` supports almost no operation, so it is only ever used through these."""
    return hasattr(type(value), "local_shards")


def is_meta(value: Any) -> bool:
    """A `ShardedTensor` answers only if it has exactly one part here."""
    return not has_local_shards(value) and getattr(value, "is_meta", False)


def is_fully_sharded(tensor: Any) -> bool:
    """Return whether it is certain that no other rank holds one of this rank's parts."""
    if not hasattr(tensor, "device_mesh"):
        return has_local_shards(tensor)
    is_everywhere = tensor.device_mesh.size() == torch.distributed.get_world_size()
    return is_everywhere and not any(placement.is_replicate() for placement in tensor.placements)


def local_parts(tensor: Any) -> dict[Corner, torch.Tensor]:
    """Return the parts held here, by their corners in the whole tensor. Empty parts are left out."""
    if not is_sharded(tensor):
        return {(0,) * tensor.dim(): tensor.detach() if tensor.requires_grad else tensor} if tensor.numel() else {}
    if isinstance(getattr(tensor, "parts", None), dict):  # staged for DCP
        return tensor.parts
    if has_local_shards(tensor):
        return {
            tuple(own.metadata.shard_offsets): own.tensor.detach()
            for own in tensor.local_shards()
            if own.tensor.numel()
        }
    from torch.distributed.checkpoint.metadata import MetadataIndex

    if hasattr(tensor, "device_mesh") and tensor.device_mesh.get_coordinate() is None:
        return {}
    with torch.no_grad():
        if _is_interleaved(tensor):
            return _interleaved_parts(tensor)
        return {
            tuple(chunk.offsets): tensor.__get_tensor_shard__(MetadataIndex("", chunk.offsets, place)).detach()
            for place, chunk in enumerate(tensor.__create_chunk_list__())
            if all(chunk.sizes)
        }


def _is_interleaved(tensor: Any) -> bool:
    """A fused weight, such as a gate and an up projection, gives each rank a slice of each half.

    torch describes those slices as one box, which they are not. It is right where a plain shard follows a strided one.
    """
    last = {place.dim % tensor.dim(): place for place in getattr(tensor, "placements", ()) if hasattr(place, "dim")}
    return any(getattr(place, "split_factor", 1) > 1 for place in last.values())


def _interleaved_parts(tensor: Any) -> dict[Corner, torch.Tensor]:
    mesh, local = tensor.device_mesh, tensor.to_local().detach()
    held = [torch.arange(size, device="cpu") for size in tensor.shape]  # the indices here, along each dimension
    for place, count, own in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if hasattr(place, "dim"):
            held[place.dim] = private.split_like(place, held[place.dim], count)[own]
    if tuple(map(len, held)) != local.shape:
        raise UnsupportedTypeError(
            f"A DTensor of {tuple(tensor.shape)} has the placements {tensor.placements}, which do not explain its "
            f"local shape, {tuple(local.shape)}. Redistribute it to Shard or Replicate first."
        )
    return {
        tuple(first for first, _ in box): local[tuple(where for _, where in box)]
        for box in itertools.product(*map(_runs, held))
    }


def _runs(indices: torch.Tensor) -> list[tuple[int, slice]]:
    """Return the first index of each unbroken run, and its place among `indices`."""
    edges = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist(), len(indices)]
    return [(int(indices[start]), slice(start, stop)) for start, stop in itertools.pairwise(edges) if start < stop]
