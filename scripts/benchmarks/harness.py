"""Interleaved timing, cache control and reporting."""

import gc
import importlib.util
import json
import os
import platform
import random
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch


@dataclass
class Bench:
    folder: Path
    device: torch.device
    repeats: int
    tiny: bool
    is_brief: bool = False  # only the headline comparisons
    json_file: Path | None = None
    results: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def time(
        self, contenders: Mapping[str, Callable[[], object]], before: Callable[[str], object] = lambda name: None
    ) -> dict[str, list[float]]:
        """Run each contender once unmeasured, then `repeats` times, in a new order each round."""
        timings: dict[str, list[float]] = {name: [] for name in contenders}
        for round_number in range(self.repeats + 1):
            for name in random.Random(round_number).sample(list(contenders), len(contenders)):
                before(name)
                gc.collect()
                self.synchronize()
                started = time.perf_counter()
                result = contenders[name]()
                self.synchronize()
                timings[name].append(time.perf_counter() - started)
                del result  # freeing it is not part of the work
        return {name: seconds[1:] for name, seconds in timings.items()}

    def report(self, title: str, timings: dict[str, list[float]]) -> None:
        """The first contender is ours, and ratios are its median over each other's."""
        self.results[title] = timings
        if self.json_file is not None:
            self.json_file.write_text(json.dumps(self.results, indent=1))
        own_name, own = next((name, statistics.median(seconds)) for name, seconds in timings.items())
        print(f"\n| {title} | Median ms | Range | {own_name} / this |\n|---|---:|---:|---:|")
        for name, seconds in timings.items():
            median = statistics.median(seconds)
            ratio = f"{own / median:.2f}" if median > 0 and own > 0 else "-"
            print(
                f"| {name} | {_ms(median)} | {_ms(min(seconds))} to {_ms(max(seconds))} | {ratio} |",
                flush=True,
            )

    def clear(self) -> None:
        for path in self.folder.iterdir():
            remove(path)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.{int(abs(seconds) < 0.01)}f}"


def is_installed(*packages: str) -> bool:
    if absent := [package for package in packages if importlib.util.find_spec(package) is None]:
        print(f"\nLeft out, as it is not installed: {', '.join(absent)}")
    return not absent


def files_at(path: Path) -> list[Path]:
    return list(path.iterdir()) if path.is_dir() else [path]


def sync(path: Path) -> None:
    """Return a peer's file the durability that h5ckpt's has: its data and its name are on the disk."""
    for target in (path, path.parent):
        fd = os.open(target, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    sync(path.parent)


def evict(path: Path) -> None:
    for file in files_at(path):
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path: Path) -> None:
    """Reload from the disk, so that all contenders find the page cache filled in the same way."""
    evict(path)
    buffer = bytearray(16 << 20)
    for file in files_at(path):
        with open(file, "rb", buffering=0) as opened:
            while opened.readinto(buffer):
                pass


def describe_machine(bench: Bench) -> str:
    processor = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.split(": ")[1] for line in lines if line.startswith("model name"))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if bench.folder.is_relative_to(mount.mountpoint)]
    disk = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown file system"
    gpu = torch.cuda.get_device_name(bench.device) if bench.device.type == "cuda" else "no GPU"
    return (
        f"{os.cpu_count()} cores of {processor}, {gpu}, {disk}, torch {torch.__version__}, medians of {bench.repeats}"
    )
