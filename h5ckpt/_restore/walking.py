"""Walks a target beside the saved tree, changing nothing, and makes the plan that fills it.

Containers and tensors are handled here, and other kinds of target by `HANDLERS`.
"""

import functools
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from torch import nn

from h5ckpt._format.nodes import Node, datasets_in, join, type_of, with_ancestors
from h5ckpt._format.spec import MAX_DEPTH, too_deep
from h5ckpt._restore import containers
from h5ckpt._restore.containers import GENERATORS, is_fillable, kind_of, matched_keys, members_of
from h5ckpt._restore.modules import plan_module
from h5ckpt._restore.optimizers import plan_optimizer
from h5ckpt._restore.plan import Handler, Matcher, RestorePlan
from h5ckpt._restore.report import Problem
from h5ckpt._restore.saved import ABSENT, Deferred, live_node
from h5ckpt._restore.stateful import plan_generator, plan_stateful
from h5ckpt._tensors import private
from h5ckpt._tree import classes
from h5ckpt._tree.classes import is_stateful

# `app_state` adds those of our own classes.
HANDLERS: dict[type, Handler] = {
    nn.Module: plan_module,
    torch.optim.Optimizer: plan_optimizer,
    **dict.fromkeys(GENERATORS, plan_generator),
}


def _handler_of(target: Any) -> Handler | None:
    handler = next((handler for kind, handler in HANDLERS.items() if isinstance(target, kind)), None)
    return plan_stateful if handler in (None, plan_generator) and is_stateful(target) else handler


