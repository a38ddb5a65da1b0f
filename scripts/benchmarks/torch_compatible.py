"""What it costs that `torch.load` opens a file too."""

import time

import torch

import h5ckpt
from benchmarks.harness import Bench, remove, sync
from benchmarks.states import Training

_FILES = {"torch-compatible": "both.pt", "plain h5ckpt": "plain.h5", "torch.save": "stock.pt"}


def beside_plain(bench: Bench) -> None:
    state = Training(bench).state()
    files = {name: bench.folder / file for name, file in _FILES.items()}
    ours = list(files)[:2]

    def stock_save() -> None:
        torch.save(state, files["torch.save"])
        sync(files["torch.save"])

    saves = {name: lambda name=name: h5ckpt.save(state, files[name]) for name in ours}
    bench.report("Durable save", bench.time({**saves, "torch.save": stock_save}, lambda name: remove(files[name])))
    sizes = {name: file.stat().st_size for name, file in files.items()}
    print("\n| Size | Bytes | torch-compatible / this |\n|---|---:|---:|")
    for name, size in sizes.items():
        print(f"| {name} | {size:,} | {sizes['torch-compatible'] / size:.5f} |")

    blocked: dict[str, list[float]] = {name: [] for name in ours}
    with h5ckpt.Saver() as saver:

        def save_in_background(name: str) -> None:
            started = time.perf_counter()
            future = saver.async_save(state, files[name], fsync=False)
            bench.synchronize()
            blocked[name].append(time.perf_counter() - started)
            future.result()

        bench.time(
            {name: lambda name=name: save_in_background(name) for name in ours}, lambda name: remove(files[name])
        )
    bench.report("Training blocked by async_save", {name: seconds[1:] for name, seconds in blocked.items()})
