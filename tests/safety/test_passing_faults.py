"""What cannot be read just now is neither absent nor damaged."""

import errno
import itertools
import os
import warnings

import h5py
import hdf5plugin
import pytest
import safetensors.torch
import torch
from helpers import ROOT, linux, weights

import h5ckpt
from h5ckpt._errors import is_system_error
from h5ckpt._storage import locate_place
from h5ckpt._storage.sources import FileReplaced

CALLS = ("stat", "lstat", "fstat", "open", "scandir", "preadv")


def make(kind, folder):
    """Give the path of a checkpoint of `state`."""
    state, path = {"w": torch.arange(30_000.0), "b": torch.ones(9)}, folder / "a.h5"
    if kind == "cerebras":
        return ROOT / "tests/adapters/cerebras_files/cs2_3_1.h5", None
    if kind in ("zip", "legacy"):
        torch.save(state, path, _use_new_zipfile_serialization=kind == "zip")
    elif kind == "safetensors":
        safetensors.torch.save_file(state, path)
    elif kind in ("linked", "sharded"):
        with h5ckpt.CheckpointManager(folder / "run", incremental=True, sharded=kind == "sharded") as manager:
            path.symlink_to(manager.save(1, state).result().file)
    else:
        h5ckpt.save(state, path, compression={"zstd": "zstd", "lz4": hdf5plugin.LZ4()}.get(kind))
    if kind == "edited":
        with h5py.File(path, "r+") as file:
            file.attrs["note"] = "edited"
    return path, state


def failing_once(patch, names, number, error):
    """Give a list that holds the error until it has been raised."""
    calls, unraised = itertools.count(), [error]

    def instead_of(real):
        def call(*args, **options):
            if next(calls) == number:
                raise unraised.pop()
            return real(*args, **options)

        return call

    for name in names:
        patch.setattr(os, name, instead_of(getattr(os, name)))
    return unraised


@linux
@pytest.mark.parametrize("fault", [errno.EIO, errno.ESTALE, None], ids=["EIO", "ESTALE", "memory"])
@pytest.mark.parametrize(
    "kind", ["plain", "zstd", "lz4", "edited", "linked", "sharded", "zip", "legacy", "safetensors", "cerebras"]
)
def test_no_failed_call_is_taken_for_damage_or_absence(tmp_path, kind, fault):
    path, state = make(kind, tmp_path)
    actions = [lambda: h5ckpt.verify(path), lambda: h5ckpt.load(path, "cpu")]
    actions += [lambda: h5ckpt.load_into(state, path)] * (state is not None)
    for action in actions:
        action()  # so that its imports are done
        for number in itertools.count(step=41 if kind == "cerebras" else 1):  # libhdf5 makes hundreds of reads
            error = OSError(fault, os.strerror(fault)) if fault else MemoryError()
            with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
                warnings.filterwarnings("error", ".*damaged")
                unraised = failing_once(patch, CALLS if fault else ["preadv"], number, error)
                try:
                    action()
                except (OSError, MemoryError, FileReplaced) as raised:
                    assert not isinstance(raised, FileNotFoundError) and not unraised
            if unraised:
                break
        assert number > 1


def test_a_failed_allocation_in_torch_is_not_damage():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert is_system_error(caught.value) and not is_system_error(RuntimeError("a key named CUDA out of memory"))


@pytest.mark.parametrize("question", ["exists", "is_folder", "version", "entries", "modified", "remove"])
@pytest.mark.parametrize("code", [errno.ENOTCONN, errno.EACCES])
def test_a_mount_that_is_down_is_not_empty(tmp_path, monkeypatch, question, code):
    place = locate_place(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        failing_once(patch, CALLS, 0, OSError(code, os.strerror(code)))
        getattr(place, question)()
    assert caught.value.errno == code


@linux
def test_a_folder_behind_a_dead_link_is_not_empty(tmp_path):
    (tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    assert locate_place(tmp_path / "new/run").entries() == {}
    with pytest.raises(FileNotFoundError):
        locate_place(tmp_path / "scratch/user/run").entries()


def test_files_that_a_lagging_listing_lacks_are_found_by_name(tmp_path, monkeypatch):
    h5ckpt.distributed.save(weights(), tmp_path / "step")
    monkeypatch.setattr(type(locate_place(tmp_path)), "entries", lambda place: {})
    assert h5ckpt.load(tmp_path / "step", "cpu")["epoch"] == 0
