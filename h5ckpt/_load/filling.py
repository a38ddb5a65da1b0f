"""The one walker that fills a target from nodes. It plans first, changing nothing, and `run` then does it all.

Afterwards each part of the target holds the saved value, or is named in the report.
"""

import fnmatch
import functools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableSequence, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from torch import nn

from h5ckpt._errors import CheckpointError, CorruptCheckpointError
from h5ckpt._format.names import join
from h5ckpt._format.nodes import Node, type_of
from h5ckpt._format.spec import MAX_DEPTH, too_deep
from h5ckpt._io.sources import FileReplaced
from h5ckpt._load import containers, modules, optimizers
from h5ckpt._load.containers import GENERATORS, has_weights, is_live, kind_of, matched_keys, members_of
from h5ckpt._load.memory import TargetMemory, identity_of
from h5ckpt._load.report import Report, Unmatched
from h5ckpt._load.saved import ABSENT, Later, Saved, given, given_value, is_given
from h5ckpt._runtime.progress import progress_bar
from h5ckpt._tensors.raw import is_freed
from h5ckpt._tensors.shards import is_sharded
from h5ckpt._tree import registry
from h5ckpt._tree.classes import is_stateful

PARTLY_WRITTEN = "The target is now partly written: restore it from another checkpoint before using it."


