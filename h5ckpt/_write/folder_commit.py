"""The commit of a folder that is made under another name, and appears only when whole."""

import os
import shutil
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path

from h5ckpt._errors import CheckpointError
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._runtime import system
from h5ckpt._write.plan import Written
from h5ckpt._write.saves import Commit, Output, SaveControl, SavePlan


@dataclass(frozen=True)
class RenameFolder(Commit):
    """Syncs all that `draft` holds, moves it to `final`, and removes the folder that the draft was in."""

    draft: Path
    final: Path

    def carry_out(
        self, written: Written, save: SavePlan, control: SaveControl, write: Callable[[Output], Written]
    ) -> Written:
        draft, final = self.draft, self.final
        for folder, _, names in os.walk(draft):
            for name in names:
                with open(os.path.join(folder, name), "rb+") as file:
                    system.sync_file(file.fileno())
            system.sync_folder(folder)
        control.check_before_commit()
        if not LocalPath(str(final)).exists():
            draft.rename(final)
        elif not system.exchange(str(draft), str(final)):
            final.rename(draft.with_name("replaced"))
            draft.rename(final)
        system.sync_folder(str(final.parent))
        shutil.rmtree(draft.parent, ignore_errors=True)
        return written


def require_unchanged(versions: Mapping[Path, Hashable]) -> None:
    """An orphan's check of its draft, which a restarted job may have removed or be filling again."""
    for file, version in versions.items():
        if LocalPath(str(file)).version() != version:
            raise CheckpointError(f"{file.parent} was not saved: its process died, and another has taken its place.")
