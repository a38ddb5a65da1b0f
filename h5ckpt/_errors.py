"""Exceptions, warnings and the logger."""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar

logger = logging.getLogger("h5ckpt")

_OWN_FRAMES = (os.path.dirname(__file__) + os.sep, contextlib.__file__)
# torch and Python raise `RuntimeError` for these.
_NO_MEMORY = re.compile(r"\[enforce fail at alloc_cpu|\w+ out of memory|std::bad_alloc|can't start new thread")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_warned: set[str] = set()
_rewording: ContextVar[Mapping[str, str]] = ContextVar("h5ckpt rewording")


class CheckpointError(RuntimeError):
    """A checkpoint cannot be saved or loaded. Failures of the operating system stay `OSError`."""


class CorruptCheckpointError(CheckpointError):
    """The file is damaged, cut short, or was changed after it was saved."""

    lines: list[str]  # of a report, in which a file's name may itself hold a line break

    @classmethod
    def listing(cls, lines: list[str]) -> "CorruptCheckpointError":
        error = cls("\n".join(lines))
        error.lines = lines
        return error


class UnsupportedTypeError(CheckpointError):
    """A value cannot be saved, or was saved in a form that cannot be used."""


class NewerFormatError(CheckpointError):
    """The file is sound, but needs a later release."""


class SaveAborted(CheckpointError):
    """The save was dropped on request."""

    @classmethod
    def of(cls, file: str) -> "SaveAborted":
        return cls(f"{file} was not saved: the save was aborted. An earlier file there is unchanged.")


class MemoryWarning(UserWarning):
    """An operation needs more memory, or slower memory, than expected."""


class PickleWarning(UserWarning):
    """A value was pickled, left out, or loaded as a placeholder."""


def in_callers_words(message: str) -> str:
    for ours, theirs in _rewording.get({}).items():
        message = message.replace(ours, theirs)
    return message


@contextlib.contextmanager
def reworded(keywords: Mapping[str, str]) -> Iterator[None]:
    """Have messages name the keywords of a framework that calls us, in place of our own."""
    token = _rewording.set(keywords)
    try:
        yield
    except CheckpointError as error:
        error.args = tuple(in_callers_words(part) if isinstance(part, str) else part for part in error.args)
        raise
    finally:
        _rewording.reset(token)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the nearest line outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_FRAMES):
        frame, level = frame.f_back, level + 1
    warnings.warn(in_callers_words(message), category, stacklevel=level)


def warn_once(file: str, problem: str, category: type[Warning] = UserWarning) -> None:
    """Warn about a file, but not again about the later steps of its run.

    Python would show each one, as their names differ. A filter that asks for every warning still gets them.
    """
    message, topic = f"{file}: {problem}", re.sub(r"0x[0-9a-f]+|\d+", "#", file) + re.sub(r"0x[0-9a-f]+", "", problem)
    actions = (
        action
        for action, text, kind, *_ in warnings.filters
        if issubclass(category, kind) and (text is None or re.match(text, message))
    )
    action = next(actions, "default")
    if action in ("default", "module", "once"):
        if topic in _warned:
            return
        _warned.add(topic)
    warn(message, category)


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> None:
    """Accept None or a whole number in range."""
    if value is not None and (type(value) is not int or value < least or (most is not None and value > most)):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be None or an int {bounds}, not {value!r}")


def escaped(text: str) -> str:
    """Keep a file's name or keys from moving the cursor or faking a line."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def listed(names: Sequence[str], most: int = 12) -> str:
    """Quote names for a message, counting those past `most`."""
    shown = ", ".join(repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def is_system_error(error: BaseException) -> bool:
    """Return whether the system has failed. Parsers raise `OSError` for bad content too."""
    if isinstance(error, RuntimeError) and _NO_MEMORY.match(str(error)):
        return True
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno is not None)


@contextlib.contextmanager
def malformed(file: str, part: str) -> Iterator[None]:
    """Turn whatever a parser raises on bad content into `CorruptCheckpointError`."""
    try:
        yield
    except (CheckpointError, Warning):
        raise
    except Exception as error:
        if is_system_error(error):
            raise
        raise CorruptCheckpointError(
            f"{file}: {part} is malformed ({type(error).__name__}: {str(error)[:300]}). Use another copy of the file."
        ) from error
