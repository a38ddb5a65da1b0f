"""The pool of buffers through which bytes pass between files and memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from h5ckpt._runtime.memory import page_aligned


class Buffer:
    """What one thread needs for one batch: a host buffer."""

    def __init__(self, nbytes: int) -> None:
        self.view = page_aligned(nbytes)

    def wait_for_copies(self) -> None:
        """Return once the copies that this thread has enqueued so far, within `sending`, are over."""


class BufferPool:
    """Lends buffers to the threads of one call, so that there are never more buffers than threads."""

    most_threads: int | None = None
    is_pinned = False

    def __init__(self) -> None:
        self._idle: list[Buffer] = []

    def _make(self, nbytes: int) -> Buffer:
        return Buffer(nbytes)

    def _put_back(self, buffer: Buffer) -> None:
        self._idle.append(buffer)

    def copying(self, buffer: Buffer) -> AbstractContextManager[None]:
        """Surrounds copies to or from a buffer. They are over when it ends."""
        return nullcontext()

    def sending(self, buffer: Buffer) -> AbstractContextManager[None]:
        """Like `copying`, for a body that calls `wait_for_copies` itself."""
        return nullcontext()

    @contextmanager
    def borrow(self, nbytes: int, usual_bytes: int) -> Iterator[Buffer]:
        try:
            buffer: Buffer | None = self._idle.pop()
        except IndexError:
            buffer = None
        if buffer is None or len(buffer.view) < nbytes:
            buffer = self._make(max(nbytes, usual_bytes))
        yield buffer
        self._put_back(buffer)
