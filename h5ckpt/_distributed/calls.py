"""Sharded saves and loads in one call, with or without a process group, and each rank's part in planning a save."""

import functools
import json
import os
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from itertools import chain
from typing import Any

import torch
from typing_extensions import Unpack

from h5ckpt._distributed.coordinator import Answer, Assigned, Coordinator, Details, Question, Share, Summary
from h5ckpt._distributed.merging import chunk_node, rank_file_mark
from h5ckpt._distributed.outlines import LocalState, Outline, ShardEncoder, leaf_hashes, taken_apart
from h5ckpt._format.blocks import checksum
from h5ckpt._format.nodes import Node, datasets_in, dict_node, type_of
from h5ckpt._format.renaming import Rename
from h5ckpt._format.shards import INDEX_NAME, rank_file_name
from h5ckpt._format.spec import owner_of
from h5ckpt._ranks import Agreement, Group, Ranks, ranks_of
from h5ckpt._restore.into import LoadOptions
from h5ckpt._restore.report import IncompatibleKeys
from h5ckpt._runtime import signals
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._save.api import Saver, engine_of
from h5ckpt._save.engine import Engine, EngineRanks
from h5ckpt._save.options import SaveKeywords, SaveOptions, StorageRules
from h5ckpt._save.planning import SaveRequest, SaverResources, refuse_torch_compatible
from h5ckpt._save.queue import SaveResult
from h5ckpt._storage import PathLike, StorageOptions, locate_place
from h5ckpt._storage.locations import Place
from h5ckpt._tensors.payloads import digests
from h5ckpt._write.commits import ShardIndex, WriteIndex
from h5ckpt._write.plan import DedupSource, FilePlan, Output, SavePlan


def save(
    state: Any,
    directory: PathLike,
    *,
    group: Group = None,
    saver: Saver | None = None,
    storage_options: StorageOptions = None,
    **options: Unpack[SaveKeywords],
) -> SaveResult:
    """Save a state that is sharded or replicated over the ranks as one folder. Every rank must call this.

    Each rank gets back what it saved, and what is equal on several ranks is written once.
    A checkpoint already in the folder stays whole until the new one is committed.

    Args:
        state: An `AppState`, or any tree that `h5ckpt.save` takes, with DTensors and `PerRank` anywhere in it.
        directory: A folder that all ranks share, or an fsspec URI.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
        saver: Whose settings and staging memory to use. By default, the shared one.
        options: The keywords of `h5ckpt.save`.
    """
    engine, folder = engine_of(saver), locate_place(directory, storage_options)
    return engine.submit(sharded_request(state, folder, SaveOptions.of(options), engine, group), blocking=True).result()


def async_save(
    state: Any,
    directory: PathLike,
    *,
    group: Group = None,
    saver: Saver | None = None,
    storage_options: StorageOptions = None,
    **options: Unpack[SaveKeywords],
) -> Future[SaveResult]:
    """Like `save`, but return once this rank's share is captured. The future resolves when the index is committed."""
    engine, folder = engine_of(saver), locate_place(directory, storage_options)
    return engine.submit(sharded_request(state, folder, SaveOptions.of(options), engine, group))


