"""A run's fast local folder: where it is, which ranks share it, and when a step may be read from it."""

import errno
import re
import secrets
import weakref
from collections.abc import Hashable, Iterable
from contextlib import closing, suppress
from dataclasses import replace

import xxhash

from h5ckpt._errors import CheckpointError, listed
from h5ckpt._format.shards import RANK_FILE
from h5ckpt._format.spec import Seal
from h5ckpt._ranks import SOLO, Group, Ranks, rank_and_size, resolved
from h5ckpt._read.validation import read_spec
from h5ckpt._runs.folder import RunFolder
from h5ckpt._runs.mirror import Mirror
from h5ckpt._runs.steps import STEP_NAME, TRANSIENT_ERRORS, Contents, Step, abandoned_among, is_later
from h5ckpt._runs.uploading import Backlog, LocalStep, Uploader, Uploads, copied_serials
from h5ckpt._runtime import forks, signals
from h5ckpt._save import queue
from h5ckpt._storage.local import LocalPath
from h5ckpt._storage.locations import Place, write_small_file
from h5ckpt._storage.sinks import PRIVATE_FOLDER, Sink, WriteMode
from h5ckpt._storage.sources import Source, damage_ignored

# A sharded checkpoint of which this host has some files on a disk of its own.


class _LocalCopy(LocalPath):
    def open(self) -> Source:
        source = super().open()
        source.is_local_copy = True
        return source


class FolderWithLocalCopies(Place):
    """For reading. A rank's file has its save's id in its name, so a local file of that name is a copy of it.

    It also stands for the index within the folder, whose parent must lead back here.
    """

    def __init__(self, place: Place, copies: Place, folder: "FolderWithLocalCopies | None" = None) -> None:
        self.name, self._place, self._copies, self._folder = place.name, place, copies, folder

    def child(self, name: str) -> Place:
        if not RANK_FILE.fullmatch(name):
            return FolderWithLocalCopies(self._place.child(name), self._copies, self)
        with suppress(OSError):  # a failing local disk is as good as an empty one
            if isinstance(copy := self._copies.child(name), LocalPath) and copy.exists():
                return _LocalCopy(copy.name, copy.path)
        return self._place.child(name)

    def prefers_one_reader(self) -> bool:
        with suppress(OSError):
            if any(map(RANK_FILE.fullmatch, self._copies.entries())):
                return True
        return self._place.prefers_one_reader()

    def parent(self) -> Place:
        return self._folder or self._place.parent()

    @property
    def identity(self) -> Hashable:
        return self._place.identity

    @property
    def basename(self) -> str:
        return self._place.basename

    def open(self) -> Source:
        return self._place.open()

    def sink(self, mode: WriteMode) -> Sink:
        return self._place.sink(mode)

    def exists(self) -> bool:
        return self._place.exists()

    def is_folder(self) -> bool:
        return self._place.is_folder()

    def version(self) -> Hashable:
        return self._place.version()

    def modified(self) -> float:
        return self._place.modified()

    def entries(self) -> dict[str, int | None]:
        return self._place.entries()

    def remove(self) -> None:
        self._place.remove()


# In the durable place. Its random id tells this run from an earlier one of the same name.
RUN_ID_FILE = ".h5ckpt-run"
_RUN_ID = re.compile(rb"[0-9a-f]{12}")

_open_mirrors: "weakref.WeakSet[Mirror]" = weakref.WeakSet()
forks.in_child(_open_mirrors.clear)


