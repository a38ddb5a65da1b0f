"""`map_location="mmap"`."""

import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import assert_same, damage, linux, weights

import h5ckpt


def mapped_file(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(address, 16) for address in line.split()[0].split("-"))
        if low <= tensor.data_ptr() < high:
            return os.path.basename(line.split()[-1])


@linux
@pytest.mark.parametrize("save", [h5ckpt.save, torch.save, safetensors.torch.save_file])
def test_tensors_lie_on_the_files_pages_and_writes_stay_private(path, save):
    save(weights()["model"], path)
    loaded = h5ckpt.load(path, "mmap")
    assert type(loaded["big"]) is torch.Tensor and mapped_file(loaded["big"]) == "ckpt.h5"
    loaded["big"][0].zero_()
    assert_same(h5ckpt.load(path, "mmap")["big"], weights()["model"]["big"])
    h5ckpt.save("replaced", path)
    assert_same(loaded["big"][1:], weights()["model"]["big"][1:])


@pytest.mark.parametrize("where", ["plain", "zstd", "memory", "sharded"])
def test_what_cannot_be_mapped_is_read(path, where):
    images = torch.randn(20, 30, 40, 5).contiguous(memory_format=torch.channels_last)
    state = {**weights(), "odd": torch.ones(3, dtype=torch.int8), "after": torch.ones(5).double(), "images": images}
    state["tied"] = state["also"] = torch.nn.Parameter(torch.randn(300, 300))
    file = "memory://mapped.h5" if where == "memory" else path
    (h5ckpt.distributed.save if where == "sharded" else h5ckpt.save)(
        state, file, compression="zstd" if where == "zstd" else None
    )
    loaded = h5ckpt.load(file, "mmap")
    assert_same(loaded, state)
    assert loaded["tied"] is loaded["also"] and loaded["images"].stride() == images.stride()
    assert not loaded["after"].data_ptr() % 8


def test_it_verifies_unless_told_not_to(path):
    h5ckpt.save(weights(), path)
    damage(path, "model/big", 2_000_000)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="'model/big'"):
        h5ckpt.load(path, "mmap")
    assert h5ckpt.load(path, "mmap", verify=False)["model"]["big"].ne(weights()["model"]["big"]).sum() == 1
