"""A checkpoint folder that a framework's own code makes, while we take over its large writes.

So the names and the layout stay whatever that version of the framework wants.
"""

import functools
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from h5ckpt._format.dtypes import SAFETENSORS_DTYPES
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._io.rights import PRIVATE_FOLDER
from h5ckpt._runtime.patches import standing_in
from h5ckpt._save.encoding import PlanEncoder
from h5ckpt._save.engine import Engine
from h5ckpt._save.formats import plan_of_file
from h5ckpt._save.futures import SaveFuture
from h5ckpt._save.options import SaveOptions, StandInOptions
from h5ckpt._save.requests import SaveRequest, SaverResources
from h5ckpt._save.result import SaveResult
from h5ckpt._tensors.raw import DTYPE_NAMES, is_ordinary
from h5ckpt._write.folder_commit import RenameFolder, require_unchanged
from h5ckpt._write.plan import Plan
from h5ckpt._write.safetensors import as_safetensors
from h5ckpt._write.saves import Commit, SavePlan

DRAFTS = ".h5ckpt-draft"
# The names under which the libraries call `safetensors.torch.save_file`. Any other call just blocks, as in stock.
SAFETENSORS_WRITERS = (
    ("transformers.modeling_utils", "safe_save_file"),
    ("peft.peft_model", "safe_save_file"),
    ("accelerate.utils.other", "safe_save_file"),
    ("safetensors.torch", "save_file"),
)


class Draft:
    """One checkpoint, while the framework is making it. Each large file is captured at once, as a save of its own."""

    def __init__(self, engine: Engine, commit: RenameFolder, options: SaveOptions, then: Sequence[Commit] = ()) -> None:
        self.commit, self.folder, self.commits = commit, commit.draft, (commit, *then)
        self._engine, self._options = engine, StandInOptions(**{**vars(options), "torch_compatible": True})
        self._parts: dict[Path, SaveFuture[SaveResult]] = {}
        self._size = 0, 0  # the count of their tensors and bytes

    def clear(self) -> None:
        """Remove what an earlier save left, once no save is pending there."""
        self.commit.finish_if_cut_short()
        shutil.rmtree(self.folder.parent, ignore_errors=True)
        if self.commit.final.exists():  # its files may be private
            LocalPath(str(self.folder.parent)).make_folder(sync=False, rights=PRIVATE_FOLDER)

    @contextmanager
    def taking_writes(self, states: Collection[str]) -> Iterator[None]:
        """Take over the draft's safetensors files, and those of its `torch.save` files that match `states`."""

        def take_state(obj: Any, f: Any, *args: Any, **kwargs: Any) -> bool:
            if is_taken := not args and not kwargs and self._holds(f) and any(map(Path(f).match, states)):
                self._save(Path(f), lambda encoder, name: plan_of_file(encoder, obj, name, self._options))
            return is_taken

        with ExitStack() as stack:
            stack.enter_context(standing_in(torch, "save", take_state))
            for module_name, name in SAFETENSORS_WRITERS:
                if hasattr(module := sys.modules.get(module_name), name):
                    stack.enter_context(standing_in(module, name, self._take_weights))
            yield

    def _take_weights(self, tensors: dict[str, Any], filename: Any, metadata: dict[str, str] | None = None) -> bool:
        def plan(encoder: PlanEncoder, name: str) -> Plan:
            return as_safetensors(encoder.plan(dict(tensors), name, self._options), metadata or {})

        if is_taken := self._holds(filename) and all(map(_is_plain, tensors.values())):
            self._save(Path(filename), plan)
        return is_taken

    def _holds(self, file: Any) -> bool:
        return isinstance(file, str | os.PathLike) and Path(file).is_relative_to(self.folder)

    def _save(self, file: Path, make_plan: Callable[[PlanEncoder, str], Plan]) -> None:
        place = LocalPath(str(self.commit.final / file.relative_to(self.folder)), str(file))
        plan = make_plan(self._engine.resources.encoder, place.name)
        self._size = self._size[0] + len(plan.payloads), self._size[1] + plan.nbytes
        self._parts[file] = self._engine.submit(SaveRequest(plan, place, self._options, is_part=True))

    def request(self) -> SaveRequest:
        """Return the save that commits the folder, once the files that were taken over are written."""
        guards = self._orphan_guards()

        def plan(request: SaveRequest, resources: SaverResources) -> SavePlan:
            mode = resources.mode(self._options)
            return SavePlan(
                request.location, None, mode, resources.tuning, self.commits, state_size=self._size, **guards
            )

        members = [*(file.name for file in self._parts), *LocalPath(str(self.folder)).entries(), *self.commit.obsolete]
        place, parts = LocalPath(str(self.commit.final)), list(self._parts.values())
        return SaveRequest(None, place, self._options, planner=plan, parts=parts, members=members)

    def redirect(self, request: SaveRequest) -> SaveRequest:
        """Have a sharded save of the final folder write to the draft. It must end with `commits`."""
        folder = LocalPath(request.location.name, str(self.folder))

        def plan(own: SaveRequest, resources: SaverResources) -> SavePlan:
            return replace(request.planner(replace(own, location=folder), resources), **guards)

        guards = {} if request.ranks.rank else self._orphan_guards()  # before another rank can write there
        return replace(request, planner=plan, members=[*request.members, *folder.entries()])

    def _orphan_guards(self) -> dict[str, Any]:
        files = (file for file in self.folder.iterdir() if file not in self._parts and not file.name.startswith("."))
        versions = {file: LocalPath(str(file)).version() for file in files if file.is_file()}
        return {
            "replaces": LocalPath(str(self.commit.final / self.commit.gates[0])),
            "orphan_checks": (functools.partial(require_unchanged, versions, list(self._parts)),),
        }


def _is_plain(tensor: Any) -> bool:
    is_dense = isinstance(tensor, torch.Tensor) and is_ordinary(tensor) and not tensor.is_meta
    return is_dense and DTYPE_NAMES.get(tensor.dtype) in SAFETENSORS_DTYPES.values()
