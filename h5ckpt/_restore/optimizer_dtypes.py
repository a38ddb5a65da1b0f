"""Undoes the harm of `Optimizer.load_state_dict`, which casts all state to its parameter's dtype.

That cuts float32 masters of bfloat16 weights, and turns counters into floats. Hooks do the undoing, so that it also
reaches the optimizers inside an object with a state dict of its own shape.
"""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

from h5ckpt._format.nodes import Node, tagged_in
from h5ckpt._restore.containers import inner_objects, matched_keys
from h5ckpt._restore.memory import copy_own_parts
from h5ckpt._restore.plan import RestorePlan, Walk
from h5ckpt._restore.report import Problem
from h5ckpt._restore.saved import SavedTree, is_live_node
from h5ckpt._tensors import private
from h5ckpt._tensors.wrappers import is_sharded, local_optimizer, parameters_of, plain_optimizer

# torch's own optimizers make these in float32, whatever the dtype of the parameter.
_SCALARS = ("mu_product", "eta", "mu")
_SEARCH_DEPTH, _MOST_MEMBERS_SEARCHED = 3, 4096
_SEQUENCES = (list, tuple, deque)

Keys = tuple[Any, ...]  # the keys and positions that lead to a value in the state of one parameter


def is_lossless(saved: torch.dtype, target: torch.dtype) -> bool:
    return saved is target or not saved.is_floating_point or saved.itemsize < target.itemsize


def is_torchs_own(optimizer: Optimizer) -> bool:
    return str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim")


@contextmanager
def keeping_dtypes(plan: RestorePlan, target: Any, state: Any = None) -> Iterator[None]:
    """Surrounds `target.load_state_dict`. Pass an optimizer's `state`, as a loader of its own may call no hooks."""
    keepers = {id(found): _Keeper(plan, found) for found in _optimizers_in(target)}
    if state is not None and id(target) in keepers:
        keepers[id(target)].note(target, state)
    with ExitStack() as hooks:
        if keepers and private.casts_state_with_a_warning():  # it would warn of casts that are undone below
            hooks.enter_context(vars(torch.optim)["preserve_state_dtype_on_load"](False))
        for keeper in keepers.values():
            hooks.enter_context(keeper.optimizer.register_load_state_dict_pre_hook(keeper.note))
            hooks.enter_context(keeper.optimizer.register_load_state_dict_post_hook(keeper.mend, prepend=True))
        yield
    for keeper in keepers.values():
        keeper.mend(keeper.optimizer)


def _optimizers_in(value: Any, depth: int = 0) -> Iterator[Optimizer]:
    if isinstance(value, Optimizer):
        value = plain_optimizer(value)
        value = local_optimizer(value) or value
        if "_optimizer_load_state_dict_pre_hooks" in vars(value):  # some subclasses never call Optimizer.__init__
            yield value
    elif isinstance(value, torch.Tensor | torch.nn.Module | type | ModuleType):
        return
    # A data loader is stateful too, and its data set must be neither read nor searched.
    holder = value if type(value) in (dict, list, tuple) else getattr(value, "__dict__", ())
    if depth < _SEARCH_DEPTH and len(holder) <= _MOST_MEMBERS_SEARCHED:
        for member in inner_objects(holder):
            yield from _optimizers_in(member, depth + 1)


class _Keeper:
    def __init__(self, plan: RestorePlan, optimizer: Optimizer) -> None:
        self._plan, self.optimizer = plan, optimizer
        self._given: dict[torch.Tensor, Any] = {}
        self._held = {
            (id(parameter), place): dtype
            for parameter, entry in optimizer.state.items()
            for place, dtype in _dtypes_in(entry, ())
        }

    def note(self, optimizer: Optimizer, state: Any) -> Any:
        """Return the state dict with the optimizer's own kind of keys, and with state sharded like its parameter."""
        ids = [number for group in state["param_groups"] for number in group["params"]]
        parameters = dict(zip(ids, parameters_of(optimizer), strict=False))
        entries = matched_keys(parameters, state["state"])
        self._given = {}
        for number, parameter in parameters.items():
            if isinstance(entry := entries.get(number), dict):
                if is_sharded(parameter):
                    entry = {key: _sharded_like(parameter, value) for key, value in entry.items()}
                entries[number] = dict(entry)
                self._given[parameter] = dict(entries[number])
            elif entry is not None:
                self._given[parameter] = entries[number] = _sharded_like(parameter, entry)
        return {**state, "state": entries}

    def mend(self, optimizer: Optimizer) -> None:
        while self._given:
            parameter, given = self._given.popitem()
            entry = optimizer.state.get(parameter)
            if isinstance(given, dict) and isinstance(entry, dict):
                for key in given.keys() & entry.keys() - {"step"}:  # torch has sound rules for the step
                    entry[key] = self._kept(parameter, (key,), given[key], entry[key])
            elif entry is not None:
                optimizer.state[parameter] = self._kept(parameter, (), given, entry)

    def _kept(self, parameter: torch.Tensor, place: Keys, given: Any, loaded: Any) -> Any:
        if given is loaded or isinstance(given, str):  # torch takes a string for a sequence, and garbles it
            return given
        if isinstance(given, dict) and type(loaded) is dict and given.keys() == loaded.keys():
            kept = copy.copy(given)  # torch makes a plain dict of any kind
            for key in given:
                kept[key] = self._kept(parameter, (*place, key), given[key], loaded[key])
            return kept
        if type(given) is type(loaded) and type(given) in _SEQUENCES and len(given) == len(loaded):
            pairs = enumerate(zip(given, loaded, strict=True))
            items = [self._kept(parameter, (*place, number), *pair) for number, pair in pairs]
            return deque(items, given.maxlen) if type(given) is deque else type(given)(items)  # torch drops `maxlen`
        if not isinstance(given, torch.Tensor) or not isinstance(loaded, torch.Tensor):
            return loaded
        if loaded.dtype is not parameter.dtype or given.shape != loaded.shape:  # so torch's cast did not make it
            return loaded
        key, dtype = place[0] if place else "state", self._held.get((id(parameter), place))
        if dtype is None or dtype.is_floating_point != given.is_floating_point():
            dtype = _dtype_for_new(self._plan, self.optimizer, parameter, key, given.dtype, given.dim())
        if not is_lossless(given.dtype, dtype) and self._plan.report.strict:  # in a place that the plan could not see
            dtype = given.dtype
        return loaded if dtype is loaded.dtype else given.to(loaded.device, dtype)


