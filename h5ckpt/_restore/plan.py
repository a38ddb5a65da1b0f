"""What a load into a target will do, and what the handlers that plan it may use."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import unquote

import numpy as np
import torch
from torch import nn

from h5ckpt._format.nodes import Node, join
from h5ckpt._restore.containers import has_weights, inner_objects, kind_of, members_of
from h5ckpt._restore.memory import TargetMemory
from h5ckpt._restore.report import Problem, Report, Unmatched
from h5ckpt._restore.saved import Deferred, SavedTree
from h5ckpt._tensors.raw import is_freed
from h5ckpt._tensors.wrappers import is_meta
from h5ckpt._tree.classes import is_stateful

# Compares one part of a target with the file, and reports what does not fit.


class Matcher:
    def __init__(self, saved: SavedTree, report: Report, ignore: Sequence[str] = ()) -> None:
        self._saved, self._report = saved, report
        self._globs = {glob: _pattern(glob.removeprefix(f"{report.key}/") if report.key else glob) for glob in ignore}
        self._ignored = re.compile("|".join(self._globs.values())) if ignore else None
        self._passed_over: set[str] = set()
        self.ignores_nothing = not ignore
        self.missing_tensors: dict[str, torch.Tensor] = {}

    def is_ignored(self, path: str) -> bool:
        if self._ignored is None:
            return False
        if is_ignored := bool(self._ignored.match(relative := self._relative(path))):
            self._passed_over.add(relative)
        return is_ignored

    def _relative(self, path: str) -> str:
        return path.removeprefix(self._report.key).lstrip("/")

    def check_globs(self) -> None:
        """One that matches nothing is harmless, unless it was meant for a path further down, which would be written."""
        for glob, pattern in self._globs.items():
            if not any(re.match(pattern, path) for path in self._passed_over):
                below = re.compile(f"(.*/)(?:{pattern})", re.DOTALL)
                if found := next(filter(None, map(below.match, map(self._relative, self._report.matched))), None):
                    remedy = f"Replace it with {found[1] + glob!r}."
                    self._report.mismatched.append(
                        Problem(None, f"the glob {glob!r} in ignore matches nothing", remedy)
                    )

    def mapping(self, node: Node, path: str) -> dict[Any, Node] | None:
        """Return the members of what must be a mapping."""
        members = None if self._saved.is_sequence(node) else self._saved.members(node, path)
        if members is None and self._saved.is_placeholder(node):
            self._report.mismatched.append(self._saved.as_placeholder(node, path))
        elif members is None:
            self._report.mismatch(path, "a mapping", self._saved.kind(node))
        return members

    def common_keys(self, target: Mapping[Any, Any], saved: Mapping[Any, Node], path: str) -> list[Any]:
        """Report the other keys, but for those that are ignored."""
        for key in target:
            if key not in saved:
                leaves = functools.partial(_target_leaves, target[key], where := join(path, str(key)))
                if not self._is_all_ignored(leaves, where):
                    self._report.missing.append(Unmatched(where, leaves))
                    if isinstance(target[key], torch.Tensor):
                        self.missing_tensors[where] = target[key]
        for key in saved:
            if key not in target:
                leaves = functools.partial(self._saved.leaves, saved[key], where := join(path, str(key)))
                if not self._is_all_ignored(leaves, where):
                    self._report.unexpected.append(Unmatched(where, leaves))
        common = [key for key in target if key in saved]
        return common if self.ignores_nothing else [key for key in common if not self.is_ignored(join(path, str(key)))]

    def _is_all_ignored(self, leaves: Callable[[], Iterator[str]], path: str) -> bool:
        return self._ignored is not None and (self.is_ignored(path) or all(map(self.is_ignored, leaves())))

    def note_missing(self, target: Mapping[Any, Any], saved: Mapping[Any, Node], path: str) -> None:
        """Where the file may add members."""
        self.common_keys(target, {key: node for key, node in saved.items() if key in target}, path)

    def fits(self, target: Any, node: Node, path: str) -> bool:
        saved, report, before = self._saved.geometry(node), self._report, len(self._report.mismatched)
        if self._saved.is_placeholder(node):
            self.keep(target, node, path)
        elif saved is None or isinstance(target, np.ndarray) != isinstance(saved.dtype, np.dtype):
            report.mismatch(path, kind_of(target), self._saved.kind(node))
        elif nn.parameter.is_lazy(target):
            pass
        elif target.shape != saved.shape or not _can_cast(saved.dtype, target.dtype):
            report.mismatch(path, kind_of(target), str(saved))
        elif isinstance(target, np.ndarray):
            if not target.flags.writeable:
                report.mismatch(path, "a read-only array", str(saved))
        elif saved.is_meta and not is_meta(target):
            report.mismatch(path, kind_of(target), "on the meta device, without values,")
        elif self._loses_integers(saved.dtype, target, node, path):
            report.mismatch(path, kind_of(target), f"{saved}, with values that its type cannot hold,")
        elif is_freed(target):
            report.mismatch(path, "a tensor with freed storage (have its wrapper gather it first)", str(saved))
        return len(report.mismatched) == before

    def _loses_integers(self, saved: Any, target: torch.Tensor, node: Node, path: str) -> bool:
        """A counter that wraps around, or is rounded, is another number."""
        if saved is target.dtype or saved not in (torch.int16, torch.int32, torch.int64) or target.is_quantized:
            return False
        values = self._saved.peek(node, path)
        return not values.to(target.dtype).to(saved).equal(values)

    def keep(self, current: Any, node: Node, path: str) -> None:
        """The program's own object stays, in place of a value that would load as a placeholder."""
        if callable(current) and self._saved.is_unsaved_function(node):
            return
        problem = self._saved.as_placeholder(node, path)
        (self._report.mismatched if has_weights(current) else self._report.inexact).append(problem)


