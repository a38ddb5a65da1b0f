import errno
import os
import re
import signal
import threading
import time
from collections import Counter, deque
from concurrent.futures import wait

import h5py
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import MB, assert_same, damage, forge, hdf5_tool, random_tensor, read_spec, run_ranks, weights
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import h5ckpt
from h5ckpt import distributed
from h5ckpt.distributed import PerRank


def whole():
    return {
        "rows": torch.arange(1001 * 900.0).view(1001, 900),
        "100%/grid": random_tensor(torch.bfloat16, (7, 5, 9)),
        "columns": torch.arange(600 * 1100).view(600, 1100),
        "keys": {0: torch.ones(2), "0": torch.zeros(2), (1, None): torch.tensor(3), "a.b": 1, "a": {"b": 2}},
        "empty": [{}, (), torch.empty(0, 4), []],
        "values": (Counter("ab"), np.arange(9000), torch.eye(3).to_sparse(), torch.ones(1)),
    }


PLACEMENTS = {"rows": [Shard(0), Replicate()], "100%/grid": [Shard(2), Shard(0)], "columns": [Shard(1), Shard(1)]}


def sharded(state, placements):
    mesh = init_device_mesh("cpu", (2, 2))
    return {**state, **{name: distribute_tensor(state[name], mesh, how) for name, how in placements.items()}}


def save_and_reshard(rank, folder):
    state = {**sharded(whole(), PLACEMENTS), "own": PerRank({"seen": torch.full((rank,), rank)}), f"stage{rank}": rank}
    distributed.save(state, folder, metadata={"run": 7})
    zeros = {name: torch.zeros_like(whole()[name]) for name in PLACEMENTS}
    target = {**sharded(zeros, {name: [Shard(1), Shard(0)] for name in PLACEMENTS}), "own": PerRank(None)}
    distributed.load(target, folder, strict=False)
    assert_same(target.pop("own").value, state["own"].value)
    assert_same(
        {name: tensor.full_tensor() for name, tensor in target.items()}, {name: whole()[name] for name in target}
    )

    with pytest.raises(h5ckpt.UnsupportedTypeError, match="'rows' is a DTensor.*h5ckpt.distributed.save"):
        h5ckpt.save(state, folder / "plain.h5")
    with pytest.raises(h5ckpt.UnsupportedTypeError, match="pending reduction"):
        distributed.save({"p": DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (4,)), [Partial()])}, folder)
    with pytest.raises(h5ckpt.CheckpointError, match="(?s)On rank 2.*'rows'" if rank != 2 else "'rows'"):
        distributed.load({"rows": torch.zeros(1) if rank == 2 else zeros["rows"]}, folder, strict=False)

    distributed.save(
        {"big": [torch.ones(MB, dtype=torch.uint8) for _ in range(16)], "small": weights()},
        folder.parent / "replicated",
    )
    options = {"compression": "zstd", "args": {"rows": h5ckpt.SaveArgs(dtype=torch.half)}}
    with h5ckpt.Saver(max_staging_bytes=100 if rank == 1 else None) as saver:
        distributed.async_save(state, folder.parent / "cast", saver=saver, **options)
        state["rows"].zero_()
    pair = dist.new_group([1, 3])
    if rank in (1, 3):
        distributed.async_save({"own": PerRank(rank)}, folder.parent / "pair", group=pair).result()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks") / "run"
    run_ranks(4, save_and_reshard, folder)
    return folder


@pytest.fixture
def copied(saved, tmp_path):
    for file in saved.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    return tmp_path


def rank_file(folder, rank):
    (file,) = folder.glob(f"rank-{rank:05d}-*.h5")
    return file


def test_the_tree_comes_back_whole(saved, mode):
    own = [{"seen": torch.full((rank,), rank)} for rank in range(4)]
    loaded = h5ckpt.load(saved, mode)
    assert_same(loaded, {**whole(), "own": own, **{f"stage{rank}": rank for rank in range(4)}})
    assert_same(loaded["columns"][333:335, 270:830], whole()["columns"][333:335, 270:830])
    info = h5ckpt.inspect(saved)
    assert (info.format, info.metadata) == ("h5ckpt-sharded", {"run": 7})
    assert info.nbytes == sum(file.stat().st_size for file in saved.iterdir()) and len(os.listdir(saved)) == 5
    h5ckpt.verify(saved)


