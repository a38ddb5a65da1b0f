"""Plans a sharded save. Each rank learns its share in the call, and so stages only that."""

import dataclasses
import functools
import json
import os
import pickle
import weakref
from typing import Any

from h5ckpt._distributed.assigning import Share
from h5ckpt._distributed.coordinator import Answer, Assigned, Coordinator, Details, Question, Summary
from h5ckpt._distributed.encoding import LocalState, Part, ShardEncoder
from h5ckpt._distributed.index import rank_file_mark
from h5ckpt._distributed.merging import Outline, skeleton
from h5ckpt._format.blocks import checksum
from h5ckpt._format.nodes import Node, datasets_in, dict_node
from h5ckpt._format.records import Record
from h5ckpt._format.shards import INDEX_NAME, rank_file_name
from h5ckpt._io.locations import Place
from h5ckpt._ranks import Group, Ranks
from h5ckpt._runtime import signals
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._save.engine import Engine
from h5ckpt._save.formats import refuse_torch_compatible
from h5ckpt._save.options import SaveOptions, StorageRules
from h5ckpt._save.requests import SaveRequest, SaverResources
from h5ckpt._save.sampling import PendingSamples
from h5ckpt._write.plan import Basis, Plan
from h5ckpt._write.saves import Output, SavePlan
from h5ckpt._write.shard_commit import WriteIndex
from h5ckpt._write.shard_index import ShardIndex


def sharded_request(
    state: Any,
    folder: Place,
    options: SaveOptions,
    engine: Engine,
    group: Group = None,
    basis: Basis | None = None,
    is_folder_shared: bool = True,
) -> SaveRequest:
    refuse_torch_compatible(folder.name, options)
    _, in_planning, in_background = engine.ranks(group)
    planner = _planners.get(in_planning) or _planners.setdefault(in_planning, ShardPlanner())
    plan = functools.partial(planner.plan, in_planning, is_folder_shared)
    return SaveRequest(state, folder, options, basis, plan, in_background, members=[INDEX_NAME])


@dataclasses.dataclass
class _Structure:
    """What one rank's saves have in common while only values change."""

    records: list[Record]
    skeleton: str
    parts: dict[int, list[Part]]

    def work_out(self, tree: Node) -> None:
        records, parts = self.records, self.parts
        # The records of the tree itself, without those of parts and of per-rank values.
        self.named = {index: records[index] for index in sorted(datasets_in(tree))}
        self.sharded = frozenset(index for index, own in self.named.items() if index in parts or own.link in parts)
        # The records that hold their bytes. One may be a per-rank value, to which the tree has a tie.
        self.owners = sorted(
            {index if own.link is None else own.link for index, own in self.named.items() if own.nbytes}
        )
        # Ranks are alike even though each has a GPU of its own.
        alike = [
            (index, own.path, own.dtype, own.shape, own.link, (own.device or "").partition(":")[0])
            for index, own in self.named.items()
        ]
        self.outline_id = checksum(repr((self.skeleton, alike, sorted(self.sharded))).encode())
        self.parts_id = checksum(repr(parts).encode()) if parts else None


