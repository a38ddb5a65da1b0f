"""How far one save has got with the caller's state, as its caller, its copier and its writer see it."""

import time
from collections.abc import Callable

from h5ckpt._runtime.latch import Latch
from h5ckpt._save.overlap import Fence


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
        tell = self._on_staging_complete
        if (
            tell
            and self.copied.is_set
            and self.copy_error is None
            and (self.fence is None or self.fence.sources_unmodified)
        ):
            tell()

    def release(self) -> None:
        if not self.is_started:
            self.note_copied()
        self.copied.wait(interruptible=False)
        self.free_caller()
        self.released.set()
