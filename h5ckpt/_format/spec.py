"""What a file says of itself: its seal, its records, and the spec that holds them with the tree."""

import json
import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from h5ckpt._errors import CheckpointError, NewerFormatError, listed, malformed
from h5ckpt._format.blocks import DEFAULT_BLOCK_BYTES, MAX_BLOCK_BYTES, Grid, View, checksum, choose_block
from h5ckpt._format.dtypes import ITEMSIZE, NOT_FINITE, UNKNOWN
from h5ckpt._format.nodes import RESERVED_GROUP, Node, tagged_in

# The seal: a small dataset near the start of the file that locates and checksums everything else.


HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
SEAL_PATH, SPEC_PATH, TABLE_PATH = (f"{RESERVED_GROUP}/{name}" for name in ("seal", "spec", "blocks"))
ROOMS_PATH, TAIL_PATH = (f"{RESERVED_GROUP}/zip/{name}" for name in ("rooms", "tail"))
SEAL_BYTES = 1024
SEAL_WITHIN_BYTES = 8192
HEAD_BYTES = SEAL_WITHIN_BYTES + SEAL_BYTES
MAX_EXTENTS = 58
TABLE_COLUMNS = 3  # offset, stored size, checksum
TABLE_ROW_BYTES = 8 * TABLE_COLUMNS

_MAGIC = b"\x89h5ckpt\n"
_FIELDS = struct.Struct("<8s9Q")
_EXTENT = struct.Struct("<2Q")
_BODY_BYTES = SEAL_BYTES - 8


@dataclass(frozen=True)
class Seal:
    file_size: int
    spec_offset: int
    spec_size: int
    spec_checksum: int
    table_offset: int
    table_size: int
    table_checksum: int
    structure_checksum: int
    extents: tuple[tuple[int, int], ...]  # offset and size of each run of HDF5 metadata

    def to_bytes(self) -> bytes:
        *fields, extents = vars(self).values()
        # With too many runs to list, none is, and readers go through HDF5.
        extents = extents if len(extents) <= MAX_EXTENTS else ()
        body = _FIELDS.pack(_MAGIC, *fields, len(extents)) + b"".join(_EXTENT.pack(*extent) for extent in extents)
        body = body.ljust(_BODY_BYTES, b"\0")
        return body + checksum(body).to_bytes(8, "little")


def find_seal(head: bytes) -> Seal | None:
    """Return the seal among the first bytes of a file, if an intact one is there."""
    start = head.find(_MAGIC, 0, SEAL_WITHIN_BYTES)
    raw = head[start : start + SEAL_BYTES]
    if start < 0 or len(raw) < SEAL_BYTES or checksum(raw[:_BODY_BYTES]) != int.from_bytes(raw[_BODY_BYTES:], "little"):
        return None
    _, *fields, count = _FIELDS.unpack_from(raw)
    if count > MAX_EXTENTS:
        return None
    return Seal(*fields, tuple(_EXTENT.iter_unpack(raw[_FIELDS.size :][: count * _EXTENT.size])))  # type: ignore[call-arg]


# Records: the spec's description of each dataset.


MAX_HDF5_RANK = 32
MAX_RANK = 1024
_CHANNELS_LAST_RANKS = (4, 5)
# The views of one record have at most so many times its bytes, or a small file could take any amount of memory.
MAX_GROWTH_BY_VIEWS = 64
_RNG_STATE_BYTES = 8192


