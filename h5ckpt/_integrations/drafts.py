"""A checkpoint folder that a framework's own code makes, while we take over its large writes.

So the names and the layout stay whatever that version of the framework wants.
"""

import functools
import itertools
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from h5ckpt._errors import CheckpointError
from h5ckpt._format.dtypes import SAFETENSORS_DTYPES
from h5ckpt._load.verifying import verify_folder
from h5ckpt._ranks import SOLO, Agreement, rank_and_size, ranks_of
from h5ckpt._read.folders import OPTIMIZER_FILES, ZERO_FILES, matching
from h5ckpt._runtime import pending
from h5ckpt._runtime.patches import patched, standing_in
from h5ckpt._runtime.threads import polling
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import SaveOptions, StockFileOptions
from h5ckpt._save.planning import PlanEncoder, SaveRequest, SaverResources, plan_of_file
from h5ckpt._save.queue import SaveFuture, SaveResult
from h5ckpt._storage import locate_place
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place
from h5ckpt._storage.sinks import PRIVATE_FOLDER
from h5ckpt._tensors import private
from h5ckpt._tensors.raw import DTYPE_NAMES, is_ordinary
from h5ckpt._write.commits import RenameFolder, WaitForRanks, require_unchanged
from h5ckpt._write.plan import Commit, FilePlan, SavePlan
from h5ckpt._write.safetensors import as_safetensors

