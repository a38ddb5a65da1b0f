"""FSDP2 and tensor parallelism in the frameworks, on real ranks. Launches are slow, so each serves several checks."""

import multiprocessing
import os
import shutil
import signal
import tempfile
import time
import warnings
from concurrent.futures import Future
from functools import partial

import pytest
import torch
import torch.distributed as dist
from helpers import _as_rank, assert_same_tensors, cli, in_process

import h5ckpt

transformers = pytest.importorskip("transformers")
pytest.importorskip("lightning")
peft = pytest.importorskip("peft")

import sharded_runs as runs  # noqa: E402

from h5ckpt._write.commits import WriteIndex  # noqa: E402
from h5ckpt.transformers import H5Trainer  # noqa: E402

pytestmark = [
    pytest.mark.skipif(not hasattr(transformers, "DistributedConfig"), reason="needs Transformers 5"),
    pytest.mark.skipif(torch.__version__ < "2.8", reason="before torch 2.8, FSDP2 does not train on a CPU"),
]

# Each run, and what it resumes from after it was killed in its third save.
RUNS = {
    "transformers": (runs.with_transformers, lambda folder: True),
    "transformers-tp": (partial(runs.with_transformers, how="tp"), lambda folder: True),
    "accelerate": (runs.with_accelerate, lambda folder: True),
    "accelerate-tp": (partial(runs.with_accelerate, how="tp"), lambda folder: True),
    "lightning-tp": (partial(runs.with_lightning, how="tp"), lambda folder: folder / "step=4.ckpt"),
    "lightning": (runs.with_lightning, lambda folder: folder / "step=4.ckpt"),
    "fabric": (runs.with_fabric, lambda folder: folder / "step=4.ckpt"),
}


def forked(size, task, *args):
    """Run ranks that are forked from this process, which has imported the frameworks. Gives their exit codes."""
    with tempfile.TemporaryDirectory() as folder:
        shared = size, f"{folder}/rendezvous", 60, launched, (task, *args)
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=_as_rank, args=(rank, *shared)) for rank in range(size)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(100)
            rank.kill()
    return [rank.exitcode for rank in ranks]


def launched(rank, task, *args):
    runs.join_as_a_launcher_would()
    task(*args)


def unbroken(root, name):
    weights, log = RUNS[name][0](root / "unbroken")
    if dist.get_rank() == 0:
        torch.save(weights, root / "expected.pt")
        saves = [entry for entry in log if "checkpoint_bytes" in entry]
        assert len(saves) == 3 and all(entry["checkpoint_bytes"] > 1000 and entry["step"] for entry in saves)
        assert all(0 < entry["checkpoint_blocked_seconds"] <= entry["checkpoint_total_seconds"] for entry in saves)
    runs.die_before_commit(3)
    RUNS[name][0](root / "killed")


def resumed(root, name):
    (run, source), folder = RUNS[name], root / f"on-{dist.get_world_size()}"
    weights, log = run(folder, source(folder))
    assert dist.get_rank() or sum("checkpoint_bytes" in entry for entry in log) == 1  # so it did not start afresh
    if dist.get_world_size() == 2:
        assert_same_tensors(weights, torch.load(root / "expected.pt"))
    else:  # sums over other ranks round differently
        torch.testing.assert_close(weights, torch.load(root / "expected.pt"), atol=2e-5, rtol=0)


def kill_and_resume(root, name, sizes):
    assert forked(2, unbroken, root, name)[0] == -signal.SIGKILL
    for size in sizes:
        shutil.copytree(root / "killed", root / f"on-{size}")
        assert forked(size, resumed, root, name) == [0] * size


def with_stock_transformers(root):
    stock, expected = transformers.Trainer, torch.load(root / "expected.pt")
    with pytest.raises(BaseException, match="pytorch_model_fsdp_0|metadata"):
        runs.with_transformers(root / "refused", str(root / "unbroken/checkpoint-4"), kind=stock)
    with pytest.raises(ValueError, match="only supported when using PyTorch FSDP"):
        runs.with_transformers(root / "refused", str(root / "unbroken/checkpoint-4"), kind=stock, how="ddp")
    runs.with_transformers(root / "stock", kind=stock)
    assert_same_tensors(runs.with_transformers(root / "stock", str(root / "stock/checkpoint-4"))[0], expected)
    assert "pytorch_model_fsdp_0" not in os.listdir(root / "stock/checkpoint-6")  # which was saved again

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runs.with_transformers(root / "full", how="full")
    assert sum("FULL_STATE_DICT" in str(notice.message) for notice in caught) == (dist.get_rank() == 0)
    assert_same_tensors(
        transformers.LlamaForCausalLM.from_pretrained(root / "full/checkpoint-6").state_dict(), expected
    )
    again = runs.with_transformers(root / "full-again", str(root / "full/checkpoint-4"), kind=stock, how="full")
    assert_same_tensors(again[0], expected)


