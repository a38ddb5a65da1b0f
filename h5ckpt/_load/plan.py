"""What a load into a target will do, and what the handlers that plan it may use."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from h5ckpt._format.names import join
from h5ckpt._format.nodes import Node
from h5ckpt._load.matching import Matcher
from h5ckpt._load.memory import TargetMemory
from h5ckpt._load.report import Report
from h5ckpt._load.saved import Deferred, SavedTree


@dataclass
class FillPlan:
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

    plan: FillPlan
    match: Matcher
    world_size: int
    later: list[Callable[[], None]]  # what is planned once all the tensors of the target are

    def visit(self, target: Any, node: Node, path: str) -> Deferred | None:
        """Plan to fill `target` in place if it can be. Otherwise give what is to take its place."""

    def as_value(self, current: Any, node: Any, path: str) -> Node:
        """Give the node of what is to take the place of `current`: on its devices, and without placeholders."""

    def replacement(self, current: Any, node: Node, path: str) -> Deferred:
        """Plan to read what `as_value` gives."""


Handler = Callable[[Walk, Any, Node, str], None]
