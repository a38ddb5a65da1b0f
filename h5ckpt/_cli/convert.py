"""`h5ckpt convert`. It edits the spec's nodes, so classes need not be importable and nothing is unpickled."""

import os
import secrets
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from h5ckpt._cli import complain, counted, say, shows_progress
from h5ckpt._cli.entries import Entry, entries_of, open_argument, selected
from h5ckpt._cli.exporting import export, export_folder, names_for_model_file, root_of_model, write_plan
from h5ckpt._cli.runs import latest_step
from h5ckpt._distributed.merging import IndexTensors, chunk_key, chunk_node, own_values_node, rank_file_mark
from h5ckpt._errors import CheckpointError, listed, size_text
from h5ckpt._format.codecs import Zstd
from h5ckpt._format.containers import Named, named_as
from h5ckpt._format.nodes import (
    Node,
    Path,
    Tagged,
    bare,
    children,
    datasets_in,
    dict_node,
    has_cycle,
    join,
    names_for,
    relocated,
    rewritten,
    select,
    tagged_in,
)
from h5ckpt._format.renaming import renamed
from h5ckpt._format.shards import INDEX_NAME, SHARED_FILE, Chunk, rank_file_name
from h5ckpt._format.spec import Record
from h5ckpt._read.folders import member_for
from h5ckpt._read.sharded import EVERY_RANK, ONE_PROCESS, ShardedStore, Viewer
from h5ckpt._save.options import SaveArgs, SaveOptions
from h5ckpt._save.planning import dedup_source_for, plan_of_copy
from h5ckpt._storage import locate_place
from h5ckpt._storage.locations import Place
from h5ckpt._storage.records import Checkpoint, RecordStore
from h5ckpt._storage.sinks import WriteMode
from h5ckpt._tensors.raw import DTYPE_NAMES, TORCH_DTYPES
from h5ckpt._tree.datasets import Datasets, Storage, StoredPayload
from h5ckpt._write.commits import ShardIndex, packed, remove_uncommitted
from h5ckpt._write.plan import FilePlan, Reference, Written

_FORMATS = {Named.HDF5: "h5ckpt", Named.SAFETENSORS: "safetensors", Named.TORCH: "torch"}
_SUFFIXES_OF_OTHERS = (
    *(".npz", ".npy", ".pickle", ".joblib", ".gguf", ".ggml", ".onnx", ".pb", ".tflite", ".keras", ".msgpack"),
    *(".pt2", ".pte", ".distcp", ".zarr", ".parquet", ".json", ".zip", ".gz", ".zst"),
)
_DTYPE_NICKNAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}


def run(options: Namespace) -> int:
    if (step := latest_step(locate_place(options.source, options.storage_options))) is not None:
        say(f"{step.place.name}: the latest step")
        if nonfinite := step.contents().nonfinite:
            complain(
                f"warning: it holds NaN or inf in {listed(sorted(nonfinite), 3)}. `h5ckpt ls` shows the other steps."
            )
        options.source = step.place.name
    if options.root:
        member, options.root = member_for(locate_place(options.source, options.storage_options), options.root)
        options.source = member.name
    return convert(options, lambda viewer: open_argument(options.source, options, viewer=viewer))


