"""Requests to the fsspec client behind a URI."""

import errno
import os
import re
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

from h5ckpt._errors import CheckpointError, logger
from h5ckpt._storage.sinks import Check

# What the errors of fsspec's clients mean.


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Clients wrap the telling error. fsspec's for HTTP calls every failure a missing file."""
    for _ in range(4):
        if error is not None:
            yield error
            error = error.__cause__


def http_status(error: BaseException) -> int | None:
    for found in _with_causes(error):
        reply = getattr(found, "response", None)
        statuses = [getattr(found, name, None) for name in ("status", "status_code")] + [vars(found).get("code")]
        statuses += [reply.get("ResponseMetadata", {}).get("HTTPStatusCode")] if isinstance(reply, dict) else []
        if known := [status for status in statuses if isinstance(status, int) and 400 <= status < 600]:
            return known[0]
    return 403 if str(error).startswith("Forbidden") else None  # as gcsfs has it


_LOST_CONNECTION = re.compile("Connect|Timeout|Payload|Incomplete|ProxyError|ServiceRe(quest|sponse)Error|SSHException")


def is_transient(error: BaseException) -> bool:
    if getattr(error, "errno", None) in (errno.EBUSY, errno.EAGAIN):  # s3fs's word for "slow down"
        return True
    if (status := http_status(error)) is not None:
        return status in (408, 429) or (status >= 500 and status != 501) or "RequestTimeout" in repr(error.__cause__)
    return any(
        isinstance(found, ConnectionError | TimeoutError | EOFError)
        or ("Certificate" not in type(found).__name__ and _LOST_CONNECTION.search(type(found).__name__))
        or str(found) == "Socket is closed"
        for found in _with_causes(error)
    )


def lacks_credentials(error: BaseException) -> bool:
    """botocore looks for them once for each client, and on EC2 gives that one second."""
    return any("Credential" in type(found).__name__ for found in _with_causes(error))


def as_os_error(error: Exception, uri: str) -> OSError:
    status, cause = http_status(error), error.__cause__
    if isinstance(error, FileNotFoundError) and isinstance(cause, Exception):
        is_missing = status in (404, 410) if status else not is_transient(cause) and "aiohttp" not in repr(type(cause))
        error = error if is_missing else cause
    if isinstance(error, FileNotFoundError) or status == 404:
        return OSError(errno.ENOENT, f"{os.strerror(errno.ENOENT)} ({error})", uri)
    if isinstance(error, PermissionError) or status in (401, 403):
        return OSError(errno.EACCES, f"{os.strerror(errno.EACCES)} ({error})", uri)
    code = getattr(error, "errno", None) or (errno.ECONNABORTED if is_transient(error) else errno.EIO)
    return OSError(code, f"{type(error).__name__}: {error}", uri)


Result = TypeVar("Result")

RETRY_DELAYS_SECONDS = (0.5, 2.0, 8.0)
# A client repeats each request too, so no further try begins after this long.
RETRY_SECONDS = 30.0
MOST_REQUESTS = 32  # at once, for one read or upload. Object stores gain little from more.
# The client of each object store, and the extra that installs it.
CLIENTS = {
    **dict.fromkeys(["s3", "s3a"], ("s3fs", "s3")),
    **dict.fromkeys(["gs", "gcs"], ("gcsfs", "gcs")),
    **dict.fromkeys(["az", "abfs", "abfss"], ("adlfs", "azure")),
}
# These never wrap another file system, so "::" after them is part of a name.
INNERMOST = {*CLIENTS, "memory", "http", "https", "ftp", "sftp", "ssh", "hf"}
# What stores answer to credentials that have expired. A reply to HEAD has no body that could say more.
_REFUSED = (400, 401, 403)
# How S3, GCS, Azure, HTTP, the Hugging Face Hub, FTP, WebHDFS and others tell one version of a file from the next.
_VERSION_FIELDS = (
    *("size", "ETag", "etag", "generation", "VersionId", "Last-Modified", "Content-MD5", "Digest"),
    *("blob_id", "xet_hash", "sha", "modify", "modificationTime", "mtime", "created", "modified", "last_modified"),
)


