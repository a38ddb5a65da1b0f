"""Builds the tree of an open checkpoint."""

from collections.abc import Callable, Iterable
from typing import Any

from h5ckpt._format.names import STORAGES
from h5ckpt._io import waiting
from h5ckpt._load.placement import MapLocation, Placement, is_lazy, is_mapped
from h5ckpt._load.read_once import read_together
from h5ckpt._ranks import Ranks
from h5ckpt._runtime.memory import collector_paused
from h5ckpt._runtime.progress import progress_bar
from h5ckpt._stores.base import Checkpoint
from h5ckpt._tensors.decoding import TorchDecoder
from h5ckpt._tensors.reading import Fill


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
        owners = placement.to_read_ahead(_used_records(checkpoint))
        with progress_bar(progress, "Loading", sum(store.records[index].nbytes for index in owners)) as advance:
            placement.read_ahead(owners, advance)
        return TorchDecoder(placement, allow_pickle=allow_pickle or checkpoint.is_trusted).decode_tree(
            checkpoint.spec.tree
        )
    finally:
        if not is_lazy(map_location):
            store.close()
        if is_lazy(map_location) or is_mapped(map_location):
            waiting.protect_lazy_readers()


def _used_records(checkpoint: Checkpoint) -> Iterable[int]:
    records = checkpoint.store.records
    if checkpoint.spec.torch is None:
        return range(len(records))
    return (index for index, record in enumerate(records) if not record.path.startswith(STORAGES))


def build_tree_together(
    ranks: Ranks,
    open_checkpoint: Callable[[], Checkpoint],
    map_location: MapLocation,
    allow_pickle: bool,
    progress: bool,
) -> Any:
    """Every rank calls this, with a device or a dict of devices, and the job reads each byte once."""
    opened: list[tuple[Checkpoint, Placement]] = []
    fills: list[Fill] = []

    def allocate() -> None:
        checkpoint = open_checkpoint()
        opened.append((checkpoint, placement := Placement(checkpoint.store, map_location)))
        fills.extend(placement.fills(placement.to_read_ahead(_used_records(checkpoint))))

    try:
        ranks.all(allocate)
        with progress_bar(progress, "Loading", sum(fill.target.nbytes for fill in fills)) as advance:
            read_together(ranks, fills, advance)
        return TorchDecoder(opened[0][1], allow_pickle=allow_pickle).decode_tree(opened[0][0].spec.tree)
    finally:
        for checkpoint, _ in opened:
            checkpoint.store.close()
