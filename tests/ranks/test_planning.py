"""What the ranks settle in the call: who writes what, what has changed, and what differs between them."""

import errno
import gc
import os

import h5py
import psutil
import pytest
import seams
import torch
import torch.distributed as dist
from helpers import MB, assert_same, hdf5_tool, linux, run_ranks, weights
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import h5ckpt
from h5ckpt import distributed
from h5ckpt._distributed import coordinator
from h5ckpt._storage.local import LocalPath
from h5ckpt._write import commits


def stage_replicated_states(rank, folder):
    for sizes in ([MB // 2] * 64, [8 * MB, *[MB] * 40, *[1000] * 100]):
        state = [torch.full((size,), number, dtype=torch.uint8) for number, size in enumerate(sizes)]
        with h5ckpt.Saver(worker="thread") as saver:
            distributed.async_save(state, folder, saver=saver).result()
            staged = sum(len(arena.view) for arena in saver._engine.resources.stager._arenas)
        assert 0 < staged <= 1.2 * sum(sizes) / 4 + max(sizes)
        assert_same(h5ckpt.load(folder), state)
        dist.barrier()


def test_a_rank_stages_only_its_share(tmp_path):
    run_ranks(4, stage_replicated_states, tmp_path)


def change_structures(rank, folder):
    assign, assignments = coordinator.assign, []
    coordinator.assign = lambda *args: assignments.append(None) or assign(*args)
    mesh = init_device_mesh("cpu", (2,))

    def save(step, *, dim=0, **more):
        rows = DTensor.from_local(torch.full((2, 2), float(step + rank)), mesh, [Shard(dim)])
        own = distributed.PerRank(torch.ones(step + rank))
        distributed.async_save(
            {**weights(step), "log": [{"a": 1}] * step, "own": own, "rows": rows, **more}, folder
        ).result()
        loaded = h5ckpt.load(folder, "cpu")
        assert_same(loaded["rows"], torch.cat([torch.full((2, 2), float(step + other)) for other in (0, 1)], dim))
        assert_same({key: loaded[key] for key in weights()}, weights(step))
        assert len(loaded["log"]) == step and [len(each) for each in loaded["own"]] == [step, step + 1]
        dist.barrier()
        return loaded

    for step in (1, 2, 3):
        save(step)
    assert len(assignments) == 1 - rank
    for step in (4, 5):  # a pipeline stage's values change, but not its structure
        loaded = save(step, **{"late": torch.full((3,), step), "count": step} if rank else {})
        assert (loaded["late"].tolist(), loaded["count"]) == ([step] * 3, step)
    assert len(assignments) == 2 * (1 - rank)
    assert "late" not in save(6)
    save(7, dim=1)
    assert list(map(len, save(8, dim=1, ragged=torch.ones(3 + rank))["ragged"])) == [3, 4]
    save(9, dim=1)


def test_an_unchanged_structure_is_not_planned_again_and_a_change_on_one_rank_is_noticed(tmp_path):
    run_ranks(2, change_structures, tmp_path)


def save_stages_that_are_small_alone(rank, folder):
    with h5ckpt.Saver(writer="mock") as saver:
        distributed.async_save({rank: torch.ones(30 * MB if rank else 3 * MB, dtype=torch.uint8)}, folder, saver=saver)
        return len(psutil.Process().children())


@linux
def test_all_ranks_choose_the_helper_by_the_size_of_the_whole_state(tmp_path):
    assert run_ranks(2, save_stages_that_are_small_alone, tmp_path) == [1, 1]


def manage_on_a_subgroup(rank, folder):
    gc.disable()  # closing must be enough
    pair, counts = dist.new_group([1, 2]), []
    for run in range(3) if rank else ():
        with h5ckpt.CheckpointManager(folder, sharded=True, group=pair, keep_last=1, handle_preemption=True) as manager:
            with pytest.raises(TypeError if rank == 2 else h5ckpt.CheckpointError, match="not iterable"):
                manager.save(run, {}, 0.5 if rank == 2 else {}).result()
            manager.save(run, {"own": distributed.PerRank(rank + run)})
            step, state = manager.load_latest(into={"own": distributed.PerRank(None)})
            assert (step, state["own"].value, manager.should_stop()) == (run, rank + run, False)
            is_open = len(os.listdir("/proc/self/task"))
        counts.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])
        assert counts[-1][1] < is_open
    assert not counts or counts[-1][0] == counts[0][0]


@linux
def test_a_manager_on_a_subgroup_stays_in_step_and_leaves_no_connection(tmp_path):
    run_ranks(3, manage_on_a_subgroup, tmp_path)
    assert os.listdir(tmp_path) == ["step-2"]
    with pytest.raises(ValueError, match="sharded=True"):
        h5ckpt.CheckpointManager(tmp_path, group=object())


@pytest.mark.parametrize("can_patch", [True, False])
def test_a_later_index_is_not_laid_out_again_and_shows_its_own_files(tmp_path, can_patch, tune, intercept):
    if not can_patch:
        tune(heap_checksum=lambda: None)
    with h5ckpt.Saver() as saver:
        distributed.save(weights(1), tmp_path, saver=saver)
        layouts = []
        intercept("layout", lambda _: layouts.append(None))
        distributed.save(weights(2), tmp_path, saver=saver)
    assert len(layouts) == (0 if can_patch else 1)
    h5ckpt.verify(tmp_path)
    with h5py.File(tmp_path / "index.h5") as index:
        assert (index["model/big"][()] == weights(2)["model"]["big"].numpy()).all()
    assert "(0): 2" in hdf5_tool("h5dump", "-d", "/step", tmp_path / "index.h5")


def test_a_listing_that_lags_does_not_throw_a_save_away(tmp_path, monkeypatch):
    """An NFS client's listing can lack another host's new file, which a look-up by name finds."""

    with monkeypatch.context() as patch:
        seams.tune(patch, listing=lambda place: {})
        distributed.save(weights(), tmp_path)
    assert_same(h5ckpt.load(tmp_path), weights())


def save_to_folders_of_their_own(rank, folder):
    commits.LAG_SECONDS = 0.1
    with pytest.raises(h5ckpt.CheckpointError, match="a folder that all ranks share"):
        distributed.save(weights(), folder / str(rank) / "step")
    assert not os.listdir(folder / str(rank) / "step")


def test_ranks_without_a_common_folder_are_told_so(tmp_path):
    run_ranks(2, save_to_folders_of_their_own, tmp_path)


def test_an_index_that_cannot_be_read_keeps_its_files(tmp_path, monkeypatch, break_call):
    distributed.save(weights(1), tmp_path)
    break_call("preadv", errno.ESTALE, path="index.h5")
    folder = LocalPath(str(tmp_path))
    commits.remove_uncommitted(folder, commits.files_of_saves(folder))
    monkeypatch.undo()
    assert_same(h5ckpt.load(tmp_path), weights(1))
