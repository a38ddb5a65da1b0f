"""Stand-ins for the stock `Trainer`'s loaders. They take its place below any override, so overrides still run."""

import os
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from h5ckpt._frameworks.sharded import NamedState
from h5ckpt._frameworks.trainer_shards import holds_shards, weights_of
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._load.identify import Format
from h5ckpt._load.into import load_into
from h5ckpt._load.opening import identified
from h5ckpt._runtime.patches import standing_in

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
