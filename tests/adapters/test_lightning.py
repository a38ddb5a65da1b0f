import fractions
import functools
import http.server
import inspect
import os
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from helpers import ROOT, assert_same, names_now

import h5ckpt

RELEASED = ROOT / "tests/adapters/released_files"
pl = pytest.importorskip("lightning.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore", "error::h5ckpt.PickleWarning")


class Model(pl.LightningModule):
    def __init__(self, seed, rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))

    def training_step(self, batch, index):
        self.log("score", [1.0, 4.0, 2.0, 3.0, 0.0][self.current_epoch])
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def batches():
    return torch.utils.data.DataLoader(torch.arange(128.0).view(16, 8).sin(), 8)


def make_trainer(folder, epochs, plugin=True, save_last=True, **options):
    keeper = pl.callbacks.ModelCheckpoint(
        folder, "{epoch}", monitor="score", mode="max", save_top_k=2, save_last=save_last
    )
    plugins = [h5ckpt.lightning.H5CheckpointIO()] if plugin else []
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(max_epochs=epochs, accelerator="cpu", plugins=plugins, callbacks=[keeper], **quiet, **options)


def fit(folder, seed, epochs, resume=None, **options):
    model = Model(seed)
    make_trainer(folder, epochs, **options).fit(model, batches(), ckpt_path=resume)
    return model


def test_top_k_and_last(tmp_path):
    model = fit(tmp_path, 0, 4)
    assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert h5ckpt.inspect(tmp_path / "last.ckpt").format == "h5ckpt"
    loaded = h5ckpt.lightning.load_from_checkpoint(Model, tmp_path / "last.ckpt", rate=0.5)
    assert dict(loaded.hparams) == {"seed": 0, "rate": 0.5}
    assert_same(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("plugin", [True, False], ids=["h5ckpt", "old torch file"])
def test_resuming_is_exact(tmp_path, plugin):
    fit(tmp_path / "a", 0, 2, plugin=plugin)
    assert h5ckpt.lightning.load_from_checkpoint(Model, tmp_path / "a/last.ckpt").hparams.seed == 0
    resumed = fit(tmp_path / "a", 1, 5, tmp_path / "a/last.ckpt")
    assert_same(resumed.state_dict(), fit(tmp_path / "b", 0, 5).state_dict())


def test_removals_and_loads_wait_for_commits(tmp_path, request):
    plugin = pickle.loads(pickle.dumps(h5ckpt.lightning.H5CheckpointIO(blocking=False, compression="zstd")))
    plugin.save_checkpoint({"n": 1}, tmp_path / "old")
    plugin.teardown()
    disk = request.getfixturevalue("slow_disk")
    plugin.save_checkpoint({"n": 2}, tmp_path / "new")
    plugin.remove_checkpoint(tmp_path / "old")
    disk.reached.wait()
    assert names_now(tmp_path) == ["old"]
    disk.release_soon()
    assert plugin.load_checkpoint(tmp_path / "new", weights_only=None) == {"n": 2}
    assert os.listdir(tmp_path) == ["new"]


def test_the_old_file_stays_if_its_successor_fails(tmp_path):
    plugin = h5ckpt.lightning.H5CheckpointIO(blocking=False)
    plugin.save_checkpoint({"n": 1}, tmp_path / "old")
    plugin.save_checkpoint({"n": 2}, "/proc/no-such-folder/new")
    plugin.remove_checkpoint(tmp_path / "old")
    with pytest.raises(OSError):
        plugin.teardown()
    assert os.listdir(tmp_path) == ["old"]


def test_last_as_a_link_in_a_new_folder(tmp_path):
    fit(tmp_path / "new", 0, 2, save_last="link")
    assert (tmp_path / "new/last.ckpt").is_symlink() and h5ckpt.load(tmp_path / "new/last.ckpt")["epoch"] == 1


@pytest.mark.parametrize("start_method", ["popen", "fork"])
def test_two_ranks_resume_exactly_and_read_only_committed_files(tmp_path, start_method):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT)]),
        "TMPDIR": str(tmp_path),
    }
    command = [sys.executable, ROOT / "tests/adapters/lightning_ranks.py", tmp_path, start_method]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)
    assert done.returncode == 0 and done.stdout.count("has the best weights") == 2, done.stderr
    assert sorted(os.listdir(tmp_path / "unbroken")) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert not list(tmp_path.rglob(".temp.ckpt")), "the weights that Lightning passes to the parent are left behind"


