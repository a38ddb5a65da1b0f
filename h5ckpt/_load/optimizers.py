"""Fills an optimizer. Its state goes where its parameters are, and by their names if both sides have them."""

from typing import Any

import torch

from h5ckpt._errors import listed
from h5ckpt._format.names import join
from h5ckpt._format.nodes import Node
from h5ckpt._load.containers import kind_of, matched_keys
from h5ckpt._load.plan import Walk
from h5ckpt._load.saved import ABSENT, dict_node_of, live_node

# Options come and go with torch's versions, but these tell one kind of optimizer from another.
_TELLING_OPTIONS = ("betas", "momentum", "alpha", "rho", "lr_decay")
# In torch's own optimizers, these have their parameter's shape.
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")
_LISTS = ("params", "param_names")

Group = dict[Any, Node]


def plan_optimizer(
    walk: Walk, optimizer: torch.optim.Optimizer, node: Node, path: str, names: list[list[str]] | None = None
) -> None:
    """With `names`, one list for each group, the file knows the parameters by those rather than by number."""
    if (saved := walk.match.mapping(node, path)) is None:
        return
    if "param_groups" not in saved or "state" not in saved:
        walk.plan.report.mismatch(path, "an optimizer", f"a dict of {listed(list(saved), 4)}")
        return
    at_groups, at_state = join(path, "param_groups"), join(path, "state")
    nodes = walk.plan.saved.members(saved["param_groups"], at_groups) or {}
    groups = [walk.plan.saved.members(group, at_groups) or {} for group in nodes.values()]
    if not all("params" in group for group in groups):
        walk.plan.report.mismatch(
            at_groups, "a list of groups of parameters", walk.plan.saved.kind(saved["param_groups"])
        )
        return
    if (ids := _saved_ids(walk, optimizer, groups, names, at_groups)) is None:
        return
    if absent := [name for name in _TELLING_OPTIONS if name in optimizer.defaults and name not in groups[0]]:
        walk.plan.report.mismatch(path, f"a {type(optimizer).__name__}", f"an optimizer without {absent[0]!r}")
        return
    if (entries := walk.match.mapping(saved["state"], at_state)) is None:
        return
    parts = {
        "state": _plan_state(walk, optimizer, entries, ids, at_state),
        "param_groups": [
            _plan_group(
                walk, group, saved_group, own_ids, join(at_groups, str(number)), walk.match.is_ignored(at_groups)
            )
            for number, (group, saved_group, own_ids) in enumerate(
                zip(optimizer.param_groups, groups, ids, strict=True)
            )
        ],
    }
    others = {key: walk.as_value(ABSENT, saved[key], join(path, str(key))) for key in saved.keys() - parts.keys()}
    state = walk.plan.saved.deferred(dict_node_of({**parts, **others}), path)
    walk.plan.report.matched.append(path)
    walk.plan.steps.append(lambda: optimizer.load_state_dict(state()))


def _saved_ids(
    walk: Walk, optimizer: torch.optim.Optimizer, groups: list[Group], names: list[list[str]] | None, path: str
) -> list[list[Any]] | None:
    """Give the file's id for each of the optimizer's parameters, in its own order."""
    ids, saved_names = ([walk.plan.saved.peek(group.get(key), path) for group in groups] for key in _LISTS)
    if names is not None:
        saved_names = ids
    else:
        sizes, saved_sizes = [len(group["params"]) for group in optimizer.param_groups], list(map(len, ids))
        if sizes != saved_sizes:
            walk.plan.report.mismatch(path, f"groups of {sizes} parameters", f"groups of {saved_sizes}")
            return None
        names = [group.get("param_names") for group in optimizer.param_groups]  # type: ignore[misc]
        if (
            None in (*names, *saved_names)
            or names == saved_names
            or any(len(set(group)) < len(group) for group in names)
        ):
            return ids
    if list(map(set, names)) == list(map(set, saved_names)):
        by_name = [dict(zip(*pair, strict=True)) for pair in zip(saved_names, ids, strict=True)]
        return [[known[name] for name in group] for known, group in zip(by_name, names, strict=True)]
    ours, theirs = ([name for group in side for name in group] for side in (names, saved_names))
    odd = listed(sorted(map(str, set(ours) ^ set(theirs))), 5)
    if saved_names is ids or any(own != saved and own in set(theirs) for own, saved in zip(ours, theirs, strict=True)):
        walk.plan.report.mismatch(
            path, "a grouping of named parameters", f"grouped differently ({odd or 'other groups'})"
        )
        return None
    walk.plan.report.warnings.append(
        f"the parameters in {path!r} have other names ({odd}), so their state goes by position."
    )
    return ids


