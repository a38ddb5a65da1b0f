"""Our own stateful objects: `AppState`, with the names that it gives to a model's tensors, `PerRank` and `RNGState`."""

import copy
import functools
import itertools
import random
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import nn

from h5ckpt._errors import CheckpointError, listed
from h5ckpt._format.nodes import Node, join
from h5ckpt._ranks import rank_and_size
from h5ckpt._restore.into import fill_from_state
from h5ckpt._restore.modules import plan_module
from h5ckpt._restore.optimizers import plan_optimizer
from h5ckpt._restore.plan import Walk
from h5ckpt._restore.report import Problem
from h5ckpt._restore.saved import ABSENT, dict_node_of, is_live_node, live_node, live_value
from h5ckpt._restore.stateful import plan_stateful
from h5ckpt._restore.walking import HANDLERS
from h5ckpt._tensors import devices, private, wrappers
from h5ckpt._tensors.wrappers import OwnState, is_same, parts_of, state_of
from h5ckpt._tree.classes import is_stateful

# Names tensors as the plain model would, inside any nesting of DDP, compile, checkpoint and Fabric wrappers.


# The names under which wrappers hold a module. State dicts leave out the first two.
_UNSEEN = (private.CHECKPOINTED, wrappers.FABRIC_ORIGINAL)
_WRAPPED = (*_UNSEEN, private.COMPILED, wrappers.FABRIC_FORWARD)


def namer(root: nn.Module) -> Callable[[str], str]:
    """Return what turns a key of `root`'s state dict, or the name of a parameter or submodule, into the plain one."""

    @functools.cache
    def find(name: str) -> tuple[nn.Module | None, tuple[str, ...]]:
        if not name:
            return root, ()
        outer, _, last = name.rpartition(".")
        module, steps = find(outer)
        inner = {} if module is None else private.submodules(module)
        while last not in inner and (unseen := next(filter(inner.__contains__, _UNSEEN), None)):
            module = inner[unseen]
            inner = private.submodules(module)
        is_ddp = last == "module" and isinstance(module, nn.parallel.DistributedDataParallel)
        is_wrapped = last in inner and (is_ddp or last in _WRAPPED)
        return inner.get(last), steps if is_wrapped else (*steps, last)

    return lambda name: ".".join(find(name)[1])


def module_state(module: nn.Module) -> dict[str, Any]:
    if is_flattened(module):
        return FlattenedModule(module).state_dict()
    state, plain = state_of(module, True), namer(module)
    unwrapped = OrderedDict((plain(key), value) for key, value in state.items())
    if (versions := private.module_versions(state)) is not None:  # the innermost comes last, and so counts
        private.set_module_versions(
            unwrapped, OrderedDict((plain(prefix), entry) for prefix, entry in versions.items())
        )
    return unwrapped


def parameter_names(optimizer: torch.optim.Optimizer, module: nn.Module | None) -> list[list[str]]:
    """Name the parameters of each group. Without one module that has them all, they go by position."""
    if module is not None and is_flattened(module):
        return [group["params"] for group in optimizer_state(optimizer, module, False)["param_groups"]]
    groups = [group["params"] for group in optimizer.param_groups]
    if module is None:
        names = {id(parameter): f"#{n}" for n, parameter in enumerate(p for group in groups for p in group)}
    else:
        plain = namer(module)
        names = {id(parameter): plain(name) for name, parameter in module.named_parameters()}
    return [[names[id(parameter)] for parameter in group] for group in groups]


def optimizer_state(optimizer: torch.optim.Optimizer, module: nn.Module | None, whole: bool) -> Any:
    """State in torch's layout goes by the names of the parameters. Any other is given as it is."""
    if module is not None and is_flattened(module):
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        with _never_stepped(optimizer):
            return get_optimizer_state_dict(module, optimizer)
    state = state_of(wrappers.plain_optimizer(optimizer), whole)
    if not wrappers.has_torch_layout(state, optimizer):
        return state
    pairs = list(zip(state["param_groups"], parameter_names(optimizer, module), strict=True))
    by_number = {number: name for group, own in pairs for number, name in zip(group["params"], own, strict=True)}
    return {
        **state,
        # Other keys are state of the optimizer as a whole.
        "state": {by_number.get(key, key): entry for key, entry in state["state"].items()},
        "param_groups": [{**group, "params": own} for group, own in pairs],
    }