def _dtype_for_new(
    plan: RestorePlan, optimizer: Optimizer, parameter: torch.Tensor, key: Any, saved: torch.dtype, rank: int
) -> torch.dtype:
    is_wide_scalar = not rank and parameter.dim() and saved.itemsize >= 4  # which mixes with any dtype
    if is_wide_scalar or not saved.is_floating_point or key == "step":
        return saved
    if is_torchs_own(optimizer):  # they cannot step on any other dtypes
        return torch.promote_types(saved, torch.float32) if key in _SCALARS else parameter.dtype
    # State that had the dtype of its parameter, which this very load casts, goes along with it.
    return parameter.dtype if plan.memory.cast_from(parameter) is saved else saved


def check_dtypes(
    plan: RestorePlan, optimizer: Optimizer, parameter: torch.Tensor, key: Any, held: Any, node: Node, path: str
) -> None:
    """Report if one entry of a parameter's state would have to be cut. `path` is the optimizer's."""
    plan.saved.undo_casts(node)
    held_dtypes = {dtype for _, dtype in _dtypes_in(held, ()) if dtype.is_floating_point}
    for found in [node] if is_live_node(node) else tagged_in(node):
        geometry = plan.saved.geometry(found)
        if geometry is None or not isinstance(saved := geometry.dtype, torch.dtype):
            continue
        dtypes = held_dtypes or {_dtype_for_new(plan, optimizer, parameter, key, saved, len(geometry.shape))}
        if parameter.is_floating_point() and not any(is_lossless(saved, dtype) for dtype in dtypes):
            problem = f"the state {key!r} of {path or 'the optimizer'!r} would be cut from {saved} to {dtypes.pop()}"
            plan.report.inexact.append(Problem(path, problem, "Build the target with the dtypes that it had."))


def check_inner_optimizers(walk: Walk, target: Any, node: Node, path: str) -> None:
    """For an object whose state dict has those of its optimizers inside it, in the order in which it holds them."""
    optimizers, saved = list({id(found): found for found in _optimizers_in(target)}.values()), walk.plan.saved
    if optimizers:
        for members in _optimizer_states_in(saved, node, path):
            numbers = [
                number for group in saved.peek(members["param_groups"], path) for number in group.get("params", ())
            ]
            if optimizer := next((found for found in optimizers if len(parameters_of(found)) == len(numbers)), None):
                optimizers.remove(optimizer)
                parameters = dict(zip(numbers, parameters_of(optimizer), strict=True))
                for number, entry in matched_keys(parameters, saved.members(members["state"], path) or {}).items():
                    if number in parameters:
                        for key, item in (saved.members(entry, path) or {}).items():
                            held = optimizer.state.get(parameters[number], {}).get(key)
                            check_dtypes(walk.plan, optimizer, parameters[number], key, held, item, path)


def _optimizer_states_in(saved: SavedTree, node: Node, path: str, depth: int = 0) -> Iterator[dict[Any, Node]]:
    members = {} if saved.is_flat(node) or depth > _SEARCH_DEPTH else saved.members(node, path) or {}
    if "state" in members and saved.is_sequence(members.get("param_groups")):
        yield members
        return
    for member in members.values():
        yield from _optimizer_states_in(saved, member, path, depth + 1)


def _dtypes_in(value: Any, place: Keys) -> Iterator[tuple[Keys, torch.dtype]]:
    if isinstance(value, torch.Tensor):
        yield place, value.dtype
    elif isinstance(value, Mapping) or type(value) in _SEQUENCES:
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _dtypes_in(member, (*place, key))


def _sharded_like(parameter: torch.Tensor, value: Any) -> Any:
    is_whole = isinstance(value, torch.Tensor) and not is_sharded(value) and value.dim()
    if not (is_whole and is_sharded(parameter) and value.shape == parameter.shape):
        return value
    copy_own_parts(value, sharded := torch.empty_like(parameter.detach(), dtype=value.dtype))
    return sharded
