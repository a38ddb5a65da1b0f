"""Simulated CUDA devices for any build of torch on Linux. Call `install()` once, in a process of its own.

Tensors are plain `torch.Tensor`s whose device really is `cuda:N`; their bytes are in host memory. Kernels run at
once, through torch's CPU kernels, but are judged as if they were asynchronous:

* Streams and threads carry vector clocks. Two accesses to the same device bytes, one of them a write, with no
  chain of waits between them are a race, whatever the timing of this run.
* A non-blocking copy to pinned memory leaves poison there until some thread waits for it.
* A non-blocking copy from pinned memory is a fault if its source changes before some thread waits for it.
* Freeing counts as a write on the stream that allocated, as that stream may reuse the block at once.
* The allocator keeps a cache for each stream, and empties them all before it runs out of memory.
* While a graph is captured, waiting or pinning is a fault on any thread that has not asked for the relaxed mode.
* cuFile really writes. It waits for no stream, and takes only whole, aligned, registered buffers and `O_DIRECT` files.

It cannot show speed, fragmentation, NCCL, or any behaviour of CUDA that nobody has taught it.
"""

from simulator import ledger, streams
from simulator.installing import install

__all__ = ["check", "install"]


def check():
    """Let all work finish, and raise what went wrong since the last call."""
    streams.synchronize("all")
    found = list(dict.fromkeys(ledger.faults))
    ledger.faults.clear()
    assert not found, "\n".join(found[:5])
