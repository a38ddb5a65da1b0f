"""The one way in which ranks agree: small pickled messages, over gloo connections that are ours alone.

The program's own group is never used. Our messages could mix with its collectives, and NCCL would synchronize the GPU.
All messages go to or from rank 0, so other ranks connect to each other only to share what they have read.
"""

import copy
import datetime
import pickle
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import torch
import torch.distributed as dist

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, logger
from h5ckpt._ranks.connecting import connect
from h5ckpt._runtime import forks, signals
from h5ckpt._runtime.threads import start_thread
from h5ckpt._tensors import devices, private
from h5ckpt._write.plan import Commit, Written

Value = TypeVar("Value")
Answer = TypeVar("Answer")
Group: TypeAlias = "dist.ProcessGroup | None"

# A message starts with a packet of this size, which holds its length, and the whole of most messages.
_PACKET_BYTES = 1024
_LENGTH_BYTES = 8
_FAILURES_SHOWN = 8
_TAGS_PER_LANE = 1 << 20  # for the buffers of a broadcast
_PATIENT_LANE = 2
_HEARTBEAT_SECONDS = _DISCONNECT_SECONDS = 2.0
_NO_TIMEOUT = datetime.timedelta(days=365)


class RankLost(CheckpointError):
    """A rank died or timed out, so the others cannot agree any more."""


class Failure(NamedTuple):
    """What the other ranks learn of an exception."""

    text: str
    is_damage: bool = False
    errno: int | None = None

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        text = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        return cls(f"On rank {rank}: {text}", isinstance(error, CorruptCheckpointError), getattr(error, "errno", None))

    @classmethod
    def among(cls, messages: Iterable[object]) -> "Failure | None":
        found = [message for message in messages if isinstance(message, Failure)]
        text = "\n".join(failure.text for failure in found[:_FAILURES_SHOWN])
        return found[0]._replace(text=text) if found else None

    def error(self, prefix: str = "") -> CheckpointError:
        error = (CorruptCheckpointError if self.is_damage else CheckpointError)(prefix + self.text)
        vars(error)["errno"] = self.errno
        return error


