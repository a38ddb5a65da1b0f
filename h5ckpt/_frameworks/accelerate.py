"""Stand-ins for `Accelerator.save_state` and `Accelerator.load_state`."""

import fnmatch
import os
import re
import shutil
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, cast

from accelerate import Accelerator, checkpointing
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import SAFE_WEIGHTS_NAME
from typing_extensions import Unpack

from h5ckpt._errors import CheckpointError, warn, warn_once
from h5ckpt._format.shards import INDEX_NAME, OWN_FILES
from h5ckpt._frameworks import unfinished
from h5ckpt._frameworks.folders import DRAFTS, Draft
from h5ckpt._frameworks.metrics import log_to_trackers
from h5ckpt._frameworks.parallelism import is_split, unhandled_parallelism, uses_fsdp, wants_full_state
from h5ckpt._frameworks.sharded import NamedState, collect_beside, folder_request, is_sharded_folder, split_options
from h5ckpt._io.files import PathLike, StorageOptions, locate_place
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._io.locations import Place
from h5ckpt._load.api import load_into
from h5ckpt._ranks import ranks_of
from h5ckpt._runs.folder import RunFolder
from h5ckpt._runs.pending import log_save
from h5ckpt._runs.retention import Retention
from h5ckpt._runs.steps import Step, is_link
from h5ckpt._runtime import pending
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import SaveKeywords, SaveOptions
from h5ckpt._save.requests import SaveRequest
from h5ckpt._save.result import SaveResult
from h5ckpt._save.saver import Saver, engine_of
from h5ckpt._state.per_rank import RNGState
from h5ckpt._state.unwrapping import module_state
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.offloading import with_offloaded_values
from h5ckpt._tensors.wrappers import local_optimizer, plain_optimizer
from h5ckpt._write.folder_commit import RemoveReplaced, RenameFolder

STATE_FILE = "state.h5"
_STOCK_FILE = "random_states_0.pkl"
_LARGE_STATES = "optimizer*.bin", "custom_checkpoint_*.pkl"
# A sharded save removes these from its folder, or the accelerator's own `load_state` would take the older state.
_FSDP_WEIGHTS = "pytorch_model_fsdp*"
_OTHER_LAYOUTS = _FSDP_WEIGHTS, "optimizer*.bin", "optimizer_[0-9]", "random_states_*.pkl", STATE_FILE
_WHOLE_WEIGHTS = "model.safetensors", "model_[0-9]*.safetensors", "pytorch_model.bin", "pytorch_model_[0-9]*.bin"
_NUMBERED = re.compile(r"checkpoint_(\d+)")


class Registered(NamedTuple):
    """What an accelerator keeps, each under its name here with an underscore in front."""

    models: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]
    dataloaders: list[Any]
    custom_objects: list[Any]
    save_model_state_pre_hook: dict[Any, Any]
    load_model_state_pre_hook: dict[Any, Any]

    @classmethod
    def of(cls, accelerator: Accelerator) -> "Registered":
        return cls(*(getattr(accelerator, f"_{name}").copy() for name in cls._fields))

    def others(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "schedulers": self.schedulers, "objects": self.custom_objects}


