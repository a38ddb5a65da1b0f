import io
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
import training
from helpers import ROOT, assert_same, run_ranks, torch_from
from training import build, train, whole_state

import h5ckpt
from h5ckpt.distributed import H5StorageReader, H5StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_fsdp_ddp_and_tensor_parallel_resume_exactly_under_torchrun(tmp_path):
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT)]),
    }
    command = [sys.executable, "-m", "torch.distributed.run", *launch, training.__file__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)
    assert done.returncode == 0 and done.stdout.count(" resumed on rank") == 6, done.stderr


def save_trained(rank, kind, folder):
    app, file = build(kind, 0), io.BytesIO()
    train(app, 2)
    h5ckpt.distributed.save(app, folder)
    torch.save(whole_state(app), file)
    return file.getvalue()


@pytest.fixture(scope="module")
def from_four(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    return folder, run_ranks(4, save_trained, "fsdp", folder)[0]


def load_on_other_ranks(rank, kind, folder, expected):
    app = build(kind, 1)
    with pytest.raises(
        h5ckpt.CheckpointError, match="'rng' was saved once for each of 4 ranks.*\n.*skip_per_rank=True"
    ):
        h5ckpt.distributed.load(app, folder)
    assert app.step == 0
    assert h5ckpt.distributed.load(app, folder, skip_per_rank=True) == ([], ["rng"])
    assert_same(whole_state(app), torch.load(io.BytesIO(expected)))
    train(app, 1)


@pytest.mark.parametrize(("ranks", "kind"), [(3, "fsdp"), (2, "tp"), (2, "ddp"), (1, "fsdp"), (0, "plain")])
def test_a_save_on_four_ranks_loads_on_fewer(from_four, ranks, kind):
    run_ranks(ranks, load_on_other_ranks, kind, *from_four) if ranks else load_on_other_ranks(0, kind, *from_four)


def test_one_plain_process_gets_the_whole_tree(from_four, mode):
    folder, expected = from_four[0], torch.load(io.BytesIO(from_four[1]))
    loaded = h5ckpt.load(folder, mode)
    assert len({state["torch"].numpy().tobytes() for state in loaded.pop("rng")}) == 4
    assert (type(loaded["model"]["up.weight"]) is torch.Tensor) == (mode == "cpu")
    assert_same({**loaded, "model": dict(loaded["model"])}, {**expected, "model": dict(expected["model"])})
    assert "unused.weight" not in loaded["optimizer"]["state"]
    model = training.Net()
    h5ckpt.load_into(model, folder, key="model")
    assert_same(dict(model.state_dict()), dict(expected["model"]))
    assert h5ckpt.inspect(folder).tensors["model/head.weight"].tied_to == "model/embed.weight"


@pytest.mark.parametrize("save", [h5ckpt.save, h5ckpt.distributed.save])
def test_a_fresh_optimizer_stays_fresh(path, save):
    fresh, used = build("plain", 0), build("plain", 1)
    before = whole_state(fresh)
    save(fresh, path)
    assert not fresh.optimizer.state and all(parameter.grad is None for parameter in fresh.model.parameters())
    train(used, 1)
    h5ckpt.distributed.load(used, path)
    assert not used.optimizer.state
    assert_same(whole_state(used), before)


def test_optimizer_state_follows_names_not_positions(path):
    saved, target = build("plain", 0), build("plain", 1)
    train(saved, 1)
    h5ckpt.save(saved, path)
    target.optimizer = torch.optim.AdamW(reversed(list(target.model.parameters())))
    target.load_state_dict(h5ckpt.load(path))
    assert_same(target.optimizer.state[target.model.up.bias], saved.optimizer.state[saved.model.up.bias])
    target.optimizer = torch.optim.AdamW(target.model.up.parameters())
    with pytest.raises(h5ckpt.CheckpointError, match="'optimizer/param_groups'.*'down.bias'"):
        h5ckpt.load_into(target, path)


def through_stock_dcp(rank, way, folder):
    first, second = build("fsdp", 0), build("fsdp", 1)
    group = torch.distributed.new_group(backend="gloo")
    for _ in range(2):
        train(first, 1)
        expected = whole_state(first)
        if way == "save":
            dcp.save({"app": first}, storage_writer=H5StorageWriter(folder))
        else:
            options = {"process_group": group}
            if way == "PROCESS":
                options["async_checkpointer_type"] = dcp.state_dict_saver.AsyncCheckpointerType.PROCESS
            future = dcp.async_save({"app": first}, checkpoint_id=folder, storage_writer=H5StorageWriter(), **options)
            train(first, 1)
            future.result()
    dcp.load({"app": second}, storage_reader=H5StorageReader(folder))
    torch.testing.assert_close(
        whole_state(second)["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0
    )
    assert_same([whole_state(second)["model"], second.step], [expected["model"], expected["step"]])
    assert_same(h5ckpt.load(folder)["app"]["model"], dict(expected["model"]))
    train(second, 1)


@pytest.mark.parametrize(
    "way", ["save", "THREAD", pytest.param("PROCESS", marks=torch_from("2.7", "DCP has only threads"))]
)
def test_stock_dcp_calls(tmp_path, way):
    run_ranks(2, through_stock_dcp, way, tmp_path)
    assert len(os.listdir(tmp_path)) == 3
    assert not any(b'"pickle"' in file.read_bytes() for file in tmp_path.iterdir())


def test_another_reader_cannot_silently_lose_the_optimizer_state(tmp_path):
    app = build("plain", 0)
    train(app, 1)
    dcp.save({"app": app}, checkpoint_id=tmp_path)
    with pytest.raises(h5ckpt.CheckpointError, match="saved but not read.*H5StorageReader"):
        dcp.load({"app": build("plain", 1)}, checkpoint_id=tmp_path)


def test_stock_dcp_without_flattening_and_from_a_single_file(tmp_path):
    state = {"w": torch.ones(3), "nested": {0: (), 1: {}}}
    dcp.save(state, storage_writer=H5StorageWriter(tmp_path / "a"), planner=dcp.DefaultSavePlanner(False, False))
    target = {"w": torch.zeros(3), "nested": None}
    dcp.load(target, storage_reader=H5StorageReader(tmp_path / "a"), planner=dcp.DefaultLoadPlanner(False, False))
    assert_same(target, state)
    h5ckpt.save({"a": {"w": torch.arange(3.0), "n": 5}}, tmp_path / "b")
    target = {"a": {"w": torch.zeros(3), "n": 0}}
    dcp.load(target, storage_reader=H5StorageReader(tmp_path / "b"))
    assert_same(target, {"a": {"w": torch.arange(3.0), "n": 5}})
    with pytest.raises(FileNotFoundError):
        H5StorageReader(tmp_path / "c")


@pytest.mark.parametrize("stock", [False, True])
def test_further_optimizers_and_key_types_survive_a_stock_save(tmp_path, stock):
    def with_temperature(seed):
        app = build("plain", seed)
        app.temperature, app.loss = torch.nn.Parameter(torch.randn(2)), torch.nn.MSELoss()
        app.second = torch.optim.Adam([app.temperature, app.model.unused.bias])
        return app

    saved, target = with_temperature(0), with_temperature(1)
    saved.temperature.sum().backward()
    saved.second.step()
    dcp.save({"app": saved}, storage_writer=H5StorageWriter(tmp_path))
    if stock:
        dcp.load({"app": target}, storage_reader=H5StorageReader(tmp_path))
    else:
        assert h5ckpt.distributed.load({"app": target}, tmp_path, strict=False) == (["app/loss"], [])
    assert_same(list(target.second.state.values()), list(saved.second.state.values()))
    assert_same([target.temperature, target.scheduler.milestones], [saved.temperature, saved.scheduler.milestones])
