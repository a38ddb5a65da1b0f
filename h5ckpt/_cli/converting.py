"""`h5ckpt convert`. It edits the spec's nodes, so classes need not be importable and nothing is unpickled."""

import io
import json
import os
import shutil
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from typing import IO, Any

import torch

from h5ckpt._cli.entries import Entry, bare, entries_of, matching, open_argument
from h5ckpt._cli.output import complain, counted, say, shows_progress
from h5ckpt._errors import CheckpointError, CorruptCheckpointError, listed, size_text
from h5ckpt._format.manifest import Manifest
from h5ckpt._format.names import key_text
from h5ckpt._format.nodes import select
from h5ckpt._io.files import locate_place
from h5ckpt._io.locations import Place
from h5ckpt._io.sinks import Sink, WriteMode
from h5ckpt._load.info import decode_plain
from h5ckpt._load.tree import build_tree
from h5ckpt._readers.safetensors import DTYPES, import_safetensors
from h5ckpt._save.contents import Contents
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import SaveArgs, SaveOptions
from h5ckpt._save.restreaming import copied_contents
from h5ckpt._stores.base import Checkpoint
from h5ckpt._tensors.payloads import PayloadStore
from h5ckpt._tensors.raw import TORCH_DTYPES

_FORMATS = {".safetensors": "safetensors", **dict.fromkeys([".pt", ".pth", ".bin", ".ckpt"], "torch")}
_DTYPE_NICKNAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}


def run(options: Namespace) -> int:
    destination = locate_place(options.destination, options.storage_options)
    target = options.to or _FORMATS.get(os.path.splitext(options.destination)[1].lower(), "h5ckpt")
    if options.compression and target != "h5ckpt":
        raise ValueError(f"{destination.name}: the {target} format cannot be compressed. Leave out --compression.")
    if not options.force and destination.exists():
        raise CheckpointError(f"{destination.name} exists. Pass --force to overwrite it.")
    settings = SaveOptions(options.compression, SaveArgs(dtype=_dtype(options.dtype)), progress=shows_progress())
    source = open_argument(options.source, options)
    if source.format == "torch" and (faults := source.store.structure_faults()):  # or new checksums would bless it
        raise CorruptCheckpointError(f"{source.name} is damaged in {listed(list(faults))}. Use another copy of it.")
    root = (options.root or "").strip("/")
    tree = select(_selected(source, options.select), root, source.name)
    contents = copied_contents(source, tree, root, settings)
    if target == "h5ckpt":
        nbytes = Engine().save(lambda: contents, destination, settings).nbytes
    else:
        view = _as_checkpoint(contents, source)
        export = _for_torch(view, options.allow_pickle) if target == "torch" else _for_safetensors(view)
        nbytes = _write(destination, export)
    say(f"{destination.name}: {target}, {counted(len(contents.manifest.records), 'tensor')}, {size_text(nbytes)}")
    return 0


def _dtype(name: str | None) -> torch.dtype | None:
    if name is None:
        return None
    known = _DTYPE_NICKNAMES.get(name, name.removeprefix("torch."))
    if known not in TORCH_DTYPES or "float" not in known:
        raise ValueError(f"--dtype takes a floating-point type, such as bfloat16, float16 or float32, not {name!r}.")
    return TORCH_DTYPES[known]


def _selected(source: Checkpoint, globs: list[str] | None) -> Any:
    if not globs:
        return source.manifest.tree
    whole = entries_of(source)
    for glob in globs:
        if matching(whole, [glob]) is None:
            top = listed([entry.path for entry in whole.children or [whole]])
            raise CheckpointError(f"{source.name}: nothing matches {glob!r}. The top level holds {top}.")
    kept = matching(whole, globs)
    assert kept is not None
    return _pruned(whole, kept)


def _pruned(whole: Entry, kept: Entry) -> Any:
    """A container that loses members becomes a dict, so that the others keep their keys or positions."""
    if kept is whole:
        return whole.node
    node, members = bare(whole.node), whole.children or []
    keys = node["keys"] if isinstance(node, dict) and "keys" in node else range(len(members))
    wanted = {entry.path: entry for entry in kept.children or ()}
    pairs = [
        (key, _pruned(entry, wanted[entry.path]))
        for key, entry in zip(keys, members, strict=True)
        if entry.path in wanted
    ]
    if [value for _, value in pairs] == [entry.node for entry in members]:
        return whole.node
    base = node if isinstance(node, dict) and node["type"] == "ordered_dict" else {"type": "dict"}
    return {**base, "keys": [key for key, _ in pairs], "values": [value for _, value in pairs]}


def _as_checkpoint(contents: Contents, source: Checkpoint) -> Checkpoint:
    manifest: Manifest = contents.manifest
    return Checkpoint(manifest, PayloadStore(source.name, manifest.records, contents.payloads), source.size)


def _for_torch(view: Checkpoint, allow_pickle: bool) -> Callable[[IO[bytes]], None]:
    with warnings.catch_warnings(record=True) as losses:
        warnings.simplefilter("always")
        tree = build_tree(view, "cpu", allow_pickle=allow_pickle, progress=shows_progress())
    if ours := [str(loss.message) for loss in losses if str(loss.message).startswith(view.name)]:
        raise CheckpointError(
            "A torch.save file needs the real objects, so nothing was written. Leave these out with --select, or "
            "convert in Python, where their classes can be imported: " + " ".join(ours)
        )
    if view.manifest.metadata is not None:
        complain(
            f"warning: a torch.save file cannot hold the metadata, {decode_plain(view.manifest.metadata, view.name)}"
        )
    return lambda file: torch.save(tree, file)


def _for_safetensors(view: Checkpoint) -> Callable[[IO[bytes]], None]:
    import_safetensors(view.name)
    from safetensors.torch import save_file

    names: dict[str, Entry] = {}
    refused: list[str] = []

    def visit(entry: Entry, keys: list[str]) -> None:
        node, name = entry.node, ".".join(keys) or entry.path
        if entry.children and entry.kind not in ("sparse", "quantized") and "context" not in bare(node):
            own = bare(node)["keys"] if "keys" in bare(node) else range(len(entry.children))
            for key, child in zip(own, entry.children, strict=True):
                visit(child, [*keys, key_text(key)])
        elif (
            entry.kind == "tensor"
            and view.store.records[node["dataset"]].dtype in DTYPES.values()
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
    flat = {
        "type": "dict",
        "keys": list(names),
        "values": [{"type": "tensor", "dataset": e.dataset} for e in names.values()],
    }
    tensors = build_tree(
        Checkpoint(Manifest(flat, view.store.records), view.store, view.size), "cpu", progress=shows_progress()
    )
    owners: dict[int, str] = {}
    tied = [
        name
        for name, entry in names.items()
        if owners.setdefault(view.store.owner(entry.node["dataset"]), name) != name
    ]
    if tied:
        complain(f"warning: safetensors cannot hold ties, so {listed(tied)} is stored as a copy")
    tensors = {name: tensor.clone() if name in tied else tensor for name, tensor in tensors.items()}
    metadata = _string_metadata(decode_plain(view.manifest.metadata, view.name))

    def export(file: IO[bytes]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "tensors")
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
            with open(path, "rb") as built:
                shutil.copyfileobj(built, file, 1 << 22)

    return export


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


def _write(destination: Place, export: Callable[[Any], None]) -> int:
    """Other formats get the same all-or-nothing commit as ours."""
    with closing(destination.sink(WriteMode("buffered"))) as sink:
        sink.open(0)
        file = _SinkFile(sink)
        export(file)
        sink.commit(file.size, lambda: None)
    return file.size
