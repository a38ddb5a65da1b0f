"""Whatever a process does to a file waits for its pending save, so `async_save` is safe where `torch.save` stood."""

import contextlib
import errno
import glob
import importlib
import io
import json
import os
import random
import shutil
import signal
import subprocess
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import TimedRotatingFileHandler
from pathlib import Path

import fsspec
import h5py
import pytest
import safetensors.torch
import torch
from helpers import assert_same, in_process, linux, names_now, processes, run_python, run_ranks
from safetensors import safe_open

import h5ckpt
from h5ckpt._storage import temporaries

NAMES = ["a.pt", "b.pt", "run/step-1.pt", "run/step-2.pt", "run/last.ckpt"]


def state(value):
    return {"w": torch.full((3000,), float(value)), "value": value}


def value_in(file):
    return torch.load(file)["value"]


def listed(names):
    return sorted(map(str, names))


def shell(command):
    return subprocess.run(command, shell=True, capture_output=True).returncode


def by_descriptor(name):
    folder = os.open(os.path.dirname(name) or ".", os.O_RDONLY)
    try:
        with open(os.open(os.path.basename(name), os.O_RDONLY, dir_fd=folder), "rb") as file:
            return value_in(file)
    finally:
        os.close(folder)


def on_another_thread(name):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(value_in, name).result()


def through_a_link(name):
    os.symlink(os.path.abspath(name), "link")
    try:
        return value_in("link")
    finally:
        os.remove("link")


def through_a_hard_link(name):
    os.link(name, "hard")
    try:
        return value_in("hard")
    finally:
        os.remove("hard")


def from_inside(name):
    with contextlib.chdir("run") if hasattr(contextlib, "chdir") else contextlib.nullcontext():
        return value_in(os.path.join(os.pardir, name) if hasattr(contextlib, "chdir") else name)


def through_an_archive():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        archive.add("run")
    with tarfile.open(fileobj=io.BytesIO(packed.getvalue())) as archive:
        return {member.name: value_in(archive.extractfile(member)) for member in archive if member.isfile()}


def write_with_h5py(name):
    with h5py.File(name, "w") as file:
        file["x"] = 1


def replace_folder(use):
    shutil.rmtree("copy", ignore_errors=True)
    use("run", "copy")
    os.makedirs("run", exist_ok=True)


# Each takes two names and a number. What it returns, or the kind of its error, must be as after `torch.save`.
OPERATIONS = [
    lambda a, b, n: value_in(a),
    lambda a, b, n: torch.load(Path(a).absolute(), mmap=True)["value"],
    lambda a, b, n: h5ckpt.load(a, "cpu")["value"],
    lambda a, b, n: value_in(io.BytesIO(Path(a).read_bytes())),
    lambda a, b, n: value_in(f"alias/../alias/{os.path.basename(a)}"),
    lambda a, b, n: on_another_thread(a),
    lambda a, b, n: by_descriptor(a),
    lambda a, b, n: through_a_link(a),
    lambda a, b, n: through_a_hard_link(a),
    lambda a, b, n: from_inside(a),
    lambda a, b, n: through_an_archive(),
    lambda a, b, n: (os.path.exists(a), Path(b).is_file(), os.access(a, os.R_OK), os.path.lexists(b)),
    lambda a, b, n: os.path.getsize(a) > 5000,
    lambda a, b, n: (listed(os.listdir()), listed(os.listdir("run"))),
    lambda a, b, n: listed(entry.name for entry in os.scandir(b"run")),
    lambda a, b, n: listed(glob.glob("**/*.pt", recursive=True)),
    lambda a, b, n: listed(Path("run").glob("step-*")),
    lambda a, b, n: [(folder, listed(files)) for folder, _, files in sorted(os.walk("."))],
    lambda a, b, n: os.replace(a, b),
    lambda a, b, n: Path(a).rename(b).name,
    lambda a, b, n: os.remove(a),
    lambda a, b, n: Path(a).unlink(missing_ok=True),
    lambda a, b, n: os.chmod(a, 0o600),
    lambda a, b, n: os.truncate(a, 9),
    lambda a, b, n: shutil.copyfile(a, b),
    lambda a, b, n: shutil.copy2(a, b),
    lambda a, b, n: shutil.move(a, b),
    lambda a, b, n: replace_folder(shutil.copytree),
    lambda a, b, n: replace_folder(os.rename),
    lambda a, b, n: (shutil.rmtree("run"), os.mkdir("run")),
    lambda a, b, n: (os.rmdir("run"), os.mkdir("run")),
    lambda a, b, n: Path(a).write_bytes(b"text"),
    lambda a, b, n: torch.save(state(-n), a),
    lambda a, b, n: safetensors.torch.save_file({"w": torch.ones(2)}, a),
    lambda a, b, n: write_with_h5py(a),
    lambda a, b, n: shell(f"cp {a} {b}"),
    lambda a, b, n: shell("cp run/*.pt ."),
    lambda a, b, n: subprocess.check_output(["ls", "-A", "run"]),
    lambda a, b, n: subprocess.check_output(["ls", "-A"], cwd="run"),
    lambda a, b, n: os.system(f"test -f '{a}'"),
]


