"""Streams a file to an object store in parts, with no local copy."""

import errno
import hashlib
import posixpath
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from h5ckpt._errors import logger, size_text
from h5ckpt._runtime.threads import start_thread
from h5ckpt._storage.client import MOST_REQUESTS, Remote
from h5ckpt._storage.sinks import Check, SequentialSink, Sink
from h5ckpt._storage.temporaries import temporary_name

# How each object store takes one object in parts. Nothing is visible before `finish`.


class Upload(ABC):
    """Each method is one request, and may be repeated. `system` is fsspec's client."""

    most_parts: int
    most_part_bytes: int
    is_sequential = False  # then it needs the size first, and its last part publishes the object

    def __init__(self, system: Any, path: str, nbytes: int) -> None:
        self._bucket, self._key, version = system.split_path(path)
        self._nbytes = nbytes
        if version or "?versionId=" in path:
            raise ValueError(f"{path} names one version of an object, which cannot be written. Choose another name.")

    @staticmethod
    def needs_temporary_name(system: Any, path: str) -> bool:
        """Return whether an object there would show, in the old one's place, from its first byte."""
        return False

    def begin(self, system: Any) -> None:
        pass

    @abstractmethod
    def send(self, system: Any, number: int, offset: int, data: bytearray) -> None: ...

    def finish(self, system: Any, count: int, is_new: bool) -> None:
        pass

    def cancel(self, system: Any) -> None:
        pass


def _dropped() -> OSError:
    return OSError(errno.ECANCELED, "The store dropped the upload before it was complete. Save again")


class S3Upload(Upload):
    most_parts, most_part_bytes = 10_000, 5 << 30

    def _call(self, system: Any, method: str, **arguments: Any) -> Any:
        return system.call_s3(method, Bucket=self._bucket, Key=self._key, **arguments)

    def begin(self, system: Any) -> None:
        self._parts: dict[int, dict[str, Any]] = {}
        self._id = self._call(system, "create_multipart_upload")["UploadId"]
        # An upload that was begun with an algorithm must list each part's checksum at its completion.
        self._algorithm = system.s3_additional_kwargs.get("ChecksumAlgorithm", "none").upper()

    def send(self, system: Any, number: int, offset: int, data: bytearray) -> None:
        reply = self._call(system, "upload_part", UploadId=self._id, PartNumber=number + 1, Body=data)
        wanted = "ETag", f"Checksum{self._algorithm}"
        self._parts[number] = {"PartNumber": number + 1, **{name: reply[name] for name in wanted if name in reply}}

    def finish(self, system: Any, count: int, is_new: bool) -> None:
        parts = [self._parts[number] for number in range(count)]
        try:
            self._call(
                system,
                "complete_multipart_upload",
                UploadId=self._id,
                MultipartUpload={"Parts": parts},
                **({"IfNoneMatch": "*"} if is_new else {}),
            )
        except FileNotFoundError:  # MinIO and others say so if the upload was completed, and that reply was lost
            if not self._is_made_of(system, parts):
                raise _dropped() from None

    def _is_made_of(self, system: Any, parts: list[dict[str, Any]]) -> bool:
        """The ETag of an object of parts is the MD5 of theirs, and their number."""
        with suppress(FileNotFoundError, ValueError):
            tags = b"".join(bytes.fromhex(part["ETag"].strip('"')) for part in parts)
            expected = f"{hashlib.md5(tags, usedforsecurity=False).hexdigest()}-{len(parts)}"
            return bool(self._call(system, "head_object")["ETag"].strip('"') == expected)
        return False

    def cancel(self, system: Any) -> None:
        self._call(system, "abort_multipart_upload", UploadId=self._id)


