import copy
import dataclasses
import os
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same, damage, weights
from torch import nn

import h5ckpt


def training(seed, steps=0, width=16):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": h5ckpt.RNGState(), "step": 0}
    train(state, steps)
    return state


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        (state["model"](torch.randn(4, 8)).sum() * random.random() * np.random.rand()).backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["step"] += 1


def values(state):
    return copy.deepcopy({key: part if key == "step" else part.state_dict() for key, part in state.items()})


@pytest.mark.parametrize("steps_before", [0, 1], ids=["fresh", "used"])
def test_resuming_is_exact_and_in_place(path, steps_before):
    first = training(0, 3)
    h5ckpt.save(first, path)
    train(first, 3)
    expected, second = values(first), training(1, steps_before)
    tensors = [*second["model"].parameters(), *(entry["exp_avg"] for entry in second["optimizer"].state.values())]
    assert h5ckpt.load_into(second, path) == ([], [])
    kept = [*second["model"].parameters(), *(entry["exp_avg"] for entry in second["optimizer"].state.values())]
    assert all(old is new for old, new in zip(tensors, kept, strict=False))
    os.truncate(path, 0)
    train(second, 3)
    assert_same(values(second), expected)


def test_a_branch_by_key(path):
    h5ckpt.save({"runs": [{"a/b": weights()}]}, path)
    target = torch.empty(10, 30, dtype=torch.float64).t()
    h5ckpt.load_into(target, path, key="runs/0/a%2Fb/model/small")
    assert_same(target, weights()["model"]["small"].double())
    with pytest.raises(h5ckpt.CheckpointError, match="no key 'runs/0/x'. 'runs/0' holds 'a%2Fb'"):
        h5ckpt.load_into(target, path, key="runs/0/x")


def test_every_mismatch_is_named_before_anything_changes(path):
    h5ckpt.save({**training(0, 1), "extra": 1}, path)
    target = training(1, 1, width=5)
    target["model"].append(nn.PReLU())
    before = values(target)
    with pytest.raises(h5ckpt.CheckpointError) as caught:
        h5ckpt.load_into(target, path)
    for words in ("'model/0.weight' is torch.float32 of shape (5, 8)", "'optimizer/state/0/exp_avg'", "unchanged"):
        assert words in str(caught.value)
    assert "missing from the file: 'model/4.weight'" in str(caught.value)
    assert "unexpected in the file: 'extra'" in str(caught.value)
    assert_same(values(target), before)


def test_strict_false_reports_keys_but_still_refuses_shapes(path):
    h5ckpt.save({"a": torch.ones(2), "b": torch.ones(2), "array": np.ones(2)}, path)
    target = {"a": torch.zeros(2), "c": torch.zeros(2), "array": np.zeros(2)}
    assert h5ckpt.load_into(target, path, strict=False) == (["c"], ["b"])
    assert (target["a"].sum(), target["c"].sum(), target["array"].sum()) == (2, 0, 2)
    for wrong in (torch.zeros(3), torch.zeros(2, dtype=torch.int64), torch.zeros(3, device="meta"), nn.Linear(1, 1)):
        with pytest.raises(h5ckpt.CheckpointError, match="mismatched: 'a'"):
            h5ckpt.load_into({"a": wrong}, path, strict=False)


@pytest.mark.parametrize("kept_bytes", [0, 8])
def test_a_target_with_freed_storage_is_refused(path, kept_bytes):
    h5ckpt.save(nn.Linear(300, 300), path)
    model = nn.Linear(300, 300)
    bias = model.bias.clone()
    model.weight.untyped_storage().resize_(kept_bytes)
    for target in (model, model.state_dict()):
        with pytest.raises(h5ckpt.CheckpointError, match="'weight' is a tensor with freed storage"):
            h5ckpt.load_into(target, path)
    assert torch.equal(model.bias, bias)


def test_an_optimizer_with_other_groups_is_refused(path):
    h5ckpt.save(training(0, 1), path)
    with pytest.raises(h5ckpt.CheckpointError, match=r"groups of \[2\] parameters.*\[6\]"):
        h5ckpt.load_into(torch.optim.AdamW(nn.Linear(1, 1).parameters()), path, key="optimizer")


class WithExtras(nn.Linear):
    def get_extra_state(self):
        return {"table": getattr(self, "table", None)}

    def set_extra_state(self, state):
        self.table = state["table"]


