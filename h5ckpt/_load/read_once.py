"""Fills tensors on several ranks so that the job reads each byte once.

Rank 0 learns which blocks every rank wants, and forms a *team* of the ranks that want the same ones. In each round,
every member reads a share into a bucket. Once all ranks have agreed that these reads succeeded, the members send each
other their shares, and meanwhile read those of the next round. If some members have a local copy of the file, only
they read.
"""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from h5ckpt._format.blocks import View, box_slices
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._ranks import Ranks
from h5ckpt._read.sharded import ChunkedStore
from h5ckpt._runtime.memory import padded, page_aligned
from h5ckpt._runtime.threads import Advance, batches, run_parallel
from h5ckpt._storage.locations import Location
from h5ckpt._storage.records import Piece, RecordStore
from h5ckpt._storage.sources import PartOfSource
from h5ckpt._tensors.raw import slabs
from h5ckpt._tensors.reading import Fill, read_into

BUCKET_BYTES = 64 << 20  # what a rank takes in during one round; it has two buckets
# In a larger team, a share would be less than a block, and a few ranks would send to all the others.
MOST_TEAM_RANKS = 64
_REQUEST_BYTES = 2 << 20


class _Blocks(NamedTuple):
    """Whole blocks of a record."""

    key: bytes  # equal on all ranks for the same record
    start: int
    stop: int


class _Wishes(NamedTuple):
    """What one rank wants."""

    spans: list[_Blocks]
    in_local_copies: set[bytes]  # the keys of those that it need not fetch


class _Team(NamedTuple):
    ranks: tuple[int, ...]
    readers: tuple[int, ...]
    spans: list[_Blocks]


class _Share(NamedTuple):
    """What one member reads for its team in one round."""

    reader: int
    team: tuple[int, ...]
    spans: list[_Blocks]


def reads_once(ranks: Ranks, choice: bool | None, location: Location) -> bool:
    """Every rank gets the same answer."""

    def vote() -> bool:
        if not isinstance(choice, bool | None):
            raise TypeError(f"read_once must be True, False or None, not {choice!r}")
        return location.prefers_one_reader() if choice is None else choice

    return ranks.size > 1 and any(ranks.all(vote))


def read_together(ranks: Ranks, fills: Sequence[Fill], advance: Advance) -> None:
    """Like `read_into`, but every rank calls it, with its own fills. A failure on one raises on all."""
    reading = _SharedReading(ranks, advance)
    teams, rounds = ranks.reduce_scatter(lambda: reading.wishes(fills), _form_teams)
    ranks.all(lambda: reading.start(teams, rounds))
    for number in range(rounds):
        ranks.all(lambda: reading.run_round(number))  # noqa: B023


