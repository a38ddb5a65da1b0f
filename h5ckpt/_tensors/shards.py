"""Tensors of which this process holds only parts, such as DTensors."""

from typing import Any

import torch

Corner = tuple[int, ...]


def is_sharded(value: Any) -> bool:
    """Tell whether a value follows torch.distributed.checkpoint's protocol for tensors in parts."""
    return isinstance(value, torch.Tensor) and hasattr(value, "__create_chunk_list__")


def local_parts(tensor: Any) -> dict[Corner, torch.Tensor]:
    """Give the parts held here, by their corners in the whole tensor. Empty parts are left out."""
    if not is_sharded(tensor):
        return {(0,) * tensor.dim(): tensor.detach() if tensor.requires_grad else tensor} if tensor.numel() else {}
    from torch.distributed.checkpoint.metadata import MetadataIndex

    if hasattr(tensor, "device_mesh") and tensor.device_mesh.get_coordinate() is None:
        return {}
    with torch.no_grad():
        return {
            tuple(chunk.offsets): tensor.__get_tensor_shard__(MetadataIndex("", chunk.offsets, place)).detach()
            for place, chunk in enumerate(tensor.__create_chunk_list__())
            if all(chunk.sizes)
        }
