import gc
import logging
import os

import psutil
import pytest
import torch
from helpers import assert_same, damage, forge, in_process, read_spec, weights

import h5ckpt


@pytest.fixture
def saved(path):
    h5ckpt.save(weights(), path, metadata={"run": 1})
    return path


@pytest.fixture
def from_gpu(saved):
    spec = read_spec(saved)
    for entry in spec["datasets"]:
        entry["device"] = "cuda:77"
    forge(saved, spec)
    return saved


def is_open(path):
    return any(file.path == os.path.realpath(path) for file in psutil.Process().open_files())


@pytest.mark.parametrize("where", ["cpu", torch.device("cpu"), {"cuda:77": "cpu"}, lambda storage, location: storage])
def test_eager_loads_give_plain_tensors_and_close_the_file(from_gpu, where):
    loaded = h5ckpt.load(from_gpu, where)
    assert type(loaded["other"]) is torch.Tensor and not is_open(from_gpu)
    assert_same(loaded, weights())


def test_a_callable_sees_each_storage_and_its_saved_device(from_gpu, tmp_path):
    seen = []
    h5ckpt.load(from_gpu, lambda storage, location: seen.append((storage.nbytes(), location)) or storage)
    assert seen == [(nbytes, "cuda:77") for nbytes in (2_800_000, 1200, 60_000, 4)]
    h5ckpt.save(weights(), tmp_path / "cpu.h5")
    assert_same(h5ckpt.load(tmp_path / "cpu.h5", lambda storage, location: None), weights())


@pytest.mark.parametrize("where", [{}, "cuda:77", lambda storage, location: None])
def test_a_device_that_is_not_here(from_gpu, where):
    with pytest.raises(h5ckpt.CheckpointError, match="'model/big' cannot be put on device cuda:77.*'cpu'"):
        h5ckpt.load(from_gpu, where)
    assert not is_open(from_gpu)


def test_meta_and_inspect_read_no_tensor_data(saved):
    for name in ("model/big", "step"):
        damage(saved, name)
    loaded = h5ckpt.load(saved, "meta")
    assert loaded["model"]["big"].is_meta and loaded["step"].is_meta and loaded["epoch"] == 0
    info = h5ckpt.inspect(saved)
    assert (info.format, info.version, info.metadata, info.nbytes) == ("h5ckpt", 1, {"run": 1}, os.path.getsize(saved))
    assert list(info.tensors) == ["model/big", "model/small", "other", "step"]
    other = info.tensors["other"]
    assert (other.shape, other.dtype, other.nbytes, other.device) == ((100, 300), torch.bfloat16, 60_000, "cpu")
    assert info.tree["other"] is other and info.tree["epoch"] == 0


def test_the_last_lazy_tensor_closes_the_file_without_a_collection(saved):
    gc.disable()
    try:
        tensor = h5ckpt.load(saved)["other"]
        assert is_open(saved)
        del tensor
        assert not is_open(saved)
    finally:
        gc.enable()


def test_keywords(saved):
    assert_same(h5ckpt.load(saved, weights_only=True, mmap=True, encoding="latin1"), weights())
    with pytest.raises(TypeError, match="'map_loaction'"):
        h5ckpt.load(saved, map_loaction="cpu")
    with pytest.raises(ValueError, match="None, 'cache', 'mmap', a device"):
        h5ckpt.load(saved, "cached")


@pytest.mark.parametrize("call", [h5ckpt.load, h5ckpt.inspect, h5ckpt.verify, lambda path: h5ckpt.load_into({}, path)])
def test_a_missing_file(path, call):
    with pytest.raises(FileNotFoundError, match="ckpt.h5"):
        call(path)


def test_debug_logging(saved, caplog):
    with caplog.at_level(logging.DEBUG, "h5ckpt"):
        h5ckpt.load(saved)
    assert all(words in caplog.text for words in ("h5ckpt format", "memory before", "memory after"))


def test_without_checksums_an_overwrite_in_place_is_still_noticed(path):
    h5ckpt.save(weights(), path, checksum=False)
    os.utime(path, (0, 0))
    lazy = h5ckpt.load(path)["other"]
    damage(path, "other")
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="overwritten.*'other'"):
        lazy.sum()


def total(tensor):
    return type(tensor), float(tensor.sum())


def test_a_lazy_tensor_reaches_a_spawned_process_as_a_plain_one(saved):
    assert in_process(total, h5ckpt.load(saved)["model"]["small"]) == total(weights()["model"]["small"])


def test_a_spawned_data_loader(saved):
    data = torch.utils.data.TensorDataset(h5ckpt.load(saved)["other"])
    loader = torch.utils.data.DataLoader(data, 50, num_workers=1, multiprocessing_context="spawn")
    assert_same(torch.cat([batch for (batch,) in loader]), weights()["other"])


def test_copy_reaches_any_destination(saved):
    lazy, expected = h5ckpt.load(saved)["model"]["big"], weights()["model"]["big"]
    for target in (torch.empty(1000, 700).t(), torch.empty(700, 1000).double(), torch.empty(2, 700, 1000)):
        assert_same(target.copy_(lazy), torch.empty_like(target).copy_(expected))
    assert_same(torch.empty(300, 1000).copy_(lazy[333:633]), expected[333:633])


def test_lazy_views_check_their_bounds(saved):
    with pytest.raises(RuntimeError, match="out of bounds"):
        h5ckpt.load(saved)["other"].as_strided((40_000,), (1,))


def test_c_code_that_takes_the_pointer_raises_instead_of_crashing(saved):
    with pytest.raises(RuntimeError):
        torch.utils.dlpack.to_dlpack(h5ckpt.load(saved)["other"])
