"""Does in the background what a run's first save would otherwise do while training waits."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from h5ckpt._errors import CheckpointError, logger
from h5ckpt._io.locations import FileObject
from h5ckpt._runtime.memory import padded
from h5ckpt._save.encoding import PlanEncoder
from h5ckpt._save.formats import plan_of_file
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.queue import Task
from h5ckpt._save.requests import SaverResources
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.raw import is_ordinary
from h5ckpt._tensors.states import parts_of
from h5ckpt._tensors.wrappers import local_optimizer, plain_optimizer
from h5ckpt._write.plan import Plan

_SEARCH_DEPTH = 8
# An optimizer with one of these options, unless it is zero, keeps so many tensors like each parameter.
_MOMENTS = {"betas": 2, "amsgrad": 1, "momentum": 1, "alpha": 1, "centered": 1, "rho": 2}


class StateSize(NamedTuple):
    tensors: int
    nbytes: int
    staged_bytes: int  # by this rank
    devices: set[torch.device]


def size_of(state: Any, world_size: int | None) -> StateSize:
    """Estimate what saving will stage. No `state_dict` is called, as one may be a collective or have side effects."""
    own, replicated, used = list[int](), list[int](), set[torch.device]()
    for tensor, copies in {(id(found), copies): (found, copies) for found, copies in _tensors_in(state, 0)}.values():
        if isinstance(tensor, np.ndarray):
            replicated.append(padded(tensor.nbytes))
        elif is_ordinary(local := private.local_tensor(tensor)) and not local.is_meta:
            (replicated if local is tensor else own).extend([padded(local.nbytes)] * copies)
            used.add(local.device)
    # Whole tensors are shared out, so a rank may get one more than its even share.
    share = min(sum(replicated), sum(replicated) // (world_size or 1) + max(replicated, default=0))
    nbytes = sum(replicated) + sum(own) * (world_size or 1)
    return StateSize(len(own) + len(replicated), nbytes, sum(own) + share, set(filter(devices.is_accelerator, used)))


def _tensors_in(value: Any, depth: int) -> Iterator[tuple[Any, int]]:
    """Yield each tensor with how many of its size are meant. One that is yielded twice in the same way counts once."""
    if isinstance(value, torch.Tensor | np.ndarray):
        yield value, 1
    elif isinstance(value, torch.nn.Module):
        yield from ((tensor, 1) for tensor in (*value.parameters(), *value.buffers()))
    elif isinstance(value, torch.optim.Optimizer):
        optimizer = local_optimizer(plain_optimizer(value)) or plain_optimizer(value)
        yield from _tensors_in(optimizer.state, depth + 1)
        for group in () if optimizer.state else optimizer.param_groups:  # a fresh one has no state yet
            moments = sum(count for name, count in _MOMENTS.items() if group.get(name))
            # A view is another object, so that it counts beside the parameter itself.
            yield from ((tensor.detach(), moments) for tensor in group["params"] if tensor.requires_grad)
    elif depth < _SEARCH_DEPTH:
        value = parts_of(value)
        for member in (
            value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        ):
            if not isinstance(member, int | float | str):
                yield from _tensors_in(member, depth + 1)


def rehearse(encoder: PlanEncoder, state: Any, options: SaveOptions) -> list[Plan]:
    """Encode the state as each kind of file that it may become. The first save then finds its tensors known."""
    names = ["The state.pt", "The state.h5"] if options.torch_compatible is None else ["The state"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the save will give them, with the name of its file
        try:
            return [plan_of_file(encoder, state, name, options) for name in names]
        except CheckpointError:
            return []


class Preparing(Task):
    """A failure here is only logged: the save that needs this meets it again, and reports it."""

    def __init__(self, resources: SaverResources, size: StateSize, plans: Sequence[Plan]) -> None:
        super().__init__(FileObject(io.BytesIO()))  # it concerns no file
        self._resources, self._size, self._plans = resources, size, plans

    def run(self) -> None:
        size, workers = self._size, self._resources.workers
        try:
            is_shared = workers.prepare((size.tensors, size.nbytes), self._plans)
            self._resources.stager.reserve(size.staged_bytes, is_shared, size.devices)
        except Exception:
            logger.info("Could not prepare for saving", exc_info=True)

    def release(self) -> None:
        self._plans = ()
        super().release()
