"""Lets an optimizer's tensors be copied during the next forward and backward pass."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from h5ckpt._errors import CheckpointError, listed
from h5ckpt._tensors import cuda


class Fence:
    """Stands between the deferred copies of one save and the next step of one optimizer."""

    def __init__(self) -> None:
        self._watched: list[tuple[str, torch.Tensor, int]] = []
        self._written: list[str] = []
        self._lock = threading.Lock()
        self._enqueued = threading.Event()
        self._copied: cuda.Marks = {}

    def watch(self, path: str, tensor: torch.Tensor) -> None:
        self._watched.append((path, tensor, tensor._version))

    @property
    def is_watching(self) -> bool:
        return bool(self._watched)

    def open(self, copied: cuda.Marks) -> None:
        """Called once the copies are enqueued, or will never be."""
        if not self._enqueued.is_set():
            self._copied = copied
            self._enqueued.set()

    def cross(self) -> None:
        """Called before the optimizer writes. On a GPU it is the stream that waits, not the caller."""
        self._enqueued.wait()
        cuda.wait_on_device(self._copied)
        self._stop_watching()

    def _stop_watching(self) -> None:
        with self._lock:
            self._written += [path for path, tensor, version in self._watched if tensor._version != version]
            self._watched = []

    def check(self, file: str) -> None:
        """Called just before the commit."""
        self._stop_watching()
        if self._written:
            raise CheckpointError(
                f"{file} was not saved: {listed(list(dict.fromkeys(self._written)))} changed between async_save and "
                "the optimizer's next step, so the file could have mixed two states. "
                "Do not use overlap_with for an optimizer whose tensors are written elsewhere."
            )


class OverlappedOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer)
        self._fences: list[Fence] = []
        self._hook = optimizer.register_step_pre_hook(self._before_step)

    def _before_step(self, *_: Any) -> None:
        while self._fences:
            self._fences[0].cross()
            del self._fences[0]

    def new_fence(self) -> Fence:
        self._fences[:] = [*(fence for fence in self._fences if fence.is_watching), Fence()]
        return self._fences[-1]

    def tensors_by_storage(self) -> dict[Hashable, list[torch.Tensor]]:
        """Give the tensors that only this optimizer should write."""
        optimizer = self.optimizer()
        if optimizer is None:
            return {}
        owned = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        owned += [value for entry in optimizer.state.values() if isinstance(entry, dict) for value in entry.values()]
        found: dict[Hashable, list[torch.Tensor]] = {}
        for tensor in owned:
            local = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
            ordinary = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout is torch.strided
            if ordinary and not local.is_inference():  # those have no version counter
                found.setdefault(storage_key(local), []).append(tensor)
        return found

    def detach(self) -> None:
        self._hook.remove()


def storage_key(tensor: torch.Tensor) -> Hashable:
    return tensor.untyped_storage()._cdata
