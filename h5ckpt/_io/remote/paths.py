"""Checkpoints behind fsspec URIs."""

import errno
import json
import os
import posixpath
import re
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from h5ckpt._errors import CheckpointError, logger
from h5ckpt._io.locations import Place
from h5ckpt._io.remote.errors import as_os_error, is_transient
from h5ckpt._io.remote.object_stores import UPLOADS
from h5ckpt._io.remote.sources import RemoteSource, open_from_web, open_through_cache, version_in
from h5ckpt._io.remote.uploading import UploadSink
from h5ckpt._io.sinks import Check, Sink, SpoolSink, WriteMode
from h5ckpt._io.sources import Source
from h5ckpt._io.temporaries import is_abandoned, temporary_name

Result = TypeVar("Result")

RETRY_DELAYS_SECONDS = (0.5, 2.0, 8.0)
# The client of each object store, and the extra that installs it.
_CLIENTS = {
    **dict.fromkeys(["s3", "s3a"], ("s3fs", "s3")),
    **dict.fromkeys(["gs", "gcs"], ("gcsfs", "gcs")),
    **dict.fromkeys(["az", "abfs", "abfss"], ("adlfs", "azure")),
}
# These never wrap another file system, so "::" after them is part of a name.
_INNERMOST = {*_CLIENTS, "memory", "http", "https", "ftp", "sftp", "ssh", "hf"}


class RemotePath(Place):
    """Keeps the URI and its options rather than a connection, which would not survive a fork or pickling."""

    def __init__(self, uri: str, options: Mapping[str, Any] | None) -> None:
        self.name, self._options = uri, dict(options or {})
        self._scheme = uri.partition("://")[0].rpartition("::")[2]
        self.resolve()  # so that a missing package shows at the call

    def _outermost(self) -> tuple[Any, str]:
        import fsspec

        try:
            if "::" in self.name and self.name.startswith(f"{self._scheme}://") and self._scheme in _INNERMOST:
                system, path = fsspec.core.url_to_fs(self.name.replace("::", "\0"), **self._options)
                return system, path.replace("\0", "::")
            return fsspec.core.url_to_fs(self.name, **self._options)
        except ImportError as error:
            package, extra = next((pair for key, pair in _CLIENTS.items() if f"{key}://" in self.name), ("", ""))
            remedy = f" needs {package}. Run `pip install {package}`, or install h5ckpt[{extra}]."
            raise ImportError(self.name + (remedy if package else f": {error}")) from error
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from error

    def resolve(self) -> tuple[Any, str]:
        """Give fsspec's client, which it keeps for each process, and our path on it. Caches are passed by."""
        from fsspec.implementations.cached import CachingFileSystem

        system, path = self._outermost()
        while isinstance(system, CachingFileSystem):
            system = system.fs
        return system, path

    def request(self, call: Callable[[Any, str], Result], check: Check = lambda: None) -> Result:
        """Make a request, repeat it after transient errors, and raise the client's own errors as `OSError`."""
        for delay in (*RETRY_DELAYS_SECONDS, None):
            system = None
            try:
                system, path = self.resolve()
                return call(system, path)
            except CheckpointError:
                raise
            except Exception as error:
                check()
                if delay is None or not is_transient(error):
                    raise as_os_error(error, self.name) from error
                logger.warning("%s: %r; trying again in %g s", self.name, error, delay)
                if system is not None and not system.async_impl:  # such as sftp's, which connects only once
                    for client in (system, self._outermost()[0]):
                        client.clear_instance_cache()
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
        return UploadSink(self, UPLOADS[self._scheme]) if self._is_object_store() else SpoolSink(self._deliver)

    def _is_object_store(self) -> bool:
        """Another client may have been registered for the scheme."""
        packages = {kind.__module__.partition(".")[0] for kind in type(self.resolve()[0]).__mro__}
        return self._scheme in _CLIENTS and _CLIENTS[self._scheme][0] in packages

    def _deliver(self, spool: str, check: Check) -> None:
        is_atomic = self._scheme in (*_CLIENTS, "hf")  # there a file appears whole, and a rename would be a copy
        self.request(lambda system, path: _put(system, spool, path, check, is_atomic), check)
        if self.info()["type"] != "file":
            raise OSError(errno.EISDIR, "The file system has put a folder there. Choose another name", self.name)

    def _sibling(self, edit: Callable[[str], str]) -> "RemotePath":
        # In a chain such as "zip://a.h5::s3://bucket/key", the first part with a path holds ours.
        scheme, _, rest = self.name.partition("://")
        path, chained, tail = (rest, "", "") if scheme in _INNERMOST else rest.partition("::")
        return RemotePath(f"{scheme}://{edit(path.rstrip('/'))}{chained}{tail}", self._options)

    def child(self, name: str) -> "RemotePath":
        return self._sibling(lambda path: f"{path}/{name}")

    def parent(self) -> "RemotePath":
        return self._sibling(posixpath.dirname)

    def version(self) -> Hashable:
        try:
            return version_in(self.info())
        except FileNotFoundError:
            return None

    def is_reachable_from_other_processes(self) -> bool:
        """Live objects among the options, such as a session, and a program's own client classes stay here."""
        if self._scheme not in _CLIENTS or not type(self.resolve()[0]).__module__.startswith(_CLIENTS[self._scheme][0]):
            return False
        try:
            json.dumps([self._options, self.process_settings()])
        except (TypeError, ValueError):
            return False
        return True

    def process_settings(self) -> dict[str, Any]:
        import fsspec

        return {"environment": dict(os.environ), "fsspec": fsspec.config.conf, "folder": os.getcwd()}

    def adopt_settings(self, settings: dict[str, Any]) -> None:
        import fsspec

        with suppress(OSError):
            os.chdir(settings["folder"])  # credentials may be named by a relative path
        if (dict(os.environ), fsspec.config.conf) != (settings["environment"], settings["fsspec"]):
            for current, wanted in ((os.environ, settings["environment"]), (fsspec.config.conf, settings["fsspec"])):
                current.clear()
                current.update(wanted)
            fsspec.get_filesystem_class(self._scheme).clear_instance_cache()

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

    def remove_abandoned(self, targets: re.Pattern[str], only_of: int | None = None) -> None:
        def changed_at(name: str) -> float:
            return self.child(name).request(lambda system, path: system.modified(path).timestamp())

        with suppress(OSError):
            for name in () if self._scheme in _CLIENTS else self.entries():
                with suppress(OSError):
                    if is_abandoned(name, targets, only_of, changed_at):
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
