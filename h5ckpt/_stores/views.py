"""Records that are strided views of another record, as the tensors of a `torch.save` archive are of its storages."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from h5ckpt._format.blocks import View, box_slices, boxes
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._io.sources import Extent
from h5ckpt._stores.base import Origin, Piece, Store
from h5ckpt._stores.native import NativeStore

_STEP_BYTES = 4 << 20


def read_view(store: Store, holder: int, view: View, itemsize: int, start: int, out: memoryview) -> None:
    """Fill `out` with the bytes of a view in C order, from `start` on."""
    if view.is_run:
        store.read([Piece(holder, view.first * itemsize + start, out)])
        return
    flat = np.frombuffer(out, f"V{itemsize}")
    for box in boxes(view.sizes, start // itemsize, start // itemsize + len(flat)):
        wanted = view.box(*box)
        target, flat = flat[: math.prod(wanted.sizes)].reshape(wanted.sizes), flat[math.prod(wanted.sizes) :]
        for corner, sizes in wanted.cut(_STEP_BYTES // itemsize):
            part = wanted.box(corner, sizes)
            store.read([Piece(holder, part.first * itemsize, memoryview(raw := bytearray(part.reach * itemsize)))])
            strides = [stride * itemsize if size > 1 else 0 for size, stride in zip(sizes, part.strides, strict=True)]
            target[box_slices(corner, sizes)] = np.ndarray(sizes, flat.dtype, raw, 0, strides)


class StoreWithViews(NativeStore):
    """For other HDF5 programs a view is a virtual dataset, which we never follow."""

    def _view_of(self, index: int) -> tuple[int, View] | None:
        record = self.records[self.owner(index)]
        return record.view and (record.view[0], View(record.view[1], record.shape, record.view[2]))

    def read_through_hdf5(self, indices: Sequence[int], *, offsets_hold: bool) -> None:
        super().read_through_hdf5([index for index in indices if not self._view_of(index)], offsets_hold=offsets_hold)

    def read(self, pieces: Sequence[Piece]) -> None:
        own = []
        for index, start, out in pieces:
            itemsize = ITEMSIZE[self.records[index].dtype]
            if (found := self._view_of(index)) is None:
                own.append(Piece(index, start, out))
            elif found[1].is_run:
                own.append(Piece(found[0], found[1].first * itemsize + start, out))
            else:
                read_view(self, *found, itemsize, start, out)
        super().read(own)

    def origins(self, index: int, corner: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[Origin]:
        found = self._view_of(index)
        if found is None or self.records[found[0]].dtype != self.records[index].dtype:
            return super().origins(index, corner, sizes)
        return iter([Origin((0,) * len(sizes), self, found[0], found[1].box(corner, sizes))])

    def extents(self, index: int) -> Iterator[Extent]:
        if (found := self._view_of(index)) is None:
            yield from super().extents(index)
        elif found[1].is_run:
            record = self.records[index]
            for source, offset, *_ in super().extents(found[0]):
                yield Extent(source, offset + found[1].first * ITEMSIZE[record.dtype], record.nbytes)

    def fingerprint(self, index: int) -> object:
        return None if self._view_of(index) else super().fingerprint(index)

    def stored_bytes(self, index: int) -> int:
        return 0 if self._view_of(index) else super().stored_bytes(index)

    def _hdf5_agrees(self, index: int) -> bool:
        return self._view_of(index) is not None or super()._hdf5_agrees(index)
