"""The parts of the zip archive that a torch-compatible file also is. Every member is stored, and described in zip64."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from zlib_ng import zlib_ng

crc32, crc32_combine = zlib_ng.crc32, zlib_ng.crc32_combine

USER_BLOCK_BYTES = 4096
ROOM_BYTES = 128  # between two datasets: the descriptor of the first, and the header of the second
DESCRIPTOR_BYTES = 24

_FOLDER = b"archive/"
_ZIP64, _HAS_DESCRIPTOR, _DATE, _IN_EXTRA = 45, 1 << 3, 33, 0xFFFFFFFF  # the date is 1 January 1980
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_LOCAL_EXTRA = struct.pack("<2H2Q", 1, 16, 0, 0)


class Member(NamedTuple):
    name: str
    offset: int  # of its bytes, which its header directly precedes
    nbytes: int
    crc: int = 0


def header(name: str) -> bytes:
    """The CRC and the size follow in the descriptor, so that a member can be written as it is read."""
    path = _FOLDER + name.encode()
    fields = _ZIP64, _HAS_DESCRIPTOR, 0, 0, _DATE, 0, _IN_EXTRA, _IN_EXTRA, len(path), len(_LOCAL_EXTRA)
    return _LOCAL.pack(b"PK\x03\x04", *fields) + path + _LOCAL_EXTRA


def header_bytes(name: str) -> int:
    return _LOCAL.size + len(_FOLDER) + len(name) + len(_LOCAL_EXTRA)


def descriptor(crc: int, nbytes: int) -> bytes:
    return struct.pack("<4sI2Q", b"PK\x07\x08", crc, nbytes, nbytes)


def directory(members: Sequence[Member], end: int) -> bytes:
    """Return the central directory and the end records, for a file of `end` bytes."""
    entries = []
    for name, offset, nbytes, crc in members:
        path = _FOLDER + name.encode()
        extra = struct.pack("<2H3Q", 1, 24, nbytes, nbytes, offset - header_bytes(name))
        fields = _ZIP64, _ZIP64, _HAS_DESCRIPTOR, 0, 0, _DATE, crc, _IN_EXTRA, _IN_EXTRA, len(path), len(extra)
        entries.append(_CENTRAL.pack(b"PK\x01\x02", *fields, 0, 0, 0, 0, _IN_EXTRA) + path + extra)
    listing, count = b"".join(entries), len(entries)
    stop = end - _END_BYTES
    return listing + _end_records(count, len(listing), stop - len(listing))


def _end_records(count: int, nbytes: int, offset: int) -> bytes:
    short = min(count, 0xFFFF), min(count, 0xFFFF), min(nbytes, _IN_EXTRA), min(offset, _IN_EXTRA)
    return (
        struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _ZIP64, _ZIP64, 0, 0, count, count, nbytes, offset)
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + nbytes, 1)
        + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, *short, 0)
    )


_END_BYTES = len(_end_records(0, 0, 0))


def directory_bytes(names: Sequence[str]) -> int:
    return len(names) * (_CENTRAL.size + len(_FOLDER) + 28) + sum(map(len, names)) + _END_BYTES


def _user_block() -> tuple[bytes, list[Member]]:
    """There is no `.format_version`: with it, torch may work out where members lie instead of looking."""
    raw, members = b"", []
    for name, data in (("version", b"3\n"), ("byteorder", b"little")):
        raw += header(name)
        members.append(Member(name, len(raw), len(data), crc32(data)))
        raw += data + descriptor(crc32(data), len(data))
    return raw.ljust(USER_BLOCK_BYTES, b"\0"), members


USER_BLOCK, FIRST_MEMBERS = _user_block()
