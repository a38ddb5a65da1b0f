"""The state of tensors, modules and optimizers that frameworks have sharded, wrapped or offloaded."""

import functools
import gc
import io
import itertools
import math
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from h5ckpt._errors import UnsupportedTypeError
from h5ckpt._tensors import private
from h5ckpt._tensors.raw import TORCH_DTYPES, allocate_on_disk

# Tensors of which this process holds only parts, such as DTensors.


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


# Weights that are not in their module.
#
# Where Accelerate has offloaded them, it has meta tensors, and a hook knows the values. ZeRO stage 3 leaves empty ones.


class Offloaded(NamedTuple):
    """Where a hook finds one tensor."""

    weights: Any  # a dict, or Accelerate's loader, which has a dict and an index of files
    key: str

    @property
    def _in_memory(self) -> Any:
        return getattr(self.weights, "state_dict", self.weights)

    def values(self) -> torch.Tensor:
        """Files are mapped, as such a model may not fit in memory."""
        if self.key in self._in_memory:
            return self._in_memory[self.key]
        entry = self.weights.index[self.key]
        if entry.get("safetensors_file") is not None:
            return self._on_cpu()[self.key]
        file, shape = os.path.join(self.weights.save_folder, f"{self.key}.dat"), entry["shape"]
        return torch.from_file(file, False, math.prod(shape), dtype=TORCH_DTYPES[entry["dtype"]]).view(shape)

    def _on_cpu(self) -> Any:
        return type(self.weights)(save_folder=self.weights.save_folder, index={self.key: self.weights.index[self.key]})

    def room_for_new_values(self, like: torch.Tensor) -> torch.Tensor:
        """The files are never written, as they may be the model's own checkpoint, or serve another process too."""
        if self.key in self._in_memory:
            return self._in_memory[self.key]
        return allocate_on_disk(tuple(like.shape), like.dtype, self.weights.save_folder)

    def set(self, values: torch.Tensor) -> None:
        if self._in_memory.get(self.key) is not values:
            self._in_memory[self.key] = values


def offloaded_tensors(module: nn.Module) -> dict[int, list[Offloaded]]:
    """Return the places of a module's offloaded parameters and buffers, by their ids. Tied ones have several."""
    found = defaultdict(list)
    if "accelerate.hooks" in sys.modules:
        for part in module.modules():
            for hook in _offloading_hooks(vars(part).get("_hf_hook")):
                weights, prefix = hook.weights_map, ""
                while hasattr(weights, "prefix"):
                    weights, prefix = weights.dataset, weights.prefix + prefix
                tensors: list[tuple[str, torch.Tensor]] = list(
                    part.named_parameters(recurse=hook.place_submodules, remove_duplicate=False)
                )
                if hook.offload_buffers:
                    tensors += part.named_buffers(recurse=hook.place_submodules, remove_duplicate=False)
                for name, tensor in tensors:
                    found[id(tensor)].append(Offloaded(weights, prefix + name))
    return found


def _offloading_hooks(hook: Any) -> list[Any]:
    inner = [found for part in getattr(hook, "hooks", ()) for found in _offloading_hooks(part)]
    return [hook] if getattr(hook, "offload", False) is True and hasattr(hook, "weights_map") else inner


def with_offloaded_values(module: nn.Module, state: Any) -> Any:
    """Put the real values in place of the meta tensors of `state`, which is the module's state dict."""
    if "accelerate.hooks" not in sys.modules or not isinstance(state, dict):
        return state
    if any(getattr(value, "is_meta", False) for value in state.values()) and (places := offloaded_tensors(module)):
        values = {}
        for key, tensor in module.state_dict(keep_vars=True).items():
            if id(tensor) in places and tensor.is_meta and key in state:
                if id(tensor) not in values:
                    values[id(tensor)] = places[id(tensor)][0].values().detach()
                state[key] = values[id(tensor)]
    return state


def is_any_module_offloaded() -> bool:
    """This searches the heap, so ask only where a state dict lacks values."""
    kind = getattr(sys.modules.get("accelerate.hooks"), "AlignDevicesHook", None)
    return kind is not None and any(type(hook) is kind and hook.offload for hook in gc.get_referrers(kind))


