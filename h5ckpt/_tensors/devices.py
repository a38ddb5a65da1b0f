"""All that the package knows of accelerators. With none involved, each function here does nothing.

CUDA devices have streams: their copies are enqueued, ordered by events, and made from any thread. Every other
accelerator, such as MPS or XPU, is synchronized first, and then copied from one thread at a time with blocking calls.
"""

import ctypes
import os
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from h5ckpt._errors import CheckpointError, MemoryWarning, size_text, warn
from h5ckpt._runtime import forks
from h5ckpt._runtime.memory import Buffer, BufferPool, address_of, touch
from h5ckpt._runtime.patches import Patch
from h5ckpt._tensors import private

_WITH_STREAMS = ("cuda",)
_ON_HOST = ("cpu", "meta")
_REGISTER_PORTABLE = 1
_CAPTURE_MODE_RELAXED = 2
# torch hands out the same 32 streams of each priority in turn, so one of ours could be the one that captures a graph.
# Programs use the priorities 0 and -1, and NCCL uses 0 or the highest.
_STREAM_PRIORITY = -2
# The share of a device's memory that is left for NCCL and others, which cannot make torch's allocator give any back.
_SHARE_FOR_OTHERS = 0.05
MOST_PINNED_BUFFER_BYTES = 256 << 20  # for all the threads of a load, and kept for the next


def is_accelerator(device: torch.device) -> bool:
    return device.type not in _ON_HOST


def has_streams(device: torch.device) -> bool:
    """Return whether copies to and from this device are asynchronous."""
    return device.type in _WITH_STREAMS


def is_present(device: torch.device) -> bool:
    return not is_accelerator(device) or torch.get_device_module(device.type).is_available()


def count() -> int:
    return torch.cuda.device_count()


class Mark:
    """A point in the work of a device's current stream.

    It stands in for its event wherever a weak reference is needed. Some builds of torch never clear those to an event
    (pytorch/pytorch#183403).
    """

    def __init__(self, device: torch.device) -> None:
        self.event = torch.cuda.Event(blocking=True)  # waiting must not spin on a core that training needs
        forks.leak_in_child(self)
        self.event.record(torch.cuda.current_stream(device))


Marks = dict[torch.device, Mark]


def mark(devices: Iterable[torch.device]) -> Marks:
    """Mark all that has been enqueued so far on each device's current stream. Those without streams finish it."""
    marks = {}
    for device in set(devices):
        if has_streams(device):
            marks[device] = Mark(device)
        elif is_accelerator(device):
            _synchronize(device)
    return marks


def _synchronize(device: torch.device) -> None:
    module = getattr(torch, device.type, None)
    if hasattr(module, "synchronize"):  # XLA has none, and its copies wait by themselves
        module.synchronize(*([] if device.type == "mps" else [device]))  # type: ignore[union-attr]


def is_capturing(devices: Iterable[torch.device]) -> bool:
    """Return whether this thread's work for any of the devices goes into a CUDA graph, instead of being done."""
    for device in filter(has_streams, devices):
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return True
    return False


def refuse_capture(devices: Iterable[torch.device]) -> None:
    if is_capturing(devices):
        raise CheckpointError(
            "GPU tensors cannot be saved or loaded while this thread captures a CUDA graph, as the copies would be "
            "recorded and not run. Make the call before or after the capture."
        )


def around_graph_replays(around: Callable[..., None]) -> None:
    Patch(torch.cuda.CUDAGraph, "replay", around)


@contextmanager
def _working_on(device: torch.device) -> Iterator[None]:
    """Make a device current, and let this thread wait and pin even while another captures a graph.

    The device comes first: a new thread is on GPU 0, where changing the capture mode would open a context.
    """
    exchange = private.cuda_runtime_function("ThreadExchangeStreamCaptureMode") or (lambda mode: 0)
    mode = ctypes.pointer(ctypes.c_int(_CAPTURE_MODE_RELAXED))
    with torch.cuda.device(device):
        exchange(mode)
        try:
            yield
        finally:
            exchange(mode)


def wait_on_host(marks: Marks) -> None:
    for device, point in marks.items():
        with _working_on(device):
            point.event.synchronize()


def wait_on_device(marks: Marks) -> None:
    """Hold back later work on the current streams, without holding back the caller."""
    for device, point in marks.items():
        torch.cuda.current_stream(device).wait_event(point.event)


