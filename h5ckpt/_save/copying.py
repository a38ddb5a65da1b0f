"""Copies into staging memory: in the call, or behind it, or by way of a snapshot on the device."""

import ctypes
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import torch

from h5ckpt._runtime import system
from h5ckpt._runtime.memory import padded, view_at
from h5ckpt._runtime.threads import batches, run_parallel
from h5ckpt._save.overlap import Fence
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.payloads import Form, TensorPayload, tensor_payload
from h5ckpt._tree.payloads import Payload

_HOST_BATCH_BYTES = 16 << 20
# A GPU has one queue of copies to the host, so `loss.item()` waits for whatever is in it.
DRAIN_BYTES = 32 << 20
# A stream holds about a thousand commands, and a caller that enqueues more has to wait.
_MOST_DRAIN_PIECES = 128
# The dtypes that are copied many at a time, and what each passes for. The fused kernel would take 16-bit floats
# through float32, which changes NaNs.
_FUSED_DTYPES = {torch.float32: torch.float32, torch.bfloat16: torch.int16, torch.float16: torch.int16}


class Slot:
    """The place in staging memory of a record's bytes from `start` on. It lasts while a run's structure does."""

    __slots__ = ("_as_tensor", "address", "form", "nbytes", "record", "start")

    def __init__(self, record: int, form: Form | None, start: int, address: int, nbytes: int) -> None:
        self.record, self.form, self.start, self.address, self.nbytes = record, form, start, address, nbytes
        self._as_tensor: torch.Tensor | None = None

    @property
    def takes_whole_tensor(self) -> bool:
        return self.form is not None and self.form.is_verbatim and not self.start and self.form.dtype in _FUSED_DTYPES

    def shaped_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._as_tensor is None:
            self._as_tensor = torch.frombuffer(view_at(self.address, self.nbytes), dtype=tensor.dtype).view(
                tensor.shape
            )
        return self._as_tensor


# A payload, the first of its bytes to copy, the address that they go to, and how many there are.
Move = tuple[Payload, int, int, int]


def _moves(slots: list[Slot], payloads: Mapping[int, Payload], most_bytes: int) -> Iterator[tuple[int, Move]]:
    for slot in slots:
        if slot.nbytes <= most_bytes:
            yield slot.nbytes, (payloads[slot.record], slot.start, slot.address, slot.nbytes)
            continue
        for at in range(0, slot.nbytes, most_bytes):
            nbytes = min(most_bytes, slot.nbytes - at)
            yield nbytes, (payloads[slot.record], slot.start + at, slot.address + at, nbytes)


def _move(moves: list[Move]) -> None:
    for payload, start, address, nbytes in moves:
        if payload.address:
            ctypes.memmove(address, payload.address + start, nbytes)
        else:
            payload.fill(start, view_at(address, nbytes))


def copy_from_host(slots: list[Slot], payloads: Mapping[int, Payload]) -> None:
    moves = _moves(slots, payloads, _HOST_BATCH_BYTES)
    run_parallel(_move, batches(moves, _HOST_BATCH_BYTES), min(16, system.usable_cores()))


def copy_from_devices(slots: list[Slot], payloads: Mapping[int, TensorPayload]) -> None:
    """Enqueue the copies on the calling thread's streams. Those from a device without streams are done at once."""
    targets, sources = [], []
    with torch.inference_mode():
        for slot in slots:
            payload = payloads[slot.record]
            if slot.takes_whole_tensor and devices.has_streams(payload.form.device):
                targets.append(slot.shaped_like(payload.tensor))
                sources.append(payload.tensor)
            else:
                payload.fill(slot.start, view_at(slot.address, slot.nbytes))
        private.copy_each(targets, sources)


class Snapshot(NamedTuple):
    memory: torch.Tensor
    starts: dict[int, int]  # of each record in that memory
    runs: list[list[int]]  # a start in that memory, the address in staging memory that it goes to, and a length


def snapshot_on_device(slots: list[Slot], payloads: Mapping[int, TensorPayload], device: torch.device) -> Snapshot:
    """Copy tensors within their device's memory."""
    *starts, nbytes = accumulate((padded(slot.nbytes) for slot in slots), initial=0)
    fused: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    with torch.inference_mode(), devices.spare_memory.borrow(nbytes, device) as snapshot:
        typed = {dtype: snapshot.view(dtype) for dtype in _FUSED_DTYPES.values()}
        for slot, start in zip(slots, starts, strict=True):
            payload = payloads[slot.record]
            if slot.takes_whole_tensor:
                tensor, dtype = payload.tensor, _FUSED_DTYPES[payload.form.dtype]
                targets, sources = fused.setdefault(dtype, ([], []))
                targets.append(typed[dtype].as_strided(tensor.shape, tensor.stride(), start // dtype.itemsize))
                sources.append(tensor if tensor.dtype is dtype else tensor.view(dtype))
            else:
                payload.fill_tensor(slot.start, snapshot[start : start + slot.nbytes])
        for targets, sources in fused.values():
            private.copy_each(targets, sources)

    # Neighbours in staging memory are neighbours in the snapshot, and drain together.
    runs: list[list[int]] = []
    for slot, start in zip(slots, starts, strict=True):
        if runs and slot.address - start == runs[-1][1] - runs[-1][0]:
            runs[-1][2] = start + slot.nbytes - runs[-1][0]
        else:
            runs.append([start, slot.address, slot.nbytes])
    return Snapshot(snapshot, {slot.record: start for slot, start in zip(slots, starts, strict=True)}, runs)


def drain(snapshot: Snapshot) -> None:
    """Enqueue all of a snapshot's copies to the host on its own stream, so that its memory can be dropped at once."""
    memory, spare = snapshot.memory, devices.spare_memory
    piece_bytes = max(DRAIN_BYTES, len(memory) // _MOST_DRAIN_PIECES)
    moves = _moves(
        [Slot(0, None, *run) for run in snapshot.runs], {0: tensor_payload(memory, torch.uint8)}, piece_bytes
    )
    spare.follow_current_streams([memory.device])  # training waits for the copies on those, so they go first
    with torch.inference_mode(), spare.streams.as_current([memory.device]):
        copied_byte = memory[:1]
        for piece in batches(moves, piece_bytes):
            _move(piece)
            copied_byte.bitwise_not_()  # while the next piece waits for a kernel, other streams' copies get a turn


def copy_deferred(
    slots: list[Slot], payloads: Mapping[int, Payload], marks: devices.Marks, streams: devices.SideStreams, fence: Fence
) -> None:
    """Copy the tensors that `fence` guards, a piece at a time unless an optimizer is waiting for them."""
    copy_from_host([slot for slot in slots if not payloads[slot.record].is_on_device(0)], payloads)
    on_devices = [slot for slot in slots if payloads[slot.record].is_on_device(0)]
    pieces = list(batches(_moves(on_devices, payloads, DRAIN_BYTES), DRAIN_BYTES))
    with streams.after(marks):
        for piece in pieces:
            _move(piece)
            if piece is not pieces[-1] and not fence.is_awaited:
                devices.wait_on_host(devices.mark(marks))
        fence.note_enqueued(devices.mark(marks))
