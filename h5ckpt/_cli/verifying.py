"""`h5ckpt verify`."""

from argparse import Namespace
from contextlib import closing

from h5ckpt._cli.entries import open_argument
from h5ckpt._cli.output import TROUBLE, report, say, shows_progress
from h5ckpt._errors import CheckpointError, CorruptCheckpointError
from h5ckpt._load.verifying import verify_checkpoint


def run(options: Namespace) -> int:
    return max(_verify(file, options) for file in options.files)


def _verify(file: str, options: Namespace) -> int:
    try:
        checkpoint = open_argument(file, options, tolerant=True)
        with closing(checkpoint.store):
            verify_checkpoint(checkpoint, shows_progress())
    except CorruptCheckpointError as error:
        for line in str(error).split("\n"):
            say(line)
        return 1
    except (CheckpointError, OSError, ValueError, ImportError) as error:
        report(error)
        return TROUBLE
    say(f"{file}: OK" if checkpoint.spec.checksums else f"{file}: readable, but it has no checksums to verify")
    return 0
