"""Captures the state at the time of the call, so that training can go on while it is written."""

import threading
import weakref
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from h5ckpt._format.records import Record
from h5ckpt._ranks import guess_local_ranks
from h5ckpt._runtime import memory
from h5ckpt._runtime.memory import padded
from h5ckpt._runtime.threads import start_thread
from h5ckpt._save import copying
from h5ckpt._save.arena import Arena, with_headroom
from h5ckpt._save.capture import Capture
from h5ckpt._save.copying import Move, Slot, Snapshot, SnapshotLayout
from h5ckpt._save.overlap import Fence, tensors_by_storage
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.payloads import Form, TensorPayload, tensor_payload
from h5ckpt._tree.payloads import MemoryPayload, PartlyStaged, Payload
from h5ckpt._write.saves import Plans

# How much of a device's spare memory each kind of staging takes for a snapshot. Others may share the card.
SHARE_OF_SPARE_MEMORY = {"auto": 0.5, "pinned": 0.0, "device": 1.0}
# Step counters and the like are not worth a fence.
_DEFER_FROM_BYTES = 1 << 12

# The snapshots of all savers that wait for the disk. Their memory counts as spare, but training cannot take it back.
_kept: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_keeping = threading.Lock()


@dataclass
class Arrangement:
    """Where each record goes in staging memory. It serves again while only values change."""

    records: list[Record]
    forms: dict[int, Form | None]  # of each record whose payload could change after the call
    is_shared: bool
    structure_id: object = field(default_factory=object)  # for caches that must not keep the memory alive
    live_bytes: dict[int, int] = field(default_factory=dict)  # of the start of each record that does not fit
    staged: dict[int, Payload] = field(default_factory=dict)
    from_host: list[Slot] = field(default_factory=list)
    from_devices: list[Slot] = field(default_factory=list)
    devices: set[torch.device] = field(default_factory=set)
    # The copies of the last save, with the slots that they were made for.
    host_moves: tuple[list[Slot], list[list[Move]]] = field(default_factory=lambda: ([], []))
    snapshots: dict[torch.device, SnapshotLayout] = field(default_factory=dict)


def devices_of(payloads: dict[int, Payload]) -> set[torch.device]:
    return {payload.form.device for payload in payloads.values() if isinstance(payload, TensorPayload)}


def _kept_bytes(device: torch.device) -> int:
    return sum(storage.nbytes() for storage in _kept if storage.device == device)


