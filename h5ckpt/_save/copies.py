"""Copies into staging memory: straight there, or by way of a snapshot on the device."""

from itertools import accumulate
from typing import NamedTuple

import torch

from h5ckpt._io import system
from h5ckpt._io.memory import address_of, padded, view_at
from h5ckpt._io.threads import run_parallel
from h5ckpt._stores.base import batches
from h5ckpt._tensors.payloads import Payload, TensorPayload

_COPY_JOB_BYTES = 16 << 20
_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Copy(NamedTuple):
    record: int
    source: Payload
    start: int
    out: memoryview


def copy_now(copies: list[Copy]) -> None:
    """Enqueue the copies from devices on the calling thread's streams, and finish those from the CPU."""
    parts = []
    for _, source, start, out in copies:
        if source.device.type != "cpu":
            source.fill(start, out)
        else:
            parts += [
                (source, start + at, out[at : at + _COPY_JOB_BYTES]) for at in range(0, len(out), _COPY_JOB_BYTES)
            ]

    def work(job: list[tuple[Payload, int, memoryview]]) -> None:
        for source, start, out in job:
            source.fill(start, out)

    jobs = batches(((len(part[2]), part) for part in parts), _COPY_JOB_BYTES)
    run_parallel(work, jobs, min(16, system.usable_cores()))


def copy_on_device(copies: list[Copy], device: torch.device) -> list[Copy]:
    """Take a snapshot of tensors in their device's memory. Gives the copies that drain it to the host."""
    starts = list(accumulate((padded(len(copy.out)) for copy in copies), initial=0))
    snapshot = torch.empty(starts[-1], dtype=torch.uint8, device=device)
    typed = {dtype: snapshot.view(dtype) for dtype in _FUSED_DTYPES}
    # One fused kernel serves each dtype.
    fused: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for (_, source, first, out), start in zip(copies, starts, strict=False):
        assert isinstance(source, TensorPayload)
        tensor, dtype = source.tensor, source.dtype
        if source.is_verbatim and not first and dtype in typed:
            targets, sources = fused.setdefault(dtype, ([], []))
            targets.append(typed[dtype].as_strided(tensor.shape, tensor.stride(), start // dtype.itemsize))
            sources.append(tensor)
        else:
            source.fill_tensor(first, snapshot[start : start + len(out)])
    for targets, sources in fused.values():
        torch._foreach_copy_(targets, sources)

    # Neighbours in staging memory are neighbours in the snapshot, and drain as one copy.
    whole, drains = TensorPayload(snapshot, torch.uint8), list[Copy]()
    shift = None
    for copy, start in zip(copies, starts, strict=False):
        address = address_of(copy.out)
        if drains and address - start == shift:
            first = drains[-1].start
            drains[-1] = drains[-1]._replace(out=view_at(shift + first, start - first + len(copy.out)))
        else:
            drains.append(Copy(copy.record, whole, start, copy.out))
            shift = address - start
    return drains
