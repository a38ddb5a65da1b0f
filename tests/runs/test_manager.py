import errno
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from helpers import assert_same, damage, forge, processes, read_spec, weights

import h5ckpt
from h5ckpt import CheckpointManager

LOSSES = [5.0, float("nan"), 1.0, 4.0, 2.0, 9.0, 3.0, 8.0]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, [0, 1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 2}, [6, 7]),
        ({"keep_every": 3}, [0, 3, 6, 7]),
        ({"keep_best": ("loss", "min")}, [2, 7]),
        ({"keep_best": ("loss", "max")}, [5, 7]),
        ({"keep_best": ("loss", "min", 2), "keep_last": 2, "keep_every": 5}, [0, 2, 4, 5, 6, 7]),
    ],
)
def test_retention_holds_across_restarts(tmp_path, rules, kept, sharded):
    for steps in (range(4), range(4, 8)):
        with CheckpointManager(tmp_path, sharded=sharded, fsync=False, **rules) as manager:
            for step in steps:
                manager.save(step, {"step": step}, {"loss": torch.tensor(LOSSES[step])})
            listed = manager.steps()
    assert listed == kept and len(os.listdir(tmp_path)) == len(kept)
    assert [manager.load(step) for step in kept] == [{"step": step} for step in kept]


def test_metrics_are_stored_in_the_file(tmp_path):
    with CheckpointManager(tmp_path, metadata={"run": "a"}) as manager:
        file = manager.save(np.int64(10), 1, {"loss": np.float32(0.5)}).result().file
    assert file == str(tmp_path / "step-10.h5")
    assert_same(h5ckpt.inspect(file).metadata, {"run": "a", "step": 10, "metrics": {"loss": 0.5}})


def test_nothing_is_pruned_before_the_commit_or_after_a_failure(tmp_path, request, break_call):
    with CheckpointManager(tmp_path, keep_last=1) as manager:
        manager.save(1, 1).result()
        disk = request.getfixturevalue("slow_disk")
        future = manager.save(2, 2)
        disk.reached.wait()
        assert (tmp_path / "step-1.h5").exists()
        break_call("fsync", errno.EBADF)
        disk.release()
        assert future.exception().errno == errno.EBADF and manager.steps() == [1]
    with h5ckpt.Saver(writer="mock") as saver, CheckpointManager(tmp_path, keep_last=1, saver=saver) as manager:
        manager.save(3, 3)
    assert os.listdir(tmp_path) == ["step-1.h5"]


def test_only_its_own_files_are_touched(tmp_path):
    others = ["notes.txt", "step-1.h5.bak", "step-02.h5", "step-best.h5", "step-3.h5", ".step-1.h5.tmp", "step-4/log"]
    (tmp_path / "step-4").mkdir()
    for name in others:
        (tmp_path / name).write_text("mine")
    with CheckpointManager(tmp_path, keep_last=1) as manager:
        manager.save(8, 1)
        manager.save(9, 1)
    assert all((tmp_path / name).read_text() == "mine" for name in others) and not (tmp_path / "step-8.h5").exists()


def test_load_latest_skips_damage_and_never_starts_over_unnoticed(tmp_path):
    manager = CheckpointManager(tmp_path / "run", keep_last=3)
    assert manager.load_latest() is None
    for step in (8, 9, 10):
        manager.save(step, weights(step))
    assert_same(manager.load_latest(), (10, weights(10)))
    damage(tmp_path / "run/step-10.h5", "other")
    (tmp_path / "run/step-9.h5").write_bytes(b"junk")
    with pytest.warns(UserWarning) as caught:
        assert_same(manager.load_latest(into=weights()), (8, weights(8)))
    assert "step 10" in str(caught[0].message) and "'other'" in str(caught[0].message) and len(caught) == 2
    manager.save(11, 1)
    manager.save(12, 1).result()
    assert 8 in manager.steps(), "damaged steps do not count as kept ones"
    for step in (8, 11, 12):
        os.truncate(tmp_path / f"run/step-{step}.h5", 1000)
    with pytest.warns(UserWarning), pytest.raises(h5ckpt.CorruptCheckpointError, match="Every step"):
        manager.load_latest()


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, 1)
        newest = manager.save(2, 2).result().file
        forge(newest, {**read_spec(newest), "version": 9})
        with pytest.raises(h5ckpt.CheckpointError, match="Upgrade h5ckpt"):
            manager.load_latest()


