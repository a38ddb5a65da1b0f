"""The `torch.save` files that `torch.load` reads for us: those that it takes as weights, or that the caller trusts."""

import io
import pickle
from typing import Any

import torch

from h5ckpt._errors import CheckpointError, MemoryWarning, is_system_error, size_text, warn
from h5ckpt._read.foreign.torch_files import TorchFile, check_crcs, is_zip
from h5ckpt._read.foreign.torch_values import NEEDS_TORCH
from h5ckpt._runtime import memory
from h5ckpt._storage.records import Checkpoint
from h5ckpt._storage.sources import FileReplaced, Source, SourceFile
from h5ckpt._tensors.datasets import TensorDatasets
from h5ckpt._tensors.raw import safe_globals
from h5ckpt._tensors.to_nodes import TorchEncoder
from h5ckpt._tree.datasets import PayloadStore
from h5ckpt._write.plan import FilePlan

LARGE_FILE_BYTES = 10 * 10**9

# Besides torch's own.
_WEIGHTS_ONLY = {
    *["collections.OrderedDict", "collections.Counter", "_codecs.encode"],
    *["builtins.set", "builtins.bytearray", "builtins.complex"],
}


class NotOnlyWeights(CheckpointError, pickle.UnpicklingError):
    """`torch.load(weights_only=True)` has refused the file."""


def passes_for_weights(found: TorchFile) -> bool:
    """Return whether `torch.load` is likely to take a file with `weights_only=True`."""
    allowed = {name.replace("numpy._core", "numpy.core") for name in safe_globals()} | {NEEDS_TORCH}
    others = {name for name in found.globals if not name.startswith("torch.") or "Generator" in name} - _WEIGHTS_ONLY
    return others | found.unknown <= allowed


def is_mappable(source: Source) -> bool:
    """For `torch.load`, which then needs a path, and goes by its suffix."""
    return source.path is not None and not source.path.endswith(".safetensors") and is_zip(source)


def open_through_torch(source: Source, *, verify: bool, allow_pickle: bool) -> Checkpoint:
    """Open a file for more than loading whole. Where it can be mapped, its tensors are read only when used."""
    tree = load_torch_file(source, "cpu", verify=verify, allow_pickle=allow_pickle, mmap=is_mappable(source))
    encoder = TorchEncoder(datasets := TensorDatasets(source.name), allow_pickle=True, quiet=True)
    plan = FilePlan.of(encoder.encode_tree(tree), datasets, checksums=is_zip(source))
    plan.spec.torch = {"objects": encoder.has_taken_state_dicts}
    return Checkpoint(
        plan.spec, PayloadStore(source.name, plan.spec.records, plan.payloads), source.size, "torch", None, True
    )


def load_torch_file(source: Source, map_location: Any, *, verify: bool, allow_pickle: bool, **keywords: Any) -> Any:
    if is_our_choice := keywords.get("weights_only") is None:
        # Always explicit, or an environment variable could switch the protection off.
        keywords["weights_only"] = not allow_pickle and keywords.get("pickle_module") is None
    if not keywords.get("mmap"):
        warn_about_size(source)
    if verify and is_zip(source):
        check_crcs(source)  # `torch.load` never does
    try:
        file: Any = source.path or io.BufferedReader(SourceFile(source), 1 << 20)
        if source.path is not None and not keywords.get("mmap"):
            with open(source.path, "rb") as opened:  # given a path, torch.load goes by its suffix
                return torch.load(opened, map_location, **keywords)
        return torch.load(file, map_location, **keywords)
    except Exception as error:
        if is_system_error(error) or isinstance(error, FileReplaced):
            raise
        if isinstance(error, pickle.UnpicklingError) and keywords["weights_only"]:
            reason = next((line.strip() for line in str(error).splitlines() if "Unsupported" in line), "")
            remedy = "allow_pickle=True" if is_our_choice else "weights_only=False"
            raise NotOnlyWeights(
                f"{source.name} is a torch.save file that is damaged, or holds more than weights. "
                f"If you trust it, pass {remedy}. {reason[:300]}"
            ) from error
        raise CheckpointError(f"{source.name} is a torch.save file that torch.load could not read: {error}") from error


def warn_about_size(source: Source) -> None:
    size, available = size_text(source.size), memory.available_bytes()
    way_out = "Pass mmap=True, or run `h5ckpt convert` on it once, after which it loads lazily."
    if source.size > LARGE_FILE_BYTES:
        warn(
            f"{source.name} is a torch.save file of {size}, all of which is read into memory. {way_out}", MemoryWarning
        )
    if source.size > available:
        warn(
            f"{source.name} takes {size}, more than the {size_text(available)} of available memory, so loading it "
            f"may get this process killed. {way_out}",
            MemoryWarning,
        )
