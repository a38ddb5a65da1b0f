"""A reader written from spec/ alone, with h5py and no part of h5ckpt. It gives plain values and raw bytes."""

import base64
import json
import math
import re
import struct
from pathlib import Path
from typing import NamedTuple

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
from xxhash import xxh3_64_intdigest as xxh3


class Data(NamedTuple):
    dtype: str
    shape: tuple
    raw: bytes


def raw_bytes(dataset):
    out = np.empty(dataset.size * dataset.id.get_type().get_size(), np.uint8)
    if out.size:
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, out, mtype=dataset.id.get_type())
    return out.tobytes()


def blocks_of(entry, raw):
    if "block" not in entry:
        return [raw] if raw else []
    shape, (axis, rows) = entry["shape"] if len(entry["shape"]) <= 32 else [math.prod(entry["shape"])], entry["block"]
    run = len(raw) // math.prod(shape[:axis])
    size = run // shape[axis] * rows
    return [raw[at : at + run][low : low + size] for at in range(0, len(raw), run) for low in range(0, run, size)]


def from_base(path, name, record_path):
    spec, datasets = open_file(path.parents[1 if path.name.startswith("rank-") else 0] / name)
    return datasets[[entry["path"] for entry in spec["datasets"]].index(record_path)].raw


def viewed(entry, storage):
    (_, first, strides), size = entry["view"], int(re.search(r"\d+", entry["dtype"])[0]) // 8
    values = np.ndarray(entry["shape"], f"V{size}", storage, first * size, [stride * size for stride in strides])
    return Data(entry["dtype"], tuple(entry["shape"]), values.tobytes())


def open_file(path):
    """Give the spec and the verified data of each dataset."""
    whole = Path(path).read_bytes()
    with h5py.File(path) as file:
        seal = file[".h5ckpt/seal"][()]
        words = seal.tolist()
        assert seal[:1].tobytes() == b"\x89h5ckpt\n" and xxh3(seal[:127].tobytes()) == words[127]
        assert whole.index(seal.tobytes()) < 8192 and words[1] == len(whole)
        extents = seal[10 : 10 + 2 * words[9]].reshape(-1, 2).tolist()
        assert xxh3(b"".join(whole[at : at + size] for at, size in extents)) == words[8]
        text, table = file[".h5ckpt/spec"][: words[3]].tobytes(), file[".h5ckpt/blocks"][()]
        assert (xxh3(text), xxh3(table.tobytes())) == (words[4], words[7])
        assert (text, table.tobytes()) == (whole[words[2] :][: words[3]], whole[words[5] :][: words[6]])
        spec, rows, datasets = json.loads(text), iter(table.tolist()), []
        assert (spec["format"], spec["version"]) == ("h5ckpt", 1)
        for entry in spec["datasets"]:
            if "link" in entry:
                assert file[entry["path"]] == file[spec["datasets"][entry["link"]]["path"]]
                datasets.append(datasets[entry["link"]])
                continue
            if "view" in entry:
                assert "storages" in spec["requires"]
                datasets.append(viewed(entry, datasets[entry["view"][0]].raw))
                continue
            raw = from_base(Path(path), *entry["base"]) if "base" in entry else raw_bytes(file[entry["path"]])
            for block in blocks_of(entry, raw):
                offset, stored, checksum = next(rows)
                assert checksum == (xxh3(block) if spec["checksums"] else 0)
                if "base" in entry:
                    assert (offset, stored) == (0, 0) and "base" in spec["requires"]
                else:
                    assert "compression" in entry or whole[offset : offset + stored] == block
            datasets.append(Data(entry["dtype"], tuple(entry["shape"]), raw))
        assert next(rows, None) is None
    return spec, datasets


def decode(node, datasets, rank_value=None):
    def inner(child):
        return decode(child, datasets, rank_value)

    def blob():
        return base64.b64decode(node["data"]) if "data" in node else datasets[node["dataset"]].raw

    if isinstance(node, list):
        return list(map(inner, node))
    if not isinstance(node, dict):
        return node
    match node["type"]:
        case "tensor" | "array":
            return datasets[node["dataset"]]
        case "int":
            return int(node["hex"], 16)
        case "float":
            return struct.unpack(">d", bytes.fromhex(node["bits"]))[0]
        case "complex":
            return complex(inner(node["real"]), inner(node["imag"]))
        case "str":
            return blob().decode("utf-8", "surrogatepass")
        case "bytes" | "bytearray" | "pickle" | "numpy_scalar":
            return blob()
        case "range":
            return range(*inner(node["bounds"]))
        case "enum" | "registered":
            return inner(node["value"])
        case "path":
            return inner(node["text"])
        case "torch" | "device":
            return node["name"]
        case "size":
            return tuple(inner(node["sizes"]))
        case "variants":
            first_ranks = {number: node["of_rank"].index(number) for number in node["of_rank"]}
            values = inner(node["items"])
            values += [rank_value(first_ranks[n], node["name"]) for n in range(len(values), max(first_ranks) + 1)]
            return tuple(values[number] for number in node["of_rank"])
        case "rank_value":
            return rank_value(node["rank"], node["name"])
    if "keys" in node:
        return dict(zip(inner(node["keys"]), inner(node["values"]), strict=True))
    if "dataset" in node:
        return tuple(np.frombuffer(datasets[node["dataset"]].raw, datasets[node["dataset"]].dtype).tolist())
    return tuple(inner(node["items"])) if "items" in node else node["type"]


def read(path):
    spec, datasets = open_file(path)
    return decode(spec["tree"], datasets)


def read_folder(folder):
    spec, (chunks,) = open_file(Path(folder, "index.h5"))
    shards = spec["shards"]
    files = [open_file(Path(folder, f"rank-{rank:05d}-{shards['save']}.h5")) for rank in range(shards["world_size"])]
    cells, tensors = np.frombuffer(chunks.raw, "<i8").tolist(), []
    for entry, count in zip(shards["tensors"], shards["chunk_counts"], strict=True):
        if "link" in entry:
            tensors.append(tensors[entry["link"]])
            continue
        rank, whole = len(entry["shape"]), None
        for _ in range(count):
            (file, dataset, *box), cells = cells[: 2 + 2 * rank], cells[2 + 2 * rank :]
            part = np.frombuffer(files[file][1][dataset].raw, np.uint8).reshape(*box[rank:], -1)
            whole = np.empty((*entry["shape"], part.shape[-1]), np.uint8) if whole is None else whole
            whole[tuple(slice(at, at + size) for at, size in zip(box[:rank], box[rank:], strict=True))] = part
        tensors.append(Data(entry["dtype"], tuple(entry["shape"]), b"" if whole is None else whole.tobytes()))
    return decode(
        spec["tree"], tensors, lambda rank, name: decode(files[rank][0]["tree"], files[rank][1])["values"][name]
    )