class Filling:
    def __init__(
        self,
        saved: Saved,
        report: Report,
        *,
        ignore: Sequence[str] = (),
        device: torch.device | None = None,
        rank: int = 0,
        world_size: int = 1,
        skip_per_rank: bool = False,
    ) -> None:
        self.saved, self.report, self.memory = saved, report, TargetMemory(saved, device)
        self.has_written = False
        self._rank, self._world_size, self._skip_per_rank = rank, world_size, skip_per_rank
        globs = [fnmatch.translate(unquote(glob).strip("/")) for glob in ignore] + [
            re.escape(glob) + r"\Z" for glob in ignore
        ]
        self._ignored = re.compile("|".join(globs)) if globs else None
        self._steps: list[Callable[[], object]] = []
        self._once_planned: list[Callable[[], object]] = []
        self._filled: set[Hashable] = set()  # tensors and plain containers
        self._missing_tensors: dict[str, torch.Tensor] = {}

    def plan_root(self, target: Any, node: Node) -> None:
        if not (is_live(target) or isinstance(target, Mapping) or members_of(target) is not None):
            raise TypeError(
                f"load_into cannot fill a {type(target).__name__}. Pass a module, an optimizer, a tensor, "
                "an object with load_state_dict, or a dict or list of them."
            )
        if self._in_place(target, node, self.report.key) is not None:
            self.report.mismatch(
                self.report.key, f"a {type(target).__name__}, whose plain values cannot be set,", "has such values"
            )
        # A file may store one name of a tied pair.
        for path, tensor in self._missing_tensors.items():
            if identity_of(tensor) in self._filled:
                self.memory.share_memory(tensor)
                self.report.missing = [entry for entry in self.report.missing if entry.path != path]
        for check in self._once_planned:
            check()

    def then(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def once_planned(self, check: Callable[[], object]) -> None:
        self._once_planned.append(check)

    def is_ignored(self, path: str) -> bool:
        if self._ignored is None:
            return False
        return bool(self._ignored.match(path.removeprefix(self.report.key).lstrip("/")) or self._ignored.match(path))

    def plan(self, target: Any, node: Node, path: str) -> Later | None:
        """Fill `target` in place if it can be. Otherwise give what is to take its place."""
        if self.is_ignored(path):
            return None
        if is_live(target):
            return self._in_place(target, node, path)
        node = self.saved.opened(node, path)
        if self._is_record_to_keep(target, node):
            return self._plan_container(target, node, path, is_plain=True)
        return self.replacement(target, node, path)

    def replacement(self, current: Any, node: Node, path: str) -> Later:
        self.report.matched.append(path)
        value = self.as_value(current, node, path)
        return self.saved.later(given(None) if value is ABSENT else value, path)

    def _is_record_to_keep(self, target: Any, node: Node) -> bool:
        """Tell the containers without tensors that the caller may hold on to, or that hold such."""
        if type(target) in containers.SCALARS or id(target) in self._filled:
            return False
        if isinstance(target, Sequence):
            holds_records = any(
                members_of(inner) is not None and not isinstance(inner, tuple)
                for inner in containers.inner_objects(target)
            )
            return (
                self.saved.is_sequence(node)
                and (holds_records or isinstance(target, MutableSequence))
                and members_of(target[:0] if isinstance(target, list | tuple) else target) is not None
            )
        return members_of(target) is not None and containers.is_mutable(target) and self.saved.is_record(node)

    def _in_place(self, target: Any, node: Any, path: str) -> Later | None:
        node = self.saved.opened(node, path)
        if type_of(node) == "per_rank":
            return self._plan_per_rank(target, node["items"], path)
        if self.saved.is_placeholder(node):
            self._keep(target, node, path)
        elif isinstance(target, torch.Tensor | np.ndarray):
            if self.fits(target, node, path):
                self.read_into(target, node, path)
        elif isinstance(target, nn.Module):
            modules.plan_module(self, target, self.saved.as_state(node), path)
        elif isinstance(target, torch.optim.Optimizer):
            optimizers.plan_optimizer(self, target, self.saved.as_state(node), path)
        elif is_stateful(target):
            self._plan_stateful(target, self.saved.as_state(node), path)
        elif isinstance(target, GENERATORS):
            self._plan_generator(target, node, path)
        else:
            return self._plan_container(target, node, path, is_plain=False)
        return None

    def _plan_per_rank(self, target: Any, by_rank: list[Node], path: str) -> Later | None:
        if len(by_rank) == self._world_size:
            return self._in_place(target, by_rank[self._rank], path)
        if self._skip_per_rank:
            self.report.skipped.append(path)
        else:
            option = "skip_per_rank=True" if "skip_per_rank" in self.report.options else "strict=False"
            problem = f"was saved once for each of {len(by_rank)} ranks, and cannot be loaded on {self._world_size}"
            self.report.mismatched.append((None, f"{path!r} {problem} (to leave it, pass {option})"))
        return None

    def _keep(self, current: Any, node: Node, path: str) -> None:
        """The program's own object is worth more than a placeholder, unless it has weights that would be left stale."""
        if has_weights(current):
            self.report.mismatch(path, f"{kind_of(current)} with weights", f"a placeholder ({self.saved.remedy(node)})")
        else:
            self.report.placeholders.append((path, self.saved.remedy(node)))

    def _plan_container(self, target: Any, node: Node, path: str, is_plain: bool) -> Later | None:
        """Where there are no tensors, the file may add members, and those that it lacks do not fail a strict load."""
        self._filled.add(id(target))
        if is_plain and isinstance(target, MutableSequence) and not containers.inner_objects(target):
            values = self.replacement(target, node, path)
            self.then(lambda: _set_items(target, 0, list(values())))
            return None
        members, saved = target if isinstance(target, Mapping) else members_of(target), self.saved.members(node, path)
        assert members is not None
        is_sequence = isinstance(target, Sequence)
        if saved is None or (self.saved.is_sequence(node) and not is_sequence):
            self.report.mismatch(path, kind_of(target), self.saved.kind(node))
            return None
        saved = matched_keys(members, saved)
        if is_sequence and not self.saved.is_sequence(node) and not any(key in saved for key in members):
            self.report.mismatch(path, kind_of(target), self.saved.kind(node))
            return None
        if is_plain and isinstance(target, tuple) and len(saved) != len(target):
            return self.replacement(target, node, path)
        keys = [key for key in members if key in saved] if is_plain else self.common_keys(members, saved, path)
        changes = {key: later for key in keys if (later := self.plan(members[key], saved[key], join(path, str(key))))}
        if is_plain:
            changes.update(self._additions(target, members, saved, path))
        if not containers.is_mutable(target):
            return (lambda: containers.with_members(target, {**members, **_now(changes)})) if changes else None
        self.then(lambda: containers.assign(target, _now(changes)))
        return None

    def _additions(
        self, target: Any, members: Mapping[Any, Any], saved: dict[Any, Node], path: str
    ) -> dict[Any, Later]:
        added = {
            key: self.as_value(ABSENT, node, join(path, str(key))) for key, node in saved.items() if key not in members
        }
        if isinstance(target, MutableSequence):
            tail = self.saved.later([None if node is ABSENT else node for node in added.values()], path)
            self.then(functools.partial(lambda count: _set_items(target, count, tail()), min(len(members), len(saved))))
            return {}
        self.note_new(members, saved, path)
        if not containers.takes_new_members(target):
            self.report.skipped += [join(path, str(key)) for key in added]
            return {}
        self.report.matched += [path] * bool(added)
        return {key: self.saved.later(node, join(path, str(key))) for key, node in added.items() if node is not ABSENT}

    def _plan_stateful(self, target: Any, node: Node, path: str) -> None:
        if hasattr(type(target), "_plan_filling"):
            target._plan_filling(self, node, path)
            return
        current = target.state_dict()
        if isinstance(current, Mapping):
            if (saved := self.mapping(node, path)) is None:
                return
            saved = matched_keys(current, saved)
            # Their keys come and go with use and version, so only having none in common is a sure mistake.
            if current and saved and not any(key in saved for key in current):
                self.common_keys(current, saved, path)
                return
            self.note_new(current, saved, path)
        state = self.replacement(current, node, path)
        self.then(lambda: target.load_state_dict(state()))

    def _plan_generator(self, target: Any, node: Any, path: str) -> None:
        known = next(registry.by_class[kind] for kind in GENERATORS if isinstance(target, kind))
        if (
            isinstance(given_value(node), known.cls)
            if is_given(node)
            else type_of(node) == "registered" and node["name"] == known.name
        ):
            saved = self.replacement(ABSENT, node, path)
            self.then(lambda: containers.copy_generator(saved(), target))
        else:
            self.report.mismatch(path, kind_of(target), self.saved.kind(node))

    def as_value(self, current: Any, node: Any, path: str) -> Node:
        """Give the node of what is to take the place of `current`: on its devices, and without placeholders."""
        if path.count("/") > 4 * MAX_DEPTH:
            raise too_deep(self.report.file)
        kept = ABSENT if current is ABSENT else given(current)
        if self.is_ignored(path):
            return kept
        if type_of(node) is None:
            return node
        node = self.saved.opened(node, path)
        if type_of(node) == "per_rank" and current is not ABSENT and is_live(current):
            if len(node["items"]) == self._world_size:
                return self.as_value(current, node["items"][self._rank], path)
            self._plan_per_rank(current, node["items"], path)
            return kept
        if is_stateful(current) and type(current) not in registry.by_class and not self.saved.is_placeholder(node):
            self._in_place(current, node, path)  # it was saved as its state dict, which must not take its place
            return kept
        if isinstance(current, torch.Tensor) and self.saved.geometry(node) is not None:
            return self.placed_like(current, self.saved.without_lost_attributes(node), path)
        if self._ignored is None and self.saved.is_flat(node) and not isinstance(current, Mapping):
            return node
        saved = None if type_of(node) == "registered" or self.saved.is_packed(node) else self.saved.members(node, path)
        if saved is not None:
            return self._container_as_value(current, node, saved, path)
        node = self.saved.without_lost_attributes(node)
        if self.saved.holds_placeholder(node):
            self._keep(current, node, path)
            return kept
        return node

    def _container_as_value(self, current: Any, node: Any, saved: dict[Any, Node], path: str) -> Node:
        members = members_of(current) or {}
        saved = matched_keys(members, saved)
        values = {
            key: self.as_value(members.get(key, ABSENT), item, join(path, str(key))) for key, item in saved.items()
        }
        if self.saved.is_dict(node):
            values.update({key: given(item) for key, item in members.items() if self.is_ignored(join(path, str(key)))})
            values = {key: value for key, value in values.items() if value is not ABSENT}
        if type(current) is Counter and self.saved.is_dict(node):  # DCP saves every mapping as a dict
            node = {"type": "counter"}
        node = self.saved.without_lost_attributes(node)
        return self.saved.with_members(node, {key: None if value is ABSENT else value for key, value in values.items()})

    def placed_like(self, like: torch.Tensor, node: Any, path: str, dtype: torch.dtype | None = None) -> Node:
        """Have a saved tensor come to the device of `like`, and sharded as that is if it has the same shape."""
        geometry = self.saved.geometry(node)
        if geometry is None or geometry.is_meta or isinstance(geometry.dtype, np.dtype):
            return node
        device = self.memory.device_of(like)
        if is_given(node) and is_sharded(given_value(node)):
            return node
        if is_sharded(like) and geometry.shape == like.shape:
            fresh = torch.empty_like(like.detach(), dtype=dtype or geometry.dtype, device=device)
            self.memory.fill_tensor(fresh, node, path)
            return given(fresh)
        if is_given(node):
            return given(given_value(node), device)
        self.saved.place(node, device, dtype)
        return node

    def mapping(self, node: Node, path: str) -> dict[Any, Node] | None:
        """Give the members of what must be a mapping."""
        members = None if self.saved.is_sequence(node) else self.saved.members(node, path)
        if members is None and self.saved.is_placeholder(node):
            self.report.mismatch(path, "a mapping", f"a placeholder ({self.saved.remedy(node)})")
        elif members is None:
            self.report.mismatch(path, "a mapping", self.saved.kind(node))
        return members

    def common_keys(self, target: Mapping[Any, Any], saved: Mapping[Any, Node], path: str) -> list[Any]:
        """Report the other keys, but for those that are ignored."""
        for key in target:
            if key not in saved and not self._is_all_ignored(
                leaves := functools.partial(_target_leaves, target[key], where := join(path, str(key))), where
            ):
                self.report.missing.append(Unmatched(where, leaves))
                if isinstance(target[key], torch.Tensor):
                    self._missing_tensors[where] = target[key]
        for key in saved:
            if key not in target and not self._is_all_ignored(
                leaves := functools.partial(self.saved.leaves, saved[key], where := join(path, str(key))), where
            ):
                self.report.unexpected.append(Unmatched(where, leaves))
        return [key for key in target if key in saved and not self.is_ignored(join(path, str(key)))]

    def _is_all_ignored(self, leaves: Callable[[], Iterator[str]], path: str) -> bool:
        return self._ignored is not None and (self.is_ignored(path) or all(map(self.is_ignored, leaves())))

    def note_new(self, target: Mapping[Any, Any], saved: Mapping[Any, Node], path: str) -> None:
        paths = (join(path, str(key)) for key in target if key not in saved)
        self.report.new += [path for path in paths if not self.is_ignored(path)]

    def fits(self, target: Any, node: Node, path: str) -> bool:
        saved, report, before = self.saved.geometry(node), self.report, len(self.report.mismatched)
        if self.saved.is_placeholder(node):
            self._keep(target, node, path)
        elif saved is None or isinstance(target, np.ndarray) != isinstance(saved.dtype, np.dtype):
            report.mismatch(path, kind_of(target), self.saved.kind(node))
        elif nn.parameter.is_lazy(target):
            pass
        elif target.shape != saved.shape or not _can_cast(saved.dtype, target.dtype):
            report.mismatch(path, kind_of(target), str(saved))
        elif isinstance(target, np.ndarray):
            if not target.flags.writeable:
                report.mismatch(path, "a read-only array", str(saved))
        elif saved.is_meta and not target.is_meta:
            report.mismatch(path, kind_of(target), "on the meta device, without values,")
        elif is_freed(target):
            report.mismatch(path, "a tensor with freed storage (have its wrapper gather it first)", str(saved))
        return len(report.mismatched) == before

    def note_filled(self, target: torch.Tensor, path: str) -> None:
        self.report.matched.append(path)
        self._filled.add(identity_of(target))

    def read_into(
        self, target: torch.Tensor | np.ndarray, node: Node, path: str, shape: tuple[int, ...] | None = None
    ) -> None:
        if isinstance(target, np.ndarray):
            self.report.matched.append(path)
            self.memory.fill_array(target, node, path)
            return
        if identity_of(target) in self._filled and self.memory.would_change_source(target, node):
            self.report.doubts.append(
                f"{path!r} is tied to another tensor in the target, but their saved values differ. "
                f"Both now hold those of {path!r}."
            )
        self.note_filled(target, path)
        if not getattr(self.saved.geometry(node), "is_meta", False):
            self.memory.fill_tensor(target, node, path, shape)

    def run(self, progress: bool = False) -> None:
        fills = self.memory.fills()
        total = self.saved.bytes_of_values() + sum(fill.target.nbytes for fill in fills) if progress else 0
        with progress_bar(progress, "Loading", total) as advance:
            self.saved.read_values(advance)
            self.has_written = True
            try:
                self.memory.write(fills, advance)
                for step in self._steps:
                    step()
            except OSError as error:
                raise OSError(error.errno, f"{error.strerror or error}. {PARTLY_WRITTEN}", self.report.file) from error
            except CorruptCheckpointError as error:
                kind = FileReplaced if isinstance(error, FileReplaced) else CorruptCheckpointError
                raise kind(f"{error} {PARTLY_WRITTEN}") from error
            except MemoryError as error:
                raise MemoryError(f"{self.report.file}: out of memory. {PARTLY_WRITTEN}") from error
            except Exception as error:
                raise CheckpointError(
                    f"{self.report.file} could not be loaded into the target: {error}\n{PARTLY_WRITTEN}"
                ) from error

    def close(self) -> None:
        """The steps refer to this object, and that cycle would keep the file open and the values in memory."""
        self._steps.clear()
        self._once_planned.clear()
        self.saved.store.close()


def _now(changes: dict[Any, Later]) -> dict[Any, Any]:
    return {key: later() for key, later in changes.items()}


def _set_items(target: MutableSequence[Any], keep: int, items: list[Any]) -> None:
    if not keep:
        target.clear()
    while len(target) > keep:
        target.pop()
    target.extend(items)


def _can_cast(saved: Any, target: Any) -> bool:
    if isinstance(target, np.dtype):
        return np.can_cast(saved, target, "same_kind")
    return saved is None or saved is target or torch.can_cast(saved, target)


def _target_leaves(target: Any, path: str) -> Iterator[str]:
    members = members_of(target.state_dict() if is_stateful(target) else target)
    is_flat = isinstance(target, list | tuple) and not containers.inner_objects(target)
    if not members or is_flat or "param_groups" in members:
        yield path
        return
    for key, member in members.items():
        yield from _target_leaves(member, join(path, str(key)))
