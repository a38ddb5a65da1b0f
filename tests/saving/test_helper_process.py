"""`Saver(worker="process")`: it agrees with a thread, outlives its trainer, and is never left running."""

import gc
import os
import re
import resource
import signal
import subprocess
import sys
import textwrap
import weakref
from contextlib import contextmanager
from functools import partial

import psutil
import pytest
import torch
from helpers import MB, assert_same, linux, processes, run_python, wait_until, weights

import h5ckpt

pytestmark = linux


def helper_of(saver):
    return psutil.Process(saver._engine.resources.workers._helper.process.pid)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def saver(tmp_path):
    with h5ckpt.Saver(worker="process") as saver:
        saver.async_save(weights(), tmp_path / "ckpt.h5").result()
        helper = helper_of(saver)
        yield saver
    assert has_ended(helper)


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"checksum": False, "metadata": [1]}], ids=str)
def test_both_workers_write_the_same_bytes(saver, tmp_path, options, capsys):
    state = {**weights(), "text": "x" * 100_000, "empty": torch.ones(0), "strided": torch.randn(50, 60).t()}
    saver.async_save(state, tmp_path / "helper.h5", progress=True, **options).result()
    h5ckpt.Saver(worker="thread").async_save(state, tmp_path / "thread.h5", **options).result()
    assert (tmp_path / "helper.h5").read_bytes() == (tmp_path / "thread.h5").read_bytes()
    assert "Saving: 100%" in capsys.readouterr().err
    assert not any("libtorch" in mapping.path for mapping in helper_of(saver).memory_maps())


def test_both_workers_raise_the_same_errors(saver):
    failures = [
        each.async_save(weights(), "/proc/no/a.h5").exception() for each in (saver, h5ckpt.Saver(worker="thread"))
    ]
    assert [(type(error), str(error)) for error in failures] == [(FileNotFoundError, str(failures[1]))] * 2


def test_auto_takes_the_helper_for_large_states_only(path, caplog):
    with h5ckpt.Saver() as saver, caplog.at_level("DEBUG", "h5ckpt"):
        saver.async_save(weights(), path).result()
        assert "written by process" not in caplog.text
        saver.async_save(torch.ones(9 * MB), path, fsync=False).result()
        h5ckpt.distributed.async_save(torch.ones(9 * MB), path + ".d", saver=saver, fsync=False).result()
        assert re.findall(r"(\S+): written by process", caplog.text) == [path, path + ".d"]


def test_an_abort_leaves_the_old_file(saver, path):
    helper = helper_of(saver)
    helper.suspend()
    saving = saver.async_save(weights(1), path)
    wait_until(saving.running)
    saver._engine._states.get().queue.tasks[0].abort()
    helper.resume()
    assert "aborted" in str(saving.exception())
    assert h5ckpt.load(path)["epoch"] == 0 and os.listdir(os.path.dirname(path)) == ["ckpt.h5"]


@pytest.mark.parametrize("busy", [False, True])
def test_a_dead_helper_is_replaced_and_its_save_redone(saver, path, busy):
    helper = helper_of(saver)
    helper.suspend() if busy else helper.kill()
    saving = saver.async_save(weights(1), path)
    if busy:
        helper.kill()
    saving.result()
    assert_same(h5ckpt.load(path), weights(1))
    saver.async_save(weights(2), path).result()
    assert helper_of(saver).pid != helper.pid and h5ckpt.load(path)["epoch"] == 2


def test_signals_for_the_whole_job_do_not_stop_it(saver, path):
    helper = helper_of(saver)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT):
        helper.send_signal(number)
    saver.async_save(weights(1), path).result()
    assert helper_of(saver) == helper


