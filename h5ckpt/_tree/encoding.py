"""Flattens a tree into nodes and datasets. The nodes are a copy: later changes to the tree do not reach them."""

import argparse
import enum
import functools
import inspect
import json
import math
import operator
import pickle
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from h5ckpt._errors import CheckpointError, PickleWarning, UnsupportedTypeError, is_system_error, warn_once
from h5ckpt._format.dtypes import NUMPY_TYPES
from h5ckpt._format.nodes import Node, Path, Tagged, names_for
from h5ckpt._format.spec import MAX_DEPTH, MAX_SPEC_BYTES, MAX_SPEC_ITEMS, check_spec_size, too_deep, too_many_items
from h5ckpt._tree import classes, scalars
from h5ckpt._tree.datasets import Datasets
from h5ckpt._tree.stand_ins import Pickled, Placeholder, StandIn

# Past these sizes, values go into datasets, which keeps the spec small and quick to parse.
_INLINE_BYTES = 4096
_INLINE_CHARACTERS = 1 << 16
_INLINE_NUMBERS = 4096
_MAX_WARNINGS = 20
# Shared containers can make a small object a vast tree. After this many, its whole size is worked out first.
_CONTAINERS_BEFORE_MEASURING = 20_000
# A level takes a dozen frames, so Python's default limit would not reach ours. Past the usual depth it is raised.
_USUAL_DEPTH, _FRAMES_AT_MAX_DEPTH = 32, 3000
_SEQUENCES, _NAMESPACES = (list, tuple, deque, set, frozenset), (argparse.Namespace, types.SimpleNamespace)
_JSON_SCALARS = frozenset([str, int, float, bool, type(None)])


class DeferredNode(NamedTuple):
    """Stands in a tree for a value that is stored elsewhere, and gives its node once its path is known."""

    node_at: Callable[[Path], Node]


class _Cycle(CheckpointError):
    """A container holds itself."""


class _Unpicklable(UnsupportedTypeError):
    pass


