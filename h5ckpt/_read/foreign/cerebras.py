"""Checkpoints written by the cerebras-pytorch package, in its HDF5 layouts 0.4 and 0.5."""

import io
import json
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np
import psutil
from h5py import h5d

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, UnsupportedTypeError, is_system_error, malformed
from h5ckpt._format.blocks import View
from h5ckpt._format.dtypes import ITEMSIZE, NUMPY_TYPES
from h5ckpt._format.spec import MAX_DEPTH, Record, Spec, checked_shape, too_deep
from h5ckpt._read.foreign.pickles import Built, Global, Unpickler
from h5ckpt._read.foreign.rebuilding import Rebuilder, Unknown
from h5ckpt._read.foreign.torch_files import read_legacy
from h5ckpt._read.foreign.torch_values import ForeignStore, SavedStorage, Storages, TorchRebuilder, ViewPayload
from h5ckpt._read.hdf5 import Hdf5View, Unusable, read_bytes
from h5ckpt._storage.records import Checkpoint, Piece, RecordStore, UnreadableRecord
from h5ckpt._storage.sources import StreamSource, replaced
from h5ckpt._tree.datasets import BytesPayload, Datasets, Payload, PayloadStore, StoredPayload
from h5ckpt._tree.encoding import DeferredNode, Encoder
from h5ckpt._tree.scalars import to_base64

# The pickles in a Cerebras file: its tree in layout 0.4, and the leaves that have no type of their own.


_TREE_NODES = ("torch.utils._pytree.TreeSpec", "torch.utils._pytree.LeafSpec")


def _undilled(callee: Any) -> Any:
    """dill names a built-in type by a call."""
    is_type = type(callee) is Built and callee.name == "dill._dill._load_type"
    return Global("builtins." + callee.arguments[0]) if is_type else callee


def read_tree(data: bytes) -> Built:
    return Unpickler(io.BytesIO(data), len(data)).load()


def shape_of(node: Built, rebuilder: Rebuilder) -> tuple[str | None, Any, list[Any]]:
    """Return the container type, keys and children of a node of torch's TreeSpec, whose fields have changed since."""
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
    """Return a pickled leaf if it is harmless, and otherwise a node that keeps its bytes."""

    def storage(call: Built) -> SavedStorage:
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
    return DeferredNode(lambda path: {"type": "pickle", "class": name, "data": to_base64(data)})


# The tensors and arrays of a Cerebras file.


