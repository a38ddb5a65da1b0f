import gzip
import io
import json
import pickle
import resource
import struct
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import torch
from helpers import forge, in_process, linux, read_spec

import h5ckpt


@pytest.fixture
def saved(path):
    h5ckpt.save({"a": torch.ones(4, 5), "b": np.ones(3)}, path)
    return path


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("model.pt"))


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("run/model.pt", "")


def write_hdf5(path, **attributes):
    with h5py.File(path, "w") as file:
        file["data"] = [1]
        file.attrs.update(attributes)


OTHER_FILES = {
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "HTML page.*fetch": b"\n<!DOCTYPE html><html>403</html>",
    "XML.*fetch": b'<?xml version="1.0"?><Error>AccessDenied</Error>',
    "JSON text": b'{"error": "not found"}',
    "is empty.*fetch it again": b"",
    "only zeros": bytes(20_000),
    "gzip archive.*gunzip": gzip.compress(b"x"),
    "plain pickle": pickle.dumps({}),
    "text-mode transfer": b"\x89HDF\n\x1a\n" + bytes(range(200)),
    "starts with b'hello'": b"hello",
    "tar archive.*tar xf": write_tar,
    "zip archive of 'run/model.pt'.*Unpack": write_zip,
    "folder.*Name a file": lambda path: Path(path).mkdir(),
    "TorchScript.*torch.jit.load": lambda path: torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), path),
    "Keras.*Open it with Keras": lambda path: write_hdf5(path, keras_version="3"),
    "HDF5 file, but not.*'data'.*h5py": write_hdf5,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("message", OTHER_FILES)
def test_other_files_are_named_with_a_remedy(path, message):
    if message.startswith("TorchScript") and not hasattr(torch.jit, "save"):
        pytest.skip("this torch cannot write TorchScript")
    content = OTHER_FILES[message]
    content(path) if callable(content) else Path(path).write_bytes(content)
    for call in (h5ckpt.load, h5ckpt.inspect, h5ckpt.verify):
        with pytest.raises(h5ckpt.CheckpointError, match=f"ckpt.h5.*{message}"):
            call(path)


@pytest.mark.parametrize(
    ("change", "words"), [({"version": 2}, "version 2"), ({"requires": ["teleport"]}, "'teleport'")]
)
def test_a_newer_format_asks_for_an_upgrade(saved, change, words):
    forge(saved, {**read_spec(saved), **change})
    with pytest.raises(h5ckpt.CheckpointError, match=f"{words}.*Upgrade h5ckpt"):
        h5ckpt.load(saved)


def test_unknown_members_are_ignored(saved):
    spec = read_spec(saved)
    for part in (spec, spec["tree"], spec["tree"]["values"][0], spec["datasets"][0]):
        part["later"] = 1
    forge(saved, spec)
    assert h5ckpt.load(saved)["a"].sum() == 20


def external_link(file, other):
    file["a"] = h5py.ExternalLink(other, "a")


def soft_link(file, other):
    file["far"] = h5py.ExternalLink(other, "/")
    file["a"] = h5py.SoftLink("/far/a")


def external_storage(file, other):
    file.create_dataset("a", (4, 5), "f4", external=[(other, 0, 80)])


def virtual(file, other):
    layout = h5py.VirtualLayout((4, 5), "f4")
    layout[:] = h5py.VirtualSource(other, "a", (4, 5))
    file.create_virtual_dataset("a", layout)


def unknown_filter(file, other):
    dataset = file.create_dataset("a", (4, 5), "f4", chunks=(4, 5), compression=305, allow_unknown_filter=True)
    dataset.id.write_direct_chunk((0, 0), bytes(80))


def unwritten(file, other):
    file.create_dataset("a", (4, 5), "f4")


def half_written(file, other):
    file.create_dataset("a", (4, 5), "f4", chunks=(2, 5))[0] = 1


@pytest.mark.parametrize(
    ("substitute", "words"),
    [
        (external_link, "never followed"),
        (soft_link, "never followed"),
        (external_storage, "other files"),
        (virtual, "other files"),
        (unknown_filter, "filter 305"),
        (unwritten, "more data than the file holds"),
        (half_written, "lacks some of its chunks"),
    ],
)
def test_even_unverified_loads_stay_in_the_file(saved, substitute, words):
    other = h5ckpt.save({"a": torch.ones(4, 5)}, saved + ".other").file
    with h5py.File(saved, "r+") as file:
        del file["a"]
        substitute(file, other)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match=f"'a' .*{words}"):
        h5ckpt.load(saved, "cpu", verify=False)


