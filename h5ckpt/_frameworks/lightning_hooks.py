"""Tells the plugin which saves training goes on from, and has Lightning wait wherever it needs a file.

Lightning gives a plugin neither its trainer nor any event, so a few of its functions are wrapped. The wrappers change
nothing for a trainer with another plugin.
"""

import functools
import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from typing import Any, NamedTuple

from h5ckpt._errors import warn_once
from h5ckpt._frameworks import unfinished
from h5ckpt._frameworks.metrics import Metrics
from h5ckpt._io.files import PathLike

PERIODIC_HOOKS = "on_train_batch_end", "on_train_epoch_end", "on_validation_end"
# What a `ModelCheckpoint` runs between one of those and the plugin.
SAVING_METHODS = (
    *("_save_topk_checkpoint", "_save_monitor_checkpoint", "_save_none_monitor_checkpoint"),
    *("_update_best_and_save", "_save_last_checkpoint", "_save_checkpoint"),
)


class PeriodicSave(NamedTuple):
    """A `ModelCheckpoint` that may be saving, in the middle of training."""

    package: Any
    callback: Any
    trainer: Any

    def is_uploaded(self) -> bool:
        """The loggers for W&B and MLflow have the hook even when they are told to upload nothing."""
        idle = self.package.loggers.Logger.after_save_checkpoint
        return any(
            getattr(logger.after_save_checkpoint, "__func__", None) is not idle and getattr(logger, "_log_model", True)
            for logger in self.trainer.loggers
        )

    def may_be_late(self, path: PathLike) -> bool:
        """Tell whether nothing will look for this file while it is being written."""
        callback = self.callback
        if os.fspath(path) not in (callback.best_model_path, callback.last_model_path, *callback.best_k_models):
            return False  # a signal handler is saving, such as the one for SLURM
        # A program can open a fixed name at any time, and would get the previous checkpoint without an error.
        has_fixed_name = bool(callback.filename) and "{" not in callback.filename and callback.save_top_k != 0
        if has_fixed_name or callback.save_last == "link" or self.is_uploaded():
            return False
        if override := self._override():
            warn_once(
                override,
                "training waits for each checkpoint, as this override may use the file. "
                "If it does not, pass H5CheckpointIO(blocking=False).",
            )
        return override is None

    def _override(self) -> str | None:
        """Name a method between the hook and the file that is neither Lightning's nor ours."""
        kind, stock = type(self.callback), self.package.callbacks.ModelCheckpoint
        for name in (*PERIODIC_HOOKS, *SAVING_METHODS):
            if getattr(kind, name, None) is not getattr(stock, name, None):
                return f"{kind.__name__}.{name}"
        known, strategy = ("h5ckpt", self.package.__name__.partition(".")[0]), self.trainer.strategy
        for kind in map(type, (self.trainer, strategy, strategy.checkpoint_io)):
            owner = next(base for base in kind.__mro__ if "save_checkpoint" in vars(base))
            if owner.__module__.partition(".")[0] not in known:
                return f"{owner.__name__}.save_checkpoint"
        return None


_periodic: ContextVar[PeriodicSave | None] = ContextVar("periodic", default=None)


def periodic_save(plugin: object) -> PeriodicSave | None:
    """Give None for any other call of the plugin: by the user, on an exception, at the end, or from Fabric."""
    found = _periodic.get()
    is_ours = found is not None and found.trainer.strategy.checkpoint_io is plugin
    return found if found is not None and is_ours and found.trainer.state.status == "running" else None


