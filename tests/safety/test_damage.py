import io
import os
import random
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import all_dtypes, assert_same, damage, flip, forge, hdf5_tool, weights

import h5ckpt

Corrupt = h5ckpt.CorruptCheckpointError


@pytest.fixture(params=[None, "zstd"])
def saved(path, request):
    h5ckpt.save(weights(), path, compression=request.param)
    return path


def small_file(compression):
    tree = {"a": torch.arange(1500.0), "b": {"n": torch.tensor(3), "array": np.arange(4)}, "text": "x"}
    file = io.BytesIO()
    h5ckpt.save(tree, file, compression=compression, args=h5ckpt.SaveArgs(chunk_byte_size=2000))
    return tree, file.getvalue()


def is_right_or_refused(data, tree):
    """Tell whether it loaded."""
    try:
        loaded = h5ckpt.load(io.BytesIO(data), "cpu")
    except h5ckpt.CheckpointError:
        return False
    assert_same(loaded, tree)
    return True


@pytest.mark.filterwarnings("ignore:.*structure is damaged")
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_flipped_bit_in_any_byte_gives_the_right_value_or_an_error(compression):
    (tree, data), chance = small_file(compression), random.Random(0)
    outcomes = set()
    for offset in range(len(data)):
        changed = bytearray(data)
        changed[offset] ^= 1 << chance.randrange(8)
        outcomes.add(is_right_or_refused(changed, tree))
    assert outcomes == {True, False}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_any_truncation_is_refused(compression):
    tree, data = small_file(compression)
    for size in (*range(0, len(data), 7), len(data) - 1):
        with pytest.raises(Corrupt):
            h5ckpt.load(io.BytesIO(data[:size]))
    assert is_right_or_refused(data + b"appended", tree)


def test_a_truncated_file_names_what_is_lost_and_can_be_rescued(saved):
    os.truncate(saved, os.path.getsize(saved) - 100_000)
    for call in (h5ckpt.load, h5ckpt.verify):
        with pytest.raises(Corrupt, match="(?s)cut short.*'model/big'.*verify=False"):
            call(saved)
    rescued = h5ckpt.load(saved, verify=False)
    assert_same(rescued["model"]["small"], weights()["model"]["small"])
    with pytest.raises(Corrupt, match="'model/big'"):
        rescued["model"]["big"].sum()


def test_damage_is_named_and_spares_the_rest(saved):
    damage(saved, "model/big", 500)
    damage(saved, "step")
    with pytest.raises(Corrupt, match="ckpt.h5: '(model/big|step)' is damaged.*verify=False"):
        h5ckpt.load(saved, "cpu")
    with pytest.raises(Corrupt) as caught:
        h5ckpt.verify(saved)
    assert [line.split()[0] for line in str(caught.value).splitlines()[1:-1]] == ["'model/big'", "'step'"]
    lazy = h5ckpt.load(saved)
    assert_same([lazy["other"], lazy["model"]["big"][600:]], [weights()["other"], weights()["model"]["big"][600:]])
    with pytest.raises(Corrupt, match="'step'"):
        lazy["step"].item()
    with pytest.raises(Corrupt, match="'model/big'"):
        h5ckpt.save(lazy["model"], saved + "2")
    assert not os.path.exists(saved + "2")


@pytest.mark.parametrize("where", ["signature", "superblock", "dataset header"])
def test_damaged_hdf5_structure_costs_no_data(saved, where):
    with h5py.File(saved) as file:
        offset = {"signature": 1, "superblock": 20, "dataset header": h5py.h5o.get_info(file["other"].id).addr + 20}[
            where
        ]
    flip(saved, offset)
    with pytest.warns(UserWarning, match="structure is damaged"):
        assert_same(h5ckpt.load(saved), weights())
    with pytest.raises(Corrupt, match="cannot be read by HDF5"):
        h5ckpt.verify(saved)


