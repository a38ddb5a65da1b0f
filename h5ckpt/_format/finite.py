"""Finds NaN and inf among stored bits, at about the speed of reading memory."""

import numpy as np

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
