import io
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from helpers import HAS_ALL_DTYPES, assert_same, flip, random_tensor
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from xxhash import xxh3_64_intdigest

import h5ckpt

safetensors = pytest.importorskip("safetensors.torch")

DTYPES = [
    torch.bool,
    torch.bfloat16,
    torch.float8_e4m3fn,
    *([torch.float4_e2m1fn_x2] if HAS_ALL_DTYPES else []),
    torch.uint16,
    torch.int64,
    torch.complex64,
]
TENSORS = {str(dtype): random_tensor(dtype, (4, 6)) for dtype in DTYPES}
TENSORS.update({"a/b": torch.randn(700, 1000), "scalar": torch.tensor(2.0), "empty": torch.ones(0, 2)})


def assert_holds_tensors(loaded):
    assert_same(dict(sorted(loaded.items())), dict(sorted(TENSORS.items())))


def test_a_file_by_content(path, mode):
    safetensors.save_file(TENSORS, path, {"note": "hi"})
    assert_holds_tensors(h5ckpt.load(path, mode))
    assert_holds_tensors(h5ckpt.load(io.BytesIO(Path(path).read_bytes()), mode))
    assert (h5ckpt.inspect(path).format, h5ckpt.inspect(path).metadata) == ("safetensors", {"note": "hi"})


def test_a_cut_file_raises_even_under_lazy_tensors(path):
    safetensors.save_file(TENSORS, path)
    lazy = h5ckpt.load(path)["a/b"]
    os.truncate(path, 5000)
    for read in (lazy.sum, lambda: h5ckpt.load(path)):
        with pytest.raises(h5ckpt.CorruptCheckpointError, match="ckpt.h5"):
            read()


@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
def test_a_hugging_face_folder(tmp_path, shard_size):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=32, vocab_size=64, bos_token_id=0, eos_token_id=0)
    source, target = transformers.GPT2Model(config), transformers.GPT2Model(config)
    source.save_pretrained(tmp_path, max_shard_size=shard_size)
    h5ckpt.load_into(target, tmp_path)
    assert_same(target.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("shard", "words"),
    [("../a.safetensors", "outside its folder"), ("b.safetensors", "missing"), ("a.safetensors", "lack")],
)
def test_a_wrong_index(tmp_path, shard, words):
    safetensors.save_file({"other": torch.ones(1)}, tmp_path / "a.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(h5ckpt.CorruptCheckpointError, match=words):
        h5ckpt.load(tmp_path)


def test_without_the_library(path, monkeypatch):
    safetensors.save_file(TENSORS, path)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(h5ckpt.CheckpointError, match="pip install safetensors"):
        h5ckpt.load(path)


@pytest.mark.parametrize("worker", ["thread", "process"])
def test_a_background_save_writes_real_safetensors_with_checksums(tmp_path, worker):
    file, model = tmp_path / "model.safetensors", torch.nn.Linear(700, 900).to(torch.bfloat16)
    state = {**model.state_dict(), "columns": torch.randn(3, 5).t(), "empty": torch.ones(0)}
    with h5ckpt.Saver(worker=worker) as saver, pytest.warns(UserWarning, match="'tied' is stored as a copy"):
        saver.async_save({**state, "tied": state["bias"]}, file, metadata={"note": "é"})
    expected = {**state, "tied": state["bias"]}
    assert_same({name: load_file(file)[name] for name in expected}, expected)
    assert_same(h5ckpt.load(file), expected)
    assert h5ckpt.inspect(file).metadata == {"format": "pt", "note": "é"}
    h5ckpt.verify(file)
    for offset in (file.stat().st_size - 2000, file.read_bytes().index(b"columns")):
        flip(file, offset)
        with pytest.raises(h5ckpt.CorruptCheckpointError, match="checksum"):
            h5ckpt.load(file, "cpu")
        flip(file, offset)


def test_checksums_that_the_library_has_carried_over_to_other_values_do_not_count(tmp_path):
    h5ckpt.save({"w": torch.ones(2)}, file := tmp_path / "model.sft")
    with safe_open(file, "pt") as opened:
        save_file({"w": torch.zeros(2)}, other := tmp_path / "other.sft", opened.metadata())
    assert_same(h5ckpt.load(other, "cpu"), {"w": torch.zeros(2)})


@pytest.mark.parametrize("tree", [{"a": {"b": torch.ones(1)}}, {"epoch": 1}, {1: torch.ones(1)}, [torch.ones(1)]])
def test_what_safetensors_cannot_hold_is_refused(tmp_path, tree):
    with pytest.raises(h5ckpt.UnsupportedTypeError, match="safetensors holds only.*name the file .h5"):
        h5ckpt.async_save(tree, tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_file_that_is_too_long_is_not_called_cut_short(tmp_path):
    save_file({"w": torch.ones(2)}, file := tmp_path / "merged.safetensors")
    file.write_bytes(file.read_bytes() + bytes(40))
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="wrong size"):
        h5ckpt.load(file)


def test_the_checksums_are_as_the_spec_says(tmp_path):
    h5ckpt.save({"w": (weight := torch.randn(2, 300, 1000))}, file := tmp_path / "a.safetensors")
    with safe_open(file, "pt") as opened:
        entry = opened.metadata()["h5ckpt.checksums"]
    blocks = [part.numpy().tobytes() for matrix in weight for part in matrix.split(2**20 // 4000)]
    assert bytes.fromhex(entry[24:]) == b"".join(xxh3_64_intdigest(block).to_bytes(8, "little") for block in blocks)
