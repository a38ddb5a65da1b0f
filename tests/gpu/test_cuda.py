"""The CUDA path, on a real GPU or on the simulator."""

import copy
import gc
import os
import signal
import sys
import time

import psutil
import pytest
import torch
from gpu_helpers import HERE, STAGINGS, on_gpu, run_program, training
from helpers import ALL_DTYPES, MB, assert_same, hdf5_tool, random_tensor, weights
from torch import nn

import h5ckpt
from h5ckpt import distributed
from h5ckpt._tensors import devices, payloads
from h5ckpt._tensors.payloads import digests, tensor_payload
from h5ckpt.distributed import PerRank

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
IS_REAL = "simulator" not in sys.modules


@pytest.fixture(params=STAGINGS, ids=str)
def saver(request):
    with h5ckpt.Saver(**request.param) as saver:
        yield saver


def keep_the_stream_busy():
    torch.cuda._sleep(10**9)


@pytest.mark.parametrize("call", ["save", "async_save"])
def test_a_save_takes_its_place_in_the_stream(path, saver, call):
    state = on_gpu(weights())
    keep_the_stream_busy()
    state["model"]["big"].add_(1)
    getattr(saver, call)(state, path)
    state["model"]["big"].zero_()
    expected = weights()
    expected["model"]["big"].add_(1)
    assert_same(h5ckpt.load(path, "cpu"), expected)


@pytest.mark.parametrize("staging", ["pinned", "device"])
def test_a_warm_background_save_does_not_wait_for_the_device(path, staging):
    state = on_gpu(weights())
    with h5ckpt.Saver(staging=staging) as saver:
        saver.async_save(state, path).result()
        keep_the_stream_busy()
        saver.async_save(state, path)
        assert not torch.cuda.current_stream().query()


def test_dtypes_views_and_options(path, saver):
    tree = {str(dtype): random_tensor(dtype, (33, 70)) for dtype in ALL_DTYPES if dtype.is_floating_point}
    tree = {name: tensor.view(torch.uint8).cuda().view(tensor.dtype).t() for name, tensor in tree.items()}
    big = torch.randn(3000, 1000, device="cuda")
    args = {
        "cast": h5ckpt.SaveArgs(dtype=torch.bfloat16),
        "pageable": h5ckpt.SaveArgs(enable_pinned_host_transfer=False),
    }
    saver.async_save(
        {**tree, "cast": big.t(), "pageable": big, "cpu": torch.ones(3)}, path, args=args, compression="zstd"
    )
    assert_same(h5ckpt.load(path, "cpu"), {**tree, "cast": big.t().bfloat16(), "pageable": big, "cpu": torch.ones(3)})


@pytest.mark.parametrize("spare", [0, MB, 1 << 50])
def test_device_staging_copes_with_any_spare_memory_and_gives_it_back(path, spare, tune):
    state = on_gpu(weights())
    tune(spare_device_memory=lambda self, device: spare)
    before = torch.cuda.memory_allocated()
    with h5ckpt.Saver(staging="device") as saver:
        saver.async_save(state, path).result()
        assert torch.cuda.memory_allocated() == before
    assert_same(h5ckpt.load(path), weights())