def test_a_thread_serves_where_no_helper_can_start(path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with h5ckpt.Saver(worker="process") as saver, pytest.warns(UserWarning, match="written by a thread"):
        saver.async_save(weights(), path).result()
    assert_same(h5ckpt.load(path), weights())


def test_a_dropped_saver_ends_its_helper_and_keeps_no_future(path):
    saver = h5ckpt.Saver(worker="process")
    first = weakref.ref(saver.async_save(weights(), path))
    for _ in range(2):
        saver.async_save(weights(), path).result()
    gc.collect()
    assert first() is None
    helper = helper_of(saver)
    del saver
    wait_until(lambda: gc.collect() < 0 or has_ended(helper))


@contextmanager
def trainer_killed_after_staging(folder):
    """Its helper is stopped, so that nothing is written until the body is over."""
    code = """
        import os, signal, torch, h5ckpt
        saver = h5ckpt.Saver(worker="process")
        saver.async_save("old", "a.h5").result()
        print(helper := saver._engine.resources.workers._helper.process.pid, flush=True)
        os.kill(helper, signal.SIGSTOP)
        saver.async_save(torch.arange(1_000_000), "a.h5")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], cwd=folder, stdout=subprocess.PIPE) as trainer:
        helper = psutil.Process(int(trainer.stdout.readline()))
        assert trainer.wait() == -signal.SIGKILL
    try:
        yield
    finally:
        helper.resume()
    wait_until(lambda: has_ended(helper))
    assert os.listdir(folder) == ["a.h5"]


def test_a_staged_save_outlives_its_trainer(tmp_path):
    with trainer_killed_after_staging(tmp_path):
        assert h5ckpt.load(tmp_path / "a.h5") == "old"
    assert_same(h5ckpt.load(tmp_path / "a.h5"), torch.arange(1_000_000))


def test_an_orphan_never_commits_over_a_newer_file(tmp_path):
    with trainer_killed_after_staging(tmp_path):
        h5ckpt.save("newer", tmp_path / "a.h5")
    assert h5ckpt.load(tmp_path / "a.h5") == "newer"


def test_a_script_needs_no_main_guard_and_leaves_no_helper(tmp_path):
    code = """
        import psutil, torch, h5ckpt
        h5ckpt.async_save(torch.ones(10_000_000), "a.h5")
        print(*[child.pid for child in psutil.Process().children()])
    """
    assert not psutil.pid_exists(int(run_python(code, cwd=tmp_path).stdout))
    assert h5ckpt.load(tmp_path / "a.h5").sum() == 10_000_000


def test_a_state_over_the_cap_streams_through_the_helper(path, caplog):
    """The call returns once the rest fits, so what the caller writes next must not reach the file."""

    def state():
        return {**weights(), "long": torch.arange(3_000_000), "strided": torch.arange(90_000).view(300, -1).t()}

    with h5ckpt.Saver(worker="process", max_staging_bytes=MB) as saver, caplog.at_level("DEBUG", "h5ckpt"):
        for options in ({}, {"compression": "zstd"}):
            for save, file in (
                (saver.async_save, path),
                (partial(h5ckpt.distributed.async_save, saver=saver), path + "d"),
            ):
                future = save(live := state(), file, **options)
                for tensor in (live["long"], live["strided"], live["model"]["big"]):
                    tensor.zero_()
                future.result()
                assert_same(h5ckpt.load(file), state())
        assert sum(len(arena.view) for arena in saver._engine.resources.stager._arenas) <= MB
    assert caplog.text.count("written by process") == 4


def test_over_the_cap_a_dead_helper_never_lets_later_values_into_the_file(saver, path, intercept):
    def kill_helper(save):
        helper_of(capped).kill()
        live.zero_()

    live = torch.ones(8 * MB)
    intercept("live_bytes_read", kill_helper)
    with h5ckpt.Saver(worker="process", max_staging_bytes=16 * MB) as capped:
        assert "the helper process ended" in str(capped.async_save(live, path).exception())
    assert_same(h5ckpt.load(path), weights())


def stage_and_die(file, value, tell, open_files=0):
    """Leaves a stopped helper that has yet to write the save."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for _ in range(open_files):
        os.open(os.devnull, os.O_RDONLY)
    saver = h5ckpt.Saver(worker="process")
    saver.async_save(0, f"{file}.first").result()
    (helper := helper_of(saver)).suspend()
    tell.send(helper.pid)
    saver.async_save(torch.full((9,), value), file)
    os.kill(os.getpid(), signal.SIGKILL)


def orphan_of(*args):
    ours, theirs = processes.Pipe()
    (trainer := processes.Process(target=stage_and_die, args=(*args[:2], theirs, *args[2:]))).start()
    trainer.join()
    assert trainer.exitcode == -signal.SIGKILL
    return psutil.Process(ours.recv())


def finish(orphan):
    orphan.resume()
    wait_until(lambda: has_ended(orphan))


def test_the_helper_works_in_a_trainer_with_over_1024_open_files(path):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2048:
        pytest.skip("needs 2,048 descriptors")
    finish(orphan_of(path, 7, 1100))
    assert h5ckpt.load(path)[0] == 7


@pytest.mark.parametrize("order", [list, reversed])
def test_of_two_orphans_the_later_call_wins(path, order):
    h5ckpt.save(1, path)
    for orphan in order([orphan_of(path, 2), orphan_of(path, 3)]):
        finish(orphan)
    assert h5ckpt.load(path)[0] == 3
