"""Background saves for a DeepSpeed engine.

Its own `save_checkpoint` makes the checkpoint, in a draft whose large files are left to us. Rank 0 moves the folder
into place once every rank's files are written, and only then names it in `latest`.
"""

import inspect
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from types import MethodType, TracebackType
from typing import Any

from h5ckpt._integrations.drafts import Draft, can_rename_in, failing_if_unreadable, local_folder, verify_on_ranks
from h5ckpt._integrations.sharded import has_stock_checkpoint_engine
from h5ckpt._ranks import ranks_of
from h5ckpt._read.folders import DEEPSPEED, DEEPSPEED_TAG, DRAFTS
from h5ckpt._runtime.patches import Patch
from h5ckpt._save.api import Saver, engine_of
from h5ckpt._save.engine import Engine
from h5ckpt._save.options import SaveOptions
from h5ckpt._save.queue import SaveFuture, SaveResult
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import is_plain_name
from h5ckpt._write.commits import RenameFolder, WriteSmallFile

STATE_FILES = DEEPSPEED_TAG.owned


class BackgroundSaves:
    """Is in effect until `close`, which leaving a `with` block calls."""

    def __init__(self, model: Any, engine: Engine) -> None:
        self._engine, own = engine, weakref.ref(model)

        def save(stock: Callable[..., Any], other: Any, *args: Any, **kwargs: Any) -> Any:
            if other is not own():
                return stock(other, *args, **kwargs)
            save_checkpoint(engine, SaveOptions(), other, MethodType(stock, other), *args, **kwargs)
            return True

        def load(stock: Callable[..., Any], other: Any, *args: Any, **kwargs: Any) -> Any:
            if other is not own():
                return stock(other, *args, **kwargs)
            self.wait()
            return load_checkpoint(MethodType(stock, other), *args, **kwargs)

        # Below any override, which then finds the folder that it has named.
        base = next(kind for kind in reversed(type(model).__mro__) if "save_checkpoint" in vars(kind))
        self._patches = Patch(base, "save_checkpoint", save), Patch(base, "load_checkpoint", load)

    def wait(self) -> None:
        """Return once the pending saves are committed, or raise the failure of one."""
        self._engine.wait()
        self._engine.raise_unseen_failure()

    def close(self) -> None:
        for patch in self._patches:
            patch.undo()
        self.wait()

    def __enter__(self) -> "BackgroundSaves":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()


def background_saves(engine: Any, *, saver: Saver | None = None) -> BackgroundSaves:
    """Make `engine.save_checkpoint` return once the state is staged, and `engine.load_checkpoint` verify what it reads.

    It takes effect at once. As a context manager, it waits for the last save at its end. Every rank must call this.

    Args:
        engine: The first result of `deepspeed.initialize`.
        saver: Whose settings and staging memory to use. By default, the shared one.
    """
    if not hasattr(engine, "checkpoint_engine"):
        raise TypeError(f"Expected the engine that deepspeed.initialize returns, not a {type(engine).__name__}")
    if not has_stock_checkpoint_engine(engine):
        raise ValueError(
            f"This engine saves through {type(engine.checkpoint_engine).__name__}. To use background_saves, remove "
            'that choice from its config, such as "writer" under "checkpoint".'
        )
    return BackgroundSaves(engine, engine_of(saver))


def _commit_of(save_dir: LocalPath, tag: str) -> RenameFolder:
    root = Path(save_dir.path)
    return RenameFolder(root / DRAFTS / tag, root / tag, DEEPSPEED_TAG, DEEPSPEED_TAG.owned)


def save_checkpoint(
    engine: Engine, options: SaveOptions, model: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any
) -> SaveFuture[SaveResult] | None:
    """Every rank calls this in place of `stock`, the model's own method. Returns None if that had to save."""
    call, ranks = inspect.signature(stock).bind(*args, **kwargs), ranks_of(None)
    call.apply_defaults()
    given = call.arguments
    save_dir = local_folder(given["save_dir"], "DeepSpeed")
    tag = f"global_step{model.global_steps}" if given["tag"] is None else str(given["tag"])
    is_in_draft = DRAFTS in Path(save_dir.path).parts  # of an adapter, which has taken over the files already
    if (
        is_in_draft
        or not is_plain_name(tag)
        or not ranks.all(lambda: ranks.rank or can_rename_in(Path(save_dir.path)))[0]
    ):
        if not is_in_draft:
            engine.wait()
        stock(*args, **kwargs)
        return None
    latest = save_dir.child(DEEPSPEED.commit_file)
    then = [WriteSmallFile(latest, tag.encode())] if given["save_latest"] else []
    draft = Draft(engine, _commit_of(save_dir, tag), options, then)
    draft.open()
    with draft.taking_writes(STATE_FILES):
        stock(**{**given, "save_dir": str(draft.folder.parent), "tag": tag, "save_latest": False})

    def copy_scripts() -> None:
        for script in draft.folder.parent.glob("*.py"):  # such as zero_to_fp32.py
            shutil.copy(script, save_dir.path)

    ranks.all(lambda: None if ranks.rank else copy_scripts())
    future = engine.submit(draft.request(is_collective=True))
    engine.enqueue(latest, lambda: None, tells_owner=False)  # so that reading it waits
    return future


def load_checkpoint(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Every rank calls this in place of `stock`, the model's own method."""
    given, ranks = inspect.signature(stock).bind(*args, **kwargs).arguments, ranks_of(None)
    load_dir = local_folder(given["load_dir"], "DeepSpeed")

    def find_tag() -> str | None:
        load_dir.wait_for_saves()
        if (tag := given.get("tag")) is None and (latest := load_dir.child(DEEPSPEED.commit_file)).exists():
            tag = Path(latest.path).read_text().strip()
        if tag is not None and not ranks.rank:
            _commit_of(load_dir, str(tag)).finish_if_cut_short()
        return None if tag is None else str(tag)

    if (tag := ranks.all_patiently(find_tag)[0]) is not None:
        wants_weights_alone = given.get("load_module_only") or not given.get("load_optimizer_states", True)
        verify_on_ranks(load_dir.child(tag), may_lack_files=bool(wants_weights_alone))
    with failing_if_unreadable(load_dir.path):
        return stock(*args, **kwargs)
