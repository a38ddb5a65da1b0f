"""safetensors files. The library vets each header; we read the bytes."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, UnsupportedTypeError, malformed
from h5ckpt._format.dtypes import SAFETENSORS_DTYPES
from h5ckpt._format.names import names_for
from h5ckpt._format.nodes import dict_node
from h5ckpt._format.records import Record
from h5ckpt._format.spec import Spec
from h5ckpt._io.merging import read_merged
from h5ckpt._io.sources import Extent, Source, replaced
from h5ckpt._stores.base import Checkpoint, Piece, Store

_MAX_HEADER_BYTES = 100_000_000


def import_safetensors(file: str) -> Any:
    try:
        import safetensors
    except ImportError as error:
        raise CheckpointError(
            f"{file} needs the safetensors library. Run `pip install safetensors`, or install h5ckpt[safetensors]."
        ) from error
    return safetensors


class _SafetensorsStore(Store):
    """Reads with `pread`: the library's memory map would crash the process if the file were cut short."""

    def __init__(self, source: Source, records: list[Record], offsets: list[int]) -> None:
        self.name, self.records, self._source, self._offsets = source.name, records, source, offsets
        self.job_bytes, self.threads = source.job_bytes, source.threads

    def read(self, pieces: Sequence[Piece]) -> None:
        wanted = ((self._offsets[piece.record] + piece.start, len(piece.out), piece.out, piece) for piece in pieces)
        for (*_, piece), raw in read_merged(self._source, wanted):
            if len(raw) < len(piece.out):
                raise replaced(self.name, self.records[piece.record].path)

    def extents(self, index: int) -> Iterator[Extent]:
        yield Extent(self._source, self._offsets[index], self.records[index].nbytes)

    def confirm(self) -> None:
        if self._source.changed_under_reads():  # the format has no checksums
            raise replaced(self.name)

    def close(self) -> None:
        self._source.close()


def _vetted_header(source: Source) -> tuple[dict[str, Any], int]:
    """Give the header, and where the data starts."""
    library = import_safetensors(source.name)
    start = 8 + min(int.from_bytes(source.read(0, 8), "little"), _MAX_HEADER_BYTES)
    head = source.read(0, start)
    if source.path is None and os.name == "nt":  # there a stand-in would take the whole size, so our own checks must do
        return json.loads(head[8:]), start
    with tempfile.TemporaryDirectory() as folder:
        path = source.path
        if path is None:  # the library opens only local paths, and reads only the header and the size
            path = os.path.join(folder, "header")
            with open(path, "wb") as sparse:
                sparse.write(head)
                sparse.truncate(source.size)
        try:
            with library.safe_open(path, "numpy"):
                return json.loads(head[8:]), start
        except (library.SafetensorError, ValueError) as error:
            raise CorruptCheckpointError(
                f"{source.name} is a safetensors file that is damaged or cut short ({error}). Fetch it again."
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
    record.cut_into_blocks()
    return record


def open_safetensors(source: Source) -> Checkpoint:
    with malformed(source.name, "the safetensors header"):
        header, start = _vetted_header(source)
        metadata = header.pop("__metadata__", None)
        records = [_record(source.name, *pair) for pair in zip(names_for(list(header)), header.values(), strict=True)]
        store = _SafetensorsStore(source, records, [start + entry["data_offsets"][0] for entry in header.values()])
    tree = dict_node({key: {"type": "tensor", "dataset": index} for index, key in enumerate(header)})
    spec = Spec(tree, records, dict_node(metadata) if metadata else None, checksums=False)
    return Checkpoint(spec, store, source.size, "safetensors", None)
