"""Finishes the pickle of a torch-compatible file. Needs neither torch nor the classes that the pickle names.

Python's own pickler has run in the call. For each ordinary tensor it left a *token*, a persistent id, as asking torch
to describe a thousand tensors would keep training waiting. Here each token becomes the opcodes that `torch.save`
would have written.
"""

import enum
import pickle
import pickletools
import re
import secrets
import struct
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from h5ckpt._format.blocks import c_strides
from h5ckpt._format.dtypes import ITEMSIZE, TYPED_STORAGES
from h5ckpt._format.nodes import tagged_in
from h5ckpt._format.spec import Spec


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
class Draft:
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
        index = index if (link := self._records[index].link) is None else link
        record = self._records[index]
        holder, first, strides = record.view or (index, 0, c_strides(record.shape))
        is_typed = record.dtype in TYPED_STORAGES
        kind = ("torch", TYPED_STORAGES[record.dtype]) if is_typed else ("torch.storage", "UntypedStorage")
        count = self._records[holder].nbytes // (ITEMSIZE[record.dtype] if is_typed else 1)
        storage = _tuple(_str("storage"), self._global(*kind), _str(str(holder)), _str(record.device), _int(count))
        geometry = _int(first), _tuple(*map(_int, record.shape)), _tuple(*map(_int, strides))
        flags = _bool(requires_grad) + self._no_hooks() + (b"" if is_typed else self._global("torch", record.dtype))
        return _tuple(storage + pickle.BINPERSID, *geometry, flags)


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


def string_opcode(nbytes: int) -> bytes:
    if nbytes < 1 << 32:
        return pickle.BINUNICODE + struct.pack("<I", nbytes)
    return pickle.BINUNICODE8 + struct.pack("<Q", nbytes)
