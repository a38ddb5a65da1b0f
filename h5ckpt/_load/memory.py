"""The target's own memory: which tensors and arrays are read into, and which meta tensors are given some."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import nn

from h5ckpt._format.blocks import box_slices
from h5ckpt._format.dtypes import NUMPY_TYPES
from h5ckpt._format.nodes import Node, type_of
from h5ckpt._load.saved import Saved, given_value, is_given
from h5ckpt._runtime.progress import Advance
from h5ckpt._stores.base import Store
from h5ckpt._tensors import private
from h5ckpt._tensors.lazy import file_run
from h5ckpt._tensors.raw import CPU, allocate, can_read_into, is_channels_last, is_ordinary, storage_key
from h5ckpt._tensors.reading import Fill, fills_of, read_into
from h5ckpt._tensors.shards import is_sharded, local_parts


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Give a value that is equal for tied tensors."""
    local = private.local_tensor(tensor)
    if not is_ordinary(local) or local.is_nested:
        return id(tensor)
    return storage_key(local), local.storage_offset(), tensor.shape, local.stride(), tensor.dtype


class TargetMemory:
    def __init__(self, saved: Saved, device: torch.device | None) -> None:
        self._saved, self._device = saved, device
        # Of tied targets the last one counts, as in `load_state_dict`.
        self._reads: dict[Hashable, tuple[torch.Tensor, Store, int]] = {}
        self._copies: list[Callable[[], object]] = []
        self._fresh: dict[Hashable, torch.Tensor] = {}  # the memory for each meta tensor
        self._meta: dict[int, torch.Tensor] = {}

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        """Give where a tensor will be once it has memory."""
        if not tensor.is_meta:
            return tensor.device
        mesh = getattr(tensor, "device_mesh", None)
        return self._device or (CPU if mesh is None else torch.device(mesh.device_type))

    def will_have_memory(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta or identity_of(tensor) in self._fresh

    def share_memory(self, tensor: torch.Tensor) -> None:
        """Give a meta tensor the memory of the one that it is tied to."""
        if tensor.is_meta:
            self._meta[id(tensor)] = tensor

    def record_of(self, node: Any) -> tuple[Store, int] | None:
        if not is_given(node):
            return (self._saved.store, node["dataset"]) if type_of(node) in ("tensor", "array") else None
        run = file_run(given_value(node))
        return run[:2] if run and run[0].records[run[1]].shape == given_value(node).shape else None

    def can_read(self, target: torch.Tensor, node: Node) -> bool:
        return self.record_of(node) is not None and (is_sharded(target) or can_read_into(target))

    def fill_tensor(self, target: torch.Tensor, node: Node, path: str, shape: tuple[int, ...] | None = None) -> None:
        """With `shape`, a meta tensor takes that one instead of its own."""
        if target.is_meta:
            self.share_memory(target)
            if (identity := identity_of(target)) not in self._fresh:
                self._fresh[identity] = self._memory_for(target, shape)
            target = self._fresh[identity]
        if (record := self.record_of(node)) is not None and self.can_read(target, node):
            self._reads[identity_of(target)] = target, *record
        else:
            self._copies.append(lambda: _copy(self._saved.peek(node, path), target))

    def _memory_for(self, meta: torch.Tensor, shape: tuple[int, ...] | None) -> torch.Tensor:
        if not is_ordinary(meta):
            return torch.empty_like(meta.detach(), device=self.device_of(meta))
        with torch.inference_mode(meta.is_inference()):
            return allocate(
                shape or tuple(meta.shape), meta.dtype, self.device_of(meta), not shape and is_channels_last(meta)
            )

    def fill_array(self, target: np.ndarray, node: Node, path: str) -> None:
        record = self.record_of(node)
        in_place = target.dtype.name in NUMPY_TYPES and target.dtype.isnative and target.flags.aligned
        geometry = self._saved.geometry(node)
        if (
            record
            and geometry
            and geometry.dtype.name in NUMPY_TYPES
            and in_place
            and min(target.strides, default=0) >= 0
            and not any(step % target.itemsize for step in target.strides)
        ):
            self._reads[id(target)] = torch.from_numpy(target), *record
        else:
            self._copies.append(lambda: np.copyto(target, self._saved.peek(node, path)))

    def would_change_source(self, target: torch.Tensor, node: Node) -> bool:
        """Tell whether a tied tensor is already to get values that are known to be other ones."""
        identity, record = identity_of(target), self.record_of(node)
        earlier = self._reads.get(identity_of(self._fresh[identity]) if identity in self._fresh else identity)
        marks = [store.fingerprint(index) for store, index in (earlier[1:], record)] if earlier and record else [None]
        return None not in marks and marks[0] != marks[1]

    def fills(self) -> list[Fill]:
        found: list[Fill] = []
        for target, store, index in self._reads.values():
            if not is_sharded(target):
                found += fills_of(store, index, target)
            for corner, part in local_parts(target).items() if is_sharded(target) else ():
                found += fills_of(store, index, part, corner)
        return found

    def write(self, fills: list[Fill], advance: Advance) -> None:
        torch.autograd.graph.increment_version([target for target, *_ in self._reads.values()])
        read_into(fills, advance)
        for copy in self._copies:
            copy()
        # The very objects get the memory, so that ties, optimizers and hooks still refer to them.
        for meta, fresh in [(meta, self._fresh[identity_of(meta)]) for meta in self._meta.values()]:
            is_parameter = isinstance(meta, nn.Parameter)
            fresh = (
                nn.Parameter(fresh, meta.requires_grad)
                if is_parameter
                else fresh.detach().requires_grad_(meta.requires_grad)
            )
            fresh.__class__ = type(meta)
            vars(fresh).update(vars(meta))
            torch.utils.swap_tensors(meta, fresh)


@torch.no_grad()
def _copy(saved: torch.Tensor, target: torch.Tensor) -> None:
    if not is_sharded(target) or is_sharded(saved):
        target.copy_(saved)
        return
    for corner, part in local_parts(target).items():
        part.copy_(saved.detach()[box_slices(corner, part.shape)])
