"""Tensors as bytes."""

import math
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch.torch_version import TorchVersion

from h5ckpt._errors import CheckpointError, UnsupportedTypeError
from h5ckpt._format.blocks import box_slices, boxes
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._format.spec import MAX_RANK, Record
from h5ckpt._runtime import system
from h5ckpt._runtime.memory import mapped, view_at
from h5ckpt._tensors import devices, private
from h5ckpt._tree.classes import Unencodable, class_name, find_class, register_type

CPU = torch.device("cpu")
TORCH_DTYPES: dict[str, torch.dtype] = {name: vars(torch)[name] for name in ITEMSIZE if name in vars(torch)}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}

ORDINARY_CLASSES = torch.Tensor, torch.nn.Parameter
MAX_TEMPORARY_BYTES = 4 << 20  # casting or gathering needs a temporary, which this keeps small
# The dtypes that are copied many at a time, and what each passes for. The fused kernel would take 16-bit floats
# through float32, which changes NaNs.
FUSED_DTYPES = {torch.float32: torch.float32, torch.bfloat16: torch.int16, torch.float16: torch.int16}

_MAP_FROM_BYTES = 1 << 16
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_of(record: Record, file: str) -> torch.dtype:
    try:
        return TORCH_DTYPES[record.dtype]
    except KeyError:
        raise UnsupportedTypeError(
            f"{file}: {record.path!r} has dtype {record.dtype}, which torch {torch.__version__} lacks. Upgrade torch."
        ) from None


def can_cast(dtype: torch.dtype) -> bool:
    """Return whether torch casts this floating-point type. Those that pack two values in one it does not."""
    return dtype.is_floating_point and not DTYPE_NAMES[dtype].endswith("_x2")


def is_channels_last(tensor: torch.Tensor) -> bool:
    form = _CHANNELS_LAST.get(tensor.dim())
    return form is not None and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=form)


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    return _CHANNELS_LAST[rank] if channels_last else torch.contiguous_format


def allocate(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = CPU, channels_last: bool = False
) -> torch.Tensor:
    """Return an empty tensor that is about to be filled whole."""
    tensor = torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format(len(shape), channels_last))
    if type(tensor) is not torch.Tensor:
        raise CheckpointError(
            f"A checkpoint cannot be read into a {type(tensor).__name__}, which has no memory. Load it outside that "
            "mode; map_location='meta' reads no values."
        )
    if tensor.is_cpu:
        system.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def allocate_transient(shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool) -> torch.Tensor:
    """Like `allocate`, for what is dropped at once. glibc would keep the memory of each, and reuse little of it."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _MAP_FROM_BYTES:
        return allocate(shape, dtype, CPU, channels_last)
    flat = torch.frombuffer(mapped(nbytes), dtype=dtype)
    return flat.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if channels_last else flat.view(shape)


def allocate_on_disk(shape: tuple[int, ...], dtype: torch.dtype, folder: str | None = None) -> torch.Tensor:
    """Like `allocate`, on the pages of a nameless file, which the system may write out when memory is short."""
    if not (count := math.prod(shape)):
        return allocate(shape, dtype)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".h5ckpt-") as file:
        if hasattr(os, "posix_fallocate"):  # a full disk must show now: a write to the mapping would get SIGBUS
            os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)
        return torch.from_file(file.name, True, count, dtype=dtype, device=CPU).view(shape).detach()


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's memory is exactly its values in C order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def is_ordinary(value: Any) -> bool:
    """Return whether this is a strided tensor or parameter, and no subclass, lazy tensor or sparse one."""
    return type(value) in ORDINARY_CLASSES and value.layout is torch.strided


def is_strided(tensor: torch.Tensor) -> bool:
    """Return whether one dataset can hold a tensor's values."""
    return (
        tensor.layout is torch.strided
        and tensor.dtype in DTYPE_NAMES
        and not (tensor.is_meta or tensor.is_nested)
        and tensor.dim() <= MAX_RANK
    )


def storage_key(tensor: torch.Tensor) -> int:
    """Identify a tensor's storage. Its address would not do: all empty storages have the same."""
    return private.storage_identity(tensor.untyped_storage())


def can_read_into(target: Any) -> bool:
    return (type(target) in ORDINARY_CLASSES and dense_storage(target) is not None) or (
        is_ordinary(target)
        and not (target.is_meta or target.is_quantized or target.is_nested)
        and (not target.numel() or is_in_memory(target))
    )


