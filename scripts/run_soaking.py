"""What fault_soak.py and power_cut.py share: the states of a small run, and a tap on its system calls."""

import functools
import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch

KINDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "sharded": {"sharded": True},
    "incremental": {"incremental": True},
    "sharded, incremental": {"sharded": True, "incremental": True},
}
_BY_PATH = "stat", "lstat", "scandir", "listdir", "open", "mkdir", "rmdir", "remove", "replace", "chmod"
_BY_DESCRIPTOR = "fstat", "preadv", "pwrite", "ftruncate", "fsync"

# Takes the name of a call, the path that it is about, its arguments, and a function that makes it.
Tap = Callable[[str, str, tuple[Any, ...], Callable[[], Any]], Any]


class Save(NamedTuple):
    """One call of `manager.save`. No two have the same serial number, or the same values."""

    serial: int
    loss: float
    is_finite: bool = True

    def state(self) -> dict[str, Any]:
        periods = 1, 2, 5, 10**9  # so that shared files come and go
        tensors = [torch.arange(100) + 1000 * (self.serial // period) + period for period in periods]
        return {
            "serial": self.serial,
            "tensors": tensors,
            "weight": torch.full((9,), 1 if self.is_finite else torch.nan),
        }

    def is_in(self, loaded: Any) -> bool:
        pairs = zip(loaded["tensors"], self.state()["tensors"], strict=True)
        return loaded["serial"] == self.serial and all(torch.equal(*pair) for pair in pairs)


def random_rules(chance: random.Random) -> dict[str, Any]:
    return {
        "keep_last": chance.choice([None, 1, 1, 2, 3]),
        "keep_every": chance.choice([None, None, 16]),
        "keep_best": chance.choice([None, ("loss", "min"), ("loss", "min", 2)]),
    }


@contextmanager
def tapped(folder: str, tap: Tap) -> Iterator[None]:
    """Pass through `tap` each system call that is about something in `folder`."""
    paths: dict[int, str] = {}  # of the open descriptors

    def call(name: str, real: Callable[..., Any], first: Any = ".", *args: Any, **options: Any) -> Any:
        path = paths.get(first, "") if isinstance(first, int) else str(first)
        if not path.startswith(folder):
            return real(first, *args, **options)
        result = tap(name, path, (first, *args), lambda: real(first, *args, **options))
        if name == "open":
            paths[result] = path
        return result

    def close(real: Callable[[int], None], fd: int) -> None:
        paths.pop(fd, None)
        real(fd)

    with ExitStack() as stack:
        for name in (*_BY_PATH, *_BY_DESCRIPTOR):
            stack.enter_context(mock.patch.object(os, name, functools.partial(call, name, getattr(os, name))))
        stack.enter_context(mock.patch.object(os, "close", functools.partial(close, os.close)))
        yield
