"""The copy of a state into staging memory, and how far it has got."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from h5ckpt._errors import CheckpointError, listed
from h5ckpt._runtime import forks, signals, system
from h5ckpt._runtime.memory import SMALL_COPY_BYTES, memmove_with_gil, padded, view_at
from h5ckpt._runtime.patches import Patch
from h5ckpt._runtime.signals import Latch
from h5ckpt._runtime.threads import batches, run_parallel
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.payloads import Form, TensorPayload
from h5ckpt._tensors.raw import FUSED_DTYPES, is_ordinary, storage_key
from h5ckpt._tree.datasets import Payload

# Lets an optimizer's tensors be copied during the next forward and backward pass.


_fences: list["Fence"] = []
forks.in_child(_fences.clear)
_hooks: list[object] = []


class Fence:
    """Stands between the deferred copies of one save and whatever would write or free their sources."""

    def __init__(self, watched: list[tuple[str, torch.Tensor]], storages: set[int]) -> None:
        self.is_awaited = False
        self.on_unwatched: Callable[[], None] = lambda: None
        self._watched = [(path, tensor, private.version(tensor)) for path, tensor in watched]
        self._storages = storages
        self._written: list[str] = []
        self._lock = threading.Lock()
        self._enqueued, self._copied = Latch(), Latch()
        self._marks: devices.Marks = {}
        if not _hooks:
            _install_hooks()
        _fences.append(self)

    @property
    def sources_unmodified(self) -> bool:
        return not self._watched and not self._written

    def note_enqueued(self, marks: devices.Marks) -> None:
        self._marks = marks
        self._enqueued.set()

    def note_copied(self) -> None:
        self.note_enqueued({})
        self._copied.set()
        self._retire_if_done()

    def hold_back(self) -> None:
        """Have later writes wait for the copies. On a GPU it is the stream that waits, not the caller."""
        self.is_awaited = True
        self._enqueued.wait()
        if devices.is_capturing(marks := self._marks):  # a graph cannot wait for work outside it
            self._copied.wait()
        else:
            devices.wait_on_device(marks)

    def cross(self) -> None:
        """Called before any optimizer writes."""
        self.hold_back()
        self.stop_watching()

    def guard(self, storage: torch.UntypedStorage) -> None:
        if private.storage_identity(storage) in self._storages:
            self.is_awaited = True
            self._copied.wait()
            self.stop_watching()

    def stop_watching(self) -> None:
        if self._watched:
            with signals.held(), self._lock:
                self._written += [path for path, tensor, seen in self._watched if private.version(tensor) != seen]
                self._watched = []
                self._retire_if_done()
                self.on_unwatched()

    def _retire_if_done(self) -> None:
        if self._copied.is_set and not self._watched:
            with suppress(ValueError):
                _fences.remove(self)

    def check(self, file: str) -> None:
        """Called just before the commit."""
        self.stop_watching()
        if self._written:
            raise CheckpointError(
                f"{file} was not saved: {listed(list(dict.fromkeys(self._written)))} changed between async_save and "
                "the optimizer's next step, so the file could have mixed two states. "
                "Do not use overlap_with for an optimizer whose tensors are written elsewhere."
            )


def _install_hooks() -> None:

    @private.never_compiled  # a compiled step would take our locks and waits for its own code
    def cross_fences() -> None:
        for fence in _fences[:]:
            fence.cross()

    def before_step(*_: object) -> None:
        if _fences:
            cross_fences()

    def resize_after_copies(resize: Callable[..., object], storage: torch.UntypedStorage, size: int) -> object:
        for fence in _fences[:]:
            fence.guard(storage)
        return resize(storage, size)

    def replay_after_copies(replay: Callable[..., None], graph: object) -> None:
        for fence in _fences[:]:
            fence.hold_back()
        replay(graph)

    # For every optimizer: another may share the parameters, and a fused step leaves no trace in their versions.
    _hooks.append(register_optimizer_step_pre_hook(before_step))
    # Offloading wrappers free a storage by resizing it, which would pull the memory from under a copy.
    Patch(torch.UntypedStorage, "resize_", resize_after_copies)
    # A graph may hold an optimizer's step, which then runs no hook and changes no version.
    devices.around_graph_replays(replay_after_copies)


def tensors_by_storage(optimizers: Iterable[torch.optim.Optimizer]) -> dict[int, list[torch.Tensor]]:
    """Return the tensors that only the steps of these optimizers should write."""
    found: dict[int, list[torch.Tensor]] = {}
    for optimizer in optimizers:
        owned = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        owned += [value for entry in optimizer.state.values() if isinstance(entry, dict) for value in entry.values()]
        for tensor in owned:
            local = private.local_tensor(tensor)
            if is_ordinary(local) and not local.is_inference():  # those have no version counter
                found.setdefault(storage_key(local), []).append(tensor)
    return found


# How far one save has got with the caller's state, as its caller, its copier and its writer see it.


class Capture:
    def __init__(self) -> None:
        self.is_started = False
        self.copied = Latch()  # every copy into staging memory has run, or never will
        self.caller_free = Latch()  # the caller may change its state
        self.released = Latch()  # staging memory will not be read again
        self.caller_freed_at = 0.0
        self.copy_error: BaseException | None = None
        self.fence: Fence | None = None
        self._on_staging_complete: Callable[[], None] | None = None

    def free_caller(self) -> None:
        if not self.caller_free.is_set:
            self.caller_freed_at = time.perf_counter()
            self.caller_free.set()

    def note_copied(self) -> None:
        if self.fence is not None:
            self.fence.note_copied()
        self.copied.set()
        self._tell_if_complete()

    def wait_until_copied(self) -> None:
        self.copied.wait(interruptible=False)
        if self.copy_error is not None:
            raise self.copy_error

    def on_staging_complete(self, tell: Callable[[], None]) -> None:
        """Call `tell`, perhaps twice, once the staged bytes are known to be the state at the call."""
        self._on_staging_complete = tell
        if self.fence is not None:
            self.fence.on_unwatched = self._tell_if_complete
        self._tell_if_complete()

    def _tell_if_complete(self) -> None:
        tell, is_copied = self._on_staging_complete, self.copied.is_set and self.copy_error is None
        if tell and is_copied and (self.fence is None or self.fence.sources_unmodified):
            tell()

    def release(self) -> None:
        if not self.is_started:
            self.note_copied()
        self.copied.wait(interruptible=False)
        self.free_caller()
        self.released.set()


# Copies into staging memory: in the call, or behind it, or by way of a snapshot on the device.


_HOST_BATCH_BYTES = 16 << 20
# A GPU has one queue of copies to the host, so `loss.item()` waits for whatever is in it.
DRAIN_BYTES = 32 << 20
# A stream holds about a thousand commands, and a caller that enqueues more has to wait.
_MOST_DRAIN_PIECES = 128


class Slot:
    """The place in staging memory of a record's bytes from `start` on. It lasts while a run's structure does."""

    __slots__ = ("_as_tensor", "address", "form", "nbytes", "record", "start")

    def __init__(self, record: int, form: Form | None, start: int, address: int, nbytes: int) -> None:
        self.record, self.form, self.start, self.address, self.nbytes = record, form, start, address, nbytes
        self._as_tensor: torch.Tensor | None = None

    @property
    def takes_whole_tensor(self) -> bool:
        form = self.form
        is_whole = form is not None and form.is_verbatim and not self.start and form.dtype in FUSED_DTYPES
        return is_whole and self.nbytes <= private.MAX_FUSED_ELEMENTS * form.dtype.itemsize  # type: ignore[union-attr]

    def shaped_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._as_tensor is None:
            self._as_tensor = torch.frombuffer(view_at(self.address, self.nbytes), dtype=tensor.dtype).view(
                tensor.shape
            )
        return self._as_tensor


# A record, the first of its bytes to copy, the address that they go to, and how many there are.
Move = tuple[int, int, int, int]


def _moves(slots: list[Slot], most_bytes: int) -> Iterator[tuple[int, Move]]:
    for slot in slots:
        for at in range(0, slot.nbytes, most_bytes):
            nbytes = min(most_bytes, slot.nbytes - at)
            yield nbytes, (slot.record, slot.start + at, slot.address + at, nbytes)


def _move(payloads: Mapping[int, Payload], moves: list[Move]) -> None:
    for record, start, address, nbytes in moves:
        if source := payloads[record].address:
            (memmove_with_gil if nbytes < SMALL_COPY_BYTES else ctypes.memmove)(address, source + start, nbytes)
        else:
            payloads[record].fill(start, view_at(address, nbytes))


def host_batches(slots: list[Slot]) -> list[list[Move]]:
    return list(batches(_moves(slots, _HOST_BATCH_BYTES), _HOST_BATCH_BYTES))


def copy_from_host(moves: list[list[Move]], payloads: Mapping[int, Payload]) -> None:
    run_parallel(functools.partial(_move, payloads), moves, min(16, system.usable_cores()))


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


class SnapshotLayout:
    """Where some tensors go in a snapshot on their device, and the copies to and from it. It serves save after save.

    Its views own no memory, as training must be able to take that back between saves. They hold for as long as the
    allocator lends the same address.
    """

    def __init__(self, slots: list[Slot], device: torch.device) -> None:
        self.slots, self.device = slots, device
        *starts, self.nbytes = accumulate((padded(slot.nbytes) for slot in slots), initial=0)
        self.starts = {slot.record: start for slot, start in zip(slots, starts, strict=True)}
        self._address = 0
        self._fused: dict[torch.dtype, tuple[list[int], list[torch.Tensor]]] = {}  # records and their targets
        self._others: list[tuple[Slot, torch.Tensor]] = []
        self._drains: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []  # the targets and sources of each piece

    def take(self, payloads: Mapping[int, TensorPayload]) -> "Snapshot":
        """Copy the tensors within their device's memory."""
        with torch.inference_mode(), devices.spare_memory.borrow(self.nbytes, self.device) as memory:
            if memory.data_ptr() != self._address:
                self._make_views(private.unowned(memory), payloads)
            for slot, target in self._others:
                payloads[slot.record].fill_tensor(slot.start, target)
            for dtype, (records, targets) in self._fused.items():
                sources, passes_for = [payloads[record].tensor for record in records], FUSED_DTYPES[dtype]
                private.copy_each(targets, sources if passes_for is dtype else [t.view(passes_for) for t in sources])
        return Snapshot(memory, self)

    def _make_views(self, memory: torch.Tensor, payloads: Mapping[int, TensorPayload]) -> None:
        self._address, self._fused, self._others, self._drains = 0, {}, [], []
        typed = {dtype: memory.view(passes_for) for dtype, passes_for in FUSED_DTYPES.items()}
        for slot in self.slots:
            tensor, start = payloads[slot.record].tensor, self.starts[slot.record]
            if slot.takes_whole_tensor:
                records, targets = self._fused.setdefault(dtype := tensor.dtype, ([], []))
                records.append(slot.record)
                targets.append(typed[dtype].as_strided(tensor.shape, tensor.stride(), start // dtype.itemsize))
            else:
                self._others.append((slot, memory[start : start + slot.nbytes]))
        self._address, self._memory = memory.data_ptr(), memory

    def drains(self) -> list[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        if not self._drains:
            # Neighbours in staging memory are neighbours in the snapshot, and drain together.
            runs: list[Slot] = []
            for slot in self.slots:
                start = self.starts[slot.record]
                if runs and slot.address - start == runs[-1].address - runs[-1].start:
                    runs[-1].nbytes = start + slot.nbytes - runs[-1].start
                else:
                    runs.append(Slot(0, None, start, slot.address, slot.nbytes))
            piece_bytes = max(DRAIN_BYTES, self.nbytes // _MOST_DRAIN_PIECES)
            self._drains = [
                (
                    [torch.frombuffer(view_at(address, nbytes), dtype=torch.uint8) for *_, address, nbytes in piece],
                    [self._memory[start : start + nbytes] for _, start, _, nbytes in piece],
                )
                for piece in batches(_moves(runs, piece_bytes), piece_bytes)
            ]
        return self._drains


class Snapshot(NamedTuple):
    memory: torch.Tensor
    layout: SnapshotLayout


def drain(snapshot: Snapshot) -> None:
    """Enqueue all of a snapshot's copies to the host on its own stream, so that its memory can be dropped at once."""
    memory, spare = snapshot.memory, devices.spare_memory
    spare.follow_current_streams([memory.device])  # training waits for the copies on those, so they go first
    with torch.inference_mode(), spare.streams.as_current([memory.device]):
        copied_byte = memory[:1]
        for targets, sources in snapshot.layout.drains():
            private.copy_each(targets, sources)
            copied_byte.bitwise_not_()  # while the next piece waits for a kernel, other streams' copies get a turn


def load_kernels(device: torch.device) -> None:
    """CUDA loads a kernel at its first launch, which would otherwise fall in the first save."""
    with torch.inference_mode(), devices.spare_memory.streams.as_current([device]), suppress(torch.OutOfMemoryError):
        for dtype in set(FUSED_DTYPES.values()):
            target, source = (torch.zeros(2, dtype=dtype, device=device) for _ in range(2))
            private.copy_each([target], [source])
        target.view(torch.uint8).bitwise_not_()


def copy_deferred(
    slots: list[Slot], payloads: Mapping[int, Payload], marks: devices.Marks, streams: devices.SideStreams, fence: Fence
) -> None:
    """Copy the tensors that `fence` guards, a piece at a time unless an optimizer is waiting for them."""
    copy_from_host(host_batches([slot for slot in slots if not payloads[slot.record].is_on_device(0)]), payloads)
    on_devices = [slot for slot in slots if payloads[slot.record].is_on_device(0)]
    pieces = list(batches(_moves(on_devices, DRAIN_BYTES), DRAIN_BYTES))
    with streams.after(marks):
        for piece in pieces:
            _move(payloads, piece)
            if piece is not pieces[-1] and not fence.is_awaited:
                devices.wait_on_host(devices.mark(marks))
        fence.note_enqueued(devices.mark(marks))
