"""Records: the spec's description of each dataset."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from h5ckpt._format.blocks import DEFAULT_BLOCK_BYTES, MAX_BLOCK_BYTES, Grid, View, choose_block
from h5ckpt._format.dtypes import ITEMSIZE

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