def convert(options: Namespace, open_source: Callable[[Viewer], Checkpoint]) -> int:
    destination = locate_place(options.destination, options.storage_options)
    suffix = os.path.splitext(options.destination)[1].lower()
    named = _FORMATS.get(named_as(options.destination))
    target = options.to or named or ("safetensors" if options.max_shard_size else "h5ckpt")
    if options.max_shard_size and (target != "safetensors" or named in ("safetensors", "torch")):
        raise ValueError(f"{destination.name}: --max-shard-size writes a folder. Name one, with --to safetensors.")
    is_folder = bool(options.max_shard_size) or (options.to == "safetensors" and destination.is_folder())
    if target == "h5ckpt" and suffix in _SUFFIXES_OF_OTHERS:
        raise ValueError(
            f"{destination.name}: convert cannot write {suffix} files, and HDF5 under that name would mislead. "
            "Name it .h5, .safetensors or .pt; for NumPy, read it with h5ckpt.numpy.load."
        )
    if options.compression and target != "h5ckpt":
        raise ValueError(f"{destination.name}: the {target} format cannot be compressed. Leave out --compression.")
    if options.base and target != "h5ckpt":
        raise ValueError(f"{destination.name}: the {target} format cannot have a base. Leave out --base.")
    if not is_folder and destination.is_folder() and not (target == "h5ckpt" and _is_in_place(destination, options)):
        raise CheckpointError(f"{destination.name} is a folder, and convert writes one file. Name a file in it.")
    if not is_folder and not options.force and destination.exists():
        raise CheckpointError(f"{destination.name} exists. Pass --force to overwrite it.")
    dtype = _dtype(options.dtype)
    settings = SaveOptions(options.compression, SaveArgs(dtype=dtype), progress=shows_progress())
    dedup_source = dedup_source_for(destination, options.base, settings, options.storage_options)
    is_thinning = target == "h5ckpt" and destination.is_folder()
    source = open_source(EVERY_RANK if is_thinning else ONE_PROCESS)
    tree = _selected(source, options.select)
    root = root_of_model(tree) if is_folder and options.root is None else options.root or ""
    tree = select(tree, root, source.name)
    tree = renamed(tree, dict(options.rename or ()), source.name)
    lost = [node["class"] for node in tagged_in(tree) if node.get("type") == "unsaved"]
    if has_cycle(tree):
        raise CheckpointError(f"{source.name} holds a cycle, which convert cannot keep. Leave it out with --select.")
    if lost and source.store.remedy_for_unread:
        raise CheckpointError(
            f"{source.name} holds objects of {listed(sorted(set(lost)))}, which would be lost, so nothing was written. "
            "If you trust it, pass --allow-pickle; or leave them out with --select."
        )
    is_deepspeeds = "ds_version" in dict(children(source.spec.tree) or ()) and tree != source.spec.tree
    if is_deepspeeds and any(source.store.records[index].shape == (0,) for index in datasets_in(tree)):
        raise CheckpointError(
            f"{source.name} has only placeholders for its weights, as under ZeRO stage 3, so nothing was written. "
            "Run the zero_to_fp32.py that lies beside its folder."
        )
    keeps_archive = source.spec.torch is not None and _is_in_place(destination, options) and not options.to
    if keeps_archive and not (options.compression or options.base):
        target = "torch"
    _refuse_to_lose_objects(source, destination, target, options)
    origin = locate_place(options.source, options.storage_options)
    mode = WriteMode(rights=(origin.child(INDEX_NAME) if source.spec.shards else origin).rights_of_copy())
    if origin.is_folder() and mode.rights and not source.spec.shards:
        mode = WriteMode(rights=mode.rights._replace(mode=mode.rights.mode & 0o666, acl=None))
    if target == "h5ckpt" and _keeps_its_form(source, destination, options):
        nbytes = thin(source, tree, destination, mode, compress=bool(options.compression))
        count = counted(len(datasets_in(tree)), "tensor")
        say(f"{destination.name}: {source.format}, {count}, {size_text(nbytes)}, was {size_text(source.size)}")
        return 0
    plan = plan_of_copy(source, tree, settings)
    if _is_in_place(destination, options) and source.spec.run is not None:  # it keeps its place in its run
        plan.spec.run = source.spec.run
        plan.note_nonfinite()
    if is_folder:
        export_folder(plan, destination, mode, options, None if dtype is None else DTYPE_NAMES[dtype])
        return 0
    if target == "h5ckpt":
        nbytes = write_plan(replace(plan, dedup_source=dedup_source), destination, mode).nbytes
    else:
        rename = names_for_model_file(source.name, destination)
        nbytes = export(plan, source.name, target, destination, mode, allow_pickle=options.allow_pickle, rename=rename)
    say(f"{destination.name}: {target}, {counted(len(plan.spec.records), 'tensor')}, {size_text(nbytes)}")
    return 0


