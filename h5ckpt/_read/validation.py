"""Checks an h5ckpt file's index as it is opened, and all the data of any checkpoint on request."""

import math
from collections.abc import Collection, Hashable, Sequence
from contextlib import closing
from itertools import accumulate

import xxhash

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, listed, logger, malformed, warn
from h5ckpt._format.blocks import checksum
from h5ckpt._format.layout import file_order
from h5ckpt._format.nodes import RESERVED_GROUP
from h5ckpt._format.spec import (
    HEAD_BYTES,
    SEAL_BYTES,
    SEAL_PATH,
    SPEC_PATH,
    TABLE_PATH,
    Seal,
    Spec,
    check_spec_size,
    find_seal,
    parse_spec,
)
from h5ckpt._read.hdf5 import Hdf5View, Unparsable, Unusable, parsing, read_bytes
from h5ckpt._read.native import BlockTable, NativeStore, StoreWithViews
from h5ckpt._runtime.memory import BufferPool, collector_paused
from h5ckpt._runtime.threads import Advance, batches, no_progress, progress_bar, run_parallel
from h5ckpt._storage.locations import Place
from h5ckpt._storage.records import Checkpoint, Piece, RecordStore, Span, UnreadableRecord
from h5ckpt._storage.sources import FileReplaced, Source, replaced

# The one gate through which an h5ckpt file is opened and validated.


# Enough for the small tensors of most checkpoints, which follow the block table.
_READ_AHEAD_BYTES = 1 << 18
_MAX_TABLE_BYTES = 1 << 31


def open_native(source: Source, *, verify: bool, tolerant: bool = False) -> Checkpoint | None:
    """Open an HDF5 file, or return None if it is not ours.

    Records known to be unreadable raise here, unless `tolerant` or not `verify`: then they raise when read.
    """
    seal = seal_of(source)
    if seal is not None and is_intact(source, seal):
        logger.debug("%s: h5ckpt format, read by offset", source.name)
        spec, store = _open_by_offset(source, seal, verify)
        store.is_intact = True
    elif (opened := _open_changed(source, seal, verify, tolerant or not verify)) is not None:
        logger.debug("%s: h5ckpt format, changed since it was saved", source.name)
        spec, store = opened
    else:
        return None
    if verify and not tolerant:
        _refuse_faults(store)
        if store.structure_fault:
            warn(
                f"{source.name}: its HDF5 structure is damaged: {store.structure_fault}. The data is read through "
                "the block table and still verified. Save it again to repair it."
            )
    return Checkpoint(spec, store, source.size)


def is_intact(source: Source, seal: Seal) -> bool:
    if seal.file_size != source.size or not seal.extents or sum(size for _, size in seal.extents) > source.size:
        return False
    source.prefetch(seal.table_offset + seal.table_size + _READ_AHEAD_BYTES)
    digest = xxhash.xxh3_64()
    for offset, size in seal.extents:
        for start in range(offset, offset + size, 1 << 24):
            digest.update(source.read(start, min(1 << 24, offset + size - start)))
    return digest.intdigest() == seal.structure_checksum


def seal_of(source: Source) -> Seal | None:
    source.prefetch(HEAD_BYTES)
    return find_seal(source.read(0, HEAD_BYTES))


def read_spec(file: Place, tolerant: bool = False) -> Spec:
    with closing(file.open()) as source:
        if (checkpoint := open_native(source, verify=True, tolerant=tolerant)) is None:
            raise CorruptCheckpointError(f"{file.name} is not an h5ckpt file.")
        checkpoint.store.close()
    return checkpoint.spec


def _open_by_offset(source: Source, seal: Seal, verify: bool) -> tuple[Spec, NativeStore]:
    _check_index_sizes(source, seal)
    raw_spec, raw_table = source.read(seal.spec_offset, seal.spec_size), source.read(seal.table_offset, seal.table_size)
    spec, table = _parse_index(source, seal, raw_spec, raw_table)
    store = _store_class(spec)(source, spec, table, verify=verify)
    filtered = [index for index, record in enumerate(spec.records) if record.compression == "hdf5"]
    store.read_through_hdf5(filtered, offsets_hold=False)
    return spec, store


def _store_class(spec: Spec) -> type[NativeStore]:
    return StoreWithViews if any(record.view for record in spec.records) else NativeStore


def _check_index_sizes(source: Source, seal: Seal) -> None:
    check_spec_size(seal.spec_size, source.name)
    if seal.table_size > _MAX_TABLE_BYTES:
        raise CheckpointError(f"{source.name}: its block table is over the limit of {_MAX_TABLE_BYTES} bytes.")


