"""Checks, before anything is written, that tensors which share memory in the target have saved values that agree."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from h5ckpt._format.nodes import type_of
from h5ckpt._load.report import Problem, Report
from h5ckpt._load.saved import SavedTree
from h5ckpt._tensors.comparing import is_same
from h5ckpt._tensors.raw import allocate, is_ordinary, on_storage, reach, storage_key

_REMEDY = "Give each its own memory, as with copy.deepcopy."


class Filled(NamedTuple):
    target: torch.Tensor
    node: Any
    path: str


def check_tie(saved: SavedTree, report: Report, first: Filled, second: Filled) -> None:
    if not _are_known_to_be_equal(saved, first.node, second.node) and not (
        saved.holds_placeholder([first.node, second.node]) or is_same(*(_values(saved, one) for one in (first, second)))
    ):
        problem = f"{second.path!r} is tied to {first.path!r} in the target, but their saved values differ"
        report.inexact.append(Problem(second.path, problem, _REMEDY))


def _are_known_to_be_equal(saved: SavedTree, first: Any, second: Any) -> bool:
    if type_of(first) != "tensor" or type_of(second) != "tensor":
        return False
    store, indices = saved.store, (first["dataset"], second["dataset"])
    marks = [(store.records[index].dtype, store.fingerprint(index)) for index in indices]
    return store.owner(indices[0]) == store.owner(indices[1]) or (marks[0][1] is not None and marks[0] == marks[1])


def _values(saved: SavedTree, filled: Filled) -> torch.Tensor:
    values = saved.peek(filled.node, filled.path).detach()
    return values.to(values.device, filled.target.dtype)  # type: ignore[no-any-return]


def check_overlaps(saved: SavedTree, report: Report, tensors: Iterable[Filled]) -> None:
    """Views that overlap are filled in a copy of their memory on the host, and must all read back as saved."""
    by_storage: dict[Hashable, list[Filled]] = {}
    for filled in tensors:
        if is_ordinary(target := filled.target) and target.numel() and not (target.is_meta or target.is_quantized):
            by_storage.setdefault(storage_key(target), []).append(filled)
    for start, stop, together in (found for views in by_storage.values() for found in _overlapping(views)):
        start -= start % 16  # which keeps every element aligned
        memory = allocate((stop - start,), torch.uint8).untyped_storage()
        copies = [
            on_storage(memory, one.target, (_span(one)[0] - start) // one.target.element_size()) for one in together
        ]
        for copy, filled in zip(copies, together, strict=True):
            copy.copy_(saved.peek(filled.node, filled.path).detach())
        for copy, filled in zip(copies, together, strict=True):
            if not is_same(copy, _values(saved, filled)):
                other = next(one.path for one in together if one is not filled)
                problem = f"{filled.path!r} shares memory with {other!r} in the target, but their saved values differ"
                report.mismatched.append(Problem(filled.path, problem, _REMEDY))


def _span(filled: Filled) -> tuple[int, int]:
    first, size = int(filled.target.storage_offset()), filled.target.element_size()
    return first * size, (first + reach(filled.target)) * size


def _overlapping(views: list[Filled]) -> Iterator[tuple[int, int, list[Filled]]]:
    runs: list[tuple[int, int, list[Filled]]] = []
    for view in sorted(views, key=_span) if len(views) > 1 else ():
        start, stop = _span(view)
        if runs and start < runs[-1][1]:
            runs[-1] = runs[-1][0], max(stop, runs[-1][1]), runs[-1][2]
            runs[-1][2].append(view)
        else:
            runs.append((start, stop, [view]))
    return (run for run in runs if len(run[2]) > 1)
