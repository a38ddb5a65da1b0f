"""The saved side of a filling: nodes, whose values are read only if they are wanted.

Live objects, such as a state dict that was passed in or a value that was unpickled, are nodes of the type "live".
"""

import copy
import functools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from h5ckpt._errors import CheckpointError, malformed
from h5ckpt._format.nodes import DICT_TYPES, TENSOR_TYPES, Node, Tagged, datasets_in, join, tagged_in, type_of
from h5ckpt._load.arrays import Claims
from h5ckpt._load.placement import Placement
from h5ckpt._restore.containers import SCALARS, members_of, with_members
from h5ckpt._restore.report import Problem
from h5ckpt._storage.records import RecordStore
from h5ckpt._tensors import private
from h5ckpt._tensors.from_nodes import TorchDecoder
from h5ckpt._tensors.lazy import LazyTensor
from h5ckpt._tensors.raw import allocate, allocate_on_disk, dtype_of, find_constant
from h5ckpt._tensors.reading import Fill
from h5ckpt._tensors.wrappers import is_meta
from h5ckpt._tree.classes import is_stateful
from h5ckpt._tree.scalars import decode_numpy_dtype
from h5ckpt._tree.stand_ins import NEVER_SAVED, Placeholder

Deferred = Callable[[], Any]

_SPARE_BYTES = 32 << 20  # of memory for what is read ahead of a module's own loader
_PLAIN_TENSOR = frozenset(["type", "dataset"])
_RECORDS = (*DICT_TYPES, "namespace", "simple_namespace", "dataclass", "pytree")
_SEQUENCES = ("list", "tuple", "deque", "named_tuple")


class _Absent:
    """Stands for a member that the target, or the state to be given to it, does not have."""


ABSENT: Any = _Absent()


class LiveValue(NamedTuple):
    value: Any
    device: torch.device | None = None  # for a tensor to move to


def live_node(value: Any, device: torch.device | None = None) -> Tagged:
    return {"type": "live", "name": LiveValue(value, device)}


def dict_node_of(members: Mapping[Any, Node]) -> Tagged:
    """Return the node of a dict with keys of any type, without the members that are `ABSENT`."""
    present = {key: node for key, node in members.items() if node is not ABSENT}
    keys: list[Node] = [key if type(key) in (str, int) else live_node(key) for key in present]
    return {"type": "dict", "keys": keys, "values": list(present.values())}


def is_live_node(node: Node) -> bool:
    return type(node) is dict and "name" in node and type(node["name"]) is LiveValue  # type: ignore[comparison-overlap]


def live_value(node: Any) -> Any:
    return node["name"].value


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any  # torch's or NumPy's; None for a subclass that does not say before it is built
    is_meta: bool = False

    def __str__(self) -> str:
        return f"{self.dtype or 'a tensor'} of shape {self.shape}"


class _ValueDecoder(TorchDecoder):
    def _live(self, node: Tagged) -> Any:
        value, device = node["name"]
        if "keys" in node:
            return with_members(value, self._members(node))
        if isinstance(value, LazyTensor):
            value = copy.deepcopy(value, self._copies)
        return value if device is None else value.to(device)

    @functools.cached_property
    def _copies(self) -> dict[Any, Any]:
        """Shared, so that tied lazy tensors stay tied."""
        return {}

    _DECODERS: ClassVar[dict[str, Callable[[Any, Tagged], Any]]] = {**TorchDecoder._DECODERS, "live": _live}


