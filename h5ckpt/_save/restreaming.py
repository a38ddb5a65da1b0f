"""Contents that stream from an open checkpoint, without its tree being decoded."""

from typing import Any

from h5ckpt._errors import malformed
from h5ckpt._format.manifest import Manifest
from h5ckpt._format.names import RESERVED_GROUP, is_under
from h5ckpt._format.nodes import renumbered, rewritten
from h5ckpt._save.contents import Contents
from h5ckpt._save.options import SaveOptions, StorageRules
from h5ckpt._stores.base import Checkpoint
from h5ckpt._tree.datasets import Datasets


def copied_contents(source: Checkpoint, tree: Any, branch: str, options: SaveOptions) -> Contents:
    """Take `tree`, made of nodes of `source` from below the path `branch`, as the tree of a new file."""
    store, datasets = source.store, Datasets(source.name, StorageRules(options).storage_for)
    exact: set[int] = set()

    def prepare(node: dict[str, Any]) -> Any:
        if node.get("type") in ("quantized", "wrapper"):  # these depend on the dtypes of their parts
            renumbered(node, lambda index: exact.add(index) or index)  # type: ignore[func-returns-value]
        return node["items"] if node.get("type") == "per_rank" else node

    def copy(index: int) -> int:
        path = store.records[index].path
        named = is_under(path, branch) and not is_under(path, RESERVED_GROUP)
        return datasets.add_stored(
            store, index, path[len(branch) :].lstrip("/") if named else None, cast=index not in exact
        )

    with malformed(source.name, "the tree"):
        tree = renumbered(rewritten(tree, prepare), copy)
    return Contents(Manifest(tree, datasets.records, source.manifest.metadata), datasets.payloads, datasets.codecs)
