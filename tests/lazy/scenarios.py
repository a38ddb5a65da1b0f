"""Shared by the lazy-tensor scenarios, whose reference is always the same code on ordinary tensors."""

import io
import os

import pytest
import torch
from torch import nn

MB = 1 << 20
linux = pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs /proc")


def ref():  # 96 KiB: above any sensible "small tensors are eager" threshold
    return torch.arange(192 * 128, dtype=torch.float32).reshape(192, 128) / 8


def via_torch(obj):
    buf = io.BytesIO()
    torch.save(obj, buf)
    buf.seek(0)
    return torch.load(buf, weights_only=True)


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def clobber(path):
    """Overwrite every byte, keeping the inode and the size."""
    size = os.path.getsize(path)
    with open(path, "r+b") as f:
        f.write(b"\x7f" * size)


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 160), nn.BatchNorm1d(160), nn.Dropout(0.2), nn.Linear(160, 4))


def train(model, opt, steps, sched=None, scaler=None):
    for _ in range(steps):
        opt.zero_grad()
        loss = model(torch.randn(8, 128)).square().mean()
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
        else:
            loss.backward()
            opt.step()
        if sched:
            sched.step()


def proc(file, key):
    with open(f"/proc/self/{file}") as f:
        return next(int(line.split()[1]) for line in f if line.startswith(key))


def bytes_read():
    return proc("io", "rchar")


def rss():
    return proc("status", "VmRSS") * 1024
