"""Small FSDP2 and tensor-parallel runs in each framework. Every number of ranks sees the same batches of six."""

import os
import signal
import warnings

import accelerate
import lightning
import peft
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, PartialState
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from h5ckpt._write.commits import WriteIndex
from h5ckpt.accelerate import load_state, save_state
from h5ckpt.distributed import PerRank
from h5ckpt.lightning import H5ModelParallelStrategy
from h5ckpt.transformers import H5Trainer

STEPS, BATCH = 6, 6
TOKENS = torch.arange(STEPS * BATCH * 5).view(-1, 5).pow(2).remainder(31)
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "use_distributed_sampler": False}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules=["q_proj"], r=3),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "encoded-prompt": lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}

if not hasattr(torch.cpu.Stream, "record_event"):  # FSDP2 calls these, which do nothing on a CPU in later torch
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None


def join_as_a_launcher_would():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, GROUP_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", ACCELERATE_USE_CPU="1", OMP_NUM_THREADS="1")
    warnings.simplefilter("ignore")
    stock = AcceleratorState.__init__

    def with_fsdp_on_a_cpu(state, *args, fsdp_plugin=None, **kwargs):
        stock(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:  # Accelerate would turn it into DDP
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = state.distributed_type

    accelerate.ParallelismConfig._validate_accelerator = lambda *_: None  # which refuses a CPU
    AcceleratorState.__init__ = with_fsdp_on_a_cpu


def forget_accelerate():
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    AcceleratorState._reset_state(True)
    PartialState(cpu=True)


def whole(model, is_sharded=True):
    state = model.state_dict()
    assert any(isinstance(parameter, DTensor) for parameter in model.parameters()) == is_sharded
    return {key: (value.full_tensor() if isinstance(value, DTensor) else value).clone() for key, value in state.items()}


def die_before_commit(number):
    """Kill this run when each rank's file of that save is written, and its index is not."""
    commit, seen = WriteIndex.carry_out, []

    def carry_out(index, written, save, control, write):
        seen.append(index)
        if len(seen) == number:
            control.gather(written)
            os.kill(os.getpid(), signal.SIGKILL)
        return commit(index, written, save, control, write)

    WriteIndex.carry_out = carry_out


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 24, "num_attention_heads": 6, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=31, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def new_trainer(folder, kind=H5Trainer, how="fsdp", callbacks=None, **settings):
    forget_accelerate()
    model = language_model()
    model.model.embed_tokens.requires_grad_(False)
    if how in ADAPTERS:
        model = peft.get_peft_model(model, ADAPTERS[how]())
    if how == "tp":
        config = transformers.DistributedConfig(tp_size=dist.get_world_size())
        model = transformers.LlamaForCausalLM.from_pretrained(folder.parent / "base", distributed_config=config)
    elif how != "ddp":
        layout = "FULL_STATE_DICT" if how == "full" else "SHARDED_STATE_DICT"
        settings.update(fsdp=True, fsdp_config={"version": 2, "state_dict_type": layout})
    batch = BATCH if how == "tp" else BATCH // dist.get_world_size()
    settings = {"max_steps": STEPS, "save_steps": 2, "learning_rate": 0.01, "max_grad_norm": 0, **settings}
    arguments = transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=batch, use_cpu=True, report_to=[], disable_tqdm=True, **settings
    )
    texts = [{"input_ids": ids, "labels": ids} for ids in TOKENS.tolist()]
    return kind(model, arguments, train_dataset=texts, eval_dataset=texts[:BATCH], callbacks=callbacks)


def with_transformers(folder, resume=None, incremental=True, **settings):
    trainer, logged = new_trainer(folder, **settings), []

    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged.append({**logs, "step": state.global_step})

    trainer.add_callback(Logger())
    trainer.checkpoint_options = {"incremental": incremental}
    trainer.train(resume)
    is_plain = settings.get("how") == "ddp" or (settings.get("how") == "tp" and dist.get_world_size() == 1)
    return whole(trainer.model, not is_plain), logged


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Embedding(31, 10).requires_grad_(False)
        self.up, self.down = nn.Linear(10, 12), nn.Linear(12, 7)

    def forward(self, tokens):
        return self.down(self.up(self.frozen(tokens)).tanh()).square().mean()


def optimize(model):
    optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], lr=0.01)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)


def whole_batch(step):
    return TOKENS[step * BATCH : (step + 1) * BATCH]


def own_batch(step):
    return whole_batch(step).chunk(dist.get_world_size())[dist.get_rank()]


