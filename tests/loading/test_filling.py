"""`load_into` restores each part of its target, or names it."""

import argparse
import contextlib
import dataclasses
import re

import pytest
import torch
from helpers import assert_same_tensors, complains, in_process, step_with, without_paths
from torch import nn

import h5ckpt


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))


@dataclasses.dataclass
class Progress:
    step: int = 0


@pytest.mark.parametrize("kind", [Progress, argparse.Namespace])
def test_a_nested_record_without_tensors_is_filled_in_place(tmp_path, kind):
    """The same record is filled in place at the top level, or once it has a tensor field."""
    h5ckpt.save({"model": network(0), "progress": kind(step=7)}, tmp_path / "a.h5")
    progress = kind(step=0)
    h5ckpt.load_into({"model": network(1), "progress": progress}, tmp_path / "a.h5")
    assert progress.step == 7


def test_a_new_flag_is_kept_and_reported_missing(tmp_path):
    h5ckpt.save({"args": argparse.Namespace(lr=0.1)}, tmp_path / "a.h5")
    state = {"args": argparse.Namespace(lr=0.1, clip=1.0)}
    result = h5ckpt.load_into(state, tmp_path / "a.h5", strict=False)
    assert (vars(state["args"]).get("clip"), result.missing_keys) == (1.0, ["args/clip"])


class Bag(dict):
    pass


def test_a_strict_load_restores_a_module_in_a_dict_subclass_or_raises(tmp_path):
    saved, target = network(0), network(1)
    h5ckpt.save({"nets": Bag(generator=saved), "step": 5}, tmp_path / "a.h5")
    try:
        h5ckpt.load_into({"nets": Bag(generator=target), "step": 0}, tmp_path / "a.h5")
    except h5ckpt.CheckpointError:
        return
    assert torch.equal(target[0].weight, saved[0].weight)


def test_a_module_in_a_dict_subclass_is_restored_when_pickle_is_allowed(tmp_path):
    saved, target = network(0), network(1)
    h5ckpt.save({"nets": Bag(generator=saved)}, tmp_path / "a.h5")
    h5ckpt.load_into({"nets": Bag(generator=target)}, tmp_path / "a.h5", allow_pickle=True)
    assert torch.equal(target[0].weight, saved[0].weight)


def train_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(3)).square().sum().backward()
    optimizer.step()


class Warmup(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.curve = lambda step: min(1.0, (step + 1) / 10)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.curve(self.last_epoch) for rate in self.base_lrs]


