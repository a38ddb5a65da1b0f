"""Average checkpoints, which may be larger than memory. Needs room for a few of the largest tensor, and 128 MiB."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map

import h5ckpt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+", help="checkpoints of one structure, in any format")
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--key", help="average only this top-level entry, such as model")
    options = parser.parse_args()
    trees = [h5ckpt.load(file) for file in options.inputs]
    if options.key:
        trees = [tree[options.key] for tree in trees]
    options.output.parent.mkdir(parents=True, exist_ok=True)

    # Each mean goes to disk at once. The last save then streams them from there, as lazy tensors.
    with tempfile.TemporaryDirectory(dir=options.output.parent) as scratch:
        means = Means(Path(scratch))
        averaged = tree_map(means.add, *trees)
        means.flush()
        h5ckpt.save(tree_map(lambda find: find(), averaged), options.output, metadata={"average_of": options.inputs})


class Means:
    """Collects means in scratch files. Several share one, since every lazily loaded file holds a descriptor."""

    BATCH_BYTES = 128 << 20

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._batch: list[torch.Tensor] = []
        self._lazy: list[torch.Tensor] = []

    def add(self, *values: Any) -> Any:
        """Give a function that finds the mean later. What is not a floating-point tensor is taken from the last."""
        last = values[-1]
        if not isinstance(last, torch.Tensor) or not last.is_floating_point():
            return lambda: last
        if any(value.shape != last.shape for value in values):
            raise SystemExit(f"These have different shapes: {values}")
        total = torch.zeros(last.shape, dtype=torch.float64 if last.dtype is torch.float64 else torch.float32)
        for value in values:
            total += value.detach().to(total.dtype)
        number = len(self._lazy) + len(self._batch)
        self._batch.append(total.div_(len(values)).to(last.dtype))
        if sum(mean.nbytes for mean in self._batch) >= self.BATCH_BYTES:
            self.flush()
        return lambda: self._lazy[number]

    def flush(self) -> None:
        file = h5ckpt.save(self._batch, self._folder / f"{len(self._lazy)}.h5", fsync=False).file
        self._lazy += h5ckpt.load(file)
        self._batch = []


if __name__ == "__main__":
    main()
