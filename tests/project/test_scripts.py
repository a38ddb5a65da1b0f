import random
import signal
import subprocess
import sys
import time

import pytest
from helpers import ROOT, linux


def command(name, *args):
    return [sys.executable, str(ROOT / "scripts" / name), *map(str, args)]


def run_script(name, *args):
    done = subprocess.run(command(name, *args), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_quickstart(path):
    assert run_script("quickstart.py", path).count("resumed bit for bit") == 3


def test_the_resumable_example_survives_kills_and_preemption(tmp_path):
    steps, chance, starts = ["--steps", 300, "--save-every", 3], random.Random(0), []
    unbroken = run_script("resumable_training.py", tmp_path / "a", *steps).splitlines()[-1]
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        with subprocess.Popen(command("resumable_training.py", tmp_path / "b", *steps), stdout=subprocess.PIPE) as run:
            starts.append(int(run.stdout.readline().split()[-1]))
            while run.poll() is None and all(int(f.stem[5:]) <= starts[-1] for f in tmp_path.glob("b/step-*")):
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.02))
            run.send_signal(number)
            assert run.wait() == (-9 if number == signal.SIGKILL else 0)
    assert starts == sorted(set(starts))
    assert run_script("resumable_training.py", tmp_path / "b", *steps).splitlines()[-1] == unbroken
    assert "finished" in unbroken and not list(tmp_path.glob("b/.*"))


@linux
def test_a_short_kill_soak(tmp_path):
    assert "24 kills, none lost" in run_script("kill_soak.py", "--kills", 24, "--directory", tmp_path)


@linux
def test_a_short_interrupt_soak():
    assert "60 interruptions" in run_script("interrupt_soak.py", "--interruptions", 60)


@linux
@pytest.mark.parametrize("script", ["fuzz.py", "fuzz_pickles.py"])
def test_a_short_fuzz(script):
    report = run_script(script, "--inputs", 1000)
    assert "accepted" in report and "refused" in report


@linux
def test_the_benchmark_runs(tmp_path):
    suites = "files", "calls", "compatible", "small", "scaling", "store", "incremental", "history", "index", "tiers"
    report = run_script("benchmark.py", *suites, "--tiny", "--repeats", 1, "--directory", tmp_path)
    assert all(title in report for title in ("Durable save", "Lazy open", "Ten times", "Save to S3", "Ten kept steps"))
