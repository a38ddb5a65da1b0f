"""The target's own memory: what is read into it, and whether its ties allow that."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from h5ckpt._format.blocks import box_slices
from h5ckpt._format.dtypes import NUMPY_TYPES
from h5ckpt._format.nodes import Node, type_of
from h5ckpt._restore.report import Problem, Report
from h5ckpt._restore.saved import SavedTree, is_live_node, live_node, live_value
from h5ckpt._storage.records import RecordStore
from h5ckpt._tensors import private
from h5ckpt._tensors.lazy import file_run
from h5ckpt._tensors.raw import (
    CPU,
    ORDINARY_CLASSES,
    TORCH_DTYPES,
    allocate,
    can_read_into,
    dense_storage,
    is_channels_last,
    is_ordinary,
    on_storage,
    reach,
    storage_key,
)
from h5ckpt._tensors.reading import Fill, fills_of
from h5ckpt._tensors.wrappers import has_local_shards, is_meta, is_same, is_sharded, local_parts
from h5ckpt._tree import classes

# Checks, before anything is written, that tensors which share memory in the target have saved values that agree.


_REMEDY = "Give each its own memory, as with copy.deepcopy."


class Filled(NamedTuple):
    target: torch.Tensor
    node: Any
    path: str


def check_tie(saved: SavedTree, report: Report, first: Filled, second: Filled) -> None:
    if not _are_known_to_be_equal(saved, first.node, second.node) and not (
        saved.holds_placeholder([first.node, second.node]) or is_same(*(_values(saved, one) for one in (first, second)))
    ):
        problem = f"{second.path!r} is tied to {first.path!r} in the target, but their saved values differ"
        report.inexact.append(Problem(second.path, problem, _REMEDY))


def _are_known_to_be_equal(saved: SavedTree, first: Any, second: Any) -> bool:
    if type_of(first) != "tensor" or type_of(second) != "tensor":
        return False
    store, indices = saved.store, (first["dataset"], second["dataset"])
    marks = [(store.records[index].dtype, store.fingerprint(index)) for index in indices]
    return store.owner(indices[0]) == store.owner(indices[1]) or (marks[0][1] is not None and marks[0] == marks[1])


def _values(saved: SavedTree, filled: Filled) -> torch.Tensor:
    values = saved.peek(filled.node, filled.path).detach()
    return values.to(values.device, filled.target.dtype)  # type: ignore[no-any-return]


def check_overlaps(saved: SavedTree, report: Report, tensors: Iterable[Filled]) -> None:
    """Views that overlap are filled in a copy of their memory on the host, and must all read back as saved."""
    by_storage: dict[Hashable, list[Filled]] = {}
    for filled in tensors:
        if is_ordinary(target := filled.target) and target.numel() and not (target.is_meta or target.is_quantized):
            by_storage.setdefault(storage_key(target), []).append(filled)
    for start, stop, together in (found for views in by_storage.values() for found in _overlapping(views)):
        start -= start % 16  # which keeps every element aligned
        memory = allocate((stop - start,), torch.uint8).untyped_storage()
        copies = [
            on_storage(memory, one.target, (_span(one)[0] - start) // one.target.element_size()) for one in together
        ]
        for copy, filled in zip(copies, together, strict=True):
            copy.copy_(saved.peek(filled.node, filled.path).detach())
        for copy, filled in zip(copies, together, strict=True):
            if not is_same(copy, _values(saved, filled)):
                other = next(one.path for one in together if one is not filled)
                problem = f"{filled.path!r} shares memory with {other!r} in the target, but their saved values differ"
                report.mismatched.append(Problem(filled.path, problem, _REMEDY))


def _span(filled: Filled) -> tuple[int, int]:
    first, size = int(filled.target.storage_offset()), filled.target.element_size()
    return first * size, (first + reach(filled.target)) * size


def _overlapping(views: list[Filled]) -> Iterator[tuple[int, int, list[Filled]]]:
    runs: list[tuple[int, int, list[Filled]]] = []
    if len(views) > 1:
        for view in sorted(views, key=_span):
            start, stop = _span(view)
            if runs and start < runs[-1][1]:
                runs[-1] = runs[-1][0], max(stop, runs[-1][1]), runs[-1][2]
                runs[-1][2].append(view)
            else:
                runs.append((start, stop, [view]))
    return (run for run in runs if len(run[2]) > 1)


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Return a value that is equal for tied tensors."""
    local = private.local_tensor(tensor)
    if not is_ordinary(local) or local.is_nested:
        return id(tensor)
    return _identity(local.untyped_storage(), local, tensor.shape)


def _identity(storage: torch.UntypedStorage, local: torch.Tensor, whole_shape: torch.Size) -> Hashable:
    return private.storage_identity(storage), local.storage_offset(), whole_shape, local.stride(), local.dtype


