"""Reads a file behind an fsspec URI: by ranges, or through a local copy where it must or is asked to."""

import glob
import os
import tempfile
from contextlib import suppress
from typing import Any

import xxhash

from h5ckpt._io.remote.client import MOST_REQUESTS, Remote, version_in
from h5ckpt._io.sources import DescriptorSource, Source, open_path, replaced
from h5ckpt._io.temporaries import temporary_name

_HEAD_BYTES = 1 << 16
_MAX_PREFETCH_BYTES = 256 << 20


class RemoteSource(Source):
    gather_below_bytes = 1 << 62
    max_run_bytes = 32 << 20
    max_gap_bytes = 1 << 18
    job_bytes = 8 << 20
    threads = 8  # on sftp and the like, each is a login

    def __init__(self, place: Remote, info: dict[str, Any], head: bytes = b"") -> None:
        self.name, self.size, self._place = place.name, info["size"], place
        self._version, self._head = version_in(info), head
        self._requests, self._checked_requests = 1, 0
        if place.is_object_store():
            self.threads = MOST_REQUESTS

    def _get(self, start: int, stop: int) -> bytes:
        try:
            data = self._place.request(lambda system, path: system.cat_file(path, start=start, end=stop), is_bulk=True)
        except OSError as error:
            with suppress(OSError):  # a shorter file lacks the range
                if not isinstance(error, FileNotFoundError | ConnectionError) and self.changed():
                    raise replaced(self.name) from error
            raise
        # A server that ignores ranges sends everything.
        return data[start:stop] if len(data) == self.size != stop - start else data[: stop - start]

    def _bytes(self, start: int, stop: int) -> memoryview:
        head, stop = self._head, min(stop, self.size)
        if stop <= max(start, len(head)):
            return memoryview(head)[start:stop]
        data = self._get(start, stop)
        self._requests += 1
        return memoryview(data)

    def prefetch(self, stop: int) -> None:
        head = self._head
        self._head = head + self._bytes(len(head), min(stop, _MAX_PREFETCH_BYTES))

    def _read_some(self, offset: int, out: memoryview) -> int:
        data = self._bytes(offset, offset + len(out))
        out[: len(data)] = data
        return len(data)

    def view(self, offset: int, nbytes: int) -> memoryview:
        return super().view(offset, nbytes) if self.fetched else self._bytes(offset, offset + nbytes)

    def is_at_hand(self, offset: int) -> bool:
        return offset < len(self._head)

    def fetch_ahead(self, offset: int, nbytes: int, keep: bool) -> memoryview:
        if offset + nbytes <= len(self._head):
            return memoryview(self._head)[offset : offset + nbytes]
        data = self._get(offset, offset + nbytes)
        return memoryview(data if self.has_checksums or not self.changed() else b"")

    def changed(self) -> bool:
        return self._place.version() != self._version

    def changed_under_reads(self) -> bool:
        requests = self._requests
        if requests != self._checked_requests and self.changed():
            return True
        self._checked_requests = requests
        return False

    def close(self) -> None:
        self._head = b""


def open_from_web(place: Remote, info: dict[str, Any]) -> Source:
    """Ask for the first bytes. A server that has no ranges, or gives no length, sends the whole file once."""
    with tempfile.TemporaryFile() as spool:

        def download(system: Any, path: str) -> None:
            spool.seek(0)
            spool.truncate()
            wanted = {} if info["size"] is None else {"Range": f"bytes=0-{_HEAD_BYTES - 1}"}
            system.get_file(path, spool, headers={**system.kwargs.get("headers", {}), **wanted})

        if info["size"] != 0:
            place.request(download)
        spool.flush()
        if info["size"] is None or spool.tell() >= info["size"]:
            return DescriptorSource(os.dup(spool.fileno()), place.name)
        spool.seek(0)
        return RemoteSource(place, info, spool.read(_HEAD_BYTES))


def open_through_cache(place: Remote, identity: str, info: dict[str, Any], folder: str) -> Source:
    """Keep a copy for each version. fsspec's own caches go by the name, and so give a file that has been replaced."""
    version = version_in(info)
    stem = os.path.join(folder, f"h5ckpt-{xxhash.xxh3_128_hexdigest(ascii(identity).encode())}-")
    copy = stem + xxhash.xxh3_64_hexdigest(ascii(version).encode())
    if any(version[1:]):  # the size alone proves nothing
        with suppress(FileNotFoundError):
            return open_path(copy, place.name)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, temporary_name(os.path.basename(copy)))
    try:
        place.request(lambda system, path: system.get_file(path, temporary))
        if place.version() != version:
            raise replaced(place.name)
        for older in glob.glob(glob.escape(stem) + "*"):
            with suppress(OSError):
                os.remove(older)
        os.replace(temporary, copy)
    finally:
        with suppress(OSError):
            os.remove(temporary)
    return open_path(copy, place.name)
