"""Instances of classes, found and built without importing or running anything."""

import dataclasses
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from typing import Any, NamedTuple

from h5ckpt._tree import registry

# Finding and building the classes that a file names, without importing or running anything it chooses.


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
    """Return whether all the state of an instance is in its attributes."""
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
    """Return whether a field is a property or the like, which keeps its value under another name."""
    return hasattr(type(_member(cls, name)), "__set__") and _slot(cls, name) is None


def build_dataclass(cls: type, state: dict[str, Any]) -> Any | None:
    """Build an instance without `__init__`. Returns None if the class no longer fits the saved attributes."""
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


# Subclasses of dict and list, and OmegaConf's containers, which are saved as their items and their class.


_BASES = (OrderedDict, defaultdict, Counter, dict, list)
_OMEGACONF_CLASSES = {"omegaconf.dictconfig:DictConfig": dict, "omegaconf.listconfig:ListConfig": list}
_OMEGACONF_FLAGS = ("struct", "readonly")


class Parts(NamedTuple):
    items: Any  # as an instance of the standard base class
    attributes: dict[str, Any]
    mirrored: bool | list[str]  # the items that are attributes too; True if the object is its own `__dict__`
    flags: list[str]


def base_of(cls: type) -> type | None:
    """Return the standard container that a class extends, if its instances hold only items and attributes."""
    base = next((base for base in _BASES if issubclass(cls, base)), None)
    if base is None:
        return None
    own = [kind for kind in cls.__mro__ if kind not in base.__mro__]
    return base if all(kind.__flags__ & HEAP_TYPE and not vars(kind).get("__slots__") for kind in own) else None


def is_omegaconf(name: str) -> bool:
    return name in _OMEGACONF_CLASSES


def take_apart(value: Any, base: type) -> Parts:
    own = getattr(value, "__dict__", {})
    if base is list:
        return Parts(list.copy(value), dict(own), [], [])
    pairs = dict((OrderedDict if base is OrderedDict else dict).items(value))
    items: Any = defaultdict(value.default_factory, pairs) if base is defaultdict else base(pairs)
    if own is value:
        return Parts(items, {}, True, [])
    mirrored = [name for name in own if name in pairs and pairs[name] is own[name]]
    return Parts(items, {name: value for name, value in own.items() if name not in mirrored}, mirrored, [])


def put_together(cls: type, parts: Parts) -> Any | None:
    """Build an instance without running any method of its class. Returns None if the class is of another kind."""
    base: Any = type(parts.items)
    if base_of(cls) != base:
        return None
    value: Any = (list if base is list else dict if base is Counter else base).__new__(cls)  # type: ignore[call-overload]
    if base is list:
        list.extend(value, parts.items)
    else:
        for key, item in parts.items.items():
            base.__setitem__(value, key, item)
    if base is defaultdict:
        object.__setattr__(value, "default_factory", parts.items.default_factory)
    if parts.mirrored is True:
        object.__setattr__(value, "__dict__", value)
    elif parts.attributes or parts.mirrored:
        mirrors = {name: parts.items[name] for name in parts.mirrored or ()}
        object.__getattribute__(value, "__dict__").update({**mirrors, **parts.attributes})
    return value


def take_config_apart(config: Any) -> Parts:
    library = sys.modules["omegaconf"].OmegaConf
    items = library.to_container(config, resolve=False)
    if config._get_parent() is not None:  # its interpolations may lead to parts that are not being saved
        with suppress(Exception):
            items = library.to_container(config, resolve=True)
    return Parts(items, {}, [], [flag for flag in _OMEGACONF_FLAGS if config._get_flag(flag)])


def put_config_together(name: str, parts: Parts) -> Any | None:
    if "omegaconf" not in sys.modules or type(parts.items) is not _OMEGACONF_CLASSES[name]:
        return None
    library = sys.modules["omegaconf"].OmegaConf
    try:
        config = library.create(parts.items)
    except ValueError:  # it was made to take any object
        config = library.create(parts.items, flags={"allow_objects": True})
    for flag in _OMEGACONF_FLAGS:
        if flag in parts.flags:
            config._set_flag(flag, True)
    return config