@pytest.mark.parametrize("blocking", [None, True, False])
@pytest.mark.parametrize("save_last", [False, "link"])
def test_periodic_saves_block_only_if_that_is_set(tmp_path, monkeypatch, blocking, save_last):
    trainer, calls = make_trainer(tmp_path, 1, save_last=save_last), []
    plugin = trainer.strategy.checkpoint_io = h5ckpt.lightning.H5CheckpointIO(blocking=blocking)
    submit = plugin._engine.submit
    monkeypatch.setattr(
        plugin._engine, "submit", lambda *args, **how: calls.append(how["blocking"]) or submit(*args, **how)
    )
    trainer.fit(Model(0), batches())
    assert calls == [bool(blocking)] and (not save_last or (tmp_path / "last.ckpt").exists())


def test_a_frozen_backbone_is_written_once_across_restarts(tmp_path):
    def run(epochs, resume):
        model, trainer = Model(0), make_trainer(tmp_path, epochs)
        model.register_buffer("backbone", torch.randn(500, 500))
        trainer.strategy.checkpoint_io = h5ckpt.lightning.H5CheckpointIO(incremental=True)
        trainer.fit(model, batches(), ckpt_path=resume)
        return model

    run(2, None)
    model = run(4, tmp_path / "last.ckpt")
    assert len(list(tmp_path.glob("*.ckpt"))) == 3 and sum(map(os.path.getsize, tmp_path.iterdir())) < 1.1e6
    assert_same(h5ckpt.load(tmp_path / "last.ckpt")["state_dict"], model.state_dict())
    plugin = h5ckpt.lightning.H5CheckpointIO(incremental=True, blocking=True)
    for file in tmp_path.glob("*.ckpt"):
        plugin.remove_checkpoint(file)
    assert not os.listdir(tmp_path)


def test_messages_name_lightnings_keywords(path):
    plugin = h5ckpt.lightning.H5CheckpointIO()
    with pytest.warns(h5ckpt.PickleWarning, match="will need weights_only=False"):
        plugin.save_checkpoint({"odd": fractions.Fraction(1, 2)}, path)
    with pytest.warns(h5ckpt.PickleWarning, match="weights_only=False"):
        odd = plugin.load_checkpoint(path)["odd"]
    with pytest.raises(h5ckpt.UnsupportedTypeError, match="weights_only=False"):
        float(odd)
    assert plugin.load_checkpoint(path, weights_only=False)["odd"] == 0.5


def test_the_other_package(tmp_path):
    other = pytest.importorskip("pytorch_lightning")
    from pytorch_lightning.demos.boring_classes import BoringModel

    model, plugin = BoringModel(), h5ckpt.pytorch_lightning.H5CheckpointIO()
    options = {"max_steps": 1, "logger": False, "accelerator": "cpu", "limit_val_batches": 0}
    other.Trainer(default_root_dir=tmp_path, plugins=[pickle.loads(pickle.dumps(plugin))], **options).fit(model)
    (file,) = tmp_path.rglob("*.ckpt")
    assert h5ckpt.inspect(file).format == "h5ckpt"
    assert_same(h5ckpt.pytorch_lightning.load_from_checkpoint(BoringModel, file).state_dict(), model.state_dict())


def test_the_private_names_are_there():
    hook = pl.loggers.TensorBoardLogger.after_save_checkpoint
    assert not hook.__code__.co_names  # it does nothing
    for logger in (pl.loggers.WandbLogger, pl.loggers.MLFlowLogger):
        assert "self._log_model" in inspect.getsource(logger.after_save_checkpoint)


