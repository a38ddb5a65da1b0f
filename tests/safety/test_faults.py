import ctypes
import errno
import os
import resource
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import assert_same, in_process, linux, processes, weights

import h5ckpt

WAYS = [(background, compression) for background in (False, True) for compression in (None, "zstd")]


def save_by(saver, state, path, way):
    background, compression = way
    if background:
        return saver.async_save(state, path, compression=compression).result()
    return saver.save(state, path, compression=compression)


def check_failure(path, way, code, break_it, mend_it):
    """The save fails plainly, the old file stands alone, and the same Saver works afterwards."""
    h5ckpt.save("old", path)
    with h5ckpt.Saver() as saver:
        break_it()
        with pytest.raises(OSError) as caught:
            save_by(saver, weights(), path, way)
        assert (caught.value.errno, caught.value.filename) == (code, path)
        assert h5ckpt.load(path) == "old" and os.listdir(os.path.dirname(path)) == ["ckpt.h5"]
        mend_it()
        save_by(saver, weights(), path, way)
    assert_same(h5ckpt.load(path), weights())


def raising(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("call", "code"), [("pwrite", errno.ENOSPC), ("fsync", errno.EIO), ("replace", errno.EBUSY)])
def test_a_failing_system_call(path, monkeypatch, way, call, code, break_call):
    check_failure(path, way, code, lambda: break_call(call, code), monkeypatch.undo)


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield lambda options: subprocess.run(["mount", "-o", f"remount,{options}", tmp_path], check=True)
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@linux
@pytest.mark.parametrize("way", WAYS)
def test_a_really_full_disk(path, small_disk, way):
    check_failure(path, way, errno.ENOSPC, lambda: small_disk("size=1m"), lambda: small_disk("size=8m"))


def under_a_size_limit(path):
    def limit(nbytes):
        return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, resource.RLIM_INFINITY))

    for way in WAYS:
        check_failure(path, way, errno.EFBIG, limit(1_000_001), limit(resource.RLIM_INFINITY))


def test_a_file_size_limit(path):
    in_process(under_a_size_limit, path)


def in_a_read_only_folder():
    import tempfile

    h5ckpt.load_into(weights(), h5ckpt.save(weights(), os.path.join(folder := tempfile.mkdtemp(), "ckpt.h5")).file)
    path = os.path.join(folder, "ckpt.h5")
    if os.geteuid() == 0:  # root may write anywhere
        os.chown(folder, 65534, 65534)
        os.setuid(65534)
    for way in WAYS:
        check_failure(path, way, errno.EACCES, lambda: os.chmod(folder, 0o555), lambda: os.chmod(folder, 0o755))
    os.remove(path)
    os.rmdir(folder)


def test_a_read_only_folder():
    in_process(in_a_read_only_folder)


@pytest.mark.filterwarnings("ignore:.*no direct I/O")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("writer", ["direct", "buffered"])
def test_short_writes_and_reads(path, monkeypatch, writer, way):
    pwrite, preadv = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: pwrite(fd, data[:30_001], offset))
    monkeypatch.setattr(os, "preadv", lambda fd, out, offset: preadv(fd, [out[0][:7001]], offset))
    save_by(h5ckpt.Saver(writer=writer), weights(), path, way)
    assert_same(h5ckpt.load(path, "cpu"), weights())


def under_a_hail_of_signals(path):
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
    for way in WAYS:
        save_by(h5ckpt.Saver(), weights(), path, way)
        assert_same(h5ckpt.load(path, "cpu"), weights())
    signal.setitimer(signal.ITIMER_REAL, 0)


def test_interrupted_writes_and_reads(path):
    in_process(under_a_hail_of_signals, path)


@pytest.mark.parametrize("way", WAYS)
def test_the_portable_path(path, monkeypatch, way, tune):
    """As on a system with none of Linux's calls, no positioned I/O and no folder descriptors."""
    opened = os.open
    tune(libc=None)
    for module, name in [(os, "pwrite"), (os, "preadv"), (os, "O_DIRECT"), (os, "sched_getaffinity")]:
        monkeypatch.delattr(module, name, raising=False)
    monkeypatch.setattr(
        os, "open", lambda at, *args: (raising(errno.EACCES) if os.path.isdir(at) else opened)(at, *args)
    )
    with pytest.warns(UserWarning, match="no direct I/O"):
        save_by(h5ckpt.Saver(writer="direct", io_buffer_bytes=1 << 20), weights(), path, way)
    assert_same(h5ckpt.load(path, "cpu"), weights())
    h5ckpt.verify(path)


