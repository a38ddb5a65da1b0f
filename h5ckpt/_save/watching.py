"""Tells whether a tensor has been written, without reading all of it.

A tensor's version counter alone does not. `p.data` has a counter of its own, and batch norm, fused optimizers and
collectives write without counting.
"""

import gc
import itertools
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from h5ckpt._tensors import private
from h5ckpt._tensors.raw import is_ordinary, storage_key

_watches: "weakref.WeakValueDictionary[int, StorageWatch]" = weakref.WeakValueDictionary()  # by `storage_key`
# The parameters, by id, whose watches each optimizer has marked since they were last read.
_marked: "weakref.WeakKeyDictionary[torch.optim.Optimizer, list[int]]" = weakref.WeakKeyDictionary()
_hooks: list[object] = []


class StorageWatch:
    """Follows all the tensors that share one storage. It keeps none of them alive."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        self.is_opaque = False  # it may be written in ways that leave no trace
        self.writes = 0
        self._aliases: list[tuple[weakref.ref[torch.Tensor], int]] = []  # each with its last version

    def follow(self, tensor: torch.Tensor) -> None:
        if not tensor.is_inference():
            self._aliases.append((weakref.ref(tensor), private.version(tensor)))

    def stamp(self) -> int | None:
        """Give a number that grows with each write, or None if there is no telling."""
        _marked.clear()
        alive = [(tensor, seen) for alias, seen in self._aliases if (tensor := alias()) is not None]
        self.writes += any(private.version(tensor) != seen for tensor, seen in alive)
        self._aliases = [(weakref.ref(tensor), private.version(tensor)) for tensor, _ in alive]
        # What is being trained may be stepped by a replayed CUDA graph, or by code that is no `Optimizer`.
        return None if self.is_opaque or any(tensor.requires_grad for tensor, _ in alive) else self.writes


def existing_watch(storage: torch.UntypedStorage) -> StorageWatch | None:
    watch = _watches.get(private.storage_identity(storage))
    return watch if watch is not None and watch.storage() is storage else None


def start_watching(storages: Sequence[torch.UntypedStorage]) -> list[StorageWatch]:
    """This searches the whole heap for their tensors, so call it seldom. Each watch lasts as long as it is held."""
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(_before_step))
    watches = {private.storage_identity(storage): StorageWatch(storage) for storage in storages}
    _watches.update(watches)
    found, parameters = _instances_of(torch.Tensor, torch.nn.Module, type), set()
    for value in found:
        if issubclass(type(value), torch.Tensor) and (watch := _watch_among(watches, value)):
            watch.follow(value)
            parameters.update([watch] if isinstance(value, torch.nn.Parameter) else [])
        elif issubclass(type(value), torch.nn.Module):
            for buffer in _buffers_of(value):
                # Running statistics are updated by kernels that count no version. Integers are quantized weights.
                if (watch := _watch_among(watches, buffer)) and buffer.is_floating_point():
                    watch.is_opaque = True
    if not any(value is torch.nn.Module for value in found):  # `gc.freeze()` has hidden part of the heap
        for watch in set(watches.values()) - parameters:
            watch.is_opaque = True
    return list(watches.values())


def _instances_of(*kinds: type) -> list[Any]:
    family = list(kinds)
    for kind in family:
        family += type.__subclasses__(kind) if kind is not type else []
    # All in one call into C. Were another thread to run meanwhile, a tuple that it is building could not be resized.
    values, twins = itertools.tee(itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()])))
    return list(itertools.compress(values, map(set(family).__contains__, map(type, twins))))


def _watch_among(watches: Mapping[int, StorageWatch], value: Any) -> StorageWatch | None:
    with suppress(RuntimeError):  # a tensor inside a torch.func transform has no storage
        if is_ordinary(value) or is_ordinary(value := private.local_tensor(value)):
            return watches.get(storage_key(value))
    return None


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not _watches:
        return
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    stepped = [parameter for parameter in parameters if parameter.requires_grad or parameter.grad is not None]
    if _marked.get(optimizer) != (ids := list(map(id, stepped))):
        _marked[optimizer] = ids
        states = [value for entry in optimizer.state.values() if isinstance(entry, dict) for value in entry.values()]
        for watch in filter(None, (_watch_among(_watches, value) for value in (*stepped, *states))):
            watch.writes += 1


def _buffers_of(module: torch.nn.Module) -> list[torch.Tensor]:
    with suppress(AttributeError, RuntimeError):  # one that is still being built has none
        return list(torch.nn.Module.buffers(module, recurse=False))
    return []