@pytest.mark.filterwarnings("ignore::h5ckpt.PickleWarning")
def test_a_scheduler_keeps_its_own_function_rather_than_a_placeholder(tmp_path):
    h5ckpt.save({"scheduler": Warmup(torch.optim.SGD(network(0).parameters(), 0.1))}, tmp_path / "a.h5")
    model = network(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = Warmup(optimizer)
    h5ckpt.load_into({"scheduler": scheduler}, tmp_path / "a.h5")
    train_step(model, optimizer)
    scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx([0.02])


def test_an_optimizer_with_betas_from_omegaconf_can_step_after_loading(tmp_path):
    betas = pytest.importorskip("omegaconf").OmegaConf.create([0.9, 0.95])

    def build():
        model = network(0)
        return model, torch.optim.AdamW([{"params": model.parameters(), "betas": betas}])

    model, optimizer = build()
    train_step(model, optimizer)
    h5ckpt.save({"optimizer": optimizer}, tmp_path / "a.h5")
    model, optimizer = build()
    h5ckpt.load_into({"optimizer": optimizer}, tmp_path / "a.h5")
    train_step(model, optimizer)


def test_a_shape_mismatch_does_not_advise_the_option_already_given(tmp_path):
    h5ckpt.save(nn.Linear(4, 10), tmp_path / "a.h5")
    with pytest.raises(h5ckpt.CheckpointError) as caught:
        h5ckpt.load_into(nn.Linear(4, 3), tmp_path / "a.h5", strict=False)
    assert "pass strict=False" not in str(caught.value)


class Calibrator:
    def __init__(self, eps):
        self.observer = torch.ao.quantization.MinMaxObserver(eps=eps)

    def state_dict(self):
        return {"observer": self.observer.state_dict()}

    def load_state_dict(self, state):
        self.observer.load_state_dict(state["observer"])


def test_load_into_keeps_module_versions_of_a_nested_state_dict(tmp_path):
    h5ckpt.save({"calibrator": Calibrator(0.25)}, tmp_path / "c.h5")
    target = Calibrator(0.5)
    h5ckpt.load_into({"calibrator": target}, tmp_path / "c.h5")
    assert target.observer.eps.item() == 0.25


def layers_and_adam(order):
    model = nn.ModuleDict({name: nn.Linear(3, 3, bias=False) for name in order})
    return model, torch.optim.Adam(model.named_parameters())


@pytest.mark.parametrize("route", ["dict", "app_state_of_two_modules"])
def test_adam_moments_follow_parameter_names_when_the_order_changes(tmp_path, route):
    def state(model, optimizer):
        if route == "dict":
            return {"model": model, "optimizer": optimizer}
        return h5ckpt.AppState(model["query"], optimizer, key=model["key"])

    old, old_adam = layers_and_adam(["query", "key"])
    step_with(old_adam, {old["query"]: 1.0, old["key"]: -5.0})
    h5ckpt.save(state(old, old_adam), tmp_path / "c.h5")
    new, new_adam = layers_and_adam(["key", "query"])
    if not complains(lambda: h5ckpt.load_into(state(new, new_adam), tmp_path / "c.h5"), "order|name"):
        for name in old:
            assert torch.equal(new_adam.state[new[name].weight]["exp_avg"], old_adam.state[old[name].weight]["exp_avg"])


class Policy:
    def __init__(self, level):
        self.level = level


@pytest.mark.filterwarnings("ignore::h5ckpt.PickleWarning")
@pytest.mark.parametrize("holder", ["optimizer", "scheduler"])
def test_load_into_never_installs_a_placeholder_as_an_option(tmp_path, holder):
    def build():
        optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        optimizer.param_groups[0]["policy"] = scheduler.policy = Policy(3)
        return {"optimizer": optimizer, "scheduler": scheduler}[holder]

    h5ckpt.save({holder: build()}, tmp_path / "c.h5")
    target = build()
    with contextlib.suppress(h5ckpt.CheckpointError):
        h5ckpt.load_into({holder: target}, tmp_path / "c.h5")
    assert type(target.policy if holder == "scheduler" else target.param_groups[0]["policy"]) is Policy


@dataclasses.dataclass
class Statistics:
    mean: torch.Tensor


def test_load_into_reads_the_tensors_inside_a_dataclass(tmp_path):
    path, mean = tmp_path / "c.h5", torch.arange(64.0)
    h5ckpt.save({"statistics": Statistics(mean)}, path)
    target = {"statistics": None}
    h5ckpt.load_into(target, path)
    assert type(target["statistics"].mean) is torch.Tensor
    path.write_bytes(b"")
    assert torch.equal(target["statistics"].mean, mean)


class TiedModel(nn.Module):
    def __init__(self, with_table=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 4), nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight
        if with_table:
            self.register_buffer("rotary_table", torch.arange(4.0), persistent=False)


def test_load_into_fills_a_meta_model_and_keeps_its_ties(tmp_path):
    source = TiedModel()
    h5ckpt.save(source, tmp_path / "c.h5")
    with torch.device("meta"):
        model = TiedModel()
    h5ckpt.load_into(model, tmp_path / "c.h5")
    assert_same_tensors(model.state_dict(), source.state_dict())
    assert model.head.weight is model.embed.weight
    assert isinstance(model.head.weight, nn.Parameter) and model.head.weight.requires_grad


def test_load_into_names_a_non_persistent_meta_buffer(tmp_path):
    h5ckpt.save(TiedModel(with_table=True), tmp_path / "c.h5")
    with torch.device("meta"):
        model = TiedModel(with_table=True)
    assert complains(lambda: h5ckpt.load_into(model, tmp_path / "c.h5"), "rotary_table")


def copy_into_freed_storage(folder):
    h5ckpt.save({"w": torch.ones(1 << 16)}, f"{folder}/c.h5")
    lazy, target = h5ckpt.load(f"{folder}/c.h5")["w"], torch.zeros(1 << 16)
    target.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        target.copy_(lazy)


def test_copying_a_lazy_tensor_into_freed_storage_raises(tmp_path):
    in_process(copy_into_freed_storage, tmp_path)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod."])
def test_the_error_for_prefixed_keys_names_the_prefix(tmp_path, prefix):
    old, new = nn.Linear(3, 3), nn.Linear(3, 3)
    h5ckpt.save(old.state_dict(prefix=prefix), tmp_path / "c.h5")
    try:
        h5ckpt.load_into(new, tmp_path / "c.h5")
    except h5ckpt.CheckpointError as error:
        assert re.search(prefix[:-1] + r"(\.(?!weight|bias)|['`])", without_paths(error)), error
    else:
        assert_same_tensors(new.state_dict(), old.state_dict())


def test_a_non_strict_load_that_matches_nothing_warns(tmp_path):
    old, new = nn.Linear(3, 3), nn.Linear(3, 3)
    h5ckpt.save(old.state_dict(prefix="module."), tmp_path / "c.h5")
    with pytest.warns(Warning, match="module"):
        h5ckpt.load_into(new, tmp_path / "c.h5", strict=False)


class Decay(torch.optim.lr_scheduler.ExponentialLR):
    def __init__(self):
        self._restarts, self.verbose, self._is_initial = 0, False, False  # each torch has only some of the flags
        super().__init__(torch.optim.SGD([torch.ones(1, requires_grad=True)]), 0.5)


def test_a_scheduler_resumes_on_another_torch_but_not_without_its_own_state(tmp_path):
    state = {**Decay().state_dict(), "last_epoch": 7}
    del state["verbose"], state["_is_initial"]
    h5ckpt.save(state, tmp_path / "a.h5")
    h5ckpt.load_into(scheduler := Decay(), tmp_path / "a.h5")
    assert scheduler.last_epoch == 7
    del state["_restarts"]
    h5ckpt.save(state, tmp_path / "a.h5")
    with pytest.raises(h5ckpt.CheckpointError, match="_restarts"):
        h5ckpt.load_into(Decay(), tmp_path / "a.h5")
