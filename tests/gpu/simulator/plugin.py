"""`pytest -p simulator.plugin` runs tests on simulated GPUs, and fails any that leaves a fault."""

import gc
import threading

import pytest
import torch

import simulator
from h5ckpt._tensors import devices
from simulator import ledger, streams

simulator.install()


@pytest.fixture
def fresh_ledger(monkeypatch):
    devices.idle_pinned_buffers.clear()  # they remember their GPU
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    monkeypatch.setattr(devices, "spare_memory", devices.SpareMemory())
    monkeypatch.setattr(ledger, "fraction", ledger.fraction[:])
    ledger.counts.clear()


@pytest.fixture
def copies_done(monkeypatch):
    """Keeps background threads from waiting for the device until it is set, as a wait settles work for all threads."""
    done, wait = threading.Event(), streams.host_wait

    def late(clock):
        if threading.current_thread().name == "h5ckpt-copy":
            assert done.wait(60)
        wait(clock)

    monkeypatch.setattr(streams, "host_wait", late)
    yield done
    done.set()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    ledger.faults.clear()
    result = yield
    simulator.check()
    return result
