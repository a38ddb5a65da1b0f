"""What loads in place of a value that cannot be built. Saving it again writes what was loaded, class and all."""

import copy
import functools
import json
import types
from collections import Counter, OrderedDict, defaultdict
from typing import Any, NamedTuple, NoReturn

from h5ckpt._errors import UnsupportedTypeError, in_callers_words
from h5ckpt._format.nodes import Tagged

SAVED_AS = "_h5ckpt_saved_as"  # the attribute that marks a plain tensor as a stand-in
NEVER_SAVED = "It could not be saved, so build it again in your program."
_CONTENTS = "keys", "values", "items", "dataset", "same_as", "attributes", "context"
_EXTENSIBLE = dict, OrderedDict, defaultdict, Counter, list, tuple, types.SimpleNamespace, int, float, str, bytes


class Pickled(NamedTuple):
    """A pickle whose tensors keep their bytes outside it. Each persistent id is a position in `storages`."""

    data: bytes
    storages: list[tuple[Any, str | None]]  # each as a flat tensor, with the name of its dtype if it is typed


class Placeholder:
    """For a value that was not unpickled, or could not be saved. It raises on any use."""

    __slots__ = ("_class_name", "_explanation", "_is_unread", "_pickled")

    def __init__(
        self, explanation: str, class_name: str, pickled: Pickled | bytes | None, is_unread: bool = False
    ) -> None:
        """`is_unread` means that its file has the value, and this does not. Released files give `pickled` as bytes."""
        self._explanation, self._class_name = in_callers_words(explanation), class_name
        self._pickled = Pickled(pickled, []) if isinstance(pickled, bytes) else pickled
        self._is_unread = is_unread

    def __repr__(self) -> str:
        return f"<h5ckpt placeholder for {self._class_name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Placeholder, (self._explanation, self._class_name, self._pickled, self._is_unread)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # protocols that copy, pickle and debuggers probe for
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedTypeError(self._explanation)

    __hash__ = object.__hash__


_REFUSED = (
    "call bool len iter contains getitem setitem int float index array fspath eq ne lt le gt ge neg abs str format"
)
_REFUSED_BOTH_WAYS = "add sub mul truediv floordiv mod pow matmul and or xor"
for _name in (*_REFUSED.split(), *(side + name for name in _REFUSED_BOTH_WAYS.split() for side in ("", "r"))):
    setattr(Placeholder, f"__{_name}__", Placeholder._refuse)


class StandIn:
    """Mixed into a plain type, such as dict, for a value whose own class was not available."""

    __slots__ = ()
    _saved_as: Tagged  # its node, without what the value itself holds
    _saved_beside: dict[str, Any]  # the node's decoded `attributes` and `context`

    def _plain(self) -> Any:
        return _converted(self, type(self).__bases__[1])

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Other picklers get the plain value."""
        return copy.copy, (self._plain(),)

    def __copy__(self) -> Any:
        return _converted(self, type(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _converted(copy.deepcopy(self._plain(), memo), type(self))

    def __repr__(self) -> str:
        return repr(self._plain())


def _converted(value: Any, kind: Any) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(kind, value)
    if isinstance(value, int | float | str | bytes):
        return kind(type(value).__bases__[-1].__getnewargs__(value)[0] if isinstance(value, StandIn) else value)  # type: ignore[attr-defined]
    if isinstance(value, types.SimpleNamespace):
        converted = kind()
    else:
        converted = kind(value.default_factory, value) if isinstance(value, defaultdict) else kind(value)
    if hasattr(value, "__dict__") and hasattr(converted, "__dict__"):
        vars(converted).update(vars(value))
    return converted


def header_of(node: Tagged) -> Tagged:
    left_out = (*_CONTENTS, "value") if node["type"] == "registered" else _CONTENTS
    return {name: field for name, field in node.items() if name not in left_out}  # type: ignore[return-value]


def standing_in(value: Any, saved_as: Tagged, beside: dict[str, Any]) -> Any:
    """Return a plain value as one that remembers its node. None, True and False cannot."""
    base: Any = type(value)
    if hasattr(value, "__torch_function__"):
        vars(value).setdefault(SAVED_AS, saved_as)
    elif base in _EXTENSIBLE or (issubclass(base, tuple) and not issubclass(base, StandIn)):
        text = json.dumps(saved_as)
        return _converted(value, _class_for(base, text, beside) if beside else _shared_class_for(base, text))
    return value


def _class_for(base: type, saved_as: str, beside: dict[str, Any]) -> type:
    members = {"__slots__": (), "_saved_as": json.loads(saved_as), "_saved_beside": beside}
    return type(base.__name__, (StandIn, base), members)


@functools.lru_cache(maxsize=256)
def _shared_class_for(base: Any, saved_as: str) -> type:
    return _class_for(base, saved_as, {})
