"""The one restricted unpickler. It only describes what a pickle would do: it imports, calls and hashes nothing."""

import pickletools
from collections.abc import Callable
from typing import IO, Any, NamedTuple

MAX_PICKLE_BYTES = 1 << 30
MAX_OPERATIONS = 20_000_000

_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_MOVED_MODULES = {"numpy._core": "numpy.core", "pathlib._local": "pathlib"}


class OverLimit(Exception):
    """The text completes the sentence "The pickle ..."."""


class Global(NamedTuple):
    """A class or function, by the one name that it has here whatever the versions that saved it."""

    name: str


class OldStr(str):
    """Python 2's `str`, as Latin-1. It may be text or bytes."""


class Built:
    """An object that the pickle makes, and all that it then does to it."""

    __slots__ = ("arguments", "callee", "items", "pairs", "state")

    def __init__(
        self, callee: Any, arguments: Any = (), items: list[Any] | None = None, pairs: list[Any] | None = None
    ) -> None:
        self.callee, self.arguments = callee, arguments
        self.state: Any = None
        self.items, self.pairs = items or [], pairs or []  # `pairs` holds keys and values in turn

    @property
    def name(self) -> str:
        return self.callee.name if type(self.callee) is Global else "object"

    def fields(self) -> dict[str, Any]:
        """Return the attributes of an ordinary instance, or the items of a dict, whose keys are strings."""
        pairs = self.pairs if self.state is None else self.state.pairs
        return {key: value for key, value in zip(pairs[::2], pairs[1::2], strict=True) if isinstance(key, str)}


DICT, SET, FROZENSET, PERSISTENT = map(Global, ["builtins.dict", "builtins.set", "builtins.frozenset", "persistent id"])


class _Limited:
    """Keeps a length in the pickle from being allocated before it is read."""

    def __init__(self, file: IO[bytes], most_bytes: int) -> None:
        self._file, self.left = file, most_bytes

    def read(self, count: int) -> bytes:
        if count > self.left:
            raise ValueError("the pickle is cut short, or over the limit on its size")
        self.left -= count
        return self._file.read(count)

    def readline(self) -> bytes:
        line = self._file.readline(min(self.left, 1 << 20))
        self.left -= len(line)
        return line


class Unpickler:
    def __init__(self, file: IO[bytes], most_bytes: int) -> None:
        self._file = _Limited(file, min(most_bytes, MAX_PICKLE_BYTES))
        self.globals: set[str] = set()
        self.protocol = 0
        self.persistent_ids: list[Any] = []

    def load(self) -> Any:
        """Describe the next pickle. Raises the usual built-in errors for a malformed one."""
        self._stack: list[Any] = []
        self._marks: list[int] = []
        memo: dict[int, Any] = {}
        stack = self._stack
        for count, (opcode, argument, _) in enumerate(pickletools.genops(self._file)):  # type: ignore[arg-type]
            name = opcode.name
            if name in _LITERALS:
                stack.append(argument)
            elif name.endswith("PUT") or name == "MEMOIZE":
                memo[len(memo) if argument is None else _slot(argument)] = stack[-1]
            elif name.endswith("GET"):
                stack.append(memo[argument])  # type: ignore[index]
            elif name in _MAKERS:
                stack.append(_MAKERS[name](self, argument))
            elif name == "PROTO":
                self.protocol = argument  # type: ignore[assignment]
            elif name in _CHANGERS:
                _CHANGERS[name](self)
            else:
                raise ValueError(f"the pickle operation {name} is not allowed")
            if count > MAX_OPERATIONS:
                raise OverLimit(f"has more than {MAX_OPERATIONS} operations")
        return stack.pop()

    def _pop(self, count: int) -> list[Any]:
        if len(self._stack) - count < (self._marks[-1] if self._marks else 0):
            raise ValueError("the pickle's stack is too short")
        return self._cut(len(self._stack) - count)

    def _to_mark(self) -> list[Any]:
        return self._cut(self._marks.pop())

    def _cut(self, start: int) -> list[Any]:
        taken = self._stack[start:]
        del self._stack[start:]
        return taken

    def _global(self, module: str, name: str) -> Global:
        module = _PYTHON_2_MODULES.get(module, module)
        for old, new in _MOVED_MODULES.items():
            module = new + module.removeprefix(old) if module.startswith(old) else module
        found = Global((module + "." + name)[:300])
        self.globals.add(found.name)
        return found

    def _persistent(self, identity: Any) -> Built:
        self.persistent_ids.append(identity)
        return Built(PERSISTENT, (identity,))

    def _append(self, items: list[Any]) -> None:
        target = self._stack[-1]
        (target if type(target) is list else target.items).extend(items)

    def _set_items(self, pairs: list[Any]) -> None:
        if len(pairs) % 2:
            raise ValueError("the pickle has a key without a value")
        self._stack[-1].pairs.extend(pairs)

    def _build(self) -> None:
        (state,) = self._pop(1)
        self._stack[-1].state = state

    def _pop_one(self) -> None:
        if self._marks and self._marks[-1] == len(self._stack):
            self._to_mark()
        else:
            self._pop(1)


