"""Builds the tree of an open checkpoint."""

from typing import Any

from h5ckpt._load.placement import MapLocation, Placement, is_lazy
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._runtime.progress import progress_bar
from h5ckpt._stores.base import Checkpoint
from h5ckpt._tensors.decoding import TorchDecoder


@collector_paused
def build_tree(
    checkpoint: Checkpoint,
    map_location: MapLocation = None,
    *,
    allow_pickle: bool = False,
    progress: bool = False,
    verify: bool = True,
) -> Any:
    """Closes the checkpoint, unless the tree has lazy tensors."""
    if checkpoint.format == "torch" and is_lazy(map_location):  # people save over such a file next, in place
        map_location = "cpu"
    store, placement = checkpoint.store, Placement(checkpoint.store, map_location, verify and checkpoint.spec.checksums)
    try:
        owners = placement.to_read_ahead(range(len(store.records)))
        with progress_bar(progress, "Loading", sum(store.records[index].nbytes for index in owners)) as advance:
            placement.read_ahead(owners, advance)
        return TorchDecoder(placement, allow_pickle=allow_pickle or checkpoint.is_trusted).decode_tree(
            checkpoint.spec.tree
        )
    finally:
        if not is_lazy(map_location):
            store.close()
