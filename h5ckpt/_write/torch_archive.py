"""The container of torch-compatible files, which are HDF5 and a `torch.save` archive at once. See spec/torch.md."""

import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import Any, NamedTuple

import numpy as np

from h5ckpt._format import zips
from h5ckpt._format.blocks import PAGE_BYTES, boxes
from h5ckpt._format.containers import Changed, Container, Frame, Hdf5Frame, Part, PlanLayout, Read
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._format.nodes import Tagged
from h5ckpt._format.records import Record
from h5ckpt._format.spec import Spec
from h5ckpt._write.torch_pickle import VERSION, Inlined, Recipe, TorchPickler, string_opcode

_CHUNK_BYTES = 1 << 20
_TRANSPOSING_BYTES = 32 << 20
_STORAGE_ALIGNMENT = 64
# The pickle names NumPy's functions as this NumPy does, since that is what a program's list of safe globals holds.
_NUMPY_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"


class _TailMember(NamedTuple):
    name: str
    nbytes: int
    chunks: Callable[[], Iterable[bytes]]


class RecordCrcs(dict[int, int]):
    """The CRC of each record, put together from pieces that come in any order."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records, self._lock = records, threading.Lock()
        self._pieces: dict[int, list[tuple[int, int, int]]] = {}  # the start, length and CRC of each
        self._unseen: dict[int, int] = {}

    def note(self, index: int, start: int, data: memoryview) -> bool:
        """Take a piece from any thread, and tell whether it was the record's last."""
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
    """The zip's view of a file: what lies around each record, and the tail. Writing and verifying both use it.

    Args:
        recipe_for: Takes a node that needs a recipe, and its number among such nodes.
    """

    def __init__(
        self,
        spec: Spec,
        read: Read,
        crcs: RecordCrcs,
        numpy_core: str,
        recipe_for: Callable[[Tagged, int], Recipe | None],
    ) -> None:
        self._records, self._read, self._crcs = spec.records, read, crcs
        numbers = count()
        pickler = TorchPickler(spec.records, numpy_core, lambda node: recipe_for(node, next(numbers)))
        self._pickle: list[bytes | Inlined] = []
        for is_inlined, parts in groupby(pickler.dump(spec.tree), lambda part: isinstance(part, Inlined)):
            run: list[Any] = list(parts)
            self._pickle += run if is_inlined else [b"".join(run)]
        inlined = [part for part in self._pickle if isinstance(part, Inlined)]
        self._sizes = {part: sum(map(len, self._converted(part))) for part in inlined}
        self._tail = [self._copy_of(key, index) for key, index in pickler.storages.items() if self._is_copied(index)]
        self._tail.append(_TailMember("data.pkl", sum(map(self._size_of, self._pickle)), self._pickle_chunks))
        self.read_again = {part.record for part in inlined} | set(filter(self._is_copied, pickler.storages.values()))

    def _is_copied(self, index: int) -> bool:
        """An empty dataset has no place in the file, and torch needs a channels-last one in another order."""
        return self._records[index].channels_last or not self._records[index].nbytes

    def _copy_of(self, key: str, index: int) -> _TailMember:
        nbytes = self._records[index].nbytes
        return _TailMember(f"data/{key}", nbytes, lambda: self._channels_last(index) if nbytes else ())

    def _channels_last(self, index: int) -> Iterator[bytes]:
        record = self._records[index]
        samples, channels, positions = *record.shape[:2], math.prod(record.shape[2:])
        element = np.dtype(f"V{ITEMSIZE[record.dtype]}")
        step = max(1, _TRANSPOSING_BYTES // (channels * element.itemsize))

        def elements(first: int, length: int) -> bytes:
            return self._read(index, first * element.itemsize, (first + length) * element.itemsize)

        for start in range(0, samples * positions, step):
            for corner, sizes in boxes((samples, positions), start, min(start + step, samples * positions)):
                first = corner[0] * channels * positions + corner[1]
                if sizes[1] == positions:
                    raw = elements(first, sizes[0] * channels * positions)
                else:
                    raw = b"".join(elements(first + channel * positions, sizes[1]) for channel in range(channels))
                yield np.frombuffer(raw, element).reshape(sizes[0], channels, sizes[1]).swapaxes(1, 2).tobytes()

    def _converted(self, part: Inlined) -> Iterator[bytes]:
        nbytes, crc = self._records[part.record].nbytes, 0
        for start in range(0, nbytes, _CHUNK_BYTES):
            raw = self._read(part.record, start, min(nbytes, start + _CHUNK_BYTES))
            crc = zips.crc32(raw, crc)
            yield part.convert(raw)
        if self._crcs.get(part.record, crc) != crc:
            raise Changed(part.record)

    def _size_of(self, part: bytes | Inlined) -> int:
        if not isinstance(part, Inlined):
            return len(part)
        return self._sizes[part] + (len(string_opcode(self._sizes[part])) if part.is_string else 0)

    def _pickle_chunks(self) -> Iterator[bytes]:
        for part in self._pickle:
            if not isinstance(part, Inlined):
                yield part
                continue
            left = self._sizes[part]
            if part.is_string:
                yield string_opcode(left)
            for chunk in self._converted(part):
                if (left := left - len(chunk)) < 0:
                    break
                yield chunk
            if left:
                raise Changed(part.record)

    def placed_records(self) -> list[int]:
        return [index for index, record in enumerate(self._records) if record.link is None and record.nbytes]

    @functools.cached_property
    def tail_bytes(self) -> int:
        """Rounded up, so that a layout outlasts changing values."""
        names = [member.name for member in zips.FIRST_MEMBERS] + [member.name for member in self._tail]
        names += (f"data/{index}" for index in self.placed_records())
        end = 0
        for name, nbytes, _ in self._tail:
            end = _member_offset(end, name) + nbytes + zips.DESCRIPTOR_BYTES
        return -(-(end + zips.directory_bytes(names)) // PAGE_BYTES) * PAGE_BYTES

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

    def tail(self) -> Iterator[bytes]:
        """Give all that follows the last record's margin, once every record has been noted."""
        members = [
            zips.Member(f"data/{index}", offset, self._records[index].nbytes, self._crcs[index])
            for index, offset in sorted(self._offsets.items())
        ]
        end = self._end_of_margins
        for name, nbytes, chunks in self._tail:
            offset, crc = _member_offset(max(end, self._tail_offset), name), 0
            yield zips.header(name).rjust(offset - end, b"\0")
            for chunk in chunks():
                crc = zips.crc32(chunk, crc)
                yield chunk
            yield zips.descriptor(crc, nbytes)
            members.append(zips.Member(name, offset, nbytes, crc))
            end = offset + nbytes + zips.DESCRIPTOR_BYTES
        # Some tools take the first member for the pickle, as it is in the files of `torch.save`.
        members = [members.pop(), *zips.FIRST_MEMBERS, *members]
        yield zips.directory(members, self._size).rjust(self._size - end, b"\0")

    def tail_parts(self) -> Iterator[Part]:
        """Give the tail by offset, in parts that are worth a write each."""
        offset, held = self._end_of_margins, bytearray()
        for chunk in self.tail():
            held += chunk
            if len(held) >= _CHUNK_BYTES:
                yield offset, bytes(held)
                offset, held = offset + len(held), bytearray()
        yield offset, bytes(held)


def _member_offset(end: int, name: str) -> int:
    return -(-(end + zips.header_bytes(name)) // _STORAGE_ALIGNMENT) * _STORAGE_ALIGNMENT


@dataclass(frozen=True)
class TorchCompatible(Container):
    """Holds neither compressed records nor references."""

    # Each node is the very object that is in the plan's tree, and pickling the whole plan at once keeps it so.
    recipes: Sequence[tuple[Tagged, Recipe]] = ()

    def frame(self, spec: Spec, file: str, read: Read) -> Frame:
        by_node = {id(node): recipe for node, recipe in self.recipes}
        used: dict[str, Recipe] = {}

        def recipe_for(node: Tagged, number: int) -> Recipe | None:
            return used.setdefault(str(number), by_node[id(node)]) if id(node) in by_node else None

        archive = Archive(spec, read, RecordCrcs(spec.records), _NUMPY_CORE, recipe_for)
        described: dict[str, Any] = {"version": VERSION, "numpy": _NUMPY_CORE, "recipes": used}
        return _ArchiveFrame(replace(spec, torch=described), file, archive)


class _ArchiveFrame(Hdf5Frame):
    def __init__(self, spec: Spec, file: str, archive: Archive) -> None:
        super().__init__(spec, file)
        self._archive, self.read_again = archive, archive.read_again
        self.reserved = self.reserved._replace(tail_bytes=archive.tail_bytes)

    def lay_out(self, plan_layout: PlanLayout) -> None:
        super().lay_out(plan_layout)
        self._archive.place(self.offsets, self.size)
        self.margins = self._archive

    def head(self) -> list[Part]:
        return [(0, zips.USER_BLOCK), *super().head()]

    def tail(self) -> Iterable[Part]:
        return self._archive.tail_parts()