def dense_storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Return the storage of an ordinary tensor that is contiguous and has memory. It takes few calls."""
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return None
    try:
        first = (memory := tensor.untyped_storage()).data_ptr()
        is_covered = first and tensor.data_ptr() + tensor.nbytes <= first + memory.nbytes()
    except (NotImplementedError, RuntimeError):  # inside a torch.func transform
        return None
    return memory if is_covered and tensor.is_contiguous() else None


def is_in_memory(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's address may be used. Those inside torch.func transforms have none."""
    try:
        return has_memory(tensor) and tensor.untyped_storage().data_ptr() != 0
    except (NotImplementedError, RuntimeError):
        return False


def is_freed(target: torch.Tensor) -> bool:
    """Return whether a wrapper has taken a tensor's memory away. torch's `copy_` would crash on it."""
    local = private.local_tensor(target)
    if not is_ordinary(local) or local.is_nested or local.is_quantized or local.is_meta or not local.numel():
        return False
    try:
        return not has_memory(local)
    except NotImplementedError:  # inside a torch.func transform
        return False


def has_memory(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's storage covers it. Sharding wrappers shrink storages to free them."""
    return (tensor.storage_offset() + reach(tensor)) * tensor.element_size() <= tensor.untyped_storage().nbytes()


def reach(tensor: torch.Tensor) -> int:
    """Count the storage elements from a tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """View a dense CPU tensor, which the caller keeps alive. `.numpy()` would forbid resizing it ever after."""
    return view_at(tensor.data_ptr(), tensor.nbytes) if tensor.numel() else memoryview(bytearray())


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers, which every device can copy, and copies bit for bit."""
    return tensor.view(_SAME_SIZE_INTEGER.get(tensor.element_size(), tensor.dtype))


def copy_exactly(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copy bit for bit, or cast if the dtypes differ. To a GPU this only enqueues the copy."""
    if source.dtype is target.dtype and not any(tensor.is_conj() or tensor.is_neg() for tensor in (source, target)):
        source, target = as_bits(source), as_bits(target)
    target.copy_(source, non_blocking=devices.has_streams(target.device))


def dense_bytes(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor's values, cast to `dtype`, as flat bytes on its own device. Copies only if it must."""
    return flat_bytes(as_bits(tensor.resolve_conj().resolve_neg().to(dtype)).contiguous())


def flat_bytes(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def slabs(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Cover the elements `[start, stop)`, counted in C order, with views, in order."""
    if start == 0 and stop == tensor.numel():
        yield tensor
    elif tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
    else:
        for corner, sizes in boxes(tensor.shape, start, stop):
            yield tensor[box_slices(corner, sizes)]


def span_of(tensor: torch.Tensor) -> torch.Tensor:
    """View the memory from a tensor's first element to its last, gaps included, as a flat tensor."""
    span = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return span.set_(tensor.untyped_storage(), tensor.storage_offset(), (reach(tensor),), (1,))  # type: ignore[call-overload]


def flat_tensor(storage: torch.UntypedStorage, dtype: torch.dtype | None) -> torch.Tensor:
    """Return all of a storage as a tensor, of this dtype if it can be."""
    if dtype not in DTYPE_NAMES or storage.nbytes() % dtype.itemsize:
        dtype = torch.uint8
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)  # type: ignore[call-overload, no-any-return]


def on_storage(storage: torch.UntypedStorage, like: torch.Tensor, offset: int) -> torch.Tensor:
    """Return a plain tensor on `storage` with the shape, strides, dtype and sign bits of `like`."""
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    tensor.set_(storage, offset, like.shape, like.stride())  # type: ignore[call-overload]
    private.copy_sign_bits(like, tensor)
    return tensor


# torch's classes and constants, as files name them.


CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)


def constant_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def find_constant(name: str) -> Any:
    value = vars(torch)[name]
    if not isinstance(value, CONSTANT_TYPES):
        raise ValueError(f"torch.{name} is not a constant")
    return value


def pytree_hooks(cls: type) -> Any | None:
    """Return torch's flatten and unflatten hooks for a class. The standard containers have nodes of their own."""
    standard = not isinstance(cls, type) or cls.__module__ in ("builtins", "collections")
    return None if standard else private.pytree_hooks().get(cls)


def find_pytree_hooks(name: str) -> Any | None:
    classes = [cls for cls in list(private.pytree_hooks()) if pytree_hooks(cls) and class_name(cls) == name]
    return pytree_hooks(classes[-1]) if classes else None


def safe_globals() -> dict[str, Any]:
    """Return what the program has allowed for `torch.load`, by the names that pickles use."""
    entries = torch.serialization.get_safe_globals()
    pairs = (
        entry if isinstance(entry, tuple) else (entry, f"{entry.__module__}.{entry.__qualname__}") for entry in entries
    )
    return {name: value for value, name in pairs}


def find_tensor_subclass(name: str, trusted: bool) -> type[torch.Tensor] | None:
    """Return a tensor subclass, if the program has allowed it for `torch.load`, or trusts the file."""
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
