"""Tells what a file is from its first bytes, and says so when it is not a checkpoint."""

import enum
import re

from h5ckpt._errors import CheckpointError, CorruptCheckpointError
from h5ckpt._foreign.hugging_face import MAX_INDEX_BYTES
from h5ckpt._foreign.torch_files import TORCH_LEGACY_MAGIC, TORCH_LEGACY_NUMBER
from h5ckpt._format.seal import HDF5_SIGNATURE, SEAL_BYTES, SEAL_WITHIN_BYTES, find_seal
from h5ckpt._format.zips import USER_BLOCK
from h5ckpt._io.sources import Source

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
    head = source.read(0, SEAL_WITHIN_BYTES + SEAL_BYTES)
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
