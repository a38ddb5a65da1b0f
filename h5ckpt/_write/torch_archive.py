"""The container of torch-compatible files, which are HDF5 and a `torch.save` archive at once. See spec/torch.md."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from h5ckpt._format import zips
from h5ckpt._format.blocks import PAGE_BYTES
from h5ckpt._format.containers import Changed, Container, Frame, Hdf5Frame, Part, PlanLayout, Read
from h5ckpt._format.records import Record
from h5ckpt._format.spec import Spec
from h5ckpt._write.torch_pickle import Draft, string_opcode

VERSION = 2
_CHUNK_BYTES = 1 << 20
_STORAGE_ALIGNMENT = 64


class TailMember(NamedTuple):
    name: str
    nbytes: int
    chunks: Iterable[bytes] = ()


class RecordCrcs(dict[int, int]):
    """The CRC of each record, put together from pieces that come in any order."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records, self._lock = records, threading.Lock()
        self._pieces: dict[int, list[tuple[int, int, int]]] = {}  # the start, length and CRC of each
        self._unseen: dict[int, int] = {}

    def note(self, index: int, start: int, data: memoryview) -> bool:
        """Take a piece from any thread, and return whether it was the record's last."""
        nbytes, crc = self._records[index].nbytes, zips.crc32(data)
        if len(data) < nbytes:
            with self._lock:
                self._pieces.setdefault(index, []).append((start, len(data), crc))
                self._unseen[index] = self._unseen.get(index, nbytes) - len(data)
                if self._unseen[index]:
                    return False
            crc = 0
            for _, length, part in sorted(self._pieces.pop(index)):
                crc = zips.crc32_combine(crc, part, length)
        self[index] = crc
        return True


