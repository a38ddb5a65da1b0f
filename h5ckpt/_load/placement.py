"""Where loaded tensors go, and when they are read: the forms of `map_location`."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from h5ckpt._errors import CheckpointError
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._format.spec import Record
from h5ckpt._load.arrays import Claims
from h5ckpt._read.ahead import ReadAhead
from h5ckpt._read.validation import read_and_discard
from h5ckpt._runtime.threads import Advance, no_progress
from h5ckpt._storage.records import RecordStore, UnreadableRecord
from h5ckpt._tensors.lazy import Backing, lazy_tensor
from h5ckpt._tensors.raw import CPU, TORCH_DTYPES, allocate, dtype_of, on_storage
from h5ckpt._tensors.reading import Fill, fills_of, read_into, read_tensor

# `map_location="mmap"`: plain tensors on a file's own pages, copied only where they are written.


def mapped_tensors(store: RecordStore, indices: list[int], verify: bool, advance: Advance) -> dict[int, torch.Tensor]:
    """Return those of these records that lie in a local file just as they lie in memory."""
    mapping_of = functools.cache(lambda source: source.mapping())
    tensors: dict[int, torch.Tensor] = {}
    taken: set[tuple[int, int]] = set()
    for index in indices:
        record = store.records[index]
        extents = [] if record.read_at_open or record.channels_last else list(store.extents(index))
        if len(extents) != 1 or not extents[0].is_verbatim or extents[0].nbytes != record.nbytes:
            continue
        source, offset, nbytes, _ = extents[0]
        # Two equal tensors may refer to the same bytes of a base, and must not see each other's writes.
        if (whole := mapping_of(source)) is None or offset + nbytes > len(whole) or (id(source), offset) in taken:
            continue
        taken.add((id(source), offset))
        flat = torch.frombuffer(whole[offset : offset + nbytes], dtype=dtype_of(record, store.name))
        if not flat.data_ptr() % ITEMSIZE[record.dtype]:
            tensors[index] = flat.view(record.shape).detach()
    if verify:
        read_and_discard(store, list(tensors), advance)
        store.confirm()
    else:
        advance(sum(tensor.nbytes for tensor in tensors.values()))
    return tensors


MapLocation = str | int | torch.device | Mapping[Any, Any] | Callable[[Any, str], Any] | None


def is_lazy(map_location: MapLocation) -> bool:
    return map_location is None or (isinstance(map_location, str) and map_location == "cache")


def is_mapped(map_location: MapLocation) -> bool:
    return isinstance(map_location, str) and map_location == "mmap"


def check_map_location(map_location: MapLocation) -> None:
    if is_lazy(map_location) or is_mapped(map_location) or isinstance(map_location, Mapping) or callable(map_location):
        return
    try:
        torch.device(map_location)  # type: ignore[arg-type]
    except (RuntimeError, TypeError) as error:
        kind = ValueError if isinstance(map_location, str | int) else TypeError
        raise kind(
            f"map_location must be None, 'cache', 'mmap', a device, a dict or a callable, not {map_location!r}"
        ) from error


def usable_device(name: Any, file: str, what: str, option: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except Exception as error:
        raise CheckpointError(
            f"{file}: {what} cannot be put on device {name} ({str(error)[:200]}). "
            f"Pass a {option} that exists here, such as 'cpu'."
        ) from error


class Placement:
    """Gives a decoder the contents of datasets."""

    def __init__(self, store: RecordStore, map_location: MapLocation, verifies_mapped: bool = True) -> None:
        self._verifies_mapped = verifies_mapped
        self.store, self._map_location, self._claims = store, map_location, Claims(store)
        self._read: dict[int, torch.Tensor] = {}  # these five go by the owners of ties
        self._backings: dict[int, Backing] = {}
        self._arrays: dict[int, np.ndarray] = {}
        self._overrides: dict[int, tuple[torch.device, torch.dtype | None]] = {}
        self._rooms: dict[int, torch.Tensor] = {}
        self._uncast: set[int] = set()
        self._ahead = ReadAhead(store)
        self._given_owners: set[int] = set()
        self._devices: dict[str, torch.device] = {}

    def override_placement(self, index: int, device: torch.device, dtype: torch.dtype | None) -> None:
        """Have one tensor go to another device than the rest, and perhaps be cast."""
        self._overrides[self.store.owner(index)] = device, dtype

    def restore_dtypes(self, indices: Iterable[int]) -> None:
        """Have those of these tensors that were cast as they were saved come back in the dtypes that they had."""
        self._uncast.update(self.store.owner(index) for index in indices if self.store.records[index].cast_from)

    def provide_room(self, index: int, make: Callable[[tuple[int, ...], torch.dtype], torch.Tensor]) -> None:
        """Have one tensor read into host memory that `make` gives."""
        if (owner := self.store.owner(index)) not in self._rooms:
            record = self.store.records[owner]
            self._rooms[owner] = make(record.shape, dtype_of(record, self.store.name))

    def fills(self, owners: list[int]) -> list[Fill]:
        """Allocate these records, for a caller that reads them itself before it decodes any."""
        self._read.update({index: self._allocate(index) for index in owners})
        return self._fills_of({index: self._read[index] for index in owners})

    def to_read_ahead(self, indices: Iterable[int]) -> list[int]:
        """Return the owners of those records that are not to be lazy."""
        store, lazy = self.store, is_lazy(self._map_location)
        wanted = [index for index in indices if not lazy or store.records[index].read_at_open]
        return [index for index in dict.fromkeys(map(store.owner, wanted)) if not (lazy and index in store.faults)]

    def read_ahead(self, owners: list[int], advance: Advance = no_progress) -> None:
        """Read these records in one parallel pass."""
        if callable(self._map_location):
            self._read_through_callable(owners, self._map_location, advance)
            return
        if is_mapped(self._map_location):
            self._read.update(mapped_tensors(self.store, owners, self._verifies_mapped, advance))
        targets = {index: self._allocate(index) for index in owners if index not in self._read}
        try:
            self._fill(targets, advance)
        except UnreadableRecord:
            if not is_lazy(self._map_location):
                raise
            targets = self._readable(targets)
        self._read.update(targets)

    def _fill(self, targets: dict[int, torch.Tensor], advance: Advance = no_progress) -> None:
        read_into(self._fills_of(targets), advance)

    def _fills_of(self, targets: dict[int, torch.Tensor]) -> list[Fill]:
        real = ((index, target) for index, target in targets.items() if not target.is_meta)
        return [fill for pair in real for fill in fills_of(self.store, *pair)]

    def _readable(self, targets: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Leave out the damaged ones, which then raise when used, like any lazy tensor."""
        try:
            self._fill(targets)
        except UnreadableRecord:
            pairs, half = list(targets.items()), len(targets) // 2
            return self._readable(dict(pairs[:half])) | self._readable(dict(pairs[half:])) if half else {}
        return targets

    def _allocate(self, index: int) -> torch.Tensor:
        if index in self._rooms and index not in self._overrides:
            return self._rooms[index]
        record = self.store.records[index]
        saved = record.device
        if saved is not None and saved not in self._devices:
            self._devices[saved] = self._usable(self._destination(saved), record)
        device, dtype = (CPU, None) if saved is None else self._overrides.get(index, (self._devices[saved], None))
        if dtype is None and index in self._uncast:
            dtype = TORCH_DTYPES.get(record.cast_from or "")
        return allocate(record.shape, dtype or dtype_of(record, self.store.name), device, record.channels_last)

    def _destination(self, saved: str) -> Any:
        rule = self._map_location
        if is_lazy(rule) or is_mapped(rule):
            return CPU
        if isinstance(rule, Mapping):
            return next((target for source, target in rule.items() if str(source) == saved), saved)
        return rule

    def _usable(self, name: Any, record: Record) -> torch.device:
        return usable_device(name, self.store.name, repr(record.path), "map_location")

    def _read_through_callable(self, owners: list[int], rule: Callable[[Any, str], Any], advance: Advance) -> None:
        for index in owners:
            tensor, record = read_tensor(self.store, index), self.store.records[index]
            if record.device is not None:
                moved = rule(tensor.untyped_storage(), record.device)
                if moved is None:
                    tensor = tensor.to(self._usable(record.device, record))
                else:
                    tensor = on_storage(moved.untyped(), tensor, 0)
            self._read[index] = tensor
            advance(record.nbytes)

    def tensor(self, index: int) -> torch.Tensor:
        owner = self._claims.owner_of(index, is_tensor=True)
        if owner not in self._read and not is_lazy(self._map_location):
            self.read_ahead([owner])
        if owner in self._read:
            tensor = self._read[owner]
            if owner in self._given_owners:
                return tensor.detach()
            self._given_owners.add(owner)
            return tensor
        if owner not in self._backings:
            self._backings[owner] = Backing(self.store, owner, keep=self._map_location is not None)
            self._backings[owner].ahead = self._ahead
        return lazy_tensor(self._backings[owner])

    def array(self, index: int) -> np.ndarray:
        owner = self._claims.owner_of(index, is_tensor=False)
        if owner not in self._arrays:
            self._arrays[owner] = (self._read[owner] if owner in self._read else read_tensor(self.store, owner)).numpy()
        return self._arrays[owner]
