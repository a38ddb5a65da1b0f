"""The one table of what a file's name asks for."""

import enum
import os

HDF5_SUFFIXES = ".h5", ".hdf5"
SAFETENSORS_SUFFIXES = ".safetensors", ".sft"
TORCH_SUFFIXES = ".pt", ".pth", ".ckpt", ".bin", ".tar", ".th", ".pkl"
CHECKPOINT_SUFFIXES = *HDF5_SUFFIXES, *SAFETENSORS_SUFFIXES, *TORCH_SUFFIXES


class Named(enum.Enum):
    HDF5 = enum.auto()
    SAFETENSORS = enum.auto()
    TORCH = enum.auto()
    OTHER = enum.auto()


def named_as(file: str) -> Named:
    """Every suffix counts, so that "model.pt.tmp" is what "model.pt" would be. Only the file's own name does."""
    name = os.path.basename(file.partition("://")[2].partition("::")[0] or file)
    suffixes = {f".{part}" for part in name.lower().split(".")[1:]}
    kinds = (HDF5_SUFFIXES, Named.HDF5), (SAFETENSORS_SUFFIXES, Named.SAFETENSORS), (TORCH_SUFFIXES, Named.TORCH)
    return next((kind for known, kind in kinds if not suffixes.isdisjoint(known)), Named.OTHER)
