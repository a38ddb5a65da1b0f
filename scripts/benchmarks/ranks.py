"""Sharded checkpoints: real gloo ranks beside DCP's own storage, and the index for simulated ranks."""

import functools
import os
import pickle
import statistics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import h5ckpt
from benchmarks.harness import Bench, remove, sync, warm
from benchmarks.states import Training
from h5ckpt._distributed.assigning import Assignment, Report
from h5ckpt._distributed.encoding import Part
from h5ckpt._distributed.index import Index
from h5ckpt._distributed.merging import Outline
from h5ckpt._format.nodes import dict_node
from h5ckpt._format.records import Record
from h5ckpt._io.files import locate_place
from h5ckpt._save.engine import Engine
from h5ckpt._save.job import Job
from h5ckpt._save.options import SaveOptions
from h5ckpt.distributed import H5StorageReader, H5StorageWriter

RANKS = 2


def beside_dcp(bench: Bench) -> None:
    on_cpu = Bench(bench.folder, torch.device("cpu"), bench.repeats, bench.tiny)
    torch.multiprocessing.spawn(_as_rank, (on_cpu,), RANKS)


def _as_rank(rank: int, bench: Bench) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    dist.init_process_group("gloo", f"file://{bench.folder}/rendezvous", rank=rank, world_size=RANKS)
    mesh, at = init_device_mesh("cpu", (RANKS,)), bench.folder.joinpath
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(0)]) if tensor.dim() else tensor
        for name, tensor in Training(bench).tensors().items()
    }

    def clear(name: str) -> None:
        if rank == 0:
            remove(at(name))
        dist.barrier()

    ours, stock, theirs = "h5ckpt.distributed", "DCP with h5ckpt's storage", "DCP with its file system storage"
    savers = {
        ours: lambda: h5ckpt.distributed.save(state, at(ours)),
        stock: lambda: dcp.save(state, storage_writer=H5StorageWriter(at(stock))),
        theirs: lambda: (dcp.save(state, storage_writer=dcp.FileSystemWriter(at(theirs))), sync(at(theirs))),
    }
    saves = bench.time(savers, clear)
    for name in savers if rank == 0 else ():
        warm(at(name))
    loaders = {
        ours: lambda: h5ckpt.distributed.load(state, at(ours)),
        stock: lambda: dcp.load(state, storage_reader=H5StorageReader(at(stock))),
        theirs: lambda: dcp.load(state, storage_reader=dcp.FileSystemReader(at(theirs))),
    }
    loads = bench.time(loaders, lambda name: dist.barrier())
    if rank == 0:
        bench.report(f"Durable sharded save on {RANKS} ranks", saves)
        bench.report(f"Sharded load on {RANKS} ranks, warm", loads)
    dist.destroy_process_group()


def _build_index(bench: Bench, reports: list[Report]) -> None:
    index = Index(locate_place(bench.folder), len(reports))
    Assignment(index, reports, set())
    index.check_chunks()
    Engine(writer="mock").save(Job(index.plan(None, checksums=True), index.folder.child("index.h5"), SaveOptions()))


def index_planning(bench: Bench) -> None:
    names, contenders = [f"layers.{number}.weight" for number in range(3 if bench.tiny else 100)], {}
    tree = dict_node({name: {"type": "tensor", "dataset": number} for number, name in enumerate(names)})
    for ranks in (16, 64, 256, 1024):
        records = {number: Record(name, "float32", (8 * ranks, 512), "cpu") for number, name in enumerate(names)}
        outline = pickle.dumps(Outline(tree, records, frozenset(records)))
        reports = [
            Report(outline, {n: [Part((8 * rank, 0), (8, 512), len(names) + n)] for n in records}, [], {}, set())
            for rank in range(ranks)
        ]
        contenders[str(ranks)] = functools.partial(_build_index, bench, reports)
    print(f"\n| Index of {len(names)} tensors: simulated ranks | Median ms | ms per rank |\n|---|---:|---:|")
    for ranks_text, seconds in bench.time(contenders).items():
        median = statistics.median(seconds) * 1e3
        print(f"| {ranks_text} | {median:.0f} | {median / int(ranks_text):.2f} |")