def _form_teams(wishes: list[_Wishes]) -> list[tuple[list[_Team], int]]:
    """Return each rank's teams, in an order that all share, and the number of rounds."""
    wanters: dict[bytes, dict[tuple[int, int], list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, (spans, _) in enumerate(wishes):
        for key, start, stop in spans:
            wanters[key][start, stop].append(rank)
    spans_of: dict[tuple[tuple[int, ...], tuple[int, ...]], list[_Blocks]] = defaultdict(list)
    for key, by_range in wanters.items():
        for start, stop, ranks in _overlaps(by_range):
            count = -(-len(ranks) // MOST_TEAM_RANKS)
            for number in range(count):
                team = ranks[number * len(ranks) // count : (number + 1) * len(ranks) // count]
                readers = [rank for rank in team if key in wishes[rank].in_local_copies] or team
                spans_of[tuple(team), tuple(readers)].append(_Blocks(key, start, stop))
    teams: list[list[_Team]] = [[] for _ in wishes]
    taken_in: Counter[int] = Counter()
    for (members, sharers), spans in spans_of.items():
        nbytes = _bytes_of(spans) if len(members) > 1 else 0
        for rank in members:
            teams[rank].append(_Team(members, sharers, spans))
            taken_in[rank] += nbytes
    rounds = -(-max(taken_in.values(), default=0) // BUCKET_BYTES)
    return [(own, rounds) for own in teams]


def _overlaps(ranks_by_range: dict[tuple[int, int], list[int]]) -> Iterator[tuple[int, int, list[int]]]:
    """Cut ranges at each other's ends, and yield the ranks that want each part."""
    waiting, covering = sorted(ranks_by_range, reverse=True), list[tuple[int, int]]()
    for start, stop in itertools.pairwise(sorted(set(itertools.chain(*ranks_by_range)))):
        covering = [found for found in covering if found[1] > start]
        while waiting and waiting[-1][0] <= start:
            covering.append(waiting.pop())
        if covering:
            yield start, stop, sorted({rank for found in covering for rank in ranks_by_range[found]})


def _bytes_of(spans: Iterable[_Blocks]) -> int:
    return sum(span.stop - span.start for span in spans)


class _SharedReading:
    """One rank's side of `read_together`."""

    def __init__(self, ranks: Ranks, advance: Advance) -> None:
        self._ranks, self._advance = ranks, advance
        self._fills: dict[bytes, list[Fill]] = defaultdict(list)
        self._empty: list[Fill] = []
        self._rounds: list[list[_Share]] = []
        self._buckets: list[memoryview] = []

    def wishes(self, fills: Sequence[Fill]) -> _Wishes:
        self._empty = [fill for fill in fills if not fill.target.numel()]
        in_files = _in_files([fill for fill in fills if fill.target.numel()])
        wanted = _Wishes([], set())
        for fill in sorted(in_files, key=lambda fill: (fill.store.name, fill.record)):  # so neighbours share a request
            record, key = fill.store.records[fill.record], _key_of(fill.store, fill.store.owner(fill.record))
            first, stop = (element * ITEMSIZE[record.dtype] for element in _reach_of(fill))
            blocks = record.grid.covering(first, stop)
            wanted.spans.append(_Blocks(key, record.grid.span(blocks[0])[0], record.grid.span(blocks[-1])[1]))
            if fill.store.is_local_copy:
                wanted.in_local_copies.add(key)
            self._fills[key].append(fill)
        return wanted

    def start(self, teams: list[_Team], rounds: int) -> None:
        self._rounds = [[] for _ in range(rounds)]
        for ranks, readers, spans in (team for team in teams if len(team.ranks) > 1):
            for slot, share in self._split(spans, rounds * len(readers)).items():
                self._rounds[slot // len(readers)].append(_Share(readers[slot % len(readers)], ranks, share))
        alone = [span for team in teams if len(team.ranks) == 1 for span in team.spans]
        read_into([*self._empty, *(fill for span in alone for fill in self._clipped(span))], self._advance)
        if nbytes := max((sum(map(_room_for, shares)) for shares in self._rounds), default=0):
            self._buckets = [page_aligned(nbytes) for _ in range(min(rounds, 2))]
        self._read_shares(0)

    def _split(self, spans: list[_Blocks], count: int) -> dict[int, list[_Blocks]]:
        """Cut spans at the edges of blocks into at most `count` shares of about the same size."""
        total, done, shares = _bytes_of(spans), 0, defaultdict(list)
        for key, start, stop in spans:
            store, index, *_ = self._fills[key][0]
            grid = store.records[index].grid
            while start < stop:
                slot = done * count // total
                room = -(-(slot + 1) * total // count) - done
                end = grid.span(grid.number_at(min(stop, start + room) - 1))[1]
                shares[slot].append(_Blocks(key, start, end))
                start, done = end, done + end - start
        return shares

    def _laid_out(self, number: int) -> Iterator[tuple[_Share, memoryview]]:
        offset = 0
        if number < len(self._rounds):
            for share in self._rounds[number]:
                yield share, self._buckets[number % 2][offset : (offset := offset + _room_for(share))]

    def _read_shares(self, number: int) -> None:
        pieces: dict[RecordStore, list[tuple[int, Piece]]] = defaultdict(list)
        for share, room in self._laid_out(number):
            if share.reader == self._ranks.rank:
                for (key, first, last), out in _placed(share, room):
                    store, index, *_ = self._fills[key][0]
                    for start, stop in store.records[index].grid.cut(first, last, _REQUEST_BYTES):
                        pieces[store].append((stop - start, Piece(index, start, out[start - first : stop - first])))
        jobs = [(store, batch) for store, sized in pieces.items() for batch in batches(sized, _REQUEST_BYTES)]
        run_parallel(lambda job: job[0].read(job[1]), jobs, max((store.threads for store in pieces), default=1))
        for store in pieces:
            store.confirm()

    def run_round(self, number: int) -> None:
        shares = list(self._laid_out(number))
        with self._ranks.broadcasting([(share.reader, share.team, room) for share, room in shares]):
            self._read_shares(number + 1)
        fills = []
        for share, room in shares:
            for span, raw in _placed(share, room):
                received = _Received(self._fills[span.key][0].store, span.start, raw)
                fills += [fill._replace(store=received) for fill in self._clipped(span)]
        read_into(fills, self._advance)

    def _clipped(self, span: _Blocks) -> Iterator[Fill]:
        for fill in self._fills[span.key]:
            itemsize = ITEMSIZE[fill.store.records[fill.record].dtype]
            yield from _clip(fill, span.start // itemsize, span.stop // itemsize)


def _room_for(share: _Share) -> int:
    return sum(padded(span.stop - span.start) for span in share.spans)


def _placed(share: _Share, room: memoryview) -> Iterator[tuple[_Blocks, memoryview]]:
    for span in share.spans:
        yield span, room[: span.stop - span.start]
        room = room[padded(span.stop - span.start) :]


class _Received(RecordStore):
    """Some verified bytes of one record of another store."""

    def __init__(self, store: RecordStore, start: int, raw: memoryview) -> None:
        self.name, self.records, self._start, self._raw = store.name, store.records, start, raw

    def read(self, pieces: Sequence[Piece]) -> None:
        for _, start, out in pieces:
            np.copyto(np.frombuffer(out, np.uint8), np.frombuffer(self._raw, np.uint8, len(out), start - self._start))


def _key_of(store: RecordStore, index: int) -> bytes:
    """Checksums count where there are any, as ranks may have opened different files, or copies of one."""
    record, identity = store.records[index], store.fingerprint(index)
    if identity is None:
        extent = next(store.extents(index), None)
        if extent is None or isinstance(extent.source, PartOfSource):  # nothing names these bytes, so none shares them
            return os.urandom(16)
        identity = extent.source.name, extent.source.size, extent.offset
    return xxhash.xxh3_128_digest(ascii((identity, index, record.dtype, record.shape, record.block)).encode())


def _in_files(fills: list[Fill]) -> list[Fill]:
    """Turn fills from the whole tensors of a sharded checkpoint into fills from its files, which have the blocks."""
    found = [[fill] for fill in fills]

    def resolve(number: int) -> None:
        store, index, target, first, _ = fills[number]
        assert isinstance(store, ChunkedStore)
        corner = tuple(map(int, np.unravel_index(first, store.records[index].shape)))
        found[number] = [
            Fill(part, record, target.detach()[box_slices(within, view.sizes)], view.first, _strides_of(view))
            for within, part, record, view in store.in_chunks(index, corner, tuple(target.shape))
        ]

    chunked = [number for number, fill in enumerate(fills) if isinstance(fill.store, ChunkedStore)]
    # The chunks of a whole tensor may lie in many files, which one thread would open one after another.
    parts = {
        (store, chunk.rank)
        for store, index, target, *_ in fills
        if isinstance(store, ChunkedStore) and target.shape == store.records[index].shape
        for chunk in store.chunks(index)
    }
    threads = fills[0].store.threads if fills else 1
    run_parallel(lambda part: part[0].part(part[1]), parts, threads)
    run_parallel(resolve, chunked, threads)
    return list(itertools.chain(*found))


def _strides_of(view: View) -> tuple[int, ...] | None:
    return None if view.is_run else view.strides


def _reach_of(fill: Fill) -> tuple[int, int]:
    """Return the first of the record's elements that a fill takes, and the one after the last."""
    shape = tuple(fill.target.shape)
    count = fill.target.numel() if fill.strides is None else View(fill.first, shape, fill.strides).reach
    return fill.first, fill.first + count


def _clip(fill: Fill, start: int, stop: int) -> Iterator[Fill]:
    """Return the parts of a fill that take the record's elements `[start, stop)`."""
    (low, high), target = _reach_of(fill), fill.target.detach()
    if start <= low and high <= stop:
        yield fill
    elif high <= start or stop <= low:
        return
    elif fill.strides is None:
        first = max(start, low)
        for slab in slabs(target, first - low, min(stop, high) - low):
            yield fill._replace(target=slab, first=first)
            first += slab.numel()
    else:
        axis = max(range(target.dim()), key=lambda axis: fill.strides[axis] * (target.shape[axis] > 1))  # type: ignore[index]
        front, back = target.tensor_split(2, axis)
        yield from _clip(fill._replace(target=front), start, stop)
        yield from _clip(fill._replace(target=back, first=low + front.shape[axis] * fill.strides[axis]), start, stop)
