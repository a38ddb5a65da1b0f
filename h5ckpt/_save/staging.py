"""Captures the state at the time of the call, so that training can go on while it is written."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from h5ckpt._errors import CheckpointError
from h5ckpt._format.layout import file_order
from h5ckpt._format.manifest import Manifest
from h5ckpt._format.records import Record
from h5ckpt._io import memory, system
from h5ckpt._io.threads import run_parallel
from h5ckpt._save.contents import Contents
from h5ckpt._save.overlap import Fence, OverlappedOptimizer, storage_key
from h5ckpt._save.writing import Span
from h5ckpt._stores.base import batches
from h5ckpt._tensors import cuda
from h5ckpt._tensors.lazy import plain
from h5ckpt._tensors.payloads import Payload, TensorPayload, payload_for
from h5ckpt._tensors.raw import DTYPE_NAMES

_ALIGNMENT = 64  # a multiple of every element size
_COPY_JOB_BYTES = 16 << 20
# Step counters and the like are not worth a fence.
_DEFER_FROM_BYTES = 1 << 12
_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class SaveAborted(CheckpointError):
    """The save was dropped on request."""


class _Copy(NamedTuple):
    record: int
    source: Payload
    start: int
    out: memoryview


class _StagedPayload(Payload):
    """Bytes from `split` on are in staging memory. Those before it are still the caller's."""

    __slots__ = ("_live", "_split", "staged")

    def __init__(self, live: Payload | None, split: int, staged: memoryview) -> None:
        self._live, self._split, self.staged = live, split, staged

    def fill(self, start: int, out: memoryview) -> None:
        if start < self._split:
            assert self._live is not None
            self._live.fill(start, out[: self._split - start])
            start, out = self._split, out[self._split - start :]
        if len(out):
            memory.copy_from(memory.address_of(self.staged) + start - self._split, out)


class Snapshot:
    """The progress of one save's copies. One that was never staged reads everything from the caller's memory."""

    def __init__(self) -> None:
        self.live_marks: cuda.Marks = {}
        self.staged_marks: cuda.Marks = {}
        self.live_bytes: dict[int, int] = {}  # how much of the start of each record was not staged
        self.fences: list[Fence] = []
        self.copier: threading.Thread | None = None
        self.copier_error: BaseException | None = None
        self.caller_free = threading.Event()  # nothing more will be read from the caller's memory
        self.caller_freed_at = 0.0
        self.released = threading.Event()  # nothing more will be read from staging memory
        self.aborted = threading.Event()
        self._lock = threading.Lock()

    def check(self, file: str) -> None:
        if self.aborted.is_set():
            raise SaveAborted(f"{file} was not saved: the save was aborted. An earlier file there is unchanged.")

    def check_before_commit(self, file: str) -> None:
        self.check(file)
        for fence in self.fences:
            fence.check(file)

    def wait_until_staged(self) -> None:
        if self.copier is not None:
            self.copier.join()
        cuda.wait_on_host(self.staged_marks)
        if self.copier_error is not None:
            raise self.copier_error

    def on_copied(self, spans: Sequence[Span]) -> None:
        if self.live_bytes:
            with self._lock:
                for index, start, stop in spans:
                    if index in self._unread:
                        self._unread[index] -= max(0, min(stop, self.live_bytes[index]) - start)
                        if not self._unread[index]:
                            del self._unread[index]
                if not self._unread:
                    self.free_caller()

    def leave_live(self, live_bytes: dict[int, int]) -> None:
        self.live_bytes, self._unread = live_bytes, dict(live_bytes)

    def free_caller(self) -> None:
        if not self.caller_free.is_set():
            self.caller_freed_at = time.perf_counter()
            self.caller_free.set()

    def release(self) -> None:
        with suppress(Exception):  # a failure is reported where it is first met
            self.wait_until_staged()
        for fence in self.fences:
            fence.open({})
        self.free_caller()
        self.released.set()


