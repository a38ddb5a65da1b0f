"""Encodes what needs torch: its constants, tensors of every kind, and the objects that hold them."""

import functools
import io
import marshal
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch

from h5ckpt._errors import UnsupportedTypeError
from h5ckpt._format.dtypes import SPARSE_PARTS
from h5ckpt._format.nodes import Node, Path, Tagged, join
from h5ckpt._format.spec import MAX_RANK
from h5ckpt._tensors import private, raw
from h5ckpt._tensors.datasets import TensorDatasets
from h5ckpt._tensors.lazy import LazyTensor, attributes_of, in_memory
from h5ckpt._tensors.raw import constant_name, find_constant, flat_tensor, is_strided
from h5ckpt._tensors.wrappers import (
    NotConsolidated,
    has_emptied_weights,
    has_torch_layout,
    is_any_module_offloaded,
    is_emptied,
    parameters_of,
    plain_module,
    state_of,
)
from h5ckpt._tree.classes import class_name, has_slots
from h5ckpt._tree.encoding import Encoder
from h5ckpt._tree.scalars import encode_int
from h5ckpt._tree.stand_ins import SAVED_AS, Pickled, StandIn

# Pickles objects apart from the bytes of their tensors, as `torch.save` does.


# Most of what a pickler meets, which is never stored apart.
PLAIN_TYPES = frozenset([str, int, float, bool, type(None), tuple, list, dict])


class Call:
    """Is pickled as a call of a function, whose result may be given a state."""

    def __init__(self, function: Any, *arguments: Any, state: Any = None) -> None:
        self._reduced = function, arguments, state

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced

    def __call__(self) -> None:
        """The result of one call may be the function of another, and pickle checks that it is callable."""


def dumps(value: Any, persistent_id: Any, pickle_module: Any, protocol: int) -> bytes:
    buffer = io.BytesIO()
    _pickler_class(pickle_module)(buffer, protocol, persistent_id).dump(value)
    return buffer.getvalue()


@functools.cache
def _pickler_class(pickle_module: Any) -> Any:
    """A class that was made for each save would keep the tensors alive until the next garbage collection."""

    class Pickler(pickle_module.Pickler):  # type: ignore[misc]
        __slots__ = ("persistent_id",)

        def __init__(self, file: io.BytesIO, protocol: int, persistent_id: Any) -> None:
            self.persistent_id = persistent_id
            super().__init__(file, protocol=protocol)

    return Pickler


def storage_in_pickle(value: Any) -> tuple[torch.UntypedStorage, torch.dtype | None] | None:
    """Look at a value that a pickler has come to. For a storage, return it untyped, and its dtype if it has one."""
    if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
        return private.untyped(value), value.dtype if isinstance(value, torch.TypedStorage) else None
    saved_as = vars(value).get(SAVED_AS) if isinstance(value, torch.Tensor) else None
    if saved_as := value._saved_as if isinstance(value, StandIn) else saved_as:
        name = saved_as.get("class") or saved_as["name"]
        raise TypeError(f"it holds a stand-in for {name}. Import that class before loading, with allow_pickle=True")
    if isinstance(value, LazyTensor):
        in_memory(value)  # or each pickle would read it into a storage of its own
    return None


def storage_of(flat: torch.Tensor, dtype: str | None) -> Any:
    """The reverse of `flat_tensor`."""
    flat = in_memory(flat)
    storage = (flat if flat.untyped_storage().nbytes() == flat.nbytes else flat.clone()).untyped_storage()
    return storage if dtype is None else private.typed(storage, find_constant(dtype))


def pickle_apart(value: Any, pickle_module: Any) -> Pickled:
    positions: dict[Any, int] = {}
    storages: list[tuple[Any, str | None]] = []

    def persistent_id(inner: Any) -> int | None:
        if type(inner) in PLAIN_TYPES or (found := storage_in_pickle(inner)) is None or found[0].device.type == "meta":
            return None
        position = positions.setdefault((private.storage_identity(found[0]), found[1]), len(storages))
        if position == len(storages):
            storages.append((flat_tensor(*found), None if found[1] is None else constant_name(found[1])))
        return position

    return Pickled(dumps(value, persistent_id, pickle_module, 4), storages)


_ORDINARY_CLASSES = (torch.Tensor, torch.nn.Parameter, LazyTensor)
_SHARDED_CLASSES = {"DTensor": "torch.distributed.tensor", "ShardedTensor": "torch.distributed._shard.sharded_tensor"}
_PER_TENSOR = (torch.per_tensor_affine, torch.per_tensor_symmetric)


