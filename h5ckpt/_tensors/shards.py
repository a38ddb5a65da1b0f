"""Tensors of which this process holds only parts, such as DTensors."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from h5ckpt._format.blocks import box_slices
from h5ckpt._io.progress import Advance
from h5ckpt._stores.base import Store
from h5ckpt._tensors.lazy import file_run
from h5ckpt._tensors.raw import can_read_into
from h5ckpt._tensors.reading import Request, read_into

Corner = tuple[int, ...]


class Transfer(NamedTuple):
    target: torch.Tensor
    saved: torch.Tensor  # whole, and usually lazy


def is_sharded(value: Any) -> bool:
    """Tell whether a value follows torch.distributed.checkpoint's protocol for tensors in parts."""
    return isinstance(value, torch.Tensor) and hasattr(value, "__create_chunk_list__")


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Give the tensor inside a DTensor, and any other as it is."""
    return getattr(tensor, "_local_tensor", tensor)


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


def transfer(transfers: Sequence[Transfer], advance: Advance) -> None:
    """Copy into each target the part of its saved tensor that it holds, reading each file in one parallel pass."""
    requests: dict[Store, list[Request]] = defaultdict(list)
    for target, saved in transfers:
        for corner, part in local_parts(target).items():
            wanted = saved if part.shape == saved.shape else saved.detach()[box_slices(corner, part.shape)]
            if (run := file_run(wanted)) is not None and can_read_into(part):
                requests[run[0]].append(Request(run[1], part, run[2]))
            else:
                with torch.no_grad():
                    part.copy_(wanted)
                advance(wanted.nbytes)
    for store, batch in requests.items():
        read_into(store, batch, advance)
