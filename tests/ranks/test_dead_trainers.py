"""Sharded saves that the helper processes finish, or drop, after the trainers have died."""

import os
import signal

import psutil
import pytest
import torch.distributed as dist
from helpers import assert_same, linux, read_spec, run_ranks, wait_until, weights

import h5ckpt
from h5ckpt._save import capturing

pytestmark = linux


def die_in_the_second_save(rank, folder, how):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    saver = h5ckpt.Saver(worker="process")
    manager = h5ckpt.CheckpointManager(folder / "run", sharded=True, incremental=True, saver=saver)
    manager.save(1, weights(1)).result()
    (helper,) = psutil.Process().children()
    helper.suspend()
    (folder / f"helper-{helper.pid}").touch()
    if how == "one before it has staged" and rank == 1:
        capturing.copy_from_host = lambda *_: (dist.barrier(), die())
    future = manager.save(2, {**weights(1), "other": weights(2)["other"], "epoch": 2})
    dist.barrier()
    if how == "only the second" and rank == 0:
        for file in folder.glob("helper-*"):
            psutil.Process(int(file.name[7:])).resume()
        (folder / "result").write_text(future.result().file)
    die()


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", ["all", "only the second", "one before it has staged"])
def test_a_save_commits_if_and_only_if_every_rank_has_staged(tmp_path, how):
    with pytest.raises(AssertionError):  # no rank returns
        run_ranks(2, die_in_the_second_save, tmp_path, how)
    helpers = [int(file.name[7:]) for file in tmp_path.glob("helper-*")]
    assert len(helpers) == 2
    for pid in helpers:
        if not has_ended(pid):
            os.kill(pid, signal.SIGCONT)
    wait_until(lambda: all(map(has_ended, helpers)), seconds=30)  # well within the group's timeout
    with h5ckpt.CheckpointManager(tmp_path / "run") as manager:
        assert_same(manager.load(1), weights(1))
        if how == "one before it has staged":
            assert manager.steps() == [1]
        else:
            assert_same(manager.load(2), {**weights(1), "other": weights(2)["other"], "epoch": 2})
            assert read_spec(tmp_path / "run/step-2/index.h5")["shards"]["bases"]
    assert (tmp_path / "result").exists() == (how == "only the second")
