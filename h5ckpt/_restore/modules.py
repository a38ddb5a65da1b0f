"""Fills a module. Its tensors are read in place, and then its own `load_state_dict` runs, hooks and all."""

import copy
import functools
import inspect
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from h5ckpt._errors import CheckpointError, is_system_error
from h5ckpt._format.nodes import Node, join
from h5ckpt._restore.plan import Walk
from h5ckpt._restore.report import Report
from h5ckpt._restore.saved import Deferred
from h5ckpt._tensors import private
from h5ckpt._tensors.lazy import LazyTensor
from h5ckpt._tensors.raw import is_ordinary, storage_key
from h5ckpt._tensors.wrappers import Offloaded, is_meta, is_same, is_sharded, offloaded_tensors, plain_module

# Keys that a module writes to its state dict but does not read back, as bitsandbytes' 4-bit layers do.


_QUANT_STATE = ".quant_state.bitsandbytes__"


@torch.no_grad()
def restore_unread(state_dict: Callable[[], Mapping[str, Any]], unread: Mapping[str, Any]) -> list[str]:
    """Put saved values where the state dict takes them from. Return the keys that still have other values."""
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


def plan_module(walk: Walk, module: nn.Module, node: Node, path: str, saved_name: Callable[[str], str] = str) -> None:
    """`saved_name` gives, for a key or a prefix of the module's state dict, its name in the file."""
    plan, match, module = walk.plan, walk.match, plain_module(module)
    if (saved := match.mapping(node, path)) is None:
        return
    plan.modules.append((path, module, saved_name))
    state, members = _state_of(module), _Members(module)
    own_keys = {saved_name(key): key for key in state}
    current = {name: state[key] for name, key in own_keys.items()}
    loading = _Loading(module, plan.report, _versions(plan.saved.module_versions(node, path), module, saved_name))
    taken = _taken_by_hooks(walk, module, members, current, own_keys, saved, loading.versions, path)
    ours, theirs = (
        {name: side[name] for name in side if name not in taken} if taken else side for side in (current, saved)
    )
    common = match.common_keys(ours, theirs, path)
    quick = members.only_copied.difference(members.offloaded)
    is_all_read, prefix = members.is_stock and not taken, f"{path}/" if path else ""
    for name in common:
        target, key, where = current[name], own_keys[name], prefix + name
        if id(target) in quick and plan.memory.read_as_it_is(target, saved[name], where):
            loading.in_place[key], loading.paths[key] = target, where
            continue
        is_all_read = False
        member, loading.paths[key] = plan.saved.opened(saved[name], where), where
        if id(target) in members.offloaded:
            _plan_offloaded(walk, target, members.offloaded[id(target)], member, where)
            if is_meta(target):
                continue
        if id(target) in members.all and (id(target) not in members.resizable or is_sharded(target)):
            loading.values[key] = _plan_member(walk, target, member, where, id(target) in members.only_copied)
            continue
        if id(target) not in members.all:
            loading.others.append(key)
        elif is_meta(target) and (geometry := plan.saved.geometry(member)):
            plan.memory.read_into(target, member, where, geometry.shape)
        loading.values[key] = walk.replacement(target, member, where)  # or extra state, which the module may keep
    if current and not common and not taken and not all(match.is_ignored(join(path, name)) for name in current):
        plan.report.untouched_modules.append(path)
    # Hooks may know old names for the keys. Tensors are not read ahead, as they may be those of other pipeline stages.
    if members.has_loaders:
        for name in saved.keys() - current.keys() | saved.keys() & taken:
            where, member = join(path, str(name)), saved[name]
            if not match.is_ignored(where) and not plan.saved.holds_placeholder(member):
                if plan.saved.geometry(member) is None:
                    loading.values[own_keys.get(name, name)] = plan.saved.deferred(member, where)
                else:
                    loading.values[own_keys.get(name, name)] = functools.partial(plan.saved.peek, member, where)
    if members.has_loaders and not match.ignores_nothing:
        for name in current.keys() - common:  # its loader may need the key
            if id(current[name]) not in members.all and match.is_ignored(join(path, name)):
                loading.values[own_keys[name]] = functools.partial(current.__getitem__, name)
    if not is_all_read:  # otherwise torch's loader would only copy each tensor to itself
        plan.steps.append(loading.run)
    if any(not nn.parameter.is_lazy(tensor) for tensor in current.values() if is_meta(tensor)):
        _note_unloaded_meta(walk, module, path, saved_name, set(common), members)


