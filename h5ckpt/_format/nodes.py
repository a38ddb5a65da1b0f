"""Finding one's way in the spec's tree without decoding it."""

from typing import Any

from h5ckpt._errors import CheckpointError, listed
from h5ckpt._format.names import join, names_for


def children(node: Any) -> list[tuple[str, Any]] | None:
    """Give the named children of a container, or None for a leaf."""
    while isinstance(node, dict) and node["type"] == "registered":
        node = node["value"]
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
