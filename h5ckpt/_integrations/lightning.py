"""The Lightning plugin, for both of its packages: `lightning.pytorch` and `pytorch_lightning`."""

import copy
import errno
import inspect
import io
import os
import pickle
import shutil
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from importlib import import_module
from types import MethodType
from typing import Any, TypeVar

import torch
from typing_extensions import Unpack

from h5ckpt._errors import PickleWarning, logger, reworded, warn, warn_once
from h5ckpt._format.shards import RANK_FILE
from h5ckpt._integrations import deepspeed, drafts, lightning_hooks
from h5ckpt._integrations.metrics import SaveLog
from h5ckpt._integrations.sharded import (
    NamedState,
    check_options,
    folder_request,
    has_stock_checkpoint_engine,
    is_sharded_folder,
)
from h5ckpt._load.api import load
from h5ckpt._ranks import rank_and_size, ranks_of
from h5ckpt._read.copier import copy_file
from h5ckpt._read.folders import LIGHTNING, SHARDED
from h5ckpt._read.foreign.torch_files import is_zip
from h5ckpt._runs.folder import log_save
from h5ckpt._runs.pool import EARLIER_STEPS_TRIED, SharedPool
from h5ckpt._runs.steps import ShardedStep, is_link
from h5ckpt._runtime.patches import standing_in
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import SaveKeywords, SaveOptions, StandInOptions
from h5ckpt._save.planning import SaveRequest
from h5ckpt._save.queue import SaveFuture, SaveResult
from h5ckpt._storage import FileLike, PathLike, StorageOptions, locate_place
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place
from h5ckpt._storage.sinks import WriteMode
from h5ckpt._storage.sources import SourceFile
from h5ckpt._write.commits import RemoveReplaced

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


