"""The host memory that a saver stages into, kept from one save to the next."""

import torch

from h5ckpt._errors import MemoryWarning, size_text, warn
from h5ckpt._runtime import shared_memory
from h5ckpt._runtime.memory import address_of, page_aligned, touch
from h5ckpt._tensors import devices

_LEAST_HEADROOM_BYTES = 1 << 20


class Arena:
    def __init__(self, nbytes: int, shared: bool, pinned_for: torch.device | None) -> None:
        self._was_to_be_shared, self._was_to_be_pinned = shared, pinned_for is not None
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

    def serves(self, nbytes: int, shared: bool, pinned_for: torch.device | None) -> bool:
        return (
            len(self.view) >= nbytes and self._was_to_be_shared >= shared and (self._was_to_be_pinned or not pinned_for)
        )


def with_headroom(nbytes: int, most_bytes: int) -> int:
    """Pinning is slow, so leave room for a state that grows a little, as a list of losses does."""
    return max(nbytes, min(most_bytes, nbytes + max(nbytes // 32, _LEAST_HEADROOM_BYTES)))
