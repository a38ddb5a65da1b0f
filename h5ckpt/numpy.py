"""Checkpoints as NumPy arrays, without torch."""

from h5ckpt._load.as_numpy import load

__all__ = ["load"]
