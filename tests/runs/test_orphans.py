"""The helper of a dead trainer, which comes to commit only after the job has been restarted."""

import os
import signal
from contextlib import contextmanager, suppress

import psutil
import pytest
from helpers import assert_same, linux, processes, wait_until, weights

import h5ckpt

pytestmark = linux


def die_with_a_step_staged(folder, options, pipe):
    manager = h5ckpt.CheckpointManager(folder, saver=h5ckpt.Saver(worker="process"), **options)
    manager.save(10, weights(1), {"loss": 0.9}).result()
    (helper,) = psutil.Process().children()
    helper.suspend()
    pipe.send(helper.pid)
    manager.save(30, weights(3), {"loss": 0.1})
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def orphan_with_step_30(folder, options):
    """It is held up until the end of the block."""
    ours, theirs = processes.Pipe()
    trainer = processes.Process(target=die_with_a_step_staged, args=(folder, options, theirs))
    trainer.start()
    assert ours.poll(60)
    helper = psutil.Process(ours.recv())

    def has_ended():
        with suppress(psutil.NoSuchProcess):
            return helper.status() == psutil.STATUS_ZOMBIE
        return True

    try:
        wait_until(lambda: trainer.exitcode == -signal.SIGKILL)
        yield
        helper.resume()
        wait_until(has_ended)
    finally:
        with suppress(psutil.NoSuchProcess):
            helper.kill()


@pytest.mark.parametrize("sharded", [False, True])
def test_it_does_not_bring_back_a_step_that_was_saved_again_and_pruned(tmp_path, sharded):
    options = {"sharded": sharded, "keep_best": ("loss", "min")}
    with orphan_with_step_30(tmp_path, options), h5ckpt.CheckpointManager(tmp_path, **options) as manager:
        manager.save(30, 30, {"loss": 0.8}), manager.save(40, 40, {"loss": 0.5})
    assert manager.steps() == [40]


@pytest.mark.parametrize(("incremental", "steps"), [(False, [10, 25, 30]), (True, [10, 25])])
def test_after_an_earlier_step_it_commits_unless_its_shared_files_may_be_gone(tmp_path, incremental, steps):
    options = {"incremental": incremental}
    with orphan_with_step_30(tmp_path, options), h5ckpt.CheckpointManager(tmp_path, **options) as manager:
        manager.save(25, weights(2))
    assert_same([manager.load(step) for step in manager.steps()], [weights(seed + 1) for seed in range(2)])
    assert manager.steps() == [10, 25]  # step 30 is of the dead job's history, and so abandoned
    assert sorted(int(file.stem[5:]) for file in tmp_path.glob("step-*")) == steps


def test_it_commits_to_a_run_that_has_only_been_resumed(tmp_path):
    options = {"sharded": True, "incremental": True}
    with orphan_with_step_30(tmp_path, options), h5ckpt.CheckpointManager(tmp_path, **options) as manager:
        assert manager.load_latest()[0] == 10
    assert_same(manager.load_latest(), (30, weights(3)))
