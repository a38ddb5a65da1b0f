"""Folders that stock DCP wrote on several ranks."""

import os

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_same, assert_same_tensors, cli, flip, run_ranks
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import h5ckpt


def whole(seed=0):
    torch.manual_seed(seed)
    model = {"rows": torch.randn(301, 70), "columns": torch.randn(40, 9).bfloat16(), "same": torch.arange(5) + seed}
    return {"model": model, "groups": [{"lr": 0.1 + seed, "betas": (0.9, 0.99)}], "step": seed}


def sharded(seed):
    state, mesh = whole(seed), init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for name, axis in (("rows", 0), ("columns", 1)):
        state["model"][name] = distribute_tensor(state["model"][name], mesh, [Shard(axis)])
    return state


def save_with_stock(rank, folder):
    dcp.save(sharded(0), checkpoint_id=folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_ranks(3, save_with_stock, folder := tmp_path_factory.mktemp("dcp"))
    return folder


def test_one_process_gets_whole_tensors(folder, mode):
    loaded = h5ckpt.load(folder, mode)
    assert_same_tensors(loaded["model"], whole()["model"])
    assert (loaded["groups"], loaded["step"]) == (whole()["groups"], 0)
    h5ckpt.verify(folder)


def load_sharded(rank, folder):
    h5ckpt.distributed.load(target := sharded(1), folder)
    assert_same([target["model"]["columns"].full_tensor(), target["step"]], [whole()["model"]["columns"], 0])


def test_other_ranks_take_their_shards(folder):
    run_ranks(2, load_sharded, folder)


def test_convert_migrates_and_exports(folder, tmp_path):
    assert cli("convert", folder, tmp_path / "a.h5") == cli("diff", folder, tmp_path / "a.h5") == 0
    assert cli("convert", folder, tmp_path / "a.safetensors", "--root", "model") == 0
    assert_same_tensors(safetensors.torch.load_file(tmp_path / "a.safetensors"), whole()["model"])


def test_damage_and_missing_files_are_named(folder, tmp_path):
    for file in folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    file = tmp_path / "__1_0.distcp"
    flip(file, file.read_bytes().index(whole()["model"]["rows"][150].numpy().tobytes()))
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="checksum"):
        h5ckpt.load(tmp_path, "cpu")
    os.remove(file)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="lacks '__1_0.distcp'"):
        h5ckpt.load(tmp_path)
