"""A file exists whenever Lightning or the program may rely on it, and only other saves are in the background."""

import contextlib
import errno
import os
import time

import pytest
import torch
from helpers import names_now, run_ranks
from torch import nn

import h5ckpt


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))


def test_a_lightning_logger_finds_the_checkpoint_that_it_is_told_about(tmp_path):
    """Loggers upload checkpoints from this hook. With Lightning's own I/O the file is there."""
    lightning = pytest.importorskip("lightning")
    from h5ckpt.lightning import H5CheckpointIO

    found = []

    class Uploader(lightning.pytorch.loggers.CSVLogger):
        def after_save_checkpoint(self, callback):
            found.append(os.path.exists(callback.best_model_path))

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(0)
            self.register_buffer("ballast", torch.ones(5_000_000))

        def training_step(self, batch, index):
            return self.net(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = lightning.Trainer(max_epochs=3, plugins=[H5CheckpointIO()], logger=Uploader(tmp_path), accelerator="cpu")
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(2, 3)))
    assert found == [True, True, True]


@pytest.fixture
def slow_sync(monkeypatch):
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (time.sleep(0.1), fsync(fd))[1])


def fit(folder, **options):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.demos.boring_classes import BoringModel

    from h5ckpt.lightning import H5CheckpointIO

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}
    trainer = lightning.Trainer(
        default_root_dir=folder, accelerator="cpu", plugins=[H5CheckpointIO()], **{**quiet, "max_steps": 1, **options}
    )
    trainer.fit(BoringModel())
    return trainer


def test_the_checkpoint_exists_when_lightning_requeues_a_slurm_job(tmp_path, monkeypatch, slow_sync):
    trainer, at_requeue = fit(tmp_path, enable_checkpointing=False), []
    from lightning.pytorch.trainer.connectors import signal_connector

    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr(signal_connector, "call", lambda command: at_requeue.extend(tmp_path.glob("hpc*.ckpt")) or 0)
    trainer._signal_connector._slurm_sigusr_handler_fn(0, None)
    trainer.strategy.checkpoint_io.teardown()
    assert at_requeue


def test_lightning_loggers_find_the_checkpoint_that_they_are_told_of(tmp_path, slow_sync):
    """The W&B and MLflow loggers upload what this scan finds."""
    pytest.importorskip("lightning")
    from lightning.pytorch.loggers import CSVLogger
    from lightning.pytorch.loggers.utilities import _scan_checkpoints

    found = []

    class Uploading(CSVLogger):
        def after_save_checkpoint(self, callback):
            found.extend(_scan_checkpoints(callback, {}))

    fit(tmp_path, logger=Uploading(tmp_path))
    assert found


def test_save_last_link_where_there_are_no_symlinks(tmp_path, slow_sync, break_call):
    """Lightning then copies the file at once. So it is on Windows without privileges, and on many mounts."""
    pytest.importorskip("lightning")
    from lightning.pytorch.callbacks import ModelCheckpoint

    break_call("symlink", errno.EPERM)
    fit(tmp_path, callbacks=[ModelCheckpoint(tmp_path, save_last="link")])
    assert h5ckpt.load(tmp_path / "last.ckpt")["global_step"] == 1


def state(value, count=1000):
    return {"w": torch.full((count,), float(value))}


