"""Blocks: the slabs in which an array is read, verified and compressed."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xxhash

DEFAULT_BLOCK_BYTES = 1 << 20
MAX_BLOCK_BYTES = 1 << 30
PAGE_BYTES = 4096


def checksum(data: bytes | bytearray | memoryview) -> int:
    if len(data) < 1 << 16:
        return xxhash.xxh3_64_intdigest(data)
    state = xxhash.xxh3_64()
    state.update(data)  # unlike the one-shot function, this releases the GIL in every xxhash release
    return state.intdigest()


def choose_block(shape: Sequence[int], itemsize: int, most_bytes: int) -> tuple[int, int] | None:
    """Return the axis to cut and the rows in a block, or None if the array is one block."""
    row_bytes = math.prod(shape) * itemsize
    if row_bytes <= most_bytes or not shape:
        return None
    for axis, rows in enumerate(shape):
        row_bytes //= rows
        if row_bytes <= most_bytes or axis == len(shape) - 1:
            break
    most_rows = max(1, most_bytes // row_bytes)
    # Blocks of whole pages spare direct I/O a small write at each cut, so prefer them where they cost little.
    unit = PAGE_BYTES // math.gcd(row_bytes, PAGE_BYTES)
    unit = unit if unit <= most_rows // 8 else 1
    count = -(-rows // (most_rows // unit * unit))
    return axis, min(rows, -(-rows // (count * unit)) * unit)


class Grid:
    """Where the blocks of an array lie among its bytes, and where they lie as HDF5 chunks."""

    __slots__ = ("_axis", "_per_run", "_rows", "_run_bytes", "_shape", "chunk_bytes", "count")

    def __init__(self, shape: tuple[int, ...], nbytes: int, block: tuple[int, int] | None) -> None:
        self._shape = shape
        if block is None:
            self._axis, self._rows = 0, shape[0] if shape else 1
            self._run_bytes = self.chunk_bytes = nbytes
            self._per_run = 1
            self.count = 1 if nbytes else 0
            return
        self._axis, self._rows = axis, rows = block
        runs = math.prod(shape[:axis]) if axis else 1
        self._run_bytes = nbytes // runs
        self._per_run = -(-shape[axis] // rows)
        self.chunk_bytes = self._run_bytes // shape[axis] * rows
        self.count = runs * self._per_run

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return (1,) * self._axis + (self._rows,) + self._shape[self._axis + 1 :]

    def span(self, number: int) -> tuple[int, int]:
        run, place = divmod(number, self._per_run)
        start = run * self._run_bytes + place * self.chunk_bytes
        return start, min(start + self.chunk_bytes, (run + 1) * self._run_bytes)

    def number_at(self, position: int) -> int:
        run, within = divmod(position, self._run_bytes)
        return run * self._per_run + within // self.chunk_bytes

    def covering(self, start: int, stop: int) -> range:
        """Return the numbers of the blocks that hold the bytes `[start, stop)`."""
        return range(self.number_at(start), self.number_at(stop - 1) + 1) if start < stop else range(0)

    def spans(self, start: int, stop: int) -> tuple[int, list[tuple[int, int]]]:
        """Return the number of the first block that holds some of these bytes, and the span of each that does."""
        first, step, run_bytes = self.number_at(start), self.chunk_bytes, self._run_bytes
        spans, run_start = list[tuple[int, int]](), start - start % run_bytes
        low, run_stop = start - (start - run_start) % step, run_start + run_bytes
        while low < stop:
            high = low + step if low + step < run_stop else run_stop
            spans += ((low, high),)
            low, run_stop = high, run_stop + run_bytes if high == run_stop else run_stop
        return first, spans

    def cut(self, start: int, stop: int, most_bytes: int) -> Iterator[tuple[int, int]]:
        """Split a byte range at block edges into parts of at most `most_bytes`, or of one block."""
        while stop - start > most_bytes:
            edge, beyond = self.span(self.number_at(start + most_bytes))
            edge = edge if edge > start else min(beyond, stop)
            yield start, edge
            start = edge
        if start < stop:
            yield start, stop

    def chunk_corner(self, number: int) -> tuple[int, ...]:
        run, place = divmod(number, self._per_run)
        corner = [0] * len(self._shape)
        corner[self._axis] = place * self._rows
        for axis in reversed(range(self._axis)):
            run, corner[axis] = divmod(run, self._shape[axis])
        return tuple(corner)


Box = tuple[tuple[int, ...], tuple[int, ...]]


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Cover the elements `[start, stop)`, counted in C order, with boxes `(corner, sizes)`, in order."""
    if not shape:
        yield (), ()
        return
    strides = c_strides(shape)
    while start < stop:
        corner = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        rows = min(shape[axis] - corner[axis], (stop - start) // strides[axis])
        yield corner, (1,) * axis + (rows,) + tuple(shape[axis + 1 :])
        start += rows * strides[axis]


def box_slices(corner: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(corner, sizes, strict=True))


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    """Some elements of an array, picked as a strided tensor picks them from its storage."""

    first: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "View":
        return cls(0, shape, c_strides(shape))

    @property
    def reach(self) -> int:
        """Count the elements from the first to the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))

    @property
    def is_run(self) -> bool:
        """Return whether the elements, in C order, follow one another."""
        steps = zip(self.sizes, self.strides, c_strides(self.sizes), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in steps)

    def box(self, corner: Sequence[int], sizes: Sequence[int]) -> "View":
        return View(self.first + sum(map(operator.mul, corner, self.strides)), tuple(sizes), self.strides)

    def cut(self, most_elements: int) -> Iterator[Box]:
        """Cover the view with boxes that each reach over at most so many elements."""
        pending = [((0,) * len(self.sizes), self.sizes)]
        while pending:
            corner, sizes = pending.pop()
            if self.box(corner, sizes).reach <= most_elements:
                yield corner, sizes
                continue
            axis = max(range(len(sizes)), key=lambda axis: self.strides[axis] * (sizes[axis] > 1))
            half = sizes[axis] // 2
            pending.append((_with(corner, axis, corner[axis] + half), _with(sizes, axis, sizes[axis] - half)))
            pending.append((corner, _with(sizes, axis, half)))


def _with(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
