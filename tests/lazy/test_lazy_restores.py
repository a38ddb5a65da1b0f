"""`load_state_dict(h5ckpt.load(file))`, whose copies are taken before torch dispatches them."""

import pytest
import torch
from helpers import assert_same_tensors, run_python
from torch import nn

import h5ckpt


@pytest.fixture
def saved(path):
    h5ckpt.save(state := nn.Linear(3, 3).state_dict(), path)
    return state


def test_a_fresh_process_imports_neither_dtensor_nor_sympy(path):
    code = """
        import sys, torch, h5ckpt
        saved, model = (torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)) for _ in range(2))
        h5ckpt.save(saved.state_dict(), sys.argv[1])
        model.load_state_dict(h5ckpt.load(sys.argv[1]))
        assert model[0].weight.equal(saved[0].weight)
        model.bfloat16().load_state_dict(h5ckpt.load(sys.argv[1]))
        h5ckpt.load_into(model, sys.argv[1])
        print([name for name in ("sympy", "torch.distributed.tensor") if name in sys.modules])
    """
    assert run_python(code, path).stdout.strip() == "[]"


def test_autograd_sees_the_write(saved, path):
    model = nn.Linear(3, 3)
    loss = model(torch.ones(3, requires_grad=True)).sum()
    model.load_state_dict(h5ckpt.load(path))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_are_written_only_in_inference_mode(saved, path):
    with torch.inference_mode():
        model = nn.Linear(3, 3)
        model.load_state_dict(h5ckpt.load(path))
    assert_same_tensors(model.state_dict(), saved)
    with pytest.raises(RuntimeError, match="inference tensor"):
        model.load_state_dict(h5ckpt.load(path))


def test_a_subclass_gets_its_own_copy(saved, path):
    calls = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            calls.extend([] if result is NotImplemented else [function])
            return result

    model = nn.Linear(3, 3)
    model.weight = nn.Parameter(torch.zeros(3, 3).as_subclass(Watching))
    model.load_state_dict(h5ckpt.load(path))
    assert calls.count(torch.Tensor.copy_) == 1 and model.weight.tolist() == saved["weight"].tolist()


def test_other_callers_find_no_torch_function(saved, path):
    assert not torch.overrides.has_torch_function((h5ckpt.load(path)["weight"],))
