"""`h5ckpt diff`."""

import fnmatch
import json
import math
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import xxhash

from h5ckpt._cli import TROUBLE, complain, say, shows_progress
from h5ckpt._cli.entries import Entry, entries_of, value_text
from h5ckpt._cli.runs import folder_of_run
from h5ckpt._errors import CheckpointError, listed
from h5ckpt._format.nodes import bare, key_text, rewritten, tagged_in
from h5ckpt._format.shards import INDEX_NAME, OWN_FILES
from h5ckpt._load.opening import identified, open_identified
from h5ckpt._read.copier import digests_of
from h5ckpt._read.folders import STOP_FILE, below, checkpoints_in, files_in, is_checkpoint
from h5ckpt._read.foreign.torch_files import is_zip, member_crcs
from h5ckpt._read.sharded import EVERY_RANK
from h5ckpt._runtime.threads import Advance, progress_bar
from h5ckpt._storage import locate_place
from h5ckpt._storage.locations import Place
from h5ckpt._storage.records import Checkpoint, RecordStore

# Formats differ in which of these they keep, so they do not count as changes.
_PLAIN_CONTAINERS = ("dict", "ordered_dict", "default_dict", "counter", "list", "tuple", "per_rank")
_PART_OF_A_CHECKPOINT = re.compile(rf"\..*|{OWN_FILES.pattern}|.*\.distcp|.*-\d+-of-\d+\.(safetensors|bin)|{STOP_FILE}")
_IGNORED_FIELDS = ("keys", "values", "items", "dataset", "same_as", "essential", "parameter", "requires_grad")


@dataclass
class _Leaf:
    entry: Entry
    store: RecordStore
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
        for raw in self.store.stream(node["dataset"]):
            digest.update(raw)
        return {**node, "dataset": [record.dtype, record.shape, digest.hexdigest()], "same_as": None}


def _leaves(checkpoint: Checkpoint, dotted: bool, glob: str | None, prefix: str) -> dict[str, _Leaf]:
    """Return the values, and the containers that are empty or more than plain."""
    found: dict[str, _Leaf] = {}

    def visit(entry: Entry, keys: list[Any]) -> None:
        leaf = _Leaf(entry, checkpoint.store, keys)
        if not entry.children or leaf.form() not in ("mapping", "sequence"):
            name = ".".join(map(key_text, keys)) if dotted and keys else entry.path or "the top level"
            found[name if name not in found else entry.path + " (nested)"] = leaf
        for key, child in zip(entry.keys, entry.children or (), strict=True):
            visit(child, [*keys, key])

    visit(entries_of(checkpoint), [])
    named = ((prefix + name, leaf) for name, leaf in found.items())
    return {name: leaf for name, leaf in named if _is_selected(glob, name, name.removeprefix(prefix), leaf.entry.path)}


def _is_selected(glob: str | None, *paths: str) -> bool:
    globs = ["*"] if glob is None else [glob.strip("/"), glob.strip("/") + "/*"]
    return any(path == glob or fnmatch.fnmatchcase(path, own) for path in paths for own in globs)


class _Line(NamedTuple):
    text: str
    relative_change: float = -1.0  # of a tensor


class _Comparison:
    def __init__(self, options: Namespace) -> None:
        self._options, self.lines, self.unread, self.has_matched = options, list[_Line](), list[str](), False

    def add_folders(self, first: Place, second: Place) -> None:
        """Compare them file by file. The files of a sharded checkpoint count as one."""
        old, new = _members(first), _members(second)
        for name in dict.fromkeys([*old, *new]):
            if name in old and name in new and (old[name].is_folder() or is_checkpoint(old[name])):
                self.add_checkpoints(old[name], new[name], f"{name}/" if name else "")
            elif _is_selected(self._options.glob, name):
                self.has_matched = True
                if name not in old or name not in new:
                    self.lines.append(_Line(f"{'removed' if name in old else 'added':<9}{name or INDEX_NAME}"))
                elif not _have_equal_bytes(old[name], new[name]):
                    self.lines.append(_Line(f"changed  {name}"))

    def add_checkpoints(self, first: Place, second: Place, prefix: str = "") -> None:
        with ExitStack() as stack:
            checkpoints = []
            for place in (first, second):
                with identified(place) as found:
                    options = {"allow_pickle": self._options.allow_pickle, "may_be_lost": bool(prefix)}
                    checkpoints.append(open_identified(*found, verify=True, viewer=EVERY_RANK, **options))
                stack.callback(checkpoints[-1].store.close)
            # safetensors is flat, and `convert` joins keys with dots to get there.
            dotted = any(checkpoint.format == "safetensors" for checkpoint in checkpoints)
            old, new = (_leaves(checkpoint, dotted, self._options.glob, prefix) for checkpoint in checkpoints)
            shared = [old[path].entry.dataset for path in old if path in new]
            total = sum(checkpoints[0].store.records[index].nbytes for index in shared if index is not None)
            with progress_bar(shows_progress(), "Comparing", total) as advance:
                self.lines += _differences(old, new, dotted, advance, self._options.sort)
            self.has_matched = self.has_matched or bool(old or new)
            problems = list(_unread(checkpoints[0], old)) + list(_unread(checkpoints[1], new))
            if any(checkpoint.spec.has_whole_objects for checkpoint in checkpoints) and self._options.glob is None:
                problems.append("Whole modules and optimizers were compared only by their state dicts.")
            if problems and not _are_equal_archives(first, second):
                self.unread += problems