def _plan_group(walk: Walk, group: dict[str, Any], saved: Group, ids: list[Any], path: str, is_ignored: bool) -> Node:
    options = {key: value for key, value in group.items() if key not in _LISTS}
    nodes: Group = {key: live_node(value) for key, value in options.items()}
    if not is_ignored and not walk.match.is_ignored(path):
        walk.match.note_new(options, saved, path)
        for key in (key for key in saved if key not in _LISTS):
            nodes[key] = walk.as_value(options.get(key, ABSENT), saved[key], join(path, str(key)))
        nodes = {**{key: nodes[key] for key in saved if key in nodes}, **nodes}
    names = live_node(group["param_names"]) if "param_names" in group else saved.get("param_names", ABSENT)
    return dict_node_of({**nodes, "params": live_node(ids), "param_names": names})


def _plan_state(walk: Walk, optimizer: torch.optim.Optimizer, entries: Group, ids: list[list[Any]], path: str) -> Node:
    pairs = zip(ids, optimizer.param_groups, strict=True)
    parameters = {key: parameter for own, group in pairs for key, parameter in zip(own, group["params"], strict=True)}
    entries, nodes = matched_keys(parameters, entries), {}
    for key in {**entries, **parameters}:
        where, current = join(path, str(key)), optimizer.state.get(parameters.get(key, key), ABSENT)
        if walk.match.is_ignored(path) or walk.match.is_ignored(where):
            nodes[key] = current if current is ABSENT else live_node(current)
        elif key in entries and key in parameters and walk.plan.saved.is_dict(entries[key]):
            saved = walk.plan.saved.members(entries[key], where) or {}
            nodes[key] = _plan_entry(walk, optimizer, parameters[key], saved, where)
        elif key in entries:  # state of the optimizer as a whole
            nodes[key] = walk.as_value(current, entries[key], where)
    return dict_node_of(nodes)


def _plan_entry(walk: Walk, optimizer: torch.optim.Optimizer, parameter: torch.Tensor, saved: Group, path: str) -> Node:
    current: dict[Any, Any] = optimizer.state.get(parameter) or {}
    common = walk.match.common_keys(current, saved, path) if current else []
    nodes: Group = {}
    for key in {**saved, **current}:
        where, held = join(path, str(key)), current.get(key, ABSENT)
        geometry = None if key not in saved or walk.match.is_ignored(where) else walk.plan.saved.geometry(saved[key])
        if geometry is None:
            nodes[key] = _state_as_value(walk, held, saved[key], parameter, where) if key in saved else live_node(held)
        elif key in common and isinstance(held, torch.Tensor):
            if walk.match.fits(held, saved[key], where):
                walk.plan.memory.read_into(held, saved[key], where)
            nodes[key] = live_node(held)
        elif (
            key in _MOMENTS
            and geometry.shape != parameter.shape
            and type(optimizer).__module__.startswith("torch.optim")
        ):
            walk.plan.report.mismatch(where, f"the state of a parameter that is {kind_of(parameter)}", str(geometry))
        elif key == "step" or not geometry.shape:  # torch knows which of these stay on the CPU
            nodes[key] = saved[key]
        else:
            nodes[key] = walk.plan.memory.placed_like(
                parameter, saved[key], where, _wider_dtype(optimizer, parameter, geometry.dtype)
            )
    return dict_node_of(nodes)


def _state_as_value(walk: Walk, held: Any, node: Node, parameter: torch.Tensor, path: str) -> Node:
    if held is ABSENT and walk.plan.saved.holds_placeholder(node) and not walk.match.is_ignored(path):
        walk.plan.report.mismatch(path, "the state of a parameter", f"a placeholder ({walk.plan.saved.remedy(node)})")
    return walk.as_value(held, node, path)


def _wider_dtype(optimizer: torch.optim.Optimizer, parameter: torch.Tensor, saved: Any) -> torch.dtype | None:
    """torch casts state to its parameter's dtype. Doing that as it is read spares the device a second copy."""
    casts = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict and parameter.is_floating_point()
    is_narrower = (
        isinstance(saved, torch.dtype) and saved.is_floating_point and saved.itemsize < parameter.element_size()
    )
    return parameter.dtype if casts and is_narrower else None
