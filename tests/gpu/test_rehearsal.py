"""What only the simulator can show: the order of device work, and calls that a GPU would take without a word."""

import copy
import gc
import os
import sys
import threading

import pytest
import torch
from gpu_helpers import STAGINGS, on_gpu, training
from helpers import MB, assert_same, weights

import h5ckpt
from h5ckpt._save import capturing
from h5ckpt._tensors import devices

if "simulator.plugin" not in sys.modules:
    pytest.skip("runs in the process that test_on_the_simulator.py starts", allow_module_level=True)

from simulator import ledger

pytestmark = pytest.mark.usefixtures("fresh_ledger")


@pytest.mark.parametrize("options", STAGINGS, ids=str)
def test_a_step_waits_for_the_overlapped_copies(path, options, copies_done):
    model, optimizer, step = training()
    step()
    with torch.cuda.stream(torch.cuda.Stream()), h5ckpt.Saver(**options).overlap_with(optimizer) as saver:
        torch.cuda.synchronize()
        step()
        expected = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        saver.async_save([model, optimizer], path)
        step()
        copies_done.set()
    torch.cuda.synchronize()
    assert_same(h5ckpt.load(path, "cpu"), expected)


def test_every_optimizer_waits_on_its_own_stream(path, copies_done):
    (first_model, first, first_step), (second_model, second, second_step) = training(), training()
    first_step()
    second_step()
    side, expected = torch.cuda.Stream(), copy.deepcopy([first_model.state_dict(), second_model.state_dict()])
    with h5ckpt.Saver().overlap_with(first, second) as saver:
        saver.async_save([first_model, second_model], path)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first.step()
        second.step()
        copies_done.set()
    torch.cuda.synchronize()
    assert_same(h5ckpt.load(path, "cpu"), expected)


@pytest.mark.parametrize("staging", ["pinned", "device"])
def test_sources_live_until_their_copies_have_run(path, staging, copies_done):
    with torch.cuda.stream(other := torch.cuda.Stream()):
        state = {"average": torch.ones(1000, device="cuda")}
    torch.cuda.current_stream().wait_stream(other)
    with h5ckpt.Saver(staging=staging) as saver:
        saver.async_save(state, path)
        state.clear()
        copies_done.set()
    assert h5ckpt.load(path)["average"].sum() == 1000


@pytest.mark.parametrize("worker", ["thread", "process"])
def test_nothing_is_written_before_the_copies_have_run(path, worker, copies_done):
    with h5ckpt.Saver(worker=worker) as saver:
        saver.async_save(weights(1), path).result()
        saving = saver.async_save(on_gpu(weights()), path)
        with pytest.raises(TimeoutError):
            saving.result(0.2)
        copies_done.set()
    assert_same(h5ckpt.load(path), weights())


def test_a_child_forked_while_copies_are_pending_frees_none_of_their_events():
    fence = capturing.Fence([], set())
    fence.note_enqueued(devices.mark([torch.device("cuda", 0)]))
    if not (child := os.fork()):
        del fence
        gc.collect()
        os._exit(0)
    fence.note_copied()
    assert os.waitpid(child, 0)[1] == 0


def test_a_full_gpu_falls_back_on_the_host(path, monkeypatch, tune):
    state = on_gpu(weights())
    state["gaps"] = state["model"]["big"][:, ::2]
    tune(spare_device_memory=lambda self, device: 1 << 40)
    monkeypatch.setattr(ledger, "capacity", [torch.cuda.memory_allocated(0) + 4096] * 2)
    with h5ckpt.Saver(staging="device") as saver:
        saver.async_save(state, path)
    assert_same(h5ckpt.load(path), {**weights(), "gaps": weights()["model"]["big"][:, ::2]})


@pytest.mark.parametrize("overlap", [False, True])
def test_the_drain_goes_in_pieces(path, overlap, tune):
    tune(drain_bytes=MB)
    weight = torch.nn.Parameter(torch.randn(2 * MB, device="cuda"))
    optimizer = torch.optim.SGD([weight])
    with h5ckpt.Saver().overlap_with(optimizer) if capturing else h5ckpt.Saver(staging="device") as saver:
        saver.async_save(weight, path)
    assert ledger.counts["most bytes queued for the host"] == MB
    assert_same(h5ckpt.load(path, "cpu"), weight)


