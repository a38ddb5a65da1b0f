"""cuFile, beneath torch's own `torch.cuda.gds`. It really writes, with direct I/O.

Real cuFile takes an unregistered or unaligned request through a buffer of its own, or through the host. Here that is
a fault, as it defeats the purpose.
"""

import ctypes
import fcntl
import itertools
import os

import torch

from simulator import ledger, memory, streams

_PAGE_BYTES = 4096

handles = {}  # the descriptor of each
_buffers = {}  # the size at each address
_numbers = itertools.count(1)


def install():
    calls = register_buffer, deregister_buffer, register_handle, deregister_handle, save_storage
    vars(torch._C).update({f"_gds_{call.__name__}": call for call in calls})
    for name in ("GdsFile", "gds_register_buffer", "gds_deregister_buffer"):  # private in torch 2.6
        if not hasattr(torch.cuda.gds, name):
            setattr(torch.cuda.gds, name, getattr(torch.cuda.gds, f"_{name}"))


def _require(is_met, problem):
    if not is_met:
        ledger.faults.append(f"cuFile: {problem} at {ledger.callers()}")
        raise RuntimeError(f"cuFile: {problem}")


def register_buffer(storage):
    ledger.note_call("cuFileBufRegister", unsafe_in_capture=True)
    _require(storage.device == torch.device("cuda", streams.here.device), "a buffer is not on the current device")
    _require(storage.data_ptr() not in _buffers, "a buffer was registered twice")
    _buffers[storage.data_ptr()] = storage.nbytes()
    memory.block_around(storage.data_ptr())[0].registrations += 1


def deregister_buffer(storage):
    ledger.note_call("cuFileBufDeregister", unsafe_in_capture=True)
    _require(_buffers.pop(storage.data_ptr(), None), "a buffer was not registered")
    memory.block_around(storage.data_ptr())[0].registrations -= 1


def register_handle(fd):
    ledger.note_call("cuFileHandleRegister")
    _require(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT, "a file was opened without O_DIRECT")
    _require(fd not in handles.values(), "a file was registered twice")
    handles[number := next(_numbers)] = fd
    return number


def deregister_handle(handle):
    ledger.abort_if_forked("a cuFile handle")
    del handles[handle]


def save_storage(handle, storage, offset):
    """Takes no length, and gives no count."""
    ledger.note_call("cuFileWrite", unsafe_in_capture=True)
    address, nbytes = storage.data_ptr(), storage.nbytes()
    _require(handle in handles, "a file is not registered")
    _require(_buffers.get(address, 0) >= nbytes, "a write does not start at a registered buffer, or outruns it")
    _require(not (address | nbytes | offset) % _PAGE_BYTES, "a write is not aligned")
    block, start = memory.block_around(address)
    outside = streams.Stream(block.index)  # ordered after nothing but what the host has waited for
    with ledger.lock:
        block.access(outside, start, start + nbytes, False, "cuFileWrite")
    try:
        write(handles[handle], (ctypes.c_char * nbytes).from_address(address), offset)
    except OSError as error:  # torch keeps only the text
        raise RuntimeError(f"cuFileWrite failed: {error.strerror}") from None
    finally:
        outside.synchronize()
        streams.used.discard(outside)


def write(fd, data, offset):
    """Tests replace this, for a drive that misbehaves."""
    return os.pwrite(fd, data, offset)
