"""A manager with a local folder in front of a slow store, and the cost of asking it when to save."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

import h5ckpt
from benchmarks.background import pace_until
from benchmarks.files import many
from benchmarks.harness import Bench, is_installed
from benchmarks.stores import serving

_INTERVAL_SECONDS = 0.75
_SAVES = 22
_CALLS = 300


def slow_store(bench: Bench) -> None:
    """At 3 MB/s for each connection, the 64 MB take about ten intervals to upload, read back and prune."""
    if not is_installed("s3fs"):
        return
    state = many(4 if bench.tiny else 160, 100_000)
    interval, saves = (0.05, 3) if bench.tiny else (_INTERVAL_SECONDS, _SAVES)
    nbytes, blocked = sum(tensor.nbytes for tensor in state.values()), {}
    print(f"\n{nbytes / 1e6:.0f} MB every {interval} s")
    print("\n| Loop of tiny operations | Pace, over its pace alone | Steps copied | Most local steps |")
    print("|---|---:|---:|---:|")
    with serving() as (options, sent_bytes):
        store = {"directory": f"s3://{'bucket' if bench.tiny else 'crawl'}/run", "storage_options": options}
        tiered = {**store, "local_directory": bench.folder / "local"}
        for name, where in {
            "With a slow store": tiered,
            "A local folder alone": {"directory": bench.folder / "alone"},
        }.items():
            blocked[name], paces, copied, most = [], [], set(), 0
            with h5ckpt.CheckpointManager(**where, keep_last=2) as manager:
                manager.save(0, state).result()
                for step in range(1, saves + 1):
                    began = time.perf_counter()
                    manager.save(step, state)
                    blocked[name].append(time.perf_counter() - began)
                    paces.append(_pace_for(interval) / _pace_alone_for(interval / 3))
                    most = max(most, _bytes_in(bench.folder / ("local" if where is tiered else "alone")))
                    copied.add(sent_bytes.value // nbytes)  # each copy is read back once
            low, median, high = statistics.quantiles(paces, n=4)
            pace = f"{median:.2f} (quartiles {low:.2f} and {high:.2f})"
            print(f"| {name} | {pace} | {len(copied) - 1} of {saves} | {most / nbytes:.1f} |")
        bench.report("Training blocked by a save", blocked)
        with h5ckpt.CheckpointManager(**tiered, keep_last=2) as manager:
            sent_bytes.value = 0
            manager.load_latest(into=state)
        print(f"\nA resume from the local folder fetches {sent_bytes.value / nbytes:.3%} of the step from the store.")


def _pace_for(seconds: float) -> float:
    end = time.perf_counter() + seconds
    return pace_until(lambda: time.perf_counter() > end)


def _pace_alone_for(seconds: float) -> float:
    """The helpers and the server are paused. A machine's speed drifts, so each pace needs its own to compare with."""
    with ExitStack() as paused:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.suspend()
                paused.callback(child.resume)
        return _pace_for(seconds)


def _bytes_in(folder: Path) -> int:
    with suppress(FileNotFoundError):  # pruned meanwhile
        return sum(file.stat().st_size for file in folder.rglob("*"))
    return 0


def asking_when_to_save(bench: Bench) -> None:
    torch.multiprocessing.spawn(_ask_as_rank, (Bench(bench.folder, torch.device("cpu"), bench.repeats, bench.tiny),), 2)


def _ask_as_rank(rank: int, bench: Bench) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{bench.folder}/rendezvous", rank=rank, world_size=2)
    options: dict[str, Any] = {"sharded": True, "save_every_seconds": 1e9, "handle_preemption": True}

    def repeated(call: Callable[[], object]) -> Callable[[], object]:
        return lambda: [call() for _ in range(_CALLS)]

    with h5ckpt.CheckpointManager(bench.folder / "run", **options) as manager:
        timings = bench.time(
            {
                "should_save and should_stop": repeated(lambda: (manager.should_save(1), manager.should_stop())),
                "One flag by all_gather_object": repeated(lambda: dist.all_gather_object([None, None], False)),
            }
        )
    if rank == 0:
        bench.report(f"{_CALLS} steps on 2 ranks", timings)
    dist.destroy_process_group()
