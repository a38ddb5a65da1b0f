"""A fast local folder beside the durable one. Object stores are in tests/remote."""

import errno
import os
import shutil
import signal
import socket
import threading
from contextlib import contextmanager, nullcontext, suppress

import psutil
import pytest
import seams
import torch
import torch.distributed as dist
from helpers import SlowStore, assert_same, cli, damage, in_process, linux, run_python, run_ranks, wait_until, weights

import h5ckpt
from h5ckpt import CheckpointError, CheckpointManager

KINDS = [{}, {"sharded": True}, {"incremental": True}, {"sharded": True, "incremental": True}]


def state(step):
    return {**weights(), "other": weights(step)["other"], "epoch": step}


def manager_in(folder, local="local", **options):
    return CheckpointManager(folder / "run", local_directory=folder / local, **options)


def local_steps(folder, local="local"):
    return sorted(int(path.name[5:].removesuffix(".h5")) for path in folder.glob(f"{local}/*/step-*"))


def spoil(folder, step, sharded):
    (file,) = folder.glob(f"local/*/step-{step}" + ("/rank-*" if sharded else ".h5"))
    damage(file, next(name for name in h5ckpt.inspect(file).tensors if "big" in name))


@contextmanager
def never_copied(slow_store):
    slow_store.is_down = True
    with pytest.raises(CheckpointError, match=r"(?s)not yet in .*run.*not connected.*local copies are in .*local/run-"):
        yield
    slow_store.is_down = False


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_a_slow_store_gets_the_steps_that_rules_keep_and_the_local_folder_stays_small(tmp_path, slow_store, options):
    slow_store.is_open.clear()
    with manager_in(tmp_path, keep_last=2, keep_every=5, keep_best=("loss", "min"), **options) as manager:
        for step in range(1, 13):
            manager.save(step, state(step), {"loss": abs(step - 7)}).result()
            assert slow_store.was_asked.wait(60)
        wait_until(lambda: local_steps(tmp_path) == [1, 5, 7, 10, 11, 12])
        assert manager.steps(durable=True) == [] and manager.steps()[-1] == 12
        assert_same(manager.load(11), state(11))
        assert manager.metrics(12) == {"loss": 5} and manager.load_latest()[0] == 12
        slow_store.is_open.set()
        assert manager.best_step() == 7
    assert local_steps(tmp_path) == [11, 12]
    plain = CheckpointManager(tmp_path / "run")  # a reader needs to know nothing of the local folder
    assert plain.steps()[-4:] == [5, 7, 10, 12]
    for step in plain.steps():
        assert_same(plain.load(step), state(step))


def test_steps_are_copied_whatever_timeout_the_program_gave_its_sockets(tmp_path):
    socket.setdefaulttimeout(30)
    try:
        with manager_in(tmp_path) as manager:
            manager.save(1, state(1))
    finally:
        socket.setdefaulttimeout(None)
    assert_same(CheckpointManager(tmp_path / "run").load(1), state(1))


def test_without_a_rule_every_step_is_copied(tmp_path, slow_store):
    slow_store.is_open.clear()
    with manager_in(tmp_path) as manager:
        for step in range(4):
            manager.save(step, step).result()
        slow_store.is_open.set()
    assert manager.steps(durable=True) == [0, 1, 2, 3] and local_steps(tmp_path) == [3]


def test_training_goes_on_while_the_store_is_down(tmp_path, slow_store, caplog):
    with manager_in(tmp_path, keep_last=1) as manager:
        manager.save(1, state(1))
        wait_until(lambda: manager.steps(durable=True))
        slow_store.is_down = True
        for step in (2, 3):
            manager.save(step, state(step)).result()
        wait_until(lambda: "Step 3 could not be copied" in caplog.text)
        assert manager.steps(durable=True) == [1]
        slow_store.is_down = False
        wait_until(lambda: manager.steps(durable=True) == [3])