def _taken_by_hooks(
    walk: Walk,
    module: nn.Module,
    members: "_Members",
    current: dict[str, Any],
    own_keys: dict[str, str],
    saved: dict[Any, Node],
    versions: Any,
    path: str,
) -> set[str]:
    """Return the keys that are missing, unexpected or of another shape, and that the module's own hooks accept.

    They are tried on a copy of the module that has no memory, so that a refusal leaves the target as it was.
    """
    if not members.hooked:
        return set()
    tree, odd = walk.plan.saved, current.keys() ^ saved.keys()
    shapes = {name: found.shape for name in saved if name in current and (found := tree.geometry(saved[name]))}
    fixed = members.all - members.resizable if members.has_loaders else set()
    sized = (name for name in shapes if id(current[name]) in fixed and not nn.parameter.is_lazy(current[name]))
    resized = {name for name in sized if current[name].shape != shapes[name]}
    odd = {name for name in odd | resized if type(name) is str and not walk.match.is_ignored(join(path, name))}
    parts = module.named_modules(remove_duplicate=False)
    hooked = tuple(prefix and f"{prefix}." for prefix, part in parts if id(part) in members.hooked)
    if not any(own_keys.get(name, name).startswith(hooked) for name in odd):
        return set()
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            tensors = (*module.parameters(), *module.buffers())
            twin = copy.deepcopy(module, {id(tensor): _without_memory(tensor) for tensor in tensors})
            wanted = (name for name in saved if not walk.match.is_ignored(join(path, str(name))))
            given = (name for name in wanted if not tree.holds_placeholder(saved[name]))
            state = OrderedDict((own_keys.get(name, name), tree.peek(saved[name], path)) for name in given)
            for name in shapes.keys() - odd:
                if own_keys[name] in state and id(current[name]) in members.only_copied:
                    state[own_keys[name]] = _without_memory(state[own_keys[name]])
            private.set_module_versions(state, versions)
            answer = twin.load_state_dict(state, **_accepted(twin.load_state_dict, strict=False))
        refused = {*answer.missing_keys, *answer.unexpected_keys}
    except Exception as error:  # so its hooks do not take them, or it cannot be copied
        if is_system_error(error) or isinstance(error, CheckpointError):
            raise
        return set()
    is_clear = refused <= {*own_keys.values(), *saved}  # or a hook has renamed a key to one that nothing takes
    return {name for name in odd if own_keys.get(name, name) not in refused and (is_clear or name in current)}


def _without_memory(tensor: torch.Tensor) -> torch.Tensor:
    twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin


class _Members:
    """The ids of a module's parameters and buffers, by how they are loaded."""

    def __init__(self, module: nn.Module) -> None:
        parts = list(module.modules())
        self.all, self.offloaded = _own_ids(parts), offloaded_tensors(module)
        loaders = [part for part in parts if private.has_own_loader(part) or private.has_load_hooks(part)]
        # Quantization observers, for one, resize their buffers as they load.
        self.resizable = {
            id(buffer) for part in filter(private.has_own_loader, loaders) for buffer in part.buffers(False)
        }
        if torch.__future__.get_swap_module_params_on_conversion() or _overrides_loading(module):
            loaders = [module]
        afterwards = list(filter(private.has_hooks_after_loading, parts))
        self.has_loaders, self.hooked = bool(loaders), set(map(id, (*loaders, *afterwards)))
        self.is_stock = not self.hooked
        # torch's norm layers make up a counter that old files lack.
        self.hooked.update(id(part) for part in parts if "num_batches_tracked" in private.tensor_slots(part)[1])
        if any(part is not module for part in afterwards):  # it may write to tensors whose turn comes later
            loaders = [module]
        # Loading does nothing but copy to these, so their values may be in place beforehand.
        self.only_copied = self.all.difference(*map(_ids_in, loaders))
        if loaders and self.only_copied:
            ordinary = filter(is_ordinary, (*module.parameters(), *module.buffers()))
            tensors = [tensor for tensor in ordinary if not nn.parameter.is_lazy(tensor)]
            others = {storage_key(tensor) for tensor in tensors if id(tensor) not in self.only_copied}
            self.only_copied -= {id(tensor) for tensor in tensors if storage_key(tensor) in others}


def _overrides_loading(module: nn.Module) -> bool:
    return type(module).load_state_dict is not nn.Module.load_state_dict or "load_state_dict" in vars(module)


def _accepted(method: Callable[..., Any], **keywords: Any) -> dict[str, Any]:
    """Return those of torch's keywords that a method takes. Overrides often leave them out."""
    parameters = inspect.signature(method).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


