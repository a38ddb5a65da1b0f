"""Describes an open checkpoint without reading its data."""

from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from h5ckpt._errors import malformed
from h5ckpt._format.nodes import children, type_of
from h5ckpt._format.spec import MAX_DEPTH, too_deep
from h5ckpt._load.arrays import decode_plain
from h5ckpt._load.opening import open_checkpoint
from h5ckpt._storage import FileLike, StorageOptions, locate
from h5ckpt._storage.records import Checkpoint


class _TorchDtype:
    """A field that is set to a name, and imports torch only when it is read. Without torch it stays the name."""

    def __set__(self, info: object, name: object) -> None:
        vars(info)["dtype"] = str(name).removeprefix("torch.")

    def __get__(self, info: object, owner: object = None) -> Any:
        if info is None:
            raise AttributeError("dtype")  # so that the field has no default
        with suppress(ImportError, KeyError):
            import torch

            return vars(torch)[vars(info)["dtype"]]
        return vars(info)["dtype"]


@dataclass(frozen=True)
class TensorInfo:
    """One tensor or array in a checkpoint."""

    path: str
    shape: tuple[int, ...]
    if TYPE_CHECKING:
        dtype: Any
    else:
        dtype: Any = _TorchDtype()
    device: str | None  # where it was when saved; None for what is not a tensor
    nbytes: int
    stored_bytes: int
    compression: str | None
    tied_to: str | None  # the path that it shares its data with


@dataclass(frozen=True)
class CheckpointInfo:
    """What `inspect` finds.

    Attributes:
        file: The path or URI.
        format: "h5ckpt", "h5ckpt-sharded", "torch", "safetensors", "dcp" or "cerebras".
        version: The h5ckpt format version, or None for other formats.
        nbytes: The size on disk.
        metadata: What was passed to `save` as `metadata`.
        tensors: Every tensor and array, by tensor path.
        tree: The saved tree as plain dicts and lists, with a `TensorInfo` for each tensor and array.
    """

    file: str
    format: str
    version: int | None
    nbytes: int
    metadata: Any
    tensors: dict[str, TensorInfo]
    tree: Any

    def __repr__(self) -> str:
        return (
            f"CheckpointInfo(file={self.file!r}, format={self.format!r}, nbytes={self.nbytes}, "
            f"metadata={self.metadata!r}, {len(self.tensors)} tensors)"
        )


def describe(checkpoint: Checkpoint) -> CheckpointInfo:
    store, file = checkpoint.store, checkpoint.name
    infos = [
        TensorInfo(
            path=record.path,
            shape=record.shape,
            dtype=record.dtype,
            device=record.device,
            nbytes=record.nbytes,
            stored_bytes=store.stored_bytes(index),
            compression=record.compression,
            tied_to=None if store.owner(index) == index else store.records[store.owner(index)].path,
        )
        for index, record in enumerate(store.records)
    ]

    def outline(node: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise too_deep(file)
        while isinstance(node, dict) and node["type"] in ("registered", "enum"):
            node = node["value"]
        if type_of(node) is None:
            return node
        if (below := children(node)) is not None:
            values = [outline(child, depth + 1) for _, child in below]
            if type(node) is list or "keys" not in node:
                return values
            plain_keys = all(not isinstance(key, dict) for key in node["keys"])
            return dict(zip(node["keys"] if plain_keys else (name for name, _ in below), values, strict=True))
        if "dataset" in node:
            return infos[node["dataset"]]
        return (
            f"<{node['type']}: {node['class']}>" if node["type"] in ("pickle", "unsaved") else decode_plain(node, file)
        )

    with malformed(file, "the tree"):
        tree = outline(checkpoint.spec.tree, 0)
    metadata = decode_plain(checkpoint.spec.metadata, file, "metadata")
    tensors = {info.path: info for info in infos}
    return CheckpointInfo(file, checkpoint.format, checkpoint.version, checkpoint.size, metadata, tensors, tree)


def inspect(file: FileLike, *, allow_pickle: bool = False, storage_options: StorageOptions = None) -> CheckpointInfo:
    """Return a checkpoint's tree, tensors, sizes and metadata, without reading tensor data. Works without torch.

    `allow_pickle` matters only for a `torch.save` file that holds objects of unknown classes.
    """
    checkpoint = open_checkpoint(locate(file, storage_options), allow_pickle=allow_pickle)
    with closing(checkpoint.store):
        return describe(checkpoint)
