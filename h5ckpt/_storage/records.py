"""What every format offers to the one read path."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._format.blocks import View
from h5ckpt._format.spec import FORMAT_VERSION, Record, Spec, owner_of
from h5ckpt._storage.sources import Extent, Source


class Fingerprint(NamedTuple):
    """With the dtype and the shape, this tells a record's bytes."""

    block: tuple[int, int] | None
    checksums: bytes  # 8 for each block


class Piece(NamedTuple):
    """Some bytes of a record, in C order, from `start` on, and the memory that they are to fill."""

    record: int
    start: int
    out: memoryview


class Span(NamedTuple):
    """Whole blocks of one record."""

    record: int
    start: int
    stop: int


class Origin(NamedTuple):
    """Where the elements of part of a box really lie."""

    corner: tuple[int, ...]  # of that part, within the box
    store: "RecordStore"
    record: int
    view: View


class RecordStore(ABC):
    name: str
    records: list[Record]
    faults: Mapping[int, str] = MappingProxyType({})  # of records that cannot be read at all
    # For a foreign file, whose `unsaved` nodes stand for values that it does hold: how to get at those.
    remedy_for_unread: str | None = None
    job_bytes = Source.job_bytes
    threads = Source.threads
    is_local_copy = Source.is_local_copy

    @abstractmethod
    def read(self, pieces: Sequence[Piece]) -> None:
        """Fill the pieces on the calling thread. Any number of threads may call this at once."""

    def stream(self, index: int) -> Iterator[memoryview]:
        """Yield the bytes of a record in order, a few blocks at a time."""
        record = self.records[index]
        for start, stop in record.grid.cut(0, record.nbytes, self.job_bytes):
            self.read([Piece(index, start, raw := memoryview(bytearray(stop - start)))])
            yield raw

    def origins(self, index: int, corner: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[Origin]:
        """Return how to read a box of a record with the least waste."""
        yield Origin((0,) * len(sizes), self, index, View.whole(self.records[index].shape).box(corner, sizes))

    def block_around(self, index: int, position: int) -> tuple[int, int]:
        """Return the bytes that are read and verified together with this one. Cutting elsewhere reads them twice."""
        grid = self.records[index].grid
        return grid.span(grid.number_at(position))

    def confirm(self) -> None:
        """Called after a pass of reads, for formats whose checksums cover more than one read does."""

    def owner(self, index: int) -> int:
        """Return the first record that is tied to this one, which may be itself."""
        return owner_of(self.records, index)

    def fingerprint(self, index: int) -> Any:
        """Return a value that is equal only for records with equal bytes, or None, without reading them."""
        return None

    def extents(self, index: int) -> Iterator[Extent]:
        """Return where in files a record lies, as far as that is known."""
        return iter(())

    def bases(self, index: int) -> dict[str, int]:
        """Return the other checkpoint files that hold bytes of a record, and how many."""
        return {}

    def key_in_base(self, index: int) -> Hashable:
        """Return a value that is equal for references, from any file, to one record of a base. None for others."""
        return None

    def stored_bytes(self, index: int) -> int:
        return self.records[index].nbytes

    def files(self) -> list[Callable[[], "RecordStore"]]:
        """Return a way to open each file that this store reads from."""
        return [lambda: self]

    def structure_faults(self) -> dict[str, str]:
        """Map paths to what is wrong with them besides their data."""
        return {}

    def close(self) -> None:
        """Release the file now rather than with the last reference."""


@dataclass
class Checkpoint:
    """An open checkpoint of any format."""

    spec: Spec
    store: RecordStore
    size: int
    format: str = "h5ckpt"
    version: int | None = FORMAT_VERSION
    is_trusted: bool = False  # its pickles were made in this process, of objects that the caller let `torch.load` build

    @property
    def name(self) -> str:
        return self.store.name


class UnreadableRecord(CorruptCheckpointError):
    """One record cannot be read, though others may."""

    path: str
    fault: str

    @classmethod
    def of(cls, file: str, path: str, fault: str) -> "UnreadableRecord":
        error = cls(
            f"{file}: {path!r} {fault}. Use another copy of the checkpoint; `h5ckpt verify` lists all damage. "
            "If the file was edited on purpose, or to rescue what is left, load with verify=False."
        )
        error.path, error.fault = path, fault
        return error
