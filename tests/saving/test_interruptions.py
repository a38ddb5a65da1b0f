"""Ctrl-C, signal handlers, callbacks and forks, each in a process that may hang or crash."""

import contextlib
import faulthandler
import gc
import os
import resource
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest
import torch
from helpers import assert_same_tensors, complains, in_process, linux
from torch import nn

import h5ckpt
from h5ckpt._format.layout import LayoutBuilder
from h5ckpt._runtime import threads


def save_from_a_done_callback(folder):
    may_commit, called, second = threading.Event(), threading.Event(), []
    replace, state = os.replace, {"w": torch.ones(100)}
    # Holds the first save back, so that the callback runs on the thread that finishes it.
    os.replace = lambda *args, **kwargs: (may_commit.wait(10), replace(*args, **kwargs))[1]

    def save_again(_):
        try:
            second.append(h5ckpt.distributed.async_save(state, f"{folder}/second"))
        except h5ckpt.CheckpointError as error:
            second.append(error)
        called.set()

    h5ckpt.distributed.async_save(state, f"{folder}/first").add_done_callback(save_again)
    faulthandler.dump_traceback_later(10, exit=True)
    may_commit.set()
    called.wait()
    if not isinstance(second[0], h5ckpt.CheckpointError) and not complains(second[0].result, "callback"):
        assert_same_tensors(h5ckpt.load(f"{folder}/second"), state)
    faulthandler.cancel_dump_traceback_later()


def test_sharded_async_save_from_a_done_callback_does_not_hang(tmp_path):
    in_process(save_from_a_done_callback, tmp_path)


def free_storage_during_an_overlapped_save(folder):
    for _ in range(3):
        weight = nn.Parameter(torch.ones(1 << 24))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        with contextlib.suppress(h5ckpt.CheckpointError), h5ckpt.Saver() as saver:
            future = saver.overlap_with(optimizer).async_save({"w": weight}, f"{folder}/c.h5", fsync=False)
            with contextlib.suppress(RuntimeError):
                weight.untyped_storage().resize_(0)
            future.result()
            assert bool((h5ckpt.load(f"{folder}/c.h5", "cpu")["w"] == 1).all())


def test_freeing_storage_during_an_overlapped_save_does_not_crash(tmp_path):
    in_process(free_storage_during_an_overlapped_save, tmp_path)


PRELUDE = """
import faulthandler, io, itertools, os, signal, sys, threading, time
import torch, h5ckpt

faulthandler.enable()
sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in a finalizer
state = {"a": torch.ones(4096), "b": torch.ones(4096)}

def fail_if_stuck():
    faulthandler.dump_traceback_later(10, exit=True)

def signal_at_call(number, which, counts):
    '''Send a signal on entry to the given Python call, where the interpreter runs handlers. Gives [calls left, ...].'''
    left = [number]

    def trace(frame, event, argument):
        if counts(frame):
            left[0] -= 1
            if not left[0]:
                sys.settrace(None)
                signal.raise_signal(which)

    left.append(trace)  # CPython 3.11 crashes if a finalizer, traced during a collection, frees it
    sys.settrace(trace)
    return left

def in_threading(frame):
    return frame.f_code.co_filename == threading.__file__
"""


def run(folder, program):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(program)],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stderr[:3000]}"


@pytest.mark.parametrize("compression", ["zstd", None])
def test_ctrl_c_in_a_first_save_comes_out_as_keyboard_interrupt(tmp_path, compression):
    """Neither a crash nor another exception, also while HDF5 is laying out the file."""
    run(
        tmp_path,
        f"""
        h5ckpt.save(state, "a.h5", compression={compression!r})
        others = set()
        for number in itertools.count(1):
            fail_if_stuck()
            saver = h5ckpt.Saver(io_threads=1)
            try:
                left = signal_at_call(number, signal.SIGINT, lambda frame: not in_threading(frame))
                saver.save(state, "a.h5", compression={compression!r}, fsync=False)
            except KeyboardInterrupt:
                pass
            except Exception as error:
                others.add(repr(error))
            sys.settrace(None)
            if left[0] > 0:
                break
        assert not others, others
        """,
    )


@pytest.mark.parametrize("method", ["save", "async_save"])
def test_ctrl_c_never_leaves_a_saver_stuck(tmp_path, method):
    run(
        tmp_path,
        f"""
        saver = h5ckpt.Saver(io_threads=1)
        saver.async_save(state, "a.h5").result()
        for number in itertools.count(1):
            fail_if_stuck()
            try:
                left = signal_at_call(number, signal.SIGINT, in_threading)
                saver.{method}(state, "a.h5", fsync=False)
            except KeyboardInterrupt:
                pass
            sys.settrace(None)
            saver.async_save(state, "a.h5", fsync=False).result()
            saver.finalize(blocking=True)
            if left[0] > 0:
                break
        """,
    )


