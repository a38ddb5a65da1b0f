"""Puts the simulator in CUDA's place. This rests on private parts of torch, and on a Linux symbol name."""

import ctypes
import functools
import os
import types

import torch

from simulator import allocator, autograd, graphs, kernels, ledger, memory, pinned, streams

_CUDA_SLOT, _PRIVATE_USE_SLOT = 1, 20
_kept_alive = []


def install():
    if torch.version.cuda or torch.version.hip:
        raise RuntimeError("the simulator needs a CPU build of torch")
    _install_device_guard()
    _install_kernels()
    _install_python_calls()
    _install_runtime_library()


def _install_device_guard():
    """torch lets Python guard only its spare device type. So register a guard there, and move its pointer."""

    class Guard(torch._C._acc.DeviceGuard):
        def type_(self):
            return torch._C._autograd.DeviceType.CUDA

    library = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10.so"))
    guards = (ctypes.c_void_p * 21).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    _kept_alive.append(Guard())
    torch._C._acc.register_python_privateuseone_device_guard(_kept_alive[-1])
    guards[_CUDA_SLOT], guards[_PRIVATE_USE_SLOT] = guards[_PRIVATE_USE_SLOT], None


def _install_kernels():
    everything, some = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _kept_alive.extend([everything, some])
    everything.fallback(kernels.any_operator, "CUDA")
    some.impl("copy_", kernels.copy, "CUDA")
    some.impl("_foreach_copy_", kernels.foreach_copy, "CUDA")
    # These would otherwise be put together from `empty` and an `out=` variant, in C++ that wants a real guard.
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or name == "aten::copy_" or not has(name, "CPU"):
            continue
        if has(name, "CompositeExplicitAutogradNonFunctional") or has(name, "CompositeExplicitAutograd"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            some.impl(op, functools.partial(kernels.any_operator, op), "CUDA")


def _install_runtime_library():
    """In a CUDA build, the runtime's functions can be looked up through torch's extension module."""

    class Library(ctypes.CDLL):
        def __init__(self, name, *args, **kwargs):
            super().__init__(name, *args, **kwargs)
            if name == torch._C.__file__:
                self.cudaThreadExchangeStreamCaptureMode = ledger.exchange_capture_mode

    ctypes.CDLL = Library


def _move_storage(storage, device, non_blocking=False):
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.to(device, copy=True).untyped_storage()


def _install_python_calls():
    books = allocator.books
    runtime = types.SimpleNamespace(cudaHostRegister=pinned.register, cudaHostUnregister=pinned.unregister)

    vars(torch.cuda).update(
        Stream=streams.pooled_stream,
        CUDAGraph=graphs.Graph,
        graph=graphs.capture,
        Event=streams.Event,
        device=streams.DeviceContext,
        stream=streams.StreamContext,
        set_device=streams.set_device,
        set_stream=streams.set_stream,
        current_stream=streams.current_stream,
        current_device=lambda: streams.here.device,
        synchronize=streams.synchronize,
        cudart=lambda: runtime,
        _lazy_init=lambda: None,
        _sleep=lambda cycles: streams.current_stream().tick(),
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: streams.current_stream().captured_by is not None,
        device_count=lambda: ledger.DEVICES,
        get_device_name=lambda device=None: "a simulated GPU",
        default_generators=[torch.Generator() for _ in range(ledger.DEVICES)],
        manual_seed_all=lambda seed: None,
        empty_cache=allocator.empty_caches,
        memory_allocated=lambda device=None: books(device).allocated,
        memory_reserved=lambda device=None: books(device).reserved,
        max_memory_allocated=lambda device=None: books(device).peak,
        memory_stats_as_nested_dict=lambda device=None: books(device).stats(),
        reset_peak_memory_stats=lambda device=None: books(device).reset_peak(),
        mem_get_info=allocator.free_and_total,
        set_per_process_memory_fraction=allocator.set_fraction,
        get_per_process_memory_fraction=allocator.get_fraction,
        init=lambda: None,
    )
    real_backward = torch.Tensor.backward

    def backward(tensor, *args, **kwargs):
        return autograd.backward(tensor) if tensor.is_cuda else real_backward(tensor, *args, **kwargs)

    torch.Tensor.backward, torch.Tensor.record_stream = backward, memory.record_stream
    torch.storage._to = _move_storage
    torch.storage._StorageBase.clone = lambda storage: _move_storage(storage, storage.device)
