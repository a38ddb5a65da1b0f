"""Every private name of torch that the package uses. tests/project/test_private_names.py has a test for each.

Lazy tensors also define hooks that torch looks for on them: `_is_param`, `_typed_storage` and `__torch_dispatch__`.
"""

import ctypes
import datetime
import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.utils import _pytree

from h5ckpt._runtime.patches import Patch

Subclass = TypeVar("Subclass", bound=torch.Tensor)

tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
# Unlike `torch.compiler.disable`, this imports the compiler only at the first call.
never_compiled: Callable[[Callable[..., None]], Callable[..., None]] = torch._disable_dynamo
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
# The names under which wrappers keep the module that they wrap.
COMPILED, CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"
# The functions that `torch.save` names for a tensor's data, for its class and attributes, and for a parameter.
REBUILD_TYPED, REBUILD_UNTYPED = torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3
REBUILD_AS_CLASS, REBUILD_PARAMETER = torch._tensor._rebuild_from_type_v2, torch._utils._rebuild_parameter_with_state
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# torch's own method for loading one module's part of a state dict.
STOCK_LOADER = getattr(torch.nn.Module._load_from_state_dict, "__code__", None)
# The function inside `load_state_dict` that calls that loader for a module, and then itself for each child.
_STOCK_WALK = [
    code for code in torch.nn.Module.load_state_dict.__code__.co_consts if getattr(code, "co_name", None) == "load"
]
# The fused copy counts elements in 32 bits in the older versions of torch (pytorch/pytorch#156261).
MAX_FUSED_ELEMENTS = 1 << 30


# Tensors


def version(tensor: torch.Tensor) -> int:
    """Count the in-place writes that autograd has seen."""
    return tensor._version


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Autograd makes tensors of zeros that have no memory."""
    return tensor._is_zerotensor()


def dispatch_keys(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def storage_identity(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def untyped(storage: Any) -> torch.UntypedStorage:
    return getattr(storage, "_untyped_storage", storage)


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    """Return the wrapper that torch's functions for rebuilding a tensor take."""
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


def unowned(flat: torch.Tensor) -> torch.Tensor:
    """Return a tensor on the same memory that does not keep it allocated."""
    storage = torch._C._construct_storage_from_data_pointer(flat.data_ptr(), flat.device, flat.nbytes)
    return flat.new_empty(0).set_(storage, 0, flat.shape, (1,))  # type: ignore[call-overload, no-any-return]


def copy_sign_bits(source: torch.Tensor, target: torch.Tensor) -> None:
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Enqueue many copies in one call. Within one device, none may have more than `MAX_FUSED_ELEMENTS`."""
    if targets:
        torch._foreach_copy_(targets, sources, non_blocking=True)  # type: ignore[arg-type]


@functools.cache
def cuda_runtime_function(name: str) -> Callable[..., int] | None:
    """Find a function that torch does not wrap, in the very runtime that torch is linked with."""
    with suppress(OSError, AttributeError):
        return getattr(ctypes.CDLL(torch._C.__file__), ("hip" if torch.version.hip else "cuda") + name)
    return None


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor inside a DTensor, and any other as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def uncoalesced_parts(sparse: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"indices": sparse._indices(), "values": sparse._values()}


def empty_quantized(shape: Sequence[int], dtype: torch.dtype, **scheme: Any) -> torch.Tensor:
    make: Any = torch._empty_affine_quantized if "scale" in scheme else torch._empty_per_channel_affine_quantized
    return make(shape, dtype=dtype, device="cpu", **scheme)


# Subclasses and dispatch


def as_subclass(cls: type[Subclass], tensor: torch.Tensor, requires_grad: bool = False) -> Subclass:
    """Unlike the public method, this gives a leaf."""
    return torch.Tensor._make_subclass(cls, tensor, requires_grad)  # type: ignore[arg-type, return-value]


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach().as_subclass(torch.Tensor)


def make_wrapper(cls: type[Subclass], shape: Any, strides: Any, offset: Any, dtype: torch.dtype) -> Subclass:
    """Return a CPU tensor without memory. C code that skips dispatch raises on it instead of crashing."""
    tensor: Any = torch.Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device="cpu")  # type: ignore[arg-type]
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def take_storage(wrapper: torch.Tensor, plain: torch.Tensor) -> None:
    """Have a wrapper take the storage and geometry of a plain tensor, unseen by dispatch and autograd."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():  # type: ignore[attr-defined]
        torch.Tensor.set_(wrapper, plain.untyped_storage(), plain.storage_offset(), plain.shape, plain.stride())  # type: ignore[call-overload]


