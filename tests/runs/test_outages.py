"""What cannot be read just now is neither absent nor damaged."""

import errno
import os
import sys
from contextlib import contextmanager, suppress

import pytest
import torch
from helpers import ROOT, assert_same, linux, run_ranks, weights

import h5ckpt
from h5ckpt import CheckpointManager

sys.path.append(str(ROOT / "scripts"))
import fault_soak
import power_cut
from run_soaking import tapped

pytestmark = linux


@contextmanager
def failing(folder, ending, code=errno.EIO, when=lambda name, arguments: True):
    def tap(name, path, arguments, make):
        if path.endswith(ending) and when(name, arguments):
            raise OSError(code, os.strerror(code), path)
        return make()

    with tapped(str(folder), tap):
        yield


def reads(name, arguments):
    return name == "preadv"


@pytest.mark.parametrize("code", [errno.ENOTCONN, errno.EIO, errno.ESTALE, errno.EACCES], ids=errno.errorcode.get)
def test_a_mount_that_is_down_is_not_a_run_without_steps(tmp_path, code):
    with CheckpointManager(tmp_path) as manager:
        manager.save(1000, 1)
    with failing(tmp_path, "", code):
        for call in (lambda: CheckpointManager(tmp_path), manager.load_latest, manager.steps):
            with pytest.raises(OSError, match=os.strerror(code)):
                call()


@pytest.mark.parametrize("incremental", [False, True])
def test_a_failing_stat_does_not_delete_a_sharded_step(tmp_path, incremental):
    with CheckpointManager(tmp_path, sharded=True, incremental=incremental) as manager:
        manager.save(1, weights(1)).result()
        with failing(tmp_path, "step-1/index.h5", when=lambda name, _: name == "stat"):
            manager.save(2, 2).result()
            with suppress(OSError), CheckpointManager(tmp_path, sharded=True) as restarted:
                restarted.save(3, 3)
        assert_same(manager.load(1), weights(1))


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOMEM, errno.ESTALE], ids=errno.errorcode.get)
def test_a_shared_file_that_cannot_be_read_is_not_rewritten(tmp_path, code):
    with CheckpointManager(tmp_path, incremental=True) as manager:
        manager.save(1, weights(1))
    (shared,), second = tmp_path.glob("shared-*"), {**weights(1), "other": torch.ones(999)}
    before = shared.read_bytes()
    with (
        failing(tmp_path, shared.name, code, lambda name, call: name == "preadv" and len(call[1][0]) > 100_000),
        CheckpointManager(tmp_path, incremental=True) as manager,
    ):
        assert manager.save(2, second).result().reused_bytes == 0
    assert shared.read_bytes() == before
    assert_same([manager.load(1), manager.load(2)], [weights(1), second])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE], ids=errno.errorcode.get)
def test_a_step_that_cannot_be_read_is_not_passed_over_or_pruned(tmp_path, code):
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, 1, {"loss": 2}), manager.save(2, 2, {"loss": 1})
    with failing(tmp_path, "step-2.h5", code, reads), CheckpointManager(tmp_path, keep_best=("loss", "min")) as manager:
        for call in (manager.load_latest, manager.best_step, lambda: manager.metrics(2)):
            with pytest.raises((OSError, h5ckpt.CheckpointError), match="step-2.h5"):
                call()
        manager.save(3, 3, {"loss": 3}).result()
    assert (manager.steps(), manager.best_step()) == ([1, 2, 3], 2)


def resume_while_one_rank_cannot_read(rank, folder):
    with CheckpointManager(folder, sharded=True) as manager:
        manager.save(1, weights(1)), manager.save(2, weights(2)).result()
        with (
            failing(folder, "step-2/index.h5", when=lambda name, _: rank == 1 and name == "preadv"),
            pytest.raises((OSError, h5ckpt.CheckpointError), match="Input/output error"),
        ):
            manager.load_latest("cpu")
        found = manager.load_latest("cpu")[0]
        manager.delete(2)
        with pytest.raises((FileNotFoundError, h5ckpt.CheckpointError), match="No step 2"):
            manager.delete(2)
        return found, manager.steps()


def test_ranks_fail_together_when_one_cannot_read_and_delete_together(tmp_path):
    assert run_ranks(2, resume_while_one_rank_cannot_read, tmp_path, timeout=20) == [(2, [1])] * 2


def test_failed_saves_leave_no_shared_file(tmp_path):
    with (
        failing(tmp_path, "-tmp", errno.ENOSPC, lambda name, call: name == "replace" and "step-" in call[1]),
        CheckpointManager(tmp_path, incremental=True) as manager,
    ):
        assert all(manager.save(step, weights()).exception() for step in range(3))
    assert not os.listdir(tmp_path)


def test_the_shared_file_of_a_killed_save_goes_before_the_next_needs_its_room(tmp_path):
    h5ckpt.save(weights(), leftover := tmp_path / "shared-0123456789ab.h5")
    with (
        failing(tmp_path, "-tmp", errno.ENOSPC, lambda *_: leftover.exists()),
        CheckpointManager(tmp_path, incremental=True) as manager,
    ):
        manager.save(1, weights()).result()
    assert_same(manager.load(1), weights())


@pytest.mark.parametrize(("store", "operations"), [("local", 1200), ("s3", 60)])
def test_no_failing_call_loses_a_step(tmp_path, store, operations):
    tally = fault_soak.soak(store, operations, seed=0, directory="/dev/shm")
    assert tally["operations"] == operations and tally["raised"] > operations / 10


def test_the_soak_notices_a_failure_that_is_taken_for_absence(tune):

    tune(exists=lambda place: os.path.exists(place.path))
    with pytest.raises(AssertionError):
        fault_soak.soak("local", 1200, seed=0, directory="/dev/shm")


def test_every_state_after_a_power_cut_resumes():
    assert power_cut.cut(4, seed=0, directory="/dev/shm")["states"] > 100


def test_the_power_cut_check_notices_missing_syncs():
    with pytest.raises((AssertionError, UserWarning)):
        power_cut.cut(1, seed=0, directory="/dev/shm", fsync=False)


def test_a_rollback_is_not_forgotten_after_a_save_that_could_not_read_the_history(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        for step in (2, 1, 3):
            manager.save(step, step).result()
        manager.delete(1)
    with failing(tmp_path, "step-3.h5", when=reads):
        for step in (4, 5):
            with CheckpointManager(tmp_path, keep_last=1) as manager:
                manager.save(step, step)
        with pytest.raises(OSError, match="step-3.h5"):
            manager.steps()
    assert manager.steps() == [3, 4, 5] and (tmp_path / "step-2.h5").exists()


def test_what_a_killed_first_save_left_does_not_keep_a_run_from_starting(tmp_path):
    (tmp_path / "step-1").mkdir()
    (tmp_path / "step-1/.index.h5.h5ckpt-pending").write_text("12345678-1")  # of another host
    assert CheckpointManager(tmp_path, sharded=True).load_latest() is None


def test_a_failed_save_over_the_step_that_records_a_rollback_does_not_undo_that(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        for step in (2, 1, 3):
            manager.save(step, step).result()
        manager.delete(1)
    with CheckpointManager(tmp_path, keep_last=1) as manager:
        with failing(tmp_path, "", when=lambda name, _: name in ("preadv", "pwrite")):
            assert manager.save(3, 3).exception()
        manager.save(4, 4)
    assert manager.steps() == [4] and (tmp_path / "step-2.h5").exists()
