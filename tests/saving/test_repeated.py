"""A saver reuses what it worked out for the last save, and can work it out before the first."""

import random
import warnings
from collections import OrderedDict

import psutil
import pytest
import torch
from helpers import MB, assert_same, linux
from torch import nn

import h5ckpt


def flip_versions(state, chance):
    state["model"]._metadata[""]["version"] = chance.choice([1, 1.0, True, 2])


def rename(state, chance):
    key = chance.choice(list(state["moments"]))
    state["moments"][chance.choice([1, True, 1.0, "1", 7])] = state["moments"].pop(key)


def change_a_tensor(state, chance):
    branches = [state["model"], state["ema"], *state["moments"].values()]
    branch, other = chance.choice(branches), chance.choice(list(chance.choice(branches).values()))
    tensor = branch[key := chance.choice(list(branch))].detach()
    if tensor.is_quantized or tensor.is_sparse or other.is_quantized or other.is_sparse:
        branch[key] = torch.randn(4, 4)
        return
    branch[key] = chance.choice(
        [
            lambda: other,
            other.detach,
            tensor.clone,
            lambda: tensor.t(),
            lambda: tensor.reshape(2, -1) if tensor.numel() else torch.ones(4, 4),
            lambda: tensor.to(torch.complex64),
            tensor.conj,
            lambda: torch.randn(4, 4, dtype=torch.complex64).conj().imag,
            lambda: nn.Parameter(tensor),
            lambda: tensor.requires_grad_(),
            lambda: tensor[:0],
            lambda: torch.randn(4, 4).to_sparse(),
            lambda: torch.quantize_per_tensor(torch.randn(4, 4), 0.1, 0, torch.qint8),
        ]
    )()


def note_on_a_tensor(state, chance):
    chance.choice(list(state["ema"].values())).note = chance.random()


def shift_the_records(state, chance):
    state["first"] = [torch.ones(2)] * chance.randrange(3)


def only_values(state, chance):
    state["model"]["bias"] = torch.randn(4, 4)


@pytest.mark.parametrize("seed", range(6))
def test_a_repeated_save_writes_the_bytes_that_a_first_one_would(tmp_path, seed):
    chance, model = random.Random(seed), OrderedDict(weight=torch.randn(4, 4), bias=torch.randn(4, 4))
    model._metadata = OrderedDict({"": {"version": 1}})
    moments = {number: {"mean": torch.randn(4, 4), "square": torch.randn(4, 4)} for number in range(3)}
    state = {"first": [], "model": model, "ema": {"a": torch.randn(4, 4), "b": torch.randn(4, 4)}, "moments": moments}
    changes = [flip_versions, rename, note_on_a_tensor, shift_the_records, only_values, *[change_a_tensor] * 5]
    with h5ckpt.Saver(worker="thread") as saver, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's, of quantized tensors
        for _ in range(60):
            chance.choice(changes)(state, chance)
            args = chance.choice([None] * 5 + [{"model/*": h5ckpt.SaveArgs(dtype=torch.float16)}])
            saver.async_save(state, tmp_path / "again.h5", args=args, fsync=False).result()
            h5ckpt.Saver().save(state, tmp_path / "first.h5", args=args, fsync=False)
            assert (tmp_path / "again.h5").read_bytes() == (tmp_path / "first.h5").read_bytes()


def test_a_storage_that_is_freed_between_saves_is_refused(path):
    state = {"a": torch.ones(9), "b": torch.ones(9)}
    with h5ckpt.Saver() as saver:
        saver.async_save(state, path).result()
        state["b"].untyped_storage().resize_(4)
        with pytest.raises(h5ckpt.CheckpointError, match="'b' has been freed"):
            saver.async_save(state, path)


@pytest.fixture
def arenas(intercept):
    """The size of each piece of staging memory that is made."""
    sizes = []
    intercept("new_arena", lambda arena, nbytes, *_: sizes.append(nbytes))
    return sizes


def training():
    model = nn.Linear(2048, 2048)
    optimizer = torch.optim.AdamW(model.parameters())
    return {"model": model, "optimizer": optimizer}, lambda: (
        model(torch.ones(2048)).sum().backward(),
        optimizer.step(),
    )


@linux
@pytest.mark.parametrize("name", ["a.h5", "a.pt"])
def test_prepare_starts_the_helper_and_sizes_a_fresh_optimizer_by_its_parameters(tmp_path, arenas, name):
    (state, step), before = training(), set(psutil.Process().children())
    with h5ckpt.Saver() as saver:
        saver.prepare(state)
        assert saver.finalize(blocking=True) == []
        (helper,) = set(psutil.Process().children()) - before
        step()
        saver.async_save(state, tmp_path / name).result()
        assert set(psutil.Process().children()) - before == {helper}
    assert len(arenas) == 1 and 48 * MB < arenas[0] < 52 * MB
    assert_same(h5ckpt.load(tmp_path / name)["optimizer"], state["optimizer"].state_dict())


def test_a_save_right_after_prepare_or_before_it_is_right(path):
    state = {"w": torch.randn(9 * MB)}
    with h5ckpt.Saver() as saver:
        for _ in range(3):
            saver.prepare(state)
            saver.async_save(state, path)
            saver.prepare(state)
            assert_same(h5ckpt.load(path, "cpu"), state)
            state["w"].add_(1)


def test_a_manager_prepares_when_it_is_first_asked_and_runs_no_state_dict(tmp_path, arenas):
    class Loader:
        def state_dict(self):
            raise AssertionError

        load_state_dict = state_dict

    state, step = training()
    with h5ckpt.CheckpointManager(tmp_path, save_every_steps=2) as manager:
        manager.load_latest(into={"app": h5ckpt.AppState(**state), "loader": Loader()})
        assert not manager.steps() and not arenas
        assert not manager.should_save(1) and not manager.steps() and len(arenas) == 1
        step()
        manager.save(2, state)
    assert len(arenas) == 1
