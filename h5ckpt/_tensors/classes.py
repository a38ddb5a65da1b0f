"""torch's classes and constants, as files name them."""

from typing import Any

import torch
from torch.torch_version import TorchVersion

from h5ckpt._tensors import devices, private
from h5ckpt._tree.classes import class_name, find_class
from h5ckpt._tree.registry import Unencodable, register_type

CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
COMPRESSED_SPARSE_PARTS = {
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}


def constant_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def find_constant(name: str) -> Any:
    value = vars(torch)[name]
    if not isinstance(value, CONSTANT_TYPES):
        raise ValueError(f"torch.{name} is not a constant")
    return value


def pytree_hooks(cls: type) -> Any | None:
    """Give torch's flatten and unflatten hooks for a class. The standard containers have nodes of their own."""
    standard = not isinstance(cls, type) or cls.__module__ in ("builtins", "collections")
    return None if standard else private.pytree_hooks().get(cls)


def find_pytree_hooks(name: str) -> Any | None:
    classes = [cls for cls in list(private.pytree_hooks()) if pytree_hooks(cls) and class_name(cls) == name]
    return pytree_hooks(classes[-1]) if classes else None


def safe_globals() -> dict[str, Any]:
    """Give what the program has allowed for `torch.load`, by the names that pickles use."""
    entries = torch.serialization.get_safe_globals()
    pairs = (
        entry if isinstance(entry, tuple) else (entry, f"{entry.__module__}.{entry.__qualname__}") for entry in entries
    )
    return {name: value for value, name in pairs}


def find_tensor_subclass(name: str, trusted: bool) -> type[torch.Tensor] | None:
    """Give a tensor subclass, if the program has allowed it for `torch.load`, or trusts the file."""
    found = next((cls for cls in safe_globals().values() if isinstance(cls, type) and class_name(cls) == name), None)
    if found is None and trusted:
        found = find_class(name)
    return found if found is not None and issubclass(found, torch.Tensor) else None


def _generator(saved: dict[str, Any]) -> torch.Generator:
    device = torch.device(saved["device"])
    if not devices.is_present(device):
        raise Unencodable
    return torch.Generator(device).set_state(saved["state"].cpu())


register_type(TorchVersion, "torch.version", lambda version: "".join(version), TorchVersion)
register_type(
    torch.Generator, "torch.Generator", lambda g: {"device": str(g.device), "state": g.get_state()}, _generator
)
