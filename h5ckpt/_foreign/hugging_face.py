"""Hugging Face folders: which file holds the weights, and the index of a model that is saved in shards."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import closing
from typing import Any

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, listed, malformed, warn
from h5ckpt._foreign.storages import ForeignStore
from h5ckpt._format.names import names_for
from h5ckpt._format.nodes import Node, Path, dict_node, relocated, type_of
from h5ckpt._format.spec import Spec
from h5ckpt._io.locations import Location, Place, open_beside
from h5ckpt._io.sources import Source
from h5ckpt._stores.base import Checkpoint, Store
from h5ckpt._tree.datasets import Datasets
from h5ckpt._tree.payloads import StoredPayload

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
    if (
        not isinstance(weight_map, dict)
        or not weight_map
        or not all(isinstance(name, str) for name in weight_map.values())
    ):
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
    metadata = (
        dict_node({key: text for note in notes for key, text in zip(note["keys"], note["values"], strict=True)})
        if notes
        else None
    )
    spec = Spec(dict_node(members), datasets.records, metadata, first.spec.checksums)
    return Checkpoint(spec, store, sum(shard.size for shard in shards.values()), first.format, None)


def _borrowed(node: Node, store: Store, datasets: Datasets, root: str) -> Node:
    def add(index: int, path: Path) -> int:
        path = datasets.path_for(path)
        tied = datasets.link(path, (store, store.owner(index)))
        return tied or datasets.add(store.records[index].linked_as(path, None), StoredPayload(store, index))

    return relocated(node, add, root)
