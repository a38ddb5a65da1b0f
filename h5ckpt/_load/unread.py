"""Keys that a module writes to its state dict but does not read back, as bitsandbytes' 4-bit layers do."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from h5ckpt._tensors.comparing import is_same

_QUANT_STATE = ".quant_state.bitsandbytes__"


@torch.no_grad()
def restore_unread(state_dict: Callable[[], Mapping[str, Any]], unread: Mapping[str, Any]) -> list[str]:
    """Put saved values where the state dict takes them from. Give the keys that still have other values."""
    state = state_dict()
    if not (stale := [key for key in unread if not is_same(state.get(key), unread[key])]):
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
    state = state_dict()
    return [key for key in unread if not is_same(state.get(key), unread[key])]


def _set_quant_state(weight: Any, saved: dict[str, Any]) -> None:
    """Part of this is packed as JSON for the state dict, so copying into that would not reach it."""
    weight.quant_state = type(weight.quant_state).from_dict(saved, weight.device)
    if weight.module is not None:
        weight.module.quant_state = weight.quant_state
