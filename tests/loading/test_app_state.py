"""`AppState` with unusual models and optimizers."""

import pytest
import torch
from helpers import assert_same_tensors, step_with
from torch import nn

import h5ckpt


def test_app_state_keeps_lazy_views_of_one_stored_tensor_apart(tmp_path):
    table = torch.arange(8.0).view(2, 4)
    h5ckpt.save({"table": table}, tmp_path / "c.h5")
    lazy, model = h5ckpt.load(tmp_path / "c.h5")["table"], nn.Linear(2, 2)
    app = h5ckpt.AppState(model, mean=None, std=None)
    app.load_state_dict({"model": model.state_dict(), "mean": lazy[0], "std": lazy[1]})
    assert [app.mean.tolist(), app.std.tolist()] == table.tolist()


class CountingSGD(torch.optim.SGD):
    def step(self):
        super().step()
        self.state["k"] = self.state.get("k", 0) + 1


def test_app_state_round_trips_an_optimizer_with_global_state(tmp_path):
    def build():
        model = nn.Linear(3, 3, bias=False)
        return h5ckpt.AppState(model, CountingSGD(model.parameters(), lr=0.1, momentum=0.9))

    old, new = build(), build()
    for _ in range(2):
        step_with(old.optimizer, {old.model: 1.0})
    h5ckpt.save(old, tmp_path / "c.h5")
    h5ckpt.load_into(new, tmp_path / "c.h5")
    assert new.optimizer.state["k"] == 2
    assert_same_tensors(new.optimizer.state[new.model.weight], old.optimizer.state[old.model.weight])


@pytest.mark.filterwarnings("ignore")
def test_app_state_loads_its_own_checkpoint_of_a_quantization_aware_model(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(4, 3))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
        return torch.ao.quantization.prepare_qat(model)

    old, new = build(), build()
    old(torch.randn(5, 4))
    build().load_state_dict(old.state_dict())
    h5ckpt.save(h5ckpt.AppState(old), tmp_path / "c.h5")
    h5ckpt.load_into(h5ckpt.AppState(new), tmp_path / "c.h5")
    assert_same_tensors(new.state_dict(), old.state_dict())


def test_app_state_unwraps_a_compiled_module_inside_a_checkpoint_wrapper(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layer, plain = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3))
    wrapped = nn.Sequential(checkpoint_wrapper(torch.compile(layer, backend="eager")))
    h5ckpt.save(h5ckpt.AppState(wrapped), tmp_path / "c.h5")
    h5ckpt.load_into(h5ckpt.AppState(plain), tmp_path / "c.h5")
    assert_same_tensors(plain[0].state_dict(), layer.state_dict())