class AzureUpload(Upload):
    """Azure cannot cancel: blocks that are never committed expire after a week."""

    most_parts, most_part_bytes = 50_000, 4000 << 20

    def _call(self, system: Any, method: str, *arguments: Any, **options: Any) -> None:
        from fsspec.asyn import sync

        async def call() -> None:
            async with system.service_client.get_blob_client(self._bucket, self._key) as blob:
                await getattr(blob, method)(*arguments, **options)

        sync(system.loop, call)

    def begin(self, system: Any) -> None:
        self._prefix = secrets.token_hex(13)  # so that two writers' blocks never mix

    def send(self, system: Any, number: int, offset: int, data: bytearray) -> None:
        self._call(system, "stage_block", f"{self._prefix}{number:06d}", bytes(data), len(data))

    def finish(self, system: Any, count: int, is_new: bool) -> None:
        blocks = [f"{self._prefix}{number:06d}" for number in range(count)]
        self._call(
            system,
            "commit_block_list",
            blocks,
            metadata={"is_directory": "false"},
            **({"if_none_match": "*"} if is_new else {}),
        )


class GcsUpload(Upload):
    """A resumable upload. Parallel parts would have to be objects of their own, which outlive a killed save.

    Zonal buckets have appendable objects instead. There the upload takes a temporary name, and is then moved.
    """

    most_parts, most_part_bytes, is_sequential = 1 << 20, 1 << 30, True

    @staticmethod
    def needs_temporary_name(system: Any, path: str) -> bool:
        from fsspec.asyn import sync

        # gcsfs has no public way to ask, and its older releases have only the second.
        ask = getattr(system, "_should_use_grpc_write_path", None) or getattr(system, "_is_zonal_bucket", None)
        return ask is not None and bool(sync(system.loop, ask, system.split_path(path)[0]))

    def begin(self, system: Any) -> None:
        from fsspec.asyn import sync
        from gcsfs.checkers import get_consistency_checker
        from gcsfs.core import initiate_upload

        self._written_key, self._written = self._key, dict[str, Any]()
        if self.needs_temporary_name(system, self._bucket):
            folder, name = posixpath.split(self._key)
            self._written_key = posixpath.join(folder, temporary_name(name))
        self._checker = get_consistency_checker(system.consistency)
        self._location = sync(system.loop, initiate_upload, system, self._bucket, self._written_key)

    def send(self, system: Any, number: int, offset: int, data: bytearray) -> None:
        from fsspec.asyn import sync
        from gcsfs.core import upload_chunk

        if not isinstance(self._location, str):  # `upload_chunk` would log a warning for each part
            if (self._location.offset or 0) != offset:  # a failed attempt has left some of its bytes
                raise _dropped()
            sync(system.loop, self._location.append, bytes(data))
            if offset + len(data) == self._nbytes:
                sync(system.loop, self._location.close, finalize_on_close=True)
            return
        arguments = self._location, bytes(data), offset, self._nbytes, "application/octet-stream"
        self._reply = sync(system.loop, upload_chunk, system, *arguments) or {}
        if "error" in self._reply:  # gcsfs lets status 499 pass, which is the answer once an upload is cancelled
            raise _dropped()
        self._checker.update(arguments[1])

    def finish(self, system: Any, count: int, is_new: bool) -> None:
        if self._written_key == self._key:
            self._check_size(self._reply)
            self._checker.validate_json_response(self._reply)
            return
        temporary, final = f"{self._bucket}/{self._written_key}", f"{self._bucket}/{self._key}"
        system.invalidate_cache()
        self._written = self._written or system.info(temporary)
        self._check_size(self._written)
        try:
            system.mv_file(temporary, final)
        except FileNotFoundError:  # it may have been moved, and that reply lost
            if system.info(final).get("crc32c") != self._written.get("crc32c", ""):
                raise _dropped() from None

    def _check_size(self, stored: dict[str, Any]) -> None:
        if int(stored.get("size", -1)) != self._nbytes:
            raise _dropped()

    def cancel(self, system: Any) -> None:
        from fsspec.asyn import sync

        if isinstance(self._location, str):
            system.call("DELETE", self._location)
        else:
            with suppress(Exception):  # a failed write may have closed it
                sync(system.loop, self._location.close)
        if self._written_key != self._key:
            system.rm_file(f"{self._bucket}/{self._written_key}")


UPLOADS: dict[str, type[Upload]] = {
    **dict.fromkeys(["s3", "s3a"], S3Upload),
    **dict.fromkeys(["gs", "gcs"], GcsUpload),
    **dict.fromkeys(["az", "abfs", "abfss"], AzureUpload),
}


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