class Encoder:
    """Knows Python and NumPy. `_tensors.to_nodes` adds torch."""

    takes_state_dicts = True  # otherwise a module or an optimizer is an object like any other
    has_taken_state_dicts = False
    warns_of_pickles = True
    pickle_module: Any = pickle
    _is_beside_a_pickle = False  # of the whole tree, which keeps what nodes cannot

    def __init__(self, datasets: Datasets, *, allow_pickle: bool, quiet: bool = False) -> None:
        self._file, self._datasets, self._allow_pickle = datasets.file, datasets, allow_pickle
        self._ancestors: dict[int, Path] = {}
        self._named_path = ""
        self._root: Any = None
        self._plain_keys: list[Any] = []
        self._items = self._characters = self._containers = self._states_open = self._subclasses_open = 0
        self._warnings = _MAX_WARNINGS if quiet else 0
        self._inline = 0  # positive inside keys and sets, whose nodes are compared and so must hold their data

    def encode_tree(self, value: Any, path: str = "", *, inline: bool = False) -> Node:
        self._root, self._inline = value, int(inline)
        return self.encode(value, path)

    def encode(self, value: Any, path: Path) -> Node:
        kind = type(value)
        if (leaf := self._LEAVES.get(kind)) is not None:
            return leaf(self, value, path)
        return self._nested(value, path, self._CONTAINERS.get(kind, type(self)._object))

    def _nested(self, value: Any, path: Path, encode: Callable[[Any, Any, Path], Node]) -> Node:
        ancestors, outer_path = self._ancestors, self._named_path
        if id(value) in ancestors:
            if self._is_beside_a_pickle and not self._subclasses_open:
                return {"type": "unsaved", "class": classes.class_name(type(value)), "cycle": True}
            raise _Cycle(
                f"{self._file}: the tree is cyclic: {self._describe(path)} is the same object as "
                f"{self._describe(ancestors[id(value)])}, which contains it. Remove that reference."
            )
        if len(ancestors) >= _USUAL_DEPTH:
            if len(ancestors) >= MAX_DEPTH:
                raise too_deep(self._file, path or outer_path)
            sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES_AT_MAX_DEPTH))
        self._containers += 1
        if self._containers == _CONTAINERS_BEFORE_MEASURING:
            require_within_limits(self._root, self._file)
        ancestors[id(value)], self._named_path = path, outer_path if path is None else path
        first = len(self._datasets.records)
        try:
            return encode(self, value, path)
        except _Unpicklable as error:
            if type(value) in self._CONTAINERS:
                raise
            self._datasets.forget_from(first)
            try:  # its own way of being pickled may leave that member out
                return self._pickled(value, path)
            except _Unpicklable:
                raise error from error.__cause__
        finally:
            del ancestors[id(value)]
            self._named_path = outer_path

    def _describe(self, path: Path) -> str:
        if path is None:
            return f"a key or attribute of {self._describe(self._named_path)}"
        return repr(path) if path else "the saved object"

    def _count(self, items: int) -> None:
        self._items += items
        if self._items > MAX_SPEC_ITEMS:
            raise too_many_items(self._file)

    def _count_text(self, characters: int) -> None:
        """One string may stand in a tree any number of times."""
        self._characters += characters
        if self._characters > MAX_SPEC_BYTES:
            check_spec_size(self._characters, self._file)

    def _are_nodes_already(self, values: list[Any]) -> bool:
        """Return, without a loop in Python, whether JSON holds all of these values as they are."""
        kinds, characters = set(map(type, values)), 0
        if not kinds <= _JSON_SCALARS:
            return False
        for kind in kinds:
            alike: list[Any] = values if len(kinds) == 1 else [value for value in values if type(value) is kind]
            if kind is str:
                characters = sum(map(len, alike))
                is_any_long = characters > _INLINE_CHARACTERS and max(map(len, alike)) > _INLINE_CHARACTERS
                if is_any_long or not all(map(str.isascii, alike)):
                    return False
            if kind is int and max(map(abs, alike)) > scalars.MAX_JSON_INT:
                return False
            if kind is float and not all(map(math.isfinite, alike)):
                return False
        self._count_text(characters)
        return True

    def _warn(self, path: Path, problem: str) -> None:
        self._warnings += 1
        if self.warns_of_pickles and self._warnings <= _MAX_WARNINGS:
            more = " Further values like it are not reported." if self._warnings == _MAX_WARNINGS else ""
            warn_once(self._file, f"{self._describe(path)} {problem}{more}", PickleWarning)

    def _children(self, values: list[Any], keys: list[Node] | None, path: Path) -> list[Node]:
        if values and type(values[0]) in _JSON_SCALARS and self._are_nodes_already(values):
            return values
        encode = self.encode
        if path is None:
            return [encode(value, None) for value in values]
        prefix, names = f"{path}/" if path else "", range(len(values)) if keys is None else names_for(keys)
        return [encode(value, f"{prefix}{name}") for value, name in zip(values, names, strict=True)]

    def _inlined(self, values: list[Any]) -> list[Node]:
        self._inline += 1
        try:
            return self._children(values, None, None)
        finally:
            self._inline -= 1

    def members(self, mapping: Mapping[Any, Any], path: Path) -> Tagged:
        self._count(2 * len(mapping))
        keys, values = list(mapping), list(mapping.values())
        # An optimizer has the same few keys, the very same objects, for every parameter.
        if len(keys) != len(self._plain_keys) or not all(map(operator.is_, keys, self._plain_keys)):
            if self._are_nodes_already(keys):
                self._plain_keys = keys
            else:
                keys = self._inlined(keys)
        return {"keys": keys, "values": self._children(values, keys, path)}

    def _sequence(self, sequence: Iterable[Any], path: Path) -> Tagged:
        values = list(sequence)
        if len(values) > _INLINE_NUMBERS and not self._inline and (packed := _packed(values)) is not None:
            return {"dataset": self._datasets.add_array(packed, packed.shape, path)}
        self._count(len(values))
        return {"items": self._children(values, None, path)}

    def _str(self, value: str, path: Path) -> Node:
        if len(value) <= _INLINE_CHARACTERS or self._inline:
            self._count_text(len(value))
            return scalars.encode_str(value)
        return {"type": "str", **self._blob(value.encode("utf-8", "surrogatepass"), path)}

    def _list(self, values: list[Any], path: Path) -> Node:
        fields = self._sequence(values, path)
        return {"type": "list", **fields} if "dataset" in fields else fields["items"]

    def _set(self, values: set[Any] | frozenset[Any], path: Path) -> Node:
        self._count(len(values))
        # Sorted, because the order of a set differs from process to process.
        return {"type": type(values).__name__, "items": sorted(self._inlined(list(values)), key=json.dumps)}

    def _ordered_dict(self, value: OrderedDict[Any, Any], path: Path) -> Node:
        node: Tagged = {"type": "ordered_dict", **self.members(value, path)}
        if vars(value):
            node["attributes"] = self._attributes(vars(value), path)
        return node

    def _attributes(self, attributes: dict[str, Any], path: Path) -> Tagged:
        return self.members(attributes, None)

    def _default_dict(self, value: defaultdict[Any, Any], path: Path) -> Node:
        factory: Any = classes.factory_name(value.default_factory)
        if factory is None and value.default_factory is not None:
            factory = self._pickled(value.default_factory, None)
        return {"type": "default_dict", "factory": factory, **self.members(value, path)}

    def _blob(self, data: bytes, path: Path) -> Tagged:
        if len(data) <= _INLINE_BYTES or self._inline:
            self._count_text(len(data))
            return {"data": scalars.to_base64(data)}
        return {"dataset": self._datasets.add_bytes(data, path)}

    def _array(self, array: np.ndarray, path: Path) -> Node:
        dtype, stored, shape = array.dtype, np.asarray(array), array.shape
        if dtype.kind == "O":
            self._count(array.size)
            items = self._children(list(stored.reshape(-1)), None, path)
            return {"type": "object_array", "shape": list(shape), "items": items}
        descr = scalars.encode_numpy_dtype(dtype)
        if descr is None or not dtype.itemsize:
            return self._pickled(array, path)
        if dtype.name not in NUMPY_TYPES and dtype.itemsize in (1, 2, 4, 8):
            stored = stored.view(f"u{dtype.itemsize}")
        elif dtype.name not in NUMPY_TYPES:
            stored, shape = np.squeeze(stored)[..., None].view(np.uint8), (array.size, dtype.itemsize)
        index = self._datasets.add_array(stored, shape, path, array)
        return {"type": "array", "dataset": index, "descr": descr, "shape": list(array.shape)}

    def _object(self, value: Any, path: Path) -> Node:
        kind = type(value)
        if kind is Placeholder:
            return self._placeholder(value, path)
        if isinstance(value, StandIn):
            return self._as_saved(value._plain(), value._saved_as, value._saved_beside, path)
        if (known := classes.by_class.get(kind)) is None:
            return self._unregistered(value, path)
        try:
            encoded = known.encode(value)
        except classes.Unencodable:
            return self._pickled(value, path)
        return {"type": "registered", "name": known.name, "value": self.encode(encoded, path)}

    def _unregistered(self, value: Any, path: Path) -> Node:
        kind, name = type(value), classes.class_name(type(value))
        if classes.is_omegaconf(name):
            return self._subclass(value, classes.take_config_apart(value), path)
        if self.takes_state_dicts and classes.is_stateful(value) and _takes_no_arguments(value.state_dict):
            return self._stateful(value, self._state_of(value, path), path)
        if isinstance(value, np.generic):
            return scalars.encode_numpy_scalar(value) or self._pickled(value, path)
        if isinstance(value, np.dtype):
            descr = scalars.encode_numpy_dtype(value)
            return self._pickled(value, path) if descr is None else {"type": "numpy_dtype", "descr": descr}
        if isinstance(value, enum.Enum):
            member = value.name if value.name in kind.__members__ else None  # combined flags have none
            return {"type": "enum", "class": name, "name": member, "value": self._inlined([value.value])[0]}
        if classes.is_named_tuple(kind) and not getattr(value, "__dict__", None):
            fields = dict(zip(value._fields, value, strict=True))
            return {"type": "named_tuple", "class": name, **self.members(fields, path)}
        return self._instance(value, path)

    def _state_of(self, stateful: Any, path: Path) -> Any:
        return stateful.state_dict()

    def _stateful(self, value: Any, state: Any, path: Path) -> Node:
        self._states_open, self.has_taken_state_dicts = self._states_open + 1, True
        try:
            return self.encode(state, path)
        finally:
            self._states_open -= 1

    def _as_saved(self, plain: Any, header: Tagged, beside: dict[str, Any], path: Path) -> Node:
        """Return the node that a stand-in was loaded from, with what it holds now."""
        node = header.copy()
        if node["type"] == "registered":
            node["value"] = self.encode(plain, path)
        elif isinstance(plain, list):
            node.update(self._sequence(plain, path))
        elif node["type"] != "enum" and "keys" not in node and "items" not in node:  # a key keeps its whole node
            if isinstance(plain, tuple):
                plain = dict(zip(beside["fields"], plain, strict=True))
            node.update(self.members(plain if isinstance(plain, dict) else vars(plain), path))
        if isinstance(mirrored := node.get("mirrored"), list):
            node["mirrored"] = [name for name in mirrored if name in plain]
        if beside.get("attributes"):
            node["attributes"] = self.members(beside["attributes"], None)
        if "context" in beside:
            node["context"] = self.encode(beside["context"], None)
        return node

    def _instance(self, value: Any, path: Path) -> Node:
        kind = type(value)
        if classes.is_plain_dataclass(kind):
            state = classes.dataclass_state(value)
            return {"type": "dataclass", "class": classes.class_name(kind), **self.members(state, path)}
        if (base := classes.base_of(kind)) is not None:
            first = len(self._datasets.records)
            self._subclasses_open += 1
            try:
                return self._subclass(value, classes.take_apart(value, base), path)
            except _Cycle:  # such as a child that knows its parent, which only pickle can keep
                self._datasets.forget_from(first)
            finally:
                self._subclasses_open -= 1
        return self._pickled(value, path)

    def _subclass(self, value: Any, parts: classes.Parts, path: Path) -> Node:
        plain = self._CONTAINERS[type(parts.items)](self, parts.items, path)
        node: Tagged = plain if isinstance(plain, dict) else {"type": "list", "items": plain}  # type: ignore[typeddict-item]
        node["class"] = classes.class_name(type(value))
        if parts.attributes:
            node["attributes"] = self.members(parts.attributes, None)
        if parts.mirrored:
            node["mirrored"] = parts.mirrored
        if parts.flags:
            node["flags"] = parts.flags
        return node

    def _refuse_pickle(self, name: str, path: Path) -> None:
        if not self._allow_pickle:
            raise UnsupportedTypeError(
                f"{self._file}: {self._describe(path)} is a {name}, which can be saved only as a pickle. "
                "Convert it to plain values, teach it to h5ckpt.register_type, or pass allow_pickle=True."
            )

    def _pickle_of(self, value: Any) -> Pickled:
        return Pickled(self.pickle_module.dumps(value, protocol=4), [])

    def _pickled(self, value: Any, path: Path) -> Node:
        if type(value) is Placeholder:
            return self._placeholder(value, path)
        name = classes.class_name(type(value))
        self._refuse_pickle(name, path)
        try:
            pickled = self._pickle_of(value)
        except Exception as error:
            if isinstance(error, CheckpointError) or is_system_error(error):  # from reading a lazy tensor in it
                raise
            if self._states_open and isinstance(value, types.FunctionType | types.MethodType):
                return self._function(value)
            remedy = "Remove it, or teach its class to h5ckpt.register_type"
            if path == "" and isinstance(value, Iterator):
                remedy = "Pass a dict or a list, as in dict(model.named_parameters())"
            raise _Unpicklable(
                f"{self._file} was not saved: {self._describe(path)} is a {name} that cannot be pickled ({error}). "
                f"{remedy}."
            ) from error
        self._warn(
            path,
            f"is a {name}, so it is pickled and will need load(..., allow_pickle=True). "
            "To avoid that, convert it to plain values or teach it to h5ckpt.register_type.",
        )
        return self._pickle_node(name, pickled, path)

    def _function(self, function: Any) -> Node:
        """A function in an object's own state dict is code, and the object that loads that state has its own."""
        return {"type": "unsaved", "class": classes.class_name(type(function))}

    def _pickle_node(self, name: str, pickled: Pickled, path: Path) -> Node:
        node: Tagged = {"type": "pickle", "class": name, **self._blob(pickled.data, path)}
        if pickled.storages:
            node["storages"] = [[self.encode(flat, None), dtype] for flat, dtype in pickled.storages]
        return node

    def _placeholder(self, value: Placeholder, path: Path) -> Node:
        if value._is_unread or (value._pickled is None and path == ""):
            raise UnsupportedTypeError(
                f"{self._file} was not saved, as {self._describe(path)} would be lost. {value._explanation}"
            )
        if value._pickled is None:
            return {"type": "unsaved", "class": value._class_name}
        self._refuse_pickle(value._class_name, path)
        return self._pickle_node(value._class_name, value._pickled, path)

    _LEAVES: ClassVar[dict[type, Callable[[Any, Any, Path], Node]]] = {
        **{kind: scalars.as_method(encode) for kind, encode in scalars.ENCODERS.items()},
        str: _str,
        bytes: lambda self, value, path: {"type": "bytes", **self._blob(value, path)},
        bytearray: lambda self, value, path: {"type": "bytearray", **self._blob(bytes(value), path)},
        DeferredNode: lambda self, value, path: value.node_at(path),
    }
    _CONTAINERS: ClassVar[dict[type, Callable[[Any, Any, Path], Node]]] = {
        dict: lambda self, value, path: {"type": "dict", **self.members(value, path)},
        list: _list,
        tuple: lambda self, value, path: {"type": "tuple", **self._sequence(value, path)},
        OrderedDict: _ordered_dict,
        defaultdict: _default_dict,
        Counter: lambda self, value, path: {"type": "counter", **self.members(value, path)},
        deque: lambda self, value, path: {"type": "deque", "maxlen": value.maxlen, **self._sequence(value, path)},
        set: _set,
        frozenset: _set,
        slice: lambda self, cut, path: {"type": "slice", **self._sequence((cut.start, cut.stop, cut.step), path)},
        argparse.Namespace: lambda self, value, path: {"type": "namespace", **self.members(vars(value), path)},
        types.SimpleNamespace: lambda self, value, path: {
            "type": "simple_namespace",
            **self.members(vars(value), path),
        },
        np.ndarray: _array,
        np.memmap: _array,
    }


