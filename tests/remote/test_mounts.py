"""Local paths that are not ordinary disks."""

import errno
import io
import os
import re
import shutil
import sys
import tempfile

import pytest
import torch
from helpers import assert_same, assert_same_tensors, linux, weights, without_paths

import h5ckpt


@pytest.mark.skipif(sys.platform != "linux", reason="finds a descriptor's file through /proc")
def test_saving_to_a_mount_without_seeks_or_renames_works_or_says_what_to_do(tmp_path, break_call):
    mount = tmp_path.resolve() / "mount"
    mount.mkdir()

    break_call("pwrite", errno.EINVAL, path=mount, when=is_out_of_order)
    break_call("ftruncate", errno.EPERM, path=mount, when=lambda fd, size: size != os.fstat(fd).st_size)
    for name in ("rename", "replace", "link"):
        break_call(name, errno.ENOSYS, path=mount)
    state = {"w": torch.arange(5000.0)}
    try:
        h5ckpt.save(state, mount / "c.h5")
    except (OSError, h5ckpt.CheckpointError) as error:
        message = without_paths(error)
        assert re.search("(?i)sequential|in order|seek|renam", message), f"no cause in {error!r}"
        assert re.search(r"(?i)\b(use|pass|save (it )?to|copy|instead|URI)\b", message), f"no remedy in {error!r}"
    else:
        assert_same_tensors(h5ckpt.load(mount / "c.h5"), state)


def state(value, count=1000):
    return {"w": torch.full((count,), float(value))}


def test_a_mount_that_takes_only_sequential_writes(tmp_path, monkeypatch, break_call):
    """Mountpoint for Amazon S3 answers so. `torch.save` works on it."""
    ends, pwrite = {}, os.pwrite

    def on_mount(fd):
        return any(os.path.samestat(os.fstat(fd), path.stat()) for path in tmp_path.iterdir())

    def sequential(fd, data, offset):
        if on_mount(fd) and offset != ends.get(fd, 0):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        ends[fd] = offset + len(data)
        return pwrite(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", sequential)
    break_call("replace", errno.ENOSYS)
    h5ckpt.save(state(1), tmp_path / "model.h5")
    assert h5ckpt.load(tmp_path / "model.h5")["w"][0] == 1


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_saving_to_the_descriptor_path_of_a_file_without_a_name(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as nameless:
        result = h5ckpt.save(state(1), f"/proc/self/fd/{nameless.fileno()}")
        assert (os.fstat(nameless.fileno()).st_size, os.listdir(tmp_path)) == (result.nbytes, [])


def test_a_replaced_file_keeps_the_group_that_its_mode_speaks_of(tmp_path):
    file = tmp_path / "a.h5"
    h5ckpt.save(1, file)
    groups = {4321} if os.geteuid() == 0 else set(os.getgroups()) - {file.stat().st_gid}
    if not groups:
        pytest.skip("needs a second group")
    os.chown(file, -1, group := groups.pop())
    file.chmod(0o640)
    h5ckpt.save(2, file)
    assert file.stat().st_gid == group


@pytest.fixture
def mount(tmp_path, break_call):
    """A folder that takes writes only in order, and no rename."""
    break_call("pwrite", errno.EINVAL, path=tmp_path, when=is_out_of_order)
    break_call("replace", errno.ENOSYS)
    return tmp_path


def is_out_of_order(fd, data, offset):
    return offset != os.fstat(fd).st_size


@linux
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_sequential_mount_gets_the_same_bytes_and_can_be_overwritten(mount, compression):
    for seed in (1, 2):
        h5ckpt.async_save(weights(seed), mount / "a.h5", compression=compression).result()
    h5ckpt.save(weights(2), expected := io.BytesIO(), torch_compatible=False, compression=compression)
    assert os.listdir(mount) == ["a.h5"] and (mount / "a.h5").read_bytes() == expected.getvalue()


@linux
def test_a_failure_on_a_sequential_mount_leaves_one_whole_checkpoint(mount, monkeypatch):
    h5ckpt.save(weights(1), mount / "a.h5")
    with monkeypatch.context() as patches:
        patches.setattr(os, "fsync", lambda fd: os.close(-1))
        for name in ("a.h5", "new.h5"):
            with pytest.raises(OSError):
                h5ckpt.save(weights(2), mount / name)
    assert os.listdir(mount) == ["a.h5"] and h5ckpt.load(mount / "a.h5")["epoch"] == 1
    monkeypatch.setattr(shutil, "copyfileobj", lambda *args: os.close(-1))
    with pytest.raises(OSError, match="the new checkpoint is whole in") as caught:
        h5ckpt.save(weights(3), mount / "a.h5")
    assert_same(h5ckpt.load(re.search(r"whole in (\S+)\. ", str(caught.value))[1]), weights(3))


def test_a_refused_rename_on_an_ordinary_disk_never_overwrites(path, break_call):
    h5ckpt.save("old", path)
    break_call("replace", errno.ENOSYS)
    with pytest.raises(OSError, match="refused to rename.*ckpt.h5"):
        h5ckpt.save("new", path)
    assert h5ckpt.load(path) == "old" and os.listdir(os.path.dirname(path)) == ["ckpt.h5"]


def test_a_tensor_that_changes_between_hashing_and_writing_fails_the_save():
    tensor = torch.zeros(3 << 20)

    class Meddling(io.RawIOBase):
        def writable(self):
            return True

        def write(self, data):
            tensor.add_(1)
            return len(data)

    with pytest.raises(h5ckpt.CheckpointError, match="'w' changed while it was being written"):
        h5ckpt.save({"w": tensor}, Meddling())


def test_a_stale_nfs_handle_means_that_the_file_was_replaced(path, break_call):
    lazy = h5ckpt.load(h5ckpt.save(weights(), path).file)
    break_call("preadv", errno.ESTALE)
    with pytest.raises(h5ckpt.CheckpointError, match="removed or replaced after it was opened"):
        lazy["other"].clone()


@linux
@pytest.mark.parametrize("map_location", [None, "cpu"])
def test_neighbouring_tensors_are_read_together(path, map_location, watch_reads):
    tensors = [torch.randn(100, 100) for _ in range(500)]
    h5ckpt.save(tensors, path)
    reads = watch_reads()
    assert_same([tensor.clone() for tensor in h5ckpt.load(path, map_location)], tensors)
    assert len(reads) < 50


def test_the_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    h5ckpt.save(5, "~/a.h5")
    assert h5ckpt.load(tmp_path / "a.h5") == h5ckpt.load("~/a.h5") == 5
