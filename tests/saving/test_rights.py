"""A private checkpoint stays private, on every route."""

import os
import stat
import struct

import pytest
import torch
from helpers import cli, linux

import h5ckpt
import h5ckpt.distributed

pytestmark = linux
ACL, NOBODY = "system.posix_acl_access", 0xFFFFFFFF
STATE = {"w": torch.ones(5000), "step": 1}


@pytest.fixture(autouse=True)
def in_folder_with_usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def modes_in(folder):
    return {mode_of(entry) for entry in os.scandir(folder)}


def make_private(folder):
    for entry in os.scandir(folder):
        os.chmod(entry, 0o600)


@pytest.mark.parametrize("route", ["save", "copy", "convert"])
def test_one_named_reader_keeps_access_and_the_group_gains_none(route):
    entries = [(1, 6, NOBODY), (2, 4, 4321), (4, 0, NOBODY), (16, 4, NOBODY), (32, 0, NOBODY)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    h5ckpt.save(STATE, "a.pt")
    try:
        os.setxattr("a.pt", ACL, acl)
    except OSError:
        pytest.skip("no access control lists here")
    h5ckpt.save(STATE, "a.pt") if route == "save" else cli(route, "a.pt", "b.pt")
    assert os.getxattr("a.pt" if route == "save" else "b.pt", ACL) == acl


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner():
    h5ckpt.save(STATE, "a.h5")
    os.chown("a.h5", 4321, 8765)
    h5ckpt.save(STATE, "a.h5")
    assert (os.stat("a.h5").st_uid, os.stat("a.h5").st_gid) == (4321, 8765)


def test_a_temporary_is_private_from_its_creation(monkeypatch):
    """Whoever opens it before a chmod can read all that is written later."""
    h5ckpt.save(STATE, "a.h5")
    os.chmod("a.h5", 0o640)
    modes, stock = [], os.open

    def noting(path, flags, *args, **kwargs):
        descriptor = stock(path, flags, *args, **kwargs)
        modes.extend([mode_of(descriptor)] if flags & os.O_CREAT else [])
        return descriptor

    monkeypatch.setattr(os, "open", noting)
    h5ckpt.save(STATE, "a.h5")
    assert (modes, mode_of("a.h5")) == ([0o600], 0o640)


@pytest.mark.parametrize("name", ["b.h5", "b.pt", "b.safetensors"])
def test_copies_and_conversions_are_as_private_as_their_source(name):
    h5ckpt.save({"w": STATE["w"]}, "a.h5")
    os.chmod("a.h5", 0o600)
    assert (
        cli("convert", "a.h5", name)
        == cli("copy", name, "c")
        == cli("convert", "a.h5", "out", "--max-shard-size", "1GB")
        == 0
    )
    assert {mode_of(name), mode_of("c"), *modes_in("out")} == {0o600}


@pytest.mark.parametrize("route", ["save", "thin", "copy", "convert"])
def test_rank_files_are_as_private_as_the_checkpoint_that_they_replace_or_come_from(route):
    h5ckpt.distributed.save(STATE, "last")
    make_private("last")
    if route == "save":
        h5ckpt.distributed.save(STATE, "last")
    elif route == "thin":
        assert cli("convert", "last", "last", "--select", "w", "--force") == 0
    else:
        assert cli(route, "last", "other") == 0
        assert (modes_in("other") if route == "copy" else {mode_of("other")}) == {0o600}
    assert modes_in("last") == {0o600}


def test_the_copy_of_a_private_run_and_its_local_folder_are_private():
    os.mkdir("run", 0o700)
    with h5ckpt.CheckpointManager("run", local_directory="fast") as manager:
        manager.save(1, STATE)
    assert cli("copy", "run", "backup") == 0
    assert {mode_of("backup"), *modes_in("fast")} == {0o700}
    assert mode_of("run/step-1.h5") == 0o644


@pytest.mark.parametrize("command", ["copy", "convert"])
def test_a_private_file_stays_so_when_it_replaces_a_public_one(command):
    h5ckpt.save(STATE, "a.h5"), h5ckpt.save(1, "b.h5")
    os.chmod("a.h5", 0o600)
    assert (cli(command, "a.h5", "b.h5", "--force"), mode_of("b.h5")) == (0, 0o600)
