"""Checkpoints for PyTorch Lightning, as the package `lightning`."""

from h5ckpt._frameworks import lightning as _plugin
from h5ckpt._frameworks import lightning_strategy as _strategy
from h5ckpt._tree.registry import register_type as _register_type

try:
    from lightning.fabric.strategies import ModelParallelStrategy as _FabricStock
    from lightning.fabric.utilities.data import AttributeDict as _AttributeDict
    from lightning.pytorch.plugins.io import CheckpointIO as _CheckpointIO
    from lightning.pytorch.strategies import ModelParallelStrategy as _TrainerStock
except ImportError as error:
    raise ImportError("h5ckpt.lightning needs Lightning. Run `pip install lightning`.") from error

__all__ = ["H5CheckpointIO", "H5ModelParallelStrategy", "load_from_checkpoint"]

_register_type(_AttributeDict, "lightning.AttributeDict", dict, _AttributeDict)


class H5CheckpointIO(_plugin.BackgroundIO, _CheckpointIO):
    __doc__ = _plugin.BackgroundIO.__doc__


class _H5FabricStrategy(_strategy.FabricStrategy, _FabricStock):  # type: ignore[misc]
    _plugin_class = H5CheckpointIO


class H5ModelParallelStrategy(_strategy.TrainerStrategy, _TrainerStock):  # type: ignore[misc]
    __doc__ = _strategy.TrainerStrategy.__doc__
    _plugin_class, _fabric_class = H5CheckpointIO, _H5FabricStrategy


load_from_checkpoint = _plugin.adapt("lightning.pytorch").load_from_checkpoint
