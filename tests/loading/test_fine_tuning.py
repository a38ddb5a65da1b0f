"""`rename=`, `ignore=` and `device=`, and the advice that leads to them."""

import ast
import re

import pytest
import torch
from helpers import MB, assert_same, in_process, linux, peak_growth, run_python
from torch import nn

import h5ckpt


def network(classes=4, seed=0):
    torch.manual_seed(seed)
    return nn.ModuleDict({"body": nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), "head": nn.Linear(3, classes)})


@pytest.mark.parametrize(
    "rename", [{"module.": ""}, lambda path: path.removeprefix("module.")], ids=["dict", "function"]
)
@pytest.mark.parametrize("save", [h5ckpt.save, h5ckpt.distributed.save, torch.save])
def test_a_new_head_on_a_renamed_body(path, rename, save):
    save({"model": network().state_dict(prefix="module."), "step": 9}, path)
    target = network(10, seed=1)
    assert h5ckpt.load_into(target, path, key="model", rename=rename, ignore=["head.*"]) == ([], [])
    assert_same(target["body"].state_dict(), network()["body"].state_dict())
    assert_same(target["head"].state_dict(), network(10, seed=1)["head"].state_dict())


@pytest.mark.parametrize(
    "saved",
    [
        lambda: network().state_dict(prefix="module."),
        lambda: {"model": network(), "epoch": 1},
        lambda: {"run": {"state_dict": network().state_dict(prefix="_orig_mod.")}},
        lambda: network(classes=7),
    ],
    ids=["prefix", "branch", "both", "shape"],
)
def test_the_advice_in_an_error_works(path, saved):
    h5ckpt.save(saved(), path)
    target = network(seed=1)
    with pytest.raises(h5ckpt.CheckpointError) as caught:
        h5ckpt.load_into(target, path)
    advice = re.findall(r"(\w+)=('[^']*'|\{[^}]*\}|\[[^]]*\]|False)", str(caught.value).splitlines()[-1])
    h5ckpt.load_into(target, path, **{name: ast.literal_eval(value) for name, value in advice})
    assert_same(target["body"].state_dict(), network()["body"].state_dict())


def memory_beyond_the_target(path, save):
    def build():
        return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12)))

    model = build()
    save(model.state_dict(), path)
    h5ckpt.load_into(model[0], path, rename={"0.": ""}, strict=False)
    with torch.device("meta"):
        empty = build()
    growth = peak_growth(lambda: h5ckpt.load_into(model, path)), peak_growth(lambda: h5ckpt.load_into(empty, path))
    assert_same(empty.state_dict(), model.state_dict())
    return growth[0], growth[1] - 12 * 16 * MB


@linux
@pytest.mark.parametrize("save", [h5ckpt.save, torch.save])
def test_filling_takes_little_memory_beyond_the_target(path, save):
    assert max(in_process(memory_beyond_the_target, path, save)) < 64 * MB


class Config(dict):
    __getattr__ = dict.__getitem__


class Names(list):
    pass


@pytest.mark.filterwarnings("error")
def test_subclasses_and_omegaconf_need_no_pickle(path):
    library = pytest.importorskip("omegaconf").OmegaConf
    config = library.create({"rate": 0.1, "twice": "${rate}", "betas": [0.9, 0.99]})
    h5ckpt.save([Config(a=Names([1, torch.ones(2)])), config], path, metadata=config, allow_pickle=False)
    loaded = h5ckpt.load(path)
    assert (type(loaded[0]), type(loaded[0].a), loaded[0].a[0]) == (Config, Names, 1)
    assert loaded[1] == h5ckpt.inspect(path).metadata == config and library.is_interpolation(loaded[1], "twice")
    code = "import sys, h5ckpt; print(h5ckpt.load(sys.argv[1])[1], 'omegaconf' in sys.modules)"
    assert run_python(code, path).stdout == "{'rate': 0.1, 'twice': '${rate}', 'betas': [0.9, 0.99]} False\n"
