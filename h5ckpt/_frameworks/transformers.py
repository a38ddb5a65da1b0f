"""The mixin for Transformers' `Trainer`.

The stock code, and any subclass's, still makes each checkpoint. If training goes on from it, that happens in a draft,
whose large files are written in the background. Otherwise it happens in place, under a mark.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers import trainer_utils
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from h5ckpt._errors import warn
from h5ckpt._frameworks.folders import Draft, standing_in
from h5ckpt._frameworks.parallelism import unhandled_parallelism
from h5ckpt._frameworks.trainer_folders import TrainerFolders
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._load.api import load
from h5ckpt._load.opening import identified
from h5ckpt._load.verifying import verify
from h5ckpt._ranks import ranks_of
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import SaveOptions

_PLAIN_OPTIMIZER_NAME = "optimizer.h5"  # in the folders of earlier releases
# The overrides in these packages are known not to open the large files that they have just saved.
_KNOWN_PACKAGES = "h5ckpt", "transformers", "trl"
# Integrations whose `on_save` does nothing unless this attribute asks them to upload.
UPLOAD_SWITCHES = {
    "WandbCallback": "_log_model",
    "MLflowCallback": "_log_artifacts",
    "ClearMLCallback": "_log_model",
    "DVCLiveCallback": "_log_model",
}

_Trainer: Any = transformers.Trainer if TYPE_CHECKING else object


def _guarded(save_checkpoint: Callable[..., None]) -> Callable[..., None]:
    """The outermost `_save_checkpoint` is the whole save, side files and all. Those within it just run."""

    @functools.wraps(save_checkpoint)
    def guarded(self: "H5TrainerMixin", model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        save = functools.partial(save_checkpoint, self, model, trial, *args, **kwargs)
        if self._h5_engine is None or self._h5_is_saving:
            return save()
        try:
            self._h5_is_saving = True
            self._h5_save(self._h5_engine, save, trial)
        finally:
            self._h5_is_saving = False

    return guarded


class H5TrainerMixin(_Trainer):
    """Makes a `Trainer` write its checkpoints in the background: `class Mine(H5TrainerMixin, Seq2SeqTrainer): ...`."""

    _h5_engine: Engine | None = None  # only while training
    _h5_draft: Draft | None = None
    _h5_saved_step: int | None = None
    _h5_is_saving = _h5_is_scheduled = _h5_has_given_notice = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_save_checkpoint" in vars(cls):
            cls._save_checkpoint = _guarded(cls._save_checkpoint)  # type: ignore[method-assign]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folders = TrainerFolders(self.args.output_dir)
        if resume_from_checkpoint:
            folders.finish_commits()
        if resume_from_checkpoint is True:
            resume_from_checkpoint = folders.latest_whole()
        engine = self._h5_engine = Engine()
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._h5_engine = self._h5_saved_step = None
            engine.close()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "train_runtime" in logs:  # the end of training, which goes on to list and delete folders
            self._h5_wait()
        elif self._h5_engine is not None:
            self._h5_engine.raise_unseen_failure()
        super().log(logs, *args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self._h5_is_scheduled = True
            return super()._maybe_log_save_evaluate(*args, **kwargs)
        finally:
            self._h5_is_scheduled = False

    @_guarded
    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def _h5_save(self, engine: Engine, save: Callable[[], None], trial: Any) -> None:
        if unhandled := self._h5_unhandled(trial):
            self._h5_notice(f"h5ckpt does not handle {unhandled}, so checkpoints are saved as by a stock Trainer.")
            return save()
        folders, step = TrainerFolders(self._get_output_dir(trial=trial)), self.state.global_step
        engine.wait()
        if not self._h5_is_scheduled:  # as on SIGTERM, when each rank has a timer of its own and must meet no other
            if step == self._h5_saved_step and getattr(self.args, "enable_jit_checkpoint", False):
                return engine.raise_unseen_failure()  # saving the step again would only put it at risk
            return self._h5_save_in_place(save, folders)
        engine.raise_unseen_failure()
        if obstacle := next(filter(None, ranks_of(None).all(lambda: self._h5_prepare(folders))), None):
            self._h5_notice(f"Training waits for each checkpoint to be written, as {obstacle}.")
            self._h5_save_in_place(save, folders)
        else:
            self._h5_save_in_background(engine, save, folders)
        self._h5_saved_step = step

    def _h5_prepare(self, folders: TrainerFolders) -> str | None:
        """Clear away the last draft, and say what rules out another."""
        if override := self._h5_override("_save_checkpoint"):
            return f"{override} may use the folder"
        if self.args.should_save:
            folders.finish_commits()
            if not folders.can_rename():  # which leaves no drafts
                return f"folders cannot be renamed in {folders.run}"
        return None

    def _h5_save_in_place(self, save: Callable[[], None], folders: TrainerFolders) -> None:
        step = self.state.global_step
        with folders.marking(step) if self.args.should_save else nullcontext(), self._h5_without_rotation():
            save()
            if self._h5_is_scheduled:
                self.accelerator.wait_for_everyone()
        if self.args.should_save:
            self._h5_rotate(folders)

    def _h5_save_in_background(self, engine: Engine, save: Callable[[], None], folders: TrainerFolders) -> None:
        step, final = self.state.global_step, str(folders.folder_of(self.state.global_step))
        draft = Draft(folders.commit_of(step), SaveOptions())
        for_weights = self._h5_override("save_model") or self._h5_override("_save")
        for_optimizer = self._h5_override("_save_optimizer_and_scheduler")
        if override := for_weights or for_optimizer:
            self._h5_notice(f"Training waits for the files that {override} writes, as it may use them.")
        try:
            self._h5_draft = draft
            with draft.taking_writes(weights=not for_weights, states=[] if for_optimizer else [OPTIMIZER_NAME]):
                save()
        finally:
            self._h5_draft = None
            if is_best := self.state.best_model_checkpoint == str(draft.folder):
                self.state.best_model_checkpoint = final
        readers = ranks_of(None).all(self._h5_reader)  # by now each rank has written its random state

        def after_commit(_: object) -> None:
            folders.mark_of(step).unlink(missing_ok=True)
            self._h5_rotate(folders)

        if self.args.should_save:
            if is_best:
                self.state.save_to_json(str(draft.folder / TRAINER_STATE_NAME))
            engine.submit(draft.request(), then=after_commit)
        if reader := next(filter(None, readers), None):
            self._h5_notice(f"Training waits for each checkpoint to be written, as {reader} expects to find it.")
            self._h5_wait()
        if self.args.push_to_hub:
            self._push_from_checkpoint(final)

    def _h5_wait(self) -> None:
        """Every rank calls this, and returns once the last checkpoint is in place."""
        if self._h5_engine is not None:
            self._h5_engine.wait()
            self._h5_engine.raise_unseen_failure()
            self.accelerator.wait_for_everyone()

    def _h5_notice(self, message: str) -> None:
        if not self._h5_has_given_notice and self.args.should_save:
            self._h5_has_given_notice = True
            warn(message)

    def _h5_unhandled(self, trial: Any) -> str | None:
        if trial is not None or self.hp_search_backend is not None:
            return "a hyperparameter search"
        if self.args.save_on_each_node:
            return "save_on_each_node"
        return unhandled_parallelism(self.accelerator, [self.model])

    def _h5_override(self, name: str) -> str | None:
        owners = (kind for kind in type(self).__mro__ if name in vars(kind))
        unknown = (kind for kind in owners if kind.__module__.partition(".")[0] not in _KNOWN_PACKAGES)
        return next((f"{kind.__name__}.{name}" for kind in unknown), None)

    def _h5_reader(self) -> str | None:
        """Name something that looks at the folder as soon as it is saved."""
        for callback in self.callback_handler.callbacks:
            hook, name = getattr(callback.on_save, "__func__", None), type(callback).__name__
            switch = getattr(callback, UPLOAD_SWITCHES.get(name, ""), True)
            if hook is not transformers.TrainerCallback.on_save and switch not in (False, None, "false", "end"):
                return f"{name}.on_save"
        return "push_to_hub" if self.args.push_to_hub else None

    def _h5_without_rotation(self) -> AbstractContextManager[None]:
        """Older checkpoints must outlast the mark, and the stock code removes them before a subclass has finished."""
        is_function = hasattr(trainer_utils, "rotate_checkpoints")
        owner, name = (transformers.trainer, "rotate_checkpoints") if is_function else (self, "_rotate_checkpoints")
        return standing_in(owner, name, lambda *args, **kwargs: True)

    def _h5_rotate(self, folders: TrainerFolders) -> None:
        if hasattr(trainer_utils, "rotate_checkpoints"):
            limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
            trainer_utils.rotate_checkpoints(str(folders.run), limit, best, use_mtime=True)
        else:
            self._rotate_checkpoints(use_mtime=True, output_dir=str(folders.run))

    def _get_output_dir(self, trial: Any) -> str:
        return super()._get_output_dir(trial) if self._h5_draft is None else str(self._h5_draft.folder.parent)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._h5_draft is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            stock, plain = (LocalPath(str(checkpoint)).child(name) for name in (OPTIMIZER_NAME, _PLAIN_OPTIMIZER_NAME))
            if stock.exists():
                _verify_if_ours(stock)
            elif plain.exists():  # the stock code then finds nothing, but a subclass still has its own state to load
                self.optimizer.load_state_dict(load(plain.path, "cpu"))
                self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        self._h5_wait()
        super()._load_best_model()


def _verify_if_ours(file: LocalPath) -> None:
    """`torch.load` checks nothing."""
    with identified(file) as (_, source, kind):
        source.close()
    if kind == "hdf5":
        verify(file.path)


class H5Trainer(H5TrainerMixin, transformers.Trainer):
    """A `Trainer` that writes its checkpoints in the background. It takes the same arguments."""
