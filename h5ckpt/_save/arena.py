"""The host memory that a saver stages into, kept from one save to the next."""

from typing import NamedTuple

import torch

from h5ckpt._errors import MemoryWarning, size_text, warn
from h5ckpt._runtime import shared_memory
from h5ckpt._runtime.memory import address_of, page_aligned, touch
from h5ckpt._tensors import devices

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
        view = shared_memory.allocate(nbytes) if shared else None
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
