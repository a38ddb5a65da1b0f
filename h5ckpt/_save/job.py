"""One save, from its flattened contents to the commit."""

import functools
import time
from contextlib import suppress
from dataclasses import dataclass

from h5ckpt._errors import logger
from h5ckpt._io.locations import Location, Place
from h5ckpt._io.pending import Claim
from h5ckpt._io.progress import progress_bar
from h5ckpt._io.sinks import MockSink, WriteMode
from h5ckpt._save.contents import Contents
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.snapshot import Snapshot
from h5ckpt._save.writing import FileWriter, Layouts, Tuning


@dataclass(frozen=True)
class SaveResult:
    """A committed save.

    Attributes:
        file: The path or URI written, or the name of the file object.
        nbytes: The size of the file.
        blocked_seconds: How long the call kept its caller.
        staging_seconds: From the call until the state was flattened and, in the background, copied.
        writing_seconds: Planning the layout, hashing, compressing and writing.
        syncing_seconds: Syncing and renaming, or uploading.
    """

    file: str
    nbytes: int
    blocked_seconds: float
    staging_seconds: float
    writing_seconds: float
    syncing_seconds: float


class _Overtaken(Exception):
    """A later save is in place, just as if this one had committed before it."""


class SaveJob:
    """Checks the destination at once. `run` does the I/O; `release` must follow."""

    def __init__(
        self, contents: Contents, location: Location, options: SaveOptions, writer: str, called_at: float
    ) -> None:
        self.contents, self.name = contents, location.name
        self.snapshot = Snapshot()
        self.staging_seconds = time.perf_counter() - called_at
        self._options, self._called_at = options, called_at
        sink = location.sink(WriteMode(writer, options.fsync))
        self._sink = MockSink() if writer == "mock" else sink
        self._replaces = isinstance(location, Place) and writer != "mock"  # a file object keeps every save
        self.claim = Claim(location.identity)

    def run(self, tuning: Tuning, layouts: Layouts, *, in_background: bool) -> SaveResult:
        try:
            self.claim.wait_for_turn()
            waiting_at = time.perf_counter()
            self.snapshot.wait_until_staged()
            writing_at = time.perf_counter()
            nbytes = self._write(tuning, layouts)
            syncing_at = time.perf_counter()
            self._commit(nbytes)
        except OSError as error:
            # Name the user's file rather than our temporary one, or none.
            if error.errno is None or (error.filename is not None and "h5ckpt-tmp" not in str(error.filename)):
                raise
            raise OSError(error.errno, error.strerror, self.name) from error
        finally:
            self._sink.close()
        done_at = time.perf_counter()
        result = SaveResult(
            file=self.name,
            nbytes=nbytes,
            blocked_seconds=(self.snapshot.caller_freed_at if in_background else done_at) - self._called_at,
            staging_seconds=self.staging_seconds + writing_at - waiting_at,
            writing_seconds=syncing_at - writing_at,
            syncing_seconds=done_at - syncing_at,
        )
        logger.debug("saved %s", result)
        return result

    def _write(self, tuning: Tuning, layouts: Layouts) -> int:
        contents, snapshot = self.contents, self.snapshot
        check = functools.partial(snapshot.check, self.name)
        check()
        spec = contents.manifest.to_bytes(self.name)
        total = sum(contents.manifest.records[index].nbytes for index in contents.payloads)
        with progress_bar(self._options.progress, "Saving", total) as advance:
            writer = FileWriter(
                contents, spec, self._sink, tuning, snapshot.live_marks, check, snapshot.on_copied, advance
            )
            nbytes = writer.write(layouts)
        self._release_memory()  # the next save can stage while this one syncs
        return nbytes

    def _commit(self, nbytes: int) -> None:
        def check() -> None:
            self.snapshot.check_before_commit(self.name)
            if self.claim.overtaken:
                raise _Overtaken

        with suppress(_Overtaken):
            self._sink.commit(nbytes, check)
        if self._replaces:
            self.claim.overtake_earlier()

    def _release_memory(self) -> None:
        self.contents.payloads.clear()
        self.snapshot.release()

    def release(self) -> None:
        self.claim.release()
        self._release_memory()