@pytest.mark.parametrize("options", KINDS, ids=str)
@pytest.mark.parametrize("resumes", [True, False])
def test_a_restarted_job_takes_up_what_close_could_not_copy(tmp_path, slow_store, options, resumes):
    with never_copied(slow_store), manager_in(tmp_path, keep_last=1, keep_every=2, **options) as manager:
        for step in (1, 2, 3):
            manager.save(step, state(step))
    with manager_in(tmp_path, keep_last=1, keep_every=2, **options) as manager:
        if resumes:
            assert_same(manager.load_latest(into=state(0)), (3, state(3)))
    assert manager.steps(durable=True) == [2, 3]
    h5ckpt.verify(tmp_path / "run" / os.path.basename(manager.path(3)))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_damaged_local_copy_gives_way_to_the_durable_one_or_to_an_older_step(tmp_path, slow_store, sharded):
    with manager_in(tmp_path, keep_last=2, sharded=sharded) as manager:
        manager.save(1, state(1))
    with never_copied(slow_store), manager_in(tmp_path, keep_last=2, sharded=sharded) as manager:
        manager.save(2, state(2))
    spoil(tmp_path, 1, sharded), spoil(tmp_path, 2, sharded)
    with manager_in(tmp_path, keep_last=2, sharded=sharded) as manager, pytest.warns(UserWarning) as told:
        assert_same(manager.load_latest(into=state(0)), (1, state(1)))
    assert ["Skipping step 2" in str(told[0].message), "local copy failed" in str(told[1].message)] == [True, True]
    assert manager.steps(durable=True) == [1]


def test_close_raises_if_the_newest_step_is_damaged_before_its_copy(tmp_path, slow_store):
    slow_store.is_open.clear()
    with pytest.raises(CheckpointError, match="Step 2 cannot be copied"), manager_in(tmp_path, keep_last=2) as manager:
        manager.save(1, state(1))
        damage(manager.save(2, state(2)).result().file, "model/big")
        slow_store.is_open.set()
    assert manager.steps(durable=True) == [1]


def test_a_wiped_local_folder_costs_only_what_was_not_copied(tmp_path, slow_store):
    with manager_in(tmp_path, keep_last=2, incremental=True) as manager:
        manager.save(1, state(1))
        wait_until(lambda: manager.steps(durable=True))
        (tmp_path / "local").rename(tmp_path / "wiped")  # in one step, as the copying process may still write there
        manager.save(2, state(2))
    shutil.rmtree(tmp_path / "local")
    with manager_in(tmp_path) as manager:
        assert_same(manager.load_latest("cpu"), (2, state(2)))


def test_another_runs_local_files_are_never_taken_or_touched(tmp_path, slow_store):
    with CheckpointManager(tmp_path / "other", local_directory=tmp_path / "local") as manager:
        manager.save(9, "other")
    h5ckpt.save("stray", tmp_path / "local/step-8.h5")
    with manager_in(tmp_path, keep_last=1) as manager:
        assert manager.load_latest() is None
        manager.save(10, "first")
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(CheckpointError, match="would start as a new run") as caught:
        manager_in(tmp_path, keep_last=1)
    *_, source, destination = str(caught.value).split("`")[1].split()
    assert cli("copy", source, destination) == 0
    shutil.move(source, tmp_path / "local/moved")
    with manager_in(tmp_path, keep_last=1) as manager:
        assert manager.load_latest() == (10, "first")
        manager.save(11, "second")
    assert local_steps(tmp_path) == [9, 10, 11] and manager.steps() == [11]


@pytest.mark.parametrize("options", [{}, {"sharded": True}, {"checksum": False}], ids=str)
def test_another_save_of_the_same_step_is_not_taken_for_the_durable_one(tmp_path, slow_store, options):
    with never_copied(slow_store), manager_in(tmp_path, **options) as manager:
        manager.save(5, torch.full((9,), 1))
    with manager_in(tmp_path, "elsewhere", **options) as manager:
        manager.save(5, torch.full((9,), 2))
    with manager_in(tmp_path, **options) as manager:
        assert manager.load_latest("cpu")[1][0] == manager.load(5)[0] == 2
        slow_store.is_open.clear()
        manager.save(5, torch.full((9,), 3))
        assert manager.load(5)[0] == 3
        slow_store.is_open.set()
    assert CheckpointManager(tmp_path / "run").load(5)[0] == 3


