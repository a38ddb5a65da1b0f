"""Without a GPU, runs the CUDA tests on the simulator. It changes torch for good, so it gets a process of its own."""

import os
import subprocess
import sys

import pytest
import torch
from gpu_helpers import HERE
from helpers import ROOT, in_process

from h5ckpt._tensors import devices

pytestmark = pytest.mark.skipif(sys.platform != "linux" or bool(torch.version.hip), reason="the simulator needs Linux")


def run_simulated(*arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(HERE), str(ROOT)]), "CUDA_VISIBLE_DEVICES": ""}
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


@pytest.mark.parametrize("name", ["test_cuda.py", "test_rehearsal.py", "test_beside_training.py"])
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
        for words in ("passed", "resumes_bit_for_bit PASSED", "Durable save", "launch-bound", "| Target |")
    )
