import copy
import errno
import inspect
import json
import os
import shutil
import signal
import sys
import time
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import seams
import torch
from helpers import ROOT, assert_same, assert_same_tensors, damage, names_now, processes, run_ranks

import h5ckpt
from h5ckpt._write.commits import RenameFolder

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from h5ckpt._integrations import transformers as adapter  # noqa: E402
from h5ckpt._integrations.drafts import SAFETENSORS_WRITERS  # noqa: E402
from h5ckpt.transformers import H5Trainer, H5TrainerMixin  # noqa: E402

RELEASED = ROOT / "tests/adapters/released_files"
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
def test_folders_are_stock_ones(tmp_path, lora):
    weights = trained(H5Trainer, tmp_path / "ours", lora=lora)
    trained(STOCK, tmp_path / "stock", lora=lora)
    ours, stock = (tmp_path / name / "checkpoint-8" for name in ("ours", "stock"))
    assert set(os.listdir(ours)) == set(os.listdir(stock)) and h5ckpt.inspect(ours / "optimizer.pt").format == "h5ckpt"
    assert_same(torch.load(ours / "optimizer.pt"), torch.load(stock / "optimizer.pt"))
    assert_same_tensors(h5ckpt.load(ours), h5ckpt.load(stock))
    opened = (
        peft.PeftModel.from_pretrained(new_model(), ours)
        if lora
        else transformers.AutoModelForCausalLM.from_pretrained(ours)
    )
    assert_same_tensors(opened.state_dict(), weights)
    assert_same_tensors(trained(H5Trainer, tmp_path / "a", tmp_path / "stock/checkpoint-4", lora=lora), weights)
    assert_same_tensors(trained(STOCK, tmp_path / "b", tmp_path / "ours/checkpoint-4", lora=lora), weights)


def test_training_goes_on_while_all_large_files_are_written(tmp_path, slow_disk):
    seen = []

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 5:
                seen.extend(names_now(tmp_path, "**/*"))
                assert not names_now(tmp_path, "checkpoint-*/*")
                slow_disk.release()

        def on_save(self, args, state, control, **kwargs):
            (tmp_path / "log.txt").write_text("saved")

    class Noting(H5Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)

        def _save(self, *args, **kwargs):
            super()._save(*args, **kwargs)

    trained(Noting, tmp_path, callbacks=[Watch()], save_steps=3)
    assert "config.json" in seen and not {"model.safetensors", "optimizer.pt"} & set(seen)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-3", "checkpoint-6", "checkpoint-8", "log.txt"]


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
    assert (folder / "checkpoint-6/optimizer.pt").exists() and len(os.listdir(folder)) == 4


