"""Captures the state at the time of the call, so that training can go on while it is written."""

import threading
import weakref
from contextlib import suppress
from typing import Any

import torch

from h5ckpt._format.layout import file_order
from h5ckpt._format.manifest import Manifest
from h5ckpt._format.records import Record
from h5ckpt._io import memory
from h5ckpt._io.memory import padded
from h5ckpt._save.contents import Contents
from h5ckpt._save.copies import Copy, copy_now, copy_on_device
from h5ckpt._save.overlap import raise_fence, tensors_by_storage
from h5ckpt._save.snapshot import Snapshot
from h5ckpt._tensors import cuda
from h5ckpt._tensors.lazy import plain
from h5ckpt._tensors.payloads import Payload, TensorPayload, payload_for
from h5ckpt._tensors.raw import DTYPE_NAMES, storage_key

# Step counters and the like are not worth a fence.
_DEFER_FROM_BYTES = 1 << 12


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


class Stager:
    """Owns the staging memory, which one save uses at a time."""

    def __init__(self, on_device: bool, max_bytes: int | None) -> None:
        self.overlapped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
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
            copy_now(copies)
        finally:
            snapshot.staged_marks = cuda.mark(devices)
        if deferred:
            self._start_copier(deferred, snapshot)

    def stage_tensors(self, tensors: dict[Any, torch.Tensor], snapshot: Snapshot) -> dict[Any, torch.Tensor] | None:
        """Like `stage`, but give CPU tensors on the staging memory, or None if they do not all fit."""
        needed = sum(padded(tensor.nbytes) for tensor in tensors.values())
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

    def _assign_memory(self, contents: Contents, snapshot: Snapshot, room: int | None) -> list[Copy]:
        """Stage the end of the file, as much as fits. The writer starts at the other end, so it catches up soonest."""
        records, payloads = contents.manifest.records, contents.payloads
        wanted = [index for index in file_order(records) if records[index].nbytes and payloads[index].mutable]
        if room is None:
            room = self._room(sum(padded(records[index].nbytes) for index in wanted))
        splits: dict[int, int] = {}
        for index in reversed(wanted):
            nbytes = records[index].nbytes
            splits[index] = min(nbytes, max(0, padded(nbytes) - room))
            room -= padded(nbytes - splits[index])
        snapshot.leave_live({index: split for index, split in splits.items() if split})
        snapshot.live_marks = cuda.mark({payloads[index].device for index in snapshot.live_bytes})

        sizes = {
            index: records[index].nbytes - splits[index] for index in wanted if splits[index] < records[index].nbytes
        }
        unpinned = {index for index in sizes if not getattr(payloads[index], "pinned_transfer", True)}
        free = self._arena_view(
            sum(padded(nbytes) for index, nbytes in sizes.items() if index not in unpinned),
            {payloads[index].device for index in sizes if index not in unpinned},
        )
        copies = []
        for index, nbytes in sizes.items():
            if index in unpinned:
                out = memoryview(bytearray(nbytes))
            else:
                out, free = free[:nbytes], free[padded(nbytes) :]
            copies.append(Copy(index, payloads[index], splits[index], out))
            payloads[index] = _StagedPayload(payloads[index] if splits[index] else None, splits[index], out)
        return copies

    def _room(self, needed: int) -> int:
        held = len(self._arena.view) if self._arena else 0
        if self._max_bytes is not None:
            room = self._max_bytes
        else:
            room = held if needed <= held else max(held, held // 2 + memory.share_of_available_bytes())
        return room // memory.ALIGNMENT * memory.ALIGNMENT

    def _arena_view(self, nbytes: int, devices: set[torch.device]) -> memoryview:
        if self._arena is None or len(self._arena.view) < nbytes:
            self._arena = None  # first, so that the two never exist together
            self._arena = cuda.HostBuffer(nbytes)
        self._arena.pin_for(devices)
        return self._arena.view

    def _defer_overlapped(
        self, copies: list[Copy], contents: Contents, snapshot: Snapshot
    ) -> tuple[list[Copy], list[Copy]]:
        owned, now, deferred, watched = tensors_by_storage(self.overlapped), [], [], []
        for copy in copies:
            source, owners = copy.source, None
            if owned and isinstance(source, TensorPayload):
                worthwhile = source.tensor.is_cuda or (source.tensor.is_cpu and len(copy.out) >= _DEFER_FROM_BYTES)
                owners = owned.get(storage_key(source.tensor)) if worthwhile else None
            if owners:
                deferred.append(copy)
                watched += [(contents.manifest.records[copy.record].path, tensor) for tensor in owners]
            else:
                now.append(copy)
        if deferred:
            snapshot.fence = raise_fence(watched)
        return now, deferred

    def _snapshot_on_device(self, copies: list[Copy]) -> tuple[list[Copy], list[Copy]]:
        """Copy what fits into spare device memory. Gives the other copies, and those that drain the snapshots."""
        taken: set[int] = set()
        drains: list[Copy] = []
        for device in {copy.source.device for copy in copies}:
            spare, nbytes, chosen = cuda.spare_bytes(device, self._snapshot_bytes.get(device, 0)), 0, []
            for copy in copies:
                source, size = copy.source, padded(len(copy.out))
                eligible = isinstance(source, TensorPayload) and source.pinned_transfer and source.device == device
                if eligible and nbytes + size <= spare:
                    chosen.append(copy)
                    nbytes += size
            with suppress(torch.OutOfMemoryError):  # then they go through the host like the rest
                if chosen:
                    drains += copy_on_device(chosen, device)
                    taken.update(copy.record for copy in chosen)
                    self._snapshot_bytes[device] = nbytes
        return [copy for copy in copies if copy.record not in taken], drains

    def _start_copier(self, deferred: list[Copy], snapshot: Snapshot) -> None:
        marks = snapshot.staged_marks

        def copy_later() -> None:
            try:
                with self._streams.after(marks):
                    copy_now(deferred)
                    snapshot.open_fence(cuda.mark(marks))
            except BaseException as error:
                snapshot.copier_error = error
            finally:
                deferred.clear()  # gives the device memory back
                snapshot.open_fence({})

        copier = threading.Thread(target=copy_later, name="h5ckpt-copy", daemon=True)
        try:
            copier.start()
        except RuntimeError:  # out of threads, or the interpreter is exiting
            copy_later()
        else:
            snapshot.copier = copier
