"""A model, its optimizer and the rest of a training state, keyed alike however the model is parallelised."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from h5ckpt._errors import listed
from h5ckpt._format.names import join
from h5ckpt._format.nodes import Node
from h5ckpt._load.into import fill_from_state
from h5ckpt._load.modules import plan_module
from h5ckpt._load.optimizers import plan_optimizer
from h5ckpt._load.plan import Walk
from h5ckpt._load.saved import dict_node_of, live_node
from h5ckpt._load.walking import HANDLERS
from h5ckpt._state import unwrapping
from h5ckpt._tree.classes import is_stateful

# `dcp.load` loads only the keys that a target already has, and a fresh optimizer has no state. This key is
# always there, so the loss shows, and H5StorageReader can make up for it.
WITH_STATE = "parameters_with_state"


class AppState:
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

    def _state_to_encode(self) -> dict[str, Any]:
        """Give the state, with the stateful objects other than modules and optimizers still as they are."""
        parts = self._members()
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                parts[name] = unwrapping.module_state(part)
            elif isinstance(part, torch.optim.Optimizer):
                state = unwrapping.optimizer_state(part, self._module_of(part))
                parts[name] = {**state, WITH_STATE: list(state["state"])}
        return parts

    def _module_of(self, optimizer: torch.optim.Optimizer) -> nn.Module | None:
        """Give a module that can name all of an optimizer's parameters."""
        optimized = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        modules = (part for part in self._members().values() if isinstance(part, nn.Module))
        return next((module for module in modules if optimized.issubset(map(id, module.parameters()))), None)

    def state_dict(self) -> dict[str, Any]:
        parts = self._state_to_encode()
        return {name: _own_dicts(part.state_dict()) if is_stateful(part) else part for name, part in parts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes sharded or whole tensors, lazy ones included."""
        fill_from_state(self, _without_doubled_keys(state))

    def _plan(self, walk: Walk, node: Node, path: str) -> None:
        if (saved := walk.match.mapping(node, path)) is None:
            return
        members = self._members()
        for name in walk.match.common_keys(members, saved, path):
            part, where = members[name], join(path, name)
            member = (
                walk.plan.saved.as_state(walk.plan.saved.opened(saved[name], where))
                if is_stateful(part)
                else saved[name]
            )
            if isinstance(part, nn.Module) and unwrapping.is_flattened(part):
                unwrapping.FlattenedModule(part).plan(walk, member, where)
            elif isinstance(part, nn.Module):
                plan_module(walk, part, member, where, unwrapping.namer(part))
            elif isinstance(part, torch.optim.Optimizer):
                self._plan_optimizer(walk, part, member, where)
            elif (value := walk.visit(part, member, where)) is not None:
                walk.plan.steps.append(lambda name=name, value=value: setattr(self, name, value()))  # type: ignore[misc]

    def _plan_optimizer(self, walk: Walk, optimizer: torch.optim.Optimizer, node: Node, path: str) -> None:
        if (saved := walk.match.mapping(node, path)) is None:
            return
        by_name = walk.plan.saved.members(saved.get("state"), path) or {}
        if lost := [name for name in walk.plan.saved.peek(saved.pop(WITH_STATE, []), path) if name not in by_name]:
            problem = (
                f"the optimizer state of {listed(lost, 3)} was saved but not read, as dcp.load reads only keys that "
                "the target has (use H5StorageReader or h5ckpt.distributed.load)"
            )
            walk.plan.report.mismatched.append((None, problem))
        module = self._module_of(optimizer)
        names = None if module is None else unwrapping.parameter_names(optimizer, module)
        plan_optimizer(walk, optimizer, dict_node_of({"state": live_node({}), **saved}), path, names)


HANDLERS[AppState] = lambda walk, app, node, path: app._plan(walk, node, path)


def _own_dicts(state: Any) -> Any:
    """`dcp.load` writes into the dicts that it is live_node, which a scheduler shares with its state dict."""
    if not isinstance(state, dict):
        return state
    own = copy.copy(state)
    for key, value in state.items():
        own[key] = _own_dicts(value)
    return own


def _without_doubled_keys(state: Any) -> Any:
    """`dcp.load` puts what it has read for the key 4 under "4", beside the old value."""
    if not isinstance(state, dict):
        return state
    own = copy.copy(state)
    for key, value in state.items():
        if type(key) is not str and str(key) in state:
            value = state[str(key)]
            del own[str(key)]
        if key in own:
            own[key] = _without_doubled_keys(value)
    return own
