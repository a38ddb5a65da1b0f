"""What a file is to hold, taken from the caller's tree."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from h5ckpt._errors import UnsupportedTypeError
from h5ckpt._format.codecs import Codec
from h5ckpt._format.layout import Decoration
from h5ckpt._format.manifest import Manifest
from h5ckpt._io.memory import collector_paused
from h5ckpt._save.options import SaveOptions, StorageRules
from h5ckpt._tensors.payloads import Payload
from h5ckpt._tree.datasets import Datasets
from h5ckpt._tree.encoding import Encoder


@dataclass
class Contents:
    manifest: Manifest
    payloads: dict[int, Payload] = field(default_factory=dict)  # of each record that is not a link
    codecs: dict[int, Codec] = field(default_factory=dict)
    decoration: Decoration | None = None


@collector_paused()
def flatten(
    obj: Any,
    file: str,
    options: SaveOptions,
    *,
    tensor_path: Callable[[str], str] | None = None,
    quiet: bool = False,
) -> Contents:
    """Copy the tree's structure and small values. Tensors and arrays are only referred to.

    `tensor_path` serves the file of one rank: it turns that file's paths into those that `options.args` speak of.
    """
    rules = StorageRules(options)
    datasets = Datasets(
        file, rules.storage_for if tensor_path is None else lambda path: rules.storage_for(tensor_path(path))
    )
    metadata = encode_metadata(options.metadata, file)
    tree = Encoder(file, datasets, allow_pickle=options.allow_pickle, quiet=quiet).encode_tree(obj)
    if tensor_path is None:
        rules.warn_unmatched(file, (record.path for record in datasets.records))
    return Contents(
        Manifest(tree, datasets.records, metadata, bool(options.checksum)), datasets.payloads, datasets.codecs
    )


def encode_metadata(metadata: Any, file: str) -> Any:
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
