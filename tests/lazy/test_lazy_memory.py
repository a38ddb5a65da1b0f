"""Laziness and memory."""

import gc
import os

import torch
from scenarios import MB, bytes_read, linux, ref, rss

import h5ckpt


@linux
def test_what_is_read_and_when(mode, path):
    h5ckpt.save({"t": torch.ones(2048, 1024)}, path)  # 8 MiB
    h5ckpt.load(path, map_location="cpu")["t"].sum()  # warm up imports

    def cost(f):
        before = bytes_read()
        return f(), round((bytes_read() - before) / MB)

    t, load = cost(lambda: h5ckpt.load(path, map_location=mode)["t"])
    assert cost(lambda: (t.shape, t.dtype, t.numel(), t.view(-1), t.detach(), repr(t)))[1] == 0
    reads = [load, cost(t.sum)[1], cost(t.sum)[1]]
    assert reads == {None: [0, 8, 8], "cache": [0, 8, 0], "cpu": [8, 0, 0]}[mode]


@linux
def test_slice_reads_only_its_blocks(path):
    h5ckpt.save({"t": torch.ones(8192, 1024)}, path)  # 32 MiB
    t = h5ckpt.load(path)["t"]
    t[:1].clone()
    before = bytes_read()
    assert t[5000:5010].sum() == 10 * 1024
    assert bytes_read() - before < 2 * MB + 65536  # at most two checksummed blocks


@linux
def test_average_three_checkpoints_in_bounded_memory(tmp_path):
    n = 9 * MB  # 36 MiB each: above glibc's largest mmap threshold, so frees show in RSS
    paths = [str(tmp_path / f"{i}.h5") for i in range(3)]
    for i, p in enumerate(paths):
        h5ckpt.save({k: torch.full((n,), float(i + k)) for k in range(2)}, p)
    before = rss()
    cks = [h5ckpt.load(p) for p in paths]
    for k in range(2):
        total = torch.zeros(n)
        for ck in cks:
            total += ck[k].float()
        assert total.div_(3).min() == total.max() == k + 1
        del total
    assert rss() - before < 30 * MB  # the files hold 216 MiB
    for p in paths:
        os.remove(p)


@linux
def test_file_is_closed_with_the_last_tensor(trip, path):
    ck = trip({"t": ref()})
    ck["t"].sum()
    del ck
    gc.collect()
    assert not any(
        os.path.realpath(f"/proc/self/fd/{fd}") == os.path.realpath(path) for fd in os.listdir("/proc/self/fd")
    )
