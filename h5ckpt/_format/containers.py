"""The file formats that the writer can put around the bytes of records, and the names that ask for each."""

import enum
import os
import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

from h5ckpt._format.blocks import checksum
from h5ckpt._format.layout import Layout, Reserved, spec_capacity
from h5ckpt._format.spec import TABLE_COLUMNS, Record, Seal, Spec

# The one table of what a file's name asks for.


HDF5_SUFFIXES = ".h5", ".hdf5"
SAFETENSORS_SUFFIXES = ".safetensors", ".sft"
TORCH_SUFFIXES = ".pt", ".pth", ".ckpt", ".bin", ".tar", ".th", ".pkl"


class Named(enum.Enum):
    HDF5 = enum.auto()
    SAFETENSORS = enum.auto()
    TORCH = enum.auto()
    OTHER = enum.auto()


def named_as(file: str) -> Named:
    """Every suffix counts, so that "model.pt.tmp" is what "model.pt" would be. Only the file's own name does."""
    name = os.path.basename(file.partition("://")[2].partition("::")[0] or file)
    suffixes = {f".{part}" for part in name.lower().split(".")[1:]}
    kinds = (HDF5_SUFFIXES, Named.HDF5), (SAFETENSORS_SUFFIXES, Named.SAFETENSORS), (TORCH_SUFFIXES, Named.TORCH)
    return next((kind for known, kind in kinds if not suffixes.isdisjoint(known)), Named.OTHER)


# The checksums that h5ckpt keeps in the metadata of a safetensors file. See spec/safetensors.md.


CHECKSUMS = "h5ckpt.checksums"
_BLOCK_BYTES = 1 << 20
_ENTRY = re.compile(rb',"h5ckpt\.checksums":"([0-9a-f]{8})([0-9a-f]{16})([0-9a-f]*)"\}\} *')


