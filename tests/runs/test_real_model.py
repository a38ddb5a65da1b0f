import copy
import re

import pytest
import torch
from helpers import assert_same, hdf5_tool

import h5ckpt

transformers = pytest.importorskip("transformers")


def train(model, optimizer, steps):
    for _ in range(steps):
        tokens = torch.randint(50_000, (1, 8))
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()


def test_distilgpt2_saves_while_training_and_resumes_exactly_from_each_mode(path, tmp_path):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    except OSError as error:
        pytest.skip(f"needs the model from huggingface.co: {error}")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    train(model, optimizer, 1)
    with h5ckpt.Saver() as saver:
        saver.async_save({"model": model, "optimizer": optimizer, "rng": h5ckpt.RNGState()}, path, allow_pickle=False)
        train(model, optimizer, 2)
    expected = copy.deepcopy(model.state_dict())

    for mode in (None, "cache", "cpu"):
        state, optimizer = h5ckpt.load(path, mode), torch.optim.AdamW(model.parameters(), lr=1.0)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        h5ckpt.RNGState().load_state_dict(state["rng"])
        train(model, optimizer, 2)
        assert all(torch.equal(tensor, expected[name]) for name, tensor in model.state_dict().items())

    listing = hdf5_tool("h5ls", "-r", path)
    assert re.search(r"/model/transformer.h.5.mlp.c_fc.weight +Dataset \{768, 3072\}", listing)
    assert re.search(r"/model/transformer.wte.weight +Dataset, same as /model/lm_head.weight", listing)

    half, weight = tmp_path / "bf16.h5", model.transformer.ln_f.weight.detach().bfloat16()
    h5ckpt.save(model.transformer.ln_f, half, args=h5ckpt.SaveArgs(dtype=torch.bfloat16))
    printed = re.findall(r"\(\d+\): ([-.\de]+)", hdf5_tool("h5dump", "-m", "%.9g", "-d", "/weight", half))
    assert_same(torch.tensor(list(map(float, printed))).bfloat16(), weight)
