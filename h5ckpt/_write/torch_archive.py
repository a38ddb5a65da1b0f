"""Torch-compatible files, which are HDF5 and a `torch.save` archive at once."""

import enum
import functools
import pickle
import pickletools
import re
import secrets
import struct
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from h5ckpt._format import zips
from h5ckpt._format.blocks import PAGE_BYTES, c_strides
from h5ckpt._format.containers import Changed, Container, Frame, Hdf5Frame, Part, PlanLayout, Read
from h5ckpt._format.dtypes import ITEMSIZE, TYPED_STORAGES
from h5ckpt._format.nodes import tagged_in
from h5ckpt._format.spec import Record, Spec, owner_of

# Finishes the pickle of a torch-compatible file. Needs neither torch nor the classes that the pickle names.
#
# Python's own pickler has run in the call. For each ordinary tensor it left a *token*, a persistent id, as asking torch
# to describe a thousand tensors would keep training waiting. Here each token becomes the opcodes that `torch.save`
# would have written.


class Token(enum.IntEnum):
    """What a token stands for. It also holds the number of a record."""

    TENSOR = 0  # the tensor, with the flags of its node
    ARGUMENTS = 1  # the tuple that `_rebuild_tensor_v2` or `_v3` takes
    ARGUMENTS_WITH_GRADIENT = 2
    TEXT = 3  # the record's bytes as Latin-1 text, which is how protocol 2 spells bytes
    # The id is the pair of a value and this token, and the value takes the place of the object that was asked for.
    SUBSTITUTE = 4

    def of(self, record: int = 0) -> int:
        return (_NONCE << 8 | self) << 32 | record


# No data can hold this by chance, so a search finds the tokens without parsing the pickle. It never reaches a file.
_NONCE = secrets.randbits(94) | 1 << 94
_END_OF_PAIR = rb"(?:\x86(?:q.|r....))?"  # TUPLE2, and its entry in the memo


@dataclass(frozen=True)
class UnfinishedPickle:
    """A pickle with tokens in it."""

    data: bytes
    nonce: int = _NONCE  # of the process that made it

    def finished(self, spec: Spec) -> Iterator[bytes | int]:
        """Yield the pickle in parts. A number stands for the text of that record, which may be too large to hold."""
        data = self.data if self.data[1] < 4 else _without_frames(self.data)
        token = rb"\x8a\x11(....)(.)" + re.escape(self.nonce.to_bytes(12, "little")) + _END_OF_PAIR + pickle.BINPERSID
        first, *parts = re.split(token, data, flags=re.DOTALL)
        # The pickler has used at most so many slots of the memo. A substitute's pair took one more.
        used_slots = 256 + len(parts) // 3 + sum(part.count(pickle.LONG_BINPUT) for part in (first, *parts[2::3]))
        tensors, held = _TensorOpcodes(spec, used_slots), [first]
        for number, (kind,), following in zip(parts[0::3], parts[1::3], parts[2::3], strict=True):
            index = int.from_bytes(number, "little")
            if kind == Token.TEXT:
                yield from (b"".join(held), index)
                held = []
            elif kind == Token.TENSOR:
                held.append(tensors.tensor(index))
            elif kind != Token.SUBSTITUTE:
                held.append(tensors.arguments(index, kind == Token.ARGUMENTS_WITH_GRADIENT))
            held.append(following)
        yield b"".join(held)


def _without_frames(data: bytes) -> bytes:
    """From protocol 4 on, frames have lengths and memo entries are counted. Added opcodes would upset both."""
    codes, kept, slot = [(code.name, start) for code, _, start in pickletools.genops(data)], [], 0
    for (name, start), (_, stop) in pairwise([*codes, ("", len(data))]):
        if name == "MEMOIZE":
            kept.append(pickle.LONG_BINPUT + struct.pack("<I", slot))
            slot += 1
        elif name != "FRAME":
            kept.append(data[start:stop])
    return b"".join(kept)


class _TensorOpcodes:
    """Uses only the opcodes and the names that `torch.save` would, so `weights_only` takes them."""

    def __init__(self, spec: Spec, first_slot: int) -> None:
        self._records, self._first_slot = spec.records, first_slot
        self._nodes = {node["dataset"]: node for node in tagged_in(spec.tree) if "dataset" in node}
        self._slots: dict[Hashable, bytes] = {}

    def _recalled(self, key: Hashable) -> bytes:
        return pickle.LONG_BINGET + self._slots[key] if key in self._slots else b""

    def _remembered(self, key: Hashable, opcodes: bytes) -> bytes:
        self._slots[key] = slot = struct.pack("<I", self._first_slot + len(self._slots))
        return opcodes + pickle.LONG_BINPUT + slot

    def _global(self, module: str, name: str) -> bytes:
        key = module, name
        return self._recalled(key) or self._remembered(key, pickle.GLOBAL + f"{module}\n{name}\n".encode())

    def _no_hooks(self) -> bytes:
        return self._global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE

    def tensor(self, index: int) -> bytes:
        if recalled := self._recalled(index):  # it is one object wherever it comes up
            return recalled
        node = self._nodes[index]
        is_parameter, requires_grad = "parameter" in node, "requires_grad" in node
        outer = self._global("torch._utils", "_rebuild_parameter") if is_parameter else b""
        version = 2 if self._records[index].dtype in TYPED_STORAGES else 3
        opcodes = self._global("torch._utils", f"_rebuild_tensor_v{version}")
        opcodes += self.arguments(index, requires_grad and not is_parameter) + pickle.REDUCE
        if is_parameter:
            opcodes = outer + _tuple(opcodes, _bool(requires_grad), self._no_hooks()) + pickle.REDUCE
        return self._remembered(index, opcodes)

    def arguments(self, index: int, requires_grad: bool) -> bytes:
        index = owner_of(self._records, index)
        record = self._records[index]
        holder, first, strides = record.view or (index, 0, None)
        is_typed = record.dtype in TYPED_STORAGES
        kind = ("torch", TYPED_STORAGES[record.dtype]) if is_typed else ("torch.storage", "UntypedStorage")
        count = self._records[holder].nbytes // (ITEMSIZE[record.dtype] if is_typed else 1)
        storage = _tuple(_word("storage"), self._global(*kind), _str(holder), _word(record.device), _int(count))
        geometry = _geometry(first, record.shape, strides)
        flags = _bool(requires_grad) + self._no_hooks() + (b"" if is_typed else self._global("torch", record.dtype))
        return _tuple(storage + pickle.BINPERSID, geometry, flags)


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE if items else pickle.EMPTY_TUPLE


def _bool(value: bool) -> bytes:
    return pickle.NEWTRUE if value else pickle.NEWFALSE


def _int(value: int) -> bytes:
    if value < 256:
        return pickle.BININT1 + bytes([value])
    return pickle.BININT + struct.pack("<i", value) if value < 1 << 31 else pickle.LONG1 + struct.pack("<Bq", 8, value)


def _str(text: object) -> bytes:
    return string_opcode(len(data := str(text).encode())) + data


_word = functools.lru_cache(_str)


@functools.lru_cache(1024)  # a model has few shapes
def _geometry(first: int, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> bytes:
    strides = c_strides(shape) if strides is None else strides
    return _int(first) + _tuple(*map(_int, shape)) + _tuple(*map(_int, strides))


def string_opcode(nbytes: int) -> bytes:
    if nbytes < 1 << 32:
        return pickle.BINUNICODE + struct.pack("<I", nbytes)
    return pickle.BINUNICODE8 + struct.pack("<Q", nbytes)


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

    draft: UnfinishedPickle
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
