"""Saving and loading single files."""

import importlib.util
import mmap
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import xxhash

import h5ckpt
from benchmarks.harness import Bench, evict, is_installed, remove, sync, warm
from benchmarks.states import Training, holder
from h5ckpt._storage.sources import Source

_RAW_BYTES = 8 << 20
_RAW_THREADS = 4
_BLOCK_BYTES = 1 << 20
_LEFT_OUT_WHEN_BRIEF = {
    "h5ckpt direct",
    "h5ckpt buffered",
    "DCP",
    "raw disk",
    "torch.save",
    "torch.load",
    "torch.load(mmap=True)",
}
_READS_FILE_OF = {"torch.load": "torch.save", "torch.load(mmap=True)": "torch.save", "fastsafetensors": "safetensors"}
_NOISE = os.urandom(_RAW_BYTES)


def _raw_io(path: Path, nbytes: int, flags: int, call: Callable[..., int]) -> None:
    """Move `nbytes` between a file and one reused buffer for each thread: no tensors, no checksums, no format."""
    fd = os.open(path, flags, 0o666)
    writing = bool(flags & os.O_WRONLY)
    if writing:
        os.posix_fallocate(fd, 0, nbytes)

    def work(first: int) -> None:
        buffer = mmap.mmap(-1, _RAW_BYTES, flags=mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        if writing:
            buffer.write(_NOISE)
        for offset in range(first * _RAW_BYTES, nbytes, _RAW_THREADS * _RAW_BYTES):
            call(fd, [buffer], offset)

    with ThreadPoolExecutor(_RAW_THREADS) as pool:
        list(pool.map(work, range(_RAW_THREADS)))
    os.close(fd)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _gather_hash_and_write(state: np.ndarray, fd: int, buffers: list[mmap.mmap], offset: int) -> int:
    """The least that a direct save with checksums must do for each buffer."""
    part = state[offset : offset + _RAW_BYTES]
    np.frombuffer(buffers[0], np.uint8)[: len(part)] = part
    xxhash.xxh3_64().update(buffers[0])
    return os.pwritev(fd, buffers, offset)


def _blocks_by_tensor(model: torch.nn.Module) -> list[list[tuple[int, memoryview]]]:
    """Cut a model's memory into blocks, each with its offset in a file that has them end to end."""
    views = [_bytes_of(tensor).numpy().data for tensor in model.state_dict().values()]
    return [
        [(offset + start, view[start : start + _BLOCK_BYTES]) for start in range(0, len(view), _BLOCK_BYTES)]
        for offset, view in zip(accumulate(map(len, views), initial=0), views, strict=False)
    ]


def _read_and_hash(path: Path, groups: list[list[tuple[int, memoryview]]]) -> None:
    """The least that a verified restore must do, on as many threads as h5ckpt uses, one group after another."""
    fd = os.open(path, os.O_RDONLY)

    def work(remaining: Iterator[tuple[int, memoryview]]) -> None:
        for offset, block in remaining:
            os.preadv(fd, [block], offset)
            state = xxhash.xxh3_64()
            state.update(block)  # releases the GIL
            state.intdigest()

    with ThreadPoolExecutor(Source.threads) as pool:
        for blocks in groups:
            remaining = iter(blocks)
            helpers = [pool.submit(work, remaining) for _ in blocks[1 : Source.threads]]
            work(remaining)
            for helper in helpers:
                helper.result()
    os.close(fd)


def save_file(tensors: dict[str, torch.Tensor], path: Path) -> None:
    import_module("safetensors.torch").save_file(tensors, path)


def load_file(path: Path, device: str = "cpu") -> dict[str, torch.Tensor]:
    load = import_module("safetensors.torch").load_file
    if "simulator" in sys.modules:  # it has no pinned allocator, which safetensors would use
        return {name: tensor.to(device) for name, tensor in load(path).items()}
    return load(path, device)


def _has_gds(saver: h5ckpt.Saver, path: Path) -> bool:
    """A save that falls back would be timed under the wrong name."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        saver.save(torch.ones(1, device="cuda"), path)
    refusals = [str(warning.message) for warning in caught if "GPUDirect" in str(warning.message)]
    print(*refusals)
    return not refusals


def large_state(bench: Bench) -> None:
    tensors = _training_tensors(bench)
    durable_saves(bench, tensors)
    loads(bench, tensors)


def _training_tensors(bench: Bench) -> dict[str, torch.Tensor]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    tensors = {name.replace(".", "_"): tensor for name, tensor in Training(bench).tensors().items()}
    print(f"\n{sum(tensor.nbytes for tensor in tensors.values()) / 1e9:.2f} GB in {len(tensors)} tensors")
    return tensors


def _chosen(bench: Bench, contenders: dict[str, Callable[[], object]]) -> dict[str, Callable[[], object]]:
    left_out = set() if importlib.util.find_spec("safetensors") else {"safetensors"}
    left_out |= _LEFT_OUT_WHEN_BRIEF if bench.is_brief else set()
    return {name: work for name, work in contenders.items() if name not in left_out}


def _file_of(bench: Bench, contender: str) -> Path:
    name = contender.split(",")[0]
    return bench.folder / _READS_FILE_OF.get(name, name)


def durable_saves(bench: Bench, tensors: dict[str, torch.Tensor] | None = None) -> None:
    tensors = tensors or _training_tensors(bench)
    nbytes, at = sum(tensor.nbytes for tensor in tensors.values()), partial(_file_of, bench)

    def raw_write(name: str, flags: int, call: Callable[..., int] = os.pwritev) -> None:
        _raw_io(at(name), nbytes, os.O_WRONLY | os.O_CREAT | flags, call)
        sync(at(name))

    savers = {
        "h5ckpt": lambda: h5ckpt.save(tensors, at("h5ckpt")),
        "h5ckpt direct": lambda: h5ckpt.Saver(writer="direct").save(tensors, at("h5ckpt direct")),
        "h5ckpt buffered": lambda: h5ckpt.Saver(writer="buffered").save(tensors, at("h5ckpt buffered")),
        "safetensors": lambda: (save_file(tensors, at("safetensors")), sync(at("safetensors"))),
        "torch.save": lambda: (torch.save(tensors, at("torch.save")), sync(at("torch.save"))),
        "DCP": lambda: (dcp.save(tensors, checkpoint_id=at("DCP")), sync(at("DCP"))),
        "raw disk direct": lambda: raw_write("raw disk direct", os.O_DIRECT),
        "raw disk": lambda: raw_write("raw disk", 0),
    }
    if bench.device.type == "cpu" and not bench.is_brief:
        gathering = partial(_gather_hash_and_write, torch.cat(list(map(_bytes_of, tensors.values()))).numpy())
        savers["raw copy and XXH3"] = partial(raw_write, "raw copy and XXH3", os.O_DIRECT, gathering)
    if bench.device.type == "cuda" and _has_gds(gds := h5ckpt.Saver(writer="gds"), at("h5ckpt gds")):
        savers["h5ckpt gds"] = lambda: gds.save(tensors, at("h5ckpt gds"))
    bench.report("Durable save", bench.time(_chosen(bench, savers), lambda name: remove(at(name))))
    remove(at("h5ckpt gds"))


def loads(bench: Bench, tensors: dict[str, torch.Tensor] | None = None) -> None:
    """By itself it writes only the files that its brief form reads."""
    tensors, at = tensors or _training_tensors(bench), partial(_file_of, bench)
    nbytes, device, model = sum(tensor.nbytes for tensor in tensors.values()), bench.device, holder(tensors)
    writers = {
        "h5ckpt": lambda: h5ckpt.save(tensors, at("h5ckpt"), fsync=False),
        "safetensors": lambda: save_file(tensors, at("safetensors")),
    }
    if has_flashpack := device.type == "cuda" and "simulator" not in sys.modules and is_installed("flashpack"):
        writers["flashpack"] = lambda: import_module("flashpack").pack_to_file(tensors, str(at("flashpack")), None)
    for name, write in _chosen(bench, writers).items():
        if not at(name).exists():
            write()
    for name in ("h5ckpt", "safetensors", "torch.save", "DCP", "flashpack"):
        if at(name).exists():
            warm(at(name))
    loaders = {
        "h5ckpt": lambda: h5ckpt.load(at("h5ckpt"), device),
        "torch.load": lambda: torch.load(at("torch.save"), device),
        "safetensors": lambda: _owned(load_file(at("safetensors"), str(device))),
    }
    if device.type == "cuda" and is_installed("safetensors", "fastsafetensors"):
        loaders["fastsafetensors"] = lambda: _fastsafetensors(at("safetensors"), device)
    if has_flashpack:  # it verifies nothing, and gives views of one block
        read = import_module("flashpack.deserialization").read_flashpack_file
        loaders["flashpack"] = lambda: read(str(at("flashpack")), device)
    bench.report("Eager load, warm", bench.time(_chosen(bench, loaders)))
    bench.report("A process's first eager load, warm", {"h5ckpt": [_first_load(at("h5ckpt"), device)]})

    restorers = {
        "h5ckpt": lambda: h5ckpt.load_into(model, at("h5ckpt")),
        "h5ckpt, load_state_dict(lazy)": lambda: model.load_state_dict(h5ckpt.load(at("h5ckpt"))),
        "torch.load": lambda: model.load_state_dict(torch.load(at("torch.save"), device)),
        "torch.load(mmap=True)": lambda: model.load_state_dict(torch.load(at("torch.save"), "cpu", mmap=True)),
        "safetensors": lambda: model.load_state_dict(load_file(at("safetensors"))),
        "DCP": lambda: dcp.load(model.state_dict(), checkpoint_id=at("DCP")),
    }
    if device.type == "cpu":
        by_tensor = _blocks_by_tensor(model)
        together = [list(chain.from_iterable(by_tensor))]
        restorers["raw preadv and XXH3"] = lambda: _read_and_hash(at("h5ckpt"), together)
        restorers["raw preadv and XXH3, tensor by tensor"] = lambda: _read_and_hash(at("h5ckpt"), by_tensor)
    bench.report("Restore into a model, warm", bench.time(_chosen(bench, restorers)))

    if device.type == "cuda":
        on_host = holder({name: tensor.cpu() for name, tensor in tensors.items()})
        to_host = {
            "h5ckpt": lambda: h5ckpt.load_into(on_host, at("h5ckpt")),
            "safetensors": lambda: on_host.load_state_dict(load_file(at("safetensors"))),
        }
        bench.report("Restore into host tensors, warm", bench.time(_chosen(bench, to_host)))
    if bench.is_brief:
        return
    mappers = {
        'h5ckpt, "mmap", verify=False': lambda: _sums(h5ckpt.load(at("h5ckpt"), "mmap", verify=False)),
        "safetensors": lambda: _sums(load_file(at("safetensors"))),
        'h5ckpt, "mmap"': lambda: _sums(h5ckpt.load(at("h5ckpt"), "mmap")),
    }
    bench.report("Map the file and sum every tensor, warm", bench.time(_chosen(bench, mappers)))

    loaders["raw disk"] = lambda: _raw_io(at("raw disk"), nbytes, os.O_RDONLY, os.preadv)
    loaders["h5ckpt, load_state_dict(lazy)"] = restorers["h5ckpt, load_state_dict(lazy)"]
    bench.report("Eager load, cold", bench.time(_chosen(bench, loaders), lambda name: evict(at(name))))


def _first_load(file: Path, device: torch.device) -> float:
    """Starting torch and the device is not counted. Importing h5ckpt is not either, but all that it sets up is."""
    program = (
        "import sys, time, torch; from h5ckpt import load; torch.zeros(1, device=sys.argv[2]); "
        "began = time.perf_counter(); tree = load(*sys.argv[1:]); print(time.perf_counter() - began)"
    )
    program = "import simulator; simulator.install(); " * ("simulator" in sys.modules) + program
    return float(subprocess.check_output([sys.executable, "-c", program, file, str(device)]))


def _sums(tensors: dict[str, torch.Tensor]) -> object:
    return tensors, [tensor.sum() for tensor in tensors.values()]


def _owned(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """On a CPU safetensors only maps its file. An eager load has read the bytes, and no longer needs the file."""
    return {name: tensor.clone() if tensor.is_cpu else tensor for name, tensor in tensors.items()}


def _fastsafetensors(path: Path, device: torch.device) -> object:
    from fastsafetensors import fastsafe_open

    with fastsafe_open(filenames=[str(path)], nogds=True, device=f"cuda:{device.index or 0}") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def many(count: int, elements: int = 256) -> dict[str, torch.Tensor]:
    return {f"layers.{number}.weight": torch.randn(elements) for number in range(count)}


def small_tensors(bench: Bench) -> None:
    tensors, at = many(100 if bench.tiny else 10_000), bench.folder.joinpath
    savers = {
        "h5ckpt": lambda: h5ckpt.save(tensors, at("h5ckpt")),
        "h5ckpt, first save": lambda: h5ckpt.Saver().save(tensors, at("h5ckpt, first save")),
        "h5ckpt.h5": lambda: h5ckpt.save(tensors, at("h5ckpt.h5")),
        "first save.h5": lambda: h5ckpt.Saver().save(tensors, at("first save.h5")),
        "torch.save": lambda: (torch.save(tensors, at("torch.save")), sync(at("torch.save"))),
        "safetensors": lambda: (save_file(tensors, at("safetensors")), sync(at("safetensors"))),
    }
    bench.report(
        f"Repeated save of {len(tensors):,} tensors of 1 kB", bench.time(savers, lambda name: remove(at(name)))
    )
    openers = {
        "h5ckpt": lambda: h5ckpt.load(at("h5ckpt")),
        "torch.load(mmap=True)": lambda: torch.load(at("torch.save"), mmap=True),
        "safetensors": lambda: load_file(at("safetensors")),
    }
    bench.report(f"Lazy open of {len(tensors):,} tensors", bench.time(openers))
    entries = {f"key {number}": number for number in range(1000 if bench.tiny else 1_000_000)}
    savers = {
        "h5ckpt": lambda: h5ckpt.save(entries, at("h5ckpt")),
        "h5ckpt.h5": lambda: h5ckpt.save(entries, at("h5ckpt.h5")),
        "torch.save": lambda: (torch.save(entries, at("torch.save")), sync(at("torch.save"))),
    }
    bench.report(f"Save of a dict of {len(entries):,} ints", bench.time(savers, lambda name: remove(at(name))))