def test_a_store_that_cannot_be_listed_is_not_an_empty_run(tmp_path, slow_store, monkeypatch, break_call):
    with manager_in(tmp_path) as manager:
        break_call("scandir", path=tmp_path / "run")
        for call in (manager.load_latest, manager.steps, lambda: manager_in(tmp_path)):
            with pytest.raises(OSError, match="Input/output"):
                call()
        monkeypatch.undo()


def test_a_full_local_disk_is_cleared_of_the_steps_that_are_durable(tmp_path, slow_store, tune):
    def reserve(fd, nbytes):
        if "/local/" in os.readlink(f"/proc/self/fd/{fd}") and len(local_steps(tmp_path)) >= 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tune(reserve_space=reserve)
    with manager_in(tmp_path, keep_last=5, keep_best=("loss", "min"), max_failures=1) as manager:
        for step in (1, 2):
            manager.save(step, state(step))
            manager.best_step()  # waits for the copy
        with pytest.warns(UserWarning, match="Step 3 .* was not saved.*No space.*local"):
            manager.save(3, state(3)).exception()
        manager.save(4, state(4))
    assert manager.steps(durable=True) == [1, 2, 4]


def test_a_deleted_step_does_not_come_back(tmp_path, slow_store):
    with manager_in(tmp_path, keep_last=3) as manager:
        for step in (1, 2):
            manager.save(step, step)
        manager.delete(2)
    with manager_in(tmp_path) as manager:
        assert manager.load_latest() == (1, 1)


def test_a_step_that_another_manager_has_deleted_does_not_come_back(tmp_path, slow_store):
    with manager_in(tmp_path) as manager:
        manager.save(1, 1), manager.save(2, 2)
    CheckpointManager(tmp_path / "run").delete(2)
    with manager_in(tmp_path) as manager:
        assert manager.load_latest() == (1, 1)
    assert manager.steps() == [1]


def test_a_local_directory_that_cannot_serve_is_refused(tmp_path):
    for local in ("memory://scratch", tmp_path, tmp_path / "within"):
        with pytest.raises(ValueError, match="local_directory"):
            CheckpointManager(tmp_path, local_directory=local)


@linux
def test_copies_are_made_by_a_process_without_torch_which_is_replaced_if_it_dies(tmp_path, tune):
    tune(copy_retry_seconds=0.01)
    with manager_in(tmp_path, keep_last=1) as manager:
        manager.save(1, state(1))
        wait_until(lambda: manager.steps(durable=True))
        process = psutil.Process(manager._tier.mirror._uploader._process.process.pid)
        assert not any("libtorch" in mapping.path for mapping in process.memory_maps())
        process.kill()
        manager.save(2, state(2))
    assert manager.steps(durable=True) == [2]


def test_exit_finishes_the_copies_even_of_saves_that_are_made_during_it(tmp_path):
    code = """
import atexit, os
atexit.register(lambda: (print(os.path.exists("run/step-1.h5")), manager.save(2, 8)))
import h5ckpt
manager = h5ckpt.CheckpointManager("run", local_directory="local")
manager.save(1, 7)
"""
    assert "True" in run_python(code, cwd=tmp_path).stdout
    assert [h5ckpt.load(tmp_path / f"run/step-{step}.h5") for step in (1, 2)] == [7, 8]


def on_hosts(rank, folder, hosts, incremental):
    def own(step):
        return {**state(step), "own": h5ckpt.distributed.PerRank(torch.full((5000,), step + rank))}

    def assert_resumes(manager, step):
        found, target = manager.load_latest(into=own(0))
        assert (found, target.pop("own").value[0]) == (step, step + rank)
        assert_same(target, state(step))

    def wipe(host):
        dist.barrier()
        if rank == hosts.index(host):
            shutil.rmtree(folder / host)
        dist.barrier()

    def opened():
        dist.barrier()
        return manager_in(folder, hosts[rank], sharded=True, keep_last=2, incremental=incremental)

    slow_store = SlowStore(pytest.MonkeyPatch())
    slow_store.is_open.clear()
    with opened() as manager:
        assert manager.load_latest() is None
        for step in range(1, 6):
            manager.save(step, own(step)).result()
            wait_until(lambda: rank != hosts.index(hosts[rank]) or slow_store.was_asked.is_set())
        wait_until(lambda: local_steps(folder, hosts[rank]) == [1, 4, 5])
        dist.barrier()
        slow_store.is_open.set()
    assert manager.steps(durable=True) == [1, 5]
    with never_copied(slow_store), opened() as manager:
        manager.save(6, own(6))
    with opened() as manager:  # every host still has its part
        assert_resumes(manager, 6)
    with never_copied(slow_store), opened() as manager:
        manager.save(7, own(7))
    for host in dict.fromkeys(reversed(hosts)):
        wipe(host)
        with opened() as manager:
            assert_resumes(manager, 6)


