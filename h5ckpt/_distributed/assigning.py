"""Decides which rank writes what. It is a pure function of the ranks' structures, so its result can be kept."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from h5ckpt._distributed.encoding import Part
from h5ckpt._distributed.index import IndexTensors, chunk_key
from h5ckpt._distributed.merging import WholeTensor
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._format.names import names_for
from h5ckpt._format.shards import Chunk
from h5ckpt._runtime.memory import collector_paused

# Small tensors are kept together, so that a load of counters and statistics opens few files.
_SMALL_BYTES = 1 << 20

# The chunks that one rank writes: the key of each in its file, and the number of that rank's own record.
Share = dict[str, int]


class _Holder(NamedTuple):
    rank: int
    record: int


class _Box(NamedTuple):
    tensor: int
    corner: tuple[int, ...]
    sizes: tuple[int, ...]
    nbytes: int
    holders: list[_Holder]  # in the order of their ranks


@collector_paused
def assign(
    file: str,
    wholes: Sequence[WholeTensor],
    ranks_by_outline: Sequence[Sequence[int]],
    parts_by_rank: Sequence[Mapping[int, list[Part]]],
) -> tuple[IndexTensors, list[Share]]:
    tensors, boxes = IndexTensors(file), list[_Box]()
    for whole in wholes:
        number = tensors.add(whole.record, whole.path, tie=(whole.sources, whole.ranks))
        if tensors[number].record.link is None and whole.record.nbytes:
            holders = sorted(
                _Holder(rank, record) for outline, record in whole.sources for rank in ranks_by_outline[outline]
            )
            if whole.ranks is not None:
                holders = [holder for holder in holders if holder.rank in whole.ranks]
            boxes += _boxes(number, whole, holders, parts_by_rank)
    shares: list[Share] = []
    for rank, given in enumerate(_share_out(boxes, len(parts_by_rank))):
        given.sort()
        keys = [chunk_key(tensors[number].record.path, corner) for number, corner, *_ in given]
        for position, ((number, corner, sizes, _), name) in enumerate(zip(given, names_for(keys), strict=True)):
            tensors[number].chunks.append(Chunk(rank, position, corner, sizes, f"tensors/{name}"))
        shares.append({key: record for key, (*_, record) in zip(keys, given, strict=True)})
    tensors.check_chunks()
    return tensors, shares


def _boxes(
    number: int, whole: WholeTensor, holders: list[_Holder], parts_by_rank: Sequence[Mapping[int, list[Part]]]
) -> list[_Box]:
    shape, itemsize = whole.record.shape, ITEMSIZE[whole.record.dtype]
    by_box: dict[tuple[tuple[int, ...], tuple[int, ...]], list[_Holder]] = {}
    if whole.is_sharded:
        for rank, record in holders:
            for corner, sizes, part in parts_by_rank[rank].get(record, ()):
                by_box.setdefault((corner, sizes), []).append(_Holder(rank, part))
    else:
        by_box[(0,) * len(shape), shape] = holders
    return [_Box(number, *box, math.prod(box[1]) * itemsize, found) for box, found in by_box.items()]


def _share_out(boxes: list[_Box], world_size: int) -> list[list[tuple[int, tuple[int, ...], tuple[int, ...], int]]]:
    """Give each rank's boxes as their tensor, corner, sizes and record. No rank gets more than its part and one box."""
    loads = [0] * world_size
    given: list[list[tuple[int, tuple[int, ...], tuple[int, ...], int]]] = [[] for _ in loads]

    def give(box: _Box, holder: _Holder) -> None:
        loads[holder.rank] += box.nbytes
        given[holder.rank].append((box.tensor, box.corner, box.sizes, holder.record))

    # The smallest go to their first holder, for up to half of an even share. The rest even out the loads.
    room, rest = sum(box.nbytes for box in boxes) // (2 * world_size), []
    for box in sorted(boxes, key=lambda box: box.nbytes):
        if len(box.holders) == 1:
            give(box, box.holders[0])
        elif box.nbytes < min(room, _SMALL_BYTES):
            room -= box.nbytes
            give(box, box.holders[0])
        else:
            rest.append(box)
    for box in reversed(rest):
        give(box, min(box.holders, key=lambda holder: loads[holder.rank]))
    return given
