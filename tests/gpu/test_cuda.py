import copy
import os

import pytest
import torch
from helpers import ALL_DTYPES, MB, assert_same, random_tensor, weights
from torch import nn
from torch.utils._pytree import tree_map_only

import h5ckpt
from h5ckpt._tensors import cuda

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def on_gpu(tree, device="cuda"):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def keep_the_stream_busy():
    torch.cuda._sleep(10**9)


@pytest.fixture(
    params=[{}, {"staging": "device"}, {"max_staging_bytes": MB}, {"staging": "device", "max_staging_bytes": MB}],
    ids=str,
)
def saver(request):
    with h5ckpt.Saver(**request.param) as saver:
        yield saver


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
def test_device_staging_copes_with_any_spare_memory_and_gives_it_back(path, monkeypatch, spare):
    state = on_gpu(weights())
    monkeypatch.setattr(cuda, "spare_bytes", lambda device, cached: spare)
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


def test_a_failure_to_pin_leaves_cuda_usable(path, monkeypatch):
    register = cuda._register
    # Registering memory twice makes CUDA itself fail.
    monkeypatch.setattr(
        cuda, "_register", lambda view, device: register(view[:0x1000], device) and register(view, device)
    )
    with h5ckpt.Saver() as saver:
        with pytest.warns(h5ckpt.MemoryWarning):
            buffer = cuda.HostBuffer(MB)
            buffer.pin_for([torch.device("cuda", 0)])
        cuda._unregister(buffer.view, torch.device("cuda", 0), os.getpid())
        monkeypatch.setattr(cuda, "_register", lambda view, device: False)
        with pytest.warns(h5ckpt.MemoryWarning):
            saver.async_save(on_gpu(weights()), path)
    assert_same(h5ckpt.load(path), weights())


def test_every_way_of_loading_reaches_the_gpu_without_a_spare_buffer(path):
    h5ckpt.save(on_gpu(weights()), path)
    for where in ("cuda", {}, lambda storage, location: storage.cuda()):
        loaded = h5ckpt.load(path, where)
        assert loaded["other"].is_cuda
        assert_same(loaded, weights())
    lazy, target = h5ckpt.load(path), on_gpu(weights(1))
    assert_same(lazy["other"].to("cuda"), weights()["other"])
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
