"""Stand-ins for `Accelerator.save_state` and `Accelerator.load_state`."""

import json
import os
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import accelerate
from accelerate import Accelerator, checkpointing
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import MODEL_NAME, DeepSpeedSchedulerWrapper

from h5ckpt._errors import CheckpointError, warn, warn_once
from h5ckpt._integrations import deepspeed, drafts
from h5ckpt._integrations.drafts import (
    Draft,
    can_rename_in,
    failing_if_unreadable,
    fits_safetensors,
    local_folder,
    verify_on_ranks,
)
from h5ckpt._integrations.metrics import log_to_trackers
from h5ckpt._integrations.sharded import (
    NamedState,
    collect_beside,
    folder_request,
    is_split,
    needs_own_layout,
    split_options,
    unhandled_parallelism,
    uses_deepspeed,
    uses_fsdp,
    wants_full_state,
)
from h5ckpt._ranks import ranks_of
from h5ckpt._read.folders import (
    ACCELERATE,
    DRAFTS,
    ONE_STATE_FILE,
    SHARDED,
    FolderLayout,
    latest_of,
    matching,
    member_for,
    whole_drafts_in,
)
from h5ckpt._restore.app_state import RNGState, module_state
from h5ckpt._restore.into import load_into
from h5ckpt._runs.folder import RunFolder, log_save
from h5ckpt._runs.framework_steps import ACCELERATE_FOLDER, accelerate_naming
from h5ckpt._runs.retention import Retention
from h5ckpt._runtime import threads
from h5ckpt._runtime.patches import patched
from h5ckpt._save.api import Saver, engine_of
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.planning import SaveRequest
from h5ckpt._save.queue import SaveResult
from h5ckpt._storage import PathLike, StorageOptions, locate_place
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place
from h5ckpt._tensors import devices, private
from h5ckpt._tensors.wrappers import local_optimizer, plain_optimizer, with_offloaded_values
from h5ckpt._write.commits import RemoveReplaced, RenameFolder