@dataclass(slots=True)
class Record:
    """One name in the HDF5 file, and the array it holds."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    device: str | None = None  # None for what is not a tensor: arrays, long strings, pickles
    channels_last: bool = False
    block: tuple[int, int] | None = None
    compression: str | None = None  # "zstd", or "hdf5" for a filter that libhdf5 applies
    link: int | None = None  # the earlier record that this one is tied to
    base: tuple[str, str] | None = None  # the other file that holds its bytes, and their path there
    # The earlier record that holds its elements, the first one's position there, and its strides.
    view: tuple[int, int, tuple[int, ...]] | None = None
    cast_from: str | None = None  # the dtype that the tensor had, if it was cast as it was saved
    nbytes: int = field(init=False, compare=False)
    hdf5_shape: tuple[int, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        self.nbytes = math.prod(self.shape) * ITEMSIZE[self.dtype]
        self.hdf5_shape = (math.prod(self.shape),) if self.shape[MAX_HDF5_RANK:] else self.shape

    @property
    def grid(self) -> Grid:
        return Grid(self.hdf5_shape, self.nbytes, self.block)

    @property
    def table_rows(self) -> int:
        if self.link is not None or self.view or not self.nbytes:
            return 0
        return 1 if self.block is None else self.grid.count

    @property
    def read_at_open(self) -> bool:
        """Whether even a lazy load reads it: torch adopts step counters and RNG states without dispatch."""
        return (
            self.device is None
            or not self.shape
            or not self.nbytes
            or (self.dtype == "uint8" and self.nbytes <= _RNG_STATE_BYTES)
        )

    def cut_into_blocks(self, most_bytes: int = DEFAULT_BLOCK_BYTES) -> None:
        if self.nbytes > most_bytes:
            self.block = choose_block(self.hdf5_shape, ITEMSIZE[self.dtype], most_bytes)

    def linked_as(self, path: str, link: int | None) -> "Record":
        kept = self.dtype, self.shape, self.device, self.channels_last, self.block, self.compression
        return Record(path, *kept, link, cast_from=self.cast_from)

    def to_json(self) -> dict[str, Any]:
        if self.link is not None:
            return {"path": self.path, "link": self.link}
        entry: dict[str, Any] = {"path": self.path, "dtype": self.dtype, "shape": self.shape}
        if self.device is not None:
            entry["device"] = self.device
        if self.channels_last:
            entry["channels_last"] = True
        if self.block is not None:
            entry["block"] = self.block
        if self.compression is not None:
            entry["compression"] = self.compression
        if self.base is not None:
            entry["base"] = self.base
        if self.cast_from is not None:
            entry["cast_from"] = self.cast_from
        if self.view is not None:
            entry["view"] = self.view
        return entry


def checked_shape(sizes: Any) -> tuple[int, ...]:
    if type(sizes) is not list or len(sizes) > MAX_RANK:
        raise ValueError("a shape is not a short list")
    extent = 1
    for size in sizes:
        if type(size) is not int or size < 0:
            raise ValueError(f"a shape holds {size!r}")
        extent *= size or 1
        if extent >= 1 << 63:
            raise ValueError("a shape overflows 63 bits")
    return tuple(sizes)


def owner_of(records: Sequence[Record] | Mapping[int, Record], index: int) -> int:
    """Return the record that has the bytes of this one: the one that it is tied to, or else itself."""
    link = records[index].link
    return index if link is None else link


def parse_records(entries: list[dict[str, Any]]) -> list[Record]:
    """Validate the spec's `datasets`. Raises the usual built-in errors for what is wrong."""
    records: list[Record] = []
    viewed_bytes = Counter[int]()
    for entry in entries:
        path = entry["path"]
        if type(path) is not str or not path:
            raise ValueError("a dataset has no path")
        if "link" in entry:
            link = entry["link"]
            if type(link) is not int or not 0 <= link < len(records) or records[link].link is not None:
                raise ValueError(f"{path!r} is tied to no earlier dataset")
            records.append(records[link].linked_as(path, link))
            continue
        record = Record(path, entry["dtype"], checked_shape(entry["shape"]), entry.get("device"))
        if record.device is not None and type(record.device) is not str:
            raise ValueError(f"{path!r} has an invalid device")
        if len(entry) > 3 + (record.device is not None):
            _parse_options(record, entry)
        if "view" in entry:
            record.view = _parse_view(record, entry["view"], records, viewed_bytes)
        if (record.nbytes if record.block is None else record.grid.chunk_bytes) > MAX_BLOCK_BYTES:
            raise ValueError(f"{path!r} has blocks over {MAX_BLOCK_BYTES} bytes")
        records.append(record)
    if len({record.path for record in records}) != len(records):
        raise ValueError("two datasets have one path")
    return records


def _parse_view(
    record: Record, entry: Any, earlier: list[Record], viewed_bytes: Counter[int]
) -> tuple[int, int, tuple[int, ...]]:
    number, first, *strides = (checked_shape([value])[0] for value in (*entry[:2], *entry[2]))
    holder, view = earlier[number], View(first, record.shape, tuple(strides))
    viewed_bytes[number] += record.nbytes
    if not (holder.table_rows and record.nbytes) or any(own.compression or own.base for own in (holder, record)):
        raise ValueError(f"{record.path!r} cannot be a view of {holder.path!r}")
    if (first + view.reach) * ITEMSIZE[record.dtype] > holder.nbytes:
        raise ValueError(f"{record.path!r} reaches past the end of {holder.path!r}")
    if viewed_bytes[number] > MAX_GROWTH_BY_VIEWS * holder.nbytes:
        raise ValueError(f"the views of {holder.path!r} have over {MAX_GROWTH_BY_VIEWS} times its bytes")
    return number, first, view.strides


