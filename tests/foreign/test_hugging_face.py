"""Hugging Face folders."""

import json

import pytest
import torch
from helpers import assert_same_tensors

import h5ckpt


def write_shards(folder, index_name, shard_name, write):
    weights = {"a.weight": torch.randn(3, 3), "b.weight": torch.randn(2, 3)}
    weight_map = {key: shard_name.format(number) for number, key in enumerate(weights, 1)}
    for key, name in weight_map.items():
        write({key: weights[key]}, folder / name)
    (folder / index_name).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text("{}")
    return weights


@pytest.mark.parametrize("name", ["", "pytorch_model.bin.index.json"], ids=["folder", "index"])
def test_a_folder_of_indexed_torch_save_shards_loads(tmp_path, name):
    weights = write_shards(tmp_path, "pytorch_model.bin.index.json", "pytorch_model-0000{}-of-00002.bin", torch.save)
    assert_same_tensors(h5ckpt.load(tmp_path / name), weights)


def test_a_folder_with_only_variant_safetensors_shards_loads(tmp_path):
    from safetensors.torch import save_file

    names = "model.safetensors.index.fp16.json", "model.fp16-0000{}-of-00002.safetensors"
    weights = write_shards(tmp_path, *names, save_file)
    assert_same_tensors(h5ckpt.load(tmp_path), weights)


def test_strict_load_into_accepts_a_transformers_file_with_tied_weights(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    old, new = GPT2LMHeadModel(config), GPT2LMHeadModel(config)
    old.save_pretrained(tmp_path)
    h5ckpt.load_into(new, tmp_path / "model.safetensors", strict=True)
    assert_same_tensors(new.state_dict(), old.state_dict())
    assert new.lm_head.weight is new.transformer.wte.weight


def test_a_folder_saved_in_shards_and_then_whole(tmp_path):
    """`save_pretrained` leaves the old index behind, and `from_pretrained` prefers the single file."""
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16))
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    model.save_pretrained(tmp_path)
    transformers.GPT2Model.from_pretrained(tmp_path)
    assert torch.equal(h5ckpt.load(tmp_path)["wte.weight"], model.wte.weight)


def test_a_broken_index_says_where(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {\n"a": }}')
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="JSON is invalid.*line 2 column 6"):
        h5ckpt.load(tmp_path)


def test_a_tensor_that_the_index_omits_is_loaded_with_a_warning(tmp_path):
    torch.save({"a": torch.ones(1), "b": torch.ones(2)}, tmp_path / "shard.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"a": "shard.bin"}}))
    with pytest.warns(UserWarning, match="does not list 'b'"):
        assert list(h5ckpt.load(tmp_path)) == ["a", "b"]