def test_stock_lightning_resumes_our_files_exactly(tmp_path):
    first = fit(tmp_path / "a", 0, 2)
    assert_same(Model.load_from_checkpoint(tmp_path / "a/last.ckpt").state_dict(), first.state_dict())
    resumed = fit(tmp_path / "a", 1, 5, tmp_path / "a/last.ckpt", plugin=False)
    assert_same(resumed.state_dict(), fit(tmp_path / "b", 0, 5).state_dict())


def test_a_file_of_an_earlier_release_resumes(tmp_path):
    trainer, model = make_trainer(tmp_path, 2), Model(1)
    trainer.fit(model, batches(), ckpt_path=RELEASED / "lightning.ckpt")
    expected = torch.load(RELEASED / "expected.pt")["lightning"]
    assert_same([model.state_dict(), trainer.optimizers[0].state_dict()["state"]], [expected[0], expected[1]["state"]])


class WithLoss(Model):
    def __init__(self, seed, loss, kind):
        super().__init__(seed)
        self.save_hyperparameters()


@pytest.mark.parametrize("name", ["model.ckpt", "model.weights"])
def test_hyperparameters_come_back_as_the_objects_that_they_were(tmp_path, name):
    trainer, loss = make_trainer(tmp_path, 1), torch.nn.NLLLoss(torch.arange(3.0))
    with pytest.warns(h5ckpt.PickleWarning):
        trainer.fit(WithLoss(0, loss, torch.nn.GELU), batches())
        trainer.save_checkpoint(file := tmp_path / name)
    with torch.serialization.safe_globals([torch.nn.NLLLoss, torch.nn.GELU]):
        found = [trainer.strategy.load_checkpoint(file)["hyper_parameters"]]
    found.append(WithLoss.load_from_checkpoint(file, weights_only=False).hparams)
    found.append(h5ckpt.lightning.load_from_checkpoint(WithLoss, file, weights_only=False).hparams)
    for hparams in found:
        assert (type(hparams["loss"]), hparams["kind"]) == (torch.nn.NLLLoss, torch.nn.GELU)
        assert_same(hparams["loss"].weight, loss.weight)


def test_lightning_cli_resumes(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["main.py"])

    def run(*arguments):
        limits = {"limit_train_batches": 1, "limit_val_batches": 0, "logger": False, "accelerator": "cpu"}
        defaults = {"plugins": [h5ckpt.lightning.H5CheckpointIO()], **limits}
        options = {"save_config_callback": None, "seed_everything_default": False, "args": ["fit", *arguments]}
        return LightningCLI(BoringModel, trainer_defaults=defaults, **options).trainer

    saved = run("--trainer.max_epochs=1").checkpoint_callback.best_model_path
    assert h5ckpt.inspect(saved).format == "h5ckpt"
    assert run("--trainer.max_epochs=2", "--ckpt_path", saved).global_step == 2


def test_fabric(tmp_path):
    import lightning

    fabric, model = lightning.Fabric(accelerator="cpu", plugins=[h5ckpt.lightning.H5CheckpointIO()]), Model(0).net
    fabric.save(tmp_path / "state.ckpt", {"model": model, "step": 3})
    assert_same(torch.load(tmp_path / "state.ckpt"), {"model": model.state_dict(), "step": 3})
    other = Model(1).net
    assert fabric.load(tmp_path / "state.ckpt", {"model": other}) == {"step": 3}
    assert_same(other.state_dict(), model.state_dict())


def test_mistakes(tmp_path):
    with pytest.raises(FileNotFoundError, match="Checkpoint file not found.*absent.ckpt"):
        fit(tmp_path, 0, 1, tmp_path / "absent.ckpt")
    with pytest.raises(ValueError, match="Leave out torch_compatible"):
        h5ckpt.lightning.H5CheckpointIO(incremental=True, torch_compatible=True)


def test_resuming_from_a_web_server_without_ranges(tmp_path):
    expected = fit(tmp_path, 0, 2).state_dict()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            resumed = fit(tmp_path / "resumed", 1, 2, f"http://127.0.0.1:{server.server_port}/last.ckpt")
        finally:
            server.shutdown()
    assert_same(resumed.state_dict(), expected)
