"""Places that we give to datasets ourselves, beside those that libhdf5 gives."""

import h5py
import pytest
import torch
from helpers import assert_same, hdf5_tool

import h5ckpt
from h5ckpt._format import layout
from h5ckpt._write import writer


def state():
    tied = torch.arange(5.0)
    return {
        "like the tied": -tied,
        "tied": [tied, tied, tied],
        "step": torch.tensor(7),
        "empty": torch.ones(0, 3),
        "labelled": [torch.ones(3).to(torch.float8_e4m3fn) for _ in range(2)],
        "large": [torch.arange(20_001.0), torch.arange(30_003)],
        "many": {f"é{number}": torch.full((number + 1,), number, dtype=torch.int16) for number in range(40)},
        "long header": torch.arange(2.0).view((2,) + (1,) * 23),
    }


@pytest.fixture
def allocations(intercept):
    """The paths of the datasets that libhdf5 allocates, apart from those of the index."""
    paths = []
    intercept("libhdf5_allocation", lambda _, record: record.nbytes and paths.append(record.path))
    return paths


@pytest.mark.skipif(layout.metadata_checksum() is None, reason="needs libhdf5's checksum")
def test_libhdf5_allocates_no_tensor_and_finds_each(path, allocations):
    h5ckpt.Saver().save(tree := state(), path)
    assert allocations == []
    h5ckpt.verify(path)
    assert_same(h5ckpt.load(path, "cpu"), tree)
    assert "7" in hdf5_tool("h5dump", "-d", "step", path).partition("DATA {")[2]
    with h5py.File(path, "r+") as file:  # new data goes after the size that the superblock gives
        file["added"] = torch.ones(50_000).numpy()
    with h5py.File(path) as file:
        assert file["labelled/1"].attrs["dtype"] == b"float8_e4m3fn"
        assert file["large/1"][()].tolist() == tree["large"][1].tolist()
        assert file["many/é39"][()].tolist() == [39] * 40 and file["tied/2"][()].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (writer, "metadata_checksum", lambda: None),
        (layout, "metadata_checksum", lambda: lambda raw: bytes(4)),
        (layout, "_SUPERBLOCK_START", b"another"),
        (layout, "_HEADER_STARTS", {}),
        (layout, "_CONTIGUOUS", b"another"),
    ],
)
def test_libhdf5_takes_over_if_its_metadata_is_not_as_expected(path, allocations, monkeypatch, module, name, value):
    monkeypatch.setattr(module, name, value)
    h5ckpt.Saver().save(tree := state(), path)
    assert "step" in allocations
    h5ckpt.verify(path)
    assert_same(h5ckpt.load(path, "cpu"), tree)
