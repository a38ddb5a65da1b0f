"""The shared files of an incremental run: naming new ones, and removing those that no checkpoint needs."""

import re
import secrets
import threading
import time
from collections.abc import Collection, Hashable, Iterable, Mapping
from contextlib import closing, suppress

from h5ckpt._errors import CheckpointError, NewerFormatError, logger, size_text
from h5ckpt._format.shards import INDEX_NAME, RANK_FILE, SHARED_FILE
from h5ckpt._format.spec import HEAD_BYTES, find_seal
from h5ckpt._read.validation import read_spec
from h5ckpt._runs.steps import LEASE_FILE, TRANSIENT_ERRORS, is_link, is_temporary
from h5ckpt._runtime import pending
from h5ckpt._storage.locations import Place
from h5ckpt._write.plan import DedupSource

EARLIER_STEPS_TRIED = 8
# A writer whose temporary file has been idle for this long is taken to be dead.
_WRITER_IDLE_SECONDS = 600
# How far to search a damaged file for names, if it does not say where its spec ends.
_SEARCHED_BYTES = 16 << 20

Entries = Mapping[str, int | None]


class _InDoubt(Exception):
    """It is not known what some file needs, so no shared file may go."""


def check_comparable(checksum: bool) -> None:
    if not checksum:
        raise ValueError("incremental=True compares tensors by their checksums. Leave out checksum=False.")


