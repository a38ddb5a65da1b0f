"""Who carries out a save: this thread, or the helper process."""

import dataclasses
import itertools
import pickle
import re
import signal
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from h5ckpt._errors import CheckpointError, logger, warn
from h5ckpt._runtime import system
from h5ckpt._runtime.memory import address_of, copy_from, live_shared
from h5ckpt._runtime.processes import HelperProcess, Message, can_start_helpers
from h5ckpt._runtime.signals import POLL_SECONDS
from h5ckpt._storage.locations import Place
from h5ckpt._storage.records import Span
from h5ckpt._tree.datasets import BytesPayload, PartlyStaged, Payload
from h5ckpt._write.files import FileWriter, execute
from h5ckpt._write.helper import (
    ANSWER,
    DONE,
    DROP,
    FILL_WINDOW,
    GATHER,
    GO,
    LIVE_BYTES_READ,
    MAY_I_COMMIT,
    PREPARE,
    TICKET,
    WINDOW_BYTES,
    WRITTEN,
    Order,
    Ticket,
)
from h5ckpt._write.plan import Control, FilePlan, SavePlan, Written
from h5ckpt._write.writer import Gatherer


class Handover:
    """A save that the helper knows of. If the trainer dies, the helper carries it out, provided that it is staged."""

    def __init__(self, helper: HelperProcess, ticket: Ticket) -> None:
        self.helper, self.ticket = helper, ticket

    def withdraw(self) -> None:
        """Call before the shared memory is used again."""
        self.ticket.abort()
        if self.ticket.fd >= 0:
            self.ticket.close()
            self.helper.channel.tell(DROP, self.ticket.number)


class HelperDied(Exception):
    pass


class HelperClient:
    """Passes on what the save in the helper tells and asks, until that save is over."""

    def __init__(self, handover: Handover, save: SavePlan, control: Control) -> None:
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
        if channel.socket.fileno() < 0:
            raise EOFError
        channel.send(GO, ticket.number)
        while True:
            word, detail, _ = self._helper.receive() if channel.is_readable(POLL_SECONDS) else Message("")
            self._control.advance(-self._progress + (progress := ticket.progress))
            self._progress = progress
            if word == DONE:
                return ticket.get()
            try:
                self._take(word, detail)
            except Exception as error:
                self._refusal = self._refusal or error
                ticket.abort()
            if word in (FILL_WINDOW, MAY_I_COMMIT, GATHER):
                channel.send(ANSWER)

    def _take(self, word: str, detail: Any) -> None:
        control = self._control
        if word == LIVE_BYTES_READ:
            self.can_be_redone = False
            control.note_live_bytes_read()
        elif word == WRITTEN:
            self.can_be_redone = False
            control.note_written()
        control.check()
        if word == FILL_WINDOW:
            self._fill_window(detail)
        elif word == MAY_I_COMMIT:
            control.check_before_commit()
            self.may_commit = self._refusal is None and not self.can_be_redone
        elif word == GATHER:
            self._ticket.put(control.gather(self._ticket.get()))

    def _fill_window(self, span: Span) -> None:
        payload, out = self._plan.payloads[span.record], self._ticket.window[: span.stop - span.start]
        if not payload.is_on_device(span.start):
            return payload.fill(span.start, out)
        with self._gatherer.copied([span], [0], len(out), WINDOW_BYTES) as pinned:
            copy_from(address_of(pinned), out)


WORKERS = ("auto", "thread", "process")
# Below both of these, a thread is done before it can slow training much.
_LARGE_BYTES = 32 << 20
_MANY_RECORDS = 1000


class _Described(NamedTuple):
    """Where a save's payloads lie in shared memory. It serves again while the structure stays the same."""

    fds: list[int]
    places: dict[int, tuple[int, int]]  # of each record, the position of its memory in `fds`, and an offset
    pickled: bytes


