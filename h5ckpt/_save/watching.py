"""Tells whether a tensor has been written, without reading all of it.

A tensor's version counter alone does not. `p.data` has a counter of its own, and batch norm, fused optimizers and
collectives write without counting.
"""

import gc
import itertools
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from h5ckpt._ranks import is_distributed
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.raw import is_ordinary, storage_key

_watches: "weakref.WeakValueDictionary[int, StorageWatch]" = weakref.WeakValueDictionary()  # by `storage_key`
# The parameters, by id, whose watches each optimizer has marked since they were last read.
_marked: "weakref.WeakKeyDictionary[torch.optim.Optimizer, list[int]]" = weakref.WeakKeyDictionary()
_hooks: list[object] = []
_has_replayed_graph = False


class _Member(NamedTuple):
    """Reaches a parameter or buffer through its module.

    A weak reference to the tensor would make `swap_tensors` raise, and so `Module.to` on a sharded or quantized model.
    """

    module: weakref.ref[torch.nn.Module]
    name: str
    tensor_id: int

    def __call__(self) -> torch.Tensor | None:
        for members in () if (module := self.module()) is None else private.parameters_and_buffers(module):
            if self.name in members and id(tensor := members[self.name]) == self.tensor_id:
                return tensor
        return None


_Alias = weakref.ref[torch.Tensor] | _Member


class StorageWatch:
    """Follows all the tensors that share one storage. It keeps none of them alive."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        self.is_opaque = False  # it may be written in ways that leave no trace
        self.writes = 0
        self._versions: list[tuple[_Alias, int]] = []  # as last seen
        self._members: list[_Member] = []

    def follow(self, tensor: torch.Tensor, member: _Member | None = None) -> None:
        if not tensor.is_inference():
            self._versions.append((member or weakref.ref(tensor), private.version(tensor)))
            self._members += [member] if member else []

    def has_lost_track(self) -> bool:
        """A tensor that has left its module may live on, and be written."""
        return any(member() is None for member in self._members)

    def stamp(self) -> int | None:
        """Give a number that grows with each write, or None if there is no telling."""
        _marked.clear()
        alive = [(tensor, seen) for alias, seen in self._versions if (tensor := alias()) is not None]
        self.writes += any(private.version(tensor) != seen for tensor, seen in alive)
        self._versions = [
            (alias, seen if (tensor := alias()) is None else private.version(tensor)) for alias, seen in self._versions
        ]
        # What is being trained may be stepped by a replayed CUDA graph, or by code that is no `Optimizer`.
        is_trained = any(tensor.requires_grad for tensor, _ in alive)
        return None if self.is_opaque or is_trained or _is_shared_between_processes(self.storage()) else self.writes


def _is_shared_between_processes(storage: torch.UntypedStorage | None) -> bool:
    """Each process has version counters of its own. torch calls all GPU memory shared, so that tells nothing."""
    return storage is not None and storage.device.type == "cpu" and storage.is_shared()


def may_miss_writes() -> bool:
    """Collectives and replayed CUDA graphs leave no trace but the values themselves."""
    return is_distributed() or _has_replayed_graph


def existing_watch(storage: torch.UntypedStorage) -> StorageWatch | None:
    watch = _watches.get(private.storage_identity(storage))
    return watch if watch is not None and watch.storage() is storage and not watch.has_lost_track() else None


def start_watching(storages: Sequence[torch.UntypedStorage]) -> list[StorageWatch]:
    """This searches the whole heap for their tensors, so call it seldom. Each watch lasts as long as it is held."""
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(_before_step))
        devices.before_graph_replays(_before_replay)
    watches = {private.storage_identity(storage): StorageWatch(storage) for storage in storages}
    _watches.update(watches)
    found, parameters, members = _instances_of(torch.Tensor, torch.nn.Module, type), set(), set()
    for module in (value for value in found if issubclass(type(value), torch.nn.Module)):
        for name, tensor, is_buffer in _members_of(module):
            if watch := _watch_among(watches, tensor):
                watch.follow(tensor, _Member(weakref.ref(module), name, id(tensor)))
                members.add(id(tensor))
                # Running statistics are updated by kernels that count no version. Integers are quantized weights.
                watch.is_opaque |= is_buffer and tensor.is_floating_point()
    for tensor in (value for value in found if issubclass(type(value), torch.Tensor)):
        if watch := _watch_among(watches, tensor):
            parameters.update([watch] if isinstance(tensor, torch.nn.Parameter) else [])
            if id(tensor) not in members:
                watch.follow(tensor)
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
    if _watches:
        _mark_stepped(optimizer)


@private.never_compiled
def _mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    stepped = [parameter for parameter in parameters if parameter.requires_grad or parameter.grad is not None]
    if _marked.get(optimizer) != (ids := list(map(id, stepped))):
        _marked[optimizer] = ids
        states = [value for entry in optimizer.state.values() if isinstance(entry, dict) for value in entry.values()]
        for watch in filter(None, (_watch_among(_watches, value) for value in (*stepped, *states))):
            watch.writes += 1


def _before_replay() -> None:
    global _has_replayed_graph
    _has_replayed_graph = True


def _members_of(module: torch.nn.Module) -> list[tuple[str, torch.Tensor, bool]]:
    """Give each name and tensor, and whether it is a buffer."""
    with suppress(AttributeError, RuntimeError):  # one that is still being built has none
        parameters, buffers = private.parameters_and_buffers(module)
        return [(name, tensor, name in buffers) for name, tensor in {**parameters, **buffers}.items()]
    return []
