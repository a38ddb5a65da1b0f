"""`CheckpointManager(incremental=True)`."""

import os
import random
import shutil

import h5py
import pytest
import torch
from helpers import assert_same, damage, run_ranks
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import h5ckpt


def state(step):
    frozen = torch.randn(1000, 1000, generator=torch.Generator().manual_seed(0))
    return {"frozen": frozen, "bias": torch.arange(100.0), "adapter": torch.full((10_000,), float(step)), "step": step}


def open_run(folder, **options):
    return h5ckpt.CheckpointManager(folder, incremental=True, fsync=False, **options)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.h5"))


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("worker", ["thread", "process"])
def test_ten_steps_take_little_more_than_one_across_restarts(tmp_path, sharded, worker):
    for steps in (range(5), range(5, 12)):
        with (
            h5ckpt.Saver(worker=worker) as saver,
            open_run(tmp_path, keep_last=10, sharded=sharded, saver=saver) as run,
        ):
            savings = [run.save(step, state(step)) for step in steps]
    assert [saving.result().reused_bytes for saving in savings] == [4_000_400] * 7
    assert size_of(tmp_path) < 1.2 * 4_040_400
    for step in range(2, 12):
        assert_same(run.load(step), state(step))
    with h5py.File(os.path.join(run.path(11), "index.h5") if sharded else run.path(11)) as file:
        assert file["bias"][-1] == 99


def test_shared_data_goes_with_the_last_checkpoint_that_needs_it(tmp_path):
    with open_run(tmp_path, keep_last=1) as run:
        shutil.copy(run.save(1, state(1)).result().file, tmp_path / "best.h5")
        run.save(2, 2).result()
        assert_same(h5ckpt.load(tmp_path / "best.h5"), state(1))
        os.remove(tmp_path / "best.h5")
        run.save(3, 3)
    assert os.listdir(tmp_path) == ["step-3.h5"]


def test_a_first_step_that_is_mostly_out_of_use_is_given_up(tmp_path):
    with open_run(tmp_path, keep_last=1) as run:
        for step in range(4):
            run.save(step, {**state(step), "frozen": torch.full((1000, 1000), float(step))})
    assert size_of(tmp_path) < 4.1e6 and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("worker", ["thread", "process"])
@pytest.mark.parametrize("harm", ["missing", "damaged", "cut short"])
def test_lost_shared_data_is_written_anew_which_mends_earlier_steps(tmp_path, harm, worker, frozen):
    live, args = state(0), {"frozen": h5ckpt.SaveArgs(frozen=frozen)}
    with h5ckpt.Saver(worker=worker) as saver, open_run(tmp_path, saver=saver, args=args) as run:

        def save(step):
            return run.save(step, {**state(step), "frozen": live["frozen"]}).result()

        save(1), save(2)
        shared = max(tmp_path.glob("shared-*"), key=os.path.getsize)
        {
            "missing": os.remove,
            "damaged": lambda at: damage(at, "0-frozen"),
            "cut short": lambda at: os.truncate(at, 9),
        }[harm](shared)
        with pytest.raises(h5ckpt.CorruptCheckpointError, match=shared.name):
            run.load(2, "cpu")
        with pytest.warns(UserWarning, match="is missing or damaged"):
            save(3)
        assert save(4).reused_bytes == 4_000_400
        for step in (1, 2, 3, 4) if harm == "damaged" or frozen else (2, 3, 4):
            assert_same(run.load(step, "cpu"), state(step))


def test_a_run_that_keeps_freezing_more_needs_few_files(tmp_path):
    tensors = [torch.zeros(1000) + number for number in range(40)]
    with open_run(tmp_path, keep_last=1) as run:
        for step in range(40):
            for tensor in tensors[step:]:
                tensor += 100
            run.save(step, tensors)
        assert_same(run.load_latest("cpu")[1], tensors)
    assert len(os.listdir(tmp_path)) <= 17


def save_on_ranks(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    live = {"rows": distribute_tensor(state(0)["frozen"], mesh, [Shard(0)]), "same": state(0)["frozen"] + 1}
    with open_run(folder, keep_last=2, sharded=True, args=h5ckpt.SaveArgs(frozen=True)) as run:
        reused = []
        for step in range(5):
            if step == 3:
                live["rows"].mul_(2)
            reused.append(run.save(step, {**live, "own": h5ckpt.distributed.PerRank(rank)}).result().reused_bytes)
    return reused


def test_two_ranks_with_frozen_shards(tmp_path):
    assert run_ranks(2, save_on_ranks, tmp_path) == [[0, 8e6, 8e6, 4e6, 8e6]] * 2
    frozen = state(0)["frozen"]
    assert_same(h5ckpt.load(tmp_path / "step-4"), {"rows": frozen * 2, "same": frozen + 1, "own": [0, 1]})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(8))
def test_whatever_happens_to_a_run_every_listed_step_is_exact(tmp_path, seed):
    chance, folder, saved = random.Random(seed), tmp_path / "0", {}
    torch.manual_seed(seed)
    live = {f"t{number}": torch.randn(chance.choice([3, 200, 3000])) for number in range(8)}

    def restart():
        args = h5ckpt.SaveArgs(frozen=chance.random() < 0.5, chunk_byte_size=chance.choice([None, 4096]))
        options = {"sharded": chance.random() < 0.3, "compression": chance.choice([None, None, "zstd"]), "args": args}
        return open_run(folder, keep_last=chance.choice([1, 3, None]), **options)

    run = restart()
    for step in range(1, 100):
        action, name = (
            chance.choices(["save", "change", "rename", "delete", "restart", "move"], [8, 6, 1, 2, 1, 1])[0],
            chance.choice(list(live)),
        )
        if action == "save":
            saved[step] = {key: tensor.clone() for key, tensor in live.items()}
            run.save(step, live)
        elif action == "change":
            live[name][chance.randrange(len(live[name]))] += 1
        elif action == "rename":
            live[f"r{step}"] = live.pop(name)
        elif action == "delete" and (steps := run.steps()):
            (shutil.rmtree if os.path.isdir(path := run.path(chance.choice(steps))) else os.remove)(path)
        elif action in ("restart", "move"):
            run.close()
            if action == "move" and folder.exists():
                folder = folder.rename(tmp_path / str(step))
            run = restart()
        for number in run.steps() if step % 5 == 4 else ():
            assert_same(run.load(number, "cpu"), saved[number])
    run.close()
    with open_run(folder, keep_last=1) as run:
        run.save(100, None)
    assert os.listdir(folder) == ["step-100.h5"]