def run(options: Namespace) -> int:
    places = [locate_place(file, options.storage_options) for file in (options.first, options.second)]
    comparison = _Comparison(options)
    for place in places:
        place.wait_for_saves()
    if all(place.is_folder() for place in places) and any(map(_holds_several_checkpoints, places)):
        comparison.add_folders(*places)
    else:
        comparison.add_checkpoints(places[0], places[1])
    if not comparison.has_matched:
        raise CheckpointError(
            f"Nothing in {places[0].name} or {places[1].name} matches {options.glob!r}. See `h5ckpt ls`."
        )
    for line in sorted(comparison.lines, key=lambda line: -line.relative_change if options.sort else 0):
        say(line.text)
    if not comparison.lines:
        for problem in comparison.unread:
            complain(problem)
    return 1 if comparison.lines else TROUBLE if comparison.unread else 0


def _holds_several_checkpoints(folder: Place) -> bool:
    return folder_of_run(folder) is None and len(list(islice(checkpoints_in(folder), 2))) > 1


def _members(folder: Place) -> dict[str, Place]:
    checkpoints = {place.name[len(folder.name) :].strip("/"): place for place in checkpoints_in(folder)}
    others = (name for name in files_in(folder) if not _PART_OF_A_CHECKPOINT.fullmatch(name.rpartition("/")[2]))
    return {**checkpoints, **{name: below(folder, name) for name in others}}


def _unread(checkpoint: Checkpoint, leaves: dict[str, _Leaf]) -> Iterator[str]:
    nodes = tagged_in([leaf.entry.node for leaf in leaves.values()])
    if (
        unread := {node["class"] for node in nodes if node.get("type") == "unsaved"}
    ) and checkpoint.store.remedy_for_unread:
        problem = f"{checkpoint.name} holds objects of {listed(sorted(unread))}, which were not compared."
        yield f"{problem} If you trust it, pass --allow-pickle."


def _have_equal_bytes(first: Place, second: Place) -> bool:
    with closing(first.open()) as ours, closing(second.open()) as theirs:
        return ours.size == theirs.size and digests_of(ours) == digests_of(theirs)


def _are_equal_archives(first: Place, second: Place) -> bool:
    checksums = []
    for place in (first, second):
        with identified(place) as (_, source, _), closing(source):
            checksums.append(member_crcs(source) if is_zip(source) else {})
    return checksums[0] == checksums[1] and any(checksums[0].values())


def _differences(
    old: dict[str, _Leaf], new: dict[str, _Leaf], dotted: bool, advance: Advance, with_norms: bool
) -> Iterator[_Line]:
    for path, leaf in old.items():
        if path not in new:
            yield _Line(f"removed  {path}  {leaf.text()}")
        elif not dotted and json.dumps(leaf.keys) != json.dumps(new[path].keys):
            yield _Line(f"changed  {path}  keys {value_text(leaf.keys)} -> {value_text(new[path].keys)}")
        elif (change := _change(leaf, new[path], advance, with_norms)) is not None:
            yield change._replace(text=f"changed  {path}  {change.text}")
    yield from (_Line(f"added    {path}  {leaf.text()}") for path, leaf in new.items() if path not in old)


def _change(old: _Leaf, new: _Leaf, advance: Advance, with_norms: bool) -> _Line | None:
    before, after = old.entry.dataset, new.entry.dataset
    replaced = f"{old.text()} -> {new.text()}"
    if old.entry.kind != new.entry.kind:
        replaced += f" ({old.entry.kind} -> {new.entry.kind})"
    if old.form() != new.form() or (before is None) != (after is None):
        return _Line(replaced)
    if before is None or after is None:
        return None
    ours, theirs = old.store.records[before], new.store.records[after]
    if ours.shape != theirs.shape:
        return _Line(replaced)
    mark = old.store.fingerprint(before)
    if ours.dtype == theirs.dtype and mark is not None and mark == new.store.fingerprint(after):
        advance(ours.nbytes)
        return None
    from h5ckpt._cli.numbers import difference

    count, largest, relative = difference((old.store, before), (new.store, after), advance, with_norms)
    text = f"{count} of {math.prod(ours.shape)} values differ" + (
        "" if largest is None else f", by at most {largest:.6g}"
    )
    if with_norms and largest is not None:
        text += f"; relative change {relative:.3g}"
    if ours.dtype != theirs.dtype:
        return _Line(f"{ours.dtype} -> {theirs.dtype}; {text}", relative)
    return _Line(text, relative) if count else None