def outcome_of(operation, *arguments):
    try:
        return operation(*arguments)
    except OSError as error:
        return type(error).__name__
    except Exception:
        return "unreadable"


def play(seed, save, folder):
    chance, outcomes = random.Random(seed), []
    os.makedirs(folder / "run")
    os.chdir(folder)
    os.symlink("run", "alias")
    for number in range(len(OPERATIONS)):
        for _ in range(chance.choice([1, 1, 2])):
            save(state(number), name := chance.choice(NAMES))
        names = (
            chance.sample([name, chance.choice(NAMES)], 2) if chance.random() < 0.3 else [name, chance.choice(NAMES)]
        )
        outcomes.append((place := (number + seed) % len(OPERATIONS), outcome_of(OPERATIONS[place], *names, number)))
    files = sorted(Path().rglob("*"))
    return outcomes + [(file, file.stat().st_mode & 0o777, outcome_of(value_in, file)) for file in files]


@pytest.fixture
def slow_sync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: time.sleep(0.005))


@linux
@pytest.mark.parametrize("seed", range(8))
def test_any_script_ends_as_it_does_with_torch_save(tmp_path, monkeypatch, slow_sync, seed):
    monkeypatch.chdir(tmp_path)
    with h5ckpt.Saver(worker="thread") as saver:
        ours, stock = play(seed, saver.async_save, tmp_path / "ours"), play(seed, torch.save, tmp_path / "stock")
    assert ours == stock


