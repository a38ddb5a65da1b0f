"""A save loses nothing without a word."""

import contextlib

import torch
from helpers import complains
from torch import nn

import h5ckpt


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))


def test_a_save_that_stores_nothing_does_not_replace_a_checkpoint(tmp_path):
    """torch.save raises for the same argument."""
    h5ckpt.save(network(0), tmp_path / "a.h5")
    with contextlib.suppress(h5ckpt.CheckpointError, TypeError):
        h5ckpt.save(((key, 2 * value) for key, value in h5ckpt.load(tmp_path / "a.h5").items()), tmp_path / "a.h5")
    assert len(h5ckpt.inspect(tmp_path / "a.h5").tensors) == 2


def step_with(optimizer, gradients):
    for layer, gradient in gradients.items():
        layer.weight.grad = torch.full_like(layer.weight, gradient)
    optimizer.step()


def adam_at_step_1001():
    model = nn.Linear(3, 3, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    step_with(optimizer, {model: 1.0})
    optimizer.state[model.weight]["step"].fill_(1001)
    return {"model": model, "optimizer": optimizer}


def test_a_dtype_cast_on_saving_keeps_adams_step(tmp_path):
    state, args = adam_at_step_1001(), h5ckpt.SaveArgs(dtype=torch.bfloat16)
    if not complains(lambda: h5ckpt.save(state, tmp_path / "c.h5", args=args), "step"):
        loaded = h5ckpt.load(tmp_path / "c.h5")
        assert loaded["model"]["weight"].dtype == torch.bfloat16
        assert loaded["optimizer"]["state"][0]["step"].item() == 1001
