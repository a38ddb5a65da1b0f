"""`load_state_dict(h5ckpt.load(file))`, whose copies are taken before torch dispatches them."""

import contextlib

import pytest
import torch
from helpers import assert_same, assert_same_tensors, damage, run_python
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


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40)) for _ in range(4)))


def with_a_hook_that_reads_ahead(model):
    model[1].register_load_state_dict_post_hook(lambda *_: setattr(model, "old", model[2][0].bias.detach().clone()))


def with_a_hook_that_drops_a_key(model):
    model[2].register_load_state_dict_pre_hook(lambda _, state, prefix, *rest: state.pop(f"{prefix}0.weight"))


def with_a_hook_that_replaces_a_parameter(model):
    model.old = [model[3][0].weight]
    model[1].register_load_state_dict_post_hook(
        lambda *_: setattr(model[3][0], "weight", nn.Parameter(torch.ones(40, 40)))
    )


def with_tied_weights(model):
    model[3][0].weight = model[1][0].weight


def with_overlapping_views(model):
    flat = torch.zeros(2000)
    model[0][0].weight.data, model[2][0].weight.data = flat[:1600].view(40, 40), flat[400:].view(40, 40)


def with_a_wrong_shape(model):
    model[1][0].bias = nn.Parameter(torch.zeros(3))


@pytest.mark.parametrize("change", [function for name, function in vars().items() if name.startswith("with_")])
def test_copies_that_are_made_together_end_as_those_of_torch(path, change):
    h5ckpt.save(layers(0), path)
    outcomes = []
    for where in ("cpu", None):
        change(model := layers(1))
        with contextlib.suppress(RuntimeError):
            model.load_state_dict(h5ckpt.load(path, where), strict=False)
        outcomes.append([model.state_dict(), getattr(model, "old", None)])
    assert_same(*outcomes)


def test_a_module_is_restored_in_one_pass(path, watch_reads):
    h5ckpt.save(layers(0), path)
    state, model = h5ckpt.load(path), layers(1)
    reads = watch_reads()
    model.load_state_dict(state)
    assert len(reads) == 1
    assert_same(model.state_dict(), layers(0).state_dict())


def test_damage_is_reported_for_its_own_key_and_the_rest_is_restored(path):
    h5ckpt.save(layers(0), path)
    damage(path, "2.0.weight")
    with pytest.raises(RuntimeError, match='While copying the parameter named "2.0.weight"') as raised:
        (model := layers(1)).load_state_dict(h5ckpt.load(path))
    assert str(raised.value).count("While copying") == 1
    assert_same(model[3].state_dict(), layers(0)[3].state_dict())
