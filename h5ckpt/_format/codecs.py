"""Compression of single blocks, in the forms that HDF5's filters read."""

import io
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import h5py
import hdf5plugin
import numpy as np
import zstandard
from h5py import h5d, h5p, h5s, h5z

from h5ckpt._format.dtypes import ITEMSIZE, hdf5_type
from h5ckpt._format.spec import Record

# Lossless filters that h5py and hdf5plugin build in. Any other id would send libhdf5 looking for shared libraries.
KNOWN_FILTERS = frozenset(
    [h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_SZIP, h5z.FILTER_NBIT, h5z.FILTER_LZF]
    + [hdf5plugin.FILTERS[name] for name in ("blosc", "blosc2", "bshuf", "bzip2", "lz4", "zstd")]
)
# Some h5py releases call libhdf5 for direct chunk I/O without their own lock, and then race with other threads.
H5PY_LOCK = h5py._objects.phil
_ALL_FILTERS_SKIPPED = 0b11
# Shuffled weights have skewed bytes but few repeats, so searching for matches only costs time.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17, write_content_size=True
)


class Codec(Hashable, Protocol):
    @property
    def name(self) -> str:
        """The record's `compression`."""

    def declare(self, options: h5p.PropDCID) -> None:
        """Add the filters to a dataset's creation options."""

    def compress(self, record: Record, block: memoryview) -> tuple[int, bytes]:
        """Return HDF5's mask of skipped filters, and the chunk as stored."""


def _padded(record: Record, block: memoryview) -> np.ndarray:
    raw = np.frombuffer(block, np.uint8)
    missing = record.grid.chunk_bytes - len(raw)
    return np.concatenate([raw, np.zeros(missing, np.uint8)]) if missing else raw


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.floats = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
        self.others = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


class Zstd:
    """HDF5's shuffle and Zstandard filters, applied on our own threads."""

    name = "zstd"

    def declare(self, options: h5p.PropDCID) -> None:
        options.set_shuffle()
        options.set_filter(hdf5plugin.ZSTD_ID, h5z.FLAG_OPTIONAL, (1,))

    def compress(self, record: Record, block: memoryview) -> tuple[int, bytes]:
        raw, itemsize = _padded(record, block), ITEMSIZE[record.dtype]
        planes = np.empty((itemsize, len(raw) // itemsize), np.uint8)
        for byte in range(itemsize):
            planes[byte] = raw[byte::itemsize]
        frame = (_contexts.floats if "float" in record.dtype else _contexts.others).compressobj(len(raw))
        parts: list[bytes] = []
        for plane in planes:  # each in Zstandard blocks of its own, as one code for two planes suits neither
            parts += frame.compress(plane.data), frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        packed = b"".join([*parts, frame.flush()])
        return (0, packed) if len(packed) < len(raw) else (_ALL_FILTERS_SKIPPED, raw.tobytes())


ZSTD = Zstd()


def decompress_zstd(record: Record, stored: memoryview, out: memoryview) -> None:
    """Undo `Zstd.compress`. Raises `ValueError` for a damaged chunk."""
    chunk_bytes, itemsize = record.grid.chunk_bytes, ITEMSIZE[record.dtype]
    if len(stored) == chunk_bytes:
        out[:] = stored[: len(out)]
        return
    try:
        if zstandard.frame_content_size(stored) != chunk_bytes:
            raise ValueError("the chunk declares a wrong size")
        planes = np.frombuffer(_contexts.decompressor.decompress(stored), np.uint8).reshape(itemsize, -1)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error
    _interleave(planes[:, : len(out) // itemsize], np.frombuffer(out, np.uint8))


def _interleave(planes: np.ndarray, out: np.ndarray) -> None:
    if len(planes) not in (2, 4):
        for byte, plane in enumerate(planes):
            out[byte :: len(planes)] = plane
        return
    # Widening and shifting is vectorized, and several times as fast as strided copies.
    elements = out.view(f"<u{len(planes)}")
    np.left_shift(planes[-1], 8, out=elements, dtype=elements.dtype)
    for plane in planes[-2:0:-1]:
        elements |= plane
        elements <<= 8
    elements |= planes[0]


@dataclass(frozen=True)
class PluginFilter:
    """An hdf5plugin filter, which libhdf5 applies in a scratch file."""

    filter_id: int
    filter_options: tuple[int, ...]
    name = "hdf5"

    def declare(self, options: h5p.PropDCID) -> None:
        options.set_filter(self.filter_id, h5z.FLAG_OPTIONAL, self.filter_options)

    def compress(self, record: Record, block: memoryview) -> tuple[int, bytes]:
        raw, shape, kind = _padded(record, block), record.grid.chunk_shape, hdf5_type(record.dtype)
        options = h5p.create(h5p.DATASET_CREATE)
        options.set_chunk(shape)
        self.declare(options)
        restored = np.empty_like(raw)
        with H5PY_LOCK, h5py.File(io.BytesIO(), "w", rdcc_nbytes=0) as scratch:
            dataset = h5d.create(scratch.id, b"chunk", kind, h5s.create_simple(shape), dcpl=options)
            dataset.write(h5s.ALL, h5s.ALL, raw, mtype=kind)
            dataset.read(h5s.ALL, h5s.ALL, restored, mtype=kind)
            skipped, chunk = dataset.read_direct_chunk((0,) * len(shape))
        if not np.array_equal(raw, restored):
            raise ValueError(f"HDF5 filter {self.filter_id} changes the values of {record.path!r}: use a lossless one")
        return (skipped, chunk) if len(chunk) < len(raw) else (1, raw.tobytes())


def codec_for(compression: Any) -> Codec | None:
    """Interpret a `compression` argument."""
    if compression is None:
        return None
    if compression == "zstd":
        return ZSTD
    if isinstance(compression, Mapping) and compression.get("compression") in KNOWN_FILTERS:
        return PluginFilter(compression["compression"], tuple(compression.get("compression_opts") or ()))
    raise ValueError(
        "compression must be None, 'zstd' or a lossless hdf5plugin filter "
        f"(Bitshuffle, Blosc, Blosc2, BZip2, LZ4, Zstd), not {compression!r}"
    )
