"""The pickles in a Cerebras file: its tree in layout 0.4, and the leaves that have no type of their own."""

import io
from typing import Any

from h5ckpt._errors import is_system_error
from h5ckpt._foreign.pickles import Built, Global, Unpickler
from h5ckpt._foreign.rebuilding import Rebuilder, Unknown
from h5ckpt._foreign.storages import Storages
from h5ckpt._foreign.torch_files import read_legacy
from h5ckpt._foreign.torch_values import Storage, TorchRebuilder
from h5ckpt._io.sources import StreamSource
from h5ckpt._tree.datasets import Datasets
from h5ckpt._tree.encoding import Reference
from h5ckpt._tree.scalars import to_base64

_TREE_NODES = ("torch.utils._pytree.TreeSpec", "torch.utils._pytree.LeafSpec")


def _undilled(callee: Any) -> Any:
    """dill names a built-in type by a call."""
    is_type = type(callee) is Built and callee.name == "dill._dill._load_type"
    return Global("builtins." + callee.arguments[0]) if is_type else callee


def read_tree(data: bytes) -> Built:
    return Unpickler(io.BytesIO(data), len(data)).load()


def shape_of(node: Built, rebuilder: Rebuilder) -> tuple[str | None, Any, list[Any]]:
    """Give the container type, keys and children of a node of torch's TreeSpec, whose fields have changed since."""
    if node.name not in _TREE_NODES:
        raise ValueError(f"its tree holds a {node.name}")
    fields = node.fields()
    kind = None if fields["type"] is None else _undilled(fields["type"]).name
    return kind, rebuilder.value(fields["context"]), fields["children_specs"]


class _LeafRebuilder(TorchRebuilder):
    def rule_for(self, built: Built) -> Any:
        built.callee = _undilled(built.callee)
        return super().rule_for(built)


def read_value(data: bytes, datasets: Datasets) -> Any:
    """Give a pickled leaf if it is harmless, and otherwise a node that keeps its bytes."""

    def storage(call: Built) -> Storage:
        if call.name != "torch.storage._load_from_bytes":
            raise Unknown(call.name)
        pickled = read_legacy(StreamSource(io.BytesIO(rebuilder.value(call.arguments[0])), datasets.file))
        return pickled.storage(pickled.root)

    rebuilder = _LeafRebuilder(datasets, Storages(StreamSource(io.BytesIO(), datasets.file)), storage, len(data))
    try:
        value = rebuilder.value(Unpickler(io.BytesIO(data), len(data)).load())
        if not rebuilder.unknown:
            return value
    except Exception as error:
        if is_system_error(error):
            raise
    name = min(rebuilder.unknown, default="object")
    return Reference(lambda path: {"type": "pickle", "class": name, "data": to_base64(data)})
