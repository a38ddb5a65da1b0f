"""The h5ckpt command, and what its commands print through. What `--help` and `ls` import must not import torch."""

import re
import sys

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, escaped
from h5ckpt._storage.sources import FileReplaced

DAMAGED, TROUBLE = 1, 2
# After these, a command goes on to its next checkpoint.
FAILURES = (CheckpointError, OSError, ValueError, ImportError)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def say(line: str) -> None:
    print(escaped(line))


def complain(message: str) -> None:
    print("h5ckpt: " + escaped(re.sub(r"\s*\n\s*", " ", message)), file=sys.stderr)


def report(error: Exception) -> None:
    if isinstance(error, OSError) and error.filename is not None:
        complain(f"{error.filename}: {error.strerror}")
    else:
        message = str(error) or type(error).__name__
        complain(re.sub(r"(pass|load it with) allow_pickle=True", "pass --allow-pickle", message))


def outcome_of(error: Exception) -> int:
    """Report a failure, and return its exit status."""
    if not isinstance(error, CorruptCheckpointError) or isinstance(error, FileReplaced):
        report(error)
        return TROUBLE
    for line in getattr(error, "lines", [str(error)]):
        say(line)
    return DAMAGED


def shows_progress() -> bool:
    return sys.stderr.isatty()
