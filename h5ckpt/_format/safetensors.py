"""The checksums that h5ckpt keeps in the metadata of a safetensors file. See spec/safetensors.md."""

import re

from h5ckpt._format.blocks import checksum
from h5ckpt._format.records import Record

CHECKSUMS = "h5ckpt.checksums"
_BLOCK_BYTES = 1 << 20
_ENTRY = re.compile(rb',"h5ckpt\.checksums":"([0-9a-f]{8})([0-9a-f]{16})([0-9a-f]*)"\}\} *')


def in_usual_blocks(record: Record) -> Record:
    """Return a record without a tie, and with the blocks that a reader works out from its shape."""
    block, row_bytes = None, record.nbytes
    for axis, rows in enumerate(record.hdf5_shape if row_bytes > _BLOCK_BYTES else ()):
        if (row_bytes := row_bytes // rows) <= _BLOCK_BYTES:
            block = axis, _BLOCK_BYTES // row_bytes
            break
    if record.block == block and record.link is None:
        return record
    return Record(record.path, record.dtype, record.shape, record.device, record.channels_last, block)


def with_checksums(header: bytes, checksums: bytes) -> bytes:
    """Add an entry to the metadata, which ends the header and is not empty."""
    before = header.removesuffix(b"}}")
    return before + f',"{CHECKSUMS}":"{len(before):08x}{checksum(before):016x}{checksums.hex()}"}}}}'.encode()


def checksums_in(header: bytes) -> bytes | None:
    """Return those of the blocks. Raises `ValueError` if the header fails its own.

    Other programs may carry the entry over to a file with other values. So it counts only where we put it, which
    damage does not change and an edit does: the library writes the metadata first.
    """
    start = header.rfind(f',"{CHECKSUMS}":'.encode())
    if start < 0 or (entry := _ENTRY.fullmatch(header, start)) is None or int(entry[1], 16) != start:
        return None
    if int(entry[2], 16) != checksum(header[:start]):
        raise ValueError("it fails its checksum")
    return bytes.fromhex(entry[3].decode())