@pytest.mark.parametrize("name", ["a.h5", "a.safetensors"])
def test_libraries_that_open_files_natively_wait(tmp_path, slow_sync, name):
    readers = [lambda: h5py.File(file)["w"][0]]
    if name == "a.safetensors":
        readers = [
            lambda: safe_open(file, "pt").get_tensor("w")[0],
            lambda: safetensors.torch.load_file(file)["w"][0],
            lambda: torch.from_file(str(file), size=os.path.getsize(file) // 4)[-1],
        ]
    for value, read in enumerate(readers * 2):
        h5ckpt.async_save({"w": torch.full((3000,), float(value))}, file := tmp_path / name)
        assert read() == value


@linux
def test_rarer_calls_wait_for_a_first_save(tmp_path, slow_sync):
    uses = [
        lambda file: os.statvfs(file).f_bsize,
        lambda file: os.listxattr(file) is not None,
        lambda file: torch.UntypedStorage.from_file(file, False, 2).tolist() == list(b"PK"),
        lambda file: torch._C.PyTorchFileReader(file).has_record("data.pkl"),
    ]
    for number, use in enumerate(uses * 2):
        h5ckpt.async_save(state(1), file := str(tmp_path / f"{number}.pt"))
        assert use(file)
    assert value_in(file) == 1


def test_the_programs_own_fsspec_client_waits(monkeypatch):
    kind = type(fsspec.filesystem("memory"))
    put = kind.put_file
    monkeypatch.setattr(kind, "put_file", lambda *args, **more: time.sleep(0.1) or put(*args, **more))
    for value in range(2):
        h5ckpt.async_save(state(value), "memory://waiting/a.pt")
        with fsspec.open("memory://waiting/a.pt") as file:
            assert value_in(file) == value


@pytest.fixture
def full_disk(break_call):
    return lambda: break_call("pwrite", errno.ENOSPC, when=lambda *_: time.sleep(0.02) or True)


USES = {
    "torch.load": lambda: torch.load("run/step-2/a.pt"),
    "load": lambda: h5ckpt.load("run/step-2/a.pt"),
    "exists": lambda: os.path.exists("run/step-2/a.pt"),
    "rename": lambda: os.replace("run/step-2/a.pt", "run/step-1/a.pt"),
    "removing an older file": lambda: os.remove("run/step-2/older.ckpt"),
    "removing an older folder": lambda: shutil.rmtree("run/step-1", ignore_errors=True),
    "removing in a shell": lambda: shell("rm -r run/step-1"),
}


@pytest.mark.parametrize("is_over", [False, True], ids=["running", "over"])
@pytest.mark.parametrize("use", USES)
def test_whoever_waits_for_a_failed_save_gets_its_error_once(tmp_path, monkeypatch, full_disk, use, is_over):
    monkeypatch.chdir(tmp_path)
    for name in (names := ["run/step-1/a.pt", "run/step-2/a.pt", "run/step-2/older.ckpt"]):
        h5ckpt.save(state(1), name)
    full_disk()
    with h5ckpt.Saver() as saver:
        saving, done = saver.async_save(state(2), "run/step-2/a.pt"), threading.Event()
        saving.add_done_callback(lambda _: done.set())
        assert not is_over or done.wait(30)
        with pytest.raises(h5ckpt.CheckpointError, match="step-2/a.pt, which failed.*No space left"):
            USES[use]()
    assert list(map(value_in, names)) == [1, 1, 1] and not list(tmp_path.rglob(".*"))


def test_other_files_and_imports_never_wait_and_the_wrappers_come_off(tmp_path, monkeypatch, slow_disk):
    tensorboard, stock = pytest.importorskip("tensorboardX"), (os.stat, os.open, safe_open, torch.from_file)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "beside_the_checkpoint.py").write_text("value = 5")
    saving = h5ckpt.async_save(state(1), tmp_path / "last.pt")
    with tensorboard.SummaryWriter(tmp_path) as writer, open(tmp_path / "train.log", "a") as log:
        writer.add_scalar("loss", 1.0, 1)
        print("step 1", file=log)
    os.makedirs(tmp_path / "samples" / "1", exist_ok=True)
    (tmp_path / "metrics.tmp").write_text(json.dumps({}))
    os.replace(tmp_path / "metrics.tmp", tmp_path / "metrics.json")
    os.remove(tmp_path / "train.log")
    shutil.rmtree(tmp_path / "samples")
    torch.save([], tmp_path / "scheduler.pt")
    assert importlib.import_module("beside_the_checkpoint").value == 5 and shell("true") == 0
    assert tmp_path.is_dir() and tmp_path.name in os.listdir(tmp_path.parent) and os.stat in os.supports_dir_fd
    assert not saving.done()
    slow_disk.release()
    saving.result()
    assert (os.stat, os.open, safe_open, torch.from_file) == stock


