"""Folders in the format of torch.distributed.checkpoint (DCP), in which each chunk and value is a `torch.save` file."""

import functools
import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, UnsupportedTypeError, listed
from h5ckpt._format.nodes import BARE_VALUE, Node, Path, extra_path, relocated
from h5ckpt._format.shards import row_length
from h5ckpt._format.spec import MAX_DEPTH, Record, Spec, checked_shape
from h5ckpt._read.foreign.pickles import Built, Unpickler
from h5ckpt._read.foreign.rebuilding import Rebuilder
from h5ckpt._read.foreign.torch_files import is_zip, within_limits
from h5ckpt._read.sharded import MAX_OPEN_FILES, ChunkedStore
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Location, Place, open_beside
from h5ckpt._storage.records import Checkpoint
from h5ckpt._storage.sources import Extent, PartOfSource, Source
from h5ckpt._tree.datasets import Datasets
from h5ckpt._tree.encoding import DeferredNode, Encoder

METADATA_NAME = ".metadata"

Opener = Callable[[Source], Checkpoint]


class _Item(NamedTuple):
    file: str
    offset: int
    nbytes: int


class _DcpStore(ChunkedStore):
    remedy_for_unread = "If you trust the checkpoint, load it with allow_pickle=True."

    def __init__(self, metadata: Place, open_item: Opener) -> None:
        super().__init__(metadata.parent().name, [], [])
        self.items: list[_Item] = []
        self._metadata, self._open_item = metadata, open_item
        self._sources: dict[str, Source] = {}
        self._opened: dict[int, Checkpoint] = {}

    def source(self, name: str) -> Source:
        if name not in self._sources:
            self._sources[name] = open_beside(self._metadata, name)
        return self._sources[name]

    def part(self, number: int) -> Checkpoint:
        if number not in self._opened:
            file, offset, nbytes = self.items[number]
            source = PartOfSource(self.source(file), offset, nbytes)
            if not is_zip(source):
                raise CorruptCheckpointError(
                    f"{source.name} has no torch.save data at byte {offset}. Copy the folder again."
                )
            self._opened[number] = self._open_item(source)
        return self._opened[number]

    def extents(self, index: int) -> Iterator[Extent]:
        for file, offset, nbytes in (self.items[chunk.rank] for chunk in self.chunks(index)):
            yield Extent(self.source(file), offset, nbytes, is_verbatim=False)

    def stored_bytes(self, index: int) -> int:
        return self.records[index].nbytes

    def fingerprint(self, index: int) -> None:
        return None

    def structure_faults(self) -> dict[str, str]:
        faults = {}
        for index, record in enumerate(self.records):
            for chunk in self.chunks(index):
                if found := self.store_of(index, chunk).structure_faults():
                    faults[record.path] = f"{next(iter(found.values()))}, in {self.items[chunk.rank].file}"
        return faults

    def close(self) -> None:
        for source in self._sources.values():
            source.close()


def open_dcp(location: Location, source: Source, open_item: Opener) -> Checkpoint:
    if not isinstance(location, Place):
        raise CheckpointError(f"{location.name} is the metadata of a DCP checkpoint. Pass its folder's path or URI.")
    store = _DcpStore(location, open_item)
    with closing(source), within_limits(source.name, "DCP's metadata"):
        fields = Unpickler(io.BytesIO(source.read(0, source.size)), source.size).load().fields()
        entries, numbers = fields["state_dict_metadata"].fields(), _find_items(store, fields["storage_data"].pairs)
        steps = Rebuilder(source.size).value(fields.get("planner_data"))
        steps = steps if isinstance(steps, dict) else {}
        if any(len(path) >= MAX_DEPTH for path in steps.values()):
            raise ValueError("its keys are nested too deep")
        leaves = {name: DeferredNode(functools.partial(_node, store, entries[name], numbers[name])) for name in entries}
        tree = Encoder(Datasets(store.name), allow_pickle=False).encode_tree(nested_as_dcp(leaves, steps))
    sizes = location.parent().entries()
    size = source.size + sum(sizes.get(name) or 0 for name in {item.file for item in store.items})
    if absent := sorted({item.file for item in store.items} - sizes.keys()):
        raise CorruptCheckpointError(f"{store.name} lacks {listed(absent)}. Copy the whole folder again.")
    if isinstance(location, LocalPath):
        for name in sorted({item.file for item in store.items})[:MAX_OPEN_FILES]:
            store.source(name)  # now, so that lazy tensors outlive the folder
    return Checkpoint(Spec(tree, store.records), store, size, "dcp", None)


