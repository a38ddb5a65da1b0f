"""The Lightning plugin, for both of its packages: `lightning.pytorch` and `pytorch_lightning`."""

import copy
import inspect
import sys
from collections.abc import Hashable
from importlib import import_module
from typing import Any, ClassVar, TypeVar

import torch
from typing_extensions import Unpack

from h5ckpt._errors import logger, reworded
from h5ckpt._io.files import FileLike, PathLike, StorageOptions, locate_place
from h5ckpt._io.locations import Place
from h5ckpt._load.api import load
from h5ckpt._ranks import rank_and_size
from h5ckpt._runs.pending import log_save
from h5ckpt._runs.pool import EARLIER_STEPS_TRIED, SharedPool, check_comparable
from h5ckpt._save.engine import Engine
from h5ckpt._save.futures import SaveFuture
from h5ckpt._save.options import SaveKeywords, SaveOptions
from h5ckpt._save.requests import SaveRequest
from h5ckpt._save.result import SaveResult

Module = TypeVar("Module")

_WHEN_SAVING = {"load(..., allow_pickle=True)": "weights_only=False when it is loaded"}
_WHEN_LOADING = {"allow_pickle=True": "weights_only=False"}


class Internals:
    """The private parts of one of Lightning's packages."""

    def __init__(self, package: str) -> None:
        self.package, self._saving = import_module(package), import_module(f"{package}.core.saving")
        self.migrate = import_module(f"{package}.utilities.migration.utils")._pl_migrate_checkpoint
        self.build = self._saving._load_state

    def read_hyperparameters(self, file: PathLike) -> dict[str, Any]:
        is_csv = str(file).lower().endswith(".csv")
        return (self._saving.load_hparams_from_tags_csv if is_csv else self._saving.load_hparams_from_yaml)(file)

    def calling_callback(self) -> tuple[Any, Any] | None:
        """Give the `ModelCheckpoint` that is saving, and its trainer. Lightning tells a plugin neither."""
        frame = sys._getframe().f_back
        while frame is not None:
            if frame.f_code is self.package.callbacks.ModelCheckpoint._save_checkpoint.__code__:
                return frame.f_locals["self"], frame.f_locals["trainer"]
            frame = frame.f_back
        return None

    def uploads(self, trainer_logger: Any) -> bool:
        """The loggers for W&B and MLflow have the hook even when they are told to upload nothing."""
        hook = getattr(trainer_logger.after_save_checkpoint, "__func__", None)
        has_hook = hook is not self.package.loggers.Logger.after_save_checkpoint
        return has_hook and bool(getattr(trainer_logger, "_log_model", True))

    @staticmethod
    def is_for_requeueing(place: Place) -> bool:
        return place.basename.startswith("hpc_ckpt_")