def in_usual_blocks(record: Record) -> Record:
    """Return a record without a tie, and with the blocks that a reader works out from its shape."""
    block, row_bytes = None, record.nbytes
    for axis, rows in enumerate(record.hdf5_shape if row_bytes > _BLOCK_BYTES else ()):
        if (row_bytes := row_bytes // rows) <= _BLOCK_BYTES:
            block = axis, _BLOCK_BYTES // row_bytes
            break
    if record.block == block and record.link is None:
        return record
    return Record(record.path, record.dtype, record.shape, record.device, record.channels_last, block)


def with_checksums(header: bytes, checksums: bytes) -> bytes:
    """Add an entry to the metadata, which ends the header and is not empty."""
    before = header.removesuffix(b"}}")
    return before + f',"{CHECKSUMS}":"{len(before):08x}{checksum(before):016x}{checksums.hex()}"}}}}'.encode()


def checksums_in(header: bytes) -> bytes | None:
    """Return those of the blocks. Raises `ValueError` if the header fails its own.

    Other programs may carry the entry over to a file with other values. So it counts only where we put it, which
    damage does not change and an edit does: the library writes the metadata first.
    """
    start = header.rfind(f',"{CHECKSUMS}":'.encode())
    if start < 0 or (entry := _ENTRY.fullmatch(header, start)) is None or int(entry[1], 16) != start:
        return None
    if int(entry[2], 16) != checksum(header[:start]):
        raise ValueError("it fails its checksum")
    return bytes.fromhex(entry[3].decode())


Part = tuple[int, bytes]  # an offset in the file, and the bytes there
PlanLayout = Callable[[Reserved], Layout]
Read = Callable[[int, int, int], bytes]  # takes a record, and where to start and stop among its bytes


class Changed(Exception):
    """The record with this number gave other bytes when it was read again."""


class Margins(Protocol):
    """What a format puts just before and after each record, to be written along with it."""

    lead_bytes: dict[int, int]

    def lead(self, index: int) -> bytes: ...

    def note(self, index: int, start: int, data: memoryview) -> bool:
        """Take a piece of a record, from any thread, and return whether it was the last one."""

    def trail(self, index: int) -> bytes:
        """Known once all of the record has been noted. It takes `zips.DESCRIPTOR_BYTES`."""


class Frame(ABC):
    """All of one file but the bytes of its records. The attributes are set by `lay_out`."""

    size: int
    offsets: dict[int, int]  # where the bytes of each record go; a tied record that is listed gets a copy
    head_offsets: list[int]  # where each part of the head starts, in order
    checksums: "TableBuilder | None" = None  # for the writer to fill in before it asks for the head
    nonfinite: bytearray | None = None  # likewise, a character for each record
    margins: Margins | None = None
    read_again: Collection[int] = ()  # the records that `tail` reads

    @abstractmethod
    def lay_out(self, plan_layout: PlanLayout) -> None: ...

    @abstractmethod
    def head(self) -> list[Part]:
        """Return all that lies before the data, or in gaps of it."""

    def tail(self) -> Iterable[Part]:
        """Return, in order, what follows the data, once that is written."""
        return ()


class Container(ABC):
    """A file format. It is plain data, so that it can be sent to the helper process."""

    @abstractmethod
    def frame(self, spec: Spec, file: str, read: Read) -> Frame:
        """Raise if the format cannot hold the spec."""


class TableBuilder:
    """The offset, stored size and checksum of every block."""

    def __init__(self, spec: Spec) -> None:
        self._records, self._first_rows = spec.records, spec.first_rows()
        self._cells = array("Q", bytes(8 * TABLE_COLUMNS * self._first_rows[-1]))

    def locate(self, index: int, number: int, offset: int, nbytes: int) -> None:
        cell = (self._first_rows[index] + number) * TABLE_COLUMNS
        self._cells[cell], self._cells[cell + 1] = offset, nbytes

    def locate_whole(self, index: int, offset: int) -> None:
        """Locate all blocks of an uncompressed record."""
        record = self._records[index]
        if record.block is None:
            self.locate(index, 0, offset, record.nbytes)
            return
        grid = record.grid
        for number, (low, high) in enumerate(map(grid.span, range(grid.count))):
            self.locate(index, number, offset + low, high - low)

    def exchange_checksum(self, index: int, number: int, new: int) -> int:
        """Set the checksum of a block, and return the one that it had."""
        cell = (self._first_rows[index] + number) * TABLE_COLUMNS + 2
        old, self._cells[cell] = self._cells[cell], new
        return old

    def checksums_of(self, index: int) -> bytes:
        return self._cells[self._checksum_cells(index)].tobytes()

    def set_checksums(self, index: int, checksums: bytes | Iterable[int]) -> None:
        self._cells[self._checksum_cells(index)] = array("Q", checksums)

    def _checksum_cells(self, index: int) -> slice:
        first, stop = self._first_rows[index : index + 2]
        return slice(first * TABLE_COLUMNS + 2, stop * TABLE_COLUMNS, TABLE_COLUMNS)

    def to_bytes(self) -> bytes:
        return self._cells.tobytes()


class Hdf5Frame(Frame):
    """HDF5's metadata, the spec, the block table and the seal."""

    def __init__(self, spec: Spec, file: str) -> None:
        self._spec_text = spec.to_bytes(file)
        self.reserved = Reserved(spec_capacity(len(self._spec_text)))
        self.table = TableBuilder(spec)
        self.checksums = self.table if spec.checksums else None
        self._records = spec.records
        if isinstance(spec.nonfinite, str):
            self.nonfinite = bytearray(spec.nonfinite.encode())

    def lay_out(self, plan_layout: PlanLayout) -> None:
        self._layout = layout = plan_layout(self.reserved)
        self.size, self.offsets, self.head_offsets = layout.size, layout.offsets, layout.head_offsets
        for index, offset in layout.offsets.items():
            self.table.locate_whole(index, offset)

    def head(self) -> list[Part]:
        layout, text, table = self._layout, self._spec_text, self.table.to_bytes()
        if self.nonfinite is not None:
            notes = bytes(self.nonfinite[at if own.link is None else own.link] for at, own in enumerate(self._records))
            before, member, after = text.partition(b'"nonfinite":"')
            text = before + member + notes + after[len(notes) :]
        seal = Seal(
            file_size=layout.size,
            spec_offset=layout.spec_offset,
            spec_size=len(text),
            spec_checksum=checksum(text),
            table_offset=layout.table_offset,
            table_size=len(table),
            table_checksum=checksum(table),
            structure_checksum=checksum(b"".join(raw for _, raw in layout.extents)),
            extents=tuple((offset, len(raw)) for offset, raw in layout.extents),
        )
        index = [(layout.spec_offset, text.ljust(self.reserved.spec_bytes)), (layout.table_offset, table)]
        return [part for part in (*layout.extents, *index, (layout.seal_offset, seal.to_bytes())) if part[1]]


@dataclass(frozen=True)
class Hdf5(Container):
    """The format of spec/format.md."""

    def frame(self, spec: Spec, file: str, read: Read) -> Frame:
        return Hdf5Frame(spec, file)


HDF5 = Hdf5()
