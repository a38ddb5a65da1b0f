"""Reads a whole checkpoint to find everything that is wrong with it."""

from collections.abc import Collection, Hashable, Sequence
from itertools import accumulate

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._format.layout import file_order
from h5ckpt._read.native import NativeStore
from h5ckpt._runtime.buffers import BufferPool
from h5ckpt._runtime.progress import Advance, no_progress, progress_bar
from h5ckpt._runtime.threads import batches, run_parallel
from h5ckpt._storage.records import Piece, RecordStore, Span, UnreadableRecord
from h5ckpt._storage.sources import FileReplaced

# What is wrong with each record of a base that has been read, or None.
Findings = dict[Hashable, str | None]


def verify_store(
    store: RecordStore, progress: bool = False, share: slice = slice(None), findings: Findings | None = None
) -> None:
    """Raise if anything is damaged.

    Args:
        share: Picks among the files, so that many processes can divide the work.
        findings: Pass the same for checkpoints that share bases, and those are read once.
    """
    reports = []
    for open_part in store.files()[share]:
        try:
            _verify_file(open_part(), progress, {} if findings is None else findings)
        except FileReplaced:
            raise
        except CorruptCheckpointError as error:
            reports.append(error)
    if len(reports) == 1:
        raise reports[0]
    if reports:
        raise CorruptCheckpointError.listing([line for one in reports for line in getattr(one, "lines", [str(one)])])


def verify_own_bytes(store: NativeStore) -> None:
    """Verify one file, without the bases or rank files that it refers to."""
    _verify_file(store, False, {}, set(store.references()))


def read_and_discard(
    store: RecordStore, indices: Sequence[int], advance: Advance = no_progress, damaged: dict[int, str] | None = None
) -> None:
    """Read records for the checks that this makes. With `damaged`, faults are noted there rather than raised."""
    records, pool = store.records, BufferPool()

    def check(spans: list[Span], buffer: memoryview) -> None:
        *places, _ = accumulate((stop - start for _, start, stop in spans), initial=0)
        try:
            store.read(
                [
                    Piece(index, start, buffer[at:][: stop - start])
                    for (index, start, stop), at in zip(spans, places, strict=True)
                ]
            )
        except UnreadableRecord as error:
            if damaged is None:
                raise
            if len(spans) == 1:
                damaged.setdefault(spans[0][0], error.fault)
            else:
                check(spans[: len(spans) // 2], buffer)
                check(spans[len(spans) // 2 :], buffer)

    def work(spans: list[Span]) -> None:
        nbytes = sum(stop - start for _, start, stop in spans)
        with pool.borrow(nbytes, store.job_bytes) as buffer:
            check(spans, buffer.view)
        advance(nbytes)

    sized = (
        (stop - start, Span(index, start, stop))
        for index in indices
        for start, stop in records[index].grid.cut(0, records[index].nbytes, store.job_bytes)
    )
    run_parallel(work, batches(sized, store.job_bytes), store.threads)


def _verify_file(store: RecordStore, progress: bool, findings: Findings, skipped: Collection[int] = ()) -> None:
    records, damaged = store.records, dict(store.faults)
    untied = [index for index, record in enumerate(records) if record.link is not None and store.owner(index) == index]
    indices = [index for index in file_order(records) + untied if index not in damaged and index not in skipped]
    keys = {index: key for index in indices if (key := store.key_in_base(index)) is not None}
    damaged.update({index: fault for index, key in keys.items() if (fault := findings.get(key))})
    indices = [index for index in indices if keys.get(index) not in findings]
    with progress_bar(progress, "Verifying", sum(records[index].nbytes for index in indices)) as advance:
        read_and_discard(store, indices, advance, damaged)
    findings.update({key: damaged.get(index) for index, key in keys.items()})
    faults = store.structure_faults()
    faults.update(
        {record.path: damaged[store.owner(i)] for i, record in enumerate(records) if store.owner(i) in damaged}
    )
    if faults:
        lines = (f"  {fault}" if path == "/" else f"  {path!r} {fault}" for path, fault in faults.items())
        remedy = "Use another copy of the checkpoint, or load it lazily with verify=False to rescue what is left."
        raise CorruptCheckpointError.listing([f"{store.name} is damaged or was edited:", *lines, remedy])