def _sizes(size: Built | None) -> tuple[int, ...] | None:
    return None if size is None else checked_shape(list(size.arguments[0]))


def _find_items(store: _DcpStore, pairs: list[Built]) -> dict[str, dict[tuple[int, ...] | None, int]]:
    """Return the number of each item, by its name and its corner."""
    numbers: dict[str, dict[tuple[int, ...] | None, int]] = defaultdict(dict)
    for index, info in zip(map(Built.fields, pairs[::2]), map(Built.fields, pairs[1::2]), strict=True):
        if info.get("transform_descriptors"):
            raise UnsupportedTypeError(
                f"{store.name}: {index['fqn']!r} was saved with an extension of DCP, such as compression. "
                "Load it with dcp.load, and save it with h5ckpt.distributed.save."
            )
        numbers[str.__str__(index["fqn"])][_sizes(index.get("offset"))] = len(store.items)
        offset, nbytes = (checked_shape([info[name]])[0] for name in ("offset", "length"))
        store.items.append(_Item(str.__str__(info["relative_path"]), offset, nbytes))
    return numbers


def _node(store: _DcpStore, entry: Built, numbers: dict[tuple[int, ...] | None, int], path: Path) -> Node:
    if entry.name.endswith("BytesStorageMetadata"):

        def adopt(index: int, at: Path) -> int:
            return store.adopt(numbers[None], index, extra_path(len(store.records)) if at is None else at)

        return relocated(store.part(numbers[None]).spec.tree, adopt, path or "")
    fields = entry.fields()
    properties = fields["properties"]
    dtype = properties.state[0] if type(properties.state) is tuple else properties.fields()["dtype"]
    record = Record(path or BARE_VALUE, dtype.name.removeprefix("torch."), _sizes(fields["size"]) or (), "cpu")
    record.cut_into_blocks()
    boxes = [
        (_sizes(chunk["offsets"]) or (), _sizes(chunk["sizes"]) or ()) for chunk in map(Built.fields, fields["chunks"])
    ]
    rows = [(numbers[corner], 0, *corner, *sizes) for corner, sizes in boxes if all(sizes)]
    table = np.array(rows, np.int64).reshape(len(rows), row_length(record))
    return {"type": "tensor", "dataset": store.add(record, table)}


def nested_as_dcp(leaves: Mapping[str, Any], steps_by_name: Mapping[str, Sequence[str | int]]) -> dict[Any, Any]:
    """Undo DCP's flattening, in whose steps strings are keys, and ints are positions in lists."""
    root = _Nested()
    for name, leaf in leaves.items():
        branch, steps = root, steps_by_name.get(name, (name,))
        for step in steps[:-1]:
            branch = branch.setdefault(step, _Nested())
        branch[steps[-1]] = leaf
    return {key: _with_lists(member, len(leaves)) for key, member in root.items()}


class _Nested(dict[Any, Any]):
    """Unlike a leaf that is a dict."""


def _with_lists(node: Any, leaves: int) -> Any:
    if not isinstance(node, _Nested):
        return node
    if all(type(key) is int and 0 <= key < leaves + 1000 for key in node):
        return [_with_lists(node.get(place, {}), leaves) for place in range(max(node) + 1)]  # DCP drops empty dicts
    return {key: _with_lists(member, leaves) for key, member in node.items()}