def test_a_signal_handler_can_save_at_any_moment_of_async_save(tmp_path):
    run(
        tmp_path,
        """
        fsync = os.fsync
        os.fsync = lambda fd: (time.sleep(0.01), fsync(fd))  # the earlier save is still running
        signal.signal(signal.SIGUSR1, lambda *_: h5ckpt.save(state, "preempted.h5", fsync=False))
        for number in itertools.count(1):
            fail_if_stuck()
            h5ckpt.async_save(state, "a.h5")
            left = signal_at_call(number, signal.SIGUSR1, lambda frame: True)
            future = h5ckpt.async_save(state, "a.h5", fsync=False)
            sys.settrace(None)
            future.result()
            if left[0] > 0:
                break
        """,
    )


def test_a_done_callback_can_save_through_another_saver(tmp_path):
    run(
        tmp_path,
        """
        go, fsync = threading.Event(), os.fsync
        os.fsync = lambda fd: (go.wait(), fsync(fd))
        fail_if_stuck()
        with h5ckpt.Saver() as saver:
            saver.async_save(state, "first.h5").add_done_callback(lambda _: h5ckpt.save(state, "best.h5"))
            saver.async_save(state, "latest.h5")
            h5ckpt.async_save(state, "latest.h5")
            go.set()
        """,
    )


def test_a_child_forked_during_a_background_save_exits_cleanly(tmp_path):
    run(
        tmp_path,
        """
        future = h5ckpt.async_save({f"w{n}": torch.ones(4) for n in range(5000)}, "a.h5", fsync=False)
        statuses = set()
        while not future.done():
            time.sleep(0.05)
            if not (pid := os.fork()):
                signal.alarm(30)
                sys.exit(0)
            statuses.add(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        assert statuses <= {0}, statuses
        """,
    )


def test_ctrl_c_leaves_the_garbage_collector_on(tmp_path):
    def interrupt(frame, event, function):
        if event == "c_return" and function is gc.disable:
            sys.setprofile(None)
            raise KeyboardInterrupt

    try:
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            h5ckpt.save({"a": torch.ones(3)}, tmp_path / "a.h5")
        assert gc.isenabled()
    finally:
        sys.setprofile(None)
        gc.enable()


def test_a_relative_chained_uri_is_fixed_at_the_call(tmp_path):
    run(
        tmp_path,
        """
        os.mkdir("elsewhere")
        here, go, fsync = os.getcwd(), threading.Event(), os.fsync
        os.fsync = lambda fd: (go.wait(), fsync(fd))
        h5ckpt.async_save(state, "earlier.h5")
        future = h5ckpt.async_save(state, "simplecache::file://a.h5")
        os.chdir("elsewhere")
        go.set()
        future.result()
        assert os.path.exists(os.path.join(here, "a.h5"))
        """,
    )


def look_at_the_collector_during_a_layout(folder):
    place_datasets, seen = LayoutBuilder.place_datasets, []

    def watched(planner):
        seen.append(gc.isenabled())
        gc.disable()
        place_datasets(planner)

    LayoutBuilder.place_datasets = watched
    h5ckpt.async_save({"a": torch.ones(3)}, folder / "a.h5").result()
    return seen, gc.isenabled()


def test_a_background_save_leaves_the_garbage_collector_to_the_program(tmp_path):
    """It stays on for a worker that is forked meanwhile, and off if the program turns it off."""
    assert in_process(look_at_the_collector_during_a_layout, tmp_path) == ([True], False)


def fork_while_the_tree_is_encoded(folder):
    class Forking:
        def state_dict(self):
            if not (pid := os.fork()):
                os._exit(gc.isenabled())
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        def load_state_dict(self, state):
            pass

    h5ckpt.save([Forking()], folder / "a.h5")
    return h5ckpt.load(folder / "a.h5")


def test_a_child_forked_within_a_call_collects_garbage(tmp_path):
    assert in_process(fork_while_the_tree_is_encoded, tmp_path) == [1]


def save_without_address_space(folder, headroom):
    state, saver = {"a": torch.ones(1 << 20)}, h5ckpt.Saver()
    saver.async_save(state, folder / "a.h5").result()
    limits, threads._START_SECONDS = resource.getrlimit(resource.RLIMIT_AS), 0.5
    time.sleep(0.1)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + headroom, limits[1]))
    with contextlib.suppress(MemoryError, OSError):
        saver.async_save({**state, "b": torch.ones(3)}, folder / "a.h5").result()
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert h5ckpt.load(folder / "a.h5")["a"].sum() == 1 << 20
    saver.save(3, folder / "a.h5")


@linux
@pytest.mark.parametrize("megabytes", [0, 1, 10, 20])
def test_a_save_without_address_space_neither_hangs_nor_crashes(tmp_path, megabytes):
    in_process(save_without_address_space, tmp_path, megabytes << 20)
