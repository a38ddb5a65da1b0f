"""Tells whether two parts of a state hold the same values."""

import io
from typing import Any

import numpy as np
import torch

from h5ckpt._tensors import private


def is_same(held: Any, saved: Any) -> bool:
    """Tensors are compared on the device and in the dtype of `held`. NaN equals NaN."""
    ours, theirs = private.tree_leaves(held), private.tree_leaves(saved)
    return len(ours) == len(theirs) and all(map(_is_same_leaf, ours, theirs))


def _is_same_leaf(held: Any, saved: Any) -> bool:
    if held is saved:
        return True
    if isinstance(held, torch.Tensor) and isinstance(saved, torch.Tensor):
        held, saved = private.local_tensor(held), private.local_tensor(saved).to(held.device, held.dtype)
        if held.shape != saved.shape or held.is_meta:
            return False
        return torch.equal(held, saved) or (
            held.is_floating_point() and bool(torch.isclose(held, saved, 0, 0, equal_nan=True).all())
        )
    if isinstance(held, io.BytesIO) and isinstance(saved, io.BytesIO):
        return held.getvalue() == saved.getvalue()
    if isinstance(held, np.ndarray):
        return np.array_equal(held, saved, equal_nan=held.dtype.kind in "fc")
    return type(held) is type(saved) and bool(held == saved or (held != held and saved != saved))
