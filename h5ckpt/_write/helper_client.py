"""The trainer's side of the helper process: starting it, and standing in for the save that runs there."""

import os
import select
import signal
import socket
import subprocess
import sys
import weakref
from contextlib import suppress
from typing import Any

from h5ckpt._errors import logger, warn
from h5ckpt._runtime import forks, system
from h5ckpt._runtime.latch import POLL_SECONDS
from h5ckpt._runtime.memory import address_of, copy_from
from h5ckpt._stores.base import Span
from h5ckpt._write import tickets
from h5ckpt._write.gathering import Gatherer
from h5ckpt._write.helper import JOB_SIGNALS
from h5ckpt._write.plan import Written
from h5ckpt._write.saves import SaveControl, SavePlan
from h5ckpt._write.tickets import Ticket

_EXIT_SECONDS = 10
_PROGRAM = "import sys; sys.path[:] = sys.argv[3:]; from {} import main; main(*map(int, sys.argv[1:3]))"


def can_start_helpers() -> bool:
    return bool(system.linux and sys.executable) and not hasattr(sys, "frozen")


class HelperProcess:
    """A process that runs the `main` of a module, with a channel to it. It ends when this object does."""

    def __init__(self, module: str = "h5ckpt._write.helper", kind: int = socket.SOCK_SEQPACKET) -> None:
        self.rights = system.file_rights()
        self.has_started = False
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, kind)
        self.channel.settimeout(None)
        forks.close_in_child(self.channel)
        paths = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))  # `sys.path` may have changed since
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, name) for name in JOB_SIGNALS])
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
        self.stop = weakref.finalize(self, _stop, self.channel, self.process, os.getpid())


def _stop(channel: socket.socket, process: "subprocess.Popen[bytes]", pid: int) -> None:
    if pid == os.getpid():
        channel.close()
        with suppress(subprocess.TimeoutExpired):  # it is still committing what an interrupted exit left to it
            process.wait(_EXIT_SECONDS)
    else:
        process.returncode = 0  # not this process's child to wait for


class Handover:
    """A save that the helper knows of. If the trainer dies, the helper carries it out, provided that it is staged."""

    def __init__(self, helper: HelperProcess, ticket: Ticket) -> None:
        self.helper, self.ticket = helper, ticket

    def withdraw(self) -> None:
        """Call before the shared memory is used again."""
        self.ticket.abort()
        if self.ticket.fd >= 0:
            self.ticket.close()
            with suppress(OSError):
                tickets.send(self.helper.channel, tickets.DROP, self.ticket.number)


class HelperDied(Exception):
    pass


class HelperClient:
    """Passes on what the save in the helper tells and asks, until that save is over."""

    def __init__(self, handover: Handover, save: SavePlan, control: SaveControl) -> None:
        self._helper, self._ticket, self._control = handover.helper, handover.ticket, control
        self._plan, self._gatherer = save.plan, Gatherer(save.plan, save.tuning, control)
        self._refusal: Exception | None = None
        self._progress = 0
        self.can_be_redone, self.may_commit = True, False

    def until_done(self) -> Written:
        try:
            outcome, warnings = self._follow()
        except (EOFError, ConnectionError) as error:  # of the channel; those of an upload are in the outcome
            raise HelperDied from error
        self._ticket.close()
        if isinstance(outcome, Exception):
            raise self._refusal or outcome
        for message, category in warnings:
            warn(message, category)
        return outcome

    def _follow(self) -> Any:
        channel, ticket = self._helper.channel, self._ticket
        if channel.fileno() < 0:
            raise EOFError
        tickets.send(channel, tickets.GO, ticket.number)
        poller = select.poll()
        poller.register(channel, select.POLLIN)
        while True:
            word, detail, _ = tickets.receive(channel) if poller.poll(POLL_SECONDS * 1000) else (None, None, None)
            self._control.advance(-self._progress + (progress := ticket.progress))
            self._progress = progress
            if word == tickets.DONE:
                return ticket.get()
            try:
                self._take(word, detail)
            except Exception as error:
                self._refusal = self._refusal or error
                ticket.abort()
            if word in (tickets.FILL_WINDOW, tickets.MAY_I_COMMIT, tickets.GATHER):
                tickets.send(channel, tickets.ANSWER)

    def _take(self, word: str | None, detail: Any) -> None:
        control = self._control
        if word == tickets.STARTED:
            self._helper.has_started = True
        elif word == tickets.LOG:
            logger.log(detail[0], "%s", detail[1])
        elif word == tickets.LIVE_BYTES_READ:
            self.can_be_redone = False
            control.note_live_bytes_read()
        elif word == tickets.WRITTEN:
            self.can_be_redone = False
            control.note_written()
        control.check()
        if word == tickets.FILL_WINDOW:
            self._fill_window(detail)
        elif word == tickets.MAY_I_COMMIT:
            control.check_before_commit()
            self.may_commit = self._refusal is None and not self.can_be_redone
        elif word == tickets.GATHER:
            self._ticket.put(control.gather(self._ticket.get()))

    def _fill_window(self, span: Span) -> None:
        payload, out = self._plan.payloads[span.record], self._ticket.window[: span.stop - span.start]
        if not payload.is_on_device(span.start):
            return payload.fill(span.start, out)
        with self._gatherer.copied([span], [0], len(out), tickets.WINDOW_BYTES) as pinned:
            copy_from(address_of(pinned), out)