class SavedTree:
    def __init__(self, store: RecordStore, allow_pickle: bool, reads_ahead: bool = False) -> None:
        self.store, self.allow_pickle = store, allow_pickle
        self._reads_ahead, self._spare_bytes = reads_ahead, _SPARE_BYTES
        self.placement = Placement(store, "cpu")  # of the values that take the place of the target's
        self._wanted: list[tuple[Node, str]] = []
        self._values: list[Any] = []

    def _decoder(self, placement: Placement) -> _ValueDecoder:
        return _ValueDecoder(placement, allow_pickle=self.allow_pickle)

    def check(self, tree: Node) -> None:
        """Vet what the walker takes on trust. The decoder vets the rest as it goes."""
        claims = Claims(self.store)
        for node in tagged_in(tree):
            if node.keys() == _PLAIN_TENSOR and node["type"] == "tensor":
                claims.owner_of(node["dataset"], is_tensor=True)
                continue
            if not isinstance(node.get("type", ""), str) or node.get("type") == "live":
                raise ValueError("a node has no known type")
            if "dataset" in node:
                claims.owner_of(node["dataset"], is_tensor=node["type"] == "tensor")
            if "keys" in node and len(node["keys"]) != len(node["values"]):
                raise ValueError("a container has more keys than values, or fewer")
            self.geometry(node)

    def peek(self, node: Node, path: str) -> Any:
        """Decode now, with lazy tensors."""
        if not isinstance(node, dict | list) or (is_live_node(node) and "keys" not in node):
            return live_value(node) if isinstance(node, dict) else node
        return self._decoder(Placement(self.store, None)).decode_part(node, path)

    def deferred(self, node: Node, path: str) -> Deferred:
        """Return what has the decoded value, with plain tensors, once `decode_values` has run."""
        number = len(self._wanted)
        self._wanted.append((node, path))
        return lambda: self._values[number]

    def when_used(self, node: Node, path: str) -> Deferred:
        """For a tensor that its user will copy. Reading it only then spares a second copy of the model.

        Ranks that read together cannot wait until then, so they keep it in a temporary file, if there is room.
        """
        if self._reads_ahead and not self.holds_placeholder(node):
            with suppress(OSError), malformed(self.store.name, "the tree"):
                for index in datasets_in(node):
                    self.placement.provide_room(index, self._spare_room)
                return self.deferred(node, path)
        return lambda: self.peek(node, path)

    def _spare_room(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if (nbytes := math.prod(shape) * dtype.itemsize) > self._spare_bytes:
            return allocate_on_disk(shape, dtype)
        self._spare_bytes -= nbytes
        return allocate(shape, dtype)

    def fills(self) -> list[Fill]:
        """Return the reads that the deferred values need."""
        with malformed(self.store.name, "the tree"):
            owners = {self.store.owner(index) for index in datasets_in([node for node, _ in self._wanted])}
        return self.placement.fills(sorted(owners))

    def decode_values(self, strict: bool) -> None:
        decoder = self._decoder(self.placement)
        decoder.refuses_stand_ins = strict
        for node, path in self._wanted:
            self._values.append(decoder.decode_part(node, path))
            if decoder.placeholders:
                raise CheckpointError(
                    f"{self.store.name}: {path!r} holds a value that cannot be unpickled here, and the target is "
                    f"unchanged. Install the code that defines it, or add ignore=[{path!r}]."
                )

    def opened(self, node: Node, path: str) -> Node:
        """Look into a pickle, if that is allowed."""
        if type_of(node) == "pickle" and self.allow_pickle:
            return live_node(self.peek(node, path))
        return node

    def is_placeholder(self, node: Node) -> bool:
        return (
            isinstance(live_value(node), Placeholder) if is_live_node(node) else type_of(node) in ("pickle", "unsaved")
        )

    def is_unsaved_function(self, node: Any) -> bool:
        """One that pickle cannot name, in an object's own state dict. It is code, and the target has its own."""
        is_never_saved = type_of(node) == "unsaved" and self.store.remedy_for_unread is None
        return is_never_saved and node["class"] in ("builtins:function", "builtins:method")

    def holds_placeholder(self, node: Node) -> bool:
        kinds = ("unsaved",) if self.allow_pickle else ("unsaved", "pickle")
        return self.is_placeholder(node) or any(found.get("type") in kinds for found in tagged_in(node))

    def as_placeholder(self, node: Node, path: str) -> Problem:
        """Return the problem with a value that would load as one, and what would bring that value back."""
        remedy = self.store.remedy_for_unread or NEVER_SAVED
        if is_live_node(node):
            remedy = str(getattr(live_value(node), "_explanation", ""))
        elif not self.allow_pickle and any(found.get("type") == "pickle" for found in tagged_in(node)):
            remedy = "If you trust the file, pass allow_pickle=True."
        return Problem(path, f"{path!r} would load as a placeholder", remedy)

    def without_lost_attributes(self, node: Any) -> Node:
        if not isinstance(node, dict) or not self.holds_placeholder(node.get("attributes")):
            return node
        pairs = zip(node["attributes"]["keys"], node["attributes"]["values"], strict=True)
        kept = {key: value for key, value in pairs if not self.holds_placeholder(value)}
        return {**node, "attributes": dict_node_of(kept)}  # type: ignore[typeddict-item]

    def place(self, node: Any, device: torch.device, dtype: torch.dtype | None) -> None:
        """Have the tensors of a node read to `device`."""
        for index in datasets_in(node.get("values", {"dataset": node["dataset"]} if "dataset" in node else None)):
            self.placement.override_placement(index, device, dtype if node["type"] == "tensor" else None)

    def undo_casts(self, node: Node) -> None:
        """Have the tensors that the save has cast come back in the dtypes that they had."""
        self.placement.restore_dtypes(datasets_in(node))

    def attributes(self, node: Any, path: str) -> dict[Any, Node]:
        return self.members({**node["attributes"], "type": "dict"}, path) or {}

    def module_versions(self, node: Any, path: str) -> Any:
        if is_live_node(node):
            return private.module_versions(live_value(node))
        versions = self.attributes(node, path).get("_metadata") if "attributes" in node else None
        return None if self.holds_placeholder(versions) else self.peek(versions, path)

    def as_state(self, node: Node) -> Node:
        """A stateful object that was given stands for its state dict."""
        return (
            live_node(live_value(node).state_dict()) if is_live_node(node) and is_stateful(live_value(node)) else node
        )

    def geometry(self, node: Any) -> Geometry | None:
        """Return None for what is neither a tensor nor an array."""
        if is_live_node(node):
            value = live_value(node)
            is_array = isinstance(value, torch.Tensor | np.ndarray)
            return Geometry(tuple(value.shape), value.dtype, is_meta(value)) if is_array else None
        kind = type_of(node)
        if kind == "tensor":
            record = self.store.records[node["dataset"]]
            return Geometry(record.shape, dtype_of(record, self.store.name))
        if kind in ("array", "object_array"):
            return Geometry(
                tuple(node["shape"]), decode_numpy_dtype(node["descr"]) if kind == "array" else np.dtype(object)
            )
        if kind in TENSOR_TYPES:
            return Geometry(
                tuple(node["shape"]), find_constant(node["dtype"]) if "dtype" in node else None, kind == "meta"
            )
        return None

    def is_sequence(self, node: Node) -> bool:
        return isinstance(live_value(node), Sequence) if is_live_node(node) else type_of(node) in _SEQUENCES

    def is_dict(self, node: Node) -> bool:
        return isinstance(live_value(node), Mapping) if is_live_node(node) else type_of(node) in DICT_TYPES

    def is_record(self, node: Node) -> bool:
        """Return whether this is a container whose members have names."""
        if is_live_node(node):
            return members_of(live_value(node)) is not None and not self.is_sequence(node)
        return type_of(node) in _RECORDS

    def is_packed(self, node: Node) -> bool:
        return isinstance(node, dict) and "dataset" in node

    def is_flat(self, node: Any) -> bool:
        """Return whether this is a sequence of nothing but scalars."""
        items = live_value(node) if is_live_node(node) else node.get("items") if isinstance(node, dict) else node
        return isinstance(items, list | tuple) and SCALARS.issuperset(map(type, items))

    def leaves(self, node: Node, path: str) -> Iterator[str]:
        members = None if self.is_flat(node) or self.is_packed(node) else self.members(node, path)
        if not members or "param_groups" in members:  # an optimizer's paths say nothing of a fresh one
            yield path
            return
        for key, member in members.items():
            yield from self.leaves(member, join(path, str(key)))

    def members(self, node: Any, path: str) -> dict[Any, Node] | None:
        """Return a container's members by key, position or field; for anything else, None."""
        kind = type_of(node)
        if is_live_node(node) or kind == "registered" or (kind in _SEQUENCES and "dataset" in node):
            live = members_of(self.peek(node, path))
            return None if live is None else {key: live_node(member) for key, member in live.items()}
        if kind in _SEQUENCES:
            return dict(enumerate(node if isinstance(node, list) else node["items" if "items" in node else "values"]))
        if kind in _RECORDS:
            keys = self._decoder(Placement(self.store, None)).keys_of(node, path)
            return dict(zip(keys, node["values"], strict=True))
        return None

    def without_foreign(self, node: Any, members: dict[Any, Node], wanted: Container[Any] = ()) -> dict[Any, Node]:
        """Leave out the members that only other ranks have saved, unless they are wanted here, as on another split."""
        if type(node) is not dict or not node.get("foreign"):
            return members
        foreign = {self.peek(key, "") for key in node["foreign"]}
        return {key: member for key, member in members.items() if key not in foreign or key in wanted}

    def with_members(self, node: Any, members: dict[Any, Node]) -> Node:
        """Return the container of `node` with other members."""
        keys, values = dict_node_of(members)["keys"], list(members.values())
        if isinstance(node, list):
            return values
        if type_of(node) == "named_tuple":
            return {**node, "values": values}
        return {**node, "items": values} if "items" in node else {**node, "keys": keys, "values": values}

    def kind(self, node: Any) -> str:
        """Describe a node for a message."""
        if (geometry := self.geometry(node)) is not None:
            return str(geometry)
        if is_live_node(node) or not isinstance(node, dict):
            return f"a {type(live_value(node) if is_live_node(node) else node).__name__}"
        return f"a {node.get('class') or (node['name'] if node['type'] == 'registered' else node['type'])}"
