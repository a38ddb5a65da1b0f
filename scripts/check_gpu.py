"""Run the CUDA tests and the headline benchmarks on this machine's GPU, with no downloads.

Each part runs in a process of its own, within a time limit, and a failure does not stop the others. The report
grows as they go. flashpack, fastsafetensors and torch_checkpointing are timed too where they are installed.
"""

import argparse
import json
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
    ("Eager load, warm", "h5ckpt", None, 220),
    ("A process's first eager load, warm", "h5ckpt", None, 350),
    ("Restore into a model, warm", "h5ckpt", None, 220),
    ("Restore into a model, warm", "h5ckpt, load_state_dict(lazy)", "safetensors", 0.7),
    ("Restore into host tensors, warm", "h5ckpt", None, 220),
    *[(loop, row, None, 20) for loop in LOOPS for row in ("h5ckpt", "h5ckpt.pt")],
    ("Training blocked by the first save", "h5ckpt, prepared", None, 100),
    ("Training blocked by H5Trainer", "h5ckpt", None, 50),
    ("Durable save", "h5ckpt", "safetensors", 0.6),
    ("Durable save", "h5ckpt gds", "h5ckpt", 1.0),  # or it is not worth choosing on this machine
]
# The seconds that each part may take, with the headline figures first. On an H100 with a disk of 1.4 GB/s, a save of
# this state takes 3 s, one by safetensors 6 s, and a training window around a save about 10 s.
PARTS = {"loads": 180, "stall": 480, "trainer": 150, "saves": 180, "tests": 300, "programs": 900}
NEED_A_REAL_GPU = "trainer", "programs"
TESTS = {"tests": ["tests/gpu/test_cuda.py", "tests/gpu/test_gds.py"], "programs": ["tests/gpu/test_real_gpu.py"]}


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
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU. Without one, scripts/test runs the same tests on a simulated device.")
    is_simulated, outcomes, results = "simulator" in sys.modules, [], {}
    with options.output.open("w") as report:
        for part in options.parts or PARTS:
            # Whether GPUDirect Storage works depends on the disk, so the tests use this one too.
            with tempfile.TemporaryDirectory(dir=options.directory.resolve()) as scratch:
                timings = Path(scratch, "timings.json")
                if part in TESTS:
                    arguments = ["-m", "pytest", "-v", "-rfEs", *TESTS[part], "--basetemp", Path(scratch, "tests")]
                    arguments += ["-p", "simulator.plugin"] * is_simulated
                    arguments += ["-k", "killed_trainer or cut_through"] * options.tiny
                else:
                    arguments = [*["-m", "simulator"] * is_simulated, "scripts/benchmark.py", part, "--brief"]
                    arguments += ["--json", timings, "--directory", scratch]
                    arguments += ["--tiny", "--repeats", 1] if options.tiny else ["--repeats", 3]
                if not (is_simulated and part in NEED_A_REAL_GPU):
                    outcomes.append(run(part.capitalize(), arguments, PARTS[part], report))
                results.update(json.loads(timings.read_text()) if timings.exists() else {})
        say(f"\n## For docs/performance.md: {torch.cuda.get_device_name()}, torch {torch.__version__}\n\n", report)
        say(table_of_targets(results), report)
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