class Archive:
    """The zip's view of a file: what lies around each record, and the tail. Writing and verifying both use it."""

    def __init__(self, records: Sequence[Record], crcs: RecordCrcs, tail: Sequence[TailMember]) -> None:
        """The last member of the tail is the pickle."""
        self._records, self._crcs, self._tail = records, crcs, tail
        self.placed_records = [index for index, record in enumerate(records) if record.table_rows]
        names = [member.name for member in zips.FIRST_MEMBERS] + [member.name for member in tail]
        names += (f"data/{index}" for index in self.placed_records)
        end = 0
        for name, nbytes, _ in tail:
            end = _member_offset(end, name) + nbytes + zips.DESCRIPTOR_BYTES
        # Rounded up, so that a layout outlasts changing values.
        self.tail_bytes = -(-(end + zips.directory_bytes(names)) // PAGE_BYTES) * PAGE_BYTES

    def place(self, offsets: Mapping[int, int], size: int) -> None:
        """Take the places of the datasets. Their margins fill all the gaps between them."""
        self._offsets, self._tail_offset, self._size = offsets, size - self.tail_bytes, size
        self.lead_bytes: dict[int, int] = {}
        end = min(offsets.values(), default=self._tail_offset) - zips.ROOM_BYTES
        for index in sorted(offsets, key=offsets.__getitem__):
            self.lead_bytes[index] = offsets[index] - end
            end = offsets[index] + self._records[index].nbytes + zips.DESCRIPTOR_BYTES
        self._end_of_margins = end

    def lead(self, index: int) -> bytes:
        return zips.header(f"data/{index}").rjust(self.lead_bytes[index], b"\0")

    def note(self, index: int, start: int, data: memoryview) -> bool:
        return self._crcs.note(index, start, data)

    def trail(self, index: int) -> bytes:
        return zips.descriptor(self._crcs[index], self._records[index].nbytes)

    def _tail_chunks(self) -> Iterator[bytes]:
        members = [
            zips.Member(f"data/{index}", offset, self._records[index].nbytes, self._crcs[index])
            for index, offset in sorted(self._offsets.items())
        ]
        end = self._end_of_margins
        for name, nbytes, chunks in self._tail:
            offset, crc = _member_offset(max(end, self._tail_offset), name), 0
            yield zips.header(name).rjust(offset - end, b"\0")
            for chunk in chunks:
                crc = zips.crc32(chunk, crc)
                yield chunk
            yield zips.descriptor(crc, nbytes)
            members.append(zips.Member(name, offset, nbytes, crc))
            end = offset + nbytes + zips.DESCRIPTOR_BYTES
        # Some tools take the first member for the pickle, as it is in the files of `torch.save`.
        members = [members.pop(), *zips.FIRST_MEMBERS, *members]
        yield zips.directory(members, self._size).rjust(self._size - end, b"\0")

    def tail_parts(self) -> Iterator[Part]:
        """Yield all that follows the last record's margin, in large parts. All records must have been noted."""
        offset, held = self._end_of_margins, bytearray()
        for chunk in self._tail_chunks():
            held += chunk
            if len(held) >= _CHUNK_BYTES:
                yield offset, bytes(held)
                offset, held = offset + len(held), bytearray()
        yield offset, bytes(held)


def _member_offset(end: int, name: str) -> int:
    return -(-(end + zips.header_bytes(name)) // _STORAGE_ALIGNMENT) * _STORAGE_ALIGNMENT


class _Pickle:
    """The member `data.pkl`. The text of a large array is made twice, to be measured and to be written."""

    def __init__(self, parts: list[bytes | int], records: Sequence[Record], read: Read, crcs: RecordCrcs) -> None:
        self._parts, self._records, self._read, self._crcs = parts, records, read, crcs
        self.text_bytes = {part: sum(map(len, self._text(part))) for part in parts if isinstance(part, int)}
        texts = (self.text_bytes[part] for part in parts if isinstance(part, int))
        self.nbytes = sum(len(part) for part in parts if isinstance(part, bytes))
        self.nbytes += sum(len(string_opcode(nbytes)) + nbytes for nbytes in texts)

    def _text(self, index: int) -> Iterator[bytes]:
        nbytes, crc = self._records[index].nbytes, 0
        for start in range(0, nbytes, _CHUNK_BYTES):
            raw = self._read(index, start, min(nbytes, start + _CHUNK_BYTES))
            crc = zips.crc32(raw, crc)
            yield raw.decode("latin-1").encode()
        if self._crcs.get(index, crc) != crc:
            raise Changed(index)

    def __iter__(self) -> Iterator[bytes]:
        for part in self._parts:
            if isinstance(part, bytes):
                yield part
                continue
            yield string_opcode(left := self.text_bytes[part])
            for chunk in self._text(part):
                if (left := left - len(chunk)) < 0:
                    break
                yield chunk
            if left:
                raise Changed(part)


@dataclass(frozen=True)
class TorchArchive(Container):
    """Holds neither compressed records nor references."""

    draft: Draft
    empty_members: tuple[str, ...]
    has_whole_objects: bool  # which the tree shows as their state dicts

    def frame(self, spec: Spec, file: str, read: Read) -> Frame:
        crcs = RecordCrcs(spec.records)
        pickled = _Pickle(list(self.draft.finished(spec)), spec.records, read, crcs)
        tail = [*(TailMember(name, 0) for name in self.empty_members), TailMember("data.pkl", pickled.nbytes, pickled)]
        spec = replace(spec, torch={"version": VERSION, "objects": self.has_whole_objects})
        frame = _ArchiveFrame(spec, file, Archive(spec.records, crcs, tail))
        frame.read_again = set(pickled.text_bytes)
        return frame


class _ArchiveFrame(Hdf5Frame):
    def __init__(self, spec: Spec, file: str, archive: Archive) -> None:
        super().__init__(spec, file)
        self._archive, self.reserved = archive, self.reserved._replace(tail_bytes=archive.tail_bytes)

    def lay_out(self, plan_layout: PlanLayout) -> None:
        super().lay_out(plan_layout)
        self._archive.place(self.offsets, self.size)
        self.margins = self._archive

    def head(self) -> list[Part]:
        return [(0, zips.USER_BLOCK), *super().head()]

    def tail(self) -> Iterable[Part]:
        return self._archive.tail_parts()
