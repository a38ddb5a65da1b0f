"""Limits on staging memory."""

import tracemalloc

import numpy as np
import pytest

import h5ckpt
from h5ckpt._runtime import memory


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_NTASKS_PER_NODE": "8", "SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_TASKS_PER_NODE": "8(x2)"},
        {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"},
    ],
    ids=["srun", "mpirun"],
)
def test_ranks_share_the_memory_under_launchers_other_than_torchrun(monkeypatch, environment, tune):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    tune(available_memory=lambda: 1 << 40)
    assert 8 * memory.share_of_available_bytes() <= 1 << 40


def test_memory_high_is_a_limit(tmp_path, tune):
    """Past `memory.high`, cgroup v2 stalls every process of the group."""
    files = {"memory.max": "max", "memory.high": str(1 << 20), "memory.current": "0", "memory.stat": "anon 0"}
    for name, text in {**files, "membership": "0::/"}.items():
        (tmp_path / name).write_text(text + "\n")
    tune(cgroup_root=tmp_path, cgroup_membership=tmp_path / "membership")
    assert memory.available_bytes() <= 1 << 20


@pytest.mark.parametrize(
    "view",
    [lambda a: a.T, lambda a: a[:, :4000], lambda a: a.view([("x", "f4"), ("y", "i4")])],
    ids=["transposed", "columns", "structured"],
)
def test_arrays_respect_max_staging_bytes(tmp_path, view):
    array = view(np.ones((4096, 4096), np.float32))
    with h5ckpt.Saver(max_staging_bytes=1 << 20, io_threads=1, io_buffer_bytes=1 << 20, writer="mock") as saver:
        tracemalloc.start()
        try:
            saver.async_save({"replay": array}, tmp_path / "a.h5").result()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < array.nbytes // 4