def test_overlap_is_exact(path, saver):
    model = nn.Sequential(nn.Linear(4096, 4096), nn.BatchNorm1d(4096)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    saver.overlap_with(optimizer)
    for step in range(3):
        if step == 1:
            expected = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
            saver.async_save([model, optimizer], path)
        model(torch.randn(4, 4096, device="cuda")).square().sum().backward()
        optimizer.step()
    assert_same(h5ckpt.load(path, "cpu"), expected)


def test_a_failure_to_pin_leaves_cuda_usable(path, tune):
    pin, owners = devices.pin, []

    def pin_twice(view, owner, device):
        """Registering memory twice makes CUDA itself fail. A copy to memory that is only partly pinned would too."""
        owners.append(nn.Module())
        return pin(view, owners[-1], device) and pin(view, owner, device)

    tune(pin=pin_twice)
    with h5ckpt.Saver() as saver, pytest.warns(h5ckpt.MemoryWarning, match="ordinary memory"):
        saver.async_save(on_gpu(weights()), path)
    owners.clear()
    assert torch.ones(3, device="cuda").add(1).sum().item() == 6
    assert_same(h5ckpt.load(path), weights())


def test_every_way_of_loading_reaches_the_gpu_without_a_spare_buffer(path):
    h5ckpt.save(on_gpu(weights()), path)
    for where in ("cuda", {}, lambda storage, location: storage.cuda()):
        loaded = h5ckpt.load(path, where)
        assert loaded["other"].is_cuda
        assert_same(loaded, weights())
    lazy, target = h5ckpt.load(path), on_gpu(weights(1))
    assert_same(lazy["other"].to("cuda"), weights()["other"])
    gc.collect()  # or what earlier tests left would count in the peak
    torch.cuda.reset_peak_memory_stats()
    keep_the_stream_busy()
    target["other"].zero_()
    h5ckpt.load_into(target, path)
    target["model"]["big"].copy_(lazy["model"]["big"])
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert_same(target, weights())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus(path, saver):
    saver.async_save([on_gpu(weights(number), f"cuda:{number}") for number in (0, 1)], path)
    loaded = h5ckpt.load(path, {})
    assert [part["other"].device.index for part in loaded] == [0, 1]
    assert_same(loaded, [weights(0), weights(1)])


def test_the_cuda_generator_resumes(path):
    torch.rand(1, device="cuda")
    h5ckpt.save(h5ckpt.RNGState(), path)
    expected = torch.rand(3, device="cuda")
    h5ckpt.load_into(h5ckpt.RNGState(), path)
    assert torch.equal(torch.rand(3, device="cuda"), expected)


@pytest.mark.parametrize("overlap", [False, True])
def test_training_goes_on_during_a_save_and_resumes_bit_for_bit(path, saver, overlap):
    def run(model, optimizer, step):
        for _ in range(3):
            step()
        return [model.state_dict(), optimizer.state_dict()]

    model, optimizer, step = training()
    run(model, optimizer, step)
    if overlap:
        saver.overlap_with(optimizer)
    saving = saver.async_save({"model": model, "optimizer": optimizer, "rng": h5ckpt.RNGState()}, path)
    expected = run(model, optimizer, step)
    saving.result()
    for map_location in (None, "cache", "cuda"):
        model, optimizer, step = training()
        state = h5ckpt.load(path, map_location)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        h5ckpt.RNGState().load_state_dict(state["rng"])
        assert_same(run(model, optimizer, step), expected)
    assert "/optimizer/state/0/exp_avg " in hdf5_tool("h5ls", "-r", path)


def test_a_killed_trainer_resumes_bit_for_bit(tmp_path):
    with run_program(HERE / "killed_trainer.py", "train", tmp_path) as trainer:
        helpers = [psutil.Process(int(pid)) for pid in trainer.stdout.readline().split()]
    assert trainer.returncode == -signal.SIGKILL
    written_early = list(tmp_path.glob("saved-*"))
    for helper in helpers:
        helper.resume()
    assert len(helpers) == 3 and not written_early
    deadline = time.monotonic() + 60
    while len(list(tmp_path.glob("saved-*.h5"))) < 3:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    with run_program(HERE / "killed_trainer.py", "resume", tmp_path) as resumer:
        assert resumer.stdout.read().count("resumed bit for bit") == 3
    assert resumer.returncode == 0


def test_training_takes_back_a_snapshots_memory(path):
    state = torch.ones(16 * MB, device="cuda")
    with h5ckpt.Saver(staging="device") as saver:
        saver.async_save(state, path).result()
        torch.cuda.empty_cache()
        allowed_bytes = torch.cuda.memory_reserved() + 100 * MB
        torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
        try:
            torch.cuda.reset_peak_memory_stats()
            keep_the_stream_busy()
            saver.async_save(state, path)
            assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() >= state.nbytes
            torch.zeros(90 * MB, dtype=torch.uint8, device="cuda")
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert h5ckpt.load(path, "cpu").eq(1).all()


def test_graphs_are_captured_and_replayed_during_a_save(path, saver):
    weight = nn.Parameter(torch.ones(MB * (64 if IS_REAL else 1), device="cuda"))
    optimizer, counter = torch.optim.SGD([weight]), torch.zeros(1, device="cuda")
    saving = saver.overlap_with(optimizer).async_save(weight, path)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        counter.add_(1)  # the simulator runs this now, and a real device at the replay
        saving.result()
    graph.replay()
    assert counter.item() == 1 and h5ckpt.load(path, "cpu").eq(1).all()


@pytest.mark.skipif(not IS_REAL, reason="too large for the simulator")
def test_a_snapshot_of_more_elements_than_32_bits_can_count(path):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    state = torch.ones(2**31 + 64, dtype=torch.bfloat16, device="cuda")
    with h5ckpt.Saver(staging="device") as saver:
        saver.async_save(state, path, fsync=False)
    assert torch.equal(h5ckpt.load(path, "cuda"), state)


def test_nan_payloads_survive_every_staging(path, saver):
    tree = {str(dtype): random_tensor(dtype, (330, 70)) for dtype in (torch.float16, torch.bfloat16, torch.float32)}
    saver.async_save(on_gpu(tree), path)
    assert_same(h5ckpt.load(path, "cpu"), tree)


@pytest.mark.parametrize("context", ["inference mode", "default device", "side stream"])
def test_unusual_views_in_unusual_contexts(path, saver, context):
    def views(tree):
        flipped = tree["complex"].conj()
        return {**tree, "conjugate": flipped, "negative": flipped.imag, "row": tree["row"].expand(9, 70)}

    plain = {
        "complex": torch.randn(300, 400, dtype=torch.complex64),
        "images": torch.randn(40, 30, 20, 25).contiguous(memory_format=torch.channels_last),
        "row": torch.randn(1, 70),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(3),
        "mask": torch.rand(77) > 0.5,
    }
    contexts = {
        "inference mode": torch.inference_mode(),
        "default device": torch.device("cuda:0"),
        "side stream": torch.cuda.stream(torch.cuda.Stream()),
    }
    with contexts[context]:
        saver.async_save(views(on_gpu(plain)), path).result()
        loaded = on_gpu(h5ckpt.load(path, {}), "cpu")
    assert_same(loaded, views(plain))


@pytest.mark.parametrize("options", [*STAGINGS, {"max_staging_bytes": 0}], ids=str)
@pytest.mark.parametrize("call", ["save", "async_save"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_save_follows_the_callers_own_stream(path, options, call, sharded):
    """A new thread starts on the default stream, so only a caller on another shows that the copies wait for it."""
    state = {"big": torch.ones(3_000_000, device="cuda"), "own": PerRank(torch.ones(5000, device="cuda"))}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), h5ckpt.Saver(**options) as saver:
        keep_the_stream_busy()
        for tensor in (state["big"], state["own"].value):
            tensor.add_(1)
        getattr(distributed, call)(state, path, saver=saver) if sharded else getattr(saver, call)(state, path)
        for tensor in (state["big"], state["own"].value):
            tensor.zero_()
    torch.cuda.synchronize()
    distributed.load(state, path)
    assert state["big"].eq(2).all() and state["own"].value.eq(2).all()
    assert state["own"].value.is_cuda and h5ckpt.load(path, {})["big"].is_cuda


def test_per_rank_values_take_no_device_memory(path):
    state = {"memory bank": PerRank(torch.ones(1_000_000, device="cuda"))}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with h5ckpt.Saver(staging="pinned") as saver:
        distributed.async_save(state, path, saver=saver)
    assert torch.cuda.max_memory_allocated() == before


def test_lazy_tensors_move_to_the_gpu(path):
    model, fresh = nn.Linear(300, 700), nn.Linear(300, 700).cuda()
    h5ckpt.save(model, path)
    lazy = h5ckpt.load(path)
    for moved in (lazy["weight"].cuda(), lazy["weight"].t().cuda().t(), lazy["weight"].to("cuda", non_blocking=True)):
        assert_same(moved, model.weight.detach())
    fresh.load_state_dict(lazy)
    assert_same(fresh.state_dict(), model.state_dict())


def test_a_meta_model_gets_its_memory_on_the_gpu(path):
    h5ckpt.save(saved := nn.Linear(300, 700), path)
    h5ckpt.load_into(model := nn.Linear(300, 700, device="meta"), path, device="cuda")
    assert model.weight.is_cuda
    assert_same(model.state_dict(), saved.state_dict())


class MovingAverage:
    def __init__(self):
        self.shadow = torch.zeros(100, device="cuda")

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def test_restored_state_stays_on_the_gpu(path):
    def build():
        optimizer = training(lr=torch.tensor(0.1, device="cuda"), capturable=True)[1]
        return {"average": MovingAverage(), "own": PerRank(torch.zeros(9, device="cuda")), "optimizer": optimizer}

    h5ckpt.save(build(), path)
    h5ckpt.load_into(target := build(), path)
    restored = target["average"].shadow, target["own"].value, target["optimizer"].param_groups[0]["lr"]
    assert [tensor.device.type for tensor in restored] == ["cuda"] * 3


def test_narrow_optimizer_state_is_widened_as_it_is_read(path):
    def build():
        weight = nn.Parameter(torch.zeros(8_000_000, device="cuda"))
        weight.grad = torch.ones_like(weight)
        return torch.optim.SGD([weight], momentum=0.9)

    stepped, fresh = build(), build()
    stepped.step()
    h5ckpt.save(stepped, path, args=h5ckpt.SaveArgs(dtype=torch.bfloat16))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    h5ckpt.load_into(fresh, path)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 16_000_000
    assert_same(fresh.state_dict(), stepped.state_dict())


@pytest.mark.parametrize("way", ["open saver", "overlap", "dcp"])
def test_a_fork_after_a_gpu_save_is_harmless(path, way):
    model, optimizer, step = training()
    step()
    saver = h5ckpt.Saver()
    if way == "dcp":
        writer = distributed.H5StorageWriter(path)
        torch.distributed.checkpoint.async_save(model.state_dict(), storage_writer=writer).result()
    else:
        saver.overlap_with(*[optimizer] * (way == "overlap")).async_save([model, optimizer], path).result()
    assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1, timeout=60))) == 4
    if not (child := os.fork()):
        try:
            saver.save(torch.ones(3), path + ".child")
            saver.close()
            gc.collect()
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and h5ckpt.load(path + ".child").sum() == 3
    saver.close()


