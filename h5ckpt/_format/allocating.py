"""Gives datasets their places in a file that libhdf5 has laid out without them.

libhdf5 allocates a dataset only when it is opened again and written to, which takes longer than creating it did. Yet
all that changes is one address in the dataset's header, and the size of the file in the superblock.
"""

import dataclasses
from bisect import bisect_right
from collections.abc import Sequence

from h5ckpt._format.blocks import PAGE_BYTES
from h5ckpt._format.layout import ALIGN_FROM_BYTES, Layout, metadata_checksum
from h5ckpt._format.records import Record
from h5ckpt._format.seal import HDF5_SIGNATURE

_ADDRESS_BYTES, _CHECKSUM_BYTES = 8, 4
# Version 2, with addresses and lengths of 8 bytes.
_SUPERBLOCK_START = HDF5_SIGNATURE + b"\x02\x08\x08"
_FILE_SIZE_AT, _SUPERBLOCK_CHECKSUM_AT = 28, 44
# Version 2, whose size follows in one byte or two, as there are no optional fields.
_HEADER_STARTS = {b"OHDR\x02\x00": 1, b"OHDR\x02\x01": 2}
_HEADER_START_BYTES = 6
# A layout message of version 3 for a contiguous dataset. Its address and size follow.
_CONTIGUOUS = b"\x03\x01"
_NO_ADDRESS = b"\xff" * _ADDRESS_BYTES


def allocated(layout: Layout, records: Sequence[Record], headers: dict[int, int]) -> Layout | None:
    """Append, in order, the records whose headers lie at these offsets. Gives None if those are not as expected."""
    checksum, starts = metadata_checksum(), [offset for offset, _ in layout.extents]
    extents = [bytearray(raw) for _, raw in layout.extents]
    if checksum is None or not extents[0].startswith(_SUPERBLOCK_START):
        return None

    def replace(raw: bytearray, start: int, stop: int, at: int, address: int) -> bool:
        """Change an address in `raw[start:stop]`, and the checksum that follows."""
        was_right = checksum(bytes(raw[start:stop])) == raw[stop : stop + _CHECKSUM_BYTES]
        raw[at : at + _ADDRESS_BYTES] = address.to_bytes(_ADDRESS_BYTES, "little")
        raw[stop : stop + _CHECKSUM_BYTES] = checksum(bytes(raw[start:stop]))
        return was_right

    offsets, end = {}, layout.size
    for index, header in headers.items():
        nbytes, number = records[index].nbytes, bisect_right(starts, header) - 1
        offsets[index] = end + -end % PAGE_BYTES if nbytes >= ALIGN_FROM_BYTES else end
        end = offsets[index] + nbytes
        raw, start = extents[number], header - starts[number]
        stop = _end_of_messages(raw, start)
        at = raw.find(_CONTIGUOUS + _NO_ADDRESS + nbytes.to_bytes(8, "little"), start, stop)
        if at < 0 or not replace(raw, start, stop, at + len(_CONTIGUOUS), offsets[index]):
            return None
    if not replace(extents[0], 0, _SUPERBLOCK_CHECKSUM_AT, _FILE_SIZE_AT, end):
        return None
    return dataclasses.replace(
        layout, size=end, offsets=offsets, extents=list(zip(starts, map(bytes, extents), strict=True))
    )


def _end_of_messages(raw: bytearray, start: int) -> int:
    """Give where the checksum of the header at `start` lies. A header of an unknown kind counts as empty."""
    size_at = start + _HEADER_START_BYTES
    if (width := _HEADER_STARTS.get(bytes(raw[start:size_at]))) is None:
        return start
    return size_at + width + int.from_bytes(raw[size_at : size_at + width], "little")