class SideStreams:
    """One extra stream for each device, on which copies overlap with training."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    @contextmanager
    def as_current(self, devices: Iterable[torch.device]) -> Iterator[None]:
        with ExitStack() as stack:
            for device in filter(has_streams, devices):
                stack.enter_context(_working_on(device))  # or leaving the stream would open a context on GPU 0
                if device not in self._streams:
                    self._streams.setdefault(device, torch.cuda.Stream(device, priority=_STREAM_PRIORITY))
                stack.enter_context(torch.cuda.stream(self._streams[device]))
            yield

    def synchronize(self, devices: Iterable[torch.device]) -> None:
        """Call within `as_current`."""
        for device in devices:
            self._streams[device].synchronize()

    def mark(self, devices: Collection[torch.device]) -> Marks:
        with self.as_current(devices):
            return mark(devices)

    @contextmanager
    def after(self, marks: Marks) -> Iterator[None]:
        """Run the body's device work on the side streams, after `marks`, and wait for it on the way out."""
        with self.as_current(marks):
            wait_on_device(marks)
            try:
                yield
            finally:
                wait_on_host(mark(marks))


class _AllocatorBytes(NamedTuple):
    """The bytes that torch's allocator has taken from a device, in use or cached."""

    current: int = 0
    peak: int = 0
    freed: int = 0  # in all, so far

    @classmethod
    def on(cls, device: torch.device) -> "_AllocatorBytes":
        with suppress(RuntimeError, KeyError):  # an allocator that was plugged in keeps no count
            counts = torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]
            return cls(counts["current"], counts["peak"], counts["freed"])
        return cls()


class SpareMemory:
    """Lends device memory that training can take back at any moment.

    The memory belongs to a side stream. The borrower enqueues its last use there, and drops it at once. It is then
    in the allocator's cache, where no other stream can reuse it. An allocator that runs short waits for the device and
    empties its cache, so training is at worst delayed.
    """

    def __init__(self) -> None:
        self.streams = SideStreams()
        self._cached_bytes: Counter[torch.device] = Counter()
        self._most_cached_bytes: Counter[torch.device] = Counter()
        self._freed_before: Counter[torch.device] = Counter()

    def on(self, device: torch.device) -> int:
        """Estimate how many bytes can be borrowed without that delay."""
        if not has_streams(device):
            return 0
        reserved, (free, total) = _AllocatorBytes.on(device), torch.cuda.mem_get_info(device)
        if not 0 <= reserved.freed - self._freed_before[device] < self._cached_bytes[device]:
            self._cached_bytes[device] = 0  # the cache has been emptied
        # Training's cache shows its need after the peak is reset, and the peak does after the cache is emptied.
        needed = max(reserved.current - self._cached_bytes[device], reserved.peak - self._most_cached_bytes[device])
        within_reach = reserved.current + free - _SHARE_FOR_OTHERS * total
        # An allocator that was plugged in has no limit. Asking for it makes the device current in older versions.
        with suppress(RuntimeError), torch.cuda.device(device):
            within_reach = min(within_reach, torch.cuda.get_per_process_memory_fraction(device.index) * total)
        return max(0, int(within_reach - needed))

    @contextmanager
    def borrow(self, nbytes: int, device: torch.device) -> Iterator[torch.Tensor]:
        """Return bytes for the body to fill on the current stream. Later work on the side stream comes after that."""
        before = _AllocatorBytes.on(device) if has_streams(device) else None
        with self.streams.as_current([device]):
            borrowed = torch.empty(nbytes, dtype=torch.uint8, device=device)
            last_use = mark([device])
        if before is not None:
            after = _AllocatorBytes.on(device)
            is_emptied = after.freed != before.freed
            cached = nbytes if is_emptied else self._cached_bytes[device] + after.current - before.current
            self._cached_bytes[device], self._freed_before[device] = cached, after.freed
            self._most_cached_bytes |= self._cached_bytes
        wait_on_device(last_use)
        try:
            yield borrowed
        finally:
            self.follow_current_streams([device])

    def follow_current_streams(self, devices: Iterable[torch.device]) -> None:
        marks = mark(devices)
        with self.streams.as_current(marks):
            wait_on_device(marks)


# One for all savers, as each stream has a cache of its own.
spare_memory = SpareMemory()


def pin(view: memoryview, owner: object, device: torch.device) -> bool:
    """Register host memory with the device for as long as `owner` lives. torch's own allocator would round it up."""
    touch(view)  # or the driver would, on one thread and under its lock
    with _working_on(device):
        if int(torch.cuda.cudart().cudaHostRegister(address_of(view), len(view), _REGISTER_PORTABLE)):
            with suppress(RuntimeError):  # take CUDA's "last error", or the user's next kernel would raise it
                torch.ones(1, device=device)
            return False
    weakref.finalize(owner, _unpin, view, device, os.getpid()).atexit = False
    return True


def _unpin(view: memoryview, device: torch.device, pid: int) -> None:
    if pid == os.getpid():
        with _working_on(device):
            torch.cuda.cudart().cudaHostUnregister(address_of(view))


