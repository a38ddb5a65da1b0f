"""A strict load restores everything, or changes nothing and says why. Each remedy that it offers is applied here."""

import ast
import collections
import copy
import dataclasses
import enum
import fractions
import io
import re
import warnings

import numpy as np
import pytest
import torch
import user_classes
from helpers import assert_same, run_python
from rule import comparable
from torch import nn

import h5ckpt

pytestmark = pytest.mark.filterwarnings("ignore:.*so it is pickled", "ignore:.*(quantiz|TypedStorage)")


def layers(*names, dtype=torch.float32):
    return nn.ModuleDict({name: nn.Linear(4, 4, bias=False, dtype=dtype) for name in names})


def trained(model, parameters=None):
    optimizer = torch.optim.AdamW(model.parameters() if parameters is None else parameters)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def fresh(model, parameters=None):
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters() if parameters is None else parameters)}


def as_dicts(state):
    return {name: part.state_dict() for name, part in state.items()}


def moments(state):
    named = sorted(state["model"].named_parameters(), key=lambda pair: pair[0])
    return [state["optimizer"].state[parameter]["exp_avg"] for _, parameter in named]


def transposed_tie():
    model = layers("a", "b")
    model.b.weight = nn.Parameter(model.a.weight.data.t())
    return model


def overlapping():
    model, flat = layers("a", "b"), torch.randn(24)
    model.a.weight.data, model.b.weight.data = flat[:16].view(4, 4), flat[8:].view(4, 4)
    return model


def packed():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(4, 4)), {nn.LSTM})


@dataclasses.dataclass(slots=True)
class Progress:
    step: int


def mismatches():
    """What is saved, the target, and what the error says."""
    model, head = layers("a", "b"), layers("a", "b")
    names = [("a", head.a.weight), ("b", head.b.weight)]
    return {
        "a plain value is missing": (
            {"at": {"global_step": 9}},
            {"at": {"step": 0}},
            "missing from the file: 'at/step'",
        ),
        "no room for a value": ({"at": {"step": 9, "epoch": 1}}, {"at": Progress(0)}, "unexpected.*'at/epoch'"),
        "a pickle": (
            {"at": fractions.Fraction(2, 3)},
            {"at": fractions.Fraction(0)},
            "'at' would load as a placeholder",
        ),
        "a pickled mapping": ({"at": collections.UserDict(epoch=7)}, {"at": collections.UserDict(epoch=0)}, "'at'"),
        "a missing class": ({"at": enum.Enum("Local", "A B").B}, {"at": None}, "not available in a matching form"),
        "packed weights": ({"net": packed()}, {"net": packed()}, "placeholder"),
        "a tie": (
            {"a": layers("a"), "best": layers("a").state_dict()},
            {"a": (tied := layers("a")), "best": tied.state_dict()},
            "'best/a.weight' is tied to 'a/a.weight'",
        ),
        "a transposed tie": ({"net": model}, {"net": transposed_tie()}, "shares memory with"),
        "an overlap": ({"net": model}, {"net": overlapping()}, "shares memory with"),
        "state dicts": (as_dicts(trained(layers("a"))), as_dicts(fresh(layers("a"))), "is the optimizer's state dict"),
        "cut state": (trained(layers("a")), fresh(layers("a", dtype=torch.float16)), "would be cut"),
        "other groups": (trained(model, model.b.parameters()), fresh(layers("a", "b")), "groups of .2. parameters"),
        "other names": (
            {"optimizer": trained(head, names)["optimizer"]},
            {"optimizer": torch.optim.AdamW([(f"new_{name}", tensor) for name, tensor in names])},
            "have other names",
        ),
        "another order, unnamed": (as_dicts(trained(layers("a", "b"))), fresh(layers("b", "a")), "in another order"),
        "a new scheduler": (
            trained(layers("a")),
            (state := fresh(layers("a")), torch.optim.lr_scheduler.StepLR(state["optimizer"], 1))[0],
            "initial_lr",
        ),
    }


def held_by(target):
    tensors = [part.state_dict() if isinstance(part, nn.Module) else part for part in target.values()]
    return comparable(
        [[value for value in part.values() if torch.is_tensor(value)] for part in tensors if isinstance(part, dict)]
    )


