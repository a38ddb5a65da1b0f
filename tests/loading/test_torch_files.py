import fractions
import io
import os

import pytest
import torch
from helpers import assert_same, flip, weights

import h5ckpt


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def torch_file(path, request):
    torch.save(weights(), path, _use_new_zipfile_serialization=request.param)
    return path


def test_paths_and_file_objects(torch_file, mode):
    with open(torch_file, "rb") as file:
        for source in (torch_file, io.BytesIO(file.read()), file):
            file.seek(0)
            loaded = h5ckpt.load(source, mode)
            assert type(loaded["other"]) is torch.Tensor
            assert_same(loaded, weights())


def test_the_suffix_does_not_matter(torch_file):
    os.rename(torch_file, torch_file + ".safetensors")
    assert_same(h5ckpt.load(torch_file + ".safetensors"), weights())


def test_load_into_inspect_and_verify(torch_file):
    target = weights(1)
    h5ckpt.load_into(target, torch_file)
    assert_same(target, weights())
    assert h5ckpt.inspect(torch_file).tensors["model/big"].shape == (700, 1000)
    h5ckpt.verify(torch_file)


def test_verify_checks_the_zip_checksums(path):
    torch.save(weights(), path)
    flip(path, 1_000_000)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="data/0"):
        h5ckpt.verify(path)


def test_only_weights_unless_the_caller_says_otherwise(path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(fractions.Fraction(1, 3), path)
    with pytest.raises(h5ckpt.CheckpointError, match="ckpt.h5.*allow_pickle=True.*Fraction") as caught:
        h5ckpt.load(path)
    assert caught.value.__cause__ is not None
    assert h5ckpt.load(path, weights_only=False) == h5ckpt.load(path, allow_pickle=True) == fractions.Fraction(1, 3)


def test_a_truncated_file(torch_file):
    os.truncate(torch_file, 100_000)
    with pytest.raises(h5ckpt.CheckpointError, match="ckpt.h5.*torch.save") as caught:
        h5ckpt.load(torch_file)
    assert caught.value.__cause__ is not None


@pytest.mark.filterwarnings("error")
def test_large_files_warn_with_the_way_out(path, tune):
    torch.save(weights(), path)
    h5ckpt.load(path)
    tune(large_file_bytes=1000)
    tune(available_memory=lambda: 2000)
    with pytest.warns(h5ckpt.MemoryWarning, match="mmap=True.*h5ckpt convert") as caught:
        h5ckpt.load(path)
    assert ["available memory" in str(warning.message) for warning in caught] == [False, True]
    assert_same(h5ckpt.load(path, mmap=True), weights())
