"""The stores of foreign files: flat storages with a zip's CRCs, and the tensors that are views of them."""

import functools
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._format.blocks import View
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._format.spec import Record
from h5ckpt._format.zips import crc32, crc32_combine
from h5ckpt._read.native import read_view
from h5ckpt._runtime import forks
from h5ckpt._runtime.threads import run_parallel
from h5ckpt._storage.records import Origin, Piece, RecordStore, UnreadableRecord
from h5ckpt._storage.sources import Extent, Source, replaced
from h5ckpt._tree.datasets import Datasets, Payload, PayloadStore, StoredPayload

_STEP_BYTES = 4 << 20


@dataclass(eq=False)
class StorageFile:
    """A run of bytes in a file, such as a member of a zip archive."""

    name: str
    nbytes: int
    locate: Callable[[], tuple[Source, int]]  # which may take a read, so it is done when the bytes are wanted
    crc: int = 0  # torch can be told to leave it zero
    used_by: str | None = None
    _read: dict[int, tuple[int, int]] = field(default_factory=dict)  # where each read so far stopped, and its CRC

    @functools.cached_property
    def place(self) -> tuple[Source, int]:
        return self.locate()

    def read_into(self, start: int, out: memoryview) -> None:
        source, offset = self.place
        if source.read_into(offset + start, out) < len(out):
            if source.changed():
                raise replaced(source.name)
            raise CorruptCheckpointError(f"{source.name} is cut short, within {self.name}. Copy it again.")
        if self.crc and len(out):
            self._read[start] = start + len(out), crc32(out)

    def passes_check(self) -> bool:
        """Join the CRCs of what has been read, and read only what they leave out."""
        position = total = 0
        starts = sorted(self._read)
        while self.crc and position < self.nbytes:
            if position not in self._read:
                place = bisect_right(starts, position)
                stop = min(position + _STEP_BYTES, starts[place] if place < len(starts) else self.nbytes)
                self.read_into(position, memoryview(bytearray(stop - position)))
            stop, crc = self._read[position]
            total, position = crc32_combine(total, crc, stop - position), stop
        self._read.clear()
        return total == self.crc


class Storages(RecordStore):
    """Offers each member as a flat array of some dtype."""

    def __init__(self, source: Source) -> None:
        self.name, self.records, self._source = source.name, [], source
        # A remote read needs room for its bytes twice over.
        self.threads = source.threads
        self.job_bytes = min(source.job_bytes, max((20 << 20) // source.threads, source.job_bytes // 2))
        self._members: list[StorageFile] = []
        self._numbers: dict[tuple[StorageFile, str], int] = {}
        self._unconfirmed: set[StorageFile] = set()
        self._confirming = forks.PerProcess(threading.Lock)

    def number_of(self, member: StorageFile, dtype: str) -> int:
        if (member, dtype) not in self._numbers:
            self._numbers[member, dtype] = len(self.records)
            self.records.append(Record(member.name, dtype, (member.nbytes // ITEMSIZE[dtype],), "cpu"))
            self.records[-1].cut_into_blocks()
            self._members.append(member)
        return self._numbers[member, dtype]

    def read(self, pieces: Sequence[Piece]) -> None:
        for index, start, out in pieces:
            self._members[index].read_into(start, out)
            if self._members[index].crc:
                self._unconfirmed.add(self._members[index])

    def extents(self, index: int) -> Iterator[Extent]:
        yield Extent(*self._members[index].place, self._members[index].nbytes)

    def _damaged(self, members: list[StorageFile]) -> list[StorageFile]:
        damaged: list[StorageFile] = []

        def check(member: StorageFile) -> None:
            if member.passes_check():
                member.crc = 0  # once is enough
            else:
                damaged.append(member)
            self._unconfirmed.discard(member)

        with self._confirming.get():
            run_parallel(check, members, self.threads)
        if self._source.changed() if damaged else self._source.changed_under_reads():
            raise replaced(self.name)
        return damaged

    def confirm(self) -> None:
        for member in self._damaged(list(self._unconfirmed)):
            raise UnreadableRecord.of(self.name, member.used_by or member.name, _fault(member))

    def structure_faults(self) -> dict[str, str]:
        damaged = self._damaged(list(dict.fromkeys(self._members)))
        return {member.used_by or member.name: _fault(member) for member in damaged}

    def close(self) -> None:
        self._source.close()


def _fault(member: StorageFile) -> str:
    return f"is damaged: the zip member {member.name} fails its checksum"


class ViewPayload(Payload):
    """A strided view of a flat record of another store."""

    __slots__ = ("record", "store", "view")
    mutable = False

    def __init__(self, store: RecordStore, record: int, view: View) -> None:
        self.store, self.record, self.view = store, record, view

    def fill(self, start: int, out: memoryview) -> None:
        itemsize = ITEMSIZE[self.store.records[self.record].dtype]
        read_view(self.store, self.record, self.view, itemsize, start, out)


class ForeignStore(PayloadStore):
    """The datasets of a tree that was put together from the records of other stores."""

    def __init__(self, datasets: Datasets, inner: Sequence[RecordStore]) -> None:
        super().__init__(datasets.file, datasets.records, datasets.payloads)
        self._inner = inner
        if inner:
            self.job_bytes, self.threads = inner[0].job_bytes, inner[0].threads

    def origins(self, index: int, corner: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[Origin]:
        payload = self._payloads[self.owner(index)]
        if isinstance(payload, ViewPayload):
            return iter([Origin((0,) * len(sizes), payload.store, payload.record, payload.view.box(corner, sizes))])
        if isinstance(payload, StoredPayload):
            return payload.store.origins(payload.record, corner, sizes)
        return super().origins(index, corner, sizes)

    def extents(self, index: int) -> Iterator[Extent]:
        payload, record = self._payloads[self.owner(index)], self.records[index]
        if isinstance(payload, StoredPayload):
            yield from payload.store.extents(payload.record)
        elif isinstance(payload, ViewPayload) and payload.view.is_run:
            for source, offset, *_ in payload.store.extents(payload.record):
                yield Extent(source, offset + payload.view.first * ITEMSIZE[record.dtype], record.nbytes)

    def confirm(self) -> None:
        for store in self._inner:
            store.confirm()

    def structure_faults(self) -> dict[str, str]:
        return {path: fault for store in self._inner for path, fault in store.structure_faults().items()}

    def close(self) -> None:
        for store in self._inner:
            store.close()