def test_a_side_file_in_an_existing_folder_does_not_wait(tmp_path, slow_disk):
    saving = h5ckpt.distributed.async_save(state(1), tmp_path)
    (tmp_path / "config.json").write_text("{}")
    assert not saving.done()
    slow_disk.release_soon()
    assert "index.h5" in os.listdir(tmp_path)


def test_a_temporary_folder_goes_with_its_checkpoint(tmp_path, slow_sync):
    with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
        saving = h5ckpt.async_save(state(1), os.path.join(folder, "model.pt"))
    assert saving.done() and not os.listdir(tmp_path)


def test_a_file_object_is_written_in_the_call(slow_sync):
    with h5ckpt.Saver() as saver:
        saving = saver.async_save(state(2), buffer := io.BytesIO())
        assert saving.done() and saver.finalize() == [saving.result()]
    assert_same(h5ckpt.load(io.BytesIO(buffer.getvalue())), state(2))


def test_a_signal_handler_and_a_callback_wait_too(tmp_path, slow_disk):
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(value_in(tmp_path / "a.pt")))
    try:
        with h5ckpt.Saver() as saver:
            saver.async_save(state(1), tmp_path / "a.pt").add_done_callback(
                lambda _: seen.append(value_in(tmp_path / "b.pt"))
            )
            saver.async_save(state(2), tmp_path / "b.pt")
            slow_disk.release_soon()
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert sorted(seen) == [1, 2]


@pytest.mark.parametrize("where", [None, "cache", "mmap"])
@pytest.mark.parametrize("by_name", [True, False])
def test_torch_save_over_the_file_of_lazy_tensors_leaves_both_whole(tmp_path, where, by_name):
    h5ckpt.save(state(1), file := tmp_path / "run.pt")
    file.chmod(0o600)
    loaded = {**h5ckpt.load(file, where), "value": 2}
    with contextlib.nullcontext(file) if by_name else open(file, "wb") as destination:
        torch.save(loaded, destination)
    for found in (loaded, torch.load(file)):
        assert_same(found, {**state(1), "value": 2})
    assert file.stat().st_mode & 0o777 == 0o600 and os.listdir(tmp_path) == ["run.pt"]


def fail_to_save(folder):
    os.pwrite = lambda *_: os.close(-1)
    h5ckpt.async_save(state(1), os.path.join(folder, "a.pt"))


@pytest.mark.parametrize(("ending", "status"), [("", 1), ("sys.exit(0)", 1), ("saving.exception()", 0)])
def test_a_failure_that_nobody_saw_makes_the_exit_status_1(tmp_path, ending, status):
    code = f"""
        import atexit, os, sys
        atexit.register(print, "the other handlers ran")
        import h5ckpt
        os.pwrite = lambda *_: os.close(-1)
        saving = h5ckpt.async_save(1, sys.argv[1])
        {ending}
    """
    done = run_python(code, tmp_path / "a.pt", check=False)
    assert (done.returncode, done.stdout, os.listdir(tmp_path)) == (status, "the other handlers ran\n", [])


def test_so_it_does_in_a_worker_process(tmp_path):
    (worker := processes.Process(target=fail_to_save, args=[tmp_path])).start()
    worker.join()
    assert worker.exitcode == 1


def save_meet_and_load(rank, folder):
    file, fsync, found = folder / "best.pt", os.fsync, []
    for value, sync in ((1, fsync), (2, lambda fd: time.sleep(0.3) or os.close(-1))):
        if rank == 0:
            os.fsync = lambda fd, sync=sync: time.sleep(0.2) or sync(fd)
            h5ckpt.async_save(state(value), file)
        torch.distributed.barrier()
        try:
            found.append(h5ckpt.load(file)["value"])
        except h5ckpt.CheckpointError as error:
            found.append("Bad file descriptor" in str(error) and "failed")
        torch.distributed.barrier()
    return found


def test_a_load_in_another_process_waits_and_learns_of_a_failure(tmp_path):
    assert run_ranks(2, save_meet_and_load, tmp_path) == [[1, "failed"]] * 2
    assert os.listdir(tmp_path) == ["best.pt"]


