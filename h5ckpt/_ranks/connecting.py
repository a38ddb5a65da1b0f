"""Connects the ranks of a process group anew, through gloo. The group itself may use any backend."""

import datetime
import ipaddress
import os
import secrets
import socket
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch.distributed as dist
import xxhash

from h5ckpt._errors import CheckpointError
from h5ckpt._runtime import system
from h5ckpt._runtime.threads import polling
from h5ckpt._tensors import private

_LONGEST_PAUSE_SECONDS = 0.25
# A rank that is a whole call late must not be taken for one that is making the next call, so attempts are numbered.
# The numbers are kept here, as torchrun's store outlives the processes that it restarts.
_attempts: "weakref.WeakKeyDictionary[Any, Counter[str]]" = weakref.WeakKeyDictionary()


def connect(group: Any, purpose: str, timeout: datetime.timedelta) -> Any:
    """Unlike `new_group`, this needs no rank outside the group, and the connections end when the result is dropped.

    Raises `TimeoutError` if a rank does not come, and `RuntimeError` if the store or gloo fails.
    """
    store, rank, size = private.store_of(group), group.rank(), group.size()
    innermost = store
    while isinstance(innermost, dist.PrefixStore):
        innermost = innermost.underlying_store
    if type(innermost) is dist.Store:
        raise CheckpointError(
            "The ranks cannot connect, as their process group has no store, which is so with the MPI backend. "
            "Call init_process_group with the gloo or NCCL backend; mpirun can still start the ranks."
        )
    attempts = _attempts.setdefault(group, Counter())
    attempts[purpose] += 1
    # Before torch 2.10, the groups that one split makes all have the same prefix.
    members = xxhash.xxh32_hexdigest(repr(dist.get_process_group_ranks(group)).encode())
    store = dist.PrefixStore(f"h5ckpt/{members}/{purpose}/{attempts[purpose]}", store)
    address = _address_towards(getattr(innermost, "host", socket.gethostname()))
    store = _meet(store, rank, size, address, timeout.total_seconds())
    if address is None and store.check(["address"]):  # the store's own host often knows it by a loopback address
        address = _address_towards(store.get("address").decode())
    system.allow_more_descriptors(size)
    return private.new_gloo(store, rank, size, timeout, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0], address)


def _address_towards(host: str) -> str | None:
    """Return the address by which this host reaches another, unless that is a loopback address. Nothing is sent."""
    with suppress(OSError):
        for family, kind, _, _, destination in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(destination)
                address = ipaddress.ip_address(probe.getsockname()[0])
                if not address.is_loopback and not (address.version == 6 and address.is_link_local):
                    return str(address)
    return None


def _meet(store: Any, rank: int, size: int, address: str | None, seconds: float) -> Any:
    """Wait for all ranks, and return a part of the store that no earlier job has used.

    Rank 0 names that part. Another rank may read the name that a dead job has left. Then either that job's rank has
    signed in there already, or its rank 0 never saw all sign in.
    """

    def sign_in(token: str) -> tuple[Any, bool]:
        own = dist.PrefixStore(token, store)
        if address is not None:
            own.set("address", address)
        return own, own.add(f"rank {rank}", 1) == 1

    if rank == 0:
        store.set("token", token := secrets.token_hex(8))
        own, _ = sign_in(token)
        for _ in _polling(seconds):
            if own.check([f"rank {other}" for other in range(size)]):
                own.set("all here", "")
                return own
    token, is_first = "", False
    for _ in _polling(seconds):
        if store.check(["token"]) and token != (token := store.get("token").decode()):
            own, is_first = sign_in(token)
        if is_first and own.check(["all here"]):
            break
    return own


def _polling(seconds: float) -> Iterator[int]:
    yield from polling(time.monotonic() + seconds, 0.001, _LONGEST_PAUSE_SECONDS)
    raise TimeoutError(f"not every rank made the call within {seconds:g} s")
