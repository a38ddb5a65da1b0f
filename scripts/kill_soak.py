"""Kill saving processes at random moments, and check each time that no checkpoint is lost or wrong."""

import argparse
import itertools
import multiprocessing
import os
import random
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import h5ckpt

WAYS = ("save", "async_save", "zstd", "direct", "manager", "sharded")


def state(step: int) -> dict[str, Any]:
    """Every element depends on the step, so a mixture of two saves cannot pass."""
    sizes = (1_500_000, 300_000, 1000, 1)
    return {"step": step, "tensors": [torch.arange(size, dtype=torch.int32) + step for size in sizes]}


def keep_saving(way: str, place: Path, first: int, committed: Any) -> None:
    torch.set_num_threads(1)
    saver = h5ckpt.Saver(writer="direct" if way == "direct" else "auto", io_buffer_bytes=1 << 20)
    manager = h5ckpt.CheckpointManager(place, keep_last=2) if way == "manager" else None
    for step in itertools.count(first):
        if manager is not None:
            manager.save(step, state(step)).result()
        elif way == "sharded":
            h5ckpt.distributed.async_save(state(step), place).result()
        elif way == "async_save":
            saver.async_save(state(step), place).result()
        else:
            saver.save(state(step), place, compression="zstd" if way == "zstd" else None)
        committed.value = step


def check(way: str, place: Path, committed: int) -> int:
    if way == "manager":
        _, loaded = h5ckpt.CheckpointManager(place).load_latest("cpu")
        assert not list(place.glob(".*")), "the manager left a dead writer's file"
    else:
        h5ckpt.verify(place)
        loaded = h5ckpt.load(place, "cpu")
    assert loaded["step"] in (committed, committed + 1), f"step {committed} was committed, but {loaded['step']} loads"
    torch.testing.assert_close(loaded, state(loaded["step"]), rtol=0, atol=0)
    return loaded["step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", help="on the file system to test; by default the temporary folder")
    options = parser.parse_args()
    warnings.filterwarnings("error", "Skipping step")
    context, chance, tally = multiprocessing.get_context("forkserver"), random.Random(options.seed), Counter[str]()
    context.set_forkserver_preload(["h5ckpt.distributed", "h5ckpt._load.api"])
    with tempfile.TemporaryDirectory(dir=options.directory) as folder:
        steps = dict.fromkeys(WAYS, 0)
        for way in itertools.islice(itertools.cycle(WAYS), options.kills):
            place, committed = Path(folder, way), context.RawValue("q", 0)
            writer = context.Process(target=keep_saving, args=(way, place, steps[way] + 1, committed))
            writer.start()
            while not committed.value:
                assert writer.is_alive()
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.08))
            writer.kill()
            writer.join()
            leftovers = list(Path(folder).rglob(f"*-{writer.pid}-*.h5ckpt-tmp"))
            steps[way] = check(way, place, committed.value)
            after_rename = steps[way] > committed.value
            tally[
                "with a file half written" if leftovers else "just after a commit" if after_rename else "elsewhere"
            ] += 1
            for file in filter(os.path.exists, leftovers):
                file.unlink()
    print(
        f"{options.kills} kills, none lost or wrong: " + ", ".join(f"{count} {when}" for when, count in tally.items())
    )


if __name__ == "__main__":
    main()
