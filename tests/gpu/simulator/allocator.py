"""The books of torch's caching allocator. Each stream has a cache of its own, which is emptied before it fails."""

import collections

import torch

from simulator import ledger, streams


class Books:
    def __init__(self, index):
        self.index = index
        self.allocated = self.peak = self.peak_reserved = self.freed = 0
        self.cached = collections.Counter()  # by stream

    @property
    def reserved(self):
        return self.allocated + sum(self.cached.values())

    def take(self, stream, nbytes):
        limit = ledger.capacity[self.index] * ledger.fraction[self.index]
        if nbytes > self.cached[stream] and self.reserved + nbytes - self.cached[stream] > limit:
            ledger.counts["allocator retries"] += 1
            self.empty_cache()
            if self.reserved + nbytes > limit:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes")
        self.cached[stream] = max(0, self.cached[stream] - nbytes)
        self.allocated += nbytes
        self.peak, self.peak_reserved = max(self.peak, self.allocated), max(self.peak_reserved, self.reserved)

    def give_back(self, stream, nbytes):
        self.allocated -= nbytes
        self.cached[stream] += nbytes

    def empty_cache(self):
        if self.reserved > self.allocated:
            streams.synchronize(self.index)  # as cudaFree does
            self.freed += self.reserved - self.allocated
            self.cached.clear()

    def reset_peak(self):
        self.peak, self.peak_reserved = self.allocated, self.reserved

    def stats(self):
        return {"reserved_bytes": {"all": {"current": self.reserved, "peak": self.peak_reserved, "freed": self.freed}}}


_books = [Books(index) for index in range(ledger.DEVICES)]


def books(device=None):
    return _books[streams.index_of(device)]


def empty_caches():
    with ledger.lock:
        for each in _books:
            each.empty_cache()


def free_and_total(device=None):
    total = ledger.capacity[streams.index_of(device)]
    return total - books(device).reserved, total


def get_fraction(device=None):
    streams.set_device(device)  # as the older versions of torch do
    return ledger.fraction[streams.index_of(device)]


def set_fraction(fraction, device=None):
    ledger.fraction[streams.index_of(device)] = fraction
