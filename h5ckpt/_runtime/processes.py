"""Processes that work for this one, out of reach of its GIL, and the channel to each."""

import logging
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import traceback
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from h5ckpt._errors import CheckpointError, logger
from h5ckpt._runtime import forks, system

# Terminals and schedulers send these to every process of a job.
_JOB_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGTSTP", "SIGXCPU", "SIGALRM")
_EXIT_SECONDS = 10
_PROGRAM = "import sys; sys.path[:] = sys.argv[3:]; from {} import main; main(*map(int, sys.argv[1:3]))"
_STARTED, _LOG = "started", "log"
_PACKET_BYTES, _MOST_DESCRIPTORS = 1 << 16, 16
# The first byte of a packet: it holds a whole message, a part of a long one, or the last part.
_WHOLE, _PART, _LAST = b"W", b"P", b"L"


class Message(NamedTuple):
    word: str
    detail: Any = None
    fds: Sequence[int] = ()


class Channel:
    """A short message is one packet, so any thread may send one. Only one thread at a time may send a long one."""

    def __init__(self, end: socket.socket) -> None:
        self.socket, self._parts = end, list[bytes]()

    def send(self, word: str, detail: object = None, fds: Sequence[int] = ()) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
        raw = pickle.dumps((word, detail))
        *parts, last = (raw[start : start + _PACKET_BYTES] for start in range(0, len(raw), _PACKET_BYTES))
        for part in parts:
            self.socket.send(_PART + part, socket.MSG_NOSIGNAL)
        self.socket.sendmsg([_LAST if parts else _WHOLE, last], rights, socket.MSG_NOSIGNAL)

    def tell(self, word: str, detail: object = None) -> None:
        """Send to a process that may be gone."""
        with suppress(OSError):
            self.send(word, detail)

    def is_readable(self, seconds: float) -> bool:
        """It is also once the other process is gone."""
        poller = select.poll()  # `select.select` fails on a descriptor numbered 1,024 or more
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def receive(self) -> Message:
        """Raises `EOFError` once the other process is gone."""
        while True:
            packet, fds, _, _ = socket.recv_fds(self.socket, 1 + _PACKET_BYTES, _MOST_DESCRIPTORS)
            if not packet:
                raise EOFError
            kind, raw = packet[:1], packet[1:]
            if kind == _PART:
                self._parts.append(raw)
                continue
            if kind == _LAST:
                raw, self._parts = b"".join([*self._parts, raw]), []
            word, detail = pickle.loads(raw)
            return Message(word, detail, fds)


def can_start_helpers() -> bool:
    return bool(system.linux and sys.executable) and not hasattr(sys, "frozen")


class HelperProcess:
    """A process that runs the `main` of a module, with a channel to it. It ends when this object does."""

    def __init__(self, module: str) -> None:
        self.rights = system.file_rights()
        self.has_started = False
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for end in ours, theirs:
            end.settimeout(None)  # the program may have set a default one
        forks.close_in_child(ours)
        self.channel = Channel(ours)
        paths = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))  # `sys.path` may have changed since
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, name) for name in _JOB_SIGNALS])
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM.format(module), str(theirs.fileno()), str(os.getpid()), *paths, home],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # so that even SIGKILL to the trainer's group spares it
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self.stop = weakref.finalize(self, _stop, ours, self.process, os.getpid())

    def receive(self) -> Message:
        """Return its next message. Those of its start and of its log are dealt with here, too."""
        message = self.channel.receive()
        if message.word == _STARTED:
            self.has_started = True
        elif message.word == _LOG:
            logger.log(message.detail[0], "%s", message.detail[1])
        return message


def _stop(channel: socket.socket, process: "subprocess.Popen[bytes]", pid: int) -> None:
    if pid == os.getpid():
        channel.close()
        with suppress(subprocess.TimeoutExpired):  # it is still committing what an interrupted exit left to it
            process.wait(_EXIT_SECONDS)
    else:
        process.returncode = 0  # not this process's child to wait for


class _Forwarding(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.tell(_LOG, (record.levelno, record.getMessage()[:4000]))


def channel_to_parent(fd: int) -> Channel:
    """Call first in the `main` of a process. It then outlasts the job's signals, and logs through its parent."""
    for name in _JOB_SIGNALS:  # they have been blocked since before this program began
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    channel = Channel(socket.socket(fileno=fd))
    logger.addHandler(_Forwarding(channel))
    channel.tell(_STARTED)
    return channel


def portable_error(error: Exception) -> Exception:
    """Return an error that survives pickling, and that says where it came from."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = CheckpointError(f"{type(error).__name__}: {error}")
    if not isinstance(error, OSError | CheckpointError) and hasattr(copy, "add_note"):
        copy.add_note("In the helper process:\n" + "".join(traceback.format_tb(error.__traceback__)))
    return copy
