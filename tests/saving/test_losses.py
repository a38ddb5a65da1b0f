"""A save loses nothing without a word."""

import contextlib

import torch
from helpers import cli, step_with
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


def test_a_cast_keeps_adams_step_on_saving_and_on_converting(tmp_path):
    model = nn.Linear(3, 3, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    step_with(optimizer, {model: 1.0})
    optimizer.state[model.weight]["step"].fill_(1001)
    state = {"model": model, "optimizer": optimizer}
    h5ckpt.save(state, tmp_path / "cast.h5", args=h5ckpt.SaveArgs(dtype=torch.bfloat16))
    h5ckpt.save(state, tmp_path / "plain.h5")
    assert cli("convert", tmp_path / "plain.h5", tmp_path / "converted.h5", "--dtype", "bfloat16") == 0
    for name in ("cast.h5", "converted.h5"):
        loaded = h5ckpt.load(tmp_path / name)
        assert loaded["model"]["weight"].dtype == torch.bfloat16
        assert loaded["optimizer"]["state"][0]["step"].item() == 1001