def test_verify_compares_the_hdf5_view_with_the_block_table(path):
    h5ckpt.save({"a": torch.ones(9), "b": torch.zeros(9)}, path)
    with h5py.File(path) as file:
        swapped = file[".h5ckpt/blocks"][()][::-1].tobytes()
    forge(path, table=swapped)
    with pytest.raises(Corrupt, match="'a' is not where the block table says"):
        h5ckpt.verify(path)


@pytest.mark.parametrize("options", [[], ["-f", "GZIP=1"], ["-l", "CHUNK=7x9"], ["-f", "NONE"], ["-a", "512"]], ids=str)
def test_repacked_files_load(saved, mode, options):
    hdf5_tool("h5repack", *options, saved, saved + "2", plugins=True)
    assert_same(h5ckpt.load(saved + "2", mode), weights())
    h5ckpt.verify(saved + "2")


@all_dtypes
def test_repacking_keeps_ties_and_every_dtype(path):
    golden = Path(__file__).parent.parent / "format/golden_files/v1-tensors.h5"
    hdf5_tool("h5repack", "-m", "1", "-f", "SHUF", "-f", "GZIP=1", golden, path)
    loaded = h5ckpt.load(path, "cpu")
    assert_same(loaded, h5ckpt.load(golden, "cpu"))
    assert loaded["tied"].data_ptr() == loaded["weight"].data_ptr()


def test_datasets_that_h5repack_dropped_are_named(path):
    h5ckpt.save(weights(), path, compression="zstd")
    hdf5_tool("h5repack", "-f", "GZIP=1", path, path + "2")
    with pytest.raises(Corrupt, match="'model/big', 'other' is missing.*HDF5_PLUGIN_PATH"):
        h5ckpt.load(path + "2")


def test_added_attributes_and_datasets_do_no_harm(saved, mode):
    with h5py.File(saved, "r+") as file:
        file.attrs["note"], file["other"].attrs["unit"], file["mine"] = "x" * 1000, 3, np.ones(5)
    assert_same(h5ckpt.load(saved, mode), weights())
    h5ckpt.verify(saved)


def edit(file):
    file["a"][3] = 5


def swap(file):
    for old, new in (("a", "t"), ("b", "a"), ("t", "b")):
        file.move(old, new)


def relink(file):
    del file["a"]
    file["a"] = file["b"]


def replace(file):
    del file["a"]
    file["a"] = np.full(9, 7, np.float32)


@pytest.mark.parametrize("change", [edit, swap, relink, replace])
@pytest.mark.parametrize("tied", [False, True])
def test_an_edited_file_never_gives_stale_bytes(path, change, tied):
    ones = torch.ones(9)
    h5ckpt.save({"first": ones if tied else torch.ones(9), "a": ones, "b": torch.zeros(9)}, path)
    with h5py.File(path, "r+") as file:
        change(file)
        now = {name: torch.from_numpy(file[name][()]) for name in ("first", "a", "b")}
    for read in (lambda: h5ckpt.load(path, "cpu"), lambda: h5ckpt.load(path)["a"].sum(), lambda: h5ckpt.verify(path)):
        with pytest.raises(Corrupt, match="(?s)'(a|first)'.*verify=False"):
            read()
    assert_same(h5ckpt.load(path, verify=False), now)


@pytest.mark.parametrize(
    "substitute", [None, np.ones(3, np.float32), np.ones((30, 10), np.int32)], ids=["gone", "shape", "type"]
)
def test_a_deleted_or_retyped_tensor_is_an_error_never_none(saved, mode, substitute):
    with h5py.File(saved, "r+") as file:
        del file["model/small"]
        if substitute is not None:
            file["model/small"] = substitute
    with pytest.raises(Corrupt, match="'model/small'.*verify=False"):
        h5ckpt.load(saved, mode)
    rest = h5ckpt.load(saved, verify=False)
    assert_same(rest["other"], weights()["other"])
    with pytest.raises(Corrupt, match="'model/small'"):
        rest["model"]["small"].sum()
