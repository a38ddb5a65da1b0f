"""Fills random generators, and objects of any class that have a state dict."""

from collections.abc import Mapping
from typing import Any

from h5ckpt._format.nodes import Node, type_of
from h5ckpt._load.containers import GENERATORS, copy_generator, kind_of, matched_keys
from h5ckpt._load.optimizer_dtypes import keeping_dtypes
from h5ckpt._load.plan import Walk
from h5ckpt._load.saved import ABSENT, is_live_node, live_value
from h5ckpt._tree import registry


def plan_stateful(walk: Walk, target: Any, node: Node, path: str, current: Any = ABSENT) -> None:
    current = target.state_dict() if current is ABSENT else current
    if isinstance(current, Mapping):
        if (saved := walk.match.mapping(node, path)) is None:
            return
        saved = matched_keys(current, saved)
        # Their keys come and go with use and version, so only having none in common is a sure mistake.
        if current and saved and not any(key in saved for key in current):
            walk.match.common_keys(current, saved, path)
            return
        walk.match.note_new(current, saved, path)
    state = walk.replacement(current, node, path)
    plan = walk.plan

    def load() -> None:
        with keeping_dtypes(plan, target, path):
            target.load_state_dict(state())

    plan.steps.append(load)


def plan_generator(walk: Walk, target: Any, node: Any, path: str) -> None:
    known = next(registry.by_class[kind] for kind in GENERATORS if isinstance(target, kind))
    if is_live_node(node):
        fits = isinstance(live_value(node), known.cls)
    else:
        fits = type_of(node) == "registered" and node["name"] == known.name
    if fits:
        saved = walk.replacement(ABSENT, node, path)
        walk.plan.steps.append(lambda: copy_generator(saved(), target))
    else:
        walk.plan.report.mismatch(path, kind_of(target), walk.plan.saved.kind(node))
