"""Checkpoints for PyTorch Lightning, as the package `lightning`."""

from h5ckpt._integrations import lightning, lightning_strategy
from h5ckpt._tree.classes import register_type as _register_type

try:
    from lightning.fabric.strategies import ModelParallelStrategy as _FabricStock
    from lightning.fabric.utilities.data import AttributeDict as _AttributeDict
    from lightning.pytorch.plugins.io import CheckpointIO as _CheckpointIO
    from lightning.pytorch.strategies import ModelParallelStrategy as _TrainerStock
except ImportError as error:
    raise ImportError("h5ckpt.lightning needs Lightning. Run `pip install lightning`.") from error

__all__ = ["H5CheckpointIO", "H5ModelParallelStrategy", "load_from_checkpoint"]

_register_type(_AttributeDict, "lightning.AttributeDict", dict, _AttributeDict)


class H5CheckpointIO(lightning.BackgroundIO, _CheckpointIO):
    __doc__ = lightning.BackgroundIO.__doc__


class _H5FabricStrategy(lightning_strategy.FabricStrategy, _FabricStock):  # type: ignore[misc]
    _plugin_class = H5CheckpointIO


class H5ModelParallelStrategy(lightning_strategy.TrainerStrategy, _TrainerStock):  # type: ignore[misc]
    __doc__ = lightning_strategy.TrainerStrategy.__doc__
    _plugin_class, _fabric_class = H5CheckpointIO, _H5FabricStrategy


load_from_checkpoint = lightning.adapt("lightning.pytorch").load_from_checkpoint
