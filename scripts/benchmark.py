"""Measure h5ckpt beside its peers, in interleaved runs, and print the ratios as Markdown."""

import argparse
import tempfile
from pathlib import Path

import torch
from benchmarks import (
    background,
    calls,
    chart,
    files,
    footprint,
    frameworks,
    ranks,
    restart,
    runs,
    stores,
    tiers,
    torch_compatible,
)
from benchmarks.harness import Bench, describe_machine

SUITES = {
    "files": files.large_state,
    "calls": calls.restoring,
    "compatible": torch_compatible.beside_plain,
    "small": files.small_tensors,
    "scaling": footprint.scaling,
    "memory": footprint.memory,
    "compression": footprint.compression,
    "stall": background.stall,
    "pace": background.pace,
    "logging": background.logging_beside,
    "python": background.python_work,
    "store": stores.object_store,
    "incremental": runs.incremental,
    "history": runs.long_history,
    "notes": runs.noting_nans,
    "tiers": tiers.slow_store,
    "asking": tiers.asking_when_to_save,
    "frameworks": frameworks.blocked_time,
    "bucket": frameworks.trainer_with_a_slow_store,
    "deepspeed": frameworks.deepspeed_engine,
    "ranks": ranks.beside_dcp,
    "restart": restart.from_a_capped_store,
    "index": ranks.index_planning,
}
# Parts of those suites, which run only when named.
PARTS = {"saves": files.durable_saves, "loads": files.loads, "trainer": frameworks.our_trainer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"some of {', '.join(SUITES)}; by default all")
    parser.add_argument("--directory", default=".", help="on the disk to measure")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="check that the benchmark runs; its figures mean nothing")
    parser.add_argument("--brief", action="store_true", help="make only the headline comparisons")
    parser.add_argument("--json", type=Path, help="also write every timing here")
    parser.add_argument("--chart", type=Path, help="draw the files suite to this SVG or PNG file")
    options = parser.parse_args()
    if unknown := set(options.suites) - {*SUITES, *PARTS}:
        parser.error(f"no such suite: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(dir=options.directory, prefix="benchmark-") as folder:
        bench = Bench(
            Path(folder).resolve(),
            torch.device(options.device),
            options.repeats,
            options.tiny,
            options.brief,
            options.json,
        )
        print(describe_machine(bench))
        for name in options.suites or SUITES:
            (SUITES | PARTS)[name](bench)
            bench.clear()
    if options.chart:
        chart.draw(bench.results, describe_machine(bench), options.chart)


if __name__ == "__main__":
    main()