def _pattern(glob: str) -> str:
    """A path that an error has offered is taken as it is, even if it holds brackets."""
    return f"{fnmatch.translate(unquote(glob).strip('/'))}|{re.escape(glob)}\\Z"


def _can_cast(saved: Any, target: Any) -> bool:
    if isinstance(target, np.dtype):
        return np.can_cast(saved, target, "same_kind")
    return saved is None or saved is target or torch.can_cast(saved, target)


def _target_leaves(target: Any, path: str) -> Iterator[str]:
    members = members_of(target.state_dict() if is_stateful(target) else target)
    is_flat = isinstance(target, list | tuple) and not inner_objects(target)
    if not members or is_flat or "param_groups" in members:
        yield path
        return
    for key, member in members.items():
        yield from _target_leaves(member, join(path, str(key)))


@dataclass
class RestorePlan:
    """All that a load will do, known before the target changes."""

    saved: SavedTree  # with the values to be read into new memory
    memory: TargetMemory  # with the tensors to be read in place
    report: Report
    steps: list[Callable[[], object]] = field(default_factory=list)  # these run in order, once all is read
    has_written: bool = False
    is_renamed: bool = False
    modules: list[tuple[str, Any, Callable[[str], str]]] = field(default_factory=list)  # each with its path and namer

    @property
    def buffer_paths(self) -> set[str]:
        return {join(at, saved(name)) for at, module, saved in self.modules for name, _ in module.named_buffers()}

    def close(self) -> None:
        """The steps refer to this object, and that cycle would keep the file open and the values in memory."""
        self.steps.clear()
        self.modules.clear()
        self.saved.store.close()


class Walk(Protocol):
    """What a handler gets: the plan to add to, and the ways to hand a member of its target back to the walker."""

    plan: RestorePlan
    match: Matcher
    world_size: int
    later: list[Callable[[], None]]  # what is planned once all the tensors of the target are

    def visit(self, target: Any, node: Node, path: str) -> Deferred | None:
        """Plan to fill `target` in place if it can be. Otherwise give what is to take its place."""

    def as_value(self, current: Any, node: Any, path: str) -> Node:
        """Return the node of what is to take the place of `current`: on its devices, and without placeholders."""

    def replacement(self, current: Any, node: Node, path: str) -> Deferred:
        """Plan to read what `as_value` gives."""


Handler = Callable[[Walk, Any, Node, str], None]