class Arrays(RecordStore):
    threads = 1  # h5py lets one thread in at a time

    def __init__(self, view: Hdf5View) -> None:
        self.name, self.records, self.view = view.source.name, [], view
        self.datasets = Datasets(self.name)  # of the tree
        self._numbers: dict[int, int] = {}

    def dataset(self, *names: str) -> tuple[str, h5d.DatasetID]:
        """Open the first of these names that exists."""
        try:
            name = next((name for name in names if self.view.find(name.strip("/")) is not None), names[0]).strip("/")
            return name, self.view.dataset(name)
        except Unusable as fault:
            raise CorruptCheckpointError(
                f"{self.name}: {names[-1]!r} {fault}. Its save may not have finished; use another checkpoint."
            ) from fault

    def tensor(self, name: str, dataset: h5d.DatasetID, is_bfloat16: bool) -> DeferredNode:
        """Hard links to one dataset are tied."""
        if hash(dataset) not in self._numbers:
            stored = dataset.dtype
            if stored.name not in (("int16", "uint16") if is_bfloat16 else NUMPY_TYPES) or not stored.isnative:
                raise ValueError(f"{name!r} has the unexpected type {stored}")
            record = Record(name, "bfloat16" if is_bfloat16 else stored.name, tuple(dataset.shape), "cpu")
            record.cut_into_blocks(self.job_bytes)
            self._numbers[hash(dataset)] = len(self.records)
            self.records.append(record)
        number = self._numbers[hash(dataset)]
        return self._reference(self.records[number], StoredPayload(self, number), number)

    def _reference(self, record: Record, payload: Payload, tie: object) -> DeferredNode:
        datasets = self.datasets
        return DeferredNode(lambda at: {"type": "tensor", "dataset": datasets.add_like(record, at, tie, payload)})

    def array(self, name: str, dataset: h5d.DatasetID, is_bfloat16: bool) -> Any:
        """NumPy has no bfloat16, so such an array comes back as a tensor."""
        if is_bfloat16:
            return self.tensor(name, dataset, is_bfloat16)
        if dataset.dtype.hasobject:
            raise ValueError(f"{name!r} holds references or variable-length data")
        array = np.empty(dataset.shape, dataset.dtype)
        if array.nbytes:
            read_bytes(dataset, 0, array.reshape(-1).view(np.uint8).data)
        return array

    def constant(self, name: str, shape: Any, dtype: str, value: Any) -> DeferredNode:
        sizes = checked_shape([int(size) for size in shape])
        # Such a tensor costs the file nothing, whatever its size.
        if math.prod(sizes) * ITEMSIZE[dtype] > psutil.virtual_memory().total:
            raise CorruptCheckpointError(
                f"{self.name}: {name!r} is a constant tensor of shape {sizes}, larger than this machine's memory. "
                "If that is right, load it on a larger one."
            )
        one = PayloadStore(
            self.name, [Record(name, dtype, (1,))], {0: BytesPayload(_element(0 if value is None else value, dtype))}
        )
        record = Record(name, dtype, sizes, "cpu")
        record.cut_into_blocks()
        return self._reference(record, ViewPayload(one, 0, View(0, sizes, (0,) * len(sizes))), one)

    def read(self, pieces: Sequence[Piece]) -> None:
        for index, start, out in pieces:
            path = self.records[index].path
            try:
                if len(out):
                    read_bytes(self.view.dataset(path), start, out)
            except Unusable as fault:
                if not self.view.source.changed():
                    raise UnreadableRecord.of(self.name, path, str(fault)) from fault
            if self.view.source.changed():  # the format has no checksums
                raise replaced(self.name, path)

    def close(self) -> None:
        self.view.close()
        self.view.source.close()


def _element(value: Any, dtype: str) -> bytes:
    if dtype != "bfloat16":
        return np.array(value, dtype).tobytes()
    bits = int(np.array(value, np.float32).view(np.uint32))
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to_bytes(2, "little")  # rounded to the nearest, ties to even


# How each layout describes its tree and its leaves.


# A node's container type (None for a leaf), keys (None for a sequence) and children.
Shape = tuple[str | None, Any, list[Any]]

_MAX_HOPS = 32
_TRANSPARENT_WRAPPERS = ("TorchTensorSerializer", "DeferredTorchTensor", "DeferredFileTensor")


def _text(attribute: Any) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def _refusal(file: str, name: str, tag: Any) -> UnsupportedTypeError:
    return UnsupportedTypeError(
        f"{file}: {name!r} is a {tag}, whose data is not in this file, and other files are never read. "
        "Load the checkpoint with cerebras-pytorch, clone its tensors, and save it again."
    )


