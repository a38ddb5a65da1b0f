"""Kill saving processes at random moments, and check each time that no checkpoint is lost or wrong."""

import argparse
import datetime
import itertools
import logging
import multiprocessing
import os
import random
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

import h5ckpt

# Each way of saving, and who is killed.
WAYS = {
    **dict.fromkeys(["save", "async_save", "zstd", "direct", "manager", "sharded"], "trainer"),
    **{
        f"{way}, helper, kill {victim}": victim
        for way in ("async_save", "manager")
        for victim in ("trainer", "helper", "both")
    },
    "incremental": "trainer",
    "incremental, sharded": "trainer",
    **dict.fromkeys([f"{way}, local directory" for way in ("manager", "manager, sharded", "incremental")], "trainer"),
    "async_save, helper, over the cap, kill trainer": "trainer",
    **{
        f"{way}, helper, two ranks, kill {victim}": victim
        for way in ("sharded", "sharded, over the cap", "incremental, sharded")
        for victim in ("all trainers", "one whole rank")
    },
}


def state(step: int) -> dict[str, Any]:
    """Every element depends on the step, so a mixture of two saves cannot pass."""
    sizes = (1_000_000, 500_000, 300_000, 1000, 1)
    return {
        "step": step,
        "tensors": [torch.arange(size, dtype=torch.int32) + step for size in sizes],
        "seldom changed": [torch.arange(100_000, dtype=torch.int32) + step // period for period in (3, 7, 10**9)],
    }


def prepare(way: str, place: Path) -> tuple[h5ckpt.Saver, h5ckpt.CheckpointManager | None]:
    torch.set_num_threads(1)
    logging.getLogger("h5ckpt").setLevel(logging.ERROR)
    saver = h5ckpt.Saver(
        writer="direct" if way == "direct" else "auto",
        worker="process" if "helper" in way else "thread",
        io_buffer_bytes=1 << 20,
        max_staging_bytes=1 << 20 if "over the cap" in way else None,
    )
    options = {"keep_last": 2, "saver": saver, "incremental": "incremental" in way, "sharded": "sharded" in way}
    options["local_directory"] = f"{place} (local)" if "local directory" in way else None
    return saver, h5ckpt.CheckpointManager(place, **options) if is_managed(way) else None


def keep_saving_as_rank(way: str, place: Path, first: int, committed: Any, staged: Any, rank: int, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a rank that outlives the other reports that, as do their helpers
    torch.distributed.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), 2, rank)
    saver, manager = prepare(way, place)
    for step in itertools.count(first):
        tree = state(step)
        future = manager.save(step, tree) if manager else h5ckpt.distributed.async_save(tree, place, saver=saver)
        staged[rank] = step
        for tensor in tree["tensors"]:  # training goes on
            tensor.zero_()
        future.add_done_callback(lambda done, step=step: done.exception() or setattr(committed, "value", step))
        if step % 3:  # every third save is still pending when the next begins
            future.exception()


def keep_saving_locally(way: str, place: Path, first: int, committed: Any) -> None:
    """`committed` is the last step that was reported as durable. A file beside the run has the last local one."""
    manager, note = prepare(way, place)[1], Path(f"{place} (last local step)")
    assert manager is not None
    done, loaded = manager.load_latest("cpu") or (0, state(0))
    assert done >= max(first - 1, int((note.exists() and note.read_text()) or 0)), "the resume lost a step"
    torch.testing.assert_close(loaded, state(done), rtol=0, atol=0)
    for step in itertools.count(done + 1):
        manager.save(step, state(step)).result()
        note.write_text(str(step))
        if (durable := max(manager.steps(durable=True), default=0)) >= first:
            committed.value = durable
        time.sleep(0.02)


def keep_saving(way: str, place: Path, first: int, committed: Any) -> None:
    saver, manager = prepare(way, place)
    for step in itertools.count(first):
        try:
            if manager is not None:
                manager.save(step, state(step)).result()
            elif way == "sharded":
                h5ckpt.distributed.async_save(state(step), place).result()
            elif way.startswith("async_save"):
                saver.async_save(state(step), place).result()
            else:
                saver.save(state(step), place, compression="zstd" if way == "zstd" else None)
        except h5ckpt.CheckpointError as error:
            assert "the helper process ended" in str(error) and WAYS[way] != "trainer"
            continue
        committed.value = step


def is_managed(way: str) -> bool:
    return way.startswith(("manager", "incremental"))


def check(way: str, place: Path, committed: int) -> int:
    if is_managed(way):
        manager = h5ckpt.CheckpointManager(place)
        assert not list(place.glob("*.h5ckpt-tmp")), "the manager left a dead writer's file"
        for step in manager.steps():
            torch.testing.assert_close(loaded := manager.load(step, "cpu"), state(step), rtol=0, atol=0)
    else:
        h5ckpt.verify(place)
        loaded = h5ckpt.load(place, "cpu")
    assert loaded["step"] >= committed, f"step {committed} was committed or staged, but {loaded['step']} loads"
    torch.testing.assert_close(loaded, state(loaded["step"]), rtol=0, atol=0)
    return loaded["step"]


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "a process hangs"
        time.sleep(0.001)