@pytest.mark.parametrize(
    ("hosts", "incremental"), [(["local", "local"], False), (["local", "b/local", "b/local"], True)], ids=str
)
def test_ranks_on_one_host_and_on_hosts_with_disks_of_their_own(tmp_path, hosts, incremental):
    run_ranks(len(hosts), on_hosts, tmp_path, hosts, incremental)
    h5ckpt.verify(tmp_path / "run/step-6")


def hold_up_the_copy_of_step_0(manager, slow_store):
    slow_store.is_open.clear()
    slow_store.was_asked.clear()
    manager.save(0, 0, {"loss": 9})
    assert slow_store.was_asked.wait(60)


def test_a_deleted_best_step_does_not_keep_the_next_best_from_being_copied(tmp_path, slow_store):
    with manager_in(tmp_path, keep_best=("loss", "min")) as manager:
        manager.save(5, 5, {"loss": 1})
        manager.delete(5)
        hold_up_the_copy_of_step_0(manager, slow_store)
        for step, loss in [(1, 2), (2, 8)]:
            manager.save(step, step, {"loss": loss}).result()
        slow_store.is_open.set()
        assert manager.best_step() == 1


def test_the_highest_step_is_copied_though_a_lower_one_is_saved_after_it(tmp_path, slow_store):
    with manager_in(tmp_path, keep_last=1) as manager:
        hold_up_the_copy_of_step_0(manager, slow_store)
        manager.save(9, 9).result()
        manager.save(5, 5).result()
        slow_store.is_open.set()
    assert manager.steps(durable=True)[-1] == 5 and h5ckpt.load(tmp_path / "run/step-9.h5") == 9


def test_a_step_that_the_store_keeps_refusing_does_not_hold_up_later_ones(tmp_path, slow_store):
    (obstacle := tmp_path / "run/step-2.h5").mkdir(parents=True)
    with manager_in(tmp_path, keep_every=2) as manager:
        for step in (2, 3):
            manager.save(step, step)
        wait_until(lambda: manager.steps(durable=True) == [3], 5)
        obstacle.rmdir()
    assert manager.steps(durable=True) == [2, 3]


def test_a_copy_that_hangs_is_logged(tmp_path, slow_store, caplog, tune):
    tune(copy_round_seconds=0.01, slow_copy_seconds=0.01)
    with manager_in(tmp_path) as manager:
        hold_up_the_copy_of_step_0(manager, slow_store)
        try:
            wait_until(lambda: "Step 0 is still being copied" in caplog.text, 5)
        finally:
            slow_store.is_open.set()


def test_an_emptied_local_file_never_reaches_the_store(tmp_path, slow_store):
    with pytest.raises(CheckpointError, match="Step 1 cannot be copied"), manager_in(tmp_path) as manager:
        hold_up_the_copy_of_step_0(manager, slow_store)
        os.truncate(manager.save(1, 1).result().file, 0)
        slow_store.is_open.set()
    assert manager.steps(durable=True) == [0]


@pytest.mark.parametrize("name", ["step-1.h5", "step-1/index.h5"])
def test_a_sound_local_copy_serves_if_the_durable_one_is_damaged(tmp_path, slow_store, name):
    with manager_in(tmp_path, keep_last=1, sharded="/" in name) as manager:
        manager.save(1, state(1))
    os.truncate(tmp_path / "run" / name, 100)
    with manager_in(tmp_path, sharded="/" in name) as manager, pytest.warns(UserWarning, match="step 1 from .*local"):
        assert_same(manager.load_latest(into=state(0)), (1, state(1)))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_named_step_is_read_from_the_store_if_its_local_copy_is_damaged(tmp_path, slow_store, sharded):
    with manager_in(tmp_path, sharded=sharded) as manager:
        manager.save(1, state(1))
    spoil(tmp_path, 1, sharded)
    with pytest.warns(UserWarning, match="local copy failed"):
        assert_same(manager.load(1, into=state(0)), state(1))


