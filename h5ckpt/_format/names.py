"""HDF5 names for the keys of a tree."""

import functools
import re
from collections.abc import Sequence
from typing import Any

RESERVED_GROUP = ".h5ckpt"
STORAGES = f"{RESERVED_GROUP}/storages/"  # of records that only views and the pickle of an archive use
BARE_VALUE = "value"
MAX_NAME_BYTES = 255

_MAX_REMEMBERED_KEYS = 2048
_UNSAFE = re.compile("[%/\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_RESERVED = frozenset(["", ".", "..", RESERVED_GROUP])


def _percent_encode(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogatepass"))


def key_text(key: Any) -> str:
    """Spell an encoded key. The text depends on the key alone, never on addresses or hash order."""
    if not isinstance(key, dict):
        return str(key)
    if key["type"] == "tuple":
        return "(" + ", ".join(map(key_text, key["items"])) + ")"
    if key["type"] == "enum" and key["name"] is not None:
        return str(key["name"])
    return str(key["type"])


def _are_names_already(keys: Sequence[Any]) -> bool:
    return (
        max(map(len, keys)) <= MAX_NAME_BYTES // 4
        and _RESERVED.isdisjoint(keys)
        and len(set(keys)) == len(keys)
        and not _UNSAFE.search("".join(keys))
    )


def names_for(keys: Sequence[Any]) -> list[str]:
    """Give each encoded key of one container a distinct, legal name."""
    kinds = set(map(type, keys))
    if kinds <= {str, int} and len(keys) <= _MAX_REMEMBERED_KEYS:
        return list(_remembered_names(tuple(keys)))
    return list(keys) if kinds == {str} and _are_names_already(keys) else _escaped(keys)


@functools.lru_cache(maxsize=64)
def _remembered_names(keys: tuple[str | int, ...]) -> list[str]:
    """An optimizer has the same few keys for every parameter, and a run the same ones at every save."""
    return _escaped(keys)


def _escaped(keys: Sequence[Any]) -> list[str]:
    names: dict[str, None] = {}
    last_suffix: dict[str, int] = {}
    for key in keys:
        name = key if type(key) is str else key_text(key)
        if _UNSAFE.search(name):
            name = _UNSAFE.sub(_percent_encode, name)
        too_long = len(name) > MAX_NAME_BYTES // 4 and len(name.encode()) > MAX_NAME_BYTES
        if too_long or name in names or name in _RESERVED:
            stem = name.encode()[: MAX_NAME_BYTES - 15].decode(errors="ignore")
            while True:
                last_suffix[stem] = last_suffix.get(stem, 0) + 1
                name = f"{stem}~{last_suffix[stem]}"
                if name not in names:
                    break
        names[name] = None
    return list(names)


def extra_path(number: int) -> str:
    """Name a dataset whose value has no path in the tree."""
    return f"{RESERVED_GROUP}/extra/{number}"


def storage_path(number: int, first_user: str) -> str:
    return f"{STORAGES}{number}-{first_user.replace('/', '.')[-MAX_NAME_BYTES // 5 :]}".removesuffix("-")


def join(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent else name


def is_under(path: str, branch: str) -> bool:
    return not branch or path == branch or path.startswith(branch + "/")
