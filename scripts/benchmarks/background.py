"""Training time lost to a background save: the wall time of some steps with one, less that of as many without."""

import collections
import contextlib
import functools
import itertools
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import staging

import h5ckpt
from benchmarks.files import many
from benchmarks.harness import Bench, is_installed, remove
from benchmarks.states import SIZES, Training, Transformer
from h5ckpt._storage import waiting

_BUSY_PROGRAM = "for _ in range(30_000_000): pass"


def _contenders(bench: Bench, training: Training) -> dict[str, Callable[[], Any]]:
    at, on_gpu = bench.folder.joinpath, bench.device.type == "cuda"
    default, overlapping = h5ckpt.Saver(), h5ckpt.Saver().overlap_with(training.optimizer)
    savers = {"h5ckpt": default, "h5ckpt, overlap_with": overlapping}
    if on_gpu:
        savers |= {"h5ckpt.pt": default, 'h5ckpt, staging="pinned"': h5ckpt.Saver(staging="pinned")}
    contenders: dict[str, Callable[[], Any]] = {
        name: lambda name=name: savers[name].async_save(training.state(), at(name), torch_compatible=".pt" in name)
        for name in savers
    }
    if on_gpu and "simulator" not in sys.modules and is_installed("torch_checkpointing"):
        manager = functools.cache(lambda: import_module("torch_checkpointing").CheckpointManager())
        contenders["torch_checkpointing"] = lambda: manager().save(str(at("torch_checkpointing")), training.state())
    contenders["dcp.async_save"] = lambda: dcp.async_save(training.state(), checkpoint_id=at("dcp.async_save"))
    if on_gpu:
        name = "dcp.async_save, pinned stager"
        stager = functools.cache(lambda: staging.DefaultStager(staging.StagingOptions(True, False, False, True)))
        contenders[name] = lambda: dcp.async_save(training.state(), checkpoint_id=at(name), async_stager=stager())
    if bench.is_brief:
        for name in (
            "dcp.async_save",
            "dcp.async_save, pinned stager",
            "h5ckpt, overlap_with",
            'h5ckpt, staging="pinned"',
        ):
            contenders.pop(name, None)  # each takes many seconds
    nbytes = sum(tensor.nbytes for tensor in training.tensors().values())
    source = torch.ones(nbytes, dtype=torch.uint8, device=bench.device)
    host = functools.cache(lambda: torch.ones(nbytes, dtype=torch.uint8, pin_memory=on_gpu))
    contenders["one bare copy to the host"] = lambda: host().copy_(source, non_blocking=True)
    return contenders


def _finish(started: Any) -> None:
    future = getattr(started, "upload_completion", started)
    if isinstance(future, Future):
        future.result()


def stall(bench: Bench) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    training = Training(bench)
    _first_saves(bench, training)
    contenders, durations = _contenders(bench, training), {}
    for name, start in list(contenders.items()):
        try:
            for _ in range(2):  # the second shows how long a warm one takes
                remove(bench.folder / name)
                began = time.perf_counter()
                _finish(start())
            durations[name] = time.perf_counter() - began
        except Exception as error:
            if name.startswith("h5ckpt"):
                raise
            print(f"\n{name} fails, and is left out: {repr(error)[:200]}")
            del contenders[name]
    loops = (
        {"compute-bound": (2, 16) if bench.tiny else (8, 512), "launch-bound": (1, 8)}
        if bench.device.type == "cuda"
        else {"CPU": (1, 8)}
    )
    for label, shape in loops.items():
        _measure(bench, label, contenders, lambda shape=shape: training.step(*shape), durations)


def _first_saves(bench: Bench, training: Training) -> None:
    """The time until the call has returned and the training stream is free again."""
    timings = {}
    for name in ("h5ckpt, prepared", "h5ckpt"):
        with h5ckpt.Saver() as saver:
            if "prepared" in name:
                saver.prepare(training.state())
                saver.finalize(blocking=True)
            bench.synchronize()
            began = time.perf_counter()
            saver.async_save(training.state(), bench.folder / "first.h5")
            if bench.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            timings[name] = [time.perf_counter() - began]
        remove(bench.folder / "first.h5")
    bench.report("Training blocked by the first save", timings)


def _measure(
    bench: Bench,
    label: str,
    contenders: dict[str, Callable[[], Any]],
    step: Callable[[], object],
    durations: dict[str, float],
) -> None:
    """Each contender has a window just long enough for its save, so that a slow peer adds no noise to a quick one."""
    step_seconds = statistics.median(bench.time({"step": step})["step"])
    lost, calls = {}, {}
    for name, start in contenders.items():
        steps, in_call = math.ceil(1.5 * durations[name] / step_seconds), []

        def run(start: Callable[[], Any] | None, steps: int = steps, in_call: list[float] = in_call) -> None:
            began = time.perf_counter()
            started = start and start()
            in_call += [time.perf_counter() - began] * bool(start)
            for _ in range(steps):
                step()
            _finish(started)

        windows = {name: functools.partial(run, start), "no save": functools.partial(run, None)}
        walls = bench.time(windows, lambda name: remove(bench.folder / name))
        lost[name], calls[name] = [ours - alone for ours, alone in zip(*walls.values(), strict=True)], in_call[1:]
    print(f"\n{label} loop: steps of {step_seconds * 1e3:.0f} ms")
    bench.report(f"Training time lost per save, {label} loop", lost)
    bench.report(f"Time in the call, {label} loop", calls)