class Stager:
    """Owns the staging memory, which one save uses at a time."""

    def __init__(self, on_device: bool, max_bytes: int | None) -> None:
        self.overlapped: list[OverlappedOptimizer] = []
        self._on_device, self._max_bytes = on_device, max_bytes
        self._arena: cuda.HostBuffer | None = None
        self._streams = cuda.SideStreams()
        self._snapshot_bytes: dict[torch.device, int] = {}
        self._last: Snapshot | None = None

    def wait_until_free(self) -> None:
        if self._last is not None:
            self._last.released.wait()

    def drop_memory(self) -> None:
        self._arena = None

    def stage(self, contents: Contents, snapshot: Snapshot, room: int | None = None) -> None:
        """Start the copies, and swap the payloads for staged ones. The memory is in use until `snapshot.release`."""
        self._last = snapshot
        copies = self._assign_memory(contents, snapshot, room)
        copies, deferred = self._defer_overlapped(copies, contents, snapshot)
        if self._on_device:
            copies, drained = self._snapshot_on_device(copies)
            deferred += drained
        devices = {copy.source.device for copy in (*copies, *deferred)}
        try:
            _copy_now(copies)
        finally:
            snapshot.staged_marks = cuda.mark(devices)
        if deferred:
            self._start_copier(deferred, snapshot)

    def stage_tensors(self, tensors: dict[Any, torch.Tensor], snapshot: Snapshot) -> dict[Any, torch.Tensor] | None:
        """Like `stage`, but give CPU tensors on the staging memory, or None if they do not all fit."""
        needed = sum(_padded(tensor.nbytes) for tensor in tensors.values())
        if needed > self._room(needed):
            return None
        records = [
            Record(str(key), DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), "cpu") for key, tensor in tensors.items()
        ]
        payloads = {index: payload_for(tensor, tensor.dtype, True) for index, tensor in enumerate(tensors.values())}
        self.stage(Contents(Manifest(None, records), payloads), snapshot, room=needed)
        staged = {}
        for (key, tensor), payload in zip(tensors.items(), payloads.values(), strict=True):
            if isinstance(payload, _StagedPayload):
                staged[key] = torch.frombuffer(payload.staged, dtype=tensor.dtype).view(tensor.shape)
            else:  # empty, or still in its file
                staged[key] = plain(tensor).detach().cpu()
        return staged

    def _assign_memory(self, contents: Contents, snapshot: Snapshot, room: int | None) -> list[_Copy]:
        """Stage the end of the file, as much as fits. The writer starts at the other end, so it catches up soonest."""
        records, payloads = contents.manifest.records, contents.payloads
        wanted = [index for index in file_order(records) if records[index].nbytes and payloads[index].mutable]
        if room is None:
            room = self._room(sum(_padded(records[index].nbytes) for index in wanted))
        splits: dict[int, int] = {}
        for index in reversed(wanted):
            nbytes = records[index].nbytes
            splits[index] = min(nbytes, max(0, _padded(nbytes) - room))
            room -= _padded(nbytes - splits[index])
        snapshot.leave_live({index: split for index, split in splits.items() if split})
        snapshot.live_marks = cuda.mark({payloads[index].device for index in snapshot.live_bytes})

        sizes = {
            index: records[index].nbytes - splits[index] for index in wanted if splits[index] < records[index].nbytes
        }
        unpinned = {index for index in sizes if not getattr(payloads[index], "pinned_transfer", True)}
        free = self._arena_view(
            sum(_padded(nbytes) for index, nbytes in sizes.items() if index not in unpinned),
            {payloads[index].device for index in sizes if index not in unpinned},
        )
        copies = []
        for index, nbytes in sizes.items():
            if index in unpinned:
                out = memoryview(bytearray(nbytes))
            else:
                out, free = free[:nbytes], free[_padded(nbytes) :]
            copies.append(_Copy(index, payloads[index], splits[index], out))
            payloads[index] = _StagedPayload(payloads[index] if splits[index] else None, splits[index], out)
        return copies

    def _room(self, needed: int) -> int:
        held = len(self._arena.view) if self._arena else 0
        if self._max_bytes is not None:
            room = self._max_bytes
        else:
            room = held if needed <= held else max(held, held // 2 + memory.share_of_available_bytes())
        return room // _ALIGNMENT * _ALIGNMENT

    def _arena_view(self, nbytes: int, devices: set[torch.device]) -> memoryview:
        if self._arena is None or len(self._arena.view) < nbytes:
            self._arena = None  # first, so that the two never exist together
            self._arena = cuda.HostBuffer(nbytes)
        self._arena.pin_for(devices)
        return self._arena.view

    def _defer_overlapped(
        self, copies: list[_Copy], contents: Contents, snapshot: Snapshot
    ) -> tuple[list[_Copy], list[_Copy]]:
        deferred: dict[int, _Copy] = {}
        for overlapped in self.overlapped:
            owned, fence = overlapped.tensors_by_storage(), overlapped.new_fence()
            snapshot.fences.append(fence)
            for copy in copies:
                source = copy.source
                if not isinstance(source, TensorPayload) or source.device.type not in ("cpu", "cuda"):
                    continue
                if (source.tensor.is_cuda or len(copy.out) >= _DEFER_FROM_BYTES) and (
                    owners := owned.get(storage_key(source.tensor))
                ):
                    deferred[copy.record] = copy
                    for tensor in owners:
                        fence.watch(contents.manifest.records[copy.record].path, tensor)
        if not deferred:
            for fence in snapshot.fences:
                fence.open({})
        return [copy for copy in copies if copy.record not in deferred], list(deferred.values())

    def _snapshot_on_device(self, copies: list[_Copy]) -> tuple[list[_Copy], list[_Copy]]:
        """Copy what fits into spare device memory. Gives the other copies, and those that drain the snapshots."""
        drains: dict[int, _Copy] = {}
        for device in {copy.source.device for copy in copies}:
            spare, chosen = cuda.spare_bytes(device, self._snapshot_bytes.get(device, 0)), []
            for copy in copies:
                source = copy.source
                if isinstance(source, TensorPayload) and source.device == device and _padded(len(copy.out)) <= spare:
                    chosen.append(copy)
                    spare -= _padded(len(copy.out))
            with suppress(torch.OutOfMemoryError):  # then they go through the host like the rest
                if chosen:
                    drains.update((copy.record, copy) for copy in _copy_on_device(chosen, device))
                    self._snapshot_bytes[device] = sum(_padded(len(copy.out)) for copy in chosen)
        return [copy for copy in copies if copy.record not in drains], list(drains.values())

    def _start_copier(self, deferred: list[_Copy], snapshot: Snapshot) -> None:
        marks = snapshot.staged_marks

        def copy_later() -> None:
            try:
                with self._streams.after(marks):
                    _copy_now(deferred)
                    copied = cuda.mark(marks)
                    for fence in snapshot.fences:
                        fence.open(copied)
            except BaseException as error:
                snapshot.copier_error = error
            finally:
                deferred.clear()  # gives the device memory back
                for fence in snapshot.fences:
                    fence.open({})

        copier = threading.Thread(target=copy_later, name="h5ckpt-copy", daemon=True)
        try:
            copier.start()
        except RuntimeError:  # out of threads, or the interpreter is exiting
            copy_later()
        else:
            snapshot.copier = copier


def _padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _copy_now(copies: list[_Copy]) -> None:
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


def _copy_on_device(copies: list[_Copy], device: torch.device) -> list[_Copy]:
    sizes = [size for copy in copies for size in (len(copy.out), -len(copy.out) % _ALIGNMENT)]
    slots = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split(sizes)[::2]
    # One fused kernel serves each dtype.
    verbatim: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for copy, slot in zip(copies, slots, strict=True):
        source = copy.source
        assert isinstance(source, TensorPayload)
        if source.is_verbatim and not copy.start and source.dtype in _FUSED_DTYPES:
            targets, sources = verbatim.setdefault(source.dtype, ([], []))
            targets.append(slot.view(source.dtype).view(source.tensor.shape))
            sources.append(source.tensor)
        else:
            source.fill_tensor(copy.start, slot)
    for targets, sources in verbatim.values():
        torch._foreach_copy_(targets, sources)
    return [
        _Copy(copy.record, TensorPayload(slot, torch.uint8), 0, copy.out)
        for copy, slot in zip(copies, slots, strict=True)
    ]
