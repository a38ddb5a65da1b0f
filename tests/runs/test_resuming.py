"""Resuming through the manager."""

import contextlib
import itertools
import os
import warnings

import pytest
import torch
from helpers import assert_same, complains, damage, linux, processes, wait_until, weights
from torch import nn

import h5ckpt


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))


@pytest.mark.filterwarnings("ignore::h5ckpt.PickleWarning")
def test_a_manager_never_resumes_with_weights_that_were_not_saved(tmp_path):
    saved, target = network(0), network(1)
    with h5ckpt.CheckpointManager(tmp_path, keep_last=1) as manager:
        manager.save(1, {"model": saved})
        with contextlib.suppress(h5ckpt.CheckpointError, TypeError):
            manager.save(2, {"model": saved.named_parameters()}).result()
        try:
            manager.load_latest(into={"model": target})
        except h5ckpt.CheckpointError:
            return
    assert torch.equal(target[0].weight, saved[0].weight)


def test_the_best_step_is_not_silently_pruned_after_its_optimizer_is_stripped(tmp_path):
    """Saving a loaded tree over its own file drops the metadata, which holds the manager's metrics."""
    options = {"keep_last": 1, "keep_best": ("loss", "min")}
    state = {"weight": torch.ones(3), "optimizer": {"moment": torch.ones(3)}}
    with h5ckpt.CheckpointManager(tmp_path, **options) as manager:
        manager.save(1, state, metrics={"loss": 0.1})
        manager.save(2, state, metrics={"loss": 0.8})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tree = h5ckpt.load(tmp_path / "step-1.h5")
        del tree["optimizer"]
        h5ckpt.save(tree, tmp_path / "step-1.h5")
        with h5ckpt.CheckpointManager(tmp_path, **options) as manager:
            manager.save(3, state, metrics={"loss": 0.9})
            steps = manager.steps()
    assert 1 in steps or any("metadata" in str(w.message) or "metric" in str(w.message) for w in caught)


class Unknown:
    pass


def test_a_manager_warns_once_about_one_pickled_value(tmp_path):
    with warnings.catch_warnings(record=True) as caught, h5ckpt.CheckpointManager(tmp_path) as manager:
        warnings.simplefilter("default")
        for step in range(5):
            manager.save(step, {"config": Unknown})
    assert sum(issubclass(w.category, h5ckpt.PickleWarning) for w in caught) == 1


def test_manager_does_not_silently_resume_an_older_run_with_a_higher_step(tmp_path):
    with h5ckpt.CheckpointManager(tmp_path) as manager:
        manager.save(1000, {"run": "old"})
    resumed = []

    def new_run_then_restart():
        with h5ckpt.CheckpointManager(tmp_path, keep_last=2) as manager:
            for step in (1, 2, 3):
                manager.save(step, {"run": "new"}).result()
        with h5ckpt.CheckpointManager(tmp_path, keep_last=2) as manager:
            resumed.append(manager.load_latest())

    assert complains(new_run_then_restart, "1,?000") or resumed == [(3, {"run": "new"})]


def test_load_latest_does_not_find_a_run_empty_while_it_is_pruned(tmp_path, monkeypatch):
    with h5ckpt.CheckpointManager(tmp_path, keep_last=1) as trainer, h5ckpt.CheckpointManager(tmp_path) as reader:
        trainer.save(1, {"w": torch.ones(3)}).result()
        scandir = os.scandir

        def list_then_advance(path):
            monkeypatch.undo()
            entries = list(scandir(path))
            trainer.save(2, {"w": torch.ones(3)}).result()
            return contextlib.nullcontext(entries)

        monkeypatch.setattr(os, "scandir", list_then_advance)
        assert reader.load_latest("cpu") is not None


def test_load_latest_moves_on_when_its_step_is_pruned(tmp_path, monkeypatch):
    with h5ckpt.CheckpointManager(tmp_path, keep_last=1) as trainer, h5ckpt.CheckpointManager(tmp_path) as reader:
        trainer.save(1, {"step": 1}).result()
        real_open = os.open

        def open_then_advance(path, *args, **kwargs):
            fd = real_open(path, *args, **kwargs)
            if str(path).endswith("step-1.h5"):
                monkeypatch.undo()
                trainer.save(2, {"step": 2}).result()
            return fd

        monkeypatch.setattr(os, "open", open_then_advance)
        step, loaded = reader.load_latest("cpu")
        assert loaded == {"step": step}