def install(package_name: str, wait: Callable[..., None]) -> None:
    """`wait` is given a trainer's plugin, and perhaps a path. It returns once the saves, or those to that path, end."""
    package = import_module(package_name)
    keeper, loop = package.callbacks.ModelCheckpoint, import_module(f"{package_name}.loops.fit_loop")._FitLoop

    def as_periodic(hook: Callable[..., Any], callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        token = _periodic.set(PeriodicSave(package, callback, trainer))
        try:
            return hook(callback, trainer, *args, **kwargs)
        finally:
            _periodic.reset(token)

    def before_on_train_end(on_run_end: Callable[..., Any], loop: Any) -> Any:
        wait(loop.trainer.strategy.checkpoint_io)
        return on_run_end(loop)

    def before_on_exception(run: Callable[..., Any], loop: Any) -> Any:
        try:
            return run(loop)
        except BaseException:
            wait(loop.trainer.strategy.checkpoint_io)
            raise

    def before_choosing_a_name(file_exists: Callable[..., Any], callback: Any, filepath: Any, trainer: Any) -> Any:
        wait(trainer.strategy.checkpoint_io, filepath)
        return file_exists(callback, filepath, trainer)

    def without_unfinished(find: Callable[..., Any], callback: Any, trainer: Any) -> Any:
        return getattr(trainer.strategy, "_resumable_among", set)(find(callback, trainer))

    def before_loading(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        unfinished.wait()
        return load(*args, **kwargs)

    for name in PERIODIC_HOOKS:
        _wrap(keeper, name, as_periodic)
    _wrap(keeper, "file_exists", before_choosing_a_name)
    _wrap(keeper, "_find_last_checkpoints", without_unfinished)
    _wrap(loop, "on_run_end", before_on_train_end)
    _wrap(loop, "run", before_on_exception)
    _wrap(import_module(f"{package_name}.core.saving"), "pl_load", before_loading)


def install_logging(package_name: str, plugin_class: type) -> None:
    """Send each save's figures to the loggers, and give notice of a strategy that saves without the plugin."""
    package = import_module(package_name)
    fabric = import_module({"lightning.pytorch": "lightning.fabric"}.get(package_name, "lightning_fabric")).Fabric

    def plugin_of(owner: Any) -> Any:
        plugin = getattr(owner.strategy, "_checkpoint_io", None)  # the public name raises in some strategies
        return plugin if isinstance(plugin, plugin_class) else None

    def timed_save(save: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        began_at, earlier = time.perf_counter(), getattr(plugin_of(owner), "_last_save", None)
        result = save(owner, *args, **kwargs)
        if (plugin := plugin_of(owner)) is None or not owner.is_global_zero:
            return result
        log = plugin._log
        if plugin._last_save is earlier:
            warn_once(
                type(owner.strategy).__name__,
                "this strategy saves without H5CheckpointIO, so training waits as in stock. "
                "For FSDP2 and tensor parallelism, use H5ModelParallelStrategy.",
            )
        elif isinstance(owner, fabric):
            log.watch(plugin._last_save, began_at, functools.partial(_log_metrics, owner.loggers, lambda: log.step))
        elif owner.state.status == "running":  # afterwards, the loggers may be closed
            step = owner.global_step
            log.watch(plugin._last_save, began_at, functools.partial(_log_metrics, owner.loggers, lambda: step))
        log.flush()
        return result

    def after_batch(hook: Callable[..., Any], callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if plugin := plugin_of(trainer):
            plugin._log.flush()
            if trainer.global_step and (callback.save_top_k or callback.save_last):
                plugin._prepare(trainer)
        return hook(callback, trainer, *args, **kwargs)

    def after_fabrics_entry(log_dict: Callable[..., Any], owner: Any, metrics: Any, step: int | None = None) -> None:
        log_dict(owner, metrics, step)
        if plugin := plugin_of(owner):
            plugin._log.step = step
            plugin._log.flush()

    _wrap(package.Trainer, "save_checkpoint", timed_save)
    _wrap(package.callbacks.ModelCheckpoint, "on_train_batch_end", after_batch)
    _wrap(fabric, "save", timed_save)
    _wrap(fabric, "log_dict", after_fabrics_entry)


def _log_metrics(loggers: list[Any], step: Callable[[], int | None], metrics: Metrics) -> None:
    for logger in loggers:
        logger.log_metrics(metrics=dict(metrics), step=step())


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    setattr(owner, name, wrapper)