class BackgroundIO:
    """Makes a `Trainer` save h5ckpt files in the background: `Trainer(plugins=[H5CheckpointIO()])`.

    Stock Lightning and `torch.load` open the files, and the plugin opens theirs.

    Args:
        incremental: Keep the tensors that do not change, such as a frozen backbone, in shared files beside the rest.
        blocking: Whether a save returns only once its file exists. By default all do, but for those of a
            `ModelCheckpoint` that training goes on from.
        options: The keywords of `h5ckpt.save`.
    """

    def __init__(
        self,
        *,
        incremental: bool = False,
        blocking: bool | None = None,
        storage_options: StorageOptions = None,
        **options: Unpack[SaveKeywords],
    ) -> None:
        super().__init__()
        self._options, self._storage_options = StandInOptions.of(options), storage_options
        check_options(self._options, incremental)
        self._may_be_archive = not incremental and not self._options.compresses
        self._incremental, self._blocking = incremental, blocking
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._engine = Engine()
        self._is_prepared = False
        self._last_save: SaveFuture[Any] | None = None
        self._log = SaveLog()
        self._recent: list[Place] = []
        self._pools: dict[Hashable, SharedPool] = {}

    def __getstate__(self) -> dict[str, Any]:
        running = "_engine", "_is_prepared", "_last_save", "_log", "_recent", "_pools"
        return {name: value for name, value in vars(self).items() if name not in running}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def _prepare(self, trainer: Any) -> None:
        """Call once a trainer that will save has taken an optimizer step."""
        if self._is_prepared or self._blocking or self._last_save is not None:
            return
        self._is_prepared, is_sharded = True, getattr(trainer.strategy, "_save_distributed_checkpoint", False)
        if is_sharded or trainer.is_global_zero:
            state = [trainer.lightning_module, *trainer.optimizers]
            self._engine.prepare(state, world_size=trainer.world_size if is_sharded else None)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        self._save(checkpoint, path, storage_options)

    def _save(
        self, tree: Any, path: PathLike, storage_options: Any, is_sharded: bool = False, blocking: bool | None = None
    ) -> None:
        """Every rank makes a sharded save. `blocking` counts if the plugin was given no such option."""
        place, is_writer = locate_place(path, storage_options or self._storage_options), not is_sharded or _is_first()
        periodic, pool = lightning_hooks.periodic_save(self), self._pool_beside(place)
        # A file that is uploaded must stand alone.
        stands_alone = pool is None or (periodic is not None and periodic.is_uploaded())
        if is_sharded:
            replaced = ranks_of(None).all(lambda: _make_way_for_folder(place) if is_writer else [])[0]
            request = folder_request(self._engine, tree, place, self._options, not stands_alone, replaced)
        else:
            dedup_source = None
            if pool and not stands_alone:
                dedup_source = pool.next_dedup_source(self._earlier(pool, place), is_pruned=True)
            request = SaveRequest(tree, place, self._options_for(place), dedup_source)
        collect = pool.collect if pool and is_writer else lambda: None
        blocks = self._blocks(path, blocking)

        def after_commit(result: SaveResult) -> None:
            if is_writer:
                log_save(place.parent(), place.basename, result)
            collect()

        try:
            with reworded(_WHEN_SAVING):
                future = self._engine.submit(request, blocking=blocks, then=after_commit)
        except Exception:
            collect()
            raise
        future.add_done_callback(lambda _: collect() if future.save.failure else None)
        if not is_sharded:
            drafts.announce(future)
        self._last_save, self._recent = future, [place, *self._recent[:EARLIER_STEPS_TRIED]]

    def _save_deepspeed(self, stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> bool:
        """Stand in for the engine's `save_checkpoint`. DeepSpeed's strategies do not use a plugin."""
        if not has_stock_checkpoint_engine(model):
            return stock(model, *args, **kwargs)
        options = SaveOptions(fsync=self._options.fsync)
        future = deepspeed.save_checkpoint(self._engine, options, model, MethodType(stock, model), *args, **kwargs)
        if future is not None:
            self._last_save = future
            if self._blocks(args[0]):
                future.result()
        return True

    def _blocks(self, path: PathLike, by_default: bool | None = None) -> bool:
        if (chosen := by_default if self._blocking is None else self._blocking) is not None:
            return chosen
        return (periodic := lightning_hooks.periodic_save(self)) is None or not periodic.is_its_own(path)

    def _check_layout(self, is_sharded: bool) -> None:
        """For `H5ModelParallelStrategy`, which leaves a full state dict to `torch.load`."""
        if is_sharded and self._options.torch_compatible:
            raise ValueError(
                "torch.load cannot read a sharded checkpoint. Leave out torch_compatible, or pass "
                "save_distributed_checkpoint=False."
            )
        if not is_sharded and (not self._may_be_archive or self._options.torch_compatible is False):
            raise ValueError(
                "With save_distributed_checkpoint=False, Lightning resumes through torch.load. Leave out "
                "incremental, compression and torch_compatible."
            )

    def _sharded_folder(self, path: PathLike) -> Place | None:
        """Every rank calls this, and gets None for any checkpoint that is not a sharded one of ours."""
        self._wait()
        place = locate_place(path, self._storage_options)
        return place if any(ranks_of(None).all(lambda: _holds_shards(place))) else None

    def _finished_among(self, paths: set[str]) -> set[str]:
        self._wait()
        passed_over = {path for path in paths if _is_unfinished(locate_place(path, self._storage_options))}
        for path in passed_over:
            warn(f"{path} is passed over, as its save never finished.")
        return paths - passed_over

    def _fill(self, state: NamedState, folder: Place, strict: bool, weights_only: bool | None) -> None:
        with reworded({**_WHEN_LOADING, "skip_per_rank=True": "strict=False"}):
            state.fill_from(folder, strict=strict, skip_per_rank=not strict, allow_pickle=weights_only is False)

    def _options_for(self, place: Place) -> SaveOptions:
        """Lightning opens a checkpoint with `torch.load`, whatever its name. Only the plugin opens the others."""
        if self._options.torch_compatible is None and not self._may_be_archive:
            warn_once(
                place.name,
                "torch.load cannot read compressed or incremental files, so this file is plain HDF5, which the plugin "
                "opens. Pass torch_compatible=False to confirm that.",
            )
        return replace(
            self._options, torch_compatible=self._may_be_archive and self._options.torch_compatible is not False
        )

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
        self._wait()
        place, map_location = locate_place(path, self._storage_options), "cpu" if map_location is None else map_location
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                checkpoint = _load(path, map_location, weights_only, self._storage_options)
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, "Checkpoint file not found", place.name) from error
        # The file is verified by now, and the program may have added the pickled classes to torch's safe globals.
        if any(warning.category is PickleWarning for warning in caught):
            with closing(place.open()) as source, suppress(pickle.UnpicklingError):
                if is_zip(source):
                    return torch.load(io.BufferedReader(SourceFile(source)), map_location, weights_only=True)
        for warning in caught:
            warn(str(warning.message), warning.category)
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        """Remove a file once the save that takes its place is committed. If that save fails, the file stays."""
        place, successor = locate_place(path, self._storage_options), self._last_save

        def remove() -> None:
            if successor is None or successor.save.failure is None:
                _remove(place, self._options.fsync)
            else:
                logger.warning("Keeping %s, because %s could not be saved", place.name, successor.save.name)

        pool = self._pool_beside(place)
        self._engine.enqueue(place, remove, None if pool is None else pool.collect)
        if lightning_hooks.periodic_save(self) is None if self._blocking is None else self._blocking:
            self._engine.wait()
            self._engine.raise_unseen_failure()

    def teardown(self) -> None:
        """Finish the pending saves, and raise if one has failed. The plugin stays usable."""
        self._wait()
        self._engine.raise_unseen_failure()

    def _follow(self, path: PathLike, storage_options: Any = None) -> None:
        """For a rank that has made no save of its own while rank 0 made this one."""
        drafts.follow(self._engine, locate_place(path, storage_options or self._storage_options))

    def _wait(self) -> None:
        self._engine.wait()
        self._log.flush()


