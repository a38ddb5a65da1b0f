"""Describes an open checkpoint without reading its data."""

from dataclasses import dataclass
from typing import Any

import torch

from h5ckpt._errors import malformed
from h5ckpt._format.manifest import MAX_DEPTH, too_deep
from h5ckpt._format.nodes import children
from h5ckpt._load.placement import Placement
from h5ckpt._stores.base import Checkpoint
from h5ckpt._tensors.payloads import PayloadStore
from h5ckpt._tensors.raw import dtype_of
from h5ckpt._tree.decoding import Decoder


@dataclass(frozen=True)
class TensorInfo:
    """One tensor or array in a checkpoint."""

    path: str
    shape: tuple[int, ...]
    dtype: torch.dtype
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
        format: "h5ckpt", "h5ckpt-sharded", "torch", "safetensors" or "cerebras".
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


def decode_plain(node: Any, file: str, path: str = "") -> Any:
    """Decode a node that needs no dataset."""
    return Decoder(file, Placement(PayloadStore(file, [], {}), None), allow_pickle=False).decode_tree(node, path)


def describe(checkpoint: Checkpoint) -> CheckpointInfo:
    store, file = checkpoint.store, checkpoint.name
    infos = [
        TensorInfo(
            path=record.path,
            shape=record.shape,
            dtype=dtype_of(record, file),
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
        if not isinstance(node, dict | list):
            return node
        if (below := children(node)) is not None:
            values = [outline(child, depth + 1) for _, child in below]
            if isinstance(node, list) or "keys" not in node:
                return values
            plain_keys = all(not isinstance(key, dict) for key in node["keys"])
            return dict(zip(node["keys"] if plain_keys else (name for name, _ in below), values, strict=True))
        assert isinstance(node, dict)
        if "dataset" in node:
            return infos[node["dataset"]]
        return (
            f"<{node['type']}: {node['class']}>" if node["type"] in ("pickle", "unsaved") else decode_plain(node, file)
        )

    with malformed(file, "the tree"):
        tree = outline(checkpoint.manifest.tree, 0)
    metadata = decode_plain(checkpoint.manifest.metadata, file, "metadata")
    tensors = {info.path: info for info in infos}
    return CheckpointInfo(file, checkpoint.format, checkpoint.version, checkpoint.size, metadata, tensors, tree)
