"""The block table of an open file."""

from collections.abc import Iterator

import numpy as np

from h5ckpt._format.seal import TABLE_COLUMNS, TABLE_ROW_BYTES
from h5ckpt._format.spec import Spec
from h5ckpt._stores.base import Fingerprint

# Zstandard cannot shrink anything further than about 2**15 times.
_MAX_ZSTD_RATIO = 1 << 16


class BlockTable:
    def __init__(self, raw: bytes, spec: Spec, file_size: int) -> None:
        """Check the table against the spec and the size of the file as it was saved. Raises `ValueError`."""
        self._records, self._checksums = spec.records, spec.checksums
        self._first_rows = spec.first_rows()
        if len(raw) != self._first_rows[-1] * TABLE_ROW_BYTES:
            raise ValueError(f"it has {len(raw)} bytes for {self._first_rows[-1]} blocks")
        self._cells = memoryview(raw).cast("Q")
        self._rows = np.frombuffer(raw, "<u8").reshape(-1, TABLE_COLUMNS)
        offsets, sizes = self._rows[:, 0], self._rows[:, 1]
        if file_size >= 1 << 62 or (self._rows[:, :2] > file_size).any() or (offsets + sizes > file_size).any():
            raise ValueError("a block lies outside the file")
        plain_bytes = 0
        for index, record in enumerate(self._records):
            if record.link is not None or record.base or record.view or record.compression == "hdf5":
                continue
            if record.compression is None:
                plain_bytes += record.nbytes
            elif record.grid.chunk_bytes * record.table_rows > self.stored_bytes(index) * _MAX_ZSTD_RATIO:
                raise ValueError(f"{record.path!r} claims more bytes than its blocks can hold")
        if max(plain_bytes, sizes.sum(dtype=np.float64)) > file_size:
            raise ValueError("the blocks claim more bytes than the file has")

    def _first_row(self, index: int) -> int:
        link = self._records[index].link
        return self._first_rows[index if link is None else link]

    def rows_from(self, index: int, number: int) -> Iterator[tuple[int, int, int]]:
        """Yield the offset, stored size and checksum of each block from this one on, past the record's end too."""
        cells = self._cells[(self._first_row(index) + number) * TABLE_COLUMNS :]
        return zip(cells[0::TABLE_COLUMNS], cells[1::TABLE_COLUMNS], cells[2::TABLE_COLUMNS], strict=True)

    def rows(self, index: int) -> np.ndarray:
        first = self._first_row(index)
        return self._rows[first : first + self._records[index].grid.count]

    def stored_bytes(self, index: int) -> int:
        return int(self.rows(index)[:, 1].sum())

    def fingerprint(self, index: int) -> Fingerprint | None:
        return Fingerprint(self._records[index].block, self.rows(index)[:, 2].tobytes()) if self._checksums else None