class Ranks:
    """Every rank must make the same calls in the same order. Without a group, it stands for this process alone."""

    def __init__(self, group: Group = None, purpose: str = "calls") -> None:
        self.rank, self.size = (0, 1) if group is None else rank_and_size(group)
        self.timeout_seconds, self._patience = 0.0, list[datetime.timedelta]()
        self._gloo: list[Any] = []  # empty once closed; all lanes share the list
        self._tag, self._lock = 0, forks.PerProcess(threading.RLock)
        if self.size > 1:
            timeout = private.timeout_of(group) or dist.constants.default_pg_timeout
            self.timeout_seconds = timeout.total_seconds()
            forks.leak_in_child(self)  # its destructor would join threads that a child does not have
            try:
                self._gloo.append(connect(group, purpose, timeout))
                self.any_of()  # gloo connects two ranks at their first message
            except TimeoutError as error:
                raise RankLost(f"The ranks cannot agree, as a rank died or timed out ({error}).") from None
            except RuntimeError as error:
                if isinstance(error, CheckpointError) and not isinstance(error, RankLost):
                    raise
                raise RankLost(
                    f"The ranks could not connect through gloo ({error.__context__ or error}). Set GLOO_SOCKET_IFNAME "
                    "to a network interface that joins all hosts, and `ulimit -n` to over three files for each rank."
                ) from None

    @property
    def is_closed(self) -> bool:
        return self.size > 1 and not self._gloo

    def lane(self, tag: int, is_patient: bool = False) -> "Ranks":
        """Return the same connections for another series of messages, which may overtake ours or lag behind them.

        A patient lane waits without a timeout, so it needs a `Heartbeat` beside it.
        """
        lane = copy.copy(self)
        lane._tag, lane._lock = tag, forks.PerProcess(threading.RLock)
        lane._patience = [_NO_TIMEOUT] if is_patient else []
        forks.leak_in_child(lane)
        return lane

    def close(self) -> None:
        """Drop the connections, of all lanes. A rank that still waits for this one then fails at once."""
        ending = self._gloo[:]
        self._gloo.clear()
        if ending:  # gloo's destructor sometimes never returns once a peer has died, so we do not wait long for it
            with suppress(RuntimeError):  # at exit, no thread may be started
                (thread := threading.Thread(target=ending.clear, name="h5ckpt-disconnect", daemon=True)).start()
                thread.join(_DISCONNECT_SECONDS)

    def all(self, task: Callable[[], Value]) -> list[Value]:
        """Run `task` here, and return every rank's result. If it raises on any rank, raise on all."""
        return self.reduce_scatter(task, lambda results: [results] * self.size)

    def all_patiently(self, task: Callable[[], Value]) -> list[Value]:
        """Like `all`, for a task that may outlast the group's timeout, such as a download."""
        if self.size == 1:
            return [task()]
        with self.exclusively():
            self.any_of()
            heartbeat = Heartbeat(self.lane(_PATIENT_LANE + 1))
            try:
                return self.lane(_PATIENT_LANE, is_patient=True).all(task)
            finally:
                heartbeat.stop()

    def reduce_scatter(
        self, map_fn: Callable[[], Value], reduce_fn: Callable[[list[Value]], list[Answer]], prefix: str = ""
    ) -> Answer:
        """Run `map_fn` on every rank, and have rank 0 reduce the results to one answer for each.

        If either raises on any rank, raise on all. The message on the other ranks starts with `prefix`.
        """
        if self.size == 1:
            return reduce_fn([map_fn()])[0]
        with self.failing_together():
            message = map_fn()
        error: Exception | None = None
        answers: list[Any] = []
        try:
            with self.exclusively():
                if messages := self.gather(message):
                    try:
                        failure = Failure.among(messages)
                        answers = [failure] * self.size if failure else reduce_fn(messages)
                    except Exception as raised:
                        error, answers = raised, [Failure.of(raised, 0)] * self.size
                answer = self.scatter(answers)
        except RankLost as lost:
            raise RankLost(f"{prefix}{lost}") from None
        if isinstance(answer, Failure):
            raise error or answer.error(prefix)
        return answer

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """For the work before a `reduce_scatter`. If it raises here, the other ranks raise in theirs."""
        try:
            yield
        except BaseException as error:
            with suppress(RankLost), self.exclusively():
                self.scatter([Failure.among(self.gather(Failure.of(error, self.rank)))] * self.size)
            raise

    def gather(self, message: Value) -> list[Value]:
        """Return the message of every rank on rank 0, and an empty list on the others."""
        if self.rank:
            self._send({0: message})
            return []
        return [message, *self._receive(range(1, self.size))]

    def scatter(self, answers: list[Answer]) -> Answer:
        """Return this rank's own of rank 0's answers."""
        if self.rank:
            return self._receive(range(1))[0]
        self._send(dict(enumerate(answers[1:], 1)))
        return answers[0]

    def any_of(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether any rank has it set."""
        return self.reduce_scatter(lambda: flags, lambda said: [list(map(any, zip(*said, strict=True)))] * self.size)

    @contextmanager
    def broadcasting(self, buffers: Iterable[tuple[int, Iterable[int], memoryview]]) -> Iterator[None]:
        """Have each buffer go from its source rank to the other ranks of its team, while the body runs.

        Pass the buffers of this rank's teams, each as source, team and memory, in an order that all ranks share.
        The transfers are completed even if the body raises, so that no rank is left waiting.
        """
        works, counts = [], Counter[int]()
        with self._noticing_loss():
            for source, team, buffer in buffers:
                method = "send" if source == self.rank else "recv"
                for peer in [rank for rank in team if rank != source] if source == self.rank else [source]:
                    counts[peer] += 1
                    tag = (self._tag + 1) * _TAGS_PER_LANE + counts[peer]
                    works.append(getattr(self._connection(), method)([_as_tensor(buffer)], peer, tag))
        try:
            yield
        finally:
            with self._noticing_loss():
                for work in works:
                    work.wait()

    def _send(self, messages: Mapping[int, object]) -> None:
        packets: dict[int, list[torch.Tensor]] = {}  # by id, as many ranks often get the same message
        for message in messages.values():
            if id(message) not in packets:
                raw = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
                raw = (len(raw) + _LENGTH_BYTES).to_bytes(_LENGTH_BYTES, "little") + raw
                parts = raw[:_PACKET_BYTES].ljust(_PACKET_BYTES), raw[_PACKET_BYTES:]
                packets[id(message)] = [_as_tensor(bytearray(part)) for part in parts if part]
        self._transfer("send", [(rank, part) for rank, message in messages.items() for part in packets[id(message)]])

    def _receive(self, ranks: range) -> list[Any]:
        firsts = {rank: bytearray(_PACKET_BYTES) for rank in ranks}
        self._transfer("recv", [(rank, _as_tensor(first)) for rank, first in firsts.items()])
        lengths = {rank: int.from_bytes(first[:_LENGTH_BYTES], "little") for rank, first in firsts.items()}
        rests = {rank: bytearray(max(0, length - _PACKET_BYTES)) for rank, length in lengths.items()}
        self._transfer("recv", [(rank, _as_tensor(rest)) for rank, rest in rests.items() if rest])
        return [pickle.loads(firsts[rank][_LENGTH_BYTES:] + rests[rank]) for rank in ranks]

    def _transfer(self, method: str, packets: list[tuple[int, torch.Tensor]]) -> None:
        if packets:
            with self._noticing_loss():
                for work in [getattr(self._connection(), method)([part], rank, self._tag) for rank, part in packets]:
                    work.wait(*self._patience)

    def _connection(self) -> Any:
        with suppress(IndexError):
            return self._gloo[0]
        raise RuntimeError("the connection was lost earlier")

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Keep other threads and signal handlers from starting an exchange in the middle of this one."""
        with signals.held():
            if self.size > 1:
                signals.hand_over_queue()  # another rank may be waiting for a save that is queued here
            with self._lock.get():
                yield

    @contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.close()
            raise RankLost(f"The ranks cannot agree, as a rank died or timed out ({error}).") from None


def _as_tensor(raw: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(raw, dtype=torch.uint8)


SOLO = Ranks()


class Heartbeat:
    """Shows from a thread that this rank lives, until every rank has called `stop`.

    If one stays silent for the group's timeout, gloo fails every wait on these connections, a patient lane's too.
    """

    def __init__(self, lane: Ranks) -> None:
        self._lane, self._is_done, self._has_ended = lane, threading.Event(), threading.Event()
        self._is_running = start_thread(self._beat, "h5ckpt-heartbeat")

    def _beat(self) -> None:
        pause = min(_HEARTBEAT_SECONDS, self._lane.timeout_seconds / 4)
        try:
            with suppress(RankLost):
                while self._lane.any_of(not self._is_done.wait(pause))[0]:
                    pass
        finally:
            self._has_ended.set()

    def stop(self) -> None:
        self._is_done.set()
        if self._is_running:
            self._has_ended.wait()
        else:
            self._beat()


class _Connection(Protocol):
    @property
    def is_closed(self) -> bool: ...


Connected = TypeVar("Connected", bound=_Connection)


class ByGroup(Generic[Connected]):
    """Connects each process group once, and again after a loss. That lasts until `clear` or the end of the group."""

    def __init__(self, make: Callable[[Group], Connected]) -> None:
        self._make = make
        self._values: weakref.WeakKeyDictionary[Any, Connected] = weakref.WeakKeyDictionary()
        self._locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def of(self, group: Group) -> Connected:
        """None stands for all ranks, or for this process if there is no process group."""
        group = resolved(group)
        key = group or self
        with self._locks.setdefault(key, threading.RLock()):  # two threads must not both connect
            if key not in self._values or self._values[key].is_closed:
                self._values[key] = self._make(group)
            return self._values[key]

    def clear(self) -> list[Connected]:
        """Forget the values, and return them."""
        values = list(self._values.values())
        self._values.clear()
        return values


# For calls that belong to no saver or manager. The first call for a group connects its ranks, so all must make it.
ranks_of = ByGroup(Ranks).of


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def resolved(group: Group) -> Group:
    """Return the group that is meant, or None for this process alone."""
    if not is_distributed():
        return None
    if group is not None:
        rank_and_size(group)  # a rank outside the group has a mere number in its place
    return group or dist.group.WORLD


def rank_and_size(group: Group = None) -> tuple[int, int]:
    if not is_distributed():
        return 0, 1
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("This rank is not in the process group that was passed. Make the call on its members only.")
    return rank, dist.get_world_size(group)


def guess_local_ranks() -> int:
    """For launchers that do not say how many ranks share this machine: one for each GPU, or all if there is none."""
    world_size = rank_and_size()[1]
    return 1 if world_size == 1 else min(world_size, devices.count() or world_size)


# How the ranks of a save come to one outcome, from their queues' threads.


_SAVES_PENDING_AT_MOST = 1 << 20  # each has two lanes of its own


class Agreement:
    """Every rank reports to rank 0 once, and then hears from it once. A rank that lives may take any time."""

    def __init__(self, name: str) -> None:
        self._name, self.has_begun, self._has_reported = name, False, False
        self._lost: RankLost | None = None
        self._failure: Failure | None = None

    def begin(self, ranks: Ranks, number: int, commit: Commit) -> None:
        """Call once the ranks have planned the save. From then on they count on this one, whatever goes wrong here."""
        tag = 2 * (number % _SAVES_PENDING_AT_MOST) + 1
        self._ranks, self._commit = ranks.lane(tag, is_patient=True), commit
        self._heartbeat, self.has_begun = Heartbeat(ranks.lane(tag + 1)), True

    def gather(self, written: Written) -> list[Written] | None:
        """On rank 0, just before it commits."""
        reports = self._report(written)
        if self._failure is not None:
            raise self._failure.error(f"{self._name} was not saved. ")
        return reports

    def _report(self, report: Written | Failure) -> list[Written] | None:
        self._has_reported = True
        try:
            said = self._ranks.gather(report._replace(frozen={}) if type(report) is Written else report)
        except RankLost as lost:
            self._lost = lost
            return None
        self._failure = Failure.among(said)
        return [report for report in said if isinstance(report, Written)]

    def conclude(self, execute: Callable[[], Written]) -> Written:
        """Do this rank's part, and return the outcome of the whole save."""
        error: BaseException | None = None
        own: Written | Failure
        try:
            own = execute()
        except BaseException as raised:
            error, own = raised, Failure.of(raised, self._ranks.rank)
        if not self._has_reported:
            self._report(own)
        try:
            outcome = self._ranks.scatter([self._failure or own] * self._ranks.size)
        except RankLost as lost:
            return self._without_agreement(own, error, self._lost or lost)
        finally:  # this also keeps rank 0 from closing its connections before the others have heard from it
            self._heartbeat.stop()
        if isinstance(outcome, Failure):
            self._commit.abandon(is_agreed=True)
            raise error or outcome.error(f"{self._name} was not saved. ")
        assert isinstance(own, Written)
        return own._replace(nbytes=outcome.nbytes, reused_bytes=outcome.reused_bytes)

    def _without_agreement(self, own: Written | Failure, error: BaseException | None, lost: RankLost) -> Written:
        if isinstance(own, Failure):
            self._commit.abandon(is_agreed=False)
        elif self._ranks.rank == 0:
            logger.warning("%s is saved, but the other ranks could not be told. %s", self._name, lost)
            return own
        raise CheckpointError(
            f"{self._name} may not have been saved. {lost} "
            "The folder holds the whole of the previous checkpoint or of this one."
        ) from error