class Walker:
    """The one implementation of `Walk`."""

    def __init__(
        self,
        plan: RestorePlan,
        ignore: Sequence[str] = (),
        rank: int = 0,
        world_size: int = 1,
        skip_per_rank: bool = False,
    ) -> None:
        self.plan, self.match = plan, Matcher(plan.saved, plan.report, ignore)
        self._saved, self._report = plan.saved, plan.report
        self._rank, self.world_size, self._skip_per_rank = rank, world_size, skip_per_rank
        self.later: list[Callable[[], None]] = []
        self._containers: set[int] = set()  # the ids of those that are filled in place

    def visit_root(self, target: Any, node: Node) -> None:
        report, memory = self._report, self.plan.memory
        if not (is_fillable(target) or isinstance(target, Mapping) or members_of(target) is not None):
            raise TypeError(
                f"load_into cannot fill a {type(target).__name__}. Pass a module, an optimizer, a tensor, "
                "an object with load_state_dict, or a dict or list of them."
            )
        if self._in_place(target, node, report.key) is not None:
            report.mismatch(
                report.key, f"a {type(target).__name__}, whose plain values cannot be set,", "has such values"
            )
        for plan_part in self.later:
            plan_part()
        memory.check_overlaps()
        self.match.check_globs()
        # A file may store one name of a tied pair.
        tied = {path for path, tensor in self.match.missing_tensors.items() if memory.fill_through_tie(tensor)}
        report.missing = [entry for entry in report.missing if entry.path not in tied]
        report.without_memory = [path for path, tensor in memory.unloaded_meta if not memory.will_have_memory(tensor)]

    def refuse_variants(self, differing: Mapping[str, int]) -> None:
        """Call after `visit_root`, with the paths of values that differed between so many ranks."""
        report, taken = self._report, set(self._report.matched) - self.plan.buffer_paths if differing else set()
        taken.update(ancestor for path in list(taken) for ancestor in with_ancestors(path) if ancestor in differing)
        left = {entry.path for entry in report.unexpected}
        for path, count in differing.items():
            ancestors = with_ancestors(unquote(path)) | with_ancestors(path)
            if ancestors & taken and not ancestors & left and not any(map(self.match.is_ignored, ancestors - {""})):
                problem = (
                    f"{path!r} differs between the {count} ranks that saved it, so here it can only be the first's"
                )
                # An optimizer cannot do without one of a parameter's moments.
                entry = re.match(r"(.+/|)state/[^/]+(?=/)", path)
                whole = entry[0] if entry and entry[1].rstrip("/") in taken else path
                report.inexact.append(
                    Problem(whole, problem, f"Load it on {count} ranks, with h5ckpt.distributed.load.")
                )

    def visit(self, target: Any, node: Node, path: str) -> Deferred | None:
        if self.match.is_ignored(path) or self.plan.memory.read_as_it_is(target, node, path):
            return None
        if is_fillable(target):
            return self._in_place(target, node, path)
        node = self._saved.opened(node, path)
        if self._should_update_in_place(target, node):
            return self._plan_container(target, node, path, is_plain=True)
        return self.replacement(target, node, path)

    def replacement(self, current: Any, node: Node, path: str) -> Deferred:
        self._report.matched.append(path)
        value = self.as_value(current, node, path)
        return self._saved.deferred(live_node(None) if value is ABSENT else value, path)

    def _should_update_in_place(self, target: Any, node: Node) -> bool:
        """True for a mutable container without tensors, as the caller may hold on to it, and for one that has such."""
        if type(target) in containers.SCALARS or id(target) in self._containers:
            return False
        if isinstance(target, Sequence):
            inner = containers.inner_objects(target)
            holds_records = any(members_of(item) is not None and not isinstance(item, tuple) for item in inner)
            if not self._saved.is_sequence(node) or not (holds_records or isinstance(target, MutableSequence)):
                return False
            return members_of(target[:0] if isinstance(target, list | tuple) else target) is not None
        return members_of(target) is not None and containers.is_mutable(target) and self._saved.is_record(node)

    def _in_place(self, target: Any, node: Any, path: str) -> Deferred | None:
        node = self._saved.opened(node, path)
        if type_of(node) == "per_rank":
            return self._plan_per_rank(target, node["items"], path)
        if self._saved.is_placeholder(node):
            self.match.keep(target, node, path)
        elif isinstance(target, torch.Tensor | np.ndarray):
            if self.match.fits(target, node, path):
                self.plan.memory.read_into(target, node, path)
        elif (handler := _handler_of(target)) is not None:
            handler(self, target, self._saved.as_state(node), path)
        else:
            return self._plan_container(target, node, path, is_plain=False)
        return None

    def _plan_per_rank(self, target: Any, by_rank: list[Node], path: str) -> Deferred | None:
        if len(by_rank) == self.world_size:
            return self._in_place(target, by_rank[self._rank], path)
        if self._skip_per_rank:
            self._report.skipped.append(path)
        else:
            option = "skip_per_rank=True" if "skip_per_rank" in self._report.options else "strict=False"
            problem = f"was saved once for each of {len(by_rank)} ranks, and cannot be loaded on {self.world_size}"
            self._report.mismatched.append(Problem(None, f"{path!r} {problem}", f"To leave it, pass {option}."))
        return None

    def _plan_container(self, target: Any, node: Node, path: str, is_plain: bool) -> Deferred | None:
        """Where there are no tensors, the file may add members."""
        self._containers.add(id(target))
        if kind := _owner_beyond_reach(target):
            problem = (
                f"{path or 'the target'!r} is the {kind}'s state dict, and filling that would not reach the {kind}"
            )
            self._report.inexact.append(Problem(path, problem, f"Put the {kind} itself in the target."))
        self._plan_attributes(target, node, path)
        if is_plain and isinstance(target, MutableSequence) and not containers.inner_objects(target):
            if (most := getattr(target, "maxlen", None)) is not None and len(self._saved.peek(node, path)) > most:
                self._report.mismatch(path, f"a deque of at most {most} items", "longer")
            values = self.replacement(target, node, path)
            self.plan.steps.append(lambda: _set_items(target, 0, list(values())))
            return None
        members, saved = target if isinstance(target, Mapping) else members_of(target), self._saved.members(node, path)
        assert members is not None
        is_sequence = isinstance(target, Sequence)
        if saved is None or (self._saved.is_sequence(node) and not is_sequence):
            self._report.mismatch(path, kind_of(target), self._saved.kind(node))
            return None
        saved = _without_others_values(node, matched_keys(members, saved), members)
        if is_plain or is_sequence:
            saved = self._saved.without_foreign(node, saved, members)
        if is_sequence and not self._saved.is_sequence(node) and not any(key in saved for key in members):
            self._report.mismatch(path, kind_of(target), self._saved.kind(node))
            return None
        if is_plain and isinstance(target, tuple) and len(saved) != len(target):
            return self.replacement(target, node, path)
        keys = [key for key in members if key in saved] if is_plain else self.match.common_keys(members, saved, path)
        changes = {key: later for key in keys if (later := self.visit(members[key], saved[key], join(path, str(key))))}
        if is_plain:
            changes.update(self._additions(target, members, saved, path))
        if not containers.is_mutable(target):
            return (lambda: containers.with_members(target, {**members, **_now(changes)})) if changes else None
        self.plan.steps.append(lambda: containers.assign(target, _now(changes)))
        if is_plain and type(target) is OrderedDict:
            self.plan.steps.append(functools.partial(_reorder, target, saved))
        return None

    def _plan_attributes(self, target: Any, node: Any, path: str) -> None:
        """Those of a subclass of dict or list. A state dict's tell its versions, which the module has of its own."""
        if isinstance(node, dict) and "class" in node and "attributes" in node and hasattr(target, "__dict__"):
            saved = self._saved.attributes(node, path)
            own = vars(target)
            changes = {
                name: self.visit(own[name], item, join(path, name))
                if name in own
                else self.replacement(ABSENT, item, join(path, name))
                for name, item in saved.items()
            }
            self.plan.steps.append(lambda: own.update({name: later() for name, later in changes.items() if later}))

    def _additions(
        self, target: Any, members: Mapping[Any, Any], saved: dict[Any, Node], path: str
    ) -> dict[Any, Deferred]:
        added = {
            key: self.as_value(ABSENT, node, join(path, str(key))) for key, node in saved.items() if key not in members
        }
        if isinstance(target, MutableSequence):
            tail = self._saved.deferred([None if node is ABSENT else node for node in added.values()], path)
            self.plan.steps.append(
                functools.partial(lambda count: _set_items(target, count, tail()), min(len(members), len(saved)))
            )
            return {}
        self.match.note_missing(members, saved, path)
        if not containers.takes_new_members(target):
            self.match.common_keys({}, {key: saved[key] for key in added}, path)
            return {}
        if added:
            self._report.matched.append(path)
        return {
            key: self._saved.deferred(node, join(path, str(key))) for key, node in added.items() if node is not ABSENT
        }

    def as_value(self, current: Any, node: Any, path: str) -> Node:
        if path.count("/") > 4 * MAX_DEPTH:
            raise too_deep(self._report.file)
        kept = ABSENT if current is ABSENT else live_node(current)
        if self.match.is_ignored(path):
            return kept
        if type_of(node) is None:
            return node
        node = self._saved.opened(node, path)
        if type_of(node) == "per_rank" and current is not ABSENT and is_fillable(current):
            if len(node["items"]) == self.world_size:
                return self.as_value(current, node["items"][self._rank], path)
            self._plan_per_rank(current, node["items"], path)
            return kept
        if is_stateful(current) and type(current) not in classes.by_class and not self._saved.is_placeholder(node):
            self._in_place(current, node, path)  # it was saved as its state dict, which must not take its place
            return kept
        if isinstance(current, torch.Tensor) and self._saved.geometry(node) is not None:
            return self.plan.memory.placed_like(current, self._saved.without_lost_attributes(node), path)
        if self.match.ignores_nothing and self._saved.is_flat(node) and not isinstance(current, Mapping):
            return node
        saved = (
            None if type_of(node) == "registered" or self._saved.is_packed(node) else self._saved.members(node, path)
        )
        if saved is not None:
            return self._container_as_value(current, node, saved, path)
        node = self._saved.without_lost_attributes(node)
        if self._saved.holds_placeholder(node):
            self.match.keep(current, node, path)
            return kept
        return node

    def _container_as_value(self, current: Any, node: Any, saved: dict[Any, Node], path: str) -> Node:
        members = members_of(current) or {}
        saved = self._saved.without_foreign(
            node, _without_others_values(node, matched_keys(members, saved), members), members
        )
        values = {
            key: self.as_value(members.get(key, ABSENT), item, join(path, str(key))) for key, item in saved.items()
        }
        if self._saved.is_dict(node):
            values.update(
                {key: live_node(item) for key, item in members.items() if self.match.is_ignored(join(path, str(key)))}
            )
            values = {key: value for key, value in values.items() if value is not ABSENT}
        if type(current) is Counter and self._saved.is_dict(node):  # DCP saves every mapping as a dict
            node = {"type": "counter"}
        node = self._saved.without_lost_attributes(node)
        return self._saved.with_members(
            node, {key: None if value is ABSENT else value for key, value in values.items()}
        )


