"""Types that the running program has taught h5ckpt to save."""

import datetime
import io
import random
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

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