def _slot(number: Any) -> int:
    if not 0 <= number < 1 << 32:  # larger ones could be chosen to collide
        raise ValueError("the pickle's memo is too large")
    return number


def _instance(callee: Any, *arguments: Any) -> Built:
    return Built(callee, arguments)


_LITERALS = frozenset(
    ["INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE", "BYTEARRAY8"]
    + [
        f"{short}BIN{kind}{wide}"
        for kind in ("UNICODE", "BYTES")
        for short, wide in (("SHORT_", ""), ("", ""), ("", "8"))
    ]
    + ["UNICODE"]
)
_MAKERS: dict[str, Callable[[Unpickler, Any], Any]] = {
    "NEWTRUE": lambda self, _: True,
    "NEWFALSE": lambda self, _: False,
    **dict.fromkeys(["STRING", "BINSTRING", "SHORT_BINSTRING"], lambda self, text: OldStr(text)),
    "EMPTY_LIST": lambda self, _: [],
    "EMPTY_TUPLE": lambda self, _: (),
    "EMPTY_DICT": lambda self, _: Built(DICT),
    "EMPTY_SET": lambda self, _: Built(SET),
    "LIST": lambda self, _: self._to_mark(),
    "TUPLE": lambda self, _: tuple(self._to_mark()),
    "TUPLE1": lambda self, _: tuple(self._pop(1)),
    "TUPLE2": lambda self, _: tuple(self._pop(2)),
    "TUPLE3": lambda self, _: tuple(self._pop(3)),
    "DICT": lambda self, _: Built(DICT, pairs=self._to_mark()),
    "FROZENSET": lambda self, _: Built(FROZENSET, items=self._to_mark()),
    "DUP": lambda self, _: self._stack[-1],
    "GLOBAL": lambda self, text: self._global(*text.split(" ", 1)),
    "STACK_GLOBAL": lambda self, _: self._global(*(str.__str__(text)[:300] for text in self._pop(2))),
    "REDUCE": lambda self, _: Built(*self._pop(2)),
    "NEWOBJ": lambda self, _: Built(*self._pop(2)),
    "NEWOBJ_EX": lambda self, _: Built(*self._pop(3)[:2]),
    "INST": lambda self, text: _instance(self._global(*text.split(" ", 1)), *self._to_mark()),
    "OBJ": lambda self, _: _instance(*self._to_mark()),
    "BINPERSID": lambda self, _: self._persistent(*self._pop(1)),
}
_CHANGERS: dict[str, Callable[[Unpickler], object]] = {
    **dict.fromkeys(["FRAME", "STOP"], lambda self: None),
    "MARK": lambda self: self._marks.append(len(self._stack)),
    "POP": Unpickler._pop_one,
    "POP_MARK": Unpickler._to_mark,
    "APPEND": lambda self: self._append(self._pop(1)),
    "APPENDS": lambda self: self._append(self._to_mark()),
    "ADDITEMS": lambda self: self._append(self._to_mark()),
    "SETITEM": lambda self: self._set_items(self._pop(2)),
    "SETITEMS": lambda self: self._set_items(self._to_mark()),
    "BUILD": Unpickler._build,
}