class SharedPool:
    """The `shared-*.h5` files of one folder. Any checkpoint there keeps them alive, whatever its name."""

    def __init__(self, folder: Place, fsync: bool = True) -> None:
        self.folder, self._fsync = folder, fsync
        self._listed: frozenset[str] = frozenset()  # the shared files in the last listing
        self._pending: dict[str | None, frozenset[str]] = {}  # for each unfinished save, those that are older than it
        self._needs: dict[str, tuple[Hashable, set[str]]] = {}  # of each entry of the folder, at one version
        self._collecting = threading.Lock()
        self._last_doubt = ""

    @property
    def has_files(self) -> bool:
        return bool(self._listed)

    def note_listing(self, entries: Entries) -> None:
        self._listed = frozenset(filter(SHARED_FILE.fullmatch, entries))

    def next_dedup_source(self, earlier: Iterable[Place], is_pruned: bool) -> DedupSource:
        """Return where a save may find its bytes, from the checkpoints before it, newest first."""
        return DedupSource(
            self.folder, tuple(earlier)[:EARLIER_STEPS_TRIED], f"shared-{secrets.token_hex(6)}.h5", is_pruned
        )

    def begin_save(self, dedup_source: DedupSource) -> None:
        """For a save that other ranks may write while this one collects. Until `end_save`, newer files are spared."""
        self._pending[dedup_source.new_file] = self._listed

    def end_save(self, dedup_source: DedupSource) -> None:
        self._pending.pop(dedup_source.new_file, None)

    def checkpoints_like(self, file: Place) -> list[Place]:
        """Return the files here that have the same suffix, those with the highest numbers in their names first."""
        self.note_listing(entries := self.folder.entries())
        suffix = "." + file.basename.rpartition(".")[2]
        names = [name for name in entries if name.endswith(suffix) and name not in self._listed]
        return list(map(self.folder.child, sorted(names, key=natural_order, reverse=True)))

    def collect(self, being_saved: Collection[str] = ()) -> None:
        """Remove the shared files that nothing needs. In doubt none goes, and a failure is only logged.

        Args:
            being_saved: The names of the checkpoints that the pending saves will make.
        """
        if not self._collecting.acquire(blocking=False):
            return
        try:
            self._collect(being_saved)
        except (_InDoubt, *TRANSIENT_ERRORS) as error:
            if str(error) != self._last_doubt:
                logger.warning("%s: unused shared files are not removed for now: %s", self.folder.name, error)
            self._last_doubt = str(error)
        finally:
            self._collecting.release()

    def _collect(self, being_saved: Collection[str]) -> None:
        began_at = time.perf_counter()
        self.note_listing(entries := self.folder.entries())
        self._needs = {name: known for name, known in self._needs.items() if name in entries}
        # Another rank may be at the next save already, so a file that is newer than a pending save may be its own.
        unneeded = set(self._listed).intersection(*self._pending.copy().values())
        if not unneeded or pending.is_running_below(self.folder.identity):
            return
        for name in sorted(_possible_users(entries), key=lambda name: name not in self._needs):
            if unneeded and (name not in self._needs or self._needs[name][1] & unneeded):
                unneeded -= self._needed_by(name, entries, being_saved)
        if not unneeded:
            return
        # Before anything goes, list and ask again. A file may have been replaced, or committed by another process.
        entries = self.folder.entries()
        if self._is_being_written(self.folder, entries):
            return
        for name in _possible_users(entries):
            unneeded -= self._needed_by(name, entries, being_saved)
        if not unneeded or pending.is_running_below(self.folder.identity):
            return
        if self._fsync:  # or a power cut could bring back a removed step, without its shared file
            self.folder.sync_folder()
        for name in sorted(unneeded):
            self.folder.child(name).remove()
        nbytes, seconds = sum(entries.get(name) or 0 for name in unneeded), time.perf_counter() - began_at
        which = ", ".join(sorted(unneeded))
        logger.info("%s: removed the unused %s, %s, in %.2f s", self.folder.name, which, size_text(nbytes), seconds)

    @staticmethod
    def _is_being_written(folder: Place, entries: Entries) -> bool:
        """Return whether some process, such as a dead trainer's helper, may be about to commit a checkpoint here."""
        for name in filter(is_temporary, entries):
            try:
                is_of_a_step = not name.startswith((".shared-", f".{LEASE_FILE}"))
                if is_of_a_step and time.time() - folder.child(name).modified() < _WRITER_IDLE_SECONDS:
                    return True
            except FileNotFoundError:  # it has just been committed, under a name that the listing lacks
                return True
        return False

    def _needed_by(self, name: str, entries: Entries, being_saved: Collection[str]) -> set[str]:
        place, is_folder = self.folder.child(name), entries[name] is None
        file = place.child(INDEX_NAME) if is_folder else place
        version, known = file.version(), self._needs.get(name)
        if version is None and is_folder:
            return self._needed_by_ranks(place, name in being_saved)
        if version is None:
            if is_link(place) and not self._lies_within(place.resolved()):
                raise _InDoubt(f"{place.name} is a link that leads nowhere. Mount what it leads to, or remove it.")
            return set()
        if entries[name] == 0:  # opening a pipe would wait for its writer
            return set()
        if known is None or known[0] != version:
            needs, is_certain = _needed_by_file(file)
            if is_folder and not is_certain:
                needs |= self._needed_by_ranks(place, name in being_saved)
            known = self._needs[name] = version, needs
        return known[1]

    def _needed_by_ranks(self, folder: Place, is_ours: bool) -> set[str]:
        """For a folder whose index is damaged, or is yet to be committed."""
        entries = folder.entries()
        if not is_ours and self._is_being_written(folder, entries):
            return set(self._listed)
        return set().union(*(_needed_by_file(folder.child(name))[0] for name in filter(RANK_FILE.fullmatch, entries)))

    def _lies_within(self, place: Place) -> bool:
        return self.folder.identity in (place.parent().identity, place.parent().parent().identity)


def _possible_users(entries: Entries) -> list[str]:
    """Only root may look into the "lost+found" of a disk."""
    return [name for name in entries if not (SHARED_FILE.fullmatch(name) or is_temporary(name) or name == "lost+found")]


def _needed_by_file(file: Place) -> tuple[set[str], bool]:
    """Return the shared files that a file refers to, and whether its spec could be read."""
    with suppress(FileNotFoundError), closing(file.open()) as source:
        head = source.read(0, HEAD_BYTES)
        if (seal := find_seal(head)) is None and b"HDF" not in head and b"h5ckpt" not in head:
            return set(), False
        try:
            return read_spec(file, tolerant=True).bases(), True
        except TRANSIENT_ERRORS:
            raise
        except NewerFormatError as error:
            raise _InDoubt(str(error)) from error
        except CheckpointError:
            # h5py may still rescue its tensors. Each name stands in the spec, and again in HDF5's own metadata.
            start = source.read(0, _SEARCHED_BYTES if seal is None else seal.table_offset)
            return {name.decode() for name in re.findall(SHARED_FILE.pattern.encode(), start)}, False
    return set(), False


def natural_order(name: str) -> list[tuple[str, int]]:
    """Put "epoch=10" after "epoch=9"."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]