class LocalTier:
    """The steps lie in a subfolder that is named for the durable place and its id, so no other run's are ever seen."""

    def __init__(self, directory: Place, durable: RunFolder, sharded: bool, fsync: bool) -> None:
        if not isinstance(directory, LocalPath):
            raise ValueError(f"local_directory must be a path on this host, not {directory.name}.")
        if f"{directory.identity}/".startswith(f"{durable.place.identity}/"):
            raise ValueError(f"local_directory, {directory.name}, lies in the run's own folder. Name a faster disk.")
        self._directory, self._durable, self._sharded, self._fsync = directory, durable, sharded, fsync
        self._prefix = f"run-{xxhash.xxh32_hexdigest(ascii(durable.place.identity_on_server).encode())}-"
        self._folder: RunFolder | None = None
        self.mirror: Mirror | None = None
        self.is_shared = True  # by all ranks
        self.is_first_of_host = True
        self._saved_here: set[int] = set()  # by this manager
        # Other ranks may make a manager only to load. They must not race with the first for the run's id or its copies.
        self._is_first_rank = rank_and_size()[0] == 0
        if self._is_first_rank:
            with suppress(OSError):  # a reader may lack the right, and a writer tries again
                self._folder = self._named(self._run_id(create=True))

    def _run_id(self, create: bool) -> str | None:
        file = self._durable.place.child(RUN_ID_FILE)
        with suppress(FileNotFoundError), closing(file.open()) as source:
            if found := _RUN_ID.match(source.read(0, 12)):
                return found[0].decode()
        if not create:
            return None
        earlier = (self._directory.child(name) for name in self._directory.entries() if name.startswith(self._prefix))
        if holding := [folder.name for folder in earlier if any(map(STEP_NAME.fullmatch, folder.entries()))]:
            raise CheckpointError(
                f"{self._durable.place.name} would start as a new run, though {listed(holding, 3)} holds steps of one "
                "that was there. If its storage is not mounted, mount it. Otherwise remove that folder to start from "
                f"zero, or go on with `h5ckpt copy {holding[0]} {self._durable.place.name}` and then remove it."
            )
        write_small_file(file, f"{(run_id := secrets.token_hex(6))}\n".encode(), self._fsync)
        return run_id

    def _named(self, run_id: str | None) -> RunFolder | None:
        if run_id is None:
            return None
        return RunFolder(self._directory.child(self._prefix + run_id), prefers_folders=self._sharded, fsync=self._fsync)

    @property
    def folder(self) -> RunFolder | None:
        """None as long as the run has no id, and so no local step."""
        self._folder = self._folder or self._named(self._run_id(create=False))
        return self._folder

    @property
    def inherits_steps(self) -> bool:
        """Return whether this process copies what an earlier job left, even if it saves nothing."""
        return self._is_first_rank and self._folder is not None

    @property
    def is_store_in_doubt(self) -> bool:
        return self.mirror is not None and not self.mirror.has_copied

    @property
    def known_folders(self) -> list[RunFolder]:
        """Like `folder`, but without a request to the store."""
        return [] if self._folder is None else [self._folder]

    def start(self, ranks: Ranks, group: Group) -> RunFolder:
        """Every rank calls this. The first call takes up the steps that an earlier job had not yet copied."""
        if self.mirror is None:
            name = ranks.all(lambda: None if ranks.rank else self._own_name())[0]
            assert name is not None
            folder = RunFolder(self._directory.child(name), prefers_folders=self._sharded, fsync=self._fsync)
            folder.place.make_folder(self._fsync, PRIVATE_FOLDER)  # the durable place may be, and /tmp is not
            firsts = _first_ranks_of_hosts(folder.place, ranks, self._fsync)
            self._folder, self.is_shared, self.is_first_of_host = folder, firsts == {0}, ranks.rank in firsts
            backlog = ranks.reduce_scatter(
                lambda: self._steps_here(folder, ranks.rank), lambda found: [self._backlog_of(found)] * ranks.size
            )
            uploads = Uploads(folder.place, self._durable.place, self._durable.retention, self._fsync)
            own_ranks = Ranks(resolved(group), "uploads") if ranks.size > 1 else Ranks()
            uploader = Uploader(uploads) if self.is_first_of_host else None
            self.mirror = Mirror(folder, self._durable, backlog, own_ranks, uploader)
            _open_mirrors.add(self.mirror)
            self.mirror.start()
        assert self._folder is not None
        return self._folder

    def _own_name(self) -> str:
        if self._folder is not None:
            with suppress(OSError):  # training can start while the store is down
                self._folder = self._named(self._run_id(create=True))
        folder = self._folder or self._named(self._run_id(create=True))
        assert folder is not None
        return folder.place.basename

    def _steps_here(self, folder: RunFolder, rank: int) -> list[LocalStep]:
        folder.take_over()  # on every rank, or its helper would take these steps for those of a restarted job
        if not self.is_first_of_host:
            return []
        removed, found = self._removed_among(folder), []
        for number, step in folder.known.items():
            contents = Contents({})
            with damage_ignored():  # its copy will say what is wrong
                contents = step.contents()
            if number not in removed:
                found.append(replace(self._for_backlog(step, contents, folder), holder=rank, is_inherited=True))
        return found

    def _for_backlog(self, step: Step, contents: Contents, folder: RunFolder) -> LocalStep:
        def is_live(other: Step) -> bool:
            with suppress(*TRANSIENT_ERRORS):
                return not (contents.stamp and contents.stamp.abandons(other.number, other.stamp()))
            return False

        def is_any_in(span: range) -> bool:
            """Durable steps count only for a run that was never rolled back, as reading them could stall a save."""
            is_durable = any(number in span for number in self._durable.known)
            is_straight = contents.stamp is None or not contents.stamp.rollbacks
            local = (own for own in folder.known.values() if own.number in span)
            return (is_straight and is_durable) or any(map(is_live, local))

        retention, has_diverged = self._durable.retention, False
        with suppress(*TRANSIENT_ERRORS):
            has_diverged = bool(contents.nonfinite) and folder.has_diverged(step.number, folder.known)
        score, is_milestone = retention.score(contents.metrics or {}), retention.is_milestone(step.number, is_any_in)
        return LocalStep(step.number, step.is_folder, score, 0, False, contents.stamp, is_milestone, has_diverged)

    def _removed_among(self, folder: RunFolder) -> dict[int, Step]:
        """Return the local steps that were durable, and have since been removed there. They must not come back."""
        copied, removed = set(copied_serials(folder.place)), {}
        if copied:
            for number, step in folder.steps().items():
                with suppress(*TRANSIENT_ERRORS):
                    if (stamp := step.stamp()) and stamp.serial in copied and self._durable.find(number) is None:
                        removed[number] = step
        return removed

    def _backlog_of(self, by_rank: list[list[LocalStep]]) -> Backlog:
        """An older step that the durable place lacks was skipped or pruned, unless a rule says that it stays."""
        backlog, durable = Backlog(self._durable.retention), self._durable.known
        steps = {step.number: step for found in reversed(by_rank) for step in found}
        for number in list(durable)[-1:]:
            steps.setdefault(number, LocalStep(number, self._sharded, None, is_inherited=True))
        stamps = {number: step.stamp for number, step in steps.items()}
        is_newer = set[int]()
        for number in steps.keys() & durable.keys():
            with suppress(*TRANSIENT_ERRORS):
                if is_later(stamps[number], theirs := durable[number].stamp()):
                    is_newer.add(number)
                else:
                    stamps[number] = theirs
        abandoned = abandoned_among(stamps)
        for number in sorted(steps, key=lambda number: (number not in abandoned, number)):
            backlog.add(steps[number], is_durable=number in durable and number not in is_newer)
        return backlog

    def finish_if_exiting(self) -> None:
        """Call after a save. Once the interpreter is exiting, nothing else would wait for its copy."""
        if queue.exiting.is_set and self.mirror is not None:
            self.mirror.finish_before_exit()

    def note_commit(self, step: Step, contents: Contents) -> None:
        assert self.mirror is not None and self._folder is not None
        with self.mirror.lock:
            self._folder.note_commit(step)
            self._saved_here = {step.number, *self._saved_here.intersection(self._folder.known)}
            self.mirror.note_commit(self._for_backlog(step, contents, self._folder))

    def note_failure(self, error: BaseException) -> None:
        """Another rank's error is no `OSError`, but has its number."""
        if self.mirror is not None and getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            self.mirror.make_room()

    def steps(self) -> dict[int, Step]:
        """Return the local steps that every rank can read."""
        if not self.is_shared or self.folder is None:
            return {}
        steps, removed = self.folder.steps(), self._removed_among(self.folder)
        return {number: step for number, step in steps.items() if number not in removed}

    def flush(self) -> None:
        if self.mirror is not None:
            self.mirror.flush()

    def settle(self) -> None:
        """Call before reading. A step that is spread over several hosts' disks can be read only once it is durable."""
        if self.mirror is not None and not self.is_shared:
            self.mirror.flush()

    def can_stand_for(self, local: Step, durable: Step | None) -> bool:
        """Return whether a local step is the save that counts, rather than another of the same number."""
        if durable is None or local.number in self._saved_here or _is_same_save(local, durable):
            return True
        with suppress(*TRANSIENT_ERRORS):
            return is_later(local.stamp(), durable.stamp())
        return False

    def place_of(self, step: Step) -> Place:
        """Return this rank's place for a step that rank 0 has found. Rank files of other hosts are fetched."""
        assert self.folder is not None
        here = self.folder.place.child(step.place.basename)
        return FolderWithLocalCopies(step.place, here) if self.is_durable(step) else here

    def is_durable(self, step: Step) -> bool:
        return not step.place.parent().basename.startswith(self._prefix)

    def nearest_copy(self, local: Step | None, durable: Step | None) -> Step | None:
        """Return what `place_of` turns into a read from the local folder, if that can serve any of the step."""
        if local is not None and self.can_stand_for(local, durable) and (durable is None or _has_all_files(local)):
            return local
        if self.is_shared and (local is None or not self.can_stand_for(local, durable)):
            return None
        return durable if durable is not None and durable.is_folder and self.folder is not None else None

    def may_replace_damaged(self, local: Step, durable: Step) -> bool:
        """Return whether the durable step has lost its seal, so that nothing shows the local one to be another save."""
        return _seal_of(durable) is None and _has_all_files(local)

    def lasting_copy(self, step: Step) -> Step:
        """Return the durable copy of a local step if there is one, as the local one is soon pruned."""
        durable = None if self.is_durable(step) else self._durable.find(step.number)
        return durable if durable is not None and _is_same_save(step, durable) else step

    def delete(self, number: int) -> None:
        if self.is_first_of_host and self.mirror is not None and self._folder is not None:
            with signals.held(), self.mirror.lock:  # a handler's save would wait for the lock
                self.mirror.forget(number)
                listing = self._folder.listing()
                self._folder.delete(filter(None, (listing.steps.get(number), listing.unfinished.get(number))))

    def close(self) -> None:
        if self.mirror is None and self.inherits_steps and not (self._sharded and rank_and_size()[1] > 1):
            self.start(SOLO, None)  # what an earlier job left is copied even if this one saved nothing
        if self.mirror is not None:
            _open_mirrors.discard(self.mirror)
            self.mirror.close()


