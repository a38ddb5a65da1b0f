"""Pickles objects apart from the bytes of their tensors, as `torch.save` does."""

import functools
import io
from typing import Any

import torch

from h5ckpt._tensors import private
from h5ckpt._tensors.classes import constant_name, find_constant
from h5ckpt._tensors.lazy import LazyTensor, in_memory
from h5ckpt._tensors.raw import DTYPE_NAMES
from h5ckpt._tree.stand_ins import SAVED_AS, Pickled, StandIn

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
    saved_as = (
        value._saved_as if isinstance(value, StandIn) else isinstance(value, torch.Tensor) and vars(value).get(SAVED_AS)
    )
    if saved_as:
        name = saved_as.get("class") or saved_as["name"]
        raise TypeError(f"it holds a stand-in for {name}. Import that class before loading, with allow_pickle=True")
    if isinstance(value, LazyTensor):
        in_memory(value)  # or each pickle would read it into a storage of its own
    return None


def flat_tensor(storage: torch.UntypedStorage, dtype: torch.dtype | None) -> torch.Tensor:
    """Return all of a storage as a tensor, of this dtype if it can be."""
    if dtype not in DTYPE_NAMES or storage.nbytes() % dtype.itemsize:
        dtype = torch.uint8
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)  # type: ignore[call-overload, no-any-return]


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
        if (position := positions.setdefault((private.storage_identity(found[0]), found[1]), len(storages))) == len(
            storages
        ):
            storages.append((flat_tensor(*found), None if found[1] is None else constant_name(found[1])))
        return position

    return Pickled(dumps(value, persistent_id, pickle_module, 4), storages)
