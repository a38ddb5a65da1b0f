"""Fills random generators, and objects of any class that have a state dict."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from h5ckpt._format.nodes import Node, type_of
from h5ckpt._restore.containers import GENERATORS, copy_generator, kind_of, matched_keys
from h5ckpt._restore.optimizer_dtypes import check_inner_optimizers, keeping_dtypes
from h5ckpt._restore.plan import Walk
from h5ckpt._restore.report import Problem
from h5ckpt._restore.saved import ABSENT, is_live_node, live_value
from h5ckpt._tensors import private
from h5ckpt._tensors.wrappers import is_named
from h5ckpt._tree import classes

_SCHEDULER_FLAGS = "verbose", "_is_initial", "_get_lr_called_within_step"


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
        needed = {key: value for key, value in current.items() if not _varies_with_torch(target, current, key)}
        walk.match.note_missing(needed, saved, path)
        _check_order_of_layers(walk, current, saved, path)
    walk.later.append(lambda: check_inner_optimizers(walk, target, node, path))
    state = walk.replacement(current, node, path)
    plan = walk.plan

    def load() -> None:
        with keeping_dtypes(plan, target):
            target.load_state_dict(state())
        if is_named(target, "StatefulDataLoader"):
            _resume_without_a_draw(target)

    plan.steps.append(load)


def _varies_with_torch(target: Any, state: Mapping[Any, Any], key: Any) -> bool:
    """Versions of torch add and drop flags that are no state, which a scheduler's subclass or wrapper has too."""
    if "last_epoch" in state and key in _SCHEDULER_FLAGS:
        return True
    return type(target).__module__.startswith("torch.") and str(key).startswith("_")


def _check_order_of_layers(walk: Walk, current: Mapping[Any, Any], saved: dict[Any, Node], path: str) -> None:
    """An object that loads a model and its optimizer by itself gives the optimizer its state by position."""
    groups = [own["param_groups"] for own in current.values() if isinstance(own, dict) and "param_groups" in own]
    for key, own in current.items():
        if groups and key in saved and isinstance(own, OrderedDict) and private.module_versions(own) is not None:
            theirs = list(walk.plan.saved.members(saved[key], path) or ())
            if theirs != list(own) and set(theirs) == set(own):
                problem = f"the model in {path or 'the target'!r} declares its layers in another order than it did"
                remedy = "Declare them as before, or save the model and the optimizer themselves in the tree."
                walk.plan.report.inexact.append(Problem(path, problem, remedy))


def _resume_without_a_draw(loader: Any) -> None:
    """Each new iterator draws a seed from torch's generator. The unbroken run went on with the one that it had.

    It cannot be made now, as the program may yet call `set_epoch`.
    """

    def first_iterator() -> Any:
        del loader._get_iterator
        with torch.random.fork_rng(devices=[]):
            return loader._get_iterator()

    loader._get_iterator = first_iterator


def plan_generator(walk: Walk, target: Any, node: Any, path: str) -> None:
    known = next(classes.by_class[kind] for kind in GENERATORS if isinstance(target, kind))
    if is_live_node(node):
        fits = isinstance(live_value(node), known.cls)
    else:
        fits = type_of(node) == "registered" and node["name"] == known.name
    if fits and isinstance(target, np.random.Generator):
        fits = type(walk.plan.saved.peek(node, path).bit_generator) is type(target.bit_generator)
    if fits:
        walk.plan.memory.note_filled_object(target, node, path)
        saved = walk.replacement(ABSENT, node, path)
        walk.plan.steps.append(lambda: copy_generator(saved(), target))
    else:
        walk.plan.report.mismatch(path, kind_of(target), walk.plan.saved.kind(node))
