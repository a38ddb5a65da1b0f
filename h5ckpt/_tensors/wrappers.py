"""Looks inside what frameworks put around modules and optimizers, and inside `ZeroRedundancyOptimizer`."""

import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from h5ckpt._tensors import private
from h5ckpt._tensors.comparing import is_same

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
    """For a `ZeroRedundancyOptimizer`, give the optimizer that has the state of this rank's parameters."""
    zero = getattr(sys.modules.get(_ZERO_MODULE), "ZeroRedundancyOptimizer", ())
    local = getattr(optimizer, "optim", None) if isinstance(optimizer, zero) else None
    return local if isinstance(local, Optimizer) else None


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_torch_layout(state: Any, optimizer: Optimizer) -> bool:
    """Tell whether a state dict numbers the optimizer's parameters as torch's own optimizers do."""
    if not isinstance(state, Mapping) or not isinstance(state.get("state"), Mapping):
        return False
    try:
        sizes = [len(group["params"]) for group in state["param_groups"]]
    except (KeyError, TypeError):
        return False
    return sizes == [len(group["params"]) for group in optimizer.param_groups]


def optimizer_state(wrapped: Optimizer, whole: bool) -> Any:
    """Give the state dict. Unless it must be `whole`, that of ZeRO has the state of this rank's parameters only."""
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
