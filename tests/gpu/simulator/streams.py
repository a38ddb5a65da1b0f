"""Streams, events and the current device, with a vector clock for each stream and thread."""

import collections
import threading
import weakref

import torch

from simulator import ledger, pinned


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.streams, self.clock = 0, {}, {}


here = _ThreadState()
used = set()
# What any thread has waited for is over for good. Python's own locks and joins are not traced, so this stands in.
_settled = {}
_defaults = {}
_POOL_SIZE = 32
_pools = collections.defaultdict(lambda: collections.deque([None] * _POOL_SIZE))


def _join(clock, other):
    for stream, tick in list(other.items()):
        if clock.get(stream, 0) < tick:
            clock[stream] = tick


def index_of(device=None):
    if not isinstance(device, int | None):
        device = torch.device(device).index
    return here.device if device is None else device


def pooled_stream(device=None, priority=0):
    """`torch.cuda.Stream()` makes none, but hands out a pool's streams in turn."""
    pool = _pools[index_of(device), priority]
    pool.append(pool.popleft() or Stream(device))
    ledger.contexts.add(index_of(device))
    return pool[-1]


class Stream:
    def __init__(self, device=None):
        self.device, self.clock = torch.device("cuda", index_of(device)), {}
        self.captured_by = None  # the thread that records this stream's work in a graph
        self.unbroken_bytes = 0  # queued for the host since the last kernel or wait, and so ahead of other streams'
        ledger.contexts.add(self.device.index)

    def tick(self):
        if self.captured_by not in (None, threading.get_ident()):
            ledger.faults.append(f"work went into another thread's graph at {ledger.callers()}")
        _join(self.clock, here.clock)
        _join(self.clock, _settled)
        self.clock[self] = self.clock.get(self, 0) + 1

    def wait_event(self, event):
        ledger.note_call("wait_event")
        if self.captured_by is not None:
            ledger.faults.append(f"a graph was made to wait for work outside it at {ledger.callers()}")
        self.wait_stream(event)

    def wait_stream(self, other):
        with ledger.lock:
            _join(self.clock, other.clock)

    def synchronize(self):
        host_wait(self.clock)

    def query(self):
        return here.clock.get(self, 0) >= self.clock.get(self, 0)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock, self._recorded = {}, False

    def record(self, stream=None):
        ledger.note_call("event_record")
        self._refuse_weak_references()
        with ledger.lock:
            stream = stream or current_stream()
            stream.tick()
            self.clock, self._recorded = dict(stream.clock), True

    def synchronize(self):
        self._refuse_weak_references()
        host_wait(self.clock)

    def _refuse_weak_references(self):
        if weakref.getweakrefcount(self):
            ledger.faults.append(f"a weak reference to an event, which some builds leave dangling: {ledger.callers()}")

    def __del__(self):
        if self._recorded:
            ledger.abort_if_forked("an event")


def host_wait(clock):
    ledger.note_call("host_wait", unsafe_in_capture=True)
    with ledger.lock:
        _join(here.clock, clock)
        _join(_settled, clock)
        pinned.finish_copies(_settled)


def synchronize(device=None):
    clock = {}
    with ledger.lock:
        for stream in list(used):
            if device == "all" or stream.device.index == index_of(device):
                _join(clock, stream.clock)
    host_wait(clock)


def current_stream(device=None):
    index = index_of(device)
    if index not in _defaults:
        _defaults[index] = Stream(index)
    return here.streams.get(index) or _defaults[index]


def set_device(which):
    here.device = index_of(which)
    ledger.contexts.add(here.device)


def set_stream(stream):
    if here.device != stream.device.index:
        set_device(stream.device)
    here.streams[stream.device.index] = stream


class DeviceContext:
    def __init__(self, which):
        self._index = index_of(which)

    def __enter__(self):
        ledger.note_call("set_device")
        self._before = here.device
        set_device(self._index)

    def __exit__(self, *_):
        here.device = self._before  # as CUDA's MaybeSetDevice, this opens no context


class StreamContext:
    """Takes the same steps as torch's class of this name."""

    def __init__(self, which):
        self._stream = which

    def __enter__(self):
        had_context = here.device in ledger.contexts
        self._source = current_stream()
        if not had_context:
            ledger.contexts.discard(here.device)
        self._target = current_stream(self._stream.device)
        set_stream(self._stream)

    def __exit__(self, *_):
        set_stream(self._target)
        set_stream(self._source)