class ShardPlanner:
    """Plans the saves of one saver on one process group."""

    def __init__(self) -> None:
        self._coordinator = Coordinator()  # used on rank 0 only
        self._structure: _Structure | None = None
        self._assigned: Assigned | None = None
        self._samples: PendingSamples | None = None

    @collector_paused
    def plan(self, ranks: Ranks, is_folder_shared: bool, request: SaveRequest, resources: SaverResources) -> SavePlan:
        folder, options, local, rules = request.location, request.options, LocalState(), StorageRules(request.options)
        assert isinstance(folder, Place)
        with ranks.failing_together():
            whole = signals.interruptibly(
                lambda: resources.encoder.plan(
                    request.state, folder.name, options, lambda *args, **more: ShardEncoder(local, *args, **more), rules
                )
            )
        with ranks.exclusively():
            answer, index = self._exchange(ranks, folder, request.basis, whole, local, rules)
            assigned = self._assigned = answer.assigned or self._assigned
        assert assigned is not None
        own = whole.select(_tree_of_rank(whole, assigned.share, local))
        own.spec.metadata = rank_file_mark(answer.save_id, ranks.rank)
        if (basis := request.basis) is not None:
            earlier = (
                basis.folder.child(name).child(rank_file_name(found, ranks.rank)) for name, found in answer.earlier
            )
            own.basis = basis._replace(earlier=tuple(earlier), way_there="../")
        return SavePlan(
            folder,
            Output(folder.child(rank_file_name(answer.save_id, ranks.rank)), own),
            resources.mode(options),
            resources.tuning,
            (
                WriteIndex(
                    folder, answer.save_id, ranks.rank, ranks.size, index, ranks.timeout_seconds, is_folder_shared
                ),
            ),
            replaces=None if ranks.rank else folder.child(INDEX_NAME),
            state_size=answer.state_size,
            save_id=answer.save_id,
        )

    def _exchange(
        self, ranks: Ranks, folder: Place, basis: Basis | None, whole: Plan, local: LocalState, rules: StorageRules
    ) -> tuple[Answer, ShardIndex | None]:
        """One round of messages, and a second if rank 0 has questions."""
        coordinator, summaries, indexes = self._coordinator, list[Summary](), list[ShardIndex]()

        def details(question: Question) -> Details:
            own = self._structure
            assert own is not None
            outline = Outline(whole.spec.tree, own.named, own.sharded, whole.spec.metadata)
            return Details(outline if question.wants_outline else None, local.parts if question.wants_parts else None)

        def answers(told: list[Details]) -> list[Answer]:
            found, merged = coordinator.answers(folder, basis, summaries, told)
            rules.warn_unmatched(folder.name, [*coordinator.paths, *(record.path for record in whole.spec.records)])
            indexes.append(coordinator.index(merged, whole.spec))
            return found

        def questions_or_answers(said: list[Summary]) -> list[Any]:
            summaries.extend(said)
            return coordinator.questions(folder, said) or answers([details(Question(True, True))])

        previous, self._samples, taken = self._samples, None, list[PendingSamples]()
        prefix = f"{folder.name} was not saved. "
        reply = ranks.reduce_scatter(
            lambda: self._summary(folder, whole, local, ranks.size > 1, previous, taken), questions_or_answers, prefix
        )
        if isinstance(reply, Question):
            reply = ranks.reduce_scatter(lambda: details(reply), answers, prefix)
        self._samples = taken[0]  # kept only if the ranks agreed, so that all have those of the same save
        return reply, next(iter(indexes), None)

    def _summary(
        self,
        folder: Place,
        whole: Plan,
        local: LocalState,
        has_peers: bool,
        previous: PendingSamples | None,
        taken: list[PendingSamples],
    ) -> Summary:
        spec, last = whole.spec, self._structure
        own = _Structure(spec.records, json.dumps(skeleton(spec.tree)), local.parts)
        if last is not None and last == own:
            own = last
        else:
            own.work_out(spec.tree)
        is_as_assigned = self._assigned is not None and last is not None and last.outline_id == own.outline_id
        skipped = self._assigned.unsampled if self._assigned and is_as_assigned else ()
        sampled = {
            index: whole.payloads[index]
            for index in (own.owners if has_peers else ())
            if index in whole.payloads and index not in skipped
        }
        self._structure = own
        taken.append(PendingSamples(spec.records, sampled))
        return Summary(
            os.path.basename(folder.name.rstrip("/")),
            own.outline_id,
            own.parts_id,
            checksum(json.dumps([spec.tree, spec.metadata]).encode()),
            pickle.dumps(taken[0].as_of_now(previous)),
            self._assigned and self._assigned.number,
            (len(whole.payloads), whole.nbytes),
        )


_planners: "weakref.WeakKeyDictionary[Ranks, ShardPlanner]" = weakref.WeakKeyDictionary()


def _tree_of_rank(whole: Plan, share: Share, local: LocalState) -> Node:
    def chunk(index: int) -> Node:
        record = whole.spec.records[index]
        if record.device is not None:
            return {"type": "tensor", "dataset": index}
        return {"type": "array", "dataset": index, "descr": record.dtype, "shape": list(record.shape)}

    chunks = dict_node({key: chunk(index) for key, index in share.items()})
    return dict_node({"tensors": chunks, "values": dict_node(local.values)})
