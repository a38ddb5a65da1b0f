"""Torch-compatible files as files: who gets one, what else opens it, and how damage to it is found."""

import gc
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import golden
import h5py
import numpy as np
import psutil
import pytest
import torch
from helpers import (
    MB,
    assert_same,
    cli,
    damage,
    data_offset,
    flip,
    hdf5_tool,
    in_process,
    linux,
    peak_growth,
    read_spec,
    weights,
)

import h5ckpt
import h5ckpt.distributed
from h5ckpt._format.spec import find_seal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def is_zip(path):
    return path.read_bytes()[:2] == b"PK"


@pytest.mark.parametrize(
    ("name", "wanted", "expected"),
    [
        *((f"a{suffix}", None, True) for suffix in (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".PT")),
        *((name, None, True) for name in ("a", "a.tar", "a.pkl", "a.th", "a.pt.tmp", "h5.d/a-0.25")),
        *((name, None, False) for name in ("a.h5", "a.HDF5", "a.pt.h5", "a.h5.tmp")),
        ("a.h5", True, True),
        ("a.pt", False, False),
    ],
)
def test_the_suffix_decides_unless_the_caller_does(tmp_path, name, wanted, expected):
    h5ckpt.save(torch.ones(2), tmp_path / name, torch_compatible=wanted)
    assert is_zip(tmp_path / name) == expected == ("torch" in read_spec(tmp_path / name))


@pytest.mark.parametrize("obstacle", ["compression", "args", "base"])
def test_what_an_archive_cannot_hold_is_refused_or_stays_plain(path, obstacle):
    h5ckpt.save(weights(), base := path.with_name("base.pt"))
    values = {"compression": "zstd", "args": {"other": h5ckpt.SaveArgs(compression="zstd")}, "base": base}
    options = {obstacle: values[obstacle]}
    with pytest.raises(ValueError, match="run.pt cannot be torch-compatible.*Leave out"):
        h5ckpt.save(weights(), path, torch_compatible=True, **options)
    assert not path.exists()
    with pytest.raises(ValueError, match="run.pt cannot be torch-compatible.*or pass torch_compatible=False"):
        h5ckpt.save(weights(), path, **options)
    assert not path.exists()
    for file, wanted in ((path, False), (path.with_suffix(""), None)):
        result = h5ckpt.save(weights(), file, torch_compatible=wanted, **options)
        assert not is_zip(file) and (result.reused_bytes > 2 * MB) == (obstacle == "base")
        assert_same(h5ckpt.load(file), weights())


def test_saves_of_many_files_refuse_it(tmp_path):
    for call in (
        lambda: h5ckpt.distributed.save(weights(), tmp_path / "a", torch_compatible=True),
        lambda: h5ckpt.distributed.H5StorageWriter(tmp_path / "a", torch_compatible=True),
        lambda: h5ckpt.CheckpointManager(tmp_path, incremental=True, torch_compatible=True).save(1, weights()),
    ):
        with pytest.raises(ValueError, match="cannot be torch-compatible"):
            call()
    with pytest.raises(TypeError, match="torch_compatible must be"):
        h5ckpt.save(1, tmp_path / "a", torch_compatible="no")


def test_it_is_still_an_h5ckpt_file(path):
    h5ckpt.save(weights(), path, metadata={"note": 1})
    for mode in (None, "cache", "cpu", "mmap"):
        loaded = h5ckpt.load(path, mode)
        assert_same(loaded, weights())
        assert (type(loaded["other"]) is torch.Tensor) == (mode in ("cpu", "mmap"))
    info = h5ckpt.inspect(path)
    assert (info.format, info.metadata, len(info.tensors)) == ("h5ckpt", {"note": 1}, 4)
    h5ckpt.load_into(target := weights(1), path)
    assert_same(target, weights())


