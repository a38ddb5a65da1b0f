"""The one read path: from stores into tensors on any device, on threads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from h5ckpt._format.blocks import View, box_slices
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._runtime.memory import padded
from h5ckpt._runtime.progress import Advance, no_progress
from h5ckpt._runtime.threads import batches, run_parallel
from h5ckpt._stores.base import Piece, Store
from h5ckpt._tensors import devices
from h5ckpt._tensors.raw import TORCH_DTYPES, allocate, copy_exactly, dtype_of, host_bytes, is_dense, slabs


class Fill(NamedTuple):
    """A tensor, and the elements of a record that it is to get, cast if need be."""

    store: Store
    record: int
    target: torch.Tensor
    first: int = 0
    strides: tuple[int, ...] | None = None  # among the record's elements; None for a run of them


class _Part(NamedTuple):
    fill: Fill
    start: int  # in bytes of the record
    nbytes: int
    in_place: memoryview | None  # the target's own memory, if the bytes can go straight there


def fills_of(store: Store, index: int, target: torch.Tensor, corner: tuple[int, ...] | None = None) -> Iterator[Fill]:
    """Ask for a whole record, or for the box of it that starts at `corner`."""
    if corner is None and type(store).origins is Store.origins:
        yield Fill(store, index, target)
    elif target.numel():
        for within, origin, record, view in store.origins(index, corner or (0,) * target.dim(), tuple(target.shape)):
            part = target if view.sizes == target.shape else target.detach()[box_slices(within, view.sizes)]
            yield Fill(origin, record, part, view.first, None if view.is_run else view.strides)


def read_into(fills: Sequence[Fill], advance: Advance = no_progress) -> None:
    """Fill the targets, and return once they hold their values. A failure leaves them partly written."""
    if not fills:
        return
    usual_bytes, threads = fills[0].store.job_bytes, fills[0].store.threads
    pool = devices.buffer_pool_for(fill.target.device for fill in fills)
    # `load_state_dict` asks for one tensor at a time, and even that should keep every thread busy.
    share = fills[0].target.nbytes // threads if len(fills) == 1 else usual_bytes
    job_bytes = min(usual_bytes, max(share, usual_bytes // 8))

    def work(parts: list[_Part]) -> None:
        if staged_bytes := sum(padded(part.nbytes) for part in parts if part.in_place is None):
            with pool.borrow(staged_bytes, usual_bytes) as buffer:
                staged = _read(parts, buffer.view)
                with pool.copying(buffer), torch.inference_mode():
                    for part, raw in staged:
                        _copy_to_target(part, raw)
        else:
            _read(parts, memoryview(b""))
        advance(sum(part.nbytes if part.fill.strides is None else part.fill.target.nbytes for part in parts))

    sized = ((padded(part.nbytes), part) for fill in fills for part in _parts(fill, job_bytes))
    run_parallel(work, batches(sized, job_bytes), pool.most_threads or threads)
    for store in dict.fromkeys(fill.store for fill in fills):
        store.confirm()


def _parts(fill: Fill, job_bytes: int) -> Iterator[_Part]:
    record, target = fill.store.records[fill.record], fill.target
    itemsize = ITEMSIZE[record.dtype]
    if fill.strides is not None:
        view = View(fill.first, tuple(target.shape), fill.strides)
        for corner, sizes in view.cut(job_bytes // itemsize):
            box = view.box(corner, sizes)
            part = fill._replace(target=target.detach()[box_slices(corner, sizes)], first=box.first)
            yield _Part(part, box.first * itemsize, box.reach * itemsize, None)
        return
    first, nbytes = fill.first * itemsize, target.numel() * itemsize
    straight = target.is_cpu and target.dtype is dtype_of(record, fill.store.name) and is_dense(target)
    memory = host_bytes(target) if straight else None
    if nbytes <= job_bytes:
        yield _Part(fill, first, nbytes, memory if nbytes else memoryview(b""))
        return
    for start, stop in record.grid.cut(first, first + nbytes, job_bytes):
        yield _Part(fill, start, stop - start, None if memory is None else memory[start - first : stop - first])


def _read(parts: list[_Part], free: memoryview) -> list[tuple[_Part, memoryview]]:
    """Give the parts that could not be read in place, and where in `free` they are."""
    pieces: dict[Store, list[Piece]] = defaultdict(list)
    staged = []
    for part in parts:
        out = part.in_place
        if out is None:
            out, free = free[: part.nbytes], free[padded(part.nbytes) :]
            staged.append((part, out))
        pieces[part.fill.store].append(Piece(part.fill.record, part.start, out))
    for store, batch in pieces.items():
        store.read(batch)
    return staged


def _copy_to_target(part: _Part, raw: memoryview) -> None:
    fill, target = part.fill, part.fill.target.detach()
    values = torch.frombuffer(raw, dtype=TORCH_DTYPES[fill.store.records[fill.record].dtype])
    if fill.strides is not None:
        copy_exactly(values.as_strided(target.shape, fill.strides), target)
        return
    first = part.start // values.element_size() - fill.first
    for slab in slabs(target, first, first + len(values)):
        copy_exactly(values[: slab.numel()].view(slab.shape), slab)
        values = values[slab.numel() :]


def read_tensor(store: Store, index: int) -> torch.Tensor:
    """Read one whole record to the CPU."""
    record = store.records[index]
    tensor = allocate(record.shape, dtype_of(record, store.name), channels_last=record.channels_last)
    read_into(list(fills_of(store, index, tensor)))
    return tensor
