"""A save as a folder: an ordinary job, whose ranks agree on who writes what before each writes its file."""

import functools
import gc
import math
import os
import pickle
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from h5ckpt._distributed.assigning import Assignment, Report, Task
from h5ckpt._distributed.encoding import Share, ShareEncoder
from h5ckpt._distributed.index import Index, committed_save, rank_file_mark, remove_uncommitted
from h5ckpt._distributed.merging import Outline
from h5ckpt._errors import CheckpointError, listed, warn
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._format.names import join, names_for
from h5ckpt._format.nodes import Node, Path, datasets_in, dict_node, relocated
from h5ckpt._format.records import Record
from h5ckpt._format.shards import rank_file_name
from h5ckpt._io.locations import Place
from h5ckpt._ranks import Group, RankLost
from h5ckpt._save.engine import Engine
from h5ckpt._save.job import Job
from h5ckpt._save.options import SaveOptions, StorageRules
from h5ckpt._stores.base import Span
from h5ckpt._tensors import private
from h5ckpt._tensors.payloads import TensorPayload
from h5ckpt._tree.datasets import Datasets, Storage
from h5ckpt._tree.payloads import BytesPayload, TailPayload
from h5ckpt._write.gathering import Gatherer
from h5ckpt._write.plan import Basis, Plan, Reference, Written

Said = TypeVar("Said")
Answer = TypeVar("Answer")

# Counters and cursors are compared between ranks at every save, and larger tensors at the first of each structure.
_ALWAYS_COMPARED_BYTES = 1024


@dataclass
class _Run:
    """What the saves of one saver on one group remember."""

    calls: int = 0
    records: list[Record] = field(default_factory=list)
    broadcast: set[int] = field(default_factory=set)
    differing: set[str] = field(default_factory=set)


_runs: "weakref.WeakKeyDictionary[Any, _Run]" = weakref.WeakKeyDictionary()


class _Failed(Exception):
    """The ranks agree that the save has failed."""


