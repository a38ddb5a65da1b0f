"""The sharded save of `h5ckpt.distributed`, made in a framework's own checkpoint folder."""

import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from h5ckpt._distributed.calls import sharded_request
from h5ckpt._format.nodes import Node
from h5ckpt._ranks import ranks_of
from h5ckpt._read.folders import SHARDED, FolderLayout, latest_of
from h5ckpt._restore.app_state import WITH_STATE, AppState
from h5ckpt._restore.into import LoadOptions
from h5ckpt._restore.plan import Walk
from h5ckpt._restore.saved import dict_node_of
from h5ckpt._runs.pool import EARLIER_STEPS_TRIED, SharedPool, check_comparable
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.planning import SaveRequest, SaverResources
from h5ckpt._storage.locations import Place
from h5ckpt._tensors.wrappers import is_sharded
from h5ckpt._write.commits import RemoveReplaced
from h5ckpt._write.plan import Commit, DedupSource, SavePlan

# How a framework has spread a model over the ranks.


def unhandled_parallelism(accelerator: Any) -> str | None:
    """Return None for one process, DDP, FSDP2, tensor parallelism and DeepSpeed."""
    kind = accelerator.distributed_type.value
    if kind == "DEEPSPEED":
        engines = (model for model in accelerator._models if hasattr(model, "checkpoint_engine"))
        return None if all(map(has_stock_checkpoint_engine, engines)) else "a checkpoint engine of DeepSpeed's own"
    if kind == "NO" or kind.startswith("MULTI_") or getattr(accelerator, "is_fsdp2", False):
        return None
    return {"MEGATRON_LM": "Megatron-LM", "FSDP": "FSDP1"}.get(kind, kind)


def uses_deepspeed(accelerator: Any) -> bool:
    return accelerator.distributed_type.value == "DEEPSPEED"


def has_stock_checkpoint_engine(engine: Any) -> bool:
    """Only that one writes through `torch.save`, which is the call that we take over."""
    return type(engine.checkpoint_engine).__name__ == "TorchCheckpointEngine"


def uses_fsdp(accelerator: Any) -> bool:
    return getattr(accelerator.state, "fsdp_plugin", None) is not None


def wants_full_state(accelerator: Any) -> bool:
    """Return whether FSDP is set to gather each checkpoint on the first rank."""
    return uses_fsdp(accelerator) and "FULL_STATE_DICT" in str(accelerator.state.fsdp_plugin.state_dict_type)


def is_split(models: Iterable[nn.Module]) -> bool:
    """Return whether this rank holds only parts of the parameters."""
    return any(_fsdp_modules(model) or any(map(is_sharded, model.parameters())) for model in models)


def reshard(model: nn.Module) -> None:
    """After a forward pass alone, FSDP2 may show gathered copies in place of the optimizer's parameters."""
    for module in _fsdp_modules(model):
        module.reshard()


def _fsdp_modules(model: nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in model.modules() if isinstance(module, kind)]


class NamedState(AppState):
    """An `AppState` under a framework's own keys. Those of `members` that are no objects are replaced by a load.

    Args:
        models: They name the optimizers' parameters, whether or not they are members.
        skips: Tells which other keys of a checkpoint a load leaves unread.
        takes_rest: Whether a load adds the remaining keys to `members`, but for optimizers. Otherwise they are
            unexpected.
    """

    def __init__(
        self,
        members: dict[str, Any],
        models: Sequence[nn.Module],
        skips: Callable[[Any], object] = lambda key: False,
        takes_rest: bool = False,
    ) -> None:
        vars(self).update(_others=members, _models=models, _skips=skips, _takes_rest=takes_rest, saved_keys=set())
        for model in models:
            reshard(model)

    def __setattr__(self, name: str, value: Any) -> None:
        self._others[name] = value

    def _members(self) -> dict[str, Any]:
        return dict(self._others)

    def _module_of(self, optimizer: Optimizer) -> nn.Module | None:
        found = (AppState(model)._module_of(optimizer) for model in self._models)
        return next((model for model in found if model is not None), None)

    def _plan(self, walk: Walk, node: Node, path: str) -> None:
        def is_skipped(key: Any, item: Node) -> bool:
            """An optimizer that nobody asked for would be read whole, on every rank."""
            tree = walk.plan.saved
            is_optimizer = self._takes_rest and tree.is_dict(item) and WITH_STATE in (tree.members(item, path) or ())
            return is_optimizer or bool(self._skips(key))

        if (saved := walk.match.mapping(node, path)) is not None:
            self.saved_keys.update(saved)
            wanted = {key: item for key, item in saved.items() if key in self._others or not is_skipped(key, item)}
            self._others.update(dict.fromkeys(wanted.keys() - self._others.keys() if self._takes_rest else ()))
            super()._plan(walk, dict_node_of(wanted), path)

    def fill_from(self, folder: Place, **options: Any) -> None:
        """Every rank must call this."""
        LoadOptions(ranks=ranks_of(None), **options).fill(self, folder)


