"""safetensors files. The library vets each header; we read the bytes."""

import json
import os
import tempfile
from typing import Any

import numpy as np

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, UnsupportedTypeError, malformed
from h5ckpt._format import containers, safetensors
from h5ckpt._format.dtypes import SAFETENSORS_DTYPES
from h5ckpt._format.names import names_for
from h5ckpt._format.nodes import dict_node
from h5ckpt._format.records import Record
from h5ckpt._format.seal import TABLE_COLUMNS
from h5ckpt._format.spec import Spec
from h5ckpt._io.sources import Source
from h5ckpt._stores.base import Checkpoint
from h5ckpt._stores.native import NativeStore
from h5ckpt._stores.table import BlockTable

_MAX_HEADER_BYTES = 100_000_000


def import_safetensors(file: str) -> Any:
    try:
        import safetensors
    except ImportError as error:
        raise CheckpointError(
            f"{file} needs the safetensors library. Run `pip install safetensors`, or install h5ckpt[safetensors]."
        ) from error
    return safetensors


class _SafetensorsStore(NativeStore):
    """Reads with `pread`: the library's memory map would crash the process if the file were cut short."""

    def structure_faults(self) -> dict[str, str]:
        return {}


def _vetted_header(source: Source) -> bytes:
    library = import_safetensors(source.name)
    start = 8 + min(int.from_bytes(source.read(0, 8), "little"), _MAX_HEADER_BYTES)
    head = source.read(0, start)
    if source.path is None and os.name == "nt":  # there a stand-in would take the whole size, so our own checks must do
        return head[8:]
    with tempfile.TemporaryDirectory() as folder:
        path = source.path
        if path is None:  # the library opens only local paths, and reads only the header and the size
            path = os.path.join(folder, "header")
            with open(path, "wb") as sparse:
                sparse.write(head)
                sparse.truncate(source.size)
        try:
            with library.safe_open(path, "numpy"):
                return head[8:]
        except (library.SafetensorError, ValueError) as error:
            raise CorruptCheckpointError(
                f"{source.name} is a safetensors file that is damaged, or has a wrong size ({error}). Fetch it again."
            ) from error


def _record(file: str, path: str, entry: dict[str, Any]) -> Record:
    if entry["dtype"] not in SAFETENSORS_DTYPES:
        raise UnsupportedTypeError(
            f"{file}: {path!r} is {entry['dtype']}, which torch lacks. Open it with safetensors."
        )
    dtype, shape = SAFETENSORS_DTYPES[entry["dtype"]], tuple(entry["shape"])
    if entry["dtype"] == "F4":  # torch packs two in an element
        shape = (*shape[:-1], shape[-1] // 2)
    record = Record(path, dtype, shape, "cpu")
    if record.nbytes != entry["data_offsets"][1] - entry["data_offsets"][0]:
        raise ValueError(f"{path!r} has a wrong size")
    return safetensors.in_usual_blocks(record)


def _block_table(spec: Spec, offsets: list[int], checksums: bytes | None, file_size: int) -> BlockTable:
    table = containers.BlockTable(spec)
    for index, (record, offset) in enumerate(zip(spec.records, offsets, strict=True)):
        if record.nbytes:
            table.locate_whole(index, offset)
    rows = np.frombuffer(table.to_bytes(), "<u8").reshape(-1, TABLE_COLUMNS).copy()
    if checksums is not None:
        rows[:, 2] = np.frombuffer(checksums, "<u8").reshape(len(rows))
    return BlockTable(rows.tobytes(), spec, file_size)


def open_safetensors(source: Source, *, verify: bool = True) -> Checkpoint:
    with malformed(source.name, "the safetensors header"):
        header = json.loads(text := bytes(_vetted_header(source)))
        checksums = safetensors.checksums_in(text) if verify else None
        metadata = header.pop("__metadata__", None) or {}
        metadata.pop(safetensors.CHECKSUMS, None)
        records = [_record(source.name, *pair) for pair in zip(names_for(list(header)), header.values(), strict=True)]
        tree = dict_node({key: {"type": "tensor", "dataset": index} for index, key in enumerate(header)})
        spec = Spec(tree, records, dict_node(metadata) if metadata else None, checksums=checksums is not None)
        offsets = [8 + len(text) + entry["data_offsets"][0] for entry in header.values()]
        store = _SafetensorsStore(source, spec, _block_table(spec, offsets, checksums, source.size), verify=verify)
    return Checkpoint(spec, store, source.size, "safetensors", None)