class ShardedJob(Job):
    location: Place

    def __init__(
        self,
        state: Any,
        folder: Place,
        options: SaveOptions,
        engine: Engine,
        group: Group = None,
        basis: Basis | None = None,
    ) -> None:
        self._ranks = engine.queue_ranks.of(group)
        self._rank, self._world_size = self._ranks.rank, self._ranks.size
        self.is_collective = self._world_size > 1
        super().__init__(state, folder, options, basis)
        self._run = _runs.setdefault(self._ranks, _Run()) if self.is_collective else _Run()
        self._run.calls += 1
        self._stamp = self._run.calls, os.path.basename(folder.name.rstrip("/"))
        self._share, self._rules = Share(), StorageRules(options)

    def encode(self) -> Plan:
        encoder = functools.partial(ShareEncoder, share=self._share)
        plan = self.means.encoding.plan(self.obj, self.location.name, self.options, encoder, self._rules)
        self._is_new_structure = self.is_collective and plan.spec.records != self._run.records
        if self._is_new_structure:
            self._run.records, self._run.broadcast = plan.spec.records, _broadcast_buffers(plan)
        self._broadcast = self._run.broadcast
        if self.basis is not None:
            self.sparing = self.means.frozen.spare(plan, self.basis, is_sharded=True)
        return plan

    def hand_over(self) -> None:
        """What this rank writes is not known yet, and without the others it could not be committed."""

    def note_read(self, spans: Sequence[Span]) -> None:
        """The records of a rank's file are not those that were captured."""

    def deliver(self) -> Written:
        began_at, own_files = time.perf_counter(), []

        def write_own(save_id: str, tasks: list[Task], previous: tuple[str, str] | None) -> Written:
            own_files.append(rank_file_name(save_id, self._rank))
            plan = self._plan_of_rank(save_id, tasks)
            if (basis := self.basis) is not None:
                earlier = (
                    [basis.folder.child(previous[0]).child(rank_file_name(previous[1], self._rank))] if previous else []
                )
                plan.basis = basis._replace(earlier=tuple(earlier), way_there="../")
            self._written = self.write_part(plan, self.location.child(own_files[0]), self.options.progress)
            return self._written._replace(frozen={})

        try:
            answer = self._ask_first_rank(self._report, self._assign)
            nbytes, reused_bytes = self._ask_first_rank(lambda: write_own(*answer), self._commit)
        except _Failed as failed:
            # After a lost connection the ranks might not agree, so then the file stays.
            remove_uncommitted(self.location, own_files)
            raise failed.args[0] from failed.args[0].__cause__
        syncing_seconds = time.perf_counter() - began_at - self._written.writing_seconds
        return self._written._replace(nbytes=nbytes, syncing_seconds=syncing_seconds, reused_bytes=reused_bytes)

    def _report(self) -> tuple[tuple[int, str], Report]:
        if self.failure is not None:
            raise self.failure
        self.capture.wait_until_copied()
        assert self.plan is not None
        plan, records = self.plan, self.plan.spec.records
        named = datasets_in(plan.spec.tree)
        owners = {index if records[index].link is None else records[index].link for index in named}
        sharded = frozenset(i for i in named if i in self._share.parts or records[i].link in self._share.parts)
        outline = Outline(plan.spec.tree, {index: records[index] for index in sorted(named)}, sharded)
        compared = [
            index
            for index, payload in plan.payloads.items()
            if self.is_collective and index in owners and (payload.mutable or isinstance(payload, BytesPayload))
            if self._is_new_structure or records[index].nbytes <= _ALWAYS_COMPARED_BYTES
        ]
        sums = Gatherer(plan, self.means.tuning, self).checksums(compared)
        checksums = {index: hash(tuple(found)) for index, found in sums.items()}
        return self._stamp, Report(
            pickle.dumps(outline), self._share.parts, list(self._share.values), checksums, self._broadcast
        )

    def _assign(
        self, said: list[tuple[tuple[int, str], Report]]
    ) -> list[tuple[str, list[Task], tuple[str, str] | None]]:
        name = self.location.name
        if len(stamps := dict.fromkeys(stamp for stamp, _ in said)) > 1:
            raise CheckpointError(
                f"{name} was not saved: the ranks are in different saves, {list(stamps)[:4]} by number and folder. "
                "Make the same calls on every rank."
            )
        assert self.plan is not None
        index = self._index = Index(self.location, self._world_size)
        assignment = Assignment(index, [report for _, report in said], self._run.differing)
        index.check_chunks()
        records = [*(tensor.record for tensor in index.tensors), *self.plan.spec.records]
        self._rules.warn_unmatched(name, (record.path for record in records))
        if news := [path for path in dict.fromkeys(assignment.differing) if path not in self._run.differing]:
            self._run.differing.update(news)
            warn(
                f"{name}: {listed(news)} differs between ranks, and only the first rank's is saved, for all of them. "
                "To keep each rank's own, wrap it in h5ckpt.distributed.PerRank."
            )
        previous = self._previous_save()
        return [(index.save_id, tasks, previous) for tasks in assignment.tasks]

    def _previous_save(self) -> tuple[str, str] | None:
        """Give the folder and the id of the step before this one, in an incremental run."""
        for folder in self.basis.earlier if self.basis else ():
            with suppress(OSError):
                if (save_id := committed_save(folder)) is not None:
                    return folder.basename, save_id
        return None

    def _plan_of_rank(self, save_id: str, tasks: list[Task]) -> Plan:
        assert self.plan is not None
        whole, datasets = self.plan, Datasets(self.location.name)
        frozen: dict[int, Reference | None] = {}

        def add(index: int, path: str, first_row: int, sizes: tuple[int, ...], channels_last: bool = False) -> int:
            old = whole.spec.records[index]
            owner = index if old.link is None else old.link
            storage = Storage(block_bytes=max(1, old.grid.chunk_bytes), codec=whole.codecs.get(owner))
            record = storage.applied_to(Record(path, old.dtype, sizes, old.device, channels_last))
            first, payload = first_row * math.prod(sizes[1:]) * ITEMSIZE[old.dtype], whole.payloads[owner]
            frozen.update(self.sparing.describe(owner, len(datasets.records), (first, sizes)))
            return datasets.add(record, TailPayload(payload, first) if first else payload, storage.codec)

        def add_own(index: int, path: Path) -> int:
            old, path = whole.spec.records[index], datasets.path_for(path)
            tied = datasets.link(path, index if old.link is None else old.link)
            return tied or add(index, path, 0, old.shape, old.channels_last)

        chunks: dict[str, Node] = {}
        for task, name in zip(tasks, names_for([task.key for task in tasks]), strict=True):
            number = add(task.record, join("tensors", name), task.first_row, task.sizes)
            is_tensor, (dtype, shape) = datasets.records[number].device, (datasets.records[number].dtype, task.sizes)
            array: Node = {"type": "array", "dataset": number, "descr": dtype, "shape": list(shape)}
            chunks[task.key] = {"type": "tensor", "dataset": number} if is_tensor else array
        values = relocated(dict_node(self._share.values), add_own, "values")
        tree = dict_node({"tensors": dict_node(chunks), "values": values})
        plan = Plan.of(tree, datasets, rank_file_mark(save_id, self._rank), whole.spec.checksums)
        plan.device_buffers, plan.frozen = whole.device_buffers, frozen
        return plan

    def _commit(self, written: list[Written]) -> list[tuple[int, int]]:
        assert self.plan is not None
        self._index.bases.update(*(of_rank.bases for of_rank in written))
        plan, nbytes = self._index.plan(self.plan.spec.metadata, self.plan.spec.checksums), written[0].nbytes
        if self.means.writer != "mock":
            nbytes = self._index.commit(lambda place: self.write_part(plan, place).nbytes)
        return [(nbytes, sum(of_rank.reused_bytes for of_rank in written))] * len(written)

    def _ask_first_rank(self, say: Callable[[], Said], decide: Callable[[list[Said]], list[Answer]]) -> Answer:
        """Have every rank `say` something, and the first `decide` on an answer for each. A failure reaches all."""
        try:
            return self._ranks.reduce_scatter(say, decide, f"{self.location.name} was not saved. ")
        except RankLost as error:
            raise CheckpointError(
                f"{self.location.name} may not have been saved. {error} "
                "The folder holds the whole of the previous checkpoint or of this one."
            ) from None
        except Exception as error:
            raise _Failed(error) from None


def _broadcast_buffers(plan: Plan) -> set[int]:
    """Find the records that DDP takes from its first rank. The tree may hold only the wrapped module's state dict."""
    kinds: list[type] = [torch.nn.parallel.DistributedDataParallel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    wrappers = [found for found in gc.get_referrers(*kinds) if type(found) in kinds]
    addresses = {buffer.data_ptr() for wrapper in wrappers for buffer in private.broadcast_buffers(wrapper)}
    tensors = ((index, payload) for index, payload in plan.payloads.items() if isinstance(payload, TensorPayload))
    return {index for index, payload in tensors if payload.tensor.data_ptr() in addresses}
