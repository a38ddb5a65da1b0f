"""Puts the simulator in CUDA's place. This rests on private parts of torch, and on a Linux symbol name."""

import ctypes
import functools
import os
import types
import warnings

import torch

from simulator import allocator, autograd, cufile, graphs, kernels, ledger, memory, pinned, starting, streams

_CPU, _CUDA = 0, 1  # c10::DeviceType
_TYPE, _GET_DEVICE, _MOST_METHODS = 0, 2, 64  # of c10::impl::DeviceGuardImplInterface
_kept_alive = []


def install():
    if torch.cuda.is_available():
        raise RuntimeError("the simulator cannot take the place of a real GPU; hide it with CUDA_VISIBLE_DEVICES=")
    torch.backends.cudnn.enabled = False
    _install_device_guard()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of replacing a CUDA build's own kernels
        _install_kernels()
    _install_python_calls()
    _install_runtime_library()
    cufile.install()


def _install_device_guard():
    """Give CUDA the CPU's guard, which does nothing, with two of its virtual methods replaced."""
    library = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    table = ctypes.c_void_p * _MOST_METHODS
    methods = table.from_buffer_copy(table.from_address(ctypes.c_void_p.from_address(guards[_CPU]).value))
    method = ctypes.CFUNCTYPE(ctypes.c_int16, ctypes.c_void_p)  # a device is two bytes: its type and its index
    replaced = {_TYPE: method(lambda _: _CUDA), _GET_DEVICE: method(lambda _: _CUDA | streams.here.device << 8)}
    for place, function in replaced.items():
        methods[place] = ctypes.cast(function, ctypes.c_void_p)
    guard = ctypes.pointer(methods)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([replaced, guard]))  # torch uses it until the process ends
    guards[_CUDA] = ctypes.addressof(guard)


def _install_kernels():
    everything, some = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _kept_alive.extend([everything, some])
    everything.fallback(kernels.any_operator, "CUDA")
    copies = {
        "aten::copy_": kernels.copy,
        "aten::_to_copy": kernels.to_copy,
        "aten::_foreach_copy_": kernels.foreach_copy,
    }
    for name, kernel in copies.items():
        some.impl(name, kernel, "CUDA")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or name in copies:
            continue
        is_composite = has(name, "CompositeExplicitAutogradNonFunctional") or has(name, "CompositeExplicitAutograd")
        # A composite would be put together from `empty` and an `out=` variant, in C++ that wants a real guard.
        if has(name, "CUDA") or (is_composite and has(name, "CPU")):
            op = _operator(name)
            is_generic = has(name, "CompositeExplicitAutograd") and not has(name, "CPU")  # such as the foreach ones
            generic = functools.partial(op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)
            some.impl(op, generic if is_generic else functools.partial(kernels.any_operator, op), "CUDA")


def _operator(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _install_runtime_library():
    """In a CUDA build, the runtime's functions can be looked up through torch's extension module."""

    def exchange_capture_mode(mode):
        ledger.contexts.add(streams.here.device)  # like most of the runtime's calls, it opens a context
        return ledger.exchange_capture_mode(mode)

    class Library(ctypes.CDLL):
        def __init__(self, name, *args, **kwargs):
            super().__init__(name, *args, **kwargs)
            if name == torch._C.__file__:
                self.cudaThreadExchangeStreamCaptureMode = exchange_capture_mode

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
        _lazy_init=starting.init,
        _sleep=lambda cycles: streams.current_stream().tick(),
        is_available=lambda: True,
        is_initialized=lambda: starting.is_initialized,
        is_current_stream_capturing=lambda: streams.current_stream().captured_by is not None,
        device_count=lambda: ledger.DEVICES,
        get_device_name=lambda device=None: "a simulated GPU",
        default_generators=[torch.Generator() for _ in range(ledger.DEVICES)],
        empty_cache=allocator.empty_caches,
        memory_allocated=lambda device=None: books(device).allocated,
        memory_reserved=lambda device=None: books(device).reserved,
        max_memory_allocated=lambda device=None: books(device).peak,
        memory_stats_as_nested_dict=lambda device=None: books(device).stats(),
        reset_peak_memory_stats=lambda device=None: books(device).reset_peak(),
        mem_get_info=allocator.free_and_total,
        set_per_process_memory_fraction=allocator.set_fraction,
        get_per_process_memory_fraction=allocator.get_fraction,
        init=starting.init,
    )
    vars(torch.cuda.random).update(
        {name: vars(torch.cuda)[name] for name in ("_lazy_init", "is_initialized", "current_device", "device_count")}
    )
    torch.accelerator.synchronize = streams.synchronize
    real_backward = torch.Tensor.backward

    def backward(tensor, *args, **kwargs):
        return autograd.backward(tensor) if tensor.is_cuda else real_backward(tensor, *args, **kwargs)

    torch.Tensor.backward, torch.Tensor.record_stream = backward, memory.record_stream
    torch.storage._to = _move_storage
    torch.storage._StorageBase.clone = lambda storage: _move_storage(storage, storage.device)
