"""Files of `torch.save`, as people really have them."""

import argparse
import collections
import os
import pathlib
import pickle
import random
import struct
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from helpers import assert_same, linux, weights, without_paths
from torch import nn

import h5ckpt


@pytest.mark.parametrize("route", ["load", "load_into"])
def test_flipped_tensor_bytes_in_a_torch_save_zip_are_detected(tmp_path, route):
    path, weight = tmp_path / "c.pt", torch.arange(1000.0)
    torch.save({"weight": weight}, path)
    data = bytearray(path.read_bytes())
    data[data.index(weight.numpy().tobytes()) + 2002] ^= 0x40
    path.write_bytes(data)
    assert zipfile.ZipFile(path).testzip() is not None
    with pytest.raises(h5ckpt.CheckpointError):
        if route == "load":
            h5ckpt.load(path, verify=True)["weight"].clone()
        else:
            h5ckpt.load_into({"weight": torch.zeros(1000)}, path, verify=True)


class Policy:
    def __init__(self, level):
        self.level = level


@pytest.mark.filterwarnings("ignore::h5ckpt.PickleWarning")
def test_strict_load_into_restores_an_allow_listed_object_from_a_torch_save_file(tmp_path):
    torch.save({"weight": torch.ones(3), "policy": Policy(7)}, tmp_path / "c.pt")
    target = {"weight": torch.zeros(3), "policy": Policy(0)}
    with torch.serialization.safe_globals([Policy]):
        assert h5ckpt.load(tmp_path / "c.pt")["policy"].level == 7
        try:
            h5ckpt.load_into(target, tmp_path / "c.pt", strict=True)
        except h5ckpt.CheckpointError as error:
            assert "policy" in without_paths(error)
            return
    assert target["policy"].level == 7


