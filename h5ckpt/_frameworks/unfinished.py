"""Has the other ranks wait, as rank 0 does, before they use a checkpoint that rank 0 is writing in the background.

A barrier would hang when only some ranks come to it, as after an exception. So rank 0 tells of each save in the process
group's store, and the others watch that.
"""

import secrets
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from h5ckpt._errors import CheckpointError
from h5ckpt._io.locations import Place
from h5ckpt._ranks import rank_and_size
from h5ckpt._save.engine import Engine
from h5ckpt._save.futures import SaveFuture
from h5ckpt._tensors import private

_LATEST = "h5ckpt/latest save"  # the key under which its outcome will stand
_POLL_SECONDS = 0.02, 0.25  # at first and at most


def announce(future: SaveFuture[Any]) -> None:
    """Call before the ranks next meet."""
    rank, world_size = rank_and_size()
    if rank == 0 and world_size > 1:
        store, key = private.store_of(dist.group.WORLD), f"h5ckpt/save {secrets.token_hex(8)}"

        def tell(_: object) -> None:
            with suppress(RuntimeError):
                store.set(key, "" if future.save.failure is None else repr(future.save.failure))

        store.set(_LATEST, key)
        future.add_done_callback(tell)


def follow(engine: Engine, place: Place) -> None:
    """Call after the ranks have met. On all but rank 0, this queues a task that lasts as long as its latest save."""
    if rank_and_size()[0] == 0 or not (store := private.store_of(dist.group.WORLD)).check([_LATEST]):
        return
    key, timeout = (
        store.get(_LATEST).decode(),
        private.timeout_of(dist.group.WORLD) or dist.constants.default_pg_timeout,
    )

    def wait() -> None:
        deadline, pause = time.monotonic() + timeout.total_seconds(), _POLL_SECONDS[0]
        try:
            while not store.check([key]) and time.monotonic() < deadline:
                time.sleep(pause := min(1.2 * pause, _POLL_SECONDS[1]))
            failure = store.get(key).decode() if store.check([key]) else "it did not finish in time"
        except RuntimeError:  # the store has ended with rank 0, which finishes its saves first
            return
        if failure:
            raise CheckpointError(f"On rank 0: {failure}")

    engine.enqueue(place, wait, tells_owner=False)
