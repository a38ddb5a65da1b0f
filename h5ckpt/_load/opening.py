"""Opens a checkpoint of any format. Imports torch only for the formats that need it."""

import enum
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, listed, logger
from h5ckpt._format.nodes import type_of
from h5ckpt._format.shards import INDEX_NAME
from h5ckpt._format.spec import HDF5_SIGNATURE, HEAD_BYTES, find_seal
from h5ckpt._format.zips import USER_BLOCK
from h5ckpt._read.bases import attach_bases
from h5ckpt._read.folders import ACCELERATE, ONE_STATE_FILE, latest_of
from h5ckpt._read.foreign import dcp
from h5ckpt._read.foreign.cerebras import open_cerebras
from h5ckpt._read.foreign.hugging_face import MAX_INDEX_BYTES, open_index, open_safetensors, weights_among
from h5ckpt._read.foreign.torch_files import (
    TORCH_LEGACY_MAGIC,
    TORCH_LEGACY_NUMBER,
    Refused,
    TorchFile,
    end_at_first_torch_file,
    is_zip,
    open_torch_file,
)
from h5ckpt._read.foreign.torch_values import NEEDS_TORCH
from h5ckpt._read.hdf5 import Hdf5View, Unusable, parsing
from h5ckpt._read.sharded import ONE_PROCESS, Viewer, open_sharded
from h5ckpt._read.validation import is_intact, open_native, seal_of
from h5ckpt._storage.locations import Location, Place
from h5ckpt._storage.records import Checkpoint
from h5ckpt._storage.sources import Source

# Tells what a file is from its first bytes, and says so when it is not a checkpoint.


_HEAD_BYTES = 1 << 16
_DOWNLOAD_AGAIN = "The download probably failed: fetch the file itself again, and check the address and your access."
_OTHER_KINDS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file it points to. Run `git lfs pull`.",
    b"\x1f\x8b": "a gzip archive. Unpack it first, with `gunzip` or `tar xf`.",
    b"BZh": "a bzip2 archive. Unpack it first, with `bunzip2` or `tar xf`.",
    b"\xfd7zXZ\x00": "an xz archive. Unpack it first, with `unxz` or `tar xf`.",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive. Unpack it first, with `unzstd` or `tar xf`.",
    b"\x93NUMPY": "a NumPy array. Open it with numpy.load.",
    b"GGUF": "a GGUF model. Open it with the gguf package.",
}


class Format(enum.Enum):
    HDF5 = "hdf5"
    TORCH = "torch"
    DCP = "dcp"
    SAFETENSORS = "safetensors"
    INDEX = "index"  # of a Hugging Face model's shards


def identify(source: Source) -> Format:
    """Raises for a file that is no checkpoint."""
    source.prefetch(_HEAD_BYTES)
    head = source.read(0, HEAD_BYTES)
    if head.startswith(HDF5_SIGNATURE):
        return Format.HDF5
    if head.startswith(b"PK\x03\x04"):
        return Format.HDF5 if _is_torch_compatible(source, head) else Format.TORCH
    if (head[:1] == b"\x80" and TORCH_LEGACY_MAGIC in head[:32]) or head.startswith(b"L%d" % TORCH_LEGACY_NUMBER):
        return Format.TORCH
    if head[:1] == b"\x80" and b"torch.distributed.checkpoint.metadata" in head[:64]:
        return Format.DCP
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") < 1 << 32:
        return Format.SAFETENSORS
    if _is_index_of_shards(source, head):
        return Format.INDEX
    if head[257:262] != b"ustar":
        has_user_block = any(head[offset : offset + 8] == HDF5_SIGNATURE for offset in (512, 1024, 2048, 4096, 8192))
        if has_user_block or find_seal(head) is not None:  # with a seal, it is ours and its signature is damaged
            return Format.HDF5
    raise _refusal(source, head)


def _is_torch_compatible(source: Source, head: bytes) -> bool:
    """A seal is not enough, as a tensor in a file of torch's own may hold the bytes of one of ours."""
    seal = find_seal(head)
    if head.startswith(USER_BLOCK):
        return seal is not None or head[len(USER_BLOCK) :].startswith(HDF5_SIGNATURE)
    return seal is not None and seal.file_size == source.size


def _is_index_of_shards(source: Source, head: bytes) -> bool:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if re.search(r"\.index(\.[^./]+)?\.json$", source.name):
        return bool(text) and not text.startswith((b"<", *_OTHER_KINDS))
    return text.startswith(b"{") and source.size < MAX_INDEX_BYTES and b'"weight_map"' in source.read(0, source.size)