def test_a_module_restores_from_lazy_tensors_in_the_order_of_its_stream(path):
    (saved, *_), (model, *_) = training(), training()
    h5ckpt.save(saved, path)
    keep_the_stream_busy()
    model[0].weight.data.zero_()
    model.load_state_dict(h5ckpt.load(path))
    assert_same(model.state_dict(), saved.state_dict())


def test_repeated_snapshots_follow_tensors_that_move_and_change(path):
    state = {"a": torch.zeros(1000, device="cuda"), "b": torch.zeros(30, 7, dtype=torch.bfloat16, device="cuda")}
    with h5ckpt.Saver() as saver:
        saver.prepare(state)
        for turn in range(6):
            state = {key: tensor + 1 if turn % 2 else tensor.add_(1) for key, tensor in state.items()}
            state["b"] = state["b"].t().contiguous() if turn == 3 else state["b"]
            saver.async_save(state, path).result()
            assert_same(h5ckpt.load(path, "cpu"), state)
            if turn == 4:
                torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8], ids=str)
def test_a_digest_sees_every_bit_and_position_whatever_lies_beside_it(dtype, tune):
    def digests_of(*tensors):
        payloads = {number: tensor_payload(tensor, dtype) for number, tensor in enumerate(tensors)}
        found = digests(payloads, {number: tensor.nbytes for number, tensor in enumerate(tensors)})
        return [found[number] for number in payloads]

    values = (torch.rand(301, 97) * 100 + 1).to(dtype)
    flipped, swapped, negated = values.clone(), values.clone(), values.clone()
    flipped.view(torch.uint8)[-1, -1] ^= 128
    swapped[[0, 1]], negated[0, :4] = values[[1, 0]], -values[0, :4]
    tensors = [tensor.cuda() for tensor in (values, flipped, swapped, negated, values[:300])]
    expected = digests_of(*tensors)
    assert len(set(expected)) == 5 and digests_of(tensors[0].t().contiguous().t(), tensors[4]) == expected[::4]
    for rounds in ((16 << 10,), (48 << 10,)):
        tune(digest_round_bytes=rounds)
        assert digests_of(*reversed(tensors)) == expected[::-1]
    with torch.inference_mode():
        on_host = payloads._row_sums(
            {0: tensor_payload(tensors[0], dtype)}, {0: values.nbytes}, torch.device("cpu"), 1 << 20
        )
        on_device = payloads._row_sums(
            {0: tensor_payload(tensors[0], dtype)}, {0: values.nbytes}, tensors[0].device, 1 << 20
        )
        (on_host,), (on_device,) = on_host, on_device
    torch.cuda.synchronize()
    assert torch.equal(on_host, on_device)
