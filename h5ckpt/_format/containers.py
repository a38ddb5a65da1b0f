"""Containers: the file formats that the writer can put around the bytes of records."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

from h5ckpt._format.blocks import checksum
from h5ckpt._format.layout import Layout, Reserved, spec_capacity
from h5ckpt._format.seal import TABLE_COLUMNS, Seal
from h5ckpt._format.spec import Spec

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
        """Take a piece of a record, from any thread, and tell whether it was the last one."""

    def trail(self, index: int) -> bytes:
        """Known once all of the record has been noted. It takes `zips.DESCRIPTOR_BYTES`."""


class Frame(ABC):
    """All of one file but the bytes of its records. The attributes are set by `lay_out`."""

    size: int
    offsets: dict[int, int]  # where the bytes of each record go; a tied record that is listed gets a copy
    head_offsets: list[int]  # where each part of the head starts, in order
    checksums: "BlockTable | None" = None  # for the writer to fill in before it asks for the head
    nonfinite: bytearray | None = None  # likewise, a character for each record
    margins: Margins | None = None
    read_again: Collection[int] = ()  # the records that `tail` reads

    @abstractmethod
    def lay_out(self, plan_layout: PlanLayout) -> None: ...

    @abstractmethod
    def head(self) -> list[Part]:
        """Give all that lies before the data, or in gaps of it."""

    def tail(self) -> Iterable[Part]:
        """Give, in order, what follows the data, once that is written."""
        return ()


class Container(ABC):
    """A file format. It is plain data, so that it can be sent to the helper process."""

    @abstractmethod
    def frame(self, spec: Spec, file: str, read: Read) -> Frame:
        """Raise if the format cannot hold the spec."""


class BlockTable:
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
        """Set the checksum of a block, and give the one that it had."""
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
        self.table = BlockTable(spec)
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
