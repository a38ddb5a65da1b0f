"""A checkpoint as the commands see it: named entries, found without decoding."""

import fnmatch
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5ckpt._errors import CheckpointError, listed, malformed
from h5ckpt._format.nodes import BARE_VALUE, bare, children, join
from h5ckpt._format.spec import MAX_DEPTH, too_deep
from h5ckpt._load.opening import open_checkpoint
from h5ckpt._read.sharded import ONE_PROCESS, Viewer
from h5ckpt._storage import locate
from h5ckpt._storage.records import Checkpoint
from h5ckpt._tree.scalars import DECODERS, decode_inner, from_base64


def open_argument(file: str, options: Namespace, *, tolerant: bool = False, viewer: Viewer = ONE_PROCESS) -> Checkpoint:
    location = locate(file, options.storage_options)
    return open_checkpoint(location, allow_pickle=options.allow_pickle, tolerant=tolerant, viewer=viewer)


@dataclass
class Entry:
    path: str
    node: Any
    children: "list[Entry] | None"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def kind(self) -> str:
        node = self.node
        if isinstance(node, dict):
            return str(node.get("class") or (node["name"] if node["type"] == "registered" else node["type"]))
        return "list" if isinstance(node, list) else type(node).__name__

    @property
    def dataset(self) -> int | None:
        node = bare(self.node)
        return node.get("dataset") if isinstance(node, dict) else None

    @property
    def keys(self) -> Sequence[Any]:
        """The encoded keys, or the positions, of the children."""
        node = bare(self.node)
        return node["keys"] if isinstance(node, dict) and "keys" in node else range(len(self.children or ()))

    def walk(self) -> Iterator["Entry"]:
        yield self
        for child in self.children or ():
            yield from child.walk()


def entries_of(checkpoint: Checkpoint) -> Entry:
    def build(node: Any, path: str, depth: int) -> Entry:
        if depth > MAX_DEPTH:
            raise too_deep(checkpoint.name)
        below = children(node)
        if below is None:
            entry = Entry(path or BARE_VALUE, node, None)
            if entry.dataset is not None and not 0 <= entry.dataset < len(checkpoint.store.records):
                raise ValueError(f"{path!r} refers to no dataset")
            return entry
        return Entry(path, node, [build(child, join(path, name), depth + 1) for name, child in below])

    with malformed(checkpoint.name, "the tree"):
        return build(checkpoint.spec.tree, "", 0)


def selected(whole: Entry, globs: Sequence[str], file: str) -> Entry:
    """Keep the entries that match, everything below them, and the branches that lead to them."""
    for glob in globs:
        if _matching(whole, [glob]) is None:
            top = listed([entry.path for entry in whole.children or [whole]])
            raise CheckpointError(f"{file}: nothing matches {glob!r}. The top level holds {top}.")
    return _matching(whole, globs) or whole


def _matching(entry: Entry, globs: Sequence[str]) -> Entry | None:
    if entry.path and any(entry.path == glob or fnmatch.fnmatchcase(entry.path, glob.strip("/")) for glob in globs):
        return entry
    kept = [found for child in entry.children or () if (found := _matching(child, globs)) is not None]
    return Entry(entry.path, entry.node, kept) if kept else None


def value_text(node: Any) -> str:
    """Spell a value roughly as Python would."""
    node = bare(node)
    if isinstance(node, list):
        return f"[{', '.join(map(value_text, node))}]"
    if not isinstance(node, dict):
        return repr(node)
    kind = node["type"]
    if "keys" in node:
        pairs = zip(node["keys"], node["values"], strict=True)
        return "{" + ", ".join(f"{value_text(key)}: {value_text(value)}" for key, value in pairs) + "}"
    if "items" in node:
        inner = ", ".join(map(value_text, node["items"]))
        return f"({inner})" if kind == "tuple" else f"{kind}({inner})"
    if "dataset" in node or kind not in _SPELLINGS:
        return f"<{kind}{': ' + str(node['class']) if 'class' in node else ''}>"
    return str(_SPELLINGS[kind](node))


def json_value(node: Any) -> Any:
    node = bare(node)
    if isinstance(node, dict) and "keys" in node:
        keys = (key if isinstance(key, str) else value_text(key) for key in node["keys"])
        return dict(zip(keys, map(json_value, node["values"]), strict=True))
    if isinstance(node, list) or (isinstance(node, dict) and "items" in node):
        return [json_value(item) for item in (node if isinstance(node, list) else node["items"])]
    return value_text(node) if isinstance(node, dict) else node


def _numpy_scalar_text(node: Any) -> str:
    is_plain = isinstance(node["descr"], str) and node["data"] and not np.dtype(node["descr"]).hasobject
    return str(DECODERS["numpy_scalar"](node)) if is_plain else "<numpy scalar>"


_SPELLINGS = {
    "int": lambda node: decode_inner(node) if len(node["hex"]) < 1000 else f"0x{node['hex']}",
    "float": decode_inner,
    "complex": lambda node: f"complex({value_text(node['real'])}, {value_text(node['imag'])})",
    "str": lambda node: repr(decode_inner(node)),
    "bytes": lambda node: from_base64(node["data"]),
    "bytearray": lambda node: bytearray(from_base64(node["data"])),
    "range": lambda node: f"range({', '.join(map(value_text, node['bounds']))})",
    "path": lambda node: f"Path({value_text(node['text'])})",
    "torch": lambda node: f"torch.{node['name']}",
    "device": lambda node: f"device({node['name']!r})",
    "size": lambda node: f"Size({value_text(node['sizes'])})",
    "meta": lambda node: f"<meta {node['dtype']} {node['shape']}>",
    "enum": lambda node: f"{node['class'].rpartition(':')[2]}.{node['name'] or value_text(node['value'])}",
    "numpy_dtype": lambda node: f"dtype({node['descr']!r})",
    "numpy_scalar": _numpy_scalar_text,
}