def torch_save_with(path, extra, rename=(b"", b"")):
    """Write a training checkpoint that holds `extra`, with one name in its pickle replaced."""
    torch.save({"model": {"w": torch.arange(6.0)}, "epoch": 3, "extra": extra}, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            if name.endswith("data.pkl"):
                assert rename[0] in data
                data = data.replace(*rename)
            archive.writestr(name, data)


def extra_of(path):
    loaded = h5ckpt.load(path)
    assert loaded["epoch"] == 3 and torch.equal(loaded["model"]["w"], torch.arange(6.0))
    return loaded["extra"]


def test_a_torch_save_file_with_a_namespace_loads(tmp_path):
    torch_save_with(tmp_path / "c.pt", argparse.Namespace(lr=0.1, name="run"))
    assert vars(extra_of(tmp_path / "c.pt")) == {"lr": 0.1, "name": "run"}


@pytest.mark.parametrize("value", [np.float64(0.75), np.arange(6).reshape(2, 3)], ids=["scalar", "array"])
def test_a_torch_save_file_with_numpy_1_values_loads(tmp_path, value):
    current = np.ndarray.__reduce__(np.zeros(1))[0].__module__.partition(".multiarray")[0].encode()
    torch_save_with(tmp_path / "c.pt", value, (current, b"numpy.core"))
    assert np.array_equal(extra_of(tmp_path / "c.pt"), value)


def test_a_torch_save_file_with_a_windows_path_loads(tmp_path):
    torch_save_with(tmp_path / "c.pt", pathlib.PureWindowsPath("C:/runs/a"), (b"PureWindowsPath", b"WindowsPath"))
    assert str(extra_of(tmp_path / "c.pt")).replace("\\", "/") == "C:/runs/a"


@pytest.mark.filterwarnings("ignore::h5ckpt.PickleWarning")
def test_an_unknown_class_in_a_torch_save_file_becomes_a_placeholder_without_an_import(tmp_path, monkeypatch):
    (tmp_path / "their_code.py").write_text("class Policy: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    torch_save_with(tmp_path / "c.pt", Policy(1), (f"c{__name__}\nPolicy".encode(), b"ctheir_code\nPolicy"))
    extra = extra_of(tmp_path / "c.pt")
    assert "their_code" not in sys.modules
    with pytest.raises(h5ckpt.UnsupportedTypeError):
        _ = extra.level


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes as Python 2's `str`."""

    def save_string(self, value):
        data = value.replace("numpy._core", "numpy.core").encode() if isinstance(value, str) else value
        short = len(data) < 256
        self.write((b"U" + bytes([len(data)]) if short else b"T" + struct.pack("<i", len(data))) + data)

    dispatch = types.MappingProxyType({**pickle._Pickler.dispatch, str: save_string, bytes: save_string})


def test_a_torch_save_file_from_python_2_loads(tmp_path):
    module = types.SimpleNamespace(__name__="pickle", Pickler=Python2Pickler, dump=pickle.dump)
    state = {"model": {"w": torch.arange(6.0)}, "epoch": 3, "extra": "notes " * 50}
    torch.save(state, tmp_path / "c.pt", pickle_module=module, _use_new_zipfile_serialization=False)
    assert torch.load(tmp_path / "c.pt", weights_only=False)["extra"] == state["extra"]
    assert extra_of(tmp_path / "c.pt") == state["extra"]


def everything():
    base = torch.arange(24.0).view(2, 3, 4)
    tensors = [base, base[1].t(), base.bfloat16(), nn.Parameter(base + 1), base.to_sparse(), torch.ones(1).expand(5)]
    numpy = [np.float32(2), np.arange(6).reshape(2, 3).T, np.array(["ab"]), np.random.RandomState(1).get_state()]
    plain = [b"\xff", 2**70, {1, 2}, 1j, collections.Counter("aab"), pathlib.PurePosixPath("/a"), random.getstate()]
    return {
        "tensors": tensors,
        "numpy": numpy,
        "plain": plain,
        "torch": [torch.int8, torch.Size([1]), torch.device("cpu")],
    }


@pytest.mark.filterwarnings("error::h5ckpt.PickleWarning")
@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_harmless_values_come_back_from_every_kind_of_file(path, protocol, zipped):
    torch.save(saved := everything(), path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    loaded = h5ckpt.load(path)
    assert_same(loaded, saved)
    assert type(loaded["tensors"][0]) is torch.Tensor


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def test_no_route_runs_code_unless_asked(tmp_path):
    file, marker = tmp_path / "a.pt", tmp_path / "ran"
    torch.save({"w": torch.ones(2), "traps": [Trap(str(marker)), Trap(str(marker))]}, file)
    with pytest.warns(h5ckpt.PickleWarning) as caught:
        assert h5ckpt.load(file)["w"].sum() == 2
    assert len(caught) == 1
    h5ckpt.inspect(file), h5ckpt.verify(file), h5ckpt.load_into(torch.zeros(2), file, key="w")
    with pytest.raises(h5ckpt.CheckpointError, match="weights_only=False"):
        h5ckpt.load(file, weights_only=True)
    assert not marker.exists()
    torch.save(Trap(str(marker)), file)
    h5ckpt.load(file, weights_only=False)
    assert marker.exists()


def test_a_file_saved_without_crcs_loads(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(2)}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    h5ckpt.verify(path)
    assert h5ckpt.load(path)["w"].sum() == 2


@linux
def test_only_what_is_needed_is_read(path, watch_reads):
    torch.save(weights(), path)
    counts = watch_reads()
    assert h5ckpt.inspect(path).tensors["model/big"].shape == (700, 1000)
    h5ckpt.load_into(target := torch.zeros(100, 300).bfloat16(), path, key="other")
    assert_same(target, weights()["other"])
    assert sum(counts) < 300_000


@pytest.mark.parametrize("kind", ["deep", "doubling"])
def test_a_costly_pickle_is_refused_quickly(path, kind):
    torch.save(None, path, _use_new_zipfile_serialization=False)
    body = b"]" * 100_000 + b"a" * 99_999 if kind == "deep" else b"K\x01" + b"q\x00h\x00\x86" * 100
    pathlib.Path(path).write_bytes(pathlib.Path(path).read_bytes().replace(b"\x80\x02N.", b"\x80\x02" + body + b"."))
    with pytest.raises(h5ckpt.CheckpointError, match="is refused|deep"):
        h5ckpt.inspect(path)
