"""Fills a module. Its tensors are read in place, and then its own `load_state_dict` runs, hooks and all."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from h5ckpt._format.names import join
from h5ckpt._format.nodes import Node
from h5ckpt._load.saved import Later
from h5ckpt._tensors import private
from h5ckpt._tensors.lazy import LazyTensor
from h5ckpt._tensors.shards import is_sharded

if TYPE_CHECKING:
    from h5ckpt._load.filling import Filling


def plan_module(
    filling: "Filling", module: nn.Module, node: Node, path: str, saved_name: Callable[[str], str] = str
) -> None:
    """`saved_name` gives, for a key or a prefix of the module's state dict, its name in the file."""
    if (saved := filling.mapping(node, path)) is None:
        return
    state = module.state_dict(keep_vars=True)
    own_keys = {saved_name(key): key for key in state}
    current = {name: state[key] for name, key in own_keys.items()}
    members = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    # Quantization observers, for one, resize their buffers as they load.
    resizable = {
        id(buffer) for part in module.modules() if private.has_own_loader(part) for buffer in part.buffers(False)
    }
    only_copies, common = _only_copies(module), filling.common_keys(current, saved, path)
    values: dict[str, Later] = {}
    for name in common:
        target, where = current[name], join(path, name)
        member = filling.saved.opened(saved[name], where)
        if id(target) in members and (id(target) not in resizable or is_sharded(target)):
            values[name] = _plan_member(filling, target, member, where, only_copies)
            continue
        if id(target) in members and target.is_meta and (geometry := filling.saved.geometry(member)):
            filling.read_into(target, member, where, geometry.shape)
        values[name] = filling.replacement(target, member, where)  # or extra state, which the module may keep
    if current and not common and not all(filling.is_ignored(join(path, name)) for name in current):
        filling.report.untouched_modules.append(path)
    # Hooks may know old names for the keys.
    for name in saved.keys() - current.keys() if not only_copies else ():
        where = join(path, str(name))
        if not filling.is_ignored(where) and not filling.saved.holds_placeholder(saved[name]):
            values[name] = (
                _lazily(filling, saved[name], where)
                if filling.saved.geometry(saved[name])
                else filling.saved.later(saved[name], where)
            )
    versions = _versions(filling.saved.module_versions(node, path), module, saved_name)
    filling.then(lambda: _load(module, {own_keys.get(name, name): later for name, later in values.items()}, versions))
    if any(getattr(tensor, "is_meta", False) and not nn.parameter.is_lazy(tensor) for tensor in current.values()):
        filling.once_planned(lambda: _name_tensors_without_memory(filling, module, path, saved_name, set(common)))


def _plan_member(filling: "Filling", target: torch.Tensor, node: Node, path: str, only_copies: bool) -> Later:
    if not filling.fits(target, node, path):
        return lambda: target
    is_unshaped = nn.parameter.is_lazy(target)
    if not is_unshaped and (
        is_sharded(target) or target.is_meta or (only_copies and filling.memory.can_read(target, node))
    ):
        filling.read_into(target, node, path)
        if only_copies or is_sharded(target):
            return lambda: target
    elif is_unshaped:
        filling.report.matched.append(path)
    else:
        filling.note_filled(target, path)
    return _lazily(filling, node, path)


def _lazily(filling: "Filling", node: Node, path: str) -> Later:
    """The module decides where this goes, and reading it only then spares a second copy of the model."""
    return lambda: filling.saved.peek(node, path)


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


def _load(module: nn.Module, values: dict[str, Later], versions: Any) -> None:
    state = OrderedDict((key, later()) for key, later in values.items())
    if versions is not None:
        private.set_module_versions(state, versions)
    has_lazy = any(isinstance(value, LazyTensor) for value in state.values())
    module.load_state_dict(state, strict=False)
    for part in module.modules() if has_lazy else ():  # a loader may keep what it was given
        vars(part).update(
            {name: copy.deepcopy(value) for name, value in vars(part).items() if isinstance(value, LazyTensor)}
        )


def _name_tensors_without_memory(
    filling: "Filling", module: nn.Module, path: str, saved_name: Callable[[str], str], loaded: set[str]
) -> None:
    for prefix, part in module.named_modules():
        for slots in (*private.tensor_slots(part), vars(part)):
            for attribute, tensor in slots.items():
                if isinstance(tensor, torch.Tensor) and not filling.memory.will_have_memory(tensor):
                    name = saved_name(f"{prefix}.{attribute}".lstrip("."))
                    if name not in loaded and not filling.is_ignored(join(path, name)):
                        filling.report.without_memory.append(join(path, name))