def require_within_limits(tree: Any, file: str) -> None:
    if _count_items(tree, {}) > MAX_SPEC_ITEMS:
        raise too_many_items(file)


def _count_items(value: Any, counted: dict[int, int], depth: int = 0) -> int:
    """Count the containers that a tree has when each shared one stands in it many times."""
    if id(value) not in counted:
        counted[id(value)] = 0  # cycles are reported where they are met
        members: Iterable[Any]
        if isinstance(value, (dict, *_SEQUENCES)):
            members = value.values() if isinstance(value, dict) else value
        elif isinstance(value, _NAMESPACES) or classes.is_plain_dataclass(type(value)):
            members = (vars(value) if isinstance(value, _NAMESPACES) else classes.dataclass_state(value)).values()
        else:
            members = value.flat if isinstance(value, np.ndarray) and value.dtype == object else ()
        inner = (member for member in members if type(member) not in _JSON_SCALARS and depth < MAX_DEPTH)
        counted[id(value)] = 1 + sum(_count_items(member, counted, depth + 1) for member in inner)
    return counted[id(value)]


def _takes_no_arguments(method: Any) -> bool:
    return _binds(getattr(method, "__func__", None)) if inspect.ismethod(method) else _can_bind(method)


@functools.lru_cache(maxsize=256)
def _binds(function: Callable[..., Any]) -> bool:
    return _can_bind(function, None)


def _can_bind(function: Callable[..., Any], *args: object) -> bool:
    try:
        inspect.signature(function).bind(*args)
    except TypeError:
        return False
    except ValueError:  # written in C, so it does not say
        pass
    return True


def _packed(values: list[Any]) -> np.ndarray | None:
    """Return a long list of ints, or of floats, as an array from which `tolist` restores it exactly."""
    kinds = set(map(type, values))
    try:
        return np.array(values, np.int64 if int in kinds else np.float64) if kinds in ({int}, {float}) else None
    except OverflowError:
        return None