def folder_request(
    engine: Engine,
    state: Any,
    folder: Place,
    options: SaveOptions,
    incremental: bool,
    then: Sequence[Commit] = (),
    is_pruned: bool = True,
) -> SaveRequest:
    """Return this rank's request. Rank 0 carries out `then` once the index is committed."""
    dedup_source = _dedup_source(engine, folder, is_pruned) if incremental else None
    request = sharded_request(state, folder, options, engine, dedup_source=dedup_source)

    def plan(own: SaveRequest, resources: SaverResources) -> SavePlan:
        save = request.planner(own, resources)
        return save if request.ranks.rank else replace(save, commits=(*save.commits, *then))

    replaced = [file.basename for step in then if isinstance(step, RemoveReplaced) for file, _ in step.versions]
    return replace(request, planner=plan, run={}, members=[*request.members, *replaced])


# For each engine and each folder of checkpoints, its latest ones, newest first.
_recent: "weakref.WeakKeyDictionary[Engine, dict[Hashable, list[Place]]]" = weakref.WeakKeyDictionary()


def _dedup_source(engine: Engine, folder: Place, is_pruned: bool) -> DedupSource:
    # Rank 0 may still be removing unused shared files, and would take another rank's new one for such.
    engine.wait()
    run, by_run, ranks = folder.resolved().parent(), _recent.setdefault(engine, {}), ranks_of(None)
    earlier = by_run.get(run.identity)
    if earlier is None:
        earlier = list(map(run.child, ranks.all(lambda: [] if ranks.rank else _latest_folders(run))[0]))
    by_run[run.identity] = [folder.resolved(), *earlier[:EARLIER_STEPS_TRIED]]
    return SharedPool(run).next_dedup_source(earlier, is_pruned)


def _latest_folders(run: Place) -> list[str]:
    """As far as their names tell, in which longer numbers are higher."""
    names = [name for name, size in run.entries().items() if size is None and not name.startswith(".")]
    return sorted(names, key=lambda name: (any(map(str.isdigit, name)), len(name), name), reverse=True)


def collect_beside(folder: Place, options: SaveOptions) -> None:
    """Remove the shared files that no checkpoint needs any more. Only rank 0 may call this."""
    SharedPool(folder.resolved().parent(), options.fsync).collect()


def is_sharded_folder(folder: Place, *rivals: FolderLayout) -> bool:
    return folder.is_folder() and latest_of(folder, [SHARDED, *rivals]) is SHARDED


def split_options(options: Mapping[str, Any]) -> tuple[SaveOptions, bool]:
    """Check a framework's options, and return those of the save, and `incremental`."""
    settings = SaveOptions.of({name: value for name, value in options.items() if name != "incremental"})
    check_options(settings, incremental := bool(options.get("incremental")))
    return settings, incremental


def check_options(options: SaveOptions, incremental: bool) -> None:
    if incremental:
        check_comparable(options.checksum)
    if options.torch_compatible and (incremental or options.compresses):
        raise ValueError("torch.load cannot read compressed or incremental files. Leave out torch_compatible.")


def needs_own_layout(options: SaveOptions, incremental: bool) -> bool:
    """Return whether the options rule out the stock files."""
    return incremental or options.compresses or options.torch_compatible is False
