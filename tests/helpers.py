import dataclasses
import datetime
import errno
import json
import multiprocessing
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import traceback
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
import seams
import torch
import xxhash

import h5ckpt
from h5ckpt._tree.stand_ins import StandIn

ROOT = Path(__file__).parent.parent
MB = 1 << 20
ALL_DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and "qint" not in str(d).replace("quint", "qint")},
    key=str,
)
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
WITH_EVERY_DTYPE = ("v1-tensors.h5", "v1-zstd.h5", "v1-lz4.h5")  # of the golden files
HAS_ALL_DTYPES = hasattr(torch, "float4_e2m1fn_x2")
all_dtypes = pytest.mark.skipif(not HAS_ALL_DTYPES, reason="the file holds dtypes that this torch lacks")


def torch_from(version, reason):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"before torch {version}, {reason}")


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.element_size() <= 8:
        tensor = tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.cpu()).view(-1)
    return flat.numpy().tobytes()


def random_tensor(dtype, shape, seed=0):
    """Random bit patterns, so NaNs with payloads too."""
    count = int(np.prod(shape, dtype=object))
    raw = np.random.default_rng(seed).integers(0, 2 if dtype is torch.bool else 256, count * dtype.itemsize, np.uint8)
    return torch.from_numpy(raw).clone().view(dtype).view(shape) if count else torch.empty(shape, dtype=dtype)


def assert_same(got, want, at="root"):
    """Equal in type, order and every bit."""
    if isinstance(want, torch.Tensor):
        assert isinstance(got, torch.Tensor), at
        flags = [(t.dtype, t.shape, t.layout, t.requires_grad, isinstance(t, torch.nn.Parameter)) for t in (got, want)]
        assert flags[0] == flags[1], at
        if want.layout is not torch.strided:
            got, want = got.to_dense(), want.to_dense()
        assert bits(got) == bits(want), at
        return
    got = got._plain() if isinstance(got, StandIn) else got
    assert type(got) is type(want), f"{at}: {type(got)} is not {type(want)}"
    if isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), at
        if want.dtype.hasobject:
            assert_same(got.tolist(), want.tolist(), at)
        else:
            assert got.tobytes() == want.tobytes() or (want.dtype.names and np.array_equal(got, want)), at
    elif isinstance(want, Mapping):
        assert_same(list(got), list(want), f"{at} keys")
        for (key, ours), theirs in zip(got.items(), want.values(), strict=True):
            assert_same(ours, theirs, f"{at}/{key!r:.40}")
        if isinstance(want, defaultdict):
            assert got.default_factory is want.default_factory, at
        if isinstance(want, OrderedDict):
            assert_same(vars(got), vars(want), f"{at} attributes")
    elif isinstance(want, list | tuple | deque):
        assert (len(got), getattr(got, "maxlen", None)) == (len(want), getattr(want, "maxlen", None)), at
        for place, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{at}/{place}")
    elif dataclasses.is_dataclass(want):
        for field in dataclasses.fields(want):
            assert_same(getattr(got, field.name), getattr(want, field.name), f"{at}/{field.name}")
    elif isinstance(want, float | complex):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", want.real, want.imag), at
    else:
        assert got == want, at


def weights(seed=0):
    """A small state with tensors of one block, of several, and of the kind that loads at once."""
    generator = torch.Generator().manual_seed(seed)
    return {
        "model": {
            "big": torch.randn(700, 1000, generator=generator),
            "small": torch.randn(30, 10, generator=generator),
        },
        "other": torch.randn(100, 300, generator=generator).bfloat16(),
        "step": torch.tensor(float(seed)),
        "epoch": seed,
    }


def step_with(optimizer, gradients):
    for layer, gradient in gradients.items():
        layer.weight.grad = torch.full_like(layer.weight, gradient)
    optimizer.step()


def run_python(code, *args, check=True, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert not check or done.returncode == 0, done.stderr
    return done


programs_are_required = False


def need_program(name):
    if shutil.which(name) is None:
        (pytest.fail if programs_are_required else pytest.skip)(f"needs {name}, which scripts/test installs")


def hdf5_tool(*command, plugins=False):
    need_program(command[0])
    environment = {name: value for name, value in os.environ.items() if name != "HDF5_PLUGIN_PATH"}
    if plugins:
        environment["HDF5_PLUGIN_PATH"] = hdf5plugin.PLUGIN_PATH
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, env=environment).stdout


# Real processes that start quickly: each is forked from a server that has imported torch and done nothing else.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["torch", "torch._dynamo", "h5ckpt._load.api", "h5ckpt._restore.into", "h5ckpt.distributed"]
)


