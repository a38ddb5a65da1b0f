"""The sharded save of `h5ckpt.distributed`, made in a framework's own checkpoint folder."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from h5ckpt._distributed.planning import sharded_request
from h5ckpt._format.nodes import Node
from h5ckpt._frameworks.parallelism import reshard
from h5ckpt._io.locations import Place
from h5ckpt._load.into import LoadOptions
from h5ckpt._load.plan import Walk
from h5ckpt._load.saved import dict_node_of
from h5ckpt._ranks import ranks_of
from h5ckpt._runs.pool import EARLIER_STEPS_TRIED, SharedPool, check_comparable
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.requests import SaveRequest, SaverResources
from h5ckpt._state.app import WITH_STATE, AppState
from h5ckpt._stores.folders import SHARDED, FolderLayout, latest_of
from h5ckpt._write.folder_commit import RemoveReplaced
from h5ckpt._write.plan import Basis
from h5ckpt._write.saves import Commit, SavePlan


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
    """Give every rank its request. Rank 0 carries out `then` once the index is committed."""
    request = sharded_request(state, folder, options, engine, basis=_basis(engine, folder, incremental, is_pruned))

    def plan(own: SaveRequest, resources: SaverResources) -> SavePlan:
        save = request.planner(own, resources)
        return save if request.ranks.rank else replace(save, commits=(*save.commits, *then))

    replaced = [file.basename for step in then if isinstance(step, RemoveReplaced) for file, _ in step.versions]
    return replace(request, planner=plan, members=[*request.members, *replaced])


# For each engine and each folder of checkpoints, its latest ones, newest first.
_recent: "weakref.WeakKeyDictionary[Engine, dict[Hashable, list[Place]]]" = weakref.WeakKeyDictionary()


def _basis(engine: Engine, folder: Place, incremental: bool, is_pruned: bool) -> Basis | None:
    if not incremental:
        return None
    # Rank 0 may still be removing unused shared files, and would take another rank's new one for such.
    engine.wait()
    run, by_run, ranks = folder.resolved().parent(), _recent.setdefault(engine, {}), ranks_of(None)
    earlier = by_run.get(run.identity)
    if earlier is None:
        earlier = list(map(run.child, ranks.all(lambda: [] if ranks.rank else _latest_folders(run))[0]))
    by_run[run.identity] = [folder.resolved(), *earlier[:EARLIER_STEPS_TRIED]]
    return SharedPool(run).next_basis(earlier, is_pruned)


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
    """Check a framework's options, and give those of the save, and `incremental`."""
    settings = SaveOptions.of({name: value for name, value in options.items() if name != "incremental"})
    if incremental := bool(options.get("incremental")):
        check_comparable(settings.checksum)
    if settings.torch_compatible and (incremental or settings.compresses):
        raise ValueError("torch.load cannot read compressed or incremental files. Leave out torch_compatible.")
    return settings, incremental


def needs_own_layout(options: SaveOptions, incremental: bool) -> bool:
    """Tell whether the options rule out the stock files."""
    return incremental or options.compresses or options.torch_compatible is False
