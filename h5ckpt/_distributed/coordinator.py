"""Rank 0's part in planning a sharded save: it merges the ranks' trees, and tells each rank its share."""

import math
import secrets
from collections.abc import Generator, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from h5ckpt._distributed.merging import Alike, IndexTensors, Merged, WholeTensor, chunk_key, merge, shared_records
from h5ckpt._distributed.outlines import Outline, Part
from h5ckpt._errors import CheckpointError, listed
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._format.nodes import Node, names_for
from h5ckpt._format.shards import Chunk
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._storage.locations import Place
from h5ckpt._write.commits import committed_save, packed
from h5ckpt._write.plan import DedupSource

# Decides which rank writes what. It is a pure function of the ranks' structures, so its result can be kept.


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
    """Return each rank's boxes as their tensor, corner, sizes and record. None gets more than its part and one box."""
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


_EARLIER_SAVES_KEPT = 8


class Summary(NamedTuple):
    """What each rank says at every save. The ids are checksums."""

    folder: str
    outline_id: int  # of its tree, but for the values of its leaves
    parts_id: int | None  # None if it holds no part of a sharded tensor
    values_id: int | None  # of its plain values and digests; None if that cannot be compared with other ranks'
    assignment: int | None  # the number of the one that it has its share of
    held: tuple[int, int] = (0, 0)  # its count of tensors and of bytes
    is_cut_off: bool = False  # its connection for the outcomes of saves was lost


class Question(NamedTuple):
    """What more rank 0 needs of a rank."""

    wants_outline: bool = False
    wants_parts: bool = False
    wants_hashes: bool = False
    shared: frozenset[int] | None = None  # its records that need a digest from now on


class Details(NamedTuple):
    outline: Outline | None = None
    parts: dict[int, list[Part]] | None = None
    hashes: bytes = b""  # of its leaves


class Assigned(NamedTuple):
    number: int
    share: Share


class Answer(NamedTuple):
    save_id: str
    number: int  # of this save among the coordinator's
    earlier: list[tuple[str, str]]  # in an incremental run, the folder and the id of the latest steps
    state_size: tuple[int, int]  # the count of tensors and of bytes, by which all ranks choose their worker
    reconnects: bool
    assigned: Assigned | None = None  # None if the rank's last one still holds
    variants: dict[str, int] = {}  # noqa: RUF012  The name and number of each leaf that it keeps in its own file


class Coordinator:
    """Lasts as long as its saver and its process group."""

    def __init__(self) -> None:
        self._saves = 0
        self._parts: dict[int, tuple[int | None, dict[int, list[Part]]]] = {}  # by rank, each with its id
        self._structure: object = None  # of all ranks, when they were last told which records need a digest
        self._assigned_for: object = None
        self._assigned: list[Assigned] = []
        self._save_ids: dict[Hashable, str] = {}  # by folder
        # Of the last save.
        self.tree: Node = None
        self.packed_tensors = b""
        self.paths: list[str] = []  # of the whole tensors

    def rounds(
        self, folder: Place, dedup_source: DedupSource | None, summaries: list[Summary]
    ) -> Generator[list[Question] | list[Answer], list[Details], None]:
        """Yield a question for each rank and take the replies, until it yields the answers."""
        if len(names := dict.fromkeys(summary.folder for summary in summaries)) > 1:
            raise CheckpointError(
                f"{folder.name} was not saved: the ranks are in different saves, to {listed(list(names), 4)}. "
                "Make the same calls on every rank."
            )
        self._saves += 1
        by_outline: dict[int, list[int]] = {}
        for rank, summary in enumerate(summaries):
            by_outline.setdefault(summary.outline_id, []).append(rank)
        ranks, firsts = list(by_outline.values()), {alike[0] for alike in by_outline.values()}
        structure = [(summary.outline_id, summary.parts_id) for summary in summaries]
        # Until this save is planned, some ranks may have heard of the new structure and others not.
        is_new, self._structure = structure != self._structure and len(summaries) > 1, None
        values = {summary.values_id for summary in summaries}
        may_differ = len(summaries) > 1 and (len(ranks) > 1 or len(values) > 1 or None in values)
        details = yield [
            Question(
                rank in firsts, own.parts_id not in (None, self._parts.get(rank, (None,))[0]), may_differ and not is_new
            )
            for rank, own in enumerate(summaries)
        ]
        outlines = [own.outline for own in details if own.outline is not None]
        self._parts.update(
            (rank, (summaries[rank].parts_id, own.parts)) for rank, own in enumerate(details) if own.parts
        )
        parts = [self._parts[rank][1] if own.parts_id is not None else {} for rank, own in enumerate(summaries)]
        if is_new:
            details = yield [Question(wants_hashes=True, shared=own) for own in shared_records(outlines, ranks, parts)]
        hashes = {rank: own.hashes for rank, own in enumerate(details)} if is_new or may_differ else {}
        merged = merge(folder.name, [Alike(*pair, hashes) for pair in zip(outlines, ranks, strict=True)], parts)
        if (assigned_for := (merged.tensors, ranks, [own.parts_id for own in summaries])) != self._assigned_for:
            tensors, shares = assign(folder.name, merged.tensors, ranks, parts)
            self._assigned = [Assigned(self._saves, share) for share in shares]
            self.packed_tensors, self.paths = packed(tensors), [tensor.record.path for tensor in tensors]
            self._assigned_for = assigned_for
        self.tree, self._structure = merged.tree, structure
        yield self._answers(folder, dedup_source, summaries, merged)

    def _answers(
        self, folder: Place, dedup_source: DedupSource | None, summaries: list[Summary], merged: Merged
    ) -> list[Answer]:
        earlier, reconnects = self._earlier_saves(dedup_source), any(summary.is_cut_off for summary in summaries)
        common = Answer(secrets.token_hex(6), self._saves, earlier, _state_size(merged, summaries), reconnects)
        self._remember(folder, common.save_id)
        answers = [
            common if summary.assignment == own.number else common._replace(assigned=own)
            for summary, own in zip(summaries, self._assigned, strict=True)
        ]
        for rank, variants in merged.variants.items():
            answers[rank] = answers[rank]._replace(variants=variants)
        return answers

    def _earlier_saves(self, dedup_source: DedupSource | None) -> list[tuple[str, str]]:
        """An index is read only for a run's first save. The later ones follow saves that may still be pending."""
        folders = dedup_source.earlier if dedup_source else ()
        known = [(folder.basename, found) for folder in folders if (found := self._save_ids.get(folder.identity))]
        if not known or folders[0].basename != known[0][0]:
            for folder in folders:
                with suppress(OSError, CheckpointError):
                    if (save_id := committed_save(folder)) is not None:
                        self._remember(folder, save_id)
                        return [(folder.basename, save_id), *known]
        return known

    def _remember(self, folder: Place, save_id: str) -> None:
        self._save_ids = dict([*self._save_ids.items(), (folder.identity, save_id)][-_EARLIER_SAVES_KEPT:])


def _state_size(merged: Merged, summaries: list[Summary]) -> tuple[int, int]:
    """The merged tree lacks the per-rank values, so one rank may hold more than that."""
    of_tree = len(merged.tensors), sum(whole.record.nbytes for whole in merged.tensors)
    counts, sizes = zip(of_tree, *(summary.held for summary in summaries), strict=True)
    return max(counts), max(sizes)