def test_the_plugin_expands_the_home_folder_as_lightning_does(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    from h5ckpt.lightning import H5CheckpointIO

    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    plugin = H5CheckpointIO()
    plugin.save_checkpoint(state(1), "~/model.ckpt")
    plugin.teardown()
    assert (tmp_path / "home" / "model.ckpt").exists()


def callbacks():
    return pytest.importorskip("lightning.pytorch").callbacks


def files(folder):
    return sorted(path.name for path in folder.glob("*.ckpt"))


def test_training_goes_on_from_a_periodic_save_and_the_stock_loader_waits_for_it(tmp_path, slow_disk):
    keeper, seen = callbacks().ModelCheckpoint(tmp_path, every_n_train_steps=2), []

    def look(trainer, module, batch, index):
        if index == 2:
            seen.append(names_now(tmp_path))
            slow_disk.release_soon()
            seen.append(type(module).load_from_checkpoint(keeper.best_model_path).layer.weight.shape)

    fit(tmp_path, max_steps=3, callbacks=[keeper, callbacks().LambdaCallback(on_train_batch_start=look)])
    assert seen == [[], (2, 32)]


@pytest.mark.parametrize("keeping", [{"save_last": True}, {"filename": "best"}], ids=str)
def test_with_the_default_logger_and_an_idle_override_training_goes_on(tmp_path, slow_disk, keeping):
    class Noting(callbacks().ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            super()._save_checkpoint(trainer, path)

    keeper, seen = Noting(tmp_path / "run", every_n_train_steps=2, **keeping), []

    def look(trainer, module, batch, index):
        if index == 2:
            seen.extend([type(trainer.logger).__name__, names_now(tmp_path / "run")])
            slow_disk.release()

    fit(tmp_path, max_steps=3, logger=True, callbacks=[keeper, callbacks().LambdaCallback(on_train_batch_start=look)])
    assert seen == ["TensorBoardLogger", []] and len(files(tmp_path / "run")) == 1 + ("save_last" in keeping)


def test_an_explicit_save_during_training_is_there_when_it_returns(tmp_path, slow_sync):
    steps = []

    def save(trainer, *args):
        trainer.save_checkpoint(tmp_path / "mine.ckpt")
        steps.append(torch.load(tmp_path / "mine.ckpt")["global_step"])

    fit(tmp_path, max_steps=2, callbacks=[callbacks().LambdaCallback(on_train_batch_end=save)])
    assert steps == [1, 2]


@pytest.mark.parametrize("hook", ["on_train_end", "on_exception"])
def test_the_last_hooks_find_the_files(tmp_path, slow_sync, hook):
    keeper, seen = callbacks().ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_on_exception=True), []
    hooks = {hook: lambda *args: seen.extend(files(tmp_path))}
    if hook == "on_train_end":
        fit(tmp_path, max_steps=2, callbacks=[keeper, callbacks().LambdaCallback(**hooks)])
    else:
        hooks["on_train_batch_start"] = lambda trainer, module, batch, index: 1 / (index - 3)
        with pytest.raises(ZeroDivisionError):
            fit(tmp_path, max_steps=4, callbacks=[keeper, callbacks().LambdaCallback(**hooks)])
        assert torch.load(tmp_path / "step=3.ckpt")["global_step"] == 3
    assert seen == ["step=2.ckpt"]


def test_a_name_that_is_still_being_written_is_not_taken_again(tmp_path, slow_sync):
    keeper = callbacks().ModelCheckpoint(tmp_path, "{epoch}", "step", every_n_train_steps=1, save_top_k=-1)
    fit(tmp_path, max_steps=3, callbacks=[keeper])
    assert [torch.load(tmp_path / name)["global_step"] for name in files(tmp_path)] == [2, 3, 1]


def test_a_fixed_name_never_shows_the_previous_checkpoint(tmp_path, slow_sync):
    keeper, steps = callbacks().ModelCheckpoint(tmp_path, "best", every_n_train_steps=1), []

    def look(trainer, module, batch, index):
        steps.append(index and torch.load(tmp_path / "best.ckpt")["global_step"])

    fit(tmp_path, max_steps=3, callbacks=[keeper, callbacks().LambdaCallback(on_train_batch_start=look)])
    assert steps == [0, 1, 2]


@pytest.mark.parametrize("calls_super", [True, False])
def test_a_subclass_of_the_callback_finds_what_it_has_saved(tmp_path, slow_sync, calls_super):
    steps = []

    class Exporting(callbacks().ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            super()._save_checkpoint(trainer, path) if calls_super else trainer.save_checkpoint(path)
            steps.append(torch.load(path)["global_step"])

    fit(tmp_path, callbacks=[Exporting(tmp_path)])
    assert steps == [1]


@pytest.mark.parametrize("owner", ["trainer", "strategy", "plugin"])
def test_an_override_of_save_checkpoint_finds_what_it_has_saved(tmp_path, slow_sync, owner):
    keeper, seen = callbacks().ModelCheckpoint(tmp_path, "{step}"), []
    from lightning.pytorch import Trainer, strategies
    from lightning.pytorch.demos.boring_classes import BoringModel

    from h5ckpt.lightning import H5CheckpointIO

    kinds = {"trainer": Trainer, "strategy": strategies.SingleDeviceStrategy, "plugin": H5CheckpointIO}

    class Uploading(kinds[owner]):
        def save_checkpoint(self, *args, **kwargs):
            super().save_checkpoint(*args, **kwargs)
            seen.extend(files(tmp_path))

    kinds[owner] = Uploading
    options = {"max_steps": 1, "limit_val_batches": 0, "logger": False, "enable_progress_bar": False}
    trainer = kinds["trainer"](strategy=kinds["strategy"](), plugins=[kinds["plugin"]()], callbacks=[keeper], **options)
    trainer.fit(BoringModel())
    assert seen == ["step=1.ckpt"]


def fit_on_two_ranks(rank, folder):
    fsync = os.fsync
    os.fsync = lambda fd: (time.sleep(0.2), fsync(fd))[1]
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    found = []
    for name, fail in (("returns", None), ("raises", lambda trainer, module, batch, index: 1 / (index - 1))):
        keeper = callbacks().ModelCheckpoint(folder / name, every_n_train_steps=1)
        own = [keeper, callbacks().LambdaCallback(on_train_batch_start=fail)]
        with pytest.raises(ZeroDivisionError) if fail else contextlib.nullcontext():
            fit(folder, strategy="ddp", devices=2, max_steps=2, callbacks=own)
        found.append(os.path.exists(keeper.best_model_path))
    steps = []

    def look(trainer, module, batch, index):
        steps.append(index and torch.load(folder / "fixed/best.ckpt")["global_step"])

    keeper = callbacks().ModelCheckpoint(folder / "fixed", "best", every_n_train_steps=1)
    fit(
        folder,
        strategy="ddp",
        devices=2,
        max_steps=3,
        callbacks=[keeper, callbacks().LambdaCallback(on_train_batch_start=look)],
    )
    return [*found, steps == [0, 1, 2]]


def test_every_rank_finds_the_file_when_fit_returns_or_raises(tmp_path):
    callbacks()
    assert run_ranks(2, fit_on_two_ranks, tmp_path) == [[True, True, True]] * 2