class BackgroundIO:
    """Makes a `Trainer` save h5ckpt files in the background: `Trainer(plugins=[H5CheckpointIO()])`.

    Loads `torch.save` checkpoints too.

    Args:
        incremental: Keep the tensors that do not change, such as a frozen backbone, in shared files beside the rest.
        blocking: Whether a save returns only once its file exists. By default it does where Lightning goes on to use
            the file: for SLURM's requeueing, loggers that upload it, `save_last="link"`, and other ranks.
        options: The keywords of `h5ckpt.save`.
    """

    _internals: ClassVar[Internals]

    def __init__(
        self,
        *,
        incremental: bool = False,
        blocking: bool | None = None,
        storage_options: StorageOptions = None,
        **options: Unpack[SaveKeywords],
    ) -> None:
        super().__init__()
        self._options, self._storage_options = SaveOptions(**options), storage_options
        if incremental:
            check_comparable(self._options.checksum)
        self._incremental, self._blocking = incremental, blocking
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._engine = Engine()
        self._last_save: SaveFuture[Any] | None = None
        self._recent: list[Place] = []
        self._pools: dict[Hashable, SharedPool] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_options", "_storage_options", "_incremental", "_blocking")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        place = locate_place(path, storage_options or self._storage_options)
        callback, trainer = self._internals.calling_callback() or (None, None)
        is_uploaded = trainer is not None and any(map(self._internals.uploads, trainer.loggers))
        pool = self._pool_beside(place)
        # A file that is uploaded must stand alone.
        basis = None if pool is None or is_uploaded else pool.next_basis(self._earlier(pool, place), is_pruned=True)
        request, collect = SaveRequest(checkpoint, place, self._options, basis), pool.collect if pool else lambda: None
        blocks = (is_uploaded or self._is_used_at_once(place, callback)) if self._blocking is None else self._blocking
        if not blocks:
            place.parent().make_folder(self._options.fsync)  # Lightning may link to the file at once

        def after_commit(result: SaveResult) -> None:
            log_save(place.parent(), place.basename, result)
            collect()

        try:
            with reworded(_WHEN_SAVING):
                future = self._engine.submit(request, blocking=blocks, then=after_commit)
        except Exception:
            collect()
            raise
        future.add_done_callback(lambda _: collect() if future.failure else None)
        self._last_save, self._recent = future, [place, *self._recent[:EARLIER_STEPS_TRIED]]

    def _is_used_at_once(self, place: Place, callback: Any) -> bool:
        if callback is None:  # an explicit save ends in a barrier, so that other ranks may read it
            return self._internals.is_for_requeueing(place) or rank_and_size()[1] > 1
        # To find a free name for the next file, Lightning looks at those that exist.
        repeats_name = callback.filename is not None and "{" not in callback.filename
        return callback.save_last == "link" or (repeats_name and callback.save_top_k not in (0, 1))

    def _pool_beside(self, file: Place) -> SharedPool | None:
        if not self._incremental:
            return None
        folder = file.resolved().parent()
        return self._pools.setdefault(folder.identity, SharedPool(folder, self._options.fsync))

    def _earlier(self, pool: SharedPool, file: Place) -> list[Place]:
        recent = [other for other in self._recent if self._pool_beside(other) is pool]
        return recent or pool.checkpoints_like(file)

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

        pool = self._pool_beside(place)
        self._engine.enqueue(place, remove, None if pool is None else pool.collect)
        if self._blocking:
            self.teardown()

    def teardown(self) -> None:
        """Finish the pending saves. The plugin stays usable."""
        self._engine.wait()
        self._engine.raise_unseen_failure()


def _load(path: FileLike, map_location: Any, weights_only: bool | None, storage_options: StorageOptions) -> Any:
    with reworded(_WHEN_LOADING):
        return load(path, map_location, allow_pickle=weights_only is False, storage_options=storage_options)


class Loader:
    """`load_from_checkpoint` for one of the packages."""

    def __init__(self, internals: Internals) -> None:
        self._internals = internals

    def load_from_checkpoint(
        self,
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
        internals, package = self._internals, self._internals.package
        if not inspect.isclass(cls) or not issubclass(cls, package.LightningModule | package.LightningDataModule):
            raise TypeError(
                f"Expected a LightningModule or LightningDataModule class of {package.__name__}, not {cls!r}"
            )
        # Lazily where we can, so that the optimizer's state is never read.
        on_one_device = isinstance(map_location, str | torch.device | None)
        loaded = _load(path, None if on_one_device else map_location, weights_only, storage_options)
        checkpoint, key = internals.migrate(loaded), getattr(cls, "CHECKPOINT_HYPER_PARAMS_KEY")  # noqa: B009
        if hparams_file is not None:
            checkpoint[key] = internals.read_hyperparameters(hparams_file)
        checkpoint[key] = copy.deepcopy(checkpoint.get(key, {}))  # with plain tensors for lazy ones
        checkpoint[key].update(kwargs)
        built = internals.build(cls, checkpoint, strict=strict, **kwargs)
        if isinstance(built, package.LightningModule):
            tensors = (value for value in checkpoint["state_dict"].values() if isinstance(value, torch.Tensor))
            built.to((map_location or "cpu") if on_one_device else next(tensors, torch.empty(0)).device)
        return built
