"""The helper process. It carries out saves from shared memory, out of reach of the trainer's GIL and of its death."""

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
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from h5ckpt._errors import CheckpointError, SaveAborted, logger
from h5ckpt._io.local import markers
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._io.locations import Place
from h5ckpt._runtime.memory import address_of, copy_from
from h5ckpt._stores.base import Span
from h5ckpt._tree.payloads import MemoryPayload, PartlyStaged, Payload
from h5ckpt._write import tickets
from h5ckpt._write.executing import execute
from h5ckpt._write.files import FileWriter
from h5ckpt._write.orphans import OrphanGuard, OwnVersions
from h5ckpt._write.plan import Written
from h5ckpt._write.saves import LiveBytes, SaveControl
from h5ckpt._write.tickets import Order, Ticket

# Terminals and schedulers send these to every process of a job.
JOB_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGTSTP", "SIGXCPU", "SIGALRM")
_PARENT_CHECK_SECONDS = 1.0


class _Trainer:
    """The process that this one serves."""

    def __init__(self, channel: socket.socket, pid: int) -> None:
        self._channel, self._pid, self._hung_up = channel, pid, False
        self.tickets: dict[int, tuple[Ticket, list[int]]] = {}  # in order, each with its shared memory
        self._poller = select.poll()  # `select.select` fails on a descriptor numbered 1,024 or more
        self._poller.register(channel, select.POLLIN)

    @property
    def is_gone(self) -> bool:
        return self._hung_up or os.getppid() != self._pid

    def tell(self, word: str, detail: object = None) -> None:
        with suppress(OSError):
            tickets.send(self._channel, word, detail)

    def ask(self, word: str, detail: object = None) -> bool:
        """Tell whether it has answered. If it refuses, it aborts the ticket first."""
        self.tell(word, detail)
        return (self.listen() or (None,))[0] == tickets.ANSWER

    def listen(self) -> tuple[str, Any] | None:
        """Give its next request, or None once there will be no more."""
        while not self._hung_up:
            # A child that it forked behind Python's back could keep the socket open.
            if not self._poller.poll(_PARENT_CHECK_SECONDS * 1000):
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
            elif word == tickets.PREPARE:
                with closing(Ticket(number, fds[0])) as ticket:
                    return word, ticket.get()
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


class _HelperSave(SaveControl):
    """One ticket, while it is carried out."""

    outlives_trainer = True

    def __init__(self, trainer: _Trainer, ticket: Ticket, order: Order, guard: OrphanGuard) -> None:
        self._trainer, self._ticket, self._order, self._guard = trainer, ticket, order, guard
        self._name = order.save.location.name
        self._live_bytes = LiveBytes(order.live_bytes, lambda: trainer.tell(tickets.LIVE_BYTES_READ))
        self._counting, self._using_window = threading.Lock(), threading.Lock()
        self._has_read_frozen = False

    @property
    def is_orphan(self) -> bool:  # type: ignore[override]
        return self._trainer.is_gone

    def attach_payloads(self, memory: list[int]) -> None:
        order, views = self._order, [memoryview(mmap.mmap(fd, 0)) for fd in memory]
        order.save.plan.spec.records, places = pickle.loads(order.records_and_places)
        addresses = list(map(address_of, views))
        payloads: dict[int, Payload] = {
            number: MemoryPayload(addresses[which] + offset, views[which]) for number, (which, offset) in places.items()
        }
        for number in (*order.live_bytes, *order.frozen):
            live, staged = _TrainersPayload(self, number), payloads.get(number)
            payloads[number] = live if staged is None else PartlyStaged(live, order.live_bytes[number], staged)
        order.save.plan.payloads.update(payloads)

    def read_from_trainer(self, number: int, start: int, out: memoryview) -> None:
        # Only the trainer can tell afterwards whether a frozen tensor changed while it was read.
        self._has_read_frozen |= number not in self._order.live_bytes
        for done in range(0, len(out), tickets.WINDOW_BYTES):
            part = out[done : done + tickets.WINDOW_BYTES]
            with self._using_window:
                if not self._trainer.ask(tickets.FILL_WINDOW, Span(number, start + done, start + done + len(part))):
                    raise self._unstaged()
                self.check()
                copy_from(address_of(self._ticket.window), part)

    def _unstaged(self) -> CheckpointError:
        return CheckpointError(f"{self._name} was not saved: its process died before all was copied.")

    def check(self) -> None:
        if self._ticket.is_aborted:
            raise SaveAborted.of(self._name)

    def advance(self, nbytes: int) -> None:
        with self._counting:
            self._ticket.progress += nbytes

    def note_read(self, spans: Sequence[Span]) -> None:
        self._live_bytes.note_read(spans)

    def note_written(self) -> None:
        self._order.save.plan.payloads.clear()  # an orphan may wait long for other ranks, and needs no memory for that
        self._trainer.tell(tickets.WRITTEN)

    def check_before_commit(self) -> None:
        has_consent = self._trainer.ask(tickets.MAY_I_COMMIT)
        self.check()
        if has_consent:
            self._has_read_frozen = False
        elif self._has_read_frozen or not self._ticket.is_staging_complete:
            raise self._unstaged()
        if self.is_orphan:
            self._guard.check()

    def gather(self, written: Written) -> list[Written] | None:
        self._ticket.put(written)
        has_answered = self._trainer.ask(tickets.GATHER)
        self.check()
        return self._ticket.get() if has_answered else None


