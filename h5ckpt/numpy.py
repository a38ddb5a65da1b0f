"""Checkpoints as NumPy arrays, without torch."""

from h5ckpt._load.arrays import load

__all__ = ["load"]
