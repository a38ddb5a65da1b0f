"""Where loaded tensors go, and when they are read: the forms of `map_location`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from h5ckpt._errors import CheckpointError, CorruptCheckpointError
from h5ckpt._format.dtypes import NUMPY_TYPES
from h5ckpt._format.records import Record
from h5ckpt._io.progress import progress_bar
from h5ckpt._stores.base import Store, UnreadableRecord
from h5ckpt._tensors.backing import Backing
from h5ckpt._tensors.lazy import lazy_tensor
from h5ckpt._tensors.raw import CPU, allocate, dtype_of, on_storage
from h5ckpt._tensors.reading import Request, read_into, read_tensor

MapLocation = str | int | torch.device | Mapping[Any, Any] | Callable[[Any, str], Any] | None


def is_lazy(map_location: MapLocation) -> bool:
    return map_location is None or (isinstance(map_location, str) and map_location == "cache")


def check_map_location(map_location: MapLocation) -> None:
    if is_lazy(map_location) or isinstance(map_location, Mapping) or callable(map_location):
        return
    try:
        torch.device(map_location)  # type: ignore[arg-type]
    except (RuntimeError, TypeError) as error:
        kind = ValueError if isinstance(map_location, str | int) else TypeError
        raise kind(
            f"map_location must be None, 'cache', a device, a dict or a callable, not {map_location!r}"
        ) from error


class Placement:
    """Gives a decoder the contents of datasets."""

    def __init__(self, store: Store, map_location: MapLocation) -> None:
        self._store, self._map_location = store, map_location
        self._read: dict[int, torch.Tensor] = {}  # these three go by the owners of ties
        self._backings: dict[int, Backing] = {}
        self._arrays: dict[int, np.ndarray] = {}
        self._given: set[int] = set()
        self._given_owners: set[int] = set()
        self._devices: dict[str, torch.device] = {}

    def read_ahead(self, indices: Iterable[int], progress: bool = False) -> None:
        """Read, in one parallel pass, whichever of these records is not to be lazy."""
        store, lazy = self._store, is_lazy(self._map_location)
        wanted = [index for index in indices if not lazy or store.records[index].read_at_open]
        owners = [index for index in dict.fromkeys(map(store.owner, wanted)) if not (lazy and index in store.faults)]
        if callable(self._map_location):
            self._read_through_callable(owners, self._map_location, progress)
            return
        requests = [Request(index, self._allocate(store.records[index])) for index in owners]
        real = [request for request in requests if not request.target.is_meta]
        with progress_bar(
            progress, "Loading", sum(store.records[request.record].nbytes for request in real)
        ) as advance:
            try:
                read_into(store, real, advance)
            except UnreadableRecord:
                if not lazy:
                    raise
                requests = self._readable(requests)
        self._read.update((request.record, request.target) for request in requests)

    def _readable(self, requests: Sequence[Request]) -> list[Request]:
        """Leave out the damaged ones, which then raise when used, like any lazy tensor."""
        try:
            read_into(self._store, requests)
        except UnreadableRecord:
            half = len(requests) // 2
            return self._readable(requests[:half]) + self._readable(requests[half:]) if half else []
        return list(requests)

    def _allocate(self, record: Record) -> torch.Tensor:
        saved = record.device
        if saved is not None and saved not in self._devices:
            self._devices[saved] = self._usable(self._destination(saved), record)
        device = CPU if saved is None else self._devices[saved]
        return allocate(record.shape, dtype_of(record, self._store.name), device, record.channels_last)

    def _destination(self, saved: str) -> Any:
        rule = self._map_location
        if is_lazy(rule):
            return CPU
        if isinstance(rule, Mapping):
            return next((target for source, target in rule.items() if str(source) == saved), saved)
        return rule

    def _usable(self, name: Any, record: Record) -> torch.device:
        try:
            return torch.empty(0, device=name).device
        except Exception as error:
            raise CheckpointError(
                f"{self._store.name}: {record.path!r} cannot be put on device {name} ({str(error)[:200]}). "
                "Pass a map_location that exists here, such as 'cpu'."
            ) from error

    def _read_through_callable(self, owners: list[int], rule: Callable[[Any, str], Any], progress: bool) -> None:
        records = self._store.records
        with progress_bar(progress, "Loading", sum(records[index].nbytes for index in owners)) as advance:
            for index in owners:
                tensor, record = read_tensor(self._store, index), records[index]
                if record.device is not None:
                    moved = rule(tensor.untyped_storage(), record.device)
                    if moved is None:
                        tensor = tensor.to(self._usable(record.device, record))
                    else:
                        tensor = on_storage(moved.untyped(), tensor, 0)
                self._read[index] = tensor
                advance(record.nbytes)

    def _claim(self, index: int, is_tensor: bool) -> int:
        records = self._store.records
        valid = type(index) is int and 0 <= index < len(records) and (records[index].device is not None) == is_tensor
        if not valid or index in self._given:
            raise CorruptCheckpointError(
                f"{self._store.name}: the tree refers wrongly to dataset {index!r:.40}. Use another copy of the file."
            )
        self._given.add(index)
        return self._store.owner(index)

    def tensor(self, index: int) -> torch.Tensor:
        owner = self._claim(index, is_tensor=True)
        if owner not in self._read and not is_lazy(self._map_location):
            self.read_ahead([owner])
        if owner in self._read:
            tensor = self._read[owner]
            if owner in self._given_owners:
                return tensor.detach()
            self._given_owners.add(owner)
            return tensor
        if owner not in self._backings:
            self._backings[owner] = Backing(self._store, owner, keep=self._map_location is not None)
        return lazy_tensor(self._backings[owner])

    def array(self, index: int) -> np.ndarray:
        owner = self._claim(index, is_tensor=False)
        if owner not in self._arrays:
            if self._store.records[owner].dtype not in NUMPY_TYPES:
                raise ValueError("an array has a dtype that NumPy lacks")
            self._arrays[owner] = (
                self._read[owner] if owner in self._read else read_tensor(self._store, owner)
            ).numpy()
        return self._arrays[owner]

    def tied(self, index: int, other: int) -> bool:
        return self._store.owner(index) == self._store.owner(other)
