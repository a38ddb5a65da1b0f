"""Fills an optimizer."""

import inspect
import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, islice
from typing import Any
from urllib.parse import unquote

import torch
from torch.optim import Optimizer

from h5ckpt._errors import listed
from h5ckpt._format.nodes import Node, datasets_in, join
from h5ckpt._restore.containers import kind_of, matched_keys
from h5ckpt._restore.optimizer_dtypes import check_dtypes, is_torchs_own, keeping_dtypes
from h5ckpt._restore.plan import RestorePlan, Walk
from h5ckpt._restore.report import Problem
from h5ckpt._restore.saved import ABSENT, dict_node_of, live_node
from h5ckpt._restore.stateful import plan_stateful
from h5ckpt._tensors.wrappers import (
    has_torch_layout,
    is_same,
    load_optimizer_state,
    local_optimizer,
    optimizer_state,
    parameters_of,
    plain_optimizer,
)

# Finds which of a saved optimizer's parameters each of the target's is. Names count wherever there are any.


_WRAPPERS = re.compile(r"(?:^|(?<=\.))(module|_orig_mod|_forward_module|_checkpoint_wrapped_module)\.")
Groups = Sequence[Sequence[Any]]


def saved_positions(
    plan: RestorePlan, parameters: Groups, own_names: Groups | None, saved_names: Groups | None, paths: Any, path: str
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
    plan: RestorePlan, parameters: Groups, own_names: Groups | None, ids: Groups, paths: Any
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
    plan: RestorePlan, sources: Groups, own_names: Groups | None, saved_names: Groups | None, paths: Any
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


def _by_order(plan: RestorePlan, parameters: Groups, sources: Groups, path: str) -> list[list[int]]:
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


def _is_in_declared_order(plan: RestorePlan, parameters: list[torch.Tensor]) -> bool:
    turns = plan.memory.turns_of(parameters)
    return turns == sorted(turns)


# Fills an optimizer. Its state goes where its parameters are, and by their names if both sides have them.


# Options come and go with torch's versions, but these tell one kind of optimizer from another.
_TELLING_OPTIONS = ("betas", "momentum", "alpha", "rho", "lr_decay")
# These have the same options, and differ in their state.
_NEEDED_STATE: dict[type, str] = {
    **dict.fromkeys([torch.optim.Adam, torch.optim.AdamW, torch.optim.RAdam], "exp_avg_sq"),
    torch.optim.Adamax: "exp_inf",
    torch.optim.NAdam: "mu_product",
}
# In torch's own optimizers, these have their parameter's shape.
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")
_LISTS = ("params", "param_names")

Group = dict[Any, Node]


def plan_optimizer(
    walk: Walk, optimizer: Optimizer, node: Node, path: str, names: list[list[str]] | None = None
) -> None:
    """`names` has those of the parameters in their model, in one list for each group."""
    walk.later.append(lambda: _plan_optimizer(walk, optimizer, node, path, names))


def _plan_optimizer(walk: Walk, optimizer: Optimizer, node: Any, path: str, names: list[list[str]] | None) -> None:
    plan, optimizer = walk.plan, plain_optimizer(optimizer)
    try:
        current = optimizer_state(optimizer, whole=False)
    except RuntimeError:  # one that gathers its state from the ranks may have none to give yet
        current = Optimizer.state_dict(optimizer)
    if not has_torch_layout(current, optimizer):
        plan_stateful(walk, optimizer, node, path, current)
        return
    at_groups, at_state = join(path, "param_groups"), join(path, "state")
    if (saved := walk.match.mapping(node, path)) is None or (groups := _saved_groups(plan, saved, path)) is None:
        return
    if (entries := walk.match.mapping(saved["state"], at_state)) is None:
        return
    entries, names = _without_renaming(plan, entries, groups, names)
    ids = [plan.saved.peek(group["params"], path) for group in groups]
    own_groups: Any = plan.saved.without_foreign(saved["param_groups"], dict(enumerate(ids)))
    # Of a parameter that this rank had, it gets only the state that it had.
    entries = plan.saved.without_foreign(saved["state"], entries, set(chain(*ids)) - set(chain(*own_groups.values())))
    if (matched := _matched_groups(walk, optimizer, groups, ids, len(own_groups), names, node, path)) is None:
        return
    groups, saved_ids = matched
    for key in set(chain(*ids)).difference(*saved_ids).intersection(entries):  # another pipeline stage may take it
        walk.match.common_keys({}, {key: entries.pop(key)}, at_state)
    defaults = (local_optimizer(optimizer) or optimizer).defaults
    if absent := [name for name in _TELLING_OPTIONS if name in defaults and name not in groups[0]]:
        plan.report.mismatch(path, f"a {type(optimizer).__name__}", f"an optimizer without {absent[0]!r}")
        return
    parts = {
        "state": _plan_state(walk, optimizer, current, entries, list(chain(*saved_ids)), path),
        "param_groups": [
            _plan_group(
                walk, optimizer, group, saved_group, join(at_groups, str(number)), walk.match.is_ignored(at_groups)
            )
            for number, (group, saved_group) in enumerate(zip(current["param_groups"], groups, strict=True))
        ],
    }
    others = {
        key: walk.as_value(current.get(key, ABSENT), saved[key], join(path, str(key)))
        for key in saved.keys() - parts.keys()
    }
    walk.match.note_missing(current, saved, path)
    kept = {key: live_node(value) for key, value in current.items() if key not in saved}
    state = plan.saved.deferred(dict_node_of({**parts, **kept, **others}), path)
    plan.report.matched.append(path)

    def load() -> None:
        with keeping_dtypes(plan, optimizer, state()):
            load_optimizer_state(optimizer, state())

    plan.steps.append(load)


def _saved_groups(plan: RestorePlan, saved: Group, path: str) -> list[Group] | None:
    if "param_groups" not in saved or "state" not in saved:
        plan.report.mismatch(path, "an optimizer", f"a dict of {listed(list(saved), 4)}")
        return None
    node, path = saved["param_groups"], join(path, "param_groups")
    groups = [plan.saved.members(group, path) or {} for group in (plan.saved.members(node, path) or {}).values()]
    if not all("params" in group for group in groups):
        plan.report.mismatch(path, "a list of groups of parameters", plan.saved.kind(node))
        return None
    return groups


def _without_renaming(plan: RestorePlan, entries: Group, groups: list[Group], names: Any) -> tuple[Group, Any]:
    """`rename` moves entries that go by name along with the model's tensors, but the groups list the old names."""
    listed_ids = {
        name for group in groups if type(group["params"]) is list for name in group["params"] if type(name) is str
    }
    old = {}
    if listed_ids and plan.is_renamed:
        for key, entry in entries.items():
            steps = [
                unquote(step) for at in datasets_in(entry)[:1] for step in plan.saved.store.records[at].path.split("/")
            ]
            old[key] = next((step for step in reversed(steps) if step in listed_ids), key)
            if not steps and key not in listed_ids and plan.saved.is_dict(entry):
                plan.report.inexact.append(
                    Problem(None, f"the renamed optimizer state {key!r} belongs to no parameter")
                )
    names = names and [[old.get(name, name) for name in group] for group in names]
    return {old.get(key, key): entry for key, entry in entries.items()}, names


def _matched_groups(
    walk: Walk,
    optimizer: Optimizer,
    groups: list[Group],
    ids: list[list[Any]],
    own: int,
    names: Any,
    node: Any,
    path: str,
) -> tuple[list[Group], list[list[Any]]] | None:
    """Return the saved group for each of the optimizer's, and the file's id for each parameter, in its own order.

    The first `own` groups are those that this rank saved, and the rest those of other pipeline stages.
    """
    parameters, paths = [group["params"] for group in optimizer.param_groups], node.get("parameters")
    sizes, saved_sizes = list(map(len, parameters)), list(map(len, ids))
    saved_names = [walk.plan.saved.peek(group.get("param_names"), path) for group in groups]
    has_stages = (
        type(listing := (walk.plan.saved.members(node, path) or {})["param_groups"]) is dict and "joined" in listing
    )
    if has_stages or (sizes != saved_sizes and walk.world_size > 1):
        if (places := places_by_name(walk.plan, parameters, names, ids, paths)) is not None:
            return _regrouped(walk, groups, ids, places, path)
        if has_stages and own < len(ids) and sizes == saved_sizes[:own]:  # the same stage, with unnamed parameters
            groups, ids, saved_sizes, saved_names, paths = groups[:own], ids[:own], sizes, saved_names[:own], None
        elif has_stages:
            problem = (
                f"the parameters of {path or 'the optimizer'!r} are not all among those that its ranks saved by name"
            )
            walk.plan.report.mismatched.append(Problem(path, problem))
            return None
    if sizes != saved_sizes:
        wanted, found = f"groups of {sizes} parameters", f"groups of {saved_sizes}"
        if names is not None and (odd := sorted(map(str, set(chain(*names)) ^ set(chain(*ids))))):
            found += f" ({listed(odd, 5)} differ)"
        walk.plan.report.mismatch(join(path, "param_groups"), wanted, found, path)
        return None
    if all(type(name) is str and name[:1] != "#" for name in chain(*ids)):  # as `AppState` saves them
        saved_names = ids
    names = names or [group.get("param_names") for group in optimizer.param_groups]
    ours, theirs = (None if None in side else side for side in (names, saved_names))
    positions = saved_positions(walk.plan, parameters, ours, theirs, paths, path)
    if positions is None:
        return None
    return groups, [[numbers[at] for at in group] for numbers, group in zip(ids, positions, strict=True)]


def _regrouped(
    walk: Walk, groups: list[Group], ids: list[list[Any]], places: list[list[tuple[int, int]]], path: str
) -> tuple[list[Group], list[list[Any]]] | None:
    """A group may take parameters from several saved ones, if those had the same options."""

    def options(group: Group) -> dict[Any, Any]:
        return {key: walk.plan.saved.peek(value, path) for key, value in group.items() if key not in _LISTS}

    taken = [sorted({group for group, _ in own}) or [min(at, len(groups) - 1)] for at, own in enumerate(places)]
    for number, (first, *others) in enumerate(taken):
        if not all(is_same(options(groups[first]), options(groups[other])) for other in others):
            where = join(path, f"param_groups/{number}")
            walk.plan.report.mismatch(where, "one group", "several with different options", path)
            return None
    without_names = [{key: value for key, value in groups[own[0]].items() if key != "param_names"} for own in taken]
    return without_names, [[ids[group][at] for group, at in own] for own in places]


def _plan_group(
    walk: Walk, optimizer: Optimizer, group: dict[str, Any], saved: Group, path: str, is_ignored: bool
) -> Node:
    options = {key: value for key, value in group.items() if key not in _LISTS}
    nodes: Group = {key: live_node(value) for key, value in options.items()}
    if not is_ignored and not walk.match.is_ignored(path):
        added = (key for key in options.keys() - saved.keys() if not _is_as_by_default(optimizer, key, options[key]))
        walk.match.note_missing({key: options[key] for key in added}, saved, path)
        for key in (key for key in saved if key not in _LISTS):
            nodes[key] = walk.as_value(options.get(key, ABSENT), saved[key], join(path, str(key)))
        nodes = {**{key: nodes[key] for key in saved if key in nodes}, **nodes}
    names = live_node(group["param_names"]) if "param_names" in group else saved.get("param_names", ABSENT)
    return dict_node_of({**nodes, "params": live_node(group["params"]), "param_names": names})


def _is_as_by_default(optimizer: Optimizer, option: str, value: Any) -> bool:
    """New versions of an optimizer add options, whose defaults keep it as it was."""
    parameter = inspect.signature(type(optimizer)).parameters.get(option)
    return option in optimizer.defaults and (parameter is None or is_same(value, parameter.default))


def _plan_state(
    walk: Walk, optimizer: Optimizer, current: Any, entries: Group, saved_ids: list[Any], at_optimizer: str
) -> Node:
    """The result goes by the optimizer's own ids, on which ZeRO relies."""
    own_ids = chain(*(group["params"] for group in current["param_groups"]))
    known = dict(zip(saved_ids, zip(own_ids, parameters_of(optimizer), strict=True), strict=True))
    here = set(map(id, parameters_of(local_optimizer(optimizer) or optimizer)))
    entries, nodes, path = matched_keys(known, entries), {}, join(at_optimizer, "state")
    for key in {**entries, **known}:
        (own, parameter), where = known.get(key, (key, None)), join(path, str(key))
        held = current["state"].get(own, ABSENT)
        if parameter is not None and id(parameter) not in here:
            continue
        if walk.match.is_ignored(path) or walk.match.is_ignored(where):
            nodes[own] = held if held is ABSENT else live_node(held)
        elif key in entries and parameter is not None and walk.plan.saved.is_dict(entries[key]):
            saved, entry = walk.plan.saved.members(entries[key], where) or {}, held if isinstance(held, dict) else {}
            nodes[own] = _plan_entry(walk, optimizer, parameter, entry, saved, where, at_optimizer)
        elif key in entries:  # state of the optimizer as a whole
            nodes[own] = walk.as_value(held, entries[key], where)
    return dict_node_of(nodes)


def _plan_entry(
    walk: Walk,
    optimizer: Optimizer,
    parameter: torch.Tensor,
    current: dict[Any, Any],
    saved: Group,
    path: str,
    at_optimizer: str,
) -> Node:
    plan, common = walk.plan, walk.match.common_keys(current, saved, path) if current else []
    nodes: Group = {}
    if saved and (needed := _NEEDED_STATE.get(type(optimizer))) is not None and needed not in saved:
        plan.report.mismatch(at_optimizer, f"a {type(optimizer).__name__}", f"an optimizer without {needed!r}")
    for key in {**saved, **current}:
        where, held = f"{path}/{key}", current.get(key, ABSENT)
        if key in common and plan.memory.read_as_it_is(held, saved[key], where):
            nodes[key] = live_node(held)
            continue
        geometry = None if key not in saved or walk.match.is_ignored(where) else plan.saved.geometry(saved[key])
        is_as_parameter = geometry is not None and geometry.dtype is parameter.dtype and held is ABSENT
        if key in saved and not is_as_parameter and not walk.match.is_ignored(where):
            check_dtypes(plan, optimizer, parameter, key, held, saved[key], at_optimizer)
        if geometry is None:
            nodes[key] = _state_as_value(walk, held, saved[key], where) if key in saved else live_node(held)
        elif key in common and isinstance(held, torch.Tensor):
            if walk.match.fits(held, saved[key], where):
                plan.memory.read_into(held, saved[key], where)
            nodes[key] = live_node(held)
        elif key in _MOMENTS and geometry.shape != parameter.shape and is_torchs_own(optimizer):
            plan.report.mismatch(
                where, f"the state of a parameter that is {kind_of(parameter)}", str(geometry), at_optimizer
            )
        elif key == "step" or not geometry.shape:  # torch knows which of these stay on the CPU
            nodes[key] = saved[key]
        else:
            dtype = _wider_dtype(optimizer, parameter, geometry.dtype)
            nodes[key] = plan.memory.placed_like(parameter, saved[key], where, dtype)
    return dict_node_of(nodes)


def _state_as_value(walk: Walk, held: Any, node: Node, path: str) -> Node:
    if held is ABSENT and walk.plan.saved.holds_placeholder(node) and not walk.match.is_ignored(path):
        walk.plan.report.mismatched.append(walk.plan.saved.as_placeholder(node, path))
    return walk.as_value(held, node, path)


def _wider_dtype(optimizer: Optimizer, parameter: torch.Tensor, saved: Any) -> torch.dtype | None:
    """torch casts state to its parameter's dtype. Doing that as it is read spares the device a second copy."""
    casts = type(optimizer).load_state_dict is Optimizer.load_state_dict and parameter.is_floating_point()
    is_narrower = is_torchs_own(optimizer) and (
        isinstance(saved, torch.dtype) and saved.is_floating_point and saved.itemsize < parameter.element_size()
    )
    return parameter.dtype if casts and is_narrower else None
