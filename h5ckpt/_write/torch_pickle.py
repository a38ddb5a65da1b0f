"""Turns nodes into the pickle that `torch.save` would write for their values. Needs neither torch nor their classes.

It uses only the opcodes and the names that `torch.save` would, so `weights_only` takes it just as often. `verify` makes
a file's pickle again and compares the bytes, so any change to them needs a new `VERSION`.
"""

import pickle
import pickletools
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, ClassVar, NamedTuple, TypedDict

import numpy as np

from h5ckpt._format.blocks import c_strides
from h5ckpt._format.dtypes import ITEMSIZE, NUMPY_TYPES
from h5ckpt._format.nodes import Node, Tagged, dict_node
from h5ckpt._format.records import Record
from h5ckpt._tree import scalars
from h5ckpt._tree.classes import FACTORIES, class_name

VERSION = 1

_STORAGES = {
    **{"float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16", "bool": "Bool"},
    **{"int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte"},
    **{"complex128": "ComplexDouble", "complex64": "ComplexFloat"},
    **{"qint8": "QInt8", "qint32": "QInt32", "quint8": "QUInt8", "quint4x2": "QUInt4x2", "quint2x4": "QUInt2x4"},
}
_DEVICES_WITHOUT_STORAGE = ("xla", "maia", "mtia")
_LAYOUTS = ("strided", "sparse_", "jagged", "_mkldnn")
_PATHS = {"posix": "Posix", "windows": "Windows", "pure_posix": "PurePosix", "pure_windows": "PureWindows"}
_NAMESPACES = {"namespace": "argparse:Namespace", "simple_namespace": "types:SimpleNamespace"}
_PUTS, _GETS = ("BINPUT", "LONG_BINPUT"), ("BINGET", "LONG_BINGET")


class Recipe(TypedDict, total=False):
    """For an object whose node does not tell how it is pickled. An empty one means that it cannot be."""

    pickle: str  # in base64 and protocol 2; a persistent id is a position in `tensors`
    tensors: list[Tagged]  # one with a `name` stands for a storage of that dtype


class Inlined(NamedTuple):
    """A stretch of the pickle that is made from a record, which may be too large to hold in memory."""

    record: int
    convert: Callable[[bytes], bytes]
    is_string: bool  # then the opcode and the length come first


@dataclass(slots=True)
class _Name:
    text: str  # module:qualified.name


@dataclass(slots=True)
class _Call:
    """What `__reduce__` gives."""

    callee: str
    args: tuple[Any, ...] = ()
    is_new: bool = False  # call only `__new__`
    items: Tagged | None = None
    members: Tagged | None = None
    state: Any = None


@dataclass(slots=True)
class _Shared:
    """A value that is one object wherever its key comes up."""

    key: Hashable
    value: Any


class _Raw(bytes):
    """Opcodes."""


@dataclass(slots=True)
class _Steps:
    """Values and opcodes, one after another."""

    steps: Iterable[Any]


def _string(data: bytes) -> bytes:
    return string_opcode(len(data)) + data


def string_opcode(nbytes: int) -> bytes:
    if nbytes < 1 << 32:
        return pickle.BINUNICODE + struct.pack("<I", nbytes)
    return pickle.BINUNICODE8 + struct.pack("<Q", nbytes)


def _int(value: int) -> bytes:
    if 0 <= value < 256:
        return pickle.BININT1 + bytes([value])
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    data = pickle.encode_long(value)  # type: ignore[attr-defined]
    if len(data) < 256:
        return pickle.LONG1 + bytes([len(data)]) + data
    return pickle.LONG4 + struct.pack("<i", len(data)) + data


def _float(value: float) -> bytes:
    return pickle.BINFLOAT + struct.pack(">d", value)


def _as_text(data: bytes) -> bytes:
    """Protocol 2 has no bytes, so they go as a string that is encoded again on loading."""
    return data.decode("latin-1").encode()


def _memo(short: bytes, long: bytes, slot: int) -> _Raw:
    return _Raw(short + bytes([slot]) if slot < 256 else long + struct.pack("<I", slot))


