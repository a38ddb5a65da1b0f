"""Copies a checkpoint with all the files that it needs, and the one that commits it last. Needs no torch."""

import errno
from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import replace

import xxhash

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, NewerFormatError
from h5ckpt._format.shards import INDEX_NAME, OWN_FILES, RANK_FILE, SHARED_FILE
from h5ckpt._read.bases import (
    Holdings,
    attach_bases,
    folder_of_bases,
    holdings,
    mark_as_base,
    open_base,
    places_of_base,
    refuse_to_ruin_dependents,
)
from h5ckpt._read.folders import below, checkpoints_in, files_in, is_checkpoint, layout_of, matching, require_whole
from h5ckpt._read.native import NativeStore
from h5ckpt._read.sharded import ONE_PROCESS, ShardedStore, open_sharded
from h5ckpt._read.validation import open_native, seal_of, verify_own_bytes
from h5ckpt._runtime.threads import Advance, progress_bar, run_parallel
from h5ckpt._storage.locations import Place
from h5ckpt._storage.sinks import Check, Rights, WriteMode
from h5ckpt._storage.sources import FileReplaced, Source, damage_ignored, replaced

# Copies one file between any two places: byte for byte, read back, and all or nothing.


_PIECE_BYTES = 8 << 20

# Raises `CorruptCheckpointError` for a damaged file, and returns whether its checksums cover all its data.
Verify = Callable[[Source], bool]


def digests_of(
    source: Source, take: Callable[[int, memoryview], None] = lambda offset, data: None, in_order: bool = False
) -> dict[int, int]:
    """Read a whole file, hand each piece to `take`, and return the pieces' digests by their offsets."""
    digests = {}

    def read(offset: int) -> None:
        data = source.view(offset, _PIECE_BYTES)
        if len(data) != min(_PIECE_BYTES, source.size - offset):
            raise replaced(source.name)
        digests[offset] = xxhash.xxh3_128_intdigest(data)
        take(offset, data)

    run_parallel(read, range(0, source.size, _PIECE_BYTES), 1 if in_order else source.threads)
    return digests


def copy_file(
    source: Source, destination: Place, verify: Verify, advance: Advance, check: Check, mode: WriteMode
) -> None:
    """`advance` may raise to stop the copy, and so may `check`, just before the commit.

    A damaged source is never committed. A local copy is read back before its commit. One in a store can be read
    only after, and is removed if it is wrong.
    """

    def write(offset: int, data: memoryview) -> None:
        sink.write(offset, data)
        advance(len(data))

    def is_faithful(copy: Source) -> bool:
        with closing(copy):
            try:
                return copy.size == source.size and (verify(copy) or digests_of(copy) == digests)
            except FileReplaced:
                raise
            except CorruptCheckpointError:
                return False

    differs = OSError(errno.EIO, "The copy read back wrongly, and was discarded. Check that storage", destination.name)
    mode = replace(mode, writer="buffered")
    with closing(destination.sink(mode)) as first, closing(first.open(source.size, is_exact=True)) as sink:
        digests = digests_of(source, write, sink.is_sequential)
        if source.changed():
            raise replaced(source.name)
        if (uncommitted := sink.read_back(source.size)) is None:
            verify(source)
        elif not is_faithful(uncommitted):
            verify(source)  # to blame the right file
            raise differs
        sink.commit(source.size, check)
    if uncommitted is None and not is_faithful(destination.open()):
        destination.remove()
        raise differs


_MOST_REMEMBERED = 1024


class DestinationTaken(CheckpointError):
    """Something else is at the destination, and was left as it is."""