def warn_unpinned(nbytes: int, is_shared: bool = False) -> None:
    hint = ' Some drivers refuse only the memory that the helper process shares; Saver(worker="thread") uses none.'
    warn(
        f"Could not pin {size_text(nbytes)} of host memory, so GPU copies use ordinary memory and are slower. "
        "Lower Saver(max_staging_bytes=...) or raise the locked-memory limit." + hint * is_shared,
        MemoryWarning,
    )


class _PinnedBuffer(Buffer):
    def __init__(self, nbytes: int, device: torch.device) -> None:
        super().__init__(nbytes)
        self.tensor = torch.frombuffer(self.view, dtype=torch.uint8, count=nbytes)
        self.streams, self.devices = SideStreams(), [device]
        if not pin(self.view, self, device):
            warn_unpinned(nbytes)

    def wait_for_copies(self) -> None:
        self.streams.synchronize(self.devices)


def send(buffer: Buffer, cuts: list[int], targets: list[torch.Tensor]) -> None:
    """Enqueue copies from a pinned buffer to flat bytes, in two calls. `cuts` has the sizes of gap, part, gap..."""
    assert isinstance(buffer, _PinnedBuffer)
    private.copy_each(targets, buffer.tensor.split_with_sizes([*cuts, len(buffer.view) - sum(cuts)])[1::2])


# Pinning is slow, so these outlive a call.
idle_pinned_buffers: list[Buffer] = []
forks.in_child(idle_pinned_buffers.clear)


class _PinnedBufferPool(BufferPool):
    is_pinned = True

    def __init__(self, marks: Marks) -> None:
        self._marks, self._idle = marks, idle_pinned_buffers

    def _make(self, nbytes: int) -> Buffer:
        return _PinnedBuffer(nbytes, next(iter(self._marks)))

    def _put_back(self, buffer: Buffer) -> None:
        if sum(len(idle.view) for idle in [*self._idle, buffer]) <= MOST_PINNED_BUFFER_BYTES:
            self._idle.append(buffer)

    def copying(self, buffer: Buffer) -> AbstractContextManager[None]:
        assert isinstance(buffer, _PinnedBuffer)
        return buffer.streams.after(self._marks)

    @contextmanager
    def sending(self, buffer: Buffer) -> Iterator[None]:
        assert isinstance(buffer, _PinnedBuffer)
        buffer.devices = list(self._marks)
        with buffer.streams.as_current(self._marks):
            wait_on_device(self._marks)
            try:
                yield
            except BaseException:
                buffer.wait_for_copies()
                raise


def buffer_pool_for(devices: Iterable[torch.device]) -> BufferPool:
    """Return a pool whose copies come after all that the calling thread has asked of these devices so far."""
    accelerators = set(filter(is_accelerator, set(devices)))
    refuse_capture(accelerators)
    marks = mark(accelerators)
    pool = _PinnedBufferPool(marks) if marks else BufferPool()
    if len(marks) < len(accelerators):
        pool.most_threads = 1
    return pool


def made_current(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device)


def has_gds() -> bool:
    return hasattr(torch.cuda.gds, "GdsFile")


def register_for_gds(storage: Any) -> None:
    torch.cuda.gds.gds_register_buffer(storage)


def open_for_gds(path: str) -> "torch.cuda.gds.GdsFile":
    return torch.cuda.gds.GdsFile(path, os.O_WRONLY)


def random_states() -> tuple[torch.Tensor, ...]:
    # Asking before CUDA is in use would start it, and then forked workers could not.
    return tuple(torch.cuda.get_rng_state_all()) if torch.cuda.is_initialized() else ()


def set_random_states(states: Sequence[torch.Tensor]) -> None:
    present = count() if states else 0
    if present < len(states):
        warn(f"The random state of {len(states)} GPUs was saved, but {present} are here to restore it to.")
    if present:
        with suppress(RuntimeError):  # a forked child cannot start CUDA, and has no use for the state
            torch.cuda.init()  # or torch would put this off, and then apply an earlier `manual_seed` on top of it
    for device, saved in enumerate(states[:present]):
        torch.cuda.set_rng_state(saved.cpu(), device)


def other_random_state(device: torch.device) -> torch.Tensor | None:
    """For an accelerator that `random_states` does not cover."""
    is_other = is_accelerator(device) and not has_streams(device)
    return torch.get_device_module(device.type).get_rng_state() if is_other else None


def set_other_random_state(device: torch.device, state: torch.Tensor | None) -> None:
    if state is not None and is_accelerator(device) and not has_streams(device):
        torch.get_device_module(device.type).set_rng_state(state)
