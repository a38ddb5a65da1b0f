"""Counts that show on any machine what the GIL costs on one with many cores."""

import _thread
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

import h5ckpt
from benchmarks.harness import Bench
from benchmarks.states import SIZES, Training, Transformer, holder
from h5ckpt._storage.records import RecordStore
from h5ckpt._storage.sources import Source, local_pace
from h5ckpt._tensors import devices

MIB = 1 << 20


@contextmanager
def as_on_many_cores() -> Iterator[None]:
    threads, job_bytes, max_run_bytes = local_pace(16)
    with (
        mock.patch.multiple(Source, threads=threads, job_bytes=job_bytes, max_run_bytes=max_run_bytes),
        mock.patch.multiple(RecordStore, threads=threads, job_bytes=job_bytes),
    ):
        yield


@contextmanager
def profiled(profile: Callable[..., None]) -> Iterator[None]:
    """Profile this thread, and those that h5ckpt starts, which `threading.setprofile` does not reach."""
    start = _thread.start_new_thread

    def start_profiled(function: Callable[..., None], arguments: tuple[Any, ...]) -> int:
        return start(lambda: (sys.setprofile(profile), function(*arguments)), ())

    with mock.patch.object(_thread, "start_new_thread", start_profiled):
        threading.setprofile(profile)
        sys.setprofile(profile)
        try:
            yield
        finally:
            sys.setprofile(None)
            threading.setprofile(None)


def count_calls(work: Callable[[], object]) -> int:
    """Count the calls of Python and C functions on all threads."""
    work()  # imports and caches
    counter = itertools.count()
    with profiled(lambda frame, event, function: event in ("call", "c_call") and next(counter)):
        work()
    return next(counter)


def count_torch_calls(work: Callable[[], object]) -> int:
    """Count the calls that h5ckpt's reading threads make into torch, or into the simulator that stands in for it."""
    work()
    counter, package = itertools.count(), os.path.dirname(h5ckpt.__file__)

    def is_reading(frame: Any) -> bool:
        is_ours = frame.f_code.co_filename.startswith(package)
        return is_ours and any(outer.f_code.co_name == "_serve" for outer, _ in traceback.walk_stack(frame))

    def profile(frame: Any, event: str, function: Any) -> None:
        if event == "c_call":
            is_torchs = (function.__module__ or "").startswith("torch") or isinstance(function.__self__, torch.Tensor)
        elif event == "call":
            module, frame = frame.f_globals.get("__name__", ""), frame.f_back
            is_torchs = module.startswith(("torch", "simulator.streams"))
        if event in ("call", "c_call") and is_torchs and is_reading(frame):
            next(counter)

    with profiled(profile):
        work()
    return next(counter)


def _sending(bench: Bench) -> None:
    sizes = SIZES["tiny" if bench.tiny else "medium"]
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in Transformer(*sizes).state_dict().items()}
    target = [{name: torch.empty(shape, device=bench.device) for name, shape in shapes.items()} for _ in range(3)]
    nbytes = h5ckpt.save(target, file := bench.folder / "calls.h5", fsync=False).nbytes
    with as_on_many_cores():
        calls = count_torch_calls(lambda: h5ckpt.load_into(target, file))
    pinned = sum(len(buffer.view) for buffer in devices.idle_pinned_buffers)
    print(
        f"\nLoading {nbytes / 1e9:.2f} GB to the GPU, 16 reading threads pin {pinned / MIB:.0f} MiB (at most 256), ",
        end="",
    )
    print(f"and make {calls * 16 * MIB / nbytes:.2f} calls into torch for each 16 MiB (at most 4).")


def restoring(bench: Bench) -> None:
    if bench.device.type == "cuda":
        return _sending(bench)
    training, file = Training(bench), bench.folder / "calls.h5"
    flat = holder({name.replace(".", "_"): tensor for name, tensor in training.tensors().items()})
    model = training.model
    both = {"model": model, "optimizer": training.optimizer}
    print("\n| Python and C calls for each MiB, with 16 threads | Calls | At most |\n|---|---:|---:|")
    for name, target, most in (
        ("load_into, the tensors of a model and its AdamW", flat, 50),
        ("load_into, a model", model, 50),
        ("load_into, a model and its optimizer", both, None),
        ("load_state_dict(lazy), the tensors of a model and its AdamW", flat, 70),
        ("load_state_dict(lazy), a model", model, 70),
    ):
        nbytes = h5ckpt.save(target, file, fsync=False).nbytes
        with as_on_many_cores():
            if name.startswith("load_into"):
                calls = count_calls(lambda target=target: h5ckpt.load_into(target, file))
            else:
                calls = count_calls(lambda target=target: target.load_state_dict(h5ckpt.load(file)))
        print(f"| {name} | {calls * MIB / nbytes:.0f} | {most or ''} |")
