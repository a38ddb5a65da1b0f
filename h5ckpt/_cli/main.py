"""Arguments, dispatch and exit codes."""

import argparse
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

import h5ckpt
from h5ckpt._cli import TROUBLE, complain, report

_INTERRUPTED = 130
_CLOSED_PIPE = 141


def _json_object(text: str) -> dict[str, object]:
    options = json.loads(text)
    if not isinstance(options, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return options


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.strip().upper())
    unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ") if match else 0
    if match is None or (nbytes := int(float(match[1]) * unit)) < 1:
        raise argparse.ArgumentTypeError(f"expected a size, such as 5GB or 500MiB, not {text!r}")
    return nbytes


def _prefixes(text: str) -> tuple[str, str]:
    old, separator, new = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected OLD=NEW, as in module.= to drop a prefix, not {text!r}")
    return old, new


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="h5ckpt",
        description="Look into, check, compare, copy and convert PyTorch checkpoints. Reads h5ckpt, torch.save, "
        "safetensors and Cerebras files, and sharded, DCP and Hugging Face folders, from paths and URIs.",
    )
    parser.add_argument("--version", action="version", version=f"h5ckpt {h5ckpt.__version__}")
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument(
        "--allow-pickle",
        action="store_true",
        help="build the objects of unknown classes in torch.save files; this can run code",
    )
    shared.add_argument("--storage-options", type=_json_object, metavar="JSON", help="fsspec's options for URIs")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, more: str = "") -> argparse.ArgumentParser:
        return commands.add_parser(name, parents=[shared], help=summary, description=f"{summary.capitalize()}. {more}")

    ls = command("ls", "show a checkpoint's tree, with shapes, dtypes, sizes and small values; or a run's steps")
    ls.add_argument("file", metavar="FILE", help="a checkpoint, or a run's folder")
    ls.add_argument("glob", metavar="GLOB", nargs="?", help="show only matching paths, and what is below them")
    ls.add_argument("--depth", type=_positive, metavar="N", help="show N levels")
    ls.add_argument("--json", action="store_true", help="print JSON")
    ls.add_argument("--stats", action="store_true", help="read each tensor for its min, max, mean, NaNs and infinities")

    verify = command("verify", "read everything, and name each damaged tensor", "Exits 1 if any is damaged.")
    verify.add_argument("files", metavar="FILE", nargs="+", help="a checkpoint, or a folder of them, such as a run")

    diff = command("diff", "show what differs between two checkpoints", "Exits 0 if nothing, else 1.")
    diff.add_argument("first", metavar="A")
    diff.add_argument("second", metavar="B")
    diff.add_argument("glob", metavar="GLOB", nargs="?", help="compare only matching paths, and what is below them")
    diff.add_argument("--sort", action="store_true", help="put the tensors with the largest relative change first")

    copy = command("copy", "copy a file, a step or a run, verified and all or nothing", "Exits 1 if any is damaged.")
    copy.add_argument("source", metavar="SOURCE")
    copy.add_argument("destination", metavar="DESTINATION", help="the copy's name, or a folder to copy into")
    copy.add_argument("--force", action="store_true", help="overwrite a checkpoint that differs")

    convert = command("convert", "write a checkpoint, or part of it, in another format")
    convert.add_argument("source", metavar="SRC", help="a checkpoint, or a run for its latest step")
    convert.add_argument("destination", metavar="DST")
    _add_output_options(convert)

    average = command("average", "write the mean of checkpoints", "Counters are those of the last.")
    average.add_argument("sources", metavar="SOURCE", nargs="+")
    average.add_argument("--output", dest="destination", metavar="DST", required=True)
    _add_output_options(average)

    prune = command("prune", "remove the steps of a run that no rule keeps, and the abandoned ones")
    prune.add_argument("run", metavar="RUN")
    prune.add_argument("--keep-last", type=_positive, metavar="N", required=True, help="keep the N latest steps")
    prune.add_argument("--keep-every", type=_positive, metavar="N", help="and the first at or after each multiple of N")
    prune.add_argument("--keep-best", nargs="+", metavar="WORD", help="and the best, as in `loss min` or `loss min 3`")
    prune.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    return parser


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--to",
        choices=["h5ckpt", "torch", "safetensors"],
        help="the format to write; by default the one that DST's suffixes name, and otherwise h5ckpt",
    )
    parser.add_argument(
        "--max-shard-size",
        type=_size,
        metavar="SIZE",
        help="make DST a folder for from_pretrained, with safetensors shards of at most this size, such as 5GB",
    )
    parser.add_argument("--select", action="append", metavar="GLOB", help="keep only matching paths; may be repeated")
    parser.add_argument("--root", metavar="PATH", help="make this branch the top level, as in --root model")
    parser.add_argument(
        "--rename",
        action="append",
        type=_prefixes,
        metavar="OLD=NEW",
        help="change a prefix of the paths; may be repeated",
    )
    parser.add_argument("--dtype", help="cast floating-point tensors, as in --dtype bfloat16")
    parser.add_argument("--compression", choices=["zstd"], help="compress an h5ckpt file")
    parser.add_argument(
        "--base", metavar="FILE", help="refer to this h5ckpt file, beside DST, for tensors that it holds"
    )
    parser.add_argument("--force", action="store_true", help="overwrite DST")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            status: int = import_module(f"h5ckpt._cli.{options.command}").run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
        return _CLOSED_PIPE
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        report(error)
        return TROUBLE
