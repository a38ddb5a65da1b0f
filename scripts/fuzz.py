"""Fuzz the parsers of the seal, the spec and the block table, with checksums recomputed so that inputs get past them.

Every input must load or raise CheckpointError, quickly and within a cap on memory. In a torch-compatible file, any
change to the bytes that only zip readers see must fail `verify`.
"""

import contextlib
import copy
import io
import json
import random
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fuzzing
import torch
from torch.utils._pytree import tree_leaves
from xxhash import xxh3_64_intdigest as xxh3

import h5ckpt
from h5ckpt._cli.entries import entries_of, value_text
from h5ckpt._errors import malformed
from h5ckpt._format.zips import header_bytes
from h5ckpt._load.opening import open_checkpoint
from h5ckpt._storage import locate

GOLDEN = Path(__file__).parent.parent / "tests/format/golden_files"
NUMBERS = [0, 1, 2, 3, 7, 32, 33, 255, 4096, 2**31, 2**32, 2**53, 2**62, 2**63, 2**64 - 1]
ODDITIES = [None, True, -1, 0.5, 10**30, "", "a/../b", "\0", "\udc80", "|O", "V999999999", "os:system", [], {}, [[]]]
MEMORY_CAP_BYTES = 2 << 30


class Seed:
    """A valid file, into which a changed spec, table and seal can be put."""

    def __init__(self, data: bytes, folder: Path | None = None) -> None:
        self.data, self.folder, self.seal_at = data, folder, data.index(b"\x89h5ckpt\n")
        self.words = struct.unpack_from("<128Q", data, self.seal_at)
        self.spec, self.table = (data[self.words[at] :][: self.words[at + 1]] for at in (2, 5))

    def mutant(self, chance: random.Random, parts: list[Any]) -> bytes:
        spec, table, words = self.spec, self.table, list(self.words)
        target = chance.choices(["json", "text", "table", "seal"], [14, 1, 4, 1])[0]
        if target == "json":
            spec = mutate_json(json.loads(spec), chance, parts)
        elif target == "text":
            at = chance.randrange(len(spec))
            spec = spec[:at] + chance.randbytes(chance.randrange(3)) + spec[at + chance.randrange(9) :]
        elif target == "table" and table:
            cells = mutate_words(list(struct.unpack(f"<{len(table) // 8}Q", table)), chance)
            table = struct.pack(f"<{len(cells)}Q", *cells)[: None if chance.random() < 0.95 else -8]
        size = len(self.data)
        words[1:8] = (
            size + len(spec) + len(table),
            size,
            len(spec),
            xxh3(spec),
            size + len(spec),
            len(table),
            xxh3(table),
        )
        if target == "seal":
            words[1:14] = mutate_words(words[1:14], chance)
        body = struct.pack("<127Q", *words[:127])
        seal = body + struct.pack("<Q", xxh3(body))
        return self.data[: self.seal_at] + seal + self.data[self.seal_at + len(seal) :] + spec + table


def places(node: Any) -> Iterator[tuple[Any, Any]]:
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def mutate_json(document: Any, chance: random.Random, parts: list[Any]) -> bytes:
    spots = list(places(document))
    for parent, key in chance.sample(spots, chance.choice([1, 1, 1, 2, 3])):
        with contextlib.suppress(LookupError):  # an earlier change may have removed it
            old, action = parent[key], chance.randrange(6)
            if action == 0:
                del parent[key]
            elif action == 1:
                parent[key] = copy.deepcopy(chance.choice(ODDITIES))
            elif action == 2 and isinstance(old, dict):
                old.update(copy.deepcopy(chance.choice([part for part in parts if isinstance(part, dict)])))
            elif type(old) is int:
                parent[key] = chance.choice([old + 1, old - 1, old * 2, chance.choice(NUMBERS)])
            else:
                parent[key] = copy.deepcopy(
                    chance.choice([part for part in parts if type(part) is type(old)] or NUMBERS)
                )
    return json.dumps(document).encode()


