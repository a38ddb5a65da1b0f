"""Ranks connect, and stay in step, where a cluster differs from one quick host."""

import ctypes
import datetime
import os
import resource
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import in_process, linux, run_ranks, wait_until

import h5ckpt
from h5ckpt._write.plan import FilePlan

pytestmark = linux
STATE = {"w": torch.ones(8)}
_NEW_NETWORK, _STORE_PORT = 0x40000000, 29500


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def join_like_nccl(rank, store, seconds):
    """The fake backend connects nothing, just as NCCL's needs no gloo."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    dist.constants.default_pg_timeout = timeout = datetime.timedelta(seconds=seconds)
    store.set_timeout(timeout)
    dist.init_process_group("fake", store=store, rank=rank, world_size=2, timeout=timeout)


def meet(folder, name, rank):
    (folder / f"{name}-{rank}").touch()
    wait_until((folder / f"{name}-{1 - rank}").exists)


def on_a_host(rank, folder, scenario, has_cable):
    """Each host is a network namespace. Its name leads to loopback, as by default on Debian."""
    if ctypes.CDLL(None).unshare(_NEW_NETWORK):
        return "no namespaces"
    (folder / f"pid-{rank}").write_text(str(os.getpid()))
    meet(folder, "host", rank)
    if has_cable and rank == 0:
        ip(f"link add eth0 type veth peer name eth0 netns {(folder / 'pid-1').read_text()}")
    meet(folder, "cable", rank)
    ip("link set lo up", *[f"address add 10.9.9.{rank + 1}/24 dev eth0", "link set eth0 up"] * has_cable)
    meet(folder, "up", rank)
    result = scenario(rank, folder)
    meet(folder, "done", rank)
    return result


def on_two_hosts(folder, scenario, has_cable=True):
    if not shutil.which("ip"):
        pytest.skip("needs ip")
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda rank: in_process(on_a_host, rank, folder, scenario, has_cable), (0, 1)))
    if "no namespaces" in results:
        pytest.skip("needs the right to make network namespaces")
    return results


def store_on_first_host(rank):
    return dist.TCPStore("10.9.9.1" if rank else "localhost", _STORE_PORT, is_master=not rank, wait_for_workers=False)


def saved(manager, step):
    try:
        return manager.save(step, STATE).exception() is None
    except h5ckpt.CheckpointError:
        return False


def save_slowly(rank, folder):
    join_like_nccl(rank, store_on_first_host(rank), 3)
    fsync, outcomes = os.fsync, []
    with h5ckpt.CheckpointManager(folder / "run", sharded=True) as manager:
        for step in range(3):
            if step == rank:  # this write takes longer than the group's timeout
                os.fsync = lambda fd: (time.sleep(4), setattr(os, "fsync", fsync), fsync(fd))
            outcomes.append(saved(manager, step))
    return outcomes


def test_hosts_connect_with_no_setting_and_a_write_may_outlast_the_timeout(tmp_path):
    assert on_two_hosts(tmp_path, save_slowly) == [[True] * 3] * 2


def save_without_a_network(rank, folder):
    join_like_nccl(rank, dist.FileStore(str(folder / "store"), 2), 2)
    with pytest.raises(h5ckpt.CheckpointError, match="GLOO_SOCKET_IFNAME"):
        h5ckpt.distributed.save(STATE, folder / "step")


def test_hosts_that_cannot_reach_each_other_are_told_what_to_set(tmp_path):
    on_two_hosts(tmp_path, save_without_a_network, has_cable=False)


def attempt(rank, folder, who_dies):
    join_like_nccl(rank, dist.TCPStore("10.9.9.1", _STORE_PORT), 3)
    meet(folder, f"attempt-{who_dies}", rank)
    if rank == who_dies:
        return None
    try:
        h5ckpt.distributed.save(STATE, folder / "step")
    except h5ckpt.CheckpointError:
        return False
    return True


def restart(rank, folder):
    """torchrun keeps one store for all attempts."""
    store, outcomes = store_on_first_host(rank), []
    for who_dies in ("none", 1, 0, "none again"):
        if (pid := os.fork()) == 0:
            os._exit({True: 0, False: 1, None: 2}[attempt(rank, folder, who_dies)])
        outcomes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    meet(folder, "over", rank)
    del store
    return outcomes


def test_a_restarted_job_connects_whatever_the_last_one_left_in_the_store(tmp_path):
    assert on_two_hosts(tmp_path, restart) == [[0, 1, 2, 0], [0, 2, 1, 0]]


def lose_touch(rank, folder):
    outcomes, fsync, select = [], os.fsync, FilePlan.select

    def freeze(fd):
        os.fsync = fsync
        subprocess.Popen(["sh", "-c", f"sleep 5; kill -CONT {os.getpid()}"])
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(1)  # the signal may take a moment to stop this thread

    def fail(*_):
        FilePlan.select = select
        raise MemoryError

    with h5ckpt.CheckpointManager(folder, sharded=True, max_failures=9) as manager:
        for step, trouble in enumerate([None, "late", None, "frozen", None, "fails in its plan", None]):
            if rank:
                time.sleep(4 * (trouble == "late"))
                os.fsync, FilePlan.select = freeze if trouble == "frozen" else fsync, fail if step == 5 else select
            outcomes.append(saved(manager, step))
            meet(folder.parent, f"step-{step}", rank)
        return outcomes


def test_ranks_connect_again_after_a_loss(tmp_path):
    assert run_ranks(2, lose_touch, tmp_path / "run", timeout=3) == [[True, False] * 3 + [True]] * 2


def count_sockets(rank, folder):
    before = len(psutil.Process().net_connections())
    if rank:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 3, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )
    with h5ckpt.CheckpointManager(
        folder / "run", sharded=True, local_directory=folder / "local", save_every_seconds=9
    ) as manager:
        manager.save(1, STATE).result()
        manager.should_save(2)
        return len(psutil.Process().net_connections()) - before


@pytest.mark.skipif(torch.__version__ < "2.8", reason="gloo connects all ranks at once")
def test_only_the_first_rank_needs_a_socket_for_every_other(tmp_path):
    few, many = (run_ranks(size, count_sockets, tmp_path / str(size)) for size in (2, 4))
    assert many[1:] == few[1:] * 3 and many[0] > few[0]


def save_on_odd_groups(rank, folder):
    world, groups = dist.distributed_c10d._world, [dist.new_group([0, 1]), dist.new_group([2, 3])]
    own, store = groups[rank // 2], dist.FileStore(str(folder / "shared"), 4)
    with pytest.raises(ValueError, match="not in the process group"):
        h5ckpt.distributed.save(STATE, folder / "other", group=groups[1 - rank // 2])
    backend, real = world.pg_map[own]
    world.pg_map[own] = backend, dist.Store()  # as the MPI backend has
    with pytest.raises(h5ckpt.CheckpointError, match="MPI"):
        h5ckpt.distributed.save(STATE, folder / "mpi", group=own)
    world.pg_map[own] = backend, store  # as after `split_group` before torch 2.10
    time.sleep(0.5 * (rank in (1, 2)))
    h5ckpt.distributed.save({"stage": rank // 2}, folder / str(rank // 2) / "step", group=own)
    world.pg_map[own] = backend, real


def test_groups_that_share_a_store_or_have_none(tmp_path):
    run_ranks(4, save_on_odd_groups, tmp_path)
    assert [h5ckpt.load(tmp_path / name / "step")["stage"] for name in "01"] == [0, 1]
