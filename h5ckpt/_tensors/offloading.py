"""Weights that are not in their module.

Where Accelerate has offloaded them, it has meta tensors, and a hook knows the values. ZeRO stage 3 leaves empty ones.
"""

import gc
import math
import os
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from h5ckpt._tensors import private
from h5ckpt._tensors.raw import TORCH_DTYPES, allocate_on_disk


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
    """Give the places of a module's offloaded parameters and buffers, by their ids. Tied ones have several."""
    found = defaultdict(list)
    for part in module.modules() if "accelerate.hooks" in sys.modules else ():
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
