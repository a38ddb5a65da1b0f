"""`h5ckpt convert`."""

import json
import os
import subprocess
import sys

import pytest
import torch
from helpers import assert_same, assert_same_tensors, cli
from safetensors.torch import load_file
from torch import nn

import h5ckpt


def test_convert_does_not_write_hdf5_under_a_numpy_name(tmp_path):
    h5ckpt.save({"weight": torch.ones(3)}, tmp_path / "a.h5")
    done = subprocess.run([sys.executable, "-m", "h5ckpt", "convert", "a.h5", "a.npz"], cwd=tmp_path, check=False)
    assert done.returncode != 0 or (tmp_path / "a.npz").read_bytes().startswith(b"PK")


@pytest.mark.filterwarnings("ignore::h5ckpt.PickleWarning")
def test_objects_that_were_not_read_are_neither_left_behind_nor_called_equal(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.pt", "b.pt"):
        torch.save({"w": torch.ones(2), "model": (model := torch.nn.Linear(2, 2))}, name)
    assert cli("convert", "b.pt", "b.h5") == cli("diff", "a.pt", "b.pt") == 2
    assert capsys.readouterr().err.count("'torch.nn.modules.linear:Linear'") == 3
    with pytest.raises(h5ckpt.UnsupportedTypeError, match="'model' would be lost.*allow_pickle=True"):
        h5ckpt.save({**h5ckpt.load("b.pt"), "w": None}, "b.pt")
    assert cli("diff", "a.pt", "b.pt", "--allow-pickle") == 1
    assert cli("convert", "b.pt", "b.pt", "--allow-pickle", "--force") == 2
    assert cli("convert", "b.pt", "b.h5", "--allow-pickle") == cli("convert", "b.pt", "w.h5", "--select", "w") == 0
    assert_same(h5ckpt.load("b.h5")["model"], model.state_dict())


def test_a_cast_that_would_make_finite_values_infinite_is_refused(tmp_path, capsys):
    h5ckpt.save({"variance": torch.tensor([2.0, 9e4]), "mask": torch.tensor([-torch.inf, 65504.0])}, tmp_path / "a.h5")
    assert cli("convert", tmp_path / "a.h5", tmp_path / "b.h5", "--dtype", "float16") == 2
    assert "'variance' holds 90000" in capsys.readouterr().err and not (tmp_path / "b.h5").exists()
    assert cli("convert", tmp_path / "a.h5", tmp_path / "b.h5", "--dtype", "bfloat16") == 0
    assert cli("convert", tmp_path / "a.h5", tmp_path / "c.h5", "--dtype", "float16", "--select", "mask") == 0


@pytest.mark.parametrize("name", ["b.pth.tar", "b.th", "b.pkl", "b.pt.tmp", "b.sft"])
def test_convert_goes_by_the_same_names_as_save(tmp_path, name):
    h5ckpt.save({"w": torch.ones(2)}, tmp_path / "a.h5")
    assert cli("convert", tmp_path / "a.h5", tmp_path / name) == 0
    assert_same((load_file if name == "b.sft" else torch.load)(tmp_path / name), {"w": torch.ones(2)})


def test_thinning_a_torch_compatible_step_keeps_it_so(tmp_path):
    with h5ckpt.CheckpointManager(tmp_path, torch_compatible=True) as manager:
        manager.save(1, {"model": {"step": 1}, "optimizer": torch.ones(2)}, {"loss": 0.5})
        assert cli("convert", manager.path(1), manager.path(1), "--select", "model", "--force") == 0
        assert (torch.load(manager.path(1)), manager.metrics(1)) == ({"model": {"step": 1}}, {"loss": 0.5})


def test_rename(tmp_path):
    h5ckpt.save({"net": nn.Linear(2, 2).state_dict(prefix="module.")}, tmp_path / "a.h5")
    assert cli("convert", tmp_path / "a.h5", tmp_path / "b.h5", "--root", "net", "--rename", "module.=") == 0
    assert h5ckpt.load_into(nn.Linear(2, 2), tmp_path / "b.h5") == ([], [])


@pytest.mark.parametrize(
    "save", [h5ckpt.save, h5ckpt.distributed.save, lambda app, at: torch.save(app.state_dict(), at)]
)
def test_a_training_state_becomes_a_folder_for_from_pretrained(tmp_path, save):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=32, vocab_size=64, bos_token_id=0, eos_token_id=0)
    model, out = transformers.GPT2LMHeadModel(config), tmp_path / "out"
    config.dtype = "float32"
    config.save_pretrained(tmp_path)
    for name in ("tokenizer.json", "notes.json"):
        (tmp_path / name).write_text("{}")
    save(h5ckpt.AppState(model, torch.optim.AdamW(model.parameters()), step=3), tmp_path / "step")
    assert cli("convert", tmp_path / "step", out, "--to", "safetensors", "--max-shard-size", "20kB") == 0
    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = set(index["weight_map"].values())
    assert set(os.listdir(out)) == {*shards, "model.safetensors.index.json", "config.json", "tokenizer.json"}
    sizes = [[tensor.nbytes for tensor in h5ckpt.load(out / name).values()] for name in shards]
    assert len(sizes) > 3 and all(len(own) == 1 or sum(own) <= 20_000 for own in sizes)
    opened = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_same_tensors(opened.state_dict(), model.state_dict())
    assert opened.lm_head.weight is opened.transformer.wte.weight

    again = "convert", tmp_path / "step", out, "--max-shard-size", "1 GiB", "--dtype", "bf16"
    assert cli(*again) != 0 and cli(*again, "--force") == 0
    assert set(os.listdir(out)) == {"model.safetensors", "config.json", "tokenizer.json"}
    assert_same_tensors(h5ckpt.load(out), model.bfloat16().state_dict())
    assert json.loads((out / "config.json").read_text()).get("dtype", "bfloat16") == "bfloat16"


@pytest.mark.parametrize(
    ("destination", "words"), [("x.safetensors", "writes a folder"), ("taken", "is a file"), (".", "holds the source")]
)
def test_shards_need_a_folder_of_their_own(tmp_path, capsys, destination, words):
    h5ckpt.save({"w": torch.ones(2)}, tmp_path / "taken")
    assert cli("convert", tmp_path / "taken", tmp_path / "model.safetensors") == 0
    assert cli("convert", tmp_path / "model.safetensors", tmp_path / destination, "--max-shard-size", 4, "--force")
    assert words in capsys.readouterr().err and sorted(os.listdir(tmp_path)) == ["model.safetensors", "taken"]


@pytest.mark.parametrize("size", ["0", "five", "5XB", "GB"])
def test_a_wrong_shard_size(size, capsys):
    with pytest.raises(SystemExit):
        cli("convert", "a", "b", "--max-shard-size", size)
    assert "such as 5GB" in capsys.readouterr().err


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_a_model_folder_has_no_prefixes_of_wrappers(tmp_path, prefix):
    model = nn.Linear(2, 2)
    torch.save({"model": model.state_dict(prefix=prefix)}, tmp_path / "a.pt")
    assert cli("convert", tmp_path / "a.pt", tmp_path / "out", "--max-shard-size", "5GB") == 0
    assert_same_tensors(h5ckpt.load(tmp_path / "out"), model.state_dict())
