"""A plan that streams from an open checkpoint, without its tree being decoded."""

from h5ckpt._errors import malformed
from h5ckpt._format.nodes import Node, datasets_in, relocated, tagged_in
from h5ckpt._save.options import SaveOptions, StorageRules
from h5ckpt._stores.base import Checkpoint
from h5ckpt._tensors.datasets import TensorDatasets
from h5ckpt._write.plan import Plan


def plan_of_copy(source: Checkpoint, tree: Node, options: SaveOptions) -> Plan:
    """Take `tree`, made of nodes of `source`, as the tree of a new file."""
    datasets = TensorDatasets(source.name, StorageRules(options).storage_for)

    with malformed(source.name, "the tree"):
        # These depend on the dtypes of their parts.
        exact = set(
            datasets_in([node for node in tagged_in(tree) if node.get("type") in ("quantized", "wrapper", "pickle")])
        )
        tree = relocated(
            tree,
            lambda index, path: datasets.add_stored(source.store, index, path, cast=index not in exact),
        )
    return Plan.of(tree, datasets, source.spec.metadata)