def is_emptied(tensor: Any) -> bool:
    """Between steps, ZeRO stage 3 leaves a parameter without elements, and keeps this rank's share elsewhere."""
    return bool(vars(tensor).get("ds_numel")) and "ds_tensor" in vars(tensor) and not tensor.numel()


def has_emptied_weights(state: Mapping[str, Any]) -> bool:
    """A state dict has lost ZeRO's marks. So if it has empty tensors, the heap is searched for their parameters."""
    empty = [value for value in state.values() if type(value) is torch.Tensor and not value.numel()]
    is_mostly_empty = 2 * len(empty) > len(state)
    if not empty or not (is_mostly_empty or "deepspeed" in sys.modules):
        return False
    emptied = [own for own in gc.get_objects() if issubclass(type(own), nn.Parameter) and is_emptied(own)]
    storages = {private.storage_identity(own.untyped_storage()) for own in emptied}
    plain = (value for value in empty if value.layout is torch.strided)
    return bool(emptied) and (
        is_mostly_empty or any(private.storage_identity(value.untyped_storage()) in storages for value in plain)
    )


# Tells whether two parts of a state hold the same values.


def is_same(held: Any, saved: Any) -> bool:
    """Tensors are compared on the device and in the dtype of `held`. NaN equals NaN."""
    ours, theirs = private.tree_leaves(held), private.tree_leaves(saved)
    return len(ours) == len(theirs) and all(map(_is_same_leaf, ours, theirs))


def _is_same_leaf(held: Any, saved: Any) -> bool:
    if held is saved:
        return True
    if isinstance(held, torch.Tensor) and isinstance(saved, torch.Tensor):
        held, saved = private.local_tensor(held), private.local_tensor(saved).to(held.device, held.dtype)
        if held.shape != saved.shape or held.is_meta:
            return False
        return torch.equal(held, saved) or (
            held.is_floating_point() and bool(torch.isclose(held, saved, 0, 0, equal_nan=True).all())
        )
    if isinstance(held, io.BytesIO) and isinstance(saved, io.BytesIO):
        return held.getvalue() == saved.getvalue()
    if isinstance(held, np.ndarray):
        return np.array_equal(held, saved, equal_nan=held.dtype.kind in "fc")
    return type(held) is type(saved) and bool(held == saved or (held != held and saved != saved))


# Looks inside what frameworks put around modules and optimizers, and inside `ZeroRedundancyOptimizer`.


# Fabric's wrapper holds a module under both names, and gives the state dict of the second.
FABRIC_FORWARD, FABRIC_ORIGINAL = "_forward_module", "_original_module"
_OPTIMIZER_WRAPPERS = ("_FabricOptimizer", "LightningOptimizer", "AcceleratedOptimizer")
_ZERO_MODULE = "torch.distributed.optim"
_OUTDATED = "h5ckpt_outdated"  # marks the parts of a consolidated state that a step has left behind
_watched: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # ZeRO's, since whose last step or load we have been here


class NotConsolidated(Exception):
    """A whole state was asked for, and other ranks hold parts of it."""


def is_named(value: object, *class_names: str) -> bool:
    """Like `isinstance`, for classes that we do not import."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def plain_module(module: nn.Module) -> nn.Module:
    return getattr(module, FABRIC_ORIGINAL) if is_named(module, "_FabricModule") else module


def plain_optimizer(optimizer: Any) -> Optimizer:
    while is_named(optimizer, *_OPTIMIZER_WRAPPERS) and isinstance(optimizer.optimizer, Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def local_optimizer(optimizer: Any) -> Optimizer | None:
    """For a `ZeroRedundancyOptimizer`, return the optimizer that has the state of this rank's parameters."""
    zero = getattr(sys.modules.get(_ZERO_MODULE), "ZeroRedundancyOptimizer", ())
    local = getattr(optimizer, "optim", None) if isinstance(optimizer, zero) else None
    return local if isinstance(local, Optimizer) else None


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_torch_layout(state: Any, optimizer: Optimizer) -> bool:
    """Return whether a state dict numbers the optimizer's parameters as torch's own optimizers do."""
    if not isinstance(state, Mapping) or not isinstance(state.get("state"), Mapping):
        return False
    try:
        sizes = [len(group["params"]) for group in state["param_groups"]]
    except (KeyError, TypeError):
        return False
    return sizes == [len(group["params"]) for group in optimizer.param_groups]


