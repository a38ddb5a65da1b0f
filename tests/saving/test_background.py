import errno
import gc
import os
import signal
import threading
import weakref
from concurrent.futures import Future, wait
from contextlib import suppress

import h5py
import numpy as np
import pytest
import torch
from helpers import MB, assert_same, names_now, processes, run_python, weights

import h5ckpt


@pytest.fixture
def bad_path(tmp_path):
    """Passes every check at the call, and fails in the background."""
    (tmp_path / "dangling").symlink_to("/proc/no-such-folder")
    return tmp_path / "dangling" / "a.h5"


def test_the_file_holds_the_state_at_the_call(path, slow_disk):
    def state():
        return {
            **weights(),
            "array": np.arange(5000),
            "list": [1, [2]],
            "raw": bytearray(9000),
            "t": torch.ones(9, 9).t(),
        }

    live = state()
    future = h5ckpt.async_save(live, path)
    assert isinstance(future, Future) and not future.done()
    for tensor in (live["model"]["big"], live["step"], live["t"], live["array"]):
        tensor += 1
    live["list"][1].append(3)
    live["raw"][0] = live["epoch"] = 9
    assert not names_now(os.path.dirname(path))
    slow_disk.release()
    assert future.result().file == path
    assert_same(h5ckpt.load(path), state())


@pytest.mark.parametrize("part", [..., (slice(None), 3)])
def test_writing_to_a_lazy_tensor_after_the_call_does_not_reach_the_file(path, request, part):
    h5ckpt.save(weights(), path)
    lazy, disk = h5ckpt.load(path)["model"]["big"], request.getfixturevalue("slow_disk")
    h5ckpt.async_save([torch.ones(10**6), lazy[part]], path)
    lazy.zero_()
    disk.release()
    assert_same(h5ckpt.load(path)[1], weights()["model"]["big"][part])


def test_saves_commit_in_order_and_finalize_reports_each_once(tmp_path):
    with h5ckpt.Saver() as saver:
        for number in range(6):
            saver.async_save([number, torch.ones(10**6 if number % 2 else 1)], tmp_path / f"{number % 2}.h5")
        results = saver.finalize(blocking=True)
        assert [os.path.basename(result.file) for result in results] == ["0.h5", "1.h5"] * 3
        assert saver.finalize() == []
    assert [h5ckpt.load(tmp_path / f"{name}.h5")[0] for name in (0, 1)] == [4, 5]


def test_finalize_does_not_block_by_default(path, slow_disk):
    with h5ckpt.Saver() as saver:
        saver.async_save(1, path)
        assert saver.finalize() == []
        slow_disk.release()


def test_saves_share_the_staging_memory_while_they_fit(tmp_path, slow_disk):
    with h5ckpt.Saver(max_staging_bytes=12 * MB) as saver:
        for number in range(3):
            saver.async_save(weights(number), tmp_path / f"{number}.h5")
        slow_disk.release()
    for number in range(3):
        assert_same(h5ckpt.load(tmp_path / f"{number}.h5"), weights(number))


def test_a_large_state_is_staged_three_times_at_most(tmp_path, slow_disk):
    with h5ckpt.Saver(worker="thread") as saver:
        for number in range(4):
            assert not slow_disk.released.is_set()
            if number == 3:
                slow_disk.release_soon()
            saver.async_save(torch.full((4 * MB,), float(number)), tmp_path / f"{number}.h5", fsync=False)
        assert slow_disk.released.is_set()
    assert [h5ckpt.load(tmp_path / f"{number}.h5", "cpu").unique().item() for number in range(4)] == [0, 1, 2, 3]


def test_a_new_save_waits_for_the_staging_memory(tmp_path, slow_disk):
    with h5ckpt.Saver(max_staging_bytes=4 * MB) as saver:
        saver.async_save(weights(1), tmp_path / "1.h5")
        slow_disk.release_soon()
        saver.async_save(weights(2), tmp_path / "2.h5")
        assert slow_disk.released.is_set()
    for number in (1, 2):
        assert_same(h5ckpt.load(tmp_path / f"{number}.h5"), weights(number))


