"""Rebuilds the tree of a Cerebras file."""

from collections import OrderedDict
from typing import Any

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, UnsupportedTypeError, malformed
from h5ckpt._foreign.cerebras.arrays import Arrays
from h5ckpt._foreign.cerebras.layouts import Layout04, Layout05
from h5ckpt._foreign.storages import ForeignStore
from h5ckpt._format.spec import MAX_DEPTH, Spec, too_deep
from h5ckpt._stores.base import Checkpoint
from h5ckpt._stores.hdf5 import Hdf5View
from h5ckpt._tree.encoding import Encoder

_LAYOUTS: dict[float, Any] = {0.4: Layout04, 0.5: Layout05}
_MAPPINGS = {"builtins.dict": dict, "collections.OrderedDict": OrderedDict}
_SEQUENCES = {"builtins.list": list, "builtins.tuple": tuple, "builtins.set": set}
# A pickle can share nodes, and so describe a vast tree in a few bytes.
_MAX_NODES = 1_000_000


def open_cerebras(view: Hdf5View) -> Checkpoint:
    arrays = Arrays(view)
    with malformed(arrays.name, "this Cerebras checkpoint"):
        version = float(view.file.attrs.get("__version__", 0.1))
        if version not in _LAYOUTS:
            raise CheckpointError(
                f"{arrays.name} is a Cerebras checkpoint in layout {version}, and h5ckpt reads 0.4 and 0.5. "
                "Load it and save it again with cerebras-pytorch 2.0 to 2.10."
            )
        layout = _LAYOUTS[version](arrays)
        tree = _TreeBuilder(arrays.name, layout).build(layout.root(), [])
        nodes = Encoder(arrays.datasets, allow_pickle=False, quiet=True).encode_tree(tree)
    spec = Spec(nodes, arrays.datasets.records, checksums=False)
    return Checkpoint(spec, ForeignStore(arrays.datasets, [arrays]), view.source.size, "cerebras", None)


class _TreeBuilder:
    def __init__(self, file: str, layout: Any) -> None:
        self._file, self._layout = file, layout
        self._names: set[str] = set()
        self._nodes = 0

    def build(self, node: Any, steps: list[str]) -> Any:
        self._count(len(steps))
        kind, keys, children = self._layout.shape_of(node)
        if kind is None:
            return self._leaf(".".join(steps))
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](self.build(child, [*steps, str(place)]) for place, child in enumerate(children))
        if kind not in _MAPPINGS:
            raise UnsupportedTypeError(
                f"{self._file}: {'.'.join(steps)!r} is a {kind!r:.80}, which this layout cannot restore. "
                "Save it as a dict or a list."
            )
        pairs = zip((self._key(key, len(steps)) for key in keys), children, strict=True)
        return _MAPPINGS[kind]((key, self.build(child, [*steps, str(key)])) for key, child in pairs)

    def _count(self, depth: int) -> None:
        self._nodes += 1
        if depth >= MAX_DEPTH:
            raise too_deep(self._file)
        if self._nodes > _MAX_NODES:
            raise ValueError(f"its tree has more than {_MAX_NODES} nodes")

    def _key(self, key: Any, depth: int) -> Any:
        self._count(depth)
        if isinstance(key, list | tuple):  # JSON turns tuples into lists
            return tuple(self._key(part, depth + 1) for part in key)
        if not isinstance(key, str | int | float | bytes | None):
            raise ValueError("a key is not a plain value")
        return key

    def _leaf(self, name: str) -> Any:
        if name in self._names:
            raise CorruptCheckpointError(
                f"{self._file}: two entries were saved under the name {name!r}, so one of them was lost. "
                "Save the state again with keys that differ once they are joined with dots."
            )
        self._names.add(name)
        return self._layout.leaf(name)
