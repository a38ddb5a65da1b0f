"""Finding and building the classes that a file names, without importing or running anything it chooses."""

import dataclasses
import sys
import types
from collections import Counter, OrderedDict, deque
from typing import Any

from h5ckpt._tree import registry

HEAP_TYPE = 1 << 9  # set on classes written in Python

FACTORIES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (list, dict, set, frozenset, tuple, int, float, complex, bool, str, bytes, OrderedDict, Counter, deque)
}


def class_name(cls: type) -> str:
    # A spawned worker knows the main script under another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def find_class(name: str) -> type | None:
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        # `getattr`, and even `vars`, can make a lazy module import.
        if issubclass(type(found), types.ModuleType):
            found = object.__getattribute__(found, "__dict__").get(part)
        elif issubclass(type(found), type):
            found = vars(found).get(part)
        else:
            return None
    return found if issubclass(type(found), type) else None


def is_stateful(value: Any) -> bool:
    if isinstance(value, type):
        return False
    try:
        return callable(value.state_dict) and callable(value.load_state_dict)
    except Exception:  # dict subclasses with attribute access raise KeyError
        return False


def has_slots(cls: type) -> bool:
    return any(vars(kind).get("__slots__") for kind in cls.__mro__)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple)


def is_plain_dataclass(cls: type) -> bool:
    """Tell whether all the state of an instance is in its attributes."""
    return dataclasses.is_dataclass(cls) and all(base.__flags__ & HEAP_TYPE for base in cls.__mro__[:-1])


def dataclass_state(instance: Any) -> dict[str, Any]:
    present = (field.name for field in dataclasses.fields(instance) if hasattr(instance, field.name))
    own = getattr(instance, "__dict__", {})
    # Raw values where there are any: a field may be a descriptor that converts on the way out.
    slots = {name: getattr(instance, name) for name in present if _slot(type(instance), name) is not None}
    return {**slots, **own}


def _member(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def _slot(cls: type, name: str) -> Any:
    member = _member(cls, name)
    return member if isinstance(member, types.MemberDescriptorType) else None


def _is_managed(cls: type, name: str) -> bool:
    """Tell whether a field is a property or the like, which keeps its value under another name."""
    return hasattr(type(_member(cls, name)), "__set__") and _slot(cls, name) is None


def build_dataclass(cls: type, state: dict[str, Any]) -> Any | None:
    """Build an instance without `__init__`. Gives None if the class no longer fits the saved attributes."""
    instance: Any = object.__new__(cls)
    state = dict(state)
    for field in dataclasses.fields(cls):
        if field.name in state or not field.init or _is_managed(cls, field.name):
            continue
        if field.default is not dataclasses.MISSING:
            state[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            state[field.name] = field.default_factory()
        else:
            return None
    for name, value in state.items():
        if (slot := _slot(cls, name)) is not None:
            slot.__set__(instance, value)
        elif hasattr(instance, "__dict__"):
            vars(instance)[name] = value
        else:
            return None
    return instance


def factory_name(factory: Any) -> str | None:
    """Name a `defaultdict` factory, if it is one that loading may call."""
    if not isinstance(factory, type):
        return None
    if factory in FACTORIES.values():
        return factory.__name__
    return f"registered:{registry.by_class[factory].name}" if factory in registry.by_class else None


def find_factory(name: str) -> Any | None:
    if name.startswith("registered:"):
        known = registry.by_name.get(name.removeprefix("registered:"))
        return known.cls if known else None
    return FACTORIES.get(name)
