"""Sharded checkpoints for many ranks, on torch.distributed.checkpoint."""

from h5ckpt._distributed.calls import async_save, load, save
from h5ckpt._distributed.dcp_reader import H5StorageReader
from h5ckpt._distributed.dcp_writer import H5StorageWriter
from h5ckpt._restore.app_state import PerRank

__all__ = ["H5StorageReader", "H5StorageWriter", "PerRank", "async_save", "load", "save"]
