"""Fills a module. Its tensors are read in place, and then its own `load_state_dict` runs, hooks and all."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from h5ckpt._format.names import join
from h5ckpt._format.nodes import Node
from h5ckpt._load.plan import Walk
from h5ckpt._load.saved import Deferred
from h5ckpt._tensors import private
from h5ckpt._tensors.lazy import LazyTensor
from h5ckpt._tensors.shards import is_sharded


def plan_module(walk: Walk, module: nn.Module, node: Node, path: str, saved_name: Callable[[str], str] = str) -> None:
    """`saved_name` gives, for a key or a prefix of the module's state dict, its name in the file."""
    if (saved := walk.match.mapping(node, path)) is None:
        return
    state = module.state_dict(keep_vars=True)
    own_keys = {saved_name(key): key for key in state}
    current = {name: state[key] for name, key in own_keys.items()}
    members = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    # Quantization observers, for one, resize their buffers as they load.
    resizable = {
        id(buffer) for part in module.modules() if private.has_own_loader(part) for buffer in part.buffers(False)
    }
    only_copies, common = _only_copies(module), walk.match.common_keys(current, saved, path)
    values: dict[str, Deferred] = {}
    for name in common:
        target, where = current[name], join(path, name)
        member = walk.plan.saved.opened(saved[name], where)
        if id(target) in members and (id(target) not in resizable or is_sharded(target)):
            values[name] = _plan_member(walk, target, member, where, only_copies)
            continue
        if id(target) in members and target.is_meta and (geometry := walk.plan.saved.geometry(member)):
            walk.plan.memory.read_into(target, member, where, geometry.shape)
        values[name] = walk.replacement(target, member, where)  # or extra state, which the module may keep
    if current and not common and not all(walk.match.is_ignored(join(path, name)) for name in current):
        walk.plan.report.untouched_modules.append(path)
    # Hooks may know old names for the keys.
    for name in saved.keys() - current.keys() if not only_copies else ():
        where = join(path, str(name))
        if not walk.match.is_ignored(where) and not walk.plan.saved.holds_placeholder(saved[name]):
            values[name] = (
                _lazily(walk, saved[name], where)
                if walk.plan.saved.geometry(saved[name])
                else walk.plan.saved.deferred(saved[name], where)
            )
    versions = _versions(walk.plan.saved.module_versions(node, path), module, saved_name)
    walk.plan.steps.append(
        lambda: _load(module, {own_keys.get(name, name): later for name, later in values.items()}, versions)
    )
    if any(getattr(tensor, "is_meta", False) and not nn.parameter.is_lazy(tensor) for tensor in current.values()):
        _note_unloaded_meta(walk, module, path, saved_name, set(common))


def _plan_member(walk: Walk, target: torch.Tensor, node: Node, path: str, only_copies: bool) -> Deferred:
    if not walk.match.fits(target, node, path):
        return lambda: target
    is_unshaped = nn.parameter.is_lazy(target)
    if not is_unshaped and (
        is_sharded(target) or target.is_meta or (only_copies and walk.plan.memory.can_read(target, node))
    ):
        walk.plan.memory.read_into(target, node, path)
        if only_copies or is_sharded(target):
            return lambda: target
    elif is_unshaped:
        walk.plan.report.matched.append(path)
    else:
        walk.plan.memory.note_filled(target, path)
    return _lazily(walk, node, path)


def _lazily(walk: Walk, node: Node, path: str) -> Deferred:
    """The module decides where this goes, and reading it only then spares a second copy of the model."""
    return lambda: walk.plan.saved.peek(node, path)


def _only_copies(module: nn.Module) -> bool:
    """Tell whether loading does nothing but copy, so that the values may be in place before it runs."""
    if (
        torch.__future__.get_swap_module_params_on_conversion()
        or type(module).load_state_dict is not nn.Module.load_state_dict
    ):
        return False
    return not any(private.has_own_loader(part) or private.has_load_hooks(part) for part in module.modules())


def _versions(saved: Mapping[str, Any] | None, module: nn.Module, saved_name: Callable[[str], str]) -> Any:
    if saved is None:
        return None
    prefixes = (prefix for prefix, _ in module.named_modules(remove_duplicate=False))
    renamed = {
        prefix: saved[name]
        for prefix in prefixes
        if prefix not in saved or saved_name is not str
        if (name := saved_name(prefix)) in saved
    }
    return OrderedDict({**saved, **renamed})


def _load(module: nn.Module, values: dict[str, Deferred], versions: Any) -> None:
    state = OrderedDict((key, later()) for key, later in values.items())
    if versions is not None:
        private.set_module_versions(state, versions)
    has_lazy = any(isinstance(value, LazyTensor) for value in state.values())
    module.load_state_dict(state, strict=False)
    for part in module.modules() if has_lazy else ():  # a loader may keep what it was given
        vars(part).update(
            {name: copy.deepcopy(value) for name, value in vars(part).items() if isinstance(value, LazyTensor)}
        )


def _note_unloaded_meta(
    walk: Walk, module: nn.Module, path: str, saved_name: Callable[[str], str], loaded: set[str]
) -> None:
    for prefix, part in module.named_modules():
        for slots in (*private.tensor_slots(part), vars(part)):
            for attribute, tensor in slots.items():
                if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                    name = saved_name(f"{prefix}.{attribute}".lstrip("."))
                    if name not in loaded and not walk.match.is_ignored(join(path, name)):
                        walk.plan.memory.unloaded_meta.append((join(path, name), tensor))
