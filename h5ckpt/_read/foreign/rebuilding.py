"""Turns the description of a pickle into a tree that the encoder takes: plain values, tensors, and placeholders."""

import functools
from collections.abc import Callable
from typing import Any

from h5ckpt._errors import CheckpointError, is_system_error
from h5ckpt._format.nodes import Tagged
from h5ckpt._format.spec import MAX_DEPTH
from h5ckpt._read.foreign import harmless
from h5ckpt._read.foreign.pickles import Built, Global, OldStr, OverLimit
from h5ckpt._tree.encoding import DeferredNode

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
        rule = harmless.RULES.get(built.name)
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

    def _harmless(self, rule: harmless.Rule, built: Built) -> Any:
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
