"""What it costs that `torch.load`, or the safetensors library, opens a file too."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import h5ckpt
from benchmarks.harness import Bench, remove, sync
from benchmarks.states import Training


def beside_plain(bench: Bench) -> None:
    training = Training(bench)
    objects = {"model": training.model, "optimizer": training.optimizer}
    _compare(bench, "state dicts", training.state(), ".pt", "torch.save", torch.save)
    _compare(bench, "a whole module and its optimizer", objects, ".pt", "torch.save", torch.save)
    _compare(bench, "weights", training.model.state_dict(), ".safetensors", "save_file", save_file)


def _compare(bench: Bench, what: str, state: Any, suffix: str, peer: str, save: Callable[[Any, Path], None]) -> None:
    files = {f"h5ckpt {suffix}": f"ours{suffix}", "h5ckpt .h5": "plain.h5", peer: f"stock{suffix}"}
    paths = {name: bench.folder / file for name, file in files.items()}
    ours = list(paths)[:2]

    def stock_save() -> None:
        save(state, paths[peer])
        sync(paths[peer])

    saves = {name: lambda name=name: h5ckpt.save(state, paths[name]) for name in ours}
    bench.report(f"Durable save of {what}", bench.time({**saves, peer: stock_save}, lambda name: remove(paths[name])))
    print("\nSizes:", ", ".join(f"{name} {path.stat().st_size:,}" for name, path in paths.items()))

    blocked: dict[str, list[float]] = {name: [] for name in paths}
    with h5ckpt.Saver() as saver:

        def hold_up_training(name: str) -> None:
            started = time.perf_counter()
            future = saver.async_save(state, paths[name], fsync=False) if name in ours else save(state, paths[name])
            bench.synchronize()
            blocked[name].append(time.perf_counter() - started)
            if future is not None:
                future.result()

        calls = {name: lambda name=name: hold_up_training(name) for name in paths}
        bench.time(calls, lambda name: remove(paths[name]))
    bench.report(f"Training blocked by saving {what}", {name: seconds[1:] for name, seconds in blocked.items()})
    for path in paths.values():
        remove(path)
