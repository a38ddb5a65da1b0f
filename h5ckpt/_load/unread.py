"""Keys that a module writes to its state dict but does not read back, as bitsandbytes' 4-bit layers do."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from h5ckpt._tensors import private

_QUANT_STATE = ".quant_state.bitsandbytes__"


@torch.no_grad()
def restore_unread(module: nn.Module, unread: Mapping[str, Any]) -> list[str]:
    """Put saved values where the state dict takes them from. Give the keys that still have other values."""
    state = module.state_dict(keep_vars=True)
    if not (stale := [key for key in unread if not _is_same(state.get(key), unread[key])]):
        return []
    for key in [key.partition(_QUANT_STATE)[0] for key in unread if _QUANT_STATE in key]:
        own = {name: value for name, value in unread.items() if name.startswith(f"{key}.")}
        if not own.keys().isdisjoint(stale) and own.keys() == {name for name in state if name.startswith(f"{key}.")}:
            _set_quant_state(state[key], {name.removeprefix(f"{key}."): value for name, value in own.items()})
            stale = [name for name in stale if name not in own]
    for key in stale:
        held, saved = state.get(key), unread[key]
        if isinstance(held, torch.Tensor) and isinstance(saved, torch.Tensor) and held.shape == saved.shape:
            held.copy_(saved)
    state = module.state_dict(keep_vars=True)
    return [key for key in unread if not _is_same(state.get(key), unread[key])]


def _set_quant_state(weight: Any, saved: dict[str, Any]) -> None:
    """Part of this is packed as JSON for the state dict, so copying into that would not reach it."""
    weight.quant_state = type(weight.quant_state).from_dict(saved, weight.device)
    if weight.module is not None:
        weight.module.quant_state = weight.quant_state


def _is_same(held: Any, saved: Any) -> bool:
    ours, theirs = private.tree_leaves(held), private.tree_leaves(saved)
    return len(ours) == len(theirs) and all(map(_is_same_leaf, ours, theirs))


def _is_same_leaf(held: Any, saved: Any) -> bool:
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
