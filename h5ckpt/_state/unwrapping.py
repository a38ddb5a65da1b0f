"""Names tensors as the plain model would, inside any nesting of DDP, compile, checkpoint and Fabric wrappers."""

import functools
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from h5ckpt._format.nodes import Node
from h5ckpt._load.plan import Walk
from h5ckpt._tensors import private, wrappers
from h5ckpt._tensors.states import state_of

# The names under which wrappers hold a module. State dicts leave out the first two.
_UNSEEN = (private.CHECKPOINTED, wrappers.FABRIC_ORIGINAL)
_WRAPPED = (*_UNSEEN, private.COMPILED, wrappers.FABRIC_FORWARD)


def namer(root: nn.Module) -> Callable[[str], str]:
    """Give what turns a key of `root`'s state dict, or the name of a parameter or submodule, into the plain one."""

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
    """Tell whether the first FSDP, which flattens parameters, holds any of a module. Only torch can name those."""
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
        state = self.state_dict()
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
