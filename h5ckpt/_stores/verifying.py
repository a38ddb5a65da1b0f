"""Reads a whole checkpoint to find everything that is wrong with it."""

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._format.layout import file_order
from h5ckpt._io.progress import progress_bar
from h5ckpt._io.threads import batches, run_parallel
from h5ckpt._stores.base import Piece, Span, Store, UnreadableRecord


def verify_store(store: Store, progress: bool = False, share: slice = slice(None)) -> None:
    """Raise if anything is damaged. `share` picks among the files, so that many processes can divide the work."""
    reports = []
    for open_part in store.files()[share]:
        try:
            _verify_file(open_part(), progress)
        except CorruptCheckpointError as error:
            reports.append(error)
    if len(reports) == 1:
        raise reports[0]
    if reports:
        raise CorruptCheckpointError("\n".join(map(str, reports)))


def _verify_file(store: Store, progress: bool) -> None:
    records = store.records
    untied = [index for index, record in enumerate(records) if record.link is not None and store.owner(index) == index]
    indices = file_order(records) + untied
    damaged: dict[int, str] = {}

    def check(spans: list[Span]) -> None:
        buffer, pieces = memoryview(bytearray(sum(stop - start for _, start, stop in spans))), []
        for index, start, stop in spans:
            pieces.append(Piece(index, start, buffer[: stop - start]))
            buffer = buffer[stop - start :]
        try:
            store.read(pieces)
        except UnreadableRecord as error:
            if len(spans) == 1:
                damaged.setdefault(spans[0][0], error.fault)
            else:
                check(spans[: len(spans) // 2])
                check(spans[len(spans) // 2 :])

    with progress_bar(progress, "Verifying", sum(records[index].nbytes for index in indices)) as advance:

        def work(spans: list[Span]) -> None:
            check(spans)
            advance(sum(stop - start for _, start, stop in spans))

        sized = (
            (stop - start, Span(index, start, stop))
            for index in indices
            for start, stop in (
                records[index].grid.cut(0, records[index].nbytes, store.job_bytes) if index not in store.faults else ()
            )
        )
        run_parallel(work, batches(sized, store.job_bytes), store.threads)

    damaged.update(store.faults)
    faults = store.structure_faults()
    faults.update(
        {record.path: damaged[store.owner(i)] for i, record in enumerate(records) if store.owner(i) in damaged}
    )
    if faults:
        lines = "".join(f"\n  {fault}" if path == "/" else f"\n  {path!r} {fault}" for path, fault in faults.items())
        raise CorruptCheckpointError(
            f"{store.name} is damaged or was edited:{lines}\n"
            "Use another copy of the checkpoint, or load it lazily with verify=False to rescue what is left."
        )