def test_best_step_metrics_and_path(tmp_path):
    with h5ckpt.CheckpointManager(tmp_path, keep_last=1, keep_best=("loss", "min", 2)) as manager:
        assert manager.best_step() is None
        for step, loss in enumerate([3.0, 1.0, 2.0, float("nan")]):
            manager.save(step, step, {"loss": loss})
        assert (manager.best_step(), manager.metrics(2)) == (1, {"loss": 2.0})
        assert h5ckpt.load(manager.path(3)) == 3
        with pytest.raises(FileNotFoundError, match="No step 0"):
            manager.path(0)
    with pytest.raises(RuntimeError, match="keep_best"):
        h5ckpt.CheckpointManager(tmp_path).best_step()


@linux
@pytest.mark.parametrize("options", [{"into": weights()}, {"map_location": "cpu"}], ids=["into", "eager"])
def test_load_latest_reads_each_byte_once(tmp_path, options, watch_reads):
    manager = h5ckpt.CheckpointManager(tmp_path)
    nbytes = manager.save(1, weights(1)).result().nbytes
    counts = watch_reads()
    assert_same(manager.load_latest(**options), (1, weights(1)))
    assert sum(counts) < 1.05 * nbytes


def test_values_of_a_damaged_step_never_stay_behind_unnoticed(tmp_path):
    manager = h5ckpt.CheckpointManager(tmp_path)
    manager.save(1, {"a": torch.ones(9)})
    damage(manager.save(2, {"a": torch.ones(9), "b": torch.ones(9)}).result().file, "b")
    with pytest.warns(UserWarning), pytest.raises(h5ckpt.CorruptCheckpointError, match="'b' of the target may hold"):
        manager.load_latest(into={"a": torch.zeros(9), "b": torch.zeros(9)}, strict=False)


def test_a_target_that_does_not_fit_is_not_taken_for_damage(tmp_path):
    manager = h5ckpt.CheckpointManager(tmp_path)
    manager.save(1, {"w": torch.ones(2)})
    manager.save(2, {"w": torch.ones(3)})
    with pytest.raises(h5ckpt.CheckpointError, match="step-2.h5 does not fit"):
        manager.load_latest(into={"w": torch.zeros(2)})
    with pytest.warns(UserWarning) as caught:
        manager.load_latest(into={"v": torch.zeros(3)}, strict=False)
    assert "nothing was loaded" in str(caught[0].message)
    assert manager.load_latest(into={"v": torch.zeros(3)}, rename={"w": "v"})[1]["v"].sum() == 3


def keep_pruning(folder, options, stop):
    with h5ckpt.CheckpointManager(folder, keep_last=1, fsync=False, **options) as manager:
        for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(1)):
            manager.save(step, {"step": torch.full((5000,), step), "frozen": torch.full((5000,), step // 4)}).result()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"sharded": True}, {"incremental": True}], ids=str)
def test_an_evaluator_loads_while_a_trainer_prunes(tmp_path, options):
    evaluator, stop = h5ckpt.CheckpointManager(tmp_path), processes.Event()
    trainer = processes.Process(target=keep_pruning, args=(tmp_path, options, stop))
    trainer.start()
    try:
        wait_until(evaluator.steps)
        seen = set()
        for arguments in itertools.islice(itertools.cycle([{}, {"map_location": "cpu"}]), 150):
            step, state = evaluator.load_latest(**arguments)
            assert state["step"].eq(step).all() and state["frozen"].eq(step // 4).all()
            seen.add(step)
        assert len(seen) > 3
    finally:
        stop.set()
        trainer.join()


def test_a_save_neither_lists_nor_opens_a_long_run(tmp_path, monkeypatch):
    with h5ckpt.CheckpointManager(tmp_path, fsync=False) as manager:
        first = manager.save(0, 1, {"loss": 1.0}).result().file
    for step in range(100, 100_000, 100):
        os.link(first, tmp_path / f"step-{step}.h5")
    with h5ckpt.CheckpointManager(tmp_path, keep_last=1, keep_every=100, keep_best=("loss", "min")) as manager:
        for step in (100_001, 100_002):
            manager.save(step, 1, {"loss": 2.0}).result()
        calls = []
        for name in ("scandir", "listdir", "preadv"):
            real = getattr(os, name)
            monkeypatch.setattr(os, name, lambda *args, real=real: calls.append(1) or real(*args))
        for step in range(100_003, 100_008):
            manager.save(step, 1, {"loss": 2.0}).result()
        assert not calls and manager.steps()[-3:] == [99_900, 100_001, 100_007]
