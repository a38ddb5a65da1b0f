"""What is saved of a stateful object. That is its state dict, unless the state dict leaves something out."""

import functools
from typing import Any

from torch import nn
from torch.optim import Optimizer

from h5ckpt._tensors.offloading import with_offloaded_values
from h5ckpt._tensors.wrappers import optimizer_state


class OwnState:
    """The base of h5ckpt's own stateful classes. Every kind of file holds their state dict, and never the object."""


@functools.singledispatch
def state_of(value: Any, whole: bool) -> Any:
    """Unless it must be `whole`, the result may lack what other ranks hold."""
    return value.state_dict()


@functools.singledispatch
def parts_of(value: Any) -> Any:
    """Return what one of our own wrappers holds, without calling any `state_dict`. Other values stay as they are."""
    return value


state_of.register(nn.Module, lambda module, whole: with_offloaded_values(module, module.state_dict()))
state_of.register(Optimizer, optimizer_state)