class Layout04:
    """A pickled tree, and a dataset with a type tag for each leaf."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._pickled = bytes.fromhex(_text(arrays.view.file.attrs["__spec__"]))
        self._keys = Rebuilder(len(self._pickled))

    def root(self) -> Any:
        return read_tree(self._pickled)

    def shape_of(self, node: Any) -> Shape:
        return shape_of(node, self._keys)

    def leaf(self, name: str) -> Any:
        return self._read(*self._arrays.dataset(quote(name, safe=""), name), hops=0)

    def _read(self, name: str, dataset: h5py.h5d.DatasetID, hops: int) -> Any:
        arrays, attributes = self._arrays, h5py.Dataset(dataset).attrs
        tag, is_bfloat16 = _text(attributes["__H5_TYPE__"]), bool(attributes.get("is_bfloat16", False))
        match tag:
            case "TorchTensorH5Type":
                return arrays.tensor(name, dataset, is_bfloat16)
            case "NumpyArrayH5Type":
                return arrays.array(name, dataset, is_bfloat16)
            case "ScalarH5Type":
                return arrays.array(name, dataset, False).item()
            case "StringH5Type":
                return _text(attributes["string_value"])
            case "NoneH5Type":
                return None
            case "ObjectH5Type":
                return read_value(bytes.fromhex(_text(attributes["object_value"])), arrays.datasets)
            case "DeferredFullTensor":
                dtype = "bfloat16" if is_bfloat16 else dataset.dtype.name
                return arrays.constant(name, attributes["shape"], dtype, np.asarray(attributes["fill_value"]).item())
            case "DeferredH5Tensor" if attributes.get("link_to_self") and hops < _MAX_HOPS:
                return self._read(*arrays.dataset(_text(attributes["key"])), hops + 1)
        raise _refusal(arrays.name, name, tag)


class Layout05:
    """A JSON tree, and a JSON record in a root attribute for each leaf."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._attributes = arrays, arrays.view.file.attrs
        self._values: dict[str, Any] = {}
        if not self._attributes.get("__SUCCESS__", False):
            raise CorruptCheckpointError(
                f"{arrays.name} is a Cerebras checkpoint whose save never finished. Use another."
            )

    def root(self) -> Any:
        return json.loads(json.loads(_text(self._attributes["__spec__"]))[1])[1]

    @staticmethod
    def shape_of(node: dict[str, Any]) -> Shape:
        is_mapping = node["type"] in ("builtins.dict", "collections.OrderedDict")
        return node["type"], json.loads(node["context"]) if is_mapping else None, node["children_spec"]

    def leaf(self, name: str, hops: int = 0) -> Any:
        if name not in self._values:
            if f"{name}.__metadata__" not in self._attributes or hops > _MAX_HOPS:
                raise CorruptCheckpointError(
                    f"{self._arrays.name}: {name!r} is missing from the file. Use another copy."
                )
            record = json.loads(_text(self._attributes[f"{name}.__metadata__"]))
            item = name
            while f"{item}.__metadata__" not in record:  # wrapped: part 0 is the content, and part 1 the wrapper
                if (wrapper := record[f"{item}.1.__metadata__"]["__TYPE__"]) not in _TRANSPARENT_WRAPPERS:
                    raise _refusal(self._arrays.name, name, wrapper)
                item += ".0"
            self._values[name] = self._read(item, record[f"{item}.__metadata__"], hops)
        return self._values[name]

    def _read(self, name: str, description: dict[str, Any], hops: int) -> Any:
        arrays = self._arrays
        match description["__TYPE__"]:
            case "TorchTensorSerializer":
                shape, dtype = description["shapes"][0], description["dtypes"][0]
                found, dataset = arrays.dataset(name)
                if list(dataset.shape) != shape or dtype not in ("torch.bfloat16", f"torch.{dataset.dtype.name}"):
                    raise ValueError(f"{name!r} is not the {dtype} of shape {shape} that its record describes")
                return arrays.tensor(found, dataset, dtype == "torch.bfloat16")
            case "NumpyArraySerializer":
                return arrays.array(*arrays.dataset(name), bool(description.get("is_bfloat16")))
            case "ScalarSerializer":
                return description["scalar_value"]
            case "StringSerializer":
                return description["string_value"]
            case "NoneSerializer":
                return None
            case "ObjectSerializer":
                return read_value(h5py.Dataset(arrays.dataset(name)[1]).attrs["__BYTES__"].tobytes(), arrays.datasets)
            case "LinkedObject":
                return self.leaf(description["key"], hops + 1)
            case "DeferredFullTensor":
                dtype = description["dtype"].removeprefix("torch.")
                return arrays.constant(name, description["shape"], dtype, description["fill_value"])
        raise _refusal(arrays.name, name, description["__TYPE__"])


# Rebuilds the tree of a Cerebras file.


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
