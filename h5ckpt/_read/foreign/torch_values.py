"""torch's own values in a pickle, as nodes. Tensors stay in the file, as views of its storages."""

import functools
import math
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from h5ckpt._errors import CorruptCheckpointError
from h5ckpt._format.blocks import View
from h5ckpt._format.dtypes import ITEMSIZE, QUANTIZED_INTEGERS, SPARSE_PARTS, TYPED_STORAGES
from h5ckpt._format.nodes import Node, Path, Tagged
from h5ckpt._format.spec import Record, checked_shape
from h5ckpt._format.zips import crc32, crc32_combine
from h5ckpt._read.foreign.pickles import PERSISTENT, Built, Global, OverLimit
from h5ckpt._read.foreign.rebuilding import Rebuilder, Unknown, constant
from h5ckpt._read.native import read_view
from h5ckpt._runtime import forks
from h5ckpt._runtime.threads import run_parallel
from h5ckpt._storage.records import Origin, Piece, RecordStore, UnreadableRecord
from h5ckpt._storage.sources import Extent, Source, replaced
from h5ckpt._tree.datasets import Datasets, Payload, PayloadStore, StoredPayload
from h5ckpt._tree.encoding import DeferredNode, Encoder

# The stores of foreign files: flat storages with a zip's CRCs, and the tensors that are views of them.


_STEP_BYTES = 4 << 20


@dataclass(eq=False)
class StorageFile:
    """A run of bytes in a file, such as a member of a zip archive."""

    name: str
    nbytes: int
    locate: Callable[[], tuple[Source, int]]  # which may take a read, so it is done when the bytes are wanted
    crc: int = 0  # torch can be told to leave it zero
    used_by: str | None = None
    _read: dict[int, tuple[int, int]] = field(default_factory=dict)  # where each read so far stopped, and its CRC

    @functools.cached_property
    def place(self) -> tuple[Source, int]:
        return self.locate()

    def read_into(self, start: int, out: memoryview) -> None:
        source, offset = self.place
        if source.read_into(offset + start, out) < len(out):
            if source.changed():
                raise replaced(source.name)
            raise CorruptCheckpointError(f"{source.name} is cut short, within {self.name}. Copy it again.")
        if self.crc and len(out):
            self._read[start] = start + len(out), crc32(out)

    def passes_check(self) -> bool:
        """Join the CRCs of what has been read, and read only what they leave out."""
        position = total = 0
        starts = sorted(self._read)
        while self.crc and position < self.nbytes:
            if position not in self._read:
                place = bisect_right(starts, position)
                stop = min(position + _STEP_BYTES, starts[place] if place < len(starts) else self.nbytes)
                self.read_into(position, memoryview(bytearray(stop - position)))
            stop, crc = self._read[position]
            total, position = crc32_combine(total, crc, stop - position), stop
        self._read.clear()
        return total == self.crc


