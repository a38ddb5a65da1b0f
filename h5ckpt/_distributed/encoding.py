"""The ordinary encoder, with a hook for the leaves that are sharded or kept per rank."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from h5ckpt._distributed.outlines import Roles
from h5ckpt._errors import UnsupportedTypeError
from h5ckpt._format.names import join, names_for
from h5ckpt._format.nodes import Node, Path, Tagged
from h5ckpt._format.records import Record
from h5ckpt._state.app import AppState
from h5ckpt._state.per_rank import PerRank, RNGState
from h5ckpt._state.unwrapping import namer
from h5ckpt._tensors import private
from h5ckpt._tensors.datasets import TensorDatasets
from h5ckpt._tensors.encoding import TorchEncoder
from h5ckpt._tensors.raw import DTYPE_NAMES, storage_key
from h5ckpt._tensors.shards import Corner, is_sharded, local_parts
from h5ckpt._tensors.states import parts_of
from h5ckpt._tensors.wrappers import local_optimizer, plain_optimizer
from h5ckpt._tree.classes import is_stateful


class Part(NamedTuple):
    """A box of a sharded tensor that this rank holds, as one of its own records."""

    corner: Corner
    sizes: tuple[int, ...]
    record: int


@dataclass
class LocalState:
    """What only this rank has of the tree."""

    parts: dict[int, list[Part]] = field(default_factory=dict)  # of the record of each whole sharded tensor
    values: dict[str, Node] = field(default_factory=dict)  # of each `PerRank`, by its path
    stateful: dict[str, Any] = field(default_factory=dict)  # the objects whose state dicts are in the tree

    def roles(self) -> Roles:
        roles, objects = Roles(), list(self.stateful.items())
        for path, value in objects:
            if isinstance(value, AppState):
                objects += [(join(path, names_for([name])[0]), part) for name, part in parts_of(value).items()]
            elif is_stateful(value):
                roles.stateful.add(path)
                if isinstance(value, torch.nn.Module):
                    names = [name for name, _ in value.named_buffers(remove_duplicate=False)]
                    keys = {*names, *map(namer(value), names)} if names else ()
                    roles.buffers.update(join(path, names_for([key])[0]) for key in keys)
                elif local_optimizer(plain_optimizer(value)) is not None:
                    roles.partitioned.add(join(path, "state"))
        return roles


def parts_to_save(tensor: Any, file: str, where: str) -> dict[Corner, torch.Tensor]:
    if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
        raise UnsupportedTypeError(
            f"{file}: {where} is a DTensor with a pending reduction, so no rank holds its values. "
            "Redistribute it to Replicate or Shard first."
        )
    return local_parts(tensor)


class ShardEncoder(TorchEncoder):
    _needs_whole_states = False  # the trees of the ranks are merged

    def __init__(self, local: LocalState, datasets: TensorDatasets, *, allow_pickle: bool) -> None:
        super().__init__(datasets, allow_pickle=allow_pickle)
        self._local, self._is_in_per_rank = local, False

    def _unregistered(self, value: Any, path: Path) -> Node:
        if not isinstance(value, PerRank | RNGState) or self._is_in_per_rank:
            return super()._unregistered(value, path)
        if path is None:
            raise UnsupportedTypeError(
                f"{self._file}: {self._describe(path)} is kept per rank, and so needs a name. Make it a member."
            )
        self._is_in_per_rank = True
        try:
            self._local.values[path] = self.encode(value.state_dict(), path or "value")
        finally:
            self._is_in_per_rank = False
        return {"type": "per_rank", "name": path}

    def _stateful(self, value: Any, state: Any, path: Path) -> Node:
        if path is not None and not self._is_in_per_rank:
            self._local.stateful[path] = value
        return super()._stateful(value, state, path)

    def _in_parts(self, tensor: torch.Tensor, path: Path) -> Tagged | None:
        if self._is_in_per_rank or not is_sharded(tensor):
            return super()._in_parts(tensor, path)
        datasets, local, shape = self._datasets, private.local_tensor(tensor), tuple(tensor.shape)
        parts, path = parts_to_save(tensor, self._file, self._describe(path)), datasets.path_for(path)
        storage = datasets.storage_for(path)
        dtype = DTYPE_NAMES[datasets.saved_dtype(tensor.dtype, shape, path, storage)]
        storage = storage._replace(dtype=None if dtype == DTYPE_NAMES[tensor.dtype] else dtype)
        datasets.keep_alive(tensor)
        # By storage, as an empty part has no address and every rank must find the same ties.
        held = id(tensor) if local is tensor else (storage_key(local), local.storage_offset(), local.stride())
        index = datasets.link(path, (held, shape, tensor.dtype, getattr(tensor, "placements", None), storage))
        if index is None:
            index = datasets.add(
                Record(path, dtype, shape, str(tensor.device), cast_from=storage.dtype and DTYPE_NAMES[tensor.dtype]),
                None,
            )
            self._local.parts[index] = [
                Part(corner, tuple(part.shape), datasets.add_tensor(part, f"{path}@{corner}", storage))
                for corner, part in parts.items()
            ]
        return self._tensor_node(index, tensor)
