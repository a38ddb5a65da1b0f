"""The helper process, and the tickets by which it knows of saves."""

import mmap
import os
import pickle
import struct
import sys
import threading
import warnings
from collections.abc import Hashable, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from h5ckpt._errors import CheckpointError, SaveAborted
from h5ckpt._runtime.memory import address_of, copy_from
from h5ckpt._runtime.processes import Channel, channel_to_parent, portable_error
from h5ckpt._storage import temporaries
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place
from h5ckpt._storage.records import Span
from h5ckpt._tree.datasets import MemoryPayload, PartlyStaged, Payload
from h5ckpt._write.files import FileWriter, execute
from h5ckpt._write.plan import Control, LiveBytes, SavePlan, Written

# A ticket is one save for the helper process: its plan, flags that both processes see, and a window for live bytes.


# The trainer's messages. It sends TICKET at the call, and GO at the save's turn. The helper may then ask FILL_WINDOW,
# and goes on with LIVE_BYTES_READ, WRITTEN, MAY_I_COMMIT and DONE.
TICKET, GO, DROP, ANSWER, PREPARE = "ticket", "go", "drop", "answer", "prepare"
# The helper's. The trainer answers those in the second row.
LIVE_BYTES_READ, WRITTEN, DONE = "live bytes read", "written", "done"
FILL_WINDOW, MAY_I_COMMIT, GATHER = "fill window", "may I commit", "gather"

WINDOW_BYTES = 4 << 20
_VALUE_OFFSET = mmap.PAGESIZE + WINDOW_BYTES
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


# An orphan is a helper whose trainer has died. It must not replace what a restarted job has saved.


_VERSIONS_KEPT = 64


class OwnVersions(dict[Hashable, Hashable]):
    """The version of what this helper last committed at each place. Later tickets were issued before that."""


class OrphanGuard:
    def __init__(self, order: Order, own: OwnVersions, *, is_trainer_alive: bool) -> None:
        self._order, self._place, self._own = order, order.save.replaces, own
        self._older = {order.version}
        if self._place is not None:
            self._older.add(own.get(self._place.identity, order.version))
            if is_trainer_alive:  # then its own earlier saves are in place, and no restarted job has run
                with suppress(OSError):  # a role that may only write cannot ask, and the answer is seldom needed
                    self._older = {self._place.version()}

    def check(self) -> None:
        save = self._order.save
        if self._place is not None:
            if self._place.version() not in self._older and not self._is_from_earlier_orphan():
                raise CheckpointError(
                    f"{save.location.name} was not saved: its process died, and a newer file is there."
                )
            for check in save.orphan_checks:
                check()

    def _is_from_earlier_orphan(self) -> bool:
        """Such a file is dated before this save's call, though it appeared after it."""
        with suppress(FileNotFoundError):
            if isinstance(self._place, LocalPath):
                status = os.stat(self._place.path)
                return status.st_mtime_ns < self._order.called_at_ns <= status.st_ctime_ns
        return False

    def note_commit(self, *, is_orphan: bool) -> None:
        if self._place is None:
            return
        if len(self._own) > _VERSIONS_KEPT:
            del self._own[next(iter(self._own))]
        with suppress(OSError):
            if is_orphan and isinstance(self._place, LocalPath):  # so that a later job's orphan may replace it
                os.utime(self._place.path, ns=(self._order.called_at_ns,) * 2)
            self._own[self._place.identity] = self._place.version()


# The helper process. It carries out saves from shared memory, out of reach of the trainer's GIL and of its death.


_PARENT_CHECK_SECONDS = 1.0


class _Trainer:
    """The process that this one serves."""

    def __init__(self, channel: Channel, pid: int) -> None:
        self._channel, self.tell, self._pid, self._hung_up = channel, channel.tell, pid, False
        self.tickets: dict[int, tuple[Ticket, list[int]]] = {}  # in order, each with its shared memory

    @property
    def is_gone(self) -> bool:
        return self._hung_up or os.getppid() != self._pid

    def ask(self, word: str, detail: object = None) -> bool:
        """Return whether it has answered. If it refuses, it aborts the ticket first."""
        self.tell(word, detail)
        return (self.listen() or (None,))[0] == ANSWER

    def listen(self) -> tuple[str, Any] | None:
        """Return its next request, or None once there will be no more."""
        while not self._hung_up:
            # A child that it forked behind Python's back could keep the socket open.
            if not self._channel.is_readable(_PARENT_CHECK_SECONDS):
                self._hung_up = self.is_gone
                continue
            try:
                word, number, fds = self._channel.receive()
            except ConnectionResetError:  # it left messages of ours unread, but its own are still to be had
                continue
            except EOFError:
                self._hung_up = True
                break
            if word == TICKET:
                self.tickets[number] = Ticket(number, fds[0]), list(fds[1:])
            elif word == PREPARE:
                with closing(Ticket(number, fds[0])) as ticket:
                    return word, ticket.get()
            elif word == DROP and number in self.tickets:
                _close(*self.tickets.pop(number))
            else:
                return word, number
        return None


def _close(ticket: Ticket, memory: list[int]) -> None:
    ticket.close()
    for fd in memory:
        os.close(fd)


class _HelperSave(Control):
    """One ticket, while it is carried out."""

    outlives_trainer = True

    def __init__(self, trainer: _Trainer, ticket: Ticket, order: Order, guard: OrphanGuard) -> None:
        self._trainer, self._ticket, self._order, self._guard = trainer, ticket, order, guard
        self._name = order.save.location.name
        self._live_bytes = LiveBytes(order.live_bytes, lambda: trainer.tell(LIVE_BYTES_READ))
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
        for done in range(0, len(out), WINDOW_BYTES):
            part = out[done : done + WINDOW_BYTES]
            with self._using_window:
                if not self._trainer.ask(FILL_WINDOW, Span(number, start + done, start + done + len(part))):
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
        self._trainer.tell(WRITTEN)

    def check_before_commit(self) -> None:
        has_consent = self._trainer.ask(MAY_I_COMMIT)
        self.check()
        if has_consent:
            self._has_read_frozen = False
        elif self._has_read_frozen or not self._ticket.is_staging_complete:
            raise self._unstaged()
        if self.is_orphan:
            self._guard.check()

    def gather(self, written: Written) -> list[Written] | None:
        self._ticket.put(written)
        has_answered = self._trainer.ask(GATHER)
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
        while (request := trainer.listen()) is not None:
            if request[0] == GO:
                self._take_up(*trainer.tickets.pop(request[1]), is_its_turn=True)
            elif request[0] == PREPARE:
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
                    if order:
                        for commit in order.save.commits:
                            commit.abandon(is_agreed=False)
                    if not isinstance(error, SaveAborted):
                        with suppress(OSError):
                            print(f"h5ckpt: a background save FAILED after its process died: {error}", file=sys.stderr)
        if order is not None and self._trainer.is_gone and isinstance(order.save.location, LocalPath):
            temporaries.remove_if_stale(*os.path.split(temporaries.marker_of(order.save.location.identity)))
        ticket.put((outcome, [(str(seen.message), seen.category) for seen in caught if seen.category is UserWarning]))
        _close(ticket, memory)
        self._trainer.tell(DONE)

    def _carry_out(self, ticket: Ticket, order: Order, memory: list[int], is_its_turn: bool) -> Written:
        place = order.save.location
        assert isinstance(place, Place)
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


def main(fd: int, trainer_pid: int) -> None:
    _Helper(_Trainer(channel_to_parent(fd), trainer_pid)).serve()
    os._exit(0)  # nothing is left to tidy, and the trainer may be waiting
