"""Sharded and DCP saves keep all that a plain one does."""

import uuid

import pytest
import torch
from helpers import torch_from
from torch import nn

import h5ckpt

plan_caching = torch_from("2.7", "DCP does not cache plans")


def test_sharded_save_casts_only_the_matching_path_of_a_shared_tensor(tmp_path):
    weight = torch.linspace(0.1, 0.9, 50)
    args = {"export/*": h5ckpt.SaveArgs(dtype=torch.bfloat16)}
    h5ckpt.distributed.save({"export": {"w": weight}, "resume": {"w": weight}}, tmp_path / "c", args=args)
    loaded = h5ckpt.load(tmp_path / "c", "cpu")
    assert (loaded["export"]["w"].dtype, loaded["resume"]["w"].dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(loaded["resume"]["w"], weight)


@pytest.mark.parametrize("trait", ["parameter", "requires_grad", "channels_last"])
def test_sharded_save_keeps_the_traits_of_a_tensor(tmp_path, trait):
    values = torch.randn(2, 3, 4, 5)
    tensor, has_trait = {
        "parameter": (nn.Parameter(values), lambda t: isinstance(t, nn.Parameter)),
        "requires_grad": (values.clone().requires_grad_(), lambda t: t.requires_grad),
        "channels_last": (values.to(memory_format=torch.channels_last), lambda t: t.stride() == (60, 1, 15, 3)),
    }[trait]
    h5ckpt.save({"t": tensor}, tmp_path / "c.h5")
    assert has_trait(h5ckpt.load(tmp_path / "c.h5", "cpu")["t"])
    h5ckpt.distributed.save({"t": tensor}, tmp_path / "c")
    loaded = h5ckpt.load(tmp_path / "c", "cpu")["t"]
    assert torch.equal(loaded, values)
    assert has_trait(loaded), "the sharded save lost it"


def test_sharded_save_applies_globs_to_keys_that_need_escaping(tmp_path):
    state, args = {"encoder/w": torch.randn(8)}, {"encoder%2Fw": h5ckpt.SaveArgs(dtype=torch.bfloat16)}
    h5ckpt.save(state, tmp_path / "c.h5", args=args)
    assert h5ckpt.load(tmp_path / "c.h5")["encoder/w"].dtype == torch.bfloat16
    h5ckpt.distributed.save(state, tmp_path / "c", args=args)
    assert h5ckpt.load(tmp_path / "c")["encoder/w"].dtype == torch.bfloat16


def state(value, count=1000):
    return {"w": torch.full((count,), float(value))}


@pytest.fixture
def caching_planner():
    from torch.distributed.checkpoint import DefaultSavePlanner

    return type(f"Planner{uuid.uuid4().hex}", (DefaultSavePlanner,), {})  # DCP keys its plan cache by class name


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("second", ["first", "second"])
@plan_caching
def test_dcp_saves_twice_with_plan_caching(tmp_path, caching_planner, second):
    import torch.distributed.checkpoint as dcp

    from h5ckpt.distributed import H5StorageWriter

    for value, name in enumerate(["first", second]):
        planner = caching_planner(enable_plan_caching=True)
        try:
            dcp.save(state(value), storage_writer=H5StorageWriter(tmp_path / name), planner=planner)
        except dcp.CheckpointException as error:
            pytest.fail(str(error)[-300:])
    assert h5ckpt.load(tmp_path / second)["w"][0] == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@plan_caching
def test_a_dcp_save_that_fails_with_plan_caching_leaves_the_old_values(tmp_path, caching_planner):
    import torch.distributed.checkpoint as dcp

    from h5ckpt.distributed import H5StorageWriter

    committed = None
    for value in (1, 2):
        try:
            planner = caching_planner(enable_plan_caching=True)
            dcp.save(state(value), storage_writer=H5StorageWriter(tmp_path), planner=planner)
            committed = value
        except dcp.CheckpointException:
            pass
    assert h5ckpt.load(tmp_path)["w"][0].item() == committed


def test_a_tensor_staged_for_dcp_keeps_its_values_for_as_long_as_it_is_held(tmp_path):
    def staged(value):
        return h5ckpt.distributed.H5StorageWriter(tmp_path).stage(state(value))["w"]

    kept = staged(1)
    address = staged(2).data_ptr()
    assert kept.sum() == 1000
    assert staged(3).data_ptr() == address, "memory that nobody holds is used again"