def _is_first() -> bool:
    return rank_and_size()[0] == 0


def _make_way_for_folder(place: Place) -> list[RemoveReplaced]:
    """A checkpoint of this name in another layout goes only once ours is committed.

    A full one waits under another name, at which `ckpt_path="last"` still finds it.
    """
    stem, suffix = os.path.splitext(place.basename)
    aside = place.parent().child(f"{stem}-h5ckpt-replaced{suffix}")
    if not place.is_folder():
        place.wait_for_saves()
        if not place.is_folder() and place.exists():
            _move(place, aside)
    full = () if (version := aside.version()) is None else ((aside, version),)
    return [RemoveReplaced(full), RemoveReplaced.of(place, LIGHTNING.owned)]


def _move(file: Place, destination: Place) -> None:
    if isinstance(file, LocalPath) and isinstance(destination, LocalPath):
        return os.replace(file.path, destination.path)
    with closing(file.open()) as source:
        copy_file(source, destination, lambda _: False, lambda _: None, lambda: None, WriteMode())
    file.remove()


def _is_unfinished(place: Place) -> bool:
    """Return whether this is the folder of a sharded save that was never committed."""
    return place.is_folder() and not any(place.child(kind.commit_file).exists() for kind in (SHARDED, LIGHTNING))


def _holds_shards(place: Place) -> bool:
    """An unfinished save counts, so that the error says what it is."""
    if is_sharded_folder(place, LIGHTNING):
        return True
    names = place.entries() if place.is_folder() else {}
    return LIGHTNING.commit_file not in names and any(map(RANK_FILE.fullmatch, names))


def _remove(place: Place, fsync: bool) -> None:
    if not place.is_folder() or is_link(place):
        return place.remove()
    ShardedStep(0, place).remove(fsync)
    if isinstance(place, LocalPath) and place.exists():  # with the files of a stock strategy, or the user's
        shutil.rmtree(place.path)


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
        with _without_a_mesh(cls) if _configures_for_a_mesh(cls) else nullcontext():
            built = internals.build(cls, checkpoint, strict=strict, **kwargs)
        if isinstance(built, package.LightningModule):
            tensors = (value for value in checkpoint["state_dict"].values() if isinstance(value, torch.Tensor))
            built.to((map_location or "cpu") if on_one_device else next(tensors, torch.empty(0)).device)
        return built


def _configures_for_a_mesh(cls: Any) -> bool:
    code = getattr(inspect.unwrap(getattr(cls, "configure_model", print)), "__code__", None)
    return code is not None and "device_mesh" in code.co_names


@contextmanager
def _without_a_mesh(cls: Any) -> Iterator[None]:
    """Lightning calls `configure_model` here too, where one that shards the model finds that `device_mesh` is None."""
    configure = cls.configure_model

    def configure_what_can_be(module: Any) -> bool:
        try:
            configure(module)
        except (TypeError, AttributeError) as error:
            if "'NoneType'" not in str(error):
                raise
            warn(f"{cls.__name__}.configure_model needs a device mesh, so it was cut short, and nothing is sharded.")
        return True

    with standing_in(cls, "configure_model", configure_what_can_be):
        yield


def adapt(package: str) -> Loader:
    """Prepare one of Lightning's packages for the plugin."""
    lightning_hooks.install(package, lambda plugin: plugin._wait() if isinstance(plugin, BackgroundIO) else None)
    lightning_hooks.install_logging(package, BackgroundIO)
    lightning_hooks.install_deepspeed(package, BackgroundIO)
    return Loader(Internals(package))