@pytest.mark.parametrize("case", mismatches())
def test_a_refusal_changes_nothing_and_each_of_its_remedies_works(path, case):
    saved, target, text = mismatches()[case]
    h5ckpt.save({**saved, "w": torch.ones(2)}, path)
    target["w"] = torch.zeros(2)
    before = held_by(target)
    with pytest.raises(h5ckpt.CheckpointError, match=text) as refusal:
        h5ckpt.load_into(target, path)
    assert_same(held_by(target), before)
    assert not target["w"].any()
    offers = re.findall(r"(ignore|strict|allow_pickle)=(\[.*?'\]|True|False)", str(refusal.value))
    assert offers
    for option, value in offers:
        target = {**mismatches()[case][1], "w": torch.zeros(2)}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if option == "strict" else "error")
            warnings.filterwarnings("ignore", ".*(quantiz|TypedStorage)")
            h5ckpt.load_into(target, path, **{option: ast.literal_eval(value)})
        assert target["w"].all()


def test_packed_weights_load_once_pickles_are_allowed(path):
    h5ckpt.save(saved := packed(), path)
    h5ckpt.load_into(target := packed(), path, allow_pickle=True)
    assert_same(target(torch.ones(2, 1, 4))[0], saved(torch.ones(2, 1, 4))[0])


@pytest.mark.parametrize("build", [transposed_tie, overlapping])
@pytest.mark.parametrize("suffix", [".h5", ".pt"])
def test_targets_that_overlap_take_values_that_agree(tmp_path, build, suffix):
    h5ckpt.save(saved := build(), tmp_path / f"a{suffix}")
    h5ckpt.load_into(target := build(), tmp_path / f"a{suffix}")
    assert_same(comparable(target.state_dict()), comparable(saved.state_dict()))


@pytest.mark.parametrize("wrap_saved", [dict, lambda state: h5ckpt.AppState(**state)], ids=["plain", "app"])
@pytest.mark.parametrize("wrap_target", [dict, lambda state: h5ckpt.AppState(**state)], ids=["plain", "app"])
@pytest.mark.parametrize("change", ["order", "names", "optimizer first"])
def test_optimizer_state_follows_the_model_beside_it(path, wrap_saved, wrap_target, change):
    h5ckpt.save(wrap_saved(saved := trained(layers("key", "query"))), path)
    target = fresh(layers("query", "lookup" if change == "names" else "key"))
    target = dict(reversed(target.items())) if change == "optimizer first" else target
    rename = (lambda at: at.replace("key.", "lookup.")) if change == "names" else None
    assert h5ckpt.load_into(wrap_target(target), path, rename=rename) == ([], [])
    assert_same(moments(target), moments(saved))


def test_an_optimizers_own_order_holds_whatever_the_models(path):
    model, other = layers("a", "b"), layers("b", "a")
    h5ckpt.save(saved := trained(model, [model.b.weight, model.a.weight]), path)
    h5ckpt.load_into(target := fresh(other, [other.b.weight, other.a.weight]), path)
    assert_same(moments(target), moments(saved))


def test_names_count_without_the_prefix_of_a_wrapper(path):
    model, other = layers("a", "b"), layers("b", "a")
    h5ckpt.save((saved := trained(model, model.named_parameters()))["optimizer"], path)
    h5ckpt.load_into((target := fresh(other, other.named_parameters("module")))["optimizer"], path)
    assert_same(moments(target), moments(saved))


def test_an_option_that_an_older_torch_lacked_keeps_its_default(path):
    saved = as_dicts(trained(layers("a")))
    del saved["optimizer"]["param_groups"][0]["maximize"]
    h5ckpt.save(saved, path)
    assert h5ckpt.load_into(fresh(layers("a")), path) == ([], [])


class Resizing(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}bias"] = state[f"{prefix}bias"][: self.out_features]
        super()._load_from_state_dict(state, prefix, *rest)


def scaled_after_loading():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight

    def double(layer, keys):
        layer.weight.data.mul_(2)

    model[0].register_load_state_dict_post_hook(double)
    return model


OLD_FILES = {
    "weight norm": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)),
        {"weight_g": torch.rand(3, 1), "weight_v": torch.randn(3, 2), "bias": torch.randn(3)},
    ),
    "batch norm": (
        lambda: nn.BatchNorm1d(3),
        {name: torch.rand(3) for name in ("weight", "bias", "running_mean", "running_var")},
    ),
    "another shape": (lambda: Resizing(2, 3), {"weight": torch.rand(3, 2), "bias": torch.rand(5)}),
    "a hook on a tie": (scaled_after_loading, scaled_after_loading().state_dict()),
}


