"""The host memory that a saver stages into, kept from one save to the next."""

import torch

from h5ckpt._runtime import shared_memory
from h5ckpt._runtime.memory import address_of, page_aligned
from h5ckpt._tensors import devices

_LEAST_HEADROOM_BYTES = 1 << 20


class Arena:
    def __init__(self, nbytes: int, shared: bool, pinned_for: torch.device | None) -> None:
        self._was_to_be_shared, self._was_to_be_pinned = shared, pinned_for is not None
        view = shared_memory.allocate(nbytes) if shared else None
        if view is None or (pinned_for is not None and not devices.pin(view, self, pinned_for)):
            view = page_aligned(nbytes)  # a driver that refuses shared memory may still take this
            if pinned_for is not None and not devices.pin(view, self, pinned_for):
                devices.warn_unpinned(nbytes)
        self.view, self.address = view, address_of(view)

    def serves(self, nbytes: int, shared: bool, pinned_for: torch.device | None) -> bool:
        return (
            len(self.view) >= nbytes and self._was_to_be_shared >= shared and (self._was_to_be_pinned or not pinned_for)
        )


def with_headroom(nbytes: int, most_bytes: int) -> int:
    """Pinning is slow, so leave room for a state that grows a little, as a list of losses does."""
    return max(nbytes, min(most_bytes, nbytes + max(nbytes // 32, _LEAST_HEADROOM_BYTES)))
