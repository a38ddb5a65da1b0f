import copy
import errno
import inspect
import os
import random
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_same, assert_same_tensors, cli, run_ranks
from torch import nn

import h5ckpt

accelerate = pytest.importorskip("accelerate")

from h5ckpt.accelerate import load_state, save_state  # noqa: E402


class Tally:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Run:
    """Two models and optimizers, a scheduler, a scaler, a shuffling loader and a registered object."""

    def __init__(self, seed, **project):
        loading = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
        project = accelerate.utils.ProjectConfiguration(**project)
        self.accelerator = accelerator = accelerate.Accelerator(
            cpu=True, dataloader_config=loading, project_config=project
        )
        torch.manual_seed(seed)
        models = [nn.Sequential(nn.Linear(4, 4), nn.Dropout()) for _ in range(2)]
        optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)
        loader = torch.utils.data.DataLoader(torch.arange(64.0).view(16, 4), 4, shuffle=True)
        *self.parts, self.scheduler, self.loader = accelerator.prepare(*models, *optimizers, scheduler, loader)
        self.tally = Tally()
        accelerator.register_for_checkpointing(self.tally)
        random.seed(seed + accelerator.process_index)
        torch.manual_seed(seed + accelerator.process_index)

    def epoch(self, number):
        self.loader.set_epoch(number)
        for batch in self.loader:
            for model, optimizer in zip(self.parts[:2], self.parts[2:], strict=True):
                self.accelerator.backward(model(batch).square().mean() * random.random())
                optimizer.step()
                optimizer.zero_grad()
            self.scheduler.step()
            self.tally.count += 1
        return [part.state_dict() for part in (*self.parts, self.scheduler, self.tally)]


def resume_exactly(folder):
    first = Run(0)
    first.epoch(0)
    first.accelerator.save_state(folder / "stock")
    saving = save_state(first.accelerator, folder / "ours")
    save_state(first.accelerator, folder / "compatible", torch_compatible=True)
    save_state(first.accelerator, folder / "sharded", compression="zstd")
    expected = first.epoch(1)
    second = Run(0)
    load_state(second.accelerator, folder / "compatible")
    assert_same(second.epoch(1), expected)
    assert sorted(os.listdir(folder / "compatible")) == sorted(os.listdir(folder / "stock"))
    for name, seed in (("ours", 5), ("sharded", 6), ("stock", 0)):  # stock folders lack the sampler's seed
        second = Run(seed)
        load_state(second.accelerator, folder / name)
        assert_same(second.epoch(1), expected)
    assert {*os.listdir(folder / "ours")} == {*os.listdir(folder / "stock"), "samplers.json"}
    return saving.result() is not None


def test_resuming_is_exact(tmp_path):
    assert resume_exactly(tmp_path)


def as_rank(rank, folder):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )
    return resume_exactly(folder)


def test_two_ranks_and_then_one(tmp_path):
    assert run_ranks(2, as_rank, tmp_path) == [True, False]
    with pytest.warns(UserWarning, match="saved on 2 ranks, not 1"):
        load_state((run := Run(1)).accelerator, tmp_path / "sharded")
    load_state((other := Run(1)).accelerator, tmp_path / "ours")
    assert run.tally.count == other.tally.count == 2


def test_the_scaler_and_the_step_come_back(tmp_path):
    first, second = Run(0).accelerator, Run(1).accelerator
    first.scaler, second.scaler, first.step = (
        torch.amp.GradScaler("cpu", init_scale=4.0),
        torch.amp.GradScaler("cpu"),
        3,
    )
    save_state(first, tmp_path)
    load_state(second, tmp_path)
    assert (second.scaler.get_scale(), second.step) == (4.0, 3)


def test_automatic_names_rotate_only_after_the_commit(tmp_path, request):
    run = Run(0, project_dir=str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
    save_state(run.accelerator).result()
    disk, run.tally.count = request.getfixturevalue("slow_disk"), 7
    saving = save_state(run.accelerator)
    disk.reached.wait()
    assert not saving.done() and (tmp_path / "checkpoints/checkpoint_0/model.safetensors").exists()
    disk.release()
    saving.result()
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]
    (tmp_path / "checkpoints/checkpoint_2").mkdir()
    run.tally.count = 0
    load_state(run.accelerator)
    assert run.tally.count == 7


