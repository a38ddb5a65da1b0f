"""The one read path: from a store into tensors on any device, on threads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._io.memory import padded
from h5ckpt._io.progress import Advance, no_progress
from h5ckpt._io.threads import run_parallel
from h5ckpt._stores.base import Piece, Store, batches
from h5ckpt._tensors import cuda
from h5ckpt._tensors.lanes import Lanes
from h5ckpt._tensors.raw import TORCH_DTYPES, allocate, copy_exactly, dtype_of, host_bytes, is_dense, slabs


class Request(NamedTuple):
    """Asks to fill `target`, in C order, with a record's elements from number `first`, cast if need be."""

    record: int
    target: torch.Tensor
    first: int = 0


class _Part(NamedTuple):
    request: Request
    start: int  # in bytes of the record
    nbytes: int
    in_place: memoryview | None  # the target's own memory, if the bytes can go straight there


def read_into(store: Store, requests: Sequence[Request], advance: Advance = no_progress) -> None:
    """Fill the targets, and return once they hold their values. A failure leaves them partly written."""
    marks = cuda.mark({request.target.device for request in requests})
    lanes = Lanes(marks, store.job_bytes)
    # `load_state_dict` asks for one tensor at a time, and even that should keep every thread busy.
    share = requests[0].target.nbytes // store.threads if len(requests) == 1 else store.job_bytes
    job_bytes = min(store.job_bytes, max(share, store.job_bytes // 8))

    def work(parts: list[_Part]) -> None:
        pieces = [Piece(part.request.record, part.start, part.in_place) for part in parts if part.in_place is not None]
        staged = [part for part in parts if part.in_place is None]
        if not staged:
            store.read(pieces)
        else:
            with lanes.borrow(sum(padded(part.nbytes) for part in staged)) as lane:
                free, views = lane.buffer.view, []
                for part in staged:
                    views.append(free[: part.nbytes])
                    pieces.append(Piece(part.request.record, part.start, views[-1]))
                    free = free[padded(part.nbytes) :]
                store.read(pieces)
                with lane.copying(marks), torch.inference_mode():
                    for part, view in zip(staged, views, strict=True):
                        _copy_to_target(store, part, view)
        advance(sum(part.nbytes for part in parts))

    sized = ((padded(part.nbytes), part) for request in requests for part in _parts(store, request, job_bytes))
    run_parallel(work, batches(sized, job_bytes), store.threads)


def _parts(store: Store, request: Request, job_bytes: int) -> Iterator[_Part]:
    record, target = store.records[request.record], request.target
    itemsize = ITEMSIZE[record.dtype]
    first, nbytes = request.first * itemsize, target.numel() * itemsize
    straight = target.is_cpu and target.dtype is dtype_of(record, store.name) and is_dense(target)
    memory = host_bytes(target) if straight else None
    if nbytes <= job_bytes:
        yield _Part(request, first, nbytes, memory if nbytes else memoryview(b""))
        return
    for start, stop in record.grid.cut(first, first + nbytes, job_bytes):
        yield _Part(request, start, stop - start, None if memory is None else memory[start - first : stop - first])


def _copy_to_target(store: Store, part: _Part, raw: memoryview) -> None:
    target = part.request.target.detach()
    values = torch.frombuffer(raw, dtype=TORCH_DTYPES[store.records[part.request.record].dtype])
    first = part.start // values.element_size() - part.request.first
    for slab in slabs(target, first, first + len(values)):
        copy_exactly(values[: slab.numel()].view(slab.shape), slab)
        values = values[slab.numel() :]


def read_tensor(store: Store, index: int) -> torch.Tensor:
    """Read one whole record to the CPU."""
    record = store.records[index]
    tensor = allocate(record.shape, dtype_of(record, store.name), channels_last=record.channels_last)
    read_into(store, [Request(index, tensor)])
    return tensor
