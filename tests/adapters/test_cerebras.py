import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import assert_same
from torch.utils._pytree import tree_map_only

import h5ckpt

FILES = Path(__file__).parent / "cerebras_files"
NAMES = sorted(file.stem for file in FILES.glob("*.h5"))


def expected(name):
    def without_attributes(tree):  # the format drops a state dict's _metadata
        if isinstance(tree, dict):
            return type(tree)((key, without_attributes(value)) for key, value in tree.items())
        return tree

    tree = without_attributes(torch.load(FILES / f"{name}.expected.pt"))
    # Layout 0.5 stores a parameter as a plain tensor.
    return tree_map_only(torch.nn.Parameter, torch.detach, tree) if name.startswith("cs2_10") else tree


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NAMES)
def test_samples_load(name, mode):
    assert_same(h5ckpt.load(FILES / f"{name}.h5", mode), expected(name))
    h5ckpt.verify(FILES / f"{name}.h5")
    assert not any(module.startswith("cerebras") for module in sys.modules)


@pytest.mark.parametrize("name", ["cs2_0_2", "cs2_10_0"])
def test_tensors_are_lazy_and_other_calls_work(name):
    file, model = FILES / f"{name}.h5", expected(name)["model"]
    key = next(iter(model))
    assert type(h5ckpt.load(file)["model"][key]) is not torch.Tensor
    target = {key: torch.zeros_like(value) for key, value in model.items()}
    h5ckpt.load_into(target, file, key="model")
    assert_same(target, dict(model))
    info = h5ckpt.inspect(file)
    assert (info.format, info.tensors[f"model/{key}"].shape) == ("cerebras", model[key].shape)


@pytest.fixture
def edit(path):
    def edit(name):
        shutil.copyfile(FILES / f"{name}.h5", path)
        return h5py.File(path, "r+")

    return edit


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def test_pickles_run_no_code(path, edit):
    marker = path + ".ran"
    with edit("cs2_0_2_objects") as file:
        file["blob"].attrs["object_value"] = pickle.dumps(Trap(marker)).hex()
    with pytest.warns(h5ckpt.PickleWarning, match="'blob' is a placeholder"):
        assert h5ckpt.load(path)["dtype"] is torch.bfloat16
    with edit("cs2_0_2_objects") as file:
        file.attrs["__spec__"] = pickle.dumps(Trap(marker)).hex()
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="mkdir"):
        h5ckpt.load(path, allow_pickle=True)
    assert not os.path.exists(marker)


def set_keys(file, keys):
    sketch, text = json.loads(file.attrs["__spec__"])
    tree = json.loads(text)
    tree[1]["context"] = json.dumps(keys)
    file.attrs["__spec__"] = json.dumps([sketch, json.dumps(tree)])


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("cs2_0_2_objects", lambda file: file.pop("w"), "'w' is missing"),
        ("cs2_0_2_objects", lambda file: file.attrs.update(__version__=0.6), "layout 0.6"),
        (
            "cs2_0_2_objects",
            lambda file: file["w"].attrs.update(__H5_TYPE__="DeferredFileTensor"),
            "other files are never",
        ),
        ("cs2_0_2_resaved", lambda file: file["full"].attrs.update(shape=np.array([2**25, 2**25])), "larger than"),
        ("cs2_10_0_nested", lambda file: file.attrs.update(__SUCCESS__=False), "never finished"),
        ("cs2_10_0_nested", lambda file: set_keys(file, ["m", "m.w"]), "two entries.*'m.w'"),
        ("cs2_10_0_nested", lambda file: file.attrs.pop("step.__metadata__"), "'step' is missing"),
    ],
)
def test_faults_are_explained(path, edit, name, change, words):
    with edit(name) as file:
        change(file)
    with pytest.raises(h5ckpt.CheckpointError, match=f"ckpt.h5.*{words}"):
        h5ckpt.load(path)
