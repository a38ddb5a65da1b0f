"""The manager: incremental saves, and folders with many steps."""

import functools
import itertools
import os
from contextlib import ExitStack
from pathlib import Path

import h5py
import torch

import h5ckpt
from benchmarks.harness import Bench, remove, warm
from benchmarks.states import Training


def _size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def noting_nans(bench: Bench) -> None:
    """A manager's steps note which tensors are not finite, and other files do not."""
    tensors, steps = Training(bench).tensors(), itertools.count()
    with h5ckpt.Saver() as saver, h5ckpt.CheckpointManager(bench.folder / "run", saver=saver) as manager:
        starts = {
            "manager.save": lambda: manager.save(next(steps), tensors),
            "async_save": lambda: saver.async_save(tensors, bench.folder / "run" / f"plain-{next(steps)}.h5"),
        }

        def clear(_: str) -> None:
            saver.finalize(blocking=True)
            for file in bench.folder.glob("run/[sp]*"):
                remove(file)

        durable = {name: lambda start=start: start().result() for name, start in starts.items()}
        bench.report("Durable save, with and without notes of NaN", bench.time(durable, clear))
        bench.report("Training blocked, with and without notes of NaN", bench.time(starts, clear))


def incremental(bench: Bench) -> None:
    """Each save is timed until it is durable and pruned."""
    tensors, steps = Training(bench).tensors(), itertools.count()
    total = sum(tensor.nbytes for tensor in tensors.values())
    changing: list[str] = []
    for name, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].nbytes):
        changing += [name] * (sum(tensors[other].nbytes for other in changing) + tensor.nbytes <= total / 100)
    for tensor in tensors.values():
        tensor.uniform_()  # so that no two are equal

    def compare(title: str, changed: list[str], settings: dict[str, dict[str, object]]) -> None:
        def change(_: str) -> None:
            for name in changed:
                tensors[name].add_(1)

        def save(manager: h5ckpt.CheckpointManager) -> None:
            manager.save(next(steps), tensors).result()

        with ExitStack() as stack:
            managers = {
                name: stack.enter_context(h5ckpt.CheckpointManager(bench.folder / name, **options))
                for name, options in settings.items()
            }
            for name, manager in [*managers.items()] * 2:
                change(name)
                save(manager)
            bench.report(
                title,
                bench.time({name: functools.partial(save, manager) for name, manager in managers.items()}, change),
            )
            if "incremental" in managers and len(changed) < len(tensors):
                for _ in range(10):
                    change("")
                    save(managers["incremental"])
                _report_sizes_and_loads(bench, managers, sum(tensors[name].nbytes for name in changed))
        bench.clear()

    frozen = {name: h5ckpt.SaveArgs(frozen=name not in changing) for name in tensors}
    plain, shared = {"keep_last": 1}, {"keep_last": 10, "incremental": True}
    settings = {"plain": plain, "incremental": shared, "incremental, frozen": {**shared, "args": frozen}}
    compare("Durable save when 1% of the bytes change", changing, settings)
    compare("Durable save when all change", list(tensors), {"incremental": {**shared, **plain}, "plain": plain})


def _report_sizes_and_loads(bench: Bench, managers: dict[str, h5ckpt.CheckpointManager], changed_bytes: int) -> None:
    files = {name: managers[name].path(managers[name].steps()[-1]) for name in ("incremental", "plain")}
    step_bytes, whole_bytes = map(os.path.getsize, files.values())
    with open(files["incremental"], "rb") as opened:
        index_bytes = min(
            dataset.id.get_offset() or step_bytes
            for dataset in h5py.File(opened).values()
            if isinstance(dataset, h5py.Dataset)
        )
    print(
        f"\nA step writes {step_bytes / changed_bytes:.3f} of the bytes that changed, "
        f"with {index_bytes / 1e3:.0f} kB of index."
    )
    print(f"Ten kept steps take {_size_of(bench.folder / 'incremental') / whole_bytes:.3f} of one full checkpoint.")
    for name in files:
        warm(bench.folder / name)
    bench.report(
        "Eager load of a step, warm",
        bench.time({name: functools.partial(h5ckpt.load, file, "cpu") for name, file in files.items()}),
    )


def long_history(bench: Bench) -> None:
    state, savers = {"w": torch.ones(1000)}, {}
    with ExitStack() as stack:
        for count in (100 if bench.tiny else 10_000, 10):
            folder, steps = bench.folder / str(count), itertools.count(1000 * count + 1)
            first = h5ckpt.CheckpointManager(folder).save(0, state, {"loss": 1.0}).result().file
            for number in range(1, count):
                os.link(first, folder / f"step-{1000 * number}.h5")
            rules = {"keep_last": 2, "keep_every": 1000, "keep_best": ("loss", "min")}
            manager = stack.enter_context(h5ckpt.CheckpointManager(folder, **rules))
            savers[f"{count:,} steps"] = lambda manager=manager, steps=steps: [
                manager.save(next(steps), state, {"loss": 2.0}).result() for _ in range(2 if bench.tiny else 100)
            ]
        bench.report("100 durable saves of a tiny state into a folder of", bench.time(savers))