def test_options_and_subgroups(saved):
    loaded = h5ckpt.load(saved.parent / "cast")
    assert_same([loaded["rows"], loaded["columns"]], [whole()["rows"].half(), whole()["columns"]])
    assert h5ckpt.inspect(saved.parent / "cast").tensors["columns"].stored_bytes < MB
    assert h5ckpt.load(saved.parent / "pair") == {"own": [1, 3]}


def test_replicated_state_is_written_once_and_evenly(saved):
    sizes = [rank_file(saved.parent / "replicated", rank).stat().st_size for rank in range(4)]
    assert sum(sizes) < 19.2 * MB and max(sizes) < 1.35 * min(sizes)


def test_other_programs_see_whole_tensors_and_nan_for_missing_ones(copied):
    assert re.search(r"/rows +Dataset \{1001, 900\}", hdf5_tool("h5ls", "-r", copied / "index.h5"))
    assert "900899" in hdf5_tool("h5dump", "-d", "/rows", "-s", "1000,899", "-c", "1,1", copied / "index.h5")
    with h5py.File(copied / "index.h5") as index:
        assert (index["columns"][()] == whole()["columns"].numpy()).all() and index["keys/(1, None)"][()] == 3
        np.testing.assert_array_equal(index["100%25%2Fgrid"][()], whole()["100%/grid"].float().numpy())
    for rank in range(4):
        assert h5ckpt.load(rank_file(copied, rank)).keys() == {"tensors", "values"}
        rank_file(copied, rank).unlink()
    with h5py.File(copied / "index.h5") as index:
        assert np.isnan(index["rows"][()]).all() and np.isnan(index["100%25%2Fgrid"][()]).all()


def test_damaged_missing_and_swapped_rank_files(copied):
    file = rank_file(copied, 2)
    damage(file, next(name for name in h5ckpt.inspect(file).tensors if "columns" in name))
    for call in (h5ckpt.verify, lambda folder: h5ckpt.load(folder, "cpu")):
        with pytest.raises(h5ckpt.CorruptCheckpointError, match=f"(?s){file.name}.*columns"):
            call(copied)
    file.write_bytes(rank_file(copied, 1).read_bytes())
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="not the file that rank 2 wrote"):
        h5ckpt.load(copied, "cpu")
    file.unlink()
    for call in (h5ckpt.verify, h5ckpt.load):
        with pytest.raises(h5ckpt.CorruptCheckpointError, match=f"lacks '?{file.name}"):
            call(copied)
    (copied / "index.h5").unlink()
    with pytest.raises(h5ckpt.CheckpointError, match="never finished"):
        h5ckpt.load(copied)


@pytest.mark.parametrize(
    "change", [lambda shards: shards.update(save="../x"), lambda shards: shards["tensors"][0].update(shape=[1002, 900])]
)
def test_a_malformed_index(copied, change):
    spec = read_spec(copied / "index.h5")
    change(spec["shards"])
    forge(copied / "index.h5", spec)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="names no rank files|not covered"):
        h5ckpt.load(copied, "cpu")


def test_an_index_that_gives_a_value_no_path(tmp_path):
    distributed.save({"own": distributed.PerRank(torch.ones(3))}, tmp_path)
    spec = read_spec(tmp_path / "index.h5")
    spec["tree"]["values"][0]["items"][0]["path"] = {}
    forge(tmp_path / "index.h5", spec)
    for call in (h5ckpt.inspect, h5ckpt.load, h5ckpt.verify):
        with pytest.raises(h5ckpt.CorruptCheckpointError, match="value has no path"):
            call(tmp_path)


def test_lazy_tensors_outlive_a_save_over_their_folder(tmp_path):
    distributed.save(weights(1), tmp_path)
    lazy = h5ckpt.load(tmp_path)
    distributed.async_save({**lazy, "epoch": 9}, tmp_path)
    assert_same(h5ckpt.load(tmp_path), {**weights(1), "epoch": 9})
    assert_same(lazy, weights(1))
    assert len(os.listdir(tmp_path)) == 2


def fail_on_one_rank(rank, folder):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    pwrite = os.pwrite
    distributed.save(weights(1), folder)
    os.pwrite = full if rank == 1 else pwrite
    with pytest.raises(OSError if rank == 1 else h5ckpt.CheckpointError, match="No space"):
        distributed.async_save(weights(2), folder).result()
    dist.barrier()
    assert_same(h5ckpt.load(folder), weights(1))
    assert len(os.listdir(folder)) == 3

    with h5ckpt.Saver() as saver:
        wait([saver.async_save(1, folder.parent / f"{rank}.h5")])
        with pytest.raises(h5ckpt.CheckpointError, match="on rank 1.*No space"):
            saver.finalize(group=dist.group.WORLD)
        go = threading.Event()
        os.pwrite = lambda *args: (rank == 0 or go.wait()) and pwrite(*args)
        future = saver.async_save(2, folder.parent / f"{rank}.h5")
        if rank == 0:
            future.result()
        assert saver.finalize(group=dist.group.WORLD) == []
        go.set()
        assert saver.finalize(blocking=True, group=dist.group.WORLD) == [future.result()]