@pytest.mark.parametrize("options", [{}, {"incremental": True}], ids=str)
@pytest.mark.parametrize(("model", "history"), [(0, "ours"), (1, "ours"), (0, "stock"), (1, "untrained")])
def test_rotation_keeps_the_last_finite_checkpoint(tmp_path, options, model, history):
    run = Run(0, project_dir=str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
    for epoch in range(5):
        if epoch == 2:
            run.parts[model][0].weight.data.fill_(torch.nan)
        if epoch >= 2 or history != "untrained":
            run.epoch(epoch)
        if epoch < 2 and history == "stock":
            run.accelerator.save_state()
        else:
            save_state(run.accelerator, **options).result()
    assert sorted(folder.name for folder in tmp_path.glob("checkpoints/check*")) == ["checkpoint_1", "checkpoint_4"]
    load_state(run.accelerator, tmp_path / "checkpoints/checkpoint_1")
    assert run.parts[model][0].weight.isfinite().all()
    run.epoch(2)
    save_state(run.accelerator, **options).result()
    assert [folder.name for folder in tmp_path.glob("checkpoints/check*")] == ["checkpoint_5"]


def test_hooks_may_take_a_model_over(tmp_path):
    first, second = Run(0), Run(1)
    first.accelerator.register_save_state_pre_hook(
        lambda _, weights, folder: torch.save(weights.pop(), f"{folder}/own.pt")
    )
    second.accelerator.register_load_state_pre_hook(
        lambda models, folder: models.pop().load_state_dict(torch.load(f"{folder}/own.pt"))
    )
    save_state(first.accelerator, tmp_path / "new")
    load_state(second.accelerator, tmp_path / "new")
    assert_same([model.state_dict() for model in second.parts[:2]], [model.state_dict() for model in first.parts[:2]])
    assert [file.name for file in tmp_path.glob("new/model*")] == ["model.safetensors"]


def test_mistakes(tmp_path):
    run = Run(0)
    with pytest.raises(h5ckpt.CheckpointError, match="no finished checkpoint"):
        load_state(run.accelerator, tmp_path)
    save_state(run.accelerator, tmp_path)
    run.accelerator.register_for_checkpointing(Tally())
    with pytest.raises(h5ckpt.CheckpointError, match="holds 1 registered objects, and the accelerator has 2"):
        load_state(run.accelerator, tmp_path)
    with pytest.raises(ValueError, match="Pass a directory"):
        save_state(run.accelerator)
    with pytest.raises(ValueError, match="is a URI, and Accelerate takes only paths"):
        save_state(run.accelerator, "memory://run", torch_compatible=True)


def test_the_stock_layout_is_written_in_the_background_and_the_stock_loader_waits_for_it(tmp_path, request):
    run = Run(0)
    run.accelerator.save_state(tmp_path)
    run.epoch(0)
    (tmp_path / "notes").touch()
    disk = request.getfixturevalue("slow_disk")
    saving = save_state(run.accelerator, tmp_path, torch_compatible=True)
    expected = copy.deepcopy(run.epoch(1))
    assert not saving.done()
    disk.release_soon()
    run.accelerator.load_state(tmp_path)
    assert_same(run.epoch(1), expected)
    assert h5ckpt.inspect(tmp_path / "optimizer_1.bin").format == "h5ckpt" and (tmp_path / "notes").exists()


def test_a_folder_that_was_half_replaced_is_never_read_as_a_mix(tmp_path, monkeypatch):
    run, replace, left = Run(0), Path.replace, iter(range(3))
    run.accelerator.save_state(tmp_path)
    run.epoch(0)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Path, "replace", lambda *paths: os.close(-1) if next(left, None) is None else replace(*paths))
        save_state(run.accelerator, tmp_path, torch_compatible=True).result()
    expected = run.epoch(1)
    with pytest.raises(FileNotFoundError):
        Run(0).accelerator.load_state(tmp_path)
    load_state((second := Run(0)).accelerator, tmp_path)
    assert_same(second.epoch(1), expected)