def optimizer_state(wrapped: Optimizer, whole: bool) -> Any:
    """Return the state dict. Unless it must be `whole`, that of ZeRO has the state of this rank's parameters only."""
    optimizer: Any = plain_optimizer(wrapped)
    if (local := local_optimizer(optimizer)) is None:
        return wrapped.state_dict()
    if not whole or optimizer.world_size == 1:
        return _own_part(optimizer, local)
    if is_named(wrapped, "_FabricOptimizer"):  # which consolidates
        return wrapped.state_dict()
    try:
        state = wrapped.state_dict()
    except RuntimeError as error:
        raise NotConsolidated from error
    if _is_outdated(optimizer, local):
        _mark_outdated(optimizer)  # so that the next consolidation can be told from this one
        raise NotConsolidated
    return state


def _own_part(optimizer: Any, local: Optimizer) -> Any:
    """Run ZeRO's own `state_dict`, to which a subclass may add, as if the other ranks had no state."""
    parts: list[Any] = [
        {"state": {}, "param_groups": [{"params": range(len(group["params"]))} for group in groups]}
        for groups in optimizer._partition_parameters()
    ]
    parts[optimizer.rank] = local.state_dict()
    stand_ins = {"_all_state_dicts": parts, "state": {}, "consolidate_state_dict": lambda *_, **__: None}
    before = {name: value for name, value in vars(optimizer).items() if name in stand_ins}
    vars(optimizer).update(stand_ins)
    try:
        # Some subclasses give nothing but on rank 0.
        return optimizer.state_dict() or sys.modules[_ZERO_MODULE].ZeroRedundancyOptimizer.state_dict(optimizer)
    finally:
        del optimizer.consolidate_state_dict
        vars(optimizer).update(before)


def _mark_outdated(optimizer: Any, *_: object) -> None:
    if hasattr(optimizer, "_all_state_dicts"):
        _watched.add(optimizer)
        for part in optimizer._all_state_dicts:
            part[_OUTDATED] = True


register_optimizer_step_post_hook(_mark_outdated)


def _is_outdated(optimizer: Any, local: Optimizer) -> bool:
    """ZeRO keeps what it has consolidated for ever, however many steps follow."""
    parts, own = optimizer._all_state_dicts, local.state_dict()["state"]
    if not parts or any(_OUTDATED in part and any(part["state"].values()) for part in parts):
        return bool(parts)
    others = [entry for rank, part in enumerate(parts) if rank != optimizer.rank for entry in part["state"].values()]
    if 0 < _last_step(others) < _last_step(list(own.values())) or not is_same(parts[optimizer.rank]["state"], own):
        return True
    # It may have stepped before this module was imported. On the CPU, this rank's part is no copy, and never differs.
    has_copy = any(not tensor.is_cpu for tensor in private.tree_leaves(own) if isinstance(tensor, torch.Tensor))
    return optimizer not in _watched and any(others) and not _last_step(others) and not has_copy


def _last_step(entries: list[Any]) -> float:
    return max((float(entry.get("step", 0)) for entry in entries if isinstance(entry, Mapping)), default=0)


def load_optimizer_state(optimizer: Any, state: Any) -> None:
    if (local := local_optimizer(optimizer)) is None:
        optimizer.load_state_dict(state)
        return
    # ZeRO only adds to its local state, casts none of it, and keeps copies that later steps leave behind.
    local.state.clear()
    optimizer.load_state_dict(state)
    optimizer.state.clear()
    optimizer._all_state_dicts = []
    _watched.add(optimizer)
    local.load_state_dict(local.state_dict())


# What is saved of a stateful object. That is its state dict, unless the state dict leaves something out.


class OwnState:
    """The base of h5ckpt's own stateful classes. Every kind of file holds their state dict, and never the object."""


@functools.singledispatch
def state_of(value: Any, whole: bool) -> Any:
    """Unless it must be `whole`, the result may lack what other ranks hold."""
    return value.state_dict()


@functools.singledispatch
def parts_of(value: Any) -> Any:
    """Return what one of our own wrappers holds, without calling any `state_dict`. Other values stay as they are."""
    return value


state_of.register(nn.Module, lambda module, whole: with_offloaded_values(module, module.state_dict()))
state_of.register(Optimizer, optimizer_state)
