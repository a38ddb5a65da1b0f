"""Finds which of a saved optimizer's parameters each of the target's is. Names count wherever there are any."""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, islice
from typing import Any
from urllib.parse import unquote

import torch

from h5ckpt._errors import listed
from h5ckpt._load.plan import FillPlan
from h5ckpt._load.report import Problem

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(module|_orig_mod|_forward_module|_checkpoint_wrapped_module)\.")
Groups = Sequence[Sequence[Any]]


def saved_positions(
    plan: FillPlan, parameters: Groups, own_names: Groups | None, saved_names: Groups | None, paths: Any, path: str
) -> list[list[int]] | None:
    """Return, for each parameter of each group, its position in the saved group. The groups have equal sizes.

    Args:
        paths: The tensor path that each saved parameter had in the model beside it, if the file says so.
    """
    sources = [[plan.memory.source_of(parameter) for parameter in group] for group in parameters]
    conflict = None
    for ours, theirs in _ways_of_naming(plan, sources, own_names, saved_names, paths):
        positions = list(map(_by_name, ours, theirs))
        if None not in positions:
            return positions  # type: ignore[return-value]
        conflict = ours, theirs
    if conflict is None:
        return _by_order(plan, parameters, sources, path)
    wanted, offered = (list(chain(*side)) for side in conflict)
    records, known = plan.saved.store.records, set(offered)
    odd = sorted(records[name].path if type(name) is int else str(name) for name in (set(wanted) ^ known) - {None})
    if not odd or any(own != saved and own in known for own, saved in zip(wanted, offered, strict=True)):
        found = f"grouped differently ({listed(odd, 5) or 'other groups'})"
        plan.report.mismatch(path, "a grouping of parameters", found)
        return None
    problem = (
        f"the parameters of {path or 'the optimizer'!r} have other names ({listed(odd, 5)}), so their state could go "
        "only by position"
    )
    plan.report.inexact.append(Problem(path, problem))
    return [list(range(len(group))) for group in parameters]


def places_by_name(
    plan: FillPlan, parameters: Groups, own_names: Groups | None, ids: Groups, paths: Any
) -> list[list[tuple[int, int]]] | None:
    """Return the saved group and position of each parameter, for one pipeline stage among several.

    If several groups have a name, the first counts. Returns None unless all are found.
    """
    places = [(number, at) for number, group in enumerate(ids) for at in range(len(group))]
    names = paths if type(paths) is list and len(paths) == len(places) else list(chain(*ids))
    saved = {
        _WRAPPERS.sub("", unquote(name)): place
        for name, place in reversed(list(zip(names, places, strict=True)))
        if type(name) is str
    }

    def find(parameter: torch.Tensor, own_name: str | None) -> tuple[int, int] | None:
        source = plan.memory.source_of(parameter)
        path = "" if source is None else plan.saved.store.records[source].path
        candidates = path, path.rpartition("/")[2], own_name or ""
        return next(filter(None, (saved.get(_WRAPPERS.sub("", unquote(name))) for name in candidates)), None)

    found = [
        [find(parameter, (own_names and own_names[number][at]) or None) for at, parameter in enumerate(group)]
        for number, group in enumerate(parameters)
    ]
    return None if None in chain(*found) else found  # type: ignore[return-value]


def _ways_of_naming(
    plan: FillPlan, sources: Groups, own_names: Groups | None, saved_names: Groups | None, paths: Any
) -> Iterator[tuple[Groups, Groups]]:
    """A parameter that this load fills goes by the saved tensor that it is filled from, which outlasts a `rename`."""
    store, has_sources = plan.saved.store, any(index is not None for index in chain(*sources))
    if has_sources and type(paths) is list and len(paths) == sum(map(len, sources)):
        owners = {record.path: store.owner(index) for index, record in enumerate(store.records)}
        theirs = (owners.get(path) if type(path) is str else None for path in paths)
        ours = [[None if index is None else store.owner(index) for index in group] for group in sources]
        if any(type(path) is str and path in owners for path in paths):
            yield ours, [list(islice(theirs, len(group))) for group in sources]
    if saved_names is None:
        return
    if has_sources:
        keys = [
            [None if at is None else unquote(store.records[at].path.rpartition("/")[2]) for at in group]
            for group in sources
        ]
        if set(chain(*_plain(keys))) - {None} <= set(chain(*_plain(saved_names))):
            yield _plain(keys), _plain(saved_names)
    if own_names is not None and all(len(set(group)) == len(group) for group in own_names):
        yield own_names, saved_names
        yield _plain(own_names), _plain(saved_names)


def _plain(names: Groups) -> Groups:
    return [[name and _WRAPPERS.sub("", str(name)) for name in group] for group in names]


def _by_name(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> list[int] | None:
    """Those that lack a name on one side take the positions that are left."""
    if ours == theirs:
        return list(range(len(ours)))
    positions, named = {name: at for at, name in enumerate(theirs) if name is not None}, set(ours) - {None}
    if len(positions) < len(theirs) - theirs.count(None) or len(named) < len(ours) - ours.count(None):
        return None
    left = [at for at, name in enumerate(theirs) if name not in named]
    unmatched = [name for name in ours if name not in positions]
    if any(name is not None and theirs[at] is not None for name, at in zip(unmatched, left, strict=True)):
        return None
    rest = iter(left)
    return [positions[name] if name in positions else next(rest) for name in ours]


def _by_order(plan: FillPlan, parameters: Groups, sources: Groups, path: str) -> list[list[int]]:
    """An optimizer's state dict has no names. Positions hold, unless the model now declares its layers otherwise."""
    records, found = plan.saved.store.records, []
    for group, indices in zip(parameters, sources, strict=True):
        positions, by_model = list(range(len(group))), dict[str, list[int]]()
        for at, index in enumerate(indices):
            if index is not None:
                by_model.setdefault(records[index].path.rpartition("/")[0], []).append(at)
        for own in by_model.values():
            as_saved = sorted(own, key=indices.__getitem__)
            if as_saved != own and _is_in_declared_order(plan, [group[at] for at in own]):
                for position, at in zip(own, as_saved, strict=True):
                    positions[at] = position
        found.append(positions)
    if any(positions != sorted(positions) for positions in found):
        problem = (
            f"the model declares its parameters in another order than it did, and {path or 'the optimizer'!r} was "
            "saved without their names, so its state could go only by the saved model's order"
        )
        plan.report.inexact.append(Problem(path, problem))
    return found


def _is_in_declared_order(plan: FillPlan, parameters: list[torch.Tensor]) -> bool:
    turns = plan.memory.turns_of(parameters)
    return turns == sorted(turns)
