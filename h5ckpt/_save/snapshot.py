"""The state of one save's copies, shared by its caller, its copier and its writer."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from h5ckpt._errors import CheckpointError
from h5ckpt._save.overlap import Fence
from h5ckpt._stores.base import Span
from h5ckpt._tensors import cuda


class SaveAborted(CheckpointError):
    """The save was dropped on request."""


class Snapshot:
    """The progress of one save's copies. One that was never staged reads everything from the caller's memory."""

    def __init__(self) -> None:
        self.live_marks: cuda.Marks = {}
        self.staged_marks: cuda.Marks = {}
        self.live_bytes: dict[int, int] = {}  # how much of the start of each record was not staged
        self.fence: Fence | None = None
        self.copier: threading.Thread | None = None
        self.copier_error: BaseException | None = None
        self.caller_free = threading.Event()  # nothing more will be read from the caller's memory
        self.caller_freed_at = 0.0
        self.released = threading.Event()  # nothing more will be read from staging memory
        self.aborted = threading.Event()
        self._lock = threading.Lock()

    def check(self, file: str) -> None:
        if self.aborted.is_set():
            raise SaveAborted(f"{file} was not saved: the save was aborted. An earlier file there is unchanged.")

    def check_before_commit(self, file: str) -> None:
        self.check(file)
        if self.fence is not None:
            self.fence.check(file)

    def open_fence(self, copied: cuda.Marks) -> None:
        if self.fence is not None:
            self.fence.open(copied)

    def wait_until_staged(self) -> None:
        if self.copier is not None:
            self.copier.join()
        cuda.wait_on_host(self.staged_marks)
        if self.copier_error is not None:
            raise self.copier_error

    def on_copied(self, spans: Sequence[Span]) -> None:
        if self.live_bytes:
            with self._lock:
                for index, start, stop in spans:
                    if index in self._unread:
                        self._unread[index] -= max(0, min(stop, self.live_bytes[index]) - start)
                        if not self._unread[index]:
                            del self._unread[index]
                if not self._unread:
                    self.free_caller()

    def leave_live(self, live_bytes: dict[int, int]) -> None:
        self.live_bytes, self._unread = live_bytes, dict(live_bytes)

    def free_caller(self) -> None:
        if not self.caller_free.is_set():
            self.caller_freed_at = time.perf_counter()
            self.caller_free.set()

    def release(self) -> None:
        with suppress(Exception):  # a failure is reported where it is first met
            self.wait_until_staged()
        self.open_fence({})
        self.free_caller()
        self.released.set()
