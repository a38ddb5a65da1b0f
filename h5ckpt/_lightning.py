"""The Lightning plugin."""

import copy
import inspect
from contextlib import suppress
from typing import Any, TypeVar

import torch

from h5ckpt._errors import logger
from h5ckpt._io.files import FileLike, PathLike, StorageOptions, locate_place
from h5ckpt._io.locations import LocalPath
from h5ckpt._io.sinks import make_folders
from h5ckpt._load.api import load
from h5ckpt._save.engine import Engine
from h5ckpt._save.futures import SaveFuture
from h5ckpt._save.job import Chore, Job
from h5ckpt._save.options import SaveOptions
from h5ckpt._tree.registry import register_type

try:
    import lightning.pytorch as pl
    from lightning.fabric.utilities.data import AttributeDict
    from lightning.pytorch.core import saving
    from lightning.pytorch.plugins.io import CheckpointIO
    from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint
except ImportError as error:
    raise ImportError("h5ckpt.lightning needs Lightning. Run `pip install lightning`.") from error

Module = TypeVar("Module", pl.LightningModule, pl.LightningDataModule)

register_type(AttributeDict, "lightning.AttributeDict", dict, AttributeDict)


class H5CheckpointIO(CheckpointIO):
    """Makes a `Trainer` save h5ckpt files in the background: `Trainer(plugins=[H5CheckpointIO()])`.

    Loads `torch.save` checkpoints too. Takes the keywords of `h5ckpt.save`.
    """

    def __init__(self, *, storage_options: StorageOptions = None, **options: Any) -> None:
        super().__init__()
        self._options, self._storage_options = SaveOptions(**options), storage_options
        self._engine = Engine()
        self._last_save: SaveFuture[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options, "_storage_options": self._storage_options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _engine=Engine(), _last_save=None)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        job = Job(checkpoint, locate_place(path, storage_options or self._storage_options), self._options)
        if isinstance(job.location, LocalPath):
            with suppress(OSError):  # the save itself reports this
                make_folders(job.location.parent().path, sync=self._options.fsync)  # Lightning may link to it at once
        self._engine.save_in_background(job)
        self._last_save = job.future

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """With `weights_only=False`, pickled values are unpickled."""
        self._engine.wait()
        return _load(path, "cpu" if map_location is None else map_location, weights_only, self._storage_options)

    def remove_checkpoint(self, path: PathLike) -> None:
        """Remove a file once the save that takes its place is committed. If that save fails, the file stays."""
        place, successor = locate_place(path, self._storage_options), self._last_save

        def remove() -> None:
            if successor is None or successor.failure is None:
                place.remove()
            else:
                logger.warning("Keeping %s, because %s could not be saved", place.name, successor.name)

        self._engine.do_in_turn(Chore(place, remove))

    def teardown(self) -> None:
        """Finish the pending saves. The plugin stays usable."""
        self._engine.wait()
        self._engine.raise_unseen_failure()


def _load(path: FileLike, map_location: Any, weights_only: bool | None, storage_options: StorageOptions) -> Any:
    return load(path, map_location, allow_pickle=weights_only is False, storage_options=storage_options)


def load_from_checkpoint(
    cls: type[Module],
    path: FileLike,
    map_location: Any = "cpu",
    *,
    hparams_file: PathLike | None = None,
    strict: bool | None = None,
    weights_only: bool | None = None,
    storage_options: StorageOptions = None,
    **kwargs: Any,
) -> Module:
    """Stand in for `cls.load_from_checkpoint(path)`, which calls `torch.load` whatever the plugins.

    `kwargs` go to the constructor, over the saved hyperparameters.
    """
    if not inspect.isclass(cls) or not issubclass(cls, pl.LightningModule | pl.LightningDataModule):
        raise TypeError(f"Expected a LightningModule or LightningDataModule class, not {cls!r}")
    # Lazily where we can, so that the optimizer's state is never read.
    on_one_device = isinstance(map_location, str | torch.device | None)
    checkpoint = _pl_migrate_checkpoint(
        _load(path, None if on_one_device else map_location, weights_only, storage_options)
    )
    key = cls.CHECKPOINT_HYPER_PARAMS_KEY
    if hparams_file is not None:
        is_csv = str(hparams_file).lower().endswith(".csv")
        checkpoint[key] = (saving.load_hparams_from_tags_csv if is_csv else saving.load_hparams_from_yaml)(hparams_file)  # type: ignore[arg-type]
    checkpoint[key] = copy.deepcopy(checkpoint.get(key, {}))  # with plain tensors for lazy ones
    checkpoint[key].update(kwargs)
    built: Any = saving._load_state(cls, checkpoint, strict=strict, **kwargs)
    if isinstance(built, pl.LightningModule):
        tensors = (value for value in checkpoint["state_dict"].values() if isinstance(value, torch.Tensor))
        built.to((map_location or "cpu") if on_one_device else next(tensors, torch.empty(0)).device)
    return built