class Storages(RecordStore):
    """Offers each member as a flat array of some dtype."""

    def __init__(self, source: Source) -> None:
        self.name, self.records, self._source = source.name, [], source
        # A remote read needs room for its bytes twice over.
        self.threads = source.threads
        self.job_bytes = min(source.job_bytes, max((20 << 20) // source.threads, source.job_bytes // 2))
        self._members: list[StorageFile] = []
        self._numbers: dict[tuple[StorageFile, str], int] = {}
        self._unconfirmed: set[StorageFile] = set()
        self._confirming = forks.PerProcess(threading.Lock)

    def number_of(self, member: StorageFile, dtype: str) -> int:
        if (member, dtype) not in self._numbers:
            self._numbers[member, dtype] = len(self.records)
            self.records.append(Record(member.name, dtype, (member.nbytes // ITEMSIZE[dtype],), "cpu"))
            self.records[-1].cut_into_blocks()
            self._members.append(member)
        return self._numbers[member, dtype]

    def read(self, pieces: Sequence[Piece]) -> None:
        for index, start, out in pieces:
            self._members[index].read_into(start, out)
            if self._members[index].crc:
                self._unconfirmed.add(self._members[index])

    def extents(self, index: int) -> Iterator[Extent]:
        yield Extent(*self._members[index].place, self._members[index].nbytes)

    def _damaged(self, members: list[StorageFile]) -> list[StorageFile]:
        damaged: list[StorageFile] = []

        def check(member: StorageFile) -> None:
            if member.passes_check():
                member.crc = 0  # once is enough
            else:
                damaged.append(member)
            self._unconfirmed.discard(member)

        with self._confirming.get():
            run_parallel(check, members, self.threads)
        if self._source.changed() if damaged else self._source.changed_under_reads():
            raise replaced(self.name)
        return damaged

    def confirm(self) -> None:
        for member in self._damaged(list(self._unconfirmed)):
            raise UnreadableRecord.of(self.name, member.used_by or member.name, _fault(member))

    def structure_faults(self) -> dict[str, str]:
        damaged = self._damaged(list(dict.fromkeys(self._members)))
        return {member.used_by or member.name: _fault(member) for member in damaged}

    def close(self) -> None:
        self._source.close()


def _fault(member: StorageFile) -> str:
    return f"is damaged: the zip member {member.name} fails its checksum"


class ViewPayload(Payload):
    """A strided view of a flat record of another store."""

    __slots__ = ("record", "store", "view")
    mutable = False

    def __init__(self, store: RecordStore, record: int, view: View) -> None:
        self.store, self.record, self.view = store, record, view

    def fill(self, start: int, out: memoryview) -> None:
        itemsize = ITEMSIZE[self.store.records[self.record].dtype]
        read_view(self.store, self.record, self.view, itemsize, start, out)


class ForeignStore(PayloadStore):
    """The datasets of a tree that was put together from the records of other stores."""

    def __init__(self, datasets: Datasets, inner: Sequence[RecordStore]) -> None:
        super().__init__(datasets.file, datasets.records, datasets.payloads)
        self._inner = inner
        if inner:
            self.job_bytes, self.threads = inner[0].job_bytes, inner[0].threads

    def origins(self, index: int, corner: tuple[int, ...], sizes: tuple[int, ...]) -> Iterator[Origin]:
        payload = self._payloads[self.owner(index)]
        if isinstance(payload, ViewPayload):
            return iter([Origin((0,) * len(sizes), payload.store, payload.record, payload.view.box(corner, sizes))])
        if isinstance(payload, StoredPayload):
            return payload.store.origins(payload.record, corner, sizes)
        return super().origins(index, corner, sizes)

    def extents(self, index: int) -> Iterator[Extent]:
        payload, record = self._payloads[self.owner(index)], self.records[index]
        if isinstance(payload, StoredPayload):
            yield from payload.store.extents(payload.record)
        elif isinstance(payload, ViewPayload) and payload.view.is_run:
            for source, offset, *_ in payload.store.extents(payload.record):
                yield Extent(source, offset + payload.view.first * ITEMSIZE[record.dtype], record.nbytes)

    def confirm(self) -> None:
        for store in self._inner:
            store.confirm()

    def structure_faults(self) -> dict[str, str]:
        return {path: fault for store in self._inner for path, fault in store.structure_faults().items()}

    def close(self) -> None:
        for store in self._inner:
            store.close()


# What a placeholder is called whose value only `torch.load` can build, though it does so safely.
NEEDS_TORCH = "torch.Tensor"

_STORAGE_DTYPES = {**{name: dtype for dtype, name in TYPED_STORAGES.items()}, "UntypedStorage": "uint8"}
_SCHEMES = [f"per_{unit}_{kind}" for unit in ("tensor", "channel") for kind in ("affine", "symmetric")]
_FORMATS = [f"{name}_format" for name in ("contiguous", "preserve")] + ["channels_last", "channels_last_3d"]
_CONSTANTS = {
    *ITEMSIZE,
    *QUANTIZED_INTEGERS,
    *SPARSE_PARTS,
    *_SCHEMES,
    *_FORMATS,
    "strided",
    "per_channel_affine_float_qparams",
}
_DEVICE = re.compile(r"[a-z_]+(:\d{1,3})?")
# An expanded tensor costs its file nothing, whatever its size.
_MAX_EXPANDED_BYTES = 1 << 30


class SavedStorage(NamedTuple):
    member: StorageFile
    dtype: str
    device: str
    first_byte: int = 0


def storage_dtype(kind: Global) -> str:
    return _STORAGE_DTYPES[kind.name.rpartition(".")[2]]


def element_bytes(dtype: str) -> int:
    return ITEMSIZE[QUANTIZED_INTEGERS.get(dtype, dtype)]


class TorchRebuilder(Rebuilder):
    def __init__(
        self,
        datasets: Datasets,
        storages: Storages,
        find: Callable[[Built], SavedStorage],
        pickle_bytes: int,
        encoding: str = "utf-8",
    ) -> None:
        """`find` gives the storage that a persistent id, or a call, stands for."""
        super().__init__(pickle_bytes, encoding)
        self.encoder = Encoder(datasets, allow_pickle=False, quiet=True)
        self._datasets, self._storages, self._find = datasets, storages, find
        self._expanded_bytes = 0

    def named(self, name: str) -> Any:
        if name.startswith("torch.") and name.removeprefix("torch.") in _CONSTANTS:
            return constant({"type": "torch", "name": name.removeprefix("torch.")})
        return super().named(name)

    def rule_for(self, built: Built) -> Callable[[Built], Any] | None:
        if (rule := _RULES.get(built.name)) is not None:
            return lambda built: rule(self, *built.arguments)
        if built.name in ("torch._C.Generator", "torch.Generator"):
            return self._generator
        return super().rule_for(built)

    def _dense(
        self, storage: SavedStorage, offset: Any, shape: Any, strides: Any, dtype: str, may_tie: bool = True
    ) -> DeferredNode:
        sizes = checked_shape(list(shape))
        start, *steps = (checked_shape([number])[0] for number in (offset, *strides))
        view = View(start + storage.first_byte // ITEMSIZE[dtype], sizes, tuple(steps))
        if math.prod(sizes):
            if (view.first + view.reach) * ITEMSIZE[dtype] > storage.member.nbytes:
                raise ValueError("a tensor reaches past the end of its storage")
            self._expand(max(0, math.prod(sizes) - view.reach) * ITEMSIZE[dtype])
        flat, datasets, first = self._storages.number_of(storage.member, dtype), self._datasets, list[int]()

        def node_at(path: Path) -> Node:
            path = datasets.path_for(path)
            index = datasets.link(path, (self._storages, flat, view)) if math.prod(sizes) and may_tie else None
            if index is None:
                self._expand(math.prod(sizes) * ITEMSIZE[dtype] if first else 0)
                record = Record(path, dtype, sizes, storage.device, _is_channels_last(view))
                record.cut_into_blocks()
                index = datasets.add(record, ViewPayload(self._storages, flat, view))
                storage.member.used_by = storage.member.used_by or path
            first.append(index)
            return {"type": "tensor", "dataset": index, **({"same_as": first[0]} if first[1:] else {})}  # type: ignore[typeddict-item]

        return DeferredNode(node_at)

    def _expand(self, nbytes: int) -> None:
        self._expanded_bytes += nbytes
        if self._expanded_bytes > _MAX_EXPANDED_BYTES:
            raise OverLimit(f"expands its tensors by more than {_MAX_EXPANDED_BYTES} bytes")

    def _tensor(
        self,
        storage: Built,
        offset: Any,
        shape: Any,
        strides: Any,
        requires_grad: Any = False,
        hooks: Any = None,
        bits: Any = None,
        dtype: str | None = None,
    ) -> DeferredNode:
        found = self._find(storage)
        if bits is not None and any(bits.fields().values()):  # conjugate or negative
            raise Unknown(NEEDS_TORCH)
        return self._dressed(self._dense(found, offset, shape, strides, dtype or found.dtype), requires_grad)

    def _tensor_of_dtype(
        self,
        storage: Built,
        offset: Any,
        shape: Any,
        strides: Any,
        grad: Any,
        hooks: Any,
        dtype: Global,
        bits: Any = None,
    ) -> DeferredNode:
        return self._tensor(storage, offset, shape, strides, grad, hooks, bits, dtype.name.removeprefix("torch."))

    def _dressed(self, tensor: Any, requires_grad: Any, state: Any = None, **members: Any) -> DeferredNode:
        if type(tensor) is not DeferredNode:
            raise ValueError("a tensor is made of something else")
        attributes = {} if state is None else self.value(state)
        if type(attributes) is not dict:  # it has slots, or a state of its own making
            raise Unknown(members.get("class", NEEDS_TORCH).replace(":", "."))

        def node_at(path: Path) -> Node:
            node: Any = tensor.node_at(path)
            if node["type"] != "unsaved":
                node.update(members, **({"requires_grad": True} if requires_grad is True else {}))
                node.update({"attributes": self.encoder.members(attributes, None)} if attributes else {})
            return node

        return DeferredNode(node_at) if members or attributes or requires_grad is True else tensor

    def _parameter(self, data: Any, requires_grad: Any = True, hooks: Any = None, state: Any = None) -> DeferredNode:
        return self._dressed(self.value(data), requires_grad, state, parameter=True)

    def _subclass(self, rebuild: Global, cls: Global, arguments: Any, state: Any) -> DeferredNode:
        if rebuild.name == "torch._utils._rebuild_wrapper_subclass":
            raise Unknown(cls.name)
        self.unknown.update({cls.name} - {"torch.Tensor"})
        named = {} if cls.name == "torch.Tensor" else {"class": ":".join(cls.name.rsplit(".", 1))}
        return self._dressed(self.value(Built(rebuild, arguments)), False, state, **named)

    def _of_parts(self, node: Tagged, parts: dict[str, Any]) -> DeferredNode:
        return DeferredNode(lambda path: {**node, **self.encoder.members(parts, path)})

    def _sparse(self, layout: Built, data: Any) -> DeferredNode:
        name = layout.arguments[0].removeprefix("torch.")
        parts = dict(zip(SPARSE_PARTS[name], map(self.value, data), strict=False))
        shape, *coalesced = data[len(parts) :]
        node: Tagged = {"type": "sparse", "layout": name, "shape": list(checked_shape(list(shape.arguments[0])))}
        return self._of_parts({**node, "coalesced": coalesced == [True]} if name == "sparse_coo" else node, parts)

    def _quantized(self, storage: Built, offset: Any, shape: Any, strides: Any, scheme: Any, *_: Any) -> DeferredNode:
        found = self._find(storage)
        if "x" in found.dtype:
            raise Unknown(NEEDS_TORCH)
        names = ("scale", "zero_point") if "per_tensor" in scheme[0].name else ("scales", "zero_points", "axis")
        parts = dict(zip(names, map(self.value, scheme[1:]), strict=True))
        integers = self._dense(found, offset, shape, strides, QUANTIZED_INTEGERS[found.dtype], may_tie=False)
        return self._of_parts(
            {"type": "quantized", "dtype": found.dtype, "shape": list(shape)}, {"integers": integers, **parts}
        )

    def _meta(self, dtype: Global, shape: Any, strides: Any, requires_grad: Any) -> DeferredNode:
        geometry: Tagged = {"shape": list(checked_shape(list(shape))), "strides": list(checked_shape(list(strides)))}
        return self._dressed(
            constant({"type": "meta", "dtype": dtype.name.removeprefix("torch."), **geometry}), requires_grad
        )

    def _device(self, kind: Any, index: Any = None) -> DeferredNode:
        is_plain = isinstance(kind, str) and isinstance(index, int | None)
        if not is_plain or not _DEVICE.fullmatch(name := str(kind) + ("" if index is None else f":{index}")):
            raise ValueError("a device has no name")
        return constant({"type": "device", "name": name})

    def _generator(self, built: Built) -> DeferredNode:
        value = {
            "device": ":".join(map(str, self.value(built.arguments[0].arguments))),
            "state": self.value(built.state[2]),
        }
        return DeferredNode(
            lambda path: {"type": "registered", "name": "torch.Generator", "value": self.encoder.encode(value, path)}
        )

    def _needs_torch(self, *arguments: Any) -> None:
        raise Unknown(NEEDS_TORCH)

    def _persistent(self, identity: Any) -> None:
        """A bare storage, or the class of a module in the oldest files."""
        raise Unknown(identity[1].name if identity[0] == "module" else NEEDS_TORCH)


def _is_channels_last(view: View) -> bool:
    order = (0, *range(2, len(view.sizes)), 1)
    if len(view.sizes) not in (4, 5) or view.is_run:
        return False
    return View(0, *(tuple(numbers[axis] for axis in order) for numbers in view[1:])).is_run  # type: ignore[union-attr, index]


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"], TorchRebuilder._tensor),
    "torch._utils._rebuild_tensor_v3": TorchRebuilder._tensor_of_dtype,
    "torch._utils._rebuild_parameter": TorchRebuilder._parameter,
    "torch._utils._rebuild_parameter_with_state": TorchRebuilder._parameter,
    "torch.nn.parameter.Parameter": TorchRebuilder._parameter,
    "torch._tensor._rebuild_from_type_v2": TorchRebuilder._subclass,
    "torch._utils._rebuild_sparse_tensor": TorchRebuilder._sparse,
    "torch._utils._rebuild_qtensor": TorchRebuilder._quantized,
    "torch._utils._rebuild_meta_tensor_no_storage": TorchRebuilder._meta,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda self, data, dtype, device, grad: self._dressed(
        self.value(data), grad
    ),
    "torch._utils._rebuild_nested_tensor": TorchRebuilder._needs_torch,
    "torch.Size": lambda self, sizes: constant(
        {"type": "size", "sizes": [int.__int__(size) for size in self.value(sizes)]}
    ),
    "torch.device": TorchRebuilder._device,
    "torch.serialization._get_layout": lambda self, name: self.named(name),
    "torch.torch_version.TorchVersion": lambda self, text: constant(
        {"type": "registered", "name": "torch.version", "value": str.__str__(self.value(text))}
    ),
    PERSISTENT.name: TorchRebuilder._persistent,
}
