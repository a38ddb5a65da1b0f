"""Run the CUDA tests and the headline benchmarks on this machine's GPU, in under ten minutes, with no downloads.

Each part runs in a process of its own, and a failure does not stop the others. The report grows as they go.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO

import torch

ROOT = Path(__file__).resolve().parent.parent
LOOPS = [f"Training time lost per save, {loop} loop" for loop in ("compute-bound", "launch-bound")]
# A table, a row of it, the row that it is divided by or None for milliseconds, and the most that it may be.
TARGETS = [
    *[(loop, row, None, 30) for loop in LOOPS for row in ('h5ckpt, staging="device"', "h5ckpt, overlap_with")],
    ("Eager load, warm", "h5ckpt", "safetensors", 0.33),
    ("Durable save", "h5ckpt", "safetensors", 0.6),
    ("Durable save", "h5ckpt gds", "h5ckpt", 1.0),  # or it is not worth choosing on this machine
]


def say(text: str, report: IO[str]) -> None:
    for stream in (sys.stdout, report):
        print(text, end="", file=stream, flush=True)


def run(title: str, arguments: list[object], seconds: int, report: IO[str]) -> bool:
    say(f"\n## {title}\n\n", report)
    command = [sys.executable, "-u", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as part:
        limit = threading.Timer(seconds, part.kill)
        limit.start()
        for line in part.stdout or ():
            say(line, report)
        limit.cancel()
    if part.returncode:
        say(f"\nFAILED with status {part.returncode}, or ran for more than {seconds} s\n", report)
    return not part.returncode


def table_of_targets(results: dict[str, dict[str, list[float]]]) -> str:
    lines = ["| Target | Measured | At most | Met |", "|---|---:|---:|---|"]
    for table, row, beside, most in TARGETS:
        medians = {name: statistics.median(seconds) for name, seconds in results.get(table, {}).items()}
        label, unit = (f"{table}: {row}", " ms") if beside is None else (f"{table}: {row}, over {beside}", "")
        if row in medians and (beside is None or beside in medians):
            value = medians[row] / (1e-3 if beside is None else medians[beside])
            lines.append(f"| {label} | {value:.2f}{unit} | {most}{unit} | {'yes' if value <= most else 'no'} |")
        else:
            lines.append(f"| {label} | not measured | {most}{unit} | |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default=Path(), help="on the disk to measure; it needs 25 GB")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--tiny", action="store_true", help="check that this script runs; its figures mean nothing")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU. Without one, scripts/test runs the same tests on a simulated device.")
    is_simulated = "simulator" in sys.modules
    tests: list[object] = ["-m", "pytest", "-v", "-rfEs", "tests/gpu/test_cuda.py", "tests/gpu/test_gds.py"]
    tests += ["-p", "simulator.plugin"] * is_simulated + ["-k", "killed_trainer or cut_through"] * options.tiny
    with options.output.open("w") as report, tempfile.TemporaryDirectory(dir=options.directory.resolve()) as scratch:
        tests += ["--basetemp", Path(scratch, "tests")]  # whether GPUDirect Storage works depends on the disk
        outcomes, results = [run("CUDA tests", tests, 240, report)], {}
        shutil.rmtree(Path(scratch, "tests"), ignore_errors=True)
        for suite, seconds in (("files", 150), ("stall", 180)):
            timings = Path(scratch, f"{suite}.json")
            arguments = [
                *["-m", "simulator"] * is_simulated,
                "scripts/benchmark.py",
                suite,
                "--brief",
                "--json",
                timings,
            ]
            arguments += ["--directory", scratch, *(["--tiny", "--repeats", 1] if options.tiny else ["--repeats", 3])]
            outcomes.append(run(f"Benchmark: {suite}", arguments, seconds, report))
            results.update(json.loads(timings.read_text()) if timings.exists() else {})
        say(f"\n## For docs/performance.md: {torch.cuda.get_device_name()}, torch {torch.__version__}\n\n", report)
        say(table_of_targets(results), report)
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
