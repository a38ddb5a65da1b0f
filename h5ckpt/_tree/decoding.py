"""Rebuilds a tree from its nodes. Imports nothing, and calls only what the running program has offered."""

import argparse
import enum
import functools
import importlib
import io
import pickle
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from h5ckpt._errors import CheckpointError, PickleWarning, is_system_error, malformed, warn
from h5ckpt._format.dtypes import NUMPY_TYPES
from h5ckpt._format.nodes import Node, Tagged, join, names_for
from h5ckpt._format.spec import MAX_DEPTH, checked_shape, too_deep
from h5ckpt._storage.records import RecordStore
from h5ckpt._tree import classes, scalars
from h5ckpt._tree.stand_ins import NEVER_SAVED, Pickled, Placeholder, header_of, standing_in

_MAX_WARNINGS = 20
_OF_CYCLE = "It refers back to a container that holds it. If you trust the file, load it with allow_pickle=True."
_IMPORT_IT = "Import it before loading"


class DatasetReader(Protocol):
    """Returns the contents of datasets, by the numbers that nodes hold."""

    store: RecordStore

    def tensor(self, index: int) -> Any:
        """Return a new object at each call. Those of tied records share their memory."""

    def array(self, index: int) -> np.ndarray: ...


@dataclass
class _Position:
    """The way into one container that is being decoded."""

    keys: list[Node] | None
    place: int = 0

    @functools.cached_property
    def names(self) -> list[str]:
        return names_for(self.keys or ())


