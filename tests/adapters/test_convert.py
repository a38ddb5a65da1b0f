"""`h5ckpt convert`."""

import fractions
import subprocess
import sys

import torch
from helpers import cli
from torch import nn

import h5ckpt


def test_convert_does_not_write_hdf5_under_a_numpy_name(tmp_path):
    h5ckpt.save({"weight": torch.ones(3)}, tmp_path / "a.h5")
    done = subprocess.run([sys.executable, "-m", "h5ckpt", "convert", "a.h5", "a.npz"], cwd=tmp_path, check=False)
    assert done.returncode != 0 or (tmp_path / "a.npz").read_bytes().startswith(b"PK")


def test_objects_of_unknown_classes_are_named_when_left_behind(tmp_path, capsys):
    torch.save({"w": torch.ones(2), "odd": fractions.Fraction(1, 2)}, tmp_path / "a.pt")
    assert cli("convert", tmp_path / "a.pt", tmp_path / "a.h5") == 0
    assert (
        "'fractions:Fraction', which are not carried over. If you trust it, pass --allow-pickle"
        in capsys.readouterr().err
    )


def test_rename(tmp_path):
    h5ckpt.save({"net": nn.Linear(2, 2).state_dict(prefix="module.")}, tmp_path / "a.h5")
    assert cli("convert", tmp_path / "a.h5", tmp_path / "b.h5", "--root", "net", "--rename", "module.=") == 0
    assert h5ckpt.load_into(nn.Linear(2, 2), tmp_path / "b.h5") == ([], [])
