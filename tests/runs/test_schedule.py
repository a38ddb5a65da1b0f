"""`should_save` and `max_failures`."""

import errno
import os
import signal
import time
from concurrent.futures import wait

import pytest
import torch.distributed as dist
from helpers import run_ranks, weights

from h5ckpt import CheckpointError, CheckpointManager


@pytest.fixture
def clock(tune):
    now = [0.0]
    tune(clock=type("Clock", (), {"monotonic": lambda: now[0]}))
    return now


def test_saves_are_due_by_step_and_by_time(tmp_path, clock):
    with CheckpointManager(tmp_path, save_every_steps=10, save_every_seconds=60) as manager:
        for step in range(1, 22):
            clock[0] += 15
            if manager.should_save(step):
                manager.save(step, step).result()
        assert manager.steps() == [4, 8, 10, 14, 18, 20]


def test_no_save_is_due_by_time_while_one_is_being_written(tmp_path, slow_disk):
    with CheckpointManager(tmp_path, save_every_seconds=0) as manager:
        saving = manager.save(1, 1)
        assert not manager.should_save(2)
        slow_disk.release()
        saving.result()
        assert manager.should_save(3)


def test_a_signal_between_the_two_questions_never_stops_without_a_save(tmp_path):
    with CheckpointManager(tmp_path, save_every_steps=100, handle_preemption=True) as manager:
        for step in range(1, 9):
            if manager.should_save(step):
                manager.save(step, step)
            if step == 3:
                signal.raise_signal(signal.SIGUSR1)
            if manager.should_stop():
                break
        assert manager.steps() == [step] == [4]


@pytest.mark.parametrize(
    "options", [{"save_every_steps": 0}, {"save_every_seconds": -1}, {"save_every_seconds": "60"}, {"max_failures": -1}]
)
def test_bad_settings_are_named(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CheckpointManager(tmp_path, **options)
    with pytest.raises(RuntimeError, match="save_every_steps"):
        CheckpointManager(tmp_path).should_save(1)


@pytest.mark.parametrize("option", ["sharded", "incremental"])
def test_steps_that_cannot_be_torch_compatible_are_refused_before_training(tmp_path, option):
    with pytest.raises(ValueError, match="cannot be torch-compatible"):
        CheckpointManager(tmp_path, torch_compatible=True, **{option: True})


def full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("call", ["os.pwrite", "h5ckpt._storage.local.LocalPath.sink"], ids=["behind", "in the call"])
def test_so_many_saves_in_a_row_may_fail(tmp_path, monkeypatch, call):
    with CheckpointManager(tmp_path, max_failures=2) as manager:
        for first in (1, 4):  # a save that works starts the count again
            with monkeypatch.context() as patch, pytest.warns(UserWarning, match="was not saved.*No space") as told:
                patch.setattr(call, full)
                wait([manager.save(step, step) for step in (first, first + 1)])
            assert len(told) == 2
            manager.save(first + 2, 0).result()
        with monkeypatch.context() as patch, pytest.warns(UserWarning):
            patch.setattr(call, full)
            wait([manager.save(step, step) for step in (7, 8, 9)][-1:])
        with pytest.raises(OSError, match="No space"):
            manager.save(10, 0)
        assert manager.steps() == [3, 6, 10]  # an earlier failure never costs a save


def follow_one_schedule(rank, folder):
    pwrite, saved = os.pwrite, []
    options = {"sharded": True, "save_every_seconds": 0.05, "handle_preemption": True, "max_failures": 1}
    with CheckpointManager(folder, **options) as manager:
        for step in range(1, 1000):
            time.sleep(0.002 * (1 + 4 * rank))
            if manager.should_save(step):
                saved.append(step)
                manager.save(step, weights(step))
            if len(saved) == 3 and rank:
                signal.raise_signal(signal.SIGTERM)
            if manager.should_stop():
                break
        assert manager.steps() == saved and saved[-1] == step
        os.pwrite = full if rank else pwrite
        with pytest.warns(UserWarning, match="No space"):
            wait([manager.save(1000, weights())])
        with pytest.raises((OSError, CheckpointError), match="No space"):
            manager.save(1001, weights()).result()
        dist.barrier()
    return saved


def test_every_rank_gets_the_same_answers(tmp_path):
    first, second = run_ranks(2, follow_one_schedule, tmp_path)
    assert first == second and len(first) == 4
