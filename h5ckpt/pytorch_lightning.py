"""Checkpoints for PyTorch Lightning, as the package `pytorch_lightning`."""

from h5ckpt._frameworks import lightning as _plugin
from h5ckpt._frameworks import lightning_strategy as _strategy

try:
    from lightning_fabric.strategies import ModelParallelStrategy as _FabricStock
    from pytorch_lightning.plugins.io import CheckpointIO as _CheckpointIO
    from pytorch_lightning.strategies import ModelParallelStrategy as _TrainerStock
except ImportError as error:
    raise ImportError("h5ckpt.pytorch_lightning needs Lightning. Run `pip install pytorch-lightning`.") from error

__all__ = ["H5CheckpointIO", "H5ModelParallelStrategy", "load_from_checkpoint"]


class H5CheckpointIO(_plugin.BackgroundIO, _CheckpointIO):
    __doc__ = _plugin.BackgroundIO.__doc__


class _H5FabricStrategy(_strategy.FabricStrategy, _FabricStock):  # type: ignore[misc]
    _plugin_class = H5CheckpointIO


class H5ModelParallelStrategy(_strategy.TrainerStrategy, _TrainerStock):  # type: ignore[misc]
    __doc__ = _strategy.TrainerStrategy.__doc__
    _plugin_class, _fabric_class = H5CheckpointIO, _H5FabricStrategy


load_from_checkpoint = _plugin.adapt("pytorch_lightning").load_from_checkpoint
