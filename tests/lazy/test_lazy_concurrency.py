"""Threads and processes."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scenarios import ref, same


def test_threads(trip):
    ck, want = trip({"r": ref(), "w": ref()}), ref()

    def work(i):
        ck["w"][i].add_(1)  # the first writes race
        return torch.equal(ck["r"][i], want[i])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(192)))
    same(ck["w"], ref() + 1)


fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@fork
def test_share_memory(trip):
    t = trip({"t": ref()})["t"]
    assert t.share_memory_() is t and t.is_shared()
    p = torch.multiprocessing.get_context("fork").Process(target=lambda: t[0].fill_(9))
    p.start()
    p.join(20)
    assert p.exitcode == 0 and t[0].eq(9).all()


@fork
def test_multiprocessing_queue(trip):
    t = trip({"t": ref()})["t"]
    ctx = torch.multiprocessing.get_context("fork")
    there, back = ctx.Queue(), ctx.Queue()
    p = ctx.Process(target=lambda: back.put(there.get(timeout=10).tolist()), daemon=True)
    p.start()
    there.put(t)
    assert back.get(timeout=10) == ref().tolist()
    p.join(10)


@fork
@pytest.mark.parametrize("batch_size", [64, None])
def test_fork_dataloader(trip, batch_size):
    t = trip({"t": ref()})["t"]
    data = torch.utils.data.TensorDataset(t if batch_size else t.view(3, 64, 128))
    loader = torch.utils.data.DataLoader(data, batch_size, num_workers=1, multiprocessing_context="fork", timeout=20)
    same(torch.cat([x for (x,) in loader]), ref())
