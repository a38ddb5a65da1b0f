"""Checkpoints for PyTorch Lightning, as the package `lightning`."""

from h5ckpt._frameworks import lightning as _plugin
from h5ckpt._tree.registry import register_type as _register_type

try:
    from lightning.fabric.utilities.data import AttributeDict as _AttributeDict
    from lightning.pytorch.plugins.io import CheckpointIO as _CheckpointIO
except ImportError as error:
    raise ImportError("h5ckpt.lightning needs Lightning. Run `pip install lightning`.") from error

__all__ = ["H5CheckpointIO", "load_from_checkpoint"]

_register_type(_AttributeDict, "lightning.AttributeDict", dict, _AttributeDict)


class H5CheckpointIO(_plugin.BackgroundIO, _CheckpointIO):
    __doc__ = _plugin.BackgroundIO.__doc__


load_from_checkpoint = _plugin.adapt("lightning.pytorch").load_from_checkpoint