def test_hooks_extra_state_and_uninitialised_parameters(path):
    def swap(module, state, prefix, *_):
        state["0.weight"], state["1.weight"] = state["1.weight"], state["0.weight"]

    source = nn.Sequential(WithExtras(3, 3), nn.Linear(3, 3), nn.Linear(3, 2))
    source[0].table = torch.arange(5)
    h5ckpt.save(source, path)
    target = nn.Sequential(WithExtras(3, 3), nn.Linear(3, 3), nn.LazyLinear(2))
    target.register_load_state_dict_pre_hook(swap)
    h5ckpt.load_into(target, path)
    assert_same([layer.weight for layer in target], [source[place].weight for place in (1, 0, 2)])
    assert type(target[0].table) is torch.Tensor and target[0].table.tolist() == [0, 1, 2, 3, 4]


def test_autograd_sees_the_write(path):
    h5ckpt.save(torch.ones(5), path)
    weight = torch.zeros(5, requires_grad=True)
    loss = weight.square().sum()
    h5ckpt.load_into(weight, path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_failed_read_says_that_the_target_is_partly_written(path, break_call):
    h5ckpt.save(weights(), path)
    damage(path, "model/big", 2_000_000)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="'model/big'.*partly written"):
        h5ckpt.load_into(weights(1), path)
    break_call("preadv", when=lambda fd, buffers, offset: len(buffers[0]) > 500_000)
    with pytest.raises(OSError, match="partly written.*ckpt.h5"):
        h5ckpt.load_into(weights(1), path)


@dataclasses.dataclass(frozen=True)
class Nets:
    generator: nn.Module
    step: int


@pytest.mark.parametrize(
    "wrap", [Nets, lambda net, step: SimpleNamespace(net=net, step=step), lambda *parts: deque(parts)]
)
def test_modules_inside_any_container_are_filled(path, wrap):
    source, target = nn.Linear(3, 3), nn.Linear(3, 3)
    h5ckpt.save({"nets": wrap(source, 7)}, path)
    state = {"nets": wrap(target, 0)}
    h5ckpt.load_into(state, path)
    assert_same(target.state_dict(), source.state_dict())
    assert state["nets"] == wrap(target, 7)


def test_generators_are_restored_in_place(path):
    generators = [torch.Generator(), random.Random(), np.random.RandomState(), np.random.default_rng()]
    h5ckpt.save(generators, path)

    def draw():
        return [torch.rand(1, generator=generators[0]), *(generator.random() for generator in generators[1:])]

    expected = draw()
    h5ckpt.load_into(list(generators), path)
    assert draw() == expected


class Configured:
    def __init__(self, act, rate):
        self.act, self.rate = act, rate

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.filterwarnings("ignore::h5ckpt.PickleWarning")
def test_a_function_in_a_state_dict_stays_the_targets(path):
    h5ckpt.save({"config": Configured(lambda: 1, 0.5)}, path)
    h5ckpt.load_into({"config": (target := Configured(abs, 0.0))}, path)
    assert vars(target) == {"act": abs, "rate": 0.5}


def test_replacing_values_keeps_ties_and_flags(path):
    weight = torch.ones(5, requires_grad=True)
    h5ckpt.save({"x": [weight, weight.detach()]}, path)
    h5ckpt.load_into(state := {"x": None}, path)
    assert_same(state["x"], [weight, weight.detach()])
    assert type(state["x"][0]) is torch.Tensor and state["x"][0].data_ptr() == state["x"][1].data_ptr()


def test_buffers_that_their_module_resizes(path):
    source, target = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in range(2))
    source(torch.randn(4, 3))
    h5ckpt.save(source, path)
    h5ckpt.load_into(target, path)
    assert_same(target.state_dict(), source.state_dict())


def test_another_kind_of_optimizer_is_refused(path):
    model = nn.Linear(1, 1)
    h5ckpt.save(torch.optim.SGD(model.parameters()), path)
    with pytest.raises(h5ckpt.CheckpointError, match="Adam in the target.*without 'betas'"):
        h5ckpt.load_into(torch.optim.Adam(model.parameters()), path)


def test_a_tuple_that_takes_no_slices_is_restored(tmp_path):
    class Cycle(tuple):
        def __getitem__(self, index):
            return super().__getitem__(index % len(self))

    target = {"betas": Cycle((0, 0)), "weight": torch.zeros(1)}
    h5ckpt.load_into(target, h5ckpt.save({"betas": (1, 2), "weight": torch.ones(1)}, tmp_path / "a.h5").file)
    assert tuple(target["betas"]) == (1, 2) and target["weight"].item() == 1