def _refuse_to_lose_objects(source: Checkpoint, destination: Place, target: str, options: Namespace) -> None:
    """The tree shows a whole module as its state dict, and the file may be the only one that has the module."""
    if source.spec.has_whole_objects and (
        _is_in_place(destination, options) or (target == "torch" and not (options.select or options.root))
    ):
        raise CheckpointError(
            f"{source.name} holds objects, and of a module or an optimizer convert keeps only the state dict. "
            "To get that, write a new .h5 file, or use --select. Otherwise edit it in Python, "
            "with h5ckpt.load(file, weights_only=False)."
        )


def _is_in_place(destination: Place, options: Namespace) -> bool:
    return destination.identity == locate_place(options.source, options.storage_options).identity


def _keeps_its_form(source: Checkpoint, destination: Place, options: Namespace) -> bool:
    """Return whether a checkpoint is only to lose some entries, where it is."""
    if not _is_in_place(destination, options) or source.format not in ("h5ckpt", "h5ckpt-sharded"):
        return False
    if source.format == "h5ckpt":
        return bool(options.select) and not (options.dtype or options.base)
    if options.dtype or options.base:
        raise ValueError(f"{destination.name} is sharded, so --dtype and --base need a new file. Name one.")
    return True


def _dtype(name: str | None) -> torch.dtype | None:
    if name is None:
        return None
    known = _DTYPE_NICKNAMES.get(name, name.removeprefix("torch."))
    if known not in TORCH_DTYPES or "float" not in known:
        raise ValueError(f"--dtype takes a floating-point type, such as bfloat16, float16 or float32, not {name!r}.")
    return TORCH_DTYPES[known]


def _selected(source: Checkpoint, globs: list[str] | None) -> Any:
    if not globs:
        return source.spec.tree
    whole = entries_of(source)
    return _pruned(whole, selected(whole, globs, source.name))


def _pruned(whole: Entry, kept: Entry) -> Any:
    """A container that loses members becomes a dict, so that the others keep their keys or positions."""
    if kept is whole:
        return whole.node
    node, members = bare(whole.node), whole.children or []
    wanted = {entry.path: entry for entry in kept.children or ()}
    pairs = [
        (key, _pruned(entry, wanted[entry.path]))
        for key, entry in zip(whole.keys, members, strict=True)
        if entry.path in wanted
    ]
    if [value for _, value in pairs] == [entry.node for entry in members]:
        return whole.node
    base = node if isinstance(node, dict) and node["type"] == "ordered_dict" else {"type": "dict"}
    return {**base, "keys": [key for key, _ in pairs], "values": [value for _, value in pairs]}


# `h5ckpt convert` of a step onto itself, which leaves things out and keeps the step's form.


class _File:
    """One file to write. What was compressed stays so, and what is in a run's shared files stays there."""

    def __init__(self, place: Place, mode: WriteMode, compress: bool) -> None:
        self.place, self.datasets, self._mode, self._compress = place, Datasets(place.name), mode, compress
        self.references: dict[int, Reference] = {}

    def add(self, store: RecordStore, index: int, path: Path) -> int:
        path, index = self.datasets.path_for(path), store.owner(index)
        if tied := self.datasets.link(path, (store, index)):
            return tied
        old, fingerprint = store.records[index], store.fingerprint(index)
        if old.base and SHARED_FILE.fullmatch(old.base[0]) and fingerprint is not None:
            self.references[len(self.datasets.records)] = Reference(*old.base, fingerprint)
        storage = Storage(codec=Zstd() if self._compress or old.compression else None)
        record = storage.applied_to(
            Record(path, old.dtype, old.shape, old.device, old.channels_last, cast_from=old.cast_from)
        )
        return self.datasets.add(record, StoredPayload(store, index), storage.codec)

    def write(self, tree: Node, metadata: Node, run: dict[str, Any] | None, relative_dir: str = "") -> Written:
        plan = FilePlan.of(tree, self.datasets, metadata)
        if run is not None:
            plan.spec.run = run
            plan.note_nonfinite()
        return write_plan(plan.with_references(self.references, relative_dir), self.place, self._mode)