def schema_of(operator: Any) -> Any:
    return operator._schema


def has_kernel(operator: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def decomposed(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def before_data_assignment(hook: Callable[[torch.Tensor], None]) -> torch.library.Library:
    """Have `tensor.data = source` call `hook(source)` first, for as long as the result lives."""
    compatible = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(keys: Any, target: torch.Tensor, source: torch.Tensor) -> bool:
        hook(source)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # type: ignore[attr-defined]
            return decomposed(compatible, target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", kernel, "PythonTLSSnapshot", with_keyset=True)
    return library


def pytree_hooks() -> dict[Any, Any]:
    """Return torch's registry of classes with `flatten_fn` and `unflatten_fn`."""
    return _pytree.SUPPORTED_NODES


# Modules


def has_own_loader(module: torch.nn.Module) -> bool:
    """Return whether a module's class does more than copy tensors when it loads its own part of a state dict."""
    loader, norm = type(module)._load_from_state_dict, torch.nn.modules.batchnorm._NormBase
    return loader is not torch.nn.Module._load_from_state_dict and loader is not norm._load_from_state_dict


def loading_call(loader: FrameType) -> object:
    """Return an object that stands for the `load_state_dict` call to which a frame of the stock loader belongs."""
    return loader.f_locals.get("error_msgs")


def copies_to_come(loader: FrameType) -> tuple[list[tuple[Any, Any]], bool]:
    """List the targets and sources that `load_state_dict` will copy, from the one that `loader` is copying now.

    The list ends where a hook or an override could run. Also returns whether it reaches the end of the call.
    """
    copies: list[tuple[Any, Any]] = []

    def add_own(module: torch.nn.Module, state: Any, prefix: str, first: str | None = None) -> bool:
        tensors, unsaved = module._parameters | module._buffers, module._non_persistent_buffers_set
        names = list(tensors)
        for name in names[0 if first is None else names.index(first) :]:
            if tensors[name] is not None and name not in unsaved and prefix + name in state:
                copies.append((tensors[name], state[prefix + name]))
        return type(module).set_extra_state is torch.nn.Module.set_extra_state

    def add_children(module: torch.nn.Module, state: Any, prefix: str, after: str | None = None) -> bool:
        names = list(module._modules)
        for name in names[0 if after is None else names.index(after) + 1 :]:
            if (child := module._modules[name]) is None:
                continue
            if child._load_state_dict_pre_hooks or has_own_loader(child) or "_load_from_state_dict" in vars(child):
                return False
            if versions and versions.get(prefix + name, {}).get("assign_to_params_buffers"):  # left by an earlier call
                return False
            if not (add_own(child, state, f"{prefix}{name}.") and add_children(child, state, f"{prefix}{name}.")):
                return False
        return not module._load_state_dict_post_hooks

    try:
        here, frame, is_innermost = loader.f_locals, loader.f_back, True
        if not add_own(here["self"], here["state_dict"], here["prefix"], here["name"]):
            return copies, False
        while frame is not None and frame.f_code in _STOCK_WALK:
            here = frame.f_locals
            versions, after = here["metadata"], None if is_innermost else here["name"]
            if not add_children(here["module"], here["local_state_dict"], here["prefix"], after):
                return copies, False
            frame, is_innermost = frame.f_back, False
    except (KeyError, ValueError):  # this version of torch has other variables
        return [], False
    return copies, not is_innermost


def has_load_hooks(module: torch.nn.Module) -> bool:
    """That of an activation checkpointing wrapper only puts its prefix back, and does not count."""
    return len(module._load_state_dict_pre_hooks) > (CHECKPOINTED in module._modules)


def has_hooks_after_loading(module: torch.nn.Module) -> bool:
    return bool(module._load_state_dict_post_hooks)


def submodules(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def tensor_slots(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dicts in which a module keeps its own parameters and buffers."""
    return module._parameters, module._buffers


def module_versions(state: Any) -> Any:
    return getattr(state, "_metadata", None)


def set_module_versions(state: Any, versions: Any) -> None:
    state._metadata = versions


# Optimizers


def casts_state_with_a_warning() -> bool:
    """Return whether `Optimizer.load_state_dict` warns of its casts, as newer versions do until the user chooses."""
    if not hasattr(torch.optim, "preserve_state_dtype_on_load"):
        return False
    return vars(sys.modules[torch.optim.Optimizer.__module__])["_preserve_state_dtype_on_load"].get() is None


# Processes


def timeout_of(group: Any) -> datetime.timedelta | None:
    with suppress(AttributeError, RuntimeError):
        return group._get_backend(torch.device(group._device_types[0])).options._timeout
    return None


def store_of(group: Any) -> Any:
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def new_gloo(store: Any, rank: int, size: int, timeout: datetime.timedelta, interface: str, address: str | None) -> Any:
    """Listen on an interface, or else at an address, or else on loopback."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    where: dict[str, Any] = {"interface": interface} if interface else {"hostname": address or "127.0.0.1"}
    if "lazy_init" in gloo.create_device.__doc__:  # before torch 2.8, each rank connects to every other at once
        where["lazy_init"] = True
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [gloo.create_device(**where)], timeout, 1
    return gloo(store, rank, size, options)


def flatten_as_dcp(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the items of a state under DCP's names for them, and the keys that lead to each."""
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    return flatten_state_dict(state)


def start_loader_workers_through(wrapper: Callable[..., None]) -> Callable[[], None]:
    """Have new DataLoader workers run `wrapper(*arguments)`, which must pickle. Returns the way to undo that."""
    from torch.utils.data._utils import worker

    previous, worker._worker_loop = worker._worker_loop, wrapper

    def undo() -> None:
        if worker._worker_loop is wrapper:
            worker._worker_loop = previous

    return undo


def run_loader_worker(after_torchs_handlers: Callable[[], None], *arguments: Any) -> None:
    """In a worker process, do what `wrapper` has taken the place of."""
    from torch.utils.data._utils import signal_handling

    set_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers_and_ours() -> None:
        set_handlers()
        after_torchs_handlers()

    signal_handling._set_worker_signal_handlers = set_handlers_and_ours  # type: ignore[assignment]
    loader_worker_loop()(*arguments)


@functools.cache
def loader_worker_loop() -> Callable[..., None]:
    """Return torch's own loop. The first call comes before it is wrapped."""
    from torch.utils.data._utils import worker

    return worker._worker_loop


def overlook_dead_loader_workers() -> Callable[[], None]:
    """Keep torch's SIGCHLD handler from raising in the main thread. Return the undo."""
    from torch.utils.data._utils import signal_handling

    return Patch(signal_handling, "_error_if_any_worker_fails", lambda _: None).undo


def arguments_of_dcp_save() -> dict[str, Any] | None:
    """Return those of the `dcp.save` or `dcp.async_save` within which this thread runs, if any."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_dcp = frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict_saver"
        if is_dcp and frame.f_code.co_name in ("save", "async_save"):
            return frame.f_locals
        frame = frame.f_back
    return None


def split_like(placement: Any, indices: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Return each rank's share of the indices of one dimension. Versions of torch split uneven strides differently."""
    stride = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(0, **stride)._split_tensor(indices, count, with_padding=False)[0]
