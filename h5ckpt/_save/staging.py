"""Captures the state at the time of the call, so that training can go on while it is written."""

import threading
import weakref
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch

from h5ckpt._errors import MemoryWarning, size_text, warn
from h5ckpt._format.layout import file_order
from h5ckpt._format.spec import Record
from h5ckpt._ranks import guess_local_ranks
from h5ckpt._runtime import memory
from h5ckpt._runtime.memory import address_of, padded, page_aligned, touch
from h5ckpt._runtime.threads import start_thread
from h5ckpt._save import capturing
from h5ckpt._save.capturing import Capture, Fence, Move, Slot, Snapshot, SnapshotLayout, tensors_by_storage
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.payloads import Form, TensorPayload, tensor_payload
from h5ckpt._tree.datasets import MemoryPayload, PartlyStaged, Payload
from h5ckpt._write.plan import FilePlan

# The host memory that a saver stages into, kept from one save to the next.


_LEAST_HEADROOM_BYTES = 1 << 20


class Kind(NamedTuple):
    """What is asked of staging memory. The system may grant less."""

    is_pinned: bool  # whether it is for tensors that may be
    is_shared: bool
    pinned_for: torch.device | None


class Region(NamedTuple):
    arena: "Arena"
    start: int
    nbytes: int

    def overlaps(self, other: "Region") -> bool:
        is_apart = self.start + self.nbytes <= other.start or other.start + other.nbytes <= self.start
        return self.arena is other.arena and not is_apart


class Arena:
    def __init__(self, nbytes: int, kind: Kind) -> None:
        self.kind, (_, shared, pinned_for) = kind, kind
        view = memory.allocate_shared(nbytes) if shared else None
        is_shared = view is not None
        if shared and not is_shared:
            warn(
                f"Could not get {size_text(nbytes)} of memory to share with the helper process. A thread writes these "
                "saves instead, so they end if this process is killed. Check the limits on open files and file size.",
                MemoryWarning,
            )
        self.view = page_aligned(nbytes) if view is None else view
        self.address = address_of(self.view)
        # Shared memory is kept even if it cannot be pinned, as only there does a save outlive this process.
        if pinned_for is not None and not devices.pin(self.view, self, pinned_for):
            devices.warn_unpinned(nbytes, is_shared)

    def touch(self) -> None:
        """Have the system supply the pages now. It may zero them, so no save may be using the memory."""
        touch(self.view)

    def serves(self, kind: Kind) -> bool:
        own = self.kind
        is_pinned_enough = own.pinned_for is not None or kind.pinned_for is None
        return own.is_pinned == kind.is_pinned and own.is_shared >= kind.is_shared and is_pinned_enough

    def free_region(self, nbytes: int, taken: list[Region]) -> Region | None:
        starts = sorted([0, *(region.start + region.nbytes for region in taken if region.arena is self)])
        fitting = (Region(self, start, nbytes) for start in starts if start + nbytes <= len(self.view))
        return next((region for region in fitting if not any(map(region.overlaps, taken))), None)


