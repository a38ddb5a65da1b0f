"""A checkpoint folder that a framework's own code makes, while we take over its large writes.

So the names and the layout stay whatever that version of the framework wants.
"""

import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from h5ckpt._format.dtypes import SAFETENSORS_DTYPES
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._runtime import signals
from h5ckpt._save.options import SaveOptions, StandInOptions
from h5ckpt._save.requests import SaveRequest, SaverResources
from h5ckpt._save.torch_compatible import plan_of_file
from h5ckpt._tensors.raw import DTYPE_NAMES, is_ordinary
from h5ckpt._write.folder_commit import RenameFolder, require_unchanged
from h5ckpt._write.safetensors import as_safetensors
from h5ckpt._write.saves import Commit, Output, SavePlan

DRAFTS = ".h5ckpt-draft"
# The names under which the libraries call `safetensors.torch.save_file`. Any other call just blocks, as in stock.
SAFETENSORS_WRITERS = (
    ("transformers.modeling_utils", "safe_save_file"),
    ("peft.peft_model", "safe_save_file"),
    ("accelerate.utils.other", "safe_save_file"),
    ("safetensors.torch", "save_file"),
)


@contextmanager
def standing_in(owner: Any, name: str, take: Callable[..., bool]) -> Iterator[None]:
    """Offer this thread's calls of a function to `take`, which tells whether it has dealt with them."""
    stock, thread, was_own = getattr(owner, name), threading.current_thread(), name in vars(owner)
    is_open = True  # a module that is imported meanwhile keeps our stand-in for good

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        is_taken = is_open and threading.current_thread() is thread and take(*args, **kwargs)
        return None if is_taken else stock(*args, **kwargs)

    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        is_open = False
        setattr(owner, name, stock) if was_own else delattr(owner, name)


class Draft:
    """One checkpoint, while the framework is making it."""

    def __init__(self, commit: RenameFolder, options: SaveOptions, then: Sequence[Commit] = ()) -> None:
        self.commit, self.folder, self.commits = commit, commit.draft, (commit, *then)
        self._options = StandInOptions(**{**vars(options), "torch_compatible": True})
        self._weights: dict[Path, tuple[dict[str, torch.Tensor], dict[str, str] | None]] = {}
        self._states: dict[Path, Any] = {}

    def clear(self) -> None:
        """Remove what an earlier save left, once no save is pending there."""
        self.commit.finish_if_cut_short()
        shutil.rmtree(self.folder.parent, ignore_errors=True)

    @contextmanager
    def taking_writes(self, *, weights: bool = True, states: Collection[str]) -> Iterator[None]:
        """Take over the draft's safetensors files, and those of its `torch.save` files that match `states`."""

        def take_state(obj: Any, f: Any, *args: Any, **kwargs: Any) -> bool:
            if is_taken := not args and not kwargs and self._holds(f) and any(map(Path(f).match, states)):
                self._states[Path(f)] = obj
            return is_taken

        with ExitStack() as stack:
            stack.enter_context(standing_in(torch, "save", take_state))
            for module_name, name in SAFETENSORS_WRITERS if weights else ():
                if hasattr(module := sys.modules.get(module_name), name):
                    stack.enter_context(standing_in(module, name, self._take_weights))
            yield

    def _take_weights(self, tensors: dict[str, Any], filename: Any, metadata: dict[str, str] | None = None) -> bool:
        if is_taken := self._holds(filename) and all(map(_is_plain, tensors.values())):
            self._weights[Path(filename)] = dict(tensors), metadata
        return is_taken

    def _holds(self, file: Any) -> bool:
        return isinstance(file, str | os.PathLike) and Path(file).is_relative_to(self.folder)

    def request(self) -> SaveRequest:
        """Give the save that writes the files that were taken over, and then commits the folder."""
        return SaveRequest(None, LocalPath(str(self.commit.final)), self._options, planner=self._plan)

    def _plan(self, request: SaveRequest, resources: SaverResources) -> SavePlan:
        options, commit = self._options, self.commit

        def outputs() -> Iterator[Output]:
            for file in (*self._weights, *self._states):
                encoder, name = resources.encoder.for_file(file.name), str(commit.final / file.relative_to(self.folder))
                if file in self._weights:
                    tensors, metadata = self._weights.pop(file)
                    plan = as_safetensors(encoder.plan(tensors, name, options), metadata)
                else:
                    plan = plan_of_file(encoder, self._states.pop(file), name, options)
                yield Output(LocalPath(name, str(file)), plan)

        files = signals.interruptibly(lambda: tuple(outputs()))
        mode, guards = resources.mode(options), self._orphan_guards()
        return SavePlan(request.location, files, mode, resources.tuning, self.commits, **guards)

    def redirect(self, request: SaveRequest) -> SaveRequest:
        """Have a sharded save of the final folder write to the draft. It must end with `commits`."""
        folder = LocalPath(request.location.name, str(self.folder))

        def plan(own: SaveRequest, resources: SaverResources) -> SavePlan:
            return replace(request.planner(replace(own, location=folder), resources), **guards)

        guards = {} if request.ranks.rank else self._orphan_guards()  # before another rank can write there
        return replace(request, planner=plan)

    def _orphan_guards(self) -> dict[str, Any]:
        versions = {file: LocalPath(str(file)).version() for file in self.folder.iterdir() if file.is_file()}
        return {
            "replaces": LocalPath(str(self.commit.final / self.commit.gates[0])),
            "orphan_checks": (functools.partial(require_unchanged, versions),),
        }


def _is_plain(tensor: Any) -> bool:
    is_dense = isinstance(tensor, torch.Tensor) and is_ordinary(tensor) and not tensor.is_meta
    return is_dense and DTYPE_NAMES.get(tensor.dtype) in SAFETENSORS_DTYPES.values()
