"""Graph capture. Work that is captured runs at once here, and a replay only writes the tensors that a test names."""

import contextlib
import threading

import torch

from simulator import ledger, memory, streams


class Graph:
    writes = ()

    def replay(self):
        with ledger.lock:
            for tensor in self.writes:
                memory.touch(tensor, True, "a graph's write")


@contextlib.contextmanager
def capture(graph, stream=None):
    """Takes the same steps as `torch.cuda.graph`."""
    streams.synchronize()
    torch.cuda.empty_cache()
    stream = stream or streams.pooled_stream()
    with streams.StreamContext(stream):
        ledger.capturing, stream.captured_by = True, threading.get_ident()
        try:
            yield
        finally:
            ledger.capturing, stream.captured_by = False, None
    streams.synchronize()
