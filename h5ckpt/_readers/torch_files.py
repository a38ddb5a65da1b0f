"""Files written by `torch.save`, which `torch.load` reads for us."""

import io
import pickle
import zipfile
from typing import Any

import torch

from h5ckpt._errors import CheckpointError, MemoryWarning, is_system_error, size_text, warn
from h5ckpt._io import memory
from h5ckpt._io.sources import Source, SourceFile
from h5ckpt._save.contents import flatten
from h5ckpt._save.options import SaveOptions
from h5ckpt._stores.base import Checkpoint
from h5ckpt._tensors.payloads import PayloadStore

LARGE_FILE_BYTES = 10 * 10**9


class _TorchFileStore(PayloadStore):
    source: Source

    def structure_faults(self) -> dict[str, str]:
        """`torch.load` never checks the zip format's own checksums."""
        if not _is_zip(self.source):
            return {}
        faults = {}
        with zipfile.ZipFile(io.BufferedReader(SourceFile(self.source), 1 << 20)) as archive:
            for member in archive.infolist():
                try:
                    with archive.open(member) as data:
                        while member.CRC and data.read(1 << 22):  # torch can be told to leave it zero
                            pass
                except zipfile.BadZipFile:
                    faults[member.filename] = "is a zip member that fails its checksum"
        return faults


def _is_zip(source: Source) -> bool:
    return source.read(0, 2) == b"PK"


def open_torch_file(source: Source, *, allow_pickle: bool) -> Checkpoint:
    """Open a file for more than loading whole. Where it can be mapped, its tensors are read only when used."""
    # Given a path, torch.load goes by its suffix.
    mappable = source.path is not None and not source.path.endswith(".safetensors") and _is_zip(source)
    tree = load_torch_file(source, "cpu", allow_pickle=allow_pickle, mmap=mappable)
    contents = flatten(tree, source.name, SaveOptions(checksum=_is_zip(source)), quiet=True)
    store = _TorchFileStore(source.name, contents.manifest.records, contents.payloads, source.close)
    store.source = source
    return Checkpoint(contents.manifest, store, source.size, "torch", None)


def load_torch_file(source: Source, map_location: Any, *, allow_pickle: bool, **keywords: Any) -> Any:
    if keywords.get("weights_only") is None:
        # Always explicit, or an environment variable could switch the protection off.
        keywords["weights_only"] = not allow_pickle and keywords.get("pickle_module") is None
    if not keywords.get("mmap"):
        _warn_about_size(source)
    try:
        file: Any = source.path or io.BufferedReader(SourceFile(source), 1 << 20)
        if source.path is not None and not keywords.get("mmap"):
            with open(source.path, "rb") as opened:  # given a path, torch.load goes by its suffix
                return torch.load(opened, map_location, **keywords)
        return torch.load(file, map_location, **keywords)
    except Exception as error:
        if is_system_error(error):
            raise
        if isinstance(error, pickle.UnpicklingError) and keywords["weights_only"]:
            reason = next((line.strip() for line in str(error).splitlines() if "Unsupported" in line), "")
            raise CheckpointError(
                f"{source.name} is a torch.save file that is damaged, or holds more than weights. "
                f"If you trust it, pass allow_pickle=True. {reason[:300]}"
            ) from error
        raise CheckpointError(f"{source.name} is a torch.save file that torch.load could not read: {error}") from error


def _warn_about_size(source: Source) -> None:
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
