"""Flattens a tree into JSON nodes and datasets. The nodes are a copy: later changes to the tree do not reach them."""

import argparse
import enum
import inspect
import json
import pickle
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from h5ckpt._errors import CheckpointError, PickleWarning, UnsupportedTypeError, is_system_error, warn
from h5ckpt._format.dtypes import NUMPY_TYPES
from h5ckpt._format.manifest import MAX_DEPTH, MAX_SPEC_ITEMS, too_deep, too_many_items
from h5ckpt._format.names import names_for
from h5ckpt._tree import classes, registry, scalars
from h5ckpt._tree.datasets import Datasets
from h5ckpt._tree.placeholder import Placeholder
from h5ckpt._tree.scalars import Node
from h5ckpt._tree.tensor_nodes import TensorEncoder

Path = str | None

# Past these sizes, values go into datasets, which keeps the spec small and quick to parse.
_INLINE_BYTES = 4096
_INLINE_CHARACTERS = 1 << 16
_INLINE_NUMBERS = 4096
_MAX_WARNINGS = 20


class Reference(NamedTuple):
    """Stands in a tree for a value that is stored elsewhere, and gives its node once its path is known."""

    node_at: Callable[[str], Node]


class Encoder:
    def __init__(self, file: str, datasets: Datasets, *, allow_pickle: bool, quiet: bool = False) -> None:
        self._file, self._datasets, self._allow_pickle = file, datasets, allow_pickle
        self._tensors = TensorEncoder(file, datasets, self.encode, self.members)
        self._ancestors: dict[int, Path] = {}
        self._named_path = ""
        self._items, self._warnings = 0, _MAX_WARNINGS if quiet else 0
        self._inline = 0  # positive inside keys and sets, whose nodes are compared and so must hold their data
        self._containers: dict[type, Callable[[Any, Path], Node]] = {
            dict: lambda value, path: {"type": "dict", **self.members(value, path)},
            list: self._list,
            tuple: lambda value, path: {"type": "tuple", **self._sequence(value, path)},
            OrderedDict: self._ordered_dict,
            defaultdict: self._default_dict,
            Counter: lambda value, path: {"type": "counter", **self.members(value, path)},
            deque: lambda value, path: {"type": "deque", "maxlen": value.maxlen, **self._sequence(value, path)},
            set: self._set,
            frozenset: self._set,
            slice: lambda value, path: {"type": "slice", **self._sequence((value.start, value.stop, value.step), path)},
            argparse.Namespace: lambda value, path: {"type": "namespace", **self.members(vars(value), path)},
            types.SimpleNamespace: lambda value, path: {"type": "simple_namespace", **self.members(vars(value), path)},
            np.ndarray: self._array,
            np.memmap: self._array,
            Reference: lambda value, path: value.node_at(path),
        }

    def encode_tree(self, value: Any, path: str = "", *, inline: bool = False) -> Node:
        self._inline = int(inline)
        try:
            return self.encode(value, path)
        finally:
            # These refer to self, and that cycle would keep the tensors alive until the next collection.
            del self._containers, self._tensors

    def encode(self, value: Any, path: Path) -> Node:
        kind = type(value)
        if kind in scalars.ENCODERS:
            return scalars.ENCODERS[kind](value)
        if kind is str:
            if len(value) <= _INLINE_CHARACTERS or self._inline:
                return scalars.encode_str(value)
            return {"type": "str", **self._blob(value.encode("utf-8", "surrogatepass"), path)}
        if kind is bytes or kind is bytearray:
            return {"type": kind.__name__, **self._blob(bytes(value), path)}
        if kind is torch.Tensor and (node := self._tensors.encode_ordinary(value, path)) is not None:
            return node
        self._enter(value, path)
        outer_path, self._named_path = self._named_path, self._named_path if path is None else path
        try:
            return self._containers.get(kind, self._object)(value, path)
        finally:
            del self._ancestors[id(value)]
            self._named_path = outer_path

    def _enter(self, value: Any, path: Path) -> None:
        if id(value) in self._ancestors:
            raise CheckpointError(
                f"{self._file}: the tree is cyclic: {self._describe(path)} is the same object as "
                f"{self._describe(self._ancestors[id(value)])}, which contains it. Remove that reference."
            )
        if len(self._ancestors) >= MAX_DEPTH:
            raise too_deep(self._file, path or self._named_path)
        self._ancestors[id(value)] = path

    def _describe(self, path: Path) -> str:
        if path is None:
            return f"a key or attribute of {self._describe(self._named_path)}"
        return repr(path) if path else "the saved object"

    def _count(self, items: int) -> None:
        self._items += items
        if self._items > MAX_SPEC_ITEMS:  # shared containers can make a small object a vast tree
            raise too_many_items(self._file)

    def _warn(self, path: Path, problem: str) -> None:
        self._warnings += 1
        if self._warnings <= _MAX_WARNINGS:
            more = " Further values like it are not reported." if self._warnings == _MAX_WARNINGS else ""
            warn(f"{self._file}: {self._describe(path)} {problem}{more}", PickleWarning)

    def _children(self, values: Iterable[Any], names: Iterable[Any], path: Path) -> list[Node]:
        if path is None:
            return [self.encode(value, None) for value in values]
        prefix = f"{path}/" if path else ""
        return [self.encode(value, f"{prefix}{name}") for value, name in zip(values, names, strict=True)]

    def _inlined(self, values: Iterable[Any]) -> list[Node]:
        self._inline += 1
        try:
            return [value if type(value) is str and value.isascii() else self.encode(value, None) for value in values]
        finally:
            self._inline -= 1

    def members(self, mapping: Mapping[Any, Any], path: Path) -> dict[str, Node]:
        self._count(2 * len(mapping))
        items = list(mapping.items())
        keys = self._inlined([key for key, _ in items])
        return {"keys": keys, "values": self._children([value for _, value in items], names_for(keys), path)}

    def _sequence(self, values: Any, path: Path) -> dict[str, Node]:
        values = list(values)
        if len(values) > _INLINE_NUMBERS and not self._inline and (packed := _packed(values)) is not None:
            return {"dataset": self._datasets.add_array(packed, path)}
        self._count(len(values))
        return {"items": self._children(values, range(len(values)), path)}

    def _list(self, values: list[Any], path: Path) -> Node:
        fields = self._sequence(values, path)
        return {"type": "list", **fields} if "dataset" in fields else fields["items"]

    def _set(self, values: set[Any] | frozenset[Any], path: Path) -> Node:
        self._count(len(values))
        # Sorted, because the order of a set differs from process to process.
        return {"type": type(values).__name__, "items": sorted(self._inlined(values), key=json.dumps)}

    def _ordered_dict(self, value: OrderedDict[Any, Any], path: Path) -> Node:
        node: Node = {"type": "ordered_dict", **self.members(value, path)}
        if vars(value):
            node["attributes"] = self.members(vars(value), None)
        return node

    def _default_dict(self, value: defaultdict[Any, Any], path: Path) -> Node:
        factory = classes.factory_name(value.default_factory)
        if factory is None and value.default_factory is not None:
            self._warn(
                path,
                f"is a defaultdict whose factory, {value.default_factory!r}, cannot be saved. Its items are saved; "
                "set its default_factory again after loading.",
            )
        return {"type": "default_dict", "factory": factory, **self.members(value, path)}

    def _blob(self, data: bytes, path: Path) -> dict[str, Node]:
        if len(data) <= _INLINE_BYTES or self._inline:
            return {"data": scalars.to_base64(data)}
        return {"dataset": self._datasets.add_bytes(data, path)}

    def _array(self, array: np.ndarray, path: Path) -> Node:
        dtype, plain = array.dtype, np.asarray(array)
        if dtype.kind == "O":
            self._count(array.size)
            items = self._children(plain.reshape(-1), range(array.size), path)
            return {"type": "object_array", "shape": list(array.shape), "items": items}
        descr = scalars.encode_numpy_dtype(dtype)
        if descr is None or not dtype.itemsize:
            return self._pickled(array, path)
        if dtype.name in NUMPY_TYPES:
            stored = plain if dtype.isnative else plain.byteswap().view(dtype.newbyteorder("="))
        else:
            raw = np.frombuffer(plain.tobytes(), np.uint8)
            whole_word = dtype.itemsize in (1, 2, 4, 8)
            stored = (
                raw.view(f"u{dtype.itemsize}").reshape(array.shape) if whole_word else raw.reshape(-1, dtype.itemsize)
            )
        index = self._datasets.add_array(stored, path, array)
        return {"type": "array", "dataset": index, "descr": descr, "shape": list(array.shape)}

    def _object(self, value: Any, path: Path) -> Node:
        node = self._known_object(value, path)
        return self._pickled(value, path) if node is NotImplemented else node

    def _known_object(self, value: Any, path: Path) -> Node:
        kind = type(value)
        if kind is Placeholder:
            return self._placeholder(value, path)
        if (known := registry.by_class.get(kind)) is not None:
            try:
                encoded = known.encode(value)
            except registry.Unencodable:
                return NotImplemented
            return {"type": "registered", "name": known.name, "value": self.encode(encoded, path)}
        if isinstance(value, torch.Tensor):
            return self._tensors.encode(value, path) or NotImplemented
        if classes.is_stateful(value) and _takes_no_arguments(value.state_dict):
            return self.encode(value.state_dict(), path)
        if isinstance(value, np.generic):
            return scalars.encode_numpy_scalar(value) or NotImplemented
        if isinstance(value, np.dtype):
            descr = scalars.encode_numpy_dtype(value)
            return NotImplemented if descr is None else {"type": "numpy_dtype", "descr": descr}
        node: Node = {"class": classes.class_name(kind)}
        if isinstance(value, enum.Enum):
            name = value.name if value.name in kind.__members__ else None  # combined flags have none
            return {"type": "enum", **node, "name": name, "value": self._inlined([value.value])[0]}
        if classes.is_named_tuple(kind) and not getattr(value, "__dict__", None):
            return {"type": "named_tuple", **node, **self.members(dict(zip(value._fields, value, strict=True)), path)}
        if (hooks := classes.pytree_node(kind)) is not None:
            return self._pytree(value, hooks, node, path)
        if classes.is_plain_dataclass(kind):
            return {"type": "dataclass", **node, **self.members(classes.dataclass_state(value), path)}
        return NotImplemented

    def _pytree(self, value: Any, hooks: Any, node: Node, path: Path) -> Node:
        children, context = hooks.flatten_fn(value)
        children = list(children)
        # Mappings usually give their keys as the context, and those make better names than positions.
        named = type(context) is list and all(type(key) is str for key in context)
        keys = context if named and len(set(context)) == len(context) == len(children) else range(len(children))
        members = self.members(dict(zip(keys, children, strict=True)), path)
        return {"type": "pytree", **node, "context": self.encode(context, None), **members}

    def _refuse_pickle(self, name: str, path: Path) -> None:
        if not self._allow_pickle:
            raise UnsupportedTypeError(
                f"{self._file}: {self._describe(path)} is a {name}, which can be saved only as a pickle. "
                "Convert it to plain values, teach it to h5ckpt.register_type, or pass allow_pickle=True."
            )

    def _pickled(self, value: Any, path: Path) -> Node:
        name = classes.class_name(type(value))
        self._refuse_pickle(name, path)
        try:
            data = pickle.dumps(value, protocol=4)
        except Exception as error:
            if isinstance(error, CheckpointError) or is_system_error(error):  # from reading a lazy tensor in it
                raise
            self._warn(
                path,
                f"is a {name} that cannot be pickled ({error}), so it is NOT saved and will load as a placeholder. "
                "Leave it out, or teach it to h5ckpt.register_type.",
            )
            return {"type": "unsaved", "class": name}
        self._warn(
            path,
            f"is a {name}, so it is pickled and will need load(..., allow_pickle=True). "
            "To avoid that, convert it to plain values or teach it to h5ckpt.register_type.",
        )
        return {"type": "pickle", "class": name, **self._blob(data, path)}

    def _placeholder(self, value: Placeholder, path: Path) -> Node:
        if value._pickled is None:
            return {"type": "unsaved", "class": value._class_name}
        self._refuse_pickle(value._class_name, path)
        return {"type": "pickle", "class": value._class_name, **self._blob(value._pickled, path)}


def _takes_no_arguments(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    except ValueError:  # written in C, so it does not say
        pass
    return True


def _packed(values: list[Any]) -> np.ndarray | None:
    """Give a long list of ints, or of floats, as an array from which `tolist` restores it exactly."""
    kinds = set(map(type, values))
    try:
        return np.array(values, np.int64 if int in kinds else np.float64) if kinds in ({int}, {float}) else None
    except OverflowError:
        return None
