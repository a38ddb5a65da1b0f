"""Interrupt saves at random with Ctrl-C, or with a handler that saves too. Nothing may hang, crash or be wrong."""

import argparse
import faulthandler
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import FrameType

import torch
from kill_soak import state

import h5ckpt


class Interrupter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.tally, self.is_armed = folder, Counter[str](), False
        self.savers = [h5ckpt.Saver(worker=worker) for worker in ("thread", "process")]
        self.savers.append(h5ckpt.Saver(max_staging_bytes=1 << 20))
        signal.signal(signal.SIGALRM, self._handle)

    def save(self, chance: random.Random, step: int, name: str) -> None:
        saver, is_sharded, waits = chance.choice(self.savers), chance.random() < 0.2, chance.random() < 0.5
        options = {"compression": chance.choice([None, "zstd"]), "fsync": False}
        tree = {
            **state(step),
            f"new structure {chance.randrange(50)}": None,
            "varies": torch.ones(chance.randrange(50)),
        }
        if is_sharded:
            call = h5ckpt.distributed.save if waits else h5ckpt.distributed.async_save
            outcome = call(tree, self.folder / name, saver=saver, **options)
        else:
            outcome = (saver.save if waits else saver.async_save)(tree, self.folder / f"{name}.h5", **options)
        if not waits:
            outcome.result()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.is_armed:
            self.is_armed = False
            self.tally[self._kind] += 1
            if self._kind == "Ctrl-C":
                raise KeyboardInterrupt
            self.save(self._chance, -1, self._chance.choice(["main", "handler"]))

    def attempt(self, step: int) -> None:
        self._chance = chance = random.Random(step)
        self._kind = chance.choice(["Ctrl-C", "saves from a handler"])
        try:
            self.is_armed = True
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + chance.random() ** 2 * 0.03)
            self.save(chance, step, "main")
            self.is_armed = False
        except KeyboardInterrupt:
            pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        for saver in self.savers:
            saver.finalize(blocking=True)
        assert not list(self.folder.rglob("*.h5ckpt-tmp"))
        for file in self.folder.iterdir():
            if file.is_file() or (file / "index.h5").exists():
                loaded = h5ckpt.load(file, "cpu")
                torch.testing.assert_close(loaded["tensors"], state(loaded["step"])["tensors"], rtol=0, atol=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interruptions", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faulthandler.enable()
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in a finalizer
    with tempfile.TemporaryDirectory() as folder:
        interrupter, step = Interrupter(Path(folder)), options.seed * 10**6
        h5ckpt.distributed.save(state(0), Path(folder, "main"))  # an interrupted import is Python's affair
        while interrupter.tally.total() < options.interruptions:
            faulthandler.dump_traceback_later(60, exit=True)
            interrupter.attempt(step := step + 1)
    counts = ", ".join(f"{count} {kind}" for kind, count in interrupter.tally.items())
    print(f"{interrupter.tally.total()} interruptions, no hang, crash or wrong value: {counts}")


if __name__ == "__main__":
    main()
