"""Checkpoints for PyTorch Lightning."""

from h5ckpt._lightning import H5CheckpointIO, load_from_checkpoint

__all__ = ["H5CheckpointIO", "load_from_checkpoint"]
