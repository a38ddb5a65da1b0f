"""Arithmetic over stored tensors, a few megabytes at a time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from h5ckpt._format.dtypes import ITEMSIZE, OPAQUE_TYPES
from h5ckpt._runtime.threads import Advance
from h5ckpt._storage.records import Piece, RecordStore
from h5ckpt._tensors.raw import allocate, as_bits, dtype_of, host_bytes

_STEP_ELEMENTS = 1 << 21


def _steps(store: RecordStore, index: int) -> Iterator[torch.Tensor]:
    record = store.records[index]
    count = math.prod(record.shape)
    for first in range(0, count, _STEP_ELEMENTS):
        values = allocate((min(_STEP_ELEMENTS, count - first),), dtype_of(record, store.name))
        store.read([Piece(index, first * ITEMSIZE[record.dtype], host_bytes(values))])
        yield values
    store.confirm()


def _is_numeric(dtype: str) -> bool:
    return dtype not in OPAQUE_TYPES or dtype.startswith("float8")


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def statistics(store: RecordStore, index: int, advance: Advance) -> dict[str, Any] | None:
    """Return min, max and mean of the finite values (of magnitudes, if complex), and counts of the others."""
    if not _is_numeric(store.records[index].dtype):
        return None
    low, high, mean, count, nans, infinities = math.inf, -math.inf, 0.0, 0, 0, 0
    for stored in _steps(store, index):
        values = _widened(stored).abs() if stored.is_complex() else _widened(stored)
        finite = values.isfinite()
        if not finite.all():
            nans += int(values.isnan().sum())
            infinities += int(values.isinf().sum())
            values = values[finite]
        if len(values):
            low, high = min(low, float(values.min())), max(high, float(values.max()))
            count += len(values)
            mean = mean * (1 - len(values) / count) + float((values / count).sum())
        advance(stored.nbytes)
    found = {"min": low, "max": high, "mean": mean} if count else dict.fromkeys(["min", "max", "mean"])
    return {**found, "nan": nans, "inf": infinities}


class Difference(NamedTuple):
    elements: int  # how many differ
    largest: float | None  # None unless they are numbers
    relative: float  # the norm of the difference, over that of the first tensor's finite values


def difference(
    first: tuple[RecordStore, int], second: tuple[RecordStore, int], advance: Advance, with_norms: bool
) -> Difference:
    """Compare two tensors of one shape."""
    numeric = all(_is_numeric(store.records[index].dtype) for store, index in (first, second))
    count, largest, norm, norm_of_change = 0, 0.0, 0.0, 0.0
    for ours, theirs in zip(_steps(*first), _steps(*second), strict=True):
        advance(ours.nbytes)
        if ours.dtype is theirs.dtype:  # by bits, so that NaN equals itself and large integers are exact
            words = (
                torch.view_as_real(v).view(torch.int64) if v.element_size() == 16 else as_bits(v)[:, None]
                for v in (ours, theirs)
            )
            unequal = torch.ne(*words).any(dim=1)
        elif numeric:
            wide = _widened(ours), _widened(theirs)
            unequal = (wide[0] != wide[1]) & ~(wide[0].isnan() & wide[1].isnan())
        else:
            unequal = torch.ones(len(ours), dtype=torch.bool)
        if numeric and with_norms:
            norm = math.hypot(norm, float(_widened(ours).abs().nan_to_num(0, 0).norm()))
        if unequal.any():
            count += int(unequal.sum())
            if numeric:
                gaps = (_widened(ours)[unequal] - _widened(theirs)[unequal]).abs().nan_to_num(math.inf, math.inf)
                gap, norm_of_change = float(gaps.max()), math.hypot(norm_of_change, float(gaps.norm()))
                if ours.dtype is theirs.dtype is torch.int64 and gap < 1 << 53:  # float64 rounds these
                    gap = float((ours - theirs).abs().max())
                largest = max(largest, gap)
    relative = norm_of_change / norm if norm else math.inf if norm_of_change else 0.0
    return Difference(count, largest if numeric else None, relative)
