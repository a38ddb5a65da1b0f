"""What holds for every kind of checkpoint folder: it is saved over, killed, loaded, verified and copied as a whole."""

import os
import shutil
from contextlib import suppress

import pytest
import torch
from helpers import cli, flip
from torch import nn

import h5ckpt
import h5ckpt.distributed

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

from h5ckpt.accelerate import load_state, save_state  # noqa: E402
from h5ckpt.transformers import H5Trainer  # noqa: E402


class Net(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.weight, self.unused = nn.Parameter(torch.full((9000,), value)), nn.Parameter(torch.zeros(1))
        self.optimizer = torch.optim.SGD([self.unused], lr=value, momentum=0.5)

    def forward(self, x):
        return {"loss": (self.unused * x).sum() * 0}


def marked(value):
    """The weights and the optimizer both tell which save they are from."""
    net = Net(value)
    net.optimizer.param_groups[0]["dampening"] = value
    return net


def marks_of(net):
    return {*net.weight.tolist(), net.optimizer.param_groups[0]["dampening"]}


def with_dcp(net, folder, saves):
    state = {"state": h5ckpt.AppState(net, net.optimizer)}
    h5ckpt.distributed.save(state, folder) if saves else h5ckpt.distributed.load(state, folder)


def with_accelerate(**options):
    def call(net, folder, saves):
        (accelerator := accelerate.Accelerator(cpu=True)).prepare(net, net.optimizer)
        save_state(accelerator, folder, **options).result() if saves else load_state(accelerator, folder)

    return call


def with_trainer(**options):
    def call(net, folder, saves):
        settings = {"max_steps": 1, "use_cpu": True, "report_to": [], "disable_tqdm": True}
        args = transformers.TrainingArguments(str(folder.parent), save_strategy="steps" if saves else "no", **settings)
        trainer = H5Trainer(net, args, train_dataset=[{"x": torch.ones(1)}], optimizers=(net.optimizer, None))
        trainer.checkpoint_options = options
        trainer.train(None if saves else str(folder))

    return call


LAYOUTS = {
    "sharded": with_dcp,
    "accelerate": with_accelerate(),
    "accelerate, pickled": with_accelerate(safe_serialization=False),
    "accelerate, sharded": with_accelerate(compression="zstd"),
    "trainer": with_trainer(),
    "trainer, sharded": with_trainer(incremental=True),
}
PAIRS = [(old, new) for old in LAYOUTS for new in LAYOUTS if old.partition(",")[0] == new.partition(",")[0]]


def loaded(layout, folder):
    LAYOUTS[layout](net := marked(9.0), folder, saves=False)
    return marks_of(net)


@pytest.mark.parametrize(("old", "new"), PAIRS)
def test_a_kill_while_saving_over_a_folder_leaves_one_whole_save(tmp_path, monkeypatch, old, new):
    """A copy of the run before each rename and each removal stands for a kill there."""
    folder, kills = tmp_path / "run/checkpoint-1", []
    LAYOUTS[old](marked(1.0), folder, saves=True)

    def copying_first(stock):
        def call(path, *args, **kwargs):
            if str(path).startswith(str(folder.parent)) and "probe" not in str(path):
                kills.append(tmp_path / f"kill-{len(kills)}")
                assert not os.system(f"cp -a {folder.parent} {kills[-1]}")
            return stock(path, *args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "remove"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        LAYOUTS[new](marked(2.0), folder, saves=True)
    for kill in kills:
        for marker in kill.rglob("*.h5ckpt-pending"):  # its process lives on here
            marker.unlink()
    found = [loaded(new, kill / folder.name) for kill in kills]
    assert found == sorted(found, key=min) and {1.0} in found and all(len(marks) == 1 for marks in found)
    assert loaded(old, folder) == {2.0} and cli("verify", folder) == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_is_verified_copied_and_compared_as_a_whole(tmp_path, layout):
    folder, copy = tmp_path / "run/checkpoint-1", tmp_path / "copy/checkpoint-1"
    for value, status in ((1.0, 0), (2.0, 2)):
        LAYOUTS[layout](marked(value), folder, saves=True)
        (folder / "notes.txt").write_text("mine")
        assert cli("copy", folder, copy) == status
    assert cli("diff", folder, copy) == 1 and cli("copy", folder, copy, "--force") == cli("diff", folder, copy) == 0
    assert loaded(layout, copy) == {2.0} and (copy / "notes.txt").read_text() == "mine"
    files = (
        file for file in folder.parent.rglob("*") if (file.is_file() and "model" in file.name) or file.suffix == ".h5"
    )
    weights = max((file for file in files if file.name != "index.h5"), key=lambda file: file.stat().st_size)
    flip(weights, weights.read_bytes().rfind(torch.full((8,), 2.0).numpy().tobytes()) % weights.stat().st_size)
    shutil.rmtree(copy.parent)
    assert cli("verify", folder) == cli("copy", folder, copy) == 1
    with pytest.raises(h5ckpt.CorruptCheckpointError):
        loaded(layout, folder)
    with pytest.raises((h5ckpt.CheckpointError, ValueError, OSError)):
        loaded(layout, copy)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "optimizer.bin", "random_states_0.pkl"])
def test_an_error_page_in_place_of_a_file_is_damage(tmp_path, name):
    for step in (1, 2):
        LAYOUTS["accelerate, pickled"](marked(1.0), latest := tmp_path / f"run/checkpoint_{step}", saves=True)
    (latest / name).write_text("<html>Not found</html>")
    assert cli("copy", latest, tmp_path / "copy") == 1 and cli("prune", latest.parent, "--keep-last", 1) == 2
    assert loaded("accelerate", tmp_path / "run/checkpoint_1") == {1.0}


def test_stock_code_never_loads_a_mix_from_a_copy_that_failed(tmp_path, break_call, monkeypatch):
    def save(value, folder):
        (accelerator := accelerate.Accelerator(cpu=True)).prepare(net := marked(value), net.optimizer)
        accelerator.save_state(folder)
        torch.save(value, folder / "scaler.pt")

    save(2.0, tmp_path / "new")
    for name in os.listdir(tmp_path / "new"):
        save(1.0, old := tmp_path / f"old-{len(name)}")
        break_call("replace", when=lambda source, target, name=name: str(target).endswith(name))
        assert cli("copy", tmp_path / "new", old, "--force") == 2
        monkeypatch.undo()
        (accelerator := accelerate.Accelerator(cpu=True)).prepare(net := marked(9.0), net.optimizer)
        with suppress(FileNotFoundError):
            accelerator.load_state(old)
            assert marks_of(net) == {2.0}
        assert cli("copy", tmp_path / "new", old, "--force") == 0 and loaded("accelerate", old) == {2.0}