def with_headroom(nbytes: int, most_bytes: int) -> int:
    """Pinning is slow, so leave room for a state that grows a little, as a list of losses does."""
    return max(nbytes, min(most_bytes, nbytes + max(nbytes // 32, _LEAST_HEADROOM_BYTES)))


# How much of a device's spare memory each kind of staging takes for a snapshot. Others may share the card.
SHARE_OF_SPARE_MEMORY = {"auto": 0.5, "pinned": 0.0, "device": 1.0}
# Step counters and the like are not worth a fence.
_DEFER_FROM_BYTES = 1 << 12
# One state may be staged so many times over, as for a best, a periodic and a last checkpoint; a small one more often.
_MOST_COPIES, _ANY_COPIES_BYTES = 3, 32 << 20
_ARRANGEMENTS_KEPT = 32

# The snapshots of all savers that wait for the disk. Their memory counts as spare, but training cannot take it back.
_kept: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_keeping = threading.Lock()


class _Structure:
    """Stands for an arrangement in caches, which must not keep its memory alive."""


@dataclass(eq=False)
class Arrangement:
    """Where each record goes in staging memory. It serves again while only values change."""

    records: list[Record]
    forms: dict[int, Form | None]  # of each record whose payload could change after the call
    is_shared: bool
    structure_id: _Structure = field(default_factory=_Structure)
    regions: list[Region] = field(default_factory=list)
    user: Capture | None = None  # the last save that had it
    live_bytes: dict[int, int] = field(default_factory=dict)  # of the start of each record that does not fit
    staged: dict[int, Payload] = field(default_factory=dict)
    from_host: list[Slot] = field(default_factory=list)
    from_devices: list[Slot] = field(default_factory=list)
    devices: set[torch.device] = field(default_factory=set)
    # The copies of the last save, with the slots that they were made for.
    host_moves: tuple[list[Slot], list[list[Move]]] = field(default_factory=lambda: ([], []))
    snapshots: dict[torch.device, SnapshotLayout] = field(default_factory=dict)

    @property
    def is_in_use(self) -> bool:
        return self.user is not None and not self.user.released.is_set

    def can_serve_beside(self, taken: list[Region]) -> bool:
        return not self.live_bytes and not any(own.overlaps(other) for own in self.regions for other in taken)


def devices_of(payloads: dict[int, Payload]) -> set[torch.device]:
    return {payload.form.device for payload in payloads.values() if isinstance(payload, TensorPayload)}


def _kept_bytes(device: torch.device) -> int:
    return sum(storage.nbytes() for storage in _kept if storage.device == device)


class Stager:
    """Owns the staging memory, which saves share while they fit."""

    def __init__(self, staging: str, max_bytes: int | None) -> None:
        self.overlapped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._staging, self._max_bytes = staging, max_bytes
        self._arenas: list[Arena] = []
        self._arrangements: list[Arrangement] = []  # the latest last
        self._streams = devices.SideStreams()
        self._arranging = threading.Lock()

    def reserve(self, nbytes: int, shared: bool, used: set[torch.device]) -> None:
        """Allocate, touch and pin the memory for a save of this size, unless there is some already."""
        with_streams = list(filter(devices.has_streams, used))
        with self._arranging:
            if not self._arenas and (nbytes := min(nbytes, most_bytes := self._budget(nbytes))):
                kind = Kind(True, shared, next(iter(with_streams), None))
                self._arenas.append(arena := Arena(with_headroom(nbytes, most_bytes), kind))
                arena.touch()
        if SHARE_OF_SPARE_MEMORY[self._staging]:
            for device in with_streams:
                capturing.load_kernels(device)

    def drop_memory(self) -> None:
        """It stays with whoever still uses it."""
        self._arenas, self._arrangements = [], []

    def keep_on_devices(self, plan: FilePlan, tensors: dict[int, TensorPayload], leave_bytes: int) -> dict[int, int]:
        """Swap the payloads that fit a snapshot for their parts of it. Returns the sizes of the rest, which stay live.

        Args:
            leave_bytes: What the writer may yet allocate on each device.
        """
        records = plan.spec.records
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
                plan.payloads.update({index: tensor_payload(part, torch.uint8) for index, part in parts})
        return {slot.record: slot.nbytes for slot in slots}

    def arrange(
        self, plan: FilePlan, capture: Capture, *, shared: bool, left_out: Container[int] = ()
    ) -> tuple[Arrangement, dict[int, Payload]]:
        """Swap the payloads for ones in staging memory, which is in use until `capture.release`.

        Waits while earlier saves leave no room. Call with signals held. Returns the arguments for `copy`.
        """
        sources = plan.payloads.copy()
        forms = {index: payload.form for index, payload in sources.items() if payload.mutable and index not in left_out}
        while True:
            with self._arranging:
                users = [found.user for found in self._arrangements if found.user and found.is_in_use]
                if (arrangement := self._find_room(Arrangement(plan.spec.records, forms, shared))) is not None:
                    arrangement.user = capture
                    break
            users[0].released.wait()
        devices.refuse_capture(arrangement.devices)
        # Frozen tensors that were skipped are live too.
        unstaged = [*arrangement.live_bytes, *(sources.keys() - forms.keys() if len(sources) > len(forms) else ())]
        plan.device_buffers = devices.buffer_pool_for(devices_of({index: sources[index] for index in unstaged}))
        plan.payloads.update(arrangement.staged)
        for index in arrangement.live_bytes.keys() & arrangement.staged.keys():
            plan.payloads[index] = PartlyStaged(
                sources[index], arrangement.live_bytes[index], arrangement.staged[index]
            )
        return arrangement, sources

    def _find_room(self, wanted: Arrangement) -> Arrangement | None:
        """Return an earlier arrangement of this structure, or else `wanted`. None means that it must wait."""
        in_use = [found for found in self._arrangements if found.is_in_use]
        taken = [region for found in in_use for region in found.regions]
        structure = wanted.records, wanted.forms, wanted.is_shared
        alike = [found for found in self._arrangements if (found.records, found.forms, found.is_shared) == structure]
        if free := [found for found in alike if found not in in_use and found.can_serve_beside(taken)]:
            self._arrangements.append(self._arrangements.pop(self._arrangements.index(free[-1])))
            return free[-1]
        records = wanted.records
        order = [index for index in file_order(records) if index in wanted.forms and records[index].nbytes]
        needed = sum(padded(records[index].nbytes) for index in order)
        copies = 1 + sum(found in in_use for found in alike)
        # More than this would only mean that the disk cannot keep up.
        if self._max_bytes is None and copies > _MOST_COPIES and copies * needed > _ANY_COPIES_BYTES:
            return None
        del alike  # they must not keep an arena alive that is about to be replaced
        room = self._budget(needed + sum(region.nbytes for region in taken))
        # Stage the end of the save, as much as fits. The writer starts at the other end, so it catches up soonest.
        for index in reversed(order):
            split = min(records[index].nbytes, max(0, padded(records[index].nbytes) - room))
            room -= padded(records[index].nbytes - split)
            if split:
                wanted.live_bytes[index] = split
        if taken and wanted.live_bytes:
            return None
        for is_pinned in (True, False):
            chosen = [index for index in order if is_pinned == getattr(wanted.forms[index], "pinned_transfer", True)]
            # Step counters on the host would break a snapshot's drain into many small copies.
            chosen.sort(key=lambda index: not getattr(wanted.forms[index], "is_on_host", True))
            if not self._give_slots(wanted, chosen, is_pinned, taken):
                return None
        idle = [found for found in self._arrangements if found not in in_use]
        self._arrangements = [found for found in self._arrangements if found not in idle[:-_ARRANGEMENTS_KEPT]]
        self._arrangements.append(wanted)
        return wanted

    def _budget(self, needed: int) -> int:
        held = sum(len(arena.view) for arena in self._arenas)
        if self._max_bytes is not None:
            room = self._max_bytes
        elif needed <= held:
            room = held
        else:
            room = max(held, held // 2 + memory.share_of_available_bytes(guess_local_ranks()))
        return room // memory.ALIGNMENT * memory.ALIGNMENT

    def _give_slots(self, arrangement: Arrangement, indices: list[int], is_pinned: bool, taken: list[Region]) -> bool:
        sizes = {index: arrangement.records[index].nbytes - arrangement.live_bytes.get(index, 0) for index in indices}
        sizes = {index: nbytes for index, nbytes in sizes.items() if nbytes}
        if not sizes:
            return True
        used = {form.device for index in sizes if (form := arrangement.forms[index]) and not form.is_on_host}
        arrangement.devices |= used
        pinned_for = next(filter(devices.has_streams, used), None) if is_pinned else None
        kind, nbytes = Kind(is_pinned, arrangement.is_shared, pinned_for), sum(map(padded, sizes.values()))
        if (region := self._region(nbytes, kind, taken, arrangement.regions)) is None:
            return False
        arrangement.regions.append(region)
        address = region.arena.address + region.start
        for index, nbytes in sizes.items():
            form = arrangement.forms[index]
            slot = Slot(index, form, arrangement.live_bytes.get(index, 0), address, nbytes)
            (arrangement.from_devices if form and not form.is_on_host else arrangement.from_host).append(slot)
            arrangement.staged[index] = MemoryPayload(address, region.arena.view)
            address += padded(nbytes)
        return True

    def _region(self, nbytes: int, kind: Kind, taken: list[Region], own: list[Region]) -> Region | None:
        regions = (arena.free_region(nbytes, taken) for arena in self._arenas if arena.serves(kind))
        if (region := next(filter(None, regions), None)) is not None:
            return region
        # Idle arenas are too small, and go first, so that two sets never exist together.
        kept = {region.arena for region in (*taken, *own)}
        self._arenas = [arena for arena in self._arenas if arena in kept or arena.kind.is_pinned != kind.is_pinned]
        self._arrangements = [
            found for found in self._arrangements if all(region.arena in self._arenas for region in found.regions)
        ]
        held = sum(len(arena.view) for arena in kept)
        if (room := self._budget(held + nbytes) - held) < nbytes and taken:
            return None
        self._arenas.append(arena := Arena(with_headroom(nbytes, room if kind.is_pinned else 0), kind))
        return Region(arena, 0, nbytes)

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
            capturing.copy_from_devices(from_devices, tensors)
            for device in snapshots:
                capturing.drain(snapshots[device])
            if arrangement.host_moves[0] != from_host:
                arrangement.host_moves = from_host, capturing.host_batches(from_host)
            capturing.copy_from_host(arrangement.host_moves[1], sources)
        except BaseException:
            deferred = []
            raise
        finally:
            try:
                marks = devices.mark(filter(devices.has_streams, arrangement.devices))
                drained = devices.spare_memory.streams.mark(snapshots)
            finally:
                snapshots.clear()  # even a traceback must not keep their memory from training
                self._finish_behind(marks, drained, deferred, [sources, arrangement.regions], capture)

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
        """Copy what fits into spare device memory. Returns the other slots, and the snapshots."""
        snapshots = {}
        for device, spare in spare_bytes.items():
            last = layouts.get(device)
            chosen, others = (slots, []) if last and last.slots == slots and last.nbytes <= spare else ([], [])
            if not chosen:
                for slot in slots:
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
                    capturing.copy_deferred(deferred, held[0], marks, self._streams, capture.fence)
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
