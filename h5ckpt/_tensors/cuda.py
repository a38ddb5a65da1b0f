"""Every CUDA call in the package. With no CUDA device involved, each function here does nothing."""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from h5ckpt._errors import MemoryWarning, size_text, warn
from h5ckpt._io.memory import address_of, page_aligned

# A point in the work of each device's stream.
Marks = dict[torch.device, Any]

_REGISTER_PORTABLE = 1
_PAGE_BYTES = 4096


def mark(devices: Iterable[torch.device]) -> Marks:
    """Mark all that has been enqueued so far on the current stream of each CUDA device."""
    marks = {}
    for device in devices:
        if device.type == "cuda" and device not in marks:
            marks[device] = torch.cuda.Event(blocking=True)  # waiting must not spin on a core that training needs
            marks[device].record(torch.cuda.current_stream(device))
    return marks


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
        self._streams: dict[torch.device, Any] = {}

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


def spare_bytes(device: torch.device, cached_bytes: int) -> int:
    """Give the memory that training has not claimed. Up to `cached_bytes` of torch's cache were ours before."""
    if device.type != "cuda":
        return 0
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(0.9 * (torch.cuda.mem_get_info(device)[0] + min(idle, cached_bytes)))


class HostBuffer:
    """Page-aligned host memory of an exact size. torch's pinned allocator rounds up to a power of two."""

    def __init__(self, nbytes: int) -> None:
        self.view = page_aligned(nbytes)
        self._tried_pinning = False

    def pin_for(self, devices: Iterable[torch.device]) -> None:
        device = next((device for device in devices if device.type == "cuda"), None)
        if device is None or self._tried_pinning:
            return
        self._tried_pinning = True
        torch.frombuffer(self.view, dtype=torch.uint8)[::_PAGE_BYTES].zero_()  # registering touched pages is faster
        if _register(self.view, device):
            weakref.finalize(self, _unregister, self.view, device, os.getpid()).atexit = False
        else:
            warn(
                f"Could not pin {size_text(len(self.view))} of host memory, so GPU copies use ordinary memory and "
                "are slower. Lower Saver(max_staging_bytes=...) or raise the locked-memory limit.",
                MemoryWarning,
            )


def _register(view: memoryview, device: torch.device) -> bool:
    with torch.cuda.device(device):
        status = torch.cuda.cudart().cudaHostRegister(address_of(view), len(view), _REGISTER_PORTABLE)
        if int(status):
            with suppress(RuntimeError):  # take CUDA's "last error", or the user's next kernel would raise it
                torch.ones(1, device=device)
    return not int(status)


def _unregister(view: memoryview, device: torch.device, pid: int) -> None:
    if pid == os.getpid():
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address_of(view))