class Decoder:
    """Knows Python and NumPy, and gives torch's values in those terms. `_tensors.from_nodes` gives the real ones."""

    refuses_stand_ins = False

    def __init__(self, reader: DatasetReader, *, allow_pickle: bool = False, only_checking: bool = False) -> None:
        self._store, self._reader, self._allow_pickle = reader.store, reader, allow_pickle
        self._only_checking = only_checking  # then nothing is warned of, and none of the program's code runs
        self._file, self._root = reader.store.name, ""
        self._trail: list[_Position] = []
        self._tensors: dict[int, Any] = {}
        self._swapped: dict[int, np.ndarray] = {}
        self._stand_ins: set[str] = set()
        self._placeholders: list[tuple[str, str]] = []  # where each one is, and what to say of it
        self._depth = self._hashing = 0

    def decode_tree(self, node: Node, path: str = "") -> Any:
        value = self.decode_part(node, path)
        self.warn_of_placeholders()
        return value

    def decode_part(self, node: Node, path: str) -> Any:
        """Decode one of several branches, between which ties are kept."""
        self._root = path
        with malformed(self._file, "the tree"):
            return self._decode(node)

    @property
    def placeholders(self) -> int:
        return len(self._placeholders)

    def warn_of_placeholders(self) -> None:
        if self._placeholders and not self._only_checking:
            (where, problem), *others = self._placeholders
            more = ", ".join(where for where, _ in others[:12]) + (f" and {len(others) - 12} more" * (len(others) > 12))
            warn(f"{self._file}: {where} {problem}" + (more and f" Placeholders also stand for {more}."), PickleWarning)

    def _decode(self, node: Node) -> Any:
        if not isinstance(node, dict | list):
            return node
        self._depth += 1
        if self._depth > MAX_DEPTH + 1:
            raise too_deep(self._file)
        value = self._children(node, None) if isinstance(node, list) else self._DECODERS[node["type"]](self, node)
        self._depth -= 1
        return value

    def _children(self, nodes: list[Node], keys: list[Node] | None) -> list[Any]:
        if type(nodes) is not list:
            raise TypeError("the members of a container are not a list")
        if {dict, list}.isdisjoint(map(type, nodes)):
            return nodes.copy()
        step, values = _Position(keys), []
        self._trail.append(step)
        for step.place, node in enumerate(nodes):
            values.append(self._decode(node))
        self._trail.pop()
        return values

    def _where(self) -> str:
        path = self._root
        for step in self._trail:
            path = join(path, str(step.place) if step.keys is None else step.names[step.place])
        return repr(path) if path else "the saved object"

    def _warn(self, topic: str, problem: str) -> None:
        if topic not in self._stand_ins and len(self._stand_ins) < _MAX_WARNINGS:
            self._stand_ins.add(topic)
            if not self._only_checking:
                warn(f"{self._file}: {self._where()} {problem}")

    def _stand_in(self, node: Tagged, value: Any, form: str, remedy: str = _IMPORT_IT, **beside: Any) -> Any:
        name = node["name"] if node["type"] == "registered" else node["class"]
        if self.refuses_stand_ins:
            raise CheckpointError(
                f"{self._file}: {self._where()} was saved as {name}, which is not available in a matching form, and "
                f"the target is unchanged. {remedy}, or pass strict=False to get {form}."
            )
        self._warn(
            name, f"was saved as {name}, which is not available in a matching form, so it loads as {form}. {remedy}."
        )
        return standing_in(value, node if self._hashing else header_of(node), beside)

    def _own_array(self, index: int) -> np.ndarray:
        """For values that copy their dataset. Ties between those would let a small file take any amount of memory."""
        array = self._reader.array(index)
        if self._store.records[index].link is not None:
            raise ValueError(f"{self._where()} is tied, which only tensors and arrays can be")
        return array

    def _items(self, node: Tagged) -> list[Any]:
        if "dataset" in node:
            return list(self._own_array(node["dataset"]).tolist())
        return self._children(node["items"], None)

    def _variants(self, node: Tagged) -> list[Any]:
        values: dict[int | None, Any] = {None: None} | dict(enumerate(self._items(node)))
        return [values[number] for number in node["of_rank"]]

    def _hashables(self, nodes: list[Node]) -> list[Any]:
        if {dict, list}.isdisjoint(map(type, nodes)):
            return nodes
        self._hashing += 1
        values = list(map(self._decode, nodes))
        self._hashing -= 1
        return values

    def keys_of(self, node: Tagged, path: str) -> list[Any]:
        self._root = path
        with malformed(self._file, "the tree"):
            return list(self._distinct(self._hashables(node["keys"]), node["values"]))

    def _members(self, node: Tagged) -> dict[Any, Any]:
        return self._distinct(self._hashables(node["keys"]), self._children(node["values"], node["keys"]))

    def _distinct(self, keys: list[Any], values: list[Any]) -> dict[Any, Any]:
        members = dict(zip(keys, values, strict=True))
        if len(members) < len(keys):
            if not self._stand_ins:
                raise ValueError(f"{self._where()} has a key twice")
            raise CheckpointError(
                f"{self._file}: the stand-ins for two keys of {self._where()} are equal, so an entry would be lost. "
                "Import the classes of its keys before loading."
            )
        return members

    def _blob(self, node: Tagged) -> bytes:
        return scalars.from_base64(node["data"]) if "data" in node else self._own_array(node["dataset"]).tobytes()

    def _attributes(self, node: Tagged) -> dict[str, Any]:
        return self._members(node["attributes"]) if "attributes" in node else {}

    def _container(self, items: Any, node: Tagged) -> Any:
        """Return a dict or a list as its saved class, with its attributes."""
        if "class" not in node:
            return with_state(items, self._attributes(node)) if type(items) is OrderedDict else items
        name = node["class"]
        parts = classes.Parts(items, self._attributes(node), node.get("mirrored", []), node.get("flags", []))
        if self._allow_pickle:  # the caller trusts the file, and pickle would import it too
            with suppress(ImportError):
                importlib.import_module(name.partition(":")[0])
        if classes.is_omegaconf(name):
            value = self._call(name, classes.put_config_together, name, parts)
        else:
            value = (cls := classes.find_class(name)) and classes.put_together(cls, parts)
        if value is not None:
            return value
        if type(items) is OrderedDict:
            with_state(items, parts.attributes)
        if self._hashing:
            return self._stand_in(node, tuple(items.items() if isinstance(items, dict) else items), "a tuple")
        return self._stand_in(node, items, f"a plain {type(items).__name__}", attributes=parts.attributes)

    def _default_dict(self, node: Tagged) -> Any:
        name = node["factory"]
        factory = classes.find_factory(name) if isinstance(name, str) else self._decode(name)
        if factory is None and isinstance(name, str):
            self._warn(name, f"loads without its factory, {name}. Register it before loading.")
        return self._container(defaultdict(factory, self._members(node)), node)

    def _array(self, node: Tagged) -> np.ndarray:
        stored, dtype = self._reader.array(node["dataset"]), scalars.decode_numpy_dtype(node["descr"])
        shape = checked_shape(node["shape"])
        if stored.dtype == dtype and stored.shape == shape:
            return stored
        if dtype.name in NUMPY_TYPES and not dtype.isnative:
            owner = self._store.owner(node["dataset"])
            if owner not in self._swapped:
                self._swapped[owner] = stored.byteswap()
            stored = self._swapped[owner]
        return stored.reshape(-1).view(np.uint8).view(dtype).reshape(shape)

    def _object_array(self, node: Tagged) -> np.ndarray:
        items = self._children(node["items"], None)
        return np.fromiter(items, object, len(items)).reshape(checked_shape(node["shape"]))

    def _tensor(self, node: Tagged) -> Any:
        index, first = node["dataset"], node.get("same_as", node["dataset"])
        tensor = self._reader.tensor(index)
        if first in self._tensors and self._store.owner(index) == self._store.owner(first):
            return self._tensors[first]
        self._tensors[first] = tensor if len(node) == 2 else self._dressed(tensor, node)
        return self._tensors[first]

    def _dressed(self, tensor: Any, node: Tagged) -> Any:
        """Return a tensor with its saved class, gradient flag and attributes, none of which an array can hold."""
        dtype = self._store.records[node["dataset"]].dtype
        if node.get("requires_grad") is True and "float" not in dtype and "complex" not in dtype:
            raise ValueError(f"{self._where()} cannot require a gradient")
        self._attributes(node)
        return tensor

    def _parts_of_tensor(self, node: Tagged) -> dict[str, Any]:
        described = {name: node[name] for name in ("type", "class", "layout", "dtype") if name in node}  # type: ignore[literal-required]
        return {**described, "shape": checked_shape(node["shape"]), **(self._members(node) if "keys" in node else {})}

    def _call(self, name: str, hook: Callable[..., Any], *args: Any) -> Any:
        """Call the program's own code, whose failure says nothing about the health of the file."""
        if self._only_checking:
            return object()
        try:
            return hook(*args)
        except (CheckpointError, classes.Unencodable):
            raise
        except Exception as error:
            if is_system_error(error):
                raise
            raise CheckpointError(
                f"{self._file}: rebuilding {self._where()} as {name} failed ({error!r}). "
                "Make that type's decoder accept what was saved."
            ) from error

    def _enum(self, node: Tagged) -> Any:
        value, cls = self._decode(node["value"]), classes.find_class(node["class"])
        if cls is not None and issubclass(cls, enum.Enum):
            if node["name"] in cls.__members__:
                return cls.__members__[node["name"]]
            if node["name"] is None and issubclass(cls, enum.Flag) and type(value) is int:
                return self._call(node["class"], cls, value)
        return self._stand_in(node, value, "its value")

    def _named_tuple(self, node: Tagged) -> Any:
        members, cls = self._members(node), classes.find_class(node["class"])
        if cls is not None and classes.is_named_tuple(cls) and cls._fields == tuple(members):  # type: ignore[attr-defined]
            return tuple.__new__(cls, members.values())
        if len(members) > 255:  # making a class is slow
            return self._stand_in(node, tuple(members.values()), "a tuple", fields=list(members))
        return self._stand_in(
            node, _plain_named_tuple(tuple(members))(*members.values()), "a plain named tuple", fields=list(members)
        )

    def _dataclass(self, node: Tagged) -> Any:
        state, cls = self._members(node), classes.find_class(node["class"])
        instance = classes.build_dataclass(cls, state) if cls and classes.is_plain_dataclass(cls) else None
        if instance is None:
            if self._hashing:
                return self._stand_in(node, tuple(state.values()), "a tuple of its fields")
            return self._stand_in(node, with_state(types.SimpleNamespace(), state), "a SimpleNamespace")
        return instance

    def _unflatten_hook(self, name: str) -> Callable[[list[Any], Any], Any] | None:
        return None

    def _pytree(self, node: Tagged) -> Any:
        members, placeholders = self._members(node), self.placeholders
        context, unflatten = self._decode(node["context"]), self._unflatten_hook(node["class"])
        if unflatten is None or self.placeholders > placeholders:
            return self._stand_in(node, members, "a dict of its children", context=context)
        return self._call(node["class"], unflatten, list(members.values()), context)

    def _registered(self, node: Tagged) -> Any:
        value = self._decode(node["value"])
        return value if node["name"] in ("torch.version", "torch.Generator") else self._rebuilt(node, value)

    def _rebuilt(self, node: Tagged, value: Any) -> Any:
        if (known := classes.by_name.get(name := node["name"])) is None:
            return self._stand_in(node, value, "its encoded value", "Call register_type before loading")
        try:
            return self._call(name, known.decode, value)
        except classes.Unencodable:
            return self._stand_in(node, value, "its encoded value", "Load it where its device exists")

    def _pickle(self, node: Tagged) -> Any:
        pickled = Pickled(self._blob(node), self._children(node.get("storages", []), None))
        if not self._allow_pickle:
            return self._placeholder(node, pickled, "If you trust the file, load it with allow_pickle=True.")
        try:
            return _StorageUnpickler(pickled, self._storage).load()
        except Exception as error:
            if isinstance(error, CheckpointError) or is_system_error(error):  # from reading one of its storages
                raise
            remedy = f"Unpickling it failed ({error!r}). Install the code that defines it."
            return self._placeholder(node, pickled, remedy)

    def _storage(self, flat: Any, dtype: str | None) -> Any:
        raise TypeError("it holds tensors, which need torch")

    def _placeholder(self, node: Tagged, pickled: Pickled | None, remedy: str) -> Placeholder:
        where, problem = self._where(), f"is a placeholder for a {'pickled ' if pickled else ''}{node['class']}."
        self._placeholders.append((where, f"{problem} {remedy}"))
        is_unread = pickled is None and (self._store.remedy_for_unread is not None or "cycle" in node)
        return Placeholder(f"{self._file}: {where} {problem} {remedy}", str(node["class"]), pickled, is_unread)

    _DECODERS: ClassVar[dict[str, Callable[[Any, Tagged], Any]]] = {
        **{kind: scalars.as_method(decode) for kind, decode in scalars.DECODERS.items()},
        "str": lambda self, node: scalars.decode_str(self._blob(node)),
        "bytes": _blob,
        "bytearray": lambda self, node: bytearray(self._blob(node)),
        "list": lambda self, node: self._container(self._items(node), node),
        "per_rank": _items,
        "variants": _variants,
        "tuple": lambda self, node: tuple(self._items(node)),
        "set": lambda self, node: set(self._hashables(node["items"])),
        "frozenset": lambda self, node: frozenset(self._hashables(node["items"])),
        "deque": lambda self, node: deque(self._items(node), node["maxlen"]),
        "slice": lambda self, node: slice(*self._items(node)),
        "dict": lambda self, node: self._container(self._members(node), node),
        "ordered_dict": lambda self, node: self._container(OrderedDict(self._members(node)), node),
        "default_dict": _default_dict,
        "counter": lambda self, node: self._container(Counter(self._members(node)), node),
        "namespace": lambda self, node: with_state(argparse.Namespace(), self._members(node)),
        "simple_namespace": lambda self, node: with_state(types.SimpleNamespace(), self._members(node)),
        "array": _array,
        "object_array": _object_array,
        "tensor": _tensor,
        **dict.fromkeys(["meta", "sparse", "quantized", "wrapper"], _parts_of_tensor),
        "torch": lambda self, node: "torch." + node["name"],
        "device": lambda self, node: "" + node["name"],
        "size": lambda self, node: tuple(map(scalars.decode_inner, node["sizes"])),
        "enum": _enum,
        "named_tuple": _named_tuple,
        "dataclass": _dataclass,
        "pytree": _pytree,
        "registered": _registered,
        "pickle": _pickle,
        "unsaved": lambda self, node: self._placeholder(
            node, None, _OF_CYCLE if "cycle" in node else self._store.remedy_for_unread or NEVER_SAVED
        ),
    }


class _StorageUnpickler(pickle.Unpickler):
    def __init__(self, pickled: Pickled, storage: Callable[[Any, str | None], Any]) -> None:
        super().__init__(io.BytesIO(pickled.data))
        self._storages = [storage(flat, dtype) for flat, dtype in pickled.storages]

    def persistent_load(self, identity: Any) -> Any:
        return self._storages[identity]


@functools.lru_cache(maxsize=256)
def _plain_named_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("NamedTuple", fields, rename=True)  # type: ignore[misc]


def with_state(value: Any, state: dict[str, Any]) -> Any:
    vars(value).update(state)
    return value