def test_zip_and_hdf5_programs_open_it(path):
    state = {**weights(), "large": torch.ones(2 * MB + 1)}
    h5ckpt.save(state, path)
    assert path.stat().st_size < sum(info.nbytes for info in h5ckpt.inspect(path).tensors.values()) + 24_000
    assert data_offset(path, "large") % 4096 == 0
    assert zipfile.ZipFile(path).testzip() is None
    assert "/model/big" in hdf5_tool("h5ls", "-r", path)
    hdf5_tool("h5dump", "-g", "/.h5ckpt", path)
    with h5py.File(path, "r+") as file:
        assert (file["model/big"][()] == state["model"]["big"].numpy()).all()
    h5ckpt.verify(path)
    assert_same(torch.load(path), state)


@pytest.mark.parametrize("writer", ["direct", "buffered"])
@pytest.mark.filterwarnings("ignore:.*no direct I/O")
def test_every_route_writes_the_same_bytes(path, writer):
    state = {**weights(), "array": np.arange(300_000)}
    h5ckpt.save(state, expected := io.BytesIO(), torch_compatible=True)
    for worker in ("thread", "process"):
        with h5ckpt.Saver(writer=writer, worker=worker, io_buffer_bytes=MB, max_staging_bytes=3 * MB) as saver:
            saver.async_save(state, path)
        assert path.read_bytes() == expected.getvalue()
    reading, writing = os.pipe()
    with open(reading, "rb") as received, ThreadPoolExecutor(1) as pool:
        piped = pool.submit(received.read)
        with open(writing, "wb") as pipe:
            h5ckpt.save(state, pipe, torch_compatible=True)
        assert piped.result() == expected.getvalue()
    assert zipfile.ZipFile(expected).testzip() is None


def test_an_array_that_changes_between_its_two_copies_fails_the_save(path, intercept):
    array = np.zeros(10_000)
    intercept("array_read", after=lambda *_: array.put(0, array[0] + 1))
    with pytest.raises(h5ckpt.CheckpointError, match="'array' changed while it was being written"):
        h5ckpt.save({"array": array}, path)
    assert not path.exists()


def test_damage_to_a_tensor_is_found_as_in_any_file(path):
    h5ckpt.save(weights(), path)
    damage(path, "model/big", 100)
    for call in (lambda: h5ckpt.load(path, "cpu"), lambda: h5ckpt.verify(path)):
        with pytest.raises(h5ckpt.CorruptCheckpointError, match="'model/big' is damaged"):
            call()


def test_verify_finds_any_change_to_what_torch_reads(path):
    state = {"w": torch.arange(5.0), "epoch": 3, "array": np.arange(2), "empty": torch.ones(0)}
    h5ckpt.save(state, path)
    raw, data = path.read_bytes(), data_offset(path, "w")
    tail = data_offset(path, ".h5ckpt/zip/tail")
    places = [*range(0, 200, 7), *range(data - 70, data, 5), *range(data + 20, data + 44, 3)]
    for offset in [*places, *(at for at in range(tail, len(raw), 5) if raw[at])]:
        flip(path, offset)
        with pytest.raises(h5ckpt.CorruptCheckpointError, match="torch.load may fail on it"):
            h5ckpt.verify(path)
        assert_same(h5ckpt.load(path, "cpu"), state)
        flip(path, offset)


def test_verify_finds_a_sound_archive_of_other_values(path):
    for epoch, file in ((3, path), (4, other := path.with_name("other.pt"))):
        h5ckpt.save({"w": torch.ones(3), "epoch": epoch}, file)
    tail = data_offset(path, ".h5ckpt/zip/tail")
    path.write_bytes(path.read_bytes()[:tail] + other.read_bytes()[tail:])
    assert (h5ckpt.load(path)["epoch"], torch.load(path)["epoch"], zipfile.ZipFile(path).testzip()) == (3, 4, None)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="its pickle has another value for 'epoch'"):
        h5ckpt.verify(path)
    assert cli("convert", path, path, "--force") == 0
    h5ckpt.verify(path)
    assert torch.load(path)["epoch"] == 3


