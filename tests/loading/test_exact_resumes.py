"""Modules and optimizers that `state_dict` and `load_state_dict` alone would not resume, on every route."""

import copy
import io
import itertools
from collections import OrderedDict, deque
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_same
from rule import assert_restores, check_rule, comparable, said_by
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import h5ckpt
from h5ckpt.distributed import H5StorageReader, H5StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def network(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(dtype)


def train(parts, steps):
    model, optimizer = parts["model"], parts["optimizer"]
    for number in steps:
        model.zero_grad()
        model(torch.linspace(-1, number, 8).to(next(model.parameters()).dtype)).square().mean().backward()
        optimizer.step()


@pytest.fixture(params=["file", "app", "sharded", "manager", "dcp", "accelerate"])
def move(request, tmp_path):
    """Saves a dict with a model and perhaps an optimizer, and loads it into another."""

    def move(source, target):
        saved, fresh = (h5ckpt.AppState(**parts) for parts in (source, target))
        if request.param in ("file", "app"):
            h5ckpt.async_save(saved if request.param == "app" else source, tmp_path / "a.h5").result()
            h5ckpt.load_into(fresh if request.param == "app" else target, tmp_path / "a.h5")
        elif request.param == "sharded":
            h5ckpt.distributed.save(saved, tmp_path / "step")
            h5ckpt.distributed.load(fresh, tmp_path / "step")
        elif request.param == "manager":
            with h5ckpt.CheckpointManager(tmp_path / "run") as manager:
                manager.save(1, source)
                manager.load_latest(into=target)
        elif request.param == "dcp":
            dcp.save({"app": saved}, storage_writer=H5StorageWriter(tmp_path / "dcp"))
            dcp.load({"app": fresh}, storage_reader=H5StorageReader(tmp_path / "dcp"))
        else:
            from h5ckpt.accelerate import load_state, save_state

            save_state(accelerator_with(source), tmp_path / "state").result()
            load_state(accelerator_with(target), tmp_path / "state")

    if request.param == "accelerate":
        pytest.importorskip("accelerate")
    return move


def accelerator_with(parts):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    accelerator.prepare_model(parts["model"], device_placement=False)
    if "optimizer" in parts:
        accelerator.prepare_optimizer(parts["optimizer"], device_placement=False)
    return accelerator


def assert_resumes(build, move, steps_before=0):
    first, second = build(0), build(1)
    train(first, range(3))
    train(second, range(steps_before))
    assert said_by(lambda: move(first, second)) == []
    for parts in (first, second):
        train(parts, range(3, 6))
    assert_same(*(comparable({name: part.state_dict() for name, part in side.items()}) for side in (second, first)))


class Scaled(nn.Linear):
    """Writes a key that it never reads."""

    def __init__(self, scale, is_copied=False):
        super().__init__(2, 2)
        self.scale, self.is_copied = torch.tensor([scale]), is_copied

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight.scale"] = self.scale.clone() if self.is_copied else self.scale


@pytest.mark.parametrize("wrap", [nn.Sequential, checkpoint_wrapper])
def test_a_key_that_its_module_does_not_read_is_restored(move, wrap):
    target = Scaled(1.0)
    assert said_by(lambda: move({"model": wrap(Scaled(3.0))}, {"model": wrap(target)})) == []
    assert target.scale.item() == 3


def test_such_a_key_fails_a_strict_load_if_it_is_out_of_reach_and_differs(path):
    assert_restores(Scaled(3.0), Scaled(3.0, is_copied=True), path)
    with pytest.raises(h5ckpt.CheckpointError, match="'weight.scale'.*does not read them back.*partly written"):
        h5ckpt.load_into(Scaled(1.0, is_copied=True), path)
    with pytest.warns(UserWarning, match="'weight.scale'"):
        assert h5ckpt.load_into(Scaled(1.0, is_copied=True), path, strict=False) == ([], ["weight.scale"])


class Prefixed(nn.Linear):
    """Never takes its prefix off again, and drops torch's answer that says so."""

    def state_dict(self, **options):
        return {f"own_{key}": value for key, value in super().state_dict(**options).items()}

    def load_state_dict(self, state, strict=True):
        super().load_state_dict(state, strict)


class WithoutKeywords(nn.Linear):
    def state_dict(self):
        return super().state_dict()

    def load_state_dict(self, state):
        super().load_state_dict(state)


class Stamped(nn.Linear):
    """Leaves out on purpose a key that it writes."""

    stamps = itertools.count()

    def state_dict(self, **options):
        return {**super().state_dict(**options), "stamp": next(self.stamps)}

    def load_state_dict(self, state, strict=True):
        super().load_state_dict({key: state[key] for key in ("weight", "bias")}, strict)


class StampedAndCopied(Stamped):
    def load_state_dict(self, state, strict=True):
        self.weight.data.copy_(state["weight"])
        self.bias.data.copy_(state["bias"])


@pytest.mark.parametrize("wrap", [lambda module: module, h5ckpt.AppState], ids=["module", "app"])
@pytest.mark.parametrize("kind", [Prefixed, WithoutKeywords, Stamped, StampedAndCopied])
def test_modules_that_override_their_state_dict_methods(path, kind, wrap):
    source, target = kind(2, 2), kind(2, 2)
    h5ckpt.save(wrap(source), path, fsync=False)
    said = said_by(lambda: h5ckpt.load_into(wrap(target), path))
    assert_same(comparable(list(target.parameters())), comparable(list(source.parameters())))
    assert ["does not read them back" in text for text in said] == [True] * (kind is StampedAndCopied)
    assert not target._load_state_dict_post_hooks


def test_the_check_of_the_rule_can_fail(path):
    class Forgetful:
        def __init__(self, count):
            self.count = count

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            pass

    with pytest.raises(AssertionError, match="count"):
        check_rule(Forgetful(1), Forgetful(2), path)


class WithMasters(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state.setdefault("phase", "warm")
            state.setdefault("seen", torch.tensor([1000])).add_(1)
            parameter.copy_(state.setdefault("master", parameter.float()).sub_(parameter.grad.float(), alpha=1e-3))


class Several(torch.optim.Optimizer):
    """One optimizer for each part of the model, behind a state dict of its own shape."""

    def __init__(self, parameters, kind=WithMasters):
        parameters = list(parameters)
        self.inner = [kind(parameters[:2]), kind(parameters[2:])]
        super().__init__(parameters, {})

    def step(self):
        for optimizer in self.inner:
            optimizer.step()

    def state_dict(self):
        return {f"part{number}": optimizer.state_dict() for number, optimizer in enumerate(self.inner)}

    def load_state_dict(self, state):
        assert list(state) == ["part0", "part1"]
        for optimizer, part in zip(self.inner, state.values(), strict=True):
            optimizer.load_state_dict(part)


def built(kind, dtype=torch.bfloat16):
    return lambda seed: {"model": (model := network(seed, dtype)), "optimizer": kind(model.parameters())}


@pytest.mark.parametrize("steps_before", [0, 1], ids=["fresh", "used"])
@pytest.mark.parametrize("kind", [WithMasters, Several, torch.optim.NAdam])
def test_state_that_is_wider_than_its_parameter_resumes_exactly(move, kind, steps_before):
    assert_resumes(built(kind), move, steps_before)


def holding(entry, dtype):
    optimizer = WithMasters([parameter := nn.Parameter(torch.ones(2, dtype=dtype))])
    optimizer.state.update({} if entry is None else {parameter: entry})
    return optimizer


@pytest.mark.parametrize("is_used", [False, True], ids=["fresh", "used"])
@pytest.mark.parametrize(
    "shape",
    [
        lambda tensor: tensor,
        lambda tensor: [tensor, tensor.bfloat16()],
        lambda tensor: {"history": deque([tensor], 3)},
        lambda tensor: {"moments": OrderedDict(first=tensor)},
    ],
    ids=["tensor", "list", "deque", "ordered"],
)
def test_wider_state_is_kept_in_any_container(path, shape, is_used):
    h5ckpt.save(holding(expected := shape(torch.full((2,), 1.001)), torch.bfloat16), path, fsync=False)
    target = holding(shape(torch.zeros(2)) if is_used else None, torch.bfloat16)
    assert said_by(lambda: h5ckpt.load_into(target, path)) == []
    assert repr(*target.state.values()) == repr(expected)


@pytest.mark.parametrize("shape", [lambda tensor: tensor, lambda tensor: [tensor]], ids=["tensor", "list"])
def test_narrower_state_is_widened_only_if_the_save_has_cast_it(path, shape):
    moment = torch.rand(2).bfloat16()
    assert_restores(holding({"moment": shape(moment)}, torch.float32), holding(None, torch.float32), path)
    source, target = holding({"moment": shape(moment.float())}, torch.float32), holding(None, torch.float32)
    h5ckpt.save(source, path, args=h5ckpt.SaveArgs(dtype=torch.bfloat16))
    assert said_by(lambda: h5ckpt.load_into(target, path)) == []
    assert_same(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("steps_before", [0, 1], ids=["fresh", "used"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, lambda parameters: Several(parameters, torch.optim.Adam)])
def test_state_that_has_to_be_cut_is_refused_before_any_write(path, kind, steps_before):
    source, target = built(kind, torch.float32)(0), built(kind)(1)
    train(source, range(2))
    train(target, range(steps_before))
    h5ckpt.save(source, path)
    before = comparable(target["model"].state_dict())
    with pytest.raises(h5ckpt.CheckpointError, match="'exp_avg_sq' of 'optimizer' would be cut from torch.float32"):
        h5ckpt.load_into(target, path)
    assert_same(comparable(target["model"].state_dict()), before)
    with pytest.warns(UserWarning, match="not restored exactly"):
        h5ckpt.load_into(target, path, strict=False)
    train(target, range(1))


def test_state_goes_along_with_a_parameter_that_the_load_casts(path):
    class Subclass(torch.optim.Adam):
        def step(self):
            super().step()

    source, target = built(Subclass, torch.float32)(0), built(Subclass)(1)
    train(source, range(2))
    h5ckpt.save(source, path)
    with pytest.warns(UserWarning, match="would be cut"):
        h5ckpt.load_into(target, path, strict=False)
    train(target, range(1))


def test_dcps_own_reader_cannot_drop_the_state_of_a_fresh_optimizer_of_its_own_shape(tmp_path):
    source, target = (built(Several)(seed) for seed in (0, 1))
    train(source, range(1))
    dcp.save({"app": h5ckpt.AppState(**source)}, checkpoint_id=tmp_path)
    with pytest.raises(BaseException, match="saved but not read"):
        dcp.load({"app": h5ckpt.AppState(**target)}, checkpoint_id=tmp_path)


@pytest.mark.parametrize("wrapped_seeds", [{0}, {1}, {0, 1}], ids=str)
def test_fabrics_wrappers_share_checkpoints_with_plain_objects(path, wrapped_seeds):
    fabric = pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu", devices=1)

    def build(seed):
        parts = built(torch.optim.AdamW, torch.float32)(seed)
        return dict(zip(parts, fabric.setup(*parts.values()), strict=True)) if seed in wrapped_seeds else parts

    def move(source, target):
        h5ckpt.save(h5ckpt.AppState(**source), path)
        h5ckpt.load_into(h5ckpt.AppState(**target), path)

    assert_resumes(build, move)
    assert list(h5ckpt.load(path)["optimizer"]["state"]) == list(network(0).state_dict())


def test_older_files_with_the_name_of_fabrics_wrapper_still_load(path):
    source, target = (built(torch.optim.AdamW)(seed) for seed in (0, 1))
    train(source, range(1))
    old = h5ckpt.AppState(**source).state_dict()
    names = [f"_forward_module.{name}" for name in old["optimizer"]["state"]]
    old["optimizer"]["state"] = dict(zip(names, old["optimizer"]["state"].values(), strict=True))
    old["optimizer"]["param_groups"][0]["params"] = old["optimizer"]["parameters_with_state"] = names
    h5ckpt.save(old, path)
    h5ckpt.load_into(h5ckpt.AppState(**target), path)
    assert_same(*(comparable(parts["optimizer"].state_dict()) for parts in (target, source)))


class WithBuffer(nn.Linear):
    """As Transformer Engine keeps its scales."""

    history = b""

    def get_extra_state(self):
        return io.BytesIO(self.history)

    def set_extra_state(self, state):
        self.history = state.read()


def test_extra_state_in_a_bytes_io(move):
    source, target = WithBuffer(2, 2), WithBuffer(2, 2)
    source.history = bytes(range(200)) * 50
    assert said_by(lambda: move({"model": source}, {"model": target})) == []
    assert target.history == source.history


@pytest.mark.parametrize("save", [h5ckpt.save, torch.save])
def test_a_bytes_io_keeps_its_position(path, save):
    (buffer := io.BytesIO(b"abcdef")).seek(2)
    save({"buffer": buffer}, path)
    assert h5ckpt.load(path)["buffer"].read() == b"cdef"


def offloaded(model, how, folder):
    accelerate = pytest.importorskip("accelerate")
    if how == "memory":
        return accelerate.cpu_offload(model, torch.device("cpu"), offload_buffers=True)
    places, index = {"0": "cpu", "1": "cpu", "2": "disk"}, None
    if how == "safetensors":
        folder.mkdir()
        pytest.importorskip("safetensors.torch").save_file(model.state_dict(), file := str(folder / "m.safetensors"))
        index = {key: {"safetensors_file": file, "weight_name": key} for key in ("2.weight", "2.bias")}
    return accelerate.dispatch_model(model, places, "cpu", offload_dir=folder, offload_index=index)


@pytest.mark.parametrize("how", ["memory", "disk", "safetensors"])
def test_offloaded_weights_are_saved_and_restored(tmp_path, move, how):
    source, target = (offloaded(network(seed), how, tmp_path / str(seed)) for seed in (0, 1))
    files = {file: file.read_bytes() for file in tmp_path.glob("1/*")}
    assert said_by(lambda: move({"model": source}, {"model": target})) == []
    for _ in range(2):
        assert_same(target(torch.ones(8)).detach(), network(0)(torch.ones(8)).detach())
    assert target[2].weight.is_meta and {file: file.read_bytes() for file in tmp_path.glob("1/*")} == files


@pytest.mark.parametrize("how", ["memory", "disk"])
def test_an_offloaded_model_with_a_tie_shares_files_with_a_plain_one(tmp_path, path, how):
    def build(seed):
        model = network(seed, torch.bfloat16)
        model[2].weight = model[0].weight
        return model

    h5ckpt.save(build(0), path)
    h5ckpt.load_into(model := offloaded(build(1), how, tmp_path / "off"), path)
    batch = torch.ones(8).bfloat16()
    assert_same(model(batch).detach(), build(0)(batch).detach())
    h5ckpt.save(model, path)
    assert_same(comparable(h5ckpt.load(path, "cpu")), comparable(build(0).state_dict()))


def test_saving_the_state_dict_of_an_offloaded_model_is_refused_and_so_is_such_a_file(tmp_path, path):
    model = offloaded(network(0), "disk", tmp_path / "off")
    with pytest.raises(h5ckpt.UnsupportedTypeError, match="'model' has tensors on the meta device.*AppState"):
        h5ckpt.save({"model": model.state_dict()}, path)
    h5ckpt.save(h5ckpt.AppState(model), Path(path).with_suffix(".pt"))
    assert_same(dict(torch.load(Path(path).with_suffix(".pt"))["model"]), dict(network(0).state_dict()))
    h5ckpt.save({"model": dict(model.state_dict())}, path)
    before = copy.deepcopy(model(torch.ones(8)).detach())
    with pytest.raises(h5ckpt.CheckpointError, match="without values"):
        h5ckpt.load_into({"model": model}, path)
    assert_same(model(torch.ones(8)).detach(), before)
