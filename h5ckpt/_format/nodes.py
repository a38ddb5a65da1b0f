"""Nodes: the spec's tree, and finding one's way in it without decoding it."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypedDict, cast

from h5ckpt._errors import CheckpointError, listed

# HDF5 names for the keys of a tree.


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
    """Return a distinct, legal name for each encoded key of one container."""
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


def with_ancestors(path: str) -> set[str]:
    return {"", *itertools.accumulate(path.split("/"), join)}


Node: TypeAlias = "bool | int | float | str | list[Node] | Tagged | None"
# A node that is a JSON object. spec/format.md says which members each type has.
Tagged = TypedDict(
    "Tagged",
    {
        "type": str,
        "class": str,
        "keys": list[Node],
        "values": list[Node],
        "items": list[Node],
        "attributes": "Tagged",
        "mirrored": bool | list[str],
        "flags": list[str],
        "dataset": int,
        "same_as": int,
        "data": str,
        "parameter": bool,
        "requires_grad": bool,
        "name": Any,
        "value": Node,
        "context": Node,
        "maxlen": int | None,
        "factory": "str | Tagged | None",
        "storages": list[Node],
        "parameters": list[str | None],
        "hex": str,
        "bits": str,
        "real": Node,
        "imag": Node,
        "bounds": list[Node],
        "flavour": str,
        "text": Node,
        "sizes": list[Node],
        "descr": Any,
        "dtype": str,
        "layout": str,
        "coalesced": bool,
        "shape": list[int],
        "strides": list[int],
        "rank": int,
        "path": str,
        "per_rank": bool,
        "cycle": bool,
        "of_rank": list[int | None],
        "essential": bool,
        "joined": bool,
        "held_by": list[list[Any]],
        "foreign": list[Node],  # only in memory: the keys, or places in a list, that only other ranks have saved
    },
    total=False,
)
# A tensor path, or None for a place that has no name in the tree: inside a key, an attribute or a context.
Path = str | None

TENSOR_TYPES = frozenset(["tensor", "meta", "sparse", "quantized", "wrapper"])
UNNAMED_MEMBERS = "context", "attributes", "storages", "factory"  # these hold nodes that have no path
_NESTING = frozenset([dict, list])
DICT_TYPES = frozenset(["dict", "ordered_dict", "default_dict", "counter"])


def dict_node(members: dict[Any, Node]) -> Tagged:
    return {"type": "dict", "keys": list(members), "values": list(members.values())}


def type_of(node: Node) -> str | None:
    """Return None for a JSON scalar."""
    return node.get("type") if isinstance(node, dict) else "list" if isinstance(node, list) else None


def bare(node: Node) -> Node:
    """Look through registered types, whose encoded value takes their path."""
    while isinstance(node, dict) and node["type"] == "registered":
        node = node["value"]
    return node


def children(node: Node) -> list[tuple[str, Node]] | None:
    """Return the named children of a container, or None for a leaf."""
    node = bare(node)
    if isinstance(node, dict):
        if "keys" in node:
            return list(zip(names_for(node["keys"]), node["values"], strict=True))
        node = node.get("items")
    return [(str(place), item) for place, item in enumerate(node)] if isinstance(node, list) else None


def select(tree: Node, key: str, file: str) -> Node:
    """Return the node at a tensor path."""
    node, reached = tree, ""
    for name in filter(None, key.split("/")):
        below = dict(children(node) or ())
        if name not in below:
            place = repr(reached) if reached else "The top level"
            raise CheckpointError(f"{file} has no key {key!r}. {place} holds {listed(list(below)) or 'no keys'}.")
        node, reached = below[name], join(reached, name)
    return node


def tagged_in(node: Node) -> list[Tagged]:
    """Return every JSON object in a tree, in no set order."""
    tagged: list[Any] = []
    unseen: list[Any] = [node]
    for found in unseen:
        if type(found) is dict:
            tagged += (found,)
            unseen += found.values()
        elif type(found) is list and not _NESTING.isdisjoint(map(type, found)):
            unseen += found
    return tagged


def has_cycle(node: Node) -> bool:
    return any("cycle" in found for found in tagged_in(node))


def datasets_in(node: Node) -> list[int]:
    return [found["dataset"] for found in tagged_in(node) if "dataset" in found]


def rewritten(node: Node, rewrite: Callable[[Tagged], Node]) -> Node:
    """Copy a tree, passing each JSON object in it through `rewrite`, innermost first."""
    if isinstance(node, list):
        return [rewritten(item, rewrite) for item in node]
    if isinstance(node, dict):
        return rewrite(cast(Tagged, {name: rewritten(cast(Node, value), rewrite) for name, value in node.items()}))
    return node


def relocated(
    tree: Node,
    add: Callable[[int, Path], int],
    root: Path = "",
    visit: Callable[[Tagged, Path], Node] = lambda node, path: node,
) -> Node:
    """Copy a tree for another file. `add` takes each dataset's old number and new path, and gives its new number."""
    first_numbers: dict[int, int] = {}

    def named(nodes: list[Node], keys: list[Node] | None, path: Path) -> list[Node]:
        if {dict, list}.isdisjoint(map(type, nodes)):
            return nodes
        names = map(str, range(len(nodes))) if keys is None else names_for(keys)
        pairs = zip(nodes, names, strict=True)
        return [move(node, None if path is None else join(path, name)) for node, name in pairs]

    def move(node: Node, path: Path) -> Node:
        if not isinstance(node, dict):
            return named(node, None, path) if isinstance(node, list) else node
        moved = node.copy()
        if "dataset" in node:
            moved["dataset"] = add(node["dataset"], path)
            # The first name of an object may have been left behind.
            first = first_numbers.setdefault(moved.pop("same_as", node["dataset"]), moved["dataset"])
            if first != moved["dataset"]:
                moved["same_as"] = first
        if "keys" in node:
            moved["keys"] = named(node["keys"], None, None)
            moved["values"] = named(node["values"], node["keys"], path)
        if node.get("type") == "variants":  # other programs see the first in the place of all
            moved["items"] = [move(item, None if number else path) for number, item in enumerate(node["items"])]
        elif "items" in node:
            moved["items"] = named(node["items"], None, None if node["type"] in ("set", "frozenset") else path)
        if "value" in node:
            moved["value"] = move(node["value"], path if node["type"] == "registered" else None)
        for name in UNNAMED_MEMBERS:
            if name in node:
                moved[name] = move(node[name], None)  # type: ignore[literal-required]
        return visit(moved, path)

    return move(tree, root)