def load(
    state: Any,
    directory: PathLike,
    *,
    key: str | None = None,
    strict: bool = True,
    skip_per_rank: bool = False,
    read_once: bool | None = None,
    rename: Rename = None,
    ignore: str | Iterable[str] = (),
    device: str | int | torch.device | None = None,
    group: Group = None,
    verify: bool = True,
    allow_pickle: bool = False,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> IncompatibleKeys:
    """Fill `state` in place, each rank reading only its own shards, on any number of ranks. Every rank must call this.

    Works as `h5ckpt.load_into` does, and a failure on one rank raises on all.

    Args:
        skip_per_rank: If the number of ranks has changed, leave `PerRank` values and `RNGState` as they are
            rather than raise.
        read_once: Have bytes that several ranks need read by one of them, and sent to the others. By default, yes for
            object stores and no for file systems.
        group: The ranks that take part. By default all, or this process alone if there is no process group.
    """
    place, ranks = locate_place(directory, storage_options), ranks_of(group)
    options = LoadOptions(key, strict, rename, ignore, device, allow_pickle, progress, ranks, skip_per_rank, read_once)
    return options.fill(state, place, verify)


# Plans a sharded save. Each rank learns its share in the call, and so stages only that.


def sharded_request(
    state: Any,
    folder: Place,
    options: SaveOptions,
    engine: Engine,
    group: Group = None,
    dedup_source: DedupSource | None = None,
    is_folder_shared: bool = True,
) -> SaveRequest:
    refuse_torch_compatible(folder.name, options)
    ranks = engine.ranks(group)
    planner = _planners.get(ranks) or _planners.setdefault(ranks, ShardPlanner())
    agreement = Agreement(folder.name) if ranks.in_planning.size > 1 else None
    plan = functools.partial(planner.plan, ranks, is_folder_shared)
    return SaveRequest(state, folder, options, dedup_source, plan, ranks.in_planning, agreement, members=[INDEX_NAME])


class _OwnTree:
    """One rank's tree in one save, and what rank 0 may ask about it."""

    def __init__(self, plan: FilePlan, local: LocalState, rank: int) -> None:
        self._rank = rank
        self._plan, self._local, records = plan, local, plan.spec.records
        owners = (owner_of(records, index) for index in range(len(records) if local.parts else 0))
        self._sharded = frozenset(index for index, owner in enumerate(owners) if owner in local.parts)
        structure, self.leaves = taken_apart(plan.spec.tree, self._sharded)
        with_records: list[Node] = [leaf if type(leaf) is dict and datasets_in(leaf) else None for leaf in self.leaves]
        # The records of the tree itself, without those of parts and of per-rank values.
        self._named = {index: records[index] for index in datasets_in(with_records)}
        # Ranks are alike even though each has a GPU of its own.
        alike = [(own.dtype, own.shape, own.link, (own.device or "").partition(":")[0]) for own in self._named.values()]
        per_rank = [number for number, leaf in enumerate(self.leaves) if local.values and type_of(leaf) == "per_rank"]
        self.outline_id = _id_of(structure, with_records, per_rank, alike, sorted(self._sharded))
        self.parts_id = _id_of(local.parts) if local.parts else None
        self._digests: dict[int, int] = {}

    def take_digests(self, shared: frozenset[int]) -> None:
        records, payloads = self._plan.spec.records, self._plan.payloads
        owners = {index: owner_of(records, index) for index in shared - self._digests.keys()}
        found = digests(payloads, {owner: records[owner].nbytes for owner in sorted(set(owners.values()))})
        self._digests.update((index, found[owner]) for index, owner in owners.items())

    def values_id(self) -> int | None:
        parts = (part.record for own in self._local.parts.values() for part in own)
        if not self._digests.keys().isdisjoint(parts):
            return None
        return _id_of(self._plan.spec.tree, sorted(self._digests.items()))

    def details(self, question: Question) -> Details:
        outline, parts = None, self._local.parts if question.wants_parts else None
        if question.wants_outline:
            outline = Outline(self._plan.spec.tree, self._named, self._sharded, self._local.roles())
        return Details(outline, parts, self._hashes() if question.wants_hashes else b"")

    def _hashes(self) -> bytes:
        contents = {}
        for index, record in self._named.items():
            owner = index if record.link is None else record.link
            # A part without a digest is one that no other rank holds.
            found = [self._digests.get(part.record) for part in self._local.parts.get(owner, ())]
            # So is a whole tensor, but merging by name may yet put it beside another rank's, which it must not equal.
            whole = self._digests.get(owner, f"only on rank {self._rank}")
            contents[index] = record.dtype, record.shape, found if index in self._sharded else whole
        return leaf_hashes(self.leaves, contents)


def _id_of(*values: object) -> int:
    return checksum(json.dumps(values).encode())


class ShardPlanner:
    """Plans the saves of one saver on one process group."""

    def __init__(self) -> None:
        self._coordinator = Coordinator()  # used on rank 0 only
        self._assigned: Assigned | None = None
        # The records that other ranks hold too, and the ids of the structure in which they had those numbers.
        self._shared: tuple[frozenset[int], object] = frozenset(), None

    @collector_paused
    def plan(
        self, lanes: EngineRanks, is_folder_shared: bool, request: SaveRequest, resources: SaverResources
    ) -> SavePlan:
        folder, options, local, rules = request.location, request.options, LocalState(), StorageRules(request.options)
        assert isinstance(folder, Place)
        ranks = lanes.in_planning
        with ranks.failing_together():
            whole = signals.interruptibly(
                lambda: resources.encoder.plan(
                    request.state, folder.name, options, lambda *args, **more: ShardEncoder(local, *args, **more), rules
                )
            )
            tree = _OwnTree(whole, local, ranks.rank)
            summary = self._summary(folder, tree, whole, lanes.in_background.is_closed)
        with ranks.exclusively():
            answer = self._exchange(ranks, folder, request.dedup_source, summary, tree)
            assigned = self._assigned = answer.assigned or self._assigned
            if answer.reconnects:
                lanes.reconnect_background()
            coordinator, spec, index = self._coordinator, whole.spec, None
            if ranks.rank == 0:
                merged = coordinator.tree, coordinator.packed_tensors
                index = ShardIndex(*merged, spec.metadata, spec.checksums, run=request.run)
            commit = WriteIndex(
                folder, answer.save_id, ranks.rank, ranks.size, index, ranks.timeout_seconds, is_folder_shared
            )
            if request.agreement is not None:
                request.agreement.begin(lanes.in_background, answer.number, commit)
        if ranks.rank == 0:
            rules.warn_unmatched(folder.name, chain(coordinator.paths, (record.path for record in spec.records)))
        assert assigned is not None
        variants = {name: tree.leaves[number] for name, number in answer.variants.items()}
        own = whole.select(_tree_of_rank(whole, assigned.share, {**local.values, **variants}))
        own.spec.metadata = rank_file_mark(answer.save_id, ranks.rank)
        if request.run is not None:
            own.note_nonfinite()
        if (dedup_source := request.dedup_source) is not None:
            earlier = (
                dedup_source.folder.child(name).child(rank_file_name(found, ranks.rank))
                for name, found in answer.earlier
            )
            own.dedup_source = dedup_source._replace(earlier=tuple(earlier), relative_dir="../")
        return SavePlan(
            folder,
            Output(folder.child(rank_file_name(answer.save_id, ranks.rank)), own),
            resources.mode(options, request.is_new),
            resources.tuning,
            (commit,),
            replaces=None if ranks.rank else folder.child(INDEX_NAME),
            state_size=answer.state_size,
        )

    def _summary(self, folder: Place, tree: _OwnTree, whole: FilePlan, is_cut_off: bool) -> Summary:
        shared, structure = self._shared
        if structure == (tree.outline_id, tree.parts_id):
            tree.take_digests(shared)
        name, assignment = os.path.basename(folder.name.rstrip("/")), self._assigned and self._assigned.number
        return Summary(name, tree.outline_id, tree.parts_id, tree.values_id(), assignment, whole.size, is_cut_off)

    def _exchange(
        self, ranks: Ranks, folder: Place, dedup_source: DedupSource | None, summary: Summary, tree: _OwnTree
    ) -> Answer:
        """One round of messages while all ranks' trees are equal, two if not, and three for a new structure."""
        rounds: list[Any] = []

        def details(question: Question) -> Details:
            if question.shared is not None:
                self._shared = question.shared, (tree.outline_id, tree.parts_id)
                tree.take_digests(question.shared)
            return tree.details(question)

        def next_round(said: list[Any]) -> list[Any]:
            if not rounds:
                rounds.append(self._coordinator.rounds(folder, dedup_source, said))
            replies = rounds[0].send(said if isinstance(said[0], Details) else None)
            while isinstance(replies[0], Question) and set(replies[1:]) <= {Question()}:
                replies = rounds[0].send([details(replies[0])])
            return replies

        prefix = f"{folder.name} was not saved. "
        reply = ranks.reduce_scatter(lambda: summary, next_round, prefix)
        while isinstance(reply, Question):
            reply = ranks.reduce_scatter(functools.partial(details, reply), next_round, prefix)
        return reply


_planners: "weakref.WeakKeyDictionary[EngineRanks, ShardPlanner]" = weakref.WeakKeyDictionary()


def _tree_of_rank(whole: FilePlan, share: Share, values: dict[str, Node]) -> Node:
    chunks = dict_node({key: chunk_node(whole.spec.records[index], index) for key, index in share.items()})
    return dict_node({"tensors": chunks, "values": dict_node(values)})