_LARGE_STATES = "optimizer*.bin", "pytorch_model*.bin", "custom_checkpoint_*.pkl", *deepspeed.STATE_FILES
_WHOLE_WEIGHTS = "model.safetensors", "model_[0-9]*.safetensors", "pytorch_model.bin", "pytorch_model_[0-9]*.bin"
_SAMPLERS_FILE = "samplers.json"  # the seed and the epoch of each seedable sampler, which the stock files lack
_DEEPSPEED_KEYWORDS = "client_state", "save_latest", "exclude_frozen_parameters"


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
    safe_serialization: bool = True,
    *,
    output_dir: PathLike | None = None,
    incremental: bool = False,
    saver: Saver | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> "Future[SaveResult | None]":
    """Capture all that `accelerator.save_state` saves, and write it in the background. Every rank must call this.

    The folder gets the stock files. Only the main process writes those, and on the others the future is done at once,
    with None. Where they cannot serve, as under FSDP2 or in a bucket, the folder is a sharded checkpoint.

    Args:
        directory: Or `output_dir`. With `automatic_checkpoint_naming`, the accelerator chooses it.
        safe_serialization: Whether the stock weights are safetensors, where that format can hold them.
        incremental: Keep the tensors that do not change, such as a frozen base, in shared files beside the folder.
        saver: Whose settings and staging memory to use. By default, the shared one.
        options: The keywords of `h5ckpt.save`, and those of DeepSpeed's `save_checkpoint`.
    """
    began_at, parts, project = time.perf_counter(), Registered.of(accelerator), accelerator.project_configuration
    for_deepspeed = {name: options.pop(name) for name in _DEEPSPEED_KEYWORDS if name in options}
    settings, engine = split_options({**options, "incremental": incremental})[0], engine_of(saver)
    directory = output_dir if directory is None else directory
    if is_numbered := project.automatic_checkpoint_naming:
        directory = os.path.join(accelerator.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
    folder, ranks = locate_place(_required(directory), storage_options), ranks_of(None)
    is_sharded = _saves_shards(accelerator, parts, folder, settings, incremental)
    future: Future[Any] = Future()
    future.set_result(None)
    if unhandled := _unhandled(accelerator, settings, is_sharded, folder):
        local_folder(folder, f"the accelerator's own method, which saves under {unhandled},")
        warn_once("save_state", f"h5ckpt does not handle {unhandled}, so the accelerator's own method saves.")
        Accelerator.save_state(accelerator, folder.name, safe_serialization, **for_deepspeed)
        return future
    if is_numbered:
        ranks.all(lambda: _refuse_earlier_number(accelerator, folder) if accelerator.is_main_process else None)
    weights = _weights(accelerator, parts, is_sharded)
    # A hook's files must not meet the older checkpoint, so over one of those they go to the draft too.
    has_hooks_over_checkpoint = bool(parts.save_model_state_pre_hook) and ranks.all(lambda: _is_complete(folder))[0]
    obsolete, draft = _replaced_in(folder, is_sharded) if accelerator.is_main_process else (), None
    folder.make_folder(settings.fsync)  # hooks, and the caller, may put files of their own there at once
    if isinstance(folder, LocalPath) and (has_hooks_over_checkpoint or not is_sharded):
        stock_options = SaveOptions(fsync=settings.fsync) if needs_own_layout(settings, False) else settings
        draft = Draft(engine, _commit_of(folder, SHARDED if is_sharded else ACCELERATE, obsolete), stock_options)
        draft.open()
    # Under FSDP, the accelerator's own methods give hooks no weights to take out of a save, and no models to load.
    for hook in parts.save_model_state_pre_hook.values():
        target = str(draft.folder) if draft and has_hooks_over_checkpoint else folder.name
        hook(parts.models, [] if uses_fsdp(accelerator) else weights, target)
    number, limit = project.iteration, project.total_limit if is_numbered else None
    is_collective = is_sharded or uses_deepspeed(accelerator)

    def after_commit(result: SaveResult) -> None:
        if not accelerator.is_main_process:
            return
        log_save(folder.parent(), folder.basename, result)
        if limit is not None:  # the accelerator's own method prunes before it saves
            retention = Retention(max(1, limit))
            RunFolder(folder.parent(), retention, naming=accelerate_naming, fsync=settings.fsync).prune(number)
        if incremental:
            collect_beside(folder, settings)

    def submit() -> None:
        nonlocal future
        if accelerator.is_main_process or is_collective:
            future = saving = engine.submit(make_request(), then=after_commit)
            if not is_collective:
                drafts.announce(saving)
            log_to_trackers(accelerator, saving, began_at)

    if is_sharded:
        state = NamedState(_tree(accelerator, parts, weights), Registered.of(accelerator).models)
        then = draft.commits if draft else [RemoveReplaced.of(folder, obsolete)]
        sharded = folder_request(engine, state, folder, settings, incremental, then)
        sharded = draft.redirect(sharded) if draft else sharded
    else:
        assert draft is not None
        ranks.all(lambda: _write_stock_files(draft, accelerator, parts, weights, safe_serialization, for_deepspeed))
        samplers = [] if settings.torch_compatible else list(map(_sampler_state, parts.dataloaders))
        if accelerator.is_main_process and any(samplers):
            (draft.folder / _SAMPLERS_FILE).write_text(json.dumps(samplers))

    def make_request() -> SaveRequest:
        return sharded if is_sharded or draft is None else draft.request(is_collective)

    ranks.all(submit)  # so that no rank goes on to load before it can know of this save
    if not accelerator.is_main_process and not is_collective:
        drafts.follow(engine, folder)
    project.iteration += 1
    return future


def _saves_shards(
    accelerator: Accelerator, parts: Registered, folder: Place, options: SaveOptions, incremental: bool
) -> bool:
    """Return whether the stock files cannot hold the state, or cannot lie in that folder."""
    if uses_deepspeed(accelerator):
        local_folder(folder, "DeepSpeed")
        if needs_own_layout(options, incremental):
            warn_once(folder.parent().name, "DeepSpeed's files are neither incremental nor compressed.")
        return False
    if options.torch_compatible:
        local_folder(folder, "Accelerate", "Name a local folder, or leave out torch_compatible.")
        return is_split(parts.models)
    # All ranks would write the state of their loader to one file.
    has_own_loaders = accelerator.num_processes > 1 and any(map(_is_stateful, parts.dataloaders))
    is_local = isinstance(folder, LocalPath)
    needs_ours = needs_own_layout(options, incremental) or options.metadata is not None
    return is_split(parts.models) or needs_ours or has_own_loaders or not is_local


def _unhandled(accelerator: Accelerator, options: SaveOptions, is_sharded: bool, folder: Place) -> str | None:
    if unhandled := unhandled_parallelism(accelerator):
        return unhandled
    if wants_full_state(accelerator):
        return "FSDP's FULL_STATE_DICT"
    if accelerator.project_configuration.save_on_each_node:
        return "save_on_each_node"
    if is_sharded:
        return "torch_compatible=True with sharded parameters" if options.torch_compatible else None
    assert isinstance(folder, LocalPath)
    nearest = next(
        path for path in (Path(folder.path), *Path(folder.path).parents) if path.parent == path or _is_there(path)
    )
    can_rename = ranks_of(None).all(lambda: not accelerator.is_main_process or can_rename_in(nearest))[0]
    return None if can_rename else "a mount that cannot rename"


def _is_there(path: Path) -> bool:
    with threads.working_as(is_ours=True):  # without waiting for a save in it
        return path.is_dir()


def _refuse_earlier_number(accelerator: Accelerator, folder: Place) -> None:
    """A restart takes the highest number, so a save below that would never be resumed."""
    project = accelerator.project_configuration
    is_first_save = _next_numbers.get(accelerator) != project.iteration
    steps = RunFolder(folder.parent(), naming=accelerate_naming).steps() if is_first_save else {}
    if (highest := max(steps, default=-1)) >= project.iteration:
        raise ValueError(
            f"{steps[highest].place.name} exists. Resume from it with load_state, or set "
            f"accelerator.project_configuration.iteration to {highest + 1}."
        )
    _next_numbers[accelerator] = project.iteration + 1


_next_numbers: "weakref.WeakKeyDictionary[Accelerator, int]" = weakref.WeakKeyDictionary()


def _replaced_in(folder: Place, is_sharded: bool) -> tuple[str, ...]:
    """Return the globs of what a save removes from its folder, as a reader could take it for the newer state.

    Whole weights that are no part of a stock checkpoint are the program's own export, as by `save_model`.
    """
    names = folder.entries() if folder.is_folder() else {}
    are_stock = ACCELERATE.commit_file in names and not matching(names, ["pytorch_model_fsdp*"])
    others = ("pytorch_model*/*_states.pt", *SHARDED.owned) if not is_sharded else ()
    return *(_WHOLE_WEIGHTS if are_stock else ()), *others, *ONE_STATE_FILE.owned, *ACCELERATE.owned


def _weights(accelerator: Accelerator, parts: Registered, is_sharded: bool) -> list[Any]:
    if is_sharded:
        return list(map(module_state, parts.models))
    if uses_deepspeed(accelerator):
        return []
    for optimizer in filter(local_optimizer, map(plain_optimizer, parts.optimizers)):
        optimizer.consolidate_state_dict()  # type: ignore[attr-defined]
    return [with_offloaded_values(model, accelerator.get_state_dict(model, unwrap=False)) for model in parts.models]


def _tree(accelerator: Accelerator, parts: Registered, weights: list[Any]) -> dict[str, Any]:
    ranks = ranks_of(None)
    # Hooks often take weights out of the save on the main process alone.
    if parts.save_model_state_pre_hook and not accelerator.is_main_process and not is_split(parts.models):
        weights = []
    tree = {**_by_position({"models": weights, **parts.others()}), "scaler": accelerator.scaler}
    own = ranks.reduce_scatter(lambda: _own_state(accelerator, parts), lambda said: [said, *[[]] * (ranks.size - 1)])
    return {**tree, "ranks": own} if own else tree


def _write_stock_files(
    draft: Draft,
    accelerator: Accelerator,
    parts: Registered,
    weights: list[Any],
    safe_serialization: bool,
    for_deepspeed: dict[str, Any],
) -> None:
    """Accelerate's own code makes the checkpoint, in a draft whose large files are left to us."""
    # Only the main process writes an optimizer's state, and of ZeRO's only that one has the whole.
    folder, schedulers = str(draft.folder), parts.schedulers
    optimizers = parts.optimizers if accelerator.is_main_process else []
    draft.folder.mkdir(parents=True, exist_ok=True)
    with draft.taking_writes(_LARGE_STATES):
        if uses_deepspeed(accelerator):
            for number, model in enumerate(parts.models):
                model.save_checkpoint(folder, f"{MODEL_NAME}_{number}" if number else MODEL_NAME, **for_deepspeed)
            optimizers, schedulers = [], [own for own in schedulers if not isinstance(own, DeepSpeedSchedulerWrapper)]
        own = accelerator.process_index, accelerator.step, accelerator.scaler
        is_safe = safe_serialization and all(map(_fits_stock_safetensors, weights))
        checkpointing.save_accelerator_state(
            folder, weights, optimizers, schedulers, parts.dataloaders, *own, safe_serialization=is_safe
        )
        for index, registered in enumerate(parts.custom_objects):
            checkpointing.save_custom_state(registered, folder, index)


def _fits_stock_safetensors(weights: dict[str, Any]) -> bool:
    """Accelerate writes only one of the tensors that share a storage, which is right only if they are the same view."""
    if not all(map(fits_safetensors, weights.values())):
        return False
    views = {(own.untyped_storage().data_ptr(), own.data_ptr(), own.shape, own.stride()) for own in weights.values()}
    return len(views) == len({view[0] for view in views})


def _commit_of(folder: LocalPath, layout: FolderLayout, obsolete: tuple[str, ...] = ()) -> RenameFolder:
    final = Path(folder.path)
    return RenameFolder(final / DRAFTS / final.name, final, layout, obsolete)


def load_state(
    accelerator: Accelerator,
    directory: PathLike | None = None,
    load_kwargs: dict[str, Any] | None = None,
    *,
    input_dir: PathLike | None = None,
    allow_pickle: bool = False,
    storage_options: StorageOptions = None,
    **load_model_func_kwargs: Any,
) -> None:
    """Verify and restore what `save_state`, or the accelerator's own, saved. Every rank must call this.

    It takes the keywords of `accelerator.load_state`.

    Args:
        directory: Or `input_dir`. With `automatic_checkpoint_naming`, the latest complete checkpoint by default.
        allow_pickle: In a sharded checkpoint, unpickle the values that could be saved in no other way.
    """
    project, ranks = accelerator.project_configuration, ranks_of(None)
    directory = input_dir if directory is None else directory
    is_numbered = project.automatic_checkpoint_naming
    run = locate_place(os.path.join(accelerator.project_dir, "checkpoints"), storage_options) if is_numbered else None
    folder = run if run is not None and directory is None else locate_place(_required(directory), storage_options)
    ranks.all(folder.wait_for_saves)
    ranks.all(lambda: _finish_moves(folder, folder is run) if accelerator.is_main_process else None)
    steps = {} if run is None else RunFolder(run, naming=accelerate_naming).steps()
    folder = steps[max(steps)].place if steps and folder is run else folder
    if not _is_complete(folder):
        raise CheckpointError(f"{folder.name} holds no finished checkpoint. Check the path, or use an earlier one.")
    _prepare_after_first_step(accelerator)
    layout = latest_of(folder, [SHARDED, ONE_STATE_FILE, ACCELERATE])
    if layout in (SHARDED, ONE_STATE_FILE):
        allow_pickle = allow_pickle or (load_kwargs or {}).get("weights_only") is False
        _load_own_layout(accelerator, folder, layout is SHARDED, allow_pickle, **load_model_func_kwargs)
    else:
        _load_stock_files(
            accelerator, local_folder(folder, "Accelerate", "Copy it here."), load_kwargs, load_model_func_kwargs
        )
    project.iteration = max(project.iteration, max(steps, default=-1) + 1)


def _load_stock_files(
    accelerator: Accelerator, folder: LocalPath, load_kwargs: dict[str, Any] | None, for_models: dict[str, Any]
) -> None:
    """The stock code checks nothing, cuts optimizer state to its parameter's type, and does without a random state."""
    parts, failures = Registered.of(accelerator), list[Exception]()
    if (saved := len(matching(folder.entries(), ["custom_checkpoint_*.pkl"]))) != len(parts.custom_objects):
        raise CheckpointError(
            f"{folder.name} holds {saved} registered objects, and the accelerator has {len(parts.custom_objects)}, so "
            "nothing was loaded. Call register_for_checkpointing as the program that saved it did."
        )
    verify_on_ranks(folder, accelerator.project_configuration.save_on_each_node)

    def filling_in_place(
        stock: Callable[..., Any], path: Any, models: Any, optimizers: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if load_kwargs or kwargs.keys() - {"strict"}:
            return stock(path, models, optimizers, *args, **kwargs)
        for key, target in _by_position({"models": models, "optimizers": optimizers}).items():
            if (file := member_for(folder, key)[0]) is folder:
                raise CheckpointError(f"{folder.name} has no file for {key}. Prepare what was prepared for the save.")
            load_into(target, file.name, strict=kwargs.get("strict", True) or key.startswith("optimizers"))
        return stock(path, [], [], *args, **kwargs)

    def noting_failures(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except Exception as error:
            failures.append(error)
            raise

    with (
        failing_if_unreadable(folder.path),
        patched(accelerate.accelerator, "load_accelerator_state", filling_in_place),
        patched(checkpointing, "load", noting_failures),
    ):
        Accelerator.load_state(accelerator, folder.name, load_kwargs, **for_models)
    for error in failures:
        if not isinstance(error, FileNotFoundError):
            raise error
        warn(f"{folder.name} was saved on fewer ranks, so random states and data loaders do not resume exactly.")
    if (samplers := folder.child(_SAMPLERS_FILE)).exists():
        for loader, state in zip(parts.dataloaders, json.loads(Path(samplers.path).read_bytes()), strict=False):
            _restore_sampler(loader, state)


def _load_own_layout(
    accelerator: Accelerator,
    folder: Place,
    is_sharded: bool,
    allow_pickle: bool,
    *,
    strict: bool = True,
    map_location: Any = None,  # each tensor is filled where it is
) -> None:
    parts = Registered.of(accelerator)
    for hook in parts.load_model_state_pre_hook.values():
        hook([] if uses_fsdp(accelerator) else parts.models, folder.name)
    target = {**_by_position({"models": parts.models, **parts.others()}), "scaler": accelerator.scaler, "ranks": None}
    file: Any = folder if is_sharded else folder.child(ONE_STATE_FILE.commit_file)
    ignored = ["scaler"] if accelerator.scaler is None else []
    options: dict[str, Any] = {"ignore": ignored, "allow_pickle": allow_pickle, "strict": strict}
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
    is_handled = not unhandled_parallelism(accelerator) and not uses_deepspeed(accelerator)
    if not parts.optimizers or not is_handled or not (is_sharded or accelerator.is_main_process):
        return
    waiting = [parts.models, parts.optimizers]

    def prepare(*_: object) -> None:
        if waiting:  # a hook cannot remove itself while the hooks run
            engine_of(None).prepare(waiting, world_size=accelerator.num_processes if is_sharded else None)
            waiting.clear()

    plain_optimizer(parts.optimizers[0]).register_step_post_hook(private.never_compiled(prepare))


def _finish_moves(folder: Place, is_run: bool) -> None:
    if isinstance(folder, LocalPath):
        names = filter(ACCELERATE_FOLDER.fullmatch, folder.entries() if is_run else ())
        for checkpoint in [folder, *map(folder.child, names)]:
            if checkpoint.is_folder():
                for draft in whole_drafts_in(checkpoint):
                    layout = SHARDED if draft.child(SHARDED.commit_file).exists() else ACCELERATE
                    RenameFolder(
                        Path(checkpoint.path, DRAFTS, draft.basename), Path(checkpoint.path), layout
                    ).finish_if_cut_short()


def _by_position(lists: dict[str, list[Any]]) -> dict[str, Any]:
    """Key each by itself, as in "models.0", so that one too many or too few fails a strict load."""
    return {f"{kind}.{number}": item for kind, items in lists.items() for number, item in enumerate(items)}


def _required(directory: PathLike | None) -> PathLike:
    if directory is None:
        raise ValueError("Pass a directory, or give the accelerator a project with automatic_checkpoint_naming=True.")
    return directory


def _sampler_of(loader: Any) -> SeedableRandomSampler | None:
    sampler = loader.get_sampler() if hasattr(loader, "get_sampler") else None
    return sampler if isinstance(sampler, SeedableRandomSampler) else None


def _sampler_state(loader: Any) -> tuple[int, int] | None:
    return None if (sampler := _sampler_of(loader)) is None else (sampler.initial_seed, sampler.epoch)


def _restore_sampler(loader: Any, state: Sequence[int] | None) -> None:
    if (sampler := _sampler_of(loader)) is not None and state is not None:
        sampler.initial_seed, sampler.epoch = state


def _is_stateful(loader: Any) -> bool:
    return getattr(loader, "use_stateful_dataloader", False)


def _own_state(accelerator: Accelerator, parts: Registered) -> dict[str, Any]:
    loaders = [
        {"sampler": _sampler_state(loader), "state": loader.state_dict() if _is_stateful(loader) else None}
        for loader in parts.dataloaders
    ]
    random = {**RNGState().state_dict(), "device": devices.other_random_state(accelerator.device)}
    return {"step": accelerator.step, "random": random, "loaders": loaders}


def _restore_own_state(accelerator: Accelerator, parts: Registered, saved: dict[str, Any]) -> None:
    for loader, state in zip(parts.dataloaders, saved["loaders"], strict=False):
        _restore_sampler(loader, state["sampler"])
        if _is_stateful(loader) and state["state"] is not None:
            loader.load_state_dict(state["state"])
    RNGState().load_state_dict(saved["random"])
    devices.set_other_random_state(accelerator.device, saved["random"]["device"])


def _is_complete(folder: Place) -> bool:
    """With `save_on_each_node`, a host has the random states of its own ranks only."""
    names = folder.entries() if folder.is_folder() else {}
    return bool(matching(names, [SHARDED.commit_file, ONE_STATE_FILE.commit_file, "random_states_*.pkl"]))
