"""safetensors files, and the Hugging Face folders that hold them."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Collection
from contextlib import closing
from typing import Any

import numpy as np

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, UnsupportedTypeError, listed, malformed, warn
from h5ckpt._format import containers
from h5ckpt._format.dtypes import SAFETENSORS_DTYPES
from h5ckpt._format.nodes import Node, Path, dict_node, names_for, relocated, type_of
from h5ckpt._format.spec import TABLE_COLUMNS, Record, Spec
from h5ckpt._read.foreign.torch_values import ForeignStore
from h5ckpt._read.native import BlockTable, NativeStore
from h5ckpt._storage.locations import Location, Place, open_beside
from h5ckpt._storage.records import Checkpoint, RecordStore
from h5ckpt._storage.sources import Source
from h5ckpt._tree.datasets import Datasets, StoredPayload

# safetensors files. The library vets each header; we read the bytes.


_MAX_HEADER_BYTES = 100_000_000


def import_safetensors(file: str) -> Any:
    try:
        import safetensors
    except ImportError as error:
        raise CheckpointError(
            f"{file} needs the safetensors library. Run `pip install safetensors`, or install h5ckpt[safetensors]."
        ) from error
    return safetensors


class _SafetensorsStore(NativeStore):
    """Reads with `pread`: the library's memory map would crash the process if the file were cut short."""

    def structure_faults(self) -> dict[str, str]:
        return {}


def _vetted_header(source: Source) -> bytes:
    library = import_safetensors(source.name)
    start = 8 + min(int.from_bytes(source.read(0, 8), "little"), _MAX_HEADER_BYTES)
    head = source.read(0, start)
    if source.path is None and os.name == "nt":  # there a stand-in would take the whole size, so our own checks must do
        return head[8:]
    with tempfile.TemporaryDirectory() as folder:
        path = source.path
        if path is None:  # the library opens only local paths, and reads only the header and the size
            path = os.path.join(folder, "header")
            with open(path, "wb") as sparse:
                sparse.write(head)
                sparse.truncate(source.size)
        try:
            with library.safe_open(path, "numpy"):
                return head[8:]
        except (library.SafetensorError, ValueError) as error:
            raise CorruptCheckpointError(
                f"{source.name} is a safetensors file that is damaged, or has a wrong size ({error}). Fetch it again."
            ) from error


