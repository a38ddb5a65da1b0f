"""A ticket is one file for the helper process to write: its plan, and a page of flags that both processes see."""

import mmap
import os
import pickle
import socket
import struct
from collections.abc import Hashable
from typing import Any, NamedTuple

from h5ckpt._errors import CheckpointError
from h5ckpt._tree.payloads import Payload
from h5ckpt._write.plan import Destination, Plan

# The trainer's messages are TICKET, GO, COMMIT and DROP; the others are the helper's.
TICKET, GO, COMMIT, DROP = "ticket", "go", "commit", "drop"
STARTED, WRITTEN, MAY_I_COMMIT, DONE, LOG = "started", "written", "may I commit", "done", "log"

_MAX_MESSAGE_BYTES = 1 << 16
_MAX_DESCRIPTORS = 16
_ABORTED, _SOUND, _PROGRESS = 0, 1, 8
_COUNT = struct.Struct("<Q")


class Order(NamedTuple):
    """All that the helper needs to write a file."""

    plan: Plan  # without its records, and with only the payloads that carry their bytes
    # The records, and for each other payload a shared memory and an offset. Pickled apart, as they seldom change.
    records_and_places: bytes
    destination: Destination
    version: Hashable  # of what was at the destination when the save began
    settings: dict[str, Any]  # of the trainer's process, as far as the destination depends on them


class BytesNeeded(CheckpointError):
    """A frozen tensor must be written after all, and only the trainer has it."""


class AbsentPayload(Payload):
    def fill(self, start: int, out: memoryview) -> None:
        raise BytesNeeded("a frozen tensor was not in the files that should hold it, and its process has died")


class Ticket:
    def __init__(self, number: int, fd: int) -> None:
        self.number, self.fd = number, fd
        self._flags = mmap.mmap(fd, mmap.PAGESIZE)

    @classmethod
    def issue(cls, number: int, order: Order) -> "Ticket":
        fd = os.memfd_create("h5ckpt-ticket")
        try:
            os.ftruncate(fd, mmap.PAGESIZE)
            ticket = cls(number, fd)
            ticket.put(order)
        except BaseException:
            os.close(fd)
            raise
        return ticket

    def put(self, value: object) -> None:
        """Leave the order, or later the outcome. Either may be larger than a message."""
        with open(self.fd, "wb", closefd=False) as file:
            file.seek(mmap.PAGESIZE)
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)

    def get(self) -> Any:
        with open(self.fd, "rb", closefd=False) as file:
            file.seek(mmap.PAGESIZE)
            return pickle.load(file)

    def abort(self) -> None:
        self._flags[_ABORTED] = 1

    def vouch(self) -> None:
        """Say that the staged bytes are complete and right, so that the save no longer needs the trainer."""
        self._flags[_SOUND] = 1

    @property
    def is_aborted(self) -> bool:
        return bool(self._flags[_ABORTED])

    @property
    def is_vouched_for(self) -> bool:
        return bool(self._flags[_SOUND])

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