def _report(function, args, pipe):
    try:
        pipe.send((function(*args), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def in_process(function, *args, timeout=120):
    """Call a module-level function in a fresh process."""
    ours, theirs = processes.Pipe()
    child = processes.Process(target=_report, args=(function, args, theirs))
    child.start()
    theirs.close()
    try:
        assert ours.poll(timeout), "the process hangs"
        result, failure = ours.recv()
    finally:
        child.join(10)
        child.kill()
    assert failure is None, failure
    return result


def _as_rank(rank, world_size, rendezvous, timeout, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": world_size}
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", datetime.timedelta(seconds=timeout), **options)
    result = function(rank, *args)
    torch.distributed.barrier()
    if torch.__version__ < "2.7":
        time.sleep(0.2)  # it joins gloo's threads while it holds the GIL, which they may still need to free a tensor
    torch.distributed.destroy_process_group()
    return result


def run_ranks(world_size, function, *args, timeout=60):
    """Call `function(rank, *args)` in each process of a gloo group, and give the results by rank."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(world_size) as pool:
        shared = world_size, os.path.join(folder, "rendezvous"), timeout, function, args
        futures = [pool.submit(in_process, _as_rank, rank, *shared) for rank in range(world_size)]
        failures = [str(future.exception()) for future in futures if future.exception()]
        assert not failures, "\n".join(failures)
        return [future.result() for future in futures]


def peak_growth(action):
    """Give how far the resident memory of this process rose during `action`."""

    def status(field):
        return next(
            int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line
        )

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    action()
    return (status("VmHWM") - before) * 1024


def data_offset(path, name):
    with h5py.File(path) as file:
        dataset = file[name].id
        return dataset.get_offset() if file[name].chunks is None else dataset.get_chunk_info(0).byte_offset


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def damage(path, name, at=0):
    flip(path, data_offset(path, name) + at)


def read_spec(path):
    with h5py.File(path) as file:
        return json.loads(file[".h5ckpt/spec"][()].tobytes())


def forge(path, spec=None, table=None):
    """Append a new spec or block table and point a valid seal at it, as a file's author could."""
    data = bytearray(Path(path).read_bytes())
    at = data.index(b"\x89h5ckpt\n")
    words = list(struct.unpack_from("<128Q", data, at))
    for first, raw in ((2, json.dumps(spec).encode() if isinstance(spec, dict) else spec), (5, table)):
        if raw is not None:
            words[first : first + 3] = len(data), len(raw), xxhash.xxh3_64_intdigest(raw)
            data += raw
    words[1] = len(data)
    words[127] = xxhash.xxh3_64_intdigest(struct.pack("<127Q", *words[:127]))
    struct.pack_into("<128Q", data, at, *words)
    Path(path).write_bytes(data)


def assert_same_tensors(got, want):
    """Like `assert_same` for flat dicts, whatever their order and class."""
    assert_same(*({key: tensors[key].detach() for key in sorted(tensors)} for tensors in (got, want)))


def without_paths(message):
    """A test's folder is named after the test, so it would match nearly any pattern."""
    return re.sub(r"(?<![\w/:])/\S+", "", str(message))


def complains(call, about):
    """Tell whether `call` gives a CheckpointError or a warning that matches `about`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            call()
        except h5ckpt.CheckpointError as error:
            if not re.search(about, without_paths(error)):
                raise
            return True
    return any(re.search(about, without_paths(warning.message)) for warning in caught)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return found


def cli(*arguments):
    from h5ckpt._cli.main import main

    return main(list(map(str, arguments)))


def right_now():
    """A context in which a test sees the disk as another process would, without waiting for pending saves."""
    from h5ckpt._runtime import threads

    return threads.working_as(is_ours=True)


def names_now(folder, pattern="*"):
    """The visible names in a folder, without waiting for pending saves."""
    with right_now():
        return sorted(path.name for path in Path(folder).glob(pattern) if not path.name.startswith("."))


class SlowStore:
    """Lets a test hold up or fail the copies to a durable directory, which then run on a thread."""

    def __init__(self, monkeypatch):

        self.is_open, self.is_down, self.was_asked = threading.Event(), False, threading.Event()
        self.is_open.set()

        def gated(*_):
            self.was_asked.set()
            assert self.is_open.wait(60)
            if self.is_down:
                raise OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN))

        seams.intercept(monkeypatch, "copy_file", gated)
        seams.tune(monkeypatch, can_start_uploader=lambda: False, copy_retry_seconds=0.01)
