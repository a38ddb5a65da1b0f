"""A fast local folder beside the durable one. Object stores are in tests/remote."""

import errno
import os
import shutil
import threading
from contextlib import contextmanager

import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, damage, linux, run_python, run_ranks, wait_until, weights

import h5ckpt
from h5ckpt import CheckpointError, CheckpointManager
from h5ckpt._runs import mirror, uploading
from h5ckpt._stores.copying import Copier

KINDS = [{}, {"sharded": True}, {"incremental": True}, {"sharded": True, "incremental": True}]


def state(step):
    return {**weights(), "other": weights(step)["other"], "epoch": step}


class Store:
    """Lets a test hold up or fail the copies, which then run on a thread."""

    def __init__(self, monkeypatch):
        self.is_open, self.is_down, self.was_asked = threading.Event(), False, threading.Event()
        self.is_open.set()
        write = Copier._write

        def gated(*args):
            self.was_asked.set()
            assert self.is_open.wait(60)
            if self.is_down:
                raise OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN))
            return write(*args)

        monkeypatch.setattr(Copier, "_write", gated)
        monkeypatch.setattr(uploading, "can_start_helpers", lambda: False)
        monkeypatch.setattr(mirror, "FIRST_RETRY_SECONDS", 0.01)


@pytest.fixture
def store(monkeypatch):
    return Store(monkeypatch)


def manager_in(folder, local="local", **options):
    return CheckpointManager(folder / "run", local_directory=folder / local, **options)


def local_steps(folder, local="local"):
    return sorted(int(path.name[5:].removesuffix(".h5")) for path in folder.glob(f"{local}/*/step-*"))


@contextmanager
def never_copied(store):
    store.is_down = True
    with pytest.raises(CheckpointError, match=r"(?s)not yet in .*run.*not connected.*local copies are in .*local/run-"):
        yield
    store.is_down = False


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_a_slow_store_gets_the_steps_that_rules_keep_and_the_local_folder_stays_small(tmp_path, store, options):
    store.is_open.clear()
    with manager_in(tmp_path, keep_last=2, keep_every=5, keep_best=("loss", "min"), **options) as manager:
        for step in range(1, 13):
            manager.save(step, state(step), {"loss": abs(step - 7)}).result()
            assert store.was_asked.wait(60)
        wait_until(lambda: local_steps(tmp_path) == [1, 5, 7, 10, 11, 12])
        assert manager.steps(durable=True) == [] and manager.steps()[-1] == 12
        assert_same(manager.load(11), state(11))
        assert manager.metrics(12) == {"loss": 5} and manager.load_latest()[0] == 12
        store.is_open.set()
        assert manager.best_step() == 7
    assert local_steps(tmp_path) == [11, 12]
    plain = CheckpointManager(tmp_path / "run")  # a reader needs to know nothing of the local folder
    assert plain.steps()[-4:] == [5, 7, 10, 12]
    for step in plain.steps():
        assert_same(plain.load(step), state(step))


def test_without_a_rule_every_step_is_copied(tmp_path, store):
    store.is_open.clear()
    with manager_in(tmp_path) as manager:
        for step in range(4):
            manager.save(step, step).result()
        store.is_open.set()
    assert manager.steps(durable=True) == [0, 1, 2, 3] and local_steps(tmp_path) == [3]


def test_training_goes_on_while_the_store_is_down(tmp_path, store, caplog):
    with manager_in(tmp_path, keep_last=1) as manager:
        manager.save(1, state(1))
        wait_until(lambda: manager.steps(durable=True))
        store.is_down = True
        for step in (2, 3):
            manager.save(step, state(step)).result()
        wait_until(lambda: "Step 3 could not be copied" in caplog.text)
        assert manager.steps(durable=True) == [1]
        store.is_down = False
        wait_until(lambda: manager.steps(durable=True) == [3])


@pytest.mark.parametrize("options", KINDS, ids=str)
@pytest.mark.parametrize("resumes", [True, False])
def test_a_restarted_job_takes_up_what_close_could_not_copy(tmp_path, store, options, resumes):
    with never_copied(store), manager_in(tmp_path, keep_last=1, keep_every=2, **options) as manager:
        for step in (1, 2, 3):
            manager.save(step, state(step))
    with manager_in(tmp_path, keep_last=1, keep_every=2, **options) as manager:
        if resumes:
            assert_same(manager.load_latest(into=state(0)), (3, state(3)))
    assert manager.steps(durable=True) == [2, 3]
    h5ckpt.verify(tmp_path / "run" / os.path.basename(manager.path(3)))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_damaged_local_copy_gives_way_to_the_durable_one_or_to_an_older_step(tmp_path, store, sharded):
    def spoil(step):
        (file,) = tmp_path.glob(f"local/*/step-{step}" + ("/rank-*" if sharded else ".h5"))
        damage(file, next(name for name in h5ckpt.inspect(file).tensors if "big" in name))

    with manager_in(tmp_path, keep_last=2, sharded=sharded) as manager:
        manager.save(1, state(1))
    with never_copied(store), manager_in(tmp_path, keep_last=2, sharded=sharded) as manager:
        manager.save(2, state(2))
    spoil(1), spoil(2)
    with manager_in(tmp_path, keep_last=2, sharded=sharded) as manager, pytest.warns(UserWarning) as told:
        assert_same(manager.load_latest(into=state(0)), (1, state(1)))
    assert ["Skipping step 2" in str(told[0].message), "local copy failed" in str(told[1].message)] == [True, True]
    assert manager.steps(durable=True) == [1]