def _parse_options(record: Record, entry: dict[str, Any]) -> None:
    record.channels_last = entry.get("channels_last") is True
    if record.channels_last and len(record.shape) not in _CHANNELS_LAST_RANKS:
        raise ValueError(f"{record.path!r} cannot be channels-last")
    record.compression, record.cast_from = entry.get("compression"), entry.get("cast_from")
    if record.cast_from is not None and not all(
        "float" in name and name in ITEMSIZE for name in (record.cast_from, record.dtype)
    ):
        raise ValueError(f"{record.path!r} cannot have been cast")
    if record.compression not in (None, "zstd", "hdf5") or (record.compression and not record.nbytes):
        raise ValueError(f"{record.path!r} has an invalid compression")
    if "base" in entry:
        file, path = entry["base"]
        if type(file) is not str or type(path) is not str or record.compression or not record.nbytes:
            raise ValueError(f"{record.path!r} has an invalid base")
        record.base = file, path
    if "block" in entry:
        axis, rows = checked_shape(entry["block"])
        if not record.nbytes or not 1 <= rows <= record.hdf5_shape[axis]:
            raise ValueError(f"{record.path!r} has an invalid block")
        record.block = axis, rows


# The spec: a checkpoint's tree and records as JSON, and the limits on it.


FORMAT_VERSION = 1
KNOWN_FEATURES = frozenset(["zstd", "hdf5", "shards", "base", "storages", "variants"])

MAX_DEPTH = 128
MAX_USES_OF_BASE_RECORD = 64  # by one file, whose memory it would otherwise multiply without limit
MAX_SPEC_BYTES = 256 << 20
MAX_SPEC_ITEMS = 16_000_000
_PUNCTUATION = (b",", b"[", b"{")


@dataclass
class Spec:
    tree: Node
    records: list[Record]
    metadata: Node = None
    checksums: bool = True
    shards: dict[str, Any] | None = None  # only in the index of a sharded checkpoint
    torch: dict[str, Any] | None = None  # only in a torch-compatible file
    run: dict[str, Any] | None = None  # only in a step: its place in the history of its run
    # Only in the files of a run. A character of `finite` for each record; in an index, the paths that are not finite.
    nonfinite: str | list[str] | None = None

    def nonfinite_paths(self) -> frozenset[str]:
        if isinstance(self.nonfinite, list):
            return frozenset(path for path in self.nonfinite if path != UNKNOWN)
        notes = zip(self.records, self.nonfinite or "", strict=False)
        return frozenset(record.path for record, note in notes if note == NOT_FINITE)

    def note_of(self, index: int) -> str:
        return self.nonfinite[index] if isinstance(self.nonfinite, str) else UNKNOWN

    @property
    def is_noted(self) -> bool:
        """Whether the tensors that are not among `nonfinite_paths` are known to be finite."""
        return self.nonfinite is not None and UNKNOWN not in self.nonfinite

    def whole_records(self) -> list[Record]:
        """For an index, these are the records of the whole tensors."""
        return self.records if self.shards is None else parse_records(self.shards["tensors"])

    @property
    def has_whole_objects(self) -> bool:
        """Whether the file's pickle holds objects, such as modules, of which the tree has only the state dicts."""
        return isinstance(self.torch, dict) and bool(self.torch.get("objects"))

    def first_rows(self) -> list[int]:
        """Return each record's first row in the block table, then the number of rows."""
        return list(accumulate((record.table_rows for record in self.records), initial=0))

    def bases(self) -> set[str]:
        """Return the names of the other checkpoint files that hold bytes of this one."""
        return {record.base[0] for record in self.records if record.base} | set((self.shards or {}).get("bases", ()))

    def _has_pickled_storages(self) -> bool:
        """Their records have no path in the tree, so the tree is searched only if there are such."""
        has_extras = any(record.path.startswith(RESERVED_GROUP) for record in self.records)
        return (has_extras or self.shards is not None) and any("storages" in node for node in tagged_in(self.tree))

    def to_bytes(self, file: str) -> bytes:
        features = {record.compression for record in self.records if record.compression}
        features.update(["base"] if self.bases() else [])
        if any(record.view for record in self.records) or self._has_pickled_storages():
            features.add("storages")
        document: dict[str, Any] = {
            "format": "h5ckpt",
            "version": FORMAT_VERSION,
            "requires": sorted(features if self.shards is None else {*features, "shards"}),
            "checksums": self.checksums,
            **({} if self.run is None else {"run": self.run}),
            **({} if self.nonfinite is None else {"nonfinite": self.nonfinite}),
            "metadata": self.metadata,
            "tree": self.tree,
            "datasets": [record.to_json() for record in self.records],
        }
        if self.shards is not None:
            document["shards"] = self.shards
        if self.torch is not None:
            document["torch"] = self.torch
        spec = _encoded(document)
        if b'"type":"variants"' in spec:  # quicker than a search of the tree; in a string, the quotes would be escaped
            spec = _encoded({**document, "requires": sorted([*document["requires"], "variants"])})
        _check_limits(spec, file)  # what could not be loaded must not be saved
        return spec


