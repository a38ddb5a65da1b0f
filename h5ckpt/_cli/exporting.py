"""Writes the formats of other libraries, naming whatever they cannot hold."""

import json
import warnings
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from h5ckpt._cli.entries import Entry, entries_of
from h5ckpt._cli.output import complain, shows_progress
from h5ckpt._errors import CheckpointError, listed
from h5ckpt._format.dtypes import SAFETENSORS_DTYPES
from h5ckpt._format.nodes import Node, bare, dict_node, key_text, tagged_in
from h5ckpt._load.arrays import decode_plain
from h5ckpt._load.placement import Placement
from h5ckpt._runtime.progress import progress_bar
from h5ckpt._save.archiving import LARGE_ARRAY_BYTES
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.planning import PlanEncoder, plan_of_file
from h5ckpt._storage.locations import Place
from h5ckpt._storage.records import Checkpoint
from h5ckpt._storage.sinks import WriteMode
from h5ckpt._tensors.from_nodes import TorchDecoder
from h5ckpt._tree.datasets import PayloadStore, StoredPayload
from h5ckpt._write.files import FileWriter
from h5ckpt._write.plan import Control, Destination, FilePlan, Tuning, Written
from h5ckpt._write.safetensors import as_safetensors


def export(
    plan: FilePlan,
    source: str,
    target: str,
    destination: Place,
    mode: WriteMode,
    *,
    allow_pickle: bool,
    rename: Callable[[list[str]], dict[str, str]] | None,
) -> int:
    """Write "torch" or "safetensors", and return the size of the file."""
    if target == "torch":
        return write_plan(_for_torch(_view_of(plan, source), destination.name, allow_pickle), destination, mode).nbytes
    return write_plan(safetensors_parts(plan, source, None, rename)[0], destination, mode).nbytes


def safetensors_parts(
    plan: FilePlan, source: str, most_bytes: int | None, rename: Callable[[list[str]], dict[str, str]] | None = None
) -> list[FilePlan]:
    """Return the plans of files with at most so many bytes of tensors each. A larger tensor gets a file of its own.

    `rename` returns the new name of each tensor that is to stay.
    """
    view, parts, used = _view_of(plan, source), [dict[str, Node]()], 0
    nodes = _flat_names(view)
    if rename is not None:
        nodes = {new: nodes[old] for old, new in rename(list(nodes)).items()}
    for name, node in nodes.items():
        nbytes = plan.spec.records[cast(Any, node)["dataset"]].nbytes
        if most_bytes is not None and parts[-1] and used + nbytes > most_bytes:
            parts, used = [*parts, {}], 0
        parts[-1][name], used = node, used + nbytes
    metadata = _string_metadata(decode_plain(view.spec.metadata, view.name))
    return [as_safetensors(plan.select(dict_node(names)), metadata) for names in parts]


def _view_of(plan: FilePlan, source: str) -> Checkpoint:
    return Checkpoint(plan.spec, PayloadStore(source, plan.spec.records, plan.payloads), size=0)


def write_plan(plan: FilePlan, destination: Place, mode: WriteMode) -> Written:
    with progress_bar(shows_progress(), "Saving", plan.nbytes) as advance:
        return FileWriter().write(plan, Destination(destination, mode, Tuning()), Control.of(advance=advance))


class _StreamingPlacement(Placement):
    """Gives lazy tensors, and for a large array memory that is never touched, so that its bytes can be streamed too."""

    def __init__(self, view: Checkpoint) -> None:
        super().__init__(view.store, None)
        self.sources: dict[int, int] = {}  # the record of each such array, by its address
        for node in tagged_in(view.spec.tree):
            record = (
                view.store.records[index := view.store.owner(node["dataset"])] if node.get("type") == "array" else None
            )
            if record and record.nbytes >= LARGE_ARRAY_BYTES and node["descr"] == np.dtype(record.dtype).str:
                array = self._arrays.setdefault(index, np.empty(record.shape, record.dtype))
                self.sources[array.ctypes.data] = index


class _QuietOptions(SaveOptions):
    warns_of_pickles = False  # they were pickles in the source too


def _for_torch(view: Checkpoint, file: str, allow_pickle: bool) -> FilePlan:
    """Only its class knows how an object is pickled. Dense tensors stay lazy, and so are still streamed.

    They load on the CPU, so that the file opens on any machine without `map_location`.
    """
    with warnings.catch_warnings(record=True) as losses:
        warnings.simplefilter("always")
        tree = TorchDecoder(reader := _StreamingPlacement(view), allow_pickle=allow_pickle).decode_tree(view.spec.tree)
    if ours := [str(loss.message) for loss in losses if str(loss.message).startswith(view.name)]:
        raise CheckpointError(
            "A torch.save file needs the real objects, so nothing was written. Leave these out with --select, or "
            "convert in Python, where their classes can be imported: " + " ".join(ours)
        )
    plan = plan_of_file(PlanEncoder(), tree, file, _QuietOptions(torch_compatible=True))
    streamed = ((index, reader.sources.get(payload.address)) for index, payload in list(plan.payloads.items()))
    plan.payloads.update((index, StoredPayload(view.store, source)) for index, source in streamed if source is not None)
    plan.spec.metadata = view.spec.metadata
    return plan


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
    datasets = {name: view.store.owner(entry.node["dataset"]) for name, entry in names.items()}
    tied = [name for name, owner in datasets.items() if owners.setdefault(owner, name) != name]
    if tied:
        complain(f"warning: safetensors cannot hold ties, so {listed(tied)} is stored as a copy")
    return {name: entry.node for name, entry in names.items()}


def _has_context(node: Node) -> bool:
    return isinstance(node, dict) and "context" in node


def _string_metadata(metadata: Any) -> dict[str, str]:
    entries = {} if metadata is None else metadata if isinstance(metadata, dict) else {"metadata": metadata}
    return {
        str(key): value if isinstance(value, str) else json.dumps(value, default=str) for key, value in entries.items()
    }