def _record(file: str, path: str, entry: dict[str, Any]) -> Record:
    if entry["dtype"] not in SAFETENSORS_DTYPES:
        raise UnsupportedTypeError(
            f"{file}: {path!r} is {entry['dtype']}, which torch lacks. Open it with safetensors."
        )
    dtype, shape = SAFETENSORS_DTYPES[entry["dtype"]], tuple(entry["shape"])
    if entry["dtype"] == "F4":  # torch packs two in an element
        shape = (*shape[:-1], shape[-1] // 2)
    record = Record(path, dtype, shape, "cpu")
    if record.nbytes != entry["data_offsets"][1] - entry["data_offsets"][0]:
        raise ValueError(f"{path!r} has a wrong size")
    return containers.in_usual_blocks(record)


def _block_table(spec: Spec, offsets: list[int], checksums: bytes | None, file_size: int) -> BlockTable:
    table = containers.TableBuilder(spec)
    for index, (record, offset) in enumerate(zip(spec.records, offsets, strict=True)):
        if record.nbytes:
            table.locate_whole(index, offset)
    rows = np.frombuffer(table.to_bytes(), "<u8").reshape(-1, TABLE_COLUMNS).copy()
    if checksums is not None:
        rows[:, 2] = np.frombuffer(checksums, "<u8").reshape(len(rows))
    return BlockTable(rows.tobytes(), spec, file_size)


def open_safetensors(source: Source, *, verify: bool = True) -> Checkpoint:
    with malformed(source.name, "the safetensors header"):
        header = json.loads(text := bytes(_vetted_header(source)))
        checksums = containers.checksums_in(text) if verify else None
        metadata = header.pop("__metadata__", None) or {}
        metadata.pop(containers.CHECKSUMS, None)
        records = [_record(source.name, *pair) for pair in zip(names_for(list(header)), header.values(), strict=True)]
        tree = dict_node({key: {"type": "tensor", "dataset": index} for index, key in enumerate(header)})
        spec = Spec(tree, records, dict_node(metadata) if metadata else None, checksums=checksums is not None)
        offsets = [8 + len(text) + entry["data_offsets"][0] for entry in header.values()]
        store = _SafetensorsStore(source, spec, _block_table(spec, offsets, checksums, source.size), verify=verify)
    return Checkpoint(spec, store, source.size, "safetensors", None)


# Hugging Face folders: which file holds the weights, and the index of a model that is saved in shards.


MAX_INDEX_BYTES = 1 << 26
# In the order in which Transformers looks for them. "{}" takes a variant's name, as in "model.fp16.safetensors".
_WEIGHTS = [
    pattern
    for safe, pickled in (("model", "pytorch_model"), ("diffusion_pytorch_model",) * 2, ("adapter_model",) * 2)
    for stem, suffix in ((safe, "safetensors"), (pickled, "bin"))
    for pattern in (
        rf"{stem}{{}}\.{suffix}",
        rf"{stem}\.{suffix}\.index{{}}\.json",
        rf"{stem}{{}}\.{suffix}\.index\.json",
    )
]
_OTHER_WEIGHTS = (r".*\.safetensors\.index\.json", r"(?!.*-of-).*\.safetensors")


def weights_among(names: Collection[str], folder: str) -> str | None:
    for pattern in [pattern.format(variant) for variant in ("", r"\.(?!.*-of-)[^.]+") for pattern in _WEIGHTS]:
        found = sorted(name for name in names if re.fullmatch(pattern, name))
        if len(found) > 1:
            raise CheckpointError(
                f"{folder} holds several variants of its weights, {listed(found)}. Name one of those files."
            )
        if found:
            return found[0]
    candidates = ([name for name in names if re.fullmatch(pattern, name)] for pattern in _OTHER_WEIGHTS)
    return next((found[0] for found in candidates if len(found) == 1), None)


def _weight_map(source: Source) -> dict[str, str]:
    try:
        document = json.loads(source.read(0, min(source.size, MAX_INDEX_BYTES)))
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(
            f"{source.name} is an index of shards, but its JSON is invalid: {error}. Fetch it again."
        ) from error
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise CorruptCheckpointError(
            f"{source.name} has no 'weight_map' of tensors to the names of their files. Fetch it again."
        )
    return weight_map


def open_index(location: Location, source: Source, open_shard: Callable[[Source], Checkpoint]) -> Checkpoint:
    with closing(source):
        weight_map = _weight_map(source)
    if not isinstance(location, Place):
        raise CheckpointError(f"{location.name} is the index of a model's shards. Pass its folder's path or URI.")
    shards = {name: open_shard(open_beside(location, name)) for name in dict.fromkeys(weight_map.values())}
    with malformed(source.name, "one of its shards"):
        trees: dict[str, Any] = {name: shard.spec.tree for name, shard in shards.items()}
        held = {name: dict(zip(tree["keys"], tree["values"], strict=True)) for name, tree in trees.items()}
    if absent := [key for key, name in weight_map.items() if key not in held[name]]:
        raise CorruptCheckpointError(f"{source.name} lists {listed(absent)}, which its shards lack. Fetch them again.")
    if omitted := {key: name for name in held for key in held[name] if key not in weight_map}:
        warn(f"{source.name} does not list {listed(list(omitted))}, which its shards hold. They are loaded too.")
    weight_map, datasets = {**weight_map, **omitted}, Datasets(source.name)
    members = {
        key: _borrowed(held[name][key], shards[name].store, datasets, path)
        for (key, name), path in zip(weight_map.items(), names_for(list(weight_map)), strict=True)
    }
    first, store = next(iter(shards.values())), ForeignStore(datasets, [shard.store for shard in shards.values()])
    store.remedy_for_unread = first.store.remedy_for_unread
    notes: list[Any] = [shard.spec.metadata for shard in shards.values() if type_of(shard.spec.metadata) == "dict"]
    metadata = {key: text for note in notes for key, text in zip(note["keys"], note["values"], strict=True)}
    spec = Spec(dict_node(members), datasets.records, dict_node(metadata) if notes else None, first.spec.checksums)
    return Checkpoint(spec, store, sum(shard.size for shard in shards.values()), first.format, None)


def _borrowed(node: Node, store: RecordStore, datasets: Datasets, root: str) -> Node:
    def add(index: int, path: Path) -> int:
        return datasets.add_like(store.records[index], path, (store, store.owner(index)), StoredPayload(store, index))

    return relocated(node, add, root)
