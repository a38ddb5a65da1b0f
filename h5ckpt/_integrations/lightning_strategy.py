"""Lightning's `ModelParallelStrategy` on the sharded save, for the `Trainer` and for Fabric."""

import re
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from h5ckpt._integrations.lightning import BackgroundIO
from h5ckpt._integrations.sharded import NamedState
from h5ckpt._restore import app_state
from h5ckpt._restore.app_state import PerRank, RNGState
from h5ckpt._runtime.patches import standing_in
from h5ckpt._save.options import SaveKeywords
from h5ckpt._storage import PathLike
from h5ckpt._tensors import private
from h5ckpt._tensors.wrappers import is_sharded
from h5ckpt._tree.classes import is_stateful

_PLUGIN_KEYWORDS = {"incremental", "blocking", "storage_options", *SaveKeywords.__annotations__}
_OPTIMIZER_KEY = re.compile(r"optimizer_\d+")

_Strategy: Any = Any if TYPE_CHECKING else object


class _OnThePlugin(_Strategy):
    """The plugin does the saving, so a strategy takes its options, or one that is passed in `plugins`."""

    _plugin_class: type[BackgroundIO]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in _PLUGIN_KEYWORDS & kwargs.keys()}
        super().__init__(*args, **kwargs)
        if options:
            self.checkpoint_io = self._plugin_class(**options)

    @property
    def checkpoint_io(self) -> BackgroundIO:
        self._checkpoint_io: BackgroundIO = self._checkpoint_io or self._plugin_class()
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: BackgroundIO) -> None:
        if not isinstance(plugin, BackgroundIO):
            raise TypeError(f"H5ModelParallelStrategy does its own saving. Leave out {type(plugin).__name__}.")
        plugin._check_layout(is_sharded=self._save_distributed_checkpoint)
        self._checkpoint_io = plugin

    def teardown(self) -> None:
        try:
            self.checkpoint_io.teardown()
        finally:
            super().teardown()

    def _save_shards(self, tree: dict[str, Any], path: PathLike, storage_options: Any, blocking: bool | None) -> None:
        """As in stock, what is not sharded is rank 0's. Timers and unsynced scores differ from rank to rank."""
        if not self.is_global_zero:
            tree = {key: value for key, value in tree.items() if _has_own_parts(value)}
        self.checkpoint_io._save(tree, self.broadcast(path), storage_options, is_sharded=True, blocking=blocking)


def _has_own_parts(value: Any) -> bool:
    return any(is_sharded(leaf) or isinstance(leaf, PerRank | RNGState) for leaf in private.tree_leaves(value))


class TrainerStrategy(_OnThePlugin):
    """A `ModelParallelStrategy` whose ranks each write their share of a checkpoint, in the background.

    It takes the stock arguments, and those of `H5CheckpointIO`. Given a `parallelize_fn`, it is one for Fabric.
    """

    _fabric_class: type

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if "parallelize_fn" not in kwargs and not (args and callable(args[0])):
            return super().__new__(cls)
        if "_fabric_class" not in vars(cls):
            raise TypeError(f"{cls.__name__} is for the Trainer. For Fabric, pass H5ModelParallelStrategy itself.")
        return cls._fabric_class(*args, **kwargs)

    def _resumable_among(self, paths: set[str]) -> set[str]:
        """For `ckpt_path="last"`, which takes the newest by name and time. After a kill, that may be unfinished."""
        return self.checkpoint_io._finished_among(paths)

    # The stock methods copy every shard to the CPU, and step an optimizer that has no state yet.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if not self._save_distributed_checkpoint:
            return super().lightning_module_state_dict()  # type: ignore[no-any-return]
        return app_state.module_state(self.model)

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        if not self._save_distributed_checkpoint:
            return super().optimizer_state(optimizer)
        return NamedState({"optimizer": optimizer}, [self.model]).state_dict()["optimizer"]

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        if not self._save_distributed_checkpoint:
            return super().save_checkpoint(checkpoint, filepath, storage_options)  # type: ignore[no-any-return]
        tree = dict(checkpoint)
        tree.update({f"optimizer_{number}": state for number, state in enumerate(tree.pop("optimizer_states", ()))})
        self._save_shards(tree, filepath, storage_options, blocking=None)

    def load_checkpoint(self, checkpoint_path: PathLike, *args: Any, **kwargs: Any) -> Any:
        if (folder := self.checkpoint_io._sharded_folder(self.broadcast(checkpoint_path))) is None:
            return super().load_checkpoint(checkpoint_path, *args, **kwargs)
        module, (weights_only, *_) = self.lightning_module, (*args, kwargs.get("weights_only"))
        optimizers = self.optimizers if module.trainer.state.fn == "fit" else []
        filled = {"state_dict": self.model, **{f"optimizer_{number}": own for number, own in enumerate(optimizers)}}
        members = dict(filled)
        state = NamedState(members, [self.model], lambda key: _OPTIMIZER_KEY.fullmatch(str(key)), takes_rest=True)
        self.checkpoint_io._fill(state, folder, module.strict_loading, weights_only)
        return {key: value for key, value in members.items() if key not in filled}


class FabricStrategy(_OnThePlugin):
    """Fabric cannot tell which saves training goes on from, so by default all sharded ones are in the background."""

    def save_checkpoint(self, path: PathLike, state: Any, storage_options: Any = None, filter: Any = None) -> None:
        if self._save_distributed_checkpoint and filter is None:  # the stock method refuses a filter
            tree = NamedState(dict(state), _modules_in(state)).state_dict()
            tree.update({key: value for key, value in state.items() if isinstance(value, PerRank | RNGState)})
            return self._save_shards(tree, path, storage_options, blocking=False)

        def take_file(checkpoint: dict[str, Any], file: PathLike) -> bool:
            self.checkpoint_io.save_checkpoint(checkpoint, file)
            return True

        with standing_in(torch, "save", take_file):
            super().save_checkpoint(path, state, storage_options, filter)

    def load_checkpoint(self, path: PathLike, state: Any = None, strict: bool = True, **kwargs: Any) -> Any:
        if (folder := self.checkpoint_io._sharded_folder(self.broadcast(path))) is None or not isinstance(state, dict):
            return super().load_checkpoint(path, state, strict, **kwargs)
        # A plain value is replaced whole, as in stock. Objects are filled in place.
        members = {key: value if is_stateful(value) or _has_own_parts(value) else None for key, value in state.items()}
        named = NamedState(members, _modules_in(state), takes_rest=True)
        self.checkpoint_io._fill(named, folder, strict, kwargs.get("weights_only"))
        state.update({key: members[key] for key in state if key in named.saved_keys})
        return {key: value for key, value in members.items() if key not in state}


def _modules_in(state: dict[str, Any]) -> list[nn.Module]:
    return [value for value in state.values() if isinstance(value, nn.Module)]