@collector_paused
def _parse_index(source: Source, seal: Seal, raw_spec: bytes, table: bytes) -> tuple[Spec, BlockTable]:
    for part, raw, expected in (("spec", raw_spec, seal.spec_checksum), ("block table", table, seal.table_checksum)):
        if checksum(raw) != expected:
            if source.changed():
                raise replaced(source.name)
            raise CorruptCheckpointError(
                f"{source.name}: its {part} is damaged, so the tree cannot be rebuilt. Use another copy of the "
                "checkpoint; h5py may still read single tensors, unverified."
            )
    spec = parse_spec(raw_spec, source.name)
    with malformed(source.name, "the block table"):
        return spec, BlockTable(table, spec, seal.file_size)


def _open_changed(source: Source, seal: Seal | None, verify: bool, tolerant: bool) -> tuple[Spec, NativeStore] | None:
    try:
        view = Hdf5View(source)
        if seal is None and view.find(RESERVED_GROUP) is None:
            view.close()
            return None
        found = find_seal(_read_dataset(view, SEAL_PATH, SEAL_BYTES))
        if found is None:
            raise Unusable("has a damaged seal")
        _check_index_sizes(source, found)
        raw_spec = _read_dataset(view, SPEC_PATH, found.spec_size)
        spec, table = _parse_index(source, found, raw_spec, _read_dataset(view, TABLE_PATH, found.table_size))
    except Unusable as fault:
        return _rescue(source, seal, fault, verify, tolerant)
    store = _store_class(spec)(source, spec, table, verify=verify, view=view)
    offsets_hold = spec.checksums and verify and found.file_size == source.size
    store.read_through_hdf5(range(len(spec.records)), offsets_hold=offsets_hold)
    return spec, store


def _read_dataset(view: Hdf5View, path: str, nbytes: int) -> bytes:
    try:
        dataset = view.dataset(path)
    except Unusable as fault:
        raise type(fault)(f"has no usable index: {path!r} {fault}") from fault
    with parsing():
        itemsize = dataset.get_type().get_size()
        integers = dataset.dtype.kind == "u" and dataset.shape is not None
        if not integers or nbytes % itemsize or nbytes > math.prod(dataset.shape) * itemsize:
            raise Unusable(f"has no usable index: {path!r} has a wrong size or type")
    raw = bytearray(nbytes)
    if raw:
        read_bytes(dataset, 0, memoryview(raw))
    return bytes(raw)


def _rescue(
    source: Source, seal: Seal | None, fault: Unusable, verify: bool, tolerant: bool
) -> tuple[Spec, NativeStore]:
    """Fall back on the recorded offsets when libhdf5 cannot read the file at all."""
    if source.changed():
        raise replaced(source.name) from fault
    cut_short = seal is not None and source.size < seal.file_size
    problem = f"is cut short, at {source.size} of {seal.file_size} bytes" if seal and cut_short else str(fault)
    hopeless = CorruptCheckpointError(f"{source.name} {problem}. Use another copy of the checkpoint.")
    if seal is None or not isinstance(fault, Unparsable):
        raise hopeless from fault
    try:
        # Offsets without a seal to vouch for them are used only under checksums, whatever `verify` says.
        spec, store = _open_by_offset(source, seal, verify=True)
    except FileReplaced:
        raise
    except CorruptCheckpointError:
        raise hopeless from fault
    if not spec.checksums:
        raise hopeless from fault
    store.structure_fault = f"the file {problem}"
    if cut_short:
        store.mark_past_end()
        if not tolerant:
            lost = [spec.records[index].path for index in store.faults]
            raise CorruptCheckpointError(
                f"{source.name} {problem}, which loses {listed(lost) or 'no tensor'}. Copy it again, or load it "
                "lazily with verify=False to rescue the rest."
            ) from fault
    return spec, store


def _refuse_faults(store: NativeStore) -> None:
    by_fault: dict[str, list[str]] = {}
    for index, fault in store.faults.items():
        by_fault.setdefault(fault, []).append(store.records[index].path)
    if not by_fault:
        return
    details = "; ".join(f"{listed(paths)} {fault}" for fault, paths in list(by_fault.items())[:8])
    dropped = any(store.records[index].compression for index in store.faults)
    hint = " Without HDF5_PLUGIN_PATH, h5repack drops compressed datasets silently." if dropped else ""
    raise CorruptCheckpointError(
        f"{store.name} was changed after it was saved: {details}.{hint} Use the original file, "
        "or load it lazily with verify=False to get the other tensors."
    )


# Reads a whole checkpoint to find everything that is wrong with it.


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