def pace_until(until: Callable[[], bool]) -> float:
    tensor, count, began = torch.ones(8), 0, time.perf_counter()
    while not until():
        for _ in range(200):
            tensor = tensor * 1.0
        count += 1
    return count / (time.perf_counter() - began)


def _pace_over_that_alone(until: Callable[[], bool]) -> float:
    """Takes the pace alone just afterwards, for as long."""
    began = time.perf_counter()
    during = pace_until(until)
    end = 2 * time.perf_counter() - began
    return during / pace_until(lambda: time.perf_counter() > end)


def pace(bench: Bench) -> None:
    """A loop of tiny operations stands for a launch-bound step. The writer leaves it one core."""
    state = many(12 if bench.tiny else 1200, 100_000)
    print("\n| Pace of a loop of tiny operations, over its pace alone | Median | Range |\n|---|---:|---:|")
    ratios = collections.defaultdict[str, list[float]](list)
    for _ in range(bench.repeats):
        for worker, compression in itertools.product(("process", "thread"), (None, "zstd")):
            with h5ckpt.Saver(worker=worker, io_threads=max(1, (os.cpu_count() or 1) - 1)) as saver:
                for turn in ("first", "repeated"):
                    saving = saver.async_save(state, bench.folder / "pace.h5", compression=compression)
                    name = f'worker="{worker}", {compression or "plain"}, {turn} save'
                    ratios[name].append(_pace_over_that_alone(saving.done))
        with subprocess.Popen([sys.executable, "-c", _BUSY_PROGRAM]) as busy:
            ratios["beside any busy process"].append(_pace_over_that_alone(lambda: busy.poll() is not None))
    for name, samples in ratios.items():
        print(f"| {name} | {statistics.median(samples):.2f} | {min(samples):.2f} to {max(samples):.2f} |")


def python_work(bench: Bench) -> None:
    """GPT-2 medium's 1,168 tensors with AdamW, each a thousandth of its size, so that the bytes cost nearly nothing."""
    with torch.device("meta"):
        sizes = {name: tensor.numel() for name, tensor in Transformer(*SIZES["medium"]).state_dict().items()}
    model = {name: torch.randn(size // 1024) for name, size in sizes.items()}
    moments = [{"step": torch.tensor(1.0), "exp_avg": t.clone(), "exp_avg_sq": t.clone()} for t in model.values()]
    state, seconds = {"model": model, "optimizer": {"state": dict(enumerate(moments))}}, []
    with h5ckpt.Saver(writer="mock") as saver:
        for _ in range(2 + 3 * bench.repeats):
            began = time.thread_time()
            saving = saver.async_save(state, bench.folder / "mock.h5", args=h5ckpt.SaveArgs(chunk_byte_size=1024))
            seconds.append(time.thread_time() - began)
            saving.result()
    bench.report("Processor time in a repeated async_save of 1,168 small tensors", {"h5ckpt": seconds[2:]})


def _logging_loop(folder: Path, report: Any) -> None:
    """Log each step of a tiny model beside the checkpoint. Report the paces during a save and after it."""
    torch.set_num_threads(1)
    model, state = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(8))), many(1200, 100_000)
    optimizer, writer = torch.optim.AdamW(model.parameters()), import_module("tensorboardX").SummaryWriter(folder)

    def pace_until(until: Callable[[], bool]) -> float:
        seconds = []
        while not until():
            began = time.perf_counter()
            optimizer.zero_grad()
            (loss := model(torch.ones(8)).sum()).backward()
            optimizer.step()
            writer.add_scalar("loss", loss.item(), len(seconds))
            with open(folder / "train.log", "a") as log:
                print(loss.item(), file=log)
            seconds.append(time.perf_counter() - began)
        return 1 / statistics.quantiles(seconds, n=4)[0]  # the slower steps had to share a core with the writer

    with h5ckpt.Saver(io_threads=1) as saver:
        for _ in range(2):
            during = pace_until(saver.async_save(state, folder / "last.pt").done)
        end = time.perf_counter() + 1
        report.put((during, pace_until(lambda: time.perf_counter() > end)))
    writer.close()


def logging_beside(bench: Bench) -> None:
    """What waiting for saves costs a loop that uses other files. The audit hook lasts, so each run is a process."""
    if not is_installed("tensorboardX"):
        return
    context, paces = multiprocessing.get_context("spawn"), {True: [], False: []}
    for is_watched in [True, False] * bench.repeats:
        process = context.Process(
            target=_watched_or_not, args=(is_watched, bench.folder, report := context.SimpleQueue())
        )
        process.start()
        paces[is_watched].append(report.get())
        process.join()
    during, after = (
        statistics.median(pace[phase] for pace in paces[True]) / statistics.median(pace[phase] for pace in paces[False])
        for phase in (0, 1)
    )
    print(f"\nPace of a loop that logs, over that without waiting: {during:.3f} during a save, {after:.3f} after.")


def _watched_or_not(is_watched: bool, folder: Path, report: Any) -> None:
    with contextlib.nullcontext() if is_watched else mock.patch.object(waiting, "watch"):
        _logging_loop(folder, report)
