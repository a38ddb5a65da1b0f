"""Looking after a run: pruning by what is really there, deleting, the log, and things with the wrong names."""

import logging
import os
import re
import shutil

import pytest
import torch
from helpers import assert_same, flip, weights

import h5ckpt
from h5ckpt import CheckpointManager

BEST = {"keep_best": ("loss", "min")}


@pytest.mark.parametrize(("first", "replaced", "loss", "best"), [(0.1, 1, 0.9, 2), (0.1, 2, 0.0, 2)])
def test_a_step_that_was_replaced_by_hand_is_judged_anew(tmp_path, first, replaced, loss, best):
    with CheckpointManager(tmp_path, **BEST) as manager:
        manager.save(1, 1, {"loss": first}), manager.save(2, 2, {"loss": 0.2}).result()
        h5ckpt.save(0, tmp_path / f"step-{replaced}.h5", metadata={"metrics": {"loss": loss}})
        manager.save(3, 3, {"loss": 0.5})
        assert (manager.best_step(), manager.steps()) == (best, [2, 3])


@pytest.mark.parametrize("harm", ["shared file gone", "shared file replaced", "rank file gone", "rank file cut short"])
def test_a_step_that_is_not_whole_does_not_displace_sound_ones(tmp_path, harm):
    options = {"incremental": "shared" in harm, "sharded": "rank" in harm, **BEST}
    with CheckpointManager(tmp_path, **options) as manager:
        manager.save(1, weights(1), {"loss": 0.1}), manager.save(2, weights(2), {"loss": 0.2})
    (file,) = tmp_path.glob("shared-*" if "shared" in harm else "step-1/rank-*")
    {"gone": os.remove, "replaced": lambda at: h5ckpt.save(1, at), "short": lambda at: os.truncate(at, 99_999)}[
        harm.split()[-1]
    ](file)
    with CheckpointManager(tmp_path, **options) as manager:
        manager.save(3, weights(3), {"loss": 0.3})
        assert manager.steps() == [1, 2, 3]
        assert_same(manager.load(manager.best_step()), weights(2))


def test_a_step_deleted_by_hand_does_not_count_in_a_long_run(tmp_path):
    first = h5ckpt.save(0, tmp_path / "step-0.h5").file
    for step in range(10, 3000, 10):
        os.link(first, tmp_path / f"step-{step}.h5")
    with CheckpointManager(tmp_path, keep_last=2, keep_every=10, fsync=False) as manager:
        manager.save(3001, 1), manager.save(3002, 2)
        os.remove(manager.path(3002))
        manager.save(3003, 3)
        assert manager.steps()[-2:] == [3001, 3003]


@pytest.mark.parametrize("sharded", [False, True])
def test_one_step_is_found_without_a_listing(tmp_path, monkeypatch, sharded):
    with CheckpointManager(tmp_path, sharded=sharded) as manager:
        manager.save(1, 1, {"loss": 1.0})
    evaluator = CheckpointManager(tmp_path)
    monkeypatch.delattr(os, "scandir")
    assert evaluator.metrics(1) == {"loss": 1.0} and "step-1" in evaluator.path(1)


@pytest.mark.parametrize("options", [{}, {"sharded": True}, {"incremental": True}], ids=str)
def test_delete_takes_a_step_and_what_only_it_needed(tmp_path, options):
    with CheckpointManager(tmp_path, **options, **BEST) as manager:
        manager.save(1, weights(1), {"loss": 0.1}), manager.save(2, weights(2), {"loss": 0.2})
        manager.delete(1)
        assert len(list(tmp_path.glob("s*"))) == 1 and manager.best_step() == 2
        with pytest.raises(FileNotFoundError, match=r"No step 1; the latest are \[2\]"):
            manager.delete(1)
        flip(os.path.join(manager.path(2), "index.h5") if "sharded" in options else manager.path(2), 9)
        manager.delete(2)
    assert not os.listdir(tmp_path) and manager.load_latest() is None


def test_pruning_a_link_leaves_the_step_that_it_leads_to(tmp_path):
    with CheckpointManager(tmp_path / "old", sharded=True) as old:
        old.save(1, 1)
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork/step-1").symlink_to(old.path(1))
    with CheckpointManager(tmp_path / "fork", sharded=True, keep_last=1) as fork:
        assert fork.load_latest() == (1, 1)
        fork.save(2, 2)
    assert os.listdir(tmp_path / "fork") == ["step-2"] and old.load_latest() == (1, 1)


def test_each_save_pruning_and_resume_is_one_line_of_the_log(tmp_path, caplog):
    caplog.set_level(logging.INFO, "h5ckpt")
    with CheckpointManager(tmp_path, keep_last=1) as manager:
        manager.load_latest()
        manager.save(1, weights()), manager.save(2, weights())
        manager.load_latest()
        manager.delete(2)
    lines = [re.sub(r"\d+\.\d\d s", "T", line.removeprefix(f"{tmp_path}: ")) for line in caplog.messages]
    assert lines == [
        "no step to resume from",
        "saved step 1, 2.9 MB; blocked T, staging T, writing T, syncing T",
        "saved step 2, 2.9 MB; blocked T, staging T, writing T, syncing T",
        "pruned step 1, 2.9 MB, in T",
        "resumed from step 2, 2.9 MB, in T",
        "deleted step 2, 2.9 MB, in T",
    ]


@pytest.mark.parametrize(("name", "save"), [("step-20", h5ckpt.save), ("step-20.h5", h5ckpt.distributed.save)])
def test_a_step_of_the_wrong_kind_is_resumed_from_with_a_warning(tmp_path, name, save):
    save({"a": 20}, tmp_path / name)
    with CheckpointManager(tmp_path, keep_last=1) as manager:
        with pytest.warns(UserWarning, match=f"{name} is a .* Rename it to step-20"):
            assert manager.load_latest() == (20, {"a": 20})
        manager.save(21, 21), manager.save(22, 22)
    assert manager.load_latest() == (22, 22) and sorted(os.listdir(tmp_path)) == [name, "step-22.h5"]


@pytest.mark.parametrize("name", ["step-20.pt", "step-020.h5", "step_20.h5", "step-20/.metadata"])
def test_a_run_does_not_start_from_zero_unnoticed_beside_what_looks_like_a_step(tmp_path, name):
    h5ckpt.save(1, tmp_path / name)
    with pytest.raises(h5ckpt.CheckpointError, match=f"no step to resume from, but holds '{name.split('/')[0]}'"):
        CheckpointManager(tmp_path).load_latest()


@pytest.mark.filterwarnings("error")
def test_an_unfinished_first_save_is_no_step_and_goes_later(tmp_path):
    h5ckpt.distributed.save(torch.ones(3), tmp_path / "step-1")
    shutil.move(tmp_path / "step-1/index.h5", tmp_path / "elsewhere")
    with CheckpointManager(tmp_path, sharded=True) as manager:
        assert manager.load_latest() is None
        manager.save(2, 2)
    assert sorted(os.listdir(tmp_path)) == ["elsewhere", "step-2"]


def test_a_best_step_that_was_replaced_by_a_worse_one_goes_at_the_next_save(tmp_path):
    with CheckpointManager(tmp_path, **BEST) as manager:
        manager.save(1, 1, {"loss": 0.1}).result()
        h5ckpt.save(0, tmp_path / "step-1.h5", metadata={"metrics": {"loss": 0.9}})
        manager.save(2, 2, {"loss": 0.5})
        assert manager.steps() == [2]
