"""Fuzz the restricted unpickler with mutated torch.save files.

Every input must load or raise CheckpointError, quickly and within a cap on memory, and must import and run nothing.
"""

import argparse
import collections
import datetime
import io
import itertools
import pathlib
import pickletools
import random
import sys
import zipfile
from typing import Any

import fuzzing
import numpy as np
import torch

import h5ckpt

MEMORY_CAP_BYTES = 3 << 30
# Calling any of these leaves a trace: in `calls`, or as an audit event.
BAIT = [
    b"c__main__\nbait\n",
    b"cos\nmkdir\n",
    b"cbuiltins\neval\n",
    b"cbuiltins\nopen\n",
    b"cthis\ns\n",
    b"cbuiltins\n__import__\n",
]
NUMBERS = [
    b"J\xff\xff\xff\x7f",
    b"J\xff\xff\xff\xff",
    b"K\x00",
    b"\x8a\x08" + b"\xff" * 7 + b"\x3f",
    b"N",
    b"\x88",
    b"G" + b"\x7f" * 8,
]
calls: list[str] = []


def bait(*arguments: Any) -> None:
    calls.append("bait")


class Baited:
    def __reduce__(self) -> Any:
        return bait, ("1",)


def watch(event: str, arguments: tuple[Any, ...]) -> None:
    is_bait_import = event == "import" and arguments[0] == "this"
    if is_bait_import or event in ("pickle.find_class", "os.mkdir", "os.system", "subprocess.Popen"):
        calls.append(f"{event} {arguments[:2]}")


def trees() -> list[Any]:
    base = torch.arange(24.0).view(2, 3, 4)
    quantized = torch.quantize_per_tensor(base, 0.5, 0, torch.qint8)
    return [
        torch.nn.BatchNorm1d(2).state_dict(),
        [
            base,
            base[1].t(),
            torch.nn.Parameter(base),
            base.to(torch.float8_e5m2),
            torch.empty(2, device="meta"),
            Baited(),
        ],
        [
            base.to_sparse(),
            base[0].to_sparse_csr(),
            quantized,
            torch.Size([1]),
            torch.device("cpu"),
            torch.int8,
            Baited(),
        ],
        [
            np.float32(2),
            np.arange(6).reshape(2, 3).T,
            np.array(["a", None]),
            np.datetime64(1, "s"),
            np.random.default_rng(1),
        ],
        argparse.Namespace(a={1, 2}, b=b"\xff", c=pathlib.Path("a"), d=datetime.datetime(2000, 1, 1), e=range(3), f=1j),
        [
            collections.defaultdict(list, a=[1]),
            collections.deque([1], 2),
            collections.Counter("a"),
            bytearray(2),
            Baited(),
        ],
    ]


class Seed:
    """A file, with its main pickle cut into operations."""

    def __init__(self, tree: Any, protocol: int, is_zip: bool) -> None:
        torch.save(tree, buffer := io.BytesIO(), pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
        self.members, self.before = {}, b""
        if is_zip:
            with zipfile.ZipFile(buffer) as archive:
                self.members = {name: archive.read(name) for name in archive.namelist()}
            buffer = io.BytesIO(self.members["archive/data.pkl"])
        buffer.seek(0)
        for _ in range(1 if is_zip else 4):
            starts = [start for *_, start in pickletools.genops(buffer)] + [buffer.tell()]
        data = buffer.getvalue()
        self.before, self.after = data[: starts[0]], data[starts[-1] :]
        self.operations = [data[start:stop] for start, stop in itertools.pairwise(starts)]

    def mutant(self, chance: random.Random, pool: list[bytes]) -> bytes:
        operations = self.operations.copy()
        for _ in range(chance.choice([1, 1, 1, 2, 5])):
            at = chance.randrange(len(operations))
            old = operations[at]
            alike = [other for other in chance.sample(pool, 40) if other[:1] == old[:1]] or [old]
            flipped = bytearray(old or b"N")
            flipped[chance.randrange(len(flipped))] = chance.randrange(256)
            swaps = [alike, alike, BAIT if old[:1] == b"c" else NUMBERS, pool, [b"", old * 2, bytes(flipped)]]
            operations[at] = chance.choice(chance.choice(swaps))
        data = self.before + b"".join(operations) + self.after
        if not self.members:
            return data
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in {**self.members, "archive/data.pkl": data}.items():
                archive.writestr(name, content)
        return buffer.getvalue()


def main() -> None:
    numbers = fuzzing.begin(__doc__)
    seeds = [Seed(tree, *form) for tree in trees() for form in ((2, True), (4, True), (2, False))]
    pool = [operation for seed in seeds for operation in seed.operations]
    routes = [h5ckpt.load, h5ckpt.load, h5ckpt.inspect, h5ckpt.verify, h5ckpt.numpy.load]

    def attempt(chance: random.Random) -> None:
        data = chance.choice(seeds).mutant(chance, pool)
        try:
            chance.choice(routes)(io.BytesIO(data))
        finally:
            made = calls.copy()
            calls.clear()
            assert not made, made

    sys.dont_write_bytecode = True  # a first import would make a folder, and so trip the hook
    sys.addaudithook(watch)
    fuzzing.run(numbers, attempt, MEMORY_CAP_BYTES)


if __name__ == "__main__":
    main()