_SCALARS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda value: pickle.NONE,
    bool: lambda value: pickle.NEWTRUE if value else pickle.NEWFALSE,
    int: _int,
    float: _float,
    str: lambda value: _string(value.encode("utf-8", "surrogatepass")),
    _Raw: bytes,
}
_PACKED: dict[str, Callable[[bytes], bytes]] = {
    "int64": lambda data: b"".join(map(_int, memoryview(data).cast("q"))),
    "float64": lambda data: b"".join(map(_float, memoryview(data).cast("d"))),
}
_MARK, _NO_HOOKS = _Raw(pickle.MARK), _Call("collections:OrderedDict")


def needs_recipe(node: Tagged) -> bool:
    """Tell the nodes that stand for an instance of some class that this module does not know."""
    return "class" in node or node["type"] == "registered" or str(node.get("factory")).startswith("registered:")


class TorchPickler:
    """Pickles one tree. Nodes, Python's scalars, bytes and tuples stand for themselves in what its methods give."""

    def __init__(self, records: Sequence[Record], numpy_core: str, recipe_for: Callable[[Tagged], Recipe | None]):
        self._records, self._numpy_core, self._recipe_for = records, numpy_core, recipe_for
        self._tied = {record.link for record in records}
        self._out: list[bytes | Inlined] = []
        self._slots: dict[Hashable, int] = {}
        self._next_slot = 0
        self.storages: dict[str, int] = {}  # the record of each storage that the pickle names

    def dump(self, tree: Node) -> list[bytes | Inlined]:
        self._emit(_Steps([_Raw(pickle.PROTO + b"\x02"), tree, _Raw(pickle.STOP)]))
        return self._out

    def _emit(self, value: Any) -> None:
        kind, out = type(value), self._out
        if kind in _SCALARS:
            out.append(_SCALARS[kind](value))
        elif kind is Inlined:
            out.append(value)
        elif kind is _Shared and value.key in self._slots:
            out.append(_memo(pickle.BINGET, pickle.LONG_BINGET, self._slots[value.key]))
        elif kind is _Shared:
            self._emit(value.value)
            self._slots[value.key], self._next_slot = self._next_slot, self._next_slot + 1
            out.append(_memo(pickle.BINPUT, pickle.LONG_BINPUT, self._slots[value.key]))
        elif kind is dict:
            self._emit(self._node(value))
        else:
            for step in self._STEPS[kind](self, value):
                self._emit(step)

    def _name(self, name: _Name) -> Iterable[Any]:
        module, _, qualified = name.text.partition(":")
        if "\n" in name.text:  # it would end the name, and start opcodes of a file's choosing
            raise ValueError(f"{name.text!r} is not a name")
        if "." in qualified:
            outer, _, inner = name.text.rpartition(".")
            return [_Call("builtins:getattr", (_Name(outer), inner))]
        return [_Shared(name.text, _Raw(pickle.GLOBAL + f"{module}\n{qualified}\n".encode()))]

    def _call(self, call: _Call) -> Iterable[Any]:
        steps = [_Name(call.callee), call.args, _Raw(pickle.NEWOBJ if call.is_new else pickle.REDUCE)]
        # `weights_only` refuses these opcodes on a subclass, even without any items.
        if call.items is not None and (items := self._items(call.items)):
            steps += [_MARK, *items, _Raw(pickle.APPENDS)]
        if call.members is not None and call.members["keys"]:
            steps += _pairs(call.members)
        return steps if call.state is None else [*steps, call.state, _Raw(pickle.BUILD)]

    _STEPS: ClassVar[dict[type, Callable[[Any, Any], Iterable[Any]]]] = {
        _Name: _name,
        _Call: _call,
        _Steps: lambda self, value: value.steps,
        bytes: lambda self, data: [_Call("_codecs:encode", (data.decode("latin-1"), "latin1"))],
        tuple: lambda self, items: [_MARK, *items, _Raw(pickle.TUPLE)] if items else [_Raw(pickle.EMPTY_TUPLE)],
        list: lambda self, items: [_Raw(pickle.EMPTY_LIST), _MARK, *items, _Raw(pickle.APPENDS)],
    }

    def _node(self, node: Tagged) -> Any:
        kind = node["type"]
        recipe = self._recipe_for(node) if needs_recipe(node) else None
        if recipe is None:
            return self._NODES[kind](self, node)
        if not recipe:
            return self._stand_in(node)
        spliced = _Steps(self._spliced(recipe))
        return _Shared(("tensor", node.get("same_as", node["dataset"])), spliced) if kind == "tensor" else spliced

    def _spliced(self, recipe: Recipe) -> Iterable[Any]:
        """Give the opcodes of another pickle, with memo slots of their own, and our tensors for its persistent ids."""
        data = scalars.from_base64(recipe["pickle"])
        codes, first = list(pickletools.genops(data)), self._next_slot
        self._next_slot += sum(code.name in _PUTS for code, _, _ in codes)
        for (code, argument, start), (following, _, stop) in pairwise(codes[1:]):
            number: Any = argument
            if following.name == "BINPERSID":
                node = recipe["tensors"][number]
                yield self._storage(node["dataset"], node["name"]) if "name" in node else node
            elif code.name in _PUTS:
                yield _memo(pickle.BINPUT, pickle.LONG_BINPUT, first + number)
            elif code.name in _GETS:
                yield _memo(pickle.BINGET, pickle.LONG_BINGET, first + number)
            elif code.name != "BINPERSID":
                yield _Raw(data[start:stop])

    def _stand_in(self, node: Tagged) -> Any:
        """Give what `h5ckpt.load` gives without the class."""
        kind = node["type"]
        if kind in ("enum", "registered"):
            return node["value"]
        if kind == "named_tuple":
            return tuple(node["values"])
        plain = {"dataclass": "simple_namespace", "pytree": "dict", "wrapper": "dict"}.get(kind, kind)
        bare: Any = {name: value for name, value in node.items() if name != "class"}
        if str(bare.get("factory")).startswith("registered:"):
            bare["factory"] = None
        return self._NODES[plain](self, bare)

    def _items(self, node: Tagged) -> list[Any]:
        if "dataset" in node:
            return [Inlined(node["dataset"], _PACKED[self._records[node["dataset"]].dtype], False)]
        return node["items"]

    def _bytes(self, node: Tagged) -> Any:
        if "data" in node:
            return scalars.from_base64(node["data"])
        return _Call("_codecs:encode", (Inlined(self._owner(node["dataset"]), _as_text, True), "latin1"))

    def _owner(self, index: int) -> int:
        link = self._records[index].link
        return index if link is None else link

    def _dict(self, node: Tagged) -> Any:
        if "class" in node:
            return _Call(node["class"], is_new=True, members=node, state=_attributes(node))
        return _plain_dict(node)

    def _list(self, node: Tagged) -> Any:
        if "class" in node:
            return _Call(node["class"], is_new=True, items=node, state=_attributes(node))
        return self._items(node)

    def _default_dict(self, node: Tagged) -> Any:
        factory = () if (name := node["factory"]) is None else (_Name(class_name(FACTORIES[name])),)
        return _Call("collections:defaultdict", factory, members=node)

    def _numpy_dtype(self, dtype: np.dtype) -> Any:
        if dtype.subdtype is not None:
            return _Call("numpy:dtype", ((self._numpy_dtype(dtype.base), dtype.shape),))
        if dtype.names is None or dtype.fields is None:
            return _simple_dtype(dtype)
        fields = [dtype.fields[name] for name in dtype.names]
        formats, offsets = [self._numpy_dtype(field[0]) for field in fields], [field[1] for field in fields]
        members: Any = {"names": list(dtype.names), "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
        return _Call("numpy:dtype", (dict_node(members),))

    def _array(self, node: Tagged) -> Any:
        data: Any
        if node["type"] == "object_array":
            dtype, data = np.dtype(object), node["items"]
        else:
            dtype, data = scalars.decode_numpy_dtype(node["descr"]), self._bytes(node)
        # A record of a plain type is little-endian. NumPy's own pickles also come back in the machine's order.
        described = self._numpy_dtype(dtype.newbyteorder("<") if dtype.name in NUMPY_TYPES else dtype)
        empty, state = (_Name("numpy:ndarray"), (0,), b"b"), (1, tuple(node["shape"]), described, False, data)
        array = _Call(f"{self._numpy_core}.multiarray:_reconstruct", empty, state=state)
        return _Shared(("array", self._owner(node["dataset"])), array) if "dataset" in node else array

    def _numpy_scalar(self, node: Tagged) -> Any:
        dtype = self._numpy_dtype(scalars.decode_numpy_dtype(node["descr"]))
        return _Call(f"{self._numpy_core}.multiarray:scalar", (dtype, self._bytes(node)))

    def _storage(self, index: int, dtype: str, device: str | None = None) -> _Steps:
        owner = self._owner(index)
        record = self._records[owner]
        key = f"{owner}-channels-last" if record.channels_last and record.nbytes else str(owner)
        self.storages[key] = owner
        if dtype in _STORAGES:
            kind, itemsize = f"torch:{_STORAGES[dtype]}Storage", 4 if dtype == "qint32" else ITEMSIZE.get(dtype, 1)
        else:
            kind, itemsize = "torch.storage:UntypedStorage", 1
        described = _Shared("storage", "storage"), _Name(kind), key, device or record.device, record.nbytes // itemsize
        return _Steps([described, _Raw(pickle.BINPERSID)])

    def _dense(self, node: Tagged, requires_grad: bool) -> _Call:
        record = self._records[node["dataset"]]
        shape, dtype, device = record.shape, record.dtype, record.device or "cpu"
        sizes = [size or 1 for size in shape]
        strides = c_strides(sizes)
        if record.channels_last:
            first, *inner, channels = c_strides([sizes[0], *sizes[2:], sizes[1]])
            strides = first, channels, *inner
        is_moved = device.startswith(_DEVICES_WITHOUT_STORAGE)
        storage = self._storage(node["dataset"], dtype, "cpu" if is_moved else device)
        args, named = (storage, 0, shape, strides, requires_grad and not is_moved, _NO_HOOKS), _Name(f"torch:{dtype}")
        tensor = _rebuild("tensor_v2", *args) if dtype in _STORAGES else _rebuild("tensor_v3", *args, named)
        return _rebuild("device_tensor_from_cpu_tensor", tensor, named, device, requires_grad) if is_moved else tensor

    def _meta(self, node: Tagged, requires_grad: bool) -> _Call:
        geometry = tuple(node["shape"]), tuple(node["strides"])
        return _rebuild("meta_tensor_no_storage", _Name(f"torch:{node['dtype']}"), *geometry, requires_grad)

    def _sparse(self, node: Tagged, requires_grad: bool) -> _Call:
        flags = [node["coalesced"]] if node["layout"] == "sparse_coo" else []
        parts = (*node["values"], _Call("torch:Size", (tuple(node["shape"]),)), *flags)
        return _rebuild("sparse_tensor", _constant(node["layout"]), parts)

    def _quantized(self, node: Tagged, requires_grad: bool) -> _Call:
        parts: dict[Any, Any] = dict(zip(node["keys"], node["values"], strict=True))
        if "scale" in parts:
            scheme: Any = _constant("per_tensor_affine"), parts["scale"], parts["zero_point"]
        else:
            scheme = _constant("per_channel_affine"), parts["scales"], parts["zero_points"], parts["axis"]
        storage, shape = self._storage(parts["integers"]["dataset"], node["dtype"]), tuple(node["shape"])
        strides = c_strides([size or 1 for size in shape])
        return _rebuild("qtensor", storage, 0, shape, strides, scheme, requires_grad, _NO_HOOKS)

    def _tensor(self, node: Tagged) -> Any:
        """Give a tensor of any kind its class, its flags and its attributes."""
        plain, requires_grad, state = self._TENSORS[node["type"]], "requires_grad" in node, _attributes(node)
        # A subclass is marked as a parameter by an attribute, unless it extends `Parameter`.
        if "parameter" in node and not (state and "_is_param" in node["attributes"]["keys"]):
            args = plain(self, node, False), requires_grad, _NO_HOOKS
            tensor = _rebuild("parameter_with_state", *args, state) if state else _rebuild("parameter", *args)
        else:
            tensor = plain(self, node, requires_grad)
            if state or "class" in node:
                typed = _Name(tensor.callee), _Name(node.get("class", "torch:Tensor")), tensor.args
                tensor = _Call("torch._tensor:_rebuild_from_type_v2", (*typed, state or _Raw(pickle.EMPTY_DICT)))
        if "dataset" in node and self._owner(node["dataset"]) in self._tied:
            return _Shared(("tensor", node.get("same_as", node["dataset"])), tensor)
        return tensor

    _TENSORS: ClassVar[dict[str, Callable[[Any, Tagged, bool], _Call]]] = {
        "tensor": _dense,
        "meta": _meta,
        "sparse": _sparse,
        "quantized": _quantized,
    }
    _NODES: ClassVar[dict[str, Callable[[Any, Tagged], Any]]] = {
        **dict.fromkeys(["int", "float"], lambda self, node: scalars.decode_inner(node)),
        "str": lambda self, node: (
            scalars.decode_inner(node) if "data" in node else Inlined(node["dataset"], bytes, True)
        ),
        "bytes": _bytes,
        "bytearray": lambda self, node: _Call("builtins:bytearray", (self._bytes(node),)),
        "complex": lambda self, node: _Call("builtins:complex", (node["real"], node["imag"])),
        "ellipsis": lambda self, node: _Name("builtins:Ellipsis"),
        "range": lambda self, node: _Call("builtins:range", tuple(node["bounds"])),
        "slice": lambda self, node: _Call("builtins:slice", tuple(node["items"])),
        "path": lambda self, node: _Call(f"pathlib:{_PATHS[node['flavour']]}Path", (node["text"],)),
        "list": _list,
        "per_rank": _items,
        "tuple": lambda self, node: tuple(self._items(node)),
        **dict.fromkeys(["set", "frozenset"], lambda self, node: _Call(f"builtins:{node['type']}", (node["items"],))),
        "deque": lambda self, node: _Call("collections:deque", (self._items(node), node["maxlen"])),
        "dict": _dict,
        "ordered_dict": lambda self, node: _Call("collections:OrderedDict", members=node, state=_attributes(node)),
        "default_dict": _default_dict,
        "counter": lambda self, node: _Call("collections:Counter", (_plain_dict(node),)),
        **dict.fromkeys(_NAMESPACES, lambda self, node: _Call(_NAMESPACES[node["type"]], state=_plain_dict(node))),
        "torch": lambda self, node: _constant(node["name"]),
        "device": lambda self, node: _Call("torch:device", (node["name"],)),
        "size": lambda self, node: _Call("torch:Size", (tuple(node["sizes"]),)),
        "numpy_dtype": lambda self, node: self._numpy_dtype(scalars.decode_numpy_dtype(node["descr"])),
        "numpy_scalar": _numpy_scalar,
        **dict.fromkeys(["array", "object_array"], _array),
        **dict.fromkeys(_TENSORS, _tensor),
        "enum": lambda self, node: _Call(node["class"], (node["value"],)),
        "named_tuple": lambda self, node: _Call(node["class"], tuple(node["values"]), is_new=True),
        "dataclass": lambda self, node: _Call(node["class"], is_new=True, state=_plain_dict(node)),
        "pickle": lambda self, node: _Call("pickle:loads", (self._bytes(node),)),
        "unsaved": lambda self, node: f"<h5ckpt placeholder for {node['class']}>",
    }


def _simple_dtype(dtype: np.dtype) -> _Call:
    """Spell it as NumPy does, which is the only form that restricted unpicklers know."""
    order, code = dtype.str[0], "O8" if dtype.hasobject else dtype.str[1:].partition("[")[0]
    sizes = (dtype.itemsize, dtype.alignment) if dtype.kind in "SUV" else (-1, -1)
    state: tuple[Any, ...] = (order, None, None, None, *sizes, {"O": 63, "U": 8}.get(dtype.kind, 0))
    if dtype.kind not in "mM":
        return _Call("numpy:dtype", (code, False, True), state=(3, *state))
    unit, count = np.datetime_data(dtype)
    return _Call("numpy:dtype", (code, False, True), state=(4, *state, (None, (unit.encode(), count, 1, 1))))


def _pairs(node: Tagged) -> list[Any]:
    return [_MARK, *chain.from_iterable(zip(node["keys"], node["values"], strict=True)), _Raw(pickle.SETITEMS)]


def _plain_dict(node: Tagged) -> _Steps:
    return _Steps([_Raw(pickle.EMPTY_DICT), *_pairs(node)])


def _attributes(node: Tagged) -> _Steps | None:
    return _plain_dict(node["attributes"]) if "attributes" in node else None


def _rebuild(what: str, *args: Any) -> _Call:
    return _Call(f"torch._utils:_rebuild_{what}", args)


def _constant(name: str) -> Any:
    if name.startswith(_LAYOUTS):
        return _Call("torch.serialization:_get_layout", (f"torch.{name}",))
    return _Name(f"torch:{name}")
