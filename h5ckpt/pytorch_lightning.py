"""Checkpoints for PyTorch Lightning, as the package `pytorch_lightning`."""

from h5ckpt._frameworks import lightning as _plugin

try:
    from pytorch_lightning.plugins.io import CheckpointIO as _CheckpointIO
except ImportError as error:
    raise ImportError("h5ckpt.pytorch_lightning needs Lightning. Run `pip install pytorch-lightning`.") from error

__all__ = ["H5CheckpointIO", "load_from_checkpoint"]


class H5CheckpointIO(_plugin.BackgroundIO, _CheckpointIO):
    __doc__ = _plugin.BackgroundIO.__doc__


load_from_checkpoint = _plugin.adapt("pytorch_lightning").load_from_checkpoint
