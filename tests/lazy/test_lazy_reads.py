"""Reading."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scenarios import clobber, net, ref, same, via_torch
from torch import nn

READS = {
    "numpy": lambda t: torch.tensor(t.numpy()),
    "asarray": lambda t: torch.tensor(np.asarray(t)),
    "tolist": lambda t: torch.tensor(t.tolist()),
    "item": lambda t: t[3, 4].item(),
    "float": lambda t: float(t[3, 4]),
    "list_of_scalars": lambda t: torch.tensor([t[0, 1], t[1, 1]]),
    "dlpack": lambda t: torch.from_dlpack(t),
    "np_dlpack": lambda t: torch.tensor(np.from_dlpack(t)),
    "to_dtype": lambda t: t.to(torch.bfloat16),
    "to_cpu": lambda t: t.to("cpu"),
    "contiguous": lambda t: t.t().contiguous(),
    "contiguous_noop": lambda t: t.contiguous(),
    "detach": lambda t: t.detach(),
    "clone": lambda t: t.clone(),
    "reshape_copy": lambda t: t.t().reshape(-1),
    "strided": lambda t: t[5:90:7, 3::2],
    "empty_slice": lambda t: t[4:4],
    "fancy": lambda t: t[torch.tensor([7, 1])],
    "mask": lambda t: t[t > 3000],
    "bitcast": lambda t: t[2:].view(torch.int16),
    "complex": lambda t: torch.view_as_complex(t.view(-1, 2)).conj().imag + 0,
    "chunk": lambda t: t.chunk(3),
    "iterate": lambda t: list(t[:3]),
    "expand": lambda t: t[1].expand(3, -1),
    "cat": lambda t: torch.cat([t, t[:2]]),
    "matmul": lambda t: t[:4, :4] @ t[:4, :4].T,
    "as_tensor": lambda t: torch.as_tensor(t),
    "torch_asarray": lambda t: torch.asarray(t, copy=True),
    "zeros_like": lambda t: torch.zeros_like(t),
    "set_": lambda t: torch.empty(0).set_(t),
    "storage": lambda t: torch.empty(0).set_(t.untyped_storage(), t.storage_offset(), t.shape),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "torch_save": via_torch,
}


@pytest.mark.parametrize("inference", [False, True], ids=["normal", "inference"])
@pytest.mark.parametrize("name", READS)
def test_read(trip, name, inference):
    t, want = trip({"t": ref()})["t"], ref()
    with torch.inference_mode(inference):
        same(READS[name](t), READS[name](want))


def test_load_inside_inference_mode(trip):
    src, dst = net(0), net(1)
    with torch.inference_mode():
        sd = trip(src.state_dict())
        dst.load_state_dict(sd)
        sd["0.weight"][0].zero_()
        assert not sd["0.weight"][0].any()
    same(dst.state_dict(), src.state_dict())


def test_looks_like_a_tensor(trip):
    ck = trip({"t": ref(), "loss": torch.tensor(0.25)})
    t = ck["t"]
    assert isinstance(t, torch.Tensor) and not isinstance(t, nn.Parameter)
    assert (t.shape, t.dtype, t.device.type, len(t)) == ((192, 128), torch.float32, "cpu", 192)
    assert torch.equal(t, ref()) and not torch.equal(t, ref() + 1)
    assert "tensor" in repr(t).lower() and f"{t}" == str(t)
    assert f"{ck['loss']:.2f} {t[0, 1]:.3f}" == "0.25 0.125"


def test_data_ptr_is_real_and_stable(trip):
    import ctypes

    ck = trip({"a": ref(), "b": ref() + 1})
    ptr = ck["b"].data_ptr()
    ck["a"].add(5)  # would reuse a freed buffer
    assert 0 != ck["a"].data_ptr() != ptr == ck["b"].data_ptr()
    assert ctypes.c_float.from_address(ptr + 4).value == 1.125


def test_pin_memory(trip):
    t = trip({"t": ref()})["t"]
    assert not t.is_pinned()
    if torch.cuda.is_available():
        pinned = t.pin_memory()
        assert pinned.is_pinned() and torch.equal(pinned, ref())


@pytest.mark.parametrize("name", ["clone", "deepcopy", "to_cpu"])
def test_copies_outlive_the_file(trip, path, name):
    t = READS[name](trip({"t": ref()})["t"])
    clobber(path)
    assert type(t) is torch.Tensor
    same(t, ref())


def test_convert_to_torch_save(trip):
    sd = net().state_dict()
    same(via_torch(trip({"model": sd, "step": 3})), {"model": sd, "step": 3})
