"""Element types: their names, sizes and HDF5 types."""

import functools
import sys

import numpy as np
from h5py import h5t

if sys.byteorder != "little":
    raise ImportError("h5ckpt copies memory to its little-endian files as it is, so it needs a little-endian machine")

NUMPY_TYPES = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
# Size in bytes, exponent bits and mantissa bits of the IEEE-like floats that NumPy lacks.
_CUSTOM_FLOATS = {"bfloat16": (2, 8, 7), "float8_e5m2": (1, 5, 2)}
# HDF5 would show wrong numbers for these, so they are stored as their bits.
OPAQUE_TYPES = {
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e5m3fnu", "float8_e8m0fnu"], 1),
    **dict.fromkeys(["float4_e2m1fn_x2", "bits1x8", "bits2x4", "bits4x2", "bits8"], 1),
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)},
    "bits16": 2,
}
ITEMSIZE: dict[str, int] = {
    **{name: np.dtype(name).itemsize for name in NUMPY_TYPES},
    **{name: fields[0] for name, fields in _CUSTOM_FLOATS.items()},
    **OPAQUE_TYPES,
    "complex32": 4,
    "bcomplex32": 4,
}
# The classes under which torch pickles the storages of these types. Those of newer types are untyped.
TYPED_STORAGES = {
    dtype: f"{name}Storage"
    for dtype, name in {
        **{"float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16", "bool": "Bool"},
        **{"int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte"},
        **{"complex128": "ComplexDouble", "complex64": "ComplexFloat"},
        **{"qint8": "QInt8", "qint32": "QInt32", "quint8": "QUInt8", "quint4x2": "QUInt4x2", "quint2x4": "QUInt2x4"},
    }.items()
}
SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{code}{bits}": f"{kind}{bits}" for code, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}

# The integers in which each quantized type is kept, and the dense tensors that make up each sparse layout.
QUANTIZED_INTEGERS = {"qint8": "int8", "quint8": "uint8", "qint32": "int32", "quint4x2": "uint8", "quint2x4": "uint8"}
SPARSE_PARTS = {
    "sparse_coo": ("indices", "values"),
    **dict.fromkeys(["sparse_csr", "sparse_bsr"], ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(["sparse_csc", "sparse_bsc"], ("ccol_indices", "row_indices", "values")),
}


@functools.cache
def hdf5_type(name: str) -> h5t.TypeID:
    if name in _CUSTOM_FLOATS:
        size, exponent_bits, mantissa_bits = _CUSTOM_FLOATS[name]
        custom = h5t.IEEE_F32LE.copy()
        custom.set_fields(8 * size - 1, mantissa_bits, exponent_bits, 0, mantissa_bits)
        custom.set_precision(8 * size)
        custom.set_size(size)
        custom.set_ebias(2 ** (exponent_bits - 1) - 1)
        return custom
    if name in OPAQUE_TYPES:
        return h5t.py_create(np.dtype(f"<u{OPAQUE_TYPES[name]}"))
    if "complex" in name:
        half = ITEMSIZE[name] // 2
        pair, part = h5t.create(h5t.COMPOUND, 2 * half), hdf5_type(f"{name.partition('complex')[0]}float{8 * half}")
        pair.insert(b"r", 0, part)
        pair.insert(b"i", half, part)
        return pair
    return h5t.py_create(np.dtype(name), logical=True)


# Finds NaN and inf among stored bits, at about the speed of reading memory.


# What a spec notes of each record.
FINITE, NOT_FINITE, UNKNOWN = "0", "1", "?"

# The size of each type's numbers, and the least bits, without the sign, that are no finite number.
_FIRST_NOT_FINITE = {
    **dict.fromkeys(["float64", "complex128"], (8, 0x7FF << 52)),
    **dict.fromkeys(["float32", "complex64"], (4, 0xFF << 23)),
    **dict.fromkeys(["float16", "complex32"], (2, 0x7C00)),
    **dict.fromkeys(["bfloat16", "bcomplex32"], (2, 0x7F80)),
    "float8_e5m2": (1, 0x7C),
    "float8_e4m3fn": (1, 0x7F),
}
_ONLY_NAN = {"float8_e4m3fnuz": 0x80, "float8_e5m2fnuz": 0x80, "float8_e5m3fnu": 0xFF, "float8_e8m0fnu": 0xFF}
MAY_NOT_BE_FINITE = frozenset([*_FIRST_NOT_FINITE, *_ONLY_NAN])


def is_finite(dtype: str, data: memoryview) -> bool:
    if dtype not in MAY_NOT_BE_FINITE or not len(data):
        return True
    if dtype in _ONLY_NAN:
        return not (np.frombuffer(data, np.uint8) == _ONLY_NAN[dtype]).any()
    size, first = _FIRST_NOT_FINITE[dtype]
    # As signed integers, the positive numbers are the largest. As unsigned ones, the negative numbers are.
    positive, negative = (int(np.maximum.reduce(np.frombuffer(data, f"{kind}{size}"))) for kind in "iu")
    return positive < first and negative < first + (1 << 8 * size - 1)
