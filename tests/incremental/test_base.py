"""`save(..., base=)`."""

import io
import json
import os
import shutil

import h5py
import numpy as np
import pytest
import torch
from helpers import assert_same, cli, damage, forge, hdf5_tool, linux, read_spec, weights

import h5ckpt

FROZEN = h5ckpt.SaveArgs(frozen=True)


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return h5ckpt.save(weights(), "base.h5").file


def tuned():
    state = weights()
    state["model"]["small"] += 1
    return {"renamed": state["model"]["big"], "tied": state["model"]["big"], **state}


@pytest.mark.parametrize("worker", ["blocking", "thread", "process"])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_only_what_changed_is_written(mode, worker, compression):
    with h5ckpt.Saver(worker=worker.replace("blocking", "thread")) as saver:
        call = (
            saver.save if worker == "blocking" else lambda *args, **options: saver.async_save(*args, **options).result()
        )
        result = call(tuned(), "new.h5", base="base.h5", compression=compression)
    assert result.reused_bytes == 2_860_004 and result.nbytes < 20_000
    assert_same(h5ckpt.load("new.h5", mode), tuned())
    h5ckpt.verify("new.h5")


def test_every_route_reads_it(capsys):
    h5ckpt.save(tuned(), "new.h5", base="base.h5")
    target = {**weights(1), "renamed": torch.zeros(700, 1000), "tied": torch.zeros(700, 1000)}
    h5ckpt.load_into(target, "new.h5")
    assert_same({key: target[key] for key in tuned()}, tuned())
    assert_same(h5ckpt.load("new.h5", "mmap"), tuned())
    assert np.array_equal(h5ckpt.numpy.load("new.h5", key="tied"), tuned()["tied"])
    assert h5ckpt.inspect("new.h5").tensors["renamed"].shape == (700, 1000)
    assert cli("convert", "new.h5", "whole.h5") == cli("diff", "new.h5", "whole.h5") == cli("ls", "new.h5") == 0
    assert "base: base.h5, for 2.9 MB" in capsys.readouterr().out
    assert cli("convert", "whole.h5", "again.h5", "--base", "base.h5") == 0 and os.path.getsize("again.h5") < 20_000
    os.remove("base.h5")
    assert_same(h5ckpt.load("whole.h5"), tuned())


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_hdf5_tools_show_true_values_from_anywhere(tmp_path, monkeypatch, compression):
    state = {"50%": torch.arange(5000.0), "half": torch.arange(4.0).bfloat16(), "scalar": torch.tensor(7)}
    h5ckpt.save(state, "100%.h5", compression=compression)
    h5ckpt.save({"moved": state}, "new.h5", base="100%.h5")
    monkeypatch.chdir("/")
    assert "/moved/50%25" in hdf5_tool("h5ls", "-r", tmp_path / "new.h5")
    dumped = hdf5_tool("h5dump", "-g", "moved", tmp_path / "new.h5", plugins=True)
    assert "4998, 4999" in dumped and "(0): 0, 1, 2, 3\n" in dumped and "(0): 7\n" in dumped


def test_a_change_of_one_bit_anywhere_is_saved():
    state = weights()
    state["model"]["big"].data.view(torch.int32)[-1, -1] ^= 1
    assert h5ckpt.save(state, "new.h5", base="base.h5").reused_bytes == 61_204
    assert_same(h5ckpt.load("new.h5"), state)


def test_the_base_may_have_other_blocks_and_a_base_of_its_own():
    h5ckpt.save(weights(), "base.h5", args=h5ckpt.SaveArgs(chunk_byte_size=10_000))
    h5ckpt.save(tuned(), "second.h5", base="base.h5")
    assert h5ckpt.save(weights(), "third.h5", base="second.h5").reused_bytes == 2_861_204
    os.remove("second.h5")
    assert_same(h5ckpt.load("third.h5"), weights())


