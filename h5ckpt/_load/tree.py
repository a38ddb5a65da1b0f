"""Builds the tree of an open checkpoint."""

from typing import Any

from h5ckpt._errors import malformed
from h5ckpt._format.names import is_under
from h5ckpt._format.nodes import select
from h5ckpt._io.memory import collector_paused
from h5ckpt._load.placement import MapLocation, Placement
from h5ckpt._stores.base import Checkpoint
from h5ckpt._tree.decoding import Decoder


@collector_paused()
def build_tree(
    checkpoint: Checkpoint,
    map_location: MapLocation = None,
    *,
    key: str | None = None,
    allow_pickle: bool = False,
    progress: bool = False,
    mark_ranks: bool = False,
) -> Any:
    """Give the whole tree, or the branch at `key`."""
    branch, store = (key or "").strip("/"), checkpoint.store
    with malformed(checkpoint.name, "the tree"):
        node = select(checkpoint.manifest.tree, branch, checkpoint.name)
    placement = Placement(store, map_location)
    indices = range(len(store.records))
    placement.read_ahead(
        [i for i in indices if is_under(store.records[i].path, branch)] if branch else indices, progress
    )
    return Decoder(checkpoint.name, placement, allow_pickle=allow_pickle, mark_ranks=mark_ranks).decode_tree(
        node, branch
    )
