"""Training time lost to a background save: the wall time of some steps with one, less that of as many without."""

import math
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import h5ckpt
from benchmarks.harness import Bench, remove
from benchmarks.states import Training


def _contenders(bench: Bench, training: Training) -> dict[str, Callable[[], Any]]:
    at, on_gpu = bench.folder.joinpath, bench.device.type == "cuda"
    savers = {"h5ckpt": h5ckpt.Saver(), "h5ckpt, overlap_with": h5ckpt.Saver().overlap_with(training.optimizer)}
    if on_gpu:
        savers['h5ckpt, staging="device"'] = h5ckpt.Saver(staging="device")
    contenders: dict[str, Callable[[], Any]] = {
        name: lambda name=name: savers[name].async_save(training.state(), at(name)) for name in savers
    }
    contenders["dcp.async_save"] = lambda: dcp.async_save(training.state(), checkpoint_id=at("dcp.async_save"))
    if on_gpu:
        stager, name = DefaultStager(StagingOptions(True, False, False, True)), "dcp.async_save, pinned stager"
        contenders[name] = lambda: dcp.async_save(training.state(), checkpoint_id=at(name), async_stager=stager)
    nbytes = sum(tensor.nbytes for tensor in training.tensors().values())
    source = torch.ones(nbytes, dtype=torch.uint8, device=bench.device)
    host = torch.ones(nbytes, dtype=torch.uint8, pin_memory=on_gpu)
    contenders["one bare copy to the host"] = lambda: host.copy_(source, non_blocking=True)
    return contenders


def _finish(started: Any) -> None:
    future = getattr(started, "upload_completion", started)
    if isinstance(future, Future):
        future.result()


def stall(bench: Bench) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    training = Training(bench)
    contenders, slowest = _contenders(bench, training), 0.0
    for name, start in list(contenders.items()):
        try:
            for _ in range(2):  # the second shows how long a warm one takes
                remove(bench.folder / name)
                began = time.perf_counter()
                _finish(start())
            slowest = max(slowest, time.perf_counter() - began)
        except Exception as error:
            if name.startswith("h5ckpt"):
                raise
            print(f"\n{name} fails when it is used again, and is left out: {error!r}")
            del contenders[name]
    loops = {"compute-bound": (8, 512), "launch-bound": (1, 8)} if bench.device.type == "cuda" else {"CPU": (1, 8)}
    for label, shape in loops.items():
        _measure(bench, label, contenders, lambda shape=shape: training.step(*shape), slowest)


def _measure(
    bench: Bench, label: str, contenders: dict[str, Callable[[], Any]], step: Callable[[], None], slowest: float
) -> None:
    step_seconds = statistics.median(bench.time({"step": step})["step"])
    steps = math.ceil(1.5 * slowest / step_seconds)  # so that every save ends while training still runs
    calls: dict[str, list[float]] = {name: [] for name in ("no save", *contenders)}

    def run(name: str) -> None:
        began = time.perf_counter()
        started = contenders[name]() if name in contenders else None
        calls[name].append(time.perf_counter() - began)
        for _ in range(steps):
            step()
        _finish(started)

    walls = bench.time({name: lambda name=name: run(name) for name in calls}, lambda name: remove(bench.folder / name))
    baseline = walls.pop("no save")
    print(f"\n{label} loop: {steps} steps of {step_seconds * 1e3:.0f} ms", end="")
    print(f"; without a save they take {min(baseline):.2f} to {max(baseline):.2f} s")
    lost = {name: [wall - statistics.median(baseline) for wall in seconds] for name, seconds in walls.items()}
    bench.report(f"Training time lost per save, {label} loop", lost)
    bench.report(f"Time in the call, {label} loop", {name: calls[name][1:] for name in contenders})