class Tracker(accelerate.tracking.GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        self.entries = []

    def log(self, values, step=None):
        self.entries.append({**values, "step": step})


def with_accelerate(folder, resume=None, stock=False, how="fsdp"):
    forget_accelerate()
    tracker, size = Tracker(), dist.get_world_size()
    if how == "tp":
        layout = {"parallelism_config": accelerate.ParallelismConfig(tp_size=size) if size > 1 else None}
    else:
        layout = {"fsdp_plugin": accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)}
    project = accelerate.utils.ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=2)
    accelerator = accelerate.Accelerator(cpu=True, project_config=project, log_with=tracker, **layout)
    accelerator.init_trackers("run")
    model = Net()
    if how == "tp" and size > 1:
        in_columns_and_rows(model, {"tensor_parallel": dist.init_device_mesh("cpu", (size,))}).tp_size = size
    optimizer, scheduler = optimize(model)
    model, optimizer = accelerator.prepare(model, optimizer)
    accelerator.register_for_checkpointing(scheduler)
    if resume:
        accelerator.load_state(folder / "checkpoints/checkpoint_2") if stock else load_state(accelerator)
    project.iteration = scheduler.last_epoch // 2
    for step in range(scheduler.last_epoch, STEPS):
        accelerator.backward(model(whole_batch(step) if how == "tp" else own_batch(step)))
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        accelerator.log({"loss": 0}, step)
        if step % 2:
            accelerator.save_state() if stock else save_state(accelerator, incremental=True)
        if stock and step == 3:
            return None
    assert accelerator.is_fsdp2 == (how == "fsdp")
    weights = whole(accelerator.unwrap_model(model), how == "fsdp" or size > 1)
    accelerator.state.destroy_process_group = lambda: None
    accelerator.end_training()
    load_state(accelerator)
    return weights, tracker.entries


class Logger(lightning.pytorch.loggers.Logger):
    name, version = "list", 0

    def __init__(self):
        self.entries = []

    def log_metrics(self, metrics, step=None):
        self.entries.append({**metrics, "step": step})

    def log_hyperparams(self, *args, **kwargs):
        pass


class Module(lightning.LightningModule):
    def __init__(self, rate=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net()

    def configure_model(self):
        mesh = self.device_mesh["data_parallel"]
        fully_shard(self.net, mesh=mesh)

    def training_step(self, _):
        return self.net(own_batch(self.global_step))

    def configure_optimizers(self):
        optimizer, scheduler = optimize(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class TensorParallelModule(Module):
    def configure_model(self):
        in_columns_and_rows(self.net, self.device_mesh)

    def training_step(self, _):
        return self.net(whole_batch(self.global_step))


def launched():
    return {"accelerator": "cpu", "devices": dist.get_world_size(), "plugins": [Launched()]}


class Launched(lightning.fabric.plugins.environments.TorchElasticEnvironment):
    """The ranks are running already."""


def with_lightning(folder, resume=None, stock=False, steps=STEPS, plugin=None, how="fsdp", keeping=None, **options):
    sizes = {"data_parallel_size": 1, "tensor_parallel_size": 1}
    sizes["tensor_parallel_size" if how == "tp" else "data_parallel_size"] = dist.get_world_size()
    kind = lightning.pytorch.strategies.ModelParallelStrategy if stock else H5ModelParallelStrategy
    strategy = kind(**sizes, **(options if options or stock else {"incremental": True}))
    keeper = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=2, **keeping or {})
    module, logger, where = (TensorParallelModule if how == "tp" else Module)(rate=0.5), Logger(), launched()
    where["plugins"] += [plugin] if plugin else []
    callbacks = [keeper, lightning.pytorch.callbacks.Timer()]
    trainer = lightning.Trainer(
        strategy=strategy, max_steps=steps, callbacks=callbacks, logger=logger, **where, **QUIET
    )
    trainer.fit(module, torch.utils.data.DataLoader(range(2)), ckpt_path=resume)
    return whole(module), logger.entries


def in_columns_and_rows(model, mesh):
    return parallelize_module(model, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})


def with_fabric(folder, resume=None, stock=False, steps=STEPS, **options):
    kind = lightning.fabric.strategies.ModelParallelStrategy if stock else H5ModelParallelStrategy
    strategy, logger = kind(in_columns_and_rows, **options), Logger()
    fabric = lightning.Fabric(strategy=strategy, loggers=logger, **launched())
    fabric.launch()
    model = fabric.setup(Net())
    optimizer, _ = optimize(model)
    state = {"optimizer": fabric.setup_optimizers(optimizer), "model": model, "step": 0}
    own = {"own": PerRank(None if resume else dist.get_rank())} if dist.get_world_size() == 2 else {}
    if resume:
        state.update({} if stock or "stock" in str(resume) or options else own)
        if "own" in state:
            assert fabric.load(resume, {"model": model, **own}) == {"step": 4, "note": "kept"}
        assert fabric.load(resume, state)["note"] == "kept"
        assert "own" not in state or state["own"].value == dist.get_rank()
    elif not stock and not options:
        state.update(own)
    for step in range(state["step"], steps):
        fabric.backward(model(whole_batch(step)))
        optimizer.step(), optimizer.zero_grad()
        fabric.log("loss", 0, step)
        if step % 2:
            fabric.save(folder / f"step={step + 1}.ckpt", {**state, "step": step + 1, "note": "kept"})
    if not stock:
        strategy.teardown()
    return whole(model), logger.entries
