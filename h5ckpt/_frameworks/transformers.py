"""The mixin for Transformers' `Trainer`.

The stock code still makes each checkpoint, in a hidden folder. Only its large writes are taken over, so the names and
layout of the weights stay whatever this version of Transformers or PEFT wants.
"""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers import trainer_utils
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from h5ckpt._errors import warn
from h5ckpt._format.dtypes import SAFETENSORS_DTYPES
from h5ckpt._frameworks.folders import Weights, folder_request
from h5ckpt._frameworks.parallelism import unhandled_parallelism
from h5ckpt._load.api import load
from h5ckpt._ranks import ranks_of
from h5ckpt._save.engine import Engine
from h5ckpt._tensors.raw import DTYPE_NAMES, is_ordinary

OPTIMIZER_FILE = "optimizer.h5"
_DRAFTS = ".h5ckpt-draft"
# The names under which the libraries call `safetensors.torch.save_file`. Any other call just blocks, as in stock.
SAFETENSORS_WRITERS = (
    ("transformers.modeling_utils", "safe_save_file"),
    ("peft.peft_model", "safe_save_file"),
    ("safetensors.torch", "save_file"),
)
# Integrations whose `on_save` does nothing unless this attribute asks them to upload.
UPLOAD_SWITCHES = {
    "WandbCallback": "_log_model",
    "MLflowCallback": "_log_artifacts",
    "ClearMLCallback": "_log_model",
    "DVCLiveCallback": "_log_model",
}

_Trainer: Any = transformers.Trainer if TYPE_CHECKING else object


class _Draft:
    """One checkpoint, while the stock code is making it."""

    def __init__(self, run: Path, step: int) -> None:
        name = f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-{step}"
        self.run, self.final, self.folder = run, run / name, run.absolute() / _DRAFTS / name
        self.weights: list[Weights] = []
        self.states: dict[str, Any] = {}
        self.is_open = True  # a module that is imported meanwhile keeps our stand-in for good

    @contextmanager
    def taking_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module_name, name in SAFETENSORS_WRITERS:
                if (write := getattr(module := sys.modules.get(module_name), name, None)) is not None:
                    setattr(module, name, self._instead_of(write))
                    stack.callback(setattr, module, name, write)
            yield

    def _instead_of(self, write: Callable[..., None]) -> Callable[..., None]:
        def take(tensors: dict[str, torch.Tensor], filename: Any, metadata: dict[str, str] | None = None) -> None:
            is_ours = self.is_open and Path(filename).is_relative_to(self.folder)
            if is_ours and all(map(_is_plain, tensors.values())):
                self.weights.append(Weights(str(filename), dict(tensors), metadata))
            else:
                write(tensors, filename, metadata)

        return take


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_ordinary(tensor) and not tensor.is_meta and DTYPE_NAMES.get(tensor.dtype) in SAFETENSORS_DTYPES.values()


class H5TrainerMixin(_Trainer):
    """Makes a `Trainer` write its checkpoints in the background: `class Mine(H5TrainerMixin, Seq2SeqTrainer): ...`."""

    _h5_engine: Engine | None = None  # only while training
    _h5_draft: _Draft | None = None
    _h5_has_given_notice = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        engine = self._h5_engine = Engine()
        try:
            return super().train(*args, **kwargs)
        finally:
            self._h5_engine = None
            engine.close()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "train_runtime" in logs:  # the end of training, which goes on to list and delete folders
            self._h5_wait()
        elif self._h5_engine is not None:
            self._h5_engine.raise_unseen_failure()
        super().log(logs, *args, **kwargs)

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

    def _h5_reader(self) -> str | None:
        """Name something that looks at the folder as soon as it is saved."""
        for callback in self.callback_handler.callbacks:
            hook, name = getattr(callback.on_save, "__func__", None), type(callback).__name__
            switch = getattr(callback, UPLOAD_SWITCHES.get(name, ""), True)
            if hook is not transformers.TrainerCallback.on_save and switch not in (False, None, "false", "end"):
                return f"{name}.on_save"
        return "push_to_hub" if self.args.push_to_hub else None

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        engine = self._h5_engine
        if engine is not None and (unhandled := self._h5_unhandled(trial)):
            self._h5_notice(f"h5ckpt does not handle {unhandled}, so checkpoints are saved as by a stock Trainer.")
        if engine is None or unhandled:
            return super()._save_checkpoint(model, trial, *args, **kwargs)
        draft = _Draft(Path(self._get_output_dir(trial=trial)), self.state.global_step)
        engine.wait()
        if self.args.should_save:
            shutil.rmtree(draft.folder.parent, ignore_errors=True)
        self._h5_wait()
        try:
            self._h5_draft = draft
            with draft.taking_weights():
                super()._save_checkpoint(model, trial, *args, **kwargs)
        finally:
            self._h5_draft, draft.is_open = None, False
            if is_best := self.state.best_model_checkpoint == str(draft.folder):
                self.state.best_model_checkpoint = str(draft.final)
        self.accelerator.wait_for_everyone()  # each rank has written its random state
        if self.args.should_save:
            if is_best:
                self.state.save_to_json(str(draft.folder / TRAINER_STATE_NAME))
            request = folder_request(draft.folder, draft.final.absolute(), draft.weights, draft.states)
            engine.submit(request, then=lambda _: self._h5_rotate(str(draft.run)))
        draft.weights, draft.states = [], {}
        if reader := next(filter(None, ranks_of(None).all(self._h5_reader)), None):
            self._h5_notice(f"Training waits for each checkpoint to be written, as {reader} expects to find it.")
            self._h5_wait()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(draft.final))

    def _h5_rotate(self, run: str) -> None:
        if hasattr(trainer_utils, "rotate_checkpoints"):
            limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
            trainer_utils.rotate_checkpoints(run, limit, best, use_mtime=True)
        else:
            self._rotate_checkpoints(use_mtime=True, output_dir=run)

    def _get_output_dir(self, trial: Any) -> str:
        return super()._get_output_dir(trial) if self._h5_draft is None else str(self._h5_draft.folder.parent)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._h5_draft is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._h5_draft is None:
            super()._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            self._h5_draft.states[OPTIMIZER_FILE] = self.optimizer.state_dict()
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # We replace a folder whole, so a stock file beside ours is the later of the two.
        if (
            checkpoint is None
            or Path(checkpoint, OPTIMIZER_NAME).exists()
            or not Path(checkpoint, OPTIMIZER_FILE).exists()
        ):
            return super()._load_optimizer_and_scheduler(checkpoint)
        self.optimizer.load_state_dict(load(Path(checkpoint, OPTIMIZER_FILE), "cpu"))
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _load_best_model(self) -> None:
        self._h5_wait()
        super()._load_best_model()


class H5Trainer(H5TrainerMixin, transformers.Trainer):
    """A `Trainer` that writes its checkpoints in the background. It takes the same arguments."""