def mutate_words(words: list[int], chance: random.Random) -> list[int]:
    for at in chance.sample(range(len(words)), chance.choice([1, 2])):
        words[at] = chance.choice([words[at] + 1, words[at] - 1, chance.choice(words), chance.choice(NUMBERS)]) % 2**64
    return words


def make_seeds(scratch: Path) -> list[Seed]:
    seeds = [Seed(file.read_bytes()) for file in sorted([*GOLDEN.glob("*.h5"), *GOLDEN.glob("*.pt")])]
    quantized = torch.quantize_per_channel(torch.ones(2, 3), torch.ones(2), torch.zeros(2).long(), 0, torch.qint8)
    parameter = torch.nn.Parameter(torch.ones(40, 40))
    parameter.note = "attribute"
    rare = [
        quantized,
        torch.eye(4).to_sparse_csr(),
        torch.empty(2, device="meta"),
        parameter,
        parameter,
        torch.Generator(),
    ]
    for tree in (rare, {"w": torch.arange(3000.0).view(3, 10, 100)}):
        h5ckpt.save(tree, file := io.BytesIO(), compression="zstd", args=h5ckpt.SaveArgs(chunk_byte_size=3000))
        seeds.append(Seed(file.getvalue()))
    h5ckpt.save([*rare, torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)], scratch / "rare.pt")
    seeds.append(Seed((scratch / "rare.pt").read_bytes()))
    for file in (GOLDEN / "v1-sharded").glob("rank-*"):
        (scratch / file.name).write_bytes(file.read_bytes())
    return [*seeds, Seed((GOLDEN / "v1-sharded/index.h5").read_bytes(), scratch)]


def exercise(file: Any, chance: random.Random) -> None:
    match chance.choices(["eager", "lazy", "inspect", "verify", "ls"], [5, 2, 1, 1, 1])[0]:
        case "eager":
            h5ckpt.load(file, "cpu", verify=chance.random() < 0.5)
        case "lazy":
            for leaf in tree_leaves(h5ckpt.load(file, verify=chance.random() < 0.5)):
                if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_meta:
                    leaf.cpu()
        case "inspect":
            h5ckpt.inspect(file)
        case "verify":
            h5ckpt.verify(file)
        case "ls":
            root = entries_of(open_checkpoint(locate(file)))
            with malformed("input", "the tree"):
                value_text(root.node)


def change_archive(seed: Seed, chance: random.Random) -> None:
    """Change a byte of a zip header or of the tail, which h5ckpt's own checksums do not cover."""
    data = bytearray(seed.data)
    member = chance.choice(zipfile.ZipFile(io.BytesIO(data)).infolist())
    header = range(member.header_offset, member.header_offset + header_bytes(member.filename.partition("/")[2]))
    at = chance.choice(chance.choice([header, range(data.index(b"archive/data.pkl", seed.words[5]), len(data))]))
    data[at] ^= chance.randrange(1, 256)
    h5ckpt.verify(io.BytesIO(data))
    raise AssertionError(f"verify passed a torch-compatible file with a change at {at}")


def main() -> None:
    numbers = fuzzing.begin(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        seeds = make_seeds(Path(scratch))
        parts = [parent[key] for seed in seeds for parent, key in places(json.loads(seed.spec))]

        def attempt(chance: random.Random) -> None:
            seed = chance.choice(seeds)
            is_archive = seed.data.startswith(b"PK")
            if is_archive and chance.random() < 0.3:
                return change_archive(seed, chance)
            data = seed.mutant(chance, parts)
            if is_archive and chance.random() < 0.5:  # only this compares the pickle with the changed spec
                return h5ckpt.verify(io.BytesIO(data))
            if seed.folder is not None:
                (seed.folder / "index.h5").write_bytes(data)
            exercise(seed.folder or io.BytesIO(data), chance)

        fuzzing.run(numbers, attempt, MEMORY_CAP_BYTES)


if __name__ == "__main__":
    main()