def _refusal(source: Source, head: bytes) -> CheckpointError:
    name, text = source.name, head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return CorruptCheckpointError(
            f"{name} is empty. Its copy or download failed, so fetch it again; for a file object, seek to the start."
        )
    if HDF5_SIGNATURE.startswith(head) or not head.strip(b"\0"):
        return CorruptCheckpointError(f"{name} is cut short, or starts with only zeros. Use another copy of it.")
    if head.startswith(HDF5_SIGNATURE[:4]):
        return CorruptCheckpointError(
            f"{name} is an HDF5 file damaged by a text-mode transfer. Copy it again as binary."
        )
    kind = next((kind for magic, kind in _OTHER_KINDS.items() if head.startswith(magic)), None)
    if head[257:262] == b"ustar":
        kind = "a tar archive. Unpack it first, with `tar xf`."
    elif text.startswith(b"<"):
        kind = f"an {'HTML page' if b'html' in text else 'XML or HTML message'}. {_DOWNLOAD_AGAIN}"
    elif text.startswith((b"{", b"[")):
        kind = f"JSON text. {_DOWNLOAD_AGAIN}"
    elif head[0] == 0x80 and head[1:2] in b"\x02\x03\x04\x05":
        kind = "a plain pickle, not a torch.save file. If you trust it, open it with pickle.load."
    unknown = f"not an h5ckpt, torch.save, safetensors or Cerebras file: it starts with {head[:16]!r}. Check the path."
    return CheckpointError(f"{name} is {kind or unknown}")


@contextmanager
def identified(location: Location) -> Iterator[tuple[Location, Source, Format]]:
    """Return the file that stands for `location`, its bytes and its kind. It is closed only if the body fails."""
    location.wait_for_saves()
    try:
        source = location.open()
    except IsADirectoryError:
        assert isinstance(location, Place)
        location = _main_file(location)
        source = location.open()
    try:
        if not isinstance(location, Place):
            _end_at_first_checkpoint(source)
        kind = identify(source)
        logger.debug("%s: recognised as %s", source.name, kind.value)
        yield location, source, kind
    except BaseException:
        source.close()
        raise


def _end_at_first_checkpoint(source: Source) -> None:
    """A stream may hold several, one after another."""
    whole, seal = source.size, seal_of(source)
    if seal is not None and seal.file_size <= whole:
        source.size = seal.file_size
        if seal.file_size == whole or is_intact(source, seal):
            return
        source.size = whole
    with suppress(CheckpointError):  # opening it says what is wrong
        end_at_first_torch_file(source)


def _main_file(folder: Place) -> Place:
    names = sorted(folder.entries())
    if INDEX_NAME in names or folder.child(INDEX_NAME).exists():  # a listing can lag on NFS
        return folder.child(INDEX_NAME)
    if ONE_STATE_FILE.commit_file in names and latest_of(folder, [ONE_STATE_FILE, ACCELERATE]) is ONE_STATE_FILE:
        return folder.child(ONE_STATE_FILE.commit_file)
    if (name := dcp.METADATA_NAME if dcp.METADATA_NAME in names else weights_among(names, folder.name)) is not None:
        return folder.child(name)
    if any(name.startswith("step-") for name in names):
        remedy = "Use CheckpointManager(folder).load_latest(), or name one step."
    elif any(name.endswith(".distcp") for name in names):
        remedy = f"It has no {dcp.METADATA_NAME}, so DCP's save never finished, or a copy left out hidden files."
    elif any(name.startswith("rank-") for name in names):
        remedy = f"It has no {INDEX_NAME}, so its sharded save never finished. Use an earlier checkpoint."
    else:
        remedy = f"Name a file in it: it holds {listed(names, 5) or 'nothing'}."
    raise CheckpointError(f"{folder.name} is a folder that is not one checkpoint. {remedy}")


def open_checkpoint(
    location: Location,
    *,
    verify: bool = True,
    allow_pickle: bool = False,
    tolerant: bool = False,
    viewer: Viewer = ONE_PROCESS,
) -> Checkpoint:
    """With `tolerant`, damage shows when it is read."""
    with identified(location) as found:
        return open_identified(*found, verify=verify, allow_pickle=allow_pickle, tolerant=tolerant, viewer=viewer)


