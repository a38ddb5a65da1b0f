"""`h5ckpt average`. Each block of the mean is computed as it is written, so no tensor is ever held whole."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

import torch

from h5ckpt._cli import convert
from h5ckpt._cli.entries import Entry, entries_of, open_argument, selected
from h5ckpt._cli.runs import latest_step
from h5ckpt._errors import CheckpointError
from h5ckpt._format.dtypes import ITEMSIZE
from h5ckpt._format.nodes import dict_node
from h5ckpt._read.folders import member_for
from h5ckpt._storage import locate_place
from h5ckpt._storage.records import Checkpoint, Piece, RecordStore
from h5ckpt._tensors.raw import TORCH_DTYPES, allocate, host_bytes

_AVERAGED = "float16", "bfloat16", "float32", "float64", "complex64", "complex128"
_ELEMENTS_AT_ONCE = 1 << 18


class _MeanStore(RecordStore):
    """The last of the checkpoints, with the mean in place of each record that has `sources`."""

    def __init__(self, stores: Sequence[RecordStore], sources: dict[int, list[int]]) -> None:
        self._stores, self._sources = stores, sources
        self.name, self.records = stores[-1].name, stores[-1].records
        self.remedy_for_unread = stores[-1].remedy_for_unread

    def owner(self, index: int) -> int:
        return self._stores[-1].owner(index)

    def confirm(self) -> None:
        for store in self._stores:
            store.confirm()

    def read(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            if (sources := self._sources.get(self.owner(piece.record))) is None:
                self._stores[-1].read([piece])
            elif len(piece.out):
                dtype = TORCH_DTYPES[self.records[piece.record].dtype]
                self._average(sources, piece.start // dtype.itemsize, torch.frombuffer(piece.out, dtype=dtype))

    def _average(self, sources: list[int], first: int, out: torch.Tensor) -> None:
        wide = torch.complex128 if out.is_complex() else torch.float64
        for start in range(0, len(out), _ELEMENTS_AT_ONCE):
            part = out[start : start + _ELEMENTS_AT_ONCE]
            total = torch.zeros(len(part), dtype=wide)
            for store, index in zip(self._stores, sources, strict=True):
                dtype = store.records[index].dtype
                values = allocate((len(part),), TORCH_DTYPES[dtype])
                store.read([Piece(index, (first + start) * ITEMSIZE[dtype], host_bytes(values))])
                total += values
            part.copy_(total.div_(len(sources)))


def run(options: Namespace) -> int:
    for source in options.sources:
        if (step := latest_step(place := locate_place(source, options.storage_options))) is not None:
            raise CheckpointError(f"{place.name} is a run. Name the steps to average, such as {step.place.name}.")
        if place.identity == locate_place(options.destination, options.storage_options).identity:
            raise CheckpointError(f"{place.name} is one of the sources. Name another file for --output.")
    if options.root:
        members = [
            member_for(locate_place(source, options.storage_options), options.root) for source in options.sources
        ]
        if len({root for _, root in members}) == 1:
            options.sources, options.root = [member.name for member, _ in members], members[0][1]
    checkpoints = [open_argument(source, options) for source in options.sources]
    last, by_path = checkpoints[-1], [_tensors_of(checkpoint, options) for checkpoint in checkpoints]
    sources: dict[int, list[int]] = {}
    for path in dict.fromkeys(path for tensors in by_path for path in tensors):
        indices = [
            _counterpart(path, one, tensors, last, by_path[-1])
            for one, tensors in zip(checkpoints, by_path, strict=True)
        ]
        owners = [one.store.owner(index) for one, index in zip(checkpoints, indices, strict=True)]
        if sources.setdefault(owners[-1], owners) != owners:
            raise CheckpointError(f"{path!r} is tied in {last.name}, but not in all the others. Name that one first.")
    spec = replace(last.spec, metadata=dict_node({"average_of": list(options.sources)}), shards=None, torch=None)
    mean = replace(last, spec=spec, store=_MeanStore([one.store for one in checkpoints], sources))
    return convert.convert(Namespace(**vars(options), source=options.sources[-1]), lambda _: mean)


def _tensors_of(checkpoint: Checkpoint, options: Namespace) -> dict[str, int]:
    """Return the records to average. Counters and masks are taken from the last checkpoint."""
    whole, found = entries_of(checkpoint), {}

    def visit(entry: Entry) -> None:
        if entry.dataset is not None and entry.kind != "pickle":
            if (dtype := checkpoint.store.records[entry.dataset].dtype).startswith(("float8", "float4")):
                raise CheckpointError(
                    f"{checkpoint.name}: {entry.path!r} is {dtype}, whose values depend on a scale. Leave it out with "
                    "--select, or average the weights before they are quantized."
                )
            if dtype in _AVERAGED and entry.name != "step":
                found[entry.path] = entry.dataset
        elif entry.kind in ("sparse", "quantized") or (
            isinstance(entry.node, dict) and entry.node["type"] == "wrapper"
        ):
            raise CheckpointError(
                f"{checkpoint.name}: {entry.path!r} is no dense tensor, so it cannot be averaged. "
                "Leave it out with --select."
            )
        for child in entry.children or ():
            visit(child)

    kept = selected(whole, options.select or [], checkpoint.name)
    visit(selected(kept, [options.root] if options.root else [], checkpoint.name))
    return found


def _counterpart(path: str, one: Checkpoint, tensors: dict[str, int], last: Checkpoint, lasts: dict[str, int]) -> int:
    for checkpoint, found in ((one, tensors), (last, lasts)):
        if path not in found:
            raise CheckpointError(
                f"{checkpoint.name} has no floating-point tensor {path!r}, as another source has. "
                "Choose what all have, with --root or --select."
            )
    ours, theirs = one.store.records[tensors[path]], last.store.records[lasts[path]]
    if ours.shape != theirs.shape or ("complex" in ours.dtype) != ("complex" in theirs.dtype):
        raise CheckpointError(
            f"{path!r} is {ours.dtype} {list(ours.shape)} in {one.name}, but {theirs.dtype} {list(theirs.shape)} in "
            f"{last.name}. Leave it out with --select."
        )
    return tensors[path]
