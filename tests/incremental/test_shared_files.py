"""When shared files are trusted, mended and removed."""

import os
import threading

import h5py
import pytest
import torch
from helpers import assert_same, damage, flip, linux, weights

import h5ckpt
from h5ckpt._runs.pool import SharedPool
from h5ckpt._storage import locate_place


def open_run(folder, **options):
    return h5ckpt.CheckpointManager(folder, incremental=True, fsync=False, **options)


def shared_files(folder):
    return sorted(folder.glob("shared-*"))


@pytest.mark.parametrize("in_a_run", [False, True])
def test_a_lazy_tensor_of_a_sound_file_does_not_become_a_reference_to_damaged_data(tmp_path, in_a_run):
    pretrained = h5ckpt.save({"w": torch.arange(50_000.0)}, tmp_path / "pretrained.h5").file

    def save(step):
        if in_a_run:
            with open_run(tmp_path, keep_last=1) as run:
                return run.save(step, h5ckpt.load(pretrained)).result().file
        base = tmp_path / "1.h5" if step > 1 else None
        return h5ckpt.save(h5ckpt.load(pretrained), tmp_path / f"{step}.h5", base=base).file

    first = save(1)
    damage(*((shared_files(tmp_path)[0], "0-w") if in_a_run else (first, "w")))
    with pytest.warns(UserWarning, match="missing or damaged"):
        assert_same(h5ckpt.load(save(2), "cpu"), {"w": torch.arange(50_000.0)})


def test_a_shared_file_that_was_replaced_is_mended(tmp_path):
    state = {"a": torch.zeros(999), "b": torch.ones(999)}
    with open_run(tmp_path) as run:
        run.save(1, state).result()
        h5ckpt.save({"0-a": state["b"], "other": torch.ones(3)}, shared_files(tmp_path)[0])
        with pytest.warns(UserWarning, match="missing or damaged"):
            run.save(2, state).result()
        assert_same([run.load(1, "cpu"), run.load(2, "cpu")], [state, state])


def test_after_a_restart_the_file_with_the_highest_number_is_compared_with_first(tmp_path):
    for name in ("epoch=9.ckpt", "epoch=10.ckpt", "epoch=2.ckpt", "notes.txt"):
        (tmp_path / name).touch()
    earlier = SharedPool(folder := locate_place(tmp_path)).checkpoints_like(folder.child("epoch=11.ckpt"))
    assert [file.basename for file in earlier] == ["epoch=10.ckpt", "epoch=9.ckpt", "epoch=2.ckpt"]


@linux
def test_a_pipe_in_the_folder_does_not_hold_up_collection(tmp_path):
    os.mkfifo(tmp_path / "control")
    with open_run(tmp_path, keep_last=1) as run:
        run.save(1, weights()), run.save(2, 2)
    assert not shared_files(tmp_path)


def test_a_shared_file_on_storage_that_is_not_mounted_is_not_written_over(tmp_path):
    with open_run(tmp_path / "run") as run:
        run.save(1, weights()).result()
        (shared,) = shared_files(tmp_path / "run")
        shared.rename(tmp_path / "aside")
        shared.symlink_to(tmp_path / "cold")
        run.save(2, {"other": weights()["other"]}).result()
        assert not (tmp_path / "cold").exists()


@pytest.mark.parametrize(("target", "count"), [("step-0.h5", 1), ("../unmounted/step-0.h5", 5)])
def test_a_dead_link_stops_collection_only_if_it_leads_out_of_the_run_and_says_so(tmp_path, caplog, target, count):
    (tmp_path / "best.h5").symlink_to(target)
    with open_run(tmp_path, keep_last=1) as run:
        for step in range(10):
            run.save(step, torch.full((999,), step // 2)).result()
    assert len(shared_files(tmp_path)) == count
    assert sum("best.h5 is a link that leads nowhere" in line for line in caplog.messages) == (count > 1)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_step_with_a_damaged_spec_keeps_its_shared_file_and_no_other(tmp_path, sharded):
    with open_run(tmp_path, sharded=sharded) as run:
        run.save(1, weights(1)), run.save(2, weights(2)), run.save(3, weights(2))
    file = tmp_path / ("step-1/index.h5" if sharded else "step-1.h5")
    flip(file, file.read_bytes().index(b'"format"') + 2)
    with open_run(tmp_path, sharded=sharded, keep_last=1) as run:
        run.save(4, 4)
    assert len(shared_files(tmp_path)) == 1
    with h5py.File(file) as rescued:
        assert_same(torch.from_numpy(rescued["model/big"][:]), weights(1)["model"]["big"])


@pytest.mark.filterwarnings("error")
def test_a_step_that_is_saved_again_while_it_is_read_is_not_damaged(tmp_path, monkeypatch, intercept):

    trainer = open_run(tmp_path, keep_last=1)
    trainer.save(1, weights(0)).result()

    def after_the_step_is_opened(*_):
        monkeypatch.undo()
        trainer.save(1, weights(1)).result()

    intercept("open_bases", after_the_step_is_opened)
    with trainer:
        assert_same(h5ckpt.CheckpointManager(tmp_path).load_latest("cpu"), (1, weights(1)))


def test_a_step_that_another_process_commits_during_collection_keeps_its_shared_file(tmp_path, monkeypatch, intercept):
    with open_run(tmp_path / "run") as run:
        run.save(30, weights())
    os.rename(tmp_path / "run/step-30.h5", tmp_path / "late")
    h5ckpt.save(1, tmp_path / "run/step-25.h5")

    def while_the_steps_are_read(*args):
        monkeypatch.undo()
        os.rename(tmp_path / "late", tmp_path / "run/step-30.h5")

    intercept("collection", while_the_steps_are_read)
    with open_run(tmp_path / "run") as run:
        run.save(31, 31)
        assert_same(run.load(30), weights())


@pytest.mark.parametrize("folder", [".", "step-30"])
def test_nothing_is_collected_while_another_process_may_be_about_to_commit(tmp_path, folder):
    h5ckpt.save(1, tmp_path / "shared-0123456789ab.h5")
    (tmp_path / folder).mkdir(exist_ok=True)
    (temporary := tmp_path / folder / ".index.h5.00000000-1-00000000.h5ckpt-tmp").touch()
    with open_run(tmp_path) as run:
        run.save(1, 1).result()
        assert shared_files(tmp_path)
        os.utime(temporary, (0, os.path.getmtime(temporary) - 3600))
        run.save(2, 2).result()
        assert not shared_files(tmp_path)


def test_a_new_shared_file_is_spared_while_another_rank_may_be_at_the_next_save(tmp_path, monkeypatch):
    theirs, is_pending, seen = tmp_path / "shared-0123456789ab.h5", threading.Event(), []
    with open_run(tmp_path, sharded=True) as run:
        monkeypatch.setattr(os, "replace", lambda *paths: is_pending.wait(30) and os.rename(*paths))
        run.save(1, 1).add_done_callback(lambda _: seen.append(theirs.exists()))
        run.save(2, 2)
        theirs.touch()
        is_pending.set()
    assert seen == [True] and not theirs.exists()
