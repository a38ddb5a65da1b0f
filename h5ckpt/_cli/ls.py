"""`h5ckpt ls`."""

import json
import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from h5ckpt._cli import counted, say, shows_progress
from h5ckpt._cli.entries import Entry, entries_of, json_value, open_argument, selected, value_text
from h5ckpt._cli.runs import list_run, run_at
from h5ckpt._errors import escaped, malformed, size_text
from h5ckpt._format.nodes import bare
from h5ckpt._runtime.threads import progress_bar
from h5ckpt._storage import locate_place
from h5ckpt._storage.records import RecordStore

_VALUE_WIDTH = 100
_NAME_WIDTH = 60

Row = dict[str, Any]


def run(options: Namespace) -> int:
    place = locate_place(options.file, options.storage_options)
    if (steps := run_at(place)) is not None:
        return list_run(place, steps, options)
    checkpoint = open_argument(options.file, options)
    store, whole = checkpoint.store, entries_of(checkpoint)
    root = selected(whole, [] if options.glob is None else [options.glob], checkpoint.name)
    with malformed(checkpoint.name, "the tree"):
        tops = [root] if root.children is None else root.children
        rows = [row for entry in tops for row in _rows(entry, store, 1, options.depth or math.inf)]
        metadata = checkpoint.spec.metadata
        summary = {"file": checkpoint.name, "format": checkpoint.format, "file_bytes": checkpoint.size}
        summary.update(_totals(root, store), metadata=json_value(metadata))
        bases: Counter[str] = Counter()
        for index in {store.owner(entry.dataset) for entry in whole.walk() if entry.dataset is not None}:
            bases.update(store.bases(index))
        summary.update({"bases": dict(sorted(bases.items()))} if bases else {})
    if options.stats:
        _add_stats(rows, store)
    if options.json:
        entries = [{key: value for key, value in row.items() if not key.startswith("_")} for row in rows]
        print(json.dumps({**summary, "entries": entries}, indent=1, allow_nan=False))
        return 0
    say(f"{checkpoint.name}: {checkpoint.format}, {size_text(checkpoint.size)} on disk; {_totals_text(summary)}")
    for name, nbytes in sorted(bases.items()):
        say(f"base: {name}, for {size_text(nbytes)}")
    if metadata is not None:
        say(f"metadata: {value_text(metadata)}")
    _print_rows(rows)
    return 0


def _totals(entry: Entry, store: RecordStore) -> Row:
    datasets = [below.dataset for below in entry.walk() if below.dataset is not None]
    return {"tensors": len(datasets), "bytes": sum(store.records[i].nbytes for i in set(map(store.owner, datasets)))}


def _totals_text(totals: Row) -> str:
    return f"{counted(totals['tensors'], 'tensor')}, {size_text(totals['bytes'])}"


def _is_one_value(entry: Entry) -> bool:
    """Betas, RNG states and lists of ids read better on one line."""
    is_mapping = (isinstance(node, dict) and node.get("keys") for node in (bare(below.node) for below in entry.walk()))
    return not any(is_mapping) and all(below.dataset is None for below in entry.walk())


def _rows(entry: Entry, store: RecordStore, level: int, depth: float) -> Iterator[Row]:
    row: Row = {"path": entry.path, "kind": entry.kind, "_name": "  " * (level - 1) + entry.name}
    if (index := entry.dataset) is not None:
        record, owner = store.records[index], store.owner(index)
        row.update(dtype=record.dtype, shape=list(record.shape), bytes=record.nbytes, _dataset=index)
        row.update(compression=record.compression, tied_to=None if owner == index else store.records[owner].path)
        row.update({"bases": sorted(bases)} if (bases := store.bases(index)) else {})
        yield {**row, "stored_bytes": store.stored_bytes(index)} if record.compression else row
    elif entry.children is None or _is_one_value(entry):
        yield {**row, "value": json_value(entry.node), "_text": value_text(entry.node)}
    else:
        yield {**row, "items": len(entry.children), **_totals(entry, store)}
        if level < depth:
            for child in entry.children:
                yield from _rows(child, store, level + 1, depth)


def _add_stats(rows: list[Row], store: RecordStore) -> None:
    from h5ckpt._cli.numbers import statistics

    wanted = [row for row in rows if row["kind"] != "pickle" and "_dataset" in row]
    with progress_bar(shows_progress(), "Reading", sum(row["bytes"] for row in wanted)) as advance:
        for row in wanted:
            row["stats"] = statistics(store, row["_dataset"], advance)


def _print_rows(rows: list[Row]) -> None:
    names = [escaped(row["_name"]) + ("/" if "items" in row else "") for row in rows]
    width = min(_NAME_WIDTH, max(map(len, names), default=0))
    types = {id(row): f"{row['dtype']} {row['shape']}" for row in rows if "dtype" in row}
    type_width = max(map(len, types.values()), default=0)
    for name, row in zip(names, rows, strict=True):
        if "dtype" in row:
            text = f"{types[id(row)]:<{type_width}}  {size_text(row['bytes']):>8}{_notes(row)}"
        elif "items" in row:
            text = _totals_text(row) if row["tensors"] else counted(row["items"], "item")
        else:
            text = row["_text"] if len(row["_text"]) <= _VALUE_WIDTH else row["_text"][: _VALUE_WIDTH - 3] + "..."
        say(f"{name:<{width}}  {text}")


def _notes(row: Row) -> str:
    notes = [] if row["kind"] == "tensor" else [row["kind"]]
    if row["compression"]:
        notes.append(f"compressed to {size_text(row['stored_bytes'])}")
    if "bases" in row:
        notes.append(f"in {', '.join(row['bases'])}")
    if row["tied_to"]:
        notes.append(f"tied to {row['tied_to']}")
    if row.get("stats"):
        shown = {name: value for name, value in row["stats"].items() if value is not None}
        notes.append(
            " ".join(
                f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
                for name, value in shown.items()
            )
        )
    return "".join(f"  {note}" for note in notes)
