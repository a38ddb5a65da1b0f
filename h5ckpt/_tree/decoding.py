"""Rebuilds a tree from its nodes. Imports nothing, and calls only what the running program has offered."""

import argparse
import enum
import functools
import pickle
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from h5ckpt._errors import CheckpointError, PickleWarning, is_system_error, malformed, warn
from h5ckpt._format.dtypes import NUMPY_TYPES
from h5ckpt._format.manifest import MAX_DEPTH, too_deep
from h5ckpt._format.names import join, names_for
from h5ckpt._format.records import checked_shape
from h5ckpt._tensors.lazy import LazyTensor, plain
from h5ckpt._tree import classes, registry, scalars
from h5ckpt._tree.placeholder import Placeholder
from h5ckpt._tree.scalars import Node
from h5ckpt._tree.tensor_nodes import build_meta, build_quantized, build_sparse

_MAX_WARNINGS = 20
_ALLOW_SUBCLASS = "Import it, and allow it with torch.serialization.add_safe_globals or allow_pickle=True"


class Contents(Protocol):
    """Gives the contents of datasets, by the numbers that nodes hold."""

    def tensor(self, index: int) -> torch.Tensor:
        """Give a new object at each call. Those of tied records share their storage."""

    def array(self, index: int) -> np.ndarray: ...

    def tied(self, index: int, other: int) -> bool: ...


class RankValues(list[Any]):
    """The values of a `PerRank`, by rank, for those who must tell them from a saved list."""


