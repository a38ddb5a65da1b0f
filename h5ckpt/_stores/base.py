"""What every format offers to the one read path."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._format.manifest import FORMAT_VERSION, Manifest
from h5ckpt._format.records import Record
from h5ckpt._io.sources import Source

Item = TypeVar("Item")


class Piece(NamedTuple):
    """Asks for the bytes of a record, in C order, from `start` until `out` is full."""

    record: int
    start: int
    out: memoryview


class Span(NamedTuple):
    """Whole blocks of one record."""

    record: int
    start: int
    stop: int


class Store(ABC):
    name: str
    records: list[Record]
    faults: Mapping[int, str] = MappingProxyType({})  # of records that cannot be read at all
    job_bytes = Source.job_bytes
    threads = Source.threads

    @abstractmethod
    def read(self, pieces: Sequence[Piece]) -> None:
        """Fill the pieces on the calling thread. Any number of threads may call this at once."""

    def owner(self, index: int) -> int:
        """Give the first record that is tied to this one, which may be itself."""
        link = self.records[index].link
        return index if link is None else link

    def fingerprint(self, index: int) -> Any:
        """Give a value that is equal only for records with equal bytes, or None, without reading them."""
        return None

    def stored_bytes(self, index: int) -> int:
        return self.records[index].nbytes

    def files(self) -> list[Callable[[], "Store"]]:
        """Give a way to open each file that this store reads from."""
        return [lambda: self]

    def structure_faults(self) -> dict[str, str]:
        """Map paths to what is wrong with them besides their data."""
        return {}

    def close(self) -> None:
        """Release the file now rather than with the last reference."""


@dataclass
class Checkpoint:
    """An open checkpoint of any format."""

    manifest: Manifest
    store: Store
    size: int
    format: str = "h5ckpt"
    version: int | None = FORMAT_VERSION

    @property
    def name(self) -> str:
        return self.store.name


class UnreadableRecord(CorruptCheckpointError):
    """One record cannot be read, though others may."""

    fault: str

    @classmethod
    def of(cls, file: str, path: str, fault: str) -> "UnreadableRecord":
        error = cls(
            f"{file}: {path!r} {fault}. Use another copy of the checkpoint; `h5ckpt verify` lists all damage. "
            "If the file was edited on purpose, or to rescue what is left, load with verify=False."
        )
        error.fault = fault
        return error


def batches(sized_items: Iterable[tuple[int, Item]], most_bytes: int) -> Iterator[list[Item]]:
    """Group consecutive items into jobs of at most `most_bytes`, or of one item."""
    batch: list[Item] = []
    total = 0
    for nbytes, item in sized_items:
        if batch and total + nbytes > most_bytes:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += nbytes
    if batch:
        yield batch
