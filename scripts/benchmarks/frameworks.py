"""How long a checkpoint blocks training in Transformers, Accelerate and Lightning, beside their own."""

import contextlib
import functools
import io
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

import h5ckpt
from benchmarks import frameworks_sharded
from benchmarks.harness import Bench, is_installed, remove
from benchmarks.states import SIZES, Training, Transformer, size_for
from benchmarks.stores import serving

_STEPS_BETWEEN_SAVES = 6  # enough for the last save to be over


def _timed(call: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def timed(*arguments: Any, **options: Any) -> Any:
        began = time.perf_counter()
        result = call(*arguments, **options)
        seconds.append(time.perf_counter() - began)
        return result

    return timed


def _transformers(
    bench: Bench, is_ours: bool, steps: int, seconds: list[float], pause: float = 0, **options: Any
) -> None:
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
    trainer.checkpoint_options = options
    save = _timed(trainer._save_checkpoint, seconds)
    trainer._save_checkpoint = lambda *arguments, **options: (time.sleep(pause), save(*arguments, **options))
    trainer.train()


def _accelerate(bench: Bench, is_ours: bool, steps: int, seconds: list[float]) -> None:
    import accelerate

    training, accelerator = Training(bench), accelerate.Accelerator()
    training.model, training.optimizer = accelerator.prepare(training.model, training.optimizer)
    with h5ckpt.Saver() as saver:
        save = (
            (lambda at: h5ckpt.accelerate.save_state(accelerator, at, saver=saver))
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


def trainer_with_a_slow_store(bench: Bench) -> None:
    """At 10 MB/s for each connection, a checkpoint takes about ten intervals to upload and read back."""
    if not is_installed("transformers", "accelerate", "s3fs"):
        return
    timings, steps = {}, (bench.repeats + 1) * _STEPS_BETWEEN_SAVES
    with serving() as (options, _), contextlib.redirect_stdout(io.StringIO()):
        store = {"durable_directory": "s3://slow/trainer", "storage_options": options}
        for name, own in {"With a slow store": store, "A local folder alone": {}}.items():
            began = time.perf_counter()
            _transformers(bench, True, steps, seconds := [], **own)
            timings[name] = seconds[1:]
            print(f"{name}: {time.perf_counter() - began:.0f} s in all", file=sys.stderr)
            bench.clear()
    bench.report("Training blocked by H5Trainer", timings)


def deepspeed_engine(bench: Bench) -> None:
    if is_installed("deepspeed"):
        on_cpu = Bench(bench.folder, torch.device("cpu"), bench.repeats, bench.tiny)
        torch.multiprocessing.spawn(_deepspeed_as_rank, (on_cpu,), 2)


def _deepspeed_as_rank(rank: int, bench: Bench) -> None:
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo"
    )
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    torch.distributed.init_process_group("gloo", f"file://{bench.folder}/rendezvous", rank=rank, world_size=2)
    import deepspeed

    from h5ckpt.deepspeed import background_saves

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile an extension

    def compare(stage: int) -> None:
        model = Transformer(*SIZES[size_for(bench)])
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
        engine.backward(engine(torch.ones(1, 8, dtype=torch.long)))
        engine.step()
        stock = engine.save_checkpoint  # bound before it is replaced

        def clear(name: str) -> None:
            saves.wait()
            if rank == 0:
                remove(bench.folder / name)
            os.sync()
            torch.distributed.barrier()

        with background_saves(engine) as saves:
            savers = {"h5ckpt": engine.save_checkpoint, "stock": stock}
            timings = bench.time(
                {name: functools.partial(save, bench.folder / name) for name, save in savers.items()}, clear
            )
        if rank == 0:
            bench.report(f"Training blocked by a checkpoint of ZeRO {stage} on 2 ranks", timings)

    for stage in (1, 2, 3):
        compare(stage)


def blocked_time(bench: Bench) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for package, train in (("transformers", _transformers), ("accelerate", _accelerate), ("lightning", _lightning)):
        if is_installed(package):
            runs = {"h5ckpt": functools.partial(train, bench, True), "stock": functools.partial(train, bench, False)}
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
