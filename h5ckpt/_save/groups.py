"""Process groups, and agreement between ranks."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from h5ckpt._errors import CheckpointError, CorruptCheckpointError

Result = TypeVar("Result")

# For each owner, the groups made for it and the groups they mirror.
_private_groups: "weakref.WeakKeyDictionary[Any, list[tuple[Any, Any]]]" = weakref.WeakKeyDictionary()
_calls: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_size(group: Any) -> tuple[int, int]:
    return (dist.get_rank(group), dist.get_world_size(group)) if is_distributed() else (0, 1)


def private_group(owner: object, group: Any) -> Any:
    """Give a gloo twin of `group`, so that collectives on another thread cannot mix with those of training."""
    if not is_distributed():
        return None
    group = group or dist.group.WORLD
    known = _private_groups.setdefault(owner, [])
    twin = next((twin for original, twin in known if original() is group), None)
    if twin is None:
        timeout = None
        with suppress(AttributeError, RuntimeError):  # torch has no public way to ask
            timeout = group._get_backend(torch.device(group._device_types[0])).options._timeout
        ranks = dist.get_process_group_ranks(group)
        twin = dist.new_group(ranks, timeout, "gloo", use_local_synchronization=len(ranks) < dist.get_world_size())
        known.append((weakref.ref(group), twin))
    return twin


def count_call(group: Any) -> int:
    """Number the calls made on a private group, so that ranks can tell if they are out of step."""
    if group is None:
        return 0
    _calls[group] = _calls.get(group, 0) + 1
    return _calls[group]


def on_every_rank(task: Callable[[], Result], group: Any) -> list[Result]:
    """Run `task` here, and give every rank's result. If it raises on any rank, raise on all."""
    if not is_distributed():
        return [task()]
    failure: Exception | None = None
    try:
        report: tuple[Any, Any] = task(), None
    except Exception as error:
        failure, report = error, (None, (isinstance(error, CorruptCheckpointError), str(error)))
    reports: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, report, group=group)
    if failure is not None:
        raise failure
    for rank, (_, problem) in enumerate(reports):
        if problem is not None:
            raise (CorruptCheckpointError if problem[0] else CheckpointError)(f"On rank {rank}: {problem[1]}")
    return [result for result, _ in reports]