def tensor(index):
    return {"type": "tensor", "dataset": index}


BAD_RECORDS = [
    {"shape": [2**40, 2**40]},
    {"shape": [2**38], "block": [0, 2**38]},
    {"shape": [2**27]},
    {"shape": [2**27], "compression": "zstd"},
    {"shape": [-4, -5]},
    {"shape": [4.0, 5]},
    {"shape": [2, 5]},
    {"dtype": "object"},
    {"block": [2, 1]},
    {"block": [0, 0]},
    {"block": [0, 1]},
    {"link": 1},
    {"path": "b"},
    {"device": 0},
    {"channels_last": True},
    {"compression": "lzma"},
]
BAD_TREES = [
    tensor(2),
    tensor(-1),
    tensor(1),
    [tensor(0), tensor(0)],
    {"type": "teleport"},
    {"type": "dict", "keys": ["a"], "values": []},
    {"type": "dict", "keys": ["a", "a"], "values": [1, 2]},
    {"type": "dict", "keys": [[1]], "values": [1]},
    {"type": "torch", "name": "load"},
    {"type": "array", "dataset": 1, "descr": "|O", "shape": [3]},
    {"type": "array", "dataset": 1, "descr": "<f8", "shape": [4]},
    {"type": "numpy_scalar", "descr": [["a", "|O"]], "data": "AAAAAAAAAAA="},
    {"type": "object_array", "shape": [2**40], "items": []},
]


@pytest.mark.parametrize("change", BAD_RECORDS, ids=json.dumps)
def test_malformed_records(saved, change):
    spec = read_spec(saved)
    spec["datasets"][0].update(change)
    forge(saved, spec)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="ckpt.h5"):
        h5ckpt.load(saved, "cpu", verify=False)


@pytest.mark.parametrize("tree", BAD_TREES, ids=json.dumps)
def test_malformed_trees(saved, mode, tree):
    forge(saved, {**read_spec(saved), "tree": tree})
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="ckpt.h5"):
        h5ckpt.load(saved, mode)


@pytest.mark.parametrize("rows", [[], [2**63, 80, 0, 0, 24, 0], [2**64 - 8, 80, 0, 0, 24, 0], [0, 2**62, 0, 0, 24, 0]])
def test_malformed_block_tables(saved, rows):
    forge(saved, table=struct.pack(f"<{len(rows)}Q", *rows))
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="block table is malformed"):
        h5ckpt.load(saved, verify=False)


def test_sparse_indices_are_checked(path):
    h5ckpt.save(torch.eye(9).to_sparse(), path)
    spec = read_spec(path)
    spec["tree"]["shape"] = [2, 2]
    forge(path, spec)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="inconsistent"):
        h5ckpt.load(path)


def refusal_under_caps(path):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (400 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    with pytest.raises(h5ckpt.CheckpointError) as caught:
        h5ckpt.load(path)
    return str(caught.value)


@linux
@pytest.mark.parametrize(
    ("tree", "words"),
    [
        (lambda: b"[" * 200 + b"]" * 200, "nested more than 128 deep"),
        (lambda: b"[" * 10**6 + b"]" * 10**6, "nested more than 128 deep"),
        (lambda: b"[" + b"[]," * 9_000_000 + b"0]", "more than 16000000 items"),
        (lambda: b'"' + b"x" * (256 << 20) + b'"', "over the limit of 268435456"),
    ],
    ids=["deep", "very deep", "many nodes", "large spec"],
)
def test_past_the_limits_refusal_is_quick_and_small(saved, tree, words):
    forge(saved, json.dumps({**read_spec(saved), "tree": "HERE"}).encode().replace(b'"HERE"', tree()))
    assert words in in_process(refusal_under_caps, saved)
    Path(saved).unlink()


def test_a_vast_tree_of_shared_lists_is_refused_on_saving(tune):
    tune(spec_items=100_000)
    tree = []
    for _ in range(60):
        tree = [tree, tree]
    with pytest.raises(h5ckpt.CheckpointError, match="items, the limit"):
        h5ckpt.save(tree, io.BytesIO())
