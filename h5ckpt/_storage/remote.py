"""Checkpoints behind fsspec URIs."""

import errno
import glob
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import xxhash

from h5ckpt._storage.client import CLIENTS, INNERMOST, MOST_REQUESTS, Remote, version_in
from h5ckpt._storage.locations import Place
from h5ckpt._storage.sinks import Check, Sink, SpoolSink, WriteMode
from h5ckpt._storage.sources import DescriptorSource, Source, open_path, replaced
from h5ckpt._storage.temporaries import is_abandoned, temporary_name
from h5ckpt._storage.uploads import UPLOADS, UploadSink

# Reads a file behind an fsspec URI: by ranges, or through a local copy where it must or is asked to.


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


class RemotePath(Remote, Place):
    @property
    def identity(self) -> str:
        """A client may leave the host or the account out of its paths."""
        known = {**self._options, **self.resolve()[0]._get_kwargs_from_urls(self.name.rpartition("::")[2])}
        server = "".join(f"{known[name]}@" for name in ("host", "port", "account_name") if known.get(name))
        return self.identity_on_server.replace("://", f"://{server}", 1)

    @property
    def identity_on_server(self) -> str:
        system, path = self.resolve()
        return system.unstrip_protocol(path).rstrip("/")

    @property
    def basename(self) -> str:
        return posixpath.basename(self.resolve()[1].rstrip("/"))

    def open(self) -> Source:
        info = self.info()
        if info["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)
        if self.name.startswith(("simplecache::", "filecache::")):
            return open_through_cache(self, self.identity, info, self._outermost()[0].storage[-1])
        return open_from_web(self, info) if self._scheme in ("http", "https") else RemoteSource(self, info)

    def sink(self, mode: WriteMode) -> Sink:
        if self.is_object_store():
            return UploadSink(self, UPLOADS[self._scheme], mode.is_new)
        return SpoolSink(self._deliver)

    def forget_listings(self) -> None:
        """The program may share our client, and fsspec calls a name missing that a cached listing lacks."""
        self.resolve()[0].invalidate_cache()

    def prefers_one_reader(self) -> bool:
        return self.is_object_store()

    def _deliver(self, spool: str, check: Check) -> None:
        is_atomic = self._scheme in (*CLIENTS, "hf")  # there a file appears whole, and a rename would be a copy
        self.request(lambda system, path: _put(system, spool, path, check, is_atomic), check)
        if self.info()["type"] != "file":
            raise OSError(errno.EISDIR, "The file system has put a folder there. Choose another name", self.name)

    def _sibling(self, edit: Callable[[str], str]) -> "RemotePath":
        # In a chain such as "zip://a.h5::s3://bucket/key", the first part with a path holds ours.
        scheme, _, rest = self.name.partition("://")
        path, chained, tail = (rest, "", "") if scheme in INNERMOST else rest.partition("::")
        return RemotePath(f"{scheme}://{edit(path.rstrip('/'))}{chained}{tail}", self._options, self)

    def child(self, name: str) -> "RemotePath":
        return self._sibling(lambda path: f"{path}/{name}")

    def parent(self) -> "RemotePath":
        return self._sibling(posixpath.dirname)

    def is_reachable_from_other_processes(self) -> bool:
        """Live objects among the options, such as a session, and a program's own client classes stay here."""
        if self._scheme not in CLIENTS or not type(self.resolve()[0]).__module__.startswith(CLIENTS[self._scheme][0]):
            return False
        try:
            json.dumps([self._options, self.process_settings()])
        except (TypeError, ValueError):
            return False
        return True

    def process_settings(self) -> dict[str, Any]:
        import fsspec

        own = {"environment": dict(os.environ), "fsspec": fsspec.config.conf, "folder": os.getcwd()}
        return super().process_settings() | own

    def adopt_settings(self, settings: dict[str, Any]) -> None:
        import fsspec

        super().adopt_settings(settings)
        with suppress(OSError):
            os.chdir(settings["folder"])  # credentials may be named by a relative path
        if (dict(os.environ), fsspec.config.conf) != (settings["environment"], settings["fsspec"]):
            for current, wanted in ((os.environ, settings["environment"]), (fsspec.config.conf, settings["fsspec"])):
                current.clear()
                current.update(wanted)
            fsspec.get_filesystem_class(self._scheme).clear_instance_cache()

    def exists(self) -> bool:
        return self.version() is not None

    def is_folder(self) -> bool:
        try:
            return bool(self.info()["type"] == "directory")
        except FileNotFoundError:  # s3fs asks for one key, and a store may answer with an empty page
            return self.is_object_store() and bool(self.entries())

    def modified(self) -> float:
        def fresh(system: Any, path: str) -> float:
            system.invalidate_cache()
            return float(system.modified(path).timestamp())

        return self.request(fresh)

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

    def remove_files(self, names: Sequence[str]) -> None:
        """An object store takes many in one request. fsspec would take some characters in their paths for a glob."""
        if len(names) > 1 and self.is_object_store() and not re.search(r"[*?[]", self.name):
            with suppress(FileNotFoundError):
                self.request(lambda system, path: system.rm([f"{path.rstrip('/')}/{name}" for name in names]))
            names = list(self.entries().keys() & set(names))  # the reply does not show which have failed
        super().remove_files(names)

    def remove_abandoned(self, targets: re.Pattern[str], only_of: int | None = None) -> None:
        with suppress(OSError):
            has_temporaries = not self.is_object_store() or self.request(UPLOADS[self._scheme].needs_temporary_name)
            if has_temporaries:
                for name in self.entries():
                    with suppress(OSError):
                        if is_abandoned(name, targets, only_of, lambda name: self.child(name).modified()):
                            self.child(name).remove()


def _put(system: Any, spool: str, path: str, check: Check, is_atomic: bool) -> None:
    from fsspec import AbstractFileSystem
    from fsspec.callbacks import Callback

    size = os.path.getsize(spool)

    class Checking(Callback):
        def call(self, *args: Any, **kwargs: Any) -> None:
            if self.value < size:  # after the last byte the file may be in place already
                check()

    if is_atomic:
        system.put_file(spool, path, callback=Checking())
        return
    folder, name = posixpath.split(path)
    temporary, is_moved = posixpath.join(folder, temporary_name(name)), False
    try:
        system.makedirs(folder, exist_ok=True)
        system.put_file(spool, temporary, callback=Checking())
        check()
        if type(system).mv is AbstractFileSystem.mv:  # which would take "[", "?" and "*" for a glob
            system.cp_file(temporary, path)
        else:
            system.mv(temporary, path)
            is_moved = True
    finally:
        if not is_moved:
            with suppress(Exception):
                system.rm_file(temporary)