def test_a_load_waits_for_a_pending_save_of_its_path_under_any_spelling(tmp_path, slow_disk, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5ckpt.Saver() as saver:
        saver.async_save(7, "a.h5")
        monkeypatch.chdir("/")
        slow_disk.release_soon()
        assert h5ckpt.load(f"file://{tmp_path}/./a.h5") == 7


def test_a_later_save_by_another_saver_wins(path, monkeypatch):
    replace, first = os.replace, threading.Event()

    def slow_at_first(old, new):
        if not first.is_set():
            first.set()
            threading.Event().wait(0.3)
        replace(old, new)

    monkeypatch.setattr(os, "replace", slow_at_first)
    with h5ckpt.Saver() as saver:
        saver.async_save("older", path)
        first.wait()
        h5ckpt.save("newer", path)
    assert h5ckpt.load(path) == "newer"


@pytest.mark.parametrize("call", ["async_save", "finalize", "close"])
def test_an_uncollected_failure_is_raised_once(bad_path, path, call):
    saver = h5ckpt.Saver()
    wait([saver.async_save(1, bad_path)])
    with pytest.raises(OSError, match="no-such-folder"):
        getattr(saver, call)(*((2, path) if call == "async_save" else ()))
    if call != "close":
        assert call != "async_save" or h5ckpt.load(path) == 2
        assert saver.async_save(3, path).result() == saver.finalize()[-1]
    saver.close()


def test_a_collected_failure_is_not_raised_again(bad_path, path):
    with h5ckpt.Saver() as saver:
        assert isinstance(saver.async_save(1, bad_path).exception(), OSError)
        saver.async_save(2, path)
        assert [result.file for result in saver.finalize(blocking=True)] == [path]


def test_exit_finishes_pending_saves_and_reports_failures(tmp_path, bad_path):
    code = """
        import atexit, os, sys, time, torch, h5ckpt
        pwrite = os.pwrite
        os.pwrite = lambda *args: time.sleep(0.05) or pwrite(*args)
        atexit.register(lambda: h5ckpt.async_save(2, sys.argv[1] + "/late.h5"))
        h5ckpt.Saver().async_save(torch.ones(9), sys.argv[1] + "/dropped-saver.h5")
        h5ckpt.Saver().async_save(1, sys.argv[2])
        h5ckpt.async_save(1, sys.argv[1] + "/default.h5")
        sys.exit(0)
    """
    done = run_python(code, tmp_path, bad_path, check=False)
    assert done.returncode == 1 and done.stderr.count(f"the background save of {bad_path} FAILED") == 1
    assert [h5ckpt.load(tmp_path / name) for name in ("default.h5", "late.h5")] == [1, 2]
    assert h5ckpt.load(tmp_path / "dropped-saver.h5").sum() == 9


@pytest.mark.parametrize("imports", ["torch", "torch, h5ckpt", "torch, h5py"])
def test_the_first_use_may_be_in_an_exit_handler(path, bad_path, imports):
    code = f"""
        import atexit, sys, {imports}
        @atexit.register
        def last():
            import h5ckpt
            h5ckpt.async_save(torch.ones(10**6), sys.argv[1])
    """
    done = run_python(code, path)
    assert not done.stderr and h5ckpt.load(path).sum() == 10**6
    assert not run_python(code.replace("async_save(torch.ones(10**6), ", "load("), path).stderr
    done = run_python(code, bad_path, check=False)
    assert done.returncode == 1 and "FAILED" in done.stderr


def save_and_return(path):
    h5ckpt.async_save(torch.ones(10**7), path)


def test_a_worker_process_finishes_its_saves(path):
    worker = processes.Process(target=save_and_return, args=(path,))
    worker.start()
    worker.join()
    assert h5ckpt.load(path).sum() == 10**7


def test_abort_leaves_the_old_file_and_nothing_else(path, request):
    h5ckpt.save("old", path)
    disk, saver = request.getfixturevalue("slow_disk"), h5ckpt.Saver()
    future = saver.async_save(weights(), path)
    disk.reached.wait()
    disk.release_soon()
    saver.close(abort=True)
    assert "aborted" in str(future.exception())
    assert h5ckpt.load(path) == "old" and os.listdir(os.path.dirname(path)) == ["ckpt.h5"]
    with pytest.raises(h5ckpt.CheckpointError, match="closed"):
        saver.async_save(1, path)


def test_an_exception_in_the_with_block_still_finishes_the_save(path, slow_disk):
    with pytest.raises(KeyboardInterrupt), h5ckpt.Saver() as saver:
        saver.async_save(5, path)
        slow_disk.release_soon()
        raise KeyboardInterrupt
    assert os.path.exists(path)


def test_a_done_callback_may_load_and_save(path, slow_disk):
    with h5ckpt.Saver() as saver:
        future = saver.async_save(1, path)
        future.add_done_callback(lambda _: saver.async_save(h5ckpt.load(path) + 1, path + "2"))
        slow_disk.release()
    assert h5ckpt.load(path + "2") == 2


@pytest.mark.parametrize("other_saver", [False, True])
def test_a_save_from_a_done_callback_outlasts_older_queued_ones(path, tmp_path, monkeypatch, other_saver):
    queued, fsync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: queued.wait(60) and fsync(fd))
    with h5ckpt.Saver() as saver:
        saver.async_save(0, tmp_path / "first.h5").add_done_callback(lambda _: saver.save("newest", path))
        older = [saver.async_save("older", path)]
        if other_saver:
            older.append(h5ckpt.async_save("behind the older one", path))
        queued.set()
        assert {future.result(30).file for future in older} == {path}
    assert h5ckpt.load(path) == "newest"
    assert sorted(os.listdir(tmp_path)) == ["ckpt.h5", "first.h5"]


