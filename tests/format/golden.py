"""What the golden files hold. Files and states are only ever added: run this to write those that are missing."""

import argparse
import dataclasses
import datetime
import enum
import fractions
import importlib
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import hdf5plugin
import numpy as np
import torch
from helpers import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import h5ckpt
from h5ckpt.distributed import PerRank

FOLDER = Path(__file__).parent / "golden_files"


class Span(NamedTuple):
    low: int
    high: int


@dataclasses.dataclass
class Settings:
    span: Span
    rate: float


class Phase(enum.Enum):
    WARM_UP = 1


class Config(dict):
    pass


class History(list):
    pass


def pattern(dtype, *shape):
    """Values that depend on no random generator."""
    count = int(np.prod(shape)) * dtype.itemsize
    return (torch.arange(count) * 7 % (2 if dtype is torch.bool else 61)).to(torch.uint8).view(dtype).view(shape)


def tensors_v1():
    weight = pattern(torch.float32, 5, 33, 20)
    return {
        "dtypes": {name: pattern(getattr(torch, name), 2, 3) for name in V1_DTYPES if hasattr(torch, name)},
        "weight": weight,
        "tied": weight.detach(),
        "half": pattern(torch.bfloat16, 3001),
        "parameter": torch.nn.Parameter(pattern(torch.float64, 4)),
        "channels_last": pattern(torch.int16, 2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "scalar": torch.tensor(7.0),
        "empty": torch.empty(0, 3),
        "flat": pattern(torch.uint8, 2, *[1] * 32, 3),
        "sparse": torch.eye(3).to_sparse(),
        "names": {0: torch.ones(1), "0": torch.zeros(1), "a/b%": torch.ones(2), "": torch.ones(3)},
    }


def values_v1():
    ordered = OrderedDict(a=1)
    ordered._metadata = {"": {"version": 1}}
    return {
        "scalars": [None, True, 3, -(2**70), 0.1, float("inf"), 1j, "é", "\udc80", b"\0", bytearray(b"a"), ...],
        "containers": [ordered, defaultdict(list, a=[1]), Counter(a=2), (1,), {1, "a"}, deque([1], 2), frozenset()],
        "others": [range(1, 9, 2), slice(1, None), PurePosixPath("/a"), argparse.Namespace(a=1), {(1, None): 2}],
        "torch": [torch.float16, torch.device("cuda:1"), torch.Size([1, 2])],
        "numpy": [np.arange(6).reshape(2, 3), np.arange(2, dtype=">f4"), np.array(["ab", "c"]), np.float32(2)],
        "long": [list(range(4100)), bytes(5000)],
        "classes": [Settings(Span(1, 2), 0.5), Phase.WARM_UP],
        "pickled": fractions.Fraction(1, 3),
    }


def sharded_v1():
    whole = pattern(torch.float32, 5, 7)
    return {
        "rows": whole,
        "columns": whole.bfloat16(),
        "tied": whole,
        "values": {1: np.arange(3), 2: ()},
        "own": [0, 10],
    }


def write_sharded_v1(rank, folder):
    state, mesh = sharded_v1(), init_device_mesh("cpu", (2,))
    state["rows"] = state["tied"] = distribute_tensor(state["rows"], mesh, [Shard(0)])
    state["columns"] = distribute_tensor(state["columns"], mesh, [Shard(1)])
    h5ckpt.distributed.save({**state, "own": PerRank(10 * rank)}, folder)


def variants_v1():
    """As one process sees it."""
    whole = pattern(torch.float32, 5, 7)
    return {"same": whole, "table": [whole, whole + 1], "cursor": 100, "shape": [whole[:1], {"a": whole}], "late": 1}


def write_variants_v1(rank, folder):
    state = {name: own[rank] if isinstance(own, list) else own for name, own in variants_v1().items()}
    h5ckpt.distributed.save({**state, "cursor": 101} if rank else {n: state[n] for n in state if n != "late"}, folder)


def subclasses_v1():
    config, mirrored = Config(rate=0.5, history=History([1, 2])), Config(depth=3)
    config.note, mirrored.__dict__ = "an attribute", mirrored
    return {"config": config, "mirrored": mirrored}


def based_v1():
    weight = tensors_v1()["weight"]
    return {"renamed": weight, "tied": weight, "new": pattern(torch.int32, 300)}


def run_step_v1(step=3):
    return {"frozen": pattern(torch.float32, 6, 700), "trained": pattern(torch.int64, 6, 100) + step, "step": step}


def write_run_v1(path):
    with h5ckpt.CheckpointManager(path.parent, incremental=True, keep_last=1) as manager:
        for step in (1, 2, 3):
            manager.save(step, run_step_v1(step))


def write_sharded_run_v1(rank, path):
    mesh = init_device_mesh("cpu", (2,))
    with h5ckpt.CheckpointManager(path.parent, incremental=True, sharded=True, keep_last=1) as manager:
        for step in (1, 2, 3):
            state = run_step_v1(step)
            state.update({name: distribute_tensor(state[name], mesh, [Shard(0)]) for name in ("frozen", "trained")})
            manager.save(step, state)


def history_v1(value=torch.nan):
    return {"weight": torch.tensor([1.0, value]), "mask": torch.tensor([-torch.inf])}


def write_history_v1(path):
    """Step 3 is abandoned, and step 2 has diverged."""
    with h5ckpt.CheckpointManager(path.parent) as manager:
        for step, value in ((1, 1.0), (3, 3.0), (2, torch.nan)):
            manager.save(step, history_v1(value))


def torch_compatible_v1():
    tensors, values = tensors_v1(), values_v1()
    tensors["dtypes"] = {name: tensors["dtypes"][name] for name in ("bool", "bfloat16", "uint16", "float8_e5m2")}
    del values["numpy"][1]  # NumPy unpickles an array in the machine's byte order
    tensors["parameter"].note = "an attribute"
    values["more"] = [np.dtype([("a", "i4", (2,))]), np.array([1, "a"], object), [0.5] * 4100, torch.sparse_coo]
    return {**tensors, **values, **subclasses_v1(), "date": datetime.date(2020, 1, 2)}


def views_v1():
    flat, image = pattern(torch.float32, 600), pattern(torch.int16, 2, 3, 4, 5)
    return {
        "part": flat[100:112].view(3, 4),
        "flat": flat,
        "columns": flat.view(20, 30)[:, :7],
        "channels_last": image.contiguous(memory_format=torch.channels_last),
        "empty": torch.empty(0, 2),
    }


@dataclasses.dataclass
class Holder(Exception):
    """Its base class leaves only pickle to save it."""

    weight: torch.Tensor

    def __reduce__(self):
        return Holder, (self.weight,)

    def __eq__(self, other):
        return torch.equal(self.weight, other.weight) and self.weight.stride() == other.weight.stride()


def pickled_storages_v1():
    return {"holder": Holder(pattern(torch.bfloat16, 3, 4).t()), "ids": defaultdict(History, a=[1])}


def weights_v1():
    return {"weight": pattern(torch.float32, 5, 33), "bias": pattern(torch.bfloat16, 7), "empty": torch.empty(0)}


def on_two_ranks(write):
    return lambda path: run_ranks(2, write, path)


V1_DTYPES = """
    bfloat16 bits16 bits1x8 bits2x4 bits4x2 bits8 bool complex128 complex32 complex64 float16 float32
    float4_e2m1fn_x2 float64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu int1 int16
    int2 int3 int32 int4 int5 int6 int64 int7 int8 uint1 uint16 uint2 uint3 uint32 uint4 uint5 uint6 uint64 uint7
    uint8
""".split()  # noqa: SIM905
_SMALL_BLOCKS = h5ckpt.SaveArgs(chunk_byte_size=1000)
FILES = {
    "v1-tensors.h5": (tensors_v1, {"args": _SMALL_BLOCKS, "metadata": {"note": "golden"}}),
    "v1-zstd.h5": (tensors_v1, {"args": _SMALL_BLOCKS, "compression": "zstd"}),
    "v1-lz4.h5": (tensors_v1, {"compression": hdf5plugin.LZ4(), "checksum": False}),
    "v1-values.h5": (values_v1, {}),
    "v1-sharded": (sharded_v1, on_two_ranks(write_sharded_v1)),
    "v1-subclasses.h5": (subclasses_v1, {}),
    "v1-based.h5": (based_v1, {"args": _SMALL_BLOCKS, "base": FOLDER / "v1-tensors.h5"}),
    "v1-run/step-3.h5": (run_step_v1, write_run_v1),
    "v1-sharded-run/step-3": (run_step_v1, on_two_ranks(write_sharded_run_v1)),
    "v1-torch.pt": (torch_compatible_v1, {"args": _SMALL_BLOCKS}),
    "v1-views.pt": (views_v1, {"args": _SMALL_BLOCKS}),
    "v1-pickled-storages.h5": (pickled_storages_v1, {}),
    "v1-weights.safetensors": (weights_v1, {}),
    "v1-variants": (variants_v1, on_two_ranks(write_variants_v1)),
    "v1-history/step-2.h5": (history_v1, write_history_v1),
}


def write_missing():
    for name, (state, how) in FILES.items():
        if not (FOLDER / name).exists():
            how(FOLDER / name) if callable(how) else h5ckpt.save(state(), FOLDER / name, **how)


if __name__ == "__main__":
    importlib.import_module("golden").write_missing()  # so that the classes are saved under this module's name