# The numbers of an engine's collective drafts start here, far from those of its sharded saves.
_draft_numbers = itertools.count(1 << 19)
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
        self._engine, self._options = engine, StockFileOptions(**{**vars(options), "torch_compatible": True})
        self._parts: list[tuple[Path, SaveFuture[SaveResult]]] = []
        self._size = 0, 0  # the count of their tensors and bytes

    def open(self) -> None:
        """Every rank calls this. One whose host does not share the folder then writes in place, as stock code does."""
        ranks, final, drafts = ranks_of(None), LocalPath(str(self.commit.final)), self.commit.draft.parent

        def clear() -> None:
            pending.wait(pending.concerning(LocalPath(str(drafts.parent)).identity), raises=False)
            self.commit.finish_if_cut_short()
            shutil.rmtree(drafts, ignore_errors=True)
            if final.exists():  # its files may be private
                LocalPath(str(drafts)).make_folder(sync=False, rights=PRIVATE_FOLDER)
            self.folder.mkdir(parents=True)

        ranks.all_patiently(lambda: None if ranks.rank else clear())
        self.folder = self.commit.draft if _sees_first_ranks(drafts) else self.commit.final

    @contextmanager
    def taking_writes(self, states: Collection[str]) -> Iterator[None]:
        """Take over the draft's safetensors files, and those of its `torch.save` files that match `states`."""

        def take_state(obj: Any, f: Any, *args: Any, **kwargs: Any) -> bool:
            is_plain = not args and kwargs.keys() <= {"_use_new_zipfile_serialization"}
            if is_taken := is_plain and self._holds(f) and any(map(Path(f).match, states)):
                self._save(Path(f), lambda encoder, name: plan_of_file(encoder, obj, name, self._options))
            return is_taken

        with ExitStack() as stack:
            stack.enter_context(standing_in(torch, "save", take_state))
            for module_name, name in SAFETENSORS_WRITERS:
                if hasattr(module := sys.modules.get(module_name), name):
                    stack.enter_context(standing_in(module, name, self._take_weights))
            yield

    def _take_weights(self, tensors: dict[str, Any], filename: Any, metadata: dict[str, str] | None = None) -> bool:
        def plan(encoder: PlanEncoder, name: str) -> FilePlan:
            return as_safetensors(encoder.plan(dict(tensors), name, self._options), metadata or {})

        if is_taken := self._holds(filename) and all(map(fits_safetensors, tensors.values())):
            self._save(Path(filename), plan)
        return is_taken

    def _holds(self, file: Any) -> bool:
        return isinstance(file, str | os.PathLike) and Path(file).is_relative_to(self.folder)

    def _save(self, file: Path, make_plan: Callable[[PlanEncoder, str], FilePlan]) -> None:
        place = LocalPath(str(self.commit.final / file.relative_to(self.folder)), str(file))
        plan = make_plan(self._engine.resources.encoder, place.name)
        is_optimizer = matching([file.name], [*OPTIMIZER_FILES, ZERO_FILES])
        run: dict[str, Any] | None = {} if is_optimizer else None  # which notes NaN and inf
        self._size = self._size[0] + len(plan.payloads), self._size[1] + plan.nbytes
        self._parts.append((file, self._engine.submit(SaveRequest(plan, place, self._options, is_part=True, run=run))))

    def request(self, is_collective: bool = False) -> SaveRequest:
        """Return the save that commits the folder, once the files that were taken over are written.

        If it `is_collective`, every rank submits one, and rank 0 commits once all have written theirs.
        """
        place, parts = LocalPath(str(self.commit.final)), [future for _, future in self._parts]
        lanes = self._engine.ranks(None) if is_collective and rank_and_size()[1] > 1 else None
        ranks, agreement = (lanes.in_planning, Agreement(place.name)) if lanes else (SOLO, None)
        commits = () if ranks.rank else (WaitForRanks(), *self.commits) if lanes else self.commits
        guards = {} if ranks.rank else self._orphan_guards()

        def plan(request: SaveRequest, resources: SaverResources) -> SavePlan:
            if lanes and agreement:
                with ranks.exclusively():
                    said = ranks.all(lambda: (next(_draft_numbers), lanes.in_background.is_closed))
                    if any(is_cut_off for _, is_cut_off in said):
                        lanes.reconnect_background()
                    agreement.begin(lanes.in_background, said[0][0], Commit())
            mode = resources.mode(self._options)
            return SavePlan(request.location, None, mode, resources.tuning, commits, state_size=self._size, **guards)

        own = (file.relative_to(self.folder).parts[0] for file, _ in self._parts)
        members = [*own, *LocalPath(str(self.folder)).entries(), *matching(place.entries(), self.commit.obsolete)]
        return SaveRequest(None, place, self._options, None, plan, ranks, agreement, parts=parts, members=members)

    def redirect(self, request: SaveRequest) -> SaveRequest:
        """Have a sharded save of the final folder write to the draft. It must end with `commits`."""
        folder = LocalPath(request.location.name, str(self.folder))

        def plan(own: SaveRequest, resources: SaverResources) -> SavePlan:
            return replace(request.planner(replace(own, location=folder), resources), **guards)

        guards = {} if request.ranks.rank else self._orphan_guards()  # before another rank can write there
        return replace(request, planner=plan, members=[*request.members, *folder.entries()])

    def _orphan_guards(self) -> dict[str, Any]:
        parts = [file for file, _ in self._parts]
        files = (file for file in self.folder.iterdir() if file not in parts and not file.name.startswith("."))
        versions = {file: LocalPath(str(file)).version() for file in files if file.is_file()}
        return {
            "replaces": LocalPath(str(self.commit.final / self.commit.layout.commit_file)),
            "orphan_checks": (functools.partial(require_unchanged, versions, parts),),
        }


def fits_safetensors(tensor: Any) -> bool:
    is_dense = isinstance(tensor, torch.Tensor) and is_ordinary(tensor) and not tensor.is_meta
    return is_dense and DTYPE_NAMES.get(tensor.dtype) in SAFETENSORS_DTYPES.values()


def can_rename_in(folder: Path) -> bool:
    """gcsfuse and Mountpoint refuse to rename a folder, though the first lets an empty one pass."""
    probe = folder / f"_h5ckpt-probe-{secrets.token_hex(4)}"  # `push_to_hub` leaves out names that start so
    try:
        (probe / "folder").mkdir(parents=True)
        (probe / "folder" / "file").touch()
        (probe / "folder").rename(probe / "renamed")
        os.replace(probe / "renamed" / "file", probe / "file")
    except OSError:
        return False
    finally:
        shutil.rmtree(probe, ignore_errors=True)
    return True