def thin(source: Checkpoint, tree: Node, place: Place, mode: WriteMode, compress: bool) -> int:
    """Replace a step with `tree`, made of its own nodes, and return the new size of its own files."""
    with closing(store := source.store):
        if isinstance(store, ShardedStore):
            return _thin_sharded(source, store, tree, mode, compress)
        file = _File(place, mode, compress)
        tree = relocated(tree, lambda index, path: file.add(store, index, path))
        return file.write(tree, source.spec.metadata, source.spec.run).nbytes


def _thin_sharded(source: Checkpoint, store: ShardedStore, tree: Node, mode: WriteMode, compress: bool) -> int:
    """Each chunk and each per-rank value goes to the new file of the rank that had it."""
    folder, world_size = store.rank_files.folder, store.rank_files.world_size
    save_id, wholes = secrets.token_hex(6), IndexTensors(folder.name)
    files = [_File(folder.child(rank_file_name(save_id, rank)), mode, compress) for rank in range(world_size)]
    tensors: list[dict[str, Node]] = [{} for _ in files]
    values: list[dict[str, Node]] = [{} for _ in files]
    set_aside: list[list[Node]] = []

    def set_per_rank_aside(node: Tagged) -> Node:
        if node.get("type") != "per_rank":
            return node
        set_aside.append(node["items"])
        return {"type": "per_rank", "name": len(set_aside) - 1}

    def add_tensor(old: int, path: Path) -> int:
        number = wholes.add(store.records[old], path, store.owner(old))
        whole = wholes[number]
        if whole.record.link is None and whole.record.nbytes:
            for chunk in store.chunks(old):
                key, file = chunk_key(f"{number}-{whole.record.path[-100:]}", chunk.corner), files[chunk.rank]
                at = join("tensors", names_for([key])[0])
                added = file.add(store.store_of(old, chunk), chunk.record, at)
                tensors[chunk.rank][key] = chunk_node(file.datasets.records[added], added)
                whole.chunks.append(Chunk(chunk.rank, added, chunk.corner, chunk.sizes, at))
        return number

    def add_per_rank(node: Tagged, path: Path) -> Node:
        if node.get("type") != "per_rank":
            return node
        name = str(node["name"])
        for rank, item in enumerate(set_aside[node["name"]]):

            def add(old: int, at: Path, file: _File = files[rank]) -> int:
                (chunk,) = store.chunks(old)
                return file.add(store.store_of(old, chunk), chunk.record, at)

            values[rank][name] = relocated(item, add, join("values", name))
        return own_values_node(name, path or "", world_size)

    tree = relocated(rewritten(tree, set_per_rank_aside), add_tensor, "", add_per_rank)
    is_nested, run = (source.spec.shards or {}).get("nested", True), source.spec.run
    index, nonfinite = ShardIndex(tree, packed(wholes), source.spec.metadata, True, is_nested, run), set[str]()
    bases, nbytes = {reference.file for file in files for reference in file.references.values()}, 0
    try:
        for rank, file in enumerate(files):
            parts = dict_node({"tensors": dict_node(tensors[rank]), "values": dict_node(values[rank])})
            written = file.write(parts, rank_file_mark(save_id, rank), run, "../")
            nbytes, nonfinite = nbytes + written.nbytes, nonfinite | written.nonfinite
        plan = index.plan(save_id, world_size, bases, None if run is None else nonfinite)
        return nbytes + write_plan(plan, folder.child(INDEX_NAME), mode).nbytes
    finally:  # the old files go, or after a failure the new ones
        old_names = map(store.rank_files.name, range(world_size))
        remove_uncommitted(folder, [*old_names, *(file.place.basename for file in files)])
