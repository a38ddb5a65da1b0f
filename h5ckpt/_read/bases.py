"""Finds the bytes that a checkpoint leaves to other files, its bases."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, suppress

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, NewerFormatError, listed
from h5ckpt._format.shards import RANK_FILE, SHARED_FILE
from h5ckpt._format.spec import MAX_USES_OF_BASE_RECORD, Record
from h5ckpt._read.native import NativeStore
from h5ckpt._read.validation import open_native, seal_of
from h5ckpt._storage.locations import Location, Place, is_plain_name, write_small_file
from h5ckpt._storage.records import Checkpoint, Fingerprint, RecordStore
from h5ckpt._storage.sources import FileReplaced
from h5ckpt._storage.temporaries import stem_of

Holdings = dict[str, Hashable]  # the dtype, shape and checksums of what a file holds at each path


def open_base(place: Place, *, verify: bool = True) -> Checkpoint:
    """Open a file for its own bytes alone. Damage to some records leaves the others readable."""
    source = place.open()
    try:
        checkpoint = open_native(source, verify=verify, tolerant=True)
        if checkpoint is None or checkpoint.spec.shards is not None:
            raise CheckpointError(f"{place.name} is not a single h5ckpt file")
    except BaseException:
        source.close()
        raise
    return checkpoint


def attach_bases(checkpoint: Checkpoint, location: Location, *, verify: bool, tolerant: bool) -> None:
    """Open every base now, so that lazy tensors outlive it. Unless `tolerant`, what is wrong with one raises here."""
    store = checkpoint.store
    assert isinstance(store, NativeStore)
    by_base: dict[str, dict[int, str]] = {}
    for index in store.references():
        name, path = store.records[index].base or ("", "")
        by_base.setdefault(name, {})[index] = path
    if by_base and not isinstance(location, Place):
        raise CheckpointError(f"{store.name} keeps tensors in its base, {listed(list(by_base))}. Pass its path or URI.")
    for name, paths in by_base.items():
        assert isinstance(location, Place)
        if not is_plain_name(name) or max(Counter(paths.values()).values()) > MAX_USES_OF_BASE_RECORD:
            raise CorruptCheckpointError(
                f"{store.name} refers to {name!r:.200}, which is outside its folder or is used too often, and is "
                "never read. Use another copy of the checkpoint."
            )
        lost, problem = _attach(store, places_of_base(name, location), paths, verify)
        store.faults.update(dict.fromkeys(lost, f"is kept in the base {problem}"))
        if lost and not tolerant:
            remedy = "Put back the file that it was saved with"
            if SHARED_FILE.fullmatch(name):
                remedy = "Copy the run's whole folder, or take a step out of it with `h5ckpt convert`"
            raise CorruptCheckpointError(
                f"{store.name} keeps {listed([store.records[index].path for index in lost], 5)} in the base {problem}. "
                f"{remedy}; or load lazily with verify=False to get the other tensors."
            )


def folder_of_bases(file: Place) -> Place:
    """A base lies beside a file, or beside the folder of a rank's file."""
    return file.parent().parent() if RANK_FILE.fullmatch(file.basename) else file.parent()


def places_of_base(name: str, file: Place) -> list[Place]:
    """If the file is a link, its base may be beside either end."""
    return [folder_of_bases(place).child(name) for place in (file, file.resolved())]


def _attach(store: NativeStore, places: Sequence[Place], paths: dict[int, str], verify: bool) -> tuple[list[int], str]:
    """Return the records that the base does not hold, and why."""
    problem = f"{places[0].name}, which is missing"
    for place in places:
        try:
            base = open_base(place, verify=verify).store
        except (FileNotFoundError, IsADirectoryError):
            continue
        except (NewerFormatError, FileReplaced):
            raise
        except CheckpointError as error:
            problem = f"{place.name}, which is damaged or was replaced ({error})"
            continue
        numbers = {record.path: number for number, record in enumerate(base.records)}
        found = {i: numbers[path] for i, path in paths.items() if _holds(base, numbers.get(path), store, i)}
        problem = f"{place.name}, which was replaced, edited or cut short"
        if found:
            store.in_bases.update({index: (base, number) for index, number in found.items()})
            return [index for index in paths if index not in found], problem
        base.close()
    return list(paths), problem


def _holds(base: RecordStore, number: int | None, store: RecordStore, index: int) -> bool:
    """Equal checksums mean that verifying against the base's is verifying against our own."""
    assert isinstance(base, NativeStore)
    if number is None or number in base.faults:
        return False
    theirs, ours = base.records[number], store.records[index]
    if theirs.base or theirs.link is not None or (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
        return False
    return base.saved_fingerprint(number) == store.fingerprint(index)


def holdings_of(records: Sequence[Record], fingerprint: Callable[[int], Fingerprint | None]) -> Holdings:
    own = ((index, record) for index, record in enumerate(records) if record.table_rows and not record.base)
    return {record.path: (record.dtype, record.shape, fingerprint(index)) for index, record in own}


def holdings(store: RecordStore) -> Holdings:
    assert isinstance(store, NativeStore)
    return holdings_of(store.records, store.saved_fingerprint)


def _mark_of(base: Place) -> Place:
    return base.parent().child(f".{stem_of(base.basename)}.h5ckpt-base")


def mark_as_base(base: Place, fsync: bool) -> None:
    """A run's shared files need no mark, as nothing else is ever saved under their names."""
    if not SHARED_FILE.fullmatch(base.basename) and not _mark_of(base).exists():
        write_small_file(_mark_of(base), b"Other checkpoints in this folder keep tensors in that file.\n", fsync)


def refuse_to_ruin_dependents(file: Location, new_holdings: Callable[[], Holdings]) -> None:
    """Call before a file is replaced. Only a marked one makes us look into the others in its folder."""
    try:
        if not isinstance(file, Place) or not _mark_of(file := file.resolved()).exists() or not file.exists():
            return
    except PermissionError:  # a store may let us write and not read, and then no save of ours has had a base
        return
    folder, is_needed = file.parent(), False
    others = [name for name, size in folder.entries().items() if size and name != file.basename and name[0] != "."]
    for name in sorted(others):
        needed = _needed_from(file.basename, folder.child(name))
        is_needed = is_needed or bool(needed)
        if needed and not needed.items() <= new_holdings().items() and _is_sound_base(file, needed):
            raise CheckpointError(
                f"{file.name} was not replaced, as {name!r} keeps tensors in it. Save under another name; or remove "
                f"that file, or make it self-contained with `h5ckpt convert {name} {name} --force`."
            )
    if not is_needed:
        _mark_of(file).remove()


def _is_sound_base(file: Place, needed: Holdings) -> bool:
    """A file that has lost its base already has nothing more to lose."""
    try:
        with closing(open_base(file).store) as store:
            return bool(needed.items() & holdings(store).items())
    except CorruptCheckpointError:
        return False


def _needed_from(base: str, file: Place) -> Holdings:
    with suppress(FileNotFoundError), closing(file.open()) as source:
        if seal_of(source) is None:
            return {}
        with suppress(CorruptCheckpointError):
            store = (found := open_native(source, verify=True, tolerant=True)) and found.store
            assert isinstance(store, NativeStore)
            references = ((index, own) for index, own in enumerate(store.records) if own.base and own.base[0] == base)
            return {
                own.base[1]: (own.dtype, own.shape, store.saved_fingerprint(at)) for at, own in references if own.base
            }
    return {}
