"""Collects the datasets of a tree being encoded: their records, payloads and ties."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from h5ckpt._format.blocks import DEFAULT_BLOCK_BYTES
from h5ckpt._format.codecs import Codec
from h5ckpt._format.names import BARE_VALUE, extra_path
from h5ckpt._format.nodes import Path
from h5ckpt._format.records import Record
from h5ckpt._tree.payloads import BytesPayload, Payload, array_payload

# Below this, a chunk index and a filter list take more room than compression could save.
_COMPRESS_FROM_BYTES = 4096


class Storage(NamedTuple):
    """How one dataset is to be stored."""

    dtype: str | None = None
    block_bytes: int = DEFAULT_BLOCK_BYTES
    codec: Codec | None = None
    pinned_transfer: bool = True
    frozen: bool = False

    def applied_to(self, record: Record) -> Record:
        record.cut_into_blocks(self.block_bytes)
        if self.codec is not None and record.nbytes >= _COMPRESS_FROM_BYTES:
            record.compression = self.codec.name
        return record


class Datasets:
    def __init__(self, file: str, storage_for: Callable[[str], Storage] = lambda path: Storage()) -> None:
        self.file, self.storage_for = file, storage_for
        self.records: list[Record] = []
        self.payloads: dict[int, Payload] = {}  # of each record that is not a link
        self.codecs: dict[int, Codec] = {}
        self._owners: dict[Hashable, int] = {}
        self._alive: list[object] = []

    def keep_alive(self, value: object) -> None:
        """Keep the id or address of `value` from being used again while ties are being found."""
        self._alive.append(value)

    def path_for(self, path: Path) -> str:
        return extra_path(len(self.records)) if path is None else path or BARE_VALUE

    def link(self, path: str, identity: Hashable) -> int | None:
        """Tie a new record to the earlier one of this identity. If there is none, the next record gets it."""
        index = len(self.records)
        owner = self._owners.setdefault(identity, index)
        if owner == index:
            return None
        self.records.append(self.records[owner].linked_as(path, owner))
        return index

    def add(self, record: Record, payload: Payload | None, codec: Codec | None = None) -> int:
        index = len(self.records)
        self.records.append(record)
        if payload is not None:
            self.payloads[index] = payload
        if codec is not None and record.compression:
            self.codecs[index] = codec
        return index

    def add_array(self, array: np.ndarray, shape: tuple[int, ...], path: Path, original: object = None) -> int:
        """Add the elements of an array of a plain numeric type. Arrays made from one `original` are tied."""
        path = self.path_for(path)
        storage = self.storage_for(path)
        self.keep_alive(original)
        if original is not None and (index := self.link(path, (id(original), storage.block_bytes, storage.codec))):
            return index
        return self.add(storage.applied_to(Record(path, array.dtype.name, shape)), array_payload(array), storage.codec)

    def add_bytes(self, data: bytes, path: Path) -> int:
        path = self.path_for(path)
        storage = self.storage_for(path)
        return self.add(storage.applied_to(Record(path, "uint8", (len(data),))), BytesPayload(data), storage.codec)

    def forget_from(self, first: int) -> None:
        del self.records[first:]
        self.payloads = {index: payload for index, payload in self.payloads.items() if index < first}
        self.codecs = {index: codec for index, codec in self.codecs.items() if index < first}
        self._owners = {identity: index for identity, index in self._owners.items() if index < first}
