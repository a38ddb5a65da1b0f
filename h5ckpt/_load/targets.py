"""What `load_into` fills in place, rather than replaces."""

import random
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from h5ckpt._tensors.raw import has_memory, is_ordinary
from h5ckpt._tensors.shards import local_tensor
from h5ckpt._tree.classes import is_stateful, members_of, pytree_node
from h5ckpt._tree.placeholder import Placeholder

# A data loader or a sampler may hold the same object.
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def is_fillable(value: Any) -> bool:
    if isinstance(value, (torch.Tensor, np.ndarray, *GENERATORS)) or is_stateful(value):
        return True
    if (members := members_of(value)) is not None:
        return any(map(is_fillable, members.values()))
    # Replacing one of these would leave the module inside it as it was.
    return pytree_node(type(value)) is not None and any(map(is_stateful, tree_leaves(value)))


def is_freed(target: torch.Tensor) -> bool:
    """Tell whether a wrapper has taken a tensor's memory away. torch's `copy_` would crash on it."""
    local = local_tensor(target)
    if not is_ordinary(local) or local.is_nested or local.is_quantized:
        return False
    return local.numel() > 0 and not has_memory(local)


def holds_placeholder(value: Any) -> bool:
    return isinstance(value, Placeholder) or any(map(holds_placeholder, (members_of(value) or {}).values()))


def copy_into(target: Any, saved: Any) -> None:
    if isinstance(target, np.ndarray):
        np.copyto(target, saved)
    else:
        with torch.no_grad():
            target.copy_(saved)


def copy_generator(saved: Any, target: Any) -> None:
    if isinstance(target, random.Random):
        target.setstate(saved.getstate())
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = saved.bit_generator.state
    elif isinstance(target, np.random.RandomState):
        target.set_state(saved.get_state(legacy=False))
    else:
        target.set_state(saved.get_state())


def with_key_types(saved: Any, current: Any) -> Any:
    """Undo DCP's turning of keys into strings, where the target shows what they were: a scheduler's milestones."""
    if type(saved) not in (dict, Counter) or not isinstance(current, Mapping):
        return saved
    typed = {str(key): key for key in current if not isinstance(key, str) and str(key) not in current}
    pairs = ((typed.get(key, key), value) for key, value in saved.items())
    restored = {key: with_key_types(value, current.get(key)) for key, value in pairs}
    return Counter(restored) if Counter in (type(saved), type(current)) else restored