def test_after_a_rollback_later_steps_neither_count_nor_go(tmp_path):
    with CheckpointManager(tmp_path, keep_last=2) as manager:
        for step in (90, 100, 10, 11, 12):
            manager.save(step, step)
        assert manager.steps() == [11, 12] and manager.load_latest() == (12, 12)
        assert [manager.load(step) for step in (90, 100)] == [90, 100]


def hang_in_a_save(file):
    os.fsync = lambda fd: time.sleep(600)
    h5ckpt.save(1, file)


def test_temporary_files_go_only_when_their_writer_is_dead(tmp_path):
    writer = processes.Process(target=hang_in_a_save, args=(tmp_path / "step-1.h5",))
    writer.start()
    try:
        while not os.listdir(tmp_path):
            time.sleep(0.01)
        CheckpointManager(tmp_path).close()
        (temporary,) = os.listdir(tmp_path)
    finally:
        writer.kill()
        writer.join()
    elsewhere = [tmp_path / f".step-{step}.h5.00000000-{writer.pid}-00000000.h5ckpt-tmp" for step in (2, 3)]
    for file in elsewhere:
        file.touch()
    os.utime(elsewhere[0], (0, 0))
    CheckpointManager(tmp_path).close()
    assert temporary.endswith("h5ckpt-tmp") and os.listdir(tmp_path) == [elsewhere[1].name]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_preemption_signals_set_a_flag_until_close(tmp_path, number):
    before = signal.getsignal(number)
    with CheckpointManager(tmp_path, handle_preemption=True) as manager:
        assert not manager.should_stop()
        signal.raise_signal(number)
        assert manager.should_stop()
    assert signal.getsignal(number) is before


def test_rng_state_makes_resuming_exact(path):
    def draw():
        return random.gauss(0, 1), np.random.randn(), float(torch.randn(1))

    draw()
    h5ckpt.save(h5ckpt.RNGState(), path, allow_pickle=False)
    expected = draw()
    h5ckpt.RNGState().load_state_dict(h5ckpt.load(path))
    assert draw() == expected


def test_mistakes(tmp_path):
    for rules in ({"keep_last": 0}, {"keep_best": "loss"}, {"keep_best": ("loss", "low")}):
        with pytest.raises(ValueError, match="keep_"):
            CheckpointManager(tmp_path, **rules)
    with CheckpointManager(tmp_path, keep_best=("loss", "min")) as manager:
        with pytest.raises(TypeError, match="step comes first"):
            manager.save({"w": 1}, 3)
        with pytest.warns(UserWarning, match="no number for 'loss'"):
            manager.save(1, 1, {"los": 1.0})
        with pytest.raises(FileNotFoundError, match=r"No step 2; the latest are \[1\]"):
            manager.load(2)


@pytest.mark.parametrize("link", ["run", "run/step-9.h5"])
def test_a_dangling_link_does_not_pass_for_a_new_run(tmp_path, link):
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to("unmounted")
    with pytest.raises(FileNotFoundError):
        CheckpointManager(tmp_path / "run").load_latest()


def test_another_managers_pending_save_counts(tmp_path, slow_disk):
    CheckpointManager(tmp_path).save(1, "state", {"by class": {"a": torch.tensor(1.0)}})
    slow_disk.release_soon()
    assert CheckpointManager(tmp_path).load_latest() == (1, "state")
