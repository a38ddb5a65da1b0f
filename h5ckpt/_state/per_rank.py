"""State that differs from rank to rank."""

import random
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from h5ckpt._errors import warn
from h5ckpt._load.filling import Filling
from h5ckpt._tree.classes import is_stateful

Value = TypeVar("Value")


class RNGState:
    """The global random generators of Python, NumPy, torch and CUDA, as an object with a state dict.

    Saving it captures them; `load_into` or `load_state_dict` restores them. Sharded saves keep one for each rank.
    """

    def state_dict(self) -> dict[str, Any]:
        # Asking before CUDA is in use would start it, and then forked workers could not.
        on_gpus = tuple(torch.cuda.get_rng_state_all()) if torch.cuda.is_initialized() else ()
        numpy_state = np.random.get_state(legacy=False)
        return {"python": random.getstate(), "numpy": numpy_state, "torch": torch.get_rng_state(), "cuda": on_gpus}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"].cpu())
        present = torch.cuda.device_count() if state["cuda"] else 0
        if present < len(state["cuda"]):
            warn(f"The random state of {len(state['cuda'])} GPUs was saved, but {present} are here to restore it to.")
        for device, saved in enumerate(state["cuda"][:present]):
            torch.cuda.set_rng_state(saved.cpu(), device)


class PerRank(Generic[Value]):
    """Marks a value, or a stateful object such as a data loader, that each rank saves and loads for itself.

    Loading replaces `value`, or fills it if it has `load_state_dict`.
    """

    def __init__(self, value: Value) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"

    def state_dict(self) -> Any:
        return self.value.state_dict() if is_stateful(self.value) else self.value  # type: ignore[attr-defined]

    def load_state_dict(self, state: Any) -> None:
        if is_stateful(self.value):
            self.value.load_state_dict(state)  # type: ignore[attr-defined]
        else:
            self.value = state

    def _plan_filling(self, filling: Filling, saved: Any, path: str) -> None:
        if is_stateful(self.value):
            filling.plan(self.value, saved, path)
        else:
            value = filling.in_memory(saved)
            filling.then(lambda: self.load_state_dict(value))