class InPlace(H5Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        assert os.path.exists(f"{self.args.output_dir}/checkpoint-{self.state.global_step}/index.h5")


def other_trainers(root):
    for name, options in {
        "in-place": {"kind": InPlace},
        **{how: {"how": how} for how in ("ddp", *runs.ADAPTERS)},
    }.items():
        weights = runs.with_transformers(root / name, **options)[0]
        again = runs.with_transformers(root / f"{name}-again", str(root / name / "checkpoint-4"), **options)[0]
        assert_same_tensors(again, weights)
        if dist.get_rank() == 0:
            torch.save(weights, root / f"{name}.pt")


def loading_the_best(root):
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": 1}
    weights, log = runs.with_transformers(root / "best", metric_for_best_model="loss", greater_is_better=True, **best)
    step = max((entry["eval_loss"], entry["step"]) for entry in log if "eval_loss" in entry)[1]
    assert step < runs.STEPS
    assert_same_tensors(weights, h5ckpt.load(root / f"unbroken/checkpoint-{step}")["model"])


def with_stock_accelerate(root):
    with pytest.raises(BaseException, match="pytorch_model_fsdp_0|metadata"):
        runs.with_accelerate(root / "unbroken", True, stock=True)
    runs.with_accelerate(root / "stock", stock=True)
    dist.barrier()
    assert_same_tensors(runs.with_accelerate(root / "stock", True)[0], torch.load(root / "expected.pt"))


def with_stock_lightning(root, run):
    expected, full = torch.load(root / "expected.pt"), {"save_distributed_checkpoint": False}
    with pytest.raises(ValueError, match="does not point to a valid checkpoint"):
        run(root / "refused", root / "killed/step=4.ckpt", stock=True)
    with pytest.raises(h5ckpt.CheckpointError, match="never finished"):
        run(root / "refused", root / "killed/step=6.ckpt")
    run(root / "stock", stock=True, steps=4)
    assert_same_tensors(run(root / "stock", root / "stock/step=4.ckpt")[0], expected)
    run(root / "full", steps=4, **full)
    assert (root / "full/step=4.ckpt").is_file() and h5ckpt.inspect(root / "full/step=4.ckpt").format == "h5ckpt"
    assert_same_tensors(run(root / "full", root / "full/step=4.ckpt", stock=True, **full)[0], expected)
    if run is runs.with_lightning:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("default", ".*saves without")
            run(root / "bypassed", stock=True, plugin=h5ckpt.lightning.H5CheckpointIO())
        assert sum("saves without" in str(notice.message) for notice in caught) == (dist.get_rank() == 0)


def assert_frozen_is_written_once(step, key):
    with_bases = [file for file in step.parent.glob("shared-*.h5") for name in h5ckpt.load(file) if key in name]
    assert len(with_bases) == 2  # one half for each rank
    h5ckpt.verify(step)


def check_transformers(root):
    kill_and_resume(root, "transformers", [1, 2, 3])
    assert_frozen_is_written_once(root / "unbroken/checkpoint-6", "embed_tokens")
    assert cli("convert", root / "unbroken/checkpoint-6", root / "out", "--max-shard-size", "2kB") == 0
    opened = transformers.AutoModelForCausalLM.from_pretrained(root / "out")
    assert_same_tensors(opened.state_dict(), torch.load(root / "expected.pt"))


def check_transformers_beside_stock(root):
    kill_and_resume(root, "transformers", [])
    assert forked(2, with_stock_transformers, root) == [0, 0]


def check_other_trainers(root):
    kill_and_resume(root, "transformers", [])
    assert forked(2, loading_the_best, root) == [0, 0]
    assert forked(2, other_trainers, root) == [0, 0]
    for name in ("lora", "prompt"):
        assert cli("convert", root / name / "checkpoint-6", root / f"{name}-out", "--max-shard-size", "2kB") == 0
        adapted = peft.PeftModel.from_pretrained(runs.language_model(), root / f"{name}-out")
        assert_same_tensors(adapted.state_dict(), torch.load(root / f"{name}.pt"))
    assert cli("convert", root / "encoded-prompt/checkpoint-6", root / "refused", "--max-shard-size", "2kB") == 2
    assert not (root / "refused").exists()
    assert all("lora_" in key for key in h5ckpt.load(root / "lora/checkpoint-6")["model"])


def told_late_of_a_failure(root):
    def fail(index, written, save, control, write):
        control.gather(written)
        raise OSError("the disk is full")

    def set_late(future, error, stock=Future.set_exception):
        time.sleep(0 if dist.get_rank() else 2)
        stock(future, error)

    class Slow(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            time.sleep(0.1)

    WriteIndex.carry_out, Future.set_exception = fail, set_late
    trainer = runs.new_trainer(root, callbacks=[Slow()], logging_steps=1, save_steps=8, max_steps=15)
    with pytest.raises((OSError, h5ckpt.CheckpointError), match="the disk is full"):
        trainer.train()


def check_ranks_raise_together(root):
    assert forked(2, told_late_of_a_failure, root) == [0, 0]


def check_tensor_parallel_transformers(root):
    assert forked(1, lambda: runs.language_model().save_pretrained(root / "base")) == [0]
    kill_and_resume(root, "transformers-tp", [1, 2, 3])


def check_tensor_parallel_accelerate(root):
    kill_and_resume(root, "accelerate-tp", [1, 2, 3])


def check_tensor_parallel_lightning(root):
    kill_and_resume(root, "lightning-tp", [1, 2, 3])


def check_accelerate(root):
    kill_and_resume(root, "accelerate", [1, 2, 3])
    assert forked(2, with_stock_accelerate, root) == [0, 0]
    assert sorted(path.name for path in root.glob("unbroken/checkpoints/c*")) == ["checkpoint_1", "checkpoint_2"]
    assert_frozen_is_written_once(root / "unbroken/checkpoints/checkpoint_2", "frozen")


def check_lightning(root):
    kill_and_resume(root, "lightning", [1, 2, 3])
    assert forked(2, with_stock_lightning, root, runs.with_lightning) == [0, 0]
    assert [path.name for path in root.glob("unbroken/*.ckpt")] == ["step=6.ckpt"]
    assert [path.name for path in root.glob("bypassed/*.ckpt")] == ["step=6.ckpt"]
    assert_frozen_is_written_once(root / "unbroken/step=6.ckpt", "frozen")
    with pytest.warns(UserWarning, match="needs a device mesh"):
        module = h5ckpt.lightning.load_from_checkpoint(runs.Module, root / "unbroken/step=6.ckpt")
    assert module.hparams.rate == 0.5
    assert_same_tensors(module.state_dict(), torch.load(root / "expected.pt"))


ONLY_LAST = {"save_top_k": 0, "save_last": True}


def killed_in_first_save(folder, resume=None):
    runs.die_before_commit(1)
    runs.with_lightning(folder, resume, keeping=ONLY_LAST)


def resumed_from_last(folder, saves):
    log = runs.with_lightning(folder, "last", keeping=ONLY_LAST)[1]
    assert dist.get_rank() or sum("checkpoint_bytes" in entry for entry in log) == saves


def check_lightnings_last(root):
    """A killed job leaves a folder without an index, which is newer than the checkpoint to resume from."""
    assert forked(2, partial(runs.with_lightning, steps=4, keeping=ONLY_LAST), root / "two") == [0, 0]
    assert forked(2, killed_in_first_save, root / "two")[0] == -signal.SIGKILL
    assert sorted(path.name for path in root.glob("two/*.ckpt")) == ["last-v1.ckpt", "last.ckpt"]
    assert forked(2, resumed_from_last, root / "two", 1) == [0, 0]

    full = partial(runs.with_lightning, steps=4, keeping=ONLY_LAST, save_distributed_checkpoint=False)
    assert forked(2, full, root / "full") == [0, 0]
    assert forked(2, killed_in_first_save, root / "full", "last")[0] == -signal.SIGKILL
    assert forked(2, resumed_from_last, root / "full", 1) == [0, 0]
    for run in ("two", "full"):
        assert h5ckpt.load(root / run / "last.ckpt")["global_step"] == runs.STEPS
    assert [path.name for path in root.glob("full/*.ckpt")] == ["last.ckpt"]


def check_fabric(root):
    kill_and_resume(root, "fabric", [1, 2, 3])
    assert forked(2, with_stock_lightning, root, runs.with_fabric) == [0, 0]


def interleaved(root):
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh, whole = dist.init_device_mesh("cpu", (2,)), torch.arange(60.0).view(6, 10)
    sharded = [
        distribute_tensor(whole, mesh, [_StridedShard(dim, split_factor=2)], src_data_rank=None) for dim in (0, 1)
    ]
    h5ckpt.distributed.save(sharded, root / "fused")
    assert all(tensor.equal(whole) for tensor in h5ckpt.load(root / "fused", "cpu"))
    h5ckpt.distributed.load(empty := list(map(torch.zeros_like, reversed(sharded))), root / "fused")
    assert all(got.to_local().equal(want.to_local()) for got, want in zip(empty, reversed(sharded), strict=True))


def check_fused_weights(root):
    assert forked(2, interleaved, root) == [0, 0]


USUAL = [check_transformers, check_accelerate, check_lightning, check_fabric, check_fused_weights]
USUAL += [check_ranks_raise_together]
RARER = [check_transformers_beside_stock, check_other_trainers, check_lightnings_last]
RARER += [check_tensor_parallel_transformers, check_tensor_parallel_accelerate, check_tensor_parallel_lightning]


def check_each(root, checks):
    """A process that has used threads cannot fork safely, so each check gets a fresh fork of this idle one."""
    codes = {}
    for check in checks:
        (folder := root / check.__name__).mkdir()
        child = multiprocessing.get_context("fork").Process(target=check, args=(folder,))
        child.start()
        child.join()
        codes[check.__name__] = child.exitcode
    return codes


@pytest.mark.timeout(900)
@pytest.mark.parametrize("checks", [USUAL, pytest.param(RARER, marks=pytest.mark.slow)], ids=["usual", "rarer"])
def test_killed_runs_resume_on_any_ranks_and_stock_code_is_never_misled(tmp_path, checks):
    codes = in_process(check_each, tmp_path, checks, timeout=840)
    assert codes == dict.fromkeys(codes, 0)
