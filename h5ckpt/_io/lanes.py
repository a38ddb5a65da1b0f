"""The ring of buffers through which bytes pass between files and memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from h5ckpt._io.memory import page_aligned


class Lane:
    """What one thread needs for one batch: a host buffer."""

    def __init__(self, nbytes: int) -> None:
        self.view = page_aligned(nbytes)


class Lanes:
    """Lends lanes to the threads of one call, so that there are never more lanes than threads."""

    most_threads: int | None = None

    def __init__(self) -> None:
        self._idle: list[Lane] = []

    def _make(self, nbytes: int) -> Lane:
        return Lane(nbytes)

    def _put_back(self, lane: Lane) -> None:
        self._idle.append(lane)

    def copying(self, lane: Lane) -> AbstractContextManager[None]:
        """Surrounds copies to or from a lane. They are over when it ends."""
        return nullcontext()

    @contextmanager
    def borrow(self, nbytes: int, usual_bytes: int) -> Iterator[Lane]:
        try:
            lane: Lane | None = self._idle.pop()
        except IndexError:
            lane = None
        if lane is None or len(lane.view) < nbytes:
            lane = self._make(max(nbytes, usual_bytes))
        yield lane
        self._put_back(lane)
