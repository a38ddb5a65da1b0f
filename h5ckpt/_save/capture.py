"""How far one save has got with the caller's state, as its caller, its copier and its writer see it."""

import threading
import time
from collections.abc import Callable, Sequence

from h5ckpt._runtime.latch import Latch
from h5ckpt._save.overlap import Fence
from h5ckpt._stores.base import Span


class Capture:
    def __init__(self) -> None:
        self.is_started = False
        self.copied = Latch()  # every copy into staging memory has run, or never will
        self.caller_free = Latch()  # the caller may change its state
        self.released = Latch()  # staging memory will not be read again
        self.caller_freed_at = 0.0
        self.copy_error: BaseException | None = None
        self.fence: Fence | None = None
        self._live_bytes: dict[int, int] = {}  # how much of the start of each record was not staged
        self._unread: dict[int, int] = {}
        self._counting = threading.Lock()
        self._when_sound: Callable[[], None] | None = None

    def leave_live(self, live_bytes: dict[int, int]) -> None:
        self._live_bytes, self._unread = live_bytes, dict(live_bytes)

    @property
    def is_partly_live(self) -> bool:
        return bool(self._live_bytes)

    def note_read(self, spans: Sequence[Span]) -> None:
        if self._unread:
            with self._counting:
                for index, start, stop in spans:
                    if index in self._unread:
                        self._unread[index] -= max(0, min(stop, self._live_bytes[index]) - start)
                        if not self._unread[index]:
                            del self._unread[index]
                if not self._unread:
                    self.free_caller()

    def free_caller(self) -> None:
        if not self.caller_free.is_set:
            self.caller_freed_at = time.perf_counter()
            self.caller_free.set()

    def note_copied(self) -> None:
        if self.fence is not None:
            self.fence.note_copied()
        self.copied.set()
        self._tell_if_sound()

    def wait_until_copied(self) -> None:
        self.copied.wait(interruptible=False)
        if self.copy_error is not None:
            raise self.copy_error

    def when_sound(self, tell: Callable[[], None]) -> None:
        """Call `tell`, perhaps twice, once the staged bytes are known to be the state at the call."""
        self._when_sound = tell
        if self.fence is not None:
            self.fence.on_unwatched = self._tell_if_sound
        self._tell_if_sound()

    def _tell_if_sound(self) -> None:
        tell = self._when_sound
        if tell and self.copied.is_set and self.copy_error is None and (self.fence is None or self.fence.has_held):
            tell()

    def release(self) -> None:
        if not self.is_started:
            self.note_copied()
        self.copied.wait(interruptible=False)
        self.free_caller()
        self.released.set()
