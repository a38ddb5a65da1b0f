"""`ls`, `verify`, `copy` and `convert` on runs and their steps."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import MB, assert_same, cli, damage, flip, in_process, linux, peak_growth, run_python, run_ranks, weights

import h5ckpt
from h5ckpt._read.copier import Copier
from h5ckpt._storage import locate_place
from h5ckpt.distributed import PerRank

KINDS = {
    "plain": {},
    "compressed": {"compression": "zstd"},
    "sharded": {"sharded": True},
    "incremental": {"incremental": True},
    "both": {"sharded": True, "incremental": True},
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def state(step):
    model = weights()["model"]
    extra = {"tied": model["small"], "head": torch.full((300, 100), float(step)), "empty": torch.ones(0, 2)}
    optimizer = {"state": {0: torch.randn(500, 500, generator=torch.Generator().manual_seed(step))}, "lr": 0.1}
    return {"model": {**model, **extra}, "optimizer": optimizer, "seen": np.arange(2000) + step, "name": "x" * 9000}


def make_run(folder, kind, steps=(10, 20)):
    with h5ckpt.CheckpointManager(folder, **KINDS[kind]) as manager:
        for step in steps:
            manager.save(step, state(step), metrics={"loss": 1 / step})
    return [Path(folder, f"step-{step}" + ".h5" * ("sharded" not in KINDS[kind])) for step in steps]


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def listed_steps(run, capsys, status=0):
    capsys.readouterr()
    assert cli("ls", run, "--json") == status
    return {row["step"]: row for row in json.loads(capsys.readouterr().out)["steps"]}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bytes_read(monkeypatch):
    counts, preadv = {}, os.preadv

    def counting(fd, *arguments):
        counts.setdefault(os.readlink(f"/proc/self/fd/{fd}"), []).append(count := preadv(fd, *arguments))
        return count

    monkeypatch.setattr(os, "preadv", counting)
    return lambda word: sum(sum(found) for name, found in counts.items() if word in name)


@every_kind
def test_ls_shows_each_step(kind, capsys):
    steps = make_run("run", kind)
    rows = listed_steps("run", capsys)
    assert [(row["step"], row["state"], row["metrics"]) for row in rows.values()] == [
        (10, "whole", {"loss": 0.1}),
        (20, "whole", {"loss": 0.05}),
    ]
    assert rows[20]["own_bytes"] == sum(len(data) for name, data in files_in("run").items() if "step-20" in name)
    assert 2.8e6 < rows[20]["shared_bytes"] < 2.9e6 if "incremental" in KINDS[kind] else rows[20]["shared_bytes"] == 0
    assert cli("ls", "run") == cli("ls", steps[0]) == 0
    assert "whole  loss=0.05" in capsys.readouterr().out


def test_ls_tells_damaged_from_unfinished_and_unreadable(capsys, break_call):
    steps = make_run("run", "sharded", (1, 2, 3, 4, 5))
    (steps[1] / "index.h5").unlink()
    os.truncate(next(steps[2].glob("rank-*")), 100_000)
    next(steps[3].glob("rank-*")).unlink()
    break_call("open", path="step-5")
    states = [row["state"] for row in listed_steps("run", capsys, status=2).values()]
    assert states == ["whole", "unfinished", "damaged", "damaged", "unreadable"]


def test_ls_keeps_the_text_of_a_file_from_the_terminal(capsys):
    with h5ckpt.CheckpointManager("run") as manager:
        manager.save(1, {}, metrics={"a\n\x1b[2J": float("nan")})
    assert listed_steps("run", capsys)[1]["metrics"] == {"a\n\x1b[2J": "nan"}
    assert cli("ls", "run") == 0 and "a\\n\\x1b[2J=nan" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["incremental", "both"])
def test_ls_lists_the_run_a_fixed_number_of_times(kind, capsys, monkeypatch):
    (step,) = make_run("run", kind, [1])
    for number in range(2, 31):
        (shutil.copytree if step.is_dir() else shutil.copy)(step, f"run/step-{number}{step.suffix}")
    listings, real = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(os.path.basename(path)) or real(path))
    assert [row["state"] for row in listed_steps("run", capsys).values()] == ["whole"] * 30
    assert listings.count("run") <= 2


@pytest.mark.parametrize("kind", ["incremental", "both"])
def test_verify_reads_shared_data_once_and_blames_each_step_that_needs_it(kind, capsys, bytes_read):
    steps = make_run("run", kind, (1, 2, 3, 4))
    (shared,), before = Path("run").glob("shared-*"), bytes_read("shared-")
    assert cli("verify", "run") == 0
    assert capsys.readouterr().out.splitlines() == [f"{step}: OK" for step in steps]
    assert 1 < (bytes_read("shared-") - before) / shared.stat().st_size < 1.1
    with h5py.File(shared) as file:
        name = next(name for name in file if "big" in name)
    damage(shared, name)
    assert cli("verify", "run") == 1
    assert capsys.readouterr().out.count("is damaged or was edited:\n") == 4


@pytest.mark.parametrize("victim", [None, "optimizer.h5", "scheduler.pt", "random_states_0.pkl", "training_args.bin"])
def test_verify_of_a_framework_folder_reads_every_checkpoint_in_it(victim, capsys):
    (folder := Path("out/checkpoint-5")).mkdir(parents=True)
    safetensors.torch.save_file(weights()["model"], folder / "model.safetensors")
    h5ckpt.save(weights(), folder / "optimizer.h5")
    for name, value in {"scheduler.pt": {}, "random_states_0.pkl": weights(), "training_args.bin": Path("x")}.items():
        torch.save(value, folder / name)
    for name in ("config.json", "tokenizer.bin", "tf_model.h5"):
        (folder / name).write_text("{}")
    (folder / "trainer_state.json").write_text("{}")
    if victim:
        os.truncate(folder / victim, (folder / victim).stat().st_size // 2)
    assert cli("verify", folder) == cli("verify", "out") == bool(victim)
    assert len(capsys.readouterr().out.split("out/checkpoint-5/")) == 11


@every_kind
def test_a_run_is_copied_byte_for_byte_and_once(kind, capsys):
    make_run("run", kind)
    assert cli("copy", "run", "backup") == 0 and files_in("backup") == files_in("run")
    inodes = {file: file.stat().st_ino for file in Path("backup").rglob("*")}
    assert cli("copy", "run/", "backup/") == 0 and capsys.readouterr().out.count("there already") == 2
    assert inodes == {file: file.stat().st_ino for file in Path("backup").rglob("*")}


@every_kind
@pytest.mark.parametrize("destination", ["fork/", "fork/{}"])
def test_a_step_is_copied_with_what_it_needs(kind, destination):
    step = make_run("run", kind)[1]
    assert cli("copy", str(step) + "/" * step.is_dir(), destination.format(step.name)) == 0
    shutil.rmtree("run")
    assert_same(h5ckpt.CheckpointManager("fork", **KINDS[kind]).load_latest("cpu"), (20, state(20)))


def test_a_shared_file_is_copied_again_only_if_it_is_damaged():
    first, second = make_run("run", "incremental")
    assert cli("copy", first, "fork/") == 0
    (shared,) = Path("fork").glob("shared-*")
    inode = shared.stat().st_ino
    assert cli("copy", second, "fork/") == 0 and shared.stat().st_ino == inode
    for harm in (lambda: flip(shared, 2 * MB), lambda: os.truncate(shared, 50)):
        harm()
        assert cli("copy", second, "fork/") == 0 and files_in("fork") == files_in("run")


def test_another_base_of_the_same_name_is_never_overwritten(capsys):
    for folder, seed in (("ours", 0), ("theirs", 1)):
        h5ckpt.save(weights(seed), f"{folder}/base.h5")
    h5ckpt.save(weights(), "ours/a.h5", base="ours/base.h5")
    before = files_in("theirs")
    assert cli("copy", "ours/a.h5", "theirs", "--force") == cli("copy", "ours/a.h5", "new/base.h5") == 2
    assert files_in("theirs") == before and "other checkpoints may need it" in capsys.readouterr().err


@every_kind
def test_a_different_checkpoint_is_replaced_only_by_force(kind, capsys):
    first, second = make_run("run", kind)
    assert cli("copy", first, f"fork/{first.name}") == 0
    before = files_in("fork")
    assert cli("copy", second, f"fork/{first.name}") == 2 and "--force" in capsys.readouterr().err
    assert files_in("fork") == before
    assert cli("copy", second, f"fork/{first.name}", "--force") == 0 and len(files_in("fork")) == len(before)
    assert_same(h5ckpt.load(f"fork/{first.name}", "cpu"), state(20))


@pytest.mark.parametrize("kind", ["plain", "sharded"])
def test_two_runs_are_not_mixed_unnoticed(kind, capsys):
    make_run("run", kind, (1, 2, 3))
    with h5ckpt.CheckpointManager("other") as manager:
        manager.save(2, "theirs"), manager.save(9, "theirs")
    before = files_in("other")
    assert cli("copy", "run", "other") == 2 and "another run" in capsys.readouterr().err
    assert files_in("other") == before
    if kind == "sharded":
        assert cli("copy", "run", "other", "--force") == 2 and "Remove it first" in capsys.readouterr().err
        os.remove("other/step-2.h5")
    assert cli("copy", "run", "other", "--force") == 0 and "also has step 9" in capsys.readouterr().err
    assert files_in("other") == {**files_in("run"), "step-9.h5": before["step-9.h5"]}


@pytest.mark.parametrize(("saves", "status", "copied"), [(2, 0, [3]), (3, 2, [])])
def test_a_copy_follows_a_run_that_prunes_its_steps_meanwhile(saves, status, copied, intercept):
    later = list(range(2, 2 + saves))

    def after_a_save(*_):
        if later:
            manager.save(later.pop(0), {"w": torch.ones(9)}).result()

    intercept("copy", after_a_save)
    with h5ckpt.CheckpointManager("run", keep_last=1) as manager:
        manager.save(1, {}).result()
        assert cli("copy", "run", "backup") == status
    assert h5ckpt.CheckpointManager("backup").steps() == copied


@pytest.mark.parametrize(("pruned", "status"), [(1, 0), (2, 2)])
def test_verify_passes_only_if_a_step_was_left_to_verify(pruned, status, intercept):
    steps = make_run("run", "plain")

    def after_pruning(place):
        for step in steps[:pruned]:
            step.unlink(missing_ok=True)

    intercept("open_to_verify", after_pruning)
    assert cli("verify", "run") == status


def test_convert_into_a_folder_does_not_advise_force(capsys):
    (step,) = make_run("run", "plain", [1])
    assert cli("convert", step, "run") == 2 and "Name a file in it" in capsys.readouterr().err


def test_files_without_checksums_are_compared_by_their_bytes():
    for seed in (1, 2):
        h5ckpt.save({"w": torch.full((9999,), seed)}, f"{seed}.h5", checksum=False)
    torch.save(weights(), "a.pt")
    assert [cli("copy", *pair) for pair in [("1.h5", "b.h5")] * 2 + [("2.h5", "b.h5"), ("a.pt", "b.pt")]] == [
        0,
        0,
        2,
        0,
    ]
    flip("a.pt", MB)
    assert cli("copy", "a.pt", "c.pt") == 1 and not os.path.exists("c.pt")


@pytest.mark.parametrize("kind", ["plain", "sharded"])
def test_a_damaged_step_is_left_out_and_the_others_are_copied(kind, capsys):
    step = make_run("run", kind)[1]
    flip(next(step.glob("rank-*"), step), 2 * MB)
    assert cli("copy", "run", "backup") == 1 and "run/step-20" in capsys.readouterr().out
    assert files_in("backup") == {name: data for name, data in files_in("run").items() if "step-10" in name}


def test_a_copy_that_is_written_wrongly_never_shows(monkeypatch, capsys):
    h5ckpt.save(weights(), "a.h5")
    h5ckpt.save("old", "b.h5")
    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: real(fd, bytes(data[:-9999]).ljust(len(data), b"x"), at))
    assert cli("copy", "a.h5", "b.h5", "--force") == 2 and "read back wrongly" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["a.h5", "b.h5"] and h5ckpt.load("b.h5") == "old"


def test_a_copy_that_is_stopped_at_any_point_shows_no_step_and_can_be_resumed():
    step = make_run("run", "both")[1]
    for allowed in range(100):
        calls = iter(range(allowed))
        copier = Copier(check=lambda calls=calls: None if next(calls, None) is not None else 1 / 0)
        try:
            copier.copy(locate_place(step), locate_place(f"{allowed}/step-20"))
            break
        except ZeroDivisionError:
            assert h5ckpt.CheckpointManager(str(allowed), sharded=True).steps() == []
            assert cli("copy", step, f"{allowed}/") == 0
            assert files_in(str(allowed)) == {k: v for k, v in files_in("run").items() if "step-10" not in k}
    assert 6 < allowed < 99


def test_a_step_is_not_committed_after_its_shared_file_was_collected():
    step = make_run("run", "both")[1]

    def collect():
        for shared in Path("fork").glob("shared-*") if any(Path("fork").rglob("rank-*")) else ():
            shared.unlink()

    with pytest.raises(h5ckpt.CheckpointError, match="removed or replaced"):
        Copier(check=collect).copy(locate_place(step), locate_place("fork/step-20"))
    assert not os.path.exists("fork/step-20/index.h5")


@pytest.mark.parametrize(
    ("source", "destination", "words"),
    [
        ("nothing", "b", "No such file"),
        ("run", "run/", "itself"),
        ("run", "text", "Name a folder"),
        ("run", "run/step-10", "is one checkpoint"),
        ("run/step-10", "text", "Name a folder"),
        ("run/step-10/index.h5", "b.h5", "Name its folder"),
        ("text", "b", "not an h5ckpt"),
        ("text", os.devnull, "pipe or a device"),
        (".", "b", "neither a run nor"),
    ],
)
def test_copy_refuses_with_a_reason(source, destination, words, capsys):
    make_run("run", "sharded", [10])
    Path("text").write_text("some text")
    before = files_in(".")
    assert cli("copy", source, destination) == 2 and words in capsys.readouterr().err
    assert files_in(".") == before


def memory_of_a_copy(folder):
    os.chdir(folder)
    assert cli("copy", "small.h5", "warm.h5") == 0
    return peak_growth(lambda: cli("copy", "a.h5", "b.h5"))


@linux
def test_a_copy_takes_bounded_memory(tmp_path):
    h5ckpt.save(torch.ones(1).expand(80 * MB), "a.h5", fsync=False)
    h5ckpt.save(1, "small.h5")
    assert in_process(memory_of_a_copy, tmp_path) < 200 * MB < os.path.getsize("b.h5")


def test_the_commands_on_runs_need_no_torch():
    make_run("run", "both")
    run_python("""
        import sys
        sys.modules["torch"] = None
        from h5ckpt._cli.main import main
        assert main(["copy", "run", "backup"]) == main(["ls", "backup"]) == main(["verify", "backup"]) == 0
    """)


@every_kind
def test_dropping_the_optimizer_makes_a_step_smaller_and_keeps_its_form(kind, capsys):
    step = make_run("run", kind)[1]
    before, names = listed_steps("run", capsys), files_in("run").keys()
    assert cli("convert", step, step, "--select", "model", "--select", "seen", "--select", "name", "--force") == 0
    after = listed_steps("run", capsys)
    assert after[20]["own_bytes"] < before[20]["own_bytes"] - 8e5 and len(files_in("run")) == len(names)
    assert all(after[20][key] == before[20][key] for key in ("state", "sharded", "metrics", "shared_bytes"))
    loaded = h5ckpt.load(step, "cpu")
    assert_same(loaded, {key: value for key, value in state(20).items() if key != "optimizer"})
    assert loaded["model"]["tied"].data_ptr() == loaded["model"]["small"].data_ptr()
    assert cli("verify", "run", *step.glob("rank-*")) == 0
    with h5py.File(step / "index.h5" if step.is_dir() else step) as file:
        assert np.array_equal(file["model/big"], state(20)["model"]["big"])


def state_of_rank(rank, seed):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.manual_seed(seed)
    mesh = init_device_mesh("cpu", (2,))
    split = {name: distribute_tensor(torch.randn(301, 50), mesh, [Shard(0)]) for name in ("model", "optimizer")}
    torch.manual_seed(seed + rank)
    return {**split, "own": PerRank({"rank": rank + seed, "seen": torch.randn(999)}), "rng": h5ckpt.RNGState()}


def take_steps_out_and_resume(rank, folder):
    os.chdir(folder)
    saved = state_of_rank(rank, 1)
    with h5ckpt.CheckpointManager("run", sharded=True, incremental=True) as manager:
        manager.save(1, saved)
        manager.save(2, saved)
    drawn = torch.rand(3)
    if rank == 0:
        assert cli("copy", "run/step-2", "copied/") == cli("convert", "run/step-2", "converted/step-2.h5") == 0
        kept = [word for key in ("model", "own", "rng") for word in ("--select", key)]
        assert cli("convert", "run/step-2", "run/step-2", *kept, "--force") == 0
    torch.distributed.barrier()
    for run in ("copied", "converted", "run"):
        fresh = {key: value for key, value in state_of_rank(rank, 7).items() if (run, key) != ("run", "optimizer")}
        with h5ckpt.CheckpointManager(run, sharded=True) as manager:
            assert manager.load_latest(into=fresh)[0] == 2
        assert_same(
            [fresh["model"].to_local(), fresh["own"].value, torch.rand(3)],
            [saved["model"].to_local(), saved["own"].value, drawn],
        )


def test_a_step_that_was_copied_converted_or_thinned_resumes_on_each_rank(tmp_path):
    run_ranks(2, take_steps_out_and_resume, tmp_path)