def save_weights_by_hook(run):
    """As the hooks for Transformers' models do, with `save_pretrained`."""

    def save(models, weights, folder):
        h5ckpt.save(weights[0], Path(folder, "model.safetensors"))
        weights.clear()

    run.accelerator.register_save_state_pre_hook(save)
    run.accelerator.register_load_state_pre_hook(lambda models, folder: models.clear())


def test_weights_that_a_hook_wrote_under_the_stock_name_stay(tmp_path):
    save_weights_by_hook(run := Run(0))
    save_state(run.accelerator, tmp_path, torch_compatible=True).result()
    assert_same(dict(h5ckpt.load(tmp_path / "model.safetensors")), dict(run.parts[0].state_dict()))


def test_a_half_replaced_folder_is_refused_when_hooks_save_the_weights(tmp_path, monkeypatch):
    run, replace, left = Run(0), Path.replace, iter(range(1))
    save_weights_by_hook(run)
    run.accelerator.save_state(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Path, "replace", lambda *paths: os.close(-1) if next(left, None) is None else replace(*paths))
        save_state(run.accelerator, tmp_path, torch_compatible=True).result()
    with pytest.raises(FileNotFoundError):
        run.accelerator.load_state(tmp_path)


def test_a_draft_that_cannot_be_listed_replaces_nothing(tmp_path, monkeypatch, request):
    run, scandir = Run(0), os.scandir
    run.accelerator.save_state(tmp_path)
    expected, disk = copy.deepcopy(run.epoch(0)), request.getfixturevalue("slow_disk")
    saving = save_state(run.accelerator, tmp_path, torch_compatible=True)

    def failing(path):
        if str(path).endswith(f"draft/{tmp_path.name}"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", failing)
        disk.release()
        failure = saving.exception()
    load_state((second := Run(0)).accelerator, tmp_path)
    assert_same(second.epoch(0), expected)
    assert isinstance(failure, PermissionError)


def test_tied_weights_in_the_stock_layout_replace_a_plain_save(tmp_path):
    accelerator, model = accelerate.Accelerator(cpu=True), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model, expected = accelerator.prepare(model), copy.deepcopy(model.state_dict())
    save_state(accelerator, tmp_path)
    save_state(accelerator, tmp_path, torch_compatible=True)
    nn.init.zeros_(model[0].weight)
    accelerator.load_state(tmp_path)
    assert_same(model.state_dict(), expected)
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", "random_states_0.pkl"]


def test_automatic_names_in_the_stock_layout(tmp_path):
    run = Run(0, project_dir=str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
    for run.tally.count in (1, 2, 3):
        saving = save_state(run.accelerator, torch_compatible=True)
    saving.result()
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_2"]
    (second := Run(1, project_dir=str(tmp_path), automatic_checkpoint_naming=True)).accelerator.load_state()
    assert second.tally.count == 3


def test_a_folder_of_an_earlier_release_loads():
    released, run = ROOT / "tests/adapters/released_files", Run(1)
    load_state(run.accelerator, released / "accelerate")
    expected = torch.load(released / "expected.pt")["accelerate"]
    assert_same([model.state_dict() for model in run.parts[:2]], expected[:2])
    assert_same([part.state_dict()["state"] for part in run.parts[2:]], [part["state"] for part in expected[2:4]])
    assert (run.scheduler.state_dict()["last_epoch"], run.tally.count) == (4, 4)


def test_a_sharded_save_removes_stock_weights_and_keeps_exported_ones(tmp_path):
    run = Run(0)
    run.accelerator.save_model(run.parts[0], tmp_path / "exported")
    run.accelerator.save_state(tmp_path / "stock")
    for name in ("exported", "stock"):
        save_state(run.accelerator, tmp_path / name, incremental=True).result()
    assert [file.parent.name for file in tmp_path.glob("*/*.safetensors")] == ["exported"]


def test_the_folder_stands_for_its_file(tmp_path):
    run = Run(0)
    save_state(run.accelerator, tmp_path / "step").result()
    assert cli("convert", tmp_path / "step", tmp_path / "out", "--max-shard-size", "5GB") == 0
    assert_same_tensors(h5ckpt.load(tmp_path / "out", "cpu"), run.parts[0].state_dict())


@pytest.mark.parametrize(("kind", "name"), [("FSDP", "FSDP1"), ("XLA", "XLA")])
def test_other_parallelism_is_left_to_the_accelerator_with_one_notice(tmp_path, monkeypatch, kind, name):
    accelerator, asked = Run(0).accelerator, []
    monkeypatch.setattr(accelerate.Accelerator, "distributed_type", accelerate.DistributedType(kind))
    monkeypatch.setattr(accelerate.Accelerator, "save_state", lambda self, folder, *_: asked.append(folder))
    with pytest.warns(UserWarning, match=f"does not handle {name},") as notices:
        warnings.simplefilter("default")
        assert [save_state(accelerator, tmp_path / step).result() for step in "ab"] == [None, None]
    assert len(notices) == 1 and asked == [str(tmp_path / step) for step in "ab"] and not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["save_state", "load_state"])
def test_every_keyword_of_the_stock_call_is_taken(name):
    ours, theirs = (
        inspect.signature(call).parameters for call in (globals()[name], getattr(accelerate.Accelerator, name))
    )
    for keyword, parameter in list(theirs.items())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            assert any(own.kind is own.VAR_KEYWORD for own in ours.values())
        else:
            assert ours[keyword].default == parameter.default
    assert list(ours)[2] == list(theirs)[2] or list(theirs.values())[2].kind is inspect.Parameter.VAR_KEYWORD


LAYOUTS = {"stock": {}, "bin": {"safe_serialization": False}, "sharded": {"incremental": True}}


@pytest.mark.parametrize("second", LAYOUTS)
@pytest.mark.parametrize("first", [*LAYOUTS, "state.h5"])
def test_a_folder_that_is_saved_over_in_any_layout_gives_the_later_state(tmp_path, first, second):
    run, folder = Run(0), tmp_path / "latest"
    save_weights_too = lambda _, weights, to: torch.save(run.tally.count, f"{to}/count.pt")  # noqa: E731
    run.accelerator.register_save_state_pre_hook(save_weights_too)
    if first == "state.h5":
        shutil.copytree(ROOT / "tests/adapters/released_files/accelerate", folder)
    else:
        save_state(run.accelerator, folder, **LAYOUTS[first]).result()
    expected = copy.deepcopy(run.epoch(0))
    save_state(run.accelerator, output_dir=folder, **LAYOUTS[second])
    load_state((other := Run(1)).accelerator, input_dir=folder, strict=True, map_location="cpu")
    assert_same([part.state_dict() for part in (*other.parts, other.scheduler, other.tally)], expected)
    h5ckpt.load_into(model := Run(2).parts[1], folder, key="models.1")
    assert_same(model.state_dict(), expected[1])
    assert torch.load(folder / "count.pt") == 4 and cli("verify", folder) == 0


def test_views_of_one_storage_are_not_taken_for_ties(tmp_path):
    accelerator, model, flat = accelerate.Accelerator(cpu=True), nn.Linear(2, 2), torch.arange(6.0)
    model.weight.data, model.bias.data = flat[:4].view(2, 2), flat[4:]
    accelerator.prepare(model)
    save_state(accelerator, tmp_path)
    flat.zero_()
    load_state(accelerator, tmp_path)
    assert flat.equal(torch.arange(6.0))


def test_a_restarted_job_numbers_on_from_the_highest_checkpoint(tmp_path):
    project = {"project_dir": str(tmp_path), "automatic_checkpoint_naming": True, "total_limit": 1}
    first = Run(0, **project).accelerator
    save_state(first), save_state(first).result()
    with pytest.raises(ValueError, match="checkpoint_1 exists. Resume from it"):
        save_state(second := Run(0, **project).accelerator)
    load_state(second)
    save_state(second).result()
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_2"]


def test_the_stock_loader_finds_the_latest_number_while_it_is_being_saved(tmp_path, slow_disk):
    (run := Run(0, project_dir=str(tmp_path), automatic_checkpoint_naming=True)).tally.count = 3
    save_state(run.accelerator)
    run.tally.count = 0
    slow_disk.release_soon()
    run.accelerator.load_state()
    assert run.tally.count == 3
