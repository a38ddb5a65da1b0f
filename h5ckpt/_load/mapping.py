"""`map_location="mmap"`: plain tensors on a file's own pages, copied only where they are written."""

import functools

import torch

from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._runtime.progress import Advance
from h5ckpt._stores.base import Store
from h5ckpt._stores.verifying import read_and_discard
from h5ckpt._tensors.raw import dtype_of


def mapped_tensors(store: Store, indices: list[int], verify: bool, advance: Advance) -> dict[int, torch.Tensor]:
    """Give those of these records that lie in a local file just as they lie in memory."""
    mapping_of = functools.cache(lambda source: source.mapping())
    tensors: dict[int, torch.Tensor] = {}
    taken: set[tuple[int, int]] = set()
    for index in indices:
        record = store.records[index]
        extents = [] if record.read_at_open or record.channels_last else list(store.extents(index))
        if len(extents) != 1 or not extents[0].is_verbatim or extents[0].nbytes != record.nbytes:
            continue
        source, offset, nbytes, _ = extents[0]
        # Two equal tensors may refer to the same bytes of a base, and must not see each other's writes.
        if (whole := mapping_of(source)) is None or offset + nbytes > len(whole) or (id(source), offset) in taken:
            continue
        taken.add((id(source), offset))
        flat = torch.frombuffer(whole[offset : offset + nbytes], dtype=dtype_of(record, store.name))
        if not flat.data_ptr() % ITEMSIZE[record.dtype]:
            tensors[index] = flat.view(record.shape).detach()
    if verify:
        read_and_discard(store, list(tensors), advance)
        store.confirm()
    else:
        advance(sum(tensor.nbytes for tensor in tensors.values()))
    return tensors
