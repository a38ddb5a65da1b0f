"""The mixin for Transformers' `Trainer`.

The stock code, and any subclass's, still makes each checkpoint. If training goes on from it, that happens in a draft,
whose large files are written in the background. Otherwise it happens in place, under a mark. If the stock files cannot
hold the state, as under FSDP2, a sharded save takes the place of the large ones.
"""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import transformers
from transformers import trainer_utils
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME

from h5ckpt._errors import warn
from h5ckpt._integrations import deepspeed, drafts, trainer_folders, trainer_shards
from h5ckpt._integrations.drafts import Draft, can_rename_in, failing_if_unreadable, verify_on_ranks
from h5ckpt._integrations.metrics import Metrics, SaveLog, metrics_of
from h5ckpt._integrations.sharded import (
    collect_beside,
    folder_request,
    is_split,
    needs_own_layout,
    split_options,
    unhandled_parallelism,
    wants_full_state,
)
from h5ckpt._integrations.trainer_folders import TrainerFolders, TrainerTier, retention_of
from h5ckpt._ranks import rank_and_size, ranks_of
from h5ckpt._runs.framework_steps import STAMP_FILE, best_step_in
from h5ckpt._runs.steps import Stamper
from h5ckpt._runtime.patches import patched, standing_in
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.planning import SaveRequest
from h5ckpt._save.queue import SaveFuture, SaveResult
from h5ckpt._storage.local import LocalPath
from h5ckpt._write.commits import RemoveReplaced
from h5ckpt._write.plan import Commit

# Transformers' own integrations whose `on_save` uploads nothing, whatever their `_log_model` says.
IDLE_INTEGRATIONS = "TrackioCallback", "SwanLabCallback"
_TIER_OPTIONS = "durable_directory", "storage_options"

_Trainer: Any = transformers.Trainer if TYPE_CHECKING else object