def test_a_state_that_grows_a_little_is_pinned_once(path):
    state = on_gpu(weights())
    with h5ckpt.Saver() as saver:
        for count in (100, 200, 300):
            saver.async_save({**state, "losses": torch.zeros(count)}, path).result()
        assert ledger.counts["register"] == 1


@pytest.mark.parametrize("staging", ["pinned", "device"])
def test_no_cuda_call_is_made_once_the_copies_are_over(path, slow_disk, monkeypatch, staging):
    with h5ckpt.Saver(staging=staging) as saver:
        saving = saver.async_save(on_gpu(weights()), path)
        slow_disk.reached.wait()
        calls = ledger.counts.copy()
        slow_disk.release()
        saving.result()
        assert ledger.counts == calls


@pytest.mark.parametrize("options", STAGINGS, ids=str)
def test_a_rank_on_gpu_1_leaves_gpu_0_alone(path, options):
    with torch.cuda.device(1):
        state = on_gpu({"large": torch.randn(5_000_000), **weights()}, "cuda:1")
        ledger.contexts.clear()
        with h5ckpt.Saver(**options) as saver:
            saver.async_save(state, path)
            saver.save(state, path)
        h5ckpt.load_into(state, path)
        gc.collect()
        assert ledger.contexts == {1}


def test_a_strided_target_of_another_dtype_takes_small_temporaries(path):
    h5ckpt.save(saved := torch.randn(3000, 2000), path)
    h5ckpt.load_into(target := torch.zeros(2000, 3000, dtype=torch.bfloat16, device="cuda").t(), path)
    assert ledger.counts["largest temporary"] <= 8 * MB
    assert_same(target, saved.bfloat16())


@pytest.mark.parametrize("wrap", [lambda *parts: list(parts), h5ckpt.AppState], ids=["list", "AppState"])
def test_a_resumed_optimizer_steps_without_synchronizing(path, wrap):
    model, optimizer, step = training()
    step()
    h5ckpt.save(wrap(model, optimizer), path)
    model, optimizer, step = training()
    h5ckpt.load_into(wrap(model, optimizer), path)
    step()
    assert len(optimizer.state) == 4 and not ledger.counts["item"]


@pytest.mark.parametrize("options", STAGINGS, ids=str)
def test_other_accelerators_are_synchronized_and_copied_by_one_thread_at_a_time(path, options, monkeypatch, tune):
    """The simulated GPU stands in for MPS or XPU."""
    tune(devices_with_streams=())
    copiers, note_call = set(), ledger.note_call

    def note_copier(name, *args, **kwargs):
        copiers.update([threading.get_ident()] * (name == "copy"))
        note_call(name, *args, **kwargs)

    monkeypatch.setattr(ledger, "note_call", note_copier)
    state = [torch.ones(3_000_000, device="cuda") for _ in range(3)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), h5ckpt.Saver(**options) as saver:
        for count, call in enumerate((saver.save, saver.async_save, lambda *args: h5ckpt.load_into(*args)), 2):
            state[0].add_(1)
            copiers.clear()
            call(state, path)
            saver.finalize(blocking=True)
            assert len(copiers - {threading.get_ident()}) <= 1
            assert h5ckpt.load(path)[0].eq(min(count, 3)).all()
    torch.cuda.synchronize()
    assert not ledger.counts["register"] and not ledger.counts["event_record"]


@pytest.mark.parametrize("options", STAGINGS, ids=str)
def test_a_frozen_tensor_leaves_the_gpu_once_unless_its_file_is_lost(tmp_path, options):
    state, args = on_gpu(weights()["model"]), {"big": h5ckpt.SaveArgs(frozen=True)}
    with (
        h5ckpt.Saver(**options) as saver,
        h5ckpt.CheckpointManager(tmp_path, incremental=True, saver=saver, args=args) as run,
    ):
        run.save(1, state).result()
        ledger.counts.clear()
        run.save(2, state).result()
        assert 0 < ledger.counts["most bytes queued for the host"] < 2000
        os.remove(next(tmp_path.glob("shared-*")))
        with pytest.warns(UserWarning, match="missing or damaged"):
            run.save(3, state).result()
        assert_same(run.load(3), weights()["model"])
