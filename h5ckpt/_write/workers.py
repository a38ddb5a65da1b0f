"""Who writes a file: this thread, or the helper process."""

import dataclasses
import itertools
import os
import pickle
import re
import select
import signal
import socket
import subprocess
import sys
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from h5ckpt._errors import CheckpointError, logger, warn
from h5ckpt._format.records import Record
from h5ckpt._io.locations import Place
from h5ckpt._runtime import forks, shared_memory, system
from h5ckpt._runtime.latch import POLL_SECONDS
from h5ckpt._tree.payloads import BytesPayload, Payload
from h5ckpt._write import tickets
from h5ckpt._write.files import FileWriter
from h5ckpt._write.helper import JOB_SIGNALS
from h5ckpt._write.plan import Control, Destination, Plan, Written
from h5ckpt._write.tickets import Order, Ticket

WORKERS = ("auto", "thread", "process")
# Below both of these, a thread is done before it can slow training much.
_LARGE_BYTES = 32 << 20
_MANY_RECORDS = 1000
_EXIT_SECONDS = 10
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; from h5ckpt._write.helper import main; main(*map(int, sys.argv[1:3]))"
)


class _Helper:
    """One helper process, which ends when this object does."""

    def __init__(self) -> None:
        self.rights = system.file_rights()
        self.has_started = False
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.channel.settimeout(None)
        forks.close_in_child(self.channel)
        paths = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))  # `sys.path` may have changed since
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, name) for name in JOB_SIGNALS])
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), str(os.getpid()), *paths, home],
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
    """A file that the helper knows of. If the trainer dies, the helper writes it once it is vouched for."""

    def __init__(self, helper: _Helper, ticket: Ticket) -> None:
        self.helper, self.ticket = helper, ticket

    def withdraw(self) -> None:
        """Call before the shared memory is used again."""
        self.ticket.abort()
        if self.ticket.fd >= 0:
            self.ticket.close()
            with suppress(OSError):
                tickets.send(self.helper.channel, tickets.DROP, self.ticket.number)


class _Described(NamedTuple):
    records: list[Record]
    staged: list["weakref.ref[Payload]"]
    elsewhere: set[int]  # the records whose payloads are not in shared memory
    fds: list[int]
    pickled: bytes


class Workers:
    def __init__(self, choice: str) -> None:
        self._choice = choice if system.linux and sys.executable and not hasattr(sys, "frozen") else "thread"
        self._helper: _Helper | None = None
        self._writer = FileWriter()
        self._numbers = itertools.count()
        self._described: _Described | None = None

    def may_use_helper(self, plan: Plan) -> bool:
        if self._choice == "auto":
            return len(plan.payloads) >= _MANY_RECORDS or plan.nbytes >= _LARGE_BYTES
        return self._choice == "process"

    def hand_over(self, plan: Plan, destination: Destination) -> Handover | None:
        """Tell the helper of a file, if it can reach both the bytes and the destination."""
        place = destination.location
        if not isinstance(place, Place) or not place.is_reachable_from_other_processes():
            return None
        if (found := self._describe(plan)) is None:
            return None
        carried = {index: _portable(plan, index) for index in found.elsewhere}
        spec = dataclasses.replace(plan.spec, records=[])
        bare = dataclasses.replace(plan, spec=spec, payloads=carried, device_buffers=None)
        settings = {"log_level": logger.getEffectiveLevel(), **place.process_settings()}
        order = Order(bare, found.pickled, destination, place.version_if_cheap(), settings)
        try:
            helper, ticket = self._running_helper(), Ticket.issue(next(self._numbers), order)
        except OSError as error:
            self._do_without(f"it cannot be started ({error})")
            return None
        with suppress(OSError):  # a helper that has just died is found out when its turn comes
            tickets.send(helper.channel, tickets.TICKET, ticket.number, [ticket.fd, *found.fds])
        return Handover(helper, ticket)

    def _describe(self, plan: Plan) -> "_Described | None":
        """Staged payloads are the same objects from save to save, for as long as they lie in the same places."""
        last, records, payloads = self._described, plan.spec.records, plan.payloads
        staged = [weakref.ref(payload) for payload in payloads.values() if payload.address]
        if (
            last is None
            or (last.records, last.staged) != (records, staged)
            or not last.elsewhere <= payloads.keys()
            or any(not _is_portable(plan, index) for index in last.elsewhere)
        ):
            if (found := _places_in_shared_memory(plan)) is None:
                return None
            pickled = pickle.dumps((records, found[0]), pickle.HIGHEST_PROTOCOL)
            last = self._described = _Described(records, staged, payloads.keys() - found[0], found[1], pickled)
        return last

    def _running_helper(self) -> _Helper:
        helper = self._helper
        if helper is None or helper.process.poll() is not None or helper.rights != system.file_rights():
            helper = self._helper = _Helper()  # the old one lasts as long as its handovers do
        return helper

    def _do_without(self, reason: str) -> None:
        message = f"Saves are written by a thread, as the helper process is of no use here: {reason}."
        warn(message) if self._choice == "process" else logger.info(message)
        self._choice = "thread"

    def write(self, plan: Plan, destination: Destination, control: Control, handover: Handover | None) -> Written:
        if handover is not None:
            logger.debug("%s: written by process %d", destination.location.name, handover.helper.process.pid)
            following = _Following(handover, control)
            try:
                return following.until_done()
            except tickets.BytesNeeded:
                logger.debug("%s: a thread takes over, as a frozen tensor must be read", destination.location.name)
            except _HelperDied:
                self._bury(handover.helper, destination, following)
        return self._writer.write(plan, destination, control)

    def _bury(self, helper: _Helper, destination: Destination, following: "_Following") -> None:
        """Clear up after a helper that has died. Returns only if its save can be done again."""
        helper.stop()
        place, ending = destination.location, f"ended with status {helper.process.returncode}"
        assert isinstance(place, Place)
        place.parent().remove_abandoned(re.compile(".*", re.DOTALL), only_of=helper.process.pid)
        if following.is_written:
            state = "the whole of the old checkpoint or of this one" if following.may_commit else "what it held before"
            raise CheckpointError(
                f"{place.name} {'may not have been' if following.may_commit else 'was not'} saved: the helper process "
                f"{ending} after the staging memory was given up. The path holds {state}. Save again."
            )
        if not helper.has_started and helper.process.returncode != -signal.SIGKILL:
            self._do_without(f"it {ending} as it started")
        else:
            logger.warning("%s: the helper process %s, so a thread writes this save", place.name, ending)

    def close(self) -> None:
        if self._helper is not None:
            self._helper.stop()
            self._helper = None