@pytest.mark.parametrize("handler_fails", [False, True])
def test_a_save_from_a_signal_handler_outlasts_the_one_it_interrupts(path, monkeypatch, handler_fails):
    def on_signal(*_):
        with suppress(OSError):
            h5ckpt.save("newest", path)

    def fsync(_):
        calls.append(None)
        if len(calls) == 1:
            signal.raise_signal(signal.SIGUSR1)
        elif len(calls) == 3 and handler_fails:
            raise OSError(errno.EIO, "Input/output error")  # the first two were the older file's and its folder's

    calls, before = [], signal.signal(signal.SIGUSR1, on_signal)
    monkeypatch.setattr(os, "fsync", fsync)
    try:
        h5ckpt.save("older", path)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert h5ckpt.load(path) == ("older" if handler_fails else "newest")
    assert os.listdir(os.path.dirname(path)) == ["ckpt.h5"]


def test_a_flush_blocks_neither_h5py_nor_a_fork(path, tmp_path, slow_disk):
    with h5ckpt.Saver() as saver:
        saver.async_save(weights(), path)
        slow_disk.reached.wait()
        with h5py.File(tmp_path / "data.h5", "w") as data:
            data["x"] = [1, 2]
        child = os.fork()
        if not child:
            try:
                slow_disk.released = threading.Event()
                slow_disk.release()
                saver.async_save("child", path + ".child").result()
                saver.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert not saver.finalize()
        slow_disk.release()
    assert_same(h5ckpt.load(path), weights())
    assert h5ckpt.load(path + ".child") == "child"


@pytest.mark.parametrize("save", [h5ckpt.save, lambda *args: h5ckpt.async_save(*args).result()])
def test_a_finished_save_holds_no_tensor(path, save):
    gc.disable()
    try:
        tensor = torch.ones(1000)
        storage = weakref.ref(tensor.untyped_storage())
        save({"a": [tensor]}, path)
        del tensor
        assert storage() is None
    finally:
        gc.enable()
