"""Lets any rank wait for the saves that rank 0 is writing in the background.

A barrier would hang when only some ranks come to it, as after an exception. So rank 0 keeps a count in the process
group's store, and the others watch that.
"""

import threading
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from h5ckpt._ranks import rank_and_size
from h5ckpt._runtime import forks
from h5ckpt._save.futures import SaveFuture
from h5ckpt._tensors import private

_KEY = "h5ckpt/unfinished saves"
_POLL_SECONDS = 0.02

_futures: set[SaveFuture[Any]] = set()
forks.in_child(_futures.clear)
_lock = forks.PerProcess(threading.RLock)


def announce(future: SaveFuture[Any]) -> None:
    """Call before the ranks next meet."""
    store = _store() if rank_and_size()[0] == 0 else None

    def withdraw(_: object) -> None:
        _futures.discard(future)
        _publish(store)

    _futures.add(future)
    _publish(store)
    future.add_done_callback(withdraw)


def wait() -> None:
    """Return once the saves that this process or rank 0 has announced are over, whatever their outcome."""
    for future in _futures.copy():
        future.resolved.wait()
    if (store := _store()) is None:
        return
    if rank_and_size()[0] == 0:
        return _publish(store)  # which also clears the count of a job that died, as a launcher's store may outlive one
    timeout = private.timeout_of(dist.group.WORLD) or dist.constants.default_pg_timeout
    deadline = time.monotonic() + timeout.total_seconds()
    with suppress(RuntimeError):  # the store has ended with rank 0
        while store.add(_KEY, 0) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _store() -> Any:
    return private.store_of(dist.group.WORLD) if rank_and_size()[1] > 1 else None


def _publish(store: Any) -> None:
    if store is not None:
        with _lock.get(), suppress(RuntimeError):
            store.set(_KEY, str(sum(not future.resolved.is_set for future in _futures.copy())))
