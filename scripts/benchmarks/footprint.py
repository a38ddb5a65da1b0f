"""How time, memory and size grow. Memory is read from Linux's /proc."""

import ctypes
import functools
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import h5py
import psutil
import torch
import zstandard

import h5ckpt
from benchmarks.files import many
from benchmarks.harness import Bench, remove, warm
from benchmarks.states import Training
from h5ckpt._storage.sources import Source

MIB = 1 << 20


def scaling(bench: Bench) -> None:
    shrink = 100 if bench.tiny else 1
    print("\n| Ten times the | Save, first | Save, repeated | Eager load |\n|---|---:|---:|---:|")
    for label, sizes in (
        ("tensors: 2,000 to 20,000 of 1 kB", [(2000 // shrink, 256), (20_000 // shrink, 256)]),
        ("bytes: 100 MB to 1 GB in 100 tensors", [(100, 250_000 // shrink), (100, 2_500_000 // shrink)]),
    ):
        states = {name: many(*size) for name, size in zip(("small", "large"), sizes, strict=True)}
        ratios = []
        for action, before in (
            (
                lambda name, state: h5ckpt.Saver().save(state, bench.folder / name),
                lambda name: remove(bench.folder / name),
            ),
            (lambda name, state: h5ckpt.save(state, bench.folder / name), lambda name: remove(bench.folder / name)),
            (lambda name, state: h5ckpt.load(bench.folder / name, "cpu"), lambda name: None),
        ):
            timings = bench.time(
                {name: functools.partial(action, name, state) for name, state in states.items()}, before
            )
            ratios.append(statistics.median(timings["large"]) / statistics.median(timings["small"]))
        print(f"| {label} | " + " | ".join(f"{ratio:.1f} x" for ratio in ratios) + " |", flush=True)


def _status_bytes(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(name))


def _extra_memory(bench: Bench, work: str, copies: int) -> float:
    """Return the peak growth in MiB, in a process that has not done this work before."""
    tensors = Training(bench).tensors()
    state = [{name: tensor.clone() for name, tensor in tensors.items()} for _ in range(copies)]
    file = bench.folder / f"{copies}.h5"
    h5ckpt.load(h5ckpt.save(torch.ones(9), bench.folder / "imports.h5").file).sum()
    actions = {
        "save": lambda: h5ckpt.save(state, file),
        "load_into": lambda: h5ckpt.load_into(state, file),
        "lazy pass": lambda: [tensor.sum() for part in h5ckpt.load(file) for tensor in part.values()],
        "torch.load": lambda: torch.load(file.with_suffix(".pt")),
    }
    if work == "torch.load":
        torch.save(state, file.with_suffix(".pt"))
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would hide what the work takes
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    actions[work]()
    return (_status_bytes("VmHWM") - before) / MIB


def _growth_over_saves(bench: Bench) -> float:
    state, marks = Training(bench).state(), []
    with h5ckpt.Saver() as saver:
        for count in (10, 50):  # the first saves fill the staging memory, with up to three copies
            for _ in range(count):
                saver.async_save(state, bench.folder / "repeated.h5", fsync=False)
            saver.finalize(blocking=True)
            marks.append(psutil.Process().memory_info().rss)
    return (marks[1] - marks[0]) / MIB


def _in_fresh_process(function: Callable[..., float], *args: object) -> float:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.footprint"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def memory(bench: Bench) -> None:
    print("\n| Peak extra memory, MiB | One state | Three times the state |\n|---|---:|---:|")
    for work in ("save", "load_into", "lazy pass", "torch.load"):
        peaks = [_in_fresh_process(_extra_memory, bench, work, copies) for copies in (1, 3)]
        print(f"| {work} | {peaks[0]:.0f} | {peaks[1]:.0f} |", flush=True)
    print(f"\nGrowth over 50 background saves: {_in_fresh_process(_growth_over_saves, bench):.1f} MiB")


def compression(bench: Bench) -> None:
    from transformers import AutoModel

    print("\n| Weights | Size with zstd / raw size |\n|---|---:|")
    for name in (
        ["distilbert/distilgpt2"]
        if bench.tiny
        else ["distilbert/distilgpt2", "openai-community/gpt2", "google-bert/bert-base-uncased"]
    ):
        model = AutoModel.from_pretrained(name)
        for dtype in (torch.float32, torch.bfloat16):
            raw = sum(tensor.nbytes for tensor in model.to(dtype).state_dict().values())
            size = h5ckpt.save(model, bench.folder / "zstd.h5", compression="zstd", fsync=False).nbytes
            print(f"| {name}, {dtype} | {size / raw:.3f} |", flush=True)
    savers = {
        "h5ckpt, zstd": lambda: h5ckpt.save(model, bench.folder / "h5ckpt, zstd", compression="zstd"),
        "h5ckpt, uncompressed": lambda: h5ckpt.save(model, bench.folder / "h5ckpt, uncompressed"),
    }
    bench.report("Durable save of the last of those", bench.time(savers, lambda name: remove(bench.folder / name)))
    for name in savers:
        warm(bench.folder / name)
    loaders = {name: functools.partial(h5ckpt.load, bench.folder / name, "cpu") for name in savers}
    loaders["Zstandard alone, from memory"] = functools.partial(_decompress, _frames_in(bench.folder / "h5ckpt, zstd"))
    bench.report("Eager load of it, warm", bench.time(loaders))


def _frames_in(file: Path) -> list[bytes]:
    frames: list[bytes] = []

    def add(_: str, dataset: object) -> None:
        if isinstance(dataset, h5py.Dataset) and dataset.chunks:
            corners = (dataset.id.get_chunk_info(number).chunk_offset for number in range(dataset.id.get_num_chunks()))
            frames.extend(chunk for skipped, chunk in map(dataset.id.read_direct_chunk, corners) if not skipped)

    with h5py.File(file) as opened:
        opened.visititems(add)
    return frames


def _decompress(frames: list[bytes]) -> None:
    """What bounds a compressed load: no file, no fresh memory, no unshuffling and no checksums."""
    remaining = iter(frames)

    def work(_: int) -> None:
        decompressor = zstandard.ZstdDecompressor()
        for frame in remaining:
            decompressor.decompress(frame)

    with ThreadPoolExecutor(Source.threads) as pool:
        list(pool.map(work, range(Source.threads)))