class TargetMemory:
    def __init__(self, saved: SavedTree, report: Report, device: torch.device | None = None) -> None:
        self._saved, self._report, self._device = saved, report, device
        self._filled: dict[Hashable, tuple[torch.Tensor, Any, str]] = {}  # each with its first node and path
        self._filled_objects: dict[int, tuple[Any, str]] = {}  # arrays and generators, likewise
        self._cast_from: dict[int, Any] = {}
        self.unloaded_meta: list[tuple[str, torch.Tensor]] = []  # by path; a tie may still give them memory
        # Of tied targets the last one counts, as in `load_state_dict`.
        self._reads: dict[Hashable, tuple[torch.Tensor, RecordStore, int]] = {}
        self._copies: list[Callable[[], object]] = []
        self._fresh: dict[Hashable, torch.Tensor] = {}  # the memory for each meta tensor
        self._meta: dict[int, torch.Tensor] = {}

    def _device_of(self, tensor: torch.Tensor) -> torch.device:
        """Return where a tensor will be once it has memory."""
        if not is_meta(tensor):
            return tensor.device
        mesh = getattr(tensor, "device_mesh", None)
        return self._device or (CPU if mesh is None else torch.device(mesh.device_type))

    def will_have_memory(self, tensor: torch.Tensor) -> bool:
        return not is_meta(tensor) or identity_of(tensor) in self._fresh

    def fill_through_tie(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor is tied to one that is filled. If it is a meta tensor, it gets that one's memory."""
        if is_meta(tensor) and identity_of(tensor) in self._fresh:
            self._meta[id(tensor)] = tensor
        return identity_of(tensor) in self._filled

    def note_filled(self, target: torch.Tensor, node: Node, path: str) -> None:
        self._report.matched.append(path)
        first, geometry = self._filled.setdefault(identity_of(target), (target, node, path)), self._saved.geometry(node)
        if first[2] != path and geometry and not geometry.is_meta:
            check_tie(self._saved, self._report, Filled(*first), Filled(target, node, path))
        if (saved := geometry and geometry.dtype) is not target.dtype:
            self._cast_from[id(target)] = saved

    def note_filled_object(self, target: Any, node: Node, path: str) -> None:
        first_node, first_path = self._filled_objects.setdefault(id(target), (node, path))
        if first_path != path:
            values = [self._saved.peek(*own) for own in ((first_node, first_path), (node, path))]
            if known := classes.by_class.get(type(values[0])):
                values = list(map(known.encode, values))
            if not is_same(*values):
                problem = f"{path!r} is {first_path!r} in the target, but their saved values differ"
                self._report.inexact.append(Problem(path, problem, _REMEDY))

    def check_overlaps(self) -> None:
        storages = {identity[0] if type(identity) is tuple else identity for identity in self._filled}
        if len(storages) < len(self._filled):
            check_overlaps(self._saved, self._report, (Filled(*filled) for filled in self._filled.values()))

    def source_of(self, tensor: torch.Tensor) -> int | None:
        """Return the record that a tensor is filled from, if any."""
        node = self._filled.get(identity_of(tensor), (None, None))[1]
        return node.get("dataset") if type(node) is dict else None

    def turns_of(self, tensors: list[torch.Tensor]) -> list[int]:
        """Return where each of these comes among the tensors that are filled."""
        turns = {identity: turn for turn, identity in enumerate(self._filled)}
        return [turns[identity_of(tensor)] for tensor in tensors]

    def cast_from(self, tensor: torch.Tensor) -> Any:
        """If this load casts a tensor, return the dtype that it was saved in."""
        return self._cast_from.get(id(tensor))

    def read_as_it_is(self, target: Any, node: Any, path: str) -> bool:
        """The quick way for nearly all tensors: dense, untied, and just like the saved one. Return whether it is."""
        if type(target) not in ORDINARY_CLASSES or type(node) is not dict or node.get("type") != "tensor":
            return False
        record = self._saved.store.records[node["dataset"]]
        if (memory := dense_storage(target)) is None or target.shape != record.shape:
            return False
        identity = _identity(memory, target, target.shape)
        if target.dtype is not TORCH_DTYPES.get(record.dtype) or identity in self._filled:
            return False
        self._report.matched += (path,)
        self._filled[identity] = target, node, path
        self._reads[identity] = target, self._saved.store, node["dataset"]
        return True

    def read_into(
        self, target: torch.Tensor | np.ndarray, node: Node, path: str, shape: tuple[int, ...] | None = None
    ) -> None:
        """With `shape`, a meta tensor takes that one instead of its own."""
        if isinstance(target, np.ndarray):
            self._report.matched.append(path)
            self.note_filled_object(target, node, path)
            self._fill_array(target, node, path)
            return
        self.note_filled(target, node, path)
        if not getattr(self._saved.geometry(node), "is_meta", False):
            self._fill_tensor(target, node, path, shape)

    def placed_like(self, like: torch.Tensor, node: Any, path: str, dtype: torch.dtype | None = None) -> Node:
        """Have a saved tensor come to the device of `like`, and sharded as that is if it has the same shape."""
        geometry = self._saved.geometry(node)
        if geometry is None or geometry.is_meta or isinstance(geometry.dtype, np.dtype):
            return node
        device = self._device_of(like)
        if is_live_node(node) and is_sharded(live_value(node)):
            return node
        if has_local_shards(like) and geometry.shape == like.shape:  # as with DCP, its owner gets back its own
            self.read_into(like, node, path)
            return live_node(like)
        if is_sharded(like) and geometry.shape == like.shape:
            fresh = torch.empty_like(like.detach(), dtype=dtype or geometry.dtype, device=device)
            self._fill_tensor(fresh, node, path)
            return live_node(fresh)
        if is_live_node(node):
            return live_node(live_value(node), device)
        self._saved.place(node, device, dtype)
        return node

    def _record_of(self, node: Any) -> tuple[RecordStore, int] | None:
        if not is_live_node(node):
            return (self._saved.store, node["dataset"]) if type_of(node) in ("tensor", "array") else None
        run = file_run(live_value(node))
        return run[:2] if run and run[0].records[run[1]].shape == live_value(node).shape else None

    def can_read(self, target: torch.Tensor, node: Node) -> bool:
        return self._record_of(node) is not None and (is_sharded(target) or can_read_into(target))

    def _fill_tensor(self, target: torch.Tensor, node: Node, path: str, shape: tuple[int, ...] | None = None) -> None:
        if is_meta(target):
            self._meta[id(target)] = target
            if (identity := identity_of(target)) not in self._fresh:
                self._fresh[identity] = self._memory_for(target, shape)
            target = self._fresh[identity]
        if (record := self._record_of(node)) is not None and self.can_read(target, node):
            self._reads[identity_of(target)] = target, *record
        else:
            saved = self._saved.when_used(node, path)
            self._copies.append(lambda: copy_own_parts(saved(), target))

    def _memory_for(self, meta: torch.Tensor, shape: tuple[int, ...] | None) -> torch.Tensor:
        if not is_ordinary(meta):
            return torch.empty_like(meta.detach(), device=self._device_of(meta))
        with torch.inference_mode(meta.is_inference()):
            return allocate(
                shape or tuple(meta.shape), meta.dtype, self._device_of(meta), not shape and is_channels_last(meta)
            )

    def _fill_array(self, target: np.ndarray, node: Node, path: str) -> None:
        record = self._record_of(node)
        in_place = target.dtype.name in NUMPY_TYPES and target.dtype.isnative and target.flags.aligned
        in_place = in_place and all(step >= 0 and not step % target.itemsize for step in target.strides)
        geometry = self._saved.geometry(node)
        if record and geometry and geometry.dtype.name in NUMPY_TYPES and in_place:
            self._reads[id(target)] = torch.from_numpy(target), *record
        else:
            saved = self._saved.when_used(node, path)
            self._copies.append(lambda: np.copyto(target, saved()))

    def fills(self) -> list[Fill]:
        found: list[Fill] = []
        for target, store, index in self._reads.values():
            if type(target) in ORDINARY_CLASSES or not is_sharded(target):
                found += fills_of(store, index, target)
            else:
                for corner, part in local_parts(target).items():
                    found += fills_of(store, index, part, corner)
        return found

    def note_writes(self) -> None:
        torch.autograd.graph.increment_version([target for target, *_ in self._reads.values()])

    def finish(self) -> None:
        """Once the fills are read, copy the rest, and hand out the new memory."""
        for copy in self._copies:
            copy()
        # The very objects get the memory, so that ties, optimizers and hooks still refer to them.
        for meta, fresh in [(meta, self._fresh[identity_of(meta)]) for meta in self._meta.values()]:
            if isinstance(meta, nn.Parameter):
                fresh = nn.Parameter(fresh, meta.requires_grad)
            else:
                fresh = fresh.detach().requires_grad_(meta.requires_grad)
            fresh.__class__ = type(meta)
            vars(fresh).update(vars(meta))
            torch.utils.swap_tensors(meta, fresh)


@torch.no_grad()
def copy_own_parts(saved: torch.Tensor, target: torch.Tensor) -> None:
    """Copy, also from a whole tensor to a sharded one."""
    if not is_sharded(target) or is_sharded(saved):
        target.copy_(saved)
        return
    for corner, part in local_parts(target).items():
        part.copy_(saved.detach()[box_slices(corner, part.shape)])
