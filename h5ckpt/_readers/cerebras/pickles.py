"""Reads the pickles in a Cerebras file with a fixed list of harmless globals, importing nothing."""

import io
import pickle
import pickletools
from collections import OrderedDict
from typing import Any

import torch

from h5ckpt._tree.placeholder import Placeholder
from h5ckpt._tree.scalars import decode_torch_constant


class _Listed(pickle.Unpickler):
    def __init__(self, data: bytes, known: dict[tuple[str, str], Any]) -> None:
        for operation, argument, _ in pickletools.genops(data):
            # Extension codes bypass `find_class`, and a large memo number allocates that many slots.
            if operation.name.startswith("EXT") or ("PUT" in operation.name and (argument or 0) > len(data)):
                raise pickle.UnpicklingError(f"{operation.name} is not allowed")
        super().__init__(io.BytesIO(data))
        self._known = known

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._known:
            return self._known[module, name]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return decode_torch_constant(name)
        raise pickle.UnpicklingError(f"{module}.{name}")


class _Sealed:
    """A callable that a pickle cannot set attributes on, as it could on a function."""

    __slots__ = ("_function",)

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __setstate__(self, state: Any) -> None:
        raise pickle.UnpicklingError("a function cannot be given state")


class TreeNode:
    """Takes the place of torch's TreeSpec, whose fields have changed since."""

    state: dict[str, Any]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.state = state


def read_tree(data: bytes) -> Any:
    """Give the pickled tree as `TreeNode`s, whose container types are their names."""
    known = {
        ("torch.utils._pytree", "TreeSpec"): TreeNode,
        ("torch.utils._pytree", "LeafSpec"): TreeNode,
        ("dill._dill", "_load_type"): _Sealed(lambda name: f"builtins.{name}"),
        ("collections", "OrderedDict"): "collections.OrderedDict",
    }
    return _Listed(data, known).load()


def _storage_from_bytes(data: bytes) -> Any:
    # torch's own function of this name unpickles without restriction.
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _rebuild_tensor(storage: Any, offset: int, shape: Any, strides: Any, requires_grad: bool, *_: Any) -> torch.Tensor:
    whole = torch.empty(0, dtype=storage.dtype, device="cpu").set_(storage._untyped_storage)
    return whole.as_strided(shape, strides, offset).requires_grad_(requires_grad)  # this checks the bounds


def _bytearray(data: bytes = b"") -> bytearray:
    return bytearray(memoryview(data))  # never a count, which would allocate


_TYPES = {"complex": complex, "set": set, "frozenset": frozenset, "slice": slice, "bytearray": _bytearray}
_VALUE_GLOBALS = {
    name: _Sealed(function)
    for name, function in {
        ("torch", "device"): torch.device,
        ("torch", "Size"): torch.Size,
        ("collections", "OrderedDict"): OrderedDict,
        ("dill._dill", "_load_type"): lambda name: _Sealed(_TYPES[name]),
        ("torch._utils", "_rebuild_parameter"): lambda data, requires_grad, _: torch.nn.Parameter(data, requires_grad),
        ("torch._utils", "_rebuild_tensor_v2"): _rebuild_tensor,
        ("torch.storage", "_load_from_bytes"): _storage_from_bytes,
        **{("builtins", name): kind for name, kind in _TYPES.items()},
    }.items()
}


def read_value(data: bytes) -> Any:
    """Give a pickled leaf if it is harmless, and otherwise a placeholder that keeps its bytes."""
    try:
        value = _Listed(data, _VALUE_GLOBALS).load()
        if not isinstance(value, _Sealed):
            return value
        name = "class"
    except Exception as error:
        name = str(error)[:100] if isinstance(error, pickle.UnpicklingError) else "object"
    return Placeholder("", name, data)