@linux
def test_a_file_system_that_refuses_direct_writes_locks_fallocate_and_folder_sync(path, monkeypatch, tune):
    import fcntl

    pwrite, fsync, refuse = os.pwrite, os.fsync, raising(errno.EINVAL)
    monkeypatch.setattr(
        os, "pwrite", lambda fd, *rest: (refuse if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT else pwrite)(fd, *rest)
    )
    monkeypatch.setattr(os, "fsync", lambda fd: (refuse if os.path.isdir(fd) else fsync)(fd))
    tune(fallocate=lambda *args: ctypes.set_errno(errno.EOPNOTSUPP) * 0 - 1)
    h5ckpt.Saver(writer="direct", io_buffer_bytes=1 << 20).save(weights(), path)
    with open(path) as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # libhdf5 would fail on this if it tried to lock
        h5ckpt.verify(path)
    assert_same(h5ckpt.load(path), weights())


def keep_saving(path, seed, count):
    for _ in range(count):
        h5ckpt.save(weights(seed), path, fsync=False)


def test_threads_and_processes_save_to_one_path_while_it_is_read(path):
    h5ckpt.save(weights(0), path)
    states = [weights(seed) for seed in range(5)]
    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(keep_saving, path, seed, 10) for seed in (1, 2)]
        writers += [pool.submit(in_process, keep_saving, path, seed, 20) for seed in (3, 4)]
        while not all(writer.done() for writer in writers):
            loaded = h5ckpt.load(path)
            assert_same(loaded, states[loaded["epoch"]])
        for writer in writers:
            writer.result()
    assert os.listdir(os.path.dirname(path)) == ["ckpt.h5"]


def signal_at_call(path, way, number, call_number):
    """Send ourselves a signal at one of the system calls of a save. Exits with 0 if there are fewer."""
    calls, lock = [], threading.Lock()

    def counted(function):
        def call(*args):
            with lock:
                calls.append(1)
                if len(calls) == call_number:
                    os.kill(os.getpid(), number)
            return function(*args)

        return call

    state, saver = weights(2), h5ckpt.Saver(io_buffer_bytes=1 << 20)
    for name in ("open", "pwrite", "ftruncate", "fsync", "replace"):
        setattr(os, name, counted(getattr(os, name)))
    try:
        save_by(saver, state, path, way)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


@pytest.mark.parametrize("way", [WAYS[0], WAYS[3]])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_signal_at_every_step_of_a_save_leaves_old_or_new(tmp_path, number, way):
    outcomes = set()
    for call_number in range(1, 60):
        path = Path(tmp_path, str(call_number), "ckpt.h5")
        h5ckpt.save(weights(1), path, fsync=False)
        child = processes.Process(target=signal_at_call, args=(path, way, number, call_number))
        child.start()
        child.join(30)
        loaded = h5ckpt.load(path, "cpu")
        assert_same(loaded, weights(loaded["epoch"]))
        outcomes.add((child.exitcode, loaded["epoch"]))
        if number == signal.SIGINT:
            assert os.listdir(path.parent) == ["ckpt.h5"]
        if child.exitcode == 0:
            break
    died = -9 if number == signal.SIGKILL else 130
    # After Ctrl-C a background save still finishes at exit.
    assert outcomes == {(died, 2), (0, 2)} | (set() if way[0] and number == signal.SIGINT else {(died, 1)})


def test_a_tensor_changed_during_a_blocking_save_still_gives_a_sound_file(path):
    tensor, done = torch.zeros(4 << 20), threading.Event()

    def scribble():
        while not done.is_set():
            tensor.add_(1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(scribble)
        try:
            h5ckpt.save(tensor, path)
        finally:
            done.set()
    h5ckpt.verify(path)
