"""Nodes for values that hold no other values and need no dataset."""

import base64
import math
import os
import pathlib
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from h5ckpt._format.nodes import Node, Tagged

# Beyond this, many JSON parsers round.
MAX_JSON_INT = 1 << 53
PATH_CLASSES = {
    "posix": (pathlib.PosixPath if os.name != "nt" else pathlib.PurePosixPath),
    "windows": (pathlib.WindowsPath if os.name == "nt" else pathlib.PureWindowsPath),
    "pure_posix": pathlib.PurePosixPath,
    "pure_windows": pathlib.PureWindowsPath,
}


def to_base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode("ascii")


def from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def encode_int(value: int) -> Node:
    return value if -MAX_JSON_INT <= value <= MAX_JSON_INT else {"type": "int", "hex": format(value, "x")}


def encode_float(value: float) -> Node:
    return value if math.isfinite(value) else {"type": "float", "bits": struct.pack(">d", value).hex()}


def encode_str(value: str) -> Node:
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError:  # JSON would merge two lone surrogates into one character
        return {"type": "str", "data": to_base64(value.encode("utf-8", "surrogatepass"))}
    return value


def decode_str(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _encode_path(flavour: str) -> Callable[[Any], Node]:
    return lambda path: {"type": "path", "flavour": flavour, "text": encode_str(str(path))}


def as_method(convert: Callable[[Any], Any]) -> Callable[..., Any]:
    """Fit a function of a value or a node into the tables of the encoder and the decoder."""
    return lambda coder, value, path=None: convert(value)


ENCODERS: dict[type, Callable[[Any], Node]] = {
    type(None): lambda value: None,
    bool: lambda value: value,
    int: encode_int,
    float: encode_float,
    complex: lambda value: {"type": "complex", "real": encode_float(value.real), "imag": encode_float(value.imag)},
    type(...): lambda value: {"type": "ellipsis"},
    range: lambda value: {"type": "range", "bounds": [encode_int(n) for n in (value.start, value.stop, value.step)]},
    pathlib.PosixPath: _encode_path("posix"),
    pathlib.WindowsPath: _encode_path("windows"),
    pathlib.PurePosixPath: _encode_path("pure_posix"),
    pathlib.PureWindowsPath: _encode_path("pure_windows"),
}


def decode_inner(node: Node) -> Any:
    if not isinstance(node, dict):
        return node
    return decode_str(from_base64(node["data"])) if node["type"] == "str" else _NUMBERS[node["type"]](node)


_NUMBERS: dict[str, Callable[[Tagged], Any]] = {
    "int": lambda node: int(node["hex"], 16),
    "float": lambda node: struct.unpack(">d", bytes.fromhex(node["bits"]))[0],
}
DECODERS: dict[str, Callable[[Tagged], Any]] = {
    **_NUMBERS,
    "complex": lambda node: complex(decode_inner(node["real"]), decode_inner(node["imag"])),
    "ellipsis": lambda node: ...,
    "range": lambda node: range(*map(decode_inner, node["bounds"])),
    "path": lambda node: PATH_CLASSES[node["flavour"]](decode_inner(node["text"])),
    "numpy_dtype": lambda node: decode_numpy_dtype(node["descr"]),
    "numpy_scalar": lambda node: _decode_numpy_scalar(decode_numpy_dtype(node["descr"]), from_base64(node["data"])),
}


def encode_numpy_dtype(dtype: np.dtype) -> Node:
    """Describe a dtype as `.npy` files do, or return None if that would not bring it back."""
    if dtype.hasobject or dtype.metadata:
        return None
    try:
        descr = _as_lists(dtype.descr if dtype.names else dtype.str)
        return descr if decode_numpy_dtype(descr) == dtype else None
    except (TypeError, ValueError):
        return None


def _as_lists(descr: Any) -> Any:
    if not isinstance(descr, str | int | list | tuple):
        raise TypeError("a field has a title that is not text")
    return descr if isinstance(descr, str | int) else [_as_lists(part) for part in descr]


def _as_descr(node: Any) -> Any:
    if isinstance(node, str):
        return node
    return [(name, _as_descr(kind), *map(tuple, shape)) for name, kind, *shape in node]


def decode_numpy_dtype(node: Node) -> np.dtype:
    dtype = np.lib.format.descr_to_dtype(_as_descr(node))
    if dtype.hasobject:  # its bytes would be taken for pointers
        raise ValueError("a NumPy dtype holds objects")
    return dtype


def _decode_numpy_scalar(dtype: np.dtype, data: bytes) -> Any:
    if dtype.kind in "US":  # indexing an array would drop trailing NULs
        return np.str_(data.decode("utf-32-le", "surrogatepass")) if dtype.kind == "U" else np.bytes_(data)
    (value,) = np.frombuffer(bytearray(data), dtype)
    return value


def encode_numpy_scalar(value: np.generic) -> Tagged | None:
    descr = encode_numpy_dtype(value.dtype)
    if descr is None or (not value.dtype.itemsize and value.dtype.kind not in "US"):
        return None
    return {"type": "numpy_scalar", "descr": descr, "data": to_base64(value.tobytes()[: value.dtype.itemsize])}
