"""Files written by `torch.save`, zip or legacy, opened without torch and without running anything that they name."""

import io
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, is_system_error, listed, malformed
from h5ckpt._format.spec import Spec, checked_shape
from h5ckpt._format.zips import header_bytes
from h5ckpt._read.foreign.pickles import MAX_PICKLE_BYTES, PERSISTENT, Built, OverLimit, Unpickler
from h5ckpt._read.foreign.rebuilding import Unknown
from h5ckpt._read.foreign.torch_values import (
    NEEDS_TORCH,
    ForeignStore,
    SavedStorage,
    StorageFile,
    Storages,
    TorchRebuilder,
    element_bytes,
    storage_dtype,
)
from h5ckpt._storage.records import Checkpoint, UnreadableRecord
from h5ckpt._storage.sources import Source, SourceFile, spooled
from h5ckpt._tree.datasets import Datasets

REMEDY_FOR_UNKNOWN = "If you trust the file, load it with allow_pickle=True."
TORCH_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
TORCH_LEGACY_MAGIC = b"\x8a\x0a" + TORCH_LEGACY_NUMBER.to_bytes(10, "little")
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Refused(CheckpointError):
    """Only `torch.load` would go further."""


@dataclass
class TorchFile:
    checkpoint: Checkpoint
    globals: set[str]  # all that its pickle names
    unknown: set[str]  # those of them that became placeholders
    is_as_torch_writes: bool  # in its usual protocol


@contextmanager
def within_limits(file: str, part: str) -> Iterator[None]:
    with malformed(file, part):
        try:
            yield
        except OverLimit as error:
            raise Refused(f"{file} is refused, as its pickle {error}. {REMEDY_FOR_UNKNOWN}") from error


def is_zip(source: Source) -> bool:
    return source.read(0, 2) == b"PK"


def open_torch_file(source: Source, *, verify: bool = True, encoding: str = "utf-8") -> TorchFile:
    datasets, storages = Datasets(source.name), Storages(source)
    with within_limits(source.name, "this torch.save file"):
        pickled = read_zip(source, verify) if is_zip(source) else read_legacy(source)
        rebuilder = TorchRebuilder(datasets, storages, pickled.storage, pickled.nbytes, encoding)
        tree = rebuilder.encoder.encode_tree(rebuilder.value(pickled.root))
    store = ForeignStore(datasets, [storages])
    store.remedy_for_unread = REMEDY_FOR_UNKNOWN
    has_checksums = any(member.crc for member in pickled.members.values())
    checkpoint = Checkpoint(Spec(tree, datasets.records, checksums=has_checksums), store, source.size, "torch", None)
    return TorchFile(checkpoint, pickled.globals, rebuilder.unknown, pickled.protocol == 2)


@dataclass
class TorchPickle:
    root: Any
    nbytes: int
    globals: set[str]
    protocol: int
    members: dict[str, StorageFile]  # by the keys of the storages
    is_little_endian: bool = True
    end: int = 0  # of a legacy file

    def storage(self, described: Built) -> SavedStorage:
        if described.callee != PERSISTENT or not self.is_little_endian:
            raise Unknown(described.name if self.is_little_endian else NEEDS_TORCH)
        _, kind, key, device, _, *view = described.arguments[0]
        dtype = storage_dtype(kind)
        first = checked_shape([view[0][1]])[0] if view and view[0] is not None else 0
        return SavedStorage(self.members[str.__str__(key)], dtype, str.__str__(device), first * element_bytes(dtype))


def _archive(source: Source) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(io.BufferedReader(SourceFile(source), 1 << 16))
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        if isinstance(error.__context__, OSError) and is_system_error(error.__context__):  # zipfile hides these
            raise error.__context__ from None
        raise CorruptCheckpointError(
            f"{source.name} is a zip archive, as torch.save writes, but is damaged or cut short. Copy it again."
        ) from error


def read_zip(source: Source, verify: bool) -> TorchPickle:
    archive = _archive(source)
    members = {
        entry.filename.partition("/")[2]: _member(source, archive, entry, verify) for entry in archive.infolist()
    }
    if "constants.pkl" in members:
        raise CheckpointError(f"{source.name} is a TorchScript archive, not a checkpoint. Open it with torch.jit.load.")
    if "data.pkl" not in members:
        names = archive.namelist()
        remedy = "Open it with numpy.load" if all(name.endswith(".npy") for name in names) else "Unpack it first"
        raise CheckpointError(f"{source.name} is a zip archive of {listed(names, 3)}, not a checkpoint. {remedy}.")
    data = _whole(source, members["data.pkl"], MAX_PICKLE_BYTES)
    unpickler = Unpickler(io.BytesIO(data), len(data))
    storages = {name.removeprefix("data/"): member for name, member in members.items() if name.startswith("data/")}
    is_little = "byteorder" not in members or _whole(source, members["byteorder"], 100) == b"little"
    return TorchPickle(unpickler.load(), len(data), unpickler.globals, unpickler.protocol, storages, is_little)


