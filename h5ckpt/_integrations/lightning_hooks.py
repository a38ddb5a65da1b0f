"""Tells the plugin which saves training goes on from, and has Lightning wait for them at its end.

Lightning gives a plugin neither its trainer nor any event, so a few of its functions are wrapped. The wrappers change
nothing for a trainer with another plugin.
"""

import functools
import inspect
import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from types import MethodType
from typing import Any, NamedTuple

from h5ckpt._errors import warn_once
from h5ckpt._integrations import deepspeed
from h5ckpt._integrations.metrics import Metrics
from h5ckpt._runtime.patches import Patch, patched
from h5ckpt._storage import PathLike

PERIODIC_HOOKS = "on_train_batch_end", "on_train_epoch_end", "on_validation_end"


class PeriodicSave(NamedTuple):
    """A `ModelCheckpoint` that may be saving, in the middle of training."""

    package: Any
    callback: Any
    trainer: Any

    def is_uploaded(self) -> bool:
        """The loggers for W&B and MLflow have the hook even when they are told to upload nothing."""
        loggers = self.package.loggers
        idle = loggers.Logger.after_save_checkpoint, loggers.TensorBoardLogger.after_save_checkpoint
        return any(
            getattr(logger.after_save_checkpoint, "__func__", None) not in idle and getattr(logger, "_log_model", True)
            for logger in self.trainer.loggers
        )

    def is_its_own(self, path: PathLike) -> bool:
        """Otherwise a signal handler is saving, such as the one for SLURM, whose job is about to end."""
        callback = self.callback
        return os.fspath(path) in (callback.best_model_path, callback.last_model_path, *callback.best_k_models)


_periodic: ContextVar[PeriodicSave | None] = ContextVar("periodic", default=None)


def periodic_save(plugin: object) -> PeriodicSave | None:
    """Return None for any other call of the plugin: by the user, on an exception, at the end, or from Fabric."""
    found = _periodic.get()
    is_ours = found is not None and found.trainer.strategy.checkpoint_io is plugin
    return found if found is not None and is_ours and found.trainer.state.status == "running" else None


def install(package_name: str, wait: Callable[..., None]) -> None:
    """`wait` is given a trainer's plugin, and returns once its saves are over."""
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

    def without_unfinished(find: Callable[..., Any], callback: Any, trainer: Any) -> Any:
        return getattr(trainer.strategy, "_resumable_among", set)(find(callback, trainer))

    for name in PERIODIC_HOOKS:
        Patch(keeper, name, as_periodic)
    Patch(keeper, "_find_last_checkpoints", without_unfinished)
    Patch(loop, "on_run_end", before_on_train_end)
    Patch(loop, "run", before_on_exception)


def install_logging(package_name: str, plugin_class: type) -> None:
    """Send each save's figures to the loggers, and give notice of a strategy that saves without the plugin."""
    package = import_module(package_name)
    fabric = _fabric_of(package_name).Fabric

    def plugin_of(owner: Any) -> Any:
        plugin = getattr(owner.strategy, "_checkpoint_io", None)  # the public name raises in some strategies
        return plugin if isinstance(plugin, plugin_class) else None

    def timed_save(save: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        began_at, earlier = time.perf_counter(), getattr(plugin_of(owner), "_last_save", None)
        result = save(owner, *args, **kwargs)
        if (plugin := plugin_of(owner)) is None:
            return result
        if not owner.is_global_zero:
            if plugin._last_save is earlier:
                given = inspect.signature(save).bind(owner, *args, **kwargs).arguments
                plugin._follow(given.get("filepath", given.get("path")), given.get("storage_options"))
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

    Patch(package.Trainer, "save_checkpoint", timed_save)
    Patch(package.callbacks.ModelCheckpoint, "on_train_batch_end", after_batch)
    Patch(fabric, "save", timed_save)
    Patch(fabric, "log_dict", after_fabrics_entry)


def install_deepspeed(package_name: str, plugin_class: type) -> None:
    """Have DeepSpeed's strategies save in the background, and verify what they load, if they were given the plugin."""

    def saving(save: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(plugin := strategy._checkpoint_io, plugin_class):
            return save(strategy, *args, **kwargs)
        with patched(import_module("deepspeed").DeepSpeedEngine, "save_checkpoint", plugin._save_deepspeed):  # type: ignore[attr-defined]
            return save(strategy, *args, **kwargs)

    def verified(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        return deepspeed.load_checkpoint(MethodType(stock, model), *args, **kwargs)

    def loading(load: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(strategy._checkpoint_io, plugin_class):
            return load(strategy, *args, **kwargs)
        with patched(import_module("deepspeed").DeepSpeedEngine, "load_checkpoint", verified):
            return load(strategy, *args, **kwargs)

    for package in (import_module(package_name), _fabric_of(package_name)):
        strategy_class = import_module(f"{package.__name__}.strategies").DeepSpeedStrategy
        Patch(strategy_class, "save_checkpoint", saving)
        Patch(strategy_class, "load_checkpoint", loading)


def _fabric_of(package_name: str) -> Any:
    return import_module({"lightning.pytorch": "lightning.fabric"}.get(package_name, "lightning_fabric"))


def _log_metrics(loggers: list[Any], step: Callable[[], int | None], metrics: Metrics) -> None:
    for logger in loggers:
        logger.log_metrics(metrics=dict(metrics), step=step())