def version_in(info: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(None if info.get(field) is None else str(info[field]) for field in _VERSION_FIELDS)


def _with_enough_connections(system: Any, is_bulk: bool) -> Any:
    """s3fs allows 10 connections unless told otherwise, and fixes the number when it first connects.

    If the program has connected already, bulk requests get a second client. The others stay with the first, whose
    cached listings the program relies on.
    """
    if not hasattr(system, "call_s3") or "max_pool_connections" in system.config_kwargs:
        return system
    wider = {**system.config_kwargs, "max_pool_connections": MOST_REQUESTS}
    if system._s3 is None:
        system.config_kwargs = wider
    elif is_bulk:
        return type(system)(*system.storage_args, **{**system.storage_options, "config_kwargs": wider})
    return system


class Remote:
    """Keeps the URI and its options rather than a connection, which would not survive a fork or pickling."""

    def __init__(self, uri: str, options: Mapping[str, Any] | None, relative: "Remote | None" = None) -> None:
        self.name, self._options = uri, dict(options or {})
        self._scheme = uri.partition("://")[0].rpartition("::")[2]
        # With `skip_instance_cache`, fsspec would make a client for each request. So we keep one, by process id.
        self._uncached: dict[int, Any] = {} if relative is None else relative._uncached
        self.resolve()  # so that a missing package shows at the call

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_uncached": {}}

    def _outermost(self) -> tuple[Any, str]:
        import fsspec

        is_innermost = self._scheme in INNERMOST and self.name.startswith(f"{self._scheme}://")
        if (system := self._uncached.get(os.getpid())) is not None:
            return system, system._strip_protocol(self.name)
        try:
            uri = self.name.replace("::", "\0") if is_innermost else self.name
            system, path = fsspec.core.url_to_fs(uri, **self._options)
        except ImportError as error:
            package, extra = next((pair for key, pair in CLIENTS.items() if f"{key}://" in self.name), ("", ""))
            remedy = f" needs {package}. Run `pip install {package}`, or install h5ckpt[{extra}]."
            raise ImportError(self.name + (remedy if package else f": {error}")) from error
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from error
        if is_innermost and system.async_impl and self._options.get("skip_instance_cache"):
            system = self._uncached.setdefault(os.getpid(), system)
        return system, path.replace("\0", "::")

    def resolve(self, is_bulk: bool = False) -> tuple[Any, str]:
        """Return fsspec's client, which it keeps for each process, and our path on it. Caches are passed by."""
        from fsspec.implementations.cached import CachingFileSystem

        system, path = self._outermost()
        while isinstance(system, CachingFileSystem):
            system = system.fs
        return _with_enough_connections(system, is_bulk), path

    def is_object_store(self) -> bool:
        """Another client may have been registered for the scheme."""
        packages = {kind.__module__.partition(".")[0] for kind in type(self.resolve()[0]).__mro__}
        return self._scheme in CLIENTS and CLIENTS[self._scheme][0] in packages

    def request(
        self, call: Callable[[Any, str], Result], check: Check = lambda: None, *, is_bulk: bool = False
    ) -> Result:
        """Make a request, repeat it after transient errors, and raise the client's own errors as `OSError`."""
        delays, may_renew = list(RETRY_DELAYS_SECONDS), self._scheme in CLIENTS
        deadline = time.monotonic() + RETRY_SECONDS
        while True:
            system = None
            try:
                system, path = self.resolve(is_bulk)
                return call(system, path)
            except (CheckpointError, MemoryError):
                raise
            except Exception as error:
                check()
                if delays and is_transient(error) and time.monotonic() < deadline:
                    logger.warning("%s: %r; trying again in %g s", self.name, error, delays[0])
                    if system is not None and not system.async_impl:  # such as sftp's, which connects only once
                        self._drop(system, is_bulk)
                    time.sleep(delays.pop(0))
                elif may_renew and system is not None and (http_status(error) in _REFUSED or lacks_credentials(error)):
                    may_renew = False  # a new client reads the credentials again, which may have been renewed
                    self._drop(system, is_bulk)
                elif isinstance(error, FileNotFoundError) and (system is None or self._is_about_local_file(error)):
                    raise OSError(
                        errno.EIO, f"Its client lacks a file, such as its key ({error})", self.name
                    ) from error
                else:
                    raise as_os_error(error, self.name) from error

    def _is_about_local_file(self, error: OSError) -> bool:
        return self._scheme in CLIENTS and os.path.isabs(str(error.filename))

    def _drop(self, system: Any, is_bulk: bool) -> None:
        if self.resolve(is_bulk)[0] is system:  # otherwise another thread has done it
            for client in (system, self._outermost()[0]):
                client.clear_instance_cache()
            self._uncached.pop(os.getpid(), None)

    def info(self) -> dict[str, Any]:
        def fresh(system: Any, path: str) -> dict[str, Any]:
            system.invalidate_cache()  # a listing from before another process's save would give a wrong size
            return system.info(path)

        return self.request(fresh)

    def version(self) -> Hashable:
        try:
            return version_in(self.info())
        except FileNotFoundError:
            return None
