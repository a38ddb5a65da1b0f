import errno
import importlib.util
import os
import signal
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from deepspeed_runs import BATCHES, config_for, join_as_a_launcher_would, new_engine, new_model, train
from helpers import assert_same_tensors, cli, damage, linux, names_now, run_ranks

import h5ckpt
from h5ckpt.deepspeed import background_saves

pytestmark = [linux, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")]


def hold_writes():
    is_open, pwrite = threading.Event(), os.pwrite
    os.pwrite = lambda *args: is_open.wait(30) and pwrite(*args)
    return is_open


def save_and_resume(rank, folder, stage):
    warnings.simplefilter("error", h5ckpt.PickleWarning)  # DeepSpeed loads its own objects
    engine, is_open = new_engine(stage), hold_writes()
    train(engine, range(2))
    engine.save_checkpoint(folder / "stock", client_state={"note": 1})
    with background_saves(engine):
        engine.save_checkpoint(folder / "ours", client_state={"note": 1})
        if not rank:
            is_open.set()
        expected = train(engine, range(2, 5))
        assert names_now(folder / "ours") == names_now(folder / "stock", "*.py")  # the last rank is still writing
        dist.barrier()
        is_open.set()
    assert names_now(folder / "ours", "**/*") == names_now(folder / "stock", "**/*")
    assert (resumed := new_engine(stage, seed=1)).load_checkpoint(folder / "ours")[1]["note"] == 1
    assert train(resumed, range(2, 5)) == expected
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as merged

    assert_same_tensors(merged(str(folder / "ours")), merged(str(folder / "stock")))
    for state in (
        ({"model": engine.module}, engine.module.state_dict(), list(engine.parameters())) if stage == 3 else ()
    ):
        with pytest.raises(h5ckpt.CheckpointError, match="ZeRO stage 3 has emptied"):
            h5ckpt.save(state, folder / "weights.h5")


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_training_goes_on_and_stock_code_resumes_exactly(tmp_path, stage):
    run_ranks(2, save_and_resume, tmp_path, stage)
    assert cli("verify", tmp_path / "ours") == cli("copy", tmp_path / "ours", tmp_path / "copy") == 0
    assert all(h5ckpt.inspect(file).format == "h5ckpt" for file in tmp_path.glob("copy/*/*.pt"))
    h5ckpt.verify(tag := tmp_path / "ours/global_step2")
    assert cli("copy", tag, tmp_path / "tag") == 0 and names_now(tmp_path / "tag") == names_now(tag)
    for lost in [*([file] for file in tag.iterdir()), list(tag.glob("*pp_rank_0*")), list(tag.glob("*model_states*"))]:
        moved = [file.rename(tmp_path / file.name) for file in lost]
        assert cli("verify", tmp_path / "ours") != 0 and cli("verify", tag) != 0, lost
        for file in moved:
            file.rename(tag / file.name)


def resume_without_a_ranks_file(rank, folder, stage):
    train(engine := new_engine(stage), range(2))
    engine.save_checkpoint(folder / "stock", "a")
    with background_saves(engine):
        engine.save_checkpoint(folder / "ours", "a")
    dist.barrier()
    for name in ("stock", "ours"):
        if rank:
            (folder / name / "a/zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
        dist.barrier()
        with background_saves(resumed := new_engine(stage, seed=1)):
            with pytest.raises(h5ckpt.CorruptCheckpointError, match="lacks zero_pp_rank_1_mp_rank_00_optim_states.pt"):
                resumed.load_checkpoint(folder / name)
            if stage < 3:
                resumed.load_checkpoint(folder / name, load_module_only=True)
                assert_same_tensors(resumed.module.state_dict(), engine.module.state_dict())


@pytest.mark.parametrize("stage", [2, 3])
def test_a_checkpoint_without_the_file_of_a_rank_is_refused(tmp_path, stage):
    run_ranks(2, resume_without_a_ranks_file, tmp_path, stage)
    for folder in (tmp_path / "stock", tmp_path / "ours", tmp_path / "ours/a"):
        assert cli("verify", folder) != 0 and cli("copy", folder, tmp_path / "copy") != 0
        with pytest.raises(h5ckpt.CorruptCheckpointError, match="lacks zero_pp_rank_1"):
            h5ckpt.verify(folder)


def fail_on_the_last_rank(rank, folder):
    engine, pwrite = new_engine(2), os.pwrite
    saves = background_saves(engine)
    engine.save_checkpoint(folder, "a")
    expected = train(engine, range(2))
    saves.wait()

    def full(*args):
        raise OSError(errno.ENOSPC, "No space left")

    for tag in "ab":
        os.pwrite = full if rank else pwrite
        engine.save_checkpoint(folder, tag)
        with pytest.raises((OSError, h5ckpt.CheckpointError), match="No space left"):
            saves.wait()
        assert (folder / "latest").read_text() == "a" and not (folder / "b").exists()
    os.pwrite = pwrite
    engine.load_checkpoint(folder)
    assert train(engine, range(2)) == expected
    engine.save_checkpoint(folder, "a")
    saves.wait()
    if not rank:
        damage(
            file := max(folder.glob("a/*optim*")), max(h5ckpt.inspect(file).tensors, key=lambda path: "exp_avg" in path)
        )
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="exp_avg"):
        engine.load_checkpoint(folder)
    return rank


def test_a_failure_on_one_rank_leaves_latest_and_its_checkpoint_as_they_were(tmp_path):
    assert run_ranks(2, fail_on_the_last_rank, tmp_path) == [0, 1]


def die_in_a_save(rank, folder):
    background_saves(engine := new_engine(1))
    engine.save_checkpoint(folder, "a")
    assert (folder / "latest").read_text() == "a"
    if rank:
        hold_writes()
    engine.save_checkpoint(folder, "b")
    if rank:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(h5ckpt.CheckpointError, match="died"):
        (folder / "b").exists()
    (folder / "raised").touch()


def test_a_rank_that_dies_leaves_no_unfinished_checkpoint(tmp_path):
    with pytest.raises((AssertionError, EOFError)):
        run_ranks(2, die_in_a_save, tmp_path, timeout=20)
    assert (
        names_now(tmp_path) == ["a", "latest", "raised", *names_now(tmp_path, "*.py")]
        and (tmp_path / "latest").read_text() == "a"
    )


def allow_deepspeed_on_a_cpu():
    """Accelerate would turn it into DDP."""
    import accelerate
    from accelerate.state import PartialState

    join_as_a_launcher_would()
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true")
    PartialState._prepare_backend = lambda *args: ("gloo", accelerate.DistributedType.MULTI_CPU)
    accelerate.state.AcceleratorState._reset_state(True)


def with_accelerate(rank, folder):
    allow_deepspeed_on_a_cpu()
    import accelerate

    from h5ckpt.accelerate import load_state, save_state

    def prepared(seed):
        accelerate.state.AcceleratorState._reset_state(True)
        config = {**config_for(2), "gradient_accumulation_steps": 1}
        accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
        model = new_model(seed)
        return accelerator, accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))[0]

    accelerator, engine = prepared(0)
    accelerator.save_state(folder)
    train(engine, range(2))
    is_open = hold_writes()
    saving = save_state(accelerator, folder)
    expected = train(engine, range(2, 4))
    assert not saving.done()
    is_open.set()
    for load in (load_state, accelerate.Accelerator.load_state):
        other, resumed = prepared(1)
        load(other, folder)
        assert train(resumed, range(2, 4)) == expected


