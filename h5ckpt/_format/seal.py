"""The seal: a small dataset near the start of the file that locates and checksums everything else."""

import struct
from dataclasses import dataclass

from h5ckpt._format.blocks import checksum
from h5ckpt._format.names import RESERVED_GROUP

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
SEAL_PATH, SPEC_PATH, TABLE_PATH = (f"{RESERVED_GROUP}/{name}" for name in ("seal", "spec", "blocks"))
ROOMS_PATH, TAIL_PATH = (f"{RESERVED_GROUP}/zip/{name}" for name in ("rooms", "tail"))
SEAL_BYTES = 1024
SEAL_WITHIN_BYTES = 8192
MAX_EXTENTS = 58
TABLE_COLUMNS = 3  # offset, stored size, checksum
TABLE_ROW_BYTES = 8 * TABLE_COLUMNS

_MAGIC = b"\x89h5ckpt\n"
_FIELDS = struct.Struct("<8s9Q")
_EXTENT = struct.Struct("<2Q")
_BODY_BYTES = SEAL_BYTES - 8


@dataclass(frozen=True)
class Seal:
    file_size: int
    spec_offset: int
    spec_size: int
    spec_checksum: int
    table_offset: int
    table_size: int
    table_checksum: int
    structure_checksum: int
    extents: tuple[tuple[int, int], ...]  # offset and size of each run of HDF5 metadata

    def to_bytes(self) -> bytes:
        *fields, extents = vars(self).values()
        # With too many runs to list, none is, and readers go through HDF5.
        extents = extents if len(extents) <= MAX_EXTENTS else ()
        body = _FIELDS.pack(_MAGIC, *fields, len(extents)) + b"".join(_EXTENT.pack(*extent) for extent in extents)
        body = body.ljust(_BODY_BYTES, b"\0")
        return body + checksum(body).to_bytes(8, "little")


def find_seal(head: bytes) -> Seal | None:
    """Give the seal among the first bytes of a file, if an intact one is there."""
    start = head.find(_MAGIC, 0, SEAL_WITHIN_BYTES)
    raw = head[start : start + SEAL_BYTES]
    if start < 0 or len(raw) < SEAL_BYTES or checksum(raw[:_BODY_BYTES]) != int.from_bytes(raw[_BODY_BYTES:], "little"):
        return None
    _, *fields, count = _FIELDS.unpack_from(raw)
    if count > MAX_EXTENTS:
        return None
    return Seal(*fields, tuple(_EXTENT.iter_unpack(raw[_FIELDS.size :][: count * _EXTENT.size])))  # type: ignore[call-arg]
