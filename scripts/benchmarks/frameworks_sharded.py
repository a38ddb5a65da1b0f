"""How long a checkpoint blocks FSDP2 training in each framework, on two gloo ranks, beside its own sharded save."""

import contextlib
import io
import logging
import os
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import h5ckpt
from benchmarks.harness import Bench, is_installed, remove
from benchmarks.states import SIZES, Transformer
from h5ckpt._runtime import pending

RANKS = 2
Timed = Callable[[Callable[..., Any]], Callable[..., Any]]


def _size(bench: Bench) -> tuple[int, int, int]:
    return SIZES["tiny" if bench.tiny else "distilgpt2"]


def _transformers(bench: Bench, is_ours: bool, timed: Timed) -> torch.nn.Module:
    import transformers

    (layers, width, vocabulary), steps = _size(bench), bench.repeats + 1
    config = transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64, vocab_size=vocabulary)
    settings = {"max_steps": steps, "save_steps": 1, "save_total_limit": 1, "report_to": [], "disable_tqdm": True}
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    arguments = transformers.TrainingArguments(
        str(bench.folder), per_device_train_batch_size=1, use_cpu=True, **settings, **fsdp
    )
    kind = h5ckpt.transformers.H5Trainer if is_ours else transformers.Trainer
    texts = [{"input_ids": [1] * 8, "labels": [1] * 8}] * steps * RANKS
    trainer = kind(transformers.GPT2LMHeadModel(config), arguments, train_dataset=texts)
    trainer._save_checkpoint = timed(trainer._save_checkpoint)
    trainer.train()
    return trainer.model


def _accelerate(bench: Bench, is_ours: bool, timed: Timed) -> torch.nn.Module:
    import accelerate

    accelerator = accelerate.Accelerator(
        cpu=True, fsdp_plugin=accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    )
    model = Transformer(*_size(bench))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.backward(model(torch.ones(1, 8, dtype=torch.long)))
    with h5ckpt.Saver() as saver:
        ours = lambda at: h5ckpt.accelerate.save_state(accelerator, at, saver=saver)  # noqa: E731
        for step in range(bench.repeats + 1):
            optimizer.step()
            timed(ours if is_ours else accelerator.save_state)(bench.folder / str(step))
    return model


def _lightning(bench: Bench, is_ours: bool, timed: Timed) -> torch.nn.Module:
    import lightning
    from torch.distributed.fsdp import fully_shard

    class Module(lightning.LightningModule):
        def configure_model(self) -> None:
            self.model = fully_shard(Transformer(*_size(bench)), mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            return self.model(batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    keeper, steps = lightning.pytorch.callbacks.ModelCheckpoint(bench.folder, every_n_train_steps=1), bench.repeats + 1
    keeper._save_topk_checkpoint = timed(keeper._save_topk_checkpoint)
    stock = lightning.pytorch.strategies.ModelParallelStrategy
    trainer = lightning.Trainer(
        strategy=(h5ckpt.lightning.H5ModelParallelStrategy if is_ours else stock)(RANKS, 1),
        plugins=[lightning.fabric.plugins.environments.TorchElasticEnvironment()],
        callbacks=[keeper],
        **{"accelerator": "cpu", "devices": RANKS, "max_steps": steps, "logger": False, "enable_progress_bar": False},
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.ones(steps * RANKS, 8, dtype=torch.long)))
    return module


_RUNS = {"transformers": _transformers, "accelerate": _accelerate, "lightning": _lightning}


def _allow_fsdp_on_a_cpu() -> None:
    """Accelerate would turn it into DDP."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    stock = AcceleratorState.__init__

    def with_fsdp(state: Any, *arguments: Any, fsdp_plugin: Any = None, **options: Any) -> None:
        stock(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = with_fsdp


def _as_rank(rank: int, bench: Bench, packages: Sequence[str]) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", ACCELERATE_USE_CPU="1")  # the group exists by then
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    dist.init_process_group("gloo", f"file://{bench.folder}/rendezvous", rank=rank, world_size=RANKS)
    if packages != ["lightning"]:
        _allow_fsdp_on_a_cpu()
    run = Bench(bench.folder / "run", torch.device("cpu"), bench.repeats, bench.tiny)
    timings: dict[str, list[float]] = {}

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def timed_call(*arguments: Any, **options: Any) -> None:
            dist.barrier()
            began = time.perf_counter()
            call(*arguments, **options)
            dist.barrier()  # training goes on when the slowest rank does
            timings[name].append(time.perf_counter() - began)
            pending.wait(pending.concerning(os.path.realpath(run.folder)))  # as if many steps lay between saves

        return timed_call

    for package in packages:
        for name in ("h5ckpt", "stock"):
            timings[name] = []
            with contextlib.redirect_stdout(io.StringIO()):
                model = _RUNS[package](run, name == "h5ckpt", timed)
            assert all(hasattr(tensor, "placements") for tensor in model.state_dict().values())
            dist.barrier()
            if rank == 0:
                remove(run.folder)
        if rank == 0:
            later = {name: seconds[1 : bench.repeats + 1] for name, seconds in timings.items()}
            title = f"FSDP2 training blocked by a checkpoint in {package}"
            bench.report(title, {**later, "h5ckpt, first save": timings["h5ckpt"][:1]})
    dist.barrier()
    dist.destroy_process_group()


def blocked_time(bench: Bench, packages: Sequence[str] = tuple(_RUNS)) -> None:
    if torch.__version__ < "2.8":
        return print("\nLeft out, as it needs torch 2.8: FSDP2 on a CPU")
    if installed := list(filter(is_installed, packages)):
        torch.multiprocessing.spawn(_as_rank, (bench, installed), RANKS)
