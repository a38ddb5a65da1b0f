"""Fast, verified PyTorch checkpoints in ordinary HDF5 files."""

import sys as _sys
from importlib import import_module as _import_module
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING as _TYPE_CHECKING

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, MemoryWarning, PickleWarning, UnsupportedTypeError

__version__ = "0.1.0"

__all__ = [
    "AppState",
    "CheckpointError",
    "CheckpointInfo",
    "CheckpointManager",
    "CorruptCheckpointError",
    "MemoryWarning",
    "PickleWarning",
    "RNGState",
    "SaveArgs",
    "SaveResult",
    "Saver",
    "UnsupportedTypeError",
    "async_save",
    "inspect",
    "load",
    "load_into",
    "register_type",
    "save",
    "verify",
]

# Imported at first use, so that the command line can answer without importing torch.
_HOMES = {
    "AppState": "_restore.app_state",
    "CheckpointInfo": "_load.info",
    "CheckpointManager": "_runs.manager",
    "RNGState": "_restore.app_state",
    "SaveArgs": "_save.options",
    "SaveResult": "_save.queue",
    "register_type": "_tree.classes",
    **dict.fromkeys(["Saver", "async_save", "save"], "_save.api"),
    "inspect": "_load.info",
    "verify": "_load.verifying",
    "load": "_load.api",
    "load_into": "_restore.into",
}

# A file names each class by its module. Released files name these modules, and must keep opening.
_FORMER_MODULES = [
    *("_state", "_state.app", "_state.per_rank", "_restore.per_rank", "_tree.placeholder"),
    *("_save.futures", "_save.job", "_save.result", "_load.filling", "_load.report"),
]
_MOVED_CLASSES = {
    **dict.fromkeys(["AppState", "PerRank", "RNGState"], "_restore.app_state"),
    "IncompatibleKeys": "_restore.report",
    "Placeholder": "_tree.stand_ins",
    "SaveResult": "_save.queue",
}


class _FormerModule(_ModuleType):
    def __getattr__(self, name: str) -> object:
        if name not in _MOVED_CLASSES:  # tools search all modules for a name, which must import nothing
            raise AttributeError(name)
        return getattr(_import_module(f"{__name__}.{_MOVED_CLASSES[name]}"), name)


_sys.modules.update((name, _FormerModule(name)) for name in (f"{__name__}.{old}" for old in _FORMER_MODULES))

if _TYPE_CHECKING:
    from h5ckpt._load.api import load
    from h5ckpt._load.info import CheckpointInfo, inspect
    from h5ckpt._load.verifying import verify
    from h5ckpt._restore.app_state import AppState, RNGState
    from h5ckpt._restore.into import load_into
    from h5ckpt._runs.manager import CheckpointManager
    from h5ckpt._save.api import Saver, async_save, save
    from h5ckpt._save.options import SaveArgs
    from h5ckpt._save.queue import SaveResult
    from h5ckpt._tree.classes import register_type
else:

    def __getattr__(name: str) -> object:
        if name in (
            "accelerate",
            "deepspeed",
            "distributed",
            "lightning",
            "numpy",
            "pytorch_lightning",
            "transformers",
        ):
            return _import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