def die_while_saving(file):
    os.pwrite = lambda *_: os._exit(0)
    h5ckpt.async_save(state(2), file).result()


@pytest.mark.parametrize("host", ["this", "another"])
def test_a_dead_writer_is_not_waited_for(tmp_path, host, tune):
    h5ckpt.save(state(1), file := tmp_path / "a.pt")
    with pytest.raises(EOFError):
        in_process(die_while_saving, file)
    marker = Path(temporaries.marker_of(str(file)))
    assert marker.exists() and names_now(tmp_path) == ["a.pt"]
    if host == "another":
        marker.write_text("00000000-1\n")
    tune(writer_silence_seconds=0.3 if host == "another" else 1e9)
    assert h5ckpt.load(file)["value"] == 1


@pytest.mark.parametrize("older", ["prev", "Jan31_23-00", "prev/m.pt"])
def test_an_older_checkpoint_in_a_folder_of_any_name_outlives_a_failed_save(tmp_path, full_disk, older):
    h5ckpt.save(state(1), tmp_path / older.removesuffix("/m.pt") / "m.pt")
    full_disk()
    h5ckpt.async_save(state(2), tmp_path / "current/m.pt")
    with pytest.raises(h5ckpt.CheckpointError, match="No space"):
        (os.remove if older.endswith(".pt") else shutil.rmtree)(tmp_path / older)
    assert value_in(tmp_path / older.removesuffix("/m.pt") / "m.pt") == 1


@pytest.mark.parametrize("onlooker", ["callback", "threads"])
def test_a_failure_that_another_thread_has_met_still_reaches_the_one_that_saved(tmp_path, full_disk, onlooker):
    h5ckpt.save(state(1), tmp_path / "epoch1.pt")
    full_disk()
    saving = h5ckpt.async_save(state(2), tmp_path / "epoch2.pt")
    if onlooker == "callback":
        saving.add_done_callback(lambda done: done.result())
    else:
        with ThreadPoolExecutor(3) as pool:
            together = threading.Barrier(3)
            listings = [pool.submit(lambda: (together.wait(), os.listdir(tmp_path))) for _ in range(3)]
        assert all(isinstance(listing.exception(), h5ckpt.CheckpointError) for listing in listings)
    saving.save.finished.wait()
    with pytest.raises(h5ckpt.CheckpointError, match="No space"):
        os.remove(tmp_path / "epoch1.pt")


def test_a_log_that_rotates_beside_the_checkpoint_does_not_wait(tmp_path, slow_disk):
    with contextlib.closing(TimedRotatingFileHandler(tmp_path / "train.log", backupCount=1)) as handler:
        saving = h5ckpt.async_save(state(1), tmp_path / "a.pt")
        handler.doRollover()
        assert not saving.done()


@linux
@pytest.mark.parametrize(
    "ending",
    [
        "with multiprocessing.get_context('fork').Pool(1) as pool: pool.map(save, [0])",
        "save(); os.kill(os.getpid(), signal.SIGTERM)",
        "save(); (child := multiprocessing.get_context('fork').Process(target=torch.load, args=['a.pt'])).start(); "
        "child.join(); assert not child.exitcode",
    ],
    ids=["a pool's worker", "its own signal", "a forked reader"],
)
def test_a_process_that_ends_or_forks_in_its_next_line(tmp_path, ending):
    code = f"""
        import multiprocessing, os, signal, time, torch, h5ckpt
        os.fsync = lambda fd: time.sleep(0.2)
        def save(_=None):
            h5ckpt.async_save({{"value": 1}}, "a.pt")
        {ending}
    """
    assert run_python(code, check=False, cwd=tmp_path).returncode in (0, -signal.SIGTERM)
    assert value_in(tmp_path / "a.pt") == 1