def _first_ranks_of_hosts(folder: Place, ranks: Ranks, fsync: bool) -> set[int]:
    """Ranks are of one host if they see each other's files. Host names would mislead in containers and on mounts."""
    if ranks.size == 1:
        return {0}
    prefix = f".rank-{ranks.all(lambda: secrets.token_hex(4))[0]}-"
    own = folder.child(f"{prefix}{ranks.rank}")
    try:
        ranks.all(lambda: write_small_file(own, b"", fsync))  # an empty file fits on a full disk
        return set(ranks.all(lambda: min(_numbers_after(prefix, [own.basename, *folder.entries()]))))
    finally:
        with suppress(OSError):
            own.remove()


def _numbers_after(prefix: str, names: Iterable[str]) -> list[int]:
    return [int(name.removeprefix(prefix)) for name in names if name.startswith(prefix)]


def _has_all_files(step: Step) -> bool:
    with suppress(OSError, CheckpointError):
        return not step.is_folder or step.place.entries().keys() >= set(step.contents().rank_files)
    return False


def _seal_of(step: Step) -> Seal | None:
    with suppress(FileNotFoundError):
        return step.seal()
    return None


def _is_same_save(local: Step, durable: Step) -> bool:
    """A seal covers the spec and the checksum of every block. An index also has its save's id."""
    seal = _seal_of(durable)
    with suppress(OSError, CheckpointError):  # the durable copy serves in any case
        is_equal = seal is not None and seal == _seal_of(local)
        return is_equal and (local.is_folder or read_spec(local.commit_file).checksums)
    return False


def _finish_before_exit() -> None:
    for mirror in list(_open_mirrors):
        _open_mirrors.discard(mirror)
        mirror.finish_before_exit()


queue.after_last_save.append(_finish_before_exit)
