"""Models and optimizers."""

import os

import pytest
import torch
from scenarios import clobber, net, ref, same, train
from torch import nn


@pytest.mark.parametrize("swap", [False, True])
def test_load_state_dict(trip, swap):
    src, dst = net(0), net(1)
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        dst.load_state_dict(trip(src.state_dict()))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    same(dst.state_dict(), src.state_dict())


@pytest.mark.parametrize("overwrite", [False, True])
def test_assign_on_meta_then_train(trip, path, overwrite):
    src = net()
    sd = trip(src.state_dict())
    with torch.device("meta"):
        dst = net()
    dst.load_state_dict(sd, assign=True)
    assert all(type(p) is nn.Parameter for p in dst.parameters())
    if overwrite:
        clobber(path)
    for m in (src, dst):
        torch.manual_seed(1)
        train(m, torch.optim.AdamW(m.parameters()), 2)
    same(dst.state_dict(), src.state_dict())


@pytest.mark.parametrize("fate", ["deleted", "overwritten"])
@pytest.mark.parametrize("impl", ["single", "foreach", "fused"])
@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.AdamW])
def test_resume_is_bit_identical(trip, path, cls, impl, fate):
    def build(seed):
        m = net(seed)
        o = cls(m.parameters(), lr=1e-2, **({"foreach": False} if impl == "single" else {impl: True}))
        return m, o, torch.optim.lr_scheduler.StepLR(o, 2, 0.5), torch.amp.GradScaler("cpu", growth_interval=2)

    a = build(0)
    train(a[0], a[1], 3, *a[2:])
    ck = trip({"parts": [x.state_dict() for x in a], "rng": torch.get_rng_state()})
    train(a[0], a[1], 3, *a[2:])
    b = build(1)
    for x, sd in zip(b, ck["parts"], strict=True):
        x.load_state_dict(sd)
    torch.set_rng_state(ck["rng"])
    {"deleted": os.remove, "overwritten": clobber}[fate](path)
    train(b[0], b[1], 3, *b[2:])
    same(b[0].state_dict(), a[0].state_dict())
    same(b[1].state_dict()["state"], a[1].state_dict()["state"])
    assert b[2].get_last_lr() == a[2].get_last_lr() and b[3].get_scale() == a[3].get_scale()
    assert all(type(v) is torch.Tensor for s in b[1].state.values() for v in s.values())


def test_rng_state(trip):
    g = torch.Generator().manual_seed(5)
    ck = trip({"global": torch.get_rng_state(), "g": g.get_state()})
    want = torch.rand(3), torch.rand(3, generator=g)
    torch.set_rng_state(ck["global"])
    same((torch.rand(3), torch.rand(3, generator=torch.Generator().set_state(ck["g"]))), want)


def test_parameter(trip, path):
    p = nn.Parameter(trip({"t": ref()})["t"])
    assert type(p) is nn.Parameter and p.is_leaf and p.requires_grad
    clobber(path)
    p.square().sum().backward()
    same(p.grad, 2 * ref())


@pytest.mark.parametrize("overwrite", [False, True])
def test_param_data_assignment(trip, path, overwrite):
    p = nn.Parameter(torch.zeros(192, 128))
    p.data = trip({"t": ref()})["t"]
    if overwrite:
        clobber(path)
    p.sum().backward()
    torch.optim.SGD([p], lr=1).step()
    same(p.detach(), ref() - 1)


def test_requires_grad_leaf(trip):
    t = trip({"t": ref()})["t"].requires_grad_()
    t[:].float().square().sum().backward()
    same(t.grad, 2 * ref())
    torch.optim.SGD([t], lr=0.5).step()
    same(t.detach(), torch.zeros(192, 128))


def test_tied_weights(trip):
    def build():
        m = nn.Sequential(nn.Embedding(192, 128), nn.Linear(128, 192, bias=False))
        m[1].weight = m[0].weight
        return m

    src = build()
    sd = trip(src.state_dict())
    with torch.device("meta"):
        dst = build()
    dst.load_state_dict(sd, assign=True)
    assert dst[0].weight.data_ptr() == dst[1].weight.data_ptr()
    same(dst.state_dict(), src.state_dict())


def test_tied_entries_see_each_others_writes(trip):
    t = ref()
    ck = trip({"a": t, "b": t.detach()})
    ck["a"].add_(1)
    same(ck["b"], ref() + 1)


def test_compile_with_assigned_weights(trip):
    src = net().eval()
    sd = trip(src.state_dict())
    with torch.device("meta"):
        dst = net().eval()
    dst.load_state_dict(sd, assign=True)
    x = torch.randn(4, 128)
    torch.compiler.reset()
    out = torch.compile(dst, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(out, src(x))
    out.sum().backward()
    assert dst[0].weight.grad is not None
