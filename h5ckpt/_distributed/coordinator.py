"""Rank 0's part in planning a sharded save: it merges the ranks' trees, and tells each rank its share."""

import pickle
import secrets
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from h5ckpt._distributed.assigning import Share, assign
from h5ckpt._distributed.encoding import Part
from h5ckpt._distributed.merging import Merged, Outline, differing_values, is_running_statistic, merge
from h5ckpt._errors import CheckpointError, listed, warn
from h5ckpt._format.spec import Spec
from h5ckpt._io.locations import Place
from h5ckpt._save.sampling import Samples
from h5ckpt._write.plan import Basis
from h5ckpt._write.shard_commit import committed_save
from h5ckpt._write.shard_index import ShardIndex, packed

_EARLIER_SAVES_KEPT = 8


class Summary(NamedTuple):
    """What each rank says at every save. The ids are checksums."""

    folder: str
    outline_id: int  # of its tree, but for plain values
    parts_id: int | None  # None if it holds no part of a sharded tensor
    values_id: int
    samples: bytes  # pickled, so that the many equal ones are told at a glance
    assignment: int | None  # the number of the one that it has its share of
    held: tuple[int, int] = (0, 0)  # its count of tensors and of bytes


class Question(NamedTuple):
    """What more rank 0 needs of a rank."""

    wants_outline: bool
    wants_parts: bool


class Details(NamedTuple):
    outline: Outline | None
    parts: dict[int, list[Part]] | None


class Assigned(NamedTuple):
    number: int
    share: Share
    unsampled: frozenset[int]  # its records that are known to differ


class Answer(NamedTuple):
    save_id: str
    earlier: list[tuple[str, str]]  # in an incremental run, the folder and the id of the latest steps
    state_size: tuple[int, int]  # the count of tensors and of bytes, by which all ranks choose their worker
    assigned: Assigned | None  # None if the rank's last one still holds


class Coordinator:
    """Lasts as long as its saver and its process group."""

    def __init__(self) -> None:
        self._saves = 0
        self._parts: dict[int, tuple[int | None, dict[int, list[Part]]]] = {}  # by rank, each with its id
        self._structure: object = None  # all that the assignment depends on
        self._assigned: list[Assigned] = []
        self._packed_tensors = b""
        self.paths: list[str] = []  # of the whole tensors
        self._differing: set[str] = set()
        self._save_ids: dict[Hashable, str] = {}  # by folder

    def questions(self, folder: Place, summaries: list[Summary]) -> list[Question] | None:
        """Give None if rank 0 knows enough, as it does while all ranks' trees are equal and none has changed."""
        if len(names := dict.fromkeys(summary.folder for summary in summaries)) > 1:
            raise CheckpointError(
                f"{folder.name} was not saved: the ranks are in different saves, to {listed(list(names), 4)}. "
                "Make the same calls on every rank."
            )
        self._saves += 1
        firsts = {summary.outline_id: rank for rank, summary in reversed(list(enumerate(summaries)))}
        # To name the plain values that differ, one such rank is asked at each save, in turn.
        odd = [
            rank for rank, own in enumerate(summaries) if own.values_id != summaries[firsts[own.outline_id]].values_id
        ]
        wanted = {*firsts.values(), *odd[(self._saves - 1) % max(1, len(odd)) :][:1]}
        questions = [
            Question(rank in wanted, summary.parts_id not in (None, self._parts.get(rank, (None,))[0]))
            for rank, summary in enumerate(summaries)
        ]
        return questions if any(map(any, questions[1:])) else None

    def answers(
        self, folder: Place, basis: Basis | None, summaries: list[Summary], details: list[Details]
    ) -> tuple[list[Answer], Merged]:
        """`details` may stop after those of rank 0."""
        for rank, (_, parts) in enumerate(details):
            if parts is not None:
                self._parts[rank] = summaries[rank].parts_id, parts
        by_outline: dict[int, list[int]] = {}
        for rank, summary in enumerate(summaries):
            by_outline.setdefault(summary.outline_id, []).append(rank)
        ranks = list(by_outline.values())
        outlines = {rank: outline for rank, (outline, _) in enumerate(details) if outline is not None}
        merged = merge(folder.name, [outlines[alike[0]] for alike in ranks], ranks)
        differing = [*merged.differing, *_differing_tensors(merged, ranks, summaries)]
        for rank, outline in outlines.items():
            if (first := by_outline[summaries[rank].outline_id][0]) != rank:
                differing += differing_values(folder.name, outlines[first], outline)
        self._note_differing(folder, differing)
        self._assign(folder, merged, ranks, summaries)
        unchanged = Answer(secrets.token_hex(6), self._earlier_saves(basis), _state_size(merged, summaries), None)
        self._remember(folder, unchanged.save_id)
        return [
            unchanged if summary.assignment == own.number else unchanged._replace(assigned=own)
            for summary, own in zip(summaries, self._assigned, strict=True)
        ], merged

    def index(self, merged: Merged, own: Spec) -> ShardIndex:
        return ShardIndex(merged.tree, self._packed_tensors, own.metadata, own.checksums)

    def _note_differing(self, folder: Place, paths: list[str]) -> None:
        if news := [path for path in dict.fromkeys(paths) if path not in self._differing]:
            self._differing.update(news)
            # A norm layer's statistics always differ, and DDP takes rank 0's anyway.
            if news := [path for path in news if not is_running_statistic(path)]:
                warn(
                    f"{folder.name}: {listed(news)} differs between ranks, and only the first rank's is saved, for all "
                    "of them. To keep each rank's own, put it in the state, wrapped in h5ckpt.distributed.PerRank."
                )

    def _assign(self, folder: Place, merged: Merged, ranks: list[list[int]], summaries: list[Summary]) -> None:
        wholes = merged.tensors
        differing = {whole.sources for whole in wholes if whole.name in self._differing}
        structure = wholes, ranks, [summary.parts_id for summary in summaries], differing
        if structure == self._structure:
            return
        parts = [self._parts[rank][1] if own.parts_id is not None else {} for rank, own in enumerate(summaries)]
        numbers = {number for number, whole in enumerate(wholes) if whole.sources in differing}
        tensors, shares = assign(folder.name, wholes, ranks, parts, numbers)
        unsampled = {}
        for number, alike in enumerate(ranks):
            records = frozenset(record for sources in differing for outline, record in sources if outline == number)
            unsampled.update(dict.fromkeys(alike, records))
        self._assigned = [Assigned(self._saves, share, unsampled[rank]) for rank, share in enumerate(shares)]
        self._packed_tensors, self.paths = packed(tensors), [tensor.record.path for tensor in tensors]
        self._structure = structure

    def _earlier_saves(self, basis: Basis | None) -> list[tuple[str, str]]:
        """An index is read only for a run's first save. The later ones follow saves that may still be pending."""
        folders = basis.earlier if basis else ()
        known = [(folder.basename, found) for folder in folders if (found := self._save_ids.get(folder.identity))]
        for folder in folders if not known or folders[0].basename != known[0][0] else ():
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


def _differing_tensors(merged: Merged, ranks: list[list[int]], summaries: list[Summary]) -> list[str]:
    distinct = [{summaries[rank].samples for rank in alike} for alike in ranks]
    if sum(map(len, distinct)) == 1:
        return []
    samples: list[list[Samples]] = [list(map(pickle.loads, found)) for found in distinct]
    differing = []
    for whole in merged.tensors:
        seen = {own[record] for outline, record in whole.sources for own in samples[outline] if record in own}
        if len(seen) > len({age for age, _ in seen}):
            differing.append(whole.name)
    return differing
