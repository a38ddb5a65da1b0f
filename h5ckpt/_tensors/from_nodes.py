"""Decodes what needs torch: its constants, and tensors of every kind."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from h5ckpt._format.dtypes import QUANTIZED_INTEGERS, SPARSE_PARTS
from h5ckpt._format.nodes import Tagged
from h5ckpt._format.spec import checked_shape
from h5ckpt._tensors import private
from h5ckpt._tensors.lazy import LazyTensor, in_memory
from h5ckpt._tensors.raw import CPU, TORCH_DTYPES, find_constant, find_pytree_hooks, find_tensor_subclass
from h5ckpt._tensors.to_nodes import storage_of
from h5ckpt._tree.decoding import Decoder, with_state
from h5ckpt._tree.scalars import decode_inner

_ALLOW_SUBCLASS = "Import it, and allow it with torch.serialization.add_safe_globals or allow_pickle=True"
_PACKED_QUANTIZED = {torch.quint4x2: 2, torch.quint2x4: 4}


class TorchDecoder(Decoder):
    def _dressed(self, tensor: torch.Tensor, node: Tagged) -> torch.Tensor:
        cls = find_tensor_subclass(node["class"], self._allow_pickle) if "class" in node else None
        if cls is not None and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            tensor = private.as_subclass(cls, in_memory(tensor), node.get("requires_grad") is True)
        else:
            tensor = _with_flags(tensor, node)
            if "class" in node:
                self._stand_in({"type": "tensor", "class": node["class"]}, tensor, "a plain tensor", _ALLOW_SUBCLASS)
        attributes = self._attributes(node)
        if isinstance(tensor, LazyTensor):
            attributes.pop("_backing", None)
        return with_state(tensor, attributes)

    def _wrapper(self, node: Tagged) -> Any:
        placeholders = self.placeholders
        inner, context = self._members(node), self._decode(node["context"])
        cls: Any = find_tensor_subclass(node["class"], self._allow_pickle)
        if not hasattr(cls, "__tensor_unflatten__") or self.placeholders > placeholders:
            return self._stand_in(node, inner, "a dict of its inner tensors", _ALLOW_SUBCLASS, context=context)
        inner = {name: in_memory(tensor) for name, tensor in inner.items()}
        geometry = torch.Size(checked_shape(node["shape"])), checked_shape(node["strides"])
        return _with_flags(self._call(node["class"], cls.__tensor_unflatten__, inner, context, *geometry), node)

    def _quantized(self, node: Tagged) -> torch.Tensor:
        parts, integers = self._members(node), node["values"][node["keys"].index("integers")]
        if self._store.records[integers["dataset"]].link is not None:  # type: ignore[index, call-overload]
            raise ValueError("a quantized tensor is tied")  # each is a copy, so ties would multiply the memory
        return self._dressed(_build_quantized(node, parts), node)

    def _storage(self, flat: torch.Tensor, dtype: str | None) -> Any:
        return storage_of(flat, dtype)

    def _unflatten_hook(self, name: str) -> Callable[[list[Any], Any], Any] | None:
        hooks = find_pytree_hooks(name)
        return None if hooks is None else hooks.unflatten_fn

    _DECODERS: ClassVar[dict[str, Callable[[Any, Tagged], Any]]] = {
        **Decoder._DECODERS,
        "torch": lambda self, node: find_constant(node["name"]),
        "device": lambda self, node: torch.device(node["name"]),
        "size": lambda self, node: torch.Size([decode_inner(size) for size in node["sizes"]]),
        "meta": lambda self, node: self._dressed(_build_meta(node), node),
        "sparse": lambda self, node: self._dressed(_build_sparse(node, self._members(node)), node),
        "quantized": _quantized,
        "wrapper": _wrapper,
        "registered": lambda self, node: self._rebuilt(node, self._decode(node["value"])),
    }


def _with_flags(tensor: torch.Tensor, node: Tagged) -> torch.Tensor:
    requires_grad = node.get("requires_grad") is True
    if node.get("parameter") is not True:
        return tensor.requires_grad_() if requires_grad else tensor
    if not isinstance(tensor, LazyTensor):
        return torch.nn.Parameter(tensor, requires_grad)
    tensor._saved_as_parameter = True  # `nn.Parameter(tensor)` would read it
    return tensor.requires_grad_(requires_grad)


def _build_meta(node: Tagged) -> torch.Tensor:
    shape, strides = checked_shape(node["shape"]), checked_shape(node["strides"])
    return torch.empty_strided(shape, strides, dtype=find_constant(node["dtype"]), device="meta")


def _build_sparse(node: Tagged, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    layout, shape = find_constant(node["layout"]), checked_shape(node["shape"])
    values = parts["values"]
    # Unchecked indices would let a file make torch read and write out of bounds.
    options: dict[str, Any] = {"device": values.device, "check_invariants": not values.is_meta}
    if layout is torch.sparse_coo:
        coalesced = node["coalesced"] is True
        return torch.sparse_coo_tensor(
            in_memory(parts["indices"]), in_memory(values), shape, is_coalesced=coalesced, **options
        )
    compressed, indices, values = (in_memory(parts[name]) for name in SPARSE_PARTS[node["layout"]])
    return torch.sparse_compressed_tensor(compressed, indices, values, shape, layout=layout, **options)


def _build_quantized(node: Tagged, parts: dict[str, Any]) -> torch.Tensor:
    dtype, shape = find_constant(node["dtype"]), checked_shape(node["shape"])
    integers = in_memory(parts["integers"])
    if integers.is_meta:  # torch has no quantized meta tensors
        return torch.empty(shape, dtype=integers.dtype, device="meta")
    count = torch.Size(shape).numel()
    if integers.dtype is not TORCH_DTYPES[QUANTIZED_INTEGERS.get(node["dtype"], "uint8")] or not (
        integers.numel() <= count <= integers.numel() * _PACKED_QUANTIZED.get(dtype, 1)
    ):
        raise ValueError("a quantized tensor does not match its integers")
    if "scale" in parts:
        tensor = private.empty_quantized(shape, dtype, scale=parts["scale"], zero_point=parts["zero_point"])
    else:
        scales, zero_points = in_memory(parts["scales"]).cpu(), in_memory(parts["zero_points"]).cpu()
        axis = parts["axis"]
        if axis < 0 or not scales.shape == zero_points.shape == (shape[axis],):
            raise ValueError("a quantized tensor does not match its scales")
        tensor = private.empty_quantized(shape, dtype, scales=scales, zero_points=zero_points, axis=axis)
    raw = torch.empty(0, dtype=integers.dtype, device=CPU).set_(tensor.untyped_storage())  # type: ignore[call-overload]
    raw.zero_()[: integers.numel()] = integers.reshape(-1)
    return tensor.to(integers.device)