class _TrainersPayload(Payload):
    """Bytes that were not staged. The trainer passes them through the ticket's window."""

    def __init__(self, save: _HelperSave, number: int) -> None:
        self._save, self._number = save, number

    def fill(self, start: int, out: memoryview) -> None:
        self._save.read_from_trainer(self._number, start, out)


class _Helper:
    def __init__(self, trainer: _Trainer) -> None:
        self._trainer, self._writer, self._own_versions = trainer, FileWriter(), OwnVersions()

    def serve(self) -> None:
        trainer = self._trainer
        trainer.tell(tickets.STARTED)
        while (request := trainer.listen()) is not None:
            if request[0] == tickets.GO:
                self._take_up(*trainer.tickets.pop(request[1]), is_its_turn=True)
            elif request[0] == tickets.PREPARE:
                with suppress(Exception):  # the save meets it again, and reports it
                    self._writer.prepare(request[1])
        while trainer.tickets:
            self._take_up(*trainer.tickets.pop(next(iter(trainer.tickets))), is_its_turn=False)

    def _take_up(self, ticket: Ticket, memory: list[int], *, is_its_turn: bool) -> None:
        outcome: object
        order: Order | None = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome = self._carry_out(ticket, order := ticket.get(), memory, is_its_turn)
            except Exception as error:
                outcome = portable_error(error)
                if self._trainer.is_gone:
                    for commit in order.save.commits if order else ():
                        commit.abandon(is_agreed=False)
                    if not isinstance(error, SaveAborted):
                        with suppress(OSError):
                            print(f"h5ckpt: a background save FAILED after its process died: {error}", file=sys.stderr)
        if order is not None and self._trainer.is_gone and isinstance(order.save.location, LocalPath):
            markers.remove_if_stale(*os.path.split(markers.marker_of(order.save.location.identity)))
        ticket.put((outcome, [(str(seen.message), seen.category) for seen in caught if seen.category is UserWarning]))
        _close(ticket, memory)
        self._trainer.tell(tickets.DONE)

    def _carry_out(self, ticket: Ticket, order: Order, memory: list[int], is_its_turn: bool) -> Written:
        place = order.save.location
        assert isinstance(place, Place)
        logger.setLevel(order.settings["log_level"])
        place.adopt_settings(order.settings)
        guard = OrphanGuard(order, self._own_versions, is_trainer_alive=is_its_turn and not self._trainer.is_gone)
        control = _HelperSave(self._trainer, ticket, order, guard)
        if not is_its_turn:
            control.check_before_commit()  # nothing is written for a save that could not be committed
        control.attach_payloads(memory)
        while memory:
            os.close(memory.pop())
        written = execute(order.save, control, self._writer)
        guard.note_commit(is_orphan=control.is_orphan)
        return written


def portable_error(error: Exception) -> Exception:
    """Give an error that survives pickling, and that says where it came from."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = CheckpointError(f"{type(error).__name__}: {error}")
    if not isinstance(error, OSError | CheckpointError) and hasattr(copy, "add_note"):
        copy.add_note("In the helper process:\n" + "".join(traceback.format_tb(error.__traceback__)))
    return copy


def ignore_job_signals() -> None:
    for name in JOB_SIGNALS:  # they have been blocked since before this program began
        signal.signal(getattr(signal, name), signal.SIG_IGN)


def main(fd: int, trainer_pid: int) -> None:
    ignore_job_signals()
    trainer = _Trainer(socket.socket(fileno=fd), trainer_pid)
    logger.addHandler(_Forwarding(trainer))
    _Helper(trainer).serve()
    os._exit(0)  # nothing is left to tidy, and the trainer may be waiting
