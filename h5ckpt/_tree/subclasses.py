"""Subclasses of dict and list, and OmegaConf's containers, which are saved as their items and their class."""

import sys
from collections import Counter, OrderedDict, defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from h5ckpt._tree.classes import HEAP_TYPE

_BASES = (OrderedDict, defaultdict, Counter, dict, list)
_OMEGACONF_CLASSES = {"omegaconf.dictconfig:DictConfig": dict, "omegaconf.listconfig:ListConfig": list}
_OMEGACONF_FLAGS = ("struct", "readonly")


class Parts(NamedTuple):
    items: Any  # as an instance of the standard base class
    attributes: dict[str, Any]
    mirrored: bool | list[str]  # the items that are attributes too; True if the object is its own `__dict__`
    flags: list[str]


def base_of(cls: type) -> type | None:
    """Give the standard container that a class extends, if its instances hold only items and attributes."""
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
    """Build an instance without running any method of its class. Gives None if the class is of another kind."""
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
