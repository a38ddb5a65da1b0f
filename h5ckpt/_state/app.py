"""A model, its optimizer and the rest of a training state, keyed alike however the model is parallelised."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from h5ckpt._errors import listed
from h5ckpt._format.names import join
from h5ckpt._load.filling import Filling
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

    def _parts(self) -> dict[str, Any]:
        """Give the state, with the stateful objects other than modules and optimizers still as they are."""
        parts = self._members()
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                parts[name] = _module_state(part)
            elif isinstance(part, torch.optim.Optimizer):
                state = self._optimizer_state(part)
                parts[name] = {**state, WITH_STATE: list(state["state"])}
        return parts

    def _optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        optimized = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for module in self._members().values():
            if isinstance(module, nn.Module) and optimized.issubset(map(id, module.parameters())):
                with _never_stepped(optimizer):
                    return get_optimizer_state_dict(module, optimizer)
        # No one module names them all, so they go by position.
        state = optimizer.state_dict()
        return {
            "state": {f"#{number}": entry for number, entry in state["state"].items()},
            "param_groups": [
                {**group, "params": [f"#{n}" for n in group["params"]]} for group in state["param_groups"]
            ],
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            name: _own_dicts(part.state_dict()) if is_stateful(part) else part for name, part in self._parts().items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes sharded or whole tensors, lazy ones included."""
        filling = Filling("The state dict")
        self._plan_filling(filling, state, "")
        filling.refuse_misfits(strict=True)
        filling.run()

    def _plan_filling(self, filling: Filling, saved: Any, path: str) -> None:
        if not filling.is_mapping(saved, path):
            return
        members = self._members()
        for name in filling.common_keys(members, saved, path):
            part, where = members[name], join(path, name)
            if not isinstance(part, nn.Module | torch.optim.Optimizer):
                filling.plan_members(self._others, saved, [name], path)
            elif filling.is_mapping(saved[name], where):
                plan: Any = _plan_module if isinstance(part, nn.Module) else self._plan_optimizer
                plan(part, filling, saved[name], where)

    def _plan_optimizer(
        self, optimizer: torch.optim.Optimizer, filling: Filling, saved: Mapping[str, Any], path: str
    ) -> None:
        by_name, groups = saved.get("state", {}), saved.get("param_groups", [])
        if lost := [name for name in saved.get(WITH_STATE, ()) if name not in by_name]:
            filling.mismatched.append(
                f"the optimizer state of {listed(lost, 3)} was saved but not read, as dcp.load reads only keys that "
                "the target has (use H5StorageReader or h5ckpt.distributed.load)"
            )
        # In this optimizer's order, since it pairs saved and present parameters by position.
        names = [group["params"] for group in self._optimizer_state(optimizer)["param_groups"]]
        saved_names = [group["params"] for group in groups]
        if [set(group) for group in names] != [set(group) for group in saved_names]:
            odd = {name for group in names for name in group} ^ {name for group in saved_names for name in group}
            found = f"differently ({listed(sorted(map(str, odd)), 5) or 'other groups'})"
            filling.mismatch(join(path, "param_groups"), "a grouping of named parameters", f"grouped {found}")
            return
        ordered = [
            {**group, "params": own, **({"param_names": present["param_names"]} if "param_names" in present else {})}
            for group, own, present in zip(groups, names, optimizer.param_groups, strict=True)
        ]
        filling.plan_optimizer(optimizer, {"state": by_name, "param_groups": ordered}, path)


def _own_dicts(state: Any) -> Any:
    """`dcp.load` writes into the dicts that it is given, which a scheduler shares with its state dict."""
    if not isinstance(state, dict):
        return state
    own = copy.copy(state)
    for key, value in state.items():
        own[key] = _own_dicts(value)
    return own


def _module_state(module: nn.Module) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    return get_model_state_dict(module, options=StateDictOptions(strict=False))  # a module may have no state


def _plan_module(module: nn.Module, filling: Filling, saved: Mapping[str, Any], path: str) -> None:
    from torch.distributed.checkpoint.state_dict import set_model_state_dict

    state = _module_state(module)
    for key in filling.common_keys(state, saved, path):
        if isinstance(state[key], torch.Tensor) and not key.endswith("_extra_state"):
            filling.plan(state[key], saved[key], join(path, key))
        else:
            state[key] = filling.in_memory(saved[key])
    if state:
        filling.then(lambda: set_model_state_dict(module, state))


class _NeverEmpty(defaultdict[Any, Any]):
    def __bool__(self) -> bool:
        return True


@contextmanager
def _never_stepped(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """DCP takes a step to create the state of an optimizer that has none, which would change the run."""
    state = optimizer.state
    if state:
        yield
        return
    optimizer.state = _NeverEmpty(dict)
    try:
        yield
    finally:
        optimizer.state = state
