"""Writes the formats of other libraries, naming whatever they cannot hold."""

import io
import json
import warnings
from collections.abc import Callable
from contextlib import closing
from typing import IO, Any

import torch

from h5ckpt._cli.entries import Entry, entries_of
from h5ckpt._cli.output import complain, shows_progress
from h5ckpt._errors import CheckpointError, listed
from h5ckpt._format.dtypes import SAFETENSORS_DTYPES
from h5ckpt._format.names import key_text
from h5ckpt._format.nodes import Node, bare, dict_node
from h5ckpt._io.locations import Place
from h5ckpt._io.sinks import Sink, WriteMode
from h5ckpt._load.arrays import decode_plain
from h5ckpt._load.tree import build_tree
from h5ckpt._runtime.progress import Advance, progress_bar
from h5ckpt._stores.base import Checkpoint
from h5ckpt._tree.payloads import PayloadStore
from h5ckpt._write.files import FileWriter
from h5ckpt._write.plan import Control, Destination, Plan, Tuning
from h5ckpt._write.safetensors import as_safetensors


def export(plan: Plan, source: str, target: str, destination: Place, *, allow_pickle: bool) -> int:
    """Write "torch" or "safetensors", and give the size of the file."""
    view = Checkpoint(plan.spec, PayloadStore(source, plan.spec.records, plan.payloads), size=0)
    if target == "torch":
        return _commit(destination, _for_torch(view, allow_pickle), plan.nbytes)
    names, metadata = _flat_names(view), _string_metadata(decode_plain(view.spec.metadata, view.name))
    plan = as_safetensors(plan.select(dict_node(names)), metadata)
    with progress_bar(shows_progress(), "Saving", plan.nbytes) as advance:
        return FileWriter().write(plan, Destination(destination, WriteMode(), Tuning()), _Counting(advance)).nbytes


class _Counting(Control):
    def __init__(self, advance: Advance) -> None:
        self._advance = advance

    def advance(self, nbytes: int) -> None:
        self._advance(nbytes)


def _for_torch(view: Checkpoint, allow_pickle: bool) -> Callable[[IO[bytes]], None]:
    with warnings.catch_warnings(record=True) as losses:
        warnings.simplefilter("always")
        tree = build_tree(view, "cpu", allow_pickle=allow_pickle, progress=shows_progress())
    if ours := [str(loss.message) for loss in losses if str(loss.message).startswith(view.name)]:
        raise CheckpointError(
            "A torch.save file needs the real objects, so nothing was written. Leave these out with --select, or "
            "convert in Python, where their classes can be imported: " + " ".join(ours)
        )
    if view.spec.metadata is not None:
        complain(f"warning: a torch.save file cannot hold the metadata, {decode_plain(view.spec.metadata, view.name)}")
    return lambda file: torch.save(tree, file)


def _flat_names(view: Checkpoint) -> dict[str, Node]:
    names: dict[str, Entry] = {}
    refused: list[str] = []

    def visit(entry: Entry, keys: list[str]) -> None:
        node, name = entry.node, ".".join(keys) or entry.path
        if entry.children and entry.kind not in ("sparse", "quantized") and not _has_context(bare(node)):
            for key, child in zip(entry.keys, entry.children, strict=True):
                visit(child, [*keys, key_text(key)])
        elif (
            entry.kind == "tensor"
            and view.store.records[node["dataset"]].dtype in SAFETENSORS_DTYPES.values()
            and name not in names
            and name != "__metadata__"
        ):
            names[name] = entry
        else:
            refused.append(entry.path or "the top level")

    visit(entries_of(view), [])
    if refused:
        raise CheckpointError(
            f"{view.name}: safetensors holds only dense tensors of common types under distinct names, so it "
            f"cannot hold {listed(refused, 30)}. Nothing was written. Choose the tensors with --root or --select."
        )
    owners: dict[int, str] = {}
    tied = [
        name
        for name, entry in names.items()
        if owners.setdefault(view.store.owner(entry.node["dataset"]), name) != name
    ]
    if tied:
        complain(f"warning: safetensors cannot hold ties, so {listed(tied)} is stored as a copy")
    return {name: entry.node for name, entry in names.items()}


def _has_context(node: Node) -> bool:
    return isinstance(node, dict) and "context" in node


def _string_metadata(metadata: Any) -> dict[str, str]:
    entries = {} if metadata is None else metadata if isinstance(metadata, dict) else {"metadata": metadata}
    texts = {
        str(key): value if isinstance(value, str) else json.dumps(value, default=str) for key, value in entries.items()
    }
    return {"format": "pt", **texts}  # Transformers looks for this


class _SinkFile(io.RawIOBase):
    def __init__(self, sink: Sink) -> None:
        self._sink, self.size = sink, 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        raw = memoryview(data).cast("B") if len(data) else b""
        self._sink.write(self.size, raw)
        self.size += len(raw)
        return len(raw)


def _commit(destination: Place, write: Callable[[Any], None], nbytes: int) -> int:
    """Other formats get the same all-or-nothing commit as ours."""
    with closing(destination.sink(WriteMode("buffered"))) as first, closing(first.open(nbytes, is_exact=False)) as sink:
        file = _SinkFile(sink)
        write(file)
        sink.commit(file.size, lambda: None)
    return file.size
