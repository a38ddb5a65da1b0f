"""safetensors files, and Hugging Face folders of them. The library vets each header; we read the bytes."""

import json
import os
import tempfile
from collections.abc import Sequence
from typing import Any

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, UnsupportedTypeError, listed, malformed
from h5ckpt._format.manifest import Manifest
from h5ckpt._format.names import names_for
from h5ckpt._format.records import Record
from h5ckpt._io.locations import Location, Place
from h5ckpt._io.sources import Source, replaced
from h5ckpt._stores.base import Checkpoint, Piece, Store

_MAX_HEADER_BYTES = 100_000_000
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{code}{bits}": f"{kind}{bits}" for code, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}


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

    def __init__(self, name: str, records: list[Record], places: list[tuple[Source, int]]) -> None:
        self.name, self.records, self._places = name, records, places

    def read(self, pieces: Sequence[Piece]) -> None:
        touched: dict[Source, int] = {}
        for index, start, out in pieces:
            source, offset = self._places[index]
            touched[source] = index
            if source.read_into(offset + start, out) < len(out):
                raise replaced(source.name, self.records[index].path)
        for source, index in touched.items():
            if source.changed():  # the format has no checksums
                raise replaced(source.name, self.records[index].path)

    def close(self) -> None:
        for source, _ in self._places:
            source.close()


def _vetted_header(source: Source) -> tuple[dict[str, Any], int]:
    """Give the header, and where the data starts."""
    library = import_safetensors(source.name)
    start = 8 + min(int.from_bytes(source.read(0, 8), "little"), _MAX_HEADER_BYTES)
    head = source.read(0, start)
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
    if entry["dtype"] not in DTYPES:
        raise UnsupportedTypeError(
            f"{file}: {path!r} is {entry['dtype']}, which torch lacks. Open it with safetensors."
        )
    dtype, shape = DTYPES[entry["dtype"]], tuple(entry["shape"])
    if entry["dtype"] == "F4":  # torch packs two in an element
        shape = (*shape[:-1], shape[-1] // 2)
    record = Record(path, dtype, shape, "cpu")
    if record.nbytes != entry["data_offsets"][1] - entry["data_offsets"][0]:
        raise ValueError(f"{path!r} has a wrong size")
    record.cut_into_blocks()
    return record


def _open_shard(location: Location, name: str) -> Source:
    if not isinstance(location, Place):
        raise CheckpointError(f"{location.name} is the index of safetensors shards. Pass its folder's path or URI.")
    if os.path.basename(name.replace("\\", "/")) != name or name in ("", ".", ".."):
        raise CorruptCheckpointError(f"{location.name} names {name!r}, outside its folder, which is never read.")
    try:
        return location.parent().child(name).open()
    except FileNotFoundError as error:
        raise CorruptCheckpointError(f"{location.name} names {name!r}, which is missing. Fetch it too.") from error


def open_safetensors(location: Location, source: Source, *, is_index: bool) -> Checkpoint:
    with malformed(source.name, "the safetensors header"):
        if is_index:
            weight_map = json.loads(source.read(0, source.size))["weight_map"]
            source.close()
            sources = {name: _open_shard(location, name) for name in dict.fromkeys(weight_map.values())}
        else:
            sources = {"": source}
        headers = {name: _vetted_header(shard) for name, shard in sources.items()}
        metadata = {
            key: text
            for header, _ in headers.values()
            for key, text in (header.pop("__metadata__", None) or {}).items()
        }
        if not is_index:
            weight_map = dict.fromkeys(headers[""][0], "")
        if absent := [key for key, name in weight_map.items() if key not in headers[name][0]]:
            raise CorruptCheckpointError(
                f"{source.name} lists {listed(absent)}, which its shards lack. Fetch them again."
            )
        records, places = [], []
        for (key, name), path in zip(weight_map.items(), names_for(list(weight_map)), strict=True):
            header, start = headers[name]
            records.append(_record(source.name, path, header[key]))
            places.append((sources[name], start + header[key]["data_offsets"][0]))
    tensors = [{"type": "tensor", "dataset": index} for index in range(len(records))]
    tree = {"type": "dict", "keys": list(weight_map), "values": tensors}
    noted = {"type": "dict", "keys": list(metadata), "values": list(metadata.values())} if metadata else None
    store, size = _SafetensorsStore(source.name, records, places), sum(shard.size for shard in sources.values())
    return Checkpoint(Manifest(tree, records, noted, checksums=False), store, size, "safetensors", None)