def test_the_path_of_a_durable_step_outlasts_its_local_copy(tmp_path, slow_store):
    with manager_in(tmp_path, keep_best=("loss", "min")) as manager:
        manager.save(1, 1, {"loss": 1})
        best = manager.path(manager.best_step())
        manager.save(2, 2, {"loss": 2})
    assert h5ckpt.load(best) == 1


def test_close_never_returns_while_the_newest_step_is_not_durable(tmp_path, slow_store):
    with never_copied(slow_store), manager_in(tmp_path) as manager:
        manager.save(1, 1)
    with never_copied(slow_store):
        manager.close()


def test_a_closed_manager_refuses_a_step_that_it_would_not_copy(tmp_path, slow_store):
    with h5ckpt.Saver() as saver:
        with manager_in(tmp_path, saver=saver) as manager:
            manager.save(1, 1)
        with pytest.raises(CheckpointError, match="closed"):
            manager.save(2, 2)


def test_a_mock_writer_writes_nothing(tmp_path):
    with h5ckpt.Saver(writer="mock") as saver, manager_in(tmp_path, saver=saver) as manager:
        manager.save(1, 1)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def fork_during_a_copy(folder):
    slow_store = SlowStore(pytest.MonkeyPatch())
    with manager_in(folder) as manager:
        hold_up_the_copy_of_step_0(manager, slow_store)
        manager.steps()
        if not (child := os.fork()):
            signal.alarm(5)
            with suppress(BaseException):
                with pytest.raises(CheckpointError, match="forked"):
                    manager.save(1, 1)
                assert manager.load_latest() == (0, 0)
                manager.close()
                os._exit(0)
            os._exit(1)
        status = os.waitpid(child, 0)[1]
        slow_store.is_open.set()
    return status, manager.steps(durable=True)


@linux
def test_a_forked_child_leaves_the_copies_to_its_parent(tmp_path):
    assert in_process(fork_during_a_copy, tmp_path) == (0, [0])


def save_on_the_first_rank_alone(rank, folder):
    slow_store = SlowStore(pytest.MonkeyPatch())
    if rank:
        with manager_in(folder) as manager:
            assert manager.load_latest() is None and not (folder / "run").exists()
    dist.barrier()
    if not rank:
        with never_copied(slow_store), manager_in(folder) as manager:
            manager.save(1, 1)
    dist.barrier()
    local, refusal = "another host's" if rank else "local", pytest.raises(CheckpointError, match="start the job again")
    for turn in (1, 0):
        if rank == turn:
            with manager_in(folder, local) as manager, nullcontext() if rank else refusal:
                assert manager.load_latest() is None
        dist.barrier()
    with manager_in(folder, local) as manager:
        assert manager.load_latest() == (1, 1)


def test_ranks_that_only_load_copy_nothing_and_none_resumes_a_step_that_other_hosts_lack(tmp_path):
    run_ranks(2, save_on_the_first_rank_alone, tmp_path)


def hear_of_a_commit_late(rank, folder):
    SlowStore(patch := pytest.MonkeyPatch())
    is_waiting = threading.Event()

    def late(self, step, metrics):
        if step.number == 2:
            is_waiting.set()
            wait_until(lambda: not self.mirror._is_running, 15)

    def gated(*_):
        assert is_waiting.wait(60)
        wait_until((folder / "noted").exists)

    if rank:
        seams.intercept(patch, "local_commit", late)
        seams.intercept(patch, "mirror_round", gated)
    with manager_in(folder, sharded=True) as manager:
        manager.save(1, 1)
        manager.save(2, 2).result()
        (folder / "noted").touch()
    return manager.steps(durable=True)


def test_a_rank_that_hears_of_a_commit_after_its_copy_waits_for_nobody(tmp_path):
    assert run_ranks(2, hear_of_a_commit_late, tmp_path, timeout=10) == [[1, 2]] * 2