def _encoded(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False, check_circular=False).encode("ascii")


def check_spec_size(nbytes: int, file: str) -> None:
    if nbytes > MAX_SPEC_BYTES:
        raise CheckpointError(
            f"{file}: the tree takes at least {nbytes} bytes to describe, over the limit of {MAX_SPEC_BYTES}. "
            "Keep bulk data in tensors or arrays rather than in Python containers."
        )


def too_many_items(file: str) -> CheckpointError:
    return CheckpointError(
        f"{file}: the tree has more than {MAX_SPEC_ITEMS} items, the limit. "
        "Keep bulk data in tensors or arrays rather than in Python containers."
    )


def too_deep(file: str, path: str = "") -> CheckpointError:
    where = f" at {path[:200]!r}" if path else ""
    return CheckpointError(f"{file}: the tree is nested more than {MAX_DEPTH} deep{where}, the limit. Flatten it.")


def _check_limits(spec: bytes, file: str) -> None:
    check_spec_size(len(spec), file)
    # Counting punctuation bounds the parser's memory before it starts.
    if (
        len(spec) > MAX_SPEC_ITEMS
        and sum(map(spec.count, _PUNCTUATION)) > MAX_SPEC_ITEMS
        and _items_in(spec) > MAX_SPEC_ITEMS
    ):
        raise too_many_items(file)


def _items_in(spec: bytes) -> int:
    """Count the punctuation outside strings, a little at a time."""
    text = spec.replace(b"\\\\", b"").replace(b'\\"', b"")  # so that each quotation mark starts or ends a string
    count = in_string = 0
    for start in range(0, len(text), 1 << 20):
        parts = text[start : start + (1 << 20)].split(b'"')
        count += sum(map(b"".join(parts[in_string::2]).count, _PUNCTUATION))
        in_string = (in_string + len(parts) - 1) % 2
    return count


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def parse_spec(spec: bytes, file: str) -> Spec:
    _check_limits(spec, file)
    with malformed(file, "the spec"):
        try:
            document = json.loads(spec.decode("utf-8"), parse_constant=_refuse_constant)
        except RecursionError:
            raise too_deep(file) from None
        version = document["version"]
        if document["format"] != "h5ckpt" or type(version) is not int or version < 1:
            raise ValueError("it names no h5ckpt format version")
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{file} is in h5ckpt format version {version}, and this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade h5ckpt."
            )
        if unknown := sorted(set(document["requires"]) - KNOWN_FEATURES):
            raise NewerFormatError(f"{file} needs features that this release lacks: {listed(unknown)}. Upgrade h5ckpt.")
        if type(document["checksums"]) is not bool:
            raise ValueError("'checksums' is not a boolean")
        records = parse_records(document["datasets"])
        if any(record.base for record in records) and not (document["checksums"] and "base" in document["requires"]):
            raise ValueError("it has a base, but does not say so or has no checksums")
        shards = document["shards"] if "shards" in document["requires"] else None
        notes = document.get("nonfinite")
        if not (
            notes is None
            or (type(notes) is str and len(notes) == len(records))
            or (shards and type(notes) is list and set(map(type, notes)) <= {str})
        ):
            raise ValueError("its notes of NaN and inf do not match its datasets")
        fields = document["metadata"], document["checksums"], shards, document.get("torch"), document.get("run"), notes
        return Spec(document["tree"], records, *fields)


def parse_run(spec: bytes, file: str) -> Any:
    """Return only the member "run". Writers put it before the tree, which is slow to parse."""
    with malformed(file, "the spec"):
        return json.loads(spec.partition(b',"metadata":')[0] + b"}").get("run") if b',"metadata":' in spec else None
