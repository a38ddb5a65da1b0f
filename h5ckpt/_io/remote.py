"""Checkpoints behind fsspec URIs."""

import errno
import os
import posixpath
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from h5ckpt._errors import logger
from h5ckpt._io.locations import Place
from h5ckpt._io.sinks import Check, Sink, SpoolSink, WriteMode
from h5ckpt._io.sources import Source, replaced
from h5ckpt._io.temporaries import temporary_name

Result = TypeVar("Result")

PART_BYTES = 16 << 20
RETRY_DELAYS_SECONDS = (0.5, 2.0, 8.0)

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# On these an object appears only when its upload completes, and a rename would be a copy.
_OBJECT_STORES = {*_EXTRAS, "abfs", "az"}
_MAX_PARTS = 9000
_MAX_PREFETCH_BYTES = 256 << 20
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "VersionId", "mtime", "created")


class RemotePath(Place):
    """Keeps the URI and its options rather than a connection, which would not survive a fork or pickling."""

    def __init__(self, uri: str, options: Mapping[str, Any] | None) -> None:
        self.name, self._options = uri, dict(options or {})
        self.resolve()  # so that a missing package shows at the call

    def resolve(self) -> tuple[Any, str]:
        """Give fsspec's file system, which it caches for each process, and our path on it."""
        import fsspec

        try:
            return fsspec.core.url_to_fs(self.name, **self._options)
        except ImportError as error:
            extra = next((extra for scheme, extra in _EXTRAS.items() if f"{scheme}://" in self.name), None)
            if extra is None:
                raise ImportError(f"{self.name}: {error}") from error
            package = {"s3": "s3fs", "gcs": "gcsfs"}[extra]
            raise ImportError(
                f"{self.name} needs {package}. Run `pip install {package}`, or install h5ckpt[{extra}]."
            ) from error
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from error

    def request(self, call: Callable[[Any, str], Result], check: Check = lambda: None) -> Result:
        """Make a request, repeat it after transient errors, and raise the client's own errors as `OSError`."""
        for delay in (*RETRY_DELAYS_SECONDS, None):
            try:
                return call(*self.resolve())
            except Exception as error:
                check()
                if delay is None or not _is_transient(error):
                    raise _as_os_error(error, self.name) from error
                logger.warning("%s: %r; trying again in %g s", self.name, error, delay)
                time.sleep(delay)
        raise AssertionError("the last attempt returns or raises")

    def info(self) -> dict[str, Any]:
        def fresh(system: Any, path: str) -> dict[str, Any]:
            system.invalidate_cache()  # a listing from before another process's save would give a wrong size
            return system.info(path)

        return self.request(fresh)

    @property
    def identity(self) -> str:
        system, path = self.resolve()
        return system.unstrip_protocol(path).rstrip("/")

    def open(self) -> Source:
        info = self.info()
        if info["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)
        return RemoteSource(self, info)

    def sink(self, mode: WriteMode) -> Sink:
        return SpoolSink(self._upload)

    def _upload(self, spool: str, check: Check) -> None:
        interrupted, done = threading.Event(), threading.Event()
        failures: list[BaseException] = []

        def check_all() -> None:
            check()
            if interrupted.is_set():
                raise InterruptedError(errno.EINTR, "The upload was interrupted", self.name)

        def upload() -> None:
            try:
                self.request(lambda system, path: _put(system, spool, path, check_all), check_all)
            except BaseException as error:
                failures.append(error)
            finally:
                done.set()

        if threading.current_thread() is not threading.main_thread():
            upload()
        else:
            # The clients clean up after an Exception only, so Ctrl-C must reach them as one.
            threading.Thread(target=upload, name="h5ckpt-upload", daemon=True).start()
            try:
                done.wait()
            except BaseException:
                interrupted.set()
                done.wait()
                raise
        if failures:
            raise failures.pop()

    def _sibling(self, edit: Callable[[str], str]) -> "RemotePath":
        # In a chain such as "simplecache::s3://bucket/key", the first part with a path holds ours.
        scheme, _, rest = self.name.partition("://")
        path, chained, tail = rest.partition("::")
        return RemotePath(f"{scheme}://{edit(path.rstrip('/'))}{chained}{tail}", self._options)

    def child(self, name: str) -> "RemotePath":
        return self._sibling(lambda path: f"{path}/{name}")

    def parent(self) -> "RemotePath":
        return self._sibling(posixpath.dirname)

    def version(self) -> Hashable:
        try:
            return _version(self.info())
        except FileNotFoundError:
            return None

    def is_reachable_from_other_processes(self) -> bool:
        return False

    def exists(self) -> bool:
        try:
            self.info()
        except FileNotFoundError:
            return False
        return True

    def entries(self) -> dict[str, int | None]:
        def fresh(system: Any, path: str) -> dict[str, int | None]:
            system.invalidate_cache()
            found = (entry for entry in system.ls(path, detail=True) if entry["name"].strip("/") != path.strip("/"))
            return {
                posixpath.basename(entry["name"].rstrip("/")): None if entry["type"] == "directory" else entry["size"]
                for entry in found
            }

        try:
            return self.request(fresh)
        except FileNotFoundError:
            return {}

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if self.info()["type"] != "directory":
                self.request(lambda system, path: system.rm_file(path))
            elif not self.entries():
                with suppress(OSError):  # object stores have no folders to remove
                    self.request(lambda system, path: system.rmdir(path))


def _put(system: Any, spool: str, path: str, check: Check) -> None:
    from fsspec.callbacks import Callback

    size = os.path.getsize(spool)

    class Checking(Callback):
        def call(self, *args: Any, **kwargs: Any) -> None:
            if self.value < size:  # after the last byte the object may be in place already
                check()

    protocols = {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)
    if protocols & _OBJECT_STORES:
        parts = {"chunksize": PART_BYTES * (1 + size // (_MAX_PARTS * PART_BYTES))} if protocols & {*_EXTRAS} else {}
        system.put_file(spool, path, callback=Checking(), **parts)
        return
    folder, name = posixpath.split(path)
    temporary = posixpath.join(folder, temporary_name(name))
    try:
        system.makedirs(folder, exist_ok=True)
        system.put_file(spool, temporary, callback=Checking())
        check()
        system.mv(temporary, path)
    except BaseException:
        with suppress(Exception):
            system.rm_file(temporary)
        raise


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    if isinstance(error, OSError) and error.errno in (errno.EBUSY, errno.EAGAIN, getattr(errno, "EREMOTEIO", -1)):
        return True  # s3fs's words for "slow down" and "internal error"
    status = getattr(error, "code", None) or getattr(error, "status", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    return any(word in type(error).__name__ for word in ("Connect", "Timeout", "Payload", "Incomplete"))


def _as_os_error(error: Exception, uri: str) -> OSError:
    for kind, code in ((FileNotFoundError, errno.ENOENT), (PermissionError, errno.EACCES)):
        if isinstance(error, kind):
            return OSError(code, f"{os.strerror(code)} ({error})", uri)
    return OSError(getattr(error, "errno", None) or errno.EIO, f"{type(error).__name__}: {error}", uri)


class RemoteSource(Source):
    gather_below_bytes = 1 << 62
    max_gap_bytes = 1 << 18
    job_bytes = 16 << 20
    threads = 8

    def __init__(self, place: RemotePath, info: dict[str, Any]) -> None:
        self.name, self.size, self._place = place.name, info["size"], place
        self._version = _version(info)
        self._head = b""

    def _fetch(self, start: int, stop: int) -> bytes:
        try:
            data = self._place.request(lambda system, path: system.cat_file(path, start=start, end=stop))
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and self.changed():  # a shorter one lacks the range
                raise replaced(self.name) from error
            raise
        # A server that ignores ranges sends everything.
        return data[start:stop] if len(data) == self.size != stop - start else data[: stop - start]

    def prefetch(self, stop: int) -> None:
        head, stop = self._head, min(stop, self.size, _MAX_PREFETCH_BYTES)
        if stop > len(head):
            self._head = head + self._fetch(len(head), stop)

    def _read_some(self, offset: int, out: memoryview) -> int:
        stop = min(offset + len(out), self.size)
        if stop <= offset:
            return 0
        data = self._head[offset:stop] if stop <= len(self._head) else self._fetch(offset, stop)
        out[: len(data)] = data
        return len(data)

    def changed(self) -> bool:
        try:
            return _version(self._place.info()) != self._version
        except FileNotFoundError:
            return True

    def close(self) -> None:
        self._head = b""


def _version(info: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(info.get(field) for field in _VERSION_FIELDS)
