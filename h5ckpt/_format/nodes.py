"""Finding one's way in the spec's tree without decoding it."""

from collections.abc import Callable
from typing import Any

from h5ckpt._errors import CheckpointError, listed
from h5ckpt._format.names import join, names_for


def bare(node: Any) -> Any:
    """Look through registered types, whose encoded value takes their path."""
    while isinstance(node, dict) and node["type"] == "registered":
        node = node["value"]
    return node


def children(node: Any) -> list[tuple[str, Any]] | None:
    """Give the named children of a container, or None for a leaf."""
    node = bare(node)
    if isinstance(node, dict):
        if "keys" in node:
            return list(zip(names_for(node["keys"]), node["values"], strict=True))
        node = node.get("items")
    return [(str(place), item) for place, item in enumerate(node)] if isinstance(node, list) else None


def select(tree: Any, key: str, file: str) -> Any:
    """Give the node at a tensor path."""
    node, reached = tree, ""
    for name in filter(None, key.split("/")):
        below = dict(children(node) or ())
        if name not in below:
            place = repr(reached) if reached else "The top level"
            raise CheckpointError(f"{file} has no key {key!r}. {place} holds {listed(list(below)) or 'no keys'}.")
        node, reached = below[name], join(reached, name)
    return node


def rewritten(node: Any, rewrite: Callable[[dict[str, Any]], Any]) -> Any:
    """Copy a tree, passing each JSON object in it through `rewrite`, innermost first."""
    if isinstance(node, list):
        return [rewritten(item, rewrite) for item in node]
    if isinstance(node, dict):
        return rewrite({name: rewritten(value, rewrite) for name, value in node.items()})
    return node


def renumbered(node: Any, new_number: Callable[[int], int]) -> Any:
    """Copy a tree for a file whose datasets are numbered otherwise. `new_number` is called once for each."""
    numbers: dict[int, int] = {}

    def renumber(entry: dict[str, Any]) -> Any:
        if "dataset" in entry:
            old = entry["dataset"]
            entry["dataset"] = new_number(old)
            # The first name of an object may have been left behind.
            first = numbers.setdefault(entry.pop("same_as", old), entry["dataset"])
            if first != entry["dataset"]:
                entry["same_as"] = first
        return entry

    return rewritten(node, renumber)
