"""Divergence, rollbacks and second jobs, through the manager and the commands."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import MB, assert_same, cli, in_process, linux, peak_growth, run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import h5ckpt
from h5ckpt import CheckpointManager

GOLDEN = Path(__file__).parents[1] / "format/golden_files"
KINDS = [{}, {"compression": "zstd"}, {"incremental": True}, {"sharded": True}, {"sharded": True, "incremental": True}]
every_kind = pytest.mark.parametrize("options", KINDS, ids=str)
FLOATS = [name for name in dir(torch) if name.startswith(("float8", "complex")) and name != "complex"]
FLOATS += ["float16", "bfloat16", "float32", "float64"]


def state(value):
    weight = torch.ones(3000)
    weight[2999] = value
    return {"weight": weight, "mask": torch.full((3000,), -torch.inf), "frozen": torch.arange(3000.0)}


def train(folder, values, **options):
    with CheckpointManager(folder, **options) as manager:
        for step, value in values.items():
            manager.save(step, state(value), {"loss": value})
    return manager


def rows_of(run, capsys):
    capsys.readouterr()
    assert cli("ls", run, "--json") == 0
    return {row["step"]: (row["diverged"], row["abandoned"]) for row in json.loads(capsys.readouterr().out)["steps"]}


@every_kind
def test_the_last_finite_step_outlives_restarts_and_training_goes_on_from_it(tmp_path, options, capsys):
    train(tmp_path, {1: 1.0, 2: 2.0, 3: torch.nan, 4: torch.nan}, keep_last=2, **options)
    manager = train(tmp_path, {5: torch.inf, 6: torch.nan}, keep_last=2, **options)
    assert (manager.steps(), manager.steps(finite=True)) == ([2, 5, 6], [2])
    with pytest.warns(UserWarning, match="Step 6 .* has diverged: 'weight' .*finite=True"):
        assert manager.load_latest()[0] == 6
    with CheckpointManager(tmp_path, keep_last=2, **options) as manager:
        assert_same(manager.load_latest("cpu", finite=True), (2, state(2.0)))
        manager.save(3, state(3.0))
    assert_same(CheckpointManager(tmp_path).load_latest("cpu"), (3, state(3.0)))
    assert rows_of(tmp_path, capsys) == {2: ([], False), 3: ([], False), 5: (["weight"], True), 6: (["weight"], True)}
    assert cli("ls", tmp_path) == 0
    assert "diverged, abandoned" in (text := capsys.readouterr().out) and "step 5 has NaN or inf in 'weight'" in text


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", FLOATS)
def test_every_floating_type_is_noted(tmp_path, name):
    dtype = getattr(torch, name)
    with CheckpointManager(tmp_path) as manager:
        for step, value in enumerate([1.0, torch.finfo(dtype).max, torch.finfo(dtype).min, torch.nan, 1.0]):
            manager.save(step, torch.tensor([1.0] * 999 + [value], dtype=torch.float64).to(dtype))
        assert manager.steps(finite=True) == [0, 1, 2, 4]


def diverge_on_the_last_rank(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    with CheckpointManager(folder, sharded=True, keep_last=1) as manager:
        for step, value in enumerate([1.0, torch.nan, torch.nan]):
            manager.save(step, {"weight": distribute_tensor(state(value)["weight"], mesh, [Shard(0)])})
        return manager.load_latest("cpu", finite=True)[0], manager.steps()


def test_a_nan_in_one_ranks_shard_counts(tmp_path):
    assert run_ranks(2, diverge_on_the_last_rank, tmp_path) == [(0, [0, 2])] * 2


@every_kind
def test_a_step_that_is_thinned_keeps_its_place_in_the_history(tmp_path, options, capsys):
    manager = train(tmp_path, {1: 1.0, 9: 9.0, 5: torch.nan}, **options)
    assert cli("convert", manager.path(5), manager.path(5), "--select", "weight", "--force") == 0
    assert rows_of(tmp_path, capsys) == {1: ([], False), 5: (["weight"], False), 9: ([], True)}


def test_a_manager_that_only_reads_or_has_a_misspelt_metric_prunes_nothing(tmp_path):
    train(tmp_path / "run", {1: 0.1, 2: 0.5, 3: 0.7}, local_directory=tmp_path / "local")
    with CheckpointManager(tmp_path / "run", local_directory=tmp_path / "local", keep_last=1) as reader:
        assert reader.load_latest()[0] == 3
    with pytest.warns(UserWarning, match="no number for 'los'"):
        assert train(tmp_path / "run", {4: 0.9}, keep_best=("los", "min")).steps() == [1, 2, 3, 4]


def test_a_second_live_job_is_refused_until_the_first_has_ended(tmp_path):
    with CheckpointManager(tmp_path) as first:
        first.save(1, "first").result()
        with pytest.raises(AssertionError, match="another job is saving there"):
            in_process(save_as_second_job, tmp_path)
        assert first.load(1) == "first"
    in_process(save_as_second_job, tmp_path)
    assert first.load(1) == "second"


def save_as_second_job(folder):
    with CheckpointManager(folder) as manager:
        manager.save(1, "second")


@pytest.mark.parametrize("name", ["v1-run", "v1-sharded-run"])
def test_a_run_of_an_earlier_release_goes_on_and_can_be_rolled_back(tmp_path, name):
    run = shutil.copytree(GOLDEN / name, tmp_path / "run")
    with CheckpointManager(run, incremental=True, sharded="sharded" in name) as manager:
        assert manager.load_latest(finite=True)[0] == 3
        manager.save(4, 4)
        assert manager.steps() == [3, 4]
        manager.save(2, 2)
        assert manager.steps() == [2] and manager.load(3)["step"] == 3


def test_the_golden_history(capsys):
    assert rows_of(GOLDEN / "v1-history", capsys) == {1: ([], False), 2: (["weight"], False), 3: ([], True)}


@every_kind
def test_prune_keeps_by_the_managers_rules_and_removes_what_is_abandoned(tmp_path, options, capsys):
    steps = {10: 0.5, 20: 0.1, 101: 0.7, 110: 0.6, 900: 0.0, 120: 0.8, 130: torch.nan, 140: torch.nan}
    manager = train(tmp_path, steps, **options)
    rules = "--keep-last", 1, "--keep-every", 100, "--keep-best", "loss", "min"
    assert cli("prune", tmp_path, *rules[:-2], "los", "min") == 2 and "'los'" in capsys.readouterr().err
    assert cli("prune", tmp_path, *rules, "--dry-run") == 0
    assert capsys.readouterr().out.count("would be removed") == 4 and len(rows_of(tmp_path, capsys)) == 8
    assert cli("prune", tmp_path, *rules) == 0 and cli("verify", tmp_path) == 0
    assert list(rows_of(tmp_path, capsys)) == manager.steps() == [20, 101, 120, 140]


def test_the_commands_take_a_run_by_its_uri(tmp_path):
    run = f"memory://{tmp_path.name}/run"
    train(run, {1: 1.0, 9: 9.0, 2: 2.0, 3: 6.0})
    assert cli("convert", run, tmp_path / "latest.pt") == 0
    assert_same(torch.load(tmp_path / "latest.pt"), state(6.0))
    assert cli("average", f"{run}/step-2.h5", f"{run}/step-3.h5", "--output", f"{run}-mean.h5") == 0
    assert_same(h5ckpt.load(f"{run}-mean.h5", "cpu"), state(4.0))
    assert cli("prune", run, "--keep-last", 1) == 0 and CheckpointManager(run).steps() == [3]


def test_copy_does_not_merge_two_runs(tmp_path, capsys):
    train(tmp_path / "a", {1: 1.0}), train(tmp_path / "b", {2: 2.0})
    assert cli("copy", tmp_path / "a", tmp_path / "b") == 2 and "another run" in capsys.readouterr().err
    assert os.listdir(tmp_path / "b") == ["step-2.h5"]


def test_average_takes_any_format_and_keeps_counters_and_ties(tmp_path, capsys):
    def own(value, step):
        weight = torch.full((300, 9), value).bfloat16()
        return {"model": {"w": weight, "tied": weight, "count": torch.tensor(step)}, "step": torch.tensor(float(step))}

    h5ckpt.distributed.save(own(1.0, 1), tmp_path / "a"), torch.save(own(4.0, 2), tmp_path / "b")
    assert cli("average", tmp_path / "a", tmp_path / "b", "--output", tmp_path / "mean.h5") == 0
    assert_same(mean := h5ckpt.load(tmp_path / "mean.h5", "cpu"), own(2.5, 2))
    assert mean["model"]["w"].data_ptr() == mean["model"]["tied"].data_ptr()
    h5ckpt.save({"model": {"w": torch.ones(3)}}, tmp_path / "c.h5")
    for output, problem in (("b", "one of the sources"), ("other.h5", "'model/w' is float32 [3]")):
        assert cli("average", tmp_path / "c.h5", tmp_path / "b", "--output", tmp_path / output, "--force") == 2
        assert problem in capsys.readouterr().err


def average_large_files(folder):
    cli("average", *[folder / "small.h5"] * 2, "--output", folder / "warm.h5")
    return peak_growth(lambda: cli("average", folder / "0.h5", folder / "1.h5", "--output", folder / "mean.h5"))


@linux
def test_average_never_holds_a_whole_tensor(tmp_path):
    h5ckpt.save(torch.ones(9), tmp_path / "small.h5")
    for number in range(2):
        h5ckpt.save(torch.full((128 * MB,), float(number)), tmp_path / f"{number}.h5", fsync=False)
    assert in_process(average_large_files, tmp_path) < 256 * MB  # the tensor has 512 MiB
    assert h5ckpt.load(tmp_path / "mean.h5", "cpu").eq(0.5).all()


def test_diff_takes_a_glob_and_sorts_by_relative_change(tmp_path, capsys):
    old = {"model": {"large": torch.full((4,), 1000.0), "small": torch.ones(4), "lost": torch.ones(4)}, "step": 1}
    new = {"model": {name: own + 1 for name, own in old["model"].items()}, "step": 2}
    new["model"]["lost"][0] = torch.nan
    files = [h5ckpt.save(tree, tmp_path / f"{tree['step']}.h5").file for tree in (old, new)]
    assert cli("diff", *files, "model", "--sort") == 1
    lines = [(words[1], words[-1]) for words in map(str.split, capsys.readouterr().out.splitlines())]
    assert lines == [("model/lost", "inf"), ("model/small", "1"), ("model/large", "0.001")]
    assert cli("diff", *files, "modle") == 2 and "matches 'modle'" in capsys.readouterr().err