def test_a_callback_finds_the_folder_that_it_is_told_of(tmp_path):
    found = []

    class Uploader(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            found.append((tmp_path / f"checkpoint-{state.global_step}/model.safetensors").exists())

    class Mixed(H5TrainerMixin, transformers.Seq2SeqTrainer):
        def __init__(self, model, arguments, **options):
            arguments.generation_config = None
            super().__init__(model, arguments, **options)

    trained(Mixed, tmp_path, callbacks=[Uploader()])
    assert found == [True] * 4


def test_what_is_not_handled_takes_the_stock_path_with_one_notice(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trained(H5Trainer, tmp_path, save_on_each_node=True)
    assert sum("h5ckpt does not handle" in str(warning.message) for warning in caught) == 1
    assert (tmp_path / "checkpoint-8/optimizer.pt").exists()


def test_a_failed_save_stops_training_and_keeps_the_last_checkpoint(tmp_path, intercept):
    intercept("folder_commit", lambda commit, *_: "4" in commit.final.name and os.close(-1))
    with pytest.raises(OSError):
        trained(H5Trainer, tmp_path, save_total_limit=1)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def test_a_damaged_optimizer_is_not_resumed(tmp_path):
    trained(H5Trainer, tmp_path, max_steps=2)
    damage(tmp_path / "checkpoint-2/optimizer.pt", "state/0/exp_avg")
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="exp_avg"):
        trained(H5Trainer, tmp_path, True)


class WithMargin(STOCK):
    """Keeps a value of its own beside the optimizer."""

    margin = None

    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        Path(output_dir, "margin").write_text(str(len(torch.load(Path(output_dir, "optimizer.pt")))))

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            self.found = copy.deepcopy([part.state_dict() for part in (self.model, self.optimizer, self.lr_scheduler)])
            self.margin = next((file.read_text() for file in Path(checkpoint).glob("margin")), None)


class Margined(H5TrainerMixin, WithMargin):
    pass


def test_a_subclass_saves_and_loads_its_own_state(tmp_path):
    trained(Margined, tmp_path, max_steps=2)
    (trainer := new_trainer(Margined, tmp_path, max_steps=3)).train(True)
    assert trainer.margin == "2"


def test_a_folder_of_an_earlier_release_resumes(tmp_path):
    (trainer := new_trainer(Margined, tmp_path)).train(str(RELEASED / "checkpoint-2"))
    weights, optimizer, scheduler = torch.load(RELEASED / "expected.pt")["transformers"]
    assert_same_tensors(trainer.found[0], weights)
    assert_same(trainer.found[1]["state"], optimizer["state"])
    assert trainer.found[2]["last_epoch"] == scheduler["last_epoch"] == 2


class Listing(H5Trainer):
    """Writes to the folder before the save and after it, and may fail between the two."""

    fails_at = None

    def _save_checkpoint(self, model, trial):
        (folder := Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")).mkdir(exist_ok=True)
        (folder / "before").touch()
        super()._save_checkpoint(model, trial)
        if self.state.global_step == self.fails_at:
            raise KeyboardInterrupt
        (folder / "after").write_text(" ".join(os.listdir(folder)))


def test_a_subclass_has_the_whole_folder_and_a_save_without_its_side_files_is_passed_over(tmp_path):
    trainer = new_trainer(Listing, tmp_path / "ours", save_total_limit=1)
    trainer.fails_at = 4
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert {"before", "model.safetensors", "optimizer.pt"} < set(
        (tmp_path / "ours/checkpoint-2/after").read_text().split()
    )
    with pytest.warns(UserWarning, match="checkpoint-4 is passed over"):
        resumed = trained(H5Trainer, tmp_path / "ours", True, save_total_limit=1)
    assert_same_tensors(resumed, trained(STOCK, tmp_path / "stock"))
    assert os.listdir(tmp_path / "ours") == ["checkpoint-8"]


@pytest.mark.parametrize("moves", [0, 3])
def test_saving_a_step_again_keeps_side_files_and_may_be_cut_short(tmp_path, monkeypatch, moves):
    expected, replace, left = trained(STOCK, tmp_path / "stock", max_steps=4), Path.replace, iter(range(moves))
    (tmp_path / "ours/checkpoint-2").mkdir(parents=True)
    (tmp_path / "ours/checkpoint-2/notes").touch()
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Path, "replace", lambda *paths: os.close(-1) if next(left, None) is None else replace(*paths))
        trained(H5Trainer, tmp_path / "ours", max_steps=4)
    assert not (tmp_path / "ours/checkpoint-2/trainer_state.json").exists()
    assert_same_tensors(trained(H5Trainer, tmp_path / "ours", True, max_steps=4), expected)
    assert set(os.listdir(tmp_path / "ours/checkpoint-2")) == {"notes", *os.listdir(tmp_path / "stock/checkpoint-2")}


@pytest.mark.parametrize("most_files", [0, 3], ids=["none", "small ones"])
def test_mounts_that_cannot_rename_a_folder(tmp_path, monkeypatch, most_files):
    rename = Path.rename

    def limited(source, target):
        if source.is_dir() and len(os.listdir(source)) > most_files:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", limited)
    with nullcontext() if most_files else pytest.warns(UserWarning, match="folders cannot be renamed"):
        weights = trained(H5Trainer, tmp_path / "ours", save_total_limit=2)
    assert sorted(os.listdir(tmp_path / "ours")) == ["checkpoint-6", "checkpoint-8"]
    assert_same_tensors(trained(STOCK, tmp_path / "stock", tmp_path / "ours/checkpoint-6"), weights)


@pytest.mark.parametrize(("hook", "step"), [("on_step_end", 3), ("on_step_begin", 2)], ids=["new", "being written"])
def test_a_just_in_time_checkpoint_is_whole_at_once_and_meets_no_other_rank(tmp_path, monkeypatch, hook, step):
    jit = pytest.importorskip("transformers.trainer_jit_checkpoint")
    trainer, seen = new_trainer(H5Trainer, tmp_path / "ours", enable_jit_checkpoint=True), []
    (manager,) = (c.jit_manager for c in trainer.callback_handler.callbacks if isinstance(c, jit.JITCheckpointCallback))

    def preempt(self, args, state, control, **kwargs):
        if state.global_step == step:
            with monkeypatch.context() as patch:
                patch.setattr(trainer.accelerator, "wait_for_everyone", None)
                seams.tune(patch, trainer_ranks=None)
                manager.execute_jit_checkpoint()
            seen.extend(os.listdir(tmp_path / f"ours/checkpoint-{step}"))
            raise KeyboardInterrupt

    trainer.add_callback(type("Preempting", (transformers.TrainerCallback,), {hook: preempt}))
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
    finally:
        signal.signal(signal.SIGTERM, manager._original_sigterm_handler)
    assert_same_tensors(trained(H5Trainer, tmp_path / "ours", True), trained(STOCK, tmp_path / "stock"))
    assert set(seen) == set(os.listdir(tmp_path / "stock/checkpoint-2"))


@pytest.mark.parametrize("best", [False, True])
def test_an_unfinished_folder_does_not_push_out_a_whole_one(tmp_path, best):
    """A killed save leaves such a folder, and a just-in-time one makes it while the previous save is pending."""
    (tmp_path / "checkpoint-9").mkdir()
    os.utime(tmp_path / "checkpoint-9", (2**32, 2**32))
    scoring = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "greater_is_better": True}
    seen = []

    class Watch(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen[:] = sorted(os.listdir(tmp_path))

    options = {"max_steps": 3, "save_steps": 1, "save_total_limit": 1, **(scoring if best else {})}
    trained(H5Trainer, tmp_path, callbacks=[Watch()], **options)
    assert seen == ["checkpoint-1"] * best + ["checkpoint-3", "checkpoint-9"]


@pytest.mark.parametrize("kind", [STOCK, H5Trainer])
def test_the_best_checkpoint_is_kept_when_a_run_is_resumed_under_another_path(tmp_path, monkeypatch, kind):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    monkeypatch.chdir(tmp_path)
    trained(kind, "run", max_steps=4, **options)
    (trainer := new_trainer(kind, tmp_path / "run", max_steps=6, save_total_limit=2, **options)).train(True)
    assert sorted(os.listdir("run")) == ["checkpoint-2", "checkpoint-6"]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "run/checkpoint-2")


