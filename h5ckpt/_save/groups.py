"""Process groups, and agreement between ranks."""

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch.distributed as dist

from h5ckpt._errors import CheckpointError, CorruptCheckpointError
from h5ckpt._tensors import devices, private

Result = TypeVar("Result")
Group: TypeAlias = "dist.ProcessGroup | None"

# For each group, the gloo twins that were made of it, by their owners.
_twins: "weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Any, Any]]" = weakref.WeakKeyDictionary()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_size(group: Group) -> tuple[int, int]:
    return (dist.get_rank(group), dist.get_world_size(group)) if is_distributed() else (0, 1)


def guess_local_ranks() -> int:
    """For launchers that do not say how many ranks share this machine: one for each GPU, or all if there is none."""
    world_size = rank_and_size(None)[1]
    return 1 if world_size == 1 else min(world_size, devices.count() or world_size)


def twin_of(group: Group, owner: object) -> Group:
    """Give a gloo group of the same ranks, whose collectives cannot mix with those of any other owner."""
    if not is_distributed():
        return None
    group = group or dist.group.WORLD
    known = _twins.setdefault(group, weakref.WeakKeyDictionary())
    if owner not in known:
        ranks = dist.get_process_group_ranks(group)  # type: ignore[arg-type]
        is_subgroup = len(ranks) < dist.get_world_size()
        known[owner] = dist.new_group(ranks, private.timeout_of(group), "gloo", use_local_synchronization=is_subgroup)
    return known[owner]


def on_every_rank(task: Callable[[], Result], group: Group) -> list[Result]:
    """Run `task` here, and give every rank's result. If it raises on any rank, raise on all."""
    if not is_distributed():
        return [task()]
    if "gloo" not in dist.get_backend(group):  # NCCL would pass the reports through the GPU, and synchronize it
        group = twin_of(group, on_every_rank)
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
