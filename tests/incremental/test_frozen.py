"""`frozen=True` saves the right values after any kind of write."""

import gc
import weakref

import pytest
import torch
from helpers import assert_same_tensors, run_ranks
from torch import nn

import h5ckpt


def open_run(folder, **options):
    return h5ckpt.CheckpointManager(folder, incremental=True, fsync=False, args=h5ckpt.SaveArgs(frozen=True), **options)


def check_saves(folder, state, change):
    with open_run(folder) as run:
        for step in range(4):
            run.save(step, state()).result()
            assert_same_tensors(run.load(step, "cpu"), state())
            if step:
                change()


@pytest.mark.parametrize("heap", ["visible", "frozen"])
def test_batch_norm_statistics(tmp_path, heap, request):
    model = nn.Sequential(nn.Conv2d(3, 8192, 1), nn.BatchNorm2d(8192)).requires_grad_(False)
    if heap == "frozen":
        gc.freeze()
        request.addfinalizer(gc.unfreeze)
    check_saves(tmp_path, model.state_dict, lambda: model(torch.randn(2, 3, 2, 2)))


def test_batch_norm_statistics_outside_any_module(tmp_path):
    state = {"mean": torch.zeros(2048), "variance": torch.ones(2048)}
    check_saves(
        tmp_path, lambda: state, lambda: nn.functional.batch_norm(torch.randn(4, 2048), *state.values(), training=True)
    )


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_layer_that_a_fused_optimizer_trains_only_between_saves(tmp_path, kind):
    model = nn.Linear(100, 100).requires_grad_(False)
    optimizer = kind(model.parameters(), lr=0.1, fused=True)

    def train():
        model.requires_grad_(True)(torch.randn(100)).sum().backward()
        optimizer.step()
        model.requires_grad_(False).zero_grad()

    check_saves(tmp_path, lambda: {**model.state_dict(), **optimizer.state.get(model.weight, {})}, train)


def test_a_parameter_that_is_stepped_without_an_optimizer(tmp_path):
    from torch.optim.sgd import sgd

    model, settings = nn.Linear(100, 100), {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False}

    @torch.no_grad()
    def train():
        sgd([model.weight], [torch.ones(100, 100)], [None], fused=True, lr=0.1, maximize=False, **settings)

    check_saves(tmp_path, model.state_dict, train)


@pytest.mark.parametrize("is_built_once", [False, True])
def test_a_state_of_data_whose_parameters_are_written_normally(tmp_path, is_built_once):
    weight = nn.Linear(100, 100).requires_grad_(False).weight
    once = {"w": weight.data}
    check_saves(tmp_path, lambda: once if is_built_once else {"w": weight.data}, lambda: weight[3, 3].add_(1))


def test_a_module_can_still_swap_its_tensors(tmp_path, request):
    model = nn.Linear(100, 100).requires_grad_(False)
    model.register_buffer("codes", torch.zeros(100, 100, dtype=torch.int32))
    torch.__future__.set_swap_module_params_on_conversion(True)
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))

    def change():
        model.to("cpu").load_state_dict({name: tensor + 1 for name, tensor in model.state_dict().items()})

    check_saves(tmp_path, model.state_dict, change)


def test_a_parameter_that_is_written_after_it_has_left_its_module(tmp_path):
    model = nn.Linear(100, 100).requires_grad_(False)
    weight = model.weight

    def change():
        model.weight = None
        weight[3, 3].add_(1)

    check_saves(tmp_path, lambda: {"w": weight.data}, change)


def test_an_unrelated_module_with_methods_of_its_own(tmp_path):
    class Odd(nn.Module):
        def named_buffers(self):
            return iter(())

    state, _ = {"w": torch.zeros(100, 100)}, Odd()
    check_saves(tmp_path, lambda: state, lambda: state["w"].add_(1))


def test_a_tensor_that_other_processes_may_write(tmp_path):
    state = {"w": torch.zeros(100, 100).share_memory_()}
    check_saves(tmp_path, lambda: state, lambda: state["w"].data[3, 3].add_(1))  # which no counter here sees


@pytest.mark.parametrize("how", ["data", "numpy", "swap"])
def test_a_write_that_no_version_counter_sees(tmp_path, how):
    state = {"average": torch.arange(10_000.0).view(100, 100)}
    values = state["average"].numpy()
    changes = {
        "data": lambda: state["average"].data[7, 7].neg_(),
        "numpy": lambda: values.__imul__(0.5),
        "swap": lambda: values.__setitem__([1, 2], values[[2, 1]]),
    }
    check_saves(tmp_path, lambda: state, changes[how])


def save_around_a_broadcast(rank, folder):
    state = {"teacher": torch.zeros(100, 100)}
    size = torch.distributed.get_world_size()
    with open_run(folder, sharded=True) as run:
        run.save(1, state).result(), run.save(2, state).result()
        torch.distributed.all_gather_into_tensor(state["teacher"], torch.ones(100 // size, 100))
        run.save(3, state)
        return run.load(3, "cpu")["teacher"].sum().item()


@pytest.mark.parametrize("size", [1, 2])
def test_a_tensor_that_a_collective_writes(tmp_path, size):
    assert run_ranks(size, save_around_a_broadcast, tmp_path) == [10_000] * size


def test_a_frozen_backbone_is_not_staged_beside_a_head_that_trains_and_is_not_kept_alive(tmp_path):
    model = nn.Sequential(nn.Linear(1000, 1000).requires_grad_(False), nn.Linear(1000, 10))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with h5ckpt.Saver(worker="thread") as saver, open_run(tmp_path, saver=saver) as run:
        for step in range(4):
            (stager := saver._engine.resources.stager).drop_memory()
            assert run.save(step, model).result().reused_bytes >= 4e6 * bool(step)
            assert (sum(len(arena.view) for arena in stager._arenas) < 4e6) == bool(step)
            assert_same_tensors(run.load(step, "cpu"), model.state_dict())
            model(torch.randn(1000)).sum().backward()
            optimizer.step()
        storage = weakref.ref(model[0].weight.untyped_storage())
        del model, optimizer
        gc.collect()
        assert storage() is None
