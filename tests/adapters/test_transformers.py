import inspect
import json
import os
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
from helpers import assert_same_tensors, cli, processes, run_ranks

import h5ckpt
from h5ckpt._write.folder_commit import RenameFolder

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from h5ckpt._frameworks import transformers as adapter  # noqa: E402
from h5ckpt.transformers import H5Trainer, H5TrainerMixin  # noqa: E402

STOCK = transformers.Trainer
TEXTS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(40 * 6).view(40, 6).pow(2).remainder(31).tolist()]


def new_model(lora=False):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 8, "vocab_size": 31}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
    return peft.get_peft_model(model, config) if lora else model


def new_trainer(kind, folder, lora=False, callbacks=None, **options):
    settings = {"max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01, **options}
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    return kind(new_model(lora), arguments, train_dataset=TEXTS, eval_dataset=TEXTS[:4], callbacks=callbacks)


def trained(kind, folder, resume=None, **options):
    trainer = new_trainer(kind, folder, **options)
    trainer.train(resume and (resume is True or str(resume)))
    return trainer.model.state_dict()


def die_while_publishing(folder, lora, moment):
    publish = RenameFolder.carry_out

    def publish_and_die(commit, *args):
        if moment == "after" or commit.final.name != "checkpoint-4":
            written = publish(commit, *args)
        if commit.final.name == "checkpoint-4":
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    RenameFolder.carry_out = publish_and_die
    trained(H5Trainer, folder, lora=lora, save_total_limit=1)


@pytest.mark.parametrize(("lora", "moment", "left"), [(False, "before", [2]), (True, "after", [2, 4])])
def test_a_killed_run_resumes_to_the_bits_of_an_unbroken_stock_one(tmp_path, lora, moment, left):
    run = processes.Process(target=die_while_publishing, args=(tmp_path / "ours", lora, moment))
    run.start()
    run.join()
    assert run.exitcode == -signal.SIGKILL
    assert sorted(path.name for path in tmp_path.glob("ours/check*")) == [f"checkpoint-{step}" for step in left]
    resumed = trained(H5Trainer, tmp_path / "ours", True, lora=lora, save_total_limit=1)
    assert_same_tensors(resumed, trained(STOCK, tmp_path / "stock", lora=lora))
    assert os.listdir(tmp_path / "ours") == ["checkpoint-8"]


@pytest.mark.parametrize("lora", [False, True])
def test_folders_are_stock_ones_but_for_the_optimizer(tmp_path, lora):
    weights = trained(H5Trainer, tmp_path / "ours", lora=lora)
    trained(STOCK, tmp_path / "stock", lora=lora)
    ours, stock = (tmp_path / name / "checkpoint-8" for name in ("ours", "stock"))
    assert set(os.listdir(ours)) ^ set(os.listdir(stock)) == {"optimizer.h5", "optimizer.pt"}
    assert_same_tensors(h5ckpt.load(ours), h5ckpt.load(stock))
    opened = (
        peft.PeftModel.from_pretrained(new_model(), ours)
        if lora
        else transformers.AutoModelForCausalLM.from_pretrained(ours)
    )
    assert_same_tensors(opened.state_dict(), weights)
    assert_same_tensors(trained(H5Trainer, tmp_path / "a", tmp_path / "stock/checkpoint-4", lora=lora), weights)
    assert cli("convert", *(tmp_path / f"ours/checkpoint-4/optimizer.{suffix}" for suffix in ("h5", "pt"))) == 0
    assert_same_tensors(trained(STOCK, tmp_path / "b", tmp_path / "ours/checkpoint-4", lora=lora), weights)


def test_training_goes_on_while_all_large_files_are_written(tmp_path, slow_disk):
    seen = []

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 5:
                seen.extend(path.name for path in tmp_path.rglob("*"))
                assert not list(tmp_path.glob("checkpoint-*"))
                slow_disk.release()

    trained(H5Trainer, tmp_path, callbacks=[Watch()], save_steps=3)
    assert "config.json" in seen and not {"model.safetensors", "optimizer.h5"} & set(seen)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-3", "checkpoint-6", "checkpoint-8"]


@pytest.mark.parametrize("limit", [1, 2])
def test_rotation_and_the_best_model_are_as_in_stock(tmp_path, limit):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": limit}
    outcomes = []
    for kind in (STOCK, H5Trainer):
        trainer = new_trainer(kind, folder := tmp_path / kind.__name__, greater_is_better=True, **options)
        trainer.train()
        best = Path(trainer.state.best_model_checkpoint)
        recorded = json.loads((best / "trainer_state.json").read_text())["best_model_checkpoint"]
        assert best.parent == folder and recorded == str(best) and best.name != "checkpoint-8"
        outcomes.append((sorted(os.listdir(folder)), best.name, trainer.model.state_dict()))
        trainer.save_model(str(folder / "final"))
        assert_same_tensors(
            transformers.GPT2LMHeadModel.from_pretrained(folder / "final").state_dict(), outcomes[-1][2]
        )
    assert outcomes[0][:2] == outcomes[1][:2]
    assert_same_tensors(outcomes[1][2], outcomes[0][2])


def test_save_only_model_resumes_as_in_stock_and_a_step_can_be_saved_again(tmp_path):
    outcomes = []
    for kind in (STOCK, H5Trainer):
        trained(kind, folder := tmp_path / kind.__name__, save_only_model=True)
        outcomes.append(trained(kind, folder, folder / "checkpoint-4"))
    assert_same_tensors(*outcomes)
    assert (folder / "checkpoint-6/optimizer.h5").exists() and len(os.listdir(folder)) == 4


def test_a_callback_finds_the_folder_that_it_is_told_of(tmp_path):
    found = []

    class Uploader(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            found.append((tmp_path / f"checkpoint-{state.global_step}/model.safetensors").exists())

    class Mixed(H5TrainerMixin, transformers.Seq2SeqTrainer):
        def __init__(self, model, arguments, **options):
            arguments.generation_config = None
            super().__init__(model, arguments, **options)

    with pytest.warns(UserWarning, match="Uploader.on_save expects to find it"):
        trained(Mixed, tmp_path, callbacks=[Uploader()])
    assert found == [True] * 4


def test_what_is_not_handled_takes_the_stock_path_with_one_notice(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trained(H5Trainer, tmp_path, save_on_each_node=True)
    assert sum("h5ckpt does not handle" in str(warning.message) for warning in caught) == 1
    assert (tmp_path / "checkpoint-8/optimizer.pt").exists()


def test_a_failed_save_stops_training_and_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    publish = RenameFolder.carry_out
    monkeypatch.setattr(
        RenameFolder,
        "carry_out",
        lambda commit, *args: os.close(-1) if "4" in commit.final.name else publish(commit, *args),
    )
    with pytest.raises(OSError):
        trained(H5Trainer, tmp_path, save_total_limit=1)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def train_on_ranks(rank, folder):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )
    assert new_trainer(H5Trainer, folder / "ours").args.world_size == 2
    trained(H5Trainer, folder / "ours")
    assert {"rng_state_0.pth", "rng_state_1.pth", "optimizer.h5"} <= set(os.listdir(folder / "ours/checkpoint-8"))
    assert_same_tensors(
        trained(H5Trainer, folder / "resumed", folder / "ours/checkpoint-4"), trained(STOCK, folder / "stock")
    )


def test_two_ranks(tmp_path):
    run_ranks(2, train_on_ranks, tmp_path)


def test_the_private_names_are_there():
    overridden = [name for name, value in vars(H5TrainerMixin).items() if callable(value) and "h5" not in name]
    assert len(overridden) == 8
    for name in overridden:
        ours, theirs = (list(inspect.signature(getattr(kind, name)).parameters) for kind in (H5TrainerMixin, STOCK))
        named = [parameter for parameter in ours if parameter not in ("args", "kwargs")]
        assert theirs[: len(named)] == named, name
    assert hasattr(transformers.trainer_utils, "rotate_checkpoints") or hasattr(STOCK, "_rotate_checkpoints")
    assert all(callable(getattr(sys.modules[module], name)) for module, name in adapter.SAFETENSORS_WRITERS)
    for callback, switch in adapter.UPLOAD_SWITCHES.items():
        assert f"self.{switch}" in inspect.getsource(getattr(transformers.integrations, callback).on_save)