def has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(victim: str, trainer: Any, committed: Any, delay: float) -> None:
    """Return once no process of that trainer's is left."""
    helpers = psutil.Process(trainer.pid).children()
    time.sleep(delay)
    for helper in helpers if victim != "trainer" else ():
        helper.kill()
    if victim == "helper":
        before = committed.value
        wait_until(lambda: committed.value > before + 1)  # training goes on, with a new helper
        psutil.Process(trainer.pid).suspend()
        helpers = psutil.Process(trainer.pid).children()
    trainer.kill()
    trainer.join()
    wait_until(lambda: all(map(has_ended, helpers)))


def kill_ranks(victim: str, trainers: list[Any], place: Path, staged: Any, chance: random.Random) -> int:
    """Return the step that must be there now. It is the last that both ranks staged, if their helpers were spared."""
    helpers = [helper for trainer in trainers for helper in psutil.Process(trainer.pid).children()]
    time.sleep(chance.uniform(0, 0.08))
    if chance.random() < 0.5:  # aim at the moment when a save has just been staged
        before = min(staged)
        wait_until(lambda: min(staged) > before)
    due, unlucky = min(staged), chance.randrange(2)
    if victim == "one whole rank":
        due = 0
        helpers[unlucky].kill()
    for trainer in (trainers[unlucky], trainers[1 - unlucky]):
        trainer.kill()
        time.sleep(chance.choice([0, 0.02]))
    for trainer in trainers:
        trainer.join()
    wait_until(lambda: all(map(has_ended, helpers)) or latest_step(place) >= due)
    # Rank 0's helper would wait out the group's timeout for a rank that left no word.
    deadline = time.monotonic() + 0.25
    wait_until(lambda: all(map(has_ended, helpers)) or time.monotonic() > deadline)
    for helper in helpers:
        with suppress(psutil.NoSuchProcess):
            helper.kill()
    wait_until(lambda: all(map(has_ended, helpers)))
    return due


def latest_step(place: Path) -> int:
    with suppress(h5ckpt.CorruptCheckpointError):  # a commit came between the reading of the index and of its files
        if (place / "index.h5").exists():
            return h5ckpt.load(place)["step"]
    return max((int(index.parent.name[5:]) for index in place.glob("step-*/index.h5")), default=0)


def run_and_kill(context: Any, way: str, place: Path, first: int, chance: random.Random) -> tuple[int, int]:
    """Return the last step that was reported as saved, and the least that must be there."""
    committed, staged = context.RawValue("q", 0), context.RawArray("q", 2)
    if "two ranks" not in way:
        work = keep_saving_locally if "local directory" in way else keep_saving
        (trainer := context.Process(target=work, args=(way, place, first, committed))).start()
        wait_until(lambda: committed.value)
        kill(WAYS[way], trainer, committed, chance.uniform(0, 0.08))
        return committed.value, committed.value
    with tempfile.TemporaryDirectory() as rendezvous:
        trainers = [
            context.Process(
                target=keep_saving_as_rank, args=(way, place, first, committed, staged, rank, f"{rendezvous}/store")
            )
            for rank in range(2)
        ]
        for trainer in trainers:
            trainer.start()
        wait_until(lambda: committed.value)
        due = kill_ranks(WAYS[way], trainers, place, staged, chance)
    return committed.value, max(due, committed.value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="take only the ways with this in their name, such as incremental")
    parser.add_argument("--without", help="leave out the ways with this in their name")
    parser.add_argument("--directory", help="on the file system to test; by default the temporary folder")
    options = parser.parse_args()
    warnings.filterwarnings("error", "Skipping step")
    context, chance, tally = multiprocessing.get_context("forkserver"), random.Random(options.seed), Counter[str]()
    context.set_forkserver_preload(["h5ckpt.distributed", "h5ckpt._runs.manager"])
    with tempfile.TemporaryDirectory(dir=options.directory) as folder:
        steps = {way: 0 for way in WAYS if options.only in way and not (options.without and options.without in way)}
        for way in itertools.islice(itertools.cycle(list(steps)), options.kills):
            place = Path(folder, way)
            reported, due = run_and_kill(context, way, place, steps[way] + 1, chance)
            leftovers = list(Path(folder).rglob("*.h5ckpt-tmp"))
            steps[way] = check(way, place, due)
            is_late = steps[way] > reported
            tally["staged on both ranks but not reported, and so owed by the helpers"] += due > reported
            tally[
                "with a file half written"
                if leftovers
                else "after a commit, or while pruning"
                if is_late
                else "elsewhere"
            ] += 1
            for file in filter(os.path.exists, leftovers):
                file.unlink()
    print(
        f"{options.kills} kills, none lost or wrong: "
        + "; ".join(f"{count} {when}" for when, count in (+tally).items())
    )


if __name__ == "__main__":
    main()