def is_flattened(module: nn.Module) -> bool:
    """Return whether the first FSDP, which flattens parameters, holds any of a module. Only torch can name those."""
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    return wrapper is not None and any(isinstance(part, wrapper) for part in module.modules())


class FlattenedModule:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        return get_model_state_dict(self._module)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_model_state_dict

        set_model_state_dict(self._module, state)

    def plan(self, walk: Walk, node: Node, path: str) -> None:
        state = dict(self.state_dict())
        walk.visit(state, node, path)
        walk.plan.steps.append(lambda: self.load_state_dict(state))


class _NeverEmpty(defaultdict[Any, Any]):
    def __bool__(self) -> bool:
        return True


@contextmanager
def _never_stepped(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """DCP takes a step to create the state of an optimizer that has none, which would change the run."""
    state = optimizer.state
    optimizer.state = state or _NeverEmpty(dict)
    try:
        yield
    finally:
        optimizer.state = state


# A model, its optimizer and the rest of a training state, keyed alike however the model is parallelised.


# `dcp.load` loads only the keys that a target already has, and a fresh optimizer has no state. This key is
# always there, so the loss shows, and H5StorageReader can make up for it. It has the names with state; for a state
# dict of its own shape, the number of tensors; and None for one rank's part of ZeRO's state.
WITH_STATE = "parameters_with_state"


class AppState(OwnState):
    """A training state with the keys "model", "optimizer" and the names of `others`.

    Parameters go by their names in the unwrapped model, so plain, compiled, DDP, FSDP2 and tensor-parallel models
    share checkpoints. Objects with `load_state_dict`, and tensors, are filled in place; other values are replaced.
    Read and set them as attributes: `app.step += 1`.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, **others: Any) -> None:
        if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer | None):
            raise TypeError("AppState takes one module and one optimizer. Pass further optimizers by keyword.")
        vars(self).update(model=model, optimizer=optimizer, _others=others)

    model: nn.Module
    optimizer: torch.optim.Optimizer | None
    _others: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_others"][name]
        except KeyError:
            raise AttributeError(f"AppState has no {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        (vars(self) if name in ("model", "optimizer") else self._others)[name] = value

    def _members(self) -> dict[str, Any]:
        return {
            "model": self.model,
            **({} if self.optimizer is None else {"optimizer": self.optimizer}),
            **self._others,
        }

    def _parts(self, whole: bool | None) -> dict[str, Any]:
        """Return the state, with the stateful objects other than modules and optimizers still as they are.

        A sharded save can then see which are per rank. With `whole=None`, ZeRO's state is whole if it can be.
        """
        parts = self._members()
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                parts[name] = module_state(part)
            elif isinstance(part, torch.optim.Optimizer):
                parts[name] = self._optimizer_state(part, whole)
        return parts

    def _optimizer_state(self, optimizer: torch.optim.Optimizer, whole: bool | None) -> Any:
        try:
            state = optimizer_state(optimizer, self._module_of(optimizer), whole is not False)
        except wrappers.NotConsolidated:
            if whole:
                raise
            return {**self._optimizer_state(optimizer, False), WITH_STATE: None}
        if not wrappers.has_torch_layout(state, optimizer):
            return {**_own_dicts(state), WITH_STATE: _count_tensors(state)} if isinstance(state, Mapping) else state
        return {**state, WITH_STATE: list(state["state"])}

    def _module_of(self, optimizer: torch.optim.Optimizer) -> nn.Module | None:
        """Return a module that can name all of an optimizer's parameters."""
        optimized = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        modules = {f"<{name}>": part for name, part in self._members().items() if isinstance(part, nn.Module)}
        candidates = list(modules.values())
        if len(modules) > 1 and not any(map(is_flattened, candidates)):  # one optimizer may serve several
            candidates.append(nn.ModuleDict({name.replace(".", "_"): part for name, part in modules.items()}))
        return next((module for module in candidates if optimized.issubset(map(id, module.parameters()))), None)

    def state_dict(self) -> dict[str, Any]:
        parts = self._parts(None)
        return {name: _own_dicts(state_of(part, True)) if is_stateful(part) else part for name, part in parts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes sharded or whole tensors, lazy ones included."""
        plain = self
        if _has_own_state_dict(self):  # whose override is the caller
            (plain := object.__new__(AppState)).__dict__.update(vars(self))
        fill_from_state(plain, _without_doubled_keys(state, functools.cache(plain.state_dict)))

    def _plan(self, walk: Walk, node: Node, path: str) -> None:
        if (saved := walk.match.mapping(node, path)) is None:
            return
        members = self._members()
        for name in walk.match.common_keys(members, saved, path):
            part, where = members[name], join(path, name)
            member = saved[name]
            if is_stateful(part):
                member = walk.plan.saved.as_state(walk.plan.saved.opened(member, where))
            if isinstance(part, nn.Module) and is_flattened(part):
                FlattenedModule(part).plan(walk, member, where)
            elif isinstance(part, nn.Module):
                plan_module(walk, part, member, where, namer(part))
            elif isinstance(part, torch.optim.Optimizer):
                self._plan_optimizer(walk, part, member, where)
            elif (value := walk.visit(part, member, where)) is not None:
                walk.plan.steps.append(lambda name=name, value=value: setattr(self, name, value()))  # type: ignore[misc]

    def _plan_optimizer(self, walk: Walk, optimizer: torch.optim.Optimizer, node: Node, path: str) -> None:
        module, tree = self._module_of(optimizer), walk.plan.saved
        names = None if module is None else parameter_names(optimizer, module)
        if tree.is_dict(node) and WITH_STATE in (saved := tree.members(node, path) or {}):
            with_state = tree.peek(saved.pop(WITH_STATE), path)
            if isinstance(with_state, int):
                is_short = is_live_node(node) and _count_tensors(live_value(node)) < with_state
                _refuse_lost_state(walk, [path] if is_short else [])
            else:
                saved.setdefault("state", live_node({}))  # DCP drops empty dicts
                read = tree.members(saved["state"], path) or {}
                _refuse_lost_state(walk, [name for name in with_state or () if name not in read and is_live_node(node)])
                if with_state is None:
                    _refuse_other_ranks_state(walk, optimizer, parameter_names(optimizer, module), read)
            node = dict_node_of(saved)
        plan_optimizer(walk, optimizer, node, path, names)


def _has_own_state_dict(app: AppState) -> bool:
    return any(getattr(type(app), name) is not getattr(AppState, name) for name in ("state_dict", "load_state_dict"))


def _plan_app(walk: Walk, app: AppState, node: Node, path: str) -> None:
    if _has_own_state_dict(app):
        plan_stateful(walk, app, node, path)
    else:
        app._plan(walk, node, path)


HANDLERS[AppState] = _plan_app
state_of.register(AppState, lambda app, whole: app.state_dict() if _has_own_state_dict(app) else app._parts(whole))
parts_of.register(AppState, lambda app: app._members())


def _count_tensors(state: Any) -> int:
    return sum(isinstance(leaf, torch.Tensor) for leaf in private.tree_leaves(state))


def _refuse_lost_state(walk: Walk, lost: list[str]) -> None:
    if lost:
        problem = (
            f"the optimizer state of {listed(lost, 3)} was saved but not read, as dcp.load reads only keys that "
            "the target has (use H5StorageReader or h5ckpt.distributed.load)"
        )
        walk.plan.report.mismatched.append(Problem(None, problem))


def _refuse_other_ranks_state(
    walk: Walk, optimizer: torch.optim.Optimizer, names: list[list[str]], read: Mapping[Any, Any]
) -> None:
    optimizer = wrappers.plain_optimizer(optimizer)
    here = set(map(id, wrappers.parameters_of(wrappers.local_optimizer(optimizer) or optimizer)))
    pairs = zip(itertools.chain(*names), wrappers.parameters_of(optimizer), strict=True)
    lacking = [name for name, tensor in pairs if id(tensor) in here and tensor.requires_grad and name not in read]
    if lacking and read:
        problem = f"there is no optimizer state for {listed(lacking, 3)}, as ZeRO's was saved or read by too few ranks"
        walk.plan.report.inexact.append(Problem(None, problem, "Use h5ckpt.distributed.save and load."))


def _own_dicts(state: Any) -> Any:
    """`dcp.load` writes into the dicts that it is given, which a scheduler shares with its state dict."""
    if not isinstance(state, dict):
        return state
    own = copy.copy(state)
    for key, value in state.items():
        own[key] = _own_dicts(value)
    return own


def _without_doubled_keys(state: Any, current: Callable[[], Any]) -> Any:
    """`dcp.load` puts what it has read for the key 4 under "4", beside the value that the target had under 4."""
    if not isinstance(state, dict):
        return state

    def member(key: Any) -> Any:
        return before.get(key, ABSENT) if isinstance(before := current(), dict) else ABSENT

    own = copy.copy(state)
    for key, value in state.items():
        is_twice = type(key) is not str and str(key) in state
        if is_twice and member(str(key)) is ABSENT and is_same(member(key), value):
            value = state[str(key)]
            del own[str(key)]
        if key in own:
            own[key] = _without_doubled_keys(value, functools.partial(member, key))
    return own


# State that differs from rank to rank.


Value = TypeVar("Value")


class _OfOneRank(OwnState):
    def _refuse_stock_dcp_writer(self) -> None:
        """It stores one rank's value for all. DCP asks for a state dict, or pickles what is nested."""
        call = private.arguments_of_dcp_save()
        if call is None or call.get("no_dist") or getattr(call["storage_writer"], "keeps_each_rank", False):
            return
        if rank_and_size(call["process_group"])[1] > 1:
            raise CheckpointError(
                f"Nothing was saved: DCP's own writer would keep only one rank's {type(self).__name__}. "
                "Pass storage_writer=H5StorageWriter(folder), or call h5ckpt.distributed.save."
            )

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_stock_dcp_writer()
        return vars(self)


class RNGState(_OfOneRank):
    """The global random generators of Python, NumPy, torch and CUDA, as an object with a state dict.

    Saving it captures them; `load_into` or `load_state_dict` restores them. Sharded saves keep one for each rank.
    """

    def state_dict(self) -> dict[str, Any]:
        self._refuse_stock_dcp_writer()
        python, numpy = random.getstate(), _without_arrays(np.random.get_state(legacy=False))
        return {"python": python, "numpy": numpy, "torch": torch.get_rng_state(), "cuda": devices.random_states()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"].cpu())
        devices.set_random_states(state["cuda"])


def _without_arrays(state: Any) -> Any:
    """`torch.load` refuses NumPy's arrays with `weights_only`, and NumPy's generators take lists as well."""
    if isinstance(state, dict):
        return {name: _without_arrays(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


class PerRank(_OfOneRank, Generic[Value]):
    """Marks a value, or a stateful object such as a data loader, that each rank saves and loads for itself.

    Loading replaces `value`, or fills it if it has `load_state_dict`.
    """

    def __init__(self, value: Value) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"

    def state_dict(self) -> Any:
        self._refuse_stock_dcp_writer()
        return state_of(self.value, False) if is_stateful(self.value) else self.value

    def load_state_dict(self, state: Any) -> None:
        if is_stateful(self.value):
            self.value.load_state_dict(state)  # type: ignore[attr-defined]
        else:
            self.value = state


_refusal: ContextVar[str | None] = ContextVar("refusal", default=None)


@contextmanager
def refusing_per_rank(problem: str | None) -> Iterator[None]:
    """Have a save in the body raise this if it meets a `PerRank`."""
    token = _refusal.set(problem)
    try:
        yield
    finally:
        _refusal.reset(token)


@state_of.register(PerRank)
def _state_of_per_rank(own: PerRank[Any], whole: bool) -> Any:
    if (problem := _refusal.get()) is not None:
        raise CheckpointError(problem)
    return own.state_dict()


def _plan_per_rank(walk: Walk, target: PerRank[Any], node: Node, path: str) -> None:
    if is_stateful(target.value):
        walk.visit(target.value, node, path)
    else:
        value = walk.replacement(target.value, node, path)
        walk.plan.steps.append(lambda: target.load_state_dict(value()))


HANDLERS[PerRank] = _plan_per_rank
parts_of.register(PerRank, lambda own: [own.value])
