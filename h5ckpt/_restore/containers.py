"""The caller's containers and other objects: what is inside them, and how to put something there."""

import argparse
import copy
import operator
import random
import types
from collections import deque
from collections.abc import Mapping, MutableMapping, MutableSequence
from typing import Any

import numpy as np
import torch

from h5ckpt._tensors.raw import pytree_hooks
from h5ckpt._tensors.to_nodes import pytree_members
from h5ckpt._tree.classes import (
    class_name,
    dataclass_state,
    is_named_tuple,
    is_omegaconf,
    is_plain_dataclass,
    is_stateful,
)
from h5ckpt._tree.stand_ins import Placeholder

# A data loader or a sampler may hold the same object, so these are set rather than replaced.
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
SCALARS = frozenset([int, float, bool, str, bytes, complex, type(None)])

_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


def members_of(value: Any) -> Mapping[Any, Any] | None:
    """Return the members of any container that saving looks into, by key, position or attribute; else None."""
    if type(value) in SCALARS or isinstance(value, Placeholder | torch.Size) or is_omegaconf(class_name(type(value))):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, _NAMESPACES):
        return vars(value)
    if is_plain_dataclass(type(value)):
        return dataclass_state(value)
    hooks = pytree_hooks(type(value))
    return None if hooks is None else pytree_members(value, hooks)[0]


def inner_objects(value: Any) -> list[Any]:
    """Return the members that are more than scalars, quickly even if there are millions."""
    members = value if isinstance(value, list | tuple | deque) else (members_of(value) or {}).values()
    return [] if SCALARS.issuperset(map(type, members)) else [item for item in members if type(item) not in SCALARS]


def is_mutable(container: Any) -> bool:
    return isinstance(container, (MutableMapping, MutableSequence, *_NAMESPACES)) or is_plain_dataclass(type(container))


def assign(container: Any, members: dict[Any, Any]) -> None:
    put = operator.setitem if isinstance(container, MutableMapping | MutableSequence) else object.__setattr__
    for key, value in members.items():
        put(container, key, value)


def takes_new_members(container: Any) -> bool:
    return isinstance(container, MutableMapping) or hasattr(container, "__dict__")


def with_members(container: Any, members: dict[Any, Any]) -> Any:
    """Return a new container of the same class."""
    if is_named_tuple(type(container)):
        return tuple.__new__(type(container), members.values())
    if isinstance(container, tuple):
        return type(container)(members.values())
    if not is_mutable(container):
        hooks = pytree_hooks(type(container))
        return members if hooks is None else hooks.unflatten_fn(list(members.values()), hooks.flatten_fn(container)[1])
    fresh = copy.copy(container)
    if isinstance(fresh, MutableMapping):
        fresh.clear()
    assign(fresh, members)
    return fresh


def is_fillable(value: Any) -> bool:
    """Return whether a value is, or holds, something that is filled in place rather than replaced."""
    if type(value) in SCALARS:
        return False
    if isinstance(value, (torch.Tensor, np.ndarray, *GENERATORS)) or is_stateful(value):
        return True
    return any(map(is_fillable, inner_objects(value)))


def has_weights(value: Any, depth: int = 0) -> bool:
    """Return whether tensors, modules or optimizers are in a value, or among the attributes of any object."""
    if isinstance(value, torch.Tensor | torch.nn.Module | torch.optim.Optimizer):
        return True
    if isinstance(value, type | types.FunctionType | types.MethodType | types.ModuleType | Placeholder) or depth > 4:
        return False
    inner = inner_objects(value if members_of(value) is not None else getattr(value, "__dict__", None))
    return any(has_weights(member, depth + 1) for member in inner)


def copy_generator(saved: Any, target: Any) -> None:
    if isinstance(target, random.Random):
        target.setstate(saved.getstate())
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = saved.bit_generator.state
    elif isinstance(target, np.random.RandomState):
        target.set_state(saved.get_state(legacy=False))
    else:
        target.set_state(saved.get_state())


def matched_keys(target: Mapping[Any, Any], saved: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return `saved` under the target's keys. DCP and `rename` turn keys into strings, which the target undoes."""
    if all(type(key) is str for key in target):
        return dict(saved)
    typed = {str(key): key for key in target if type(key) is not str and key not in saved and str(key) not in target}
    return {typed.get(key, key) if type(key) is str else key: member for key, member in saved.items()}


def kind_of(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
