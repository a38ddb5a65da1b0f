"""The ring of buffers through which bytes pass between files and tensors."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from h5ckpt._io import system
from h5ckpt._tensors.cuda import HostBuffer, Marks, SideStreams

_MAX_IDLE_PINNED_BYTES = 192 << 20


class Lane:
    """What one thread needs for one job: a host buffer, and streams of its own."""

    def __init__(self, nbytes: int) -> None:
        self.buffer = HostBuffer(nbytes)
        self._streams = SideStreams()

    def copying(self, marks: Marks) -> AbstractContextManager[None]:
        return self._streams.after(marks)


# Pinning is slow, so these outlive a call. Ordinary buffers do not.
_idle_pinned: list[Lane] = []
system.after_fork(_idle_pinned.clear)


class Lanes:
    """Lends lanes to the jobs of one call, so that there are never more lanes than threads."""

    def __init__(self, marks: Marks, usual_bytes: int) -> None:
        self._marks, self._usual_bytes = marks, usual_bytes
        self._idle = _idle_pinned if marks else []

    @contextmanager
    def borrow(self, nbytes: int) -> Iterator[Lane]:
        try:
            lane: Lane | None = self._idle.pop()
        except IndexError:
            lane = None
        if lane is None or len(lane.buffer.view) < nbytes:
            lane = Lane(max(nbytes, self._usual_bytes))
            lane.buffer.pin_for(self._marks)
        yield lane
        if not self._marks or sum(len(idle.buffer.view) for idle in self._idle[:]) < _MAX_IDLE_PINNED_BYTES:
            self._idle.append(lane)