class Decoder:
    def __init__(self, file: str, contents: Contents, *, allow_pickle: bool, mark_ranks: bool = False) -> None:
        self._file, self._contents, self._allow_pickle = file, contents, allow_pickle
        self._root = ""
        # The keys, or None for positions, and the current position, of each container being decoded.
        self._trail: list[list[Any]] = []
        self._tensors: dict[int, torch.Tensor] = {}
        self._warned: set[str] = set()
        self._placeholders = self._depth = self._hashing = 0
        self._decoders: dict[str, Callable[[Node], Any]] = {
            **scalars.DECODERS,
            "str": lambda node: scalars.decode_str(self._blob(node)),
            "bytes": self._blob,
            "bytearray": lambda node: bytearray(self._blob(node)),
            "list": self._items,
            "per_rank": lambda node: (RankValues if mark_ranks else list)(self._items(node)),
            "tuple": lambda node: tuple(self._items(node)),
            "set": lambda node: set(self._hashables(node["items"])),
            "frozenset": lambda node: frozenset(self._hashables(node["items"])),
            "deque": lambda node: deque(self._items(node), node["maxlen"]),
            "slice": lambda node: slice(*self._items(node)),
            "dict": self._members,
            "ordered_dict": lambda node: self._with_attributes(OrderedDict(self._members(node)), node),
            "default_dict": self._default_dict,
            "counter": lambda node: Counter(self._members(node)),
            "namespace": lambda node: _with_state(argparse.Namespace(), self._members(node)),
            "simple_namespace": lambda node: _with_state(types.SimpleNamespace(), self._members(node)),
            "array": self._array,
            "object_array": self._object_array,
            "tensor": self._tensor,
            "meta": lambda node: self._dressed(build_meta(node), node),
            "sparse": lambda node: self._dressed(build_sparse(node, self._members(node)), node),
            "quantized": lambda node: self._dressed(build_quantized(node, self._members(node)), node),
            "wrapper": self._wrapper,
            "enum": self._enum,
            "named_tuple": self._named_tuple,
            "dataclass": self._dataclass,
            "pytree": self._pytree,
            "registered": self._registered,
            "pickle": self._pickle,
            "unsaved": self._unsaved,
        }

    def decode_tree(self, node: Node, path: str = "") -> Any:
        self._root = path
        try:
            with malformed(self._file, "the tree"):
                return self._decode(node)
        finally:
            self._decoders.clear()  # they refer to self, and that cycle would keep the tensors and the file

    def _decode(self, node: Node) -> Any:
        kind = type(node)
        if kind is not dict and kind is not list:
            return node
        self._depth += 1
        if self._depth > MAX_DEPTH + 1:
            raise too_deep(self._file)
        value = self._children(node, None) if kind is list else self._decoders[node["type"]](node)
        self._depth -= 1
        return value

    def _children(self, nodes: list[Node], keys: list[Node] | None) -> list[Any]:
        if type(nodes) is not list:
            raise TypeError("the members of a container are not a list")
        step, values = [keys, 0], []
        self._trail.append(step)
        for step[1], node in enumerate(nodes):
            values.append(self._decode(node))
        self._trail.pop()
        return values

    def _where(self) -> str:
        path = self._root
        for keys, place in self._trail:
            path = join(path, str(place) if keys is None else names_for(keys[: place + 1])[-1])
        return repr(path) if path else "the saved object"

    def _warn(self, topic: str, problem: str, category: type[Warning] = UserWarning) -> None:
        if topic not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(topic)
            warn(f"{self._file}: {self._where()} {problem}", category)

    def _stand_in(self, name: str, value: Any, form: str, remedy: str = "Import it before loading") -> Any:
        self._warn(
            name, f"was saved as {name}, which is not available in a matching form, so it loads as {form}. {remedy}."
        )
        return value

    def _items(self, node: Node) -> list[Any]:
        if "dataset" in node:
            return list(self._contents.array(node["dataset"]).tolist())
        return self._children(node["items"], None)

    def _hashables(self, nodes: list[Node]) -> list[Any]:
        self._hashing += 1
        values = [node if type(node) is str else self._decode(node) for node in nodes]
        self._hashing -= 1
        return values

    def _members(self, node: Node) -> dict[Any, Any]:
        keys = self._hashables(node["keys"])
        members = dict(zip(keys, self._children(node["values"], node["keys"]), strict=True))
        if len(members) < len(keys):
            if not self._warned:
                raise ValueError(f"{self._where()} has a key twice")
            raise CheckpointError(
                f"{self._file}: the stand-ins for two keys of {self._where()} are equal, so an entry would be lost. "
                "Import the classes of its keys before loading."
            )
        return members

    def _blob(self, node: Node) -> bytes:
        return scalars.from_base64(node["data"]) if "data" in node else self._contents.array(node["dataset"]).tobytes()

    def _with_attributes(self, value: Any, node: Node) -> Any:
        if "attributes" in node:
            attributes = self._members(node["attributes"])
            if isinstance(value, LazyTensor):
                attributes.pop("_backing", None)
            _with_state(value, attributes)
        return value

    def _default_dict(self, node: Node) -> defaultdict[Any, Any]:
        factory = None if node["factory"] is None else classes.find_factory(node["factory"])
        if factory is None and node["factory"] is not None:
            self._warn(node["factory"], f"loads without its factory, {node['factory']}. Register it before loading.")
        return defaultdict(factory, self._members(node))

    def _array(self, node: Node) -> np.ndarray:
        stored, dtype = self._contents.array(node["dataset"]), scalars.decode_numpy_dtype(node["descr"])
        shape = checked_shape(node["shape"])
        if stored.dtype == dtype and stored.shape == shape:
            return stored
        if dtype.name in NUMPY_TYPES and not dtype.isnative:
            stored = stored.byteswap()
        return stored.reshape(-1).view(np.uint8).view(dtype).reshape(shape)

    def _object_array(self, node: Node) -> np.ndarray:
        items = self._children(node["items"], None)
        return np.fromiter(items, object, len(items)).reshape(checked_shape(node["shape"]))

    def _tensor(self, node: Node) -> torch.Tensor:
        index = node["dataset"]
        if len(node) == 2:
            tensor = self._contents.tensor(index)
        elif node.get("same_as") in self._tensors and self._contents.tied(index, node["same_as"]):
            return self._tensors[node["same_as"]]
        else:
            tensor = self._dressed(self._contents.tensor(index), node)
        self._tensors[node.get("same_as", index)] = tensor
        return tensor

    def _dressed(self, tensor: torch.Tensor, node: Node) -> torch.Tensor:
        """Give a tensor its saved class, gradient flag and attributes."""
        requires_grad = node.get("requires_grad") is True
        if "class" in node:
            cls = classes.find_tensor_subclass(node["class"], self._allow_pickle)
            if cls is not None and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:  # type: ignore[attr-defined]
                return self._with_attributes(torch.Tensor._make_subclass(cls, plain(tensor), requires_grad), node)  # type: ignore[type-var]
            self._stand_in(node["class"], None, "a plain tensor", _ALLOW_SUBCLASS)
        return self._with_attributes(_with_flags(tensor, node), node)

    def _wrapper(self, node: Node) -> Any:
        placeholders = self._placeholders
        inner, context = self._members(node), self._decode(node["context"])
        cls: Any = classes.find_tensor_subclass(node["class"], self._allow_pickle)
        if not hasattr(cls, "__tensor_unflatten__") or self._placeholders > placeholders:
            return self._stand_in(node["class"], inner, "a dict of its inner tensors", _ALLOW_SUBCLASS)
        inner = {name: plain(tensor) for name, tensor in inner.items()}
        geometry = torch.Size(checked_shape(node["shape"])), checked_shape(node["strides"])
        return _with_flags(self._call(node["class"], cls.__tensor_unflatten__, inner, context, *geometry), node)

    def _call(self, name: str, hook: Callable[..., Any], *args: Any) -> Any:
        """Call the program's own code, whose failure says nothing about the health of the file."""
        try:
            return hook(*args)
        except (CheckpointError, registry.Unencodable):
            raise
        except Exception as error:
            if is_system_error(error):
                raise
            raise CheckpointError(
                f"{self._file}: rebuilding {self._where()} as {name} failed ({error!r}). "
                "Make that type's decoder accept what was saved."
            ) from error

    def _enum(self, node: Node) -> Any:
        value, cls = self._decode(node["value"]), classes.find_class(node["class"])
        if cls is not None and issubclass(cls, enum.Enum):
            if node["name"] in cls.__members__:
                return cls.__members__[node["name"]]
            if node["name"] is None and issubclass(cls, enum.Flag) and type(value) is int:
                return self._call(node["class"], cls, value)
        return self._stand_in(node["class"], value, "its value")

    def _named_tuple(self, node: Node) -> tuple[Any, ...]:
        members, cls = self._members(node), classes.find_class(node["class"])
        if cls is not None and classes.is_named_tuple(cls) and cls._fields == tuple(members):  # type: ignore[attr-defined]
            return tuple.__new__(cls, members.values())
        if len(members) > 255:  # making a class is slow
            return self._stand_in(node["class"], tuple(members.values()), "a tuple")
        return self._stand_in(
            node["class"], _plain_named_tuple(tuple(members))(*members.values()), "a plain named tuple"
        )

    def _dataclass(self, node: Node) -> Any:
        state, cls = self._members(node), classes.find_class(node["class"])
        instance = classes.build_dataclass(cls, state) if cls and classes.is_plain_dataclass(cls) else None
        if instance is None:
            if self._hashing:
                return self._stand_in(node["class"], tuple(state.values()), "a tuple of its fields")
            return self._stand_in(node["class"], _with_state(types.SimpleNamespace(), state), "a SimpleNamespace")
        return instance

    def _pytree(self, node: Node) -> Any:
        members, placeholders = self._members(node), self._placeholders
        context, hooks = self._decode(node["context"]), classes.find_pytree_node(node["class"])
        if hooks is None or self._placeholders > placeholders:
            return self._stand_in(node["class"], members, "a dict of its children")
        return self._call(node["class"], hooks.unflatten_fn, list(members.values()), context)

    def _registered(self, node: Node) -> Any:
        value, known = self._decode(node["value"]), registry.by_name.get(node["name"])
        if known is None:
            return self._stand_in(node["name"], value, "its encoded value", "Call register_type before loading")
        try:
            return self._call(known.name, known.decode, value)
        except registry.Unencodable:
            return self._stand_in(node["name"], value, "its encoded value", "Load it where its device exists")

    def _pickle(self, node: Node) -> Any:
        data = self._blob(node)
        if not self._allow_pickle:
            return self._placeholder(node, data, "If you trust the file, load it with allow_pickle=True.")
        try:
            return pickle.loads(data)
        except Exception as error:
            return self._placeholder(node, data, f"Unpickling it failed ({error!r}). Install the code that defines it.")

    def _unsaved(self, node: Node) -> Placeholder:
        return self._placeholder(node, None, "It could not be saved, so build it again in your program.")

    def _placeholder(self, node: Node, data: bytes | None, remedy: str) -> Placeholder:
        self._placeholders += 1
        problem = f"is a placeholder for a {'' if data is None else 'pickled '}{node['class']}. {remedy}"
        where = self._where() if self._placeholders <= 1000 else "this"  # naming a place takes time
        self._warn(where, problem, PickleWarning)
        return Placeholder(f"{self._file}: {where} {problem}", str(node["class"]), data)


@functools.lru_cache(maxsize=256)
def _plain_named_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("NamedTuple", fields, rename=True)  # type: ignore[misc]


def _with_state(value: Any, state: dict[str, Any]) -> Any:
    vars(value).update(state)
    return value


def _with_flags(tensor: torch.Tensor, node: Node) -> torch.Tensor:
    requires_grad = node.get("requires_grad") is True
    if node.get("parameter") is not True:
        return tensor.requires_grad_() if requires_grad else tensor
    if not isinstance(tensor, LazyTensor):
        return torch.nn.Parameter(tensor, requires_grad)
    tensor._saved_as_parameter = True  # `nn.Parameter(tensor)` would read it
    return tensor.requires_grad_(requires_grad)