@pytest.mark.parametrize("case", OLD_FILES)
def test_what_a_modules_own_hooks_accept_loads_as_in_torch(tmp_path, case):
    build, old = OLD_FILES[case]
    torch.save(old := {f"0.{name}": value for name, value in old.items()}, file := tmp_path / "old.pt")
    stock, ours = nn.Sequential(build()), nn.Sequential(build())
    stock.load_state_dict(old)
    assert h5ckpt.load_into(ours, file) == ([], [])
    assert_same(ours.state_dict(), stock.state_dict())
    torch.save({**old, "0.extra": torch.ones(1)}, file)
    before = copy.deepcopy((ours := nn.Sequential(build())).state_dict())
    with pytest.raises(h5ckpt.CheckpointError, match="unexpected in the file: '0.extra'\n"):
        h5ckpt.load_into(ours, file)
    assert_same(ours.state_dict(), before)


def test_a_glob_that_was_meant_for_a_path_further_down_is_refused(path):
    h5ckpt.save({"model": layers("head")}, path)
    before = copy.deepcopy((model := layers("head")).state_dict())
    with pytest.raises(
        h5ckpt.CheckpointError, match=r"'head.\*' in ignore matches nothing\nReplace it with 'model/head"
    ):
        h5ckpt.load_into({"model": model}, path, ignore=["head.*"])
    h5ckpt.load_into({"model": model}, path, ignore=["model/head.*", "*.inv_freq"])
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("glob", ["decoder*", "decoder/decoder*"])
def test_a_glob_starts_below_the_key(path, glob):
    h5ckpt.save({"decoder": (saved := layers("body", "decoder_head"))}, path)
    h5ckpt.load_into(target := layers("body", "decoder_head"), path, key="decoder", ignore=[glob])
    assert list(map(torch.equal, target.parameters(), saved.parameters())) == [True, False]


def test_the_attributes_of_a_container_are_restored(path):
    saved, target = user_classes.Config(rate=0.5), user_classes.Config(rate=0.0)
    saved.step, target.step = 7, 0
    h5ckpt.save({"config": saved}, path)
    h5ckpt.load_into({"config": target}, path)
    assert (target, target.step) == (saved, 7)


def test_an_app_state_keeps_keys_that_only_look_alike():
    app = h5ckpt.AppState(layers("a"), table={})
    app.load_state_dict({**app.state_dict(), "table": {1: "a", "1": "b"}})
    assert app.table == {1: "a", "1": "b"}


@pytest.mark.parametrize("taken", [1, 4, 5])
def test_random_state_resumes_exactly_beside_a_stateful_data_loader(tmp_path, taken):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")

    def build():
        return {"rng": h5ckpt.RNGState(), "loader": loaders.StatefulDataLoader(range(4), shuffle=True)}

    def draws(state):
        while True:
            yield from ((batch.item(), torch.rand(()).item()) for batch in state["loader"])

    unbroken = draws(state := build())
    with h5ckpt.CheckpointManager(tmp_path) as manager:
        manager.save(len([next(unbroken) for _ in range(taken)]), state)
        expected = [next(unbroken)[1] for _ in range(6)]
        resumed = draws(manager.load_latest(into=build())[1])
        assert [next(resumed)[1] for _ in range(6)] == expected
        with pytest.raises(ValueError, match="map_location"):
            manager.load_latest("gpu:0", into=build())


