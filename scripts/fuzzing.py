"""What the fuzzers share: their options, their limits and their report."""

import argparse
import random
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable

import psutil
import torch

import h5ckpt

SECONDS_PER_INPUT = 10


def begin(description: str) -> range:
    """Return the numbers of the inputs that the command line asks for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--inputs", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first input, which is also its seed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    return range(options.first, options.first + options.inputs)


def run(numbers: range, attempt: Callable[[random.Random], None], most_bytes: int) -> None:
    """Each attempt makes an input and reads it. It must return, or raise CheckpointError."""
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + most_bytes,) * 2)
    tally = Counter[str]()
    for number in numbers:
        signal.alarm(SECONDS_PER_INPUT)  # ends the process, even inside C code
        try:
            attempt(random.Random(number))
            tally["accepted"] += 1
        except h5ckpt.CheckpointError:
            tally["refused"] += 1
        except Exception:
            tally["FAILED"] += 1
            print(f"input {number}:\n{traceback.format_exc(-3)}", file=sys.stderr)
    signal.alarm(0)
    print(f"{len(numbers)} inputs: " + ", ".join(f"{count} {outcome}" for outcome, count in sorted(tally.items())))
    sys.exit(bool(tally["FAILED"]))