def _is_portable(plan: Plan, index: int) -> bool:
    return (
        isinstance(plan.payloads[index], BytesPayload)
        or not plan.spec.records[index].nbytes
        or bool(plan.frozen.get(index))
    )


def _portable(plan: Plan, index: int) -> Payload:
    if plan.frozen.get(index):
        return tickets.AbsentPayload()
    return plan.payloads[index] if plan.spec.records[index].nbytes else BytesPayload(b"")


def _places_in_shared_memory(plan: Plan) -> tuple[dict[int, tuple[int, int]], list[int]] | None:
    """Give None if any payload is elsewhere, and cannot carry its bytes along."""
    live = shared_memory.live()
    places: dict[int, tuple[int, int]] = {}
    fds: list[int] = []
    number = low = high = 0
    for index, payload in plan.payloads.items():
        address = payload.address
        if not low <= address < high:
            if _is_portable(plan, index):
                continue
            memory = next((memory for memory in live if 0 <= address - memory.address < memory.nbytes), None)
            if memory is None:
                return None
            fds += [memory.fd] * (memory.fd not in fds)
            number, low, high = fds.index(memory.fd), memory.address, memory.address + memory.nbytes
        places[index] = number, address - low
    return places, fds


class _HelperDied(Exception):
    pass


class _Following:
    """Stands in this process for the writer that runs in the helper."""

    def __init__(self, handover: Handover, control: Control) -> None:
        self._helper, self._ticket, self._control = handover.helper, handover.ticket, control
        self._refusal: Exception | None = None
        self._progress = 0
        self.is_written = self.may_commit = False

    def until_done(self) -> Written:
        try:
            outcome = self._follow()
        except (EOFError, ConnectionError) as error:  # of the channel; those of an upload are in the outcome
            raise _HelperDied from error
        return self._outcome(*outcome)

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
            self._answer(word, detail)

    def _answer(self, word: str | None, detail: Any) -> None:
        if word == tickets.STARTED:
            self._helper.has_started = True
        elif word == tickets.LOG:
            logger.log(detail[0], "%s", detail[1])
        elif word == tickets.WRITTEN:
            self.is_written = True
            self._control.note_written()
        try:
            self._control.check_before_commit() if word == tickets.MAY_I_COMMIT else self._control.check()
        except Exception as error:
            self._refusal = self._refusal or error
            self._ticket.abort()
        if word == tickets.MAY_I_COMMIT:
            self.may_commit = self._refusal is None
            tickets.send(self._helper.channel, tickets.COMMIT if self.may_commit else tickets.DROP, self._ticket.number)

    def _outcome(self, outcome: Written | Exception, warnings: list[tuple[str, type[Warning]]]) -> Written:
        self._ticket.close()
        if isinstance(outcome, Exception):
            raise self._refusal or outcome
        for message, category in warnings:
            warn(message, category)
        return outcome
