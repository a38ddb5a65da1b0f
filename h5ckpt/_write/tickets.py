"""A ticket is one save for the helper process: its plan, flags that both processes see, and a window for live bytes."""

import mmap
import os
import pickle
import socket
import struct
from collections.abc import Hashable
from typing import Any, NamedTuple

from h5ckpt._write.saves import SavePlan

# The trainer's messages. docs/architecture.md shows their order.
TICKET, GO, DROP, ANSWER, PREPARE = "ticket", "go", "drop", "answer", "prepare"
# The helper's. The trainer answers those in the second row.
STARTED, LOG, LIVE_BYTES_READ, WRITTEN, DONE = "started", "log", "live bytes read", "written", "done"
FILL_WINDOW, MAY_I_COMMIT, GATHER = "fill window", "may I commit", "gather"

WINDOW_BYTES = 4 << 20
_VALUE_OFFSET = mmap.PAGESIZE + WINDOW_BYTES
_MAX_MESSAGE_BYTES = 1 << 16
_MAX_DESCRIPTORS = 16
_ABORTED, _STAGING_COMPLETE, _PROGRESS = 0, 1, 8
_COUNT = struct.Struct("<Q")


class Order(NamedTuple):
    """All that the helper needs to carry out a save."""

    save: SavePlan  # without its records, and with only the payloads that carry their bytes
    # The records, and for each staged payload a shared memory and an offset. Pickled apart, as they seldom change.
    records_and_places: bytes
    live_bytes: dict[int, int]  # of the start of each record that did not fit in staging memory
    frozen: list[int]  # the records that were not staged, as other files should hold them
    called_at_ns: int
    version: Hashable  # of what the save replaces, at the call
    settings: dict[str, Any]  # of the trainer's process, as far as the destination depends on them


class Ticket:
    def __init__(self, number: int, fd: int) -> None:
        self.number, self.fd = number, fd
        self._flags = mmap.mmap(fd, _VALUE_OFFSET)  # the window takes no memory until it is used
        self.window = memoryview(self._flags)[mmap.PAGESIZE :]

    @classmethod
    def issue(cls, number: int, order: object) -> "Ticket":
        fd = os.memfd_create("h5ckpt-ticket")
        try:
            os.ftruncate(fd, _VALUE_OFFSET)
            ticket = cls(number, fd)
            ticket.put(order)
        except BaseException:
            os.close(fd)
            raise
        return ticket

    def put(self, value: object) -> None:
        """Leave a value that may be larger than a message: the order, what the ranks wrote, or the outcome."""
        with open(self.fd, "wb", closefd=False) as file:
            file.seek(_VALUE_OFFSET)
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)

    def get(self) -> Any:
        with open(self.fd, "rb", closefd=False) as file:
            file.seek(_VALUE_OFFSET)
            return pickle.load(file)

    def abort(self) -> None:
        self._flags[_ABORTED] = 1

    def mark_staging_complete(self) -> None:
        """Say that the staged bytes are the state at the call, so that the commit no longer needs the trainer."""
        self._flags[_STAGING_COMPLETE] = 1

    @property
    def is_aborted(self) -> bool:
        return bool(self._flags[_ABORTED])

    @property
    def is_staging_complete(self) -> bool:
        return bool(self._flags[_STAGING_COMPLETE])

    @property
    def progress(self) -> int:
        return _COUNT.unpack_from(self._flags, _PROGRESS)[0]

    @progress.setter
    def progress(self, nbytes: int) -> None:
        _COUNT.pack_into(self._flags, _PROGRESS, nbytes)

    def close(self) -> None:
        """The flags stay usable."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


def send(channel: socket.socket, word: str, detail: object = None, fds: list[int] | None = None) -> None:
    """Each message is one packet, so any thread may send."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
    channel.sendmsg([pickle.dumps((word, detail))], rights, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> tuple[str, Any, list[int]]:
    """Raises `EOFError` once the other process is gone."""
    packet, fds, _, _ = socket.recv_fds(channel, _MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS)
    if not packet:
        raise EOFError
    word, detail = pickle.loads(packet)
    return word, detail, fds