@linux
def test_editing_reads_none_of_the_other_tensors(watch_reads):
    tree = h5ckpt.load("base.h5")
    tree["backbone"], tree["other"] = tree.pop("model"), torch.ones(3)
    counts = watch_reads()
    assert h5ckpt.save(tree, "new.h5", base="base.h5").nbytes < 20_000 and sum(counts) < 50_000
    assert_same(h5ckpt.load("new.h5")["backbone"], weights()["model"])


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    "harm",
    [
        os.remove,
        lambda file: os.replace(h5ckpt.save(weights(1), "other.h5").file, file),
        lambda file: os.truncate(file, 99),
        lambda file: torch.save(1, file),
    ],
    ids=["missing", "replaced", "cut short", "foreign"],
)
def test_a_base_that_is_not_the_same_gives_an_error_and_never_a_value(harm, verify, mode):
    h5ckpt.save(tuned(), "new.h5", base="base.h5")
    harm("base.h5")
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="in the base .*base.h5"):
        h5ckpt.load("new.h5", mode, verify=verify)["tied"].clone()
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="'renamed' is kept in the base"):
        h5ckpt.verify("new.h5")
    assert_same(h5ckpt.load("new.h5", verify=False)["model"]["small"], tuned()["model"]["small"])


def test_damage_in_the_base_is_named_and_is_not_referred_to_again():
    h5ckpt.save(tuned(), "new.h5", base="base.h5")
    damage("base.h5", "model/big", 2_000_000)
    with pytest.raises(
        h5ckpt.CorruptCheckpointError, match="'renamed' is kept in the base .*base.h5, where it is damaged"
    ):
        h5ckpt.load("new.h5", "cpu")
    with pytest.warns(UserWarning, match="'base.h5' is missing or damaged"):
        assert h5ckpt.save(tuned(), "new.h5", base="base.h5").reused_bytes == 60_004
    assert_same(h5ckpt.load("new.h5", "cpu"), tuned())


def test_lazy_tensors_outlive_the_base_and_a_folder_can_move(tmp_path):
    os.mkdir("run")
    shutil.move("base.h5", "run")
    h5ckpt.save(tuned(), "run/new.h5", base="run/base.h5")
    os.rename("run", "moved")
    os.symlink("moved/new.h5", "latest.h5")
    lazy = h5ckpt.load("latest.h5")
    shutil.rmtree("moved")
    assert_same(lazy, tuned())


def test_a_save_waits_for_its_base_and_refuses_one_that_went_meanwhile(slow_disk, monkeypatch):
    with h5ckpt.Saver() as first, h5ckpt.Saver() as second:
        first.async_save(weights(4), "pending.h5")
        saving = second.async_save(weights(4), "new.h5", base="pending.h5")
        slow_disk.release()
        assert saving.result().reused_bytes == 2_861_204
    monkeypatch.setattr(os, "fsync", lambda fd: os.remove("pending.h5"))
    with pytest.raises(h5ckpt.CheckpointError, match="was removed or replaced meanwhile"):
        h5ckpt.save(weights(4), "late.h5", base="pending.h5")
    assert not os.path.exists("late.h5")


def test_wrong_bases():
    h5ckpt.save(weights(), "unchecked.h5", checksum=False)
    h5ckpt.save(weights(), "second.h5", base="base.h5")
    h5ckpt.distributed.save(weights(), "folder")
    torch.save(weights(), "torch.pt")
    os.symlink("base.h5", "link.h5")
    before = sorted(os.listdir())
    for file, base, words in [
        ("base.h5", "base.h5", "its own base"),
        ("link.h5", "base.h5", "its own base"),
        ("base.h5", "second.h5", "keeps tensors in that very file"),
        ("new.h5", "unchecked.h5", "has no checksums"),
        ("folder/new.h5", "base.h5", "in the same folder"),
        ("new.h5", "torch.pt", "cannot be its base"),
        ("new.h5", "folder", "cannot be its base"),
        ("new.h5", "nothing.h5", "its base is missing"),
        (io.BytesIO(), "base.h5", "must be paths"),
    ]:
        with pytest.raises((h5ckpt.CheckpointError, FileNotFoundError, TypeError), match=words):
            h5ckpt.save(weights(1), file, base=base)
    with pytest.raises(ValueError, match="checksum=False"):
        h5ckpt.save(1, "new.h5", base="base.h5", checksum=False)
    with open("second.h5", "rb") as opened, pytest.raises(h5ckpt.CheckpointError, match="Pass its path"):
        h5ckpt.load(opened)
    assert sorted(os.listdir()) == before
    assert_same(h5ckpt.load("second.h5"), weights())