class Workers:
    def __init__(self, choice: str) -> None:
        self._choice = choice if can_start_helpers() else "thread"
        self._helper: HelperProcess | None = None
        self._starting = threading.Lock()
        self._writer = FileWriter()
        self._numbers = itertools.count()
        self._described: weakref.WeakKeyDictionary[Any, _Described] = weakref.WeakKeyDictionary()

    def may_use_helper(self, state_size: tuple[int, int]) -> bool:
        """Takes the count of tensors and of bytes."""
        is_large = state_size[0] >= _MANY_RECORDS or state_size[1] >= _LARGE_BYTES
        return is_large if self._choice == "auto" else self._choice == "process"

    def prepare(self, state_size: tuple[int, int], plans: Sequence[FilePlan]) -> bool:
        """Start the worker for saves of this size, and have it plan these files. Returns whether it is the helper."""
        plans = [dataclasses.replace(plan, payloads={}) for plan in plans if not plan.codecs]
        if not self.may_use_helper(state_size):
            self._writer.prepare(plans)
            return False
        helper = self._running_helper()
        with closing(Ticket.issue(next(self._numbers), plans)) as ticket:
            helper.channel.send(PREPARE, ticket.number, [ticket.fd])
        return True

    def hand_over(self, save: SavePlan, live_bytes: Mapping[int, int], structure_id: object = None) -> Handover | None:
        """Tell the helper of a save, if it can reach the destination, and no payload streams from another file."""
        place, plan = save.location if save.output is None else save.output.location, save.plan
        if not isinstance(place, Place) or not (save.output is None or place.is_reachable_from_other_processes()):
            return None
        payloads, records, described = plan.payloads, plan.spec.records, self._describe(plan, structure_id)
        carried, frozen = {}, []
        is_all_staged = len(payloads) == len(described.places)
        if not is_all_staged:
            for number in payloads.keys() - described.places.keys() - live_bytes.keys():
                if isinstance(payloads[number], BytesPayload) or not records[number].nbytes:
                    carried[number] = payloads[number] if records[number].nbytes else BytesPayload(b"")
                elif plan.frozen.get(number):
                    frozen.append(number)
                else:
                    return None
        order = Order(
            _bare(save, carried),
            described.pickled,
            dict(live_bytes),
            frozen,
            time.time_ns(),
            save.replaces and save.replaces.version_if_cheap(),
            place.process_settings(),
        )
        try:
            helper, ticket = self._running_helper(), Ticket.issue(next(self._numbers), order)
        except OSError as error:
            self._fall_back_to_thread(f"it cannot be started ({error})")
            return None
        with suppress(OSError):  # a helper that has just died is found out when its turn comes
            helper.channel.send(TICKET, ticket.number, [ticket.fd, *described.fds])
        return Handover(helper, ticket)

    def _describe(self, plan: FilePlan, structure_id: object) -> _Described:
        if structure_id is None or structure_id not in self._described:
            places, fds = _places_in_shared_memory(plan.payloads)
            described = _Described(fds, places, pickle.dumps((plan.spec.records, places), pickle.HIGHEST_PROTOCOL))
            return described if structure_id is None else self._described.setdefault(structure_id, described)
        return self._described[structure_id]

    def _running_helper(self) -> HelperProcess:
        with self._starting:
            helper = self._helper
            if helper is None or helper.process.poll() is not None or helper.rights != system.file_rights():
                # The old one lasts as long as its handovers do.
                helper = self._helper = HelperProcess(Ticket.__module__)
            return helper

    def _fall_back_to_thread(self, reason: str) -> None:
        message = f"Saves are written by a thread, as the helper process is of no use here: {reason}."
        if self._choice == "process":
            warn(message)
        else:
            logger.info(message)
        self._choice = "thread"

    def execute(self, save: SavePlan, control: Control, handover: Handover | None) -> Written:
        if handover is not None:
            logger.debug("%s: written by process %d", save.location.name, handover.helper.process.pid)
            client = HelperClient(handover, save, control)
            try:
                written = client.until_done()
                save.location.forget_listings()
                return written
            except HelperDied:
                self._recover_from_helper_death(handover.helper, save, client)
        return execute(save, control, self._writer)

    def _recover_from_helper_death(self, helper: HelperProcess, save: SavePlan, client: HelperClient) -> None:
        """Remove what the helper left. Returns only if its save can be done again."""
        helper.stop()
        name, ending = save.location.name, f"ended with status {helper.process.returncode}"
        if save.output is not None and isinstance(place := save.output.location, Place):
            place.parent().remove_abandoned(re.compile(".*", re.DOTALL), only_of=helper.process.pid)
        if not client.can_be_redone:
            state = "the whole of the old checkpoint or of this one" if client.may_commit else "what it held before"
            raise CheckpointError(
                f"{name} {'may not have been' if client.may_commit else 'was not'} saved: the helper process "
                f"{ending} after the state at the call was given up. The path holds {state}. Save again."
            )
        if not helper.has_started and helper.process.returncode != -signal.SIGKILL:
            self._fall_back_to_thread(f"it {ending} as it started")
        else:
            logger.warning("%s: the helper process %s, so a thread writes this save", name, ending)

    def close(self) -> None:
        if self._helper is not None:
            self._helper.stop()
            self._helper = None


def _bare(save: SavePlan, carried: Mapping[int, Payload]) -> SavePlan:
    """Return the plan without its records, and with only these payloads."""
    if save.output is None:
        return save
    spec = dataclasses.replace(save.plan.spec, records=[])
    plan = dataclasses.replace(save.plan, spec=spec, payloads=dict(carried), device_buffers=None)
    return dataclasses.replace(save, output=save.output._replace(plan=plan))


def _places_in_shared_memory(payloads: Mapping[int, Payload]) -> tuple[dict[int, tuple[int, int]], list[int]]:
    live = live_shared()
    places: dict[int, tuple[int, int]] = {}
    fds: list[int] = []
    which = low = high = 0
    for number, payload in payloads.items():
        address = (payload.staged if isinstance(payload, PartlyStaged) else payload).address
        if not low <= address < high:
            memory = next((memory for memory in live if 0 <= address - memory.address < memory.nbytes), None)
            if memory is None:
                continue
            if memory.fd not in fds:
                fds.append(memory.fd)
            which, low, high = fds.index(memory.fd), memory.address, memory.address + memory.nbytes
        places[number] = which, address - low
    return places, fds
