"""The rule that every load keeps, as a check for any object with a state dict."""

import copy
import io
import warnings
from collections.abc import Mapping

import torch
from helpers import assert_same
from torch.utils._pytree import tree_map

import h5ckpt


def comparable(state):
    """Give a copy of a state with plain dicts and plain tensors, so that only keys, dtypes and values count."""
    if isinstance(state, Mapping):
        return {key: comparable(state[key]) for key in sorted(state, key=str)}
    if type(state) in (list, tuple):
        return type(state)(map(comparable, state))
    if isinstance(state, io.BytesIO):
        return state.getvalue(), state.tell()
    if not isinstance(state, torch.Tensor):
        return copy.deepcopy(state)
    if torch.nn.parameter.is_lazy(state):
        return None
    if hasattr(state, "__tensor_flatten__"):
        return {name: comparable(getattr(state, name)) for name in state.__tensor_flatten__()[0]}
    return state.dequantize() if state.is_quantized else state.detach().clone()


def said_by(call):
    """Give the warnings and the CheckpointError of a call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            call()
        except h5ckpt.CheckpointError as error:
            return [str(error)]
    return [str(warning.message) for warning in caught if "site-packages" not in warning.filename]


def check_rule(source, target, path):
    """A strict load that returns leaves the saved state dict, whatever it says. One that is refused changes nothing.

    Returns what was said.
    """
    expected, before, returned = comparable(source.state_dict()), comparable(target.state_dict()), []
    h5ckpt.save(source, path, fsync=False)
    said = said_by(lambda: returned.append(h5ckpt.load_into(target, path)))
    assert_same(comparable(target.state_dict()), expected if returned else before)
    return said


def assert_restores(source, target, path):
    assert not (said := check_rule(source, target, path)), said


def scrambled(module):
    """Give every parameter and buffer values that no fresh module has."""
    with torch.no_grad():
        tree_map(lambda tensor: tensor.add_(torch.rand(tensor.shape).add(1).to(tensor.dtype)), module.state_dict())
    return module