def save_state(
    accelerator: Accelerator,
    directory: PathLike | None = None,
    *,
    incremental: bool = False,
    saver: Saver | None = None,
    storage_options: StorageOptions = None,
    **options: Unpack[SaveKeywords],
) -> "Future[SaveResult | None]":
    """Capture all that `accelerator.save_state` saves, and write it in the background. Every rank must call this.

    Under FSDP2 and tensor parallelism, and with `incremental`, the folder is a sharded checkpoint, of which each rank
    writes its share. Otherwise only the main process writes, and on the others the future is done at once, with None.

    Args:
        directory: Gets the file `state.h5`. With `automatic_checkpoint_naming`, the accelerator chooses it.
        incremental: Keep the tensors that do not change, such as a frozen base, in shared files beside the folder.
        saver: Whose settings and staging memory to use. By default, the shared one.
        options: The keywords of `h5ckpt.save`. With `torch_compatible=True` the folder gets the stock files in place
            of `state.h5`, so the accelerator's own `load_state` reads it.
    """
    began_at, parts, project = time.perf_counter(), Registered.of(accelerator), accelerator.project_configuration
    settings = split_options({**options, "incremental": True})[0] if incremental else SaveOptions.of(options)
    is_sharded, engine = incremental or is_split(parts.models), engine_of(saver)
    future: Future[Any] = Future()
    future.set_result(None)
    if unhandled := _unhandled(accelerator, settings, is_sharded):
        warn_once("save_state", f"h5ckpt does not handle {unhandled}, so the accelerator's own method saves.")
        accelerator.save_state(directory and os.fspath(directory))
        return future
    if is_numbered := project.automatic_checkpoint_naming:
        directory = os.path.join(accelerator.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
    folder = locate_place(_required(directory), storage_options)
    if settings.torch_compatible and (not isinstance(folder, LocalPath) or settings.compresses):
        raise ValueError(
            f"{folder.name} was not saved: Accelerate reads only local folders without compression. "
            "Save one of those, or leave out torch_compatible."
        )
    if is_numbered and any(ranks_of(None).all(lambda: _is_complete(folder))):
        raise ValueError(f"{folder.name} exists. Set accelerator.project_configuration.iteration to a later number.")
    weights = list(map(module_state, parts.models)) if is_sharded else _whole_weights(accelerator, parts)
    replaced = _replaced_in(folder) if is_sharded and accelerator.is_main_process else None
    folder.make_folder(settings.fsync)  # hooks, and the caller, may put files of their own there at once
    # Under FSDP, the accelerator's own methods give hooks no weights to take out of a save, and no models to load.
    for hook in parts.save_model_state_pre_hook.values():
        hook(parts.models, [] if uses_fsdp(accelerator) else weights, folder.name)
    is_writer = accelerator.is_local_main_process if project.save_on_each_node else accelerator.is_main_process
    number, limit = project.iteration, project.total_limit if is_numbered else None

    def after_commit(result: SaveResult) -> None:
        if not is_writer:
            return
        log_save(folder.parent(), folder.basename, result)
        if limit is not None:  # the accelerator's own method prunes before it saves
            RunFolder(folder.parent(), Retention(max(1, limit)), naming=_naming, fsync=settings.fsync).prune(number)
        if incremental:
            collect_beside(folder, settings)

    def submit() -> None:
        nonlocal future
        if is_writer or is_sharded:
            future = saving = engine.submit(request, then=after_commit)
            if not is_sharded:
                unfinished.announce(saving)
            log_to_trackers(accelerator, saving, began_at)

    if is_sharded:
        state = NamedState(_tree(accelerator, parts, weights), Registered.of(accelerator).models)
        request = folder_request(engine, state, folder, settings, incremental, [replaced] if replaced else [])
    elif settings.torch_compatible:
        request = _stock_layout(engine, accelerator, parts, weights, folder, settings)
    else:
        request = SaveRequest(_tree(accelerator, parts, weights), folder.child(STATE_FILE), settings)
    ranks_of(None).all(submit)  # so that no rank goes on to load before it can know of this save
    if not is_writer and not is_sharded:
        unfinished.follow(engine, folder)
    project.iteration += 1
    return future


def _unhandled(accelerator: Accelerator, options: SaveOptions, is_sharded: bool) -> str | None:
    if unhandled := unhandled_parallelism(accelerator):
        return unhandled
    if wants_full_state(accelerator):
        return "FSDP's FULL_STATE_DICT"
    if accelerator.project_configuration.save_on_each_node and (is_sharded or options.torch_compatible):
        return "save_on_each_node with sharded parameters, incremental or torch_compatible"
    return "torch_compatible=True with sharded parameters" if is_sharded and options.torch_compatible else None


def _replaced_in(folder: Place) -> RemoveReplaced:
    """Whole weights that are no part of a stock checkpoint are the program's own export, as by `save_model`."""
    names = folder.entries() if folder.is_folder() else {}
    are_stock = _STOCK_FILE in names and not fnmatch.filter(names, _FSDP_WEIGHTS)
    return RemoveReplaced.of(folder, _OTHER_LAYOUTS + (_WHOLE_WEIGHTS if are_stock else ()))


def _whole_weights(accelerator: Accelerator, parts: Registered) -> list[Any]:
    for optimizer in filter(local_optimizer, map(plain_optimizer, parts.optimizers)):
        optimizer.consolidate_state_dict()  # type: ignore[attr-defined]
    return [with_offloaded_values(model, accelerator.get_state_dict(model, unwrap=False)) for model in parts.models]


def _tree(accelerator: Accelerator, parts: Registered, weights: list[Any]) -> dict[str, Any]:
    # Gathered now, so that the process group may be destroyed while the file is being written.
    ranks = ranks_of(None).all(lambda: _own_state(accelerator, parts))
    return {**_by_position({"models": weights, **parts.others()}), "scaler": accelerator.scaler, "ranks": ranks}


def _stock_layout(
    engine: Engine, accelerator: Accelerator, parts: Registered, weights: list[Any], folder: Place, options: SaveOptions
) -> SaveRequest:
    """Accelerate's own code makes the checkpoint, in a draft whose large files are left to us."""
    draft, ranks = Draft(engine, _commit_of(folder), options), ranks_of(None)

    def clear() -> None:
        if accelerator.is_main_process:
            pending.wait(pending.concerning(folder.identity), raises=False)  # the next call raises a failure
            draft.clear()

    def write() -> None:
        draft.folder.mkdir(parents=True, exist_ok=True)
        with draft.taking_writes(_LARGE_STATES):
            others = parts.optimizers, parts.schedulers, parts.dataloaders
            own = accelerator.process_index, accelerator.step, accelerator.scaler
            checkpointing.save_accelerator_state(str(draft.folder), weights, *others, *own)
            for index, registered in enumerate(parts.custom_objects):
                checkpointing.save_custom_state(registered, str(draft.folder), index)

    ranks.all(clear)
    ranks.all(write)
    return draft.request()


def _commit_of(folder: Place) -> RenameFolder:
    # The accelerator's own `load_state` does without random states, but not without the weights or the optimizer.
    final = Path(cast(LocalPath, folder).path)
    return RenameFolder(
        final / DRAFTS / "state", final, (_STOCK_FILE, SAFE_WEIGHTS_NAME, "optimizer.bin"), (STATE_FILE,)
    )


def load_state(
    accelerator: Accelerator,
    directory: PathLike | None = None,
    *,
    allow_pickle: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Restore what `save_state`, or the accelerator's own, saved. Every rank must call this.

    Args:
        directory: With `automatic_checkpoint_naming`, the latest complete checkpoint by default.
        allow_pickle: Unpickle the values of registered objects that could be saved in no other way.
    """
    is_latest = directory is None and accelerator.project_configuration.automatic_checkpoint_naming
    directory = os.path.join(accelerator.project_dir, "checkpoints") if is_latest else _required(directory)
    folder = locate_place(directory, storage_options)
    ranks_of(None).all(folder.wait_for_saves)
    ranks_of(None).all(lambda: _finish_moves(folder, is_latest) if accelerator.is_main_process else None)
    if is_latest:
        steps = RunFolder(folder, naming=_naming).steps()
        folder = steps[max(steps)].place if steps else folder
    if not _is_complete(folder):
        raise CheckpointError(f"{folder.name} holds no finished checkpoint. Check the path, or use an earlier one.")
    _prepare_after_first_step(accelerator)
    is_sharded = is_sharded_folder(folder, [STATE_FILE, _STOCK_FILE])
    if not is_sharded and _is_stock(folder):
        return accelerator.load_state(folder.name)
    parts = Registered.of(accelerator)
    for hook in parts.load_model_state_pre_hook.values():
        hook([] if uses_fsdp(accelerator) else parts.models, folder.name)
    target: dict[str, Any] = {
        **_by_position({"models": parts.models, **parts.others()}),
        "scaler": accelerator.scaler,
        "ranks": None,
    }
    file: Any = folder if is_sharded else folder.child(STATE_FILE)
    options: dict[str, Any] = {"ignore": ["scaler"] * (accelerator.scaler is None), "allow_pickle": allow_pickle}
    if is_sharded:
        NamedState(target, Registered.of(accelerator).models).fill_from(folder, skip_per_rank=True, **options)
    else:
        load_into(target, file, **options)
    ranks = target["ranks"]
    if len(ranks) != accelerator.num_processes:
        warn(
            f"{file.name} was saved on {len(ranks)} ranks, not {accelerator.num_processes}, so random states and data "
            "loaders do not resume exactly."
        )
    accelerator.step = ranks[0]["step"]
    if accelerator.process_index < len(ranks):
        _restore_own_state(accelerator, parts, ranks[accelerator.process_index])


def _prepare_after_first_step(accelerator: Accelerator) -> None:
    """A program that resumes and then trains will save. Before its first save, a fresh one calls nothing of ours."""
    parts = Registered.of(accelerator)
    is_sharded = is_split(parts.models)
    if not parts.optimizers or unhandled_parallelism(accelerator) or not (is_sharded or accelerator.is_main_process):
        return
    waiting = [parts.models, parts.optimizers]

    def prepare(*_: object) -> None:
        if waiting:  # a hook cannot remove itself while the hooks run
            engine_of(None).prepare(waiting, world_size=accelerator.num_processes if is_sharded else None)
            waiting.clear()

    plain_optimizer(parts.optimizers[0]).register_step_post_hook(private.never_compiled(prepare))


def _finish_moves(folder: Place, is_run: bool) -> None:
    if isinstance(folder, LocalPath):
        names = [name for name in folder.entries() if _NUMBERED.fullmatch(name)] if is_run else []
        for checkpoint in [folder, *map(folder.child, names)]:
            _commit_of(checkpoint).finish_if_cut_short()


def _by_position(lists: dict[str, list[Any]]) -> dict[str, Any]:
    """Give each a key of its own, such as "models.0", so that one too many or too few fails a strict load."""
    return {f"{kind}.{number}": item for kind, items in lists.items() for number, item in enumerate(items)}


def _required(directory: PathLike | None) -> PathLike:
    if directory is None:
        raise ValueError("Pass a directory, or give the accelerator a project with automatic_checkpoint_naming=True.")
    return directory


def _sampler_of(loader: Any) -> SeedableRandomSampler | None:
    sampler = loader.get_sampler() if hasattr(loader, "get_sampler") else None
    return sampler if isinstance(sampler, SeedableRandomSampler) else None


def _own_state(accelerator: Accelerator, parts: Registered) -> dict[str, Any]:
    loaders = [
        {
            "sampler": None if (sampler := _sampler_of(loader)) is None else (sampler.initial_seed, sampler.epoch),
            "state": loader.state_dict() if getattr(loader, "use_stateful_dataloader", False) else None,
        }
        for loader in parts.dataloaders
    ]
    random = {**RNGState().state_dict(), "device": devices.other_random_state(accelerator.device)}
    return {"step": accelerator.step, "random": random, "loaders": loaders}


def _restore_own_state(accelerator: Accelerator, parts: Registered, saved: dict[str, Any]) -> None:
    for loader, state in zip(parts.dataloaders, saved["loaders"], strict=False):
        if (sampler := _sampler_of(loader)) is not None and state["sampler"] is not None:
            sampler.initial_seed, sampler.epoch = state["sampler"]
        if getattr(loader, "use_stateful_dataloader", False) and state["state"] is not None:
            loader.load_state_dict(state["state"])
    RNGState().load_state_dict(saved["random"])
    devices.set_other_random_state(accelerator.device, saved["random"]["device"])


def _is_stock(folder: Place) -> bool:
    """If both kinds have been saved to one folder, the later counts."""
    ours, theirs = folder.child(STATE_FILE), folder.child(_STOCK_FILE)
    if not isinstance(ours, LocalPath) or not isinstance(theirs, LocalPath) or not theirs.exists():
        return False
    return not ours.exists() or os.path.getmtime(theirs.path) > os.path.getmtime(ours.path)


def _is_complete(folder: Place) -> bool:
    return any(folder.child(name).exists() for name in (STATE_FILE, INDEX_NAME, _STOCK_FILE))


class _StateFolder(Step):
    """A numbered checkpoint, ours or the accelerator's own, with whatever else was put in its folder."""

    is_folder, is_readable = True, False

    def is_committed(self) -> bool:
        return _is_complete(self.place)

    def remove(self, fsync: bool) -> int:
        if is_link(self.place):
            self.place.remove()
            return 0
        entries = self.place.entries()
        nbytes = sum(size or 0 for size in entries.values())
        # Those that commit it go first, so that a half-removed checkpoint is none.
        for name in (STATE_FILE, INDEX_NAME, _STOCK_FILE, *filter(OWN_FILES.fullmatch, entries)):
            self.place.child(name).remove()
        if isinstance(self.place, LocalPath):
            if fsync:
                self.place.sync_folder()
            shutil.rmtree(self.place.path)
        return nbytes


def _naming(run: Place, name: str, is_folder: bool) -> Step | None:
    match = _NUMBERED.fullmatch(name)
    return _StateFolder(int(match[1]), run.child(name)) if match else None