def test_a_file_that_hdf5_programs_changed_still_loads_but_does_not_verify(path):
    h5ckpt.save(weights(), path)
    hdf5_tool("h5repack", path, repacked := path.with_name("repacked.pt"))
    with h5py.File(path, "r+") as file:
        file["note"] = np.arange(100_000)
    for changed in (path, repacked):
        assert_same(h5ckpt.load(changed), weights())
        with pytest.raises(h5ckpt.CorruptCheckpointError, match="structure was changed, so torch.load may fail"):
            h5ckpt.verify(changed)


def test_a_cut_file_is_named_and_can_be_rescued(path):
    h5ckpt.save(weights(), path)
    os.truncate(path, MB)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="cut short.*loses 'model/big'"):
        h5ckpt.load(path)
    assert_same(h5ckpt.load(path, verify=False)["other"], weights()["other"])


def test_a_file_of_torchs_own_that_holds_one_of_ours_is_torchs(path):
    h5ckpt.save(1, inner := io.BytesIO())
    state = {"packed": torch.frombuffer(bytearray(inner.getvalue()), dtype=torch.uint8)}
    torch.save(state, path)
    assert find_seal(path.read_bytes()) is not None
    assert_same(h5ckpt.load(path), state)


def test_they_serve_as_the_shards_of_a_model(tmp_path):
    shards = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    for key, name in shards.items():
        h5ckpt.save({key: torch.arange(3)}, tmp_path / name, metadata=key)
    (tmp_path / "pytorch_model.bin.index.json").write_text(str({"weight_map": shards}).replace("'", '"'))
    assert_same(h5ckpt.load(tmp_path), {"a": torch.arange(3), "b": torch.arange(3)})


@pytest.mark.filterwarnings("ignore:.*Sparse")
@pytest.mark.parametrize("name", ["v1-torch.pt", "v1-views.pt"])
def test_torch_opens_the_golden_files(name):
    assert_same(torch.load(golden.FOLDER / name, weights_only=False), golden.FILES[name][0]())


def convert_growth(source, destination):
    assert cli("convert", golden.FOLDER / "v1-run/step-3.h5", destination) == 0  # so that all is imported
    return peak_growth(lambda: cli("convert", source, destination, "--force"))


@linux
@pytest.mark.parametrize("extra", ["array", "class"])
def test_convert_streams(path, extra):
    extra = np.full(10 * MB, 7) if extra == "array" else torch.__version__
    state = {"w": [torch.full((10 * MB,), float(number)) for number in range(4)], "extra": extra}
    h5ckpt.save(state, source := path.with_suffix(".h5"), fsync=False, metadata=7)
    assert in_process(convert_growth, source, path) < 70 * MB
    assert_same(torch.load(path, weights_only=False), state)
    assert h5ckpt.inspect(path).metadata == 7


@pytest.mark.slow
def test_past_four_gibibytes(path):
    large = torch.arange(251, dtype=torch.uint8).expand((9 << 29) // 251, 251)
    h5ckpt.save({"large": large, "after": torch.arange(3 * MB)}, path, fsync=False)
    h5ckpt.verify(path)
    assert zipfile.ZipFile(path).testzip() is None
    for mmap in (True, False):
        loaded = torch.load(path, mmap=mmap)
        assert torch.equal(loaded["large"], large) and torch.equal(loaded["after"], torch.arange(3 * MB))
        del loaded


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_past_65535_tensors(path):
    h5ckpt.save([torch.tensor([number]) for number in range(70_000)], path)
    h5ckpt.verify(path)
    assert len(zipfile.ZipFile(path).namelist()) == 70_003
    for mmap in (True, False):
        assert torch.equal(torch.cat(torch.load(path, mmap=mmap)), torch.arange(70_000))


def growth_without_the_collector(path):
    gc.disable()
    state, used = {"w": torch.ones(10 * MB)}, []
    for _ in range(12):
        h5ckpt.save(state, path, fsync=False)
        used.append(psutil.Process().memory_info().rss)
    return used[-1] - used[1]


def test_saves_leave_no_buffers_to_the_garbage_collector(path):
    """Large training jobs turn it off."""
    assert in_process(growth_without_the_collector, path) < 80 * MB
