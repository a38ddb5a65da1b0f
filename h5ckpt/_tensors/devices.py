"""All that the package knows of accelerators. With none involved, each function here does nothing.

CUDA devices have streams: their copies are enqueued, ordered by events, and made from any thread. Every other
accelerator, such as MPS or XPU, is synchronized first, and then copied from one thread at a time with blocking calls.
"""

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import torch

from h5ckpt._errors import MemoryWarning, size_text, warn
from h5ckpt._runtime import forks
from h5ckpt._runtime.buffers import Buffer, BufferPool
from h5ckpt._runtime.memory import address_of

# A point in the work of each device's stream.
Marks = dict[torch.device, "torch.cuda.Event"]

_WITH_STREAMS = ("cuda",)
_ON_HOST = ("cpu", "meta")
_REGISTER_PORTABLE = 1
_PAGE_BYTES = 4096
_MAX_IDLE_PINNED_BYTES = 192 << 20


def is_accelerator(device: torch.device) -> bool:
    return device.type not in _ON_HOST


def has_streams(device: torch.device) -> bool:
    """Tell whether copies to and from this device are asynchronous."""
    return device.type in _WITH_STREAMS


def is_present(device: torch.device) -> bool:
    return not is_accelerator(device) or torch.get_device_module(device.type).is_available()


def count() -> int:
    return torch.cuda.device_count()


def mark(devices: Iterable[torch.device]) -> Marks:
    """Mark all that has been enqueued so far on each device's current stream. Those without streams finish it."""
    marks = {}
    for device in set(devices):
        if has_streams(device):
            marks[device] = torch.cuda.Event(blocking=True)  # waiting must not spin on a core that training needs
            forks.leak_in_child(marks[device])
            marks[device].record(torch.cuda.current_stream(device))
        elif is_accelerator(device):
            _synchronize(device)
    return marks


def _synchronize(device: torch.device) -> None:
    module = getattr(torch, device.type, None)
    if hasattr(module, "synchronize"):  # XLA has none, and its copies wait by themselves
        module.synchronize(*([] if device.type == "mps" else [device]))  # type: ignore[union-attr]


def wait_on_host(marks: Marks) -> None:
    for event in marks.values():
        event.synchronize()


def wait_on_device(marks: Marks) -> None:
    """Hold back later work on the current streams, without holding back the caller."""
    for device, event in marks.items():
        torch.cuda.current_stream(device).wait_event(event)


class SideStreams:
    """One extra stream for each device, on which copies overlap with training."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    @contextmanager
    def after(self, marks: Marks) -> Iterator[None]:
        """Run the body's device work on the side streams, after `marks`, and wait for it on the way out."""
        with ExitStack() as stack:
            for device in marks:
                if device not in self._streams:
                    self._streams[device] = torch.cuda.Stream(device)
                # Without the device guard, leaving the stream would open a context on GPU 0.
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.cuda.stream(self._streams[device]))
            wait_on_device(marks)
            try:
                yield
            finally:
                wait_on_host(mark(marks))


class SpareMemory:
    """Tells how much of a device's memory training will not ask for."""

    def __init__(self) -> None:
        self._most_used: dict[torch.device, int] = {}  # kept here too, as programs reset torch's peak

    def on(self, device: torch.device) -> int:
        if not has_streams(device):
            return 0
        peak = self._most_used[device] = max(self._most_used.get(device, 0), torch.cuda.max_memory_allocated(device))
        within_reach = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return max(0, int(0.9 * (within_reach - peak)))


def pin(view: memoryview, owner: object, device: torch.device) -> bool:
    """Register host memory with the device for as long as `owner` lives. torch's own allocator would round it up."""
    torch.frombuffer(view, dtype=torch.uint8)[::_PAGE_BYTES].zero_()  # registering touched pages is faster
    with torch.cuda.device(device):
        if int(torch.cuda.cudart().cudaHostRegister(address_of(view), len(view), _REGISTER_PORTABLE)):
            with suppress(RuntimeError):  # take CUDA's "last error", or the user's next kernel would raise it
                torch.ones(1, device=device)
            return False
    weakref.finalize(owner, _unpin, view, device, os.getpid()).atexit = False
    return True


def _unpin(view: memoryview, device: torch.device, pid: int) -> None:
    if pid == os.getpid():
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address_of(view))


def warn_unpinned(nbytes: int) -> None:
    warn(
        f"Could not pin {size_text(nbytes)} of host memory, so GPU copies use ordinary memory and are slower. "
        "Lower Saver(max_staging_bytes=...) or raise the locked-memory limit.",
        MemoryWarning,
    )


class _PinnedBuffer(Buffer):
    def __init__(self, nbytes: int, device: torch.device) -> None:
        super().__init__(nbytes)
        self.streams = SideStreams()
        if not pin(self.view, self, device):
            warn_unpinned(nbytes)


# Pinning is slow, so these outlive a call.
idle_pinned_buffers: list[Buffer] = []
forks.in_child(idle_pinned_buffers.clear)


class _PinnedBufferPool(BufferPool):
    def __init__(self, marks: Marks) -> None:
        self._marks, self._idle = marks, idle_pinned_buffers

    def _make(self, nbytes: int) -> Buffer:
        return _PinnedBuffer(nbytes, next(iter(self._marks)))

    def _put_back(self, buffer: Buffer) -> None:
        if sum(len(idle.view) for idle in self._idle[:]) < _MAX_IDLE_PINNED_BYTES:
            self._idle.append(buffer)

    def copying(self, buffer: Buffer) -> AbstractContextManager[None]:
        assert isinstance(buffer, _PinnedBuffer)
        return buffer.streams.after(self._marks)


def buffer_pool_for(devices: Iterable[torch.device]) -> BufferPool:
    """Give a pool whose copies come after all that the calling thread has asked of these devices so far."""
    accelerators = set(filter(is_accelerator, set(devices)))
    marks = mark(accelerators)
    pool = _PinnedBufferPool(marks) if marks else BufferPool()
    if len(marks) < len(accelerators):
        pool.most_threads = 1
    return pool


def random_states() -> tuple[torch.Tensor, ...]:
    # Asking before CUDA is in use would start it, and then forked workers could not.
    return tuple(torch.cuda.get_rng_state_all()) if torch.cuda.is_initialized() else ()


def set_random_states(states: Sequence[torch.Tensor]) -> None:
    present = count() if states else 0
    if present < len(states):
        warn(f"The random state of {len(states)} GPUs was saved, but {present} are here to restore it to.")
    for device, saved in enumerate(states[:present]):
        torch.cuda.set_rng_state(saved.cpu(), device)


def other_random_state(device: torch.device) -> torch.Tensor | None:
    """For an accelerator that `random_states` does not cover."""
    is_other = is_accelerator(device) and not has_streams(device)
    return torch.get_device_module(device.type).get_rng_state() if is_other else None


def set_other_random_state(device: torch.device, state: torch.Tensor | None) -> None:
    if state is not None and is_accelerator(device) and not has_streams(device):
        torch.get_device_module(device.type).set_rng_state(state)