def _without_others_values(node: Any, saved: dict[Any, Node], members: Mapping[Any, Any]) -> dict[Any, Node]:
    """A rank may take tensors that another has saved, as stages do on a new split, but never its plain values."""
    foreign = node.get("foreign", ()) if type(node) is dict else ()
    if not foreign:
        return saved
    return {key: item for key, item in saved.items() if key not in foreign or key not in members or datasets_in(item)}


def _owner_beyond_reach(target: Any) -> str | None:
    """Return the kind of object whose state dict this is, if filling the dict would leave that object as it was."""
    if _is_optimizers_state_dict(target):
        return "optimizer"
    if type(target) is dict and "last_epoch" in target and "_last_lr" in target:
        return "scheduler"
    is_modules = type(target) is OrderedDict and private.module_versions(target) is not None
    return "module" if is_modules and not all(isinstance(own, torch.Tensor) for own in target.values()) else None


def _is_optimizers_state_dict(target: Any) -> bool:
    """Those of DCP's `get_state_dict`, which has names for numbers, are meant to be filled and then set."""
    groups = target.get("param_groups") if type(target) is dict and "state" in target else None
    if type(groups) is not list or not all(
        type(group) is dict and type(group.get("params")) is list for group in groups
    ):
        return False
    return {type(number) for group in groups for number in group["params"]} == {int}


def _now(changes: dict[Any, Deferred]) -> dict[Any, Any]:
    return {key: later() for key, later in changes.items()}


def _reorder(target: OrderedDict[Any, Any], keys: Mapping[Any, Any]) -> None:
    for key in filter(target.__contains__, keys):
        target.move_to_end(key)


def _set_items(target: MutableSequence[Any], keep: int, items: list[Any]) -> None:
    if not keep:
        target.clear()
    while len(target) > keep:
        target.pop()
    target.extend(items)
