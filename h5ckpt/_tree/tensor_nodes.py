"""Nodes for tensors of every kind: dense, sparse, quantized, meta and subclassed."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from h5ckpt._errors import UnsupportedTypeError
from h5ckpt._format.records import MAX_RANK, checked_shape
from h5ckpt._tensors.lazy import LazyTensor, attributes_of, plain
from h5ckpt._tensors.raw import CPU, DTYPE_NAMES
from h5ckpt._tree import classes, scalars
from h5ckpt._tree.datasets import Datasets
from h5ckpt._tree.scalars import Node

Path = str | None

_ORDINARY_CLASSES = (torch.Tensor, torch.nn.Parameter, LazyTensor)
_SHARDED_CLASSES = {"DTensor": "torch.distributed.tensor", "ShardedTensor": "torch.distributed._shard.sharded_tensor"}
_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
_COMPRESSED_PARTS = {
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}
_PER_TENSOR = (torch.per_tensor_affine, torch.per_tensor_symmetric)
_PACKED_QUANTIZED = {torch.quint4x2: 2, torch.quint2x4: 4}
_QUANTIZED_INTEGERS = {torch.qint8: torch.int8, torch.qint32: torch.int32}


def _name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def _is_strided(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and tensor.dtype in DTYPE_NAMES
        and not (tensor.is_meta or tensor.is_nested)
        and tensor.dim() <= MAX_RANK
    )


class TensorEncoder:
    def __init__(
        self,
        file: str,
        datasets: Datasets,
        encode: Callable[[Any, Path], Node],
        members: Callable[[Mapping[Any, Any], Path], dict[str, Node]],
    ) -> None:
        self._file, self._datasets, self._encode, self._members = file, datasets, encode, members
        self._first_seen: dict[tuple[int, int], int] = {}

    def encode_ordinary(self, tensor: torch.Tensor, path: Path) -> Node | None:
        """The quick way for nearly all tensors. Gives None for the others."""
        if tensor.requires_grad or tensor.__dict__ or not _is_strided(tensor):
            return None
        return self._dense(tensor, tensor, path)

    def encode(self, tensor: torch.Tensor, path: Path) -> Node | None:
        """Give None for a tensor that only pickle can save."""
        kind = type(tensor)
        if kind not in _ORDINARY_CLASSES and hasattr(kind, "__tensor_flatten__"):
            self._refuse_sharded(tensor, path)
            wrapper = self._wrapper(tensor, path)
            return wrapper and self._with_flags(wrapper, tensor)
        node = self._data(tensor, path)
        if node is None:
            return None
        if kind not in _ORDINARY_CLASSES:
            node["class"] = classes.class_name(kind)
        if attributes := attributes_of(tensor):
            node["attributes"] = self._members(attributes, None)
        return self._with_flags(node, tensor)

    def _data(self, tensor: torch.Tensor, path: Path) -> Node | None:
        values = tensor
        if type(tensor) not in _ORDINARY_CLASSES:
            self._refuse_sharded(tensor, path)
            if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(
                tensor
            ):
                return None
            with torch._C.DisableTorchFunctionSubclass():
                values = tensor.detach().as_subclass(torch.Tensor)
        if _is_strided(values):
            return self._dense(values, tensor, path)
        if values.is_nested or values.dim() > MAX_RANK:
            return None
        if values.is_meta and values.layout is torch.strided:
            return {
                "type": "meta",
                "dtype": _name(values.dtype),
                "shape": list(values.shape),
                "strides": list(values.stride()),
            }
        if values.is_quantized:
            return self._quantized(values, path)
        if not values.is_meta and (values.layout is torch.sparse_coo or values.layout in _COMPRESSED_PARTS):
            return self._sparse(values.detach(), path)
        return None

    @staticmethod
    def _with_flags(node: Node, tensor: torch.Tensor) -> Node:
        if isinstance(tensor, torch.nn.Parameter):
            node["parameter"] = True
        if tensor.requires_grad:
            node["requires_grad"] = True
        return node

    def _dense(self, values: torch.Tensor, original: torch.Tensor, path: Path) -> Node:
        index = self._datasets.add_tensor(values, path)
        if values is not original:
            self._datasets.keep_alive(original)
        node = {"type": "tensor", "dataset": index}
        link = self._datasets.records[index].link
        # One object under two names comes back as one object, which matters for its gradient.
        key = id(original), index if link is None else link
        first = self._first_seen.setdefault(key, index)
        if first != index:
            node["same_as"] = first
        return node

    def _sparse(self, tensor: torch.Tensor, path: Path) -> Node:
        node: Node = {"type": "sparse", "layout": _name(tensor.layout), "shape": list(tensor.shape)}
        if tensor.layout is torch.sparse_coo:
            node["coalesced"] = tensor.is_coalesced()
            parts = {"indices": tensor._indices(), "values": tensor._values()}
        else:
            parts = {name: getattr(tensor, name)() for name in _COMPRESSED_PARTS[tensor.layout]}
        return {**node, **self._members(parts, path)}

    def _quantized(self, tensor: torch.Tensor, path: Path) -> Node:
        parts: dict[str, Any] = {"integers": tensor.contiguous().int_repr()}
        if tensor.qscheme() in _PER_TENSOR:
            parts.update(scale=tensor.q_scale(), zero_point=tensor.q_zero_point())
        else:
            scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
            parts.update(scales=scales, zero_points=zero_points, axis=tensor.q_per_channel_axis())
        with self._datasets.without_casts():
            return {
                "type": "quantized",
                "dtype": _name(tensor.dtype),
                "shape": list(tensor.shape),
                **self._members(parts, path),
            }

    def _wrapper(self, tensor: Any, path: Path) -> Node | None:
        names, context = tensor.__tensor_flatten__()
        if not all(type(size) is int for size in (*tensor.shape, *tensor.stride())):  # jagged: sizes are symbols
            return None
        with self._datasets.without_casts():
            members = self._members({name: getattr(tensor, name) for name in names}, path)
        geometry = {"shape": list(tensor.shape), "strides": list(tensor.stride())}
        name = classes.class_name(type(tensor))
        return {"type": "wrapper", "class": name, **geometry, "context": self._encode(context, None), **members}

    def _refuse_sharded(self, tensor: torch.Tensor, path: Path) -> None:
        for name, module in _SHARDED_CLASSES.items():
            if isinstance(tensor, getattr(sys.modules.get(module), name, ())):
                raise UnsupportedTypeError(
                    f"{self._file}: {path or 'the saved object'!r} is a {name}, of which this rank holds only a part. "
                    "Call h5ckpt.distributed.save(state, directory) on every rank."
                )


def build_meta(node: Node) -> torch.Tensor:
    shape, strides = checked_shape(node["shape"]), checked_shape(node["strides"])
    return torch.empty_strided(shape, strides, dtype=scalars.decode_torch_constant(node["dtype"]), device="meta")


def build_sparse(node: Node, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    layout, shape = scalars.decode_torch_constant(node["layout"]), checked_shape(node["shape"])
    values = parts["values"]
    # Unchecked indices would let a file make torch read and write out of bounds.
    options: dict[str, Any] = {"device": values.device, "check_invariants": not values.is_meta}
    if layout is torch.sparse_coo:
        coalesced = node["coalesced"] is True
        return torch.sparse_coo_tensor(plain(parts["indices"]), plain(values), shape, is_coalesced=coalesced, **options)
    compressed, indices, values = (plain(parts[name]) for name in _COMPRESSED_PARTS[layout])
    return torch.sparse_compressed_tensor(compressed, indices, values, shape, layout=layout, **options)


def build_quantized(node: Node, parts: dict[str, Any]) -> torch.Tensor:
    dtype, shape = scalars.decode_torch_constant(node["dtype"]), checked_shape(node["shape"])
    integers = plain(parts["integers"])
    if integers.is_meta:  # torch has no quantized meta tensors
        return torch.empty(shape, dtype=integers.dtype, device="meta")
    count = torch.Size(shape).numel()
    if integers.dtype is not _QUANTIZED_INTEGERS.get(dtype, torch.uint8) or not (
        integers.numel() <= count <= integers.numel() * _PACKED_QUANTIZED.get(dtype, 1)
    ):
        raise ValueError("a quantized tensor does not match its integers")
    if "scale" in parts:
        scale, zero_point = parts["scale"], parts["zero_point"]
        tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, dtype=dtype, device=CPU)
    else:
        scales, zero_points, axis = plain(parts["scales"]).cpu(), plain(parts["zero_points"]).cpu(), parts["axis"]
        if axis < 0 or not scales.shape == zero_points.shape == (shape[axis],):
            raise ValueError("a quantized tensor does not match its scales")
        tensor = torch._empty_per_channel_affine_quantized(
            shape, scales=scales, zero_points=zero_points, axis=axis, dtype=dtype, device=CPU
        )
    raw = torch.empty(0, dtype=integers.dtype, device=CPU).set_(tensor.untyped_storage())  # type: ignore[call-overload]
    raw.zero_()[: integers.numel()] = integers.reshape(-1)
    return tensor.to(integers.device)
