"""Saves and loads the weights and the optimizer of a Trainer, in place of the stock code."""

import copy
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import custom_object_save
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from h5ckpt._integrations.sharded import NamedState, is_sharded_folder
from h5ckpt._load.opening import Format, identified
from h5ckpt._read.folders import STOP_FILE, STOP_TEXT, TRAINER
from h5ckpt._restore import app_state
from h5ckpt._restore.into import load_into
from h5ckpt._runtime.patches import standing_in
from h5ckpt._storage.local import LocalPath

# A Transformers checkpoint whose weights and optimizer are a sharded save, beside the stock small files.


FULL_STATE_FILES = "pytorch_model_fsdp.bin", "optimizer.bin"  # of stock FSDP
_WEIGHT_FILES = "model.safetensors*", "model-*-of-*.safetensors", "adapter_model.safetensors"


def replaced_files(folder: LocalPath) -> tuple[str, ...]:
    """Weights in a folder that is no checkpoint yet are the program's own export, and stay."""
    return TRAINER.owned + (_WEIGHT_FILES if folder.child(TRAINER_STATE_NAME).exists() else ())


def holds_shards(folder: Any) -> bool:
    """Stock code leaves the index in a folder that it saves over, so the later of that and its optimizer counts."""
    rivals = (TRAINER._replace(commit_file=name) for name in (OPTIMIZER_NAME, FULL_STATE_FILES[1], "optimizer_0"))
    return is_sharded_folder(LocalPath(os.fspath(folder)), *rivals)


def state_to_save(trainer: Any) -> NamedState:
    optimizer = {} if trainer.args.save_only_model else {"optimizer": trainer.optimizer}
    return NamedState({"model": weights_of(trainer), **optimizer}, [trainer.model])


@contextmanager
def leaving_out_the_state(trainer: Any, folder: Path) -> Iterator[None]:
    """Have the stock code write only its small files. Overrides of its methods still run."""

    def save_model(_: Any, output_dir: str | None = None, *args: Any, **kwargs: Any) -> bool:
        return output_dir is not None and Path(output_dir).absolute() == folder.absolute()

    def save_optimizer(_: Any, output_dir: str) -> bool:
        if trainer.args.should_save:
            torch.save(trainer.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        return True

    folder.mkdir(parents=True, exist_ok=True)
    if trainer.args.should_save:
        _save_side_files(trainer, folder)
    stock = transformers.Trainer
    with standing_in(stock, "_save", save_model), standing_in(stock, "_save_optimizer_and_scheduler", save_optimizer):
        yield


def _save_side_files(trainer: Any, folder: Path) -> None:
    """With these, `h5ckpt convert` makes a folder that `from_pretrained` opens."""
    (folder / STOP_FILE).write_text(STOP_TEXT)
    model = _plain_model(trainer)
    if _is_peft(model):
        model.active_peft_config.save_pretrained(str(folder))
    elif isinstance(model, transformers.PreTrainedModel):
        config = copy.copy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.dtype = model.dtype
        if model._auto_class is not None:  # a model for `trust_remote_code`, whose class FSDP2 may have replaced
            kind = next(base for base in type(model).__mro__ if base.__name__ == config.architectures[0])
            custom_object_save(object.__new__(kind), folder, config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    if (processor := trainer.processing_class) is None:
        processor = getattr(trainer.data_collator, "tokenizer", None)
    if processor is not None:
        processor.save_pretrained(str(folder))
    torch.save(trainer.args, folder / TRAINING_ARGS_NAME)


def _plain_model(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def _is_peft(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def weights_to_stage(trainer: Any) -> Any:
    """Return about as many bytes as `weights_of`, without calling a `state_dict`."""
    model = trainer.model
    return (
        [weight for weight in model.parameters() if weight.requires_grad] if _is_peft(_plain_model(trainer)) else model
    )


def weights_of(trainer: Any) -> Any:
    """As in stock, a PEFT model's frozen base is left out. The active adapter has the names of PEFT's own files."""
    if not _is_peft(model := _plain_model(trainer)):
        return trainer.model
    import peft

    state, plain = app_state.module_state(model), app_state.namer(model)
    # PEFT would run a prompt encoder, which fails on shards. One that is only an embedding is its own output.
    prompts = [tensor for key, tensor in state.items() if key.startswith(f"prompt_encoder.{model.active_adapter}.")]
    with standing_in(peft.PeftModel, "get_prompt_embedding_to_save", lambda *_: True):
        active = peft.get_peft_model_state_dict(model, dict(state), model.active_adapter)
    if len(prompts) == 1:
        active["prompt_embeddings"] = prompts[0]
    names = {id(tensor): name for name, tensor in active.items()}
    trained = {plain(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {
        names.get(id(tensor), key): tensor
        for key, tensor in state.items()
        if id(tensor) in names or key in trained or not model.peft_config.keys().isdisjoint(key.split("."))
    }


# Stand-ins for the stock `Trainer`'s loaders. They take its place below any override, so overrides still run.


_PLAIN_OPTIMIZER_NAME = "optimizer.h5"  # in the folders of earlier releases


def weights_loader(method: str, trainer: Any, checkpoint: Any) -> AbstractContextManager[None]:
    def load(*args: Any, **kwargs: Any) -> bool:
        if is_ours := holds_shards(checkpoint):
            _fill(trainer, {"model": weights_of(trainer)}, LocalPath(os.fspath(checkpoint)))
        return is_ours

    return standing_in(transformers.Trainer, method, load)


def optimizer_loader(trainer: Any, checkpoint: Any) -> AbstractContextManager[None]:
    """`load_into` verifies, and keeps state that is wider than its parameter, which torch's own loader would cut."""

    def load(*args: Any, **kwargs: Any) -> bool:
        folder = LocalPath(os.fspath(checkpoint or "."))
        if checkpoint is None or not (scheduler := folder.child(SCHEDULER_NAME)).exists():  # as with `save_only_model`
            return False
        stock, plain = folder.child(OPTIMIZER_NAME), folder.child(_PLAIN_OPTIMIZER_NAME)
        if holds_shards(checkpoint):
            _fill(trainer, {"optimizer": trainer.optimizer}, folder)
        elif _is_ours(file := stock if stock.exists() else plain):
            load_into(trainer.optimizer, file.path)
        else:
            return False
        trainer.lr_scheduler.load_state_dict(torch.load(scheduler.path, weights_only=True))
        return True

    return standing_in(transformers.Trainer, "_load_optimizer_and_scheduler", load)


def _fill(trainer: Any, members: dict[str, Any], folder: LocalPath) -> None:
    NamedState(members, [trainer.model], skips=lambda key: True).fill_from(folder)


def _is_ours(file: LocalPath) -> bool:
    if not file.exists():
        return False
    with identified(file) as (_, source, kind):
        source.close()
    return kind is Format.HDF5
