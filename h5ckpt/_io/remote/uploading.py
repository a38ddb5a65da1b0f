"""Streams a file to an object store in parts, with no local copy."""

import errno
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from h5ckpt._errors import logger, size_text
from h5ckpt._io.remote.client import MOST_REQUESTS, Remote
from h5ckpt._io.remote.object_stores import Upload
from h5ckpt._io.sinks import Check, SequentialSink, Sink
from h5ckpt._runtime.threads import start_thread

PART_BYTES = 8 << 20
SEQUENTIAL_PART_BYTES = 16 << 20  # larger, as each waits for the reply to the last
_IN_FLIGHT_BYTES = 256 << 20
_MIB = 1 << 20


def part_bytes_for(nbytes: int, kind: type[Upload]) -> int:
    least = SEQUENTIAL_PART_BYTES if kind.is_sequential else PART_BYTES
    return max(least, min(kind.most_part_bytes, -(-nbytes // (kind.most_parts * _MIB)) * _MIB))


class UploadSink(SequentialSink):
    """Sends each part once it is full. The head of a file is written last, so the parts that hold it wait till then."""

    def __init__(self, place: Remote, kind: type[Upload], is_new: bool) -> None:
        self._is_new = is_new
        self._place, self._kind, self.is_sequential = place, kind, kind.is_sequential
        self._filling: dict[int, tuple[bytearray, list[int]]] = {}  # each part, and how much of it is written
        self._sent: set[int] = set()
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        self._needs_cancelling, self._most_in_flight = False, 0

    def open(self, nbytes: int, is_exact: bool) -> Sink:
        if self.is_sequential or is_exact:
            return super().open(nbytes, is_exact)
        self.start(nbytes + nbytes // 8, is_exact=False)
        return self

    def start(self, nbytes: int, is_exact: bool = True) -> None:
        kind = self._kind
        if is_exact and nbytes > kind.most_parts * kind.most_part_bytes:
            problem = f"An object of {size_text(nbytes)} is over the store's limit. Use h5ckpt.distributed.save"
            raise OSError(errno.EFBIG, problem, self._place.name)
        self._upload, self._part_bytes = kind(*self._place.resolve(), nbytes), part_bytes_for(nbytes, kind)
        self._last_part = (nbytes - 1) // self._part_bytes if is_exact else -1
        parallel = max(2, min(MOST_REQUESTS, _IN_FLIGHT_BYTES // self._part_bytes))
        self._most_in_flight = 1 if self.is_sequential else parallel
        self._slots = threading.Semaphore(self._most_in_flight)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while len(rest):
            self._raise_failure()
            number, within = divmod(offset, self._part_bytes)
            piece = rest[: self._part_bytes - within]
            with self._lock:
                assert number not in self._sent
                if number not in self._filling:
                    self._filling[number] = bytearray(self._part_bytes), [0]
                part, written = self._filling[number]
                memoryview(part)[within : within + len(piece)] = piece
                written[0] += len(piece)
                is_full = written[0] == self._part_bytes and number != self._last_part
            if is_full:
                self._send(number, self._part_bytes)
            offset, rest = offset + len(piece), rest[len(piece) :]

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _send(self, number: int, nbytes: int) -> None:
        with self._lock:
            if not self._needs_cancelling:
                self._place.request(lambda system, _: self._upload.begin(system))
                self._needs_cancelling = True
            self._sent.add(number)
            part = self._filling.pop(number)[0] if number in self._filling else bytearray(nbytes)
        del part[nbytes:]

        def send() -> None:
            try:
                self._raise_failure()
                arguments = number, number * self._part_bytes, part
                self._place.request(
                    lambda system, _: self._upload.send(system, *arguments), self._raise_failure, is_bulk=True
                )
            except BaseException as error:
                self._failure = self._failure or error
            finally:
                self._slots.release()

        self._slots.acquire()
        if not start_thread(send, "h5ckpt-upload"):
            send()

    def _wait_for_parts(self) -> None:
        for _ in range(self._most_in_flight):
            self._slots.acquire()
        self._slots.release(self._most_in_flight)

    def commit(self, size: int, check: Check) -> None:
        count = -(-size // self._part_bytes)
        if not size or (count == 1 and not self._sent and not self._place.request(self._kind.needs_temporary_name)):
            whole = bytes(memoryview(self._filling.pop(0)[0])[:size]) if size else b""
            check()
            self._publish(
                lambda system, path, is_new: system.pipe_file(path, whole, **({"mode": "create"} if is_new else {}))
            )
            return
        for number in sorted(set(range(count)) - self._sent):
            if self.is_sequential:
                self._wait_for_parts()
                check()
            self._send(number, min(self._part_bytes, size - number * self._part_bytes))
        self._wait_for_parts()
        self._raise_failure()
        if not self.is_sequential:
            check()
        self._publish(lambda system, _, is_new: self._upload.finish(system, count, is_new))
        self._needs_cancelling = False
        self._place.resolve()[0].invalidate_cache()

    def _publish(self, call: Callable[[Any, str, bool], object]) -> None:
        """A new object is first sent on condition that there is none. Only a writer that lives then insists."""
        if self._is_new:
            with suppress(Exception):  # there is one, or the store knows no such condition
                call(*self._place.resolve(), True)
                return
        self._place.request(lambda system, path: call(system, path, False))

    def close(self) -> None:
        self._filling.clear()
        if self._needs_cancelling:
            self._needs_cancelling, self._failure = False, self._failure or InterruptedError()
            self._wait_for_parts()  # one that arrived after the cancelling would be kept, and charged for
            with suppress(Exception):
                self._upload.cancel(self._place.resolve()[0])
                return
            logger.info("%s: the store may keep the parts of an unfinished upload", self._place.name)
