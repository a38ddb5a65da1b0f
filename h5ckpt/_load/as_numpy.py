"""`h5ckpt.numpy.load`."""

from contextlib import closing
from typing import Any

from h5ckpt._errors import malformed
from h5ckpt._format.nodes import datasets_in, select
from h5ckpt._io.files import FileLike, StorageOptions, locate
from h5ckpt._load.arrays import ArrayReader
from h5ckpt._load.opening import open_checkpoint
from h5ckpt._tree.decoding import Decoder


def load(file: FileLike, *, key: str | None = None, verify: bool = True, storage_options: StorageOptions = None) -> Any:
    """Load a checkpoint with a NumPy array for each tensor, without importing torch.

    bfloat16 and float8 take the dtypes of ml_dtypes. torch's dtypes and devices come as their names, and a sparse or
    quantized tensor as a dict of its parts.

    Args:
        file: Anything that `h5ckpt.load` opens.
        key: The tensor path of the only branch to read, such as "model".
        verify: Check each block against its checksum.
        storage_options: Passed to fsspec for a URI.
    """
    checkpoint, branch = open_checkpoint(locate(file, storage_options), verify=verify), (key or "").strip("/")
    with closing(checkpoint.store) as store:
        reader = ArrayReader(store)
        with malformed(store.name, "the tree"):
            node = select(checkpoint.spec.tree, branch, store.name)
            reader.read_ahead(datasets_in(node))
        return Decoder(reader).decode_tree(node, branch)