def end_at_first_torch_file(source: Source) -> None:
    """Shorten a source that starts with a `torch.save` file to that file. A zip is found from its end."""
    with within_limits(source.name, "this torch.save file"):
        if is_zip(source):
            while start := min((entry.header_offset for entry in _archive(source).infolist()), default=0):
                source.size = max(0, min(start, source.size - 1))
        elif TORCH_LEGACY_MAGIC in source.read(0, 32):
            source.size = read_legacy(source).end


def zip_entries(source: Source) -> Iterator[tuple[str, int, int]]:
    """Yield the name, offset and size of each member, if its header is as h5ckpt writes it."""
    for entry in _archive(source).infolist():
        name = entry.filename.partition("/")[2]
        if entry.header_offset + entry.file_size > source.size:
            raise ValueError(f"{entry.filename} is larger than the archive")
        yield name, entry.header_offset + header_bytes(name), entry.file_size


def member_crcs(source: Source) -> dict[str, int]:
    """Return those of the pickle and the storages."""
    members = ((entry.filename.partition("/")[2], entry.CRC) for entry in _archive(source).infolist())
    return {name: crc for name, crc in members if name.startswith("data")}


def check_crcs(source: Source) -> None:
    """Read a whole zip file, and raise if a member fails its checksum."""
    archive, storages = _archive(source), Storages(source)
    with malformed(source.name, "this torch.save file"):
        for entry in archive.infolist():
            storages.number_of(_member(source, archive, entry, verify=True), "uint8")
    for name, fault in storages.structure_faults().items():
        raise UnreadableRecord.of(source.name, name, fault)


def _member(source: Source, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, verify: bool) -> StorageFile:
    is_stored = entry.compress_type == zipfile.ZIP_STORED
    most_bytes = entry.compress_size * (1 if is_stored else 1100)  # deflate shrinks nothing further
    if entry.header_offset + entry.compress_size > source.size or entry.file_size > most_bytes:
        raise ValueError(f"{entry.filename} is larger than the archive")

    def locate() -> tuple[Source, int]:
        with malformed(source.name, entry.filename):
            if not is_stored:  # the file was unpacked and zipped again
                with archive.open(entry) as packed:
                    return spooled(packed, source.name), 0
            magic, *lengths = _LOCAL_HEADER.unpack(source.read(entry.header_offset, _LOCAL_HEADER.size))
            if magic != b"PK\x03\x04":
                raise ValueError("its header is damaged")
        return source, entry.header_offset + _LOCAL_HEADER.size + sum(lengths)

    return StorageFile(entry.filename, entry.file_size, locate, entry.CRC if verify else 0)


def _whole(source: Source, member: StorageFile, most_bytes: int) -> bytes:
    if member.nbytes > most_bytes:
        raise OverLimit(f"is over {most_bytes} bytes")
    member.read_into(0, memoryview(data := bytearray(member.nbytes)))
    if not member.passes_check():
        raise CorruptCheckpointError(
            f"{source.name} is a torch.save file whose {member.name} fails its checksum. Use another copy."
        )
    return bytes(data)


def read_legacy(source: Source) -> TorchPickle:
    """Five pickles, of which the fourth is the tree and the fifth the order of the storages, and then those."""
    file = io.BufferedReader(SourceFile(source), 1 << 18)
    unpickler = Unpickler(file, source.size)
    _, _, system, root, keys = (unpickler.load() for _ in range(5))
    position = nbytes = file.tell()
    sizes = {
        str.__str__(key): checked_shape([count])[0] * element_bytes(storage_dtype(kind))
        for _, kind, key, _, count, *_ in (found for found in unpickler.persistent_ids if found[0] == "storage")
    }
    members = {}
    for key in map(str.__str__, keys):
        members[key] = StorageFile(f"storage {key}", sizes[key], _at(source, position + 8))  # after its count
        position += 8 + sizes[key]
    if position > source.size:
        raise CorruptCheckpointError(
            f"{source.name} is a torch.save file that is cut short. Copy it again."
        ) from EOFError()
    is_little = system.fields().get("little_endian") is not False
    return TorchPickle(root, nbytes, unpickler.globals, unpickler.protocol, members, is_little, position)


def _at(source: Source, offset: int) -> Callable[[], tuple[Source, int]]:
    return lambda: (source, offset)
