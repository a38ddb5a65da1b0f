"""Sharded checkpoints: real gloo ranks beside DCP's own storage, and the index for simulated ranks."""

import os
import pickle
from concurrent.futures import Future

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import h5ckpt
from benchmarks.harness import Bench, remove, sync, warm
from benchmarks.states import Training
from h5ckpt._distributed.coordinator import Coordinator, Details, Question, Summary
from h5ckpt._distributed.outlines import Outline, Part, Roles
from h5ckpt._format.nodes import dict_node
from h5ckpt._format.spec import Record
from h5ckpt._save.engine import Engine
from h5ckpt._save.planning import SaveRequest
from h5ckpt._storage import locate_place
from h5ckpt._write import commits
from h5ckpt._write.commits import ShardIndex
from h5ckpt.distributed import H5StorageReader, H5StorageWriter

RANKS = 2
OURS, ADAPTER, THEIRS = "h5ckpt.distributed", "DCP with h5ckpt's storage", "DCP with its file system storage"


def beside_dcp(bench: Bench) -> None:
    on_cpu = Bench(bench.folder, torch.device("cpu"), bench.repeats, bench.tiny)
    torch.multiprocessing.spawn(_as_rank, (on_cpu,), RANKS)


def _as_rank(rank: int, bench: Bench) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    dist.init_process_group("gloo", f"file://{bench.folder}/rendezvous", rank=rank, world_size=RANKS)
    torch.manual_seed(0)  # replicas are equal
    mesh, at, training = init_device_mesh("cpu", (RANKS,)), bench.folder.joinpath, Training(bench)
    # FSDP2 shards every parameter and its optimizer state by rows. Under DDP, every rank holds all.
    replicated = training.tensors()
    sharded = {
        name: distribute_tensor(tensor, mesh, [Shard(0)]) if tensor.dim() else tensor
        for name, tensor in replicated.items()
    }
    for_dcp = dist.new_group(backend="gloo")

    def clear(name: str) -> None:
        while pending:
            pending.pop().result()
        if rank == 0:
            remove(at(name))
        dist.barrier()

    def compare(layout: str, state: dict[str, torch.Tensor]) -> None:
        savers = {
            OURS: lambda: h5ckpt.distributed.save(state, at(OURS)),
            ADAPTER: lambda: dcp.save(state, storage_writer=H5StorageWriter(at(ADAPTER))),
            THEIRS: lambda: (dcp.save(state, storage_writer=dcp.FileSystemWriter(at(THEIRS))), sync(at(THEIRS))),
        }
        saves = bench.time(savers, clear)
        for name in savers if rank == 0 else ():
            warm(at(name))
        loaders = {
            OURS: lambda: h5ckpt.distributed.load(state, at(OURS)),
            ADAPTER: lambda: dcp.load(state, storage_reader=H5StorageReader(at(ADAPTER))),
            THEIRS: lambda: dcp.load(state, storage_reader=dcp.FileSystemReader(at(THEIRS))),
        }
        loads = bench.time(loaders, lambda name: dist.barrier())
        starters = {
            OURS: lambda: h5ckpt.distributed.async_save(state, at(OURS)),
            THEIRS: lambda: dcp.async_save(state, checkpoint_id=at(THEIRS), process_group=for_dcp),
        }
        # The next training step waits for the slower rank.
        waits = {
            name: lambda start=start: (pending.append(start()), dist.barrier()) for name, start in starters.items()
        }
        blocked = bench.time(waits, clear)
        clear(OURS)
        if rank == 0:
            bench.report(f"Durable sharded save on {RANKS} ranks, {layout}", saves)
            bench.report(f"Sharded load on {RANKS} ranks, warm, {layout}", loads)
            bench.report(f"Training blocked by a sharded background save on {RANKS} ranks, {layout}", blocked)

    pending: list[Future[object]] = []
    compare("FSDP2", sharded)
    compare("DDP", replicated)
    dist.destroy_process_group()


class _SimulatedRanks:
    """Rank 0's work for a save on many ranks: taking in their messages, planning, and making the index."""

    def __init__(self, bench: Bench, ranks: int, tensors: int) -> None:
        names, self._folder = [f"layers.{number}.weight" for number in range(tensors)], locate_place(bench.folder)
        tree = dict_node({name: {"type": "tensor", "dataset": number} for number, name in enumerate(names)})
        records = {number: Record(name, "float32", (8 * ranks, 512), "cpu") for number, name in enumerate(names)}
        self._outline = pickle.dumps(Outline(tree, records, frozenset(records), Roles()))
        self._parts = [
            pickle.dumps({n: [Part((8 * rank, 0), (8, 512), tensors + n)] for n in records}) for rank in range(ranks)
        ]
        self._hashes = bytes(8 * tensors)
        self.first_save()

    def first_save(self) -> None:
        self._coordinator, self._engine, self._assignment = Coordinator(), Engine(writer="mock"), None
        commits._unpacked.cache_clear()
        self.save()

    def _details(self, rank: int, question: Question) -> Details:
        outline = pickle.loads(self._outline) if question.wants_outline else None
        parts = pickle.loads(self._parts[rank]) if question.wants_parts else None
        return Details(outline, parts, self._hashes * question.wants_hashes)

    def save(self) -> None:
        folder, ranks, coordinator = self._folder, len(self._parts), self._coordinator
        said = [Summary(folder.basename, 0, rank, 0, self._assignment) for rank in range(ranks)]
        rounds = coordinator.rounds(folder, None, [pickle.loads(pickle.dumps(summary)) for summary in said])
        replies = next(rounds)
        while isinstance(replies[0], Question):
            replies = rounds.send([self._details(*pair) for pair in enumerate(replies)])
        answer = pickle.loads(next(iter([pickle.dumps(answer) for answer in replies])))
        self._assignment = answer.assigned.number if answer.assigned else self._assignment
        index = pickle.loads(pickle.dumps(ShardIndex(coordinator.tree, coordinator.packed_tensors, None, True)))
        request = SaveRequest(index.plan(answer.save_id, ranks, ()), folder.child("index.h5"))
        self._engine.submit(request, blocking=True)


def index_planning(bench: Bench) -> None:
    tensors = 3 if bench.tiny else 100
    for ranks in (64, 1024):
        job = _SimulatedRanks(bench, ranks, tensors)
        timings = bench.time({"A repeated save": job.save, "The first save": job.first_save})
        bench.report(f"Planning and index of {tensors} tensors on {ranks} simulated ranks", timings)