def _state_of(module: nn.Module) -> dict[str, Any]:
    return module.state_dict(**_accepted(module.state_dict, keep_vars=True))


def _ids_in(module: nn.Module) -> set[int]:
    return _own_ids(list(module.modules()))


def _own_ids(parts: list[nn.Module]) -> set[int]:
    slots = [tensors.values() for part in parts for tensors in private.tensor_slots(part)]
    return set(map(id, itertools.chain(*slots))) - {id(None)}


def _plan_member(walk: Walk, target: torch.Tensor, node: Node, path: str, is_only_copied: bool) -> Deferred:
    if not walk.match.fits(target, node, path):
        return lambda: target
    memory = walk.plan.memory
    if nn.parameter.is_lazy(target):
        walk.plan.report.matched.append(path)
    elif is_sharded(target) or is_meta(target) or (is_only_copied and memory.can_read(target, node)):
        memory.read_into(target, node, path)
        if is_only_copied or is_sharded(target):
            return lambda: target
    else:
        memory.note_filled(target, node, path)
    return walk.plan.saved.when_used(node, path)


def _plan_offloaded(walk: Walk, tensor: torch.Tensor, places: list[Offloaded], node: Node, path: str) -> None:
    for place in places:
        room = place.room_for_new_values(tensor)
        if not walk.match.fits(room, node, path):
            break
        walk.plan.memory.read_into(room, node, path)
        walk.plan.memory.note_filled(tensor, node, path)
        walk.plan.steps.append(functools.partial(place.set, room))
    places.clear()  # a tied name needs no second room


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


@dataclass
class _Loading:
    """The call of a module's own `load_state_dict`."""

    module: nn.Module
    report: Report
    versions: Any
    in_place: dict[str, torch.Tensor] = field(default_factory=dict)
    values: dict[str, Deferred] = field(default_factory=dict)  # of the other keys
    paths: dict[str, str] = field(default_factory=dict)  # of the keys that the module itself writes
    others: list[str] = field(default_factory=list)  # those of them that are neither parameters nor buffers

    def run(self) -> None:
        module, given = self.module, self.in_place | {key: value() for key, value in self.values.items()}
        state = OrderedDict({key: given[key] for key in self.paths if key in given} | given)
        if self.versions is not None:
            private.set_module_versions(state, self.versions)
        has_lazy = any(isinstance(value, LazyTensor) for value in state.values())
        unexpected = self._load(copy.copy(state))
        if has_lazy:  # a loader may keep what it was given
            for part in module.modules():
                vars(part).update(
                    {name: copy.deepcopy(value) for name, value in vars(part).items() if isinstance(value, LazyTensor)}
                )
        if doubtful := {key: state[key] for key in self._doubtful(unexpected)}:
            unread = restore_unread(functools.partial(_state_of, module), doubtful)
            self.report.unread += [self.paths[key] for key in unread]

    def _load(self, state: dict[str, Any]) -> list[str] | None:
        """Return the keys that the module did not expect, if that is known. Overrides often drop torch's answer."""
        module, answers = self.module, list[Any]()
        with ExitStack() as hooks:
            if _overrides_loading(module):
                hooks.enter_context(
                    nn.Module.register_load_state_dict_post_hook(module, lambda _, keys: answers.append(keys))
                )
            answers.append(module.load_state_dict(state, **_accepted(module.load_state_dict, strict=False)))
        return next((keys.unexpected_keys for keys in reversed(answers) if hasattr(keys, "unexpected_keys")), None)

    def _doubtful(self, unexpected: list[str] | None) -> list[str]:
        """Return the keys that the module may not have read. Its hooks may have renamed those that it reports."""
        given = self.in_place.keys() | self.values.keys()
        named = [key for key in unexpected or () if key in self.paths and key in given]
        if unexpected is not None and all(key in given for key in unexpected):
            return named
        return [*named, *(key for key in self.others if not key.endswith("_extra_state"))]


def _note_unloaded_meta(
    walk: Walk, module: nn.Module, path: str, saved_name: Callable[[str], str], loaded: set[str], members: _Members
) -> None:
    for prefix, part in module.named_modules():
        for slots in (*private.tensor_slots(part), vars(part)):
            for attribute, tensor in slots.items():
                if isinstance(tensor, torch.Tensor) and is_meta(tensor) and id(tensor) not in members.offloaded:
                    name = saved_name(f"{prefix}.{attribute}".lstrip("."))
                    if name not in loaded and not walk.match.is_ignored(join(path, name)):
                        walk.plan.memory.unloaded_meta.append((join(path, name), tensor))
