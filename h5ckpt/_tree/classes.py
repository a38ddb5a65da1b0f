"""The classes that a file may name: those that are found without importing anything, and the registered ones."""

import dataclasses
import datetime
import io
import random
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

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
    if module.startswith("h5ckpt._"):  # one of our own, which may have moved since
        with suppress(AttributeError, ImportError):
            return own if issubclass(type(own := getattr(found, qualified)), type) else None
        return None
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
    return f"registered:{by_class[factory].name}" if factory in by_class else None


def find_factory(name: str) -> Any | None:
    if name.startswith("registered:"):
        known = by_name.get(name.removeprefix("registered:"))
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


# Types that the running program has taught h5ckpt to save.


Value = TypeVar("Value")


class Registration(NamedTuple):
    cls: type
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


_TORCH_TENSORS = ("torch.Tensor", "torch.nn.parameter.Parameter")

by_class: dict[type, Registration] = {}
by_name: dict[str, Registration] = {}


def register_type(cls: type[Value], name: str, encode: Callable[[Value], Any], decode: Callable[[Any], Value]) -> None:
    """Save instances of exactly `cls` as `encode(instance)`, and load them as `decode(that value)`.

    `name` goes into the file, so it must stay the same when the class moves. `encode` may return anything that
    can be saved, tensors included. Registering a class again replaces its functions.
    """
    if not (isinstance(cls, type) and isinstance(name, str) and name and callable(encode) and callable(decode)):
        raise TypeError("register_type takes a class, a non-empty name, an encode function and a decode function")
    if cls.__module__ == "builtins" or f"{cls.__module__}.{cls.__qualname__}" in _TORCH_TENSORS:
        raise ValueError(f"{cls.__qualname__} is saved by h5ckpt itself. Register a subclass instead.")
    known = by_name.get(name)
    # Running a notebook cell again makes a new class with the old name.
    if known and (known.cls.__module__, known.cls.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(f"The name {name!r} is taken by {known.cls!r}. Choose another for {cls!r}.")
    by_class[cls] = by_name[name] = Registration(cls, name, encode, decode)


class Unencodable(Exception):
    """Raised by a built-in encoder for an instance that it cannot represent exactly."""


_BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
}


def _known_numpy_state(state: Any) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise Unencodable
    return state


def _generator_state(generator: np.random.Generator) -> Any:
    """The seed sequence decides what `spawn` gives."""
    state, seeds = _known_numpy_state(generator.bit_generator.state), getattr(generator.bit_generator, "seed_seq", None)
    if seeds is not None and type(seeds) is not np.random.SeedSequence:
        raise Unencodable
    return state if seeds is None else {**state, "seed_sequence": seeds.state}


def _generator(state: Any) -> np.random.Generator:
    seeds = np.random.SeedSequence(**state["seed_sequence"]) if "seed_sequence" in state else None
    bit_generator = _BIT_GENERATORS[state["bit_generator"]](seeds)
    bit_generator.state = state
    return np.random.Generator(bit_generator)


def _random_state(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState(_BIT_GENERATORS[state["bit_generator"]]())
    generator.set_state(state)
    return generator


def _python_generator(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _iso_text(moment: datetime.datetime) -> str:
    if moment.fold or not (moment.tzinfo is None or moment.tzinfo is datetime.timezone.utc):
        raise Unencodable
    return moment.isoformat()


def _buffer_parts(buffer: io.BytesIO) -> tuple[bytes, int]:
    if buffer.closed or vars(buffer):
        raise Unencodable
    return buffer.getvalue(), buffer.tell()


def _buffer(parts: tuple[bytes, int]) -> io.BytesIO:
    buffer = io.BytesIO(parts[0])
    buffer.seek(parts[1])
    return buffer


register_type(io.BytesIO, "io.BytesIO", _buffer_parts, _buffer)
register_type(random.Random, "random.Random", random.Random.getstate, _python_generator)
register_type(
    np.random.RandomState, "numpy.RandomState", lambda g: _known_numpy_state(g.get_state(legacy=False)), _random_state
)
register_type(np.random.Generator, "numpy.Generator", _generator_state, _generator)
register_type(datetime.datetime, "datetime.datetime", _iso_text, datetime.datetime.fromisoformat)
register_type(datetime.date, "datetime.date", datetime.date.isoformat, datetime.date.fromisoformat)
register_type(
    datetime.timedelta,
    "datetime.timedelta",
    lambda span: (span.days, span.seconds, span.microseconds),
    lambda parts: datetime.timedelta(*parts),
)
