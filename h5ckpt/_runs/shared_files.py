"""The shared files of an incremental run: naming new ones, and removing those that no checkpoint needs."""

import secrets
from collections.abc import Hashable, Mapping

from h5ckpt._errors import CheckpointError, NewerFormatError
from h5ckpt._format.shards import SHARED_FILE
from h5ckpt._io.locations import Place
from h5ckpt._runs.steps import Step
from h5ckpt._runtime import claims


def new_shared_name() -> str:
    return f"shared-{secrets.token_hex(6)}.h5"


class SharedFiles:
    def __init__(self, folder: Place) -> None:
        self._folder = folder
        self._needs: dict[str, tuple[Hashable, set[str]]] = {}  # of each entry of the folder, at one version

    def collect(self) -> None:
        """Any checkpoint in the folder counts, such as a step that was copied under another name."""
        entries = self._folder.entries()
        unneeded = set(filter(SHARED_FILE.fullmatch, entries))
        self._needs = {name: known for name, known in self._needs.items() if name in entries}
        if unneeded and not claims.is_running_below(self._folder.identity):
            for name in self._likeliest_first(entries):
                known = self._needs.get(name)
                if unneeded and (known is None or known[1] & unneeded):
                    unneeded -= self._needed_by(name, entries)
            # Before anything goes, ask again of the files that needed none of it, as they may have been replaced.
            for name in self._likeliest_first(entries) if unneeded else ():
                unneeded -= self._needed_by(name, entries)
            for name in () if claims.is_running_below(self._folder.identity) else unneeded:
                self._folder.child(name).remove()

    def _likeliest_first(self, entries: Mapping[str, int | None]) -> list[str]:
        others = (name for name in entries if not SHARED_FILE.fullmatch(name) and not name.endswith(".h5ckpt-tmp"))
        return sorted(others, key=lambda name: name not in self._needs)

    def _needed_by(self, name: str, entries: Mapping[str, int | None]) -> set[str]:
        """An outage raises, as a step that cannot be read now may need anything."""
        entry = Step(self._folder.child(name), is_sharded=entries[name] is None)
        version, known = entry.main_file.version(), self._needs.get(name)
        if version is None and not entry.is_sharded:  # a link to storage that is not mounted
            return set(entries)
        if known is None or known[0] != version:
            try:
                spec = entry.spec(tolerant=True) if version is not None and entries[name] != 0 else None
            except NewerFormatError:
                return set(entries)
            except (CheckpointError, FileNotFoundError):
                spec = None
            known = self._needs[name] = version, set() if spec is None else spec.bases()
        return known[1]