SAVES = {
    "ours": h5ckpt.save,
    "plain": lambda *args: h5ckpt.save(*args, torch_compatible=False),
    "torch": torch.save,
    "legacy": lambda *args: torch.save(*args, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("kind", ["buffer", "file"])
def test_several_checkpoints_in_one_stream_load_in_turn(path, save, kind):
    states = [{"w": torch.full((size,), float(size))} for size in (2, 3000, 4)]
    with io.BytesIO() if kind == "buffer" else open(path, "w+b") as stream:
        for state in states:
            SAVES[save](state, stream)
        stream.seek(0)
        loaded = [h5ckpt.load(stream), h5ckpt.load(stream, "cpu"), {"w": torch.zeros(4)}]
        h5ckpt.load_into(loaded[2], stream)
        with pytest.raises(h5ckpt.CheckpointError, match="is at its end"):
            h5ckpt.load(stream)
    assert_same(loaded, states)


def test_a_load_under_fake_tensor_mode_is_refused(path):
    h5ckpt.save(torch.ones(4), path)
    code = """
        import sys, pytest, torch, h5ckpt
        with torch._subclasses.FakeTensorMode(), pytest.raises(h5ckpt.CheckpointError, match="FakeTensor"):
            h5ckpt.load(sys.argv[1], "cpu")
    """
    run_python(code, path)


def refused_unchanged(path, saved, target, problem):
    h5ckpt.save({"weight": torch.ones(2), **saved}, path)
    with pytest.raises(h5ckpt.CheckpointError, match=f"(?s)which is unchanged.*{problem}"):
        h5ckpt.load_into(whole := {"weight": torch.zeros(2), **target}, path)
    assert not whole["weight"].any()


def layers_with_moments(order, kind=torch.optim.Adam):
    layers = nn.ModuleDict(collections.OrderedDict((name, nn.Linear(2, 2, bias=False)) for name in order))
    for name, layer in layers.items():
        layer.weight.grad = torch.full((2, 2), float(ord(name)))
    (optimizer := kind(layers.parameters())).step()
    return layers, optimizer


class OwnLoader:
    def __init__(self, model, optimizer):
        self.parts = {"model": model, "optimizer": optimizer}

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return {"calls": 3}

    def set_extra_state(self, state):
        pass


def test_what_the_target_cannot_hold_is_refused_before_any_write(path):
    array, generator, (layers, adam) = np.zeros(2), torch.Generator(), layers_with_moments("ab")
    scheduler, seeded = torch.optim.lr_scheduler.StepLR(adam, 1), torch.Generator().manual_seed(1)
    for saved, target, problem in [
        ({"a": collections.deque(range(4))}, {"a": collections.deque(maxlen=3)}, "at most 3"),
        ({"a": np.ones(2), "b": np.arange(2.0)}, {"a": array, "b": array}, "saved values differ"),
        ({"a": seeded, "b": torch.Generator()}, {"a": generator, "b": generator}, "saved values differ"),
        ({"a": np.random.default_rng(0)}, {"a": np.random.Generator(np.random.MT19937())}, "Generator"),
        ({"a": torch.tensor(3 * 10**9)}, {"a": torch.tensor(0, dtype=torch.int32)}, "cannot hold"),
        ({"a": adam}, {"a": torch.optim.Adamax(layers.parameters())}, "without 'exp_inf'"),
        ({"a": scheduler}, {"a": scheduler.state_dict()}, "Put the scheduler itself"),
        ({"a": WithExtraState()}, {"a": WithExtraState().state_dict()}, "Put the module itself"),
        ({"a": OwnLoader(layers, adam)}, {"a": OwnLoader(*layers_with_moments("ba"))}, "another order"),
    ]:
        refused_unchanged(path, saved, target, problem)


def test_one_optimizer_over_two_modules_of_an_app_state_goes_by_name(path):
    (old, saved), (new, fresh) = layers_with_moments("ab"), layers_with_moments("ba")
    fresh.state.clear()
    h5ckpt.save(h5ckpt.AppState(old["a"], saved, head=old["b"]), path)
    h5ckpt.load_into(h5ckpt.AppState(new["a"], fresh, head=new["b"]), path)
    assert all(
        fresh.state[new[name].weight]["exp_avg"].equal(saved.state[old[name].weight]["exp_avg"]) for name in "ab"
    )


def test_what_a_subclass_of_app_state_adds_is_saved_and_restored(path):
    class WithEpoch(h5ckpt.AppState):
        def state_dict(self):
            return {**super().state_dict(), "epoch": vars(self).get("epoch")}

        def load_state_dict(self, state):
            vars(self)["epoch"] = (state := dict(state)).pop("epoch")
            super().load_state_dict(state)

    saved, target = WithEpoch(*layers_with_moments("ab"), step=4), WithEpoch(*layers_with_moments("ab"), step=0)
    vars(saved)["epoch"] = 7
    h5ckpt.save(saved, path)
    h5ckpt.load_into(target, path)
    assert (target.epoch, target.step) == (7, 4) and target.model["a"].weight.equal(saved.model["a"].weight)