class _Options(NamedTuple):
    verify: bool
    allow_pickle: bool
    tolerant: bool = False
    viewer: Viewer = ONE_PROCESS
    may_be_lost: bool = False  # a torch.save file may then hold nothing that we can rebuild


def open_identified(location: Location, source: Source, kind: Format, **options: Any) -> Checkpoint:
    return _OPENERS[kind](location, source, _Options(**options))


def _open_hdf5(location: Location, source: Source, options: _Options) -> Checkpoint:
    verify, tolerant = options.verify, options.tolerant
    if (checkpoint := open_native(source, verify=verify, tolerant=tolerant)) is None:
        return open_cerebras(_cerebras_view(source))
    if checkpoint.spec.shards is not None:
        return open_sharded(checkpoint, location, verify=verify, tolerant=tolerant, viewer=options.viewer)
    attach_bases(checkpoint, location, verify=verify, tolerant=tolerant or not verify)
    return checkpoint


def _open_torch(location: Location, source: Source, options: _Options) -> Checkpoint:
    verify, allow_pickle = options.verify, options.allow_pickle
    found = scan_torch_file(source, verify=verify, allow_pickle=allow_pickle, may_be_lost=options.may_be_lost)
    if found is not None:
        return found.checkpoint
    from h5ckpt._load.api import open_through_torch

    return open_through_torch(source, verify=verify, allow_pickle=allow_pickle)


def _part_opener(location: Location, options: _Options) -> Callable[[Source], Checkpoint]:
    def open_part(part: Source) -> Checkpoint:
        if (kind := identify(part)) not in (Format.TORCH, Format.SAFETENSORS) and not is_zip(part):  # torch-compatible
            raise CheckpointError(f"{part.name} is neither a torch.save nor a safetensors file. Fetch it again.")
        return _OPENERS[kind](location, part, _Options(options.verify, options.allow_pickle, may_be_lost=True))

    return open_part


_OPENERS: dict[Format, Callable[[Location, Source, _Options], Checkpoint]] = {
    Format.HDF5: _open_hdf5,
    Format.TORCH: _open_torch,
    Format.SAFETENSORS: lambda location, source, options: open_safetensors(source, verify=options.verify),
    Format.DCP: lambda location, source, options: dcp.open_dcp(location, source, _part_opener(location, options)),
    Format.INDEX: lambda location, source, options: open_index(location, source, _part_opener(location, options)),
}


def scan_torch_file(
    source: Source, *, verify: bool, allow_pickle: bool, may_be_lost: bool = False, encoding: str = "utf-8"
) -> TorchFile | None:
    """Return None for a file that holds more than we rebuild, if the caller has let `torch.load` build all of that."""
    try:
        found = open_torch_file(source, verify=verify, encoding=encoding)
    except Refused:
        if allow_pickle:
            return None
        raise
    if found.unknown and (allow_pickle or _torch_would_load(found)):
        return None
    if type_of(found.checkpoint.spec.tree) == "unsaved" and not may_be_lost:
        raise CheckpointError(
            f"{source.name} is a torch.save file that holds one object, and building that runs its code. "
            f"If you trust the file, pass allow_pickle=True. The object is a {min(found.unknown)}."
        ) from pickle.UnpicklingError(min(found.unknown))
    return found


def _torch_would_load(found: TorchFile) -> bool:
    if sys.modules.get("torch") is None and found.unknown != {NEEDS_TORCH}:  # so nothing can have been allowed
        return False
    from h5ckpt._load.api import passes_for_weights

    return passes_for_weights(found)


def _cerebras_view(source: Source) -> Hdf5View:
    try:
        view = Hdf5View(source)
        with parsing():
            attributes, members = view.file.attrs, list(view.file.id)
            if "__spec__" in attributes:
                return view
            keras = "keras_version" in attributes or bool({b"model_weights", b"layers", b"vars"} & {*members})
    except Unusable as fault:
        raise CheckpointError(f"{source.name} {fault}. Use another copy of it.") from fault
    view.close()
    if keras:
        raise CheckpointError(f"{source.name} is a Keras HDF5 file, not an h5ckpt checkpoint. Open it with Keras.")
    raise CheckpointError(
        f"{source.name} is an HDF5 file, but not an h5ckpt or Cerebras checkpoint: it has no '.h5ckpt' group, "
        f"only {listed([name.decode(errors='replace') for name in members], 5) or 'an empty root'}. Open it with h5py."
    )
