"""Without a GPU, runs the CUDA tests on the simulator. It changes torch for good, so it gets a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT

HERE = Path(__file__).parent
PINNED_TORCH = re.search(r"torch==([\d.]+)", (ROOT / "scripts/test").read_text())[1]


def run_simulated(*arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(HERE), str(ROOT)])}
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)


@pytest.fixture(scope="module", autouse=True)
def simulator_starts():
    if torch.version.cuda or torch.version.hip:
        pytest.skip("the simulator needs a CPU build of torch")
    done = run_simulated(
        "-c", "import simulator, torch; simulator.install(); torch.ones(2, device='cuda').sum().item()"
    )
    if done.returncode:
        is_pinned = torch.__version__.partition("+")[0] == PINNED_TORCH and sys.platform == "linux"
        (pytest.fail if is_pinned else pytest.skip)(f"the simulator cannot start here: {done.stderr[-500:]}")


@pytest.mark.parametrize("name", ["test_cuda.py", "test_rehearsal.py", "test_beside_training.py"])
def test_the_cuda_tests_pass(name, tmp_path, request):
    required = ["--require-programs"] * request.config.getoption("--require-programs")
    done = run_simulated("-m", "pytest", "-q", "-p", "simulator.plugin", "--basetemp", tmp_path, HERE / name, *required)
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
    assert all(words in report.read_text() for words in ("passed", "Durable save", "launch-bound", "| Target |"))
