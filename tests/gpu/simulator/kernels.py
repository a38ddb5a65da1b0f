"""CUDA's kernels, played by the CPU's on an alias of the same bytes."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from simulator import ledger, memory, pinned, streams
from simulator.memory import on_host

aten = torch.ops.aten
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
most_fused_elements = 2**31 - 1  # in torch 2.6


def copy(target, source, non_blocking=False):
    with ledger.lock:
        ledger.note_call("copy")
        memory.touch(source, False, "a copy's read")
        memory.touch(target, True, "a copy's write")
        if (target.is_cuda and source.is_cuda) or not target.numel():
            on_host(target).copy_(on_host(source))
            return target
        host, there = (source, target) if target.is_cuda else (target, source)
        stream = streams.current_stream(there.device)
        is_cast_there = target.dtype != source.dtype and non_blocking  # a blocking copy casts on the host
        if is_cast_there or (target.stride() != source.stride() and not there.is_contiguous()):
            ledger.note_most("largest temporary", source.nbytes)
            memory.allocate(there.device.index, source.nbytes)  # as copy_requires_temporaries in torch's Copy.cu
        on_host(target).copy_(on_host(source))
        if non_blocking and host.is_contiguous() and pinned.covers(host.data_ptr(), host.nbytes):
            pinned.start_copy(stream, host.data_ptr(), host.nbytes, host is target)
            return target
    if host is target or not non_blocking:
        stream.synchronize()
    return target


def to_copy(source, **options):
    """A non-blocking copy to the host goes into memory that torch pins."""
    is_to_host = source.is_cuda and options.get("device") == torch.device("cpu")
    if not (is_to_host and options.get("non_blocking") and source.numel()):
        return aten._to_copy.default._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, source, **options)
    target = torch.empty_like(source, dtype=options.get("dtype"), device="cpu")
    pinned.adopt(target.untyped_storage())
    return copy(target, source, non_blocking=True)


def foreach_copy(targets, sources, non_blocking=False):
    """CUDA's fused kernel computes in `opmath_t`, so half and bfloat16 pass through float, and NaNs lose bits."""
    pairs = list(zip(targets, sources, strict=True))
    fused = all(t.is_cuda and s.is_cuda and t.stride() == s.stride() for t, s in pairs)
    if fused and any(source.numel() > most_fused_elements for source in sources):
        ledger.faults.append(f"the fused copy's index overflowed at {ledger.callers()}")
    for target, source in pairs:
        copy(target, source, non_blocking)
        if fused and target.dtype in (torch.float16, torch.bfloat16):
            alias = on_host(target)
            alias.view(torch.int16)[alias.isnan()] = 0x7FFF


def any_operator(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:
        return op.redispatch(_CPU_KEYS, *args, **kwargs)  # these only look at sizes and strides
    with ledger.lock, torch._C.DisableTorchFunction():
        if op in (aten.empty.memory_format, aten.empty_strided.default):
            return memory.empty_like(op(*args, **{**kwargs, "device": "meta"}), streams.index_of(kwargs["device"]))
        if op is aten.resize_.default:
            return _resize(args[0], args[1])
        return _launch(op, args, kwargs)


def _resize(tensor, shape):
    fresh = memory.empty_like(torch.empty(shape, dtype=tensor.dtype, device="meta"), tensor.device.index)
    if tensor.shape == fresh.shape:
        return tensor
    geometry = fresh.untyped_storage(), 0, fresh.shape, fresh.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, *geometry)


def _launch(op, args, kwargs):
    ledger.note_call("kernel")
    pinned.raise_last_error()
    arguments = op._schema.arguments
    named = {**dict(zip((argument.name for argument in arguments), args, strict=False)), **kwargs}
    written = {argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write}
    index, originals = None, {}
    for name, value in named.items():
        for tensor in tree_leaves(value):
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                index = tensor.device.index
                memory.touch(tensor, name in written, str(op))

    def lower(tensor):
        alias = on_host(tensor)
        originals[id(alias)] = tensor
        return alias

    def lift(tensor):
        if id(tensor) in originals:
            return originals[id(tensor)]
        fresh = memory.empty_like(torch.empty_like(tensor, device="meta"), index)
        on_host(fresh).copy_(tensor)
        return fresh

    if kwargs.get("device") is not None:
        index, kwargs = streams.index_of(kwargs["device"]), {**kwargs, "device": torch.device("cpu")}
    streams.current_stream(index).unbroken_bytes = 0
    host_args, host_kwargs = tree_map_only(torch.Tensor, lower, (args, kwargs))
    result = op(*host_args, **host_kwargs)
    if isinstance(result, bool | int | float | complex):
        ledger.counts["item"] += 1
        streams.current_stream(index).synchronize()
    return tree_map_only(torch.Tensor, lift, result)