def _guarded(save_checkpoint: Callable[..., None]) -> Callable[..., None]:
    """The outermost `_save_checkpoint` is the whole save, side files and all. Those within it just run."""

    @functools.wraps(save_checkpoint)
    def guarded(self: "H5TrainerMixin", model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        save = functools.partial(save_checkpoint, self, model, trial, *args, **kwargs)
        if self._h5_is_saving:
            return save()
        if self._h5_engine is None:
            self._h5_check_fallback("a save outside `train`")
            return save()
        try:
            self._h5_is_saving = True
            self._h5_hand_to_tier()
            self._h5_save(self._h5_engine, save, trial)
            self._h5_uncopied_step = self.state.global_step
            if not self._h5_is_scheduled:
                self._h5_hand_to_tier()
        finally:
            self._h5_is_saving = False

    return guarded


def _scheduling(maybe_save: Callable[..., Any]) -> Callable[..., Any]:
    """For an override of `_maybe_log_save_evaluate`, which may never call ours."""

    @functools.wraps(maybe_save)
    def scheduling(self: "H5TrainerMixin", *args: Any, **kwargs: Any) -> Any:
        with self._h5_scheduling():
            return maybe_save(self, *args, **kwargs)

    return scheduling


def _waiting_at_the_end(log: Callable[..., Any]) -> Callable[..., Any]:
    """For an override of `log`, which may never call ours."""

    @functools.wraps(log)
    def waiting(self: "H5TrainerMixin", logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "train_runtime" in logs:
            self._h5_finish_saving()
        return log(self, logs, *args, **kwargs)

    return waiting


_AROUND_OVERRIDES = {"_save_checkpoint": _guarded, "_maybe_log_save_evaluate": _scheduling, "log": _waiting_at_the_end}


def _uploads_checkpoints(callback: Any) -> bool:
    """Return whether this is a reporting integration that uploads each checkpoint's folder."""
    kinds = [
        kind for kind in type(callback).__mro__ if "on_save" in vars(kind) and kind is not transformers.TrainerCallback
    ]
    if not kinds or kinds[-1].__name__ in IDLE_INTEGRATIONS:
        return False
    is_integration = kinds[-1].__module__.startswith("transformers.integrations")
    switches = (getattr(callback, name) for name in ("_log_model", "_log_artifacts") if hasattr(callback, name))
    return next(switches, is_integration) not in (False, None, "false", "end")


class H5TrainerMixin(_Trainer):
    """Makes a `Trainer` write its checkpoints in the background: `class Mine(H5TrainerMixin, Seq2SeqTrainer): ...`.

    Attributes:
        checkpoint_options: The keywords of `h5ckpt.save`, `incremental`, and `durable_directory`: a path or a URI to
            which each checkpoint is copied in the background. Set it on a trainer, or in a subclass.
    """

    checkpoint_options: Mapping[str, Any] = MappingProxyType({})

    _h5_engine: Engine | None = None  # only while training
    _h5_saved_step: int | None = None
    _h5_stamper: Stamper | None = None  # without a durable directory
    _h5_tier: TrainerTier | None = None  # only on rank 0, while training with a durable directory
    _h5_uncopied_step: int | None = None  # saved, but `on_save` may still add files
    _h5_resuming: ExitStack | None = None  # until the first step
    _h5_until_end: ExitStack | None = None  # of training
    _h5_is_saving = _h5_is_scheduled = _h5_has_given_notice = _h5_hides_optimizer = _h5_is_prepared = False

    @functools.wraps(transformers.Trainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.checkpoint_options = dict(self.checkpoint_options)
        for given in (*args, *kwargs.values()):
            if isinstance(given, transformers.TrainingArguments):
                trainer_folders.local_output_dir(given)
        try:
            super().__init__(*args, **kwargs)
        finally:
            if self._h5_hides_optimizer:
                self.args.save_only_model = False

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # The stock constructor goes on to refuse a model that `from_pretrained` has sharded, unless only the model
        # is to be saved. Pipeline stages and experts are not all DTensors, so for those the refusal stands.
        layout = getattr(getattr(self.model, "config", None), "distributed_config", None)
        is_handled = all((getattr(layout, name, None) or 1) == 1 for name in ("pp_size", "ep_size"))
        is_sharded = getattr(self.model, "is_distributed_loading_by_transformers", False)
        if is_sharded and is_handled and not self.args.save_only_model and not hasattr(self, "state"):
            self._h5_hides_optimizer = self.args.save_only_model = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(H5TrainerMixin)]:
            raise TypeError(
                f"H5TrainerMixin has no effect after a Trainer. Put it first in the bases of {cls.__name__}."
            )
        for name in _AROUND_OVERRIDES.keys() & vars(cls).keys():
            setattr(cls, name, _AROUND_OVERRIDES[name](getattr(cls, name)))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        options = {name: value for name, value in self.checkpoint_options.items() if name not in _TIER_OPTIONS}
        self._h5_options, self._h5_is_incremental = split_options(options)
        if self._h5_hides_optimizer and self.args.save_strategy != "no":
            self._h5_check_fallback(self._h5_unhandled(None))
        self._h5_log, self._h5_metrics = SaveLog(), list[Metrics]()
        folders, ranks, tier = TrainerFolders(self.args.output_dir), ranks_of(None), trainer_folders.new_tier(self)
        checkpoint = trainer_folders.checkpoint_to_resume(self, resume_from_checkpoint)
        self._h5_resumed_step = folders.whole_step_at(checkpoint) if checkpoint else None
        with ExitStack() as stack:
            self._h5_until_end = stack
            stack.callback(self._h5_end_training)
            if self._h5_has_tier and self.args.save_strategy != "no":
                self._h5_tier = tier and stack.enter_context(closing(tier))
                ranks.all_patiently(tier.start if tier else lambda: None)
            self._h5_engine, self._h5_is_prepared = stack.enter_context(closing(Engine())), False
            stack.callback(self._h5_hand_to_tier)
            self._h5_resuming = stack.enter_context(ExitStack())
            if checkpoint:
                self._h5_resuming.enter_context(failing_if_unreadable(checkpoint))
            return super().train(checkpoint or resume_from_checkpoint, *args, **kwargs)

    def _h5_end_training(self) -> None:
        self._h5_stamper = self._h5_until_end = None
        self._h5_engine = self._h5_saved_step = self._h5_tier = self._h5_uncopied_step = self._h5_resuming = None

    def latest_checkpoint(self) -> str | None:
        """Return the local path of the latest sound checkpoint, or None if there is none. Every rank must call this.

        It is fetched from the durable directory if need be, with the best checkpoint that it names.
        """
        self._h5_wait()
        return trainer_folders.latest_checkpoint(self)

    @property
    def _h5_has_tier(self) -> bool:
        return self.checkpoint_options.get("durable_directory") is not None

    def _h5_hand_to_tier(self) -> None:
        step, self._h5_uncopied_step = self._h5_uncopied_step, None
        if step is not None and self._h5_tier is not None and self._h5_engine is not None:
            place = TrainerFolders(self.args.output_dir).step(step).place
            self._h5_engine.enqueue(place, functools.partial(self._h5_tier.note_commit, step), changes_place=False)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "train_runtime" in logs:  # the end of training
            self._h5_finish_saving()
            self._h5_log_saves()
        super().log(logs, *args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        is_due = self.control.should_log or self.control.should_save
        if self._h5_resuming is not None:
            self._h5_resuming.close()
        if self._h5_engine is not None and not self._h5_is_prepared:
            self._h5_prepare_engine(self._h5_engine)
        with self._h5_scheduling():
            result = super()._maybe_log_save_evaluate(*args, **kwargs)
        if is_due:
            self._h5_log_saves()
        return result

    @contextmanager
    def _h5_scheduling(self) -> Iterator[None]:
        """A save in the body is one that all ranks make, and that training goes on from."""
        try:
            self._h5_is_scheduled = True
            yield
        finally:
            self._h5_is_scheduled = False
        self._h5_hand_to_tier()

    def _h5_prepare_engine(self, engine: Engine) -> None:
        """Call after the first optimizer step, which has made the optimizer's state."""
        self._h5_is_prepared = True
        if self.args.save_strategy == "no" or self._h5_unhandled(None) or self.is_deepspeed_enabled:
            return
        is_sharded = not wants_full_state(self.accelerator) and self._h5_saves_shards()
        if is_sharded or self.args.should_save:
            state = [trainer_shards.weights_to_stage(self), None if self.args.save_only_model else self.optimizer]
            engine.prepare(state, world_size=rank_and_size()[1] if is_sharded else None)

    def _h5_log_saves(self) -> None:
        """All ranks log rank 0's figures at the same step, as a callback's `on_log` may meet the other ranks."""

        def take() -> list[Metrics]:
            if self._h5_engine is not None:  # one rank may learn of a failure first, and must not leave alone
                self._h5_engine.raise_unseen_failure()
            self._h5_log.flush()
            found, self._h5_metrics = self._h5_metrics, []
            return found

        if self._h5_saved_step is not None:
            for metrics in ranks_of(None).all(take)[0]:
                # Not through `log`: programs read the history, and an override may add its averages and reset them.
                self.callback_handler.on_log(self.args, self.state, self.control, metrics)

    def _h5_note(self, step: int, metrics: Metrics) -> None:
        self._h5_metrics.append({**metrics, "checkpoint_step": step})

    @_guarded
    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def _h5_save(self, engine: Engine, save: Callable[[], None], trial: Any) -> None:
        if unhandled := self._h5_unhandled(trial):
            self._h5_check_fallback(unhandled)
            self._h5_notice(f"h5ckpt does not handle {unhandled}, so checkpoints are saved as by a stock Trainer.")
            with self._h5_without_rotation() if self._h5_has_tier else nullcontext():
                save()
            if self._h5_has_tier:
                self.accelerator.wait_for_everyone()
            return None
        folders, step = TrainerFolders(self._get_output_dir(trial=trial)), self.state.global_step
        began_at = time.perf_counter()
        engine.wait()
        if not self._h5_is_scheduled:  # as on SIGTERM, when each rank has a timer of its own and must meet no other
            is_saved = step in (self._h5_saved_step, self._h5_resumed_step)
            if is_saved and getattr(self.args, "enable_jit_checkpoint", False):
                return engine.raise_unseen_failure()  # saving the step again would only put it at risk
            return self._h5_save_in_place(engine, save, folders, began_at)
        # The stock code looks for the best checkpoint beside the new one, which in a draft finds no earlier one.
        if (best := self.state.best_global_step) and folders.folder_of(best).exists():
            self.state.best_model_checkpoint = str(folders.folder_of(best))
        if obstacle := next(filter(None, ranks_of(None).all(lambda: self._h5_obstacle(engine, folders))), None):
            self._h5_notice(f"Training waits for each checkpoint to be written, as {obstacle}.")
            self._h5_save_in_place(engine, save, folders, began_at)
        else:
            self._h5_save_in_background(engine, save, folders, began_at)
        self._h5_saved_step = step

    def _h5_obstacle(self, engine: Engine, folders: TrainerFolders) -> str | None:
        """Clear away the last draft, and say what rules out another."""
        engine.raise_unseen_failure()
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            return "push_to_hub uploads all of output_dir, and would publish a draft"
        if self.args.should_save:
            folders.finish_commits()
            if not can_rename_in(folders.run):
                return f"folders cannot be renamed in {folders.run}"
        return None

    def _h5_save_in_place(
        self, engine: Engine, save: Callable[[], None], folders: TrainerFolders, began: float
    ) -> None:
        step, is_sharded, is_writer = self.state.global_step, self._h5_saves_shards(), self.args.should_save
        folder = LocalPath(str(folders.folder_of(step)))
        replaced = RemoveReplaced.of(folder, (STAMP_FILE, *trainer_shards.replaced_files(folder)) if is_writer else ())
        with folders.marking(step) if is_writer else nullcontext(), self._h5_without_rotation():
            if is_sharded:
                engine.submit(self._h5_sharded_request(engine, folder), blocking=True)
            with trainer_shards.leaving_out_the_state(self, Path(folder.name)) if is_sharded else nullcontext():
                save()
            if self._h5_is_scheduled:
                self.accelerator.wait_for_everyone()
            replaced.remove()
            if is_writer and self._h5_options.fsync:
                folders.sync(step)
        if is_writer:
            seconds = time.perf_counter() - began
            self._h5_note(step, metrics_of(seconds, seconds, sum(size or 0 for size in folder.entries().values())))
            self._h5_rotate(folders, step)

    def _h5_sharded_request(self, engine: Engine, folder: LocalPath, then: Sequence[Commit] = ()) -> SaveRequest:
        # A folder that is uploaded must stand alone.
        incremental = self._h5_is_incremental and not any(ranks_of(None).all(self._h5_is_uploaded))
        state, is_pruned = trainer_shards.state_to_save(self), bool(self.args.save_total_limit)
        return folder_request(engine, state, folder, self._h5_options, incremental, then, is_pruned)

    def _h5_may_write_into_checkpoints(self) -> bool:
        """Native code, such as `torch.jit.save`, cannot be made to wait for a folder, so then it is made at once."""
        stock = transformers.TrainerCallback.on_save, H5TrainerMixin._save_checkpoint
        hooks = (type(callback).on_save for callback in self.callback_handler.callbacks)
        own = (hook for hook in (*hooks, type(self)._save_checkpoint) if hook not in stock)
        return any(not hook.__module__.startswith("transformers.") for hook in own)

    def _h5_is_uploaded(self) -> bool:
        return self.args.push_to_hub or any(map(_uploads_checkpoints, self.callback_handler.callbacks))

    def _h5_save_in_background(
        self, engine: Engine, save: Callable[[], None], folders: TrainerFolders, began: float
    ) -> None:
        """Only the stock method works in a draft. An override around it finds the folder, as using that waits."""
        step, is_writer, futures = self.state.global_step, self.args.should_save, list[SaveFuture[SaveResult]]()
        final = LocalPath(str(folders.folder_of(step)))

        def in_draft(stock: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
            run_stock = functools.partial(stock, trainer, *args, **kwargs)
            if trainer is not self:
                return run_stock()
            futures.extend(self._h5_make_draft(engine, run_stock, folders))

        def rotate() -> None:
            if all(future.save.failure is None for future in futures):
                folders.unmark(step)
                self._h5_rotate(folders, step)

        # An override may add files before the stock method or after it, and the folder is not whole without them.
        owners = {owner for owner in type(self).__mro__ if "_save_checkpoint" in vars(owner)}
        is_overridden = bool(owners - {H5TrainerMixin, transformers.Trainer})
        is_marked = is_overridden and is_writer and not folders.is_marked(step)
        with (
            folders.marking(step) if is_marked else nullcontext(),
            self._h5_without_rotation(),
            patched(transformers.Trainer, "_save_checkpoint", in_draft),
        ):
            save()
            if is_overridden:
                ranks_of(None).all(lambda: None)
        if is_writer:
            engine.enqueue(final, rotate)
        for future in futures:
            self._h5_log.watch(future, began, functools.partial(self._h5_note, step))

    def _h5_make_draft(
        self, engine: Engine, run_stock: Callable[[], None], folders: TrainerFolders
    ) -> list[SaveFuture[SaveResult]]:
        """Return the save that commits it, if this rank takes part in that."""
        step, is_sharded, is_writer = self.state.global_step, self._h5_saves_shards(), self.args.should_save
        final = LocalPath(str(folders.folder_of(step)))
        # Only a full state dict brings options here that stock files cannot hold.
        options = self._h5_options
        options = SaveOptions(fsync=options.fsync) if needs_own_layout(options, False) else options
        draft = Draft(engine, folders.commit_of(step, trainer_shards.replaced_files(final)), options)
        draft.open()
        if is_writer and self._h5_may_write_into_checkpoints():
            final.make_folder(self._h5_options.fsync)
        try:
            with (
                patched(self, "_get_output_dir", lambda *_, **__: str(draft.folder.parent)),
                trainer_shards.leaving_out_the_state(self, draft.folder)
                if is_sharded
                else draft.taking_writes([OPTIMIZER_NAME, *trainer_shards.FULL_STATE_FILES, *deepspeed.STATE_FILES]),
            ):
                run_stock()
        finally:
            if is_best := self.state.best_model_checkpoint == str(draft.folder):
                self.state.best_model_checkpoint = final.name
        if is_writer and is_best:
            self.state.save_to_json(str(draft.folder / TRAINER_STATE_NAME))
        ranks, futures = ranks_of(None), []
        ranks.all(lambda: None)  # by now each rank has written its random state
        if is_sharded:
            return [engine.submit(draft.redirect(self._h5_sharded_request(engine, final, draft.commits)))]
        if self.is_deepspeed_enabled:
            return [engine.submit(draft.request(is_collective=True))]

        def submit() -> None:
            if is_writer:
                futures.append(engine.submit(draft.request()))
                drafts.announce(futures[0])

        ranks.all(submit)
        drafts.follow(engine, final)
        return futures

    def _h5_wait(self, for_copies: bool = False) -> None:
        """Every rank calls this, and returns once the last checkpoint is in place."""
        if self._h5_engine is not None:
            self._h5_hand_to_tier()
            self._h5_engine.wait()
            ranks_of(None).all(self._h5_engine.raise_unseen_failure)
            if for_copies and self._h5_has_tier:
                ranks_of(None).all_patiently(self._h5_tier.flush if self._h5_tier else lambda: None)

    def _h5_notice(self, message: str) -> None:
        if not self._h5_has_given_notice and self.args.should_save:
            self._h5_has_given_notice = True
            warn(message)

    def _h5_unhandled(self, trial: Any) -> str | None:
        if trial is not None or self.hp_search_backend is not None:
            return "a hyperparameter search"
        if self.args.save_on_each_node:
            return "save_on_each_node"
        if getattr(self, "is_fsdp_xla_enabled", False):
            return "XLA"
        if is_split([self.model]) and not wants_full_state(self.accelerator):
            if self.args.save_only_model:  # whose purpose is a folder that `from_pretrained` opens
                return "save_only_model with sharded parameters"
            if self.args.push_to_hub:  # which never removes a file there, and ours have new names at each save
                return "push_to_hub with sharded parameters"
            if self._h5_options.torch_compatible:
                return "torch_compatible=True with sharded parameters"
        return unhandled_parallelism(self.accelerator)

    def _h5_check_fallback(self, unhandled: str | None) -> None:
        """The stock code would save rank 0's part of the optimizer, and a resume would give that to every rank."""
        if unhandled and self._h5_hides_optimizer and not self.args.save_only_model:
            raise ValueError(
                f"h5ckpt does not handle {unhandled}, and the stock code cannot save the optimizer of a model that "
                "from_pretrained has sharded. Do without that, or pass save_only_model=True."
            )

    def _h5_saves_shards(self) -> bool:
        if wants_full_state(self.accelerator):
            self._h5_notice(
                "FSDP's state_dict_type is FULL_STATE_DICT, so training waits while each checkpoint is gathered, and "
                'none is incremental or compressed. To avoid that, set it to "SHARDED_STATE_DICT".'
            )
            return False
        wants_ours = needs_own_layout(self._h5_options, self._h5_is_incremental)
        if wants_ours and (self.is_deepspeed_enabled or self.args.push_to_hub):
            self._h5_notice(
                "Under DeepSpeed, and with push_to_hub, checkpoints are neither incremental nor compressed."
            )
            return False
        return wants_ours or is_split([self.model])

    def _h5_without_rotation(self) -> AbstractContextManager[None]:
        """Older checkpoints must outlast the mark, and the stock code removes them before a subclass has finished."""
        is_function = hasattr(trainer_utils, "rotate_checkpoints")
        owner, name = (transformers.trainer, "rotate_checkpoints") if is_function else (self, "_rotate_checkpoints")
        return standing_in(owner, name, lambda *args, **kwargs: True)

    def _h5_rotate(self, folders: TrainerFolders, step: int) -> None:
        if self._h5_has_tier:  # which spares the checkpoints that it has yet to copy
            return
        self._h5_stamper = self._h5_stamper or folders.stamper()
        stamp = None
        if self._h5_stamper.is_needed_for(step):
            stamp = self._h5_stamper.next(step)
            folders.step(step).write_stamp(stamp, self._h5_options.fsync)
        # The stock rotation would remove the last finite checkpoint, and after a rollback perhaps the latest.
        stock = getattr(transformers.Trainer, "_rotate_checkpoints", None)  # only Transformers 4 has it
        best = best_step_in(vars(self.state))
        if stock and type(self)._rotate_checkpoints is not stock:  # a subclass has rules of its own
            type(self)._rotate_checkpoints(self, use_mtime=True, output_dir=str(folders.run))
        elif not (retention := retention_of(self.args.save_total_limit, best is not None)).keeps_all:
            folders.as_run(retention, self._h5_options.fsync).prune(step, stamp, spared=[best or step])
        if self._h5_is_incremental:
            collect_beside(LocalPath(str(folders.folder_of(0))), self._h5_options)

    def _h5_finish_saving(self) -> None:
        """Training goes on to list folders. With a limit of one it removes all but the best, even if that diverged."""
        self._h5_wait(for_copies=True)
        best, folders = best_step_in(vars(self.state)), TrainerFolders(self.args.output_dir)
        if self._h5_until_end is not None and self.args.save_total_limit == 1 and best and not folders.is_finite(best):
            self._h5_until_end.callback(setattr, self.args, "save_total_limit", 1)
            self.args.save_total_limit = None

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with trainer_shards.optimizer_loader(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with trainer_shards.weights_loader("_load_from_checkpoint", self, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        self._h5_wait()
        if (best := self.state.best_model_checkpoint) is not None:
            verify_on_ranks(LocalPath(best), self.args.save_on_each_node)
        with trainer_shards.weights_loader("_load_best_model", self, self.state.best_model_checkpoint):
            super()._load_best_model()


class H5Trainer(H5TrainerMixin, transformers.Trainer):
    """A `Trainer` that writes its checkpoints in the background. It takes the same arguments."""
