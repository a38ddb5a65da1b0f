import copy
import os
import threading

import psutil
import pytest
import torch
from helpers import MB, assert_same, in_process, linux, peak_growth, weights
from torch import nn

import h5ckpt
from h5ckpt._runtime import memory


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("cap", [0, 100, MB + 7])
def test_a_state_larger_than_the_cap_is_still_captured_at_the_call(path, cap, compression):
    state = weights()
    with h5ckpt.Saver(max_staging_bytes=cap, io_buffer_bytes=MB) as saver:
        saver.async_save(state, path, compression=compression)
        for tensor in (*state["model"].values(), state["other"], state["step"]):
            tensor.fill_(-1)
    assert_same(h5ckpt.load(path), weights())


def test_the_call_blocks_only_until_the_rest_fits(path, monkeypatch):
    pwrite, finish = os.pwrite, threading.Event()

    def hold_second_half(fd, data, offset):
        assert offset < 8 * MB or finish.wait(60)
        return pwrite(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", hold_second_half)
    tensor = torch.arange(4 * MB, dtype=torch.float32)
    with h5ckpt.Saver(max_staging_bytes=9 * MB, io_buffer_bytes=MB, io_threads=1) as saver:
        future = saver.async_save(tensor, path)
        assert not future.done()
        tensor.zero_()
        finish.set()
    assert_same(h5ckpt.load(path), torch.arange(4 * MB, dtype=torch.float32))


def memory_use(path):
    state = {str(number): torch.ones(2 * MB + number) for number in range(48)}  # 384 MiB, in sizes that malloc keeps
    h5ckpt.save({"w": torch.ones(99)}, path)
    h5ckpt.load(path)["w"].sum()

    def background(**options):
        with h5ckpt.Saver(**options) as saver:
            saver.async_save(state, path, fsync=False)

    growth = {
        "save": peak_growth(lambda: h5ckpt.save(state, path, fsync=False)),
        "capped": peak_growth(lambda: background(max_staging_bytes=32 * MB, io_threads=2)),
        "load_into": peak_growth(lambda: h5ckpt.load_into(state, path)),
        "lazy pass": peak_growth(lambda: [tensor.sum() for tensor in h5ckpt.load(path).values()]),
        "resave": peak_growth(lambda: h5ckpt.save(h5ckpt.load(path, "cache"), path, fsync=False)),
        "uncapped": peak_growth(background),
    }
    memory.available_bytes = lambda: 64 * MB
    growth["short of memory"] = peak_growth(lambda: background(io_threads=2))
    os.remove(path)
    return growth


@linux
def test_memory_stays_bounded(path):
    growth = in_process(memory_use, path)
    assert growth.pop("uncapped") > 380 * MB
    assert max(growth.values()) < 100 * MB, growth


def growth_over_many_saves(path):
    state, process = {str(number): torch.ones(20_000) for number in range(200)}, psutil.Process()
    with h5ckpt.Saver() as saver:
        marks = []
        for count in (5, 50):
            for _ in range(count):
                saver.async_save(state, path, fsync=False)
            saver.finalize(blocking=True)
            marks.append((process.memory_info().rss, process.num_fds()))
    return [after - before for before, after in zip(*marks, strict=True)]


def test_nothing_grows_over_fifty_saves(path):
    resident, descriptors = in_process(growth_over_many_saves, path)
    assert resident < 8 * MB and descriptors == 0


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage", "cache"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_container_limits_count(tmp_path, membership, folder, limit, usage, cache, tune):
    (tmp_path / folder / "step").mkdir(parents=True)
    files = {limit: "1000", usage: "900", "memory.stat": f"anon 5\n{cache} 300", f"step/{limit}": "max"}
    for name, text in files.items():
        (tmp_path / folder / name).write_text(text)
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{membership}\n")
    tune(cgroup_root=tmp_path, cgroup_membership=tmp_path / "cgroup")
    assert memory.available_bytes() == 400


def test_the_layout_is_planned_once_for_one_structure(path, intercept):
    plans = []
    intercept("layout", lambda _: plans.append(1))
    with h5ckpt.Saver() as saver:
        for seed in (1, 20, 300):
            saver.save(weights(seed), path)
            assert_same(h5ckpt.load(path), weights(seed))
        assert len(plans) == 1
        saver.save({**weights(), "other": torch.ones(3)}, path)
    assert len(plans) == 2 and h5ckpt.load(path)["other"].shape == (3,)


@pytest.fixture
def late_copies(intercept):
    """Deferred copies start only once training waits for them, or the test lets them go."""
    go = threading.Event()

    def late(*arguments):
        while not arguments[-1].is_awaited and not go.wait(0.001):
            pass

    intercept("deferred_copy", late)
    yield go
    go.set()


def trained(max_norm=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 2000, max_norm=max_norm), nn.BatchNorm1d(2000), nn.Linear(2000, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

    def step():
        model(torch.randint(50, (16,))).square().sum().backward()
        optimizer.step()

    step()
    return {"model": model, "optimizer": optimizer}, step


@pytest.mark.parametrize("fenced", [True, False])
def test_overlap_is_exact_because_of_the_fence(path, late_copies, fenced, tune):
    state, step = trained()
    expected = copy.deepcopy({name: part.state_dict() for name, part in state.items()})
    with h5ckpt.Saver() as saver:
        saver.overlap_with(state["optimizer"])
        if not fenced:
            tune(fence=lambda fence: None)
        future = saver.async_save(state, path)
        step()
        late_copies.set()
        if fenced:
            assert_same(h5ckpt.load(path), expected)
        else:
            assert "could have mixed two states" in str(future.exception()) and not os.path.exists(path)


def test_a_write_before_the_fence_fails_the_save(path, late_copies):
    state, step = trained(max_norm=1.0)
    h5ckpt.save("old", path)
    with h5ckpt.Saver().overlap_with(state["optimizer"]) as saver:
        future = saver.async_save(state, path)
        step()
        with pytest.raises(h5ckpt.CheckpointError, match="ckpt.h5 was not saved: 'model/0.weight' changed"):
            future.result()
    assert h5ckpt.load(path) == "old"


@pytest.mark.parametrize(
    "options", [{"staging": "gpu"}, {"writer": "fast"}, {"io_threads": 0}, {"max_staging_bytes": 1e9}]
)
def test_bad_saver_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        h5ckpt.Saver(**options)


def test_overlap_holds_back_another_optimizer_of_the_same_parameters(path, late_copies):
    state, _ = trained()
    expected, other = (
        copy.deepcopy(state["model"].state_dict()),
        torch.optim.Adam(state["model"].parameters(), fused=True),
    )
    with h5ckpt.Saver().overlap_with(state["optimizer"]) as saver:
        saver.async_save(state["model"], path)
        other.step()
    assert_same(h5ckpt.load(path), expected)
