"""Lightning goes on to use a file as soon as the plugin returns."""

import errno
import os
import time

import pytest
import torch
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
    monkeypatch.setattr(os, "fsync", lambda fd: (time.sleep(0.3), fsync(fd))[1])


def fit(folder, **options):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.demos.boring_classes import BoringModel

    from h5ckpt.lightning import H5CheckpointIO

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}
    trainer = lightning.Trainer(
        default_root_dir=folder, accelerator="cpu", max_steps=1, plugins=[H5CheckpointIO()], **{**quiet, **options}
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


def test_save_last_link_where_there_are_no_symlinks(tmp_path, monkeypatch, slow_sync):
    """Lightning then copies the file at once. So it is on Windows without privileges, and on many mounts."""
    pytest.importorskip("lightning")
    from lightning.pytorch.callbacks import ModelCheckpoint

    def refuse(*args):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "symlink", refuse)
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
