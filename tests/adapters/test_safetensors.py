import io
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from helpers import HAS_ALL_DTYPES, assert_same, random_tensor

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