def diverge_with_accelerate(rank, folder):
    allow_deepspeed_on_a_cpu()
    import accelerate

    from h5ckpt.accelerate import save_state

    project = accelerate.utils.ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=1)
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config={**config_for(2), "gradient_accumulation_steps": 1})
    accelerator, model = accelerate.Accelerator(deepspeed_plugin=plugin, project_config=project), new_model(0)
    engine = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))[0]
    for step in range(4):
        train(engine, [step])
        for state in engine.optimizer.optimizer.state.values() if step >= 2 else ():
            state["exp_avg"].fill_(torch.nan)
        save_state(accelerator).result()


def test_rotation_keeps_the_last_finite_checkpoint(tmp_path):
    run_ranks(2, diverge_with_accelerate, tmp_path)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_1", "checkpoint_3"]


def test_accelerate(tmp_path):
    run_ranks(2, with_accelerate, tmp_path)
    assert {h5ckpt.inspect(file).format for file in tmp_path.glob("pytorch_model/*.pt")} == {"h5ckpt"}


def with_transformers(rank, folder, stage):
    allow_deepspeed_on_a_cpu()
    import transformers
    from test_transformers import TEXTS
    from test_transformers import new_model as language_model

    from h5ckpt.transformers import H5Trainer

    def losses(kind, name, resume=None):
        settings = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 1}
        args = transformers.TrainingArguments(
            str(folder / name), deepspeed=config_for(stage), disable_tqdm=True, **settings
        )
        (trainer := kind(language_model(), args, train_dataset=TEXTS)).train(resume)
        assert trainer.is_deepspeed_enabled
        return [entry["loss"] for entry in trainer.state.log_history[:-1]]

    expected = losses(H5Trainer, "ours")
    for kind in (transformers.Trainer, H5Trainer):
        assert losses(kind, kind.__name__, str(folder / "ours/checkpoint-2")) == expected


@pytest.mark.parametrize("stage", [2, 3])
def test_transformers(tmp_path, stage):
    run_ranks(2, with_transformers, tmp_path, stage)
    assert names_now(tmp_path / "ours/checkpoint-4", "**/*") == names_now(tmp_path / "Trainer/checkpoint-4", "**/*")
    assert {h5ckpt.inspect(file).format for file in tmp_path.glob("ours/*/global_step*/*.pt")} == {"h5ckpt"}


def with_lightning(rank, folder):
    join_as_a_launcher_would()
    import lightning
    from lightning.pytorch.strategies import deepspeed as strategies

    from h5ckpt.lightning import H5CheckpointIO

    strategies.CUDAAccelerator = object  # Lightning refuses a CPU
    strategies.DeepSpeedStrategy.root_device = torch.device("cpu", 0)
    strategies._validate_device_index_selection = lambda _: None
    strategies.DeepSpeedStrategy._init_deepspeed_distributed = lambda _: None

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = new_model(0)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    def weights(name, plugins, resume=None, **keep):
        keeper = lightning.pytorch.callbacks.ModelCheckpoint(folder / name, "{epoch}", **keep)
        strategy = strategies.DeepSpeedStrategy(config=config_for(2))
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 3}
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy=strategy, plugins=plugins, callbacks=[keeper], **quiet
        )
        trainer.fit(module := Module(), torch.utils.data.DataLoader(BATCHES[:4, 0]), ckpt_path=resume)
        return module.state_dict()

    expected = weights("ours", [H5CheckpointIO()], save_top_k=-1)
    assert_same_tensors(weights("stock", [], folder / "ours/epoch=0.ckpt"), expected)
    assert_same_tensors(weights("again", [H5CheckpointIO()], folder / "ours/epoch=0.ckpt"), expected)


def test_lightning(tmp_path):
    run_ranks(2, with_lightning, tmp_path)
    assert {h5ckpt.inspect(file).format for file in tmp_path.glob("ours/*/checkpoint/*.pt")} == {"h5ckpt"}
    assert names_now(tmp_path / "again", "**/*") == names_now(tmp_path / "stock", "**/*")