class Stager:
    """Owns the staging memory, which one save uses at a time."""

    def __init__(self, staging: str, max_bytes: int | None) -> None:
        self.overlapped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._staging, self._max_bytes = staging, max_bytes
        self._arenas: dict[bool, Arena] = {}  # by whether they may be pinned
        self._arrangement: Arrangement | None = None
        self._streams = devices.SideStreams()
        self._user: Capture | None = None
        self._taking = threading.Lock()

    def take(self, capture: Capture, patience: float | None = None) -> bool:
        """Wait for the memory, which is then in use until `capture.release`. Call with signals held."""
        while True:
            with self._taking:
                user = self._user
                if user is None or user.released.is_set:
                    self._user = capture
                    return True
            if not user.released.wait(patience):
                return False

    def reserve(self, nbytes: int, shared: bool, used: set[torch.device]) -> None:
        """Allocate, touch and pin the memory for a save of this size. Call once the memory is taken."""
        most_bytes, with_streams = self._room(nbytes), list(filter(devices.has_streams, used))
        if nbytes := min(nbytes, most_bytes):
            self._arena(True, nbytes, most_bytes, shared, next(iter(with_streams), None)).touch()
        for device in with_streams if SHARE_OF_SPARE_MEMORY[self._staging] else ():
            copying.load_kernels(device)

    def _arena(self, key: bool, nbytes: int, most_bytes: int, shared: bool, pinned_for: torch.device | None) -> Arena:
        if key not in self._arenas or not self._arenas[key].serves(nbytes, shared, pinned_for):
            self._arrangement = None  # it holds the arenas, and two sets of those must never exist together
            self._arenas.pop(key, None)
            self._arenas[key] = Arena(with_headroom(nbytes, most_bytes), shared, pinned_for)
        return self._arenas[key]

    def drop_memory(self) -> None:
        """It stays with whoever still uses it."""
        self._arenas, self._arrangement = {}, None

    def give_up_on_user(self) -> None:
        """Leave the memory to a user that may never release it."""
        self.drop_memory()
        self._user = None

    def keep_on_devices(self, plans: Plans, tensors: dict[int, TensorPayload], leave_bytes: int) -> dict[int, int]:
        """Swap the payloads that fit a snapshot for their parts of it. Gives the sizes of the rest, which stay live.

        Args:
            leave_bytes: What the writer may yet allocate on each device.
        """
        records = plans.records()
        slots = [Slot(index, payload.form, 0, 0, records[index].nbytes) for index, payload in tensors.items()]
        if self._staging == "device":  # "auto" takes no memory that training could not take back
            with _keeping:
                spare = {
                    device: devices.spare_memory.on(device) - _kept_bytes(device) - leave_bytes
                    for device in {payload.form.device for payload in tensors.values()}
                }
                slots, snapshots = self._snapshot(slots, tensors, spare, {})
                _kept.update(snapshot.memory.untyped_storage() for snapshot in snapshots.values())
            for whole, layout in snapshots.values():
                starts = layout.starts
                parts = ((index, whole[start : start + records[index].nbytes]) for index, start in starts.items())
                plans.swap_payloads({index: tensor_payload(part, torch.uint8) for index, part in parts})
        return {slot.record: slot.nbytes for slot in slots}

    def arrange(
        self, plans: Plans, *, shared: bool, left_out: Container[int] = ()
    ) -> tuple[Arrangement, dict[int, Payload]]:
        """Swap the payloads for ones in staging memory. Gives the arguments for `copy`, which fills those."""
        sources = plans.payloads()
        arrangement = self._arrangement_for(plans, sources, shared, left_out)
        devices.refuse_capture(arrangement.devices)
        # Frozen tensors that were skipped are live too.
        has_others = len(sources) > len(arrangement.forms)
        unstaged = [*arrangement.live_bytes, *(sources.keys() - arrangement.forms.keys() if has_others else ())]
        buffers = devices.buffer_pool_for(devices_of({index: sources[index] for index in unstaged}))
        for plan in plans:
            plan.device_buffers = buffers
        partly = {
            index: PartlyStaged(sources[index], split, arrangement.staged[index])
            for index, split in arrangement.live_bytes.items()
            if index in arrangement.staged
        }
        plans.swap_payloads({**arrangement.staged, **partly} if partly else arrangement.staged)
        return arrangement, sources

    def _arrangement_for(
        self, plans: Plans, sources: dict[int, Payload], shared: bool, left_out: Container[int]
    ) -> Arrangement:
        records = plans.records()
        forms = {index: payload.form for index, payload in sources.items() if payload.mutable and index not in left_out}
        last = self._arrangement
        if last and not last.live_bytes and (last.records, last.forms, last.is_shared) == (records, forms, shared):
            return last
        self._arrangement = last = None
        arrangement = Arrangement(records, forms, shared)
        wanted = [index for index in plans.writing_order() if index in forms and records[index].nbytes]
        most_bytes = room = self._room(sum(padded(records[index].nbytes) for index in wanted))
        # Stage the end of the save, as much as fits. The writer starts at the other end, so it catches up soonest.
        for index in reversed(wanted):
            split = min(records[index].nbytes, max(0, padded(records[index].nbytes) - room))
            room -= padded(records[index].nbytes - split)
            if split:
                arrangement.live_bytes[index] = split
        for pinned in (True, False):
            chosen = [index for index in wanted if pinned == getattr(forms[index], "pinned_transfer", True)]
            # Step counters on the host would break a snapshot's drain into many small copies.
            chosen.sort(key=lambda index: not getattr(forms[index], "is_on_host", True))
            self._give_slots(arrangement, chosen, pinned, most_bytes if pinned else 0)
        self._arrangement = arrangement
        return arrangement

    def _room(self, needed: int) -> int:
        held = sum(len(arena.view) for arena in self._arenas.values())
        if self._max_bytes is not None:
            room = self._max_bytes
        elif needed <= held:
            room = held
        else:
            room = max(held, held // 2 + memory.share_of_available_bytes(guess_local_ranks()))
        return room // memory.ALIGNMENT * memory.ALIGNMENT

    def _give_slots(self, arrangement: Arrangement, indices: list[int], pinned: bool, most_bytes: int) -> None:
        sizes = {index: arrangement.records[index].nbytes - arrangement.live_bytes.get(index, 0) for index in indices}
        sizes = {index: nbytes for index, nbytes in sizes.items() if nbytes}
        if not sizes:
            return
        used = {form.device for index in sizes if (form := arrangement.forms[index]) and not form.is_on_host}
        arrangement.devices |= used
        needs = arrangement.is_shared, next(filter(devices.has_streams, used), None) if pinned else None
        nbytes = sum(map(padded, sizes.values()))
        address = self._arena(pinned, nbytes, most_bytes, *needs).address
        for index, nbytes in sizes.items():
            form = arrangement.forms[index]
            slot = Slot(index, form, arrangement.live_bytes.get(index, 0), address, nbytes)
            (arrangement.from_devices if form and not form.is_on_host else arrangement.from_host).append(slot)
            arrangement.staged[index] = MemoryPayload(address, self._arenas[pinned].view)
            address += padded(nbytes)

    def copy(self, arrangement: Arrangement, sources: dict[int, Payload], capture: Capture) -> None:
        tensors = cast(dict[int, TensorPayload], sources)
        from_host, from_devices, deferred = arrangement.from_host, arrangement.from_devices, list[Slot]()
        snapshots: dict[torch.device, Snapshot] = {}
        marks: devices.Marks = {}
        drained: devices.Marks = {}
        capture.is_started = True
        try:
            if self.overlapped and (deferred := self._defer(arrangement, tensors, capture)):
                later = set(deferred)
                from_host, from_devices = ([s for s in slots if s not in later] for slots in (from_host, from_devices))
            devices.mark(device for device in arrangement.devices if not devices.has_streams(device))
            if share := SHARE_OF_SPARE_MEMORY[self._staging]:
                spare = {device: int(share * devices.spare_memory.on(device)) for device in arrangement.devices}
                from_devices, snapshots = self._snapshot(from_devices, tensors, spare, arrangement.snapshots)
            copying.copy_from_devices(from_devices, tensors)
            for device in snapshots:
                copying.drain(snapshots[device])
            if arrangement.host_moves[0] != from_host:
                arrangement.host_moves = from_host, copying.host_batches(from_host)
            copying.copy_from_host(arrangement.host_moves[1], sources)
        except BaseException:
            deferred = []
            raise
        finally:
            try:
                marks = devices.mark(filter(devices.has_streams, arrangement.devices))
                drained = devices.spare_memory.streams.mark(snapshots)
            finally:
                snapshots.clear()  # even a traceback must not keep their memory from training
                self._finish_behind(marks, drained, deferred, [sources, self._arenas.copy()], capture)

    def _defer(self, arrangement: Arrangement, tensors: dict[int, TensorPayload], capture: Capture) -> list[Slot]:
        owned, deferred, watched, storages = tensors_by_storage(self.overlapped), [], [], set()
        for slot in (*arrangement.from_host, *arrangement.from_devices):
            form = slot.form
            if form and (slot.nbytes >= _DEFER_FROM_BYTES if form.is_on_host else devices.has_streams(form.device)):
                payload = tensors[slot.record]
                assert payload.storage is not None
                if owners := owned.get(storage := private.storage_identity(payload.storage)):
                    payload.tensor = payload.tensor.detach()  # so that `parameter.data = ...` does not reach it
                    deferred.append(slot)
                    storages.add(storage)
                    watched += [(arrangement.records[slot.record].path, tensor) for tensor in owners]
        if deferred:
            capture.fence = Fence(watched, storages)
        return deferred

    def _snapshot(
        self,
        slots: list[Slot],
        tensors: dict[int, TensorPayload],
        spare_bytes: dict[torch.device, int],
        layouts: dict[torch.device, SnapshotLayout],
    ) -> tuple[list[Slot], dict[torch.device, Snapshot]]:
        """Copy what fits into spare device memory. Gives the other slots, and the snapshots."""
        snapshots = {}
        for device, spare in spare_bytes.items():
            last = layouts.get(device)
            chosen, others = (slots, []) if last and last.slots == slots and last.nbytes <= spare else ([], [])
            for slot in () if chosen else slots:
                form, nbytes = slot.form, padded(slot.nbytes)
                if form and form.pinned_transfer and nbytes <= spare and form.device == device:
                    chosen.append(slot)
                    spare -= nbytes
                else:
                    others.append(slot)
            with suppress(torch.OutOfMemoryError):  # then they go through the host like the rest
                if chosen:
                    if last is None or last.slots != chosen:
                        layouts[device] = SnapshotLayout(chosen, device)
                    snapshots[device] = layouts[device].take(tensors)
                    slots = others
        return slots, snapshots

    def _finish_behind(
        self, marks: devices.Marks, drained: devices.Marks, deferred: list[Slot], held: list[Any], capture: Capture
    ) -> None:
        """Do the rest on a thread. The sources and the arenas are `held` until every copy has run."""

        def finish() -> None:
            try:
                if deferred:
                    assert capture.fence is not None
                    copying.copy_deferred(deferred, held[0], marks, self._streams, capture.fence)
            except BaseException as error:
                capture.copy_error = error
            try:  # even after a failure, as the copies go on
                devices.wait_on_host(marks)
                devices.wait_on_host(drained)
            except BaseException as error:
                capture.copy_error = capture.copy_error or error
            finally:
                for part in (held, marks, drained):
                    part.clear()
                capture.note_copied()

        if not (marks or deferred) or not start_thread(finish, "h5ckpt-copy"):
            finish()