class TorchEncoder(Encoder):
    _datasets: TensorDatasets
    _needs_whole_states = True

    def __init__(self, datasets: TensorDatasets, *, allow_pickle: bool, quiet: bool = False) -> None:
        super().__init__(datasets, allow_pickle=allow_pickle, quiet=quiet)
        self._modules: list[tuple[str, torch.nn.Module]] = []
        self._optimizers: list[tuple[torch.optim.Optimizer, Tagged]] = []
        self._is_in_branch = False
        self._meta_tensors, self._is_quiet = 0, quiet

    _is_deepspeeds_own = False

    def _ordinary(self, tensor: torch.Tensor, path: Path) -> Node:
        """The quick way for nearly all tensors."""
        if tensor.__dict__ and is_emptied(tensor):
            self._refuse_emptied(path)
        index = None if tensor.__dict__ else self._datasets.add_as_before(tensor, path)
        if index is None and (tensor.__dict__ or not is_strided(tensor)):
            return self._nested(tensor, path, TorchEncoder._tensor)
        node = self._dense(tensor, tensor, path) if index is None else self._tensor_node(index, tensor)
        return with_flags(node, tensor) if tensor.requires_grad or type(tensor) is not torch.Tensor else node

    def members(self, mapping: Mapping[Any, Any], path: Path) -> Tagged:
        datasets, first = self._datasets, len(self._datasets.records)
        if path is None or self._is_in_branch or (leaves := datasets.leaves_of(mapping)) is None:
            return super().members(mapping, path)
        if (fields := datasets.add_branch_as_before(leaves, path)) is not None:
            self._count(2 * len(leaves.tensors))
        else:
            self._is_in_branch = True
            try:
                datasets.note_branch(leaves, path, first, fields := super().members(mapping, path))
            finally:
                self._is_in_branch = False
        return fields.copy()

    def _attributes(self, attributes: dict[str, Any], path: Path) -> Tagged:
        """A state dict has an entry for every module here, and they seldom change."""
        datasets, first = self._datasets, len(self._datasets.records)
        versions = attributes.get("_metadata")
        if len(attributes) > 1 or type(versions) is not OrderedDict or vars(versions):
            return super()._attributes(attributes, path)
        try:
            key = marshal.dumps(list(versions.items()), 2)  # unlike `==`, it tells 1 from 1.0
        except ValueError:  # it holds more than built-in values
            return super()._attributes(attributes, path)
        before, fields = datasets.earlier.attributes.get(path or "", (None, None))
        if fields is None or before != key:
            fields = super()._attributes(attributes, path)
        if len(datasets.records) == first:
            datasets.memo.attributes[path or ""] = key, fields
        return fields

    def _unregistered(self, value: Any, path: Path) -> Node:
        return self._tensor(value, path) if isinstance(value, torch.Tensor) else super()._unregistered(value, path)

    def _state_of(self, stateful: Any, path: Path) -> Any:
        try:
            return state_of(stateful, self._needs_whole_states)
        except NotConsolidated:
            raise UnsupportedTypeError(
                f"{self._file}: {self._describe(path)} has a ZeroRedundancyOptimizer, of whose state this rank holds "
                "only a part. Call h5ckpt.distributed.save(state, directory) on every rank. Or call "
                "consolidate_state_dict() on every rank before each save, and save on rank 0."
            ) from None

    def encode_tree(self, value: Any, path: str = "", *, inline: bool = False) -> Node:
        self._is_deepspeeds_own = type(value) is dict and "ds_version" in value
        tree = super().encode_tree(value, path, inline=inline)
        if self._optimizers and self._modules:
            paths = {
                id(tensor): name for at, module in reversed(self._modules) for name, tensor in _paths_in(module, at)
            }
            for optimizer, node in self._optimizers:
                node["parameters"] = [paths.get(id(tensor)) for tensor in parameters_of(optimizer)]
        return tree

    def _stateful(self, value: Any, state: Any, path: Path) -> Node:
        """An optimizer's state dict numbers its parameters, so the file notes which tensors of a model those are."""
        node = super()._stateful(value, state, path)
        if isinstance(value, torch.nn.Module) and path is not None:
            self._modules.append((path, value))
        elif isinstance(value, torch.optim.Optimizer) and isinstance(node, dict) and has_torch_layout(state, value):
            self._optimizers.append((value, node))
        return node

    def _ordered_dict(self, value: OrderedDict[Any, Any], path: Path) -> Node:
        before, node = self._meta_tensors, super()._ordered_dict(value, path)
        # Only the module knows where offloaded weights are, and its state dict does not show that there are any.
        is_suspect = self._meta_tensors > before and private.module_versions(value) is not None
        if is_suspect and not self._is_quiet and is_any_module_offloaded():
            raise UnsupportedTypeError(
                f"{self._file} was not saved: {self._describe(path)} has tensors on the meta device, without values, "
                "and Accelerate has offloaded a model. Save h5ckpt.AppState(model) in place of its state dict, or "
                "the module itself under a name that ends in .h5."
            )
        is_checked = not self._is_quiet and not self._is_deepspeeds_own and private.module_versions(value) is not None
        if is_checked and has_emptied_weights(value):
            self._refuse_emptied(path)
        return node

    def _refuse_emptied(self, path: Path) -> None:
        if not self._is_deepspeeds_own:  # which has placeholders, beside the files with the shares
            raise UnsupportedTypeError(
                f"{self._file} was not saved: DeepSpeed's ZeRO stage 3 has emptied the weights in "
                f"{self._describe(path)}. Use h5ckpt.deepspeed.background_saves(engine) and its save_checkpoint, or "
                "save within deepspeed.zero.GatheredParameters(model.parameters())."
            )

    def _instance(self, value: Any, path: Path) -> Node:
        hooks = raw.pytree_hooks(type(value))
        if hooks is None:
            return super()._instance(value, path)
        members, context = pytree_members(value, hooks)
        node: Tagged = {"type": "pytree", "class": class_name(type(value)), **self.members(members, path)}
        node["context"] = self.encode(context, None)
        return node

    def _tensor(self, tensor: torch.Tensor, path: Path) -> Node:
        kind = type(tensor)
        if kind not in _ORDINARY_CLASSES and (node := self._in_parts(tensor, path)) is not None:
            return with_flags(node, tensor)
        if kind not in _ORDINARY_CLASSES and hasattr(kind, "__tensor_flatten__"):
            node = self._wrapper(tensor, path)
            return self._pickled(tensor, path) if node is None else with_flags(node, tensor)
        if (node := self._data(tensor, path)) is None:
            return self._pickled(tensor, path)
        if kind not in _ORDINARY_CLASSES:
            node["class"] = class_name(kind)
        attributes = attributes_of(tensor)
        saved_as = attributes.pop(SAVED_AS, {})
        if attributes:
            node["attributes"] = self.members(attributes, None)
        if "class" in saved_as:
            node["class"] = saved_as["class"]
        node = with_flags(node, tensor)
        return {**saved_as, "value": node} if saved_as.get("type") == "registered" else node

    def _in_parts(self, tensor: torch.Tensor, path: Path) -> Tagged | None:
        """The hook for a tensor of which this rank holds only a part, which one file cannot take."""
        for name, module in _SHARDED_CLASSES.items():
            if isinstance(tensor, getattr(sys.modules.get(module), name, ())):
                raise UnsupportedTypeError(
                    f"{self._file}: {self._describe(path)} is a {name}, of which this rank holds only a part. "
                    "Call h5ckpt.distributed.save(state, directory) on every rank, and keep it out of PerRank."
                )
        return None

    def _data(self, tensor: torch.Tensor, path: Path) -> Tagged | None:
        """Return None for a tensor that only pickle can save."""
        values = tensor
        if type(tensor) not in _ORDINARY_CLASSES:
            dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            if dispatches or torch.nn.parameter.is_lazy(tensor) or has_slots(type(tensor)):
                return None
            values = private.as_plain(tensor)
        if is_strided(values):
            return self._dense(values, tensor, path)
        if values.is_nested or values.dim() > MAX_RANK:
            return None
        if values.is_meta and values.layout is torch.strided:
            self._meta_tensors += 1
            geometry: Tagged = {"shape": list(values.shape), "strides": list(values.stride())}
            return {"type": "meta", "dtype": constant_name(values.dtype), **geometry}
        if values.is_quantized:
            return self._quantized(values, path)
        if not values.is_meta and constant_name(values.layout) in SPARSE_PARTS:
            return self._sparse(values.detach(), path)
        return None

    def _dense(self, values: torch.Tensor, original: torch.Tensor, path: Path) -> Tagged:
        return self._tensor_node(self._datasets.add_tensor(values, path), original)

    def _tensor_node(self, index: int, original: torch.Tensor) -> Tagged:
        # One object under two names comes back as one object, which matters for its gradient.
        first = self._datasets.first_name_of(original, index)
        if first == index:
            return {"type": "tensor", "dataset": index}
        return {"type": "tensor", "dataset": index, "same_as": first}

    def _sparse(self, tensor: torch.Tensor, path: Path) -> Tagged:
        node: Tagged = {"type": "sparse", "layout": constant_name(tensor.layout), "shape": list(tensor.shape)}
        if tensor.layout is torch.sparse_coo:
            node["coalesced"], parts = tensor.is_coalesced(), private.uncoalesced_parts(tensor)
        else:
            parts = {name: getattr(tensor, name)() for name in SPARSE_PARTS[node["layout"]]}
        return {**node, **self.members(parts, path)}

    def _quantized(self, tensor: torch.Tensor, path: Path) -> Tagged:
        parts: dict[str, Any] = {"integers": self._integers_of(tensor)}
        if tensor.qscheme() in _PER_TENSOR:
            parts.update(scale=tensor.q_scale(), zero_point=tensor.q_zero_point())
        else:
            scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
            parts.update(scales=scales, zero_points=zero_points, axis=tensor.q_per_channel_axis())
        with self._datasets.without_casts():
            members = self.members(parts, path)
        return {"type": "quantized", "dtype": constant_name(tensor.dtype), "shape": list(tensor.shape), **members}

    def _integers_of(self, quantized: torch.Tensor) -> torch.Tensor:
        return quantized.contiguous().int_repr()

    def _pickle_of(self, value: Any) -> Pickled:
        """Its tensors' bytes stay outside, so they are staged, verified and placed like any others."""
        return super()._pickle_of(value) if self._inline else pickle_apart(value, self.pickle_module)

    def _pickle_node(self, name: str, pickled: Pickled, path: Path) -> Node:
        with self._datasets.without_casts():
            return super()._pickle_node(name, pickled, path)

    def _wrapper(self, tensor: Any, path: Path) -> Tagged | None:
        names, context = tensor.__tensor_flatten__()
        if not all(type(size) is int for size in (*tensor.shape, *tensor.stride())):  # jagged: sizes are symbols
            return None
        with self._datasets.without_casts():
            members = self.members({name: getattr(tensor, name) for name in names}, path)
        geometry: Tagged = {"shape": list(tensor.shape), "strides": list(tensor.stride())}
        name = class_name(type(tensor))
        return {"type": "wrapper", "class": name, **geometry, "context": self.encode(context, None), **members}

    _LEAVES: ClassVar[dict[type, Callable[[Any, Any, Path], Node]]] = {
        **Encoder._LEAVES,
        torch.Tensor: _ordinary,
        torch.nn.Parameter: _ordinary,
        torch.device: lambda self, value, path: {"type": "device", "name": str(value)},
        torch.Size: lambda self, value, path: {"type": "size", "sizes": [encode_int(size) for size in value]},
        **dict.fromkeys(raw.CONSTANT_TYPES, lambda self, value, path: {"type": "torch", "name": constant_name(value)}),
    }
    _CONTAINERS: ClassVar[dict[type, Callable[[Any, Any, Path], Node]]] = {
        **Encoder._CONTAINERS,
        OrderedDict: _ordered_dict,
    }


def _paths_in(module: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in plain_module(module).named_parameters():
        yield join(path, name.replace(f"{private.CHECKPOINTED}.", "")), parameter


def with_flags(node: Tagged, tensor: torch.Tensor) -> Tagged:
    if isinstance(tensor, torch.nn.Parameter):
        node["parameter"] = True
    if tensor.requires_grad:
        node["requires_grad"] = True
    return node


def pytree_members(value: object, hooks: Any) -> tuple[dict[Any, Any], Any]:
    """Return the children of an instance of one of torch's pytree classes, and its context."""
    children, context = hooks.flatten_fn(value)
    children = list(children)
    # Mappings usually give their keys as the context, and those make better names than positions.
    named = type(context) is list and all(type(key) is str for key in context)
    keys = context if named and len(set(context)) == len(context) == len(children) else range(len(children))
    return dict(zip(keys, children, strict=True)), context
