"""What a file is to hold, taken from the caller's tree."""

from dataclasses import dataclass, field
from typing import Any

from h5ckpt._errors import UnsupportedTypeError
from h5ckpt._format.codecs import Codec
from h5ckpt._format.layout import Decoration
from h5ckpt._format.manifest import Manifest
from h5ckpt._save.options import SaveOptions, StorageRules
from h5ckpt._stores.base import Checkpoint
from h5ckpt._tensors.payloads import Payload, PayloadStore
from h5ckpt._tree.datasets import Datasets
from h5ckpt._tree.encoding import Encoder


@dataclass
class Contents:
    manifest: Manifest
    payloads: dict[int, Payload] = field(default_factory=dict)  # of each record that is not a link
    codecs: dict[int, Codec] = field(default_factory=dict)
    decoration: Decoration | None = None


def flatten(obj: Any, file: str, options: SaveOptions) -> Contents:
    """Copy the tree's structure and small values. Tensors and arrays are only referred to."""
    rules = StorageRules(options)
    datasets = Datasets(file, rules.storage_for)
    metadata = _encode_metadata(options.metadata, file)
    tree = Encoder(file, datasets, allow_pickle=options.allow_pickle).encode_tree(obj)
    rules.warn_unmatched(file, (record.path for record in datasets.records))
    return Contents(Manifest(tree, datasets.records, metadata, bool(options.checksum)), datasets.payloads, datasets.codecs)


def _encode_metadata(metadata: Any, file: str) -> Any:
    if metadata is None:
        return None
    datasets = Datasets(file, StorageRules(SaveOptions()).storage_for)
    remedy = f"{file}: metadata takes plain values only. Put tensors, arrays and objects in the saved tree."
    try:
        node = Encoder(file, datasets, allow_pickle=False).encode_tree(metadata, "metadata", inline=True)
    except UnsupportedTypeError as error:
        raise UnsupportedTypeError(remedy) from error
    if datasets.records:
        raise UnsupportedTypeError(f"{remedy} {datasets.records[0].path!r} is not plain; for a scalar, use .item().")
    return node


def as_checkpoint(tree: Any, file: str, size: int, format: str, metadata: Any = None) -> Checkpoint:
    """Present a tree of CPU or lazy tensors as an open checkpoint, so that other formats share the read path."""
    contents = flatten(tree, file, SaveOptions(metadata=metadata, checksum=False))
    store = PayloadStore(file, contents.manifest.records, contents.payloads)
    return Checkpoint(contents.manifest, store, size, format, None)