def test_a_failure_on_one_rank_raises_on_all_and_commits_nothing(tmp_path):
    run_ranks(2, fail_on_one_rank, tmp_path / "run")


def die_in_a_save(rank, folder, victim, number):
    distributed.save(weights(1), folder)
    dist.barrier()
    if rank == victim:
        (folder.parent / "victim").write_text(str(os.getpid()))
        os.fsync = lambda fd: os.kill(os.getpid(), number) or time.sleep(60)
    with pytest.raises(h5ckpt.CheckpointError, match="a rank died or timed out"):
        distributed.async_save(weights(2), folder).result()
    (folder.parent / f"raised-{rank}").touch()
    if number == signal.SIGSTOP:
        os.kill(int((folder.parent / "victim").read_text()), signal.SIGKILL)
    os._exit(0)


@pytest.mark.parametrize(
    ("ranks", "victim", "number"), [(3, 0, signal.SIGKILL), (3, 2, signal.SIGKILL), (2, 1, signal.SIGSTOP)]
)
def test_a_rank_that_dies_or_hangs_leaves_the_previous_checkpoint(tmp_path, ranks, victim, number):
    with pytest.raises(AssertionError):  # no rank returns
        run_ranks(ranks, die_in_a_save, tmp_path / "run", victim, number, timeout=8)
    assert {file.name for file in tmp_path.glob("raised-*")} == {f"raised-{r}" for r in range(ranks) if r != victim}
    assert_same(h5ckpt.load(tmp_path / "run"), weights(1))
    distributed.save(weights(3), tmp_path / "run")
    assert len(os.listdir(tmp_path / "run")) == 2


def manage(rank, folder):
    with h5ckpt.CheckpointManager(folder, keep_last=2, sharded=True, handle_preemption=True) as manager:
        assert manager.load_latest() is None and not manager.should_stop()
        for step in (1, 2, 3):
            manager.save(step, {**weights(step), "own": PerRank(step * 10 + rank)})
        assert manager.load_latest()[0] == 3
        dist.barrier()
        if rank == 1:
            signal.raise_signal(signal.SIGUSR1)
            os.truncate(rank_file(folder / "step-3", 0), 20_000)
        assert manager.should_stop()
        with pytest.warns(UserWarning, match="Skipping step 3"):
            step, state = manager.load_latest(into={**weights(), "own": PerRank(0)})
    assert (step, state.pop("own").value) == (2, 20 + rank)
    assert_same(state, weights(2))


def test_the_manager_on_two_ranks(tmp_path):
    run_ranks(2, manage, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["step-2", "step-3"]


def disagree(rank, folder):
    for save in (distributed.save, lambda *args: distributed.async_save(*args).result()):
        with pytest.raises(h5ckpt.CheckpointError, match="rank 0 has no 'x/0'"):
            save({"x": deque([PerRank(1)]) if rank else 1}, folder)
    with pytest.raises(h5ckpt.CheckpointError, match="in different saves"):
        distributed.save({}, folder / str(rank))
    assert not folder.exists()

    def stage(value):
        tensor = torch.full((2,), value)
        return {"a": {"b": tensor}, "shared": tensor} if rank else {"a.b": tensor + 1, "z": tensor, "shared": tensor}

    distributed.save({**stage(5), "own": PerRank(rank)}, folder)
    target = {**stage(0), "own": PerRank(None)}
    assert distributed.load(target, folder) == ([], [])
    assert_same({**target, "own": target["own"].value}, {**stage(5), "own": rank})
    with pytest.raises(h5ckpt.CheckpointError, match="unexpected in the file: 'own'\n"):
        distributed.load(stage(0), folder)
    with pytest.raises(h5ckpt.CheckpointError, match="DCP cannot tell apart"):
        distributed.H5StorageReader(folder)
    distributed.save({"own": PerRank(rank)}, folder)
    dcp.load(target := {"own": PerRank(None)}, storage_reader=distributed.H5StorageReader(folder))
    assert target["own"].value == rank


def test_ranks_that_differ_never_commit_a_mixture(tmp_path):
    run_ranks(2, disagree, tmp_path / "run")
