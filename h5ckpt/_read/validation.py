"""The one gate through which an h5ckpt file is opened and validated."""

import math
from contextlib import closing

import xxhash

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, listed, logger, malformed, warn
from h5ckpt._format.blocks import checksum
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
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._storage.locations import Place
from h5ckpt._storage.records import Checkpoint
from h5ckpt._storage.sources import FileReplaced, Source, replaced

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
