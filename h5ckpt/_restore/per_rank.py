"""State that differs from rank to rank."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from h5ckpt._errors import CheckpointError
from h5ckpt._format.nodes import Node
from h5ckpt._ranks import rank_and_size
from h5ckpt._restore.plan import Walk
from h5ckpt._restore.walking import HANDLERS
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.wrappers import OwnState, parts_of, state_of
from h5ckpt._tree.classes import is_stateful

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