def test_close_raises_if_the_newest_step_is_damaged_before_its_copy(tmp_path, store):
    store.is_open.clear()
    with pytest.raises(CheckpointError, match="Step 2 cannot be copied"), manager_in(tmp_path, keep_last=2) as manager:
        manager.save(1, state(1))
        damage(manager.save(2, state(2)).result().file, "model/big")
        store.is_open.set()
    assert manager.steps(durable=True) == [1]


def test_a_wiped_local_folder_costs_only_what_was_not_copied(tmp_path, store):
    with manager_in(tmp_path, keep_last=2, incremental=True) as manager:
        manager.save(1, state(1))
        wait_until(lambda: manager.steps(durable=True))
        shutil.rmtree(tmp_path / "local")
        manager.save(2, state(2))
    shutil.rmtree(tmp_path / "local")
    with manager_in(tmp_path) as manager:
        assert_same(manager.load_latest("cpu"), (2, state(2)))


def test_another_runs_local_files_are_never_taken_or_touched(tmp_path, store):
    with CheckpointManager(tmp_path / "other", local_directory=tmp_path / "local") as manager:
        manager.save(9, "other")
    h5ckpt.save("stray", tmp_path / "local/step-8.h5")
    with manager_in(tmp_path, keep_last=1) as manager:
        assert manager.load_latest() is None
        manager.save(10, "first")
    shutil.rmtree(tmp_path / "run")
    with pytest.warns(UserWarning, match="starts as a new run"), manager_in(tmp_path, keep_last=1) as manager:
        assert manager.load_latest() is None
        manager.save(11, "second")
    assert local_steps(tmp_path) == [9, 10, 11] and manager.steps() == [11]


@pytest.mark.parametrize("options", [{}, {"sharded": True}, {"checksum": False}], ids=str)
def test_another_save_of_the_same_step_is_not_taken_for_the_durable_one(tmp_path, store, options):
    with never_copied(store), manager_in(tmp_path, **options) as manager:
        manager.save(5, torch.full((9,), 1))
    with manager_in(tmp_path, "elsewhere", **options) as manager:
        manager.save(5, torch.full((9,), 2))
    with manager_in(tmp_path, **options) as manager:
        assert manager.load_latest("cpu")[1][0] == manager.load(5)[0] == 2
        store.is_open.clear()
        manager.save(5, torch.full((9,), 3))
        assert manager.load(5)[0] == 3
        store.is_open.set()
    assert CheckpointManager(tmp_path / "run").load(5)[0] == 3


def test_a_store_that_cannot_be_listed_is_not_an_empty_run(tmp_path, store, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).startswith(str(tmp_path / "run")):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(path)

    with manager_in(tmp_path) as manager, monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        for call in (manager.load_latest, manager.steps, lambda: manager_in(tmp_path)):
            with pytest.raises(OSError, match="Input/output"):
                call()


def test_a_full_local_disk_is_cleared_of_the_steps_that_are_durable(tmp_path, store, monkeypatch):
    def reserve(fd, nbytes):
        if "/local/" in os.readlink(f"/proc/self/fd/{fd}") and len(local_steps(tmp_path)) >= 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("h5ckpt._runtime.system.reserve_space", reserve)
    with manager_in(tmp_path, keep_last=5, keep_best=("loss", "min"), max_failures=1) as manager:
        for step in (1, 2):
            manager.save(step, state(step))
            manager.best_step()  # waits for the copy
        with pytest.warns(UserWarning, match="Step 3 .* was not saved.*No space.*local"):
            manager.save(3, state(3)).exception()
        manager.save(4, state(4))
    assert manager.steps(durable=True) == [1, 2, 4]


def test_a_deleted_step_does_not_come_back(tmp_path, store):
    with manager_in(tmp_path, keep_last=3) as manager:
        for step in (1, 2):
            manager.save(step, step)
        manager.delete(2)
    with manager_in(tmp_path) as manager:
        assert manager.load_latest() == (1, 1)


def test_a_local_directory_that_cannot_serve_is_refused(tmp_path):
    for local in ("memory://scratch", tmp_path, tmp_path / "within"):
        with pytest.raises(ValueError, match="local_directory"):
            CheckpointManager(tmp_path, local_directory=local)


@linux
def test_copies_are_made_by_a_process_without_torch_which_is_replaced_if_it_dies(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "FIRST_RETRY_SECONDS", 0.01)
    with manager_in(tmp_path, keep_last=1) as manager:
        manager.save(1, state(1))
        wait_until(lambda: manager.steps(durable=True))
        process = psutil.Process(manager._tier.mirror._uploader._process.process.pid)
        assert not any("libtorch" in mapping.path for mapping in process.memory_maps())
        process.kill()
        manager.save(2, state(2))
    assert manager.steps(durable=True) == [2]


def test_exit_finishes_the_copies(tmp_path):
    run_python("import h5ckpt; h5ckpt.CheckpointManager('run', local_directory='local').save(1, 7)", cwd=tmp_path)
    assert h5ckpt.load(tmp_path / "run/step-1.h5") == 7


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

    store = Store(pytest.MonkeyPatch())
    store.is_open.clear()
    with opened() as manager:
        assert manager.load_latest() is None
        for step in range(1, 6):
            manager.save(step, own(step)).result()
            wait_until(lambda: rank != hosts.index(hosts[rank]) or store.was_asked.is_set())
        wait_until(lambda: local_steps(folder, hosts[rank]) == [1, 4, 5])
        dist.barrier()
        store.is_open.set()
    assert manager.steps(durable=True) == [1, 5]
    with never_copied(store), opened() as manager:
        manager.save(6, own(6))
    with opened() as manager:  # every host still has its part
        assert_resumes(manager, 6)
    with never_copied(store), opened() as manager:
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
