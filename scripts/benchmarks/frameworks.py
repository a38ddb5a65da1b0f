"""How long a checkpoint blocks training in Transformers, Accelerate and Lightning, beside their own."""

import contextlib
import functools
import io
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

import h5ckpt
from benchmarks import frameworks_sharded
from benchmarks.harness import Bench, is_installed
from benchmarks.states import SIZES, Training, size_for

_STEPS_BETWEEN_SAVES = 6  # enough for the last save to be over


def _timed(call: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def timed(*arguments: Any, **options: Any) -> Any:
        began = time.perf_counter()
        result = call(*arguments, **options)
        seconds.append(time.perf_counter() - began)
        return result

    return timed


def _transformers(bench: Bench, is_ours: bool, steps: int, seconds: list[float], pause: float = 0) -> None:
    import transformers

    layers, width, vocabulary = SIZES[size_for(bench)]
    config = transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64, vocab_size=vocabulary)
    settings = {"max_steps": steps, "save_steps": _STEPS_BETWEEN_SAVES, "save_total_limit": 1, "report_to": []}
    arguments = transformers.TrainingArguments(
        str(bench.folder), per_device_train_batch_size=1, disable_tqdm=True, **settings
    )
    kind = h5ckpt.transformers.H5Trainer if is_ours else transformers.Trainer
    trainer = kind(
        transformers.GPT2LMHeadModel(config),
        arguments,
        train_dataset=[{"input_ids": [1] * 8, "labels": [1] * 8}] * steps,
    )
    save = _timed(trainer._save_checkpoint, seconds)
    trainer._save_checkpoint = lambda *arguments, **options: (time.sleep(pause), save(*arguments, **options))
    trainer.train()


def _accelerate(bench: Bench, is_ours: bool, steps: int, seconds: list[float], **options: Any) -> None:
    import accelerate

    training, accelerator = Training(bench), accelerate.Accelerator()
    training.model, training.optimizer = accelerator.prepare(training.model, training.optimizer)
    with h5ckpt.Saver() as saver:
        save = (
            (lambda at: h5ckpt.accelerate.save_state(accelerator, at, saver=saver, **options))
            if is_ours
            else accelerator.save_state
        )
        for step in range(1, steps + 1):
            training.step(1, 8)
            if not step % _STEPS_BETWEEN_SAVES:
                _timed(save, seconds)(bench.folder / str(step))


def _lightning(bench: Bench, is_ours: bool, steps: int, seconds: list[float]) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Training(bench).model

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            return self.model(batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    keeper = lightning.pytorch.callbacks.ModelCheckpoint(bench.folder, every_n_train_steps=_STEPS_BETWEEN_SAVES)
    keeper._save_topk_checkpoint = _timed(keeper._save_topk_checkpoint, seconds)
    plugins, quiet = [h5ckpt.lightning.H5CheckpointIO()] * is_ours, {"logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=steps, devices=1, callbacks=[keeper], plugins=plugins, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(steps, 8, dtype=torch.long)))


def our_trainer(bench: Bench) -> None:
    """A GPU takes its steps so quickly that the last save would still be running, so each save follows a pause."""
    if is_installed("transformers", "accelerate"):
        with contextlib.redirect_stdout(io.StringIO()):
            _transformers(
                bench, True, (bench.repeats + 1) * _STEPS_BETWEEN_SAVES, seconds := [], 0 if bench.tiny else 5
            )
        bench.report("Training blocked by H5Trainer", {"h5ckpt": seconds[1:], "h5ckpt, first save": seconds[:1]})


def blocked_time(bench: Bench) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for package, train in (("transformers", _transformers), ("accelerate", _accelerate), ("lightning", _lightning)):
        if is_installed(package):
            runs = {"h5ckpt": functools.partial(train, bench, True), "stock": functools.partial(train, bench, False)}
            if package == "accelerate":
                runs["h5ckpt, torch_compatible"] = functools.partial(runs["h5ckpt"], torch_compatible=True)
            timings: dict[str, list[float]] = {name: [] for name in runs}
            for name, seconds in timings.items():
                with contextlib.redirect_stdout(io.StringIO()):
                    runs[name]((bench.repeats + 1) * _STEPS_BETWEEN_SAVES, seconds)
                bench.clear()
            later = {name: seconds[1 : bench.repeats + 1] for name, seconds in timings.items()}
            bench.report(
                f"Training blocked by a checkpoint in {package}", {**later, "h5ckpt, first save": timings["h5ckpt"][:1]}
            )
    frameworks_sharded.blocked_time(bench)
