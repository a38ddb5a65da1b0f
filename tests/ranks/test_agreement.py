"""Ranks that hold different values, or have seen different failures."""

import concurrent.futures
import contextlib
import dataclasses
import time

import pytest
import torch
import torch.distributed as dist
from helpers import run_ranks

import h5ckpt


def save_after_a_failure_that_one_rank_collected(rank, folder):
    state = {"w": torch.ones(100)}
    (folder / "file").touch()
    failed = h5ckpt.distributed.async_save(state, folder / "file" / "c")
    concurrent.futures.wait([failed])
    if rank == 0:
        assert failed.exception() is not None
    # The next save may report the old failure in place of saving.
    with contextlib.suppress(OSError, h5ckpt.CheckpointError):
        h5ckpt.distributed.async_save(state, folder / "next").result()
    for name in ("later", "last"):
        h5ckpt.distributed.async_save(state, folder / name).result()
        assert torch.equal(h5ckpt.load(folder / name)["w"], state["w"])


def test_ranks_stay_in_step_after_a_failure_that_only_one_collected(tmp_path):
    run_ranks(2, save_after_a_failure_that_one_rank_collected, tmp_path)


def save_from_a_thread_while_the_loop_agrees(rank, folder):
    saver, state = h5ckpt.Saver(), {"w": torch.ones(3)}
    manager = h5ckpt.CheckpointManager(folder, sharded=True, handle_preemption=True, saver=saver)
    agreements = manager.should_stop, lambda: saver.finalize(group=dist.group.WORLD)

    def save(step):
        time.sleep(0.2 * rank)  # so that the two ranks come to the two calls in opposite orders
        manager.save(step, state).result()

    with saver, manager, concurrent.futures.ThreadPoolExecutor(1) as pool:
        for step, agree in enumerate(agreements):
            saving = pool.submit(save, step)
            time.sleep(0.2 * (1 - rank))
            agree()
            saving.result()
        assert manager.steps() == [0, 1]


def test_a_thread_can_save_while_the_loop_agrees_on_something_else(tmp_path):
    run_ranks(2, save_from_a_thread_while_the_loop_agrees, tmp_path, timeout=20)


def save_after_the_other_rank_has_left(rank, folder):
    with h5ckpt.Saver() as saver:
        h5ckpt.distributed.save({}, folder / "first", saver=saver)
        if rank == 0:
            with pytest.raises(h5ckpt.CheckpointError, match=r"second was not saved.*a rank died"):
                h5ckpt.distributed.save({}, folder / "second", saver=saver)


def test_a_rank_that_is_lost_before_the_call_gives_an_error_that_names_the_folder(tmp_path):
    run_ranks(2, save_after_the_other_rank_has_left, tmp_path, timeout=20)


@dataclasses.dataclass
class TrainState:
    member: object
    step: int


def round_trip_a_dataclass(rank, folder, kind):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    def build(number):
        if kind == "per_rank":
            return TrainState(h5ckpt.distributed.PerRank(number + rank), number)
        local = torch.full((3,), float(number + rank))
        return TrainState(DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)]), number)

    h5ckpt.distributed.save({"train": build(10)}, folder / "c")
    target = {"train": build(0)}
    h5ckpt.distributed.load(target, folder / "c")
    member = target["train"].member
    assert target["train"].step == 10
    assert member.value == 10 + rank if kind == "per_rank" else member.to_local().tolist() == [10 + rank] * 3


@pytest.mark.parametrize("kind", ["dtensor", "per_rank"])
def test_state_that_differs_by_rank_round_trips_inside_a_dataclass(tmp_path, kind):
    run_ranks(2, round_trip_a_dataclass, tmp_path, kind)


def agree_beside_the_programs_collectives(rank, folder):
    """The program's group may be NCCL, which would synchronize the GPU. Each collective on it advances this count."""
    count = dist.group.WORLD._get_sequence_number_for_group
    before, state = count(), {"w": torch.ones(3)}
    with h5ckpt.CheckpointManager(folder, sharded=True, handle_preemption=True) as manager:
        manager.save(1, state)
        assert not manager.should_stop() and manager.load_latest(into=state)[0] == 1
    h5ckpt.distributed.load(state, folder / "step-1")
    assert h5ckpt.Saver().finalize(group=dist.group.WORLD) == []
    dist.barrier()
    assert count() == before + 1


def test_agreeing_never_uses_the_programs_own_group(tmp_path):
    run_ranks(2, agree_beside_the_programs_collectives, tmp_path)
