"""`h5ckpt diff`."""

import json
import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import xxhash

from h5ckpt._cli.entries import Entry, entries_of, open_argument, value_text
from h5ckpt._cli.output import TROUBLE, complain, say, shows_progress
from h5ckpt._errors import listed
from h5ckpt._foreign.torch_files import is_zip, member_crcs
from h5ckpt._format.names import key_text
from h5ckpt._format.nodes import bare, rewritten, tagged_in
from h5ckpt._io.files import locate
from h5ckpt._load.opening import identified
from h5ckpt._runtime.progress import Advance, progress_bar
from h5ckpt._stores.base import Checkpoint, Piece, Store
from h5ckpt._stores.rank_values import EVERY_RANK

# Formats differ in which of these they keep, so they do not count as changes.
_PLAIN_CONTAINERS = ("dict", "ordered_dict", "default_dict", "counter", "list", "tuple", "per_rank")
_IGNORED_FIELDS = ("keys", "values", "items", "dataset", "same_as", "essential", "parameter", "requires_grad")


@dataclass
class _Leaf:
    entry: Entry
    store: Store
    keys: list[Any]  # the encoded keys that lead to it

    def text(self) -> str:
        if self.entry.dataset is None:
            return value_text(self.entry.node)[:80]
        record = self.store.records[self.entry.dataset]
        return f"{record.dtype} {list(record.shape)}"

    def form(self) -> str:
        """Everything about it but its children and its dataset."""
        node: Any = bare(self.entry.node)
        if isinstance(node, dict) and node["type"] == "ordered_dict" and "class" not in node:
            attributes = node.get("attributes", {}).get("keys")
            node = {**node, "attributes": None} if attributes in (None, ["_metadata"]) else node  # safetensors has none
        if isinstance(node, list) or (
            isinstance(node, dict) and node["type"] in _PLAIN_CONTAINERS and not node.get("attributes")
        ):
            return "mapping" if isinstance(node, dict) and "keys" in node else "sequence"
        if isinstance(node, dict):
            node = {name: field for name, field in node.items() if name not in _IGNORED_FIELDS}
        return json.dumps([self.entry.kind, rewritten(node, self._with_contents)], sort_keys=True)

    def _with_contents(self, node: Any) -> Any:
        if "dataset" not in node:
            return node
        record, digest = self.store.records[node["dataset"]], xxhash.xxh3_128()
        for start, stop in record.grid.cut(0, record.nbytes, self.store.job_bytes):
            self.store.read([Piece(node["dataset"], start, memoryview(raw := bytearray(stop - start)))])
            digest.update(raw)
        return {**node, "dataset": [record.dtype, record.shape, digest.hexdigest()], "same_as": None}


def _leaves(checkpoint: Checkpoint, dotted: bool) -> dict[str, _Leaf]:
    """Give the values, and the containers that are empty or more than plain."""
    found: dict[str, _Leaf] = {}

    def visit(entry: Entry, keys: list[Any]) -> None:
        leaf = _Leaf(entry, checkpoint.store, keys)
        if not entry.children or leaf.form() not in ("mapping", "sequence"):
            name = ".".join(map(key_text, keys)) if dotted and keys else entry.path or "the top level"
            found[name if name not in found else entry.path + " (nested)"] = leaf
        for key, child in zip(entry.keys, entry.children or (), strict=True):
            visit(child, [*keys, key])

    visit(entries_of(checkpoint), [])
    return found


def run(options: Namespace) -> int:
    checkpoints = [open_argument(file, options, viewer=EVERY_RANK) for file in (options.first, options.second)]
    unread_problems = []
    for checkpoint in checkpoints:
        unread = {node["class"] for node in tagged_in(checkpoint.spec.tree) if node.get("type") == "unsaved"}
        if unread and checkpoint.store.remedy_for_unread:
            problem = f"{checkpoint.name} holds objects of {listed(sorted(unread))}, which were not compared."
            unread_problems.append(f"{problem} If you trust it, pass --allow-pickle.")
    if any(checkpoint.spec.has_whole_objects for checkpoint in checkpoints) and not _are_equal_archives(options):
        unread_problems.append("Whole modules and optimizers were compared only by their state dicts.")
    # safetensors is flat, and `convert` joins keys with dots to get there.
    dotted = any(checkpoint.format == "safetensors" for checkpoint in checkpoints)
    old, new = (_leaves(checkpoint, dotted) for checkpoint in checkpoints)
    shared = [old[path].entry.dataset for path in old if path in new]
    total = sum(checkpoints[0].store.records[index].nbytes for index in shared if index is not None)
    with progress_bar(shows_progress(), "Comparing", total) as advance:
        lines = list(_differences(old, new, dotted, advance))
    for line in lines:
        say(line)
    for problem in () if lines else unread_problems:
        complain(problem)
    return 1 if lines else TROUBLE if unread_problems else 0


def _are_equal_archives(options: Namespace) -> bool:
    checksums = []
    for file in (options.first, options.second):
        with identified(locate(file, options.storage_options)) as (_, source, _), closing(source):
            checksums.append(member_crcs(source) if is_zip(source) else {})
    return checksums[0] == checksums[1] and any(checksums[0].values())


def _differences(old: dict[str, _Leaf], new: dict[str, _Leaf], dotted: bool, advance: Advance) -> Iterator[str]:
    for path, leaf in old.items():
        if path not in new:
            yield f"removed  {path}  {leaf.text()}"
        elif not dotted and json.dumps(leaf.keys) != json.dumps(new[path].keys):
            yield f"changed  {path}  keys {value_text(leaf.keys)} -> {value_text(new[path].keys)}"
        elif (change := _change(leaf, new[path], advance)) is not None:
            yield f"changed  {path}  {change}"
    yield from (f"added    {path}  {leaf.text()}" for path, leaf in new.items() if path not in old)


def _change(old: _Leaf, new: _Leaf, advance: Advance) -> str | None:
    before, after = old.entry.dataset, new.entry.dataset
    replaced = f"{old.text()} -> {new.text()}"
    if old.entry.kind != new.entry.kind:
        replaced += f" ({old.entry.kind} -> {new.entry.kind})"
    if old.form() != new.form() or (before is None) != (after is None):
        return replaced
    if before is None or after is None:
        return None
    ours, theirs = old.store.records[before], new.store.records[after]
    if ours.shape != theirs.shape:
        return replaced
    mark = old.store.fingerprint(before)
    if ours.dtype == theirs.dtype and mark is not None and mark == new.store.fingerprint(after):
        advance(ours.nbytes)
        return None
    from h5ckpt._cli.numbers import difference

    count, largest = difference((old.store, before), (new.store, after), advance)
    text = f"{count} of {math.prod(ours.shape)} values differ" + (
        "" if largest is None else f", by at most {largest:.6g}"
    )
    if ours.dtype != theirs.dtype:
        return f"{ours.dtype} -> {theirs.dtype}; {text}"
    return text if count else None