def test_a_just_in_time_save_leaves_alone_the_step_that_was_resumed(tmp_path):
    pytest.importorskip("transformers.trainer_jit_checkpoint")
    trained(H5Trainer, tmp_path, max_steps=2)
    handler, before = signal.getsignal(signal.SIGTERM), (tmp_path / "checkpoint-2/optimizer.pt").stat().st_mtime_ns
    try:
        trainer = new_trainer(H5Trainer, tmp_path, enable_jit_checkpoint=True)
        (manager,) = (each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager"))
        manager.is_checkpoint_requested = True
        trainer.train(True)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert trainer.state.global_step == 3
    assert (tmp_path / "checkpoint-2/optimizer.pt").stat().st_mtime_ns == before


def test_a_folder_that_is_named_is_finished_first_or_refused(tmp_path):
    trained(H5Trainer, tmp_path / "old", max_steps=2)
    (draft := tmp_path / "old/.h5ckpt-draft/checkpoint-2").mkdir(parents=True)
    draft.with_suffix(".whole").touch()
    shutil.move(tmp_path / "old/checkpoint-2/trainer_state.json", draft)
    trained(H5Trainer, tmp_path / "new", tmp_path / "old/checkpoint-2", max_steps=3)
    assert os.listdir(tmp_path / "new") == ["checkpoint-3"]
    (tmp_path / "old/.h5ckpt-unfinished-2").touch()
    with pytest.raises(h5ckpt.CheckpointError, match="checkpoint-2 may mix two saves"):
        trained(H5Trainer, tmp_path / "new", tmp_path / "old/checkpoint-2", max_steps=3)


def test_overrides_that_do_not_call_ours_save_in_the_background_and_end_with_the_folder(tmp_path, slow_disk):
    seen = []

    class Own(H5Trainer):
        def log(self, logs, start_time=None):
            seen.append((tmp_path / "checkpoint-2").exists())

        def _maybe_log_save_evaluate(self, *args, **kwargs):
            if self.control.should_save:
                STOCK._maybe_log_save_evaluate(self, *args, **kwargs)
                seen.append("checkpoint-2" in names_now(tmp_path))
                slow_disk.release_soon()

    trained(Own, tmp_path, max_steps=2)
    assert seen == [False, True]


def test_a_subclass_chooses_the_output_folder(tmp_path):
    class Elsewhere(H5Trainer):
        def _get_output_dir(self, trial):
            return str(tmp_path / "elsewhere")

    trained(Elsewhere, tmp_path, max_steps=4, save_total_limit=1)
    assert os.listdir(tmp_path / "elsewhere") == ["checkpoint-4"]


def test_a_model_may_save_other_weights_than_it_trains_with(tmp_path):
    class Averaged(transformers.GPT2LMHeadModel):
        def save_pretrained(self, *args, **kwargs):
            bias = self.transformer.ln_f.bias.data
            live = bias.clone()
            bias.fill_(7)
            super().save_pretrained(*args, **kwargs)
            bias.copy_(live)

    trainer = new_trainer(H5Trainer, tmp_path, max_steps=2)
    trainer.model.__class__ = Averaged
    trainer.train()
    assert h5ckpt.load(tmp_path / "checkpoint-2/model.safetensors")["transformer.ln_f.bias"].tolist() == [7] * 16


@pytest.mark.parametrize("is_there", [False, True], ids=["new", "again"])
def test_links_and_empty_folders_among_the_side_files_are_kept(tmp_path, is_there):
    class Linking(H5Trainer):
        def _save_rng_state(self, output_dir):
            super()._save_rng_state(output_dir)
            Path(output_dir, "data").symlink_to(tmp_path)
            Path(output_dir, "later").symlink_to("nowhere")
            Path(output_dir, "samples").mkdir()

    folder = tmp_path / "run/checkpoint-2"
    if is_there:
        folder.mkdir(parents=True)
    trained(Linking, folder.parent, max_steps=2)
    assert (folder / "data").is_symlink() and (folder / "later").is_symlink() and (folder / "samples").is_dir()


@pytest.mark.filterwarnings("error:Training waits")
def test_trl_resumes_with_its_entropy_coefficient(tmp_path):
    trl, tokenizers = pytest.importorskip("trl"), pytest.importorskip("tokenizers")
    from datasets import Dataset

    class Ours(H5TrainerMixin, trl.GRPOTrainer):
        pass

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(31)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")

    def reward(completions, **columns):
        return [float(len(text)) for text in completions]

    def run(kind, folder, resume=None):
        arguments = trl.GRPOConfig(
            str(tmp_path / folder),
            **{"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True, "bf16": False, "report_to": []},
            **{"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 3},
            **{"use_adaptive_entropy": True, "entropy_target": 100.0, "gradient_checkpointing": False},
        )
        prompts = Dataset.from_dict({"prompt": ["1 2"] * 8})
        trainer = kind(new_model(), reward, arguments, prompts, processing_class=tokenizer)
        trainer.train(resume and str(tmp_path / resume))
        return trainer.entropy_coef, dict(trainer.model.state_dict())

    unbroken = run(Ours, "first")
    assert unbroken[0] == pytest.approx(0.02)
    assert h5ckpt.inspect(tmp_path / "first/checkpoint-2/optimizer.pt").format == "h5ckpt"
    for kind in (Ours, trl.GRPOTrainer):
        assert_same(run(kind, kind.__name__, "first/checkpoint-2"), unbroken)


def train_on_ranks(rank, folder):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )
    assert new_trainer(H5Trainer, folder / "ours").args.world_size == 2
    steps, fsync = [], os.fsync
    os.fsync = lambda fd: time.sleep(0.02) or fsync(fd)

    class Reading(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            steps.append(torch.load(folder / f"ours/checkpoint-{state.global_step}/optimizer.pt")["state"][0]["step"])

    trained(H5Trainer, folder / "ours", callbacks=[Reading()])
    assert steps == [2, 4, 6, 8]
    assert {"rng_state_0.pth", "rng_state_1.pth", "optimizer.pt"} <= set(os.listdir(folder / "ours/checkpoint-8"))
    assert_same_tensors(
        trained(H5Trainer, folder / "resumed", folder / "ours/checkpoint-4"), trained(STOCK, folder / "stock")
    )


def test_two_ranks(tmp_path):
    run_ranks(2, train_on_ranks, tmp_path)


def test_the_private_names_are_there():
    overridden = [
        name for name, value in vars(H5TrainerMixin).items() if inspect.isfunction(value) and "h5" not in name
    ]
    overridden.remove("latest_checkpoint")
    assert len(overridden) == 9
    assert hasattr(STOCK, "_get_output_dir") and hasattr(STOCK, "_push_from_checkpoint")
    for name in overridden:
        ours, theirs = (list(inspect.signature(getattr(kind, name)).parameters) for kind in (H5TrainerMixin, STOCK))
        named = [parameter for parameter in ours if parameter not in ("args", "kwargs")]
        assert ours == theirs or theirs[: len(named)] == named, name
    assert hasattr(transformers.trainer_utils, "rotate_checkpoints") or hasattr(STOCK, "_rotate_checkpoints")
    assert all(callable(getattr(sys.modules[module], name)) for module, name in SAFETENSORS_WRITERS)
    for name in filter(vars(transformers.integrations.integration_utils).get, adapter.IDLE_INTEGRATIONS):
        assert "checkpoint-" not in inspect.getsource(getattr(transformers.integrations, name).on_save)


def test_a_subclass_rotates_by_its_own_rules_where_the_stock_trainer_lets_it(tmp_path):
    class Hoarding:
        def _rotate_checkpoints(self, use_mtime=False, output_dir=None):
            pass

    for kind in (STOCK, H5Trainer):
        trained(type("Own", (Hoarding, kind), {}), tmp_path / kind.__name__, save_total_limit=1)
    assert names_now(tmp_path / "H5Trainer", "check*") == names_now(tmp_path / "Trainer", "check*")


class WideMoments(torch.optim.SGD):
    """Keeps float32 state for bfloat16 parameters."""

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["total"] = state.get("total", 0) + parameter.grad.float() / 3


def test_optimizer_state_that_is_wider_than_its_parameter_resumes_whole(tmp_path):
    def moments(folder, resume=None):
        trainer = new_trainer(H5Trainer, folder, max_steps=4)
        trainer.model.bfloat16()
        trainer.optimizer = optimizer = WideMoments(trainer.model.parameters())
        trainer.train(resume)
        return optimizer.state_dict()["state"]

    unbroken = moments(tmp_path / "first")
    assert_same(moments(tmp_path / "second", str(tmp_path / "first/checkpoint-2")), unbroken)


@pytest.mark.parametrize("options", [{"compression": "zstd"}, {"incremental": True}, {"fsync": False}])
def test_checkpoint_options_and_logging_in_one_process(tmp_path, options):
    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged.append(logs.get("checkpoint_step"))

    trainer, logged = new_trainer(H5Trainer, tmp_path / "first", max_steps=4, callbacks=[Logger()]), []
    trainer.checkpoint_options = options
    trainer.train()
    assert logged == [2, 4, None] and len(trainer.state.log_history) == 1
    assert (tmp_path / "first/checkpoint-4/index.h5").exists() == ("fsync" not in options)
    resumed = trained(H5Trainer, tmp_path / "first", tmp_path / "first/checkpoint-2", max_steps=4)
    assert_same_tensors(resumed, trainer.model.state_dict())
    # The step was saved again with stock files, and nothing of the other layout is left to mislead.
    assert_same_tensors(trained(STOCK, tmp_path / "first", True, max_steps=4), resumed)


@pytest.mark.parametrize("options", [{"incremental": True, "torch_compatible": True}, {"incremntal": True}])
def test_wrong_checkpoint_options_show_before_training(tmp_path, options):
    trainer = new_trainer(H5Trainer, tmp_path)
    trainer.checkpoint_options = options
    with pytest.raises((ValueError, TypeError), match=list(options)[-1]):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("case", ["save_on_each_node", "outside"])
def test_the_stock_code_never_saves_the_optimizer_of_a_model_that_was_sharded_at_load(tmp_path, case):
    model, settings = new_model(), {"save_on_each_node": case != "outside", "use_cpu": True, "report_to": []}
    model.__class__ = type("Sharded", (type(model),), {"is_distributed_loading_by_transformers": True})
    trainer = H5Trainer(model, transformers.TrainingArguments(str(tmp_path), **settings), train_dataset=TEXTS)
    with pytest.raises(ValueError, match=f"{case}.*cannot save the optimizer"):
        trainer._save_checkpoint(model, None) if case == "outside" else trainer.train()
    assert trainer.state.global_step == 0 and not os.listdir(tmp_path)


def test_an_uploaded_checkpoint_stands_alone(tmp_path):
    class WandbCallback(transformers.TrainerCallback):
        _log_model = "checkpoint"

        def on_save(self, args, state, control, **kwargs):
            shutil.copytree(tmp_path / f"run/checkpoint-{state.global_step}", tmp_path / f"cloud/{state.global_step}")

    trainer = new_trainer(H5Trainer, tmp_path / "run", callbacks=[WandbCallback()], max_steps=4)
    trainer.model.transformer.h.requires_grad_(False)
    trainer.checkpoint_options = {"incremental": True}
    trainer.train()
    assert_same_tensors(h5ckpt.load(tmp_path / "cloud/4")["model"], trainer.model.state_dict())


def test_weights_that_the_program_has_exported_to_the_folder_stay(tmp_path):
    trainer = new_trainer(H5Trainer, tmp_path, max_steps=2)
    new_model().save_pretrained(tmp_path / "checkpoint-2")
    trainer.checkpoint_options = {"incremental": True}
    trainer.train()
    assert {"index.h5", "model.safetensors"} <= set(os.listdir(tmp_path / "checkpoint-2"))


def test_a_sharded_checkpoint_holds_the_code_of_a_custom_model(tmp_path, monkeypatch):
    (tmp_path / "modeling_own.py").write_text("import transformers\nclass Own(transformers.GPT2LMHeadModel): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    (kind := __import__("modeling_own").Own).register_for_auto_class("AutoModelForCausalLM")
    trainer = new_trainer(H5Trainer, tmp_path, max_steps=2)
    trainer.model.__class__ = type("FSDPOwn", (kind,), {})
    trainer.checkpoint_options = {"incremental": True}
    trainer.train()
    config = json.loads((tmp_path / "checkpoint-2/config.json").read_text())
    assert config["auto_map"] == {"AutoModelForCausalLM": "modeling_own.Own"}
    assert (tmp_path / "checkpoint-2/modeling_own.py").exists()
