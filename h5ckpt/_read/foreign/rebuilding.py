"""Turns the description of a pickle into a tree that the encoder takes: plain values, tensors, and placeholders."""

import argparse
import datetime
import functools
import math
import pathlib
import re
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from h5ckpt._errors import CheckpointError, is_system_error
from h5ckpt._format.nodes import Tagged
from h5ckpt._format.spec import MAX_DEPTH, checked_shape
from h5ckpt._read.foreign.pickles import Built, Global, OldStr, OverLimit
from h5ckpt._tree import classes
from h5ckpt._tree.classes import FACTORIES
from h5ckpt._tree.encoding import DeferredNode
from h5ckpt._tree.scalars import PATH_CLASSES

# A pickle can name one value any number of times, so a small one can describe a vast tree.
_FREE_BYTES = 8 << 20
_MAX_GROWTH = 64
_ITEM_BYTES = 16
_MAX_COLLISIONS = 1000
_IN_PROGRESS: Any = object()


class Unknown(Exception):
    """A value cannot be rebuilt without running code."""


def constant(node: Tagged) -> DeferredNode:
    return DeferredNode(lambda path: node.copy())


class Rebuilder:
    def __init__(self, pickle_bytes: int, encoding: str = "utf-8") -> None:
        self.unknown: set[str] = set()  # the classes and functions that became placeholders
        self._encoding = encoding
        self._memo: dict[int, tuple[Any, Any, int]] = {}  # each description, its value, and that value's weight
        self._weight = self._depth = 0
        self._most_weight = _FREE_BYTES + _MAX_GROWTH * pickle_bytes

    def rule_for(self, built: Built) -> Callable[[Built], Any] | None:
        rule = RULES.get(built.name)
        return rule and functools.partial(self._harmless, rule)

    def named(self, name: str) -> Any:
        """Return the value of a global that is not called."""
        if name != "builtins.Ellipsis":
            raise Unknown
        return ...

    def value(self, described: Any) -> Any:
        kind = type(described)
        if kind in (str, OldStr, bytes, bytearray):
            self._weigh(_ITEM_BYTES + len(described))
        else:
            self._weigh(_ITEM_BYTES + (described.bit_length() // 4 if kind is int else 0))
        if kind is OldStr:
            return self._text(described)
        if kind not in (list, tuple, Built, Global):
            return described
        if (known := self._memo.get(id(described))) is not None:
            self._weigh(known[2])
            return self.placeholder("cycle") if known[1] is _IN_PROGRESS else known[1]
        if self._depth >= MAX_DEPTH:
            raise OverLimit(f"is nested more than {MAX_DEPTH} deep")
        before, self._memo[id(described)] = self._weight, (described, _IN_PROGRESS, 0)
        self._depth += 1
        try:
            value = kind(map(self.value, described)) if kind in (list, tuple) else self._object(described)
        finally:
            self._depth -= 1
        self._memo[id(described)] = described, value, self._weight - before
        return value

    def _weigh(self, nbytes: int) -> None:
        self._weight += nbytes
        if self._weight > self._most_weight:
            raise OverLimit(f"repeats its values until they are over {_MAX_GROWTH} times its size")

    def _text(self, old: OldStr) -> str | bytes:
        raw = old.encode("latin-1")
        try:
            return raw if self._encoding == "bytes" else raw.decode(self._encoding)
        except UnicodeDecodeError:
            return raw

    def _object(self, described: Built | Global) -> Any:
        if type(described) is Built and described.name == "copyreg._reconstructor":  # how the oldest protocols make one
            described.callee, described.arguments = described.arguments[0], ()
        try:
            if isinstance(described, Global):
                return self.named(described.name)
            if (rule := self.rule_for(described)) is None:
                raise Unknown
            return rule(described)
        except Unknown as unknown:
            return self.placeholder(unknown.args[0] if unknown.args else described.name)

    def _harmless(self, rule: "Rule", built: Built) -> Any:
        parts = *built.arguments, *(built.state if type(built.state) is tuple else ())
        self._weigh(sum(len(part) for part in parts if type(part) is OldStr))
        try:
            return rule(self, built)
        except (OverLimit, CheckpointError, Unknown):
            raise
        except Exception as error:
            if is_system_error(error) or built.name in ("builtins.dict", "collections.OrderedDict"):
                raise  # these hold the weights
            raise Unknown from error

    def placeholder(self, name: str) -> DeferredNode:
        self.unknown.add(name)
        return constant({"type": "unsaved", "class": ":".join(name.rsplit(".", 1))})

    def keys(self, described: list[Any]) -> list[Any]:
        keys = list(map(self.value, described))
        if len(keys) - len(set(map(hash, keys))) > _MAX_COLLISIONS:
            raise OverLimit("has keys that are made to collide")
        return keys

    def mapping(self, pairs: list[Any]) -> dict[Any, Any]:
        return dict(zip(self.keys(pairs[::2]), map(self.value, pairs[1::2]), strict=True))


# The allow-list: the common types that are rebuilt from a pickle's description. Each rule calls only what it names.


_NUMPY_CODE = re.compile(r"[biufcmM]\d{1,2}|[SU]\d{1,7}|O\d?")
_MAX_POOL_SIZE = 1024
_UTC_OFFSET = datetime.timedelta()
_TIME_UNIT = re.compile(r"[A-Za-z]{1,7}")


Rule = Callable[[Rebuilder, Built], Any]


def _bytes(rebuild: Rebuilder, described: Any) -> bytes:
    data = described.encode("latin-1") if type(described) is OldStr else rebuild.value(described)
    return bytes(memoryview(data))  # never a count, which would allocate


def _encoded(rebuild: Rebuilder, built: Built) -> bytes:
    """Old protocols spell bytes as a call that encodes text."""
    if len(built.arguments) != 2:
        return _bytes(rebuild, built.arguments[0]) if built.arguments else b""
    text, encoding = built.arguments
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("an unusual encoding")
    return str.encode(rebuild.value(text), "latin-1")


def _dict(rebuild: Rebuilder, built: Built) -> dict[Any, Any]:
    (start,) = built.arguments or ([],)
    pairs = start.pairs if type(start) is Built else [side for key, value in start for side in (key, value)]
    return rebuild.mapping([*pairs, *built.pairs] if pairs else built.pairs)


def _with_attributes(value: Any, rebuild: Rebuilder, built: Built) -> Any:
    state: Any = {} if built.state is None else rebuild.value(built.state)
    if type(state) is not dict or not all(type(name) is str for name in state):
        raise ValueError("an unusual state")
    vars(value).update(state)
    return value


def _items(built: Built) -> list[Any]:
    start: Any = built.arguments[0] if built.arguments else []
    return [*(start if type(start) in (list, tuple) else start.items), *built.items]


def _default_dict(rebuild: Rebuilder, built: Built) -> defaultdict[Any, Any]:
    (factory,) = built.arguments or (None,)
    module, _, name = (factory or Global("")).name.replace("builtins.long", "builtins.int").rpartition(".")
    known = FACTORIES[name] if module in ("builtins", "collections") else None
    if known is None and factory is not None:
        raise ValueError("an unusual factory")
    return defaultdict(known, rebuild.mapping(built.pairs))


def _from_scalars(kind: Callable[..., Any], allowed: tuple[type, ...]) -> Rule:
    def rule(rebuild: Rebuilder, built: Built) -> Any:
        arguments = [rebuild.value(argument) for argument in built.arguments]
        if not all(type(argument) in allowed for argument in arguments):
            raise ValueError("an unusual argument")
        return kind(*arguments)

    return rule


def _moment(kind: Any) -> Rule:
    def rule(rebuild: Rebuilder, built: Built) -> Any:
        packed, *zone = built.arguments
        if zone and (zone[0].name != "datetime.timezone" or rebuild.value(zone[0].arguments[0]) != _UTC_OFFSET):
            raise ValueError("a time zone")
        moment = kind(_bytes(rebuild, packed), *([datetime.timezone.utc] if zone else []))
        return moment.replace(year=moment.year, **({"fold": 0} if kind is datetime.datetime else {}))

    return rule


def _numpy_dtype(rebuild: Rebuilder, built: Built) -> np.dtype:
    code, state = rebuild.value(built.arguments[0]), rebuild.value(built.state)
    if (
        not _NUMPY_CODE.fullmatch(code)
        or state[1] not in ("<", ">", "|", "=")
        or any(part is not None for part in state[2:5])
    ):
        raise ValueError("an unusual dtype")
    if code[0] in "mM":
        unit, count = state[8][1][:2]
        unit = unit if type(unit) is str else bytes.decode(unit)
        if type(count) is not int or not 0 < count < 1 << 31 or not _TIME_UNIT.fullmatch(unit):
            raise ValueError("an unusual unit of time")
        code += "" if unit == "generic" else f"[{count}{unit}]"
    return np.dtype("O" if code[0] == "O" else state[1] + code)


def _array_of(rebuild: Rebuilder, dtype: Any, shape: Any, data: Any, is_fortran: Any) -> np.ndarray:
    kind, sizes = rebuild.value(dtype), checked_shape(list(shape))
    if not isinstance(kind, np.dtype):
        raise ValueError("an unusual dtype")
    if kind.hasobject:
        items = rebuild.value(data)
        return np.fromiter(items, object, len(items)).reshape(sizes)
    flat = np.frombuffer(_bytes(rebuild, data), kind) if math.prod(sizes) else np.empty(0, kind)
    return flat.reshape(sizes, order="F" if is_fortran is True else "C")


def _array(rebuild: Rebuilder, built: Built) -> np.ndarray:
    if built.arguments[0] != Global("numpy.ndarray"):
        raise ValueError("a subclass")
    *_, shape, dtype, is_fortran, data = built.state
    return _array_of(rebuild, dtype, shape, data, is_fortran)


def _array_from_buffer(rebuild: Rebuilder, built: Built) -> np.ndarray:
    data, dtype, shape, order = built.arguments
    return _array_of(rebuild, dtype, shape, data, order == "F")


def _random(name: str, rebuild: Rebuilder, built: Built) -> Any:
    state = built.state
    if state is None:  # NumPy 2 keeps it in the bit generator, beside a seed sequence
        state, seeds = built.arguments[0].state
        if seeds is not None and name == "numpy.Generator":
            entropy, spawned, _, pool_size, spawn_key = map(rebuild.value, seeds.state)
            fields = {"entropy": entropy, "spawn_key": spawn_key, "n_children_spawned": spawned}
            if pool_size > _MAX_POOL_SIZE:
                raise ValueError("an unusual seed sequence")
            return classes.by_name[name].decode(
                {**rebuild.value(state), "seed_sequence": {**fields, "pool_size": pool_size}}
            )
    return classes.by_name[name].decode(rebuild.value(state))


def _buffer(rebuild: Rebuilder, built: Built) -> Any:
    data, position, attributes = built.state
    if rebuild.value(attributes):
        raise ValueError("an unusual state")
    return classes.by_name["io.BytesIO"].decode((_bytes(rebuild, data), rebuild.value(position)))


RULES: dict[str, Rule] = {
    "builtins.dict": _dict,
    "builtins.set": lambda rebuild, built: set(rebuild.keys(_items(built))),
    "builtins.frozenset": lambda rebuild, built: frozenset(rebuild.keys(_items(built))),
    "builtins.complex": _from_scalars(complex, (float, int)),
    "builtins.slice": _from_scalars(slice, (int, float, str, type(None))),
    **dict.fromkeys(["builtins.range", "builtins.xrange"], _from_scalars(range, (int,))),
    **dict.fromkeys(["builtins.bytes", "_codecs.encode"], _encoded),
    "builtins.bytearray": lambda rebuild, built: bytearray(_encoded(rebuild, built)),
    "collections.OrderedDict": lambda rebuild, built: _with_attributes(
        OrderedDict(_dict(rebuild, built)), rebuild, built
    ),
    "collections.defaultdict": _default_dict,
    "collections.Counter": lambda rebuild, built: Counter(_dict(rebuild, built)),
    "collections.deque": lambda rebuild, built: deque(map(rebuild.value, _items(built)), *built.arguments[1:]),
    "argparse.Namespace": lambda rebuild, built: _with_attributes(argparse.Namespace(), rebuild, built),
    "types.SimpleNamespace": lambda rebuild, built: _with_attributes(types.SimpleNamespace(), rebuild, built),
    "pathlib.PosixPath": _from_scalars(PATH_CLASSES["posix"], (str,)),
    "pathlib.WindowsPath": _from_scalars(PATH_CLASSES["windows"], (str,)),
    "pathlib.PurePosixPath": _from_scalars(pathlib.PurePosixPath, (str,)),
    "pathlib.PureWindowsPath": _from_scalars(pathlib.PureWindowsPath, (str,)),
    "datetime.date": _moment(datetime.date),
    "datetime.datetime": _moment(datetime.datetime),
    "datetime.timedelta": _from_scalars(datetime.timedelta, (int,)),
    "_io.BytesIO": _buffer,
    "random.Random": functools.partial(_random, "random.Random"),
    "numpy.dtype": _numpy_dtype,
    "numpy.core.multiarray._reconstruct": _array,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "numpy.core.multiarray.scalar": lambda rebuild, built: _array_of(
        rebuild, built.arguments[0], (), built.arguments[1], False
    )[()],
    "numpy.random._pickle.__randomstate_ctor": functools.partial(_random, "numpy.RandomState"),
    "numpy.random._pickle.__generator_ctor": functools.partial(_random, "numpy.Generator"),
}
