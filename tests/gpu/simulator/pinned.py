"""Registered host memory, and the copies to and from it that nobody has waited for yet."""

import ctypes
import threading
import weakref
from typing import NamedTuple

from simulator import ledger

_INVALID_VALUE, _ALREADY_REGISTERED = 1, 712


class _Copy(NamedTuple):
    stream: object
    tick: int
    address: int
    data: bytes
    to_host: bool
    where: str


_sizes = {}
_in_flight = []
_last_error = threading.local()


def covers(address, nbytes):
    return any(start <= address and address + nbytes <= start + size for start, size in _sizes.items())


def register(address, nbytes, flags):
    ledger.note_call("register", unsafe_in_capture=True)
    with ledger.lock:
        if any(start < address + nbytes and address < start + size for start, size in _sizes.items()):
            _last_error.code = _ALREADY_REGISTERED
            return _ALREADY_REGISTERED
        if ledger.can_pin and not ledger.can_pin(address):
            _last_error.code = _INVALID_VALUE
            return _INVALID_VALUE
        _sizes[address] = nbytes
    return 0


def unregister(address):
    ledger.note_call("unregister", unsafe_in_capture=True)
    with ledger.lock:
        size = _sizes.pop(address)
        if any(address <= copy.address < address + size for copy in _in_flight):
            ledger.faults.append(f"host memory was unregistered with a copy in flight at {ledger.callers()}")
    return 0


def adopt(storage):
    """As torch's pinned allocator, which records an event when it frees a block."""
    _sizes[storage.data_ptr()] = storage.nbytes()
    weakref.finalize(storage, _free, storage.data_ptr()).atexit = False


def _free(address):
    ledger.abort_if_forked("pinned memory")
    with ledger.lock:
        size = _sizes.pop(address)
        _in_flight[:] = [copy for copy in _in_flight if not address <= copy.address < address + size]


def raise_last_error():
    """CUDA reports a failed call again at the thread's next kernel."""
    if vars(_last_error).pop("code", 0):
        raise RuntimeError("CUDA error: part or all of the requested memory range is already mapped")


def start_copy(stream, address, nbytes, to_host):
    """The product reads pinned memory by address, which cannot be watched. So it holds poison until a wait."""
    data = ctypes.string_at(address, nbytes)
    _in_flight.append(_Copy(stream, stream.clock[stream], address, data, to_host, ledger.callers()))
    if to_host:
        ctypes.memset(address, ledger.POISON, nbytes)
        stream.unbroken_bytes += nbytes
        ledger.note_most("most bytes queued for the host", stream.unbroken_bytes)


def finish_copies(settled):
    due = [copy for copy in _in_flight if settled.get(copy.stream, 0) >= copy.tick]
    _in_flight[:] = [copy for copy in _in_flight if settled.get(copy.stream, 0) < copy.tick]
    for copy in due:
        copy.stream.unbroken_bytes = 0
        if not covers(copy.address, len(copy.data)):
            continue  # reported when it was unregistered
        if copy.to_host:
            ctypes.memmove(copy.address, copy.data, len(copy.data))
        elif ctypes.string_at(copy.address, len(copy.data)) != copy.data:
            ledger.faults.append(f"host memory changed before its copy to the device was waited for, at {copy.where}")