class Copier:
    """Serves one thread. What is at the destination already is verified rather than copied, so a copy can be resumed.

    Args:
        check: Raises to stop a copy. Any thread may call it.
        keeps_rights: Whether new copies get the rights of their sources, rather than those of any new file there.
        verify_foreign: For files in other formats. Without it, they are only compared with their copies.
        verify_member: The same for those in a folder.
    """

    def __init__(
        self,
        *,
        fsync: bool = True,
        progress: bool = False,
        keeps_rights: bool = False,
        check: Check = lambda: None,
        verify_foreign: Verify = lambda source: False,
        verify_member: Callable[[Place], None] = lambda member: None,
    ) -> None:
        self._verify_member = verify_member
        self._fsync, self._progress, self._check, self._verify_foreign = fsync, progress, check, verify_foreign
        self._sound_bases: dict[Hashable, Hashable] = {}  # the version of each that was verified at a destination
        self._keeps_rights, self.copied_bytes = keeps_rights, 0

    def copy(self, source: Place, destination: Place, *, replace: bool = False) -> None:
        """Copy a file, or a folder with all that it holds. Its bases go beside the copy, under their own names."""
        try:
            opened = source.open()
        except IsADirectoryError:
            return self._copy_folder(source, destination, replace)
        with closing(opened):
            is_there = self._is_there(opened, destination, replace)
            bases = self._copy_bases(opened, source, destination)
            if not is_there:
                refuse_to_ruin_dependents(destination, lambda: _holdings_of(opened))
                self._write(opened, destination, bases)

    def _copy_folder(self, source: Place, destination: Place, replace: bool) -> None:
        """The destination is no checkpoint from before its first file changes until its last is in place."""
        names = files_in(source)
        if (layout := layout_of(names)) is None:
            raise FileNotFoundError(errno.ENOENT, "No finished checkpoint", source.name)
        require_whole(source)
        theirs = files_in(destination) if destination.is_folder() else {}
        others = [name for name in names if INDEX_NAME not in names or not OWN_FILES.fullmatch(name)]
        wanted = [name for name in others if not self._has_copy(below(source, name), below(destination, name), replace)]
        old_layout = layout_of(theirs)
        stale = [name for name in matching(theirs, old_layout.owned if old_layout else ()) if name not in names]
        stale = [name for name in stale if INDEX_NAME not in names or not OWN_FILES.fullmatch(name)]
        if stale and not replace:
            raise DestinationTaken(f"{destination.name} exists, and holds {stale[0]} of another checkpoint.")
        if old_layout is not None and (stale or any(name in theirs for name in wanted)):
            for member in checkpoints_in(source):  # a damaged one must not take the place of a sound one
                self._verify_member(member)
            gates = [old_layout.commit_file, *matching(theirs, old_layout.guards)]
            for name in gates:
                below(destination, name).remove()
            wanted += [name for name in gates if name in others]
            destination.remove_files([name for name in stale if name not in gates])
        destination.make_folder(self._fsync, source.rights_of_copy() if self._keeps_rights else None)
        guards = matching(wanted, layout.guards)
        for name in (*(name for name in dict.fromkeys(wanted) if name not in guards), *reversed(guards)):
            if name != layout.commit_file:
                self._copy_member(below(source, name), below(destination, name))
        if INDEX_NAME in names:
            self._copy_sharded(source, destination, replace)
        if layout.commit_file in wanted:
            self._copy_member(source.child(layout.commit_file), destination.child(layout.commit_file))

    def _has_copy(self, source: Place, destination: Place, replace: bool) -> bool:
        with closing(source.open()) as opened:
            return self._is_there(opened, destination, replace)

    def _copy_member(self, source: Place, destination: Place) -> None:
        with closing(source.open()) as opened:
            is_ours = seal_of(opened) is not None
        if not is_ours and is_checkpoint(source):
            self._verify_member(source)
        with closing(source.open()) as opened:
            self._write(opened, destination, self._copy_bases(opened, source, destination), is_member=not is_ours)

    def _copy_sharded(self, source: Place, destination: Place, replace: bool) -> None:
        index_file = source.child(INDEX_NAME)
        with closing(index_file.open()) as opened:
            index = open_native(opened, verify=True)
            if index is None or index.spec.shards is None:
                raise CheckpointError(f"{index_file.name} is not the index of a sharded checkpoint. Copy its files.")
            with closing(
                open_sharded(index, index_file, verify=True, tolerant=False, viewer=ONE_PROCESS).store
            ) as store:
                assert isinstance(store, ShardedStore)
                names = [store.rank_files.name(rank) for rank in range(store.rank_files.world_size)]
                is_there = self._is_there(opened, destination.child(INDEX_NAME), replace)
                # Without an index, rank files may be those of a save that is under way.
                older = set(destination.entries()) if not is_there and destination.child(INDEX_NAME).exists() else set()
                needed: dict[Place, Hashable] = {}
                destination.make_folder(self._fsync, source.rights_of_copy() if self._keeps_rights else None)
                for rank, name in enumerate(names):
                    store.part(rank)  # raises unless it is that rank's file
                    needed |= self.copy_rank_file(source.child(name), destination.child(name))
                if not is_there:
                    self._write(opened, destination.child(INDEX_NAME), needed)
        for name in filter(RANK_FILE.fullmatch, older.difference(names)):
            destination.child(name).remove()

    def copy_rank_file(self, source: Place, destination: Place) -> dict[Place, Hashable]:
        """Return the versions of the copy and its bases. Its name is unique to its save, so a wrong one is replaced."""
        with closing(source.open()) as opened:
            bases = self._copy_bases(opened, source, destination)
            if not self._is_there(opened, destination, replace=True):
                self._write(opened, destination, {})
        return {**bases, destination: destination.version()}

    def copy_index(self, source: Place, destination: Place, *, replace: bool) -> None:
        """Commit a sharded checkpoint whose rank files are at the destination already."""
        with closing(source.open()) as opened:
            if not self._is_there(opened, destination, replace):
                self._write(opened, destination, {})

    def _is_there(self, source: Source, destination: Place, replace: bool) -> bool:
        try:
            found = destination.open()
        except FileNotFoundError:
            return False
        with closing(found), damage_ignored(but=NewerFormatError):
            is_alike = found.size == source.size and (seal := seal_of(source)) == seal_of(found)
            if is_alike and ((seal is not None and self._verify(found)) or digests_of(found) == digests_of(source)):
                return True
        if not replace:
            raise DestinationTaken(f"{destination.name} exists, and differs from {source.name}.")
        return False

    def _verify(self, source: Source) -> bool:
        if seal_of(source) is None or (checkpoint := open_native(source, verify=True, tolerant=True)) is None:
            return self._verify_foreign(source)
        assert isinstance(checkpoint.store, NativeStore)
        verify_own_bytes(checkpoint.store)
        return checkpoint.spec.checksums

    def _write(
        self, source: Source, destination: Place, needed: dict[Place, Hashable], is_member: bool = False
    ) -> None:
        """A manager at the destination removes the files that no committed step needs, so look at them again."""

        def check_before_commit() -> None:
            self._check()
            for place, version in needed.items():
                if version is None or place.version() != version:
                    raise CheckpointError(
                        f"{destination.name} was not written: {place.name} was removed or replaced. Copy it again."
                    )

        with progress_bar(self._progress, f"Copying {destination.basename}", source.size) as advance:

            def count(nbytes: int) -> None:
                self._check()
                advance(nbytes)

            self._check()
            rights = Rights.of(source.path) if self._keeps_rights and source.path else None
            mode = WriteMode(fsync=self._fsync, rights=rights and rights.for_a_copy(), is_new=True)
            copy_file(
                source, destination, (lambda _: False) if is_member else self._verify, count, check_before_commit, mode
            )
        self.copied_bytes += source.size

    def _copy_bases(self, opened: Source, source: Place, destination: Place) -> dict[Place, Hashable]:
        if seal_of(opened) is None or (checkpoint := open_native(opened, verify=True)) is None:
            return {}
        store, versions = checkpoint.store, {}
        assert isinstance(store, NativeStore)
        if checkpoint.spec.shards is not None:
            raise CheckpointError(f"{source.name} is the index of a sharded checkpoint. Name its folder.")
        attach_bases(checkpoint, source, verify=True, tolerant=False)
        for name, base in {store.records[i].base[0]: base for i, (base, _) in store.in_bases.items()}.items():  # type: ignore[index]
            base.close()
            original = next(place for place in places_of_base(name, source) if place.name == base.name)
            copy = folder_of_bases(destination).child(name)
            if copy.identity == destination.identity:
                raise CheckpointError(f"{destination.name} is the name of the base of {source.name}. Choose another.")
            versions[copy] = self._copy_base(original, copy)
            mark_as_base(copy, self._fsync)
        return versions

    def _copy_base(self, source: Place, destination: Place) -> Hashable:
        """A repair leaves a shared file with fewer tensors under its old name, so names alone prove nothing."""
        with closing(source.open()) as opened:
            if (version := destination.version()) is None or not self._keeps_base(opened, destination, version):
                self._write(opened, destination, {})
                version = destination.version()
        if len(self._sound_bases) >= _MOST_REMEMBERED:
            self._sound_bases.clear()
        self._sound_bases[destination.identity] = version
        return version

    def _keeps_base(self, source: Source, destination: Place, version: Hashable) -> bool:
        """Other checkpoints there may need the file, so it is replaced only by one that holds all that it does."""
        ours, theirs = _holdings_of(source), None
        with damage_ignored(but=NewerFormatError), closing(open_base(destination).store) as store:
            assert isinstance(store, NativeStore)
            if (theirs := holdings(store)).items() >= ours.items():
                if self._sound_bases.get(destination.identity) != version:
                    verify_own_bytes(store)
                return True
        if not (SHARED_FILE.fullmatch(destination.basename) if theirs is None else theirs.items() <= ours.items()):
            raise CheckpointError(
                f"{destination.name} is not the base that the copy needs, {source.name}, and other checkpoints may "
                "need it. Copy to another folder, or make a self-contained file with `h5ckpt convert`."
            )
        return False


def _holdings_of(source: Source) -> Holdings:
    checkpoint = None if seal_of(source) is None else open_native(source, verify=True, tolerant=True)
    return {} if checkpoint is None else holdings(checkpoint.store)