@pytest.mark.parametrize("name", ["../base.h5", "/base.h5", "a/../../base.h5", "..", "file::base.h5", "C:base.h5"])
def test_a_file_cannot_lead_out_of_its_folder(name):
    h5ckpt.save(weights(), "new.h5", base="base.h5")
    os.renames("new.h5", "inner/new.h5")
    forge("inner/new.h5", json.dumps(read_spec("inner/new.h5")).replace("base.h5", name).encode())
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="outside its folder"):
        h5ckpt.load("inner/new.h5")


def test_equal_tensors_stay_apart_and_cannot_multiply_without_limit():
    h5ckpt.save(torch.ones(50_000), "ones.h5")
    assert h5ckpt.save([torch.ones(50_000) for _ in range(70)], "new.h5", base="ones.h5").reused_bytes == 64 * 200_000
    for map_location in (None, "cpu", "mmap"):
        loaded = h5ckpt.load("new.h5", map_location)
        loaded[0].zero_()
        assert loaded[1].sum() == 50_000


def test_a_reference_that_was_edited_away_is_noticed():
    h5ckpt.save(tuned(), "new.h5", base="base.h5")
    with h5py.File("new.h5", "r+") as file:
        file.attrs["note"] = "harmless"
    assert_same(h5ckpt.load("new.h5", "cpu"), tuned())
    with h5py.File("new.h5", "r+") as file:
        del file["step"]
        file["step"] = np.float32(9)
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="'step'"):
        h5ckpt.load("new.h5", "cpu")


@pytest.mark.parametrize("worker", ["thread", "process"])
def test_a_frozen_tensor_is_saved_however_it_has_changed(worker):
    state = {"w": torch.ones(5000)}
    with h5ckpt.Saver(worker=worker) as saver:

        def saved():
            saver.async_save(state, "new.h5", base="ones.h5", args=FROZEN).result()
            return h5ckpt.load("new.h5")["w"][0].item()

        h5ckpt.save(state, "ones.h5")
        assert saved() == 1
        state["w"].data.fill_(2)
        assert saved() == 2
        state["w"].add_(1)
        assert saved() == saved() == 3
        state["w"] = torch.full((5000,), 4.0)
        assert saved() == 4
        h5ckpt.load_into(state, "ones.h5")
        assert saved() == 1


@pytest.mark.parametrize("route", ["save", "convert", "copy"])
def test_a_base_is_not_replaced_while_another_file_needs_it(route, capsys):
    h5ckpt.save(tuned(), "new.h5", base="base.h5")
    os.rename("new.h5", "best.h5")
    h5ckpt.save(weights(1), "other.h5")
    if route == "save":
        with pytest.raises(h5ckpt.CheckpointError, match="'best.h5' keeps tensors in it"):
            h5ckpt.save(weights(1), "base.h5")
    else:
        assert cli(route, "other.h5", "base.h5", "--force") == 2 and "'best.h5' keeps" in capsys.readouterr().err
    assert cli("convert", "base.h5", "base.h5", "--force", "--compression", "zstd") == 0  # it still holds all that
    assert_same(h5ckpt.load("best.h5"), tuned())
    assert cli("convert", "best.h5", "best.h5", "--force") == 0
    h5ckpt.save(weights(1), "base.h5")
    assert_same(h5ckpt.load("best.h5"), tuned())
    assert sorted(os.listdir()) == ["base.h5", "best.h5", "other.h5"]
