"""The file changes underneath."""

import os
import shutil

import pytest
from scenarios import clobber, ref, same

import h5ckpt


@pytest.mark.parametrize("how", ["deleted", "replaced", "renamed"])
def test_file_unlinked(trip, path, how):
    t = trip({"t": ref()})["t"]
    if how == "deleted":
        os.remove(path)
    elif how == "renamed":
        os.rename(path, path + ".old")
    else:
        h5ckpt.save({"t": -ref()}, path + ".new")
        os.replace(path + ".new", path)
    same(t, ref())


@pytest.mark.parametrize("how", ["truncated", "cp", "clobbered"])
def test_file_changed_in_place_gives_old_data_or_raises(trip, path, mode, how):
    ck = trip({"fresh": ref(), "read": ref() + 1, "written": ref() + 2})
    ck["read"].sum()
    ck["written"].add_(1)
    h5ckpt.save({k: -ref() for k in ck}, path + ".new")
    {"truncated": lambda p: os.truncate(p, 0), "cp": lambda p: shutil.copyfile(p + ".new", p), "clobbered": clobber}[
        how
    ](path)
    same(ck["written"], ref() + 3)
    for key, want, may_raise in [("fresh", ref(), mode != "cpu"), ("read", ref() + 1, mode is None)]:
        try:
            got = ck[key].clone()
        except (RuntimeError, OSError) as e:
            assert may_raise and "ckpt.h5" in str(e)
        else:
            same(got, want)
