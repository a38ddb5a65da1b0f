"""Without a GPU, runs the CUDA tests on the simulator. It changes torch for good, so it gets a process of its own."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from gpu_helpers import HERE, python_path
from helpers import ROOT, in_process, run_ranks

import h5ckpt
from h5ckpt import distributed
from h5ckpt._tensors import devices

pytestmark = pytest.mark.skipif(sys.platform != "linux" or bool(torch.version.hip), reason="the simulator needs Linux")


def run_simulated(*arguments):
    environment = {**os.environ, "PYTHONPATH": python_path(HERE, ROOT), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)


def fork_after_events_have_died():
    torch.cuda.Event.record = lambda event, stream=None: None  # the events and their destructor are the real ones
    torch.cuda.current_stream = lambda device=None: None
    for _ in range(3):
        for _ in range(100):
            devices.mark([torch.device("cuda", 0)])
        if not (child := os.fork()):
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    return True


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch, but no GPU")
def test_a_fork_after_real_events_have_died_is_harmless():
    assert in_process(fork_after_events_have_died)


@pytest.mark.parametrize("name", ["test_cuda.py", "test_rehearsal.py", "test_beside_training.py", "test_gds.py"])
def test_the_cuda_tests_pass(name, tmp_path, request):
    required = ["--require-programs"] * request.config.getoption("--require-programs")
    done = run_simulated(
        "-m",
        "pytest",
        "-q",
        "-p",
        "simulator.plugin",
        "--basetemp",
        tmp_path,
        HERE / name,
        *required,
        "-k",
        "not 32_bits",
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]
    assert not required or "skipped" not in done.stdout.splitlines()[-1]


def save_a_buffer_that_comes_to_differ(rank, folder):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import simulator

    simulator.install()
    torch.cuda.set_device(rank)
    simulator.ledger.contexts.discard(1 - rank)
    state = {"weight": torch.ones(500, 300, device="cuda").t(), "queue": torch.zeros(1024, 1024, device="cuda")}
    state["half"], has_waited = torch.ones(999, dtype=torch.bfloat16, device="cuda"), []
    with h5ckpt.Saver(staging="device", worker="thread") as saver, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(4):
            state["queue"] += rank + 1 if step == 2 else 0
            saving = distributed.async_save(state, folder / str(step), saver=saver)
            has_waited.append(torch.cuda.current_stream().query())
            saving.result()
    with h5ckpt.Saver(writer="gds", io_buffer_bytes=1 << 20) as saver:
        distributed.async_save({"own": distributed.PerRank(state["queue"])}, folder / "gds", saver=saver)
    distributed.load(state, folder / "3")
    simulator.check()
    h5ckpt.verify(folder / "gds")
    assert simulator.ledger.counts["cuFileWrite"] > 4
    assert simulator.ledger.contexts == {rank} and not has_waited[1]
    return state["queue"].cpu().unique().tolist(), [str(warning.message) for warning in caught]


def test_two_ranks_compare_their_tensors_on_their_gpus_and_each_gets_its_own_back(tmp_path):
    assert run_ranks(2, save_a_buffer_that_comes_to_differ, tmp_path) == [([1.0], []), ([2.0], [])]


def contexts_of_a_process_on_gpu_1(path, call):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import simulator

    simulator.install()
    torch.cuda.set_device(1)
    simulator.ledger.contexts.discard(0)
    state = [torch.ones(5 << 20, device="cuda") for _ in range(3)]
    h5ckpt.save([tensor.cpu() for tensor in state], path)
    with h5ckpt.Saver(worker="thread") as saver:
        saver.prepare(state)
        h5ckpt.load_into(state, path) if call == "load_into" else getattr(saver, call)(state, path)
    return simulator.ledger.contexts


@pytest.mark.parametrize("call", ["save", "async_save", "load_into"])
def test_a_process_on_gpu_1_opens_no_context_on_gpu_0(path, call):
    assert in_process(contexts_of_a_process_on_gpu_1, path, call) == {1}


def test_the_quickstart_uses_the_gpu(path):
    done = run_simulated("-m", "simulator", ROOT / "scripts/quickstart.py", path)
    assert "from cuda" in done.stdout and done.stdout.count("resumed bit for bit") == 3, done.stderr


def test_the_gpu_check_runs(tmp_path):
    report = tmp_path / "report.md"
    done = run_simulated(
        "-m", "simulator", ROOT / "scripts/check_gpu.py", "--tiny", "--directory", tmp_path, "--output", report
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert all(
        words in report.read_text()
        for words in (
            "passed",
            "resumes_bit_for_bit PASSED",
            "Durable save",
            "h5ckpt gds",
            "launch-bound",
            "| Target |",
        )
    )
