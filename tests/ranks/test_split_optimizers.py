"""Optimizers whose state is spread over the ranks."""

import importlib.util
import os
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
import training  # noqa: F401
from helpers import assert_same, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import h5ckpt
from h5ckpt.distributed import H5StorageReader, H5StorageWriter, PerRank


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def train(model, optimizer, steps):
    for number in steps:
        model.zero_grad()
        model(torch.linspace(-1, number, 8)[None]).square().mean().backward()
        optimizer.step()
    return [getattr(tensor, "full_tensor", tensor.clone)().detach() for tensor in model.parameters()]


class Nested(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.AdamW(parameters)
        super().__init__(self.inner.param_groups[0]["params"], {})

    def step(self):
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def accelerator_with(model, optimizer):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.prepare_model(model.module, device_placement=False, evaluation_mode=True)
    accelerator.prepare_optimizer(optimizer, device_placement=False)
    assert accelerator.num_processes == 2
    return accelerator


def save_with_manager(state, folder):
    with h5ckpt.CheckpointManager(folder, sharded=True) as manager:
        manager.save(1, state)


def load_with_manager(state, folder):
    with h5ckpt.CheckpointManager(folder, sharded=True) as manager:
        manager.load_latest(into=state, read_once=True)


def check_stale_state_is_refused(rank, folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def assert_refused():
        with pytest.raises(h5ckpt.UnsupportedTypeError, match="consolidate_state_dict"):
            h5ckpt.save(optimizer, file)

    file, model = folder / f"sgd-{rank}.h5", nn.parallel.DistributedDataParallel(network(0))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    for _ in range(2):  # the first time, it was consolidated before it had any state
        optimizer.consolidate_state_dict(0)
        train(model, optimizer, range(1))
        assert_refused()
        optimizer.consolidate_state_dict(0)
        for _ in range(2 * (rank == 0)):
            h5ckpt.save(optimizer, file, fsync=False)
            assert_same(h5ckpt.load(file, "cpu")["state"], optimizer.state_dict()["state"])

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    optimizer.consolidate_state_dict(0)
    for _ in range(2):  # without state, nothing goes stale
        train(model, optimizer, range(1))
        if rank == 0:
            h5ckpt.save(optimizer, file, fsync=False)


def check_a_subclass_keeps_what_it_adds(rank, folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class Scaling(ZeroRedundancyOptimizer):
        def state_dict(self):
            self.consolidate_state_dict(0)
            return {**super().state_dict(), "scale": self.scale}

        def load_state_dict(self, state):
            self.scale = state.get("scale", 1.0)
            super().load_state_dict(state)

    def build(seed):
        model = nn.parallel.DistributedDataParallel(network(seed))
        (optimizer := Scaling(model.parameters(), torch.optim.AdamW)).scale = 8.0 + seed
        return model, optimizer

    for wrap in (h5ckpt.AppState, lambda *parts: list(parts)):
        train(*(first := build(0)), range(2))
        h5ckpt.distributed.save(wrap(*first), folder / "subclass", fsync=False)
        h5ckpt.distributed.load(wrap(*(second := build(1))), folder / "subclass")
        assert second[1].scale == 8
        assert_same(train(*second, range(2, 4)), train(*first, range(2, 4)))


def resume_on_every_route(rank, folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    warnings.simplefilter("error", UserWarning)
    check_stale_state_is_refused(rank, folder)
    check_a_subclass_keeps_what_it_adds(rank, folder)

    def zero(seed):
        model = nn.parallel.DistributedDataParallel(network(seed))
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01 * (seed + 1))

    def nested(seed):
        model = fully_shard(network(seed), mesh=init_device_mesh("cpu", (2,)))
        return model, Nested(model.parameters())

    ours = h5ckpt.distributed.save, h5ckpt.distributed.load
    through_dcp = (
        lambda state, at: dcp.save(state, storage_writer=H5StorageWriter(at)),
        lambda state, at: dcp.load(state, storage_reader=H5StorageReader(at)),
    )
    routes = {
        "manager": (zero, h5ckpt.AppState, save_with_manager, load_with_manager),
        "app": (zero, h5ckpt.AppState, *ours),
        "list": (zero, lambda *parts: list(parts), *ours),
        "per-rank": (zero, lambda model, optimizer: [model, PerRank(optimizer)], *ours),
        "dcp": (zero, lambda *parts: {"app": h5ckpt.AppState(*parts)}, *through_dcp),
        "nested": (nested, h5ckpt.AppState, *ours),
    }
    if importlib.util.find_spec("accelerate"):
        from h5ckpt.accelerate import load_state, save_state

        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1"
        )
        os.environ.update(MASTER_ADDR="127.0.0.1")
        routes["accelerate"] = zero, accelerator_with, lambda *both: save_state(*both).result(), load_state
    for name, (build, wrap, save, load) in routes.items():
        train(*(first := build(0)), range(2))
        save(wrap(*first), folder / name)
        expected = train(*first, range(2, 4))
        for steps_before in (0, 1):
            train(*(second := build(1)), range(steps_before))
            load(wrap(*second), folder / name)
            assert_same(train(*second, range(2, 4)), expected, name)

    model, optimizer = zero(0)
    train(model, optimizer, range(2))
    optimizer.consolidate_state_dict(0)
    if rank == 0:
        h5ckpt.save(h5ckpt.AppState(model, optimizer), folder / "whole.h5")
    expected = train(model, optimizer, range(2, 4))
    with pytest.raises(h5ckpt.UnsupportedTypeError, match="'optimizer'.*consolidate_state_dict"):  # on 0, it is stale
        h5ckpt.save({"optimizer": optimizer}, folder / "part.h5")
    h5ckpt.load_into(h5ckpt.AppState(model, optimizer), folder / "whole.h5")
    assert len(optimizer.optim.state) == 2
    assert_same(train(model, optimizer, range(2, 4)), expected)
    h5ckpt.save(h5ckpt.AppState(model, optimizer).state_dict(), folder / f"part-{rank}.h5")
    return [tensor.tolist() for tensor in expected]


def test_zero_and_nested_optimizers_resume_exactly_also_without_ranks(tmp_path):
    expected, _ = run_ranks(2, resume_on_every_route, tmp_path)
    app = h5ckpt.AppState(model := network(1), torch.optim.AdamW(model.parameters()))
    h5ckpt.load_into(app, tmp_path / "app")
    assert [tensor.tolist() for tensor in train(model, app.optimizer, range(2, 4))] == expected
    with pytest.raises(h5ckpt.CheckpointError, match="no optimizer state for.*too few ranks"):
        h5ckpt.load_into(app, tmp_path / "part-0.h5")
