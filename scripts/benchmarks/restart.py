"""Four ranks resume from an object store whose total bandwidth is capped, with and without `read_once`."""

import ctypes
import os
import re
import urllib.request
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import h5ckpt
from benchmarks.harness import Bench, is_installed
from benchmarks.states import SIZES, Transformer
from benchmarks.stores import TOTAL_BYTES_PER_SECOND, serving

RANKS = 4
CHOICES = {"read_once": True, "Each rank reads for itself": False}


def from_a_capped_store(bench: Bench) -> None:
    if is_installed("s3fs"):
        with serving() as (options, sent_bytes):
            on_cpu = Bench(bench.folder, torch.device("cpu"), bench.repeats, bench.tiny)
            torch.multiprocessing.spawn(_as_rank, (on_cpu, options, sent_bytes), RANKS)


def _as_rank(rank: int, bench: Bench, options: dict[str, str], sent_bytes: Any) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{bench.folder}/rendezvous", rank=rank, world_size=RANKS)
    for layout in ("DDP", "2 x 2 hybrid sharding"):
        torch.manual_seed(0)
        model = Transformer(*(SIZES["tiny"] if bench.tiny else (2, 768, 500)))
        if layout != "DDP":
            fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
        _compare(bench, layout, model, options, sent_bytes)
    dist.destroy_process_group()


def _compare(bench: Bench, layout: str, model: torch.nn.Module, options: dict[str, str], sent_bytes: Any) -> None:
    app, name = h5ckpt.AppState(model, torch.optim.AdamW(model.parameters())), layout[0]
    for parameter in model.parameters():
        parameter.grad = parameter.detach().sin()
    app.optimizer.step()
    h5ckpt.distributed.save(app, bench.folder / name, fsync=False)
    for file in (bench.folder / name).iterdir() if dist.get_rank() == 0 else ():
        address = f"{options['endpoint_url']}/capped/{name}/{file.name}"
        urllib.request.urlopen(urllib.request.Request(address, file.read_bytes(), method="PUT")).close()
    nbytes, fetched, extra = 3 * 4 * sum(parameter.numel() for parameter in model.parameters()), {}, {}

    def forget(_: str) -> None:
        app.optimizer.state.clear()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        sent_bytes.value = 0
        dist.barrier()

    def resume(choice: str) -> None:
        before = _status("VmRSS")
        h5ckpt.distributed.load(app, f"s3://capped/{name}", read_once=CHOICES[choice], storage_options=options)
        state_bytes = 2 * sum(getattr(p, "to_local", p.detach)().nbytes for p in model.parameters())
        dist.all_reduce(most := torch.tensor(_status("VmHWM") - before - state_bytes), dist.ReduceOp.MAX)
        fetched[choice], extra[choice] = sent_bytes.value / nbytes, most.item()
        dist.barrier()

    timings = bench.time({choice: lambda choice=choice: resume(choice) for choice in CHOICES}, forget)
    if dist.get_rank() == 0:
        print(f"\n{nbytes / 1e6:.0f} MB, at {TOTAL_BYTES_PER_SECOND / 1e6:.0f} MB/s for all ranks together")
        bench.report(f"Resume on {RANKS} ranks, {layout}", timings)
        print("\n| Resume | Bytes fetched / bytes of the state | Peak MiB beyond the state |\n|---|---:|---:|")
        for choice in CHOICES:
            print(f"| {choice} | {fetched[choice]:.3f} | {extra[choice] / 2**20:.0f} |", flush=True)


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
