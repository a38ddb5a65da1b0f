"""Writing: never silently lost."""

import pytest
import torch
from helpers import torch_from
from scenarios import linux, ref, same
from torch import nn

import h5ckpt


def _set_data(t):
    t.data = torch.ones(3)


def _batch_norm(t):  # mutates running stats although its schema does not say so
    nn.functional.batch_norm(ref(), t[0], t[1], training=True)


WRITES = {
    "add_": lambda t: t.add_(1),
    "iadd": lambda t: t.__iadd__(t),
    "setitem": lambda t: t.__setitem__(0, 1),
    "setitem_mask": lambda t: t.__setitem__(t > 5, 0),
    "row_zero_": lambda t: t[1].zero_(),
    "view_mul_": lambda t: t.view(-1).mul_(2),
    "reshape_mul_": lambda t: t.reshape(-1).mul_(2),
    "transposed": lambda t: t.T[3].fill_(7),
    "chunk": lambda t: t.chunk(2)[1].neg_(),
    "data_mul_": lambda t: t.data.mul_(2),
    "detach_mul_": lambda t: t.detach().mul_(2),
    "contiguous_mul_": lambda t: t.contiguous().mul_(2),
    "copy_": lambda t: t.copy_(torch.ones(128)),
    "out": lambda t: torch.add(ref(), 1, out=t),
    "foreach": lambda t: torch._foreach_mul_([t[:5], t[5:]], 3),
    "init": lambda t: nn.init.constant_(t, 2),
    "t_": lambda t: t.t_(),
    "unsqueeze_": lambda t: t.unsqueeze_(0),
    "resize_": lambda t: t.resize_(5, 2),
    "set_": lambda t: t.set_(torch.ones(3)),
    "set_data": _set_data,
    "batch_norm": _batch_norm,
    "apply_": lambda t: t[0].apply_(lambda x: x + 1),
    "dlpack": lambda t: torch.from_dlpack(t).add_(1),
    "float_noop": lambda t: t.float().mul_(2),
    "einsum_view": lambda t: torch.einsum("ij->ji", t).mul_(2),
    "unsafe_chunk": lambda t: t.unsafe_chunk(2)[1].zero_(),
    "alias_by_set_": lambda t: torch.empty(0).set_(t).mul_(2),
}


@pytest.mark.parametrize("inference", [False, True], ids=["normal", "inference"])
@pytest.mark.parametrize("name", WRITES)
def test_write(trip, path, name, inference):
    t, want = trip({"t": ref()})["t"], ref()
    with torch.inference_mode(inference):
        WRITES[name](t)
        WRITES[name](want)
    same(t, want)
    same(h5ckpt.load(path, map_location="cpu")["t"], ref())  # the file is never written


def test_earlier_view_sees_later_write(trip):
    t = trip({"t": ref()})["t"]
    row = t[2]
    assert t.add_(1) is t
    same(row, ref()[2] + 1)


@linux
@torch_from("2.8", "gloo's destructor can deadlock on the GIL")
def test_collective_writes_into_loaded_tensor(trip, monkeypatch):
    dist = torch.distributed
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("needs gloo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    t = trip({"t": ref()})["t"]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_gather([t], -ref())  # c10d schemas do not declare their writes
    finally:
        dist.destroy_process_group()
    same(t, -ref())


def test_numpy_write_is_kept_or_refused(trip):
    t = trip({"t": ref()})["t"]
    try:
        t.numpy()[0, 0] = 5
    except ValueError:
        assert t[0, 0] == 0
    else:
        assert t[0, 0] == 5


def test_edit_and_save_over_the_same_path(trip, path):
    ck = trip({"a": ref(), "b": ref() + 1})
    ck["a"][0] = -1
    h5ckpt.save(ck, path)
    want = {"a": ref(), "b": ref() + 1}
    want["a"][0] = -1
    same(h5ckpt.load(path, map_location="cpu"), want)
    same(ck, want)
