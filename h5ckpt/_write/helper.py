"""The helper process. It writes files from shared memory, out of reach of the trainer's GIL and of its death."""

import logging
import mmap
import os
import pickle
import select
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from h5ckpt._errors import CheckpointError, SaveAborted, logger
from h5ckpt._io.locations import Place
from h5ckpt._runtime.memory import address_of
from h5ckpt._tree.payloads import MemoryPayload
from h5ckpt._write import tickets
from h5ckpt._write.files import FileWriter
from h5ckpt._write.plan import Control, Plan
from h5ckpt._write.tickets import Order, Ticket

# Terminals and schedulers send these to every process of a job.
JOB_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGTSTP", "SIGXCPU", "SIGALRM")
_PARENT_CHECK_SECONDS = 1.0


class _Trainer:
    """The process that this one serves."""

    def __init__(self, channel: socket.socket, pid: int) -> None:
        self._channel, self._pid, self._hung_up = channel, pid, False
        self.tickets: dict[int, tuple[Ticket, list[int]]] = {}  # in order, each with its shared memory

    @property
    def is_gone(self) -> bool:
        return self._hung_up or os.getppid() != self._pid

    def tell(self, word: str, detail: object = None) -> None:
        with suppress(OSError):
            tickets.send(self._channel, word, detail)

    def listen(self) -> tuple[str, Any] | None:
        """Give its next request, or None once there will be no more."""
        while not self._hung_up:
            # A child that it forked behind Python's back could keep the socket open.
            if not select.select([self._channel], [], [], _PARENT_CHECK_SECONDS)[0]:
                self._hung_up = self.is_gone
                continue
            try:
                word, number, fds = tickets.receive(self._channel)
            except ConnectionResetError:  # it left messages of ours unread, but its own are still to be had
                continue
            except EOFError:
                self._hung_up = True
                break
            if word == tickets.TICKET:
                self.tickets[number] = Ticket(number, fds[0]), fds[1:]
            elif word == tickets.DROP and number in self.tickets:
                _close(*self.tickets.pop(number))
            else:
                return word, number
        return None


def _close(ticket: Ticket, memory: list[int]) -> None:
    ticket.close()
    for fd in memory:
        os.close(fd)


class _Forwarding(logging.Handler):
    def __init__(self, trainer: _Trainer) -> None:
        super().__init__()
        self._trainer = trainer

    def emit(self, record: logging.LogRecord) -> None:
        self._trainer.tell(tickets.LOG, (record.levelno, record.getMessage()[:4000]))


class _Control(Control):
    def __init__(self, trainer: _Trainer, ticket: Ticket, place: Place, versions: set[Hashable]) -> None:
        self._trainer, self._ticket, self._place, self._versions = trainer, ticket, place, versions
        self._counting, self._may_commit = threading.Lock(), False

    def check(self) -> None:
        if self._ticket.is_aborted:
            raise SaveAborted.of(self._place.name)

    def advance(self, nbytes: int) -> None:
        with self._counting:
            self._ticket.progress += nbytes

    def note_written(self) -> None:
        self._trainer.tell(tickets.WRITTEN)

    def check_before_commit(self) -> None:
        if not self._may_commit:
            self._trainer.tell(tickets.MAY_I_COMMIT)
            self._may_commit = self._trainer.listen() == (tickets.COMMIT, self._ticket.number)
        self.check()
        if not (self._may_commit or self._ticket.is_vouched_for):
            raise CheckpointError(f"{self._place.name} was not saved: its process died before all was copied.")
        if self._trainer.is_gone and self._place.version() not in self._versions:
            raise CheckpointError(f"{self._place.name} was not saved: its process died, and a newer file is there.")


class _Helper:
    def __init__(self, trainer: _Trainer) -> None:
        self._trainer, self._writer = trainer, FileWriter()
        self._own_versions: dict[Hashable, Hashable] = {}  # of what was committed here while later tickets waited

    def serve(self) -> None:
        trainer = self._trainer
        trainer.tell(tickets.STARTED)
        while (request := trainer.listen()) is not None:
            if request[0] == tickets.GO:
                self._write(*trainer.tickets.pop(request[1]), is_its_turn=True)
        while trainer.tickets:
            ticket, memory = trainer.tickets.pop(next(iter(trainer.tickets)))
            if ticket.is_vouched_for and not ticket.is_aborted:
                self._write(ticket, memory, is_its_turn=False)

    def _write(self, ticket: Ticket, memory: list[int], *, is_its_turn: bool) -> None:
        outcome: object
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome = self._carry_out(ticket, memory, is_its_turn)
            except Exception as error:
                outcome = _portable(error)
                if self._trainer.is_gone:
                    with suppress(OSError):
                        print(f"h5ckpt: a background save FAILED after its process died: {error}", file=sys.stderr)
        ticket.put((outcome, [(str(seen.message), seen.category) for seen in caught if seen.category is UserWarning]))
        _close(ticket, memory)
        self._trainer.tell(tickets.DONE)

    def _carry_out(self, ticket: Ticket, memory: list[int], is_its_turn: bool) -> object:
        order: Order = ticket.get()
        place = order.destination.location
        assert isinstance(place, Place)
        logger.setLevel(order.settings["log_level"])
        place.adopt_settings(order.settings)
        versions = {order.version, self._own_versions.get(place.identity, order.version)}
        if is_its_turn and not self._trainer.is_gone:  # then the trainer's own earlier saves are in place
            with suppress(OSError):  # a role that may only write cannot ask, and the answer is seldom needed
                versions = {place.version()}
        control = _Control(self._trainer, ticket, place, versions)
        written = self._writer.write(_assemble(order, memory), order.destination, control)
        if len(self._own_versions) > 64:
            del self._own_versions[next(iter(self._own_versions))]
        with suppress(OSError):
            self._own_versions[place.identity] = place.version()
        return written


def _assemble(order: Order, memory: list[int]) -> Plan:
    plan, views = order.plan, [memoryview(mmap.mmap(fd, 0)) for fd in memory]
    plan.spec.records, places = pickle.loads(order.records_and_places)
    for index, (number, offset) in places.items():
        plan.payloads[index] = MemoryPayload(address_of(views[number]) + offset, views[number])
    return plan


def _portable(error: Exception) -> Exception:
    """Give an error that survives pickling, and that says where it came from."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = CheckpointError(f"{type(error).__name__}: {error}")
    if not isinstance(error, OSError | CheckpointError) and hasattr(copy, "add_note"):
        copy.add_note("In the helper process:\n" + "".join(traceback.format_tb(error.__traceback__)))
    return copy


def main(fd: int, trainer_pid: int) -> None:
    for name in JOB_SIGNALS:  # they have been blocked since before this program began
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    trainer = _Trainer(socket.socket(fileno=fd), trainer_pid)
    logger.addHandler(_Forwarding(trainer))
    _Helper(trainer).serve()
    os._exit(0)  # nothing is left to tidy, and the trainer may be waiting
