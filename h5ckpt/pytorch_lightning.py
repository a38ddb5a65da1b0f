"""Checkpoints for PyTorch Lightning, as the package `pytorch_lightning`."""

from h5ckpt._integrations import lightning, lightning_strategy

try:
    from lightning_fabric.strategies import ModelParallelStrategy as _FabricStock
    from pytorch_lightning.plugins.io import CheckpointIO as _CheckpointIO
    from pytorch_lightning.strategies import ModelParallelStrategy as _TrainerStock
except ImportError as error:
    raise ImportError("h5ckpt.pytorch_lightning needs Lightning. Run `pip install pytorch-lightning`.") from error

__all__ = ["H5CheckpointIO", "H5ModelParallelStrategy", "load_from_checkpoint"]


class H5CheckpointIO(lightning.BackgroundIO, _CheckpointIO):
    __doc__ = lightning.BackgroundIO.__doc__


class _H5FabricStrategy(lightning_strategy.FabricStrategy, _FabricStock):  # type: ignore[misc]
    _plugin_class = H5CheckpointIO


class H5ModelParallelStrategy(lightning_strategy.TrainerStrategy, _TrainerStock):  # type: ignore[misc]
    __doc__ = lightning_strategy.TrainerStrategy.__doc__
    _plugin_class, _fabric_class = H5CheckpointIO, _H5FabricStrategy


load_from_checkpoint = lightning.adapt("pytorch_lightning").load_from_checkpoint