def _sees_first_ranks(folder: Path) -> bool:
    """Every rank calls this, and learns whether its folder of that name is the one that rank 0 has."""
    if (ranks := ranks_of(None)).size == 1:
        return True

    def leave_token() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        (token := folder / f"_h5ckpt-probe-{secrets.token_hex(4)}").touch()
        return token.name

    token = folder / ranks.all(lambda: "" if ranks.rank else leave_token())[0]
    is_seen = ranks.all(token.exists)[ranks.rank]
    if not ranks.rank:
        token.unlink()
    return is_seen


def is_shared(folder: LocalPath) -> bool:
    is_seen = _sees_first_ranks(Path(folder.path))
    return all(ranks_of(None).all(lambda: is_seen))


def local_folder(folder: Any, reader: str, remedy: str = "Name a local folder.") -> LocalPath:
    """Code that takes only paths would make a local folder named "s3:" of a URI, which is lost with the machine."""
    if not isinstance(place := locate_place(folder), LocalPath) or "://" in place.name:
        raise ValueError(f"{place.name} is a URI, and {reader} takes only paths. {remedy}")
    return place


def verify_on_ranks(folder: Place, is_on_each_host: bool = False, may_lack_files: bool = False) -> None:
    """Every rank calls this, and verifies a share of the files. If any is damaged, all raise."""
    ranks = ranks_of(None)
    share = (0, 1) if is_on_each_host else (ranks.rank, ranks.size)
    ranks.all_patiently(lambda: verify_folder(folder, *share, may_lack_files=may_lack_files))


@contextmanager
def failing_if_unreadable(folder: str) -> Iterator[None]:
    """Stock code asks `os.path` for a checkpoint's files, which takes any error for "no such file"."""
    inside = os.path.join(os.path.abspath(folder), "")

    def asking(stock: Callable[[Any], bool], path: Any) -> bool:
        if (answer := stock(path)) or not isinstance(path, str | Path) or not os.path.abspath(path).startswith(inside):
            return answer
        with suppress(NotADirectoryError):
            return LocalPath(str(path)).exists() and (stock(path) or not LocalPath(str(path)).is_folder())
        return False

    with patched(os.path, "isfile", asking), patched(os.path, "exists", asking):
        yield


# Has the other ranks wait, as rank 0 does, before they use a checkpoint that it is writing in the background.
#
# A barrier would hang when only some ranks come to it, as after an exception. So rank 0 tells of each save in the
# process group's store, and the others watch that.


_LATEST = "h5ckpt/latest save"  # the key under which its outcome will stand
_POLL_SECONDS = 0.02, 0.25  # at first and at most


def announce(future: SaveFuture[Any]) -> None:
    """Call before the ranks next meet."""
    rank, world_size = rank_and_size()
    if rank == 0 and world_size > 1:
        store, key = private.store_of(dist.group.WORLD), f"h5ckpt/save {secrets.token_hex(8)}"

        def tell(_: object) -> None:
            with suppress(RuntimeError):
                store.set(key, "" if future.save.failure is None else repr(future.save.failure))

        store.set(_LATEST, key)
        future.add_done_callback(tell)


def follow(engine: Engine, place: Place) -> None:
    """Call after the ranks have met. On all but rank 0, this queues a task that lasts as long as its latest save."""
    if rank_and_size()[0] == 0 or not (store := private.store_of(dist.group.WORLD)).check([_LATEST]):
        return
    key = store.get(_LATEST).decode()
    timeout = private.timeout_of(dist.group.WORLD) or dist.constants.default_pg_timeout

    def wait() -> None:
        tries = polling(time.monotonic() + timeout.total_seconds(), *_POLL_SECONDS)
        try:
            is_over = any(store.check([key]) for _ in tries)
            failure = store.get(key).decode() if is_over else "it did not finish in time"
        except RuntimeError:  # the store has ended with rank 0, which finishes its saves first
            return
        if failure:
            raise CheckpointError(f"On rank 0: {failure}")

    engine.enqueue(place, wait, tells_owner=False)
