"""Device memory: host memory labelled as CUDA's, which notes every access and finds races between them."""

import ctypes
import weakref

import numpy as np
import torch

from simulator import allocator, ledger, starting, streams

_DLPACK_CUDA = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

_blocks = {}
_last_freed, _MOST_FREED_KEPT = {}, 64  # as with torch, a stream that asks again for a size gets the same address


class _Block:
    def __init__(self, index, nbytes):
        self.index, self.nbytes, self.stream = index, nbytes, streams.current_stream(index)
        self.accesses, self.recorded_streams, self.registrations = {}, set(), 0
        self.access(self.stream, 0, nbytes, True, "allocation")  # the block's last owner may still be at work

    def access(self, stream, low, high, writes, what):
        stream.tick()
        streams.used.add(stream)
        here = f"{what} at {ledger.callers()}"
        for (other, start, stop, wrote), (tick, before) in list(self.accesses.items()):
            if other is stream or start >= high or stop <= low or not (writes or wrote):
                continue
            if stream.clock.get(other, 0) < tick and not (what == "free" and other in self.recorded_streams):
                ledger.faults.append(f"race on cuda:{self.index}: {here} is not ordered after {before}")
                break
        self.accesses[stream, low, high, writes] = stream.clock[stream], here


def allocate(index, nbytes):
    """Give bytes on a device, by changing the device field of a DLPack capsule of host memory."""
    ledger.note_call("allocate")
    starting.init()
    allocator.books(index).take(streams.current_stream(index), nbytes)
    owner = _last_freed.pop((index, streams.current_stream(index), nbytes), None)
    owner = np.empty(nbytes + 512, np.uint8) if owner is None else owner
    owner.fill(ledger.POISON)
    array = owner[-owner.ctypes.data % 512 :][: max(nbytes, 1)]
    capsule = array.__dlpack__()
    (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)[:] = _DLPACK_CUDA, index
    ledger.contexts.add(index)
    _blocks[array.ctypes.data] = _Block(index, nbytes)
    weakref.finalize(array, _free, array.ctypes.data, owner).atexit = False
    return torch._C._from_dlpack(capsule)


def _free(address, owner):
    if not ledger.is_forked():
        with ledger.lock:
            block = _blocks.pop(address)
            if block.registrations:
                ledger.faults.append(f"memory was freed while registered with cuFile at {ledger.callers()}")
            block.access(block.stream, 0, block.nbytes, True, "free")
            allocator.books(block.index).give_back(block.stream, block.nbytes)
            if len(_last_freed) >= _MOST_FREED_KEPT:
                del _last_freed[next(iter(_last_freed))]
            _last_freed[block.index, block.stream, block.nbytes] = owner


def empty_like(meta, index):
    raw = allocate(index, meta.untyped_storage().nbytes() or meta.element_size())
    return raw.view(meta.dtype).as_strided(meta.shape, meta.stride()).detach()


def on_host(tensor):
    """Give a CPU tensor on the same bytes."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def touch(tensor, writes, what):
    if tensor.is_cuda and tensor.numel():
        size = tensor.element_size()
        low = tensor.storage_offset() * size
        high = low + size * (1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)))
        if writes and not tensor.is_contiguous():
            high = low + size  # strided writes may interleave without touching
        _block_of(tensor).access(streams.current_stream(tensor.device), low, high, writes, what)


def record_stream(tensor, stream):
    _block_of(tensor).recorded_streams.add(stream)


def block_around(address):
    """Give the block that holds an address, and how far into it that lies."""
    start = max(start for start in list(_blocks) if start <= address)
    return _blocks[start], address - start


def _block_of(tensor):
    return _blocks[tensor.untyped_storage().data_ptr()]
