"""A manager's local folder in front of each kind of store."""

import os
import tempfile

import pytest
import torch
from helpers import MB, assert_same, wait_until
from servers import folder_on

import h5ckpt


def state(step):
    return {"frozen": torch.arange(2.0 * MB), "head": torch.full((1000,), step), "step": step}


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
        yield folder


@pytest.mark.parametrize(
    ("scheme", "options"),
    [("s3", {}), ("gs", {"incremental": True}), ("az", {"sharded": True}), ("memory", {"sharded": True})],
    ids=str,
)
def test_steps_reach_the_store_and_a_resume_hardly_reads_it(request, tmp_path, scratch, scheme, options):
    run = folder_on(scheme, request, tmp_path)
    options = {**options, "keep_last": 1, "storage_options": run.options}
    with h5ckpt.CheckpointManager(run.uri, local_directory=scratch, **options) as manager:
        for step in (1, 2):
            manager.save(step, state(step))
    if run.proxy:
        run.proxy.reset()
    with h5ckpt.CheckpointManager(run.uri, local_directory=scratch, **options) as manager:
        assert_same(manager.load_latest(into=state(0)), (2, state(2)))
    assert not run.proxy or sum(received for *_, received in run.proxy.log) < 0.01 * 8 * MB
    with h5ckpt.CheckpointManager(run.uri, **options) as manager:
        assert manager.steps() == [2]
        assert_same(manager.load(2, "cpu"), state(2))


def test_a_store_that_refuses_for_a_while_and_at_the_end(request, tmp_path, scratch, caplog, tune):
    tune(copy_retry_seconds=0.01)
    run = folder_on("s3", request, tmp_path)
    manager = h5ckpt.CheckpointManager(run.uri, local_directory=scratch, keep_last=1, storage_options=run.options)
    run.proxy.intercept = lambda *_: 403
    manager.save(1, 1).result()
    wait_until(lambda: "Step 1 could not be copied" in caplog.text)
    with pytest.raises(OSError):
        manager.load_latest()
    run.proxy.reset()
    wait_until(lambda: manager.steps(durable=True) == [1])
    run.proxy.intercept = lambda *_: 403
    manager.save(2, 2)
    with pytest.raises(h5ckpt.CheckpointError, match=f"local copies are in {scratch}"):
        manager.close()
    run.proxy.reset()
    assert run.load("step-1.h5") == 1
