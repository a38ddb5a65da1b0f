"""Writes and commits the files of a save. A thread and the helper process both run just this."""

import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from h5ckpt._format.dtypes import UNKNOWN
from h5ckpt._read.bases import refuse_to_ruin_dependents
from h5ckpt._storage.locations import Location, Nowhere, Place
from h5ckpt._storage.records import Fingerprint
from h5ckpt._storage.sinks import Sink
from h5ckpt._tree.datasets import confirm_sources
from h5ckpt._write.incremental import Sharing, Verified
from h5ckpt._write.plan import Control, Destination, FilePlan, Output, SavePlan, Written
from h5ckpt._write.writer import Layouts, Writer


class FileWriter:
    """Writes the files of one saver, and keeps what makes the next one quicker."""

    def __init__(self) -> None:
        self._layouts, self._verified = Layouts(), Verified()

    def prepare(self, plans: Sequence[FilePlan]) -> None:
        """Plan the layouts of these files, for later saves to find."""
        for plan in plans:
            frame = plan.container.frame(plan.spec, "The state", lambda index, start, stop: bytes(stop - start))
            frame.lay_out(functools.partial(self._layouts.of, plan))

    def write(self, plan: FilePlan, destination: Destination, control: Control) -> Written:
        """Return once the file is committed. After a failure, whatever was there before still is."""
        writing_at, sharing = time.perf_counter(), None
        control.check()
        if plan.dedup_source is not None:
            sharing = Sharing(plan, plan.dedup_source, destination, control, self._verified)
            plan = sharing.shared_plan(lambda shared, place: self._write_shared(shared, place, destination, control))

        def check_before_commit() -> None:
            control.check_before_commit()
            if sharing is not None:
                sharing.check_bases()

        with self._written(plan, destination.location, destination, control) as (writer, sink, nbytes):
            control.note_written()
            refuse_to_ruin_dependents(destination.location, writer.holdings)
            syncing_at = time.perf_counter()
            sink.commit(nbytes, check_before_commit)
        nonfinite = writer.nonfinite_paths() | ({UNKNOWN} if UNKNOWN in (plan.spec.nonfinite or "") else set())
        written = Written(nbytes, syncing_at - writing_at, time.perf_counter() - syncing_at, nonfinite=nonfinite)
        if sharing is None:
            return written
        frozen = {index: reference for index, reference in sharing.references.items() if index in plan.frozen}
        return written._replace(reused_bytes=sharing.reused_bytes, bases=frozenset(plan.spec.bases()), frozen=frozen)

    def _write_shared(
        self, plan: FilePlan, place: Place, destination: Destination, control: Control
    ) -> Mapping[int, tuple[Fingerprint, str]]:
        rights = destination.location.rights() or destination.mode.rights
        destination = destination._replace(mode=replace(destination.mode, rights=rights))
        only_checking = Control.of(check=control.check)  # these records are not those that the save counts
        with self._written(plan, place, destination, only_checking) as (writer, sink, nbytes):
            sink.commit(nbytes, control.check)
        return {index: (writer.fingerprint(index), writer.note_of(index)) for index in plan.payloads}

    @contextmanager
    def _written(
        self, plan: FilePlan, location: Location, destination: Destination, control: Control
    ) -> Iterator[tuple[Writer, Sink, int]]:
        """Write all of a file. The body commits it."""
        mode, writer = destination.mode, Writer(plan, location.name, destination.tuning, control)
        try:
            with closing(location.sink(mode)) as sink, closing(writer):
                nbytes = writer.write(sink, self._layouts)
                confirm_sources(plan.payloads.values())
                yield writer, writer.sink, nbytes
        except OSError as error:
            # Name the user's file rather than our temporary one, or none.
            if error.errno is None or (error.filename is not None and "h5ckpt-tmp" not in str(error.filename)):
                raise
            raise OSError(error.errno, error.strerror, location.name) from error


def execute(save: SavePlan, control: Control, writer: FileWriter) -> Written:
    """Return once the save is committed. After a failure, whatever was there before still is."""

    def write(output: Output, file_control: Control) -> Written:
        if is_mock:
            output = Output(Nowhere(output.location.name), replace(output.plan, dedup_source=None))
        return writer.write(output.plan, Destination(output.location, mode, save.tuning), file_control)

    def write_for_commit(output: Output) -> Written:
        """Its bytes are none of the payloads, so they do not count as progress."""
        return write(output, Control.of(check_before_commit=control.check_before_commit))

    began_at, commits = time.perf_counter(), [commit.prepared() for commit in save.commits]
    mode = replace(save.mode, rights=next(filter(None, (commit.rights() for commit in commits)), save.mode.rights))
    is_mock = mode.writer == "mock"
    written = Written(0, 0.0, 0.0) if save.output is None else write(save.output, control)
    for commit in commits:
        written = (
            commit.skip(written, control) if is_mock else commit.carry_out(written, save, control, write_for_commit)
        )
    return written._replace(syncing_seconds=time.perf_counter() - began_at - written.writing_seconds)
