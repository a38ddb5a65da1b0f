"""On the simulator: a save beside what training loops do with a GPU's memory, streams and graphs."""

import copy
import gc
import itertools
import logging
import sys
import threading

import pytest
import torch
from gpu_helpers import STAGINGS, on_gpu, training
from helpers import MB, assert_same, random_tensor, weights

import h5ckpt
from h5ckpt._runtime import memory
from h5ckpt._tensors import devices, private

if "simulator.plugin" not in sys.modules:
    pytest.skip("runs in the process that test_on_the_simulator.py starts", allow_module_level=True)

from simulator import kernels, ledger

pytestmark = pytest.mark.usefixtures("fresh_ledger")


@pytest.fixture
def state(fresh_ledger, monkeypatch):
    """24 MB of a GPU with 80 MB."""
    monkeypatch.setattr(ledger, "capacity", [torch.cuda.memory_allocated() + 80 * MB] * 2)
    return [torch.full((MB // 4,), float(number), device="cuda") for number in range(24)]


@pytest.fixture
def snapshots(intercept):
    """The megabytes of each snapshot."""
    sizes = []
    intercept("drain", lambda snapshot: sizes.append(len(snapshot.memory) // MB))
    return sizes


def step(megabytes):
    torch.empty(megabytes * MB, dtype=torch.uint8, device="cuda")


def reset_peak():
    torch.cuda.reset_peak_memory_stats()


def empty_cache():
    torch.cuda.empty_cache()


def forget_the_last_step():
    empty_cache()
    reset_peak()


def nothing():
    pass


@pytest.mark.parametrize("between_steps", [nothing, reset_peak, empty_cache, forget_the_last_step])
def test_a_snapshot_that_fitted_once_fits_again(path, state, snapshots, between_steps):
    for _ in range(3):
        with h5ckpt.Saver(staging="device", worker="thread") as saver:
            step(26)
            between_steps()
            saver.async_save(state, path)
            step(26)
    assert snapshots == [24, 24, 24] and not ledger.counts["allocator retries"]


@pytest.mark.parametrize("between_steps", [nothing, reset_peak, empty_cache])
@pytest.mark.parametrize(("fraction", "needed", "spare"), [(1.0, 46, 5), (0.5, 12, 3)])
def test_a_snapshot_takes_only_what_training_leaves(path, state, snapshots, between_steps, fraction, needed, spare):
    torch.cuda.set_per_process_memory_fraction(fraction)
    with h5ckpt.Saver(staging="device", worker="thread") as saver:
        for _ in range(3):
            step(needed)
            between_steps()
            saver.async_save(state, path).result()
    assert len(snapshots) == 3 and all(spare - 1 <= size <= spare + 1 for size in snapshots)
    assert not ledger.counts["allocator retries"]
    assert_same(h5ckpt.load(path, "cpu"), state)


@pytest.mark.parametrize("last_step", [0, 10, 55])
def test_training_takes_back_the_memory_of_a_snapshot_that_is_not_drained(
    path, state, snapshots, copies_done, last_step
):
    """Nothing foretells the first step, a longer batch, or a step that the program has erased every trace of."""
    step(last_step)
    forget_the_last_step()
    with h5ckpt.Saver(staging="device", worker="thread") as saver:
        saver.async_save(state, path)
        try:
            step(55)
        finally:
            copies_done.set()
        assert snapshots == [24] and ledger.counts["allocator retries"] == 1
        saver.async_save(state, path + ".next")
        step(55)
        assert ledger.counts["allocator retries"] == 1, "the next save knows better"
    assert_same(h5ckpt.load(path, "cpu"), state)


def test_an_allocator_without_counts_can_lend_memory(path, state, snapshots, monkeypatch):
    def refuse(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support that")

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", refuse)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", refuse)
    with h5ckpt.Saver(staging="device") as saver:
        saver.async_save(state, path)
    assert snapshots == [24]
    assert_same(h5ckpt.load(path, "cpu"), state)


def test_a_snapshot_leaves_the_current_device_as_it_was(path):
    state = on_gpu(weights(), "cuda:1")
    with h5ckpt.Saver(staging="device") as saver:
        saver.async_save(state, path)
    assert torch.cuda.current_device() == 0


def test_a_drain_takes_few_commands(path, tune):
    tune(drain_bytes=4096)
    state = [{"step": torch.ones(()), "average": torch.ones(10, device="cuda")} for _ in range(300)]
    state.append(torch.ones(MB, device="cuda"))
    ledger.counts.clear()
    with h5ckpt.Saver(staging="device") as saver:
        saver.async_save(state, path)
    assert ledger.counts["copy"] - len(state) < 140  # less those into the snapshot
    assert_same(h5ckpt.load(path, "cpu"), state)


def test_the_fused_copy_gets_no_tensor_that_is_too_long_for_it(path, monkeypatch, tune):
    assert kernels.most_fused_elements >= private.MAX_FUSED_ELEMENTS
    monkeypatch.setattr(kernels, "most_fused_elements", 1000)
    tune(fused_elements=1000)
    state = [torch.randn(count).to(dtype) for count in (1000, 1001) for dtype in (torch.float32, torch.bfloat16)]
    with h5ckpt.Saver(staging="device") as saver:
        saver.async_save(on_gpu(state), path)
    assert_same(h5ckpt.load(path), state)


@pytest.mark.parametrize("options", STAGINGS, ids=str)
@pytest.mark.parametrize("overlap", [False, True])
def test_a_save_ends_during_the_capture_of_a_graph(path, options, overlap, copies_done):
    model, optimizer, train = training()
    train()
    expected = copy.deepcopy(model.state_dict())
    with h5ckpt.Saver(**options).overlap_with(*[optimizer] * overlap) as saver:
        saving = saver.async_save(model, path)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            copies_done.set()
            saving.result()
            saver.close()  # which unpins its memory
            gc.collect()
    assert ledger.counts["unregister"]
    assert_same(h5ckpt.load(path, "cpu"), expected)


def test_another_thread_saves_and_loads_while_any_stream_captures(path):
    state, target = on_gpu(weights()), on_gpu(weights(1))

    def save_and_load():
        with h5ckpt.Saver(staging="device") as saver:
            saver.async_save(state, path)
            saver.save(state, path)
        h5ckpt.load_into(target, path)

    every_stream = [torch.cuda.Stream(priority=priority) for priority in (0, -1) for _ in range(32)]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for stream in every_stream:
            stream.captured_by = threading.get_ident()
        (thread := threading.Thread(target=save_and_load)).start()
        thread.join()
        for stream in every_stream:
            stream.captured_by = None
    assert_same(target, weights())


@pytest.mark.parametrize("call", ["save", "async_save", "load_into"])
def test_the_thread_that_captures_cannot_save_or_load(path, call):
    h5ckpt.save(weights(1), path)
    state = on_gpu(weights())
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(h5ckpt.CheckpointError, match="CUDA graph"):
        getattr(h5ckpt, call)(state, path)
    assert_same([h5ckpt.load(path, "cpu"), state], [weights(1), weights()])
    h5ckpt.async_save(state, path).result()


def test_a_step_is_captured_while_its_tensors_are_copied(path, copies_done):
    model, _, train = training()
    train()
    optimizer = torch.optim.SGD(model.parameters())  # which can be captured as it is
    expected = copy.deepcopy(model.state_dict())
    with h5ckpt.Saver().overlap_with(optimizer) as saver:
        saver.async_save(model, path)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            threading.Timer(0.1, copies_done.set).start()
            optimizer.step()
    assert_same(h5ckpt.load(path, "cpu"), expected)


def test_a_replayed_step_waits_for_the_overlapped_copies(path, copies_done):
    model, optimizer, _ = training()
    graph = torch.cuda.CUDAGraph()
    graph.writes = list(model.parameters())
    with h5ckpt.Saver().overlap_with(optimizer) as saver:
        saver.async_save(model, path)
        graph.replay()
        copies_done.set()
    assert not ledger.faults


@pytest.mark.parametrize("staging", ["pinned", "device"])
@pytest.mark.parametrize("refused", ["shared memory", "all memory"])
def test_a_refused_pin_is_told_and_the_helper_still_writes(path, monkeypatch, caplog, staging, refused):
    def can_pin(address):
        return refused != "all memory" and all(shared.address != address for shared in memory.live_shared())

    state = on_gpu(weights())
    monkeypatch.setattr(ledger, "can_pin", can_pin)
    with (
        caplog.at_level(logging.DEBUG, "h5ckpt"),
        h5ckpt.Saver(staging=staging, worker="process") as saver,
        pytest.warns(h5ckpt.MemoryWarning, match='worker="thread"'),
    ):
        saver.async_save(state, path)
    assert "written by process" in caplog.text
    assert_same(h5ckpt.load(path), weights())


def test_losing_the_helper_for_want_of_shared_memory_is_told(path, tune):
    tune(shared_memory=lambda nbytes: None)
    with h5ckpt.Saver(worker="process") as saver, pytest.warns(h5ckpt.MemoryWarning, match="if this process is killed"):
        saver.async_save(on_gpu(weights()), path)
    assert_same(h5ckpt.load(path), weights())


def test_a_failed_drain_is_waited_for_and_keeps_no_memory(path, state, intercept):
    intercept("fused_copy", after=lambda targets, _: targets and targets[0].is_cpu and 1 / 0)
    with h5ckpt.Saver(staging="device") as saver, pytest.raises(ZeroDivisionError):
        saver.async_save(state, path)
    gc.collect()
    step(55)
    assert ledger.counts["unregister"] == 1


@pytest.mark.parametrize(("needed", "snapshot"), [(0, 24), (32, 9), (52, 0)])
def test_by_default_a_snapshot_takes_half_of_the_spare_memory(path, state, snapshots, needed, snapshot):
    step(needed)
    with h5ckpt.Saver(worker="thread") as saver:
        saver.async_save(state, path)
    assert abs(sum(snapshots) - snapshot) <= 1
    assert_same(h5ckpt.load(path, "cpu"), state)


def test_a_repeated_snapshot_makes_no_views_while_its_address_stays(path, state, intercept):
    addresses, views = [], []
    intercept("snapshot_views", lambda memory: views.append(memory.data_ptr()))
    intercept("drain", lambda taken: addresses.append(taken.memory.data_ptr()))
    with h5ckpt.Saver(worker="thread") as saver:
        for _ in range(4):
            state[3].add_(1)
            saver.async_save(state, path).result()
            assert_same(h5ckpt.load(path, "cpu"), state)
    assert views == [address for address, _ in itertools.groupby(addresses)] and len(views) < 4


def test_a_prepared_saver_pins_nothing_in_its_first_call(path):
    model, optimizer, train = training()
    with h5ckpt.Saver() as saver:
        saver.prepare([model, optimizer])
        saver.finalize(blocking=True)
        assert ledger.counts["register"] == 1
        train()
        saver.async_save([model, optimizer], path)
    assert ledger.counts["register"] == 1


TARGETS = {
    "cast": lambda: torch.zeros(1200, 1000, dtype=torch.bfloat16, device="cuda"),
    "transposed": lambda: torch.zeros(1000, 1200, device="cuda").t(),
    "with gaps": lambda: torch.full((1200, 2000), 7.0, device="cuda")[:, ::2],
}


@pytest.mark.parametrize("kind", TARGETS)
def test_a_full_gpu_is_no_reason_for_a_load_to_fail(path, kind, monkeypatch):
    h5ckpt.save(saved := {"w": torch.randn(1200, 1000), "dense": torch.randn(99)}, path)
    target = {"w": TARGETS[kind](), "dense": torch.zeros(99, device="cuda")}
    torch.cuda.empty_cache()
    with monkeypatch.context() as patch:
        patch.setattr(ledger, "capacity", [torch.cuda.memory_reserved() + 64] * 2)
        h5ckpt.load_into(target, path)
    assert_same(target, {**saved, "w": saved["w"].to(target["w"].dtype)})
    assert kind != "with gaps" or target["w"].as_strided((1200, 1000), (2000, 2), 1).cpu().eq(7).all()


def test_a_load_sends_each_window_with_one_wait_and_pins_a_bounded_amount(path, tune):
    target = [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in [3 * MB + 5, 1000, 7 * MB] * 6]
    h5ckpt.save(saved := [random_tensor(torch.uint8, tensor.shape, seed) for seed, tensor in enumerate(target)], path)
    tune(reading_threads=16)
    ledger.counts.clear()
    h5ckpt.load_into(target, path)
    assert ledger.counts["host_wait"] == 4 >= ledger.counts["register"]
    assert {len(buffer.view) for buffer in devices.idle_pinned_buffers} == {16 * MB}
    assert_same(target, saved)
