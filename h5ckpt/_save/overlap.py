"""Lets an optimizer's tensors be copied during the next forward and backward pass."""

import functools
import threading
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from h5ckpt._errors import CheckpointError, listed
from h5ckpt._io import system
from h5ckpt._tensors import cuda
from h5ckpt._tensors.raw import is_ordinary, storage_key
from h5ckpt._tensors.shards import local_tensor


class Fence:
    """Stands between the deferred copies of one save and the next optimizer step."""

    def __init__(self, watched: list[tuple[str, torch.Tensor]]) -> None:
        self._watched = [(path, tensor, tensor._version) for path, tensor in watched]
        self._written: list[str] = []
        self._lock = threading.Lock()
        self._enqueued = threading.Event()
        self._copied: cuda.Marks = {}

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


_fences: list[Fence] = []
system.after_fork(_fences.clear)


def _before_step(*_: Any) -> None:
    for fence in _fences[:]:
        if fence.is_watching:
            fence.cross()
        with suppress(ValueError):  # another thread's optimizer came first
            _fences.remove(fence)


@functools.cache
def _install_hook() -> None:
    """For every optimizer: another may share the parameters, and a fused step leaves no trace in their versions."""
    register_optimizer_step_pre_hook(_before_step)


def raise_fence(watched: list[tuple[str, torch.Tensor]]) -> Fence:
    _install_hook()
    fence = Fence(watched)
    _fences[:] = [*(older for older in _fences if older.is_watching), fence]
    return fence


def tensors_by_storage(optimizers: Iterable[torch.optim.Optimizer]) -> dict[Hashable, list[torch.Tensor]]:
    """Give the tensors that only the steps of these optimizers should write."""
    found: dict[Hashable, list[torch.Tensor]] = {}
    for optimizer in optimizers:
        owned = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        owned += [value for entry in optimizer.state.values() if isinstance(entry, dict) for value in entry.values()]
        for tensor in owned:
            local = local_tensor(tensor)
            if is_ordinary(local) and not local.is_inference():  # those have no version counter
                found.setdefault(storage_key(local), []).append(tensor)
    return found
