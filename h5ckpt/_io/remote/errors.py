"""What the errors of fsspec's clients mean."""

import errno
import os
import re
from collections.abc import Iterator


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
