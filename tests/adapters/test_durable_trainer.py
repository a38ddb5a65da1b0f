"""A Trainer on machines that vanish: its checkpoints go to a bucket, and come back from there."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_tensors, cli, flip, linux, run_ranks, wait_until
from servers import object_store

import h5ckpt

transformers = pytest.importorskip("transformers")
fsspec = pytest.importorskip("fsspec")

import sharded_runs  # noqa: E402
from test_transformers import STOCK, new_trainer, trained  # noqa: E402

from h5ckpt.transformers import H5Trainer  # noqa: E402


@pytest.fixture(scope="module")
def bucket():
    with object_store("s3") as (_, options):
        yield options


def durable_trainer(folder, durable, storage_options=None, options=None, **settings):
    trainer = new_trainer(H5Trainer, folder, **settings)
    trainer.checkpoint_options = {"durable_directory": durable, "storage_options": storage_options, **(options or {})}
    return trainer


def steps_in(folder):
    return sorted(int(file.parent.name[11:]) for file in Path(folder).glob("checkpoint-*/trainer_state.json"))


def run_on_ranks(rank, folder, how, run, storage_options, dies):
    """It dies in step 5, once the checkpoint of step 2 is in the bucket, whatever has become of that of step 4."""
    sharded_runs.join_as_a_launcher_would()

    class Preempted(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if dies and state.global_step == 5:
                store = fsspec.filesystem("s3", use_listings_cache=False, **storage_options)
                wait_until(lambda: store.glob(f"{run}/*/trainer_state.json"))
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

    trainer = sharded_runs.new_trainer(folder, how=how, callbacks=[Preempted()], save_total_limit=1)
    trainer.checkpoint_options = {"durable_directory": run, "storage_options": storage_options} if run else {}
    latest = trainer.latest_checkpoint()
    trainer.train(resume_from_checkpoint=latest is not None)
    if not rank:
        torch.save(latest, folder.with_suffix(".latest"))
    weights = sharded_runs.whole(trainer.model, how == "fsdp")
    return torch.save(weights, folder.with_suffix(".pt")) if not rank else None


@linux
@pytest.mark.parametrize(("ranks", "how"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_a_killed_run_resumes_exactly_on_a_wiped_disk(tmp_path, bucket, ranks, how):
    if how == "fsdp" and torch.__version__ < "2.8":
        pytest.skip("before torch 2.8, FSDP2 does not train on a CPU")
    run, folder = f"s3://bucket/{ranks}-{how}", tmp_path / "out"
    run_ranks(ranks, run_on_ranks, tmp_path / "unbroken", how, None, None, False)
    with pytest.raises((AssertionError, EOFError)):
        run_ranks(ranks, run_on_ranks, folder, how, run, bucket, True)
    shutil.rmtree(folder)
    run_ranks(ranks, run_on_ranks, folder, how, run, bucket, False)
    assert Path(torch.load(tmp_path / "out.latest")).name in ("checkpoint-2", "checkpoint-4")
    assert_same_tensors(torch.load(tmp_path / "out.pt"), torch.load(tmp_path / "unbroken.pt"))
    assert cli("copy", run, tmp_path / "copy", "--storage-options", json.dumps(bucket)) == 0
    assert (
        steps_in(tmp_path / "copy") == steps_in(folder) == [6]
        and cli("diff", tmp_path / "copy/checkpoint-6", folder / "checkpoint-6") == 0
    )


@pytest.mark.parametrize("options", [{}, {"incremental": True}], ids=str)
@pytest.mark.parametrize("limit", [None, 1, 2, 3])
def test_both_folders_rotate_as_in_stock_and_the_best_model_comes_back(tmp_path, limit, options):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True, "save_total_limit": limit}
    settings.update(load_best_model_at_end=True, max_steps=8)
    expected = trained(STOCK, tmp_path / "stock", **settings)
    durable_trainer(tmp_path / "out", tmp_path / "durable", options=options, **settings).train()
    kept = steps_in(tmp_path / "stock")
    assert steps_in(tmp_path / "out") == kept and steps_in(tmp_path / "durable") == sorted({*kept, 8})
    shutil.rmtree(tmp_path / "out")
    (again := durable_trainer(tmp_path / "out", tmp_path / "durable", options=options, **settings)).train(True)
    assert_same_tensors(again.model.state_dict(), expected)


def test_training_does_not_wait_for_the_store_and_what_on_save_adds_is_copied(tmp_path, slow_store):
    (is_open := slow_store.is_open).clear()

    class Adding(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            (tmp_path / f"out/checkpoint-{state.global_step}/notes.txt").write_text("kept")

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 12:
                seen.extend([steps_in(tmp_path / "out"), steps_in(tmp_path / "durable")])
                is_open.set()

    seen, settings = [], {"callbacks": [Adding()], "max_steps": 12, "save_total_limit": 1}
    durable_trainer(tmp_path / "out", tmp_path / "durable", **settings).train()
    assert len(seen[0]) <= 3 and 2 in seen[0] and seen[1] == []
    assert steps_in(tmp_path / "durable") == steps_in(tmp_path / "out") == [12]
    assert (tmp_path / "durable/checkpoint-12/notes.txt").exists()
    assert_same_tensors(trained(STOCK, tmp_path / "durable", True, max_steps=12), h5ckpt_weights(tmp_path / "out"))


def h5ckpt_weights(folder):
    return transformers.GPT2LMHeadModel.from_pretrained(folder / "checkpoint-12").state_dict()


def test_the_latest_is_the_sound_one_that_was_saved_last(tmp_path):
    out, durable = tmp_path / "out", tmp_path / "durable"
    assert durable_trainer(out, durable).latest_checkpoint() is None
    durable_trainer(out, durable).train()
    durable_trainer(out, durable, max_steps=4).train(str(out / "checkpoint-2"))
    shutil.rmtree(out)
    assert (trainer := durable_trainer(out, durable)).latest_checkpoint() == str(out / "checkpoint-4")
    for folders, latest in (([out], 4), ([out, durable], 2)):
        for folder in folders:
            flip(file := folder / "checkpoint-4/model.safetensors", file.stat().st_size - 1)
        with pytest.warns(UserWarning, match="checkpoint-4 is passed over, as it is damaged"):
            assert trainer.latest_checkpoint() == str(out / f"checkpoint-{latest}")


def test_a_run_never_starts_from_zero_or_from_another_run_unnoticed(tmp_path, monkeypatch):
    for name in "ab":
        durable_trainer(tmp_path / name, tmp_path / f"durable-{name}", max_steps=2).train()
    with pytest.raises(h5ckpt.CheckpointError, match="another run"):
        durable_trainer(tmp_path / "a", tmp_path / "durable-b").latest_checkpoint()
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    with pytest.raises(OSError):
        durable_trainer(tmp_path / "c", tmp_path / "unmounted/run").latest_checkpoint()
    with pytest.raises(ValueError, match="is a URI.*durable_directory"):
        new_trainer(H5Trainer, "s3://bucket/run")
    with pytest.raises(ValueError, match="is a URI.*durable_directory"):
        new_trainer(H5Trainer, tmp_path / "d").train("s3://bucket/run/checkpoint-2")


def test_the_commands_take_an_output_dir(tmp_path, capsys):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True, "metric_for_best_model": "loss"}
    trained(H5Trainer, out := tmp_path / "out", **settings)
    assert cli("ls", out) == 0 and capsys.readouterr().out.count("whole") == 4
    assert cli("prune", out, "--keep-last", 1) == 0 and steps_in(out) == [2, 8]
    assert cli("convert", out, tmp_path / "release", "--max-shard-size", "5GB") == 0
    assert_same_tensors(h5ckpt.load(tmp_path / "release"), h5ckpt.load(out / "checkpoint-8"))
    assert cli("diff", out / "checkpoint-2", out / "checkpoint-8", "optimizer.pt") == 1
    os.remove(out / "checkpoint-8/optimizer.pt")
    assert cli("verify", out) == cli("copy", out, tmp_path / "copy") == 1 and steps_in(tmp_path / "copy") == [2]
    with pytest.raises(h5ckpt.CorruptCheckpointError, match="has 'scheduler.pt'.* nothing like"):
        trained(H5Trainer, tmp_path / "other", out / "checkpoint-8")


def test_native_code_in_on_save_finds_the_folder_and_its_files_are_copied(tmp_path):
    class Exporting(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            torch._C.PyTorchFileWriter((folder := f"{args.output_dir}/checkpoint-2") + "/native").write_end_of_file()
            Path(folder, "empty").touch()

    durable_trainer(tmp_path / "out", tmp_path / "durable", callbacks=[Exporting()], max_steps=2).train()
    assert (tmp_path / "durable/checkpoint-2/empty").read_bytes() == b""


class Spoiling(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step == 2:
            model.lm_head.weight.data.fill_(torch.nan)


@pytest.mark.parametrize(
    ("kind", "options"), [(STOCK, {}), (STOCK, {"incremental": True}), (H5Trainer, {"incremental": True})]
)
def test_the_last_finite_checkpoint_may_be_in_another_layout(tmp_path, kind, options):
    trained(kind, tmp_path, max_steps=2)
    durable_trainer(tmp_path, None, options=options, callbacks=[Spoiling()], save_total_limit=1).train(True)
    assert steps_in(tmp_path) == [2, 8]


def test_a_best_checkpoint_that_has_diverged_is_not_all_that_stays(tmp_path):
    class Preferring(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            state.best_global_step = min(state.global_step, 4)

    trainer = new_trainer(H5Trainer, tmp_path, callbacks=[Spoiling(), Preferring()], save_total_limit=1)
    trainer.train()
    assert steps_in(tmp_path) == [2, 4, 8] and trainer.args.save_total_limit == 1


def test_checkpoints_that_a_callback_has_thinned_are_still_rotated(tmp_path):
    class Thinning(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            (tmp_path / f"checkpoint-{state.global_step}/optimizer.pt").unlink()

    new_trainer(H5Trainer, tmp_path, callbacks=[Thinning()], save_total_limit=2).train()
    assert steps_in(tmp_path) == [6, 8]


def test_rotation_after_a_rollback_does_not_rest_on_the_times_of_folders(tmp_path, monkeypatch):
    trained(H5Trainer, tmp_path)
    monkeypatch.setattr(os.path, "getmtime", lambda _: 0.0)  # as on a mounted bucket
    trained(H5Trainer, tmp_path, tmp_path / "checkpoint-2", max_steps=4, save_total_limit=1)
    assert steps_in(tmp_path) == [4, 6, 8]  # the abandoned ones stay
    assert new_trainer(H5Trainer, tmp_path).latest_checkpoint() == str(tmp_path / "checkpoint-4")


@pytest.mark.parametrize("options", [{}, {"incremental": True}], ids=str)
def test_a_run_that_diverges_keeps_its_last_finite_checkpoint(tmp_path, options, capsys):
    durable_trainer(
        tmp_path / "out", tmp_path / "durable", options=options, callbacks=[Spoiling()], save_total_limit=1
    ).train()
    assert steps_in(tmp_path / "out") == steps_in(tmp_path / "durable") == [2, 8]
    assert cli("ls", tmp_path / "durable") == 0 and "diverged" in capsys.readouterr().out
    durable_trainer(tmp_path / "alone", None, options=options, callbacks=[Spoiling()], save_total_limit=1).train()
    assert steps_in(tmp_path / "alone") == [2, 8]
    again = durable_trainer(tmp_path / "alone", None, options=options, save_total_limit=1)
    again.train(str(tmp_path / "alone/checkpoint-2"))
    assert steps_in(tmp_path / "alone") == [8] and again.model.lm_head.weight.isfinite().all()


def test_a_rollback_without_a_durable_directory_is_resumed_and_pruned_as_one(tmp_path):
    trained(H5Trainer, tmp_path)
    trained(H5Trainer, tmp_path, tmp_path / "checkpoint-2", max_steps=4)
    assert new_trainer(H5Trainer, tmp_path).latest_checkpoint() == str(tmp_path / "checkpoint-4")
    assert cli("prune", tmp_path, "--keep-last", 1) == 0 and steps_in(tmp_path) == [4]


@pytest.mark.parametrize("name", ["model.safetensors", "trainer_state.json"])
def test_damage_neither_lets_a_run_start_from_zero_nor_has_sound_checkpoints_pruned(tmp_path, name):
    trained(H5Trainer, tmp_path, max_steps=4)
    os.truncate(tmp_path / "checkpoint-4" / name, 100)
    assert cli("prune", tmp_path, "--keep-last", 1) == 2 and steps_in(tmp_path) == [2, 4]
    shutil.rmtree(tmp_path / "checkpoint-2")
    with pytest.warns(UserWarning, match="damaged"), pytest.raises(h5ckpt.CorruptCheckpointError, match="Every"):
        new_trainer(H5Trainer, tmp_path).latest_checkpoint()


def test_training_does_not_start_without_its_bucket(tmp_path, bucket):
    with pytest.raises(OSError):
        durable_trainer(tmp_path, "s3://misspelt/run", bucket).train()
    assert not steps_in(tmp_path)
